"""--load_best_model_at_end and early stopping: judging each evaluation, and keeping the weights of the best.

The best weights so far are in the output folder, as `best-STEP/`. Each checkpoint has its own links to their files, so
a run that is resumed from any checkpoint, anywhere, knows just what the unbroken run knew at that step.
"""

import math
import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

from support import UserError, log, ranks, read_json
from support.log import Metrics, Progress
from support.options import BestOptions, LogOptions
from support.runs import atomic, manifest, output_folder

_IN_CHECKPOINT = "best"


def is_wanted(options: BestOptions) -> bool:
    return options.load_best_model_at_end or options.early_stopping_patience > 0


def check(options: BestOptions, logging: LogOptions, has_held_out: bool) -> None:
    if not is_wanted(options):
        return
    flag = "--load_best_model_at_end" if options.load_best_model_at_end else "--early_stopping_patience"
    if not has_held_out:
        raise UserError(f"{flag} needs rows to evaluate on. Give --eval_data or --val_size.")
    if logging.eval_strategy == "no":
        raise UserError(f"{flag} compares evaluations, so --eval_strategy must be steps or epoch.")


def consider(figures: Metrics, progress: Progress, options: BestOptions, folder: Path, save: atomic.Writer) -> None:
    """Judge an evaluation, and keep the weights if it is the best yet. Every rank must call it."""
    if not is_wanted(options) or progress.judged_step == progress.step:
        return
    progress.judged_step = progress.step
    score = figures[metric_among(list(figures), options)]
    if progress.step == 0:  # it is only there to compare with: nobody trains in order to get the starting model
        progress.start_score = score if math.isfinite(score) else None
    elif not math.isfinite(score):
        progress.since_best += 1
    elif progress.best_score is None or _beats(score, progress.best_score, options):
        progress.best_score = score
        progress.best_step = progress.step
        progress.since_best = 0
        if options.load_best_model_at_end:
            _keep(folder, progress.step, save)
    else:
        progress.since_best += 1


def metric_among(names: list[str], options: BestOptions) -> str:
    """As in Trainer, the name may leave out its `eval_`."""
    wanted = options.metric_for_best_model
    for name in (wanted, f"eval_{wanted}", wanted.removeprefix("eval_")):
        if name in names:
            return name
    raise UserError(f"--metric_for_best_model takes one of {', '.join(names)} in this run, not '{wanted}'.")


def _beats(score: float, other: float, options: BestOptions) -> bool:
    wants_more = options.greater_is_better
    if wants_more is None:
        wants_more = not options.metric_for_best_model.endswith(("loss", "perplexity"))
    return score > other if wants_more else score < other


def is_out_of_patience(progress: Progress, options: BestOptions) -> bool:
    return 0 < options.early_stopping_patience <= progress.since_best


def weights_in(folder: Path, progress: Progress, options: BestOptions) -> Path | None:
    """Where the best weights are, if they are kept. Every rank must call it."""
    if not options.load_best_model_at_end or not progress.best_step:
        return None
    found = ranks.on_first(partial(_find, folder, progress.best_step))
    if not found:
        _forget(progress, "have been removed")
    return found


def _find(folder: Path, step: int) -> Path | None:
    """Someone may take `best-STEP/` away to try it, and then a checkpoint may still have its files."""
    places = [folder / f"best-{step}"]
    for checkpoint in output_folder.checkpoints(folder):
        with suppress(UserError):  # an older checkpoint may be damaged
            saved = read_json(checkpoint / "state.json").get("progress", {})
            if saved.get("best_step") == step:
                places.append(checkpoint / _IN_CHECKPOINT)
    return next((place for place in places if list(place.glob("*.safetensors"))), None)


def _forget(progress: Progress, fate: str) -> None:
    log.warn(f"The best weights, of step {progress.best_step}, {fate}. The best of the later evaluations is kept.")
    progress.best_score = None
    progress.best_step = 0
    progress.since_best = 0


def _keep(folder: Path, step: int, save: atomic.Writer) -> None:
    with atomic.draft_in(folder) as draft:
        atomic.require_files(draft, save(draft))

    def replace_the_old() -> None:
        manifest.put(folder, draft, f"best-{step}")
        manifest.discard_all(folder, rf"best-(?!{step}$)\d+")

    ranks.on_first(replace_the_old)


def link_into(checkpoint: Path, best: Path) -> None:
    """On the first rank, as a checkpoint is written."""
    _link_files(best, checkpoint / _IN_CHECKPOINT)


def restore(checkpoint: Path, folder: Path, progress: Progress, options: BestOptions, is_whole: bool) -> None:
    """Make the checkpoint's best the folder's own, in place of any that came after it. Every rank must call it."""
    if not options.load_best_model_at_end or not progress.best_step:
        return
    if not is_whole:
        _forget(progress, f"are damaged in {checkpoint}")
        return
    link = partial(_link_files, checkpoint / _IN_CHECKPOINT)
    _keep(folder, progress.best_step, lambda draft: ranks.on_first(partial(link, draft)))


def _link_files(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for path in source.iterdir():
        if manifest.NAMES.fullmatch(f"adapter/{path.name}"):  # and not a user's note, which would then be ours
            _link_or_copy(path, target / path.name)


def _link_or_copy(path: Path, new: Path) -> None:
    """A hard link takes no room. But people edit the small files, and an edit would show through every link."""
    if path.suffix == ".safetensors":
        with suppress(OSError):  # there are no links between file systems, nor on some
            os.link(path, new)
            return
    shutil.copy(path, new)


def report(progress: Progress, options: BestOptions, steps: int) -> Metrics:
    """Say how the run ended. Returns what that adds to its last line of metrics."""
    if not is_wanted(options):
        return {}
    name = options.metric_for_best_model
    if progress.step < steps:
        log.say(
            f"Stopped early, after step {progress.step}: {progress.since_best} evaluations brought no better {name}."
        )
    if progress.best_score is None:
        log.warn(f"No step is known to have the best {name}, so the export is the last step's.")
        return {}

    best = f"The best {name} was {progress.best_score:.4g}, after step {progress.best_step}"
    if options.load_best_model_at_end:
        log.say(f"{best}, and that is the export.")
    else:
        log.say(f"{best}. The export is the last step's; --load_best_model_at_end would keep the best.")
    start = progress.start_score
    if start is not None and not _beats(progress.best_score, start, options):
        log.warn(f"No evaluation beat the starting model, whose {name} was {start:.4g}.")
    return {"best_step": progress.best_step, "best_metric": progress.best_score}
