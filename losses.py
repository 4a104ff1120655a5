"""The objectives, as small functions of the targets' log-probabilities, which come from one chunk of logits at a time.

An objective returns its `loss` and other figures, already divided by the totals of the whole step. So they simply
add up over micro-batches and ranks, and the result does not depend on how a step was split.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from data import Batch, Totals
from model import Table
from model_utils import autocast, compiled
from support import budget, hardware
from support.options import Options

Score = Callable[[Tensor, slice], Tensor]  # a chunk's logits (n, V), and which targets they are -> a number for each
NEEDS_REFERENCE = ("dpo", "ipo")


def objective(batch: Batch, totals: Totals, options: Options, head: Table, hidden: Tensor) -> dict[str, Tensor]:
    if options.objective == "sft":
        return sft(batch, totals, options, head, hidden)
    return preference(batch, totals, options, head, hidden)


def sft(batch: Batch, totals: Totals, options: Options, head: Table, hidden: Tensor) -> dict[str, Tensor]:
    if torch.is_grad_enabled():
        return {"loss": weighted_sum(head, hidden, surprise(batch, options), batch.weights) / totals.weight}

    def both(logits: Tensor, part: slice) -> Tensor:
        return torch.stack([surprise(batch, options)(logits, part), logits.argmax(1) == batch.targets[part]], dim=1)

    loss, accuracy = (in_chunks(head, hidden, both)[0] * batch.weights[:, None]).sum(0) / totals.weight
    return {"loss": loss, "accuracy": accuracy}


def preference(batch: Batch, totals: Totals, options: Options, head: Table, hidden: Tensor) -> dict[str, Tensor]:
    """Tensors here are (pairs, 2): chosen, then rejected."""
    logps, lengths = reply_log_probs(batch, options, head, hidden), per_reply(batch, batch.weights).clamp(min=1e-6)
    losses, rewards = PREFERENCES[str(options.objective)](logps, batch.reference, lengths, options)
    figures = {
        "loss": losses, "reward_accuracy": margin(rewards) > 0, "reward_margin": margin(rewards),
        "chosen_reward": rewards[:, 0], "rejected_reward": rewards[:, 1],
        "chosen_logp": logps[:, 0], "rejected_logp": logps[:, 1],
    }  # fmt: skip
    sums = {name: (values * batch.real).sum() / totals.examples for name, values in figures.items()}
    if options.objective == "orpo":  # its SFT term is a mean over the chosen replies' targets, not over pairs
        sums["loss"] = sums["loss"] - logps[:, 0].sum() / totals.weight
    return sums


def margin(pairs: Tensor) -> Tensor:
    return pairs[:, 0] - pairs[:, 1]


def dpo(logps: Tensor, reference: Tensor, lengths: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    rewards = options.beta * (logps - reference)
    return -F.logsigmoid(margin(rewards)), rewards


def ipo(logps: Tensor, reference: Tensor, lengths: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    return (margin((logps - reference) / lengths) - 0.5 / options.beta) ** 2, options.beta * (logps - reference)


def simpo(logps: Tensor, reference: Tensor, lengths: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    rewards = options.beta * logps / lengths
    return -F.logsigmoid(margin(rewards) - options.simpo_gamma), rewards


def orpo(logps: Tensor, reference: Tensor, lengths: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    mean = (logps / lengths).clamp(max=-1e-7)  # a certain reply has infinite odds
    log_odds = mean - torch.log(-torch.expm1(mean))
    return -options.beta * F.logsigmoid(margin(log_odds)), options.beta * mean


PREFERENCES = {"dpo": dpo, "ipo": ipo, "simpo": simpo, "orpo": orpo}


def per_reply(batch: Batch, values: Tensor) -> Tensor:
    return values.new_zeros(2 * len(batch.real)).index_add(0, batch.replies, values).view(-1, 2)


def reply_log_probs(batch: Batch, options: Options, head: Table, hidden: Tensor) -> Tensor:
    surprises = Scores.apply(head, surprise(batch, options), hidden, *trainable(head).values())
    return per_reply(batch, -surprises * batch.weights)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets, reduction="none")  # the only cast of logits to fp32: one chunk


@cache
def compiled_cross_entropy() -> Any:
    return compiled(cross_entropy)


def surprise(batch: Batch, options: Options) -> Score:
    function = compiled_cross_entropy() if options.compile else cross_entropy
    return lambda logits, part: function(logits, batch.targets[part])


def weighted_sum(head: Table, hidden: Tensor, score: Score, weights: Tensor) -> Tensor:
    if hidden.dtype == torch.float16:  # its gradients must wait for the loss scale, or they leave fp16's range
        return (Scores.apply(head, score, hidden, *trainable(head).values()) * weights).sum()
    return WeightedSum.apply(head, score, weights, hidden, *trainable(head).values())


def trainable(head: Table) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in head.named_parameters() if parameter.requires_grad}


def in_chunks(head: Table, hidden: Tensor, score: Score, weights: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
    """Each target's score. With `weights`, also the gradients of their weighted sum: for `hidden`, then the head."""
    count = -(-len(hidden) // budget.chunk_size(head.config.vocab, hidden.device))
    size = -(-len(hidden) // count)
    scores, for_hidden = [], []
    matrix = head.weight.detach().to(hidden.dtype)
    small = {name: parameter for name, parameter in trainable(head).items() if name != "weight"}
    sums = {name: torch.zeros_like(p, dtype=torch.float32) for name, p in trainable(head).items() if weights is not None}
    for start in range(0, len(hidden), size):
        part = slice(start, start + size)
        with torch.set_grad_enabled(weights is not None), autocast(hidden.dtype, hidden.device):
            chunk = hidden.detach().requires_grad_()[part]
            projected = head.project(chunk, matrix)
            values = score(head.logits(projected), part)
        scores.append(values.detach())
        if weights is not None:
            first, for_projected, *rest = torch.autograd.grad(values, [chunk, projected, *small.values()], weights[part])
            for_hidden.append(first)
            for name, gradient in zip(small, rest):
                sums[name] += gradient
            if "weight" in sums:
                hardware.add_product(sums["weight"], for_projected.T, chunk.detach())
            del for_projected
        del projected, values
    return torch.cat(scores), [torch.cat(for_hidden), *sums.values()] if for_hidden else []


class Scores(torch.autograd.Function):
    """Scores that any loss can be built on. Backward computes each chunk of logits again."""

    @staticmethod
    def forward(ctx: Any, head: Table, score: Score, hidden: Tensor, *parameters: Tensor) -> Tensor:
        ctx.head, ctx.score = head, score
        ctx.save_for_backward(hidden)
        return in_chunks(head, hidden, score)[0]

    @staticmethod
    def backward(ctx: Any, *weights: Tensor) -> Any:
        return None, None, *in_chunks(ctx.head, ctx.saved_tensors[0], ctx.score, weights[0])[1]


class WeightedSum(torch.autograd.Function):
    """A weighted sum of scores. The weights are known, so forward makes the gradients and saves a matmul."""

    @staticmethod
    def forward(ctx: Any, head: Table, score: Score, weights: Tensor, hidden: Tensor, *parameters: Tensor) -> Tensor:
        scores, ctx.gradients = in_chunks(head, hidden, score, weights)
        return (scores * weights).sum()

    @staticmethod
    def backward(ctx: Any, *scale: Tensor) -> Any:
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, None, *(gradient.mul_(scale[0]) for gradient in gradients)
