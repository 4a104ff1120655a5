"""Mixtures of experts. A router sends each token to a few of many small MLPs, and their outputs are summed by weight.

No token is ever dropped. Each (token, chosen expert) is a *visit*. The visits are sorted by expert, so that one
grouped matmul runs every expert on its own stretch of them. The stretches' ends stay on the device, so the host does
not wait. An expert with no visits has an empty stretch and a gradient of zeros, so all ranks do the same work.

Shapes: T tokens, D width, E experts, C chosen for each token, I an expert's width, R LoRA's rank.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers import stacked
from model import ACTIVATIONS, Block, Decoder, Linear, Norm, recomputed
from support import UserError, hardware, ranks
from support.models.families import Config, Layer
from support.models.rotary import Settings

_ALIGNMENT = 16  # bytes; grouped_mm takes only rows that are a multiple of it


@dataclass(frozen=True)
class Sizes:
    count: int
    per_token: int
    width: int  # of one expert's MLP
    renormalised: bool  # the chosen experts' weights sum to 1
    limit: float  # gpt-oss clamps what goes into the activation
    sharpness: float  # and has a steeper sigmoid in it

    def kept(self) -> int:
        """Count the numbers that backward needs of each token: the chosen experts' gates and ups, and the chances."""
        return self.per_token * 2 * self.width + 2 * self.count

    def in_hand(self, model_width: int) -> int:
        """Count the numbers that a token takes only while this layer runs: its copies, and their gradients."""
        return self.per_token * (2 * model_width + 3 * self.width)


def sizes_in(given: Settings, index: int) -> Sizes | None:
    """Return the sizes of this layer's experts, or None if it is dense."""
    count = given.get("num_local_experts") or given.get("num_experts")
    if not count or not given.get("enable_moe_block", True):
        return None
    if index in (given.get("mlp_only_layers") or []) or (index + 1) % given.get("decoder_sparse_step", 1):
        return None

    per_token = given.get("top_k_experts") or given["num_experts_per_tok"]
    if not 0 < per_token <= count:
        raise UserError(f"config.json sends each token to {per_token} experts, but there are {count}.")
    return Sizes(
        count=count,
        per_token=per_token,
        width=given.get("moe_intermediate_size") or given["intermediate_size"],
        renormalised=given.get("norm_topk_prob", True),
        limit=given.get("swiglu_limit", 0.0),
        sharpness=given.get("swiglu_alpha", 1.0),
    )


# The stacked matrices


def grouped_product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply each stretch of `x` (visits, inputs) by its own of `matrices` (E, inputs, outputs)."""
    if has_grouped_kernel(x, matrices):
        return F.grouped_mm(x, matrices, offs=ends)
    stretches = x.tensor_split(ends[:-1].tolist())  # here the host does wait
    return torch.cat([stretch @ matrix for stretch, matrix in zip(stretches, matrices)])


def has_grouped_kernel(x: Tensor, matrices: Tensor) -> bool:
    if x.dtype == torch.float64 or any(size * x.itemsize % _ALIGNMENT for size in matrices.shape[1:]):
        return False
    if torch.compiler.is_compiling() and x.dtype != torch.bfloat16:
        raise NotImplementedError("experts compile only in bf16")
    return x.is_cpu or (x.is_cuda and hardware.is_ampere_or_newer(x.device))


class Stack(nn.Module):
    """One `Linear` for each expert. Its bias is left to the caller, who can add it more cheaply."""

    def __init__(
        self, count: int, inputs: int, outputs: int, bias: bool, transposed: bool, device: str | None = None
    ) -> None:
        super().__init__()
        self.count = count
        self.inputs = inputs
        self.outputs = outputs
        self.transposed = transposed
        shape = (count, inputs, outputs) if transposed else (count, outputs, inputs)
        self.weight = nn.Parameter(torch.empty(shape, device=device).normal_(std=0.02))
        self.bias = nn.Parameter(torch.zeros(count, outputs)) if bias else None

    def matrices(self, dtype: torch.dtype) -> Tensor:
        """Return (E, inputs, outputs) in the compute type. Autocast does not know the grouped matmul."""
        weight = self.weight.to(dtype)
        return weight if self.transposed else weight.mT

    def forward(self, x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        """The caller casts the `matrices`, so that recomputing `x` in backward does not cast them again."""
        return grouped_product(x, matrices, ends)

    def with_lora(self, rank: int, scale: float, dropout: float) -> "LoraStack":
        return LoraStack(self, rank, scale)


class LoraStack(Stack):
    """Each expert has two factors of its own."""

    def __init__(self, base: Stack, rank: int, scale: float) -> None:
        super().__init__(base.count, base.inputs, base.outputs, False, base.transposed, "meta")
        self.weight = base.weight
        self.bias = base.bias
        self.scale = scale
        self.lora_A = nn.Parameter(torch.empty(base.count * rank, base.inputs))
        self.lora_B = nn.Parameter(torch.empty(base.outputs, rank * base.count))

    def forward(self, x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        a, b = stacked.factors(self.lora_A.to(x.dtype), self.lora_B.to(x.dtype), self.count)

        # Zeros widen a small rank to what the grouped matmul takes.
        more = -a.shape[1] % (_ALIGNMENT // x.itemsize)
        a = _in_order(F.pad(a, (0, 0, 0, more)))
        b = _in_order(F.pad(b, (0, more)))
        narrow = grouped_product(x, a.mT, ends) * self.scale
        update = grouped_product(narrow, b.mT, ends)
        return update + grouped_product(x, matrices, ends)


def _in_order(matrices: Tensor) -> Tensor:
    """Make them contiguous for the grouped matmul. The compiler takes `contiguous` as a hint, but obeys strides."""
    _, rows, columns = matrices.shape
    return matrices.contiguous().as_strided(matrices.shape, (rows * columns, columns, 1))


# From tokens to visits, and back


class Visits(NamedTuple):
    """V is T * C, and a few more where idle visits, of weight zero, fill up the stretches."""

    token: Tensor  # (V,) whose each visit is
    place: Tensor  # (T, C) where each token's visits are
    expert: Tensor  # (V,) ascending
    weight: Tensor  # (V,)
    ends: Tensor  # (E,) of each expert's stretch
    counts: Tensor  # (E,) of the real visits in it


def sort_visits(chosen: Tensor, weights: Tensor, count: int, multiple: int = 1) -> Visits:
    """`chosen` (T, C) are each token's experts, and `weights` theirs. Stretches are filled up to a `multiple`."""
    arange = partial(torch.arange, device=chosen.device)
    expert, order = chosen.flatten().sort(stable=True)
    real_ends = torch.searchsorted(expert, arange(count), right=True)
    counts = real_ends.diff(prepend=real_ends.new_zeros(1))

    # The host must know the total without waiting. So it allows for the most filling, and the last expert has the rest.
    filling = -counts % multiple
    total = len(order) + count * (multiple - 1)
    ends = torch.cat([(real_ends + filling.cumsum(0))[:-1], real_ends.new_full((1,), total)])
    filled_before = filling.cumsum(0) - filling
    place = torch.empty_like(order).scatter(0, order, arange(len(order)) + filled_before[expert])

    return Visits(
        token=order.new_zeros(total).scatter(0, place, arange(len(order)) // chosen.shape[1]),
        place=place.view_as(chosen),
        expert=torch.searchsorted(ends, arange(total), right=True),
        weight=weights.new_zeros(total).scatter(0, place, weights.flatten()),
        ends=ends.int(),
        counts=counts,
    )


def stretch_multiple(x: Tensor) -> int:
    """A CPU builds a half-precision kernel for each new count of rows, which takes longer than to run it."""
    is_decoding = len(x) <= 64  # then the counts are small, and come again
    return 16 if x.is_cpu and x.itemsize == 2 and not is_decoding else 1


# Copying tokens out to their visits, and summing each token's visits, are each other's gradient. Autograd would add
# rows into place one by one instead, which is slower, rounds at each addition, and on a GPU differs from run to run.


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, token: Tensor, place: Tensor) -> Tensor:
        ctx.place = place
        return x.index_select(0, token)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return F.embedding_bag(ctx.place, gradients[0].detach(), mode="sum"), None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, of_visits: Tensor, token: Tensor, place: Tensor) -> Tensor:
        ctx.token = token
        return F.embedding_bag(place, of_visits.detach(), mode="sum")

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return gradients[0].index_select(0, ctx.token), None, None


# The feed-forwards


class Experts(Block):
    """Mixtral's and Qwen3's, in place of the MLP."""

    visits: Tensor  # (E,) since they were last logged

    def __init__(self, config: Config, layer: Layer, dropout: float, matrices_on: str | None = None) -> None:
        super().__init__(config, layer, dropout, matrices_on)
        self.sizes: Sizes = config.experts
        count = self.sizes.count
        has_bias = "experts_up" in config.biased
        transposed = config.sparse.transposed

        if "router" in config.names:
            self.router = Linear(config.width, count, "router" in config.biased, device=matrices_on)
        self.experts_up = Stack(count, config.width, 2 * self.sizes.width, has_bias, transposed, matrices_on)
        self.experts_down = Stack(count, self.sizes.width, config.width, has_bias, transposed, matrices_on)
        self.register_buffer("visits", torch.zeros(count), persistent=False)

    def mlp(self, x: Tensor) -> Tensor:
        return self.run_experts(x, *self.choose(self.router(x)))

    def choose(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's likeliest experts, and their weights: (T, C)."""
        weights, chosen = scores.float().softmax(1).topk(self.sizes.per_token)
        if self.sizes.renormalised:
            weights = weights / weights.sum(1, keepdim=True)
        return chosen, weights

    def run_experts(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        visits = sort_visits(chosen, weights.to(x.dtype), self.sizes.count, stretch_multiple(x))
        if self.training:
            self.visits += visits.counts

        def first_half(x: Tensor, ups: Tensor) -> Tensor:
            return self.experts_up(_Spread.apply(x, visits.token, visits.place), ups, visits.ends)

        # The weights are applied before the last matmul, so that backward needs nothing of its large output.
        def second_half(gate_and_up: Tensor, weight: Tensor, downs: Tensor) -> Tensor:
            return self.experts_down(self.activate(gate_and_up) * weight[:, None], downs, visits.ends)

        gate_and_up = recomputed(first_half, x, self.experts_up.matrices(x.dtype))  # (V, 2 * I)
        if self.experts_up.bias is not None:
            gate_and_up = gate_and_up + F.embedding(visits.expert, self.experts_up.bias).to(x.dtype)
        downs = self.experts_down.matrices(x.dtype)
        outputs = recomputed(second_half, gate_and_up, visits.weight, downs)  # (V, D)
        total = _Collect.apply(outputs, visits.token, visits.place)

        if self.experts_down.bias is not None:
            of_all = weights.new_zeros(len(x), self.sizes.count).scatter(1, chosen, weights)
            total = total + of_all.to(x.dtype) @ self.experts_down.bias.to(x.dtype)
        return total

    def activate(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=1)
        return ACTIVATIONS[self.config.activation](gate) * up


class ClampedExperts(Experts):
    """gpt-oss's. Gates and ups alternate, and both are clamped."""

    def activate(self, gate_and_up: Tensor) -> Tensor:
        limit = self.sizes.limit
        gate, up = gate_and_up.unflatten(1, (-1, 2)).unbind(2)
        gate = gate.clamp(max=limit)
        up = up.clamp(-limit, limit)
        return (up + 1) * gate * torch.sigmoid(self.sizes.sharpness * gate)


class WithSharedExpert(Experts):
    """Qwen3.5's. The block's own MLP is one more expert, which every token visits, with a weight of its own."""

    def __init__(self, config: Config, layer: Layer, dropout: float, matrices_on: str | None = None) -> None:
        super().__init__(config, layer, dropout, matrices_on)
        self.shared_gate = Linear(config.width, 1, device=matrices_on)

    def mlp(self, x: Tensor) -> Tensor:
        return Experts.mlp(self, x) + self.shared_gate(x).sigmoid() * Block.mlp(self, x)


class BesideMlp(Experts):
    """Gemma 4's. The MLP, the experts and the router each have their own norms, so `mlp` gets its input without one."""

    def __init__(self, config: Config, layer: Layer, dropout: float, matrices_on: str | None = None) -> None:
        super().__init__(config, layer, dropout, matrices_on)
        self.dense_norm = Norm(config, config.width)
        self.dense_post_norm = Norm(config, config.width)
        self.experts_norm = Norm(config, config.width)
        self.experts_post_norm = Norm(config, config.width)
        self.router_proj = Linear(config.width, self.sizes.count, device=matrices_on)
        self.router_input_scale = nn.Parameter(torch.ones(config.width))
        self.router_output_scale = nn.Parameter(torch.ones(self.sizes.count))

    def mlp(self, x: Tensor) -> Tensor:
        dense = Block.mlp(self, self.dense_norm(x))
        chosen, weights = self.choose(self.router_proj(recomputed(self._for_router, x)))
        weights = weights * self.router_output_scale[chosen]
        sparse = self.run_experts(self.experts_norm(x), chosen, weights)
        return self.dense_post_norm(dense) + self.experts_post_norm(sparse)

    def _for_router(self, x: Tensor) -> Tensor:
        scale = self.router_input_scale.float() * self.config.width**-0.5
        return F.rms_norm(x.float(), scale.shape, scale, self.config.eps).to(x.dtype)


# The log


def load_figures(model: Decoder) -> dict[str, Tensor]:
    """Return how evenly all ranks visited the experts, as means over the layers. Every rank must call it.

    Only computed tokens count, so a shared prefix counts once, and the figures vary a little with the layout.
    The ranks' figures are summed later, so each gives its share.
    """
    counters = [block.visits for block in model.blocks if isinstance(block, Experts)]
    if not counters:
        return {}
    visits = ranks.add_up(torch.stack(counters))  # (layers, E)
    for counter in counters:
        counter.zero_()

    imbalance = visits.amax(1) / visits.mean(1)
    figures = {"expert_imbalance": imbalance.mean(), "idle_experts": (visits == 0).float().mean()}
    return {name: value / ranks.size() for name, value in figures.items()}
