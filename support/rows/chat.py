"""A chat template, and what is known of it: how a turn ends, which tokens are its markers, and what it would lose.

A template is a program, so what it does is found by trying it. It is given *sentinels*, words like Zq1Zq that no
template has of its own, and its output shows where each went, what surrounds it, and which were lost. turns.py uses
that to find each turn's prompt and reply.
"""

import json
import re
from contextlib import suppress
from functools import lru_cache
from os.path import commonprefix
from typing import NamedTuple

from jinja2 import Environment, nodes

from support import BadRow, UserError
from support.rows import sandbox, turns
from support.rows.messages import Message, Tools, read_call, read_tools
from support.rows.row import NOT_UNICODE, is_unicode
from support.rows.sandbox import WAY_OUT
from support.rows.spelling import CALL_ID, Spelling
from support.rows.tokenizer import CHATML, ESCAPE, Tokenizer
from support.rows.turns import THINKING, Variables, holds
from support.rows.values import as_json

_QUESTION = "Zq0Zq"
_ANSWER = "Zq1Zq"
STUB = {"role": "user", "content": _QUESTION}
_STUB_REPLY = {"role": "assistant", "content": _ANSWER}
_OF_REPLY = "part of the reply"
_STUB_SYSTEM = {"role": "system", "content": "s"}
_STUB_TOOL = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}
_STUB_DOCUMENTS = [{"doc_id": 1, "title": "t", "text": "t"}]

_WRITTEN_IN_REPLIES = re.compile("think|tool.?call", re.I)  # tokens that a message may spell, and mean
_LIKE_A_MARKER = re.compile(r"<[|｜][^<>\s]+[|｜]>|<\w+_of_turn>")
_LIKE_AN_END = re.compile(
    r"(end|begin|start).?of.?(text|turn|sentence)|im_(start|end)|\b(eo[stm]|bos|end)(_id)?\b|</?s>"
)
_UNFINISHED_TAG = re.compile(r"<[^<>]*\Z|\[[^\[\]]*\Z")
_TOOL_ROLE = re.compile("""["']tool["']""")

# With these names a template can count messages, or read distant ones. The idioms below use them and do neither.
_NONLOCAL_NAMES = {"messages", "loop_messages", "loop", "namespace", "cycler", "joiner"}
_IDIOMS = Environment().parse(
    "{{ loop.first }}{{ loop.last }}{{ loop.index0 == 0 }}{{ loop.index0 % 2 }}{{ messages | length != 0 }}"
    "{{ messages[0] }}{{ messages[loop.index0 - 1] }}{{ messages[loop.index0 + 1] }}"
    "{% set messages = messages[1:] %}{% set loop_messages = messages[1:] %}{% set loop_messages = messages %}"
)
_LOCAL_NODES = [*_IDIOMS.body[0].iter_child_nodes(), *_IDIOMS.body[1:]]


class MessageOutline(NamedTuple):
    """All that decides whether a template loses something of a message."""

    role: str
    has_content: bool
    has_reasoning: bool
    tool_calls: int


Outline = tuple[MessageOutline, ...]


class SentinelChat(NamedTuple):
    messages: list[Message]
    tools: Tools
    fields: dict[str, str]  # each sentinel that must be written, and what it stands for


class Turn(NamedTuple):
    prompt: str
    reply: str  # without its end-of-turn token


class Opening(NamedTuple):
    """What follows a question. With a question Q and a reply R, a template like DeepSeek's writes these two:

    the generation prompt    <|User|>Q<|Assistant|><think>       Q, head, opener
    the whole chat           <|User|>Q<|Assistant|>R<|end|>      Q, head, R, trailer
    """

    head: str
    opener: str


class Escaped(NamedTuple):
    messages: list[Message]
    variables: Variables
    markers: int  # how many were broken up
    special: set[str]  # other special tokens that it spells, and that stay tokens


class Template:
    """A compiled template, and what rendering sentinels has shown about it."""

    def __init__(self, tok: Tokenizer, source: str = "") -> None:
        source = source or tok.template
        self.jinja = sandbox.compile_template(source)
        tree = sandbox.parse(source, self.jinja.environment)
        self.names = sandbox.variables_in(tree)
        self.is_local = _is_local(tree)
        self.named = tok.named
        self.kwargs = tok.template_kwargs
        self.defaults = {**tok.other_named, **tok.named, "tools": None, "documents": None, **self.kwargs}
        self.spelling = Spelling(self._trial, bool(_TOOL_ROLE.search(source)) or source.endswith(CHATML))

        # Many chats share one outline, and most share their settings.
        self.check = lru_cache(4096)(self.refuse_losses)
        self._opening = lru_cache(64)(self._find_opening)

        prompt, whole = self._find_stub()
        _, _, after_question = whole.partition(_QUESTION)
        if _QUESTION not in prompt or _ANSWER not in after_question:
            raise UserError("The chat template does not write a question and its reply. See --chat_template.")

        added = sorted((token for token in tok.added if token.strip()), key=len, reverse=True)
        _, _, after_reply = after_question.partition(_ANSWER)
        self._find_end_of_turn(tok, added, after_reply)
        self._find_markers(tok, added, prompt + whole)

    def _find_stub(self) -> tuple[str, str]:
        """The least chat that the template takes, and its two renders. Some need tools, or a variable of the row's."""
        extras = {"tools": read_tools([_STUB_TOOL]), "documents": _STUB_DOCUMENTS}
        blanks = dict.fromkeys(self.names - self.defaults.keys() - self.jinja.globals.keys(), "")
        errors = []
        for needs in ({}, extras, blanks | extras):
            for stub in ([STUB], [_STUB_SYSTEM, STUB]):
                self.stub: list[Message] = stub
                self.needs: Variables = needs
                try:
                    prompt = self.render(stub, variables=needs)
                    return prompt, self.render([*stub, _STUB_REPLY], prompt=False, variables=needs)
                except BadRow as error:
                    errors.append(error)
        raise errors[0]

    def _find_end_of_turn(self, tok: Tokenizer, added: list[str], after_reply: str) -> None:
        """It is the first special token after a reply, and often not the EOS. If there is none, the EOS serves."""
        ends = [token for token in added if token in after_reply]
        ends = [token for token in ends if token in tok.special] or ends
        if ends:
            self.end = min(ends, key=after_reply.index)

            # The EOS may come after that. If it does in every turn, and not only in a chat's last, it is the end.
            through_eos = "".join(after_reply.partition(tok.eos_token)[:2])
            if tok.eos_token in ends and f"Zq2Zq{through_eos}" in self.attempt(["user", "assistant", "user"]):
                self.end = tok.eos_token
            trailer_start = after_reply.index(self.end)
        else:
            self.end = tok.eos_token
            trailer_start = len(after_reply.rstrip())
        self.trailer = after_reply[trailer_start:]
        self.end_id = tok.added[self.end]
        self.stops = (self.end, tok.eos_token)

        # Whether text can be cut at the end-of-turn token and encoded piece by piece, with the same result.
        self.splits = tok.encode(f"{self.end}a{self.end}").count(self.end_id) == 2

        # A call may end in a token of its own, which hands the turn to the tool.
        self.closers = [token for token in added if token[0] in "<[" and not _WRITTEN_IN_REPLIES.search(token)]
        _, _, call = self.attempt(["user", "call"]).partition("Zq2Zq")  # the second sentinel is the call's name
        _, self.call_end = self.cut_at_end(call, {"tool_calls": []})

    def _find_markers(self, tok: Tokenizer, added: list[str], stub_renders: str) -> None:
        """Markers are the tokens that give a chat its structure. A message that spells one must not forge a turn."""
        plain_turns = stub_renders + self.attempt(["system", "user", "assistant", "user"])
        tool_turns = self.attempt(["user", "call"]) + self.attempt(["user", "call", "tool"])
        tool_turns += self.attempt(["user", "assistant", "tool"])
        self.written = [token for token in added if token in plain_turns or token in tool_turns]

        self.markers = {*self.stops, self.call_end, *tok.named.values()}
        self.markers.update(token for token in tok.special if _LIKE_AN_END.search(token))
        for token in self.written:
            is_structure = token in plain_turns or token in tok.special
            if is_structure and not _WRITTEN_IN_REPLIES.search(token):
                self.markers.add(token)

        # They are looked for in JSON, where a quote has a backslash before it.
        counted = {token for token in tok.special if token not in tok.own and not _WRITTEN_IN_REPLIES.search(token)}
        self.in_json = {as_json(token)[1:-1]: token for token in self.markers | counted}
        self.notable = re.compile("|".join(map(re.escape, sorted(self.in_json, key=len, reverse=True))))

        # These look like markers, but the vocabulary lacks them. The report says so.
        self.unknown = sorted(set(_LIKE_A_MARKER.findall(plain_turns)) - set(added))

    def render(
        self, messages: list[Message], tools: Tools = None, prompt: bool = True, variables: Variables | None = None
    ) -> str:
        """Of messages as they are: `spelling.of` has not been applied."""
        given = {**self.defaults, **(variables or {}), "messages": messages, "add_generation_prompt": prompt}
        if tools:
            given["tools"] = tools
        return sandbox.run(self.jinja, given)

    def attempt(self, roles: list[str]) -> str:
        """The render of a chat of these roles, or nothing if it is refused. "call" is a reply that calls a tool."""
        outline = []
        for role in roles:
            if role == "call":
                outline.append(MessageOutline("assistant", has_content=False, has_reasoning=False, tool_calls=1))
            else:
                outline.append(MessageOutline(role, has_content=True, has_reasoning=False, tool_calls=0))
        chat = sentinels(tuple(outline), has_tools="call" in roles)
        messages = list(map(self.spelling.of, chat.messages))
        with suppress(BadRow):
            return self.render(messages, chat.tools, prompt=roles[-1] != "call", variables=self.needs)
        return ""

    def _trial(self, messages: list[Message]) -> str:
        """A stub chat with these messages in it, and with thinking on; or nothing if it is refused."""
        chat = [*self.stub, *messages]
        if messages[0]["role"] in ("system", "developer"):
            chat = [*messages, STUB]
        variables = self.needs | dict.fromkeys(THINKING, True)
        for tools in (None, read_tools([_STUB_TOOL])):
            with suppress(BadRow):
                return self.render(chat, tools, prompt=False, variables=variables)
        return ""

    # What turns.py builds on

    def opening(self, variables: Variables) -> Opening:
        return self._opening(_settings_of(variables))

    def _find_opening(self, settings: str) -> Opening:
        variables = self.needs | json.loads(settings)
        _, _, invitation = self.render(self.stub, variables=variables).partition(_QUESTION)
        head = commonprefix([invitation, self.stub_turn(_STUB_REPLY, variables)])
        if head != invitation:  # <think> and </think> start alike, but have nothing in common
            head = _UNFINISHED_TAG.sub("", head)
        return Opening(head, invitation.removeprefix(head))

    def stub_turn(self, message: Message, variables: Variables) -> str:
        """All that follows a stub question, where this message is its reply."""

        def after_question(reply: Message) -> str:
            text = self.render([*self.stub, self.spelling.of(reply)], prompt=False, variables=self.needs | variables)
            return text.partition(_QUESTION)[2]

        text = after_question(message)
        if holds(text, message["content"]):
            return text
        masked, stand_in = turns.with_reasoning_hidden(message)
        return after_question(masked).replace(stand_in, "</think>")

    def cut_at_end(self, written: str, message: Message) -> tuple[str, str]:
        """What is written from a reply's start on, to the reply itself and the token that ends its turn."""
        if "tool_responses" in message and self.call_end in written:  # Gemma 4's: the results are the tool's to write
            return written.partition(self.call_end)[0], self.call_end
        if self.end in self.trailer and written.endswith(self.trailer):
            return written.removesuffix(self.trailer), self.end

        text = written.removesuffix(self.trailer.removeprefix(self.end))
        if "tool_calls" in message:
            trimmed = text.rstrip()
            for token in self.closers:
                if trimmed.endswith(token):
                    return trimmed.removesuffix(token), token
        return text.partition(self.end)[0], self.end

    def require_whole(self, messages: list[Message], variables: Variables) -> None:
        """Raise if the template leaves out a field of this chat, which ends in a reply or a prompt."""
        outline = tuple(map(_outline_of, messages))
        try:
            if self.check(outline, bool(variables.get("tools")), _settings_of(variables)):
                return
        except BadRow as error:
            raise BadRow(str(error).replace(_OF_REPLY, f"{_OF_REPLY} {messages[-1]['content']!r:.60}")) from None

        # The template refuses sentinels. The chat's own words are a weaker test, since one may be there by chance.
        context = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        text = self.render(list(map(self.spelling.of, context)), variables=variables)
        for message in context:
            if not holds(text, message["content"].rpartition("</think>")[2]):
                raise BadRow(f"the chat template would lose a message of role '{message['role']}'; {WAY_OUT}")

    def refuse_losses(self, outline: Outline, has_tools: bool, settings: str = "{}") -> bool:
        """Raise if the template leaves out a field of any chat of this outline. Returns whether that could be tried."""
        messages, tools, fields = sentinels(outline, has_tools)
        variables = self.needs | json.loads(settings) | ({"tools": tools} if tools else {})
        spelled = list(map(self.spelling.of, messages))
        has_reply = messages[-1]["role"] == "assistant"
        try:
            text = self.render(spelled[:-1] if has_reply else spelled, variables=variables)
        except BadRow:
            return False

        # A reply's own fields may be written in either of two renders, and perhaps only with thinking on.
        written = set(re.findall(r"(?=(Zq\d+Zq))", text))
        lost = [sentinel for sentinel in fields if sentinel not in written]
        if has_reply:
            variables = dict.fromkeys(THINKING, True) | variables
            with suppress(BadRow):
                text += self.stub_turn(messages[-1], variables)
            try:
                text += self.render(spelled, prompt=False, variables=variables)
            except BadRow:  # the chat's own render will give the template's reason
                text += as_json(messages[-1])
            of_reply = as_json(messages[-1])
            lost = [sentinel for sentinel in lost if sentinel not in of_reply or sentinel not in text]

        if lost:
            listed = " and ".join(dict.fromkeys(fields[sentinel] for sentinel in lost))
            raise BadRow(f"the chat template would lose {listed}; {WAY_OUT}")
        return True

    def escape(self, messages: list[Message], variables: Variables) -> Escaped:
        """Break up the markers that a chat spells, and count them. A reply's own last end token is removed instead."""
        # As JSON the whole chat is one string, so one search reaches every field at any depth.
        text = as_json([messages, variables])
        if not is_unicode(text):
            raise BadRow(NOT_UNICODE)
        if not self.notable.search(text):
            return Escaped(messages, variables, 0, set())

        found = []

        def broken_up(match: re.Match[str]) -> str:
            token = self.in_json[match[0]]
            found.append(token)
            if token not in self.markers:
                return match[0]
            return as_json(token[0] + ESCAPE + token[1:])[1:-1]

        messages = [self._without_own_end(message) for message in messages]
        messages, variables = json.loads(self.notable.sub(broken_up, as_json([messages, variables])))
        count = sum(token in self.markers for token in found)
        return Escaped(messages, variables, count, set(found) - self.markers)

    def _without_own_end(self, message: Message) -> Message:
        trimmed = message["content"].rstrip()
        for stop in self.stops:
            if message["role"] == "assistant" and trimmed.endswith(stop):
                return message | {"content": trimmed.removesuffix(stop)}
        return message

    # For other programs: the same for a chat whose only variable is its tools

    def escaped(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools, int]:
        chat = self.escape(messages, {"tools": tools})
        return chat.messages, chat.variables["tools"], chat.markers

    def prompt(self, messages: list[Message], tools: Tools, reply: list[Message]) -> str:
        """The generation prompt, if the template loses nothing of it, nor of `reply` (one message or none)."""
        self.require_whole(messages + reply, {"tools": tools})
        return self.render(list(map(self.spelling.of, messages)), tools)

    def reply(self, message: Message) -> str:
        written = self.stub_turn(message, {}).removeprefix(self.opening({}).head)
        return self.cut_at_end(written, message)[0]

    def turn(self, messages: list[Message], tools: Tools, message: Message) -> Turn:
        found = turns.exchange(self, messages, message, {"tools": tools})
        return Turn(found.prompt, found.reply)


def _is_local(node: nodes.Node, depth: int = 0) -> bool:
    """Whether a template writes each message from only that one, its neighbours and the chat's first few."""
    if isinstance(node, nodes.Name):
        return node.name not in _NONLOCAL_NAMES
    is_main_loop = depth == 1 and isinstance(node, nodes.For) and isinstance(node.iter, nodes.Name) and not node.test
    children = node.iter_child_nodes(exclude=["iter"] if is_main_loop else [])
    return node in _LOCAL_NODES or all(_is_local(child, depth + 1) for child in children)


def _settings_of(variables: Variables) -> str:
    """The variables that change how a template writes, and not only what, as a key for a cache."""
    if not variables:
        return "{}"
    settings = {name: value for name, value in variables.items() if name not in ("tools", "documents")}
    if variables.get("documents"):
        settings["documents"] = _STUB_DOCUMENTS
    return as_json(settings)


def _outline_of(message: Message) -> MessageOutline:
    return MessageOutline(
        message["role"],
        bool(message["content"]),
        bool(message.get("reasoning_content")),
        len(message.get("tool_calls", ())),
    )


def sentinels(outline: Outline, has_tools: bool) -> SentinelChat:
    """A chat of this outline, with a sentinel of its own in every field."""
    fields: dict[str, str] = {}

    def sentinel(what: str) -> str:
        word = f"Zq{len(fields) + 1}Zq"
        fields[word] = what
        return word

    messages = []
    for index, (role, has_content, has_reasoning, call_count) in enumerate(outline):
        message: Message = {"role": role, "content": ""}
        is_reply = role == "assistant" and index == len(outline) - 1
        if has_content:
            message["content"] = sentinel(_OF_REPLY if is_reply else f"a message of role '{role}'")
        if has_reasoning and is_reply:  # earlier reasoning may be left out
            message["reasoning_content"] = sentinel("reasoning_content")
        for _ in range(call_count):
            name = sentinel("tool calls")
            arguments = {"x": sentinel("tool calls")}
            call = read_call({"id": CALL_ID, "name": name, "arguments": arguments})
            message.setdefault("tool_calls", []).append(call)
        if role == "tool":
            message |= {"tool_call_id": CALL_ID, "name": "f"}
        messages.append(message)

    tools = None
    if has_tools:
        tools = read_tools([_STUB_TOOL | {"name": sentinel("the list of tools")}])
    return SentinelChat(messages, tools, fields)


def template(tok: Tokenizer, has_tools: bool = False) -> Template:
    """The tokenizer's template, compiled once. As in `transformers`, a chat with tools may have one of its own."""
    source = tok.other_templates.get("tool_use", tok.template) if has_tools else tok.template
    if not source:
        raise UserError("This model has no chat template. Give --chat_template a Jinja file, or chatml.")
    if source not in tok.memo:
        try:
            tok.memo[source] = Template(tok, source)
        except BadRow as error:
            raise UserError(f"Even a question and its reply cannot be rendered: {error}.") from None
    return tok.memo[source]


def _all_templates(tok: Tokenizer) -> list[Template]:
    return [template(tok, has_tools=True), template(tok)] if tok.template else []


def stop_ids(tok: Tokenizer) -> list[int]:
    """The EOS, and any other tokens that end a turn."""
    ends = [tok.eos_token]
    for one in _all_templates(tok):
        ends += [one.call_end, one.end]
    return [tok.added[end] for end in dict.fromkeys(ends)]


def marker_ids(tok: Tokenizer) -> list[int]:
    """The added tokens that the template writes."""
    return sorted({tok.added[token] for one in _all_templates(tok) for token in one.written})
