"""Rows from tables: CSV and TSV as people and spreadsheets save them, and Parquet and Arrow."""

import csv
import io
import re
import threading
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple, TextIO

from support import BadRow, need
from support.options import EncodingOptions
from support.rows import text_files
from support.rows.row import MAX_ROW, TOO_BIG, Value, Values
from support.rows.sources import File, container

# Column names that tell a header from a title or a row.
HEADERS = "text prompt completion response instruction input output question answer context target chosen rejected"
HEADERS += " query messages conversations input_ids"
NO_DELIMITER = "\x1f"  # for a table of one column: a control character that no text has

_HEADER_WITHIN = 30  # records
_RECORDS_COMPARED = 200
_SPANS_NOTED = 3
_BLANK = " \t\r\n\x1a"  # \x1a is how DOS ends a file
# A cell that only starts with a quotation, as in: "Yes," she said
_QUOTE_AS_TEXT = re.compile(r'(^|\t)"([^"\t\n]|"")*+"[^\t\r\n]', re.MULTILINE)
_BARE_NEWLINE = re.compile(r"(?<!\r)\n")
_ARROW_BATCH = 64  # rows
_CELL_LIMIT_LOCK = threading.Lock()


class Header(NamedTuple):
    titles: int  # the count of lines above it
    dialect: dict[str, Any]  # arguments for csv.reader


class _Score(NamedTuple):
    """How much a record looks like the header. An earlier field outranks all the later ones."""

    known_names: int
    fits_rows_below: bool
    columns: int  # none, one, or several: a wrong delimiter may well find more than the right one
    nearness_to_top: int


class _Record(NamedTuple):
    lines_above: int
    cells: list[str]


def read_table(file: File, text: TextIO, options: EncodingOptions, notes: Counter[str]) -> Values:
    delimiters = "\t,;|" if container(file) == "tsv" else ",;\t|"  # the first wins a tie
    head = text.read(text_files.BLOCK)
    header = find_header(head, delimiters, options)
    for setting, value in header.dialect.items():
        if value not in (",", NO_DELIMITER, False):
            notes[f"read with {setting} {value!r}"] += 1

    lines = text_files.lines(text)
    for title in islice(lines, header.titles):
        if title.strip():
            notes[f"skipped above the header: {title.strip():.60}"] += 1
    reader = csv.reader(lines, strict=True, **header.dialect)
    names = _column_names(_next_cells(reader) or [])

    # A cell keeps the line ends that it was written with. But where no line at all ends in a plain \n, an editor or git
    # has changed them all, those inside the cells too.
    was_converted = not _BARE_NEWLINE.search(head)
    spans_noted = 0
    while True:
        line = header.titles + reader.line_num + 1
        try:
            cells = _next_cells(reader)
        except csv.Error as error:
            yield Value(line, BadRow(_csv_problem(error)), 0)
            continue
        if cells is None:
            return

        if reader.dialect.delimiter == NO_DELIMITER:
            cells = [NO_DELIMITER.join(cells)]
        last_line = header.titles + reader.line_num
        if last_line > line:
            if was_converted and any("\r" in cell for cell in cells):
                cells = [re.sub(r"\r\n?", "\n", cell) for cell in cells]
                notes["line ends inside a cell read as \\n, since all the file's are of another kind"] += 1
            if spans_noted < _SPANS_NOTED and _is_like_several_rows(cells, reader.dialect.delimiter):
                spans_noted += 1
                notes[f"a quote on line {line} makes one row of lines {line} to {last_line}; is it a stray one?"] += 1

        surplus = "".join(cells[len(names) :])
        contents = "".join(cells)
        if [cell.strip() for cell in cells] == names:
            notes["skipped a repeat of the header"] += 1
        elif surplus.strip():
            problem = f"{len(cells)} cells under {len(names)} columns; quote text that holds a delimiter"
            yield Value(line, BadRow(problem), 0)
        elif contents.strip(_BLANK):
            if len(cells) < len(names):
                notes["fewer cells than columns"] += 1
            row = {name: cell for name, cell in zip(names, cells) if name}
            yield Value(line, row, len(contents))


def _is_like_several_rows(cells: list[str], delimiter: str) -> bool:
    """Whether each line of a record would be a whole row by itself, if its quotes were text."""
    lines = [line for line in delimiter.join(cells).split("\n") if line.strip()]
    return len(cells) > 1 and len(lines) > 1 and all(line.count(delimiter) == len(cells) - 1 for line in lines)


def _next_cells(reader: Iterator[list[str]]) -> list[str] | None:
    """The next record, or None at the end of the file."""
    # The csv module's limit on a cell is too low for a document. It belongs to the whole process, so it is put back.
    with _CELL_LIMIT_LOCK:
        usual_limit = csv.field_size_limit(MAX_ROW - 1)
        try:
            return next(reader, None)
        finally:
            csv.field_size_limit(usual_limit)


def _csv_problem(error: csv.Error) -> str:
    # The csv module has one class for all its errors, so only the text tells them apart.
    if "limit" in str(error):
        return TOO_BIG
    return f"a quote is open or not doubled ({error})"


def _column_names(cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise ValueError(f"two columns are named '{name}'. Rename one.")
    return names


def is_tabbed_header(line: str) -> bool:
    cells = {cell.strip(' "\n').lower() for cell in line.split("\t")}
    return len(cells.intersection(HEADERS.split())) >= 2


def find_header(head: str, delimiters: str, options: EncodingOptions) -> Header:
    """The header and the dialect are found together, since each is known only by how well the other then fits."""
    known = _known_names(options)
    plain = _as_written_by_csv(head, delimiters, known)
    if plain:
        return plain

    best = Header(0, {})
    best_score = None
    for delimiter in delimiters:
        for score, header in _candidates(head, delimiter, known):
            if best_score is None or score > best_score:
                best = header
                best_score = score

    if best.dialect.get("delimiter") == "\t" and _QUOTE_AS_TEXT.search(head) and not _strict_records(head, "\t"):
        best.dialect["quoting"] = csv.QUOTE_NONE
    return best


def _as_written_by_csv(head: str, delimiters: str, known: set[str]) -> Header | None:
    """There is nothing to guess where the first line has known names, and each record has as many cells as it."""
    for delimiter in delimiters:
        names, *rows = _strict_records(head, delimiter) or [[]]
        has_known_name = any(name.strip().lower() in known for name in names)
        if not has_known_name or any(len(row) != len(names) for row in rows):
            continue

        # Any text is one column under a delimiter that it lacks. So one name may be a title, with a header below it.
        if len(names) == 1 and rows and _is_a_header(rows[0][0], delimiters, known):
            continue
        return Header(0, _dialect(names, delimiter))
    return None


def _is_a_header(line: str, delimiters: str, known: set[str]) -> bool:
    cells = re.split(f"[{delimiters}]", line)
    return "\n" not in line and len(cells) > 1 and any(cell.strip(' "').lower() in known for cell in cells)


def _strict_records(head: str, delimiter: str) -> list[list[str]]:
    """All those of the head that are whole and not empty; or none, if a quote is out of place."""
    lines = io.StringIO(head, newline="")
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    is_cut = len(head) >= text_files.BLOCK
    records: list[list[str]] = []
    while True:
        try:
            cells = _next_cells(reader)
        except csv.Error:
            is_at_the_cut = is_cut and lines.tell() == len(head)
            return records if is_at_the_cut else []
        if cells is None:
            return records[:-1] if is_cut else records
        if cells:
            records.append(cells)


def _known_names(options: EncodingOptions) -> set[str]:
    names = [*HEADERS.split(), options.dataset_text_field]
    names += [pair.partition("=")[2] for pair in options.columns]
    names += re.findall(r"{{(.*?)}}", options.data_formatter_template)
    return {name.strip().lower() for name in names}


def _candidates(head: str, delimiter: str, known: set[str]) -> Iterator[tuple[_Score, Header]]:
    """The records that might be the header, if this is the delimiter."""
    records = _first_records(head, delimiter)
    widest = 0
    for index, (lines_above, cells) in enumerate(records[:_HEADER_WITHIN]):
        names = [cell.strip(' "').lower() for cell in cells if cell.strip()]
        known_names = len(known.intersection(names))

        # A record that is no wider than one above it is a row under a header, unless its names say otherwise.
        # Below a record of several columns one name is too little, since a row's cell may well be the word "text".
        convincing = 2 if widest > 1 else 1
        if len(names) > widest or known_names >= convincing:
            fits = _fits_rows_below(cells, records[index + 1 :])
            score = _Score(known_names, fits, min(len(names), 2), -index)
            yield score, Header(lines_above, _dialect(cells, delimiter))
        widest = max(widest, len(names))


def _first_records(head: str, delimiter: str) -> list[_Record]:
    reader = csv.reader(io.StringIO(head, newline=""), delimiter=delimiter)
    records = []
    for _ in range(_RECORDS_COMPARED):
        lines_above = reader.line_num
        cells = _next_cells(reader)
        if cells is None:
            break
        records.append(_Record(lines_above, cells))
    return records


def _fits_rows_below(cells: list[str], below: list[_Record]) -> bool:
    """Whether there are several columns, and most of the rows have as many."""
    widths = [len(record.cells) for record in below if record.cells]
    return len(cells) > 1 and widths.count(len(cells)) > len(widths) / 2


def _dialect(header_cells: list[str], delimiter: str) -> dict[str, Any]:
    if len(header_cells) <= 1:
        return {"delimiter": NO_DELIMITER, "skipinitialspace": False}

    # In "Q, A" the space belongs to the comma, and so it does in the rows.
    first, *others = header_cells
    is_spaced = not first.startswith(" ") and all(cell.startswith(" ") for cell in others)
    return {"delimiter": delimiter, "skipinitialspace": is_spaced}


def read_arrow(file: File, head: bytes) -> Values:
    """A row's number stands in for its line."""
    pyarrow = need("pyarrow", file.name)
    number = 0
    with pyarrow.OSFile(str(file.path)) as stream:
        for batch in _record_batches(file, head, stream):
            for index in range(len(batch)):
                # Each row is measured before it becomes Python objects, which are far larger.
                row = batch.slice(index, 1)
                size = row.nbytes
                number += 1
                if size > MAX_ROW:
                    yield Value(number, None, size)
                else:
                    [value] = row.to_pylist()
                    yield Value(number, without_nulls(value), size)


def _record_batches(file: File, head: bytes, stream: object) -> Iterator[Any]:
    if head.startswith(b"ARROW1"):
        reader = need("pyarrow.ipc", file.name).open_file(stream)
        return map(reader.get_batch, range(reader.num_record_batches))
    if container(file) == "arrow":
        return need("pyarrow.ipc", file.name).open_stream(stream)
    parquet = need("pyarrow.parquet", file.name)
    return parquet.ParquetFile(stream, buffer_size=text_files.BLOCK).iter_batches(_ARROW_BATCH)


def without_nulls(value: Any) -> Any:
    """A column store gives every row every key, with null where the row had none."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value
