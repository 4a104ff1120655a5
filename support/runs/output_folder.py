"""The output folder: claiming it, what an earlier run left there, and its run.json."""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from support import UserError, ranks, read_json, write_json
from support.files import sync
from support.options import PER_DEVICE, FolderOptions, Options
from support.rows import corpus, sources
from support.runs import manifest

Record = dict[str, Any]  # what run.json holds: see `checkpoint.record_of`

FORMAT_VERSION = 2  # of run.json and of a checkpoint's state.json
_LOCK = ".lock"
_SAMPLE = re.compile(rb'\{"prompt": ".*", "stopped": (true|false)\}')  # a line that generate.py writes

# A folder with only these counts as empty. A job's own log may be there before the run is.
HARMLESS = re.compile(r"\.lock|\.written|\.partial(-[0-9a-f]{16})?|\.DS_Store|lost\+found|.*\.(log|out|err)")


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
        yield _with_earlier_batch_size(replace(options, output_dir=str(folder)))


def _with_earlier_batch_size(options: Options) -> Options:
    """A size that is given per device depends on the rank count, and a resumed run may have other ranks."""
    before = run_to_resume(options).get("options", {})
    factors = [getattr(options, name) for name in PER_DEVICE]
    factors_before = [before.get(name) for name in PER_DEVICE]
    if any(factors) and factors == factors_before:
        return replace(options, batch_size=options.batch_size or before["batch_size"])
    return options


def locked_folder(options: Options, held: ExitStack) -> Path:
    """On the first rank: check the folder, make it, and lock it until `held` closes."""
    folder = Path(options.output_dir or _default_folder()).expanduser()
    for name in _inputs_to_protect(options):
        if _would_overwrite(folder, name):
            raise UserError(f"This run would write over {name}, which it reads. Choose another --output_dir.")
    if not options.overwrite_output_dir and not _record_in(folder):
        _refuse_unless_empty(folder, "files that are not from a plaintune run")
    _hold(folder, held)
    return folder


@contextmanager
def claim_for_model(options: FolderOptions, inputs: list[Path]) -> Iterator[Path]:
    """For export.py, which writes only a model, from the first of `inputs`.

    The folder of the run that trained it will do, and the rest of that is left alone.
    """
    folder = Path(options.output_dir).expanduser()

    def check_and_hold() -> None:
        if folder.resolve() in [path.resolve() for path in inputs]:
            raise UserError(f"The export would write over {folder}, which it reads. Choose another --output_dir.")
        is_run = bool(_record_in(folder))
        if is_run and not inputs[0].resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{folder} holds a run whose logs are not of {inputs[0]}. Choose another --output_dir.")
        has_model = (folder / "config.json").exists()
        if is_run and has_model and not options.overwrite_output_dir:
            advice = "Choose another --output_dir, or add --overwrite_output_dir to replace only that model."
            raise UserError(f"{folder} holds a run and its finished model. {advice}")
        if not options.overwrite_output_dir and (has_model or not manifest.is_output(folder)):
            _refuse_unless_empty(folder, "files already")
        _hold(folder, held)
        manifest.remove_drafts(folder)

    with ExitStack() as held:
        ranks.on_first(check_and_hold)
        yield folder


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


def inputs_of(options: Options) -> list[str]:
    """All that a run reads, and that may be a path. A folder or a glob of data comes with the files in it."""
    adapter_config = read_json(Path(options.model, "adapter_config.json").expanduser())
    base_model = adapter_config.get("base_model_name_or_path")
    names = [options.model, base_model, options.tokenizer, options.chat_template, options.config]

    given = [corpus.split_repeat(source).name for source in options.data + options.eval_data + options.dataset_name]
    for source in filter(None, [*given, options.prompt_file]):
        names += [source.removeprefix("file://"), *sources.local_files(source)]
    return [name for name in names if name]


def _inputs_to_protect(options: Options) -> list[str]:
    if options.overwrite_output_dir:  # else the folder's own checkpoints are safe to start from
        return [*inputs_of(options), *filter(None, [options.resume_from_checkpoint])]
    if Path(options.config).name in ("run.json", "state.json"):  # a run may be resumed by its own record
        options = replace(options, config="")
    return inputs_of(options)


def _would_overwrite(folder: Path, name: str) -> bool:
    """Whether `name` is the folder itself, or lies in it under a name that a run writes."""
    folder = folder.resolve()
    given = Path(name).expanduser()
    if not os.path.exists(given):  # a URL may be too long for a file's name, and then Path.exists would raise
        return False

    # A link is lost with its own name, and also with the file that it leads to.
    for path in (given.resolve(), given.parent.resolve() / given.name):
        if path.is_relative_to(folder):
            inside = path.relative_to(folder).as_posix()
            is_model = re.fullmatch(rf"\.|({manifest.MODEL_FOLDERS})(/best)?", inside)
            if is_model or manifest.NAMES.fullmatch(inside):
                return True
    return False


def refuse_as_dump(path: Path, options: Options) -> None:
    """A dump must not take the place of an input, nor become one at the next start."""
    inputs = [Path(name).expanduser() for name in inputs_of(options)]
    if path.exists() and any(os.path.exists(one) and path.samefile(one) for one in inputs):
        raise UserError(f"--dump would overwrite {path}, which this run reads. Name another file.")
    for given in options.data + options.eval_data + options.dataset_name:
        source = corpus.split_repeat(given).name
        if sources.would_read(source, path):
            raise UserError(f"--dump {path} would be read as part of {source} next time. Put it elsewhere.")


def refuse_as_samples(path: Path, options: Options) -> None:
    """generate.py's --output_file may take the place only of an earlier one."""
    if path.is_dir() or not path.parent.is_dir():
        raise UserError(f"--output_file {path} should be a file in a folder that exists.")
    if not path.is_file() or not path.stat().st_size:
        return
    with path.open("rb") as file:
        is_earlier = _SAMPLE.fullmatch(file.readline().strip())
    inputs = [Path(name).expanduser() for name in inputs_of(options)]
    if not is_earlier or any(os.path.exists(one) and path.samefile(one) for one in inputs):
        what = "this command reads" if is_earlier else "is not an earlier output of generate.py"
        raise UserError(f"--output_file would overwrite {path}, which {what}. Name another file.")


def _refuse_unless_empty(folder: Path, what: str) -> None:
    names = sorted(path.name for path in folder.glob("*"))
    others = [name for name in names if not HARMLESS.fullmatch(name)]
    if others:
        advice = "Choose another --output_dir, or add --overwrite_output_dir."
        raise UserError(f"{folder} holds {what} ({', '.join(others[:3])}). {advice}")


def _hold(folder: Path, held: ExitStack) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--output_dir {folder} is a file. Name a folder.")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    _lock(folder, held)
    if is_new:
        held.callback(_remove_if_unused, folder)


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


# What an earlier run left


def known_version(record: Record, path: Path) -> Record:
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} has format {record['format_version']}, from a newer plaintune. Use that version.")
    return record


def _record_in(folder: Path) -> Record:
    """run.json, or where that is lost or damaged, the copy of it in the newest checkpoint."""
    if not folder.is_dir():
        return {}
    record = _json_or_nothing(folder / "run.json")
    for path in reversed(checkpoints(folder)):
        if not isinstance(record.get("format_version"), int):
            record = _json_or_nothing(path / "state.json").get("run", {})
    if not isinstance(record.get("format_version"), int):
        return {}
    return known_version(record, folder / "run.json")


def _json_or_nothing(path: Path) -> dict[str, Any]:
    with suppress(UserError):
        return read_json(path)
    return {}


def earlier_run(folder: Path, options: FolderOptions) -> Record:
    """The record of the run to go on with. It is empty where the folder has nothing to lose."""
    if options.overwrite_output_dir:
        return {}
    record = _record_in(folder)
    if not record or record.get("clearing"):
        return {}
    has_results = record.get("finished") or checkpoints(folder) or _has_model(folder)
    return record if has_results else {}


def _has_model(folder: Path) -> bool:
    """A whole one of ours, though its run may have failed after writing it."""
    config = re.compile(r"((adapter|best-\d+)/)?(adapter_)?config\.json")
    return any(config.fullmatch(name) and (folder / name).exists() for name in manifest.listed(folder))


def run_to_resume(options: FolderOptions) -> Record:
    """The record of the folder's own run, or else of the one that --resume_from_checkpoint names; or nothing."""
    earlier = earlier_run(Path(options.output_dir), options)
    if earlier or not options.resume_from_checkpoint:
        return earlier
    return read_json(Path(options.resume_from_checkpoint, "state.json")).get("run", {})


def checkpoints(folder: Path, after: int = 0) -> list[Path]:
    """Those of the steps later than `after`, oldest first. A folder of the user's may have such a name too."""
    ours = {name.partition("/")[0] for name in manifest.listed(folder)}
    steps = []
    for path in folder.iterdir():
        match = re.fullmatch(r"checkpoint-([1-9]\d*)", path.name)
        if match and (path.name in ours or (path / "state.json").exists()):
            steps.append(int(match[1]))
    return [folder / f"checkpoint-{step}" for step in sorted(steps) if step > after]


# run.json


def write_run(folder: Path, record: Record) -> None:
    draft = manifest.new_draft(folder)
    write_json(draft, record)
    sync(draft)
    manifest.put(folder, draft, "run.json")


def begin(folder: Path, record: Record, fresh: bool) -> None:
    """On the first rank, once the model has loaded: clear what an earlier run left, and write run.json."""
    manifest.remove_drafts(folder)
    manifest.renew(folder)  # and a folder of format 1 gets its list
    if fresh or _record_in(folder).get("clearing"):
        # After a kill in here, what is left must not pass for a run, nor for a model.
        write_run(folder, record | {"clearing": True})
        manifest.discard_all(folder, r"(?!run\.json$).*")
        for path in checkpoints(folder):  # someone copied it in, and a resume would take it for this run's
            manifest.set_aside(folder, path.name)
    elif not _has_model(folder):
        manifest.discard_all(folder, f"adapter|{manifest.MODEL_FILES}")  # an export that was cut short
    write_run(folder, record)
