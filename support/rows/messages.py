"""Read a row's values as people write them: keys in any case, lists inside a table's cell, and a chat's messages.

Messages come out in OpenAI's form, with text as their content. This file reads that form and ShareGPT's, and
extras/sources/vendor_messages.py reads the others. Templates disagree on a few spellings, so a message remembers under
the key SPELLED how its row spelled those (see `chat.Spelling`).
"""

import ast
import json
from contextlib import suppress
from typing import Any

from support import BadRow, extra

Message = dict[str, Any]

MAX_MESSAGES = 1000
SPELLED = "As spelled"  # a row's own keys are in lower case, so none is like this
USUAL_ROLES = ("system", "user", "assistant", "tool")
CALL_ROLES = ("function_call", "tool_call", "tool_calls")  # the content of such a message is a call
ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "bot", "chatbot", "ai", "model", *CALL_ROLES], "assistant"),
    **dict.fromkeys(
        ["observation", "ipython", "function", "function_response", "tool_response", "tool_result"], "tool"
    ),
}
KEYS = {
    "from": "role",
    **dict.fromkeys(["value", "text", "parts", "refusal"], "content"),
    "function_call": "tool_calls",
    **dict.fromkeys(["reasoning", "thinking"], "reasoning_content"),
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
WEIGHT_KEYS = ("weight", "loss", "loss_weight", "loss_mask", "loss_scale", "train", "training", "trainable")
REPLY_KEYS = "assistant gpt bot output answer response completion target"
# A message needs one of these. Only a template reads the last three.
BODY_KEYS = {"content", "tool_calls", "reasoning_content", "function_calls", "tool_responses", "tools"}

_ARGUMENT_KEYS = "arguments parameters input args"
_MAX_WEIGHT = 1e30  # well within float32

as_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=str).encode


class Number(float):
    """A JSON number that remembers its spelling. As a reply, the price 1.10 is not 1.1."""

    def __init__(self, written: str) -> None:
        self.written = written

    def __reduce__(self) -> tuple[Any, ...]:
        return Number, (self.written,)


def as_text(value: object) -> str:
    """Return text unchanged, and any other value as its file spells it."""
    if isinstance(value, str):
        return value
    return value.written if isinstance(value, Number) else as_json(value)


def only_text(value: object, what: str) -> str:
    """Return the text of a value where no message, reasoning or call can stand."""
    if not isinstance(value, list | dict):
        return as_text(value)
    if not kinds_of_parts(value):
        raise BadRow(f"{what} should be text, not {value!r:.60}")
    return _vendors().text_of_parts(value, what)


def as_list(value: object, what: str) -> list[Any]:
    """Return a list, given a list, a lone object, or either one written in a table's cell."""
    if isinstance(value, str):
        value = _parse(value.strip() or "[]", what)
    if not isinstance(value, list | dict):
        raise BadRow(f"{what} should be a list, not {value!r:.60}")
    return value if isinstance(value, list) else [value]


def as_object(value: object, what: str) -> dict[str, Any]:
    if isinstance(value, str):
        value = _parse(value.strip() or "{}", what)
    if not isinstance(value, dict):
        raise BadRow(f'{what} should be an object, such as {{"name": true}}, not {value!r:.60}')
    return value


def _parse(text: str, what: str) -> Any:
    # pandas writes a list as Python, and an array of objects with a line for each and no commas.
    for parse in (json.loads, lambda cell: ast.literal_eval(cell.replace("}\n {", "}, {"))):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    raise BadRow(f"{what} should be valid JSON, not {text!r:.60}")


def with_booleans(values: dict[str, Any]) -> dict[str, Any]:
    """Convert "true" and "false". In a table every cell is text, and a template would take any text for true."""
    words = {"true": True, "false": False}
    return values | {name: words.get(text.lower(), text) for name, text in values.items() if isinstance(text, str)}


def lower_keys(value: object, what: str = "a row") -> dict[str, Any]:
    """Return the object with its keys stripped and in lower case. A null counts as an absent key."""
    if not isinstance(value, dict):
        raise BadRow(f"{what} should be an object with keys, not {value!r:.60}")
    return {str(key).strip().lower(): item for key, item in value.items() if item is not None}


def first_of(fields: dict[str, Any], keys: str, default: Any = None) -> Any:
    """Return the value of the first key that is present. `keys` are separated by spaces."""
    return next((fields[key] for key in keys.split() if key in fields), default)


def is_blank(value: object) -> bool:
    """Return whether a value is empty, as it is when a row has a key only because other rows have it."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    return value in (None, [], {})


# Messages


def _vendors() -> Any:
    return extra("extras.sources.vendor_messages", "A chat that is not in the plain form of OpenAI or ShareGPT")


def has_role(item: object) -> bool:
    return isinstance(item, dict) and not lower_keys(item).keys().isdisjoint(["role", "from"])


def kinds_of_parts(value: object) -> set[str]:
    """Return the kinds of part, such as "text", in one message's content. Any other value has none."""
    items = value if isinstance(value, list) else [value]
    if not items or not isinstance(items[0], dict) or has_role(items[0]):
        return set()
    kinds = set(map(_vendors().kind_of, items))
    return set() if None in kinds else kinds


def read_messages(value: object, system: str = "") -> list[Message]:
    """Return a chat's messages. The row's `system` text comes first, unless the chat has a system message."""
    items = as_list(value, "messages")
    messages = list(filter(None, map(_read_if_plain, items)))
    if len(messages) < len(items) <= MAX_MESSAGES:
        messages = _vendors().read_chat(items)
    count = max(len(items), len(messages))
    if count > MAX_MESSAGES:
        raise BadRow(f"it has {count:,} messages, and the limit is {MAX_MESSAGES:,}")

    if system and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": system})
    return messages


def _read_if_plain(item: Any) -> Message | None:
    """Return the message, or None if it has no role, has a list of parts, or may be only a part of a turn."""
    # Most messages need no change, and preparation is faster for seeing that at once.
    if type(item) is dict and len(item) == 2 and item.get("role") in USUAL_ROLES and type(item.get("content")) is str:
        return item
    if not has_role(item):
        return None

    fields = lower_keys(item)
    message = with_usual_keys(fields)
    has_parts = any(isinstance(message.get(key), list | dict) for key in ("content", "reasoning_content"))
    if has_parts or message["role"] in CALL_ROLES:
        return None
    message = read_message(message, fields)
    return None if is_only_reasoning(message) else message


def is_only_reasoning(message: Message) -> bool:
    return "reasoning_content" in message and not message["content"] and "tool_calls" not in message


def with_usual_keys(fields: dict[str, Any]) -> Message:
    message = dict(fields)
    for spelling, key in KEYS.items():
        # A key that is not renamed stays, and the chat template must then write it.
        is_flag = key == "reasoning_content" and isinstance(message.get(spelling), bool)
        if spelling in message and not is_flag and message.get(key) in (None, "", [], message[spelling]):
            message[key] = message.pop(spelling)

    message["role"] = str(message.get("role", "")).strip().lower()
    if not message["role"] or BODY_KEYS.isdisjoint(message):
        raise BadRow(f"a message needs a role and content (or from and value): {fields!r:.80}")
    return message


def read_message(message: Message, fields: dict[str, Any]) -> Message:
    """Bring a message that has the usual keys, and no parts, to OpenAI's form. `fields` is how the row has it."""
    spelled: dict[str, Any] = {}
    role = message["role"]
    if role in ("observation", "ipython", "function"):
        spelled["role"] = role
        spelled["is_translated"] = "from" in fields or role == "function"  # from a format that no template reads
    message["role"] = ROLES.get(role, role)
    message["content"] = as_text(message.get("content", ""))

    if message.get("reasoning_content"):
        message["reasoning_content"] = as_text(message["reasoning_content"])
    key = next((key for key in REASONING_KEYS if fields.get(key) not in (None, "", True, False)), "reasoning_content")
    if key != "reasoning_content":
        spelled["reasoning"] = key

    for call in as_list(message.pop("tool_calls", None) or [], "a tool call"):
        call, string = _read_call(call)
        message.setdefault("tool_calls", []).append(call)
        spelled.setdefault("arguments", []).append(string)
    if not any(spelled.get("arguments", ())):
        spelled.pop("arguments", None)

    _read_weight(message)
    return message | {SPELLED: spelled} if spelled else message


def _read_call(value: object) -> tuple[dict[str, Any], str | None]:
    """Return a call with its arguments as an object, and those arguments as a string if the row has them so."""
    fields = lower_keys(value, "a tool call")
    function = lower_keys(fields.get("function", fields), "a tool call")
    if "name" not in function:
        raise BadRow(f"a tool call has no name: {value!r:.80}")

    arguments = first_of(function, _ARGUMENT_KEYS) or {}
    string = arguments if isinstance(arguments, str) else None
    if string:
        arguments = _parse(string, "a tool call's arguments")

    call_id = first_of(fields, "call_id id tooluseid")
    call = {} if call_id is None else {"id": call_id}
    call |= {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if "function" in fields:  # it is in OpenAI's form already, and a template may read its other keys
        call["function"] |= {key: item for key, item in function.items() if key not in _ARGUMENT_KEYS.split()}
    return call, string


def _read_weight(message: Message) -> None:
    """Replace the message's flags and weights by their product, under the key `weight`."""
    for key in ("train_detail", "training_detail", "train_details"):
        if message.get(key):
            raise BadRow(f"a message has '{key}', and parts of a message cannot be weighted; rows of segments can")

    flags = {key: message.pop(key) for key in (*WEIGHT_KEYS, "masked") if key in message}
    for key, weight in flags.items():
        if isinstance(weight, str):
            with suppress(ValueError):
                weight = json.loads(weight.lower())
        if not isinstance(weight, int | float) or not 0 <= weight < _MAX_WEIGHT:
            raise BadRow(f"a message's {key} should be true, false or a number, 0 or more, not {flags[key]!r:.60}")
        if key == "masked":  # torchtune's flag says the opposite
            weight = 0 if weight else 1
        message["weight"] = message.get("weight", 1) * weight


def read_tools(value: object) -> list[Any]:
    """Return a list of tools in OpenAI's form."""
    tools: list[Any] = []
    for tool in as_list(value or [], "tools"):
        fields = lower_keys(tool, "a tool")
        tools += [tool] if "function" in fields and "name" not in fields else _vendors().read_tool(tool)
    return tools


def is_empty(reply: str | list[Message]) -> bool:
    if isinstance(reply, str):
        return not reply.strip()
    return not any(one["content"].strip() or "tool_calls" in one or one.get("function_calls") for one in reply)
