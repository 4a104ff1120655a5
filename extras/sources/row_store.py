"""Give back the row that an example came from, for a loss or a reward that needs its other columns.

Most runs never ask, so preparation keeps no rows. The first call reads the source again, and writes its rows as JSON
beside the cache's arrays. Each later call reads only its own row.
"""

import json
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np

from support import UserError
from support.rows import cache, readers
from support.rows.cache import Prepared, Recipe

_checked: WeakSet[Prepared] = WeakSet()  # a source's rows are checked for damage once, and not for each row


def read(prepared: Prepared, index: int) -> dict[str, Any]:
    """Return an example's row. A bare chat is {"messages": ...}, and text and .tokens files have no columns."""
    if prepared.recipe.shape.name == "tokens":
        return {}
    number = int(prepared.arrays.examples[index]["row"])
    folder = prepared.folder.with_name("rows")
    name = prepared.recipe.files[0].name
    try:
        if prepared not in _checked:
            cache.build_once(folder, f"keeping the rows of {name}", partial(_write, prepared.recipe))
            _checked.add(prepared)
        start, stop = np.fromfile(folder / "offsets", "<i8", count=2, offset=8 * number)
        with (folder / "texts").open("rb") as texts:
            texts.seek(start)
            return json.loads(texts.read(stop - start))
    except OSError as error:
        raise UserError(f"Cannot keep the rows of {name}: {error}. --cache_dir names where they go.") from None


def _write(recipe: Recipe, folder: Path) -> dict[str, Any]:
    with (folder / "offsets").open("wb") as offsets, (folder / "texts").open("wb") as texts:
        offsets.write(struct.pack("<q", 0))
        for row in _rows(recipe):
            # Parquet has binary data, which JSON has not.
            texts.write(json.dumps(row, ensure_ascii=False, default=repr).encode())
            offsets.write(struct.pack("<q", texts.tell()))

    # The rows of a changed file would be kept for good, beside the tokens of the old one.
    if cache.identify([file.path for file in recipe.files]) != recipe.contents:
        raise UserError(f"{recipe.files[0].name} has changed since it was prepared, so its rows are gone. Run again.")
    return {}


def _rows(recipe: Recipe) -> Iterator[object]:
    for file in recipe.files:
        has_columns = readers.kind_of(file, recipe.options) != "text"
        for row in readers.rows([file], recipe.options, recipe.tokenizer.eos_token):
            if row.last:  # the pieces of a long document count as one row
                value = {"messages": row.value} if isinstance(row.value, list) else row.value
                yield value if has_columns else {}
