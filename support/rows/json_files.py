"""Rows from JSON: one on each line, the items of an array, or indented objects. The contents decide which."""

import json
import re
from typing import TextIO

from support import BadRow
from support.rows import text_files
from support.rows.row import MAX_ROW, TOO_BIG, TOO_DEEP, Value, Values, is_message
from support.rows.values import Number

# A raw tab inside a string can only mean a tab, and NaN is how pandas writes a missing cell.
JSON = json.JSONDecoder(strict=False, parse_constant=lambda _: None, parse_float=Number)

_BOM = "\ufeff"  # files that were joined with `cat` have one in the middle
_BLANK = f"{_BOM}\x1a \t\n"  # \x1a is how DOS ends a file
_INDENTED_START = re.compile(r"\s*[{\[][ \t]*\n")
_VALUE_START = re.compile(rf"[^\s,{_BOM}]")
_QUOTED_AROUND = 15  # characters on each side of a syntax error


def read_json_lines(text: TextIO) -> Values:
    head = text.read(text_files.BLOCK)
    is_array = _is_array_of_rows(head)
    if is_array or _INDENTED_START.match(head):
        yield from read_json_stream(head, text, is_array)
        return

    for number, line in enumerate(text_files.lines(text), start=1):
        size = len(line.encode(errors="replace"))
        if size > MAX_ROW:
            yield Value(number, None, size)
        elif line.strip(_BLANK):
            try:
                value = JSON.decode(line.lstrip(_BOM).rstrip(", \n"))
            except (ValueError, RecursionError) as error:
                value = BadRow(json_problem(error))
            yield Value(number, value, size)


def _is_array_of_rows(head: str) -> bool:
    """An array of messages is not: it is one row, a bare chat."""
    head = head.lstrip()
    if not head.startswith("["):
        return False
    try:
        first_item, _ = JSON.raw_decode(head.removeprefix("[").lstrip())
    except (ValueError, RecursionError):
        return True
    return not is_message(first_item)


def read_json_stream(text: str, rest: TextIO, array: bool) -> Values:
    """The items of arrays, or values that span lines. `text` is what has been read so far, and `rest` follows it."""
    at = 0
    line = 1
    in_array = False
    while True:
        found = _VALUE_START.search(text, at)
        start = found.start() if found else len(text)
        line += text.count("\n", at, start)

        # The array's own brackets are stepped over, so that only one item is in memory at a time.
        bracket = "]" if in_array else "["
        if array and text.startswith(bracket, start):
            in_array = not in_array
            at = start + 1
            continue

        try:
            value, at = JSON.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            # Most often the value only runs on into the next block.
            is_too_big = len(text) - start > MAX_ROW
            block = "" if is_too_big else rest.read(text_files.BLOCK)
            if block:
                text = text[start:] + block
                at = 0
                continue
            if start == len(text) and not in_array:
                return

            # After a syntax error there is no finding the next row, so the whole file fails.
            line += text.count("\n", start, getattr(error, "pos", start))
            problem = json_problem(error)
            if is_too_big:
                problem = f"{TOO_BIG}, or {problem}"
            raise ValueError(f"line {line}: {problem}") from None

        yield Value(line, value, at - start)
        line += text.count("\n", start, at)


def json_problem(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    start = max(error.pos - _QUOTED_AROUND, 0)
    around = error.doc[start : error.pos + _QUOTED_AROUND]
    return f"not valid JSON near {around!r}: {error.msg}"
