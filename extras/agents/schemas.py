"""A function's JSON schema, from its type hints and its Google-style docstring, as `transformers` would write it."""

import inspect
import json
import re
from collections.abc import Callable
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from support import UserError

Schema = dict[str, Any]

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}
_TYPES = _SCALARS | {list: "array", tuple: "array", dict: "object"}
_ENTRY = re.compile(r"(\s*)(\w+)\s*(?:\([^()]*\))?:(.*)")  # of the Args section: "name (type): description"
_CHOICES = re.compile(r"\(choices:(.*)\)$", re.IGNORECASE)


def of(function: Callable[..., Any]) -> Schema:
    name = getattr(function, "__name__", "")
    try:
        return {"type": "function", "function": _described(function, name)}
    except (TypeError, ValueError, NameError) as error:
        raise UserError(f"The tool {name or function} cannot be described to the model: {error}.") from None


def _described(function: Callable[..., Any], name: str) -> Schema:
    docstring = (inspect.getdoc(function) or "").strip()
    if not name or not docstring:
        raise ValueError("it should be a function with a docstring")
    summary, *rest = re.split("(Args|Returns|Raises):", docstring)
    sections = dict(reversed([*zip(rest[::2], rest[1::2])]))  # of two with one heading, the first counts
    descriptions = _entries(sections.get("Args", ""))
    hints = get_type_hints(function)

    parameters: Schema = {"type": "object", "properties": {}}
    for key, parameter in inspect.signature(function).parameters.items():
        if key not in hints:
            raise ValueError(f"its argument '{key}' has no type hint")
        if key not in descriptions:
            raise ValueError(f"its docstring has no line '{key}: ...' under 'Args:'")
        schema = parameters["properties"][key] = _of_type(hints[key])
        if choices := _CHOICES.search(descriptions[key]):
            schema["enum"] = [one.strip() if isinstance(one, str) else one for one in json.loads(choices[1])]
        schema["description"] = _CHOICES.sub("", descriptions[key]).strip()
        if parameter.default is parameter.empty:
            parameters.setdefault("required", []).append(key)

    whole = {"name": name, "description": summary.strip(), "parameters": parameters}
    try:
        returned = _of_type(hints["return"])
    except (KeyError, TypeError):  # the model never writes a result, so it need not know its type
        return whole
    if sections.get("Returns", "").startswith("\n"):
        returned["description"] = sections["Returns"].strip()
    return whole | {"return": returned}


def _entries(section: str) -> dict[str, str]:
    """Return each argument's description. It goes on over the lines that are indented further, or name no argument."""
    lines: dict[str, list[str]] = {}
    own: list[str] = []
    depth = None
    for line in section.splitlines():
        entry = _ENTRY.fullmatch(line)
        if entry and (depth is None or len(entry[1]) <= depth):
            depth = len(entry[1])
            own = lines[entry[2]] = [entry[3]]
        else:
            own.append(line)
    return {name: " ".join(filter(None, map(str.strip, parts))) for name, parts in lines.items()}


def _of_type(hint: Any) -> Schema:
    kind = get_origin(hint) or hint
    inner = get_args(hint)
    if hint is Any:
        return {}
    if kind is Literal:
        return _one_of(list(inner))
    if isinstance(kind, type) and issubclass(kind, Enum):
        return _one_of([member.value for member in kind])
    if kind in (Union, UnionType):
        return _either([_of_type(one) for one in inner if one is not NoneType]) | (
            {"nullable": True} if NoneType in inner else {}
        )
    if kind not in _TYPES or (kind is tuple and (len(inner) == 1 or ... in inner)):
        raise TypeError(f"JSON has no type for {hint}. Use str, int, float, bool, Literal, Enum, list or dict")

    schema: Schema = {"type": _TYPES[kind]}
    if inner and kind is list:
        schema["items"] = _of_type(inner[0])
    if inner and kind is tuple:
        schema["prefixItems"] = list(map(_of_type, inner))
    if inner and kind is dict:
        schema["additionalProperties"] = _of_type(inner[-1])
    return schema


def _one_of(values: list[Any]) -> Schema:
    if not values or any(type(value) not in _SCALARS for value in values):
        raise TypeError(f"JSON cannot hold the choices {values}")
    types = list(dict.fromkeys(_SCALARS[type(value)] for value in values))
    return {"type": types if len(types) > 1 else types[0], "enum": values}


def _either(choices: list[Schema]) -> Schema:
    if len(choices) == 1:
        return choices[0]
    if any(list(choice) != ["type"] or isinstance(choice["type"], list) for choice in choices):
        return {"anyOf": choices}
    types = sorted({choice["type"] for choice in choices})
    return {"type": types if len(types) > 1 else types[0]}
