"""A row's values, as people write them: keys in any case, lists inside a table's cell, flags and numbers."""

import ast
import json
from contextlib import suppress
from typing import Any

from support import BadRow

as_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=str).encode


class Number(float):
    """A number of a JSON file that remembers its spelling. As a reply, the price 1.10 is not 1.1."""

    def __init__(self, written: str) -> None:
        self.written = written

    def __reduce__(self) -> tuple[Any, ...]:
        return Number, (self.written,)


def as_text(value: object) -> str:
    """Text as it is, and anything else as its file has it."""
    if isinstance(value, str):
        return value
    if isinstance(value, Number):
        return value.written
    return as_json(value)


def lower_keys(value: object, what: str = "a row") -> dict[str, Any]:
    """Keys without case or surrounding spaces. A null is an absent key."""
    if not isinstance(value, dict):
        raise BadRow(f"{what} should be an object with keys, not {value!r:.60}")
    lowered = {}
    for key, item in value.items():
        if item is not None:
            lowered[str(key).strip().lower()] = item
    return lowered


def first_of(fields: dict[str, Any], keys: str, default: Any = None) -> Any:
    """The value of the first of these keys, separated by spaces, that is there."""
    return next((fields[key] for key in keys.split() if key in fields), default)


def is_blank(value: object) -> bool:
    """Whether a row has a key only because other rows have it."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    return value in (None, [], {})


def as_list(value: object, what: str) -> list[Any]:
    """A list, from a list, a lone object, or either written as JSON (as in a CSV cell)."""
    if isinstance(value, str):
        value = parse_json(value.strip() or "[]", what)
    if isinstance(value, list):
        return value
    if isinstance(value, dict):
        return [value]
    raise BadRow(f"{what} should be a list, not {value!r:.60}")


def as_object(value: object, what: str) -> dict[str, Any]:
    """An object, from one or from its JSON."""
    if isinstance(value, str):
        value = parse_json(value.strip() or "{}", what)
    if not isinstance(value, dict):
        raise BadRow(f'{what} should be an object, such as {{"name": true}}, not {value!r:.60}')
    return value


def with_booleans(values: dict[str, Any]) -> dict[str, Any]:
    """In a table every cell is text, and a template would take the text "false" for true."""
    words = {"true": True, "false": False}
    return {
        name: words.get(value.lower(), value) if isinstance(value, str) else value for name, value in values.items()
    }


def parse_json(text: str, what: str) -> Any:
    for parse in (json.loads, ast.literal_eval, _from_numpy):  # pandas writes a list in a CSV cell as Python
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    raise BadRow(f"{what} should be valid JSON, not {text!r:.60}")


def _from_numpy(text: str) -> Any:
    """An array of objects has a line for each, and no commas between them."""
    return ast.literal_eval(text.replace("}\n {", "}, {"))
