"""What every reader yields, and the limits that keep one row from taking all the memory."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from support import BadRow

MAX_ROW = 16 << 20
MAX_MESSAGES = 1000
MAX_DEPTH = 64

TOO_BIG = "the row is over 16 MiB"
TOO_DEEP = "the row is nested over 64 levels deep"
NOT_UNICODE = "the text has a lone surrogate, or bytes that do not fit the file's encoding"


class Row(NamedTuple):
    file: str
    line: int
    value: Any  # a dict, a list, or a BadRow
    first: bool = True  # a long document comes in pieces; these two mark its ends
    last: bool = True
    size: int = 0  # in characters, roughly


class Value(NamedTuple):
    """What a reader found, before `check_limits` has seen it."""

    line: int
    value: Any  # None if it was too big to parse
    size: int


Values = Iterator[Value]


def check_limits(value: Any, size: int) -> Any:
    """The value, or a BadRow where it is no row or is past a limit."""
    if size > MAX_ROW:
        return BadRow(TOO_BIG)
    if isinstance(value, BadRow):
        return value
    if not isinstance(value, dict | list):
        return BadRow(f"a row is an object or a list, not {value!r:.40}")

    # Most rows are only texts, and preparation is faster for seeing that at once.
    if type(value) is dict and all(type(item) is str for item in value.values()):
        return value if is_unicode("".join([*value, *value.values()])) else BadRow(NOT_UNICODE)

    # One level of nesting at a time, since recursion is what a deep row would break.
    level = [value]
    for _ in range(MAX_DEPTH):
        parts: list[Any] = []
        for item in level:
            parts.extend(item)  # a list's items, or an object's keys
            if isinstance(item, dict):
                parts.extend(item.values())
            elif len(item) > MAX_MESSAGES and is_message(item[0]):
                return BadRow(f"the row has over {MAX_MESSAGES:,} messages")

        texts = [part for part in parts if type(part) is str]
        if not is_unicode("".join(texts)):
            return BadRow(NOT_UNICODE)
        level = [part for part in parts if type(part) in (dict, list)]
        if not level:
            return value
    return BadRow(TOO_DEEP)


def is_unicode(text: str) -> bool:
    """A tokenizer cannot take a lone surrogate. JSON can spell one, and a damaged byte is read as one."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def is_message(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {str(key).strip().lower() for key in value}
    return {"role", "content"} <= keys or {"from", "value"} <= keys
