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
MODEL_FOLDERS = r"adapter|best-\d+|(damaged-|undone-)?checkpoint-\d+"
EXPORT = rf"{MODEL_FILES}|adapter/.*"
LOGS = r"run\.json|(metrics|samples|replies|rollouts)\.jsonl|curves\.png|tensorboard/events\.out\.tfevents\.[^/]+"
RETIRED = r"overwritten(-\d+)?"
ENTRIES = rf"{MODEL_FILES}|{LOGS}|{MODEL_FOLDERS}|{RETIRED}|reference-[0-9a-f]{{16}}_\d+"  # all that a run writes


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


def matching(folder: Path, pattern: str) -> list[str]:
    """Return the listed files that are there and whose names match, with the key files first."""
    names = sorted(name for name in listed(folder) if re.fullmatch(pattern, name) and os.path.lexists(folder / name))
    return sorted(names, key=is_key_file, reverse=True)


def files_at(folder: Path, name: str) -> set[str]:
    """Return that file, or all the files in that folder. A link counts as a file, and is never followed."""
    path = folder / name
    if path.is_dir() and not path.is_symlink():
        return {found for entry in os.listdir(path) for found in files_at(folder, f"{name}/{entry}")}
    return {name} if os.path.lexists(path) else set()


def store(folder: Path, names: Iterable[str]) -> None:
    with files.atomic_write(folder / MANIFEST) as temporary:
        write_json(temporary, {"files": sorted(names)})


def add(folder: Path, names: Iterable[str]) -> None:
    store(folder, listed(folder).union(names))


def tidy(folder: Path) -> None:
    """Remove the temporary files that a kill left, and unlist missing files, whose names may next be the user's."""
    for name in filter(files.TEMPORARY.fullmatch, os.listdir(folder)):
        files.remove(folder / name)
    store(folder, matching(folder, ".*"))


def claim(folder: Path, name: str) -> None:
    """List a file that is about to be written."""
    if name not in listed(folder):
        set_aside(folder, name)
        add(folder, [name])


def put(folder: Path, source: Path, name: str) -> None:
    """Rename a new file or folder to `name`, in place of what is there."""
    if source.is_dir():
        discard(folder, name)
        set_aside(folder, name)
        add(folder, [name + one.removeprefix(source.name) for one in files_at(source.parent, source.name)])
    else:
        claim(folder, name)
    files.rename(source, folder / name)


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
    store(folder, before - ours)


def discard_all(folder: Path, pattern: str) -> None:
    """Discard each of the folder's own entries whose name matches."""
    for name in {name.partition("/")[0] for name in listed(folder)}:
        if re.fullmatch(pattern, name):
            discard(folder, name)


def retire(folder: Path, pattern: str) -> None:
    """Move our files whose names match into overwritten/. They stay listed, to be removed once they are replaced."""
    names = matching(folder, pattern)
    home = free_folder(folder, "overwritten", names)
    add(folder, [f"{home.name}/{name}" for name in names])
    for name in names:
        os.renames(folder / name, home / name)
    store(folder, listed(folder).difference(names))


def set_aside(folder: Path, *names: str) -> None:
    """Move those of these files or folders that are there into replaced/, from which nothing is ever removed."""
    found = [name for name in names if os.path.lexists(folder / name)]
    home = free_folder(folder, "replaced", found)
    for name in found:
        os.renames(folder / name, home / name)
    if found:
        print(printable(f"note: what was in the way is now in {home}: {', '.join(found)}"), file=sys.stderr)


def free_folder(folder: Path, stem: str, names: list[str]) -> Path:
    """Return the first of STEM, STEM-2 and so on that has none of these names in it."""
    homes = (folder / (stem if number == 1 else f"{stem}-{number}") for number in count(1))
    return next(home for home in homes if not home.is_file() and not any(os.path.lexists(home / one) for one in names))
