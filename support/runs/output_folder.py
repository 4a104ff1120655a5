"""The output folder: locking it, finding what an earlier run left there, and writing in it safely."""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from support import UserError, files, ranks, read_json, write_json
from support.options import PER_DEVICE, Options
from support.rows import sources
from support.runs import manifest

Record = dict[str, Any]  # what run.json holds: see `checkpoint.record_of`
Writer = Callable[[Path], list[str] | None]  # it fills a folder, and returns the files that all the ranks were to write

# Format 2 lacks the checksums of the export, the starting weights, the data files and the rewards. Format 1 also lacks
# the manifest, source.json, best/ and the code's hash. Every version must resume the stopped runs in tests/stored/.
FORMAT_VERSION = 3  # of run.json and of a checkpoint's state.json
_LOCK = ".lock"

# A folder with only these counts as empty. A job's own log may be there before the run is.
_HARMLESS = re.compile(rf"\.lock|\.written|{files.TEMPORARY.pattern}|\.DS_Store|lost\+found|.*\.(log|out|err)")

# A loader would take these for part of the model beside them, whoever wrote them.
_OTHER_TEMPLATES = r"chat_template\.json|additional_chat_templates"
_READ_WITH_A_MODEL = re.compile(rf"{manifest.MODEL_FILES}|{manifest.ADAPTER_FILES}|{_OTHER_TEMPLATES}")


# Claiming it


@contextmanager
def claim(options: Options) -> Iterator[Options]:
    """Check the output folder, and lock it for as long as the run lives. Yield the options with its name."""
    folder = ranks.on_first(lambda: Path(options.output_dir or _default_folder()).expanduser())
    named = os.path.expanduser(options.resume_from_checkpoint)
    if named.lower() in ("true", "latest", "newest"):  # other tools' words for what is the default here
        named = ""
    options = replace(options, output_dir=str(folder), resume_from_checkpoint=named)

    ranks.on_first(lambda: _check(folder, options))
    with locked(folder):
        # A batch size that is given per device depends on the rank count, and a resumed run may have other ranks.
        before = run_to_resume(options).get("options", {})
        factors = [getattr(options, name) for name in PER_DEVICE]
        if any(factors) and factors == [before.get(name) for name in PER_DEVICE]:
            options = replace(options, batch_size=options.batch_size or before["batch_size"])

        # To leave these out of a resume must not delete what the run has kept.
        own = earlier_run(options).get("options", {})
        if options.save_total_limit is None:
            options = replace(options, save_total_limit=own.get("save_total_limit", 2))
        kept = {*own.get("keep_checkpoints", ()), *options.keep_checkpoints}
        yield replace(options, keep_checkpoints=tuple(sorted(kept, key=int)))


def _default_folder() -> str:
    if "SLURM_JOB_ID" in os.environ:  # a requeued job keeps its id, and so resumes
        return f"runs/job-{os.environ['SLURM_JOB_ID']}"
    return f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def _check(folder: Path, options: Options) -> None:
    # A run may start from its own checkpoints and its own record, unless it is about to remove them.
    inputs = inputs_of(options)
    if options.overwrite_output_dir:
        inputs += filter(None, [options.resume_from_checkpoint])
    elif Path(options.config).name in ("run.json", "state.json"):
        inputs.remove(options.config)

    outputs = [folder] if folder.is_dir() else []
    for path in folder.glob("*"):
        if re.fullmatch(manifest.ENTRIES, path.name):
            outputs += [path, *path.rglob("*")]
    files.refuse_to_overwrite("--output_dir", outputs, inputs)

    if not options.overwrite_output_dir and not record_in(folder):
        require_empty(folder, "files that are not from a plaintune run")


def inputs_of(options: Options) -> list[str]:
    """Return all that a run reads, and that may be a path. A folder or a glob of data comes with the files in it."""
    of_a_script = [getattr(options, name) for name in options.table().keys() - Options.table().keys()]
    models = [options.model, *options.reward, *(value for value in of_a_script if isinstance(value, str))]
    names = [*models, options.tokenizer, options.chat_template, options.config]
    for folder in filter(os.path.isdir, map(os.path.expanduser, models)):
        names.append(read_json(Path(folder, "adapter_config.json")).get("base_model_name_or_path", ""))

    given = [sources.split_repeat(source).name for source in options.data + options.eval_data + options.dataset_name]
    for source in filter(None, [*given, options.prompt_file]):
        names += [source.removeprefix("file://"), *sources.local_files(source)]
    return [name for name in names if name]


def require_empty(folder: Path, what: str) -> None:
    others = sorted(path.name for path in folder.glob("*") if not _HARMLESS.fullmatch(path.name))
    if others:
        advice = "Choose another --output_dir, or add --overwrite_output_dir."
        raise UserError(f"{folder} holds {what} ({', '.join(others[:3])}). {advice}")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder if need be, and keep other runs out of it. Every rank must call it."""

    def refuse() -> None:
        raise UserError(f"Another run is writing to {folder}. Stop it, or choose another --output_dir.")

    def remove_if_unused() -> None:
        if set(os.listdir(folder)) <= {_LOCK, manifest.MANIFEST}:
            shutil.rmtree(folder, ignore_errors=True)

    def lock() -> None:
        if folder.is_file():
            raise UserError(f"--output_dir {folder} is a file. Name a folder.")
        is_new = not folder.exists()
        held.enter_context(files.locked(folder / _LOCK, refuse))
        if is_new:
            held.callback(remove_if_unused)

    with ExitStack() as held:
        ranks.on_first(lock)
        if not all(ranks.gather((folder / _LOCK).exists())):
            raise UserError(f"Not every node sees {folder}. Put --output_dir on a file system that they share.")
        yield


# What an earlier run left


def require_known_format(record: Record, path: Path) -> None:
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} has format {record['format_version']}, from a newer plaintune. Use that version.")


def record_in(folder: Path) -> Record:
    """Return run.json or, where that is lost or damaged, the newest checkpoint's copy of it. It may be empty."""
    record = manifest.read_record(folder / "run.json")
    for path in reversed(checkpoints(folder)):
        record = record or manifest.read_record(path / "state.json").get("run", {})
    if record:
        require_known_format(record, folder / "run.json")
    return record


def earlier_run(options: Options) -> Record:
    """Return the record of the run to go on with. It is empty where the output folder has nothing to lose."""
    folder = Path(options.output_dir)
    record = {} if options.overwrite_output_dir else record_in(folder)
    return record if record.get("finished") or checkpoints(folder) or models_in(folder) else {}


def run_to_resume(options: Options) -> Record:
    """Return the record of the folder's own run, or else of the one that --resume_from_checkpoint names."""
    earlier = earlier_run(options)
    if earlier or not options.resume_from_checkpoint:
        return earlier
    return manifest.read_record(Path(options.resume_from_checkpoint, "state.json")).get("run", {})


def models_in(folder: Path) -> list[Path]:
    """Return the folders of the complete models that a run wrote here: its export, its adapter and its best."""
    configs = manifest.matching(folder, r"((adapter|best-\d+)/)?(adapter_)?config\.json")
    return sorted((folder / name).parent for name in configs)


def checkpoints(folder: Path, after: int = 0) -> list[Path]:
    """Return the checkpoints of the steps later than `after`, oldest first. A user's folder may have such a name."""
    ours = {name.partition("/")[0] for name in manifest.listed(folder)}
    steps = []
    for path in folder.glob("checkpoint-*"):
        match = re.fullmatch(r"checkpoint-([1-9]\d*)", path.name)
        if match and (path.name in ours or (path / "state.json").exists()):
            steps.append(int(match[1]))
    return [folder / f"checkpoint-{step}" for step in sorted(steps) if step > after]


# Writing in it


def write_run(folder: Path, record: Record) -> None:
    manifest.claim(folder, "run.json")
    with files.atomic_write(folder / "run.json") as temporary:
        write_json(temporary, record)


def begin(folder: Path, record: Record, steps: int) -> None:
    """Put aside what another run left, and write run.json. The first rank calls it, once the model has loaded."""
    manifest.tidy(folder)
    if record["options"]["overwrite_output_dir"]:
        _overwrite(folder, steps)
    if record_in(folder).get("id") != record["id"]:  # it left no weights, but it may have been an evaluation
        manifest.set_aside(folder, *manifest.matching(folder, manifest.LOGS))
        manifest.tidy(folder)
    write_run(folder, record)


def _overwrite(folder: Path, steps: int) -> None:
    """Make room for a new run of so many steps. Nothing is deleted until that run has a model.

    The earlier export stays where it is until then. The rest moves into overwritten/, where no resume looks.
    """
    if not steps:
        if checkpoints(folder) or models_in(folder):
            problem = f"This run only evaluates, so it has no model to put in the place of the one in {folder}"
            raise UserError(f"{problem}. Choose another --output_dir.")
        return

    manifest.retire(folder, rf"(?!({manifest.EXPORT}|{manifest.RETIRED}/.*)$).*")
    # Someone has copied these in, and a resume would take them for this run's.
    manifest.set_aside(folder, *(path.name for path in checkpoints(folder)))


def finish(folder: Path, record: Record) -> None:
    """Remove the run that this one has overwritten, and record the export's checksums. Every rank must call it."""
    stale = manifest.RETIRED if record["options"]["lora_rank"] else f"{manifest.RETIRED}|adapter"
    ranks.on_first(lambda: manifest.discard_all(folder, stale))
    exported = checksums(folder, ranks.on_first(lambda: manifest.matching(folder, manifest.EXPORT)))
    ranks.on_first(lambda: write_run(folder, record | {"finished": True, "exported": exported}))


def checksums(folder: Path, names: list[str]) -> dict[str, int]:
    """Return the checksum of each of these files that is there. Every rank must call it, to share the reading."""
    share = names[ranks.rank() :: ranks.size()]
    mine = {name: files.checksum(folder / name) for name in share if (folder / name).is_file()}
    return {name: value for part in ranks.gather(mine) for name, value in part.items()}


def write_together(folder: Path, write: Writer, name: str = "") -> None:
    """Have all ranks write in a temporary folder. Once that is complete and on the disk, rename it to `name`.

    With no name, it holds a model, whose files go into `folder` itself. Every rank must call it.
    """

    def move_in(planned: list[str]) -> None:
        require_seen(folder, [file for file in planned if not (temporary / file).is_file()])
        # The logs are synced too, so that a checkpoint is never ahead of them.
        files.sync(*temporary.rglob("*"), temporary, *folder.glob("*.jsonl"))
        if name in ("", "adapter"):  # the model that is there, or that was merged from the last adapter, is stale now
            manifest.retire(folder, manifest.EXPORT if name else manifest.MODEL_FILES)
        if name:
            manifest.put(folder, temporary, name)
        else:
            _move_model(temporary, folder)

    temporary = ranks.on_first(lambda: files.temporary_path(folder))
    try:
        ranks.on_first(temporary.mkdir)
        planned = write(temporary) or []
        ranks.on_first(lambda: move_in(planned))
    except OSError as error:
        shutil.rmtree(temporary, ignore_errors=True)
        raise UserError(f"Cannot write to {folder}: {error}. {ranks.DISK_FULL}") from None


def require_seen(folder: Path, missing: list[str]) -> None:
    """Stop if one rank cannot find the files that another has just written."""
    if missing:
        advice = "Do all nodes share that file system? Earlier checkpoints are whole."
        raise UserError(f"{missing[0]} was written in {folder}, but is not there. {advice}")


def _move_model(temporary: Path, folder: Path) -> None:
    # config.json leaves first and arrives last, so the folder never loads as a model unless it is a complete one.
    others = filter(_READ_WITH_A_MODEL.fullmatch, os.listdir(folder))
    manifest.set_aside(folder, *sorted(others, key=manifest.is_key_file, reverse=True))
    for name in sorted(os.listdir(temporary), key=manifest.is_key_file):
        manifest.put(folder, temporary / name, name)
    temporary.rmdir()
    manifest.discard_all(folder, manifest.RETIRED)
