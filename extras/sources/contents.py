"""Content that comes as a list of parts: OpenAI's, Anthropic's, Bedrock's, Gemini's and LLaMA-Factory's.

A part is text, reasoning, a tool call or a call's result. Any other kind is refused, since a guess would train it as
something that it is not.
"""

from dataclasses import dataclass, field
from typing import Any

from support import BadRow
from support.rows.values import as_json, as_list, as_text, first_of, lower_keys

_KINDS = {
    "text": "text input_text output_text refusal json",
    "reasoning": "reasoning thinking thought reasoning_text summary_text",
    "call": "tool_use tool_call function_call",
    "result": "tool_result tool_response function_call_output",
    "media": "image image_url input_image audio input_audio video file input_file",
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names.split()}  # by a part's `type`

# Bedrock's and Gemini's parts have no type, but one key that says what they hold.
_KIND_OF_KEY = {
    "text": "text",
    "json": "text",
    "reasoningcontent": "reasoning",
    "reasoningtext": "reasoning",
    "tooluse": "call",
    "functioncall": "call",
    "toolresult": "result",
    "functionresponse": "result",
    "image": "media",
}
_TEXT_KEYS = "text value content thinking reasoning refusal"

# The keys by which a message says how much it is to be trained.
WEIGHT_KEYS = ("weight", "loss", "loss_weight", "loss_mask", "loss_scale", "train", "training", "trainable")


@dataclass
class Content:
    text: str = ""
    reasoning: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)  # as `messages.read_call` takes them
    results: list[dict[str, Any]] = field(default_factory=list)  # messages of the role "tool"


def kind_of(part: object) -> str | None:
    """None for what is no part, such as a message."""
    if not isinstance(part, dict):
        return None
    fields = lower_keys(part)
    if "role" in fields or "from" in fields:
        return None
    if "type" in fields:
        return _KIND_OF.get(str(fields["type"]).lower())

    # An object with other keys too is the user's own JSON, though one of them may be "text".
    keys = [key for key in fields if key not in ("thought", "thoughtsignature", *WEIGHT_KEYS)]
    if len(keys) != 1:
        return None
    if keys == ["text"] and fields.get("thought") is True:  # Gemini's reasoning
        return "reasoning"
    return _KIND_OF_KEY.get(keys[0])


def are_parts(value: object) -> bool:
    """Whether it is one message's content, and not messages."""
    items = value if isinstance(value, list) else [value]
    return bool(items) and all(map(kind_of, items))


def read_content(value: object) -> Content:
    if not isinstance(value, list | dict):
        return Content(as_text(value))

    content = Content()
    texts = []
    for part in as_list(value, "content"):
        if isinstance(part, str):
            texts.append(part)
            continue
        kind = kind_of(part)
        fields = _unwrapped(part)
        if any(fields.get(key, 1) != 1 for key in WEIGHT_KEYS):
            raise BadRow("a part of a message has a weight of its own; give it to the message, or use segments")

        if kind == "text":
            texts.append(_text_in(fields))
        elif kind == "reasoning":
            content.reasoning.append(_reasoning_in(fields))
        elif kind == "call":
            content.calls += as_list(first_of(fields, "value", fields), "a tool call")
        elif kind == "result":
            content.results.append(_result_in(fields))
        else:
            raise _unknown_part(lower_keys(part))
    content.text = "".join(texts)
    return content


def _unknown_part(fields: dict[str, Any]) -> BadRow:
    if "type" in fields:
        return BadRow(f"a message has a part of type '{fields['type']!s:.60}', and only text can be trained on")
    return BadRow(f"a text cannot be the object {fields!r:.60}; to train on JSON, write it as a string")


def only_text(value: object, what: str) -> str:
    """Where no reasoning or call can stand, as in a system message or a raw prompt."""
    content = read_content(value)
    if content.reasoning or content.calls or content.results:
        raise BadRow(f"{what} should be text, and has reasoning or a tool call among its parts")
    return content.text


def result_text(value: object) -> str:
    """A tool's result may be any JSON, so it is taken for parts only where each says that it is one."""
    items = value if isinstance(value, list) else []
    if are_parts(items):
        return only_text(value, "a tool's result")
    return as_text(value)


def _unwrapped(part: object) -> dict[str, Any]:
    """Bedrock and Gemini put a part's fields one level down, as in {"toolUse": {...}}."""
    fields = lower_keys(part, "a part of a message")
    for key, inner in fields.items():
        if "type" not in fields and _KIND_OF_KEY.get(key, "text") != "text" and isinstance(inner, dict):
            return _unwrapped(inner) if key == "reasoningcontent" else lower_keys(inner)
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
    """It may have parts of its own. OpenAI's has its summary there, where it does not have the reasoning itself."""
    inner = first_of(fields, _TEXT_KEYS) or fields.get("summary")
    if not isinstance(inner, list):
        return _text_in(fields)
    return "\n\n".join(part if isinstance(part, str) else _text_in(_unwrapped(part)) for part in inner)


def _result_in(fields: dict[str, Any]) -> dict[str, Any]:
    result = {
        "role": "tool",
        "content": result_text(first_of(fields, "content output value text response", "")),
        "tool_call_id": first_of(fields, "tool_call_id tool_use_id tooluseid call_id id"),
        "name": fields.get("name"),
    }
    return lower_keys(result)
