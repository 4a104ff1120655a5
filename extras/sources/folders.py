"""Find the data files of a folder or a glob. Where it is unclear which files are meant, the run stops."""

import glob
import json
import os
import re
from collections.abc import Callable
from functools import cache
from itertools import takewhile
from pathlib import Path
from posixpath import basename, dirname, join

from support import UserError
from support.rows.sources import KINDS, SUFFIX, File
from support.runs import manifest

Read = Callable[[str], bytes]  # it returns the contents of a file, or raises FileNotFoundError

# These have a data file's ending, but are a project's documents, or the bookkeeping of `save_to_disk`.
_NOT_DATA = re.compile(
    r"""(readme|requirements)([-_.][\w-]+)?\.(md|txt) | (dev|test)[-_]requirements\.txt
      | (licen[sc]e|copying|changelog|contributing|code_of_conduct|citation|datasheet|data(set)?_?card)\.(md|txt)
      | (md5|sha\d+|check)sums?\.txt | (dataset_(infos?|dict)|state)\.json | cache-\w+\.arrow""",
    re.IGNORECASE | re.VERBOSE,
)
_NOTES = re.compile(r"(notes?|todo|notice)\.(md|txt)", re.IGNORECASE)
_PROSE = re.compile(r"\.(md|txt)(\.gz)?$", re.IGNORECASE)
_FEW = 5  # so many Markdown files beside rows describe them, and more may be a corpus

# Archives and tables that no reader takes. They may well hold rows, so they are not passed over.
UNREADABLE = re.compile(
    r"(\.tar)?\.(gz|gzip|bz2|xz|lzma|lz4|zst|zstd|zip|7z|rar|tar|tgz|xlsx?|ods|feather|orc|avro|pq|jl|jsonlines)$", re.I
)

# The words that name a split. Each may stand alone, or be run together with "set", "data" or "split".
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "val|valid|validate|validation|dev",
    "evaluation": "eval|evaluation|(?<![^/])evals(?=[/.])",
    "test": "test|testing|tst|devtest|test[ab]|(?<![^/])tests(?=[/.])",
    "holdout": "h[eo]ld[-_ ]?out",
}
_NAME_THEM = "Name the files that are meant, one by one or by a glob"


def locate(source: str, path: Path, cache_folder: Path, for_training: bool) -> list[File]:
    names, notes = data_files(source, files_in(path, cache_folder), lambda name: Path(name).read_bytes(), for_training)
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

    # A broken link is kept, so that it is an error if it was to be read.
    found = [
        name for name in glob.glob(str(pattern), recursive=True) if os.path.isfile(name) or not os.path.exists(name)
    ]
    return [name for name in found if not (glob.has_magic(pattern.name) and is_in_output(Path(name).parent))]


def is_data(name: str) -> bool:
    return bool(SUFFIX.search(name)) and not _NOT_DATA.fullmatch(Path(name).name)


def may_hold_rows(name: str) -> bool:
    return is_data(name) if SUFFIX.search(name) else bool(UNREADABLE.search(name))


def data_files(source: str, found: list[str], read: Read, for_training: bool) -> tuple[list[str], tuple[str, ...]]:
    """Return the data files among those found, and a note on the others."""
    names = sorted(filter(may_hold_rows, as_saved(source, found, read)))
    end_of_the_glob = basename(source) if glob.has_magic(source) else ""
    names = without_notes(names, asked_for=end_of_the_glob)
    names = readable(source, names)
    if not names:
        raise UserError(f"{source}: no such file, nor a folder or glob with data files ({KINDS}).")
    refuse_text_among_rows(source, names, beside=names)
    refuse_several_splits(source, names, for_training)
    return names, not_read([basename(name) for name in set(found).difference(names)])


def as_saved(source: str, found: list[str], read: Read) -> list[str]:
    """Leave out what `save_to_disk` did not write last. It leaves the shards and splits of an earlier save in place."""

    def listed(path: str, key: str) -> list:
        try:
            return list(json.loads(read(path))[key])
        except (FileNotFoundError, KeyError, TypeError):  # another program wrote this folder
            return []
        except ValueError:
            raise UserError(f"{source}: {path} is damaged, so its shards are unknown. Save it again.") from None

    folders = {dirname(name) for name in found if name.endswith(".arrow")}
    stale: set[str] = set()
    for folder in sorted(folders):
        state = join(folder, "state.json")
        shards = [join(folder, entry["filename"]) for entry in listed(state, "_data_files")]
        splits = listed(join(dirname(folder), "dataset_dict.json"), "splits")
        inside = {name for name in found if dirname(name) == folder}
        if splits and basename(folder) not in splits and len(folders) > 1:
            stale |= inside
        elif shards:
            stale |= inside.difference(shards)
            missing = [shard for shard in shards if shard not in inside]
            if missing and state in inside:  # a glob that leaves it out may choose among the shards
                raise UserError(f"{source}: {state} lists {basename(missing[0])}, which is not there. Save it again.")
    return [name for name in found if name not in stale]


def without_notes(names: list[str], asked_for: str = "") -> list[str]:
    """Leave out the text files that are about the data. `asked_for` is the end of a glob, which may spell one."""
    notes = [name for name in names if _NOTES.fullmatch(basename(name))]
    if any(not _PROSE.search(name) for name in filter(is_data, names)):
        markdown = [name for name in names if name.lower().endswith(".md") and name not in notes]
        notes += markdown if len(markdown) <= _FEW else []
    elif len(notes) == len(names) or len({basename(name) for name in notes}) < len(notes):  # they are the corpus
        notes = []
    return [name for name in names if name not in notes or Path(name).stem in asked_for]


def stem(name: str) -> str:
    """Return a path less the endings that say how it is stored."""
    return SUFFIX.sub("", UNREADABLE.sub("", name))


def readable(source: str, names: list[str]) -> list[str]:
    """Return the files that a reader takes. Any other must lie beside what it was unpacked or converted to."""
    data = list(filter(is_data, names))
    for name in set(names).difference(data):
        if not any(stem(name) == stem(other) or other.startswith(f"{stem(name)}/") for other in data):
            advice = (
                f"Unpack it or save it as one of: {KINDS}, beside it and by the same name. Or leave it out by a glob"
            )
            raise UserError(f"{source} has {name}, which cannot be read: of packed files only .gz can. {advice}.")
    return data


def refuse_text_among_rows(source: str, names: list[str], beside: list[str]) -> None:
    """A text file beside rows may be more data, or a log or a list. Numbered parts of one name are all data."""
    rows = [name for name in beside if not _PROSE.search(name)]
    series = {re.sub(r"\d+", "#", stem(basename(name))) for name in rows}
    for name in filter(_PROSE.search, names):
        pattern = re.sub(r"\d+", "#", stem(basename(name)))
        if rows and not ("#" in pattern and pattern in series):
            raise UserError(f"{source} has plain text ({name}) beside rows ({rows[0]}). {_NAME_THEM}, after --data.")


def refuse_several_splits(source: str, names: list[str], for_training: bool) -> None:
    """Stop if some files are named as held out, and others are not or are held out for another purpose."""
    shared = os.path.commonprefix(names).rpartition("/")[0]  # the folders above them all say nothing of any one
    splits = {name: _splits_in(name.removeprefix(shared), basename(shared)) for name in names}
    if not for_training and not any("train" in words for words in splits.values()):
        return

    # Beside test.jsonl, data.jsonl is the training split, though it does not say so.
    examples = {words - {"train"}: name for name, words in splits.items()}
    if len(examples) > 1:
        some = ", ".join(examples.values())
        advice = f"{_NAME_THEM}. Or rename one that only seems to be held out."
        raise UserError(f"{source} holds several splits, by their names ({some}). {advice}")


def _splits_in(path: str, above: str) -> frozenset[str]:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", "_", path).lower()  # as in myQATest
    # A file that is named as training data may be about tests, as in train_unit_test_gen. Then only an ending counts.
    is_for_training = above.lower() == "train" or re.match(r"/?train(?![a-z])", words)
    end = r"(?![a-z])(?![-_ ][a-z])" if is_for_training else "(?![a-z])"
    found = ["train"] if is_for_training else []
    for split, spellings in _SPLIT_WORDS.items():
        if re.search(rf"(?<![a-z])({spellings})([-_ ]?(sets?|data|split))?{end}", words):
            found.append(split)
    return frozenset(found)


def not_read(names: list[str]) -> tuple[str, ...]:
    """Return the report's note on these files, if there are any."""
    return (f"not read: {', '.join(sorted(names)[:5])} ({len(names)} in all)",) if names else ()
