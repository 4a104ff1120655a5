"""An output folder's manifest lists the files that runs have written in it. No other file is removed or written over.

A file is listed before it appears, and stays listed until it is gone, so a kill never leaves one of ours unlisted.
Names are relative to the folder. Only the first rank changes the manifest.
"""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from support import UserError, extra, files, printable, read_json, write_json

MANIFEST = ".written"
MODEL_FILES = (
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|chat_template\.jinja|tokenizer\.model"
    r"|(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json"
    r"|(preprocessor|video_preprocessor|processor)_config\.json"
)
ADAPTER_FILES = r"adapter_config\.json|adapter_model\.(safetensors|bin)"
_STATE_FILES = r"(state|source|quantization_config)\.json|optimizer(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
MODEL_FOLDERS = r"adapter|best-\d+|(damaged-|undone-)?checkpoint-\d+"

# Every name that a run may write.
NAMES = re.compile(
    rf"{MODEL_FILES}|run\.json|(metrics|samples|replies)\.jsonl|curves\.png|reference-[0-9a-f]{{16}}_\d+"
    rf"|({MODEL_FOLDERS})/(best/)?({MODEL_FILES}|{ADAPTER_FILES}|{_STATE_FILES})"
    r"|tensorboard/events\.out\.tfevents\.[^/]+"
)


def read_record(path: Path) -> dict[str, Any]:
    """Return a run.json or a state.json of plaintune's. It is empty if it is missing, damaged or another program's."""
    with suppress(UserError):
        record = read_json(path)
        if isinstance(record.get("format_version"), int):
            return record
    return {}


def is_output(folder: Path) -> bool:
    """Return whether plaintune has written in this folder."""
    records = [folder / "run.json", *folder.glob("*checkpoint-*/state.json")]
    return (folder / MANIFEST).exists() or any(map(read_record, records))


def is_key_file(name: str) -> bool:
    """A folder counts as a run, a checkpoint or a model by one such file. So it is removed first, and put in last."""
    return Path(name).name in ("run.json", "state.json", "config.json", "adapter_config.json")


def listed(folder: Path) -> set[str]:
    if is_output(folder) and not (folder / MANIFEST).exists():
        return extra("extras.no_manifest", f"A run's folder without {MANIFEST}").infer_files(folder)
    return set(read_json(folder / MANIFEST).get("files", []))


def files_at(folder: Path, name: str) -> set[str]:
    """Return that file, or all the files in that folder. A link counts as a file, and is never followed."""
    path = folder / name
    if path.is_dir() and not path.is_symlink():
        return {found for entry in os.listdir(path) for found in files_at(folder, f"{name}/{entry}")}
    return {name} if os.path.lexists(path) else set()


def _store(folder: Path, names: set[str]) -> None:
    with files.atomic_write(folder / MANIFEST) as temporary:
        write_json(temporary, {"files": sorted(names)})


def add(folder: Path, names: Iterable[str]) -> None:
    _store(folder, listed(folder).union(names))


def tidy(folder: Path) -> None:
    """Remove the temporary files that a kill left, and unlist missing files, whose names may next be the user's."""
    for name in filter(files.TEMPORARY.fullmatch, os.listdir(folder)):
        files.remove(folder / name)
    _store(folder, {name for name in listed(folder) if os.path.lexists(folder / name)})


def claim(folder: Path, name: str) -> None:
    """List a file that is about to be written."""
    if name not in listed(folder):
        set_aside(folder, name)
        add(folder, [name])


def put(folder: Path, source: Path, name: str) -> None:
    """Rename a new file or folder to `name`, in place of what is there."""
    if source.is_dir():
        _make_way(folder, name, source.name, files_at(source.parent, source.name))
    else:
        claim(folder, name)
    files.rename(source, folder / name)


def rename(folder: Path, old: str, new: str) -> None:
    """Rename a listed folder. What the user has put in it goes along, and stays theirs."""
    ours = listed(folder) & files_at(folder, old)
    _make_way(folder, new, old, ours)
    files.rename(folder / old, folder / new)
    _store(folder, listed(folder) - ours)


def _make_way(folder: Path, new: str, old: str, names: set[str]) -> None:
    """Free the name `new` for the folder `old`, and list these files of it as they will then be called."""
    discard(folder, new)
    set_aside(folder, new)
    add(folder, [new + name.removeprefix(old) for name in names])


def discard(folder: Path, name: str) -> None:
    """Remove a file if it is ours, or else our files in a folder."""
    before = listed(folder)
    ours = {one for one in before if one == name or one.startswith(f"{name}/")}
    if not ours:
        return

    found = files_at(folder, name)
    if (folder / name).is_dir() and found <= ours:
        temporary = files.temporary_path(folder)
        files.rename(folder / name, temporary)  # so that it is never seen half removed
        files.remove(temporary)
    else:
        for one in sorted(found & ours, key=is_key_file, reverse=True):
            (folder / one).unlink()
        with suppress(OSError):
            (folder / name / "best").rmdir()
    _store(folder, before - ours)


def discard_all(folder: Path, pattern: str) -> None:
    """Discard each of the folder's own entries whose name matches."""
    entries = {name.partition("/")[0] for name in listed(folder)} & set(os.listdir(folder))
    for name in sorted(entries, key=is_key_file, reverse=True):
        if re.fullmatch(pattern, name):
            discard(folder, name)


def set_aside(folder: Path, name: str) -> None:
    """Move a file or a folder of the user's into replaced/, if it is there."""
    if not os.path.lexists(folder / name):
        return
    homes = (folder / ("replaced" if number == 1 else f"replaced-{number}") for number in count(1))
    home = next(home for home in homes if not home.is_file() and not os.path.lexists(home / name))
    (home / name).parent.mkdir(parents=True, exist_ok=True)
    files.rename(folder / name, home / name)
    warning = f"warning: {folder / name} was in the way, and no run wrote it. It is now {home / name}."
    print(printable(warning), file=sys.stderr)
