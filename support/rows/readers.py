"""Read files as a stream of rows, in bounded memory. JSON Lines and text are read here, the rest by extras."""

import codecs
import gzip
import json
import re
import zlib
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

from support import BadRow, UserError, extra
from support.options import Options
from support.rows.messages import MAX_MESSAGES, Number
from support.rows.sources import KINDS, File

# For each other kind of file, the extra that has its `read(file, options, notes)`.
READERS = {
    "csv": "extras.sources.table_files",
    "tsv": "extras.sources.table_files",
    "parquet": "extras.sources.arrow_files",
    "arrow": "extras.sources.arrow_files",
}

BLOCK = 1 << 20  # how much is read at a time
PIECE = 1 << 15  # how much of a document is encoded at a time

# These limits keep one row from taking all the memory.
MAX_ROW = 16 << 20
MAX_DEPTH = 64
TOO_BIG = "the row is over 16 MiB"
TOO_DEEP = "the row is nested over 64 levels deep"
NOT_UNICODE = "the text has a lone surrogate"

_BOM = "\ufeff"
_MAY_BE_ROWS = re.compile(r'\s*+([{\[]|(.*\n){1,4}\{"|.*\t|[\w"]*[,;]\S)')  # JSON near the top, or a table's header


class Row(NamedTuple):
    file: str
    line: int
    value: Any  # a dict, a list, or a BadRow
    first: bool = True  # a long document comes in pieces; these two mark its ends
    last: bool = True
    size: int = 0  # in characters, roughly


def rows(
    files: list[File], options: Options, end_token: str, notes: Counter[str] | None = None
) -> Generator[Row, None, None]:
    """Yield the rows of these files. What the report should say about them is counted in `notes`."""
    notes = Counter() if notes is None else notes
    for file in files:
        try:
            kind = kind_of(file, options)
            if kind == "json":
                found = read_json(file, options)
            elif kind == "text":
                found = read_text(file, options, end_token)
            else:
                found = extra(READERS[kind], file.name).read(file, options, notes)
            for row in found:
                problem = _problem_with(row.value, row.size)
                yield row._replace(value=BadRow(problem)) if problem else row
        except UnicodeError:
            place = f"{file.name}, line {_first_undecodable_line(file, options)}"
            advice = "Give the file's encoding, as in --encoding cp1252 or --encoding utf-16, or save it as UTF-8."
            raise UserError(f"{place}: this is not {options.encoding} text. {advice}") from None
        except (OSError, EOFError, ValueError, zlib.error) as error:  # pyarrow's errors are among these
            raise UserError(f"{file.name} cannot be read: {error}") from None


def kind_of(file: File, options: Options) -> str:
    """Return "json", "text", or a key of READERS."""
    with open_file(file, "rb") as stream:
        start = stream.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{file.name}, line 1: this is a Git LFS pointer, not the data. Run: git lfs pull")

    if file.kind in ("txt", "md"):
        with open_text(file, options) as text:
            head = text.read(BLOCK)
        return extra("extras.sources.text_files", file.name).kind_of(head) if _MAY_BE_ROWS.match(head) else "text"
    if file.kind in READERS:
        return file.kind
    if "json" in file.kind or re.match(rb"(\xef\xbb\xbf)?\s*[{\[]", start):
        return "json"
    if start.startswith(b"PAR1"):
        return "parquet"
    raise UserError(f"{file.name}: unknown file type. Save it as one of: {KINDS}.")


# Bytes to text


def open_file(file: File, mode: str, **settings: Any) -> Any:
    with file.path.open("rb") as stream:
        is_gzipped = stream.read(2) == b"\x1f\x8b"
    return gzip.open(file.path, mode, **settings) if is_gzipped else file.path.open(mode, **settings)


def open_text(file: File, options: Options, **settings: Any) -> IO[str]:
    """Open a file in --encoding, just past its BOM if it has one. The settings are those of `open`."""
    if not codecs.lookup(options.encoding).name.startswith("utf-8"):
        extra("extras.sources.text_files", "--encoding").refuse_utf_8(file, options)

    with open_file(file, "rt", encoding=options.encoding, **settings) as text:
        start = text.read(2)
    if "\0" in start:  # UTF-16 with no BOM decodes as UTF-8, with a zero beside each letter
        raise UnicodeError
    text = open_file(file, "rt", encoding=options.encoding, **settings)
    text.read(start.startswith(_BOM))
    return text


def _first_undecodable_line(file: File, options: Options) -> int:
    line = 1
    with suppress(UnicodeError), open_text(file, options, errors="surrogateescape") as text:
        while (piece := text.readline(BLOCK)) and is_unicode(piece):
            line += piece.count("\n")
    return line


def lines(text: IO[str]) -> Iterator[str]:
    """Yield each line. One over the limit is cut just past it and comes at once, since it may have no end."""
    while line := text.readline(MAX_ROW + 1):
        yield line
        while line and not line.endswith(("\n", "\r")):
            line = text.readline(BLOCK)


# The limits on a row


def _problem_with(value: Any, size: int) -> str:
    """Return why a value cannot be a row, or else an empty string."""
    if size > MAX_ROW:
        return TOO_BIG
    if isinstance(value, BadRow):
        return str(value)
    if not isinstance(value, dict | list):
        return f"a row is an object or a list, not {value!r:.40}"

    # Most rows are only texts, and preparation is faster for seeing that at once.
    if type(value) is dict and all(type(item) is str for item in value.values()):
        return "" if is_unicode("".join([*value, *value.values()])) else NOT_UNICODE

    # This goes one level at a time, since recursion is what a deep row would break.
    level = [value]
    for _ in range(MAX_DEPTH):
        parts: list[Any] = []
        for item in level:
            parts.extend(item)  # a list's items, or an object's keys
            if isinstance(item, dict):
                parts.extend(item.values())
            elif len(item) > MAX_MESSAGES and is_message(item[0]):
                return f"the row has over {MAX_MESSAGES:,} messages"
        if not is_unicode("".join([part for part in parts if type(part) is str])):
            return NOT_UNICODE
        level = [part for part in parts if type(part) in (dict, list)]
        if not level:
            return ""
    return TOO_DEEP


def is_unicode(text: str) -> bool:
    """Return whether a tokenizer can take the text. It cannot take a lone surrogate, which JSON can spell."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def is_message(value: object) -> bool:
    keys = {str(key).strip().lower() for key in value} if isinstance(value, dict) else set()
    return {"role", "content"} <= keys or {"from", "value"} <= keys


# JSON

# A raw tab inside a string can only mean a tab, and NaN is how pandas writes a missing cell.
JSON = json.JSONDecoder(strict=False, parse_constant=lambda _: None, parse_float=Number)


def read_json(file: File, options: Options) -> Iterator[Row]:
    """Yield a row for each line, each item of an array, or each indented object. The contents decide which."""
    with open_text(file, options) as text:
        head = text.read(BLOCK)
        is_array = _is_array_of_rows(head)
        if is_array or re.match(r"\s*[{\[][ \t]*\n", head):
            yield from extra("extras.sources.json_arrays", file.name).read(file, head, text, is_array)
            return

    with open_text(file, options) as text:
        for number, line in enumerate(lines(text), start=1):
            size = len(line.encode(errors="replace"))
            if size > MAX_ROW:
                yield Row(file.name, number, None, size=size)
            elif line.strip(f"{_BOM}\x1a \t\n"):  # \x1a is how DOS ends a file
                try:
                    value = JSON.decode(line.lstrip(_BOM).rstrip(", \n"))  # `cat` leaves a BOM between two files
                except (ValueError, RecursionError) as error:
                    value = BadRow(json_problem(error))
                yield Row(file.name, number, value, size=size)


def _is_array_of_rows(head: str) -> bool:
    """Return whether the text starts an array of rows. An array of messages is one row, a bare chat."""
    opening = re.match(r"\s*\[\s*", head)
    with suppress(ValueError, RecursionError):
        if opening and is_message(JSON.raw_decode(head, opening.end())[0]):
            return False
    return bool(opening)


def json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        around = error.doc[max(error.pos - 15, 0) : error.pos + 15]
        return f"not valid JSON near {around!r}: {error.msg}"
    return TOO_DEEP if isinstance(error, RecursionError) else str(error)


# Plain text

# What ends a document under each --text_split, beside the end token.
_SEPARATORS = {"file": [], "line": [r"\n"], "paragraph": [r"\n(?:[ \t]*\n)+", r"\n\Z"]}
_SEPARATOR_MARGIN = 256  # a separator this near the end of a block waits, since the next block may hold more of it

# These are places where tokenizers split a text anyway, the surest first.
_WORD_EDGES = (
    re.compile(r"(?<=\S)(?= [^\W\d])"),  # before a word's space
    re.compile(r"(?<=\S\n)(?=\S)"),  # after a line's end
    re.compile(r"(?<=\w)(?=[,.，。])"),  # before punctuation, for scripts that have no spaces
)


def read_text(file: File, options: Options, end_token: str) -> Iterator[Row]:
    """Yield a row for each document, or for each piece of a long one."""
    separator = re.compile("|".join([re.escape(end_token), *_SEPARATORS[options.text_split]]))

    # Markers are looked for in a whole document, so with them it is one row, and has a row's limit.
    stays_whole = options.response_template or "text" in options.data_formatter_template
    longest = MAX_ROW + PIECE if stays_whole else 2 * PIECE

    text = ""  # read, and not yet yielded
    line = 1
    is_first = True
    at_end = False
    with open_text(file, options) as stream:
        while not at_end:
            block = stream.read(BLOCK)
            at_end = not block
            text += block

            done = 0
            for start, stop in _cuts(text, separator, longest, at_end):
                piece = text[done:start]
                is_last = start < stop or at_end
                if piece.strip() or not (is_first and is_last):  # a blank document is no row
                    yield Row(file.name, line, {"text": piece}, is_first, is_last, len(piece))
                line += text.count("\n", done, stop)
                done = stop
                is_first = is_last
            text = text[done:]


def _cuts(text: str, separator: re.Pattern[str], longest: int, at_end: bool) -> list[tuple[int, int]]:
    """Return the span of each separator, and then an empty span inside the unfinished document if that is too long."""
    cuts = [found.span() for found in separator.finditer(text)]
    if at_end:
        return [*cuts, (len(text), len(text))]

    cuts = [(start, stop) for start, stop in cuts if stop < len(text) - _SEPARATOR_MARGIN]
    unfinished_from = cuts[-1][1] if cuts else 0
    if len(text) - unfinished_from > longest:
        place = between_words(text, len(text) - PIECE)
        cuts.append((place, place))
    return cuts


def between_words(text: str, near: int) -> int:
    """Return a place soon after `near` where the text can be cut, so that each part keeps its ids."""
    for edge in _WORD_EDGES:
        if found := edge.search(text, near, near + PIECE // 2):
            return found.start()
    return near
