"""KTO's baseline: how much likelier the model has made replies that do not belong to their prompts.

Each prompt of a step is given the reply of the row before it. The mean gain of these mismatched pairs, over the
starting policy, is taken before the step and over all of it. So it depends on neither the micro-batches nor the ranks.
"""

import math
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

import data
import losses
import model_utils
from support import log, ranks
from support.rows.encoding import Sequence

if TYPE_CHECKING:
    from train import Run

Steps = Generator[data.Step, None, None]

_AT_A_TIME = 128  # pairs on each rank; a held-out source is one long step


def with_baselines(steps: Steps, run: "Run", first: int) -> Steps:
    with closing(steps):
        for step, (batches, totals) in enumerate(steps, first):
            reference = run.dataset.mismatched_reference[step]
            yield data.Step(batches, with_baseline(totals, run, run.dataset, run.plan.numbers(step), reference))


def with_baseline(
    totals: data.Totals, run: "Run", dataset: data.Dataset, numbers: np.ndarray, reference: float
) -> data.Totals:
    """It stands for a KL divergence, which cannot be negative."""
    baseline = (_mean_log_prob(run, dataset, numbers) - float(reference)).clamp(min=0).float()
    return replace(totals, baseline=baseline, figures={"kl": baseline})


def _mean_log_prob(run: "Run", dataset: data.Dataset, numbers: np.ndarray) -> Tensor:
    """Of the mismatched replies. It stays on the device, so the host does not wait. Every rank must call it."""
    pairs = np.stack([numbers, np.roll(numbers, 1)], axis=1)
    sums = []
    with model_utils.evaluating(run.model, run.device):
        for some in np.array_split(pairs, math.ceil(len(pairs) / _AT_A_TIME / ranks.size())):
            examples = [_mismatched(dataset, pair) for pair in some]
            for batch in data.my_batches(examples, run.options, run.pad_id, run.device):
                sums.append(run.forward(batch, losses.reply_log_probs, run.options).flatten())
    widest = torch.float32 if run.device.type == "mps" else torch.float64
    return ranks.add_up(torch.cat(sums).sum(dtype=widest)) / len(numbers)


def _mismatched(dataset: data.Dataset, numbers: np.ndarray) -> data.Example:
    """One example's prompt and another's reply. As in TRL, a pair that comes out too long is cut."""
    asking, replying = dataset.take(numbers)
    limit = dataset.size
    prompt = asking.sequences[0]
    reply = replying.sequences[0]
    prompt_stop = np.flatnonzero(prompt.weights)[0]
    reply_start = np.flatnonzero(reply.weights)[0]
    ids = np.concatenate([prompt.ids[:prompt_stop], reply.ids[reply_start:]])
    weights = np.concatenate([prompt.weights[:prompt_stop], reply.weights[reply_start:]])
    return replace(asking, sequences=[Sequence(ids[:limit], weights[:limit])])


def fill_in_reference(
    scores: dict[str, Tensor], run: "Run", datasets: list[data.Dataset], signals: list[int] | None
) -> None:
    """Part of the reference pass: the starting policy's mean for each planned step, and for each held-out source."""
    counts = [run.plan.steps if dataset is run.dataset else 1 for dataset in datasets]
    for index, count in enumerate(counts):
        scores.setdefault(f"mismatched {index}", torch.full((count,), torch.nan, dtype=torch.float64))

    for index, dataset in enumerate(datasets):
        means = scores[f"mismatched {index}"]
        left = np.flatnonzero(means.isnan())
        with log.bar("Reference, mismatched", len(left), leave=False) as bar:
            for step in map(int, left):
                if any(ranks.gather(signals)):
                    return
                began = time.monotonic()
                numbers = run.plan.numbers(step) if dataset is run.dataset else np.arange(len(dataset))
                means[step] = _mean_log_prob(run, dataset, numbers).item()
                if dataset is run.dataset:
                    scores["seconds"] += time.monotonic() - began
                bar.update()
