"""The output folder: claiming it, saving to it so that a kill loses nothing, and finding where to resume."""

import fcntl
import json
import os
import re
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from hashlib import sha256
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from support import VERSION, UserError, corpus, log, ranks, read_json, weights, write_json
from support.options import PER_DEVICE, RECIPE, DataOptions, ModelOptions, Options, TokenOptions
from support.weights import Tensors

Writer = Callable[[Path], None]  # it puts a model or an adapter in the folder given
FORMAT_VERSION = 1  # of run.json and of a checkpoint's state.json
EXPORT = re.compile(
    r"adapter|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|chat_template\.jinja|tokenizer\.model"
    r"|(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json"
)
OURS = re.compile(  # all that a run writes, and so all that --overwrite_output_dir removes
    r"(damaged-|undone-)?checkpoint-\d+|\.partial|tensorboard|run\.json|(metrics|samples)\.jsonl|curves\.png"
    rf"|reference-\w+|{EXPORT.pattern}"
)
BOOKKEEPING = {"transformers_version", "_name_or_path", "use_cache", "dtype", "torch_dtype"}
HARMLESS = re.compile(r"\.lock|\.partial|\.DS_Store|lost\+found|.*\.(log|out|err)")  # a job's own log may come first


@contextmanager
def claim(options: Options) -> Iterator[Options]:
    """Make the output folder ours for as long as the run lives. The options come back with its name."""
    named = os.path.expanduser(options.resume_from_checkpoint)
    options = replace(options, resume_from_checkpoint="" if named.lower() in ("true", "latest", "newest") else named)
    with ExitStack() as held:
        folder = ranks.on_first(lambda: locked_folder(options, held))
        if not all(ranks.gather((folder / ".lock").exists())):
            raise UserError(f"Not every node sees {folder}. Put --output_dir on a file system that they share.")
        state = read_json(Path(named, "state.json")) if options.resume_from_checkpoint else {}
        before = (earlier_run(folder, options) or state.get("run", {})).get("options", {})
        parts = {name: getattr(options, name) for name in PER_DEVICE}  # a resumed run may have other ranks
        if any(parts.values()) and all(before.get(name) == value for name, value in parts.items()):
            options = replace(options, batch_size=options.batch_size or before["batch_size"])
        yield replace(options, output_dir=str(folder))


def locked_folder(options: Options, held: ExitStack) -> Path:
    job = os.environ.get("SLURM_JOB_ID")  # a requeued job keeps its id, and so resumes
    name = f"job-{job}" if job else f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    folder = Path(options.output_dir or Path("runs", name)).expanduser()
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--output_dir {folder} is a file. Name a folder.")
    base = read_json(Path(options.model, "adapter_config.json").expanduser()).get("base_model_name_or_path")
    inputs = [options.model, base, options.tokenizer, options.chat_template, options.prompt_file]
    inputs += [corpus.split_repeat(name)[0] for name in options.data + options.eval_data]
    for name in filter(None, [*inputs, options.resume_from_checkpoint if options.overwrite_output_dir else ""]):
        source = Path(name).expanduser().resolve()
        if os.path.exists(source) and source.is_relative_to(folder.resolve()):
            top = source.relative_to(folder.resolve()).parts[:1]
            if not top or OURS.fullmatch(top[0]):
                raise UserError(f"This run would write over {name}, which it reads. Choose another --output_dir.")
    others = sorted(path.name for path in folder.glob("*") if not HARMLESS.fullmatch(path.name))
    if others and not options.overwrite_output_dir and not read_run(folder):
        advice = "Choose another --output_dir, or add --overwrite_output_dir."
        raise UserError(f"{folder} holds files that are not from a plaintune run ({', '.join(others[:3])}). {advice}")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = held.enter_context((folder / ".lock").open("a"))
    with suppress(OSError):  # the file system has no locks; a file that stood in for one would outlive a kill
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another run is writing to {folder}. Stop it, or choose another --output_dir.") from None
    held.callback(lambda: shutil.rmtree(folder, True) if is_new and os.listdir(folder) == [".lock"] else None)
    return folder


def read_run(folder: Path) -> dict[str, Any]:
    run = read_json(folder / "run.json")
    return known_version(run, folder / "run.json") if isinstance(run.get("format_version"), int) else {}


def earlier_run(folder: Path, options: Options) -> dict[str, Any]:
    """The record of the run to go on with. It is empty where the folder has nothing to lose."""
    run = {} if options.overwrite_output_dir else read_run(folder)
    return run if run and not run.get("clearing") and (run.get("finished") or checkpoints(folder)) else {}


def known_version(record: dict[str, Any], path: Path) -> dict[str, Any]:
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} has format {record['format_version']}, from a newer plaintune. Use that version.")
    return record


def record_of(options: Options, data: str, model: str, config: dict[str, Any]) -> dict[str, Any]:
    """What run.json holds. `data` and `model` are fingerprints."""
    versions = {name: metadata.version(name) for name in ("torch", "tokenizers", "numpy", "safetensors")}
    record = {"format_version": FORMAT_VERSION, "id": os.urandom(8).hex(), "finished": False, "ranks": ranks.size()}
    record |= {"versions": {"plaintune": VERSION} | versions, "data_fingerprint": data, "model_fingerprint": model}
    return ranks.gather(json.loads(json.dumps(record | {"model_config": config, "options": asdict(options)})))[0]


def require_same(old: dict[str, Any], new: dict[str, Any], where: Path) -> None:
    was, now = json.loads(json.dumps(asdict(Options()))) | old["options"], new["options"]
    changed = [name for name in now if was[name] != now[name]]
    found = [f"--{name} was {was[name]} and is now {now[name]}" for name in changed if name in RECIPE]
    if old["data_fingerprint"] != new["data_fingerprint"]:
        deciding = asdict(ModelOptions()) | asdict(TokenOptions()) | asdict(DataOptions())
        causes = ", ".join(f"--{name} changed" for name in changed if name in deciding and name != "cache_dir")
        found.append(f"the training data's tokens differ ({causes or 'its files changed'})")
    if old["model_fingerprint"] != new["model_fingerprint"]:
        found.append("the starting model differs (--model, or its added tokens)")
    configs = old["model_config"], new["model_config"]
    if keys := sorted(k for k in {*configs[0], *configs[1]} - BOOKKEEPING if configs[0].get(k) != configs[1].get(k)):
        found.append(f"the model's config.json differs in {', '.join(keys[:5])}")
    if found:
        advice = "Restore that, choose another --output_dir, or add --overwrite_output_dir to start again."
        raise UserError(f"{where} holds another run: {'; '.join(found)}. {advice}")


def checkpoints(folder: Path, after: int = 0) -> list[Path]:
    steps = [int(path.name[11:]) for path in folder.iterdir() if re.fullmatch(r"checkpoint-[1-9]\d*", path.name)]
    return [folder / f"checkpoint-{step}" for step in sorted(steps) if step > after]


def find_resume_point(record: dict[str, Any], options: Options) -> tuple[dict[str, Any], Path | None]:
    """The run's record, with the id and the state that the folder has for it, and the checkpoint to resume from."""
    folder, named = Path(options.output_dir), options.resume_from_checkpoint
    if old := earlier_run(folder, options):
        require_same(old, record, folder)
        record = record | {"id": old["id"], "finished": old["finished"]}
    if record["finished"]:
        return record, None
    if old and named in ("", old["options"]["resume_from_checkpoint"]):  # a rerun goes on from its own
        for path in reversed(checkpoints(folder)):
            if not (fault := find_damage(path)):
                return record, path
            set_aside(path, "damaged", f"is damaged ({fault}), so the run goes on from what came before it")
    if not named:
        return record, None
    if fault := find_damage(source := Path(named)):
        raise UserError(f"Cannot resume from {named}: {fault}.")
    state = read_json(source / "state.json")
    require_same(state["run"], record, source)
    for path in checkpoints(folder, state["progress"]["step"]) if old else ():
        set_aside(path, "undone", f"comes after {named}")  # else a rerun would take it, and skip lines of metrics.jsonl
    return record, source


def set_aside(path: Path, prefix: str, reason: str) -> None:
    log.warn(f"{path} {reason}. It is kept as {prefix}-{path.name}.")
    ranks.on_first(lambda: move(path, path.with_name(f"{prefix}-{path.name}")))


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


def find_damage(path: Path) -> str:
    state = {}
    with suppress(UserError):
        state = read_json(path / "state.json")
    if state.get("seal") != seal(state):
        return "state.json is missing or altered"
    found = checksums(path, list(known_version(state, path)["files"]))
    altered = [name for name, value in state["files"].items() if found.get(name) != value]
    return f"{altered[0]} is missing or altered" if altered else ""


def begin(folder: Path, record: dict[str, Any], fresh: bool) -> None:
    """On the first rank, once the model has loaded: clear what an earlier run left, and write run.json."""
    if fresh or read_run(folder).get("clearing"):
        write_run(folder, record | {"clearing": True})  # after a kill, what is left must not pass for a run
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
def draft_in(folder: Path) -> Iterator[Path]:
    """A folder to write in, which no later run takes for a result. The caller moves what it holds into place."""
    draft = folder / ".partial"
    try:
        ranks.on_first(lambda: remove(draft) or draft.mkdir())  # type: ignore[func-returns-value]
        yield draft
        ranks.on_first(lambda: weights.sync(*draft.rglob("*"), draft, *folder.glob("*.jsonl")))
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise UserError(f"Cannot write to {folder}: {error}. {ranks.DISK_FULL}") from None


def save(folder: Path, state: dict[str, Any], moments: Tensors, write_model: Writer, limit: int) -> None:
    with draft_in(folder) as draft:
        write_model(draft)
        weights.write(draft, "optimizer", moments, torch.float32)
        names = ranks.on_first(lambda: sorted(path.name for path in draft.iterdir()))
        state = state | {"format_version": FORMAT_VERSION, "files": checksums(draft, names)}
        ranks.on_first(lambda: write_json(draft / "state.json", state | {"seal": seal(state)}))
    if ranks.rank() == 0:
        move(draft, new := folder / f"checkpoint-{state['progress']['step']}")
        earlier = checkpoints(folder)
        for old in earlier[: earlier.index(new) + 1][:-limit] if limit else []:
            move(old, draft)  # so that no checkpoint is ever half removed
            remove(draft)


def optimizer_tensors(optimizer: torch.optim.Optimizer, parameters: dict[str, Any]) -> Tensors:
    """By parameter name, so that any number of ranks can read them back."""
    states = {name: optimizer.state.get(parameter, {}) for name, parameter in parameters.items()}
    return {f"{name}.{key}": value for name, state in states.items() for key, value in state.items()}


def restore(path: Path, optimizer: torch.optim.Optimizer, parameters: dict[str, Any], scaler: Any) -> log.Progress:
    state = read_json(path / "state.json")
    for key, stored in weights.index(path, "optimizer").items():
        name, _, part = key.rpartition(".")
        parameter = parameters[name]
        if stored.shape:
            weights.fill(value := torch.empty_like(parameter), stored.read)
        else:
            value = stored.read().to(parameter.device, copy=True)
        optimizer.state[parameter][part] = value
    if state["scaler"]:
        scaler.load_state_dict(state["scaler"])
    return log.Progress(**state["progress"])


def finish(folder: Path, record: dict[str, Any], write_model: Writer) -> None:
    """config.json comes last, so the folder is no model until it is a whole one."""
    with draft_in(folder) as draft:
        write_model(draft)
    if ranks.rank() == 0:
        for stale in [folder / "config.json", *filter(lambda path: EXPORT.fullmatch(path.name), folder.iterdir())]:
            remove(stale)
        for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):
            move(path, folder / path.name)
        write_run(folder, record | {"finished": True})


def kept_reference(record: dict[str, Any], steps: int, data: list[str], compute: Callable[[], Tensors]) -> Tensors:
    """The reference log-probabilities that the folder has for this run and for data of these fingerprints.

    The file's name ends with its checksum, and not with .safetensors, since vLLM would load it as weights.
    """
    about = [record["options"][name] for name in ("seed", "shuffle", "batch_size", "batch_tokens", "max_seq_length")]
    about += [steps, record["model_fingerprint"], record["model_config"], data]
    folder, key = Path(record["options"]["output_dir"]), sha256(repr(about).encode()).hexdigest()[:16]

    def whole_file() -> Path | None:
        files = folder.glob(f"reference-{key}_*")
        return next((path for path in files if path.stem.endswith(f"_{checksum(path)}")), None)

    if path := ranks.on_first(whole_file):
        return {name: stored.read().clone() for name, stored in weights.contents(path).items()}
    tensors = compute()
    with draft_in(folder) as draft:
        ranks.on_first(lambda: weights.save(tensors, draft / "new"))
    ranks.on_first(lambda: move(draft / "new", folder / f"reference-{key}_{checksum(draft / 'new')}"))
    return tensors
