"""The rows that a source's examples came from, with all their columns, for a loss or a reward that needs them.

Most runs never ask, so preparation keeps none. The first call reads the source again and writes one file beside the
cache's arrays: for N examples, N + 1 offsets, and then each row as JSON. Every later call reads only its own row.
"""

import json
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from support import UserError
from support.options import EncodingOptions
from support.rows import readers, sources
from support.rows.sources import File

_OFFSET = struct.Struct("<q")


@dataclass(frozen=True)
class RowStore:
    path: Path
    row_numbers: np.ndarray  # of each example, among the source's rows
    files: list[File]
    contents_hash: str  # of the files, when they were prepared
    options: EncodingOptions
    end_token: str

    def row(self, index: int) -> dict[str, Any]:
        index = range(len(self.row_numbers))[index]  # as a list does, this counts -1 from the end, or raises
        try:
            if not self._is_whole():
                self._publish()
            with self.path.open("rb") as stream:
                start = _read_offset(stream, index)
                stop = _read_offset(stream, index + 1)
                stream.seek(start)
                return json.loads(stream.read(stop - start))
        except OSError as error:
            name = self.files[0].name
            raise UserError(f"Cannot keep the rows of {name}: {error}. --cache_dir names where they go.") from None

    def _is_whole(self) -> bool:
        """The last offset is the file's size."""
        try:
            with self.path.open("rb") as stream:
                return _read_offset(stream, len(self.row_numbers)) == stream.seek(0, os.SEEK_END)
        except (FileNotFoundError, struct.error):
            return False

    def _publish(self) -> None:
        """One process writes a draft and renames it. Where there are no locks each does, with the same result."""
        name = self.files[0].name
        with sources.locked(self.path.with_suffix(".lock"), f"keeping the rows of {name}") as is_alone:
            if self._is_whole():
                return
            if is_alone:  # then a draft can only be a killed process's
                for stale in self.path.parent.glob(f"{self.path.name}.draft-*"):
                    stale.unlink()

            draft = self.path.with_suffix(f".draft-{os.urandom(8).hex()}")
            try:
                self._write(draft)
                # Rows of a changed file would be kept for good, beside the tokens of the old one.
                if sources.contents_hash(self.files) != self.contents_hash:
                    raise UserError(f"{name} has changed since it was prepared, so its rows are gone. Run again.")
                draft.replace(self.path)
            finally:
                draft.unlink(missing_ok=True)

    def _write(self, draft: Path) -> None:
        # The file is open twice, so that the offsets go to its start as the rows go to its end, and neither is held.
        with draft.open("wb") as offsets, draft.open("r+b") as texts:
            texts.seek(_OFFSET.size * (len(self.row_numbers) + 1))
            for row in self._rows_of_examples():
                offsets.write(_OFFSET.pack(texts.tell()))
                # Parquet has dates and decimals, which JSON has not.
                texts.write(json.dumps(row, ensure_ascii=False, default=str).encode())
            offsets.write(_OFFSET.pack(texts.tell()))

            offsets.flush()
            texts.flush()
            os.fsync(texts.fileno())

    def _rows_of_examples(self) -> Iterator[object]:
        """Examples are in the order of their rows, so one pass finds them all."""
        wanted = iter(self.row_numbers)
        next_wanted = next(wanted, None)
        for number, row in enumerate(self._all_rows()):
            if number == next_wanted:
                yield row
                next_wanted = next(wanted, None)

    def _all_rows(self) -> Iterator[object]:
        for file in self.files:
            has_columns = not readers.is_plain_text(file)
            for row in readers.rows([file], self.options, self.end_token):
                if not row.last:
                    continue  # the pieces of a long document count as one row
                if not has_columns:
                    yield {}
                elif isinstance(row.value, list):
                    yield {"messages": row.value}
                else:
                    yield row.value


def _read_offset(stream: BinaryIO, index: int) -> int:
    stream.seek(_OFFSET.size * index)
    [offset] = _OFFSET.unpack(stream.read(_OFFSET.size))
    return offset
