"""Find the files of a source, which is a path, a folder, a glob or a URL. readers.py reads their rows."""

import glob
import os
import re
from pathlib import Path
from typing import NamedTuple

from support import UserError, extra

KINDS = "jsonl, ndjson, json, csv, tsv, txt, md, parquet, arrow, tokens"
SUFFIX = re.compile(rf"\.({KINDS.replace(', ', '|')})(\.gz)?$", re.I)

_REPEAT = re.compile(r".+::(-?[\d.]+(?:e-?\d+)?)", re.DOTALL)  # loose, so that a mistyped number is not a path
_UNSIGNED_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)(e-?\d+)?")


class File(NamedTuple):
    name: str  # as the user knows it
    path: Path
    notes: tuple[str, ...] = ()  # for the report

    @property
    def kind(self) -> str:
        """Return which of KINDS the name ends in, if any."""
        suffix = SUFFIX.search(self.name)
        return suffix[1].lower() if suffix else ""


class Repeated(NamedTuple):
    name: str
    times: float  # an epoch


def split_repeat(given: str) -> Repeated:
    """Return the two parts of SOURCE::N."""
    match = _REPEAT.fullmatch(given)
    if not match:
        return Repeated(given, 1.0)
    number = match[1]
    if not _UNSIGNED_NUMBER.fullmatch(number) or not 0 < float(number) <= 1e6:
        raise UserError(f"{given}: the number after :: is how many times an epoch takes it: above 0, at most 1e6.")
    return Repeated(given.removesuffix(f"::{number}"), float(number))


def locate(source: str, cache: Path, for_training: bool = True) -> list[File]:
    """Return the data files of a source. Those of a URL are downloaded first."""
    name = source.removeprefix("file://")
    if "://" in name:
        return extra("extras.sources.remote", "A URL").download(source, cache, for_training)
    path = Path(name).expanduser()
    if path.is_file():
        return [File(name, path.absolute())]
    if _is_folder_or_glob(name):
        return extra("extras.sources.folders", "A folder or a glob").locate(source, path, cache, for_training)

    is_hub_id = re.fullmatch(r"[\w-]+/[\w-]+", source)
    advice = f" For a data set on the hub, give --dataset_name {source}" if is_hub_id else ""
    raise UserError(f"{source}: no such file, nor a folder or glob with data files.{advice}")


def local_files(source: str) -> list[str]:
    """Return the data files that a folder or a glob holds now. Any other source has none."""
    name = os.path.expanduser(source.removeprefix("file://"))
    if "://" in name or not _is_folder_or_glob(name):
        return []
    folders = extra("extras.sources.folders", "A folder or a glob")
    return list(filter(folders.is_data, folders.matches(Path(name))))


def _is_folder_or_glob(name: str) -> bool:
    return os.path.isdir(os.path.expanduser(name)) or (glob.has_magic(name) and not os.path.isfile(name))
