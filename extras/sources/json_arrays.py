"""Read the items of a JSON array, or indented objects, one at a time."""

import re
from collections.abc import Iterator
from typing import IO

from support.rows import readers
from support.rows.readers import JSON, MAX_ROW, TOO_BIG, Row, json_problem
from support.rows.sources import File

_VALUE_START = re.compile(r"[^\s,\ufeff]")  # files that were joined with `cat` have a BOM in the middle


def read(file: File, text: str, rest: IO[str], is_array: bool) -> Iterator[Row]:
    """Yield the items of arrays, or values that span lines. `text` has been read so far, and `rest` follows it."""
    at = 0
    line = 1
    in_array = False
    while True:
        found = _VALUE_START.search(text, at)
        start = found.start() if found else len(text)
        line += text.count("\n", at, start)

        # The array's own brackets are stepped over, so that only one item is in memory at a time.
        if is_array and text.startswith("]" if in_array else "[", start):
            in_array = not in_array
            at = start + 1
            continue

        try:
            value, at = JSON.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            # Most often the value only runs on into the next block.
            is_too_big = len(text) - start > MAX_ROW
            if not is_too_big and (block := rest.read(readers.BLOCK)):
                text = text[start:] + block
                at = 0
                continue
            if start == len(text) and not in_array:
                return

            # After a syntax error the next row cannot be found, so the whole file fails.
            line += text.count("\n", start, getattr(error, "pos", start))
            problem = f"{TOO_BIG}, or {json_problem(error)}" if is_too_big else json_problem(error)
            raise ValueError(f"line {line}: {problem}") from None

        yield Row(file.name, line, value, size=at - start)
        line += text.count("\n", start, at)
