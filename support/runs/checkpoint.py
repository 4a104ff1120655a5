"""Checkpoints: saving one, restoring it, and finding an undamaged one of this very run to resume from."""

import json
import os
import subprocess
import zlib
from contextlib import suppress
from dataclasses import asdict
from hashlib import sha256
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from support import VERSION, UserError, extra, log, ranks, read_json, write_json
from support.models import weights
from support.models.weights import Tensors
from support.options import Options
from support.runs import manifest, optimizers, output_folder
from support.runs.output_folder import FORMAT_VERSION, Record, Writer

State = dict[str, Any]  # what a checkpoint's state.json holds

_ROOT = Path(__file__).resolve().parents[2]
_LIBRARIES = ("torch", "tokenizers", "numpy", "safetensors")

# Keys of config.json that may differ in the same model.
_BOOKKEEPING = {"transformers_version", "_name_or_path", "use_cache", "dtype", "torch_dtype"}
OF_THE_MODEL = ("model_fingerprint", "weights_checksum", "model_config")  # keys of a record


def save(folder: Path, state: State, optimizer_tensors: Tensors, write_model: Writer, options: Options) -> None:
    """Write a checkpoint, and only then remove the oldest beyond --save_total_limit. Every rank must call it."""

    def write(path: Path) -> list[str]:
        planned = write_model(path) or []
        if optimizer_tensors:
            planned += weights.write(path, "optimizer", optimizer_tensors)

        # A node's listing of a shared folder may be out of date, so the planned files are named too.
        seen = ranks.on_first(lambda: [str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()])
        names = sorted({*planned, *seen})
        found = output_folder.checksums(path, names)
        output_folder.require_seen(folder, [name for name in names if name not in found])

        whole = state | {"format_version": FORMAT_VERSION, "files": found}
        ranks.on_first(lambda: write_json(path / "state.json", whole | {"seal": _seal(whole)}))
        return names

    new = folder / f"checkpoint-{state['progress']['step']}"
    output_folder.write_together(folder, write, new.name)
    if options.save_total_limit and ranks.rank() == 0:
        found = output_folder.checkpoints(folder)
        up_to_new = found[: found.index(new) + 1]
        counted = [path for path in up_to_new if path.name.removeprefix("checkpoint-") not in options.keep_checkpoints]
        for old in counted[: -options.save_total_limit]:
            manifest.discard(folder, old.name)


def restore(
    path: Path, optimizer: torch.optim.Optimizer, parameters: optimizers.Parameters, scaler: torch.amp.GradScaler
) -> log.Progress:
    """Give the optimizer and the scaler their state. The weights are loaded from `path` as from any other model."""
    state = read_json(path / "state.json")
    optimizers.restore(optimizer, parameters, path, state)
    if state["scaler"]:
        scaler.load_state_dict(state["scaler"])
    return log.Progress(**state["progress"])


# Whether it is damaged. Every rank must call these, since they share the reading.


def read_state(path: Path) -> State:
    """Return a checkpoint's state.json. It is empty if that is missing or altered."""
    state = manifest.read_record(path / "state.json")
    if state.get("seal") != _seal(state):
        return {}
    output_folder.require_known_format(state, path)
    return state


def find_damage(path: Path) -> str:
    """Return what is wrong with a checkpoint, or "" if nothing is."""
    return _altered_file(path, starts=("",)) if read_state(path) else "state.json is missing or altered"


def require_undamaged(folder: Path) -> None:
    """Refuse a model that is a checkpoint, or a checkpoint's best/, if its weights fail their checksums."""
    path, prefix = (folder.parent, "best/") if folder.name == "best" else (folder, "")
    # People delete the optimizer's state to save room, and edit the small files.
    if fault := _altered_file(path, starts=(f"{prefix}model", f"{prefix}adapter_model")):
        raise UserError(f"{path} is damaged: {fault}. Use an earlier checkpoint.")


def _altered_file(path: Path, starts: tuple[str, ...]) -> str:
    """Check those of a checkpoint's files whose names start so. Other folders have none."""
    wanted = manifest.read_record(path / "state.json").get("files", {})
    names = [name for name in wanted if name.startswith(starts)]
    found = output_folder.checksums(path, names)
    return next((f"{name} is missing or altered" for name in names if found.get(name) != wanted[name]), "")


def _seal(state: State) -> int:
    """Return state.json's own checksum. It is kept in that same file, so it counts as 0 while it is worked out."""
    text = json.dumps(state | {"seal": 0}, sort_keys=True)
    return zlib.crc32(text.encode())


# Whether it is of the same run


def record_of(options: Options, data: str, model: str, config: dict[str, Any], **more: Any) -> Record:
    """Return what run.json holds. `data` and `model` are fingerprints. Every rank gets the first rank's."""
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
    }
    return ranks.on_first(lambda: _as_read_back(record | {"code": _code_version()}))


def _as_read_back(record: Record) -> Record:
    """JSON makes lists of tuples, and only then does a record compare equal to one from a file."""
    return json.loads(json.dumps(record))


def _code_version() -> dict[str, Any]:
    """Return the code's hashes and its git commit. People edit plaintune, so its version number says little."""
    patterns = ["[!_.]*.py", "support/**/[!.]*.py", "extras/**/[!.]*.py", "layers/**/[!.]*.py"]
    paths = {path.relative_to(_ROOT).as_posix(): path for pattern in patterns for path in _ROOT.glob(pattern)}
    hashes = {name: sha256(paths[name].read_bytes()).hexdigest()[:16] for name in sorted(paths)}

    # Asking for train.py too makes this fail where an installed copy lies in some other project's repository.
    commit = None
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "rev-parse", "HEAD", "HEAD:./train.py"]
        commit = subprocess.check_output(command, cwd=_ROOT, stderr=subprocess.DEVNULL, text=True).split()[0]
    return {"hash": sha256(repr(hashes).encode()).hexdigest()[:16], "commit": commit, "files": hashes}


def differing_keys(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return sorted(key for key in {*old, *new} if old.get(key) != new.get(key))


def stored_options(record: Record, kind: type[Options] = Options) -> dict[str, Any]:
    """An option that is newer than the run counts as having had its default."""
    return _as_read_back(asdict(kind())) | record["options"]


def differences(old: Record, new: Record, options: Options) -> list[str]:
    """Name each difference that would make two runs learn something else."""
    was = stored_options(old, type(options))
    now = new["options"]
    if was["warmup_steps"]:  # then the ratio had no effect
        was["warmup_ratio"] = now["warmup_ratio"]
    if options.seed_of_data == (was["seed"] if was["data_seed"] is None else was["data_seed"]):
        was["data_seed"] = now["data_seed"]  # to give the default is no change
    changed = sorted(name for name in now if was[name] != now[name])

    fixed = options.tagged("recipe") | options.tagged("")
    found = [f"--{name} was {was[name]} and is now {now[name]}" for name in changed if name in fixed]
    if old.get("on_policy") or was["load_best_model_at_end"] or was["early_stopping_patience"]:
        found += extra("extras.earlier_runs", "Resuming").steering_differences(old | {"options": was}, new, options)

    if old["data_fingerprint"] != new["data_fingerprint"]:
        shaping = options.listed_under("Model") | options.listed_under("Data") | {"seed", "data_seed"}
        shaping -= {"cache_dir", "dataset_num_proc", "max_eval_samples"}
        causes = [f"--{name} changed" for name in changed if name in shaping]
        found.append(f"the training data's tokens differ ({', '.join(causes) or 'its files changed'})")
        if old["format_version"] < 3 and new["held_out_fingerprints"] and not options.allow_eval_overlap:
            found.append("its version also trained on held-out prompts, which now takes --allow_eval_overlap")
    has_rewards = options.reward or old.get("on_policy")
    if old["finished"] or not (options.allow_reward_change and has_rewards):
        way_on = " (--allow_reward_change resumes)" if has_rewards and not old["finished"] else ""
        inputs: dict[str, str] = new["training_inputs"]
        found += [f"{name} changed{way_on}" for name in differing_keys(old.get("training_inputs", inputs), inputs)]
    if any(old.get(key, new[key]) != new[key] for key in ("model_fingerprint", "weights_checksum")):
        found.append("the starting model differs (--model, or its added tokens)")
    keys = [key for key in differing_keys(old["model_config"], new["model_config"]) if key not in _BOOKKEEPING]
    if keys:
        found.append(f"the model's config.json differs in {', '.join(keys[:5])}")
    return found


def require_same(old: Record, new: Record, options: Options, where: Path) -> None:
    if found := differences(old, new, options):
        advice = "Restore that, choose another --output_dir, or add --overwrite_output_dir to start again."
        branching = "With --resume_from_checkpoint, a new --output_dir branches from one of its checkpoints."
        raise UserError(f"{where} holds another run: {'; '.join(found)}. {advice} {branching}")


# Where to resume


def find_resume_point(record: Record, earlier: Record, options: Options) -> tuple[Record, Path | None]:
    """Return the run's record, with the id and the state of the folder's `earlier` one, and where to resume from."""
    folder = Path(options.output_dir)
    named = options.resume_from_checkpoint
    parent = record.get("parent", {})
    if earlier:
        require_same(earlier, record, options, folder)
        record = record | {"id": earlier["id"], "finished": earlier["finished"]}
        if record["finished"]:
            return record, None
        if exports := set(output_folder.models_in(folder)) & {folder, folder / "adapter"}:
            log.say(f"The trained model in {min(exports)} is whole. It stays until this run exports a new one.")
    elif options.max_steps and options.num_train_epochs and not options.overwrite_output_dir:
        # A run that saved nothing may write its own logs again, but not another's, nor those of an evaluation.
        unsaved = output_folder.record_in(folder)
        if unsaved and not differences(unsaved, record, options):
            record = record | {"id": unsaved["id"]}

    # The same command run again goes on from the run's own newest checkpoint, and not from the one that it names.
    path = None
    if earlier and named in ("", earlier["options"]["resume_from_checkpoint"]):
        path = newest_undamaged(folder)
    if not path and (named or parent):
        path = Path(named or parent["checkpoint"])
        fault = find_damage(path) if (path / "state.json").exists() else "it has no state.json"
        if fault:
            advice = "Name a whole checkpoint-N folder. A model or an adapter starts a new run, as --model."
            raise UserError(f"Cannot resume from {path}: {fault}. {advice}")
    if not path:
        return record, None

    state = read_json(path / "state.json")
    if state["run"]["id"] != record["id"] and state["seal"] != parent.get("seal"):  # those two have been compared
        require_same(state["run"], record, options, path)
    _note_changed_code(state["run"], record, path)

    # If later checkpoints stayed, a rerun would take one of them, and skip lines of metrics.jsonl.
    later_ones = output_folder.checkpoints(folder, after=state["progress"]["step"]) if earlier else []
    for later in later_ones:
        extra("extras.earlier_runs", f"Going back from {later}").set_aside(later, "undone", f"comes after {path}")
    return record, path


def newest_undamaged(folder: Path) -> Path | None:
    for path in reversed(output_folder.checkpoints(folder)):
        fault = find_damage(path)
        if not fault:
            return path
        reason = f"is damaged ({fault}), so the run goes on from what came before it"
        extra("extras.earlier_runs", f"Setting aside the damaged {path}").set_aside(path, "damaged", reason)
    return None


def _note_changed_code(old: Record, new: Record, path: Path) -> None:
    """A change is allowed, since it may be the fix that the run was stopped for."""
    if "code" not in old:
        log.say(f"The code has changed since {path} was saved, by an earlier version of plaintune.")
        return
    was, now = old["code"]["files"], new["code"]["files"]
    if changed := [
        name for name in now if was.get(name, now[name]) != now[name]
    ]:  # a new script beside it is no change
        names = ", ".join(changed[:5]) + (" and more" if len(changed) > 5 else "")
        log.warn(f"The code has changed since {path} was saved ({names}). The run goes on with the new code.")
