"""OLD STYLE: this file goes once its users call `output_folder.write_together`."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from support import UserError, files, ranks
from support.runs import output_folder
from support.runs.output_folder import Writer as Writer  # SHIM


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    draft = ranks.on_first(lambda: files.temporary_path(folder))
    try:
        ranks.on_first(draft.mkdir)
        yield draft
        ranks.on_first(lambda: files.sync(*draft.rglob("*"), draft, *folder.glob("*.jsonl")))
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise UserError(f"Cannot write to {folder}: {error}. {ranks.DISK_FULL}") from None


def require_files(draft: Path, planned: Iterable[str] | None) -> None:
    missing = ranks.on_first(lambda: [name for name in planned or () if not (draft / name).is_file()])
    output_folder.require_seen(draft.parent, missing)


def install(folder: Path, write_model: Writer, subfolder: str = "") -> None:
    output_folder.write_together(folder, write_model, subfolder)
