"""Find the text files that are not what their name, or --encoding, says."""

import re
from contextlib import suppress

from support import UserError
from support.options import Options
from support.rows import readers
from support.rows.sources import File

_USUAL_COLUMNS = """text prompt completion response instruction input output question answer context target chosen
    rejected query messages conversations input_ids"""


def kind_of(head: str) -> str:
    """Return "json", "tsv" or "text". A browser may add .txt to JSON, and a spreadsheet saves a table as "Text"."""
    if opening := re.match(r'[\s\[]*(?=\{\s*"[^"]*"\s*:)', head):
        with suppress(ValueError, RecursionError):
            _, end = readers.JSON.raw_decode(head, opening.end())
            if re.match(r" *[^\s,{\]]", head[end:]):  # a sentence that starts with an object
                return "text"
        return "json"

    # Under a title or inside a Markdown fence it is still JSON Lines, and the reader will name the line to delete.
    lines = [line.strip() for line in head.split("\n") if line.strip()]
    others = sum(not line.startswith('{"') for line in lines)
    if others <= 2 and len(lines) > 2 * others:
        return "json"

    first_line = head.lstrip().partition("\n")[0]
    cells = {cell.strip(' "').lower() for cell in re.split(r"\t|[,;](?! )", first_line)}
    return "tsv" if len(cells.intersection(_USUAL_COLUMNS.split())) >= 2 else "text"


def refuse_utf_8(file: File, options: Options) -> None:
    """Stop if it starts with valid UTF-8 that is more than ASCII. An encoding such as cp1252 would take it too."""
    with suppress(UnicodeError), readers.open_file(file, "rt", encoding="utf-8") as text:
        if not text.read(readers.BLOCK).isascii():
            advice = "Save all of the run's files as UTF-8, and leave that option out."
            raise UserError(f"{file.name} is UTF-8, which --encoding {options.encoding} would garble. {advice}")
