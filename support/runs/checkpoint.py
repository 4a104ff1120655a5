"""Checkpoints: saving one, finding a whole one of this very run to resume from, and restoring it."""

import json
import os
import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, fields
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from support import VERSION, UserError, extra, log, ranks, read_json, write_json
from support.models import weights
from support.models.weights import Tensors
from support.options import RECIPE, DataOptions, FolderOptions, ModelOptions, Options, RewardOptions, TokenOptions
from support.runs import atomic, code_version, manifest, output_folder
from support.runs.atomic import Writer
from support.runs.output_folder import FORMAT_VERSION, Record

State = dict[str, Any]  # what a checkpoint's state.json holds

# Keys of config.json that may differ in the same model.
BOOKKEEPING = {"transformers_version", "_name_or_path", "use_cache", "dtype", "torch_dtype"}
_LIBRARIES = ("torch", "tokenizers", "numpy", "safetensors")
_READ_BYTES = 4 * 2**20  # at a time, for a checksum

# These endings mark entries of the optimizer's state in its file: a Python number, and a plain tensor under FSDP.
_NUMBER = ":number"
_UNSHARDED = ":unsharded"


def save(
    folder: Path,
    state: State,
    optimizer_tensors: Tensors,
    write_model: Writer,
    limit: int,
    best: Path | None = None,  # OLD STYLE
) -> None:
    """Write a checkpoint, and only then drop the oldest beyond `limit`; 0 keeps all. Every rank must call it."""
    with atomic.draft_in(folder) as draft:
        planned = write_model(draft) or []
        if optimizer_tensors:
            planned += weights.write(draft, "optimizer", optimizer_tensors, torch.float32, stored_as=optimizer_tensors)
        if best:
            ranks.on_first(lambda: extra("extras.best_model", "The best model").link_into(draft, best))
        atomic.require_files(draft, planned)

        # A node's listing of a shared folder may be out of date, so the planned files are named too.
        seen = ranks.on_first(lambda: [str(path.relative_to(draft)) for path in draft.rglob("*") if path.is_file()])
        names = sorted({*planned, *seen})
        found = checksums(draft, names)
        if len(found) < len(names):
            raise FileNotFoundError(f"not every node sees {min(set(names) - set(found))}")

        state = state | {"format_version": FORMAT_VERSION, "files": found}
        state["seal"] = seal(state)
        ranks.on_first(lambda: write_json(draft / "state.json", state))
    if ranks.rank() > 0:
        return

    new = folder / f"checkpoint-{state['progress']['step']}"
    manifest.put(folder, draft, new.name)
    if limit:
        kept = output_folder.checkpoints(folder)
        up_to_new = kept[: kept.index(new) + 1]
        for old in up_to_new[:-limit]:
            manifest.discard(folder, old.name)


def optimizer_tensors(optimizer: torch.optim.Optimizer, parameters: Mapping[str, Tensor]) -> Tensors:
    """Return the optimizer's state under the names PARAMETER.KEY, so that any number of ranks can read it back."""
    tensors = {}
    for name, parameter in parameters.items():
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, int | float):
                dtype = torch.float64 if isinstance(value, float) else None
                tensors[f"{name}.{key}{_NUMBER}"] = torch.tensor(value, dtype=dtype)
            elif not isinstance(value, Tensor):
                raise UserError(f"Cannot save the optimizer's '{key}'. Its state may hold only tensors and numbers.")
            elif value.ndim and _is_dtensor(parameter) and not _is_dtensor(value):
                tensors[f"{name}.{key}{_UNSHARDED}"] = value
            else:
                tensors[f"{name}.{key}"] = value
    return tensors


def _is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # the class is slow to import


def _optimizer_value(stored: weights.Stored, parameter: Any) -> Tensor | float:
    """Read one entry of a parameter's state. A tensor is laid out as `parameter.new_empty(shape)` would be."""
    if stored.key.endswith(_NUMBER):
        return stored.read().item()
    if stored.key.endswith(_UNSHARDED) or not stored.shape:
        return stored.read().to(parameter.device, copy=True)
    if stored.shape == parameter.shape:
        value = torch.empty_like(parameter, dtype=stored.read(0, 0).dtype)
        weights.fill(value, stored.read)
        return value

    value = stored.read().to(parameter.device, copy=True)
    if _is_dtensor(parameter):
        return type(parameter).from_local(value, parameter.device_mesh)  # every rank holds all of it
    return value


def restore(
    path: Path, optimizer: torch.optim.Optimizer, parameters: Mapping[str, Tensor], scaler: torch.amp.GradScaler
) -> log.Progress:
    """Give the optimizer and the scaler their state. The weights are loaded from `path` as from any other model."""
    state = read_json(path / "state.json")
    has_state = any(name.startswith("optimizer") for name in state["files"])  # plain SGD has none
    for stored in weights.index(path, "optimizer").values() if has_state else ():
        name = stored.key
        while name and name not in parameters:  # both the parameter's name and the key may contain dots
            name = name.rpartition(".")[0]
        key = stored.key.removeprefix(f"{name}.").removesuffix(_NUMBER).removesuffix(_UNSHARDED)
        optimizer.state[parameters[name]][key] = _optimizer_value(stored, parameters[name])

    if state["scaler"]:
        scaler.load_state_dict(state["scaler"])
    return log.Progress(**state["progress"])


# Whether it is the same run


def record_of(options: Options, data: str, model: str, config: dict[str, Any], **more: Any) -> Record:
    """What run.json holds. `data` and `model` are fingerprints. Every rank gets the first rank's, with its id."""
    versions = {name: metadata.version(name) for name in _LIBRARIES}
    record = {
        "format_version": FORMAT_VERSION,
        "id": os.urandom(8).hex(),
        "finished": False,
        "ranks": ranks.size(),
        "versions": {"plaintune": VERSION} | versions,
        "data_fingerprint": data,
        "model_fingerprint": model,
        "model_config": config,
        **more,
        "options": asdict(options),
        "code": ranks.on_first(lambda: code_version.describe(options.reward)),
    }
    return ranks.gather(_as_read_back(record))[0]


def _as_read_back(record: Record) -> Record:
    """JSON makes lists of tuples, and only then does a record compare equal to one from a file."""
    return json.loads(json.dumps(record))


def require_same(old: Record, new: Record, where: Path) -> None:
    """Refuse to go on with a run that would learn something else, and name each difference."""
    # An option that is newer than the old run counts as having had its default.
    was = _as_read_back(asdict(Options())) | old["options"]
    now = new["options"]
    if was["warmup_steps"]:  # then the ratio had no effect
        was["warmup_ratio"] = now["warmup_ratio"]
    changed = sorted(name for name in now if was[name] != now[name])

    # Where evaluations pick the export or end the run, it matters at which steps they come.
    compares_evaluations = was["load_best_model_at_end"] or was["early_stopping_patience"]
    fixed = set(RECIPE)
    if compares_evaluations:
        fixed |= {"eval_strategy", "eval_steps"}
    if old.get("on_policy") or (compares_evaluations and "loss" not in was["metric_for_best_model"]):
        fixed |= {option.name for option in fields(RewardOptions)}
    if old.get("on_policy"):
        fixed |= {"temperature", "top_k", "top_p", "repetition_penalty", "max_seq_length"}
    found = [f"--{name} was {was[name]} and is now {now[name]}" for name in changed if name in fixed]

    if old["data_fingerprint"] != new["data_fingerprint"]:
        found.append(f"the training data's tokens differ ({_why_tokens_differ(changed)})")
    if compares_evaluations and old.get("held_out_fingerprints") != new.get("held_out_fingerprints"):
        found.append("the evaluation data differs, so its scores cannot be compared with the best so far")
    if old["model_fingerprint"] != new["model_fingerprint"]:
        found.append("the starting model differs (--model, or its added tokens)")
    keys = _differing_keys(old["model_config"], new["model_config"])
    if keys:
        found.append(f"the model's config.json differs in {', '.join(keys[:5])}")

    if found:
        advice = "Restore that, choose another --output_dir, or add --overwrite_output_dir to start again."
        raise UserError(f"{where} holds another run: {'; '.join(found)}. {advice}")


def _why_tokens_differ(changed: list[str]) -> str:
    groups = fields(ModelOptions) + fields(TokenOptions) + fields(DataOptions)
    deciding = {option.name for option in groups} - {"cache_dir", "dataset_num_proc", "max_eval_samples"}
    causes = [f"--{name} changed" for name in changed if name in deciding]
    if causes:
        return ", ".join(causes)
    return "its files changed"


def _differing_keys(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    keys = {*old, *new} - BOOKKEEPING
    return sorted(key for key in keys if old.get(key) != new.get(key))


# Where to resume


def find_resume_point(record: Record, options: FolderOptions) -> tuple[Record, Path | None]:
    """The run's record, with the id and the state that the folder has for it, and the checkpoint to resume from."""
    folder = Path(options.output_dir)
    named = options.resume_from_checkpoint
    earlier = output_folder.earlier_run(folder, options)
    if earlier:
        require_same(earlier, record, folder)
        record = record | {"id": earlier["id"], "finished": earlier["finished"]}
    if record["finished"]:
        return record, None
    if earlier:
        _note_trained_weights(folder)

    # The same command run again goes on from the run's own newest checkpoint, and not from the one that it names.
    if earlier and named in ("", earlier["options"]["resume_from_checkpoint"]):
        newest = _newest_whole(folder)
        if newest:
            return record, _checked(newest, record)
    if not named:
        return record, None

    source = Path(named)
    if not (source / "state.json").exists():
        advice = "Name a checkpoint-N folder. A model or an adapter starts a new run, as --model."
        raise UserError(f"Cannot resume from {named}: it has no state.json. {advice}")
    fault = find_damage(source)
    if fault:
        raise UserError(f"Cannot resume from {named}: {fault}.")
    _checked(source, record)

    # If later checkpoints stayed, a rerun would take one of them, and skip lines of metrics.jsonl.
    if earlier:
        step = read_json(source / "state.json")["progress"]["step"]
        for path in output_folder.checkpoints(folder, after=step):
            set_aside(path, "undone", f"comes after {named}")
    return record, source


def _note_trained_weights(folder: Path) -> None:
    """The run was cut short after its last step. Only a checkpoint can be resumed, but the user may need no more."""
    ours = manifest.listed(folder)
    for name, advice in (("config.json", ""), ("adapter/adapter_config.json", ", and export.py merges it")):
        if name in ours and (folder / name).exists():
            whole = f"The trained model in {(folder / name).parent} is whole{advice}"
            log.warn(f"{whole}. To finish the run's logs too, this start repeats the steps that no checkpoint has.")
            return


def _checked(path: Path, record: Record) -> Path:
    saved_by = read_json(path / "state.json")["run"]
    require_same(saved_by, record, path)
    code_version.report_changes(saved_by.get("code"), record["code"], path)
    return path


def options_in(path: Path) -> dict[str, Any]:
    """Those of the run that wrote a checkpoint, with the ones that it worked out filled in."""
    return read_json(path / "state.json")["run"]["options"]


def _newest_whole(folder: Path) -> Path | None:
    """Newer ones that are damaged are set aside."""
    for path in reversed(output_folder.checkpoints(folder)):
        fault = find_damage(path)
        if not fault:
            return path
        set_aside(path, "damaged", f"is damaged ({fault}), so the run goes on from what came before it")
    return None


def set_aside(path: Path, prefix: str, reason: str) -> None:
    aside = path.with_name(f"{prefix}-{path.name}")
    log.warn(f"{path} {reason}. It is kept as {aside.name}.")
    ranks.on_first(lambda: manifest.rename(path.parent, path.name, aside.name))


def find_damage(path: Path) -> str:
    """What is wrong with a checkpoint, or "" if it is whole. Every rank must call it."""
    try:
        state = read_json(path / "state.json")
    except UserError:
        state = {}
    if state.get("seal") != seal(state):
        return "state.json is missing or altered"
    output_folder.known_version(state, path)

    # The best weights are shared with other checkpoints, and the training can go on without them.
    altered = altered_files(path, lambda name: not name.startswith("best/"))
    return f"{altered[0]} is missing or altered" if altered else ""


def has_whole_best(path: Path) -> bool:  # OLD STYLE
    return not altered_files(path, lambda name: name.startswith("best/"))


def refuse_if_damaged(path: Path) -> None:
    """Of any folder of weights. Only a checkpoint has checksums, and its optimizer's state may have been deleted."""
    altered = altered_files(path, lambda name: name.startswith(("model", "adapter_model")))
    if altered:
        raise UserError(f"{path} is damaged: {altered[0]} is missing or altered. Use an earlier checkpoint.")


def altered_files(path: Path, matters: Callable[[str], bool]) -> list[str]:
    """Return those of a checkpoint's files that matter, and are missing or altered. Every rank must call it."""
    wanted = read_json(path / "state.json").get("files", {})
    names = list(filter(matters, wanted))
    found = checksums(path, names)
    return [name for name in names if found.get(name) != wanted[name]]


def seal(state: State) -> int:
    """state.json's own checksum. It is kept in that same file, so it counts as 0 while it is worked out."""
    text = json.dumps(state | {"seal": 0}, sort_keys=True)
    return zlib.crc32(text.encode())


def checksums(folder: Path, names: list[str]) -> dict[str, int]:
    """The ranks share the reading. A file that is absent is left out."""
    mine = {}
    for name in names[ranks.rank() :: ranks.size()]:
        if (folder / name).is_file():
            mine[name] = checksum(folder / name)

    found: dict[str, int] = {}
    for part in ranks.gather(mine):
        found |= part
    return found


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while data := file.read(_READ_BYTES):
            value = zlib.crc32(data, value)
    return value
