"""What `fit` takes and a command line cannot: lists of rows as data, and functions as rewards, episodes and tools."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from support import UserError, extra
from support.command_line import Settings, items_of, resolve, spellings
from support.options import Options, cache_folder
from support.rows.cache import lock_in, short_hash

_NAMES = str | os.PathLike
_TAKE_FUNCTIONS = ("reward", "reward_funcs", "episode", "tools", "environment_factory")


def options_from(keywords: Settings, kind: type[Options]) -> Options:
    """Read the options with a placeholder for each list of rows and each function, and then put those in."""
    known = spellings(kind)
    given = {}
    rows = {}
    functions: dict[str, list[Any]] = {}  # and the names among them
    for spelling, value in keywords.items():
        name = known[spelling].name if spelling in known else spelling
        if name in ("data", "eval_data") and isinstance(value, Iterable) and not isinstance(value, str):
            value = _as_list(value, spelling)
            if not all(isinstance(item, str | os.PathLike) for item in value):
                rows[name] = value
                value = "rows"
        if name in _TAKE_FUNCTIONS and not all(callable(one) or isinstance(one, _NAMES) for one in items_of(value)):
            what = "one class" if name == "environment_factory" else "functions"
            raise UserError(f"{spelling} takes {what}, or FILE.py:NAME, and not {value!r:.60}.")
        if name in _TAKE_FUNCTIONS and any(map(callable, items_of(value))):
            functions[name.removesuffix("_funcs")] = items_of(value)
            value = ["function" if callable(item) else item for item in items_of(value)]
        if items_of(value):  # an empty list is an option that is not given
            given[spelling] = value

    options = resolve(given, kind=kind)
    changes: Settings = {name: (_write_rows(rows[name], name, options),) for name in rows}
    for name, items in functions.items():
        named = extra("extras.methods.user_code", f"A function as {name}").Given
        read = getattr(options, name)
        whole = tuple(named(item) if callable(item) else text for item, text in zip(items, items_of(read)))
        changes[name] = whole if isinstance(read, tuple) else whole[0]
    return replace(options, **changes)


def _as_list(value: Iterable[Any], name: str) -> list[Any]:
    if isinstance(value, Mapping) or hasattr(value, "iterrows"):  # iterating would give the names of its columns
        raise UserError(f"{name} takes paths or a list of rows. Of a DataFrame, give its to_dict('records').")
    items = list(value)
    if not items:
        raise UserError(f"{name} is an empty list.")
    return items


def _write_rows(rows: list[Any], name: str, options: Options) -> str:
    """Write the rows to a JSON Lines file, which is then read as any other is. Row N is its line N."""
    lines = []
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping | list):
            raise UserError(f"{name}, row {number}: a row is a dict or a list of messages, not a {type(row).__name__}.")
        try:
            lines.append(json.dumps(row, default=_as_json) + "\n")
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"{name}, row {number} cannot be written as JSON: {error}") from None
    contents = "".join(lines).encode(options.encoding)

    # The file is named by its contents, so it is the same on every rank, and for a resumed run.
    path = cache_folder(options) / "rows" / short_hash(hashlib.sha256(contents).hexdigest()) / f"{name}.jsonl"
    try:
        if not _holds(path, contents):
            with lock_in(path.parent, f"writing the rows of {name}"):
                if not _holds(path, contents):  # another rank may have written it meanwhile
                    path.touch(0o600)
                    path.write_bytes(contents)
    except OSError as error:
        raise UserError(f"Cannot write the rows of {name}: {error}. cache_dir names where they go.") from None
    return str(path)


def _holds(path: Path, contents: bytes) -> bool:
    return path.is_file() and path.read_bytes() == contents


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # numpy's and torch's arrays and numbers
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
