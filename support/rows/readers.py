"""Files to a stream of rows, in bounded memory. Every guess made on the way is counted in `notes`.

This file picks the reader. The readers are in json_files.py, table_files.py and text_files.py.
"""

import csv
import gzip
import re
import zlib
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from io import BufferedReader
from typing import TextIO

from extras.sources.table_files import is_tabbed_header, read_arrow, read_table
from support import UserError
from support.options import EncodingOptions
from support.rows import text_files
from support.rows.json_files import read_json_lines
from support.rows.row import Row, check_limits
from support.rows.sources import KINDS, File, container
from support.rows.text_files import Bytes, open_text, read_text

_GZIP_START = b"\x1f\x8b"
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*[{\[]")  # perhaps after a BOM
_TEXT_KINDS = ("txt", "md")


def rows(
    files: list[File],
    options: EncodingOptions,
    end_token: str,
    notes: Counter[str] | None = None,
) -> Generator[Row, None, None]:
    if notes is None:
        notes = Counter()
    for file in files:
        with _opened(file) as stream:
            yield from read(file, stream, options, end_token, notes)


def read(
    file: File,
    stream: Bytes,
    options: EncodingOptions,
    end_token: str,
    notes: Counter[str],
) -> Iterator[Row]:
    head = stream.peek(64)
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{file.name}, line 1: this is a Git LFS pointer, not the data. Run: git lfs pull")

    kind = container(file)
    if kind in _TEXT_KINDS:
        text = open_text(stream, notes)
        first_line = _peek_line(text)
        if first_line.startswith('{"'):
            notes["read as plain text; if it is JSON Lines, name it .jsonl"] += 1
        if not is_tabbed_header(first_line):
            return read_text(file, text, options, end_token)
        values = read_table(file, text, options, notes)  # as spreadsheets save "Text"
    elif kind in ("csv", "tsv"):
        values = read_table(file, open_text(stream, notes, newline=""), options, notes)
    elif "json" in kind or _JSON_START.match(head):
        values = read_json_lines(open_text(stream, notes))
    elif kind in ("parquet", "arrow") or head.startswith(b"PAR1"):
        values = read_arrow(file, head)
    else:
        raise UserError(f"{file.name}: unknown file type. Save it as one of: {KINDS}.")

    return (
        Row(file.name, line, check_limits(value, size), size=size)  # a row past a limit becomes a BadRow
        for line, value, size in values
    )


def is_plain_text(file: File) -> bool:
    """Whether `read` takes the file as documents, which have no columns."""
    if container(file) not in _TEXT_KINDS:
        return False
    with _opened(file) as stream, open_text(stream, Counter()) as text:
        return not is_tabbed_header(_peek_line(text))


@contextmanager
def _opened(file: File) -> Iterator[Bytes]:
    """The file's bytes, unzipped. An error that comes while they are read is given the file's name."""
    raw: BufferedReader
    try:
        with file.path.open("rb") as raw:
            is_zipped = raw.peek(2).startswith(_GZIP_START)
            yield gzip.GzipFile(fileobj=raw) if is_zipped else raw
    except (OSError, EOFError, ValueError, csv.Error, zlib.error) as error:  # pyarrow's errors are among these
        raise UserError(f"{file.name} cannot be read: {error}") from None


def _peek_line(text: TextIO) -> str:
    line = text.readline(text_files.PIECE)
    text.seek(0)
    return line
