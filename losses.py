"""The objectives, as small functions of the targets' log-probabilities, which come from one chunk of logits at a time.

An objective is one record in OBJECTIVES. Its function returns `loss` and any other figures to log, already divided by
the totals of the whole step. So they simply add up over micro-batches and ranks, and the result does not depend on
how a step was split.

Shapes: N targets, E examples, D width, V vocabulary.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from model import Table, scaled
from support import budget, extra, hardware
from support.batch import Batch, Totals
from support.options import Options

Figures = dict[str, Tensor]
Loss = Callable[[Batch, Totals, Options, Table, Tensor], Figures]
# From the head, what it has projected of a chunk, and which targets those are, to a number for each. The score calls
# `head.logits` itself, so that it can be fused with what follows.
Score = Callable[[Table, Tensor, slice], Tensor]


def objective(batch: Batch, totals: Totals, options: Options, head: Table, hidden: Tensor) -> Figures:
    """Compute the objective's loss on one micro-batch. `hidden` (N, D) has the state that predicts each target."""
    chosen = OBJECTIVES[str(options.objective)]
    return chosen.loss(batch, totals, options, head, hidden)


def sum_over_batches(results: list[Figures]) -> dict[str, Any]:
    return {name: sum(figures[name] for figures in results) for name in results[0]}


def target_log_probs(batch: Batch, options: Options, head: Table, hidden: Tensor) -> Tensor:
    """Return each target's log-probability, (N,), in fp32. Any loss can be built on it."""
    parameters = trainable(head).values()
    return -Scores.apply(head, negative_log_likelihood(batch, options), hidden, *parameters)


# Supervised tuning


def sft(batch: Batch, totals: Totals, options: Options, head: Table, hidden: Tensor) -> Figures:
    """The loss is -(target_log_probs * batch.weights).sum() / totals.weight, by a faster road."""
    score = negative_log_likelihood(batch, options)
    if torch.is_grad_enabled():
        total = weighted_sum(head, hidden, score, batch.weights)
        return {"loss": total / totals.weight}

    # An evaluation also counts the targets that the model would have chosen.
    def loss_and_hit(head: Table, projected: Tensor, part: slice) -> Tensor:
        weights = batch.weights[part]
        hits = head.logits(projected).argmax(1) == batch.targets[part]
        losses = score(head, projected, part) * weights
        return torch.stack([losses, hits * weights.abs()], dim=1)

    both = in_chunks(head, hidden, loss_and_hit).scores
    loss, accuracy = both.sum(0) / totals.weight
    return {"loss": loss, "accuracy": accuracy}


# Preferences. A pair's loss is a function of three tensors of shape (E, 2), the chosen reply first:
#     logps      each reply's log-probability
#     reference  the same under the starting policy; None unless the objective's record says that it needs one
#     lengths    each reply's count of targets


class PairLoss(NamedTuple):
    losses: Tensor  # (E,)
    rewards: Tensor  # (E, 2), only to be logged


def margin(pairs: Tensor) -> Tensor:
    return pairs[:, 0] - pairs[:, 1]


def dpo(logps: Tensor, reference: Tensor, lengths: Tensor, options: Options) -> PairLoss:
    rewards = options.beta * (logps - reference)
    losses = -F.logsigmoid(margin(rewards))
    return PairLoss(losses, rewards)


def ipo(logps: Tensor, reference: Tensor, lengths: Tensor, options: Options) -> PairLoss:
    gap = margin((logps - reference) / lengths)
    losses = (gap - 0.5 / options.beta) ** 2
    rewards = options.beta * (logps - reference)
    return PairLoss(losses, rewards)


def simpo(logps: Tensor, reference: None, lengths: Tensor, options: Options) -> PairLoss:
    rewards = options.beta * logps / lengths
    losses = -F.logsigmoid(margin(rewards) - options.simpo_gamma)
    return PairLoss(losses, rewards)


def orpo(logps: Tensor, reference: None, lengths: Tensor, options: Options) -> PairLoss:
    mean = (logps / lengths).clamp(max=-1e-7)  # a certain reply has infinite odds
    log_odds = mean - torch.log(-torch.expm1(mean))
    losses = -options.beta * F.logsigmoid(margin(log_odds))
    return PairLoss(losses, options.beta * mean)


def _mean_over_pairs(
    pair_loss: Callable[..., PairLoss],
    adds_sft: bool,
    batch: Batch,
    totals: Totals,
    options: Options,
    head: Table,
    hidden: Tensor,
) -> Figures:
    logps = reply_log_probs(batch, options, head, hidden)
    lengths = per_reply(batch, batch.weights.abs())
    lengths = lengths.clamp(min=1e-6)  # a filler has no targets
    losses, rewards = pair_loss(logps, batch.reference, lengths, options)

    of_each_pair = {
        "loss": losses,
        "reward_accuracy": margin(rewards) > 0,
        "reward_margin": margin(rewards),
        "chosen_reward": rewards[:, 0],
        "rejected_reward": rewards[:, 1],
        "chosen_logp": logps[:, 0],
        "rejected_logp": logps[:, 1],
    }
    figures = {}
    for name, values in of_each_pair.items():
        figures[name] = (values * batch.real).sum() / totals.examples

    if adds_sft:  # that term is a mean over the chosen replies' targets, not over pairs
        chosen = logps[:, 0].sum()
        figures["loss"] = figures["loss"] - chosen / totals.weight
    return figures


def reply_log_probs(batch: Batch, options: Options, head: Table, hidden: Tensor) -> Tensor:
    logps = target_log_probs(batch, options, head, hidden)
    return per_reply(batch, logps * batch.weights)


def per_reply(batch: Batch, values: Tensor) -> Tensor:
    """Sum a value of each target (N,) over each pair's two replies (E, 2)."""
    sums = values.new_zeros(2 * len(batch.real))
    return sums.index_add(0, batch.replies, values).view(-1, 2)


# The table


@dataclass(frozen=True)
class Objective:
    loss: Loss
    takes: str = "sft"  # its examples: "sft", "pairs", "labelled", or "prompts" that the model replies to
    needs_reference: bool = False  # the starting policy scores each reply before the first step
    learning_rate: float = 2e-5  # the defaults
    lora_learning_rate: float = 2e-4
    needs_reward: bool = False  # it learns from the advantages that --reward gives the model's replies


def on_pairs(pair_loss: Callable[..., PairLoss], needs_reference: bool, adds_sft: bool = False) -> Objective:
    return Objective(partial(_mean_over_pairs, pair_loss, adds_sft), "pairs", needs_reference, **_GENTLE)


def loss_in(module: str) -> Loss:
    """Return the function `loss` of an extra, which is imported at its first call."""
    return lambda *arguments: extra(module, "This objective").loss(*arguments)


_GENTLE: dict[str, Any] = {"learning_rate": 1e-6, "lora_learning_rate": 1e-5}  # the defaults after supervised tuning

OBJECTIVES = {
    "sft": Objective(sft),
    "dpo": on_pairs(dpo, needs_reference=True),
    "ipo": on_pairs(ipo, needs_reference=True),
    "orpo": on_pairs(orpo, needs_reference=False, adds_sft=True),
    "simpo": on_pairs(simpo, needs_reference=False),
    "kto": Objective(loss_in("extras.methods.kto"), "labelled", needs_reference=True, **_GENTLE),
    "grpo": Objective(loss_in("extras.methods.grpo"), "prompts", needs_reward=True, **_GENTLE),
}


# The head, in chunks. All the logits at once, (N, V) in fp32, would be the largest tensor of the run by far.


@hardware.fused
def cross_entropy(head: Table, projected: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
    # This is the only cast of logits to fp32, and it is of one chunk.
    logits = head.logits(projected).float()
    return F.cross_entropy(scaled(logits, 1 / temperature), targets, reduction="none")


def negative_log_likelihood(batch: Batch, options: Options, temperature: float = 1.0) -> Score:
    """Return the score that is a target's negative log-likelihood."""
    function = hardware.compiled_once(cross_entropy) if options.compile else cross_entropy
    return lambda head, projected, part: function(head, projected, batch.targets[part], temperature)


def weighted_sum(head: Table, hidden: Tensor, score: Score, weights: Tensor) -> Tensor:
    parameters = trainable(head).values()
    if hidden.dtype == torch.float16:  # its gradients must wait for the loss scale, or they leave fp16's range
        scores = Scores.apply(head, score, hidden, *parameters)
        return (scores * weights).sum()
    return WeightedSum.apply(head, score, weights, hidden, *parameters)


def trainable(head: Table) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in head.named_parameters() if parameter.requires_grad}


class Chunked(NamedTuple):
    scores: Tensor  # (N,)
    gradients: list[Tensor]  # for `hidden`, and then for each of the head's trainable parameters


def in_chunks(head: Table, hidden: Tensor, score: Score, weights: Tensor | None = None) -> Chunked:
    """Compute each target's score, and with `weights` also the gradients of the scores' weighted sum."""
    most = budget.chunk_size(head, hidden.dtype, hidden.device)
    count = math.ceil(len(hidden) / most)
    size = math.ceil(len(hidden) / count)  # even chunks, so that the last is not tiny

    # Autocast would cast the matrix anew for every chunk.
    matrix = head.matrix(hidden.dtype)
    hidden = hidden.detach().requires_grad_()

    # Autograd would make a whole gradient of the matrix for each chunk. It is asked only for the small ones.
    wants_gradients = weights is not None
    parameters = trainable(head) if wants_gradients else {}
    shapes = {name: matrix.shape if name == "weight" else one.shape for name, one in parameters.items()}
    sums = {name: matrix.new_zeros(shape, dtype=torch.float32) for name, shape in shapes.items()}
    small = {name: one for name, one in parameters.items() if name != "weight"}
    for_hidden = []

    def one_chunk(part: slice) -> Tensor:
        """A function of its own, so that a chunk's logits are freed before the next are made."""
        with torch.set_grad_enabled(wants_gradients), hardware.autocast(hidden.dtype, hidden.device):
            states = hidden[part]
            projected = head.project(states, matrix)  # (n, V)
            values = score(head, projected, part)
        if weights is None:
            return values

        inputs = [states, projected, *small.values()]
        for_states, for_projected, *for_small = torch.autograd.grad(values, inputs, weights[part])
        for_hidden.append(for_states)
        for name, gradient in zip(small, for_small):
            sums[name] += gradient
        if "weight" in sums:
            hardware.add_product(sums["weight"], for_projected.T, states.detach())
        return values.detach()

    starts = range(0, len(hidden), size)
    scores = [one_chunk(slice(start, start + size)) for start in starts]
    # Not a slice: to a view, autograd could not add a tied embedding's gradient in place.
    unpadded = [sums[name].resize_(one.shape) for name, one in parameters.items()]
    gradients = [torch.cat(for_hidden), *unpadded] if wants_gradients else []
    return Chunked(torch.cat(scores), gradients)


class Scores(torch.autograd.Function):
    """Scores that any loss can be built on. Backward computes each chunk of logits again."""

    @staticmethod
    def forward(ctx: Any, head: Table, score: Score, hidden: Tensor, *parameters: Tensor) -> Tensor:
        # The head's parameters are inputs only so that autograd sends their gradients on.
        ctx.head = head
        ctx.score = score
        ctx.save_for_backward(hidden)
        return in_chunks(head, hidden, score).scores

    @staticmethod
    def backward(ctx: Any, *weights: Tensor) -> Any:
        [hidden] = ctx.saved_tensors
        result = in_chunks(ctx.head, hidden, ctx.score, weights[0])
        return None, None, *result.gradients


class WeightedSum(torch.autograd.Function):
    """A weighted sum of scores. The weights are known, so forward makes the gradients and saves a matmul."""

    @staticmethod
    def forward(ctx: Any, head: Table, score: Score, weights: Tensor, hidden: Tensor, *parameters: Tensor) -> Tensor:
        scores, ctx.gradients = in_chunks(head, hidden, score, weights)
        return (scores * weights).sum()

    @staticmethod
    def backward(ctx: Any, *scale: Tensor) -> Any:
        # With no other holder, autograd can take each of these as a parameter's .grad without copying it.
        gradients = ctx.gradients
        ctx.gradients = None
        for gradient in gradients:
            gradient.mul_(scale[0])
        return None, None, None, *gradients
