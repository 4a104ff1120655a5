"""Messages, tool calls and tools in anyone's spelling, to the one that chat templates expect."""

import ast
import json
from contextlib import suppress
from typing import Any

from support import BadRow
from support.rows import MAX_MESSAGES

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

USUAL = ("system", "user", "assistant", "tool")
# Other tools' names for those roles, and for a message's keys.
ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "ipython": "tool",
}
KEYS = {
    "from": "role",
    "value": "content",
    "text": "content",
    "function_call": "tool_calls",
    "reasoning": "reasoning_content",
    "thinking": "reasoning_content",
    "train": "weight",
    "training": "weight",
}
_BODY_KEYS = {"content", "tool_calls", "reasoning_content"}  # a message needs one of them

as_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=str).encode


def lower_keys(value: object, what: str = "a row") -> dict[str, Any]:
    """Keys without case or surrounding spaces. A null is an absent key."""
    if not isinstance(value, dict):
        raise BadRow(f"{what} should be an object with keys, not {value!r:.60}")
    lowered = {}
    for key, item in value.items():
        if item is not None:
            lowered[str(key).strip().lower()] = item
    return lowered


def as_list(value: object, what: str) -> list[Any]:
    """A list, from a list, a lone object, or either written as JSON (as in a CSV cell)."""
    if isinstance(value, str):
        value = parse_json(value.strip() or "[]", what)
    if isinstance(value, list):
        return value
    if isinstance(value, dict):
        return [value]
    raise BadRow(f"{what} should be a list, not {value!r:.60}")


def parse_json(text: str, what: str) -> Any:
    for parse in (json.loads, ast.literal_eval):  # pandas writes a list in a CSV cell as Python
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    raise BadRow(f"{what} should be valid JSON, not {text!r:.60}")


def read_messages(value: object, system: object = "") -> list[Message]:
    """A chat. The row's own `system` text opens it, unless it has a system message already."""
    values = as_list(value, "messages")
    if len(values) > MAX_MESSAGES:
        raise BadRow(f"it has {len(values):,} messages, and the limit is {MAX_MESSAGES:,}")
    messages = [read_message(item) for item in values]

    has_system = messages and messages[0]["role"] == "system"
    if system and not has_system:
        messages.insert(0, read_message({"role": "system", "content": system}))
    return messages


def read_message(value: Any) -> Message:
    if _is_plain_message(value):
        return value

    message = lower_keys(value, "a message")
    for spelling, key in KEYS.items():
        if spelling in message:
            message.setdefault(key, message.pop(spelling))

    role = str(message.get("role", "")).strip().lower()
    if not role or _BODY_KEYS.isdisjoint(message):
        raise BadRow(f"a message needs a role and content (or from and value): {value!r:.80}")

    content = message.get("content", "")
    if role == "function_call":  # ShareGPT gives a call a message of its own
        message["tool_calls"] = content
        role = "assistant"
        content = ""
    role = ROLES.get(role, role)
    text = _content_as_text(content, role)

    calls = message.pop("tool_calls", None)
    if calls:
        message["tool_calls"] = [read_call(call) for call in as_list(calls, "a tool call")]
    return message | {"role": role, "content": text}


def _is_plain_message(value: object) -> bool:
    """Most messages need no change, and preparation is faster for seeing that at once."""
    if type(value) is not dict or len(value) != 2:
        return False
    return value.get("role") in USUAL and type(value.get("content")) is str


def _content_as_text(content: object, role: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | dict):
        return as_json(content)

    # A tool's result may be any JSON. Everyone else's list or object is parts of a text.
    if role == "tool" and not _is_typed_parts(content):
        return as_json(content)
    return "".join(map(text_part, as_list(content, "content")))


def _is_typed_parts(content: object) -> bool:
    if not isinstance(content, list):
        return False
    return all(isinstance(part, dict) and "type" in part for part in content)


def text_part(part: object) -> str:
    if isinstance(part, str):
        return part
    fields = lower_keys(part, "a part of a message")
    if not isinstance(fields.get("text"), str):
        raise BadRow(f"a message has a part of type '{fields.get('type')}', and only text can be trained on")
    return fields["text"]


def read_call(value: object) -> dict[str, Any]:
    """A tool call in OpenAI's form, but with its arguments as an object."""
    call = lower_keys(value, "a tool call")
    function = lower_keys(call.get("function", call), "a tool call")
    if "name" not in function:
        raise BadRow(f"a tool call has no name: {value!r:.80}")

    arguments = function.get("arguments", function.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments, "a tool call's arguments")

    result = {"id": call["id"]} if "id" in call else {}
    result["type"] = "function"
    result["function"] = {"name": function["name"], "arguments": arguments}
    return result


def read_tools(value: object) -> Tools:
    """None where there are none, as templates expect."""
    if not value:
        return None
    tools = []
    for tool in as_list(value, "tools"):
        is_bare_function = "name" in lower_keys(tool, "a tool")
        tools.append({"type": "function", "function": tool} if is_bare_function else tool)
    return tools or None
