"""The output folder: claiming it, its run.json, and changing it in such an order that a kill loses nothing.

Whatever takes more than one write is made in a *draft*, synced, and then renamed, which is all or nothing.
"""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from support import UserError, corpus, ranks, read_json, weights, write_json
from support.options import PER_DEVICE, FolderOptions, Options

Record = dict[str, Any]  # what run.json holds: see `checkpoint.record_of`
Writer = Callable[[Path], None]  # it puts a model or an adapter in the folder given

FORMAT_VERSION = 1  # of run.json and of a checkpoint's state.json
_DRAFT = ".partial"
_LOCK = ".lock"

# The names in a finished model.
EXPORT = re.compile(
    r"adapter|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|chat_template\.jinja|tokenizer\.model"
    r"|(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json"
)
# All that a run writes, and so all that --overwrite_output_dir removes.
OURS = re.compile(
    r"(damaged-|undone-)?checkpoint-\d+|\.partial|tensorboard|run\.json|(metrics|samples)\.jsonl|curves\.png"
    rf"|reference-\w+|{EXPORT.pattern}"
)
# A folder with only these counts as empty. A job's own log may be there before the run is.
HARMLESS = re.compile(r"\.lock|\.partial|\.DS_Store|lost\+found|.*\.(log|out|err)")


@contextmanager
def claim(options: Options) -> Iterator[Options]:
    """Make the output folder ours for as long as the run lives. The options come back with its name."""
    named = os.path.expanduser(options.resume_from_checkpoint)
    if named.lower() in ("true", "latest", "newest"):  # other tools' words for what is the default here
        named = ""
    options = replace(options, resume_from_checkpoint=named)

    with ExitStack() as held:
        folder = ranks.on_first(lambda: locked_folder(options, held))
        sees_folder = ranks.gather((folder / _LOCK).exists())
        if not all(sees_folder):
            raise UserError(f"Not every node sees {folder}. Put --output_dir on a file system that they share.")
        options = _with_earlier_batch_size(options, folder)
        yield replace(options, output_dir=str(folder))


def _with_earlier_batch_size(options: Options, folder: Path) -> Options:
    """A size that is given per device depends on the rank count, and a resumed run may have other ranks."""
    named_state = {}
    if options.resume_from_checkpoint:
        named_state = read_json(Path(options.resume_from_checkpoint, "state.json"))
    earlier = earlier_run(folder, options) or named_state.get("run", {})
    before = earlier.get("options", {})

    factors = [getattr(options, name) for name in PER_DEVICE]
    factors_before = [before.get(name) for name in PER_DEVICE]
    if any(factors) and factors == factors_before:
        return replace(options, batch_size=options.batch_size or before["batch_size"])
    return options


def locked_folder(options: Options, held: ExitStack) -> Path:
    """On the first rank: check the folder, make it, and lock it until `held` closes."""
    folder = Path(options.output_dir or _default_folder()).expanduser()
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--output_dir {folder} is a file. Name a folder.")
    for name in _inputs_of(options):
        if _would_overwrite(folder, name):
            raise UserError(f"This run would write over {name}, which it reads. Choose another --output_dir.")
    if not options.overwrite_output_dir:
        _refuse_foreign_files(folder)

    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    _lock(folder, held)
    if is_new:
        held.callback(_remove_if_unused, folder)
    return folder


def _default_folder() -> Path:
    job = os.environ.get("SLURM_JOB_ID")
    if job:  # a requeued job keeps its id, and so resumes
        return Path("runs", f"job-{job}")

    # One process may start several runs in a second.
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    folder = Path("runs", name)
    number = 1
    while folder.exists():
        number += 1
        folder = Path("runs", f"{name}-{number}")
    return folder


def _inputs_of(options: Options) -> list[str]:
    """All that the run reads, and that may be a path."""
    adapter_config = read_json(Path(options.model, "adapter_config.json").expanduser())
    base_model = adapter_config.get("base_model_name_or_path")
    names = [options.model, base_model, options.tokenizer, options.chat_template, options.prompt_file]
    for source in options.data + options.eval_data:
        name, _ = corpus.split_repeat(source)
        names.append(name)
    if options.overwrite_output_dir:  # else the folder's own checkpoints are safe to start from
        names.append(options.resume_from_checkpoint)
    return [name for name in names if name]


def _would_overwrite(folder: Path, name: str) -> bool:
    """Whether `name` is the folder itself, or lies in it under a name that a run writes."""
    folder = folder.resolve()
    path = Path(name).expanduser().resolve()
    # A URL may be too long for a file's name, and then Path.exists would raise.
    if not os.path.exists(path) or not path.is_relative_to(folder):
        return False
    if path == folder:
        return True
    entry = path.relative_to(folder).parts[0]
    return OURS.fullmatch(entry) is not None


def _refuse_foreign_files(folder: Path) -> None:
    names = sorted(path.name for path in folder.glob("*"))
    others = [name for name in names if not HARMLESS.fullmatch(name)]
    if others and not read_run(folder):
        advice = "Choose another --output_dir, or add --overwrite_output_dir."
        raise UserError(f"{folder} holds files that are not from a plaintune run ({', '.join(others[:3])}). {advice}")


def _lock(folder: Path, held: ExitStack) -> None:
    """The kernel holds this lock, so it dies with the process. A soft one, a mere file, would outlive a kill."""
    # Made apart from the locking, so that a folder we may not write to is not taken for one that has no locks.
    (folder / _LOCK).open("a").close()
    lock = filelock.FileLock(folder / _LOCK, fallback_to_soft=False)
    try:
        held.enter_context(lock.acquire(timeout=0))
    except filelock.Timeout:
        raise UserError(f"Another run is writing to {folder}. Stop it, or choose another --output_dir.") from None
    except OSError:
        pass  # the file system has no locks, so the run does without


def _remove_if_unused(folder: Path) -> None:
    if os.listdir(folder) == [_LOCK]:
        shutil.rmtree(folder, ignore_errors=True)


# run.json


def read_run(folder: Path) -> Record:
    """Empty where there is no run.json, or where it is another program's."""
    path = folder / "run.json"
    record = read_json(path)
    if not isinstance(record.get("format_version"), int):
        return {}
    return known_version(record, path)


def known_version(record: Record, path: Path) -> Record:
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} has format {record['format_version']}, from a newer plaintune. Use that version.")
    return record


def earlier_run(folder: Path, options: FolderOptions) -> Record:
    """The record of the run to go on with. It is empty where the folder has nothing to lose."""
    if options.overwrite_output_dir:
        return {}
    record = read_run(folder)
    if not record or record.get("clearing"):
        return {}
    has_results = record.get("finished") or checkpoints(folder)
    return record if has_results else {}


def checkpoints(folder: Path, after: int = 0) -> list[Path]:
    """Those of the steps later than `after`, oldest first."""
    steps = []
    for path in folder.iterdir():
        match = re.fullmatch(r"checkpoint-([1-9]\d*)", path.name)
        if match:
            steps.append(int(match[1]))
    return [folder / f"checkpoint-{step}" for step in sorted(steps) if step > after]


def write_run(folder: Path, record: Record) -> None:
    draft = folder / _DRAFT
    remove(draft)
    write_json(draft, record)
    weights.sync(draft)
    move(draft, folder / "run.json")


# A run's first and last changes to the folder


def begin(folder: Path, record: Record, fresh: bool) -> None:
    """On the first rank, once the model has loaded: clear what an earlier run left, and write run.json."""
    if fresh or read_run(folder).get("clearing"):
        # After a kill in here, what is left must not pass for a run, nor for a model.
        write_run(folder, record | {"clearing": True})
        remove(folder / "config.json")
        for path in list(folder.iterdir()):
            if OURS.fullmatch(path.name) and path.name != "run.json":
                remove(path)
    write_run(folder, record)


def finish(folder: Path, record: Record, write_model: Writer) -> None:
    """Put the finished model in the folder. Every rank must call it."""
    with draft_in(folder) as draft:
        write_model(draft)
    if ranks.rank() > 0:
        return

    # config.json goes first and comes last, so the folder is no model unless it is a whole one.
    remove(folder / "config.json")
    for path in list(folder.iterdir()):
        if EXPORT.fullmatch(path.name):
            remove(path)
    for path in list(draft.iterdir()):
        if path.name != "config.json":
            move(path, folder / path.name)
    if (draft / "config.json").exists():  # an adapter that is not merged has none
        move(draft / "config.json", folder / "config.json")
    write_run(folder, record | {"finished": True})


# Drafts


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """A folder to write in, which no later run takes for a result. The caller moves what it holds into place."""
    draft = folder / _DRAFT

    def start_empty() -> None:
        remove(draft)
        draft.mkdir()

    def sync() -> None:
        # The logs are synced too, so that a checkpoint is never ahead of them.
        weights.sync(*draft.rglob("*"), draft, *folder.glob("*.jsonl"))

    try:
        ranks.on_first(start_empty)
        yield draft
        ranks.on_first(sync)
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise UserError(f"Cannot write to {folder}: {error}. {ranks.DISK_FULL}") from None


def move(source: Path, target: Path) -> None:
    """Rename it, over whatever is there, and wait until the disk has the new name."""
    if target.is_dir():
        remove(target)
    source.replace(target)
    weights.sync(target.parent)


def remove(path: Path) -> None:
    """A file, a link or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
