"""Read the tool calls in a reply. Their syntax is learned from the model's chat template, so no family has a parser.

The template renders calls in which every name, key and value is a sentinel. What it writes between those is the
syntax. Qwen3.5's is:

    <tool_call><function=  NAME  ><parameter=  KEY  >  VALUE  </parameter></function></tool_call>
    the opener                   to a key      to its value   to the end; or else to another key, or another call

A value is JSON, or JSON with another quotation mark, or else bare text whose type the tool's schema gives. The model's
text is only matched and decoded, and never evaluated.
"""

import json
import re
from contextlib import suppress
from typing import Any

from extras.agents.schemas import Schema
from extras.sampling.reasoning import Splitter
from extras.sources.prompts import TAG
from support import BadRow, UserError
from support.rows import chat
from support.rows.messages import as_json

Call = dict[str, Any]

_ID = "Zq9Zq9Zq9"  # Mistral's template insists on nine characters
_SENTINEL = re.compile(r"Zq[2-5]Zq|777[12]")
_NAME = re.compile(r"\s*([\w.-]+)")
_KEY = r'\s*(?P<key>[^\s"<>{}(),=][^\n"<>{}(),=]*?)'
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Jinja prints these
_HARD_ARGUMENTS = {"text": 'a "b",\n  {é}', "digits": "12", "count": 3, "flag": True, "more": [-0.5, {"key": "c"}]}
_HARD_TYPES = {"text": "string", "digits": "string", "count": "integer", "flag": "boolean", "more": "array"}


class Malformed(ValueError):
    """A reply has begun a call that cannot be read."""


def call_of(name: str, arguments: dict[str, Any], call_id: str = _ID) -> Call:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class Syntax:
    """How one template writes calls."""

    def __init__(self, template: chat.Template, splitter: Splitter) -> None:
        self.template = template
        self.splitter = splitter
        self.quote = '"'
        properties = {key: {"type": kind, "description": "d"} for key, kind in _HARD_TYPES.items()}
        function = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": properties}}
        self.probe_tools = [{"type": "function", "function": function}]
        try:
            self._learn()
        except (BadRow, ValueError, IndexError) as error:
            reason = str(error).partition(";")[0] if isinstance(error, BadRow) else "it writes them in an unknown way"
            raise _refusal(reason) from None
        self.require_round_trip(call_of("f", _HARD_ARGUMENTS), self.probe_tools)

    def require_round_trip(self, call: Call, tools: list[Schema]) -> None:
        written = self._written([call])
        with suppress(Malformed):
            if [one["function"] for one in self.read(written, tools)[1]] == [call["function"]]:
                return
        raise _refusal(f"it writes one as {written!r:.200}")

    # Learning

    def _written(self, calls: list[Call]) -> str:
        """Return what the model would write for these calls, after any reasoning."""
        message = {"role": "assistant", "content": "", "tool_calls": calls}
        variables = self.template.needs | {"tools": self.probe_tools}
        turn = chat.find_turn(self.template, self.template.stub, message, variables)
        return self.splitter.split_reasoning(turn.prompt, turn.reply)[1]

    def _pieces(self, *arguments: dict[str, Any]) -> list[str]:
        """Return the texts between the sentinels, in a reply that has a call with each of these arguments."""
        return _SENTINEL.split(self._as_json(self._written([call_of("Zq2Zq", one) for one in arguments])))

    def _learn(self) -> None:
        # The quotation mark is what a string has before it, and a number has not.
        number = {"Zq3Zq": 7771}
        self.quote = self._pieces({"Zq3Zq": "Zq5Zq"})[2].removeprefix(self._pieces(number)[2])

        opener, to_first_key, to_value, to_next_key, _, to_end = self._pieces(number | {"Zq4Zq": 7772})
        _, bare_to_end = self._pieces({})
        after_name = {"key": to_first_key, "end": bare_to_end}
        after_value = {"key": to_next_key, "end": to_end}
        with suppress(BadRow, ValueError):  # some templates take only one call in a reply
            _, _, _, to_call, bare_to_call, _ = self._pieces(number, {}, {})
            after_name = {"call": bare_to_call} | after_name
            after_value = {"call": to_call} | after_value

        key = _KEY + self._pattern(to_value)
        self.opener = re.compile(self._pattern(opener.strip()))
        self.after_name = self._choices(after_name, key)
        self.after_value = self._choices(after_value, key)

        self.first_tag = TAG.findall(opener)[:1]
        self.last_tag = TAG.findall(to_end)[-1:]
        self.to_arguments = self._pattern(to_first_key.rpartition("{")[0] or to_first_key)

    def _sign(self, tools: list[Schema]) -> re.Pattern[str]:
        """Match what shows that a call was meant: its tag, or else a tool's name, or all up to the arguments."""
        if self.first_tag:
            return re.compile(re.escape(self.first_tag[0]))
        names = [rf"\s*{re.escape(tool['function']['name'])}\b" for tool in tools]
        return re.compile(f"{self.opener.pattern}(?:{'|'.join([*names, _NAME.pattern + self.to_arguments])})")

    def _choices(self, pieces: dict[str, str], key: str) -> dict[str, re.Pattern[str]]:
        patterns = {what: self._pattern(piece) + (key if what == "key" else "") for what, piece in pieces.items()}
        return {what: re.compile(pattern, re.DOTALL) for what, pattern in patterns.items()}

    def _pattern(self, piece: str) -> str:
        """Match a piece with any white space inside it. That at its edges may be a bare value's, so it is exact."""
        before, inside, after = piece.partition(piece.strip() or " ")
        pattern = _loosely(inside)

        # A call in JSON may lack its id, and may give its type. A header, such as gpt-oss's, may say more or less.
        has_id = _loosely(f', "id": "{_ID}"')
        has_type = _loosely('"type": "function",')
        pattern = pattern.replace(rf"\s*{has_id}", rf"(?:\s*{has_id})?").replace(_ID, r"(?P<id>\w*)")
        pattern = pattern.replace(_loosely('{"name"'), rf"\{{\s*(?:{has_type}\s*)?" + _loosely('"name"'))
        for tag in map(re.escape, self.splitter.header_tags[-1:]):
            if tag in pattern:
                pattern = ".{0,40}?" + pattern[pattern.index(tag) :]

        if self.quote:
            return rf"\s*{pattern}" if inside else ""
        return f"(?:{re.escape(before)})?{pattern}(?:{re.escape(after)})?"

    # Reading

    def read(self, text: str, tools: list[Schema]) -> tuple[str, list[Call]]:
        """Return the text around the calls, and the calls. One has an empty id unless the model wrote one."""
        calls: list[Call] = []
        content = ""
        while sign := self._sign(tools).search(text):
            opener = self.opener.search(text)
            if not opener or opener.start() > sign.start():
                raise Malformed("it does not begin as a call does")
            content += text[: opener.start()]
            own, later = self._through_the_closer(text[opener.start() :])
            text = self._read_calls(self._as_json(own), len(opener[0]), tools, calls) + later
        return content + text, calls

    def read_writable(self, text: str, tools: list[Schema], seed: int) -> tuple[str, list[Call]]:
        """Also give each call an id. The next prompt has to show them, and a template may take only one at a time."""
        content, calls = self.read(text, tools)
        for number, call in enumerate(calls):
            call["id"] = call["id"] or f"c{(seed + number) % 10**8:08}"
        if len(calls) > 1 and "call" not in self.after_name:
            raise Malformed("make one call at a time")
        chat_so_far = [*self.template.stub, {"role": "assistant", "content": "", "tool_calls": calls}]
        if calls and not self.template.try_render(chat_so_far, self.template.needs, prompt=False):
            raise Malformed("the chat cannot hold it")
        return content, calls

    def _through_the_closer(self, text: str) -> tuple[str, str]:
        """Split off what follows a call, which `_as_json` must not rewrite."""
        if self.quote in ("", '"') or not self.last_tag:
            return text, ""
        quote = re.escape(self.quote)
        for found in re.finditer(f"{quote}.*?{quote}|(?P<closer>{re.escape(self.last_tag[0])})", text, re.DOTALL):
            if found["closer"]:
                return text[: found.end()], text[found.end() :]
        return text, ""

    def _read_calls(self, text: str, at: int, tools: list[Schema], calls: list[Call]) -> str:
        """Add the calls that follow an opener to the list, and return the text after them."""
        what = "call"
        while what == "call":
            name = _NAME.match(text, at)
            if not name:
                raise Malformed("it names no tool")
            arguments: dict[str, Any] = {}
            what, found = _next(self.after_name, text, name.end())
            while what == "key":
                key = found["key"].strip()
                arguments[key], at = self._value(text, found.end(), _takes_text(tools, name[1], key))
                what, found = _next(self.after_value, text, at)
            calls.append(call_of(name[1], arguments, found.groupdict().get("id") or ""))
            at = found.end()
        return text[at:]

    def _value(self, text: str, at: int, takes_text: bool) -> tuple[Any, int]:
        """Return a value, and where it ends."""
        if self.quote:
            return _decoded(text, len(text) - len(text[at:].lstrip()))

        ends = [found.start() for pattern in self.after_value.values() if (found := pattern.search(text, at))]
        end = min(ends, default=len(text))
        bare = _PYTHON_WORDS.get(text[at:end].strip(), text[at:end].strip())
        with suppress(Malformed):
            value, length = _decoded(bare, 0)
            if length == len(bare) and not takes_text:
                return value, end
        return text[at:end], end

    def _as_json(self, text: str) -> str:
        """Rewrite the strings, bare keys and Python words of a template that has a quotation mark of its own."""
        if self.quote in ("", '"'):
            return text

        def rewritten(found: re.Match[str]) -> str:
            if found["word"]:
                return _PYTHON_WORDS[found["word"]]
            return as_json(found["key"] or found["string"])

        string = f"{re.escape(self.quote)}(?P<string>.*?){re.escape(self.quote)}"
        key = r"(?<=[{,])\s*(?P<key>[\w .-]+)(?=:)"
        return re.sub(rf"{string}|{key}|\b(?P<word>True|False|None)\b", rewritten, text, flags=re.DOTALL)


def _loosely(text: str) -> str:
    return r"\s*".join(map(re.escape, re.findall(rf"{TAG.pattern}|\w+|\S", text)))


def _next(choices: dict[str, re.Pattern[str]], text: str, at: int) -> tuple[str, re.Match[str]]:
    for what, pattern in choices.items():
        if found := pattern.match(text, at):
            return what, found
    raise Malformed(f"{text[at : at + 20]!r} is not expected there" if text[at:].strip() else "it is unfinished")


def _decoded(text: str, at: int) -> tuple[Any, int]:
    try:
        value, end = json.JSONDecoder(strict=False).raw_decode(text, at)
        json.dumps(value, ensure_ascii=False, allow_nan=False, indent=0).encode()  # it must go into prompts and logs
    except (ValueError, RecursionError):
        raise Malformed(f"the value at {text[at : at + 20]!r} is not valid") from None
    if _depth_of(value) > 32:
        raise Malformed("a value is nested too deeply")
    return value, end


def _depth_of(value: Any) -> int:
    depth = 0
    level = [value]
    while level := [one for one in level if isinstance(one, list | dict)]:
        level = [item for one in level for item in (one.values() if isinstance(one, dict) else one)]
        depth += 1
    return depth


def _takes_text(tools: list[Schema], name: str, key: str) -> bool:
    for function in (tool["function"] for tool in tools):
        if function["name"] == name:
            schema = (function.get("parameters") or {}).get("properties", {}).get(key, {})
            return schema.get("type") == "string"
    return False


def _refusal(reason: str) -> UserError:
    return UserError(f"Tool calls cannot be read back with this chat template: {reason}. {chat.WAY_OUT}.")
