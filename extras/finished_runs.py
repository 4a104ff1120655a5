"""Run a command again in the folder of a finished run, and do only what its results lack.

By now the recipe, the training data and the starting model are known to be the same. But the export may be gone, or
differ from the one that is asked for, and so may the last evaluation and the samples. Those are made from the saved
weights. Only if no file has the weights exactly enough is the run trained again, from its newest checkpoint.

No earlier result is lost: new lines go after the old ones, and what they or a new export displace goes to replaced/.
Every rank must call each function, unless it says otherwise.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

import model_utils
from extras.earlier_runs import SAMPLING_RULE
from model import Decoder
from run import Run
from support import UserError, extra, files, hub, log, ranks, read_json
from support.command_line import hide_urls
from support.models import model_files
from support.options import Options
from support.rows import tokenizer
from support.runs import checkpoint, manifest, output_folder, saving
from support.runs.output_folder import Record

Checksums = dict[str, int]  # of an export's files, by their names in the output folder

_MODEL = "."
_ADAPTER = "adapter"
_EDITED_CODE = ("train.py", "data.py", "masks.py", "model.py", "model_utils.py", "losses.py")
_GONE = -1  # no file has this checksum


def complete(run: Run, load_model: Callable[[Run], None]) -> None:
    """Do what is missing. If that takes training, mark `run.record` as unfinished, and leave it to the caller."""
    old = ranks.on_first(lambda: output_folder.record_in(run.folder))
    old["options"] = hide_urls(old["options"])  # an earlier release stored them whole
    if "exported" not in old:
        old |= {"exported": _checksums_as_found(run.folder), "progress": _progress_in_the_log(run)}

    parts = [_ADAPTER] if run.options.lora_rank else []
    if run.options.merge or not run.options.lora_rank:
        parts.append(_MODEL)
    stale = [part for part in parts if not _is_current(run, part, old)]
    evaluates = _needs_evaluating(run, old)
    samples = _samples_to_take(run, old)
    if not (stale or evaluates or samples):
        if not run.options.push_to_hub:
            _refuse_edited_code(run, old)
        log.say(f"The run in {run.folder} has finished already. --overwrite_output_dir starts again.")
        return

    run.resumed = _saved_weights(run, old)
    if not run.resumed:
        log.say(f"The run in {run.folder} had finished, but no file has its weights exactly. It is trained again.")
        run.record["finished"] = False
        from_the_newest = replace(run.options, resume_from_checkpoint="")
        _, run.resumed = checkpoint.find_resume_point(run.record, run.record, from_the_newest)
        run.checks.append(lambda run: ranks.on_first(lambda: keep_all(run.folder, old)))
        return

    log.say(f"The run in {run.folder} has finished training. What it lacks is made from the weights in {run.resumed}.")
    run.options = replace(run.options, compile=bool(run.options.compile), save_strategy="no")
    load_model(run)
    run.progress.step = old["progress"].get("step", run.plan.steps)
    run.progress.own = old["progress"].get("own", {})
    run.ends_early = run.step < run.plan.steps
    ranks.on_first(lambda: _keep_record(run.folder, old))

    with log.Log(run.folder, run.step + 1, run.plan.steps) as run.log:  # so all of the last step's lines stay
        for prepare in run.before_training if evaluates else []:
            prepare(run)
        if stale:
            _export(run, stale, old)
        if evaluates:
            run.evaluate()
        if samples:
            samples.write_if_due(run)

    # The record goes on saying how the weights were trained.
    names = Options.listed_under("Precision and hardware")
    hardware = {name: value for name, value in old["options"].items() if name in names}
    of_training = ("ranks", "versions", "code", "optimizer", "exported", "progress")
    trained = {key: old[key] for key in of_training if key in old}
    run.record |= trained | {"options": run.record["options"] | hardware}
    ranks.on_first(lambda: output_folder.write_run(run.folder, run.record))
    log.say(f"The model is in {saving.model_folder(run.folder, run.options)}")


def exported_model(run: Run, load_model: Callable[[Run], None]) -> Decoder:
    if run.blueprint.given:  # only the script's own model has a place for the tensors that it added
        run.resumed = run.folder / (_ADAPTER if run.options.lora_rank else _MODEL)
        run.options = replace(run.options, compile=False, save_strategy="no")
        load_model(run)
        return run.model
    plain = Options(model=str(saving.model_folder(run.folder, run.options)))
    origin = hub.locate(plain, weights=True)
    tok = tokenizer.load(origin.tokenizer, origin.config, plain)
    return model_utils.load_frozen(origin, tok, run.options, run.device)


# What a record of format 1 or 2 does not say


def _checksums_as_found(folder: Path) -> Checksums:
    def names() -> list[str]:
        shards = read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()
        listed = [name for name in manifest.listed(folder) if re.fullmatch(manifest.EXPORT, name)]
        return sorted({*listed, *shards})

    wanted = ranks.on_first(names)
    return dict.fromkeys(wanted, _GONE) | output_folder.checksums(folder, wanted)


def _progress_in_the_log(run: Run) -> log.Line:
    """Return the summary, which has the last step and the best one."""
    lines = ranks.on_first(lambda: log.read_metrics(run.folder))
    return next((line for line in lines if "train_runtime" in line), {})


# What is missing


def _files_of(part: str, exported: Checksums) -> Checksums:
    return {name: value for name, value in exported.items() if Path(name).parent == Path(part)}


def _has_weights(folder: Path, part: str, exported: Checksums) -> bool:
    """Say whether the weights of that export are all there, and undamaged."""
    wanted = {name: value for name, value in _files_of(part, exported).items() if ".safetensors" in name}
    is_readable = part == _MODEL or (folder / part / "adapter_config.json").exists()
    return bool(wanted) and is_readable and output_folder.checksums(folder, list(wanted)) == wanted


def _dtype_in(folder: Path, run: Run) -> torch.dtype:
    stored, _ = model_files.read_folder(folder, run.blueprint.config)
    return stored["embed.weight"].read(0, 0).dtype


def _is_current(run: Run, part: str, old: Record) -> bool:
    """Say whether the model or the adapter is whole, and was written as this command would write it."""
    exported = old["exported"]
    names = [*_files_of(part, exported), *(["config.json"] if part == _MODEL else [])]
    if not _has_weights(run.folder, part, exported) or not all((run.folder / name).exists() for name in names):
        return False
    if part == _MODEL and _dtype_in(run.folder, run) != saving.export_dtype(run.blueprint, run.options):
        return False

    def has_this_tokenizer() -> bool:
        with tempfile.TemporaryDirectory() as temporary:
            saving._write_tokenizer(Path(temporary), run.blueprint)
            wanted = {path.name: files.checksum(path) for path in Path(temporary).iterdir() if path.is_file()}
        # Another version may write the same tokenizer in other words, which is no reason to export again.
        is_comparable = all(old.get(key) == run.record[key] for key in ("versions", "code"))
        compared = {"chat_template.jinja"}
        if is_comparable or _changed_under("Model", run, old):
            compared |= wanted.keys()
        return all(exported.get(str(Path(part, name))) == wanted.get(name) for name in compared)

    return ranks.on_first(has_this_tokenizer)


def _changed_under(heading: str, run: Run, old: Record) -> bool:
    return _has_changed(run.options.listed_under(heading), run, old)


def _has_changed(names: Iterable[str], run: Run, old: Record) -> bool:
    now = run.record["options"]
    was = now | {"num_generations_eval": None} | old["options"]  # a run that is older than that option was greedy
    return any(was[name] != now[name] for name in names)


def _needs_evaluating(run: Run, old: Record) -> bool:
    if not run.held_out:
        return False
    new = run.record
    lines = ranks.on_first(lambda: log.read_metrics(run.folder))
    return (
        not any(name.startswith("eval_") for line in lines for name in line)
        or old.get("held_out_fingerprints") != new["held_out_fingerprints"]
        or not new["evaluation_inputs"].items() <= old.get("evaluation_inputs", new["evaluation_inputs"]).items()
        or (bool(run.options.reward or new["on_policy"]) and _changed_under("Rewards", run, old))
        or (bool(run.options.num_generations_eval) and _has_changed(SAMPLING_RULE, run, old))
    )


def _samples_to_take(run: Run, old: Record) -> Any:
    """Return the sampler of --prompt and --prompt_file, or None if samples.jsonl ends with what it would write."""
    if not (run.options.prompt or run.options.prompt_file):
        return None
    samples = extra("extras.sampling.samples", "Sampling from prompts").Samples(run)
    wanted = [run.tok.decode(prompt) for prompt in samples.prompts for _ in range(run.options.prompt_samples)]

    def are_there() -> bool:
        with suppress(FileNotFoundError, ValueError):
            lines = (run.folder / "samples.jsonl").read_bytes().splitlines()[-len(wanted) :]
            return [json.loads(line)["prompt"] for line in lines] == wanted
        return False

    return samples if _changed_under("Sampling", run, old) or not ranks.on_first(are_there) else None


def _refuse_edited_code(run: Run, old: Record) -> None:
    """Whoever edits the loss and runs the command again wants another model. An upgrade is no such edit."""
    new = run.record
    if (old["format_version"], old["versions"]["plaintune"]) != (new["format_version"], new["versions"]["plaintune"]):
        return
    before = old.get("code", new["code"])["files"]
    edited = [name for name in checkpoint.differing_keys(before, new["code"]["files"]) if name in _EDITED_CODE]
    if edited:
        problem = f"The run in {run.folder} has finished, but with other code: {', '.join(edited)} changed since"
        raise UserError(f"{problem}. Choose another --output_dir, or add --overwrite_output_dir to train with this.")


# Where the weights are


def _saved_weights(run: Run, old: Record) -> Path | None:
    """Return a folder that has the finished weights: exactly, or else rounded just as this command's export is."""
    exports = list(_undamaged_exports(run, old))
    exact = [path for path in exports if run.options.lora_rank or _dtype_in(path, run) == torch.float32]
    found = next(chain(exact, _undamaged_saves(run, old["progress"])), None)
    if found:
        return found

    dtype = saving.export_dtype(run.blueprint, run.options)
    rounded = next((path for path in exports if _dtype_in(path, run) == dtype), None)
    if rounded:
        log.say(f"No checkpoint has the last step, so this start goes by the export, which is in {dtype}.")
    return rounded


def _undamaged_exports(run: Run, old: Record) -> Iterator[Path]:
    """Yield the run's adapters, or else its models. An earlier one of another type may lie in replaced/."""
    part = _ADAPTER if run.options.lora_rank else _MODEL
    last_step = old["progress"].get("step")
    kept = ranks.on_first(lambda: sorted(run.folder.glob("replaced*/")))
    records = [old, *(manifest.read_record(home / "run.json") for home in kept)]
    of_this_run = [record for record in records if record.get("id") == old["id"]]
    # A run that was extended has also left the exports of its earlier ends.
    exports = [one.get("exported", {}) for one in of_this_run if one.get("progress", {}).get("step") == last_step]
    for home in [run.folder, *kept]:
        if any(_has_weights(home, part, exported) for exported in exports):
            yield home / part


def _undamaged_saves(run: Run, progress: log.Line) -> Iterator[Path]:
    """Yield the checkpoints, and the copies of the best weights, that hold what was exported."""
    if progress.get("own", {}).get("changed_for_the_export"):  # by a script
        return
    best_step = progress.get("best_step") if run.options.load_best_model_at_end else None
    places = []
    for path in reversed(output_folder.checkpoints(run.folder)):
        saved = manifest.read_record(path / "state.json").get("progress")
        if saved and saved["step"] == (best_step or progress.get("step")):
            places.append(path)
        elif saved and best_step and saved.get("best_step") == best_step and (path / "best").is_dir():
            places.append(path / "best")
    if best_step:
        places.append(run.folder / f"best-{best_step}")

    for place in places:
        try:
            checkpoint.require_undamaged(place)
            model_files.read_folder(place, run.blueprint.config)
        except UserError:
            if place.name == "best":  # the other copies are links to the same files, and best-N has no checksums
                return
            continue
        yield place


# Keeping the earlier results


def _export(run: Run, stale: list[str], old: Record) -> None:
    """Write what is stale, and record its checksums in `old` and in run.json."""
    pattern = manifest.EXPORT if _ADAPTER in stale else manifest.MODEL_FILES
    ranks.on_first(lambda: _hand_over(run.folder, pattern))
    if _ADAPTER in stale:
        run.export()
    else:
        output_folder.write_together(run.folder, partial(saving.write_whole, run.model, run.blueprint, run.options))

    untouched = {name: value for name, value in old["exported"].items() if not re.fullmatch(pattern, name)}
    written = ranks.on_first(lambda: manifest.matching(run.folder, pattern))
    old["exported"] = untouched | output_folder.checksums(run.folder, written)
    ranks.on_first(lambda: output_folder.write_run(run.folder, old))


def _hand_over(folder: Path, pattern: str) -> None:
    """Unlist these files. Like the user's own, they then stay until their names are needed, and are never deleted."""
    manifest.store(folder, manifest.listed(folder).difference(manifest.matching(folder, pattern)))


def _keep_record(folder: Path, old: Record, logs: Sequence[str] = ()) -> None:
    """Copy the earlier record, which says what the earlier results are of, to replaced/. The first rank calls it."""
    manifest.tidy(folder)
    home = manifest.free_folder(folder, "replaced", ["run.json", *logs])
    home.mkdir(exist_ok=True)
    with files.open_private(home / "run.json") as file:
        json.dump(old, file, indent=2)
    for name in logs:
        with (folder / name).open("rb") as source, files.open_private(home / name, "wb") as copy:
            shutil.copyfileobj(source, copy)
    _hand_over(folder, r"curves\.png")


def keep_all(folder: Path, old: Record) -> None:
    """Keep the results that training again would replace, since it may not give the same. The first rank calls it."""
    _keep_record(folder, old, manifest.matching(folder, r"\w+\.jsonl"))
    _hand_over(folder, manifest.EXPORT)
