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
from extras.sampling import reasoning
from extras.sampling.reasoning import Splitter
from extras.sampling.sampler import Reply, never
from run import Run
from support import BadRow, UserError
from support.models import model_files
from support.rows import chat, encoding
from support.rows.messages import SPELLED, Message, read_messages, read_tools
from support.rows.shapes import CONTEXT, Part
from support.rows.tokenizer import ESCAPE

_BEGUN = "Zq2Zq"  # a sentinel for the place where a begun reply goes on


class Language:
    """What all of a run's episodes need to know of the model's tokenizer and template."""

    def __init__(self, run: Run, splitter: Splitter) -> None:
        self.options = run.options
        self.tok = run.tok
        self.splitter = splitter
        self.stops = model_files.stop_ids(run.origin, run.tok)
        tags = [token for token in self.tok.added if token in self.tok.special or token[0] in "<["]
        tags += [tag for markers in reasoning.USUAL for tag in (markers.opener, markers.closer)]
        self.tags = re.compile("|".join(map(re.escape, sorted(tags, key=len, reverse=True))))

        # The model may write what a template refuses: an empty reply, or a malformed call, whose result has no call.
        template = chat.template(self.tok, has_tools=True)
        result = {"role": "tool", "name": "f", "tool_call_id": "123456789", "content": "Zq2Zq"}
        twice = template.try_render([*template.stub, *2 * [chat.STUB_REPLY, result]], template.needs)
        self.takes_lone_results = twice.count("Zq2Zq") == 2
        empty = [*template.stub, {"role": "assistant", "content": ""}, template.stub[-1]]
        self.empty_reply = "" if template.try_render(empty, template.needs) else " "

    @cached_property
    def syntax(self) -> tool_calls.Syntax:
        return tool_calls.Syntax(chat.template(self.tok, has_tools=True), self.splitter)

    def for_the_template(self, messages: list[Message]) -> list[Message]:
        """Break up the tags in tools' results, so that they stay text, and mend what the template would refuse."""
        prepared: list[Message] = []
        for message in messages:
            if message["role"] == "assistant" and not (message["content"] or "tool_calls" in message):
                message = message | {"content": self.empty_reply}
            if message["role"] == "tool":
                text = self.tags.sub(lambda tag: tag[0][0] + ESCAPE + tag[0][1:], message["content"])
                spelled = {key: item for key, item in message.get(SPELLED, {}).items() if key != "result"}
                message = message | ({"content": text, SPELLED: spelled} if text != message["content"] else {})
                has_a_call = prepared and (prepared[-1]["role"] == "tool" or "tool_calls" in prepared[-1])
                if not has_a_call and not self.takes_lone_results:
                    message = {"role": "user", "content": text}
            prepared.append(message)
        return prepared


class _Past(NamedTuple):
    """An earlier call."""

    messages: list[Message]  # with the reply
    ids: list[int]  # of the prompt and the reply, without an end token, which the template writes
    sampled: str  # their text
    respelled: list[str]  # the same, as the template may write it


class Said(NamedTuple):
    message: Message
    is_cut_off: bool
    malformed: str  # what is wrong with its call, if anything


class Conversation:
    def __init__(self, language: Language, episode: Episode, variables: chat.Variables, shares_the_limit: bool) -> None:
        """With `shares_the_limit`, --max_completion_length bounds all the replies and results together."""
        self.language = language
        self.episode = episode
        self.variables = variables  # the row's own, for the chat template
        self.shares_the_limit = shares_the_limit
        self.past: list[_Past] = []
        self.used = 0  # tokens after the first prompt

    async def ask(
        self, messages: list[Message], tools: Iterable[Any] | None = None, stop: Iterable[str] | str | None = None
    ) -> Message:
        """Return the model's reply. `tools` are schemas or functions, and a reply ends with any text of `stop`."""
        listed = [tools] if callable(tools) or isinstance(tools, dict) else tools or ()
        described = [schemas.of(tool) if callable(tool) else tool for tool in listed]
        said = await self.reply_to(messages, described, [stop] if isinstance(stop, str) else list(stop or ()))
        return deepcopy(said.message) | ({"truncated": True} if said.is_cut_off else {})

    async def reply_to(self, messages: list[Message], tools: list[schemas.Schema], stops: list[str]) -> Said:
        language = self.language
        messages = self._read(messages)
        tools = read_tools(tools or language.tok.template_kwargs.get("tools"))
        template = chat.template(language.tok, has_tools=bool(tools))
        variables = self.variables | ({"tools": tools} if tools else {})
        context, variables, _ = template.escape(language.for_the_template(messages), variables)

        going_on = [call.sampled for call in self.past if call.messages == messages]
        prompt = going_on[-1] if going_on else _prompt(template, context, variables)
        ids = self._ids_of(prompt, messages)
        self.episode.opening = self.episode.opening or _as_given(messages)
        if self.shares_the_limit and self.past:
            before = self.episode.replies[-1]
            self.used += len(before.ids) + max(len(ids) - len(before.request.prompt) - len(before.ids), 0)
        limit = language.options.max_completion_length - self.used
        reply = await self.episode.complete(ids, limit, is_complete=self._ends_with(stops))

        new = reply.ids[:-1] if reply.ids[-1] in language.stops else reply.ids
        text = language.tok.decode(new, after=ids[-1:])
        said = self._said(prompt, _through_first(stops, text), reply, tools, messages[-1]["role"] == "assistant")
        self._note(messages, said)

        respelled = []
        with suppress(BadRow):
            [escaped], _, _ = template.escape(language.for_the_template([said.message]), {})
            respelled = self._spellings(chat.find_turn(template, context, escaped, variables), prompt, text)
        self.past.append(_Past([*messages, said.message], ids + new, prompt + text, respelled))
        return said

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

    def _spellings(self, turn: chat.Turn, prompt: str, sampled: str) -> list[str]:
        """Return how later prompts may start if they keep this turn. `turn` is how it is written as the last."""
        if turn.prompt != prompt:
            return []
        split = self.language.splitter.split_reasoning
        spellings = [turn.reply]
        if split(prompt, sampled)[1] == sampled:  # it has no think block, and Qwen3 gives only a last turn an empty one
            spellings.append(split(prompt, turn.reply)[1])
        return [prompt + reply for reply in spellings]

    def _ids_of(self, prompt: str, messages: list[Message]) -> list[int]:
        start = ""
        ids: list[int] = []
        for call in self.past:
            *context, reply = call.messages
            has_the_reply = any(one["content"] == reply["content"] for one in messages[len(context) :][:1])
            for text in [call.sampled, *call.respelled] if has_the_reply else [call.sampled]:
                if prompt.startswith(text) and len(text) >= len(start):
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

    def _said(self, prompt: str, text: str, reply: Reply, tools: list[schemas.Schema], was_begun: bool) -> Said:
        splitter = self.language.splitter
        thought, content = splitter.split_reasoning(prompt, text)
        if was_begun and content.endswith(text):  # any opener is in the begun part already
            content = text

        calls: list[tool_calls.Call] = []
        malformed = ""
        try:
            if tools:
                content, calls = self.language.syntax.read_writable(content, tools, reply.request.noise)
        except tool_calls.Malformed as error:
            malformed = str(error) if reply.stopped else ""

        message: Message = {"role": "assistant", "content": splitter.content_of(content, bool(calls))}
        if thought:
            message["reasoning_content"] = thought
        if calls:
            message["tool_calls"] = calls
        return Said(message, not reply.stopped, malformed)

    def _note(self, messages: list[Message], said: Said) -> None:
        """Count the calls. Add to the transcript the messages that the call before did not have, and the reply."""
        self.episode.tool_calls += len(said.message.get("tool_calls", ())) + bool(said.malformed)
        self.episode.failed_calls += bool(said.malformed)
        known = _as_given(self.past[-1].messages) if self.past else self.episode.opening
        messages = _as_given(messages)
        same = next((index for index, pair in enumerate(zip(known, messages)) if pair[0] != pair[1]), len(known))
        self.episode.messages += [*messages[same:], said.message]


def _prompt(template: chat.Template, context: list[Message], variables: chat.Variables) -> str:
    *earlier, last = context
    is_begun = last["role"] == "assistant"

    # What the model wrote beside a call is no loss of the user's, and some templates have no place for it.
    needed = [one | {"content": ""} if "tool_calls" in one else one for one in (earlier if is_begun else context)]
    if not needed:
        raise BadRow("a chat needs a message to reply to")
    template.require_whole(needed, variables)
    if not is_begun:
        return template.render(context, variables)

    whole = template.render([*earlier, last | {"content": last["content"] + _BEGUN}], variables, prompt=False)
    if _BEGUN not in whole:
        raise BadRow("the chat ends with an assistant's message, which the chat template does not write as it is")
    return whole.rpartition(_BEGUN)[0]


def _through_first(stops: list[str], text: str) -> str:
    """A stop text stays in the reply, but not what its last token has after it."""
    return text[: min((text.index(stop) + len(stop) for stop in stops if stop in text), default=None)]


def _as_given(messages: list[Message]) -> list[Message]:
    return [{key: item for key, item in message.items() if key != SPELLED} for message in messages]
