"""A prepared source on the disk: four flat arrays, written a row at a time and read through memory maps."""

import ctypes
import math
import mmap
import os
import struct
import sys
import weakref
import zlib
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tqdm import tqdm

from support import BadRow, UserError, printable
from support.options import EncodingOptions
from support.rows.encoding import Result, Results, Sequence
from support.rows.formats import Shape
from support.rows.row import Row
from support.rows.row_store import RowStore
from support.rows.sources import File

FORMAT_VERSION = 1

SEQUENCE = np.dtype([("start", "<i8"), ("length", "<i8"), ("side", "<i8")])
COUNTS = [
    "first",  # of its sequences
    "count",  # of its sequences
    "row",  # its number among the source's rows, the dropped ones included
    "file",
    "line",
    "tokens",
    "targets",
]
# The hash is of an example's ids and weights. It finds duplicates, and tells a resumed run that its data is the same.
EXAMPLE = np.dtype([(name, "<i8") for name in COUNTS] + [("hash", "<u8")])
ARRAYS: dict[str, Any] = {
    "tokens": "<u4",
    "weights": "<f4",
    "sequences": SEQUENCE,
    "examples": EXAMPLE,
}

_TOKEN_BYTES = 4
_BUFFER = 1 << 20
_BAD_ROWS_NOTED = 5
_CHECKED_WHOLE = 1 << 28  # of a larger array, the checksum reads this many bytes, spread evenly
_CHECKED_PIECE = 1 << 16


@dataclass(frozen=True)
class Prepared:
    tokens: np.ndarray
    weights: np.ndarray | None  # beside `tokens`; None where every token but a sequence's first is a target
    sequences: np.ndarray  # of SEQUENCE: spans of `tokens`
    examples: np.ndarray  # of EXAMPLE: spans of `sequences`
    files: list[str]
    read: int  # the count of rows
    dropped: dict[str, int]  # by reason
    notes: dict[str, int]
    row_store: RowStore | None = None  # None where the source is only ids
    largest_id: int = 0
    user_file: "UserFile | None" = None  # where `tokens` is a .tokens file, and not a copy in the cache

    def example(self, index: int, limit: int = sys.maxsize) -> list[Sequence]:
        """A document may be of any length, so `limit` bounds the tokens read of each sequence."""
        if self.user_file:
            self.user_file.check_size()
        first, count, *_, tokens, _, digest = self.examples[index].item()
        found = []
        for start, length, side in self.sequences[first : first + count].tolist():
            stop = start + min(length, limit)
            ids = np.array(self.tokens[start:stop], np.uint32)
            if self.weights is None:
                weights = np.ones(len(ids), np.float32)
                weights[:1] = 0
            else:
                weights = np.array(self.weights[start:stop], np.float32)
            found.append(Sequence(ids, weights, side))
        if self.user_file and limit >= tokens:
            self.user_file.check_contents(found, digest)
        return found


class UserFile:
    """A .tokens file is read where it lies, so it may change after it was indexed, and even during a run."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.status = path.stat()

    def check_size(self) -> None:
        """To read a mapped file past its new end would kill the process. One that is deleted or replaced lives on."""
        with suppress(FileNotFoundError):
            now = self.path.stat()
            if now.st_ino == self.status.st_ino and now.st_size != self.status.st_size:
                raise self._changed()

    def check_contents(self, sequences: list[Sequence], wanted: int) -> None:
        digest = blake2b(digest_size=8)
        for sequence in sequences:
            digest.update(_start_mark(sequence))
            digest.update(sequence.ids.data)
        if int.from_bytes(digest.digest(), "little") != wanted:
            raise self._changed()

    def _changed(self) -> UserError:
        advice = "Restore it to resume; or touch it, and start a new run."
        return UserError(f"{self.path} has changed since it was prepared. {advice}")


def _start_mark(sequence: Sequence) -> bytes:
    """No id is negative, so this marks in an example's hash where a sequence starts."""
    return struct.pack("<q", -1 - sequence.side)


def mapped(path: Path, dtype: Any) -> np.ndarray:
    """As np.memmap, which would hold a file descriptor for each array. A few hundred sources would use them all up."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))

    # Every view of the array keeps `memory` alive. At exit a thread may still be reading, so it is left mapped then.
    memory: Any = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, libc.munmap, address, size).atexit = False
    array = np.frombuffer(memory, dtype)
    array.flags.writeable = False
    return array


def checksum(path: Path) -> int:
    size = path.stat().st_size
    stride = _CHECKED_PIECE * math.ceil(size / _CHECKED_WHOLE)
    value = 0
    with path.open("rb") as file:
        for offset in range(0, size, stride or 1):
            file.seek(offset)
            value = zlib.crc32(file.read(_CHECKED_PIECE), value)
    return value


def write(
    folder: Path,
    results: Results,
    files: list[File],
    shape: Shape,
    options: EncodingOptions,
    notes: Counter[str],
) -> dict[str, Any]:
    """Append each example to the arrays as it comes. Returns what about.json is to hold."""
    with ExitStack() as stack:
        streams: dict[str, BinaryIO] = {}
        for name in ARRAYS:
            streams[name] = stack.enter_context((folder / name).open("wb", _BUFFER))

        writer = _Writer(streams, files, shape, options, notes)
        progress = tqdm(results, printable(f"Preparing {files[0].name}"), unit=" rows", delay=2, disable=None)
        for row, result in progress:
            writer.add(row, result)

        sizes = {}
        for name, stream in streams.items():
            stream.flush()
            os.fsync(stream.fileno())
            sizes[name] = stream.tell()

    return {
        "format_version": FORMAT_VERSION,
        "sizes": sizes,
        "checksums": {name: checksum(folder / name) for name in ARRAYS},
        "largest_id": writer.largest_id,
        "read": writer.rows_read,
        "dropped": writer.dropped,
        "notes": notes,
    }


@dataclass(slots=True)
class _Span:
    start: int
    length: int
    side: int


class _OpenExample:
    """The example that is being written. A long document stays open over all its pieces."""

    def __init__(self, line: int, start: int) -> None:
        self.line = line
        self.start = start  # of its tokens
        self.tokens = 0
        self.targets = 0
        self.spans: list[_Span] = []
        self.digest = blake2b(digest_size=8)
        self.is_bad = False


class _Writer:
    example: _OpenExample

    def __init__(
        self,
        streams: dict[str, BinaryIO],
        files: list[File],
        shape: Shape,
        options: EncodingOptions,
        notes: Counter[str],
    ) -> None:
        self.streams = streams
        self.options = options
        self.notes = notes
        self.file_numbers = {file.name: number for number, file in enumerate(files)}
        self.in_place = shape.name == "tokens"  # the ids stay in the user's file
        self.has_weights = not self.in_place and shape.kind != "text"

        self.rows_read = 0
        self.tokens_kept = 0
        self.largest_id = 0
        self.sequences_kept = 0
        self.dropped: Counter[str] = Counter()

    def add(self, row: Row, result: Result) -> None:
        """Take a row, or a piece of one."""
        if row.first:
            self.example = _OpenExample(row.line, self._next_start())
        example = self.example

        if isinstance(result, BadRow):
            self._skip(row, result)
        elif result.sequences:
            for sequence in result.sequences:
                self._append(sequence, is_later_piece=not row.first)
            if result.notes:
                self.notes.update(result.notes)
        if not row.last:
            return

        if example.is_bad or isinstance(result, BadRow):
            self._drop("bad row")
        elif example.spans:
            self._keep(row.file)
        else:
            self._drop(result.notes[0])
        self.rows_read += 1

    def _next_start(self) -> int:
        if self.in_place:
            width = self.options.max_seq_length or 0
            return self.rows_read * width
        return self.tokens_kept

    def _skip(self, row: Row, error: BadRow) -> None:
        problem = f"{row.file}, line {row.line}: {error}"
        if not self.options.skip_bad_rows:
            raise UserError(f"{problem} (--skip_bad_rows counts and skips it)")
        if self.dropped["bad row"] < _BAD_ROWS_NOTED and not self.example.is_bad:
            self.notes[f"skipped {problem}"] += 1
        self.example.is_bad = True

    def _append(self, sequence: Sequence, is_later_piece: bool) -> None:
        example = self.example
        extends_last_span = is_later_piece and example.spans  # a document's pieces make one sequence
        if not extends_last_span:
            example.spans.append(_Span(example.start + example.tokens, 0, sequence.side))
            example.digest.update(_start_mark(sequence))

        ids = np.ascontiguousarray(sequence.ids, "<u4")
        example.spans[-1].length += len(ids)
        example.tokens += len(ids)
        if len(ids):
            self.largest_id = max(self.largest_id, int(ids[ids.argmax()]))  # on few ids, far faster than max
        example.digest.update(ids.data)
        if not self.in_place:
            self.streams["tokens"].write(ids.data)
        if self.has_weights:
            self._append_weights(sequence.weights)

    def _append_weights(self, weights: np.ndarray) -> None:
        # A negative factor turns 0 into -0, which has other bytes and so another hash. Adding 0 turns it back.
        weights = np.ascontiguousarray(weights + 0.0, "<f4")
        self.streams["weights"].write(weights.data)
        self.example.targets += int(np.count_nonzero(weights))

        # A sequence that is all targets gets the hash that it would have as plain text, which keeps no weights.
        if np.count_nonzero(weights[1:] != 1):
            self.example.digest.update(weights.data)

    def _keep(self, file_name: str) -> None:
        example = self.example
        for span in example.spans:
            self.streams["sequences"].write(struct.pack("<3q", span.start, span.length, span.side))

        if not self.has_weights:
            example.targets = example.tokens - len(example.spans)
        counts = struct.pack(
            "<7q",  # as COUNTS lists them
            self.sequences_kept,
            len(example.spans),
            self.rows_read,
            self.file_numbers[file_name],
            example.line,
            example.tokens,
            example.targets,
        )
        self.streams["examples"].write(counts + example.digest.digest())
        self.sequences_kept += len(example.spans)
        self.tokens_kept += example.tokens

    def _drop(self, reason: str) -> None:
        self.dropped[reason] += 1
        if self.example.tokens:  # take back the pieces of a document that turned out bad
            self.streams["tokens"].seek(_TOKEN_BYTES * self.example.start)
            self.streams["tokens"].truncate()
