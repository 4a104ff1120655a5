"""Bytes to text, and a text file to its documents."""

import io
import re
from collections import Counter
from collections.abc import Iterator
from gzip import GzipFile
from typing import TextIO

from support.options import EncodingOptions
from support.rows.row import MAX_ROW, Row, check_limits
from support.rows.sources import File

Bytes = io.BufferedReader | GzipFile

BLOCK = 1 << 20  # how much is read at a time
PIECE = 1 << 15  # how much of a document is encoded at a time

# How UTF-16 starts: with its mark, or else with the zero bytes of two Latin letters.
STARTS = {
    "utf-16": b"\xff\xfe|\xfe\xff",
    "utf-16-le": b"[^\0]\0.\0",
    "utf-16-be": b"\0[^\0]\0",
}
_BLOCKS_SEARCHED = 64  # for a byte that is not ASCII
_LONGEST_CHARACTER = 4  # in bytes

# What ends a document under each --text_split, beside the end token.
_SEPARATORS = {
    "file": [],
    "line": [r"\n"],
    "paragraph": [r"\n(?:[ \t]*\n)+", r"\n\Z"],
}
_SEPARATOR_MARGIN = 256  # a separator this near the end of a block waits, since the next block may hold more of it

# Places where tokenizers part a text anyway, the surest first.
_WORD_EDGES = (
    re.compile(r"(?<=\S)(?= [^\W\d])"),  # before a word's space
    re.compile(r"(?<=\S\n)(?=\S)"),  # after a line's end
    re.compile(r"(?<=\w)(?=[,.，。])"),  # before punctuation, for scripts that have no spaces
)


def open_text(stream: Bytes, notes: Counter[str], newline: str | None = None) -> TextIO:
    """`newline` is as for `open`. The first block that is not plain ASCII decides the encoding."""
    encoding = _other_encoding(_first_foreign_block(stream), notes)
    if encoding:
        notes[f"not UTF-8: read as {encoding}"] += 1
    stream.seek(0)
    # A damaged byte becomes a lone surrogate, and so makes one bad row and not an unreadable file.
    return io.TextIOWrapper(stream, encoding or "utf-8-sig", errors="surrogateescape", newline=newline)


def _first_foreign_block(stream: Bytes) -> bytes:
    for _ in range(_BLOCKS_SEARCHED):
        block = stream.read(BLOCK)
        if not block.isascii() or b"\0" in block[:2]:
            return block + stream.read(_LONGEST_CHARACTER)  # the block may end inside its only accent
    return b""


def _other_encoding(block: bytes, notes: Counter[str]) -> str | None:
    """None for UTF-8."""
    for encoding, start in STARTS.items():
        if re.match(start, block, re.DOTALL):
            return encoding

    # A few bytes that do not fit are damage. It is another encoding only where most do not.
    foreign = len(block) - len(block.decode("ascii", "ignore"))
    not_utf8 = len(block) - len(block.decode("utf-8", "ignore").encode())
    if not_utf8 <= foreign / 2:
        return None

    # Western text has an accent here and there. Long runs mean another script, whose code pages all look alike.
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", block)))
    if in_runs > foreign / 4 or b"\0" in block:
        raise ValueError("it is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8 (iconv -f ITS_OWN -t utf-8).")

    # Other Latin code pages look like this one too, so the user is shown some words to check.
    words = re.findall(rb"[A-Za-z]{0,20}[\x80-\xff][A-Za-z\x80-\xff]{0,20}", block)
    shown = b" ".join(words[:3]).decode("cp1252", "replace")
    notes[f"if '{shown}' is misspelt, save the file as UTF-8"] += 1
    return "cp1252"


def lines(text: TextIO) -> Iterator[str]:
    """From the file's start. A line over the limit is cut just past it and comes at once. Its rest is passed over."""
    text.seek(0)
    while line := text.readline(MAX_ROW + 1):
        yield line
        while line and not line.endswith(("\n", "\r")):
            line = text.readline(BLOCK)


def read_text(file: File, stream: TextIO, options: EncodingOptions, end_token: str) -> Iterator[Row]:
    """A row for each document, or for each piece of a long one."""
    endings = [re.escape(end_token), *_SEPARATORS[options.text_split]]
    separator = re.compile("|".join(endings))

    # Markers are looked for in a whole document, so with them it is one row, and has a row's limit.
    stays_whole = options.response_template or "text" in options.data_formatter_template
    longest = MAX_ROW + PIECE if stays_whole else 2 * PIECE

    text = ""  # read, and not yet yielded
    line = 1
    is_first = True
    at_end = False
    while not at_end:
        block = stream.read(BLOCK)
        at_end = not block
        text += block

        done = 0
        for start, stop in _cuts(text, separator, longest, at_end):
            piece = text[done:start]
            is_last = start < stop or at_end
            is_blank_document = is_first and is_last and not piece.strip()
            if not is_blank_document:
                value = check_limits({"text": piece}, len(piece))
                yield Row(file.name, line, value, is_first, is_last, len(piece))
            line += text.count("\n", done, stop)
            done = stop
            is_first = is_last
        text = text[done:]


def _cuts(text: str, separator: re.Pattern[str], longest: int, at_end: bool) -> list[tuple[int, int]]:
    """The span of each separator; then an empty span inside the unfinished document, if that has grown too long."""
    cuts = [found.span() for found in separator.finditer(text)]
    if at_end:
        cuts.append((len(text), len(text)))
    else:
        settled = len(text) - _SEPARATOR_MARGIN
        cuts = [(start, stop) for start, stop in cuts if stop < settled]

    unfinished_from = cuts[-1][1] if cuts else 0
    if len(text) - unfinished_from > longest:
        place = between_words(text, len(text) - PIECE)
        cuts.append((place, place))
    return cuts


def between_words(text: str, near: int) -> int:
    """A place soon after `near` where the text can be cut, and each part keeps the ids that it has in the whole."""
    for edge in _WORD_EDGES:
        found = edge.search(text, near, near + PIECE // 2)
        if found:
            return found.start()
    return near
