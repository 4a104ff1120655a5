"""Changing an output folder in such an order that a kill loses nothing.

Whatever takes more than one write is made in a *draft*, synced, and then renamed, which is all or nothing.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from support import UserError, ranks
from support.files import sync
from support.runs import manifest

# It puts a model or an adapter in the folder given, and returns the files that all the ranks were to write.
Writer = Callable[[Path], list[str] | None]

# A loader would take these for part of the model beside them, whoever wrote them.
_READ_WITH_A_MODEL = re.compile(rf"{manifest.MODEL_FILES}|{manifest.ADAPTER_FILES}|chat_template\.json")


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """A folder to write in, which no later run takes for a result. The caller moves what it holds into place."""

    def make() -> Path:
        draft = manifest.new_draft(folder)
        draft.mkdir()
        return draft

    def sync_all(draft: Path) -> None:
        # The logs are synced too, so that a checkpoint is never ahead of them.
        sync(*draft.rglob("*"), draft, *folder.glob("*.jsonl"))

    draft = None
    try:
        draft = ranks.on_first(make)
        yield draft
        ranks.on_first(partial(sync_all, draft))
    except OSError as error:
        if draft:
            shutil.rmtree(draft, ignore_errors=True)
        raise UserError(f"Cannot write to {folder}: {error}. {ranks.DISK_FULL}") from None


def require_files(draft: Path, planned: Iterable[str] | None) -> None:
    """The first rank will rename the draft, so it must see what the others wrote. Every rank must call it."""
    missing = ranks.on_first(lambda: [name for name in planned or () if not (draft / name).is_file()])
    if missing:
        advice = "Do all nodes share that file system? Earlier checkpoints are whole."
        raise UserError(f"{missing[0]} was written in {draft.parent}, but is not there. {advice}")


def install(folder: Path, write_model: Writer, subfolder: str = "") -> None:
    """Put a finished model or adapter in the folder, in place of any that is there. Every rank must call it."""
    with draft_in(folder) as draft:
        require_files(draft, write_model(draft))
    ranks.on_first(lambda: _move_in(folder, draft, subfolder))


def _move_in(folder: Path, draft: Path, subfolder: str) -> None:
    # The config goes first and comes last, so the folder is no model unless it is a whole one.
    def is_config(name: str) -> bool:
        return name in ("config.json", "adapter_config.json")

    manifest.discard_all(folder, manifest.MODEL_FILES)
    prefix = ""
    if subfolder:
        prefix = f"{subfolder}/"
        manifest.discard(folder, subfolder)
        if (folder / subfolder).is_symlink() or (folder / subfolder).is_file():
            manifest.set_aside(folder, subfolder)
        (folder / subfolder).mkdir(exist_ok=True)

    for name in sorted(os.listdir(folder / subfolder), key=is_config, reverse=True):
        if _READ_WITH_A_MODEL.fullmatch(name):
            manifest.set_aside(folder, prefix + name)
    for path in sorted(draft.iterdir(), key=lambda path: is_config(path.name)):
        manifest.put(folder, path, prefix + path.name)
    draft.rmdir()
