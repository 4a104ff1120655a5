"""Read the rows of CSV and TSV files. The header is the first line that has a known column name."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

from support import BadRow
from support.options import Options
from support.rows import readers, shapes
from support.rows.readers import MAX_ROW, TOO_BIG, Row
from support.rows.sources import File

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a table of one column: a control character that no text has
_HEADER_WITHIN = 30  # lines
_BLANK = " \t\r\n\x1a"  # \x1a is how DOS ends a file
_QUOTE_AS_TEXT = re.compile(r'(^|\t)"([^"\t\n]|"")*+"[^\t\r\n]', re.MULTILINE)  # as in: "Yes," she said
_NAME_THEM = "Name the columns to use, as in: --columns prompt=KEY completion=KEY"

# A delimiter in these is text: a number's thousands, brackets as in code, and an indent.
_NO_BOUNDARY = re.compile(r"(?<=\d),(?=\d{3}\b)|\([^()\t]*\)|\[[^][\t]*\]|^\t+")


def read(file: File, options: Options, notes: Counter[str]) -> Iterator[Row]:
    """Yield a row for each record under the header."""
    with readers.open_text(file, options, newline="") as text:
        head = text.read(readers.BLOCK)
    if not head.strip(_BLANK):
        return
    top = io.StringIO(head, newline="").readlines()
    blank_lines = next(index for index, line in enumerate(top) if line.strip(_BLANK))
    first_lines = top[: blank_lines + _HEADER_WITHIN]
    known = _known_names(options)
    if options.episode or options.environment_factory:  # their rows may have any keys
        known |= _likely_names(first_lines, known)
    titles, delimiter = _find_header(first_lines, known)
    dialect = _dialect(top[titles:], delimiter)
    for setting, value in dialect.items():
        if value not in (",", _NO_DELIMITER):
            notes[f"read with {setting} {value!r}"] += 1
    notes.update(f"skipped above the header: {title.strip():.60}" for title in top[:titles] if title.strip())

    # A cell keeps the line ends that it was written with. But where no line at all ends in a plain \n, an editor or git
    # has changed them all, those inside the cells too.
    was_converted = not re.search(r"(?<!\r)\n", head)
    vouched_for = _lines_vouched_for(top[titles:], dialect)
    with readers.open_text(file, options, newline="") as text:
        reader = csv.reader(islice(readers.lines(text), titles, None), strict=True, **dialect)
        records = _records(reader, titles)
        names = _column_names(next(records)[1])
        for line, cells in records:
            if isinstance(cells, BadRow):
                yield Row(file.name, line, cells)
                continue

            last_line = titles + reader.line_num
            if last_line > line and was_converted and any("\r" in cell for cell in cells):
                cells = [re.sub(r"\r\n?", "\n", cell) for cell in cells]
                notes["line ends inside a cell read as \\n, since all the file's are of another kind"] += 1

            if [cell.strip() for cell in cells] == names:
                notes["skipped a repeat of the header"] += 1
            elif last_line > line and _rows_merged(cells, len(names), dialect) > vouched_for:
                problem = f"a stray quote seems to make one row of lines {line} to {last_line}"
                advice = "Double a quote that is text, and quote its cell. If it is one row, quote the header's names"
                yield Row(file.name, line, BadRow(f"{problem}. {advice}"))
            elif "".join(cells[len(names) :]).strip():
                problem = f"{len(cells)} cells under {len(names)} columns; quote text that holds a delimiter"
                yield Row(file.name, line, BadRow(problem))
            elif "".join(cells).strip(_BLANK):
                if len(cells) < len(names):
                    notes["fewer cells than columns"] += 1
                value = {name: cell for name, cell in zip(names, cells) if name}
                yield Row(file.name, line, value, size=len(delimiter.join(cells)))


def _records(reader: Any, lines_above: int = 0) -> Iterator[tuple[int, list[str] | BadRow]]:
    """Yield each record's line, and its cells or what is wrong with it."""
    while True:
        line = lines_above + reader.line_num + 1
        # The csv module's limit on a cell is too low for a document. It belongs to the process, so it is put back.
        usual_limit = csv.field_size_limit(MAX_ROW - 1)
        try:
            cells = next(reader)
            if reader.dialect.delimiter == _NO_DELIMITER:
                cells = [_NO_DELIMITER.join(cells)]
        except StopIteration:
            return
        except csv.Error as error:  # there is one class for all its errors, so only the text tells them apart
            cells = BadRow(TOO_BIG if "limit" in str(error) else f"a quote is open or not doubled ({error})")
        finally:
            csv.field_size_limit(usual_limit)
        yield line, cells


def _rows_merged(cells: list[str], columns: int, dialect: dict[str, Any]) -> int:
    """Return how many rows a record's lines would be if its quotes were text, or 0 if they are not like rows."""
    delimiter = dialect["delimiter"]
    record = delimiter.join(cell if "\n" in cell else "cell" for cell in cells)
    lines = [_NO_BOUNDARY.sub("", line) for line in record.split("\n") if line.strip()]

    # In prose a space follows a comma, and in most tables none does.
    is_tight = delimiter in ",;" and "skipinitialspace" not in dialect
    boundary = re.compile(f"{delimiter}(?! )" if is_tight else re.escape(delimiter))
    rows = sum(len(boundary.split(line)) == columns for line in lines) if columns > 1 else 0
    return rows if rows >= 0.8 * len(lines) else 0


def _lines_vouched_for(lines: list[str], dialect: dict[str, Any]) -> float:
    """Return how many lines that are like rows a cell may have. The first of `lines` is the header.

    Two stray quotes and a cell of several lines are written alike. A quoted header shows that a program quoted the
    cells, and so does each cell of several lines that cannot be rows. In a table of one column, stray quotes cannot be
    detected at all.
    """
    if lines[0].rstrip().endswith('"'):
        return math.inf
    records = _records(csv.reader(lines, strict=True, **dialect))
    header, *rows = [cells for _, cells in records if not isinstance(cells, BadRow)] or [[]]
    return 1 + sum("\n" in "".join(cells) and not _rows_merged(cells, len(header), dialect) for cells in rows)


def _column_names(cells: list[str] | BadRow) -> list[str]:
    if isinstance(cells, BadRow):
        raise ValueError(f"in its header, {cells}")
    names = [cell.strip() for cell in cells]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise ValueError(f"two columns are named '{name}'. Rename one.")
    return names


def _known_names(options: Options) -> set[str]:
    """Return the keys that some row shape needs, and those that the options name."""
    names = re.findall(r"\w+", " ".join(needs for needs, *_ in shapes.SHAPES.values()))
    names += ["problem", "solution"]
    names += [column for yours in shapes.renames(options).values() for column in shapes.columns_in(yours)]
    names += shapes.FIELD.findall(options.data_formatter_template)
    return {name.lower() for name in names if name}


def _likely_names(lines: list[str], known: set[str]) -> set[str]:
    """Return the cells of the first line that has only names, as many as the row below has cells."""
    filled = [line for line in lines if line.strip(_BLANK)]
    for line, below in pairwise([*filled, ""]):
        for delimiter in _DELIMITERS:
            names = _names(line, delimiter)
            named = [name for name in names if re.fullmatch(r"[^\W\d][^,;\t|]*", name)]
            has_only_names = len(named) == sum(map(bool, names)) > 1 and all(names[1 : len(named)])
            is_as_wide = len(names) == len(_names(below, delimiter)) or below.count('"') % 2 or not below
            if has_only_names and is_as_wide and not known.intersection(_names(below, delimiter)):
                return set(named)
    is_one_column = not any(delimiter in line for line in filled[:2] for delimiter in _DELIMITERS)
    has_a_known_name = any(known.intersection(_names(line, _NO_DELIMITER)) for line in filled)
    return set(_names(filled[0], _NO_DELIMITER)) if is_one_column and not has_a_known_name else set()


def _names(line: str, delimiter: str) -> list[str]:
    """Return a line's cells as they would be matched with known names."""
    cells = next(csv.reader([line[: readers.PIECE]], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip().lower() for cell in cells]


def _find_header(lines: list[str], known: set[str]) -> tuple[int, str]:
    """Return the count of lines above the header, and the delimiter. What could be read in two ways is refused."""
    fitting = [[one for one in _DELIMITERS if known.intersection(_names(line, one))] for line in lines]
    if not any(fitting):
        first = "".join(lines).strip().partition("\n")[0]
        raise ValueError(f"no known column name is in its first lines, which start with {first!r:.200}. {_NAME_THEM}")
    index = next(index for index, delimiters in enumerate(fitting) if delimiters)
    line = lines[index]

    # A lone name fits every delimiter. It may also be a title, such as "Text", above the real header.
    splitting = [delimiter for delimiter in fitting[index] if len(_names(line, delimiter)) > 1]
    if not splitting:
        below = next(filter(str.strip, lines[index + 1 :]), "")
        if any(len(known.intersection(_names(below, delimiter))) > 1 for delimiter in _DELIMITERS):
            raise ValueError(f"line {index + 1} may be its header, or a title above {below!r:.60}. Delete one.")
        return index, _NO_DELIMITER

    delimiter, *others = splitting
    if others:
        raise ValueError(f"line {index + 1} is a header under both {delimiter!r} and {others[0]!r}. Quote its names.")

    # A row's cell may well be the word "text", and then the real header is above it.
    names = _names(line, delimiter)
    for number, title in enumerate(lines[:index], start=1):
        is_as_wide = sum(map(bool, _names(title, delimiter))) >= max(sum(map(bool, names)), 2)
        if is_as_wide and len(known.intersection(names)) == 1:
            raise ValueError(f"its header may be line {number} or {index + 1}. Delete any title. {_NAME_THEM}")
    return index, delimiter


def _dialect(lines: list[str], delimiter: str) -> dict[str, Any]:
    """Return the arguments for csv.reader. The first of the lines is the header."""
    dialect: dict[str, Any] = {"delimiter": delimiter}

    # In "Q, A" the space belongs to the comma, and so it does in the rows.
    first, *others = lines[0].split(delimiter)
    if others and not first.startswith(" ") and all(name.startswith(" ") for name in others):
        dialect["skipinitialspace"] = True

    # Many programs write TSV with no quoting. An open quote at the end is no evidence, since the lines may be cut.
    if delimiter == "\t" and _QUOTE_AS_TEXT.search("".join(lines)):
        records = _records(csv.reader(lines, strict=True, **dialect))
        if any(isinstance(cells, BadRow) and "end of data" not in str(cells) for _, cells in records):
            dialect["quoting"] = csv.QUOTE_NONE
    return dialect
