"""What `fit` takes and gives back: Python's values to options, and a run's metrics to Python's values."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from extras.methods.rewards import Given
from support import UserError, command_line
from support.options import NAMES, Options, cache_folder
from support.rows import sources

_SOURCES = ("data", "eval_data")  # the options that may be given as rows


def options_from(keywords: dict[str, Any]) -> Options:
    """As on the command line. None, or an empty list, is an option that is not given."""
    given = {}
    rows = {}
    rewards: list[str] = []
    for spelling, value in keywords.items():
        name = NAMES.get(spelling, spelling)
        if name in _SOURCES and isinstance(value, Iterable) and not isinstance(value, str):
            value = _as_list(value, spelling)
            if not all(isinstance(item, str | os.PathLike) for item in value):
                rows[name] = value
                value = "rows"  # a stand-in until the cache's folder is known
        if name in ("reward", "reward_funcs") and value is not None:
            rewards = [_named(one) for one in (value if isinstance(value, list | tuple) else [value])]
            value = rewards
        if value is None or (isinstance(value, list | tuple) and not value):
            continue
        given[spelling] = value

    options = command_line.resolve(given)
    files: dict[str, Any] = {name: (_write_rows(rows[name], name, cache_folder(options)),) for name in rows}
    if rewards:  # the options have only the names of functions
        pairs = zip(rewards, options.reward)
        options = replace(options, reward=tuple(given if isinstance(given, Given) else read for given, read in pairs))
    return replace(options, **files)


def _named(reward: Any) -> str:
    return Given(reward) if callable(reward) else str(reward)


def _as_list(value: Iterable[Any], name: str) -> list[Any]:
    # Going through either of these gives the names of its columns.
    if isinstance(value, Mapping) or hasattr(value, "iterrows"):
        raise UserError(f"{name} takes paths or a list of rows. Of a DataFrame, give its to_dict('records').")
    items = list(value)
    if not items:
        raise UserError(f"{name} is an empty list.")
    return items


def _write_rows(rows: list[Any], name: str, cache: Path) -> str:
    """Rows become a file of JSON Lines, so all that holds of files holds of them. Row N is its line N."""
    lines = []
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping | list):
            raise UserError(f"{name}, row {number}: a row is a dict or a list of messages, not {row!r:.60}.")
        try:
            lines.append(json.dumps(row, default=_plain) + "\n")
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"{name}, row {number} cannot be written as JSON: {error}") from None
    contents = "".join(lines).encode()

    # Named by its contents, the file is the same on every rank, and for a resumed run.
    digest = hashlib.sha256(contents).hexdigest()[:32]
    path = cache / "rows" / digest / f"{name}.jsonl"
    try:
        with sources.locked(path.parent.with_suffix(".lock"), f"writing {path}"):
            if not path.is_file() or path.read_bytes() != contents:
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(contents)
    except OSError as error:
        raise UserError(f"Cannot write the rows of {name}: {error}. cache_dir names where they go.") from None
    return str(path)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # numpy's and torch's arrays and numbers
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    path = folder / "metrics.jsonl"
    if not path.is_file():
        return []
    return [json.loads(line) for line in path.read_bytes().splitlines()]
