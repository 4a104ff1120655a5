"""`ask`: an episode's messages to the ids of a prompt, and the ids of the reply to a message.

A reply's text, encoded again, may give other ids than were sampled, and the template may respell it. So a prompt is
rendered whole, and then compared as text with the earlier calls. Where it starts with one's prompt and reply, it takes
their very ids, and only the rest is encoded. Where it does not, the history was rewritten, and the sequence branches.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from typing import Any, NamedTuple

from extras.agents import schemas, tool_calls
from extras.methods.episodes import Episode
from extras.sampling import prompt_rows
from extras.sampling.reasoning import Splitter
from extras.sampling.sampler import Reply, never
from run import Run
from support import BadRow, UserError
from support.models import model_files
from support.rows import chat, encoding
from support.rows.messages import SPELLED, Message, read_messages, read_tools
from support.rows.shapes import CONTEXT, Part
from support.rows.tokenizer import ESCAPE


class Language:
    """What all of a run's episodes need to know of the model's tokenizer and template."""

    def __init__(self, run: Run, splitter: Splitter) -> None:
        self.options = run.options
        self.tok = run.tok
        self.splitter = splitter
        self.stops = model_files.stop_ids(run.origin, run.tok)
        tags = [token for token in self.tok.added if token in self.tok.special or token[0] in "<["]
        self.tags = re.compile("|".join(map(re.escape, sorted(tags, key=len, reverse=True))))

    @cached_property
    def syntax(self) -> tool_calls.Syntax:
        return tool_calls.Syntax(chat.template(self.tok, has_tools=True), self.splitter)

    @cached_property
    def needs_a_call_for_a_result(self) -> bool:
        template = chat.template(self.tok, has_tools=True)
        result = {"role": "tool", "name": "f", "tool_call_id": "123456789", "content": "Zq2Zq"}
        return "Zq2Zq" not in template.try_render([*template.stub, chat.STUB_REPLY, result], template.needs)

    def for_the_template(self, messages: list[Message]) -> list[Message]:
        """No tag in a tool's result is a token. The answer to a malformed call may have to come from the user."""
        prepared: list[Message] = []
        for message in messages:
            if message["role"] == "tool":
                text = self.tags.sub(lambda tag: tag[0][0] + ESCAPE + tag[0][1:], message["content"])
                spelled = {key: item for key, item in message.get(SPELLED, {}).items() if key != "result"}
                message = message | ({"content": text, SPELLED: spelled} if text != message["content"] else {})
                has_a_call = prepared and (prepared[-1]["role"] == "tool" or "tool_calls" in prepared[-1])
                if not has_a_call and self.needs_a_call_for_a_result:
                    message = {"role": "user", "content": text}
            prepared.append(message)
        return prepared


class _Past(NamedTuple):
    """An earlier call."""

    messages: list[Message]  # with the reply
    ids: list[int]  # of the prompt and the reply, without an end token, which the template writes
    sampled: str  # their text
    respelled: str  # the same as the template writes it, or "" if it cannot


class Conversation:
    def __init__(self, language: Language, episode: Episode, variables: chat.Variables, shares_the_limit: bool) -> None:
        """With `shares_the_limit`, --max_completion_length bounds all the replies and results together."""
        self.variables = variables  # the row's own, for the chat template
        self.language = language
        self.episode = episode
        self.shares_the_limit = shares_the_limit
        self.past: list[_Past] = []
        self.used = 0  # tokens after the first prompt
        self.malformed = ""  # what was wrong with the call in the latest reply

    async def ask(
        self, messages: list[Message], tools: Iterable[Any] | None = None, stop: Iterable[str] | str | None = None
    ) -> Message:
        """Return the model's reply. `tools` are schemas or functions, and a reply ends with any text of `stop`."""
        language = self.language
        messages = self._read(messages)
        stops = [stop] if isinstance(stop, str) else list(stop or ())
        given = [schemas.of(tool) if callable(tool) else tool for tool in tools or ()]
        variables = dict(self.variables)
        if offered := read_tools(given or variables.get("tools") or language.tok.template_kwargs.get("tools")):
            variables["tools"] = offered
        syntax = language.syntax if offered else None

        template = chat.template(language.tok, has_tools=bool(offered))
        context, variables, _ = template.escape(language.for_the_template(messages), variables)
        prompt = _prompt(template, context, variables)
        ids = self._ids_of(prompt, messages)
        if not self.episode.opening:
            self.episode.opening = _as_given(messages)

        limit = language.options.max_completion_length
        if self.shares_the_limit and self.past:
            before = self.episode.replies[-1]
            self.used += len(before.ids) + max(len(ids) - len(before.request.prompt) - len(before.ids), 0)
        reply = await self.episode.complete(ids, limit - self.used, is_complete=self._ends_with(stops))

        said = reply.ids[:-1] if reply.ids[-1] in language.stops else reply.ids
        text = language.tok.decode(said, after=ids[-1:])
        message = self._message_of(prompt, _through_first(stops, text), reply, syntax, offered)
        respelled = ""
        with suppress(BadRow):
            [escaped], _, _ = template.escape([message], {})
            turn = chat.find_turn(template, context, escaped, variables)
            respelled = prompt + turn.reply if turn.prompt == prompt else ""

        self._note(messages, message)
        self.past.append(_Past([*messages, message], ids + said, prompt + text, respelled))
        return deepcopy(message) | ({} if reply.stopped else {"truncated": True})

    # Messages to ids

    def _read(self, given: list[Message]) -> list[Message]:
        """Read the messages as a row's are read, but for the model's own, in which anything may stand."""
        if not isinstance(given, list) or not given or not all(isinstance(message, dict) for message in given):
            raise UserError(f"ask takes a list of messages, each with a role and content, and not {given!r:.60}")
        messages = []
        for message in deepcopy(given):
            message.pop("truncated", None)
            is_a_reply = any(message == call.messages[-1] for call in self.past)
            messages += [message] if is_a_reply else read_messages([message])

        system = self.language.options.system_prompt
        if system and messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": system})
        return messages

    def _ids_of(self, prompt: str, messages: list[Message]) -> list[int]:
        start = ""
        ids: list[int] = []
        for call in self.past:
            *context, reply = call.messages
            has_the_reply = any(one["content"] == reply["content"] for one in messages[len(context) :][:1])
            for text in (call.sampled, call.respelled if has_the_reply else ""):
                if text and prompt.startswith(text) and len(text) >= len(start) and len(prompt) > len(text):
                    start, ids = text, call.ids

        rest = Part(prompt.removeprefix(start), joined=bool(start), after=start[-CONTEXT:])
        too_many = int(self.episode.longest)  # the rest of a huge result need not be encoded
        [new] = encoding.tokenize([rest], self.language.tok, too_many).values()
        return ids + new

    # Ids to a message

    def _ends_with(self, stops: list[str]) -> Callable[[list[int]], bool]:
        most = 4 * max(map(len, stops), default=0)  # tokens: a character has up to four bytes

        def has_a_stop(ids: list[int]) -> bool:
            tail = self.language.tok.decode(ids[-most - 1 :])
            return any(stop in tail for stop in stops)

        return has_a_stop if stops else never

    def _message_of(
        self, prompt: str, text: str, reply: Reply, syntax: tool_calls.Syntax | None, tools: list[schemas.Schema]
    ) -> Message:
        splitter = self.language.splitter
        reasoning, rest = splitter.split_reasoning(prompt, text)
        calls: list[tool_calls.Call] = []
        self.malformed = ""
        try:
            content, calls = self._calls_in(rest, syntax, tools) if syntax else (rest, [])
        except tool_calls.Malformed as error:
            content = rest
            self.malformed = str(error) if reply.stopped else ""
        self.episode.tool_calls += len(calls) + bool(self.malformed)
        self.episode.failed_calls += bool(self.malformed)

        message: Message = {"role": "assistant", "content": splitter.content_of(content, bool(calls))}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        return message

    def _calls_in(
        self, text: str, syntax: tool_calls.Syntax, tools: list[schemas.Schema]
    ) -> tuple[str, list[tool_calls.Call]]:
        content, calls = syntax.read(text, tools)
        for number, call in enumerate(calls, self.episode.tool_calls + 1):
            call["id"] = call["id"] or f"call{number:05}"
        if calls:
            syntax.require_writable(calls)
        return content, calls

    def _note(self, messages: list[Message], reply: Message) -> None:
        """Add to the episode's transcript the messages that the call before did not have, and the reply."""
        known = _as_given(self.past[-1].messages) if self.past else self.episode.opening
        messages = _as_given(messages)
        same = next((index for index, pair in enumerate(zip(known, messages)) if pair[0] != pair[1]), len(known))
        self.episode.messages += [*messages[same:], reply]


def _prompt(template: chat.Template, context: list[Message], variables: chat.Variables) -> str:
    # What the model wrote beside a call is no loss of the user's, and some templates have no place for it.
    template.require_whole([one | {"content": ""} if "tool_calls" in one else one for one in context], variables)
    if context[-1]["role"] == "assistant":
        return prompt_rows.left_open(template.render(context, variables, prompt=False), context[-1]["content"])
    return template.render(context, variables)


def _through_first(stops: list[str], text: str) -> str:
    """A stop text stays in the reply, but not what its last token has after it."""
    return text[: min((text.index(stop) + len(stop) for stop in stops if stop in text), default=None)]


def _as_given(messages: list[Message]) -> list[Message]:
    return [{key: item for key, item in message.items() if key != SPELLED} for message in messages]
