"""An output folder's list of the files that runs have written in it. No other file is ever removed or written over.

A file is listed before it appears, and stays listed until it is gone, so a kill never leaves one of ours unlisted.
Names are relative to the folder. Only the first rank changes the list.
"""

import os
import re
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from support import UserError, printable, read_json, write_json
from support.files import sync

LIST = ".written"
REPLACED = "replaced"  # a user's files go here when a run needs their names

MODEL_FILES = (
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|chat_template\.jinja|tokenizer\.model"
    r"|(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json"
    r"|(preprocessor|video_preprocessor|processor)_config\.json"
)
ADAPTER_FILES = r"adapter_config\.json|adapter_model\.(safetensors|bin)"
_STATE_FILES = r"(state|source|quantization_config)\.json|optimizer(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
MODEL_FOLDERS = r"adapter|best-\d+|(damaged-|undone-)?checkpoint-\d+"

# Every name that a run may write. A folder of format 1 has no list, and there these stand in for one.
NAMES = re.compile(
    rf"{MODEL_FILES}|run\.json|(metrics|samples|replies)\.jsonl|curves\.png|reference-[0-9a-f]{{16}}_\d+"
    rf"|({MODEL_FOLDERS})/(best/)?({MODEL_FILES}|{ADAPTER_FILES}|{_STATE_FILES})"
    r"|tensorboard/events\.out\.tfevents\.[^/]+"
)
_DRAFT = re.compile(r"\.partial(-[0-9a-f]{16})?")
_KEY_FILES = ("run.json", "state.json", "config.json", "adapter_config.json")  # a folder is known by one of these


def listed(folder: Path) -> set[str]:
    if (folder / LIST).exists():
        return set(read_json(folder / LIST).get("files", []))
    return _in_checkpoints(folder) | _named_as_ours(folder)


def _in_checkpoints(folder: Path) -> set[str]:
    """Each checkpoint lists its own files."""
    names = set()
    for path in folder.glob("*checkpoint-*/state.json"):
        state = _record(path)
        if state and re.fullmatch(MODEL_FOLDERS, path.parent.name):
            names |= {f"{path.parent.name}/{name}" for name in [path.name, *state.get("files", [])]}
    return names


def _named_as_ours(folder: Path) -> set[str]:
    """Where there is a run.json, the files that a run with its options would have written."""
    options = _record(folder / "run.json").get("options")
    if not options:
        return set()
    entries = [path.name for path in folder.iterdir() if path.is_file() or re.fullmatch(r"best-\d+", path.name)]
    if options.get("lora_rank"):
        entries.append("adapter")
    if "tensorboard" in options.get("report_to", []):
        entries.append("tensorboard")
    return {name for entry in entries for name in _files_at(folder, entry) if NAMES.fullmatch(name)}


def _record(path: Path) -> dict[str, Any]:
    """A run.json or a state.json of plaintune's. Another program's may be anything, and gives nothing."""
    with suppress(UserError):
        record = read_json(path)
        if isinstance(record.get("format_version"), int):
            return record
    return {}


def is_output(folder: Path) -> bool:
    """Whether plaintune has written in this folder."""
    return (folder / LIST).exists() or bool(_record(folder / "run.json") or _in_checkpoints(folder))


def _files_at(folder: Path, name: str) -> set[str]:
    """That file, or all the files in that folder. A link counts as a file, and is never followed."""
    path = folder / name
    if path.is_dir() and not path.is_symlink():
        return {found for entry in os.listdir(path) for found in _files_at(folder, f"{name}/{entry}")}
    return {name} if os.path.lexists(path) else set()


def _store(folder: Path, names: set[str]) -> None:
    draft = new_draft(folder)
    write_json(draft, {"files": sorted(names)})
    sync(draft)
    move(draft, folder / LIST)


def add(folder: Path, names: Iterable[str]) -> None:
    _store(folder, listed(folder).union(names))


def renew(folder: Path) -> None:
    """As a run starts. The name of a file that someone has taken away is free again, and may next be theirs."""
    _store(folder, {name for name in listed(folder) if os.path.lexists(folder / name)})


def claim(folder: Path, name: str) -> None:
    """Before a file is written in place."""
    if name not in listed(folder):
        set_aside(folder, name)
        add(folder, [name])


def put(folder: Path, source: Path, name: str) -> None:
    """Rename a file or a folder of ours to `name`, in place of what is there."""
    if source.is_dir():
        discard(folder, name)
        set_aside(folder, name)
        inside = _files_at(source.parent, source.name)
        add(folder, [name + found.removeprefix(source.name) for found in inside])
    else:
        claim(folder, name)
    move(source, folder / name)


def rename(folder: Path, old: str, new: str) -> None:
    """A folder, with whatever a user has put in it."""
    discard(folder, new)
    set_aside(folder, new)
    ours = listed(folder) & _files_at(folder, old)
    add(folder, [new + name.removeprefix(old) for name in ours])
    move(folder / old, folder / new)
    _store(folder, listed(folder) - ours)


def discard(folder: Path, name: str) -> None:
    """Remove a file if it is ours, or our files in a folder, and then the folder if it is empty."""
    before = listed(folder)
    claimed = {one for one in before if one == name or one.startswith(f"{name}/")}
    if not claimed:
        return
    if not (folder / LIST).exists():  # make it while all that shows the folder to be ours is still there
        _store(folder, before)

    found = _files_at(folder, name)
    if (folder / name).is_dir() and found <= claimed:
        draft = new_draft(folder)
        move(folder / name, draft)  # so that it is never seen half removed
        remove(draft)
    else:
        for one in sorted(found & claimed, key=lambda one: Path(one).name not in _KEY_FILES):
            (folder / one).unlink()
        with suppress(OSError):
            (folder / name / "best").rmdir()
    _store(folder, before - claimed)


def discard_all(folder: Path, pattern: str) -> None:
    """Each of the folder's own entries whose name matches."""
    entries = {name.partition("/")[0] for name in listed(folder)} & set(os.listdir(folder))
    for name in sorted(entries, key=lambda name: name not in _KEY_FILES):
        if re.fullmatch(pattern, name):
            discard(folder, name)


def set_aside(folder: Path, name: str) -> None:
    """Move something of the user's out of a run's way, if it is there."""
    if not os.path.lexists(folder / name):
        return
    homes = (folder / (REPLACED if number == 1 else f"{REPLACED}-{number}") for number in count(1))
    home = next(home for home in homes if not home.is_file() and not os.path.lexists(home / name))
    (home / name).parent.mkdir(parents=True, exist_ok=True)
    move(folder / name, home / name)
    warning = f"warning: {folder / name} was in the way, and no run wrote it. It is now {home / name}."
    print(printable(warning), file=sys.stderr)


# Drafts. No list is needed for them, since no user would choose such a name.


def new_draft(folder: Path) -> Path:
    """A name that has never been used. Under NFS, another node may still take a used one for the folder that had it."""
    return folder / f".partial-{os.urandom(8).hex()}"


def remove_drafts(folder: Path) -> None:
    for path in list(folder.iterdir()):
        if _DRAFT.fullmatch(path.name):
            remove(path)


def move(source: Path, target: Path) -> None:
    """Rename it, and wait until the disk has the new name."""
    source.replace(target)
    sync(target.parent)


def remove(path: Path) -> None:
    """A file, a link or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
