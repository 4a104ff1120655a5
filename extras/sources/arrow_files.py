"""Read the rows of Parquet and Arrow files, as the values that JSON Lines would hold."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

import numpy as np

from support import BadRow, need
from support.options import Options
from support.rows.messages import Number
from support.rows.readers import BLOCK, JSON, MAX_ROW, TOO_DEEP, Row
from support.rows.sources import File

Convert = Callable[[Any], Any]


@dataclass
class NotText:
    """A value that has no spelling, such as an image's bytes. It is an error only in a row that would train on it."""

    what: str

    def __str__(self) -> str:
        raise BadRow(f"{self.what} is not text. Save that column as text")


def read(file: File, options: Options, notes: Counter[str]) -> Iterator[Row]:
    """Yield each row. Its number stands in for its line."""
    number = 0
    with need("pyarrow", file.name).OSFile(str(file.path)) as stream:
        for batch in _record_batches(file, stream):
            convert = _object_converter(batch.schema)
            for index in range(len(batch)):
                number += 1
                row = batch.slice(index, 1)
                size = row.nbytes  # it is measured before it becomes Python objects, which are far larger
                try:
                    value = None if size > MAX_ROW else convert(row.to_pylist()[0])
                except RecursionError:
                    value = BadRow(TOO_DEEP)
                yield Row(file.name, number, value, size=size)


def _record_batches(file: File, stream: Any) -> Iterator[Any]:
    if stream.read_at(6, 0) == b"ARROW1":
        reader = need("pyarrow.ipc", file.name).open_file(stream)
        return map(reader.get_batch, range(reader.num_record_batches))
    if file.kind == "arrow":
        stream.seek(0)
        return need("pyarrow.ipc", file.name).open_stream(stream)
    return need("pyarrow.parquet", file.name).ParquetFile(stream, buffer_size=BLOCK).iter_batches(64)


def _object_converter(fields: Any) -> Convert:
    """Null fields are left out. A column store gives every row every key, with null where the row had none."""
    converters = {field.name: _converter(field) for field in fields}

    def convert(value: dict[str, Any]) -> dict[str, Any]:
        converted = {key: converters[key](item) for key, item in value.items()}
        return {key: item for key, item in converted.items() if item is not None}

    return convert


def _converter(field: Any) -> Convert:
    """Return the function that converts a field's values. Only its type says whether a string is text or JSON."""
    types = need("pyarrow", "A column store").types
    kind = field.type
    # A pyarrow that does not know the extension leaves its name in the field's metadata.
    extension = getattr(kind, "extension_name", "") or (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()

    convert: Convert = _scalar
    if extension == "arrow.json":
        convert = _decoded
    elif types.is_struct(kind):
        convert = _object_converter(kind)
    elif types.is_map(kind):
        convert = partial(_map, _converter(kind.key_field), _converter(kind.item_field))
    elif hasattr(kind, "value_field"):  # a list, of any of several types
        convert = partial(_list, _converter(kind.value_field))
    elif types.is_float32(kind):
        convert = _float32
    return lambda value: None if value is None else convert(value)


def _decoded(text: str) -> Any:
    """Decode a value of the type `Json`, in which `datasets` stores a field whose values differ in type."""
    try:
        return JSON.decode(text)
    except ValueError:  # it stores a string unquoted if its own lax parser takes it, as it takes 007
        return text


def _map(convert_key: Convert, convert: Convert, pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    return {str(convert_key(key)): convert(item) for key, item in pairs}


def _list(convert: Convert, items: list[Any]) -> list[Any]:
    return list(map(convert, items))


def _float32(value: float) -> float | None:
    """As a Python float, the 0.1 of such a column would be spelled 0.10000000149011612."""
    return Number(str(np.float32(value))) if math.isfinite(value) else None


def _scalar(value: Any) -> Any:
    if isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None  # NaN is how pandas writes a missing cell
    if isinstance(value, Decimal):
        return Number(format(value, "f"))
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, bytes):  # some writers do not mark their strings as text
        try:
            return value.decode()
        except UnicodeDecodeError:
            return NotText("binary data")
    if isinstance(value, list):  # of an extension type, such as a tensor
        return [None if item is None else _scalar(item) for item in value]
    return NotText(f"a {type(value).__name__}")
