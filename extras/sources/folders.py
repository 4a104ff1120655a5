"""Find the data files of a folder or a glob."""

import glob
import os
import re
from functools import cache
from itertools import takewhile
from pathlib import Path

from support import UserError
from support.rows.sources import KINDS, SUFFIX, File
from support.runs import manifest

# These have a data file's ending, but are a data set's documents, or the bookkeeping of `save_to_disk`.
_NOT_DATA = re.compile(r"(readme|license)\.(md|txt)|(dataset_(infos?|dict)|state)\.json|cache-\w+\.arrow", re.I)
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation|uation)?(?![a-z])")


def locate(source: str, path: Path, cache_folder: Path) -> list[File]:
    names, notes = data_files(source, str(path) if path.is_dir() else "", files_in(path, cache_folder))
    return [File(name, Path(name).absolute(), notes) for name in names]


def files_in(path: Path, cache_folder: Path) -> list[str]:
    """Return all the files of a folder or a glob, but for those of the cache, which may lie in the folder too."""
    ours = tuple(os.path.abspath(cache_folder / part) + os.sep for part in ("prepared", "downloads", "rows"))
    return [name for name in matches(path) if not os.path.abspath(name).startswith(ours)]


def matches(path: Path) -> list[str]:
    """Return the files of a folder or a glob. Output folders are skipped, unless the glob spells a file's name."""
    pattern = Path(glob.escape(str(path)), "**") if path.is_dir() else path
    root = path if path.is_dir() else Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))

    @cache
    def is_in_output(folder: Path) -> bool:
        is_below_root = len(folder.parts) > len(root.parts)
        return is_below_root and (manifest.is_output(folder) or is_in_output(folder.parent))

    found = filter(os.path.isfile, glob.glob(str(pattern), recursive=True))
    return [name for name in found if not (glob.has_magic(pattern.name) and is_in_output(Path(name).parent))]


def is_data(name: str) -> bool:
    return bool(SUFFIX.search(name)) and not _NOT_DATA.fullmatch(Path(name).name)


def data_files(source: str, folder: str, found: list[str]) -> tuple[list[str], tuple[str, ...]]:
    """Return the data files among those found, and a note on the others. For a glob, `folder` is empty."""
    names = sorted(filter(is_data, found))
    if not names:
        raise UserError(f"{source}: no such file, nor a folder or glob with data files ({KINDS}).")

    # A whole folder would put its test set in the training data. A glob is the user's own choice.
    # Beside test.jsonl, data.jsonl is the training split, though it does not say so.
    stems = [SUFFIX.sub("", Path(name).name).lower() for name in names]
    unnamed = "train" if any(map(_SPLIT.fullmatch, stems)) else ""
    splits = {}
    for name in names:
        word = _SPLIT.search(name.removeprefix(folder).lower())
        if word or unnamed:
            splits[word[1] if word else unnamed] = name
    if folder and len(splits) > 1:
        raise UserError(f"{source} holds several splits ({', '.join(splits.values())}). Name one, by path or glob.")

    return names, not_read([Path(name).name for name in found if not is_data(name)])


def not_read(names: list[str]) -> tuple[str, ...]:
    """Return the report's note on these files, if there are any."""
    return (f"not read: {', '.join(sorted(names)[:5])} ({len(names)} in all)",) if names else ()
