"""KTO: learning from replies that are labelled true or false, with no pairs.

Its baseline is how much likelier the model has made replies that do not belong to their prompts. Each prompt of a step
is given the reply of the row before it, unless that is its own too. The mean gain of these mismatched pairs, over the
starting policy, is taken before the step and over all of it. So it depends on neither the micro-batches nor the ranks.
"""

import math
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

import data
import losses
import model_utils
from extras.methods import reference, stopping
from model import Table
from run import Run, Steps, combine_sources, mean_figures, planned_steps
from support import UserError, log, ranks
from support.batch import Batch, Example, Totals
from support.models.weights import Tensors
from support.options import Options
from support.rows.encoding import Sequence

_AT_A_TIME = 128  # pairs on each rank; a held-out source is one long step
_STORED = "mismatched pairs"  # the name of their scores. Under another rule for pairing, it must be another


def loss(batch: Batch, totals: Totals, options: Options, head: Table, hidden: Tensor) -> losses.Figures:
    """An example has one of a pair's two replies. A true one should gain more than the baseline, a false one less."""
    assert batch.reference is not None
    logps = losses.reply_log_probs(batch, options, head, hidden)
    is_there = losses.per_reply(batch, batch.weights.abs()) > 0
    rewards = options.beta * (logps - batch.reference) * is_there
    above = rewards - options.beta * totals.baseline

    if_true = options.desirable_weight * torch.sigmoid(-above[:, 0])
    if_false = options.undesirable_weight * torch.sigmoid(above[:, 1])
    of_each = torch.stack([if_true, if_false], dim=1) * is_there
    figures = {"loss": of_each.sum() / totals.examples}

    counts = {"chosen": totals.examples - totals.rejected, "rejected": totals.rejected}
    for side, (name, count) in enumerate(counts.items()):
        if count:
            figures[f"{name}_reward"] = rewards[:, side].sum() / count
            figures[f"{name}_logp"] = logps[:, side].sum() / count
    if all(counts.values()):
        figures["reward_margin"] = figures["chosen_reward"] - figures["rejected_reward"]
    return figures


class KTO:
    """The functions that give each step, and each held-out source, its baseline."""

    def __init__(self, options: Options) -> None:
        if options.batch_size == 1 and options.max_steps != 0:
            problem = f"--objective {options.objective} pairs each prompt with another row's reply"
            raise UserError(f"{problem}. Give --batch_size 2 or more.")
        self.scores: Tensors = {}  # the starting policy's

    def reference_pass(self, run: Run) -> None:
        self.scores = reference.reference_pass(run, _score_mismatched, f"{_STORED} 0")

    def steps(self, run: Run, first: int) -> Steps:
        with closing(planned_steps(run, first)) as steps:
            for step, (batches, totals) in enumerate(steps, first):
                now = _mean_log_prob(run, run.dataset, run.plan.numbers(step))
                yield data.Step(batches, _with_baseline(totals, now, self.scores[f"{_STORED} 0"][step]))

    def held_out_loss(self, run: Run) -> log.Metrics:
        means = []
        for index, dataset in enumerate(run.with_targets, 1):
            now = _mean_log_prob(run, dataset, np.arange(len(dataset)))
            totals = _with_baseline(dataset.all_totals, now, self.scores[f"{_STORED} {index}"][0])
            means.append(mean_figures(run, dataset, totals))
        return combine_sources(run, means)


def _with_baseline(totals: Totals, now: Tensor, at_the_start: Tensor) -> Totals:
    baseline = (now - float(at_the_start)).clamp(min=0).float()  # it stands for a KL divergence, so is never negative
    return replace(totals, baseline=baseline, figures={"kl": baseline})


def _mean_log_prob(run: Run, dataset: data.Dataset, numbers: np.ndarray) -> Tensor:
    """Score the mismatched replies. The mean stays on the device, so the host does not wait."""
    pairs = _pairs_for(dataset, numbers)
    if not len(pairs):
        return torch.zeros((), device=run.device)
    sums = []
    with model_utils.evaluating(run.model, run.device):
        for some in np.array_split(pairs, math.ceil(len(pairs) / _AT_A_TIME / ranks.size())):
            examples = [_mismatched(dataset, pair) for pair in some]
            for batch in data.my_batches(examples, run.options, run.pad_id, run.device):
                sums.append(run.forward(batch, losses.reply_log_probs, run.options).flatten())
    widest = torch.float32 if run.device.type == "mps" else torch.float64
    return ranks.add_up(torch.cat(sums).sum(dtype=widest)) / len(numbers)


def _pairs_for(dataset: data.Dataset, numbers: np.ndarray) -> np.ndarray:
    """Give each row the nearest before it that has another reply. There are no pairs if the whole data set has one."""

    def reply_of(number: int) -> bytes:
        [example] = dataset.take([number])
        ids, weights, _ = example.sequences[0]
        return ids[np.flatnonzero(weights)[0] :].tobytes()

    replies = list(map(reply_of, numbers))
    is_new = [reply != replies[index - 1] for index, reply in enumerate(replies)]
    starts = np.flatnonzero(is_new)  # of runs of one reply
    if len(starts):
        own_start = starts[starts.searchsorted(np.arange(len(numbers)), "right") - 1]
        return np.stack([numbers, numbers[own_start - 1]], axis=1)

    # The step has one reply, as a last step of one row has, so the other comes from outside it.
    earlier = ((numbers[0] - back) % len(dataset) for back in range(1, len(dataset)))
    other = next((number for number in earlier if reply_of(number) != replies[0]), None)
    return np.array([] if other is None else [(number, other) for number in numbers])


def _mismatched(dataset: data.Dataset, numbers: np.ndarray) -> Example:
    """Join one example's prompt and another's reply. As in TRL, a pair that comes out too long is cut."""
    asking, replying = dataset.take(numbers)
    limit = dataset.size
    prompt = asking.sequences[0]
    reply = replying.sequences[0]
    prompt_stop = np.flatnonzero(prompt.weights)[0]
    reply_start = np.flatnonzero(reply.weights)[0]
    ids = np.concatenate([prompt.ids[:prompt_stop], reply.ids[reply_start:]])
    weights = np.concatenate([prompt.weights[:prompt_stop], reply.weights[reply_start:]])
    return replace(asking, sequences=[Sequence(ids[:limit], weights[:limit])])


def _score_mismatched(scores: Tensors, run: Run) -> None:
    """Add the starting policy's mean for each held-out source and each planned step. So its cost grows with epochs."""
    datasets = [run.dataset, *run.with_targets]
    for index, dataset in enumerate(datasets):
        count = run.plan.steps if dataset is run.dataset else 1
        scores.setdefault(f"{_STORED} {index}", torch.full((count,), torch.nan, dtype=torch.float64))
    scores[f"{_STORED} 0"][: run.plan.start] = 0  # a branch does not take its parent's steps

    for index, dataset in enumerate(datasets):
        means = scores[f"{_STORED} {index}"]
        left = np.flatnonzero(means.isnan())
        with log.bar("Reference, mismatched", len(left), leave=False) as bar:
            for step in map(int, left):
                if stopping.is_signalled(run):
                    return
                began = time.monotonic()
                numbers = run.plan.numbers(step) if dataset is run.dataset else np.arange(len(dataset))
                means[step] = _mean_log_prob(run, dataset, numbers).item()
                if dataset is run.dataset:
                    scores["seconds"] += time.monotonic() - began
                bar.update()
