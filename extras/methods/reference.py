"""The reference pass: the starting policy scores each reply once, before the first step, so no second model is held.

The scores are kept in the output folder for a resume. The file's name ends with its checksum, and not with
.safetensors, since vLLM would load it as weights. In it, "0" has the training rows' scores, "1" and on those of the
held-out sources, and "seconds" the time taken. A score that a signal left undone is NaN, and the next start goes on
with it.
"""

import time
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

import data
import losses
import model_utils
from extras.methods import stopping
from extras.weights.earlier_weights import go_back_to
from run import Interrupted, Run
from support import files, log, ranks
from support.batch import FILLER
from support.models import weights
from support.models.weights import Tensors
from support.runs import manifest


def reference_pass(run: Run, add_more: Callable[[Tensors, Run], None] | None = None, key_of_more: str = "") -> Tensors:
    """Give each data set its `reference`, and return all that is stored. `add_more` may score more things."""
    if not run.plan.steps:
        log.warn("With no steps the model is its own reference, so rewards are 0. Compare the log-probabilities.")

    datasets = [run.dataset, *run.with_targets]
    stem = _stem_for(run, datasets)
    scores = _read(stem)
    lacks_more = add_more and key_of_more not in scores
    if not scores or lacks_more or any(tensor.isnan().any() for tensor in scores.values()):
        if run.resumed:  # the scores were lost, and the model has moved on. So go back to the starting weights
            model_utils.load(run.model, run.blueprint, run.first_seed)
        _fill_in(scores, run)
        if add_more:
            add_more(scores, run)
        ranks.on_first(lambda: _write(stem, scores))
        if run.resumed:
            go_back_to(run.model, run.resumed)
    if stopping.is_signalled(run):
        raise Interrupted("the reference pass so far")

    for index, dataset in enumerate(datasets):
        dataset.reference = scores[str(index)].numpy()
    if scores["seconds"] and not run.step:
        run.log.write(0, {"reference_seconds": scores["seconds"].item()})
    return scores


def _fill_in(scores: Tensors, run: Run) -> None:
    passes = [(run.dataset, _steps_to_score(run.plan, len(run.dataset)))]
    passes += [(dataset, dataset.groups()) for dataset in run.with_targets]

    if not scores:
        scores["seconds"] = torch.tensor(0.0)
        for index, (dataset, steps) in enumerate(passes):
            scores[str(index)] = torch.zeros(len(dataset), 2)
            for numbers in steps:
                scores[str(index)][numbers] = torch.nan

    for index, (dataset, steps) in enumerate(passes):
        known = scores[str(index)]
        left = [numbers for numbers in steps if known[numbers].isnan().any()]
        if not left:
            continue
        started = time.monotonic()
        found = _score(run, dataset, left)
        scores[str(index)] = torch.where(found.isnan(), known, found)
        if dataset is run.dataset:
            scores["seconds"] += time.monotonic() - started
        if stopping.is_signalled(run):
            return


def _steps_to_score(plan: data.Plan, count: int) -> list[np.ndarray]:
    """Return the steps in which the plan first meets the examples that this run needs. A branch may need only some.

    A pair is so scored in the micro-batch where it is first trained on, and in eager mode the first loss is ln 2.
    """
    is_wanted = np.zeros(count, bool)
    for step in range(plan.start, plan.steps):
        is_wanted[plan.numbers(step)] = True

    steps = []
    for numbers in map(plan.numbers, range(plan.firsts[0], plan.steps)):
        if is_wanted[numbers].any():
            steps.append(numbers)
            is_wanted[numbers] = False
    return steps


def _score(run: Run, dataset: data.Dataset, steps: list[np.ndarray]) -> Tensor:
    """Return the log-probabilities (examples, 2), on every rank. An example that is not reached gets NaN."""
    count = sum(map(len, steps))
    run.log.say(f"Reference pass: {count:,} {'pairs' if run.objective.takes == 'pairs' else 'replies'}")
    results = []
    with model_utils.evaluating(run.model, run.device), log.bar("Reference", count, leave=False) as bar:
        for batches, totals in run.feed(dataset, steps):
            results += [(batch.numbers, run.forward(batch, losses.reply_log_probs, run.options)) for batch in batches]
            bar.update(totals.examples)
            if stopping.is_signalled(run):
                break

    # A repeated pair may be scored on several ranks, so each rank says which it has met.
    scores = torch.zeros(len(dataset), 2)
    met = torch.zeros(len(dataset), 1)
    for numbers, logps in results:
        if FILLER.number not in numbers:
            scores[numbers] = logps.cpu()
            met[numbers] = 1
    return ranks.add_up(scores) / ranks.add_up(met)


# The file


def _stem_for(run: Run, datasets: list[data.Dataset]) -> Path:
    """Name the file by all that decides which replies are scored, and by what model."""
    options = run.options
    about = [  # this order is part of the stored format
        options.seed,
        options.shuffle,
        options.batch_size,
        options.batch_tokens,
        options.max_seq_length,
        run.plan.steps,
        run.record["model_fingerprint"],
        run.record["model_config"],
        [dataset.fingerprint for dataset in datasets],
    ]
    if options.seed_of_data != options.seed or run.parent:
        about += [options.seed_of_data, run.parent.get("seal")]
    return run.folder / f"reference-{sha256(repr(about).encode()).hexdigest()[:16]}"


def _read(stem: Path) -> Tensors:
    """Return nothing unless there is an undamaged file. Every rank must call it."""

    def find_undamaged() -> Path | None:
        paths = stem.parent.glob(f"{stem.name}_*")
        return next((path for path in paths if path.name.endswith(f"_{files.checksum(path)}")), None)

    path = ranks.on_first(find_undamaged)
    found = weights.contents(path) if path else {}
    return {name: stored.read().clone() for name, stored in found.items()}


def _write(stem: Path, scores: Tensors) -> None:
    folder = stem.parent
    temporary = files.temporary_path(folder)
    with files.open_private(temporary, "wb") as file:
        file.write(safetensors.torch.save(scores))
    files.sync(temporary)
    name = f"{stem.name}_{files.checksum(temporary)}"
    manifest.put(folder, temporary, name)
    manifest.discard_all(folder, rf"(?!{name}$){stem.name}_\d+")
