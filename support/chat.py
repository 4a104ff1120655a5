"""A chat to prompts and replies, through its template.

Each assistant turn is trained in the context in which it would be generated. Its prompt is the template's generation
prompt for the messages before it. Its reply is what the template writes for it after a stub user turn.
"""

import ast
import json
import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from os.path import commonprefix
from typing import Any

import jinja2.ext
import jinja2.sandbox

from support import BadRow, UserError
from support.sources import MAX_MESSAGES, NOT_UNICODE, is_unicode
from support.tokenizer import ESCAPE, Tokenizer

Message = dict[str, Any]
Outline = tuple[tuple[str, bool, bool, int], ...]  # for each message: role, has content, has reasoning, tool calls
TODAY = datetime(2025, 1, 1)  # fixed, so that a resume on another day sees the same data
USUAL = ("system", "user", "assistant", "tool")
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
ROLES |= {"observation": "tool", "function": "tool", "function_response": "tool", "ipython": "tool"}
KEYS = {"from": "role", "value": "content", "text": "content", "function_call": "tool_calls"}
KEYS |= {"reasoning": "reasoning_content", "thinking": "reasoning_content", "train": "weight", "training": "weight"}
STUB = {"role": "user", "content": "Zq0Zq"}
as_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=str).encode


def lower_keys(value: Any, what: str = "a row") -> dict[str, Any]:
    """Keys without case or surrounding spaces. A null is an absent key."""
    if not isinstance(value, dict):
        raise BadRow(f"{what} should be an object with keys, not {value!r:.60}")
    return {str(key).strip().lower(): item for key, item in value.items() if item is not None}


def as_list(value: Any, what: str) -> list[Any]:
    """A list, from a list, a lone object, or either written as JSON (as in a CSV cell)."""
    value = parse_json(value.strip() or "[]", what) if isinstance(value, str) else value
    if not isinstance(value, list | dict):
        raise BadRow(f"{what} should be a list, not {value!r:.60}")
    return value if isinstance(value, list) else [value]


def parse_json(text: str, what: str) -> Any:
    for parse in (json.loads, ast.literal_eval):  # pandas writes a list in a CSV cell as Python
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    raise BadRow(f"{what} should be valid JSON, not {text!r:.60}")


def read_message(value: Any) -> Message:
    """A message in anyone's spelling, to the keys that templates expect."""
    if type(value) is dict and len(value) == 2 and value.get("role") in USUAL and type(value.get("content")) is str:
        return value
    message = lower_keys(value, "a message")
    for key in [key for key in KEYS if key in message]:
        message.setdefault(KEYS[key], message.pop(key))
    role, content = str(message.get("role", "")).strip().lower(), message.get("content", "")
    if not role or not message.keys() & {"content", "tool_calls", "reasoning_content"}:
        raise BadRow(f"a message needs a role and content (or from and value): {value!r:.80}")
    if role == "function_call":
        role, content, message["tool_calls"] = "assistant", "", content
    role = ROLES.get(role, role)
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if is_parts or (role != "tool" and isinstance(content, list | dict)):
        content = "".join(map(text_part, as_list(content, "content")))
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [read_call(call) for call in as_list(calls, "a tool call")]
    return message | {"role": role, "content": content if isinstance(content, str) else as_json(content)}


def text_part(part: Any) -> str:
    part = {"text": part} if isinstance(part, str) else lower_keys(part, "a part of a message")
    if not isinstance(part.get("text"), str):
        raise BadRow(f"a message has a part of type '{part.get('type')}', and only text can be trained on")
    return part["text"]


def read_call(value: Any) -> dict[str, Any]:
    call = lower_keys(value, "a tool call")
    function = lower_keys(call.get("function", call), "a tool call")
    if "name" not in function:
        raise BadRow(f"a tool call has no name: {value!r:.80}")
    arguments = function.get("arguments", function.get("parameters")) or {}
    arguments = parse_json(arguments, "a tool call's arguments") if isinstance(arguments, str) else arguments
    known = {"id": call["id"]} if "id" in call else {}
    return known | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def read_messages(value: Any, system: Any = "") -> list[Message]:
    values = as_list(value, "messages")
    if len(values) > MAX_MESSAGES:
        raise BadRow(f"it has {len(values):,} messages, and the limit is {MAX_MESSAGES:,}")
    messages = [read_message(item) for item in values]
    if system and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, read_message({"role": "system", "content": system}))
    return messages


def read_tools(value: Any) -> list[Any] | None:
    tools = as_list(value, "tools") if value else []
    return [{"type": "function", "function": t} if "name" in lower_keys(t, "a tool") else t for t in tools] or None


class Namespace(jinja2.utils.Namespace):
    """Templates are untrusted. With underscore attributes of its own, one could pose as another object."""

    def __getattribute__(self, name: str) -> Any:
        lookup = object.__getattribute__ if name.startswith("_") else jinja2.utils.Namespace.__getattribute__
        return lookup(self, name)


def compile_template(source: str) -> jinja2.Template:
    """The environment that `transformers` gives a template."""

    def refuse(message: str) -> None:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **style: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **style)

    jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols]
    )
    jinja.filters["tojson"] = tojson
    jinja.globals.update(raise_exception=refuse, strftime_now=TODAY.strftime, namespace=Namespace)
    jinja.globals["dict"] = lambda *items, **named: dict(*items, **named)  # the class would expose its methods
    try:  # {% generation %} only marks the replies, which are found without it; `with` is a block that does nothing
        template = jinja.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", source))
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"The chat template is not valid Jinja: line {error.lineno}: {error}") from None
    template.globals = dict(template.globals)  # every render copies it, and a ChainMap is slow to copy
    return template


class Template:
    """A compiled template, and what rendering sentinels has shown about it."""

    def __init__(self, tok: Tokenizer) -> None:
        self.jinja, self.named = compile_template(tok.template), tok.named
        self.check = lru_cache(4096)(self.refuse_losses)
        prompt, whole = self.render([STUB]), self.render([STUB, {"role": "assistant", "content": "Zq1Zq"}], None, False)
        if "Zq0Zq" not in prompt or "Zq1Zq" not in whole.partition("Zq0Zq")[2]:
            raise UserError("The chat template does not write a question and its reply. See --chat_template.")
        asked, (before, stub, after) = prompt.partition("Zq0Zq")[2], whole.partition("Zq0Zq")
        self.head = before + stub + commonprefix([asked, after])  # what comes before any reply to the stub
        self.opener = (before + stub + asked)[len(self.head) :]  # what only a generation prompt has: "<think>\n"
        tail = after.partition("Zq1Zq")[2]
        added = [token for token in tok.added if token.strip()]
        ends = sorted((token for token in added if token in tail), key=lambda token: (tail.index(token), -len(token)))
        self.end = ends[0] if ends else tok.eos_token
        self.trailer = tail[tail.index(self.end) :] if ends else tail[len(tail.rstrip()) :]
        self.end_id, self.stops = tok.added[self.end], (self.end, tok.eos_token)
        # Whether text can be cut at the end-of-turn token and encoded piece by piece, with the same result.
        self.splits = tok.encode(f"{self.end}a{self.end}").count(self.end_id) == 2

        turns = prompt + whole + self.attempt(["system", "user", "assistant", "user"])
        tools = self.attempt(["user", "call", "tool"])
        self.written = [token for token in added if token in turns or token in tools]
        markers = [token for token in self.written if token in turns or token in tok.special]
        markers = [token for token in markers if not re.search("think|tool.?call", token, re.I)]
        markers = sorted({*markers, *self.stops, tok.named.get("bos_token", self.end)}, key=len, reverse=True)
        self.markers = re.compile("|".join(map(re.escape, markers)))
        self.unknown = sorted(set(re.findall(r"<[|｜][^<>\s]+[|｜]>|<\w+_of_turn>", turns)) - set(added))

    def render(self, messages: list[Message], tools: Any = None, prompt: bool = True) -> str:
        try:
            values = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": prompt}
            return self.jinja.render(self.named | values)
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRow(f"the chat template refuses it ({error}); --chat_template takes another, or chatml") from None

    def attempt(self, roles: list[str]) -> str:
        outline = [("assistant", False, False, 1) if role == "call" else (role, True, False, 0) for role in roles]
        try:
            return self.render(*sentinels(tuple(outline), "tool" in roles)[:2])
        except BadRow:
            return ""

    def refuse_losses(self, outline: Outline, has_tools: bool) -> None:
        """Raise if the template leaves out a field of any chat of this outline, which ends in a reply or a prompt."""
        messages, tools, fields = sentinels(outline, has_tools)
        reply = self.reply(messages.pop()) if outline[-1][0] == "assistant" else ""
        text = self.render(messages, tools) + reply
        if lost := dict.fromkeys(what for sentinel, what in fields.items() if sentinel not in text):
            raise BadRow(f"the chat template would lose {' and '.join(lost)}; --chat_template takes another, or chatml")

    def prompt(self, messages: list[Message], tools: Any, reply: list[Message]) -> str:
        """The generation prompt, if the template loses nothing of it, nor of `reply` (one message or none)."""
        outline = [(m["role"], bool(m["content"]), bool(m.get("reasoning_content")), len(m.get("tool_calls", ())))
                   for m in messages + reply]  # fmt: skip
        text = self.render(messages, tools)
        self.check(tuple(outline), bool(tools))
        return text

    def reply(self, message: Message) -> str:
        """What the model should write for this message, up to its end-of-turn token."""
        text, content = self.render([STUB, message], None, False), message["content"]
        if not holds(text, content):  # templates that delete reasoning find it by this tag
            masked = message | {"content": content.replace("</think>", f"</{ESCAPE}think>")}
            text = self.render([STUB, masked], None, False).replace(f"</{ESCAPE}think>", "</think>")
        if not text.startswith(self.head) or not holds(text, content):
            raise BadRow(f"the chat template would lose part of the reply {content!r:.60}")
        return text[len(self.head) :].removesuffix(self.trailer).partition(self.end)[0]

    def turn(self, messages: list[Message], tools: Any, message: Message) -> tuple[str, str]:
        reply, prompt = self.reply(message), self.prompt(messages, tools, [message])
        if (opener := self.opener.strip()) and prompt.endswith(self.opener):
            if not reply.lstrip().startswith(opener):
                raise BadRow(f"the chat template opens each reply with {opener}, and this one does not start with it")
            reply = reply.lstrip().removeprefix(opener).removeprefix(self.opener.partition(opener)[2])
        return prompt, reply

    def escaped(self, messages: list[Message], tools: Any) -> tuple[list[Message], Any, int]:
        """Break up the markers that a chat spells, and count them. A reply's own last end token is removed instead."""
        if not is_unicode(text := as_json([messages, tools])):
            raise BadRow(NOT_UNICODE)
        if not self.markers.search(text):
            return messages, tools, 0
        ending = re.compile(f"(?:{'|'.join(map(re.escape, self.stops))})\\s*\\Z")
        messages = [m | {"content": ending.sub("", m["content"])} if m["role"] == "assistant" else m for m in messages]
        text, count = self.markers.subn(lambda found: found[0][0] + ESCAPE + found[0][1:], as_json([messages, tools]))
        messages, tools = json.loads(text)
        return messages, tools, count


def holds(text: str, content: str) -> bool:
    """Whether the content is in the text, whitespace aside."""
    return content.strip() in text or "".join(content.split()) in "".join(text.split())


def sentinels(outline: Outline, has_tools: bool) -> tuple[list[Message], Any, dict[str, str]]:
    """A chat with a unique word in every field, its tools, and what each word that must be written stands for."""
    fields: dict[str, str] = {}

    def word(what: str) -> str:
        fields[sentinel := f"Zq{len(fields) + 1}Zq"] = what
        return sentinel

    messages = []
    for index, (role, has_content, has_reasoning, calls) in enumerate(outline):
        message: Message = {"role": role, "content": word(f"a message of role '{role}'") if has_content else ""}
        if has_reasoning and index == len(outline) - 1:  # earlier reasoning may be left out
            message["reasoning_content"] = word("reasoning_content")
        for _ in range(calls):
            call = {"id": "123456789", "name": word("tool calls"), "arguments": {"x": word("tool calls")}}
            message.setdefault("tool_calls", []).append(read_call(call))
        messages.append(message | ({"tool_call_id": "123456789", "name": "f"} if role == "tool" else {}))
    tool = {"description": "d", "parameters": {"type": "object", "properties": {}}}
    return messages, read_tools([{"name": word("the list of tools")} | tool] if has_tools else []), fields


def template(tok: Tokenizer) -> Template:
    if not tok.template:
        raise UserError("This model has no chat template. Give --chat_template a Jinja file, or chatml.")
    if tok.template not in tok.memo:
        try:
            tok.memo[tok.template] = Template(tok)
        except BadRow as error:
            raise UserError(f"Even a question and its reply cannot be rendered: {error}.") from None
    return tok.memo[tok.template]


def prompt_ids(tok: Tokenizer, row: Any) -> tuple[list[int], int]:
    """The ids that ask for a chat's next reply (or its last one again), and how many markers were kept as text."""
    row = {"messages": row} if isinstance(row, list) else lower_keys(row)
    found: Any = next((row[key] for key in ("messages", "conversations", "conversation") if key in row), [])
    messages = read_messages(found, row.get("system"))
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise BadRow("a chat needs messages, with one to reply to")
    messages, tools, count = template(tok).escaped(messages, read_tools(row.get("tools")))
    text = template(tok).prompt(messages, tools, [])
    return tok.encode_parts([text], escaped=count > 0)[0], count


def stop_ids(tok: Tokenizer) -> list[int]:
    return list(dict.fromkeys([tok.eos_id, template(tok).end_id])) if tok.template else [tok.eos_id]


def marker_ids(tok: Tokenizer) -> list[int]:
    """The added tokens that the template writes."""
    return sorted(tok.added[token] for token in template(tok).written) if tok.template else []
