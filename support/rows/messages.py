"""Messages, tool calls and tools in anyone's spelling, to OpenAI's.

Templates disagree on a few spellings. So a message also remembers how its row spelled those, under the key SPELLED,
and spelling.py gives the template that spelling if it can read it.
"""

import json
from contextlib import suppress
from typing import Any

from extras.sources import contents
from extras.sources.contents import WEIGHT_KEYS
from support import BadRow
from support.rows.row import MAX_MESSAGES
from support.rows.values import as_list, first_of, is_blank, lower_keys, parse_json

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

SPELLED = "As spelled"  # a row's own keys are in lower case, so none is like this
USUAL = ("system", "user", "assistant", "tool")
# Other tools' names for those roles, and for a message's keys.
ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "chatbot": "assistant",
    "ai": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    "tool_result": "tool",
    "ipython": "tool",
}
KEYS = {
    "from": "role",
    "value": "content",
    "text": "content",
    "parts": "content",
    "refusal": "content",
    "function_call": "tool_calls",
    "reasoning": "reasoning_content",
    "thinking": "reasoning_content",
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# The keys under which a row, or one item of a chat, may hold a question and its reply.
QUESTION_KEYS = "user human input question query prompt instruction"
REPLY_KEYS = "assistant gpt bot output answer response completion target"

_ARGUMENT_KEYS = "arguments parameters input args"
_CALL_ROLES = ("function_call", "tool_call", "tool_calls")  # their content is a call
# A message needs one of these. Only a template reads the last three.
_BODY_KEYS = {"content", "tool_calls", "reasoning_content", "function_calls", "tool_responses", "tools"}
_PARTIAL_WEIGHTS = ("train_detail", "training_detail", "train_details")
_MAX_WEIGHT = 1e30  # well within float32


def read_messages(value: object, system: object = "") -> list[Message]:
    """A chat. The row's own `system` text opens it, unless it has a system message already."""
    values = as_list(value, "messages")
    if len(values) > MAX_MESSAGES:
        raise BadRow(f"it has {len(values):,} messages, and the limit is {MAX_MESSAGES:,}")

    messages: list[Message] = []
    for item in values:
        if _is_plain_message(item) and not (messages and _is_only_reasoning(messages[-1])):
            messages.append(item)
            continue
        for message in _messages_in(item):
            if messages and _continues(messages[-1], message, item):
                message = _joined(messages.pop(), message)
            messages.append(message)
    if len(messages) > MAX_MESSAGES:
        raise BadRow(f"it has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}")

    has_system = messages and messages[0]["role"] == "system"
    if system and not has_system:
        messages.insert(0, read_message({"role": "system", "content": system}))
    return messages


def read_message(value: Any) -> Message:
    return _messages_in(value)[-1]


def _is_plain_message(value: object) -> bool:
    """Most messages need no change, and preparation is faster for seeing that at once."""
    if type(value) is not dict or len(value) != 2:
        return False
    return value.get("role") in USUAL and type(value.get("content")) is str


def _messages_in(item: Any) -> list[Message]:
    """One item of a chat's list. It is a message; or a question and its reply; or, with no role, a part of a turn."""
    if isinstance(item, list | tuple) and len(item) == 2 and not any(isinstance(one, list | dict) for one in item):
        keys = ("role", "content") if _is_role(item[0]) else ("user", "assistant")
        item = dict(zip(keys, item))
    fields = lower_keys(item, "a message")
    if "role" in fields or "from" in fields:
        return _read(fields)
    if _is_role(fields.get("type")):  # LangChain's
        return _read({"role": fields.pop("type")} | fields)
    if "type" in fields and contents.kind_of(fields) in ("reasoning", "call", "result"):
        return _read({"role": "assistant", "content": [fields]})
    return _question_and_reply(fields)


def _is_role(value: object) -> bool:
    return str(value).lower() in (*USUAL, *ROLES) and contents.kind_of({"type": value}) is None


def _question_and_reply(fields: dict[str, Any]) -> list[Message]:
    questions = [key for key in QUESTION_KEYS.split() if not is_blank(fields.get(key))]
    replies = [key for key in REPLY_KEYS.split() if key in fields]
    if len(questions) != 1 or len(replies) > 1:
        raise BadRow(f"a message needs a role and content (or from and value): {fields!r:.80}")

    messages = []
    if fields.get("system"):
        messages += _read({"role": "system", "content": fields["system"]})
    messages += _read({"role": "user", "content": fields[questions[0]]})
    for key in replies:
        others = {name: value for name, value in fields.items() if name not in ("system", key, *questions)}
        messages += _read(others | {"role": "assistant", "content": fields[key]})
    return messages


def _read(fields: dict[str, Any]) -> list[Message]:
    """The message, after any tools' results that are among its parts."""
    message = dict(fields)
    for spelling, key in KEYS.items():
        # One that is not taken stays, and the report names it.
        is_flag = key == "reasoning_content" and isinstance(message.get(spelling), bool)
        if spelling in message and not is_flag and message.get(key) in (None, "", [], message[spelling]):
            message[key] = message.pop(spelling)

    role = str(message.get("role", "")).strip().lower()
    if not role or _BODY_KEYS.isdisjoint(message):
        raise BadRow(f"a message needs a role and content (or from and value): {fields!r:.80}")
    if role in _CALL_ROLES and "tool_calls" not in message:
        message["tool_calls"] = message.pop("content", None)
    message["role"] = "assistant" if role in _CALL_ROLES else ROLES.get(role, role)

    results = _read_content(message)
    calls = message.pop("tool_calls", None)
    if calls:
        message["tool_calls"] = [read_call(call) for call in calls]
    _read_weight(message)

    spelled = _spellings(fields, role, calls or [])
    if spelled:
        message[SPELLED] = spelled
    is_used_up = results and not message["content"] and not calls
    return results if is_used_up else [*results, message]


def _read_content(message: Message) -> list[Message]:
    """Leaves the message with text, and with its reasoning and its calls apart. Returns the results that it held."""
    given = message.get("content", "")
    has_results = isinstance(given, list) and any(contents.kind_of(part) == "result" for part in given)
    if message["role"] == "tool" and not has_results:
        given = contents.result_text(given)
    content = contents.read_content(given)

    message["content"] = content.text
    message["tool_calls"] = as_list(message.get("tool_calls") or [], "a tool call") + content.calls
    if message.get("reasoning_content"):
        own = contents.read_content(message["reasoning_content"])
        content.reasoning[:0] = [*own.reasoning, own.text]
    if content.reasoning:
        message["reasoning_content"] = "\n\n".join(filter(None, content.reasoning))
    return content.results


def _read_weight(message: Message) -> None:
    """Leaves the product of all its flags and weights as `weight`."""
    for key in _PARTIAL_WEIGHTS:
        if message.get(key):
            raise BadRow(f"a message has '{key}', and parts of a message cannot be weighted; rows of segments can")

    flags = {key: message.pop(key) for key in (*WEIGHT_KEYS, "masked") if key in message}
    for key, given in flags.items():
        weight = given
        if isinstance(given, str):
            with suppress(ValueError):
                weight = json.loads(given.lower())
        if not isinstance(weight, int | float) or not 0 <= weight < _MAX_WEIGHT:
            raise BadRow(f"a message's {key} should be true, false or a number, 0 or more, not {given!r:.60}")
        if key == "masked":  # torchtune's flag says the opposite
            weight = 0 if weight else 1
        message["weight"] = message.get("weight", 1) * weight


def _spellings(fields: dict[str, Any], role: str, calls: list[Any]) -> dict[str, Any]:
    spelled: dict[str, Any] = {}
    if role in ("observation", "ipython", "function"):
        spelled["role"] = role
        spelled["is_translated"] = "from" in fields or role == "function"  # from a format that no template reads

    result = first_of(fields, "content value")
    if ROLES.get(role, role) == "tool" and isinstance(result, list | dict) and not contents.are_parts(result):
        spelled["result"] = result

    key = next((key for key in REASONING_KEYS if fields.get(key) not in (None, "", True, False)), "reasoning_content")
    if key != "reasoning_content":
        spelled["reasoning"] = key

    arguments = [_arguments_of(_function_of(call)) for call in calls]
    if any(isinstance(one, str) for one in arguments):
        spelled["arguments"] = [one if isinstance(one, str) else None for one in arguments]
    return spelled


def _is_only_reasoning(message: Message) -> bool:
    return "reasoning_content" in message and not message["content"] and "tool_calls" not in message


def _continues(before: Message, message: Message, item: Any) -> bool:
    """Some formats list a turn's reasoning, its text and each of its calls apart."""
    if before["role"] != "assistant" or message["role"] != "assistant":
        return False
    if before.get("weight", 1) != message.get("weight", 1):
        return False
    is_lone_call = contents.kind_of(item) == "call" or (isinstance(item, dict) and item.get("role") == "tool_call")
    return is_lone_call or _is_only_reasoning(before)


def _joined(first: Message, second: Message) -> Message:
    joined = first | second | {"content": first["content"] + second["content"]}
    thoughts = [one["reasoning_content"] for one in (first, second) if one.get("reasoning_content")]
    if thoughts:
        joined["reasoning_content"] = "\n\n".join(thoughts)
    calls = first.get("tool_calls", []) + second.get("tool_calls", [])
    if calls:
        joined["tool_calls"] = calls
    joined.pop(SPELLED, None)  # no template reads such a format as it is spelled
    return joined


def _function_of(value: object) -> dict[str, Any]:
    call = lower_keys(value, "a tool call")
    return lower_keys(call.get("function", call), "a tool call")


def _arguments_of(function: dict[str, Any]) -> Any:
    return first_of(function, _ARGUMENT_KEYS) or {}


def read_call(value: object) -> dict[str, Any]:
    """A tool call in OpenAI's form, but with its arguments as an object."""
    function = _function_of(value)
    if "name" not in function:
        raise BadRow(f"a tool call has no name: {value!r:.80}")

    arguments = _arguments_of(function)
    if isinstance(arguments, str):
        arguments = parse_json(arguments, "a tool call's arguments")

    call_id = first_of(lower_keys(value), "call_id id tooluseid")
    result = {} if call_id is None else {"id": call_id}
    result["type"] = "function"
    result["function"] = {"name": function["name"], "arguments": arguments}
    if "function" in lower_keys(value):  # it is in that form already, and a template may read its other keys
        known = f"name {_ARGUMENT_KEYS}".split()
        result["function"] |= {key: item for key, item in function.items() if key not in known}
    return result


def read_tools(value: object) -> Tools:
    """In OpenAI's form. None where there are none, as templates expect."""
    if not value:
        return None
    tools = []
    for tool in as_list(value, "tools"):
        fields = lower_keys(tool, "a tool")
        inner = first_of(fields, "tools functiondeclarations function_declarations toolspec")  # Bedrock's, Gemini's
        if "name" in fields:
            tools.append({"type": "function", "function": _bare_function(tool)})
        elif inner and "function" not in fields:
            tools += read_tools(inner) or []
        else:
            tools.append(tool)
    return tools or None


def _bare_function(tool: dict[str, Any]) -> dict[str, Any]:
    function = {}
    for key, value in tool.items():
        if key in ("input_schema", "inputSchema") and isinstance(value, dict):  # Anthropic's, Bedrock's
            function["parameters"] = value.get("json", value)
        elif (key, value) != ("type", "function"):
            function[key] = value
    return function
