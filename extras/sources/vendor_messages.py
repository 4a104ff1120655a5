"""Read chats as Anthropic, Bedrock, Gemini, LLaMA-Factory and OpenAI's Responses write them.

Their content is a list of parts, and one turn may be several items. A part is text, reasoning, a tool call or a call's
result. Any other kind is refused, since a guess would train it as something that it is not.
"""

from dataclasses import dataclass, field
from typing import Any

from support import BadRow
from support.rows import messages
from support.rows.messages import (
    SPELLED,
    WEIGHT_KEYS,
    Message,
    as_json,
    as_list,
    as_text,
    first_of,
    kinds_of_parts,
    lower_keys,
)

_TYPES = {
    "text": "text input_text output_text refusal json",
    "reasoning": "reasoning thinking thought reasoning_text summary_text",
    "call": "tool_use tool_call function_call",
    "result": "tool_result tool_response function_call_output",
    "media": "image image_url input_image audio input_audio video file input_file",
}
# Bedrock's and Gemini's parts have no type, but one key that says what they hold.
_KEYS = {
    "text": "text json",
    "reasoning": "reasoningcontent reasoningtext",
    "call": "tooluse functioncall",
    "result": "toolresult functionresponse",
    "media": "image",
}
_KIND_OF_TYPE = {name: kind for kind, names in _TYPES.items() for name in names.split()}
_KIND_OF_KEY = {name: kind for kind, names in _KEYS.items() for name in names.split()}
_TEXT_KEYS = "text value content thinking reasoning refusal"
_QUESTION_KEYS = "user human input question query prompt instruction"


def read_chat(items: list[Any]) -> list[Message]:
    """Return the messages. Some formats list a turn's reasoning, its text and each call apart, and those are joined."""
    chat: list[Message] = []
    for item in items:
        is_lone_call = kind_of(item) == "call" or (isinstance(item, dict) and item.get("role") == "tool_call")
        for message in _messages_in(item):
            if chat and _can_join(chat[-1], message) and (is_lone_call or messages.is_only_reasoning(chat[-1])):
                message = _join(chat.pop(), message)
            chat.append(message)
    return chat


def _can_join(first: Message, second: Message) -> bool:
    return first["role"] == second["role"] == "assistant" and first.get("weight", 1) == second.get("weight", 1)


def _join(first: Message, second: Message) -> Message:
    joined = first | second | {"content": first["content"] + second["content"]}
    thoughts = [one["reasoning_content"] for one in (first, second) if one.get("reasoning_content")]
    if thoughts:
        joined["reasoning_content"] = "\n\n".join(thoughts)
    calls = first.get("tool_calls", []) + second.get("tool_calls", [])
    if calls:
        joined["tool_calls"] = calls
    joined.pop(SPELLED, None)  # no template reads such a format as it is spelled
    return joined


def _messages_in(item: Any) -> list[Message]:
    """Read one item of a chat, which is a message, a part of a turn, or a question and its reply."""
    if isinstance(item, list | tuple) and len(item) == 2 and not any(isinstance(one, list | dict) for one in item):
        keys = ("role", "content") if _is_role(item[0]) else ("user", "assistant")
        item = dict(zip(keys, item))
    fields = lower_keys(item, "a message")
    if "role" in fields or "from" in fields:
        return _read(fields)
    if _is_role(fields.get("type")):  # LangChain's
        return _read({"role": fields.pop("type")} | fields)
    if "type" in fields and kind_of(fields) in ("reasoning", "call", "result"):
        return _read({"role": "assistant", "content": [fields]})

    questions = [key for key in _QUESTION_KEYS.split() if not messages.is_blank(fields.get(key))]
    replies = [key for key in messages.REPLY_KEYS.split() if key in fields]
    if len(questions) != 1 or len(replies) > 1:
        raise BadRow(f"a message needs a role and content (or from and value): {fields!r:.80}")
    system = fields.pop("system", "")
    chat = _read({"role": "system", "content": system}) if system else []
    chat += _read({"role": "user", "content": fields.pop(questions[0])})
    if replies:
        reply = fields.pop(replies[0])
        chat += _read(fields | {"role": "assistant", "content": reply})
    return chat


def _is_role(value: object) -> bool:
    name = str(value).lower()
    return name in (*messages.USUAL_ROLES, *messages.ROLES) and name not in (*_KIND_OF_TYPE, *messages.CALL_ROLES)


def _read(fields: dict[str, Any]) -> list[Message]:
    """Return the message, after any tools' results that are among its parts."""
    message = messages.with_usual_keys(fields)
    if message["role"] in messages.CALL_ROLES and "tool_calls" not in message:
        message["tool_calls"] = message.pop("content", None)

    given = message.get("content", "")
    is_result = messages.ROLES.get(message["role"], message["role"]) == "tool"
    has_results = isinstance(given, list) and "result" in map(kind_of, given)
    content = _read_content(_result_text(given) if is_result and not has_results else given)

    message["content"] = content.text
    message["tool_calls"] = as_list(message.get("tool_calls") or [], "a tool call") + content.calls
    if message.get("reasoning_content"):
        own = _read_content(message["reasoning_content"])
        content.reasoning[:0] = [*own.reasoning, own.text]
    if content.reasoning:
        message["reasoning_content"] = "\n\n".join(filter(None, content.reasoning))
    message = messages.read_message(message, fields)

    result = first_of(fields, "content value")
    if is_result and isinstance(result, list | dict) and not kinds_of_parts(result):
        message.setdefault(SPELLED, {})["result"] = result
    if content.results and not message["content"] and "tool_calls" not in message:
        return content.results
    return [*content.results, message]


def read_tool(tool: dict[str, Any]) -> list[Any]:
    """Return a bare function, or the functions in Bedrock's or Gemini's wrapper, in OpenAI's form."""
    fields = lower_keys(tool)
    if "name" not in fields:
        inner = first_of(fields, "tools functiondeclarations function_declarations toolspec")
        return messages.read_tools(inner) if inner else [tool]

    function = {}
    for key, value in tool.items():
        if key in ("input_schema", "inputSchema") and isinstance(value, dict):  # Anthropic's, Bedrock's
            function["parameters"] = value.get("json", value)
        elif (key, value) != ("type", "function"):
            function[key] = value
    return [{"type": "function", "function": function}]


# Parts


@dataclass
class Content:
    text: str = ""
    reasoning: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def kind_of(part: object) -> str | None:
    """Return "text", "reasoning", "call", "result" or "media"; or None for what is no part, such as a message."""
    if not isinstance(part, dict) or messages.has_role(part):
        return None
    fields = lower_keys(part)
    if "type" in fields:
        return _KIND_OF_TYPE.get(str(fields["type"]).lower())

    # An object with other keys too is the user's own JSON, though one of them may be "text".
    keys = [key for key in fields if key not in ("thought", "thoughtsignature", *WEIGHT_KEYS)]
    if keys == ["text"] and fields.get("thought") is True:  # Gemini's reasoning
        return "reasoning"
    return _KIND_OF_KEY.get(keys[0]) if len(keys) == 1 else None


def _read_content(value: object) -> Content:
    if not isinstance(value, list | dict):
        return Content(as_text(value))

    content = Content()
    texts = []
    for part in as_list(value, "content"):
        if isinstance(part, str):
            texts.append(part)
            continue
        kind = kind_of(part)
        fields = _unwrap(part)
        if any(fields.get(key, 1) != 1 for key in WEIGHT_KEYS):
            raise BadRow("a part of a message has a weight of its own; give it to the message, or use segments")

        if kind == "text":
            texts.append(_text_in(fields))
        elif kind == "reasoning":
            content.reasoning.append(_reasoning_in(fields))
        elif kind == "call":
            content.calls += as_list(fields.get("value", fields), "a tool call")
        elif kind == "result":
            content.results.append(_result_in(fields))
        elif "type" in fields:
            raise BadRow(f"a message has a part of type '{fields['type']!s:.60}', and only text can be trained on")
        else:
            raise BadRow(f"a text cannot be the object {part!r:.60}; to train on JSON, write it as a string")
    content.text = "".join(texts)
    return content


def text_of_parts(value: object, what: str) -> str:
    content = _read_content(value)
    if content.reasoning or content.calls or content.results:
        raise BadRow(f"{what} should be text, and has reasoning or a tool call among its parts")
    return content.text


def _unwrap(part: object) -> dict[str, Any]:
    """Return a part's fields. Bedrock and Gemini put them one level down, as in {"toolUse": {...}}."""
    fields = lower_keys(part, "a part of a message")
    for key, inner in fields.items():
        if "type" not in fields and _KIND_OF_KEY.get(key, "text") != "text" and isinstance(inner, dict):
            return _unwrap(inner) if key == "reasoningcontent" else lower_keys(inner)
    return fields


def _text_in(fields: dict[str, Any]) -> str:
    if "json" in fields:
        return as_json(fields["json"])
    text = first_of(fields, _TEXT_KEYS)
    if isinstance(text, dict):  # as in {"text": {"value": ...}}
        text = text.get("value")
    if text is None or isinstance(text, list | dict):
        raise BadRow(f"a part of a message has no text: {fields!r:.80}")
    return as_text(text)


def _reasoning_in(fields: dict[str, Any]) -> str:
    """Return reasoning, which may have parts of its own. OpenAI often gives only a summary."""
    inner = first_of(fields, _TEXT_KEYS) or fields.get("summary")
    if not isinstance(inner, list):
        return _text_in(fields)
    return "\n\n".join(part if isinstance(part, str) else _text_in(_unwrap(part)) for part in inner)


def _result_in(fields: dict[str, Any]) -> Message:
    result = {
        "role": "tool",
        "content": _result_text(first_of(fields, "content output value text response", "")),
        "tool_call_id": first_of(fields, "tool_call_id tool_use_id tooluseid call_id id"),
        "name": fields.get("name"),
    }
    return lower_keys(result)


def _result_text(value: object) -> str:
    """Return a tool's result as text. It may be any JSON, so it counts as parts only if each says that it is one."""
    if isinstance(value, list) and kinds_of_parts(value):
        return text_of_parts(value, "a tool's result")
    return as_text(value)
