"""The output folder: claiming it, saving to it so that a kill loses nothing, and finding where to resume."""

import json
import os
import re
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor

from support import VERSION, UserError, log, ranks, read_json, weights, write_json
from support.options import BATCH, RECIPE, Options

FORMAT_VERSION = 1  # of run.json and of a checkpoint's state.json
OURS = re.compile(  # all that a run writes, and so all that --overwrite_output_dir removes
    r"(damaged-)?checkpoint-\d+|\.partial|adapter|tensorboard|(run|config|generation_config|tokenizer|tokenizer_config)\.json"
    r"|(metrics|samples)\.jsonl|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|reference-\w+\.safetensors"
    r"|chat_template\.jinja|curves\.png|special_tokens_map\.json|added_tokens\.json"
)
HARMLESS = re.compile(r"\.lock|\.partial|\.DS_Store|.*\.(log|out|err)")  # a job's own log may come first


@contextmanager
def claim(options: Options) -> Iterator[Options]:
    """Make the output folder ours for as long as the run lives. The options come back with its name."""
    with ExitStack() as held:
        folder = ranks.on_first(lambda: locked_folder(options, held))
        if not all(ranks.gather(folder.is_dir())):
            raise UserError(f"Not every node sees {folder}. Put --output_dir on a file system that they share.")
        before = {} if options.overwrite_output_dir else read_run(folder).get("options", {})
        parts = BATCH[2:]  # these count per rank, and a resumed run may have other ranks
        if any(getattr(options, name) for name in parts) and all(before.get(n) == getattr(options, n) for n in parts):
            options = replace(options, batch_size=options.batch_size or before["batch_size"])
        yield replace(options, output_dir=str(folder))


def locked_folder(options: Options, held: ExitStack) -> Path:
    job = os.environ.get("SLURM_JOB_ID")  # a requeued job keeps its id, and so resumes
    name = f"job-{job}" if job else f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    folder = Path(options.output_dir or Path("runs", name)).expanduser()
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--output_dir {folder} is a file. Name a folder.")
    for name in (options.model, options.tokenizer, options.resume_from_checkpoint * options.overwrite_output_dir):
        source = Path(name).expanduser().resolve()
        if name and source.exists() and source.is_relative_to(folder.resolve()):
            top = source.relative_to(folder.resolve()).parts[:1]
            if not top or OURS.fullmatch(top[0]):
                raise UserError(f"This run would write over {name}, which it reads. Choose another --output_dir.")
    others = sorted(path.name for path in folder.glob("*") if not HARMLESS.fullmatch(path.name))
    if others and not options.overwrite_output_dir and not read_run(folder):
        advice = "Choose another --output_dir, or add --overwrite_output_dir."
        raise UserError(f"{folder} holds files that are not from a plaintune run ({', '.join(others[:3])}). {advice}")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with suppress(NotImplementedError):  # the file system has no locks
            held.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
    except filelock.Timeout:
        raise UserError(f"Another run is writing to {folder} now. Stop it, or choose another --output_dir.") from None
    held.callback(lambda: [path.name for path in folder.iterdir()] == [".lock"] and shutil.rmtree(folder))
    return folder


def read_run(folder: Path) -> dict[str, Any]:
    run = read_json(folder / "run.json")
    return versioned(run, folder / "run.json") if "format_version" in run else {}


def versioned(record: dict[str, Any], path: Path) -> dict[str, Any]:
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} has format {record['format_version']}, from a newer plaintune. Use that version.")
    return record


def record_of(options: Options, data: str, model: str) -> dict[str, Any]:
    """What run.json holds. `data` and `model` are fingerprints."""
    versions = {name: metadata.version(name) for name in ("torch", "tokenizers", "numpy", "safetensors")}
    record = {"format_version": FORMAT_VERSION, "id": os.urandom(8).hex(), "finished": False, "ranks": ranks.size()}
    record |= {"versions": {"plaintune": VERSION} | versions, "data_fingerprint": data, "model_fingerprint": model}
    return ranks.gather(json.loads(json.dumps(record | {"options": asdict(options)})))[0]


def require_same(old: dict[str, Any], new: dict[str, Any], where: Path) -> None:
    was, now = json.loads(json.dumps(asdict(Options()))) | old["options"], new["options"]
    changed = [name for name in now if was[name] != now[name]]
    found = [
        f"--{name} was {was[name]} and is now {now[name]}"
        for name in changed
        if name in RECIPE and name not in BATCH[2:]
    ]
    if old["data_fingerprint"] != new["data_fingerprint"]:
        names = list(now)[: list(now).index("objective")]
        causes = ", ".join(f"--{name} changed" for name in changed if name in names) or "its files changed"
        found.append(f"the training data's tokens differ ({causes})")
    if old["model_fingerprint"] != new["model_fingerprint"]:
        found.append("the starting model differs (--model, or its added tokens)")
    if found:
        advice = "Restore that, choose another --output_dir, or add --overwrite_output_dir to start again."
        raise UserError(f"{where} holds another run: {'; '.join(found)}. {advice}")


def checkpoints(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.split("-")[1]))


def find(record: dict[str, Any], options: Options) -> tuple[dict[str, Any], Path | None]:
    """The run's record, with the id and the state that the folder has for it, and the checkpoint to resume from."""
    folder, named = Path(options.output_dir), options.resume_from_checkpoint
    named = "" if named.lower() in ("true", "latest", "newest") else named
    old = {} if options.overwrite_output_dir else read_run(folder)
    own = checkpoints(folder) if old else []
    if old and (own or old["finished"]):  # else the folder has nothing to lose
        require_same(old, record, folder)
        record = record | {"id": old["id"], "finished": old["finished"]}
    if record["finished"]:
        return record, None
    if named and not (own and old["options"]["resume_from_checkpoint"] == named):  # a rerun goes on from its own
        if fault := damage(Path(named)):
            raise UserError(f"Cannot resume from {named}: {fault}.")
        require_same(read_json(Path(named) / "state.json")["run"], record, Path(named))
        return record, Path(named)
    for path in reversed(own):
        if not (fault := damage(path)):
            return record, path
        log.warn(f"{path} is damaged ({fault}). It is set aside, and the run goes on from what came before it.")
        ranks.on_first(lambda: move(path, folder / f"damaged-{path.name}"))  # noqa: B023
    return record, None


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while data := file.read(1 << 22):
            value = zlib.crc32(data, value)
    return value


def checksums(folder: Path, names: list[str]) -> dict[str, int]:
    """The ranks share the reading. A file that is absent is left out."""
    mine = {name: checksum(folder / name) for name in names[ranks.rank() :: ranks.size()] if (folder / name).is_file()}
    return {name: value for part in ranks.gather(mine) for name, value in part.items()}


def seal(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state | {"seal": 0}, sort_keys=True).encode())


def damage(path: Path) -> str:
    state = {}
    with suppress(UserError):
        state = read_json(path / "state.json")
    if state.get("seal") != seal(state):
        return "state.json is missing or altered"
    found = checksums(path, list(versioned(state, path)["files"]))
    return next(
        (f"{name} is missing or altered" for name, value in state["files"].items() if found.get(name) != value), ""
    )


def begin(folder: Path, record: dict[str, Any], fresh: bool) -> None:
    """On the first rank, once the model has loaded: clear what an earlier run left, and write run.json."""
    if fresh:
        for path in sorted(folder.iterdir(), key=lambda path: path.name != "config.json"):
            if OURS.fullmatch(path.name) and path.name != "run.json":
                remove(path)
    write_run(folder, record)


def write_run(folder: Path, record: dict[str, Any]) -> None:
    remove(folder / ".partial")
    write_json(folder / ".partial", record)
    weights.sync(folder / ".partial")
    move(folder / ".partial", folder / "run.json")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def move(source: Path, target: Path) -> None:
    if target.is_dir():
        remove(target)
    source.replace(target)
    weights.sync(target.parent)


@contextmanager
def aside(folder: Path) -> Iterator[Path]:
    """A folder to write in, which no later run takes for a result. The caller moves what it holds into place."""
    draft = folder / ".partial"
    try:
        ranks.on_first(lambda: remove(draft) or draft.mkdir())  # type: ignore[func-returns-value]
        yield draft
        ranks.on_first(lambda: [weights.sync(path) for path in (*draft.rglob("*"), draft)])
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        advice = (
            "Earlier checkpoints are whole. Free some space or lower --save_total_limit, and run the command again."
        )
        raise UserError(f"Cannot write to {folder}: {error}. {advice}") from None


def save(
    folder: Path, state: dict[str, Any], moments: dict[str, Tensor], write_model: Callable[[Path], None], limit: int
) -> None:
    with aside(folder) as draft:
        write_model(draft)
        weights.write(draft, "optimizer", moments, torch.float32)
        names = ranks.on_first(lambda: sorted(path.name for path in draft.iterdir()))
        state = {"format_version": FORMAT_VERSION, "files": checksums(draft, names)} | state
        ranks.on_first(lambda: write_json(draft / "state.json", state | {"seal": seal(state)}))
    if ranks.rank() == 0:
        move(draft, new := folder / f"checkpoint-{state['progress']['step']}")
        earlier = checkpoints(folder)
        for old in earlier[: earlier.index(new) + 1][:-limit] if limit else []:
            move(old, draft)  # so that no checkpoint is ever half removed
            remove(draft)


def optimizer_tensors(optimizer: torch.optim.Optimizer, parameters: dict[str, Any]) -> dict[str, Tensor]:
    """By parameter name, so that any number of ranks can read them back."""
    states = {name: optimizer.state.get(parameter, {}) for name, parameter in parameters.items()}
    return {f"{name}.{key}": value for name, state in states.items() for key, value in state.items()}


def restore(path: Path, optimizer: torch.optim.Optimizer, parameters: dict[str, Any], scaler: Any) -> log.Progress:
    state = read_json(path / "state.json")
    for key, stored in weights.index(path, "optimizer").items():
        name, _, part = key.rpartition(".")
        value = (
            torch.empty_like(parameters[name]) if stored.shape else stored.read().to(parameters[name].device, copy=True)
        )
        if stored.shape:
            weights.fill(value, stored.read)
        optimizer.state[parameters[name]][part] = value
    if state["scaler"]:
        scaler.load_state_dict(state["scaler"])
    return log.Progress(**state["progress"])


def finish(folder: Path, record: dict[str, Any], write_model: Callable[[Path], None]) -> None:
    """config.json comes last, so the folder is no model until it is a whole one."""
    with aside(folder) as draft:
        write_model(draft)
    if ranks.rank() == 0:
        for stale in [folder / "config.json", *filter(lambda path: OURS.fullmatch(path.name), folder.glob("model*"))]:
            remove(stale)
        for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):
            move(path, folder / path.name)
        write_run(folder, record | {"finished": True})


def kept_reference(folder: Path, key: str, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """The reference log-probabilities that the folder has for `key`. A file's name ends with its checksum."""

    def whole_file() -> Path | None:
        files = folder.glob(f"reference-{key}_*.safetensors")
        return next((path for path in files if path.stem.endswith(f"_{checksum(path)}")), None)

    if path := ranks.on_first(whole_file):
        return {name: stored.read().clone() for name, stored in weights.contents(path).items()}
    tensors = compute()
    with aside(folder) as draft:
        ranks.on_first(lambda: weights.save(tensors, draft / "new"))
    ranks.on_first(lambda: move(draft / "new", folder / f"reference-{key}_{checksum(draft / 'new')}.safetensors"))
    return tensors
