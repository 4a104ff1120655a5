"""--load_best_model_at_end and early stopping: judging each evaluation, and keeping the weights of the best.

The best weights so far are in the output folder, as `best-STEP/`. Each checkpoint has its own links to their files, so
a run that is resumed from any checkpoint, anywhere, knows just what the unbroken run knew at that step.
"""

import math
import os
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import data
import model_utils
from extras.no_manifest import IN_A_SAVED_MODEL
from extras.weights.earlier_weights import go_back_to
from run import Run, combine_sources, evaluation_is_due
from support import Stop, UserError, log, ranks, read_json
from support.batch import FILLER
from support.log import Metrics
from support.options import Options
from support.runs import manifest, output_folder

_IN_CHECKPOINT = "best"


class NoBestWeights(Stop, UserError):
    """No other weights may pass for the best ones. The run is saved, and nothing is exported."""


# Checking


def check(run: Run) -> None:
    flag = "--load_best_model_at_end" if run.options.load_best_model_at_end else "--early_stopping_patience"
    if not run.held_out:
        raise UserError(f"{flag} needs rows to evaluate on. Give --eval_data or --val_size.")
    if run.options.eval_strategy == "no":
        raise UserError(f"{flag} compares evaluations, so --eval_strategy must be steps or epoch.")
    before_the_last = range(run.plan.start + 1, run.plan.steps)
    if before_the_last and not any(evaluation_is_due(run, step) for step in before_the_last):
        log.warn("Only the last step will be evaluated, so there is none to compare it with. Lower --eval_steps.")


def check_metric(usual_evaluators: list[Any], reward_figures: list[str], run: Run) -> None:
    """Refuse a metric that no evaluation will have. A loss may log anything, so it is tried on one example."""
    if run.evaluators != usual_evaluators:  # then only the first evaluation can tell
        return
    means = []
    for dataset in run.with_targets:
        [example] = dataset.take([0])
        example = replace(example, reference=FILLER.reference)  # the real one comes later
        batch = data.collate([example], run.options, run.pad_id, run.device)
        with model_utils.evaluating(run.model, run.device):
            means.append(dict.fromkeys(run.forward(batch, run.loss, dataset.all_totals, run.options), 0.0))
    _metric_among([*combine_sources(run, means), *reward_figures], run.options)


def _metric_among(names: list[str], options: Options) -> str:
    """Find the chosen figure. As in Trainer, its name may leave out the `eval_`."""
    wanted = options.metric_for_best_model
    for name in (wanted, f"eval_{wanted}", wanted.removeprefix("eval_")):
        if name in names:
            return name
    raise UserError(f"--metric_for_best_model takes one of {', '.join(names)} in this run, not '{wanted}'.")


# Judging


def judge(run: Run, figures: Metrics) -> None:
    """Keep the weights if this evaluation is the best yet, and end the run if it is out of patience."""
    progress = run.progress
    if progress.judged_step != progress.step:
        progress.judged_step = progress.step
        _count(run, figures[_metric_among(list(figures), run.options)])
    if 0 < run.options.early_stopping_patience <= progress.since_best and not run.is_over:
        run.ends_early = True


def _count(run: Run, score: float) -> None:
    progress = run.progress
    if progress.step == 0:  # it is only there to compare with: nobody trains in order to get the starting model
        progress.start_score = score if math.isfinite(score) else None
    elif math.isfinite(score) and (progress.best_score is None or _beats(score, progress.best_score, run.options)):
        progress.best_score = score
        progress.best_step = progress.step
        progress.since_best = 0
        if run.options.load_best_model_at_end:
            _keep(run.folder, progress.step, run.save_model)
    else:
        progress.since_best += 1


def _beats(score: float, other: float, options: Options) -> bool:
    wants_more = options.greater_is_better
    if wants_more is None:
        wants_more = not options.metric_for_best_model.endswith(("loss", "perplexity"))
    return score > other if wants_more else score < other


def conclude_if_over(run: Run) -> None:
    """Export the best weights if they are wanted. Only after the last evaluation is it known which those are."""
    if not (run.is_over and run.step):
        return
    if run.options.load_best_model_at_end:
        best = _best_weights(run)
        if not best:
            raise NoBestWeights(_why_there_are_none(run))
        go_back_to(run.model, best)
        run.export()
    _say_how_it_ended(run)


def _why_there_are_none(run: Run) -> str:
    step = run.progress.best_step
    last = f"export.py makes a model of the last step, from {run.folder}/checkpoint-{run.step}"
    if not step:
        return f"No evaluation had a finite {run.options.metric_for_best_model}, so there is no best model. {last}."
    return f"The best weights have been removed. Put them back as {run.folder}/best-{step}. Or else {last}."


def _say_how_it_ended(run: Run) -> None:
    progress = run.progress
    name = run.options.metric_for_best_model
    if run.ends_early and progress.since_best:
        run.log.say(
            f"Stopped early, after step {run.step}: {progress.since_best} evaluations brought no better {name}."
        )
    if progress.best_score is None:
        log.warn(f"No evaluation had a finite {name}.")
        return

    best = f"The best {name} was {progress.best_score:.4g}, after step {progress.best_step}"
    if run.options.load_best_model_at_end:
        run.log.say(f"{best}, and that is the export.")
    else:
        run.log.say(f"{best}. The export is the last step's; --load_best_model_at_end would keep the best.")
    start = progress.start_score
    if start is not None and not _beats(progress.best_score, start, run.options):
        log.warn(f"No evaluation beat the starting model, whose {name} was {start:.4g}.")


# The best weights


def add_to_checkpoint(run: Run, folder: Path) -> None:
    best = _best_weights(run)
    if best:
        ranks.on_first(lambda: _link_files(best, folder / _IN_CHECKPOINT))


def restore(run: Run) -> None:
    """Make the best weights of the checkpoint that is resumed the folder's own, in place of any later ones."""
    if not (run.resumed and run.progress.best_step and (run.resumed / _IN_CHECKPOINT).is_dir()):
        return
    best = run.resumed / _IN_CHECKPOINT
    _keep(run.folder, run.progress.best_step, lambda folder: ranks.on_first(lambda: _link_files(best, folder)))


def _best_weights(run: Run) -> Path | None:
    """Return their folder, if there is one. Every rank must call it."""
    return ranks.on_first(lambda: _find(run.folder, run.progress.best_step))


def _find(folder: Path, step: int) -> Path | None:
    """Someone may take `best-STEP/` away to try it, and then a checkpoint may still have its files."""
    places = [folder / f"best-{step}"]
    for path in output_folder.checkpoints(folder):
        with suppress(UserError):  # an older checkpoint may be damaged
            saved = read_json(path / "state.json").get("progress", {})
            if saved.get("best_step") == step:
                places.append(path / _IN_CHECKPOINT)
    return next((place for place in places if list(place.glob("*.safetensors"))), None)


def _keep(folder: Path, step: int, save: output_folder.Writer) -> None:
    output_folder.write_together(folder, save, f"best-{step}")
    ranks.on_first(lambda: manifest.discard_all(folder, rf"best-(?!{step}$)\d+"))


def _link_files(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for path in source.iterdir():
        if re.fullmatch(IN_A_SAVED_MODEL, path.name):  # and not a user's note, which would then be ours
            _link_or_copy(path, target / path.name)


def _link_or_copy(path: Path, new: Path) -> None:
    """A hard link takes no room. But people edit the small files, and an edit would show through every link."""
    if path.suffix == ".safetensors":
        with suppress(OSError):  # there are no links between file systems, nor on some
            os.link(path, new)
            return
    shutil.copy(path, new)
