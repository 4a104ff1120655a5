"""Turn a chat into drafts, one for each assistant turn: the prompt that the model is given, and the reply it learns.

A chat template is a program, so what it does is found by running it. It is given *sentinels*, words like Zq1Zq that no
template has of its own, and its output shows where each went, what surrounds it, and which were lost.

The file reads from the top down: a chat's drafts, one turn's two texts, what is known of a template, and Jinja.
"""

import json
import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import cache, lru_cache
from typing import Any, NamedTuple

import jinja2.sandbox
from jinja2 import nodes

from support import BadRow, UserError, extra, has_extra
from support.rows.messages import (
    REASONING_KEYS,
    SPELLED,
    USUAL_ROLES,
    Message,
    as_json,
    as_list,
    as_object,
    is_blank,
    is_empty,
    read_tools,
    with_booleans,
)
from support.rows.readers import NOT_UNICODE, is_unicode
from support.rows.shapes import CONTEXT, EMPTY, MARKERS_NOTE, VARIABLES, Chat, Draft, Dropped, Job, Part
from support.rows.tokenizer import CHATML, ESCAPE, Tokenizer

Variables = dict[str, Any]  # a template's, beside the messages: the tools, documents, and --chat_template_kwargs

WAY_OUT = "--chat_template takes another, or chatml"
SECOND_BLOCK = "the turn's reasoning would make a second think block, after the chat template's own"
THINKING = ("enable_thinking", "thinking")  # the variables that switch it
SEAM = 80  # characters on each side of where a prompt and its reply meet
LONG_CHAT = 32  # messages. With no more, it is faster to render each turn's whole context than excerpts

_KEYS_NOTED = 8  # of one row
_READ_KEYS = {"role", "content", "tool_calls", "reasoning_content", "weight", SPELLED}  # of a message
_OF_A_RESULT = {"tool_call_id", "name"}  # these only pair a tool's result with its call
_TWO_BLOCKS = re.compile(r"</?think>\s*<think>")


class Turn(NamedTuple):
    prompt: str
    reply: str  # without `end`
    end: str  # the token that ends the turn
    switched: Variables  # those that had to be set for it
    continues: bool = False  # `prompt` is only what it adds to the prompt of the turn before


def draft_turns(job: Job, chat: Chat) -> list[Draft]:
    """Return a draft for each turn that is trained. encoding.py joins those that continue one another."""
    template, messages, variables = prepare(job, chat.messages)
    drafts: list[Draft] = []
    for turn, weight in _trained_turns(job, template, messages, chat.start, variables):
        # A turn that has only the end of its prompt goes on from the last part of the prompt before it.
        replaces = tuple(drafts[-1].parts[-2:]) if turn.continues else ()
        tail = replaces[0] if replaces else Part("")
        parts = _prompt_parts(f"{tail.text}{turn.prompt}", template)[tail.skip :]

        after = str(parts[-1].text)[-CONTEXT:]
        if template.splits:
            parts.append(Part(turn.reply + turn.end, weight, joined=True, after=after))
        else:
            parts += [Part(turn.reply, weight, joined=True, after=after), Part([job.tok.added[turn.end]], weight)]
        drafts.append(Draft(parts, bos=False, side=chat.side, replaces=replaces))

    if messages and messages[-1]["role"] != "assistant":
        job.notes.append("messages after the last reply left out")
    _check_other_keys(job, template, messages, variables)
    return drafts


def _trained_turns(
    job: Job, template: "Template", messages: list[Message], start: int, variables: Variables
) -> Iterator[tuple[Turn, float]]:
    """Yield each turn that is trained, and its weight."""
    # A long chat's turns come from excerpts, for as long as their prompts agree with a render of the whole chat.
    whole = ""
    if len(messages) - start > LONG_CHAT and has_extra("extras.sources.long_chats"):
        long_chats = extra("extras.sources.long_chats", "A long chat")
        whole = long_chats.transcript(template, messages, variables)

    last = 0  # the index of the last trained turn
    prompt = ""  # and its prompt
    for index, message in enumerate(messages):
        if not _is_trained(job, message, index) or index < start:
            continue
        if is_empty([message]):
            raise Dropped(EMPTY)
        if not last:
            template.require_documents(messages[:index], variables)
        turn = long_chats.turn_from_excerpt(template, messages, last, index, prompt, variables) if whole else None
        if not turn or not whole.startswith(turn.prompt, len(prompt)):
            turn = find_turn(template, messages[:index], message, variables)
            whole = prompt = ""
        for name, is_on in turn.switched.items():
            job.notes.append(f"a turn that needs {name} {as_json(is_on)}, and was given it")
        yield turn, message.get("weight", 1.0)

        last = index
        prompt += turn.prompt
        if _is_far_too_long(job, prompt):
            return  # this turn cannot fit, so the later ones need not be rendered


def prepare(job: Job, messages: list[Message]) -> tuple["Template", list[Message], Variables]:
    """Return the row's template, and its messages and variables with the markers that they spell escaped."""
    variables = _variables_of(job)
    chosen = template(job.tok, has_tools="tools" in variables)
    if "system" in job.given and messages and job.text("system").strip() not in messages[0]["content"]:
        key = job.given["system"]
        raise BadRow(f"it has '{key}', and its chat has another system message; --columns {key}= ignores the former")
    for name in sorted(variables.keys() - chosen.names - {"tools"})[:_KEYS_NOTED]:
        job.notes.append(f"the chat template has no variable {name:.30}")

    messages, variables, spelled = chosen.escape(messages, variables)
    job.notes += [MARKERS_NOTE for token in spelled if token in chosen.markers]  # once for each
    for token in sorted(set(spelled) - chosen.markers)[:_KEYS_NOTED]:
        job.notes.append(f"{token} in a message, kept as a special token")
    return chosen, messages, variables


def _variables_of(job: Job) -> Variables:
    """Return the row's own variables, which override --chat_template_kwargs."""
    kwargs = job.tok.template_kwargs
    variables = {name: kwargs[name] for name in ("tools", "documents") if kwargs.get(name)}  # these must not be lost
    for name in (*VARIABLES.split(), *kwargs, "tools"):
        if name.lower() in job.row and not is_blank(job.row[name.lower()]):
            variables[name] = job.row[name.lower()]
    if not variables:
        return variables

    own = as_object(variables.pop("chat_template_kwargs", {}), "chat_template_kwargs")
    variables = with_booleans(variables | {name: value for name, value in own.items() if value is not None})
    if "documents" in variables:
        variables["documents"] = as_list(variables["documents"], "documents")
    tools = read_tools(variables.pop("tools", None))
    return variables | {"tools": tools} if tools else variables


def _is_trained(job: Job, message: Message, index: int) -> bool:
    role = message["role"]
    if role not in USUAL_ROLES and role != "developer":
        job.notes.append(f"unknown role '{role:.20}', kept as context")
    if role != "assistant":
        if message.get("weight"):
            job.notes.append(f"a weight on a message of role '{role:.20}', which is never trained")
        return False
    if job.trains_on_inputs and message.get("weight", 1) != 1:
        raise BadRow("a reply has a weight, which --train_on_inputs would overrule; leave out one of the two")
    if message.get("weight") == 0:
        job.notes.append("a reply marked as not to be trained, kept as context")
        return False
    if index == 0:
        job.notes.append("an opening reply, with no prompt, kept as context")
        return False
    return True


def _prompt_parts(prompt: str, template: "Template") -> list[Part]:
    """Cut a prompt at the ends of turns, so that a turn is tokenized once however many prompts hold it."""
    end = template.end
    if not template.splits or end not in prompt:
        return [Part(prompt)]

    # A tokenizer treats the start of a text specially. So each later piece is encoded after the end token, as it is
    # in the whole prompt, and that token's id is then skipped: the piece before has it. Interned, it is held once too.
    first, *middle, last = prompt.split(end)
    later = [Part(sys.intern(end + piece + end), skip=1) for piece in middle]
    return [Part(sys.intern(first + end)), *later, Part(end + last, skip=1)]


def _is_far_too_long(job: Job, prompt: str) -> bool:
    # A prompt with under 8 characters a token of the limit is not worth measuring, and 32 are enough to tell.
    limit = job.options.max_seq_length
    if not limit or len(prompt) <= 8 * limit:
        return False
    return len(job.tok.encode(prompt[: 32 * limit])) > limit


def _check_other_keys(job: Job, template: "Template", messages: list[Message], variables: Variables) -> None:
    keys: set[str] = set()
    for message in messages:
        if len(message) > 2:
            keys |= message.keys() - _READ_KEYS - (_OF_A_RESULT if message["role"] == "tool" else set())
    if keys:
        unread_keys = extra("extras.sources.unread_keys", f"A message with the key '{min(keys):.30}'")
        unread_keys.check_message_keys(job, template, messages, variables, keys)


# One turn


def find_turn(template: "Template", context: list[Message], message: Message, variables: Variables) -> Turn:
    """Return the generation prompt for `context`, and what the template writes after it for the message."""
    template.require_whole([*context, message], variables)

    # The turn is tried as it is, and then with thinking switched to suit it, unless the user has set that.
    switches: list[Variables] = [{}]
    names = [name for name in THINKING if name in template.names]
    if names and not any(name in variables or name in template.kwargs for name in THINKING):
        switches.append({names[0]: has_reasoning(message)})

    spelled = [template.spelling.of(one) for one in (*context, message)]
    prompts = []
    for switched in switches:
        prompt = template.run(spelled[:-1], variables | switched, prompt=True)
        whole = template.run(spelled, variables | switched, prompt=False)
        if whole.startswith(prompt):
            reply, end = template.cut_at_end(whole[len(prompt) :], message)
            if not fault_of(prompt, reply, message):
                return Turn(prompt, reply, end, switched)
        prompts.append((prompt, switched))

    rewritten = extra("extras.sources.rewritten_turns", "A chat template that moves or deletes a turn's text")
    return rewritten.find_turn(template, prompts, message, variables)


def has_reasoning(message: Message) -> bool:
    content = message["content"]
    return bool(message.get("reasoning_content")) or "</think>" in content or content.lstrip().startswith("<think>")


def fault_of(prompt: str, reply: str, message: Message) -> str:
    """Return what is wrong with this reply as the message's, or "" if nothing is."""
    content = message["content"]
    seam = prompt[-SEAM:] + reply[:SEAM]
    if has_reasoning(message) and _TWO_BLOCKS.search(seam) and not _TWO_BLOCKS.search(content[:SEAM]):
        return SECOND_BLOCK

    # The prompt may have written the tags that the content starts with.
    starts_with_tag = content.lstrip().startswith("<")
    if not _holds(reply, content) and not (starts_with_tag and _holds(prompt[-SEAM:] + reply, content)):
        return _loses(f"part of the reply {content!r:.60}")
    if not _holds(reply, message.get("reasoning_content") or ""):
        return _loses("reasoning_content")
    if not all(_holds(reply, str(call["function"]["name"])) for call in message.get("tool_calls", ())):
        return _loses("tool calls")
    return ""


def _loses(what: str) -> str:
    return f"the chat template would lose {what}; {WAY_OUT}"


def _holds(text: str, content: str) -> bool:
    """Return whether the content is in the text, whitespace aside. A template may write it as a string of JSON."""
    if content.strip() in text or as_json(content.strip())[1:-1] in text:
        return True
    return re.sub(r"\s+", "", content) in re.sub(r"\s+", "", text)


# What is known of a template

QUESTION = "Zq0Zq"
ANSWER = "Zq1Zq"
STUB_REPLY = {"role": "assistant", "content": ANSWER}
_STUB = {"role": "user", "content": QUESTION}
_STUB_FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}
_STUB_TOOLS = [{"type": "function", "function": _STUB_FUNCTION}]
_STUB_DOCUMENTS = [{"doc_id": 1, "title": "t", "text": "t"}]
_CALL_ID = "123456789"  # Mistral's template insists on nine characters
_OF_REPLY = "part of the reply"

_WRITTEN_IN_REPLIES = re.compile("think|tool.?call", re.I)  # tokens that a message may spell, and mean
_LIKE_A_MARKER = re.compile(r"<[|｜][^<>\s]+[|｜]>|<\w+_of_turn>")

# All that decides whether a template loses something of a chat. For each message it is the role, whether it has
# content, whether it has reasoning, and the number of its tool calls.
Outline = tuple[tuple[str, bool, bool, int], ...]


def template(tok: Tokenizer, has_tools: bool = False) -> "Template":
    """Return the tokenizer's template. As in `transformers`, a chat with tools may have one of its own."""
    source = tok.other_templates.get("tool_use", tok.template) if has_tools else tok.template
    if not source:
        raise UserError("This model has no chat template. Give --chat_template a Jinja file, or chatml.")
    if source not in tok.memo:
        try:
            tok.memo[source] = Template(tok, source)
        except BadRow as error:
            raise UserError(f"Even a question and its reply cannot be rendered: {error}.") from None
    return tok.memo[source]


def _all_templates(tok: Tokenizer) -> list["Template"]:
    return [template(tok, has_tools=True), template(tok)] if tok.template else []


def stop_ids(tok: Tokenizer) -> list[int]:
    """Return the ids of the EOS and of the other tokens that end a turn."""
    ends = [end for one in _all_templates(tok) for end in (one.call_end, one.end)]
    return [tok.added[end] for end in dict.fromkeys([tok.eos_token, *ends])]


def marker_ids(tok: Tokenizer) -> list[int]:
    """Return the ids of the added tokens that the template writes."""
    return sorted({tok.added[token] for one in _all_templates(tok) for token in one.written})


class Template:
    """A compiled template, and what rendering sentinels has shown about it."""

    def __init__(self, tok: Tokenizer, source: str) -> None:
        # {% generation %} only marks the replies, which are found without it. {% with %} is a block that does nothing.
        self.source = _GENERATION_TAG.sub(r"\1with", source)
        self.jinja, self.names = _compile(self.source)
        self.kwargs = tok.template_kwargs
        self.defaults = {**tok.other_named, **tok.named, "tools": None, "documents": None, **self.kwargs}
        self.spelling = Spelling(self._trial, bool(re.search("""["']tool["']""", source)) or source.endswith(CHATML))
        self._lost_fields = lru_cache(4096)(self._find_lost_fields)  # many chats share one outline

        prompt, whole = self._find_stub()
        _, _, after_question = whole.partition(QUESTION)
        if QUESTION not in prompt or ANSWER not in after_question:
            raise UserError("The chat template does not write a question and its reply. See --chat_template.")

        added = sorted((token for token in tok.added if token.strip()), key=len, reverse=True)
        self._find_end_of_turn(tok, added, after_question.partition(ANSWER)[2])
        self._find_markers(tok, added, prompt + whole)

    def render(self, messages: list[Message], variables: Variables, prompt: bool = True) -> str:
        return self.run(list(map(self.spelling.of, messages)), variables, prompt)

    def try_render(self, messages: list[Message], variables: Variables, prompt: bool = True) -> str:
        """Render a chat, or return "" if the template refuses it."""
        with suppress(BadRow):
            return self.render(messages, variables, prompt)
        return ""

    def run(self, messages: list[Message], variables: Variables, prompt: bool) -> str:
        """Render messages that are in the template's spelling already."""
        given = {**self.defaults, **variables, "messages": messages, "add_generation_prompt": prompt}
        try:
            return self.jinja.render(given, **{_DEADLINE: time.thread_time() + SECONDS_TO_RENDER})
        except TimeoutError:  # it is no bad row, since skipping each would take as long
            problem = f"The chat template has run for {SECONDS_TO_RENDER} seconds on one chat, and may loop for ever"
            raise UserError(f"{problem}. {WAY_OUT}.") from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRow(f"the chat template refuses it ({error}); {WAY_OUT}") from None

    def _find_stub(self) -> tuple[str, str]:
        """Find the least chat that the template takes, and return its prompt and its render with a reply."""
        # Some templates need a system message, tools, or a variable that comes with the rows.
        lists = {"tools": _STUB_TOOLS, "documents": _STUB_DOCUMENTS}
        blanks = dict.fromkeys(self.names - self.defaults.keys() - self.jinja.globals.keys(), "")
        errors = []
        for needs in ({}, lists, blanks | lists):
            for stub in ([_STUB], [{"role": "system", "content": "s"}, _STUB]):
                self.stub: list[Message] = stub
                self.needs: Variables = needs
                try:
                    return self.render(stub, needs), self.render([*stub, STUB_REPLY], needs, prompt=False)
                except BadRow as error:
                    errors.append(error)
        raise errors[0]

    def _find_end_of_turn(self, tok: Tokenizer, added: list[str], after_reply: str) -> None:
        """Find the first special token after a reply, which is often not the EOS. If there is none, the EOS serves."""
        ends = [token for token in added if token in after_reply]
        ends = [token for token in ends if token in tok.special] or ends
        self.end = min(ends, key=after_reply.index, default=tok.eos_token)

        # The EOS may come after that. If it does in every turn, and not only in a chat's last, it is the end.
        through_eos = "".join(after_reply.partition(tok.eos_token)[:2])
        if tok.eos_token in ends and f"Zq2Zq{through_eos}" in self._probe("user assistant user"):
            self.end = tok.eos_token
        self.trailer = after_reply[after_reply.index(self.end) if ends else len(after_reply.rstrip()) :]
        self.stops = (self.end, tok.eos_token)

        # If text can be cut at the end-of-turn token, its pieces are tokenized as the whole would be.
        self.splits = tok.encode(f"{self.end}a{self.end}").count(tok.added[self.end]) == 2

        # A call may end in a token of its own, which hands the turn to the tool.
        self.closers = [token for token in added if token[0] in "<[" and not _WRITTEN_IN_REPLIES.search(token)]
        _, _, call = self._probe("user call").partition("Zq2Zq")  # the second sentinel is the call's name
        _, self.call_end = self.cut_at_end(call, {"tool_calls": []})

    def _find_markers(self, tok: Tokenizer, added: list[str], stub_renders: str) -> None:
        """Find the tokens that give a chat its structure. A message that spells one must not forge a turn."""
        plain_turns = stub_renders + self._probe("system user assistant user")
        tool_turns = "".join(map(self._probe, ["user call", "user call tool", "user assistant tool"]))
        self.written = [token for token in added if token in plain_turns or token in tool_turns]
        self.unknown_markers = sorted(set(_LIKE_A_MARKER.findall(plain_turns)) - set(added))

        self.markers = {*self.stops, self.call_end, *tok.boundaries}
        for token in self.written:
            if (token in plain_turns or token in tok.special) and not _WRITTEN_IN_REPLIES.search(token):
                self.markers.add(token)

        # They are looked for in JSON, where a quote has a backslash before it.
        counted = {token for token in tok.special if token not in tok.own and not _WRITTEN_IN_REPLIES.search(token)}
        self.in_json = {as_json(token)[1:-1]: token for token in self.markers | counted}
        self.notable = re.compile("|".join(map(re.escape, sorted(self.in_json, key=len, reverse=True))))

    def _probe(self, roles: str) -> str:
        """Try to render sentinels in a chat of these roles, where "call" is a reply that calls a tool."""
        outline = [
            ("assistant", False, False, 1) if role == "call" else (role, True, False, 0) for role in roles.split()
        ]
        messages, tools, _ = _sentinels(tuple(outline), has_tools="call" in roles)
        return self.try_render(messages, self.needs | tools, prompt=not roles.endswith("call"))

    def _trial(self, messages: list[Message]) -> str:
        """Try to render messages as they are spelled, in a stub chat with thinking on."""
        chat = [*messages, _STUB] if messages[0]["role"] in ("system", "developer") else [*self.stub, *messages]
        for tools in ({}, {"tools": _STUB_TOOLS}):
            with suppress(BadRow):
                return self.run(chat, self.needs | dict.fromkeys(THINKING, True) | tools, prompt=False)
        return ""

    def stub_turn(self, message: Message, variables: Variables) -> str:
        """Return all that follows a stub question, with this message as its reply."""

        def after_question(content: str) -> str:
            chat = [*self.stub, message | {"content": content}]
            return self.render(chat, self.needs | variables, prompt=False).partition(QUESTION)[2]

        text = after_question(message["content"])
        if _holds(text, message["content"]):
            return text
        hidden = f"</{ESCAPE}think>"  # templates that delete reasoning find it by its closing tag
        return after_question(message["content"].replace("</think>", hidden)).replace(hidden, "</think>")

    def cut_at_end(self, written: str, message: Message) -> tuple[str, str]:
        """Given all that is written from a reply's start on, return the reply and the token that ends its turn."""
        if "tool_responses" in message and self.call_end in written:  # Gemma 4's: the results are the tool's to write
            return written.partition(self.call_end)[0], self.call_end
        if self.end in self.trailer and written.endswith(self.trailer):
            return written.removesuffix(self.trailer), self.end

        text = written.removesuffix(self.trailer.removeprefix(self.end))
        if "tool_calls" in message:
            trimmed = text.rstrip()
            for token in filter(trimmed.endswith, self.closers):
                return trimmed.removesuffix(token), token
        return text.partition(self.end)[0], self.end

    def escape(self, messages: list[Message], variables: Variables) -> tuple[list[Message], Variables, list[str]]:
        """Break up the markers that a chat spells, so that they stay text. Also return each special token found."""
        # As JSON the whole chat is one string, so one search reaches every field at any depth.
        text = as_json([messages, variables])
        if not is_unicode(text):
            raise BadRow(NOT_UNICODE)
        if not self.notable.search(text):
            return messages, variables, []

        found = []

        def broken_up(match: re.Match[str]) -> str:
            token = self.in_json[match[0]]
            found.append(token)
            return as_json(token[0] + ESCAPE + token[1:])[1:-1] if token in self.markers else match[0]

        text = as_json([list(map(self._without_own_end, messages)), variables])
        messages, variables = json.loads(self.notable.sub(broken_up, text))
        return messages, variables, found

    def _without_own_end(self, message: Message) -> Message:
        """Remove the end token that a reply spells at its end, since the template writes one."""
        trimmed = message["content"].rstrip()
        for stop in self.stops:
            if message["role"] == "assistant" and trimmed.endswith(stop):
                return message | {"content": trimmed.removesuffix(stop)}
        return message

    def require_documents(self, context: list[Message], variables: Variables) -> None:
        if "documents" not in variables:
            return
        prompt = self.render(context, variables, prompt=context[-1]["role"] != "assistant")
        for document in variables["documents"]:
            fields = document.values() if isinstance(document, dict) else [document]
            if not _holds(prompt, max((one for one in fields if isinstance(one, str)), key=len, default="")):
                raise BadRow(
                    _loses(f"its documents, such as {as_json(document):.60}; --columns documents= ignores them")
                )

    def require_whole(self, messages: list[Message], variables: Variables) -> None:
        """Raise if the template leaves out a field of this chat, which ends in a reply or a prompt."""
        outline = tuple(
            (one["role"], bool(one["content"]), bool(one.get("reasoning_content")), len(one.get("tool_calls", ())))
            for one in messages
        )
        lost = self._lost_fields(outline, bool(variables.get("tools")), settings_of(variables))
        if lost:
            raise BadRow(_loses(lost.replace(_OF_REPLY, f"{_OF_REPLY} {messages[-1]['content']!r:.60}")))

        # If it refuses sentinels, the chat's own words serve. They are a weaker test, as one may be there by chance.
        if lost is None:
            context = messages[:-1] if messages[-1]["role"] == "assistant" else messages
            text = self.render(context, variables)
            for message in context:
                if not _holds(text, message["content"].rpartition("</think>")[2]):
                    raise BadRow(_loses(f"a message of role '{message['role']}'"))

    def _find_lost_fields(self, outline: Outline, has_tools: bool, settings: str) -> str | None:
        """Name what the template leaves out of any chat of this outline, or return None if it refuses sentinels."""
        messages, tools, fields = _sentinels(outline, has_tools)
        variables = self.needs | json.loads(settings) | tools
        has_reply = messages[-1]["role"] == "assistant"
        try:
            text = self.render(messages[:-1] if has_reply else messages, variables)
        except BadRow:
            return None
        written = set(re.findall(r"(?=(Zq\d+Zq))", text))
        lost = [sentinel for sentinel in fields if sentinel not in written]

        # A reply's own fields may be written in either of two renders, and perhaps only with thinking on. If the
        # template refuses the reply, the chat's own render will give its reason.
        if has_reply:
            of_reply = as_json(messages[-1])
            variables = dict.fromkeys(THINKING, True) | variables
            text = self.try_render(messages, variables, prompt=False) or of_reply
            with suppress(BadRow):
                text += self.stub_turn(messages[-1], variables)
            lost = [sentinel for sentinel in lost if sentinel not in of_reply or sentinel not in text]
        return " and ".join(dict.fromkeys(fields[sentinel] for sentinel in lost))


def settings_of(variables: Variables) -> str:
    """Return the variables that change how a template writes, and not only what, as JSON that can key a cache."""
    settings = {name: value for name, value in variables.items() if name not in ("tools", "documents")}
    if variables.get("documents"):
        settings["documents"] = _STUB_DOCUMENTS
    return as_json(settings) if settings else "{}"


def _sentinels(outline: Outline, has_tools: bool) -> tuple[list[Message], Variables, dict[str, str]]:
    """Return a chat of this outline with a sentinel in every field, its tools, and what each sentinel stands for."""
    fields: dict[str, str] = {}

    def sentinel(what: str) -> str:
        word = f"Zq{len(fields) + 1}Zq"
        fields[word] = what
        return word

    messages = []
    for index, (role, has_content, reasons, call_count) in enumerate(outline):
        message: Message = {"role": role, "content": ""}
        is_reply = role == "assistant" and index == len(outline) - 1
        if has_content:
            message["content"] = sentinel(_OF_REPLY if is_reply else f"a message of role '{role}'")
        if reasons and is_reply:  # earlier reasoning may be left out
            message["reasoning_content"] = sentinel("reasoning_content")
        for _ in range(call_count):
            message.setdefault("tool_calls", []).append(_call(sentinel("tool calls"), {"x": sentinel("tool calls")}))
        if role == "tool":
            message |= {"tool_call_id": _CALL_ID, "name": "f"}
        messages.append(message)

    if not has_tools:
        return messages, {}, fields
    function = _STUB_FUNCTION | {"name": sentinel("the list of tools")}
    return messages, {"tools": [{"type": "function", "function": function}]}, fields


def _call(name: str, arguments: object) -> dict[str, Any]:
    return {"id": _CALL_ID, "type": "function", "function": {"name": name, "arguments": arguments}}


class Spelling:
    """The few things that templates spell differently: a tool's role and result, reasoning, and a call's arguments.

    A message is given to the template as its row spelled it, unless a trial shows that this would be lost.
    """

    def __init__(self, trial: Callable[[list[Message]], str], has_tool_role: bool) -> None:
        self.trial = trial
        self.has_tool_role = has_tool_role
        self.role = cache(self._role)
        self.reasoning_key = cache(self._reasoning_key)
        self.takes_object = cache(self._takes_object)
        self.call_form = cache(self._call_form)

    def of(self, message: Message) -> Message:
        if len(message) == 2 and message["role"] in ("system", "user", "assistant"):
            return message

        message = dict(message)
        spelled = message.pop(SPELLED, {})
        if message["role"] in ("tool", "developer"):
            message["role"] = self.role(spelled.get("role", message["role"]), spelled.get("is_translated", False))
        if "result" in spelled and self.takes_object(message["role"], isinstance(spelled["result"], list)):
            message["content"] = spelled["result"]
        if message.get("reasoning_content"):
            key = self.reasoning_key(spelled.get("reasoning", "reasoning_content"))
            message[key] = message.pop("reasoning_content")
        if "tool_calls" in message:
            calls = message["tool_calls"] = list(message["tool_calls"])
            for index, string in enumerate(spelled.get("arguments", [None] * len(calls))):
                takes_string, no_content = self.call_form(string is not None)
                message["content"] = message["content"] or no_content
                if takes_string:
                    function = calls[index]["function"]
                    arguments = string or as_json(function["arguments"])
                    calls[index] = calls[index] | {"function": function | {"arguments": arguments}}
        return message

    def _role(self, spelled: str, is_translated: bool) -> str:
        roles = [spelled, "system"] if spelled == "developer" else [spelled, "tool", "observation", "ipython"]
        # Many templates write any role that they are given. That does not show that the model knows ShareGPT's.
        if is_translated and self.has_tool_role:
            roles.insert(0, "tool")
        return next((role for role in roles if ANSWER in self._trial_of(role, ANSWER)), spelled)

    def _takes_object(self, role: str, is_list: bool) -> bool:
        """Return whether a tool's result may be an object. A template that would print it as Python gets JSON."""
        result = {"x": ANSWER}
        text = self._trial_of(role, [result] if is_list else result)
        return ANSWER in text and str(result) not in text

    def _trial_of(self, role: str, content: object) -> str:
        message = {"role": role, "content": content, "tool_call_id": _CALL_ID, "name": "f"}
        if role in ("system", "developer"):
            return self.trial([message])
        return "".join(self.trial([reply, message]) for reply in self._replies())

    def _reasoning_key(self, spelled: str) -> str:
        for key in (spelled, *REASONING_KEYS):
            if any(ANSWER in self.trial([reply | {key: ANSWER}]) for reply in self._replies()):
                return key
        return spelled

    def _replies(self) -> list[Message]:
        """Return two replies, since some templates write a tool's result or reasoning only beside a call."""
        calling = {"role": "assistant", "content": "", "tool_calls": [_call("f", {})]}
        return [{"role": "assistant", "content": "a"}, self.of(calling)]

    def _call_form(self, is_string: bool) -> tuple[bool, str | None]:
        """Return whether a call's arguments are to be a string, and the content of a message that has only calls."""
        string = as_json({"x": ANSWER})
        for as_string in (is_string, not is_string):
            for no_content in ("", None):
                call = _call("f", string if as_string else {"x": ANSWER})
                text = self.trial([{"role": "assistant", "content": no_content, "tool_calls": [call]}])

                # A template that wants an object may quote a string again, or put it between braces of its own.
                keeps_string = string in text and f"{{{string}}}" not in text
                if keeps_string if as_string else ANSWER in text:
                    return as_string, no_content
        return False, ""


# Jinja. A template is untrusted, so it runs in the sandbox and with a limit on its time.

TODAY = datetime(2025, 1, 1)  # fixed, so that a resume on another day sees the same data
SECONDS_TO_RENDER = 5  # of processor time, for one chat. The longest real ones take well under one
_DEADLINE = "deadline!"  # a render's variable, by a name that no template can spell
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")


class Namespace(jinja2.utils.Namespace):
    """It hides the attributes that start with an underscore, with which a template could pose as another object."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_"):
            return object.__getattribute__(self, name)
        return jinja2.utils.Namespace.__getattribute__(self, name)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["**"])  # 9 ** 9 ** 9 needs no loop to take for ever

    def call_binop(self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and right * left.bit_length() > 2**16:
            raise OverflowError("a power is too large")
        return left**right


@jinja2.pass_context
def _check_time(context: jinja2.runtime.Context, _: object) -> None:
    if time.thread_time() > context.get(_DEADLINE, math.inf):
        raise TimeoutError


def _to_json(value: object, ensure_ascii: bool = False, **style: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **style)


def _raise_exception(message: str) -> None:
    raise jinja2.TemplateError(message)


def _compile(source: str) -> tuple[jinja2.Template, set[str]]:
    """Compile a template as `transformers` does. Also return the names that it reads."""
    jinja = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters.update(tojson=_to_json, check_time=_check_time)
    jinja.globals.update(raise_exception=_raise_exception, strftime_now=TODAY.strftime, namespace=Namespace)
    jinja.globals["dict"] = lambda *items, **named: dict(*items, **named)  # the class would expose its methods

    try:
        tree = jinja.parse(source)
        names = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}

        # All that can repeat first looks at the clock.
        for node in list(tree.find_all((nodes.For, nodes.Macro, nodes.Block))):
            check = nodes.ExprStmt(nodes.Filter(nodes.Const(None), "check_time", [], [], None, None))
            node.body.insert(0, check.set_lineno(node.lineno).set_environment(jinja))  # type: ignore
        compiled = jinja.from_string(tree)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"The chat template is not valid Jinja: line {error.lineno}: {error}. {WAY_OUT}") from None
    compiled.globals = dict(compiled.globals)  # every render copies it, and a ChainMap is slow to copy
    return compiled, names
