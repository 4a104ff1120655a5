"""A chat to prompts and replies, through its template.

Each assistant turn is trained in the context in which it would be generated. Its prompt is the template's generation
prompt for the messages before it. Its reply is what the template writes for it after a stub user turn.

A template is a program, so what it does is found by trying it. It is given *sentinels*, words like Zq1Zq that no
template has of its own, and its output shows where each went, what surrounds it, and which were lost.
"""

import json
import math
import re
import time
from datetime import datetime
from functools import lru_cache
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2.ext
import jinja2.sandbox
from jinja2 import nodes

from support import BadRow, UserError, _released_names
from support.messages import Message, Tools, as_json, lower_keys, read_call, read_messages, read_tools
from support.rows import NOT_UNICODE, is_unicode
from support.tokenizer import ESCAPE, Tokenizer

if not TYPE_CHECKING:
    __getattr__ = _released_names(__name__)

TODAY = datetime(2025, 1, 1)  # fixed, so that a resume on another day sees the same data

_SECONDS_TO_RENDER = 5  # of processor time, for one chat. The longest real ones take well under one
_DEADLINE = "deadline!"  # a render's variable, by a name that no template can spell
_WAY_OUT = "--chat_template takes another, or chatml"

_QUESTION = "Zq0Zq"
_ANSWER = "Zq1Zq"
STUB = {"role": "user", "content": _QUESTION}
_STUB_REPLY = {"role": "assistant", "content": _ANSWER}
_CALL_ID = "123456789"  # Mistral's template insists on nine characters

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")
_WRITTEN_IN_REPLIES = re.compile("think|tool.?call", re.I)  # tokens that a message may spell, and mean
_LIKE_A_MARKER = re.compile(r"<[|｜][^<>\s]+[|｜]>|<\w+_of_turn>")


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


class Escaped(NamedTuple):
    messages: list[Message]
    tools: Tools
    markers: int  # how many were broken up


class Prompt(NamedTuple):
    ids: list[int]
    markers: int  # how many were kept as text


class Namespace(jinja2.utils.Namespace):
    """Templates are untrusted. With underscore attributes of its own, one could pose as another object."""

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
def _check_the_time(context: jinja2.runtime.Context, _: object) -> None:
    if time.thread_time() > context.get(_DEADLINE, math.inf):
        raise TimeoutError


def _with_time_checks(tree: nodes.Template) -> nodes.Template:
    """All that can repeat first looks at the clock."""
    for node in list(tree.find_all((nodes.For, nodes.Macro, nodes.Block))):
        check = nodes.ExprStmt(nodes.Filter(nodes.Const(None), "check_the_time", [], [], None, None))
        node.body.insert(0, check.set_lineno(node.lineno).set_environment(tree.environment))  # type: ignore
    return tree


def compile_template(source: str) -> jinja2.Template:
    """The environment that `transformers` gives a template."""

    def raise_exception(message: str) -> None:
        raise jinja2.TemplateError(message)

    def tojson(value: object, ensure_ascii: bool = False, **style: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **style)

    jinja = _Sandbox(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[jinja2.ext.loopcontrols],
    )
    jinja.filters["tojson"] = tojson
    jinja.filters["check_the_time"] = _check_the_time
    jinja.globals["raise_exception"] = raise_exception
    jinja.globals["strftime_now"] = TODAY.strftime
    jinja.globals["namespace"] = Namespace
    jinja.globals["dict"] = lambda *items, **named: dict(*items, **named)  # the class would expose its methods

    # {% generation %} only marks the replies, which are found without it. {% with %} is a block that does nothing.
    source = _GENERATION_TAG.sub(r"\1with", source)
    try:
        compiled = jinja.from_string(_with_time_checks(jinja.parse(source)))
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"The chat template is not valid Jinja: line {error.lineno}: {error}. {_WAY_OUT}") from None
    compiled.globals = dict(compiled.globals)  # every render copies it, and a ChainMap is slow to copy
    return compiled


class Template:
    """A compiled template, and what rendering sentinels has shown about it.

    With a question Q and a reply R, a template like DeepSeek's writes these two, and they part where `head` ends:

        the generation prompt    <|User|>Q<|Assistant|><think>       head, opener
        the whole chat           <|User|>Q<|Assistant|>R<|end|>      head, R, trailer
    """

    def __init__(self, tok: Tokenizer) -> None:
        self.jinja = compile_template(tok.template)
        self.named = tok.named
        self.check = lru_cache(4096)(self.refuse_losses)  # many chats share one outline

        prompt = self.render([STUB])
        whole = self.render([STUB, _STUB_REPLY], prompt=False)
        before_question, _, after_question = whole.partition(_QUESTION)
        if _QUESTION not in prompt or _ANSWER not in after_question:
            raise UserError("The chat template does not write a question and its reply. See --chat_template.")

        _, _, invitation = prompt.partition(_QUESTION)
        shared = commonprefix([invitation, after_question])
        self.head = before_question + _QUESTION + shared  # what comes before any reply to the stub
        self.opener = invitation.removeprefix(shared)  # what only a generation prompt has: "<think>\n"

        added = [token for token in tok.added if token.strip()]
        _, _, after_reply = after_question.partition(_ANSWER)
        self._find_end_of_turn(tok, added, after_reply)
        self._find_markers(tok, added, prompt + whole)

    def _find_end_of_turn(self, tok: Tokenizer, added: list[str], after_reply: str) -> None:
        """It is the first added token after a reply, and often not the EOS. If there is none, the EOS serves."""
        longest_first = sorted(added, key=len, reverse=True)
        ends = [token for token in longest_first if token in after_reply]
        if ends:
            self.end = min(ends, key=after_reply.index)
            trailer_start = after_reply.index(self.end)
        else:
            self.end = tok.eos_token
            trailer_start = len(after_reply.rstrip())
        self.trailer = after_reply[trailer_start:]
        self.end_id = tok.added[self.end]
        self.stops = (self.end, tok.eos_token)

        # Whether text can be cut at the end-of-turn token and encoded piece by piece, with the same result.
        self.splits = tok.encode(f"{self.end}a{self.end}").count(self.end_id) == 2

    def _find_markers(self, tok: Tokenizer, added: list[str], stub_renders: str) -> None:
        """Markers are the tokens that give a chat its structure. A message that spells one must not forge a turn."""
        turns = stub_renders + self.attempt(["system", "user", "assistant", "user"])
        tool_turns = self.attempt(["user", "call", "tool"])
        self.written = [token for token in added if token in turns or token in tool_turns]

        markers = {*self.stops, tok.named.get("bos_token", self.end)}
        for token in self.written:
            is_structure = token in turns or token in tok.special
            if is_structure and not _WRITTEN_IN_REPLIES.search(token):
                markers.add(token)
        longest_first = sorted(markers, key=len, reverse=True)
        self.markers = re.compile("|".join(map(re.escape, longest_first)))

        # These look like markers, but the vocabulary lacks them. The report says so.
        self.unknown = sorted(set(_LIKE_A_MARKER.findall(turns)) - set(added))

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = True) -> str:
        variables = {
            **self.named,
            "messages": messages,
            "tools": tools,
            "documents": None,
            "add_generation_prompt": prompt,
            _DEADLINE: time.thread_time() + _SECONDS_TO_RENDER,
        }
        try:
            return self.jinja.render(variables)
        except TimeoutError:  # it is no bad row, since skipping each would take as long
            problem = f"The chat template has run for {_SECONDS_TO_RENDER} seconds on one chat, and may loop for ever"
            raise UserError(f"{problem}. {_WAY_OUT}.") from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRow(f"the chat template refuses it ({error}); {_WAY_OUT}") from None

    def attempt(self, roles: list[str]) -> str:
        """The render of a chat of these roles, or nothing if it is refused. "call" is a reply that calls a tool."""
        outline = []
        for role in roles:
            if role == "call":
                outline.append(MessageOutline("assistant", has_content=False, has_reasoning=False, tool_calls=1))
            else:
                outline.append(MessageOutline(role, has_content=True, has_reasoning=False, tool_calls=0))
        chat = sentinels(tuple(outline), has_tools="tool" in roles)
        try:
            return self.render(chat.messages, chat.tools)
        except BadRow:
            return ""

    def refuse_losses(self, outline: Outline, has_tools: bool) -> None:
        """Raise if the template leaves out a field of any chat of this outline, which ends in a reply or a prompt."""
        messages, tools, fields = sentinels(outline, has_tools)
        reply = ""
        if messages[-1]["role"] == "assistant":
            reply = self.reply(messages.pop())
        text = self.render(messages, tools) + reply

        lost = [what for sentinel, what in fields.items() if sentinel not in text]
        if lost:
            listed = " and ".join(dict.fromkeys(lost))
            raise BadRow(f"the chat template would lose {listed}; {_WAY_OUT}")

    def prompt(self, messages: list[Message], tools: Tools, reply: list[Message]) -> str:
        """The generation prompt, if the template loses nothing of it, nor of `reply` (one message or none)."""
        text = self.render(messages, tools)
        outline = tuple(map(_outline_of, messages + reply))
        self.check(outline, bool(tools))
        return text

    def reply(self, message: Message) -> str:
        """What the model should write for this message, up to its end-of-turn token."""
        content = message["content"]
        text = self.render([STUB, message], prompt=False)
        if not holds(text, content):
            # Templates that delete reasoning find it by this tag, so it is hidden from them.
            hidden = f"</{ESCAPE}think>"
            masked = message | {"content": content.replace("</think>", hidden)}
            text = self.render([STUB, masked], prompt=False).replace(hidden, "</think>")
        if not text.startswith(self.head) or not holds(text, content):
            raise BadRow(f"the chat template would lose part of the reply {content!r:.60}")

        written = text.removeprefix(self.head).removesuffix(self.trailer)
        return written.partition(self.end)[0]

    def turn(self, messages: list[Message], tools: Tools, message: Message) -> Turn:
        reply = self.reply(message)
        prompt = self.prompt(messages, tools, [message])

        # Where the prompt has opened the reply already, the model writes only the rest.
        tag = self.opener.strip()
        if tag and prompt.endswith(self.opener):
            reply = reply.lstrip()
            if not reply.startswith(tag):
                raise BadRow(f"the chat template opens each reply with {tag}, and this one does not start with it")
            _, _, space_after_tag = self.opener.partition(tag)
            reply = reply.removeprefix(tag).removeprefix(space_after_tag)
        return Turn(prompt, reply)

    def escaped(self, messages: list[Message], tools: Tools) -> Escaped:
        """Break up the markers that a chat spells, and count them. A reply's own last end token is removed instead."""
        # As JSON the whole chat is one string, so one search reaches every field at any depth.
        text = as_json([messages, tools])
        if not is_unicode(text):
            raise BadRow(NOT_UNICODE)
        if not self.markers.search(text):
            return Escaped(messages, tools, 0)

        messages = [self._without_own_end(message) for message in messages]
        text, count = self.markers.subn(_broken_up, as_json([messages, tools]))
        messages, tools = json.loads(text)
        return Escaped(messages, tools, count)

    def _without_own_end(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        any_stop = "|".join(map(re.escape, self.stops))
        return message | {"content": re.sub(rf"(?:{any_stop})\s*\Z", "", message["content"])}


def _broken_up(found: re.Match[str]) -> str:
    marker = found[0]
    return marker[0] + ESCAPE + marker[1:]


def _outline_of(message: Message) -> MessageOutline:
    return MessageOutline(
        message["role"],
        bool(message["content"]),
        bool(message.get("reasoning_content")),
        len(message.get("tool_calls", ())),
    )


def holds(text: str, content: str) -> bool:
    """Whether the content is in the text, whitespace aside."""
    if content.strip() in text:
        return True
    return "".join(content.split()) in "".join(text.split())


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
        if has_content:
            message["content"] = sentinel(f"a message of role '{role}'")
        if has_reasoning and index == len(outline) - 1:  # earlier reasoning may be left out
            message["reasoning_content"] = sentinel("reasoning_content")
        for _ in range(call_count):
            name = sentinel("tool calls")
            arguments = {"x": sentinel("tool calls")}
            call = read_call({"id": _CALL_ID, "name": name, "arguments": arguments})
            message.setdefault("tool_calls", []).append(call)
        if role == "tool":
            message |= {"tool_call_id": _CALL_ID, "name": "f"}
        messages.append(message)

    tools = None
    if has_tools:
        tool = {
            "name": sentinel("the list of tools"),
            "description": "d",
            "parameters": {"type": "object", "properties": {}},
        }
        tools = read_tools([tool])
    return SentinelChat(messages, tools, fields)


def template(tok: Tokenizer) -> Template:
    """The tokenizer's template, compiled once."""
    if not tok.template:
        raise UserError("This model has no chat template. Give --chat_template a Jinja file, or chatml.")
    if tok.template not in tok.memo:
        try:
            tok.memo[tok.template] = Template(tok)
        except BadRow as error:
            raise UserError(f"Even a question and its reply cannot be rendered: {error}.") from None
    return tok.memo[tok.template]


def prompt_ids(tok: Tokenizer, row: object) -> Prompt:
    """The ids that ask for a chat's next reply, or for its last one again."""
    columns: dict[str, Any] = {"messages": row} if isinstance(row, list) else lower_keys(row)
    keys = [key for key in ("messages", "conversations", "conversation") if key in columns]
    given = columns[keys[0]] if keys else []
    messages = read_messages(given, columns.get("system"))
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise BadRow("a chat needs messages, with one to reply to")

    compiled = template(tok)
    chat = compiled.escaped(messages, read_tools(columns.get("tools")))
    text = compiled.prompt(chat.messages, chat.tools, reply=[])
    [ids] = tok.encode_parts([text], escaped=chat.markers > 0)
    return Prompt(ids, chat.markers)


def stop_ids(tok: Tokenizer) -> list[int]:
    """The EOS, and the end-of-turn token if that is another."""
    ids = [tok.eos_id]
    if tok.template and template(tok).end_id != tok.eos_id:
        ids.append(template(tok).end_id)
    return ids


def marker_ids(tok: Tokenizer) -> list[int]:
    """The added tokens that the template writes."""
    if not tok.template:
        return []
    return sorted(tok.added[token] for token in template(tok).written)
