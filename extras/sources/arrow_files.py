"""Read the rows of Parquet and Arrow files."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from support import need
from support.options import Options
from support.rows.readers import BLOCK, MAX_ROW, Row
from support.rows.sources import File


def read(file: File, options: Options, notes: Counter[str]) -> Iterator[Row]:
    """Yield each row. Its number stands in for its line."""
    with need("pyarrow", file.name).OSFile(str(file.path)) as stream:
        rows = (batch.slice(index, 1) for batch in _record_batches(file, stream) for index in range(len(batch)))
        for number, row in enumerate(rows, start=1):
            size = row.nbytes  # it is measured before it becomes Python objects, which are far larger
            value = None if size > MAX_ROW else _without_nulls(row.to_pylist()[0])
            yield Row(file.name, number, value, size=size)


def _record_batches(file: File, stream: Any) -> Iterator[Any]:
    if stream.read_at(6, 0) == b"ARROW1":
        reader = need("pyarrow.ipc", file.name).open_file(stream)
        return map(reader.get_batch, range(reader.num_record_batches))
    if file.kind == "arrow":
        stream.seek(0)
        return need("pyarrow.ipc", file.name).open_stream(stream)
    return need("pyarrow.parquet", file.name).ParquetFile(stream, buffer_size=BLOCK).iter_batches(64)


def _without_nulls(value: Any) -> Any:
    """Remove the null fields. A column store gives every row every key, with null where the row had none."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
