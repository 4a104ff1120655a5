"""The gated delta net, which takes the place of attention in most layers of Qwen3.5.

Each head has a *state*, a matrix that maps keys to values. A token fades it, moves what it holds for the token's key
towards the token's value, and then looks its query up:

    state *= exp(log_decay);    state += k * strength * (v - k @ state);    output = q @ state

Token by token, that would be far too slow. So each sequence is cut into *chunks*, from its own first token on. Within
a chunk the rule comes down to a few matmuls, and only the state goes from one chunk to the next.

A chunk never holds two sequences, and a first chunk starts from nothing, so packing changes nothing. Sequences that
share a prefix share its whole chunks, and a branch starts from the state of its *parent* chunk. So the chunks are a
forest too. Only the states are worked out depth by depth, with one matmul for each. All else is done for all chunks at
once, so a GPU launches few kernels.

Shapes: T tokens in the flat row, N chunks, P of them that pass a state on, C tokens in a chunk, K key heads, G value
heads for each key head, S a key's size, V a value's size, W all heads' queries, keys and values side by side.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import masks
from model import ACTIVATIONS, Angles, Block, Linear, Norm, recomputed
from support.models.families import Config, Layer
from support.models.rotary import Settings

# What checkpoints call a delta net's matrices, its plain tensors, and all that it has in place of attention's.
MATRICES = {
    "delta_qkv": "linear_attn.in_proj_qkv",
    "delta_gate": "linear_attn.in_proj_z",
    "delta_strength": "linear_attn.in_proj_b",
    "delta_forget": "linear_attn.in_proj_a",
}
TENSORS = {
    "delta_taps": "linear_attn.conv1d.weight",
    "delta_log_rate": "linear_attn.A_log",
    "delta_forget_bias": "linear_attn.dt_bias",
}
NAMES = dict.fromkeys(["q", "k", "v", "q_norm", "k_norm"], "") | MATRICES | TENSORS
NAMES |= {"delta_norm": "linear_attn.norm", "out": "linear_attn.out_proj"}

CHUNK = 64  # tokens that are taken at once
_SHORTEST_CHUNK = 16
_FORGOTTEN = -30.0  # a log of decay. Less would change nothing, and a CPU is very slow with the tiniest numbers
_KEY_EPS = 1e-6  # under the root, as queries and keys are given a length of 1


@dataclass(frozen=True)
class Sizes:
    key_heads: int
    key_size: int
    value_heads: int  # a multiple of the key heads
    value_size: int
    taps: int  # of the convolution

    @property
    def widths(self) -> list[int]:
        """Return the widths of all heads' queries, keys and values."""
        keys = self.key_heads * self.key_size
        return [keys, keys, self.value_heads * self.value_size]

    @property
    def state_shapes(self) -> list[tuple[int, ...]]:
        """Return the shapes of a sequence's state: the convolution's last inputs, and each head's matrix."""
        return [(self.taps - 1, sum(self.widths)), (self.value_heads, self.key_size, self.value_size)]

    def kept(self) -> int:
        """Count the numbers that backward needs of each token: the inputs of the rule and of the gated norm."""
        return sum(self.widths) + 2 * self.widths[-1]

    def in_hand(self) -> int:
        """Count the 16-bit numbers that each token takes only while this layer runs. An fp32 one counts twice."""
        state = self.key_size * self.value_size // CHUNK
        return 4 * sum(self.widths) + self.value_heads * (10 * CHUNK + 3 * state + 6 * self.value_size)

    def flops(self) -> int:
        """Count a token's FLOPs, forward and backward: two reads of each head's state, a write, and its carry."""
        return 3 * 2 * self.value_heads * self.key_size * (3 * self.value_size + self.key_size)


def sizes_in(given: Settings) -> Sizes:
    return Sizes(
        key_heads=given["linear_num_key_heads"],
        key_size=given["linear_key_head_dim"],
        value_heads=given["linear_num_value_heads"],
        value_size=given["linear_value_head_dim"],
        taps=given["linear_conv_kernel_dim"],
    )


# The chunks


class Depth(NamedTuple):
    own: slice  # the chunks that pass a state on
    parents: slice | Tensor  # a slice unless the forest forks here


class Chunks(NamedTuple):
    """Those that pass a state on come first, in order of depth. In the row, the place T stands for a token of zeros."""

    tokens: Tensor  # (N, lead + C) where each chunk's tokens are in the row, after the few that the convolution needs
    passing: int  # P
    parents: Tensor  # (N,) where P stands for none, and so for a state of zeros
    depths: list[Depth]  # but for the first
    places: Tensor  # (T,) where each token of the row is among the chunks' N * C
    first_chunks: Tensor  # of each sequence
    last_chunks: Tensor
    last_tokens: Tensor  # (sequences, lead) where they are among their last chunk's `tokens`


class _Chunk(NamedTuple):
    depth: int
    parent: int | None  # its last token
    tokens: np.ndarray


def cut_into_chunks(forest: masks.Forest, lead: int, device: torch.device, every_state: bool = False) -> Chunks:
    """Without `every_state`, a chunk's last state is worked out only if another chunk starts from it."""
    paths = forest.paths
    nothing = len(forest.tokens)
    to_device = partial(masks.to_device, device=device)

    # A sequence's last chunk is filled up with zeros. So short sequences get short chunks.
    size = CHUNK
    while size > _SHORTEST_CHUNK and size * len(paths) > len(forest.tokens):
        size //= 2
    padded = [np.pad(path, (lead, -len(path) % size), constant_values=nothing) for path in paths]

    # A place in the row has only one path to it. So a chunk is known by its last token, whichever sequence has it.
    found: dict[int, _Chunk] = {}
    for path, whole in sorted(zip(paths, padded), key=lambda pair: -len(pair[0])):
        parent = None
        for depth, start in enumerate(range(0, len(path), size)):
            last_token = int(path[: start + size][-1])
            found.setdefault(last_token, _Chunk(depth, parent, whole[start : start + lead + size]))
            parent = last_token

    passing = found.keys() if every_state else found.keys() & {chunk.parent for chunk in found.values()}
    order = sorted(found, key=lambda last_token: (last_token not in passing, found[last_token].depth))
    chunks = [found[last_token] for last_token in order]
    number_of: dict[int | None, int] = {last_token: number for number, last_token in enumerate(order)}
    parents = np.array([number_of.get(chunk.parent, len(passing)) for chunk in chunks])

    depths = []
    for depth, group in groupby(range(len(passing)), key=lambda number: chunks[number].depth):
        numbers = list(group)
        theirs = parents[numbers]
        are_in_a_row = (np.diff(theirs) == 1).all()
        if depth > 0:
            own = slice(numbers[0], numbers[-1] + 1)
            depths.append(Depth(own, slice(theirs[0], theirs[-1] + 1) if are_in_a_row else to_device(theirs)))

    # The row's own pads are in no chunk. Nothing reads their outputs, so any place will do.
    tokens = np.stack([chunk.tokens for chunk in chunks])
    places = np.zeros(nothing + 1, np.int64)
    places[tokens[:, lead:].ravel()] = np.arange(len(tokens) * size)
    first_chunks = np.array([number_of[path[:size][-1]] for path in paths])
    last_chunks = np.array([number_of[path[-1]] for path in paths])
    last_tokens = np.stack([(len(path) - 1) % size + 1 + np.arange(lead) for path in paths])
    return Chunks(
        tokens=to_device(tokens),
        passing=len(passing),
        parents=to_device(parents),
        depths=depths,
        places=to_device(places[:nothing]),
        first_chunks=to_device(first_chunks),
        last_chunks=to_device(last_chunks),
        last_tokens=to_device(last_tokens),
    )


_chunks_of: WeakKeyDictionary[masks.Layout, Chunks] = WeakKeyDictionary()  # all layers use the same


def _gathered(x: Tensor, places: Tensor) -> Tensor:
    with_nothing = F.pad(x, (0, 0, 0, 1))
    return with_nothing.index_select(0, places.flatten()).unflatten(0, places.shape)


# The rule


class Prepared(NamedTuple):
    """All that can be worked out for a chunk without knowing the state that it begins with."""

    queries: Tensor  # (N, K, G, C, S) faded as that state is when they meet it
    keys: Tensor  # the same
    values: Tensor  # (N, K, G, C, V)
    to_writes: Tensor  # (N, K, G, C, C) from the values that the state lacks, to what each token writes
    to_outputs: Tensor  # (N, K, G, C, C) from those writes to the outputs
    to_state: Tensor  # (N, K, G, C, S) and to the state at its end
    fading: Tensor  # (N, K, G, 1, 1) of the state over the whole chunk, in fp32


def within_chunks(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor) -> Prepared:
    """q, k: (N, K, 1, C, S). v: (N, K, G, C, V). log_decay, strength: (N, K, G, C) in fp32, and 0 past the end."""
    dtype = v.dtype
    size = q.shape[-2]

    # How much is left at token i of what token j wrote, and of the state that the chunk began with.
    total = log_decay.cumsum(-1)
    sees = torch.ones(size, size, dtype=torch.bool, device=q.device).tril()
    left = _faded(total[..., :, None] - total[..., None, :]) * sees  # (N, K, G, C, C)
    from_start = _faded(total)[..., None]
    to_end = _faded(total[..., -1:] - total)[..., None]

    # A token writes its value, less what the state holds for its key. That includes the writes of the chunk's earlier
    # tokens, so all the writes are the solution of one triangular system. Its diagonal of ones is implied. Fading
    # from j to i comes to the same by way of any tokens between, so it can be applied after solving.
    overlap = (k @ k.mT) * strength[..., None]
    solved = torch.linalg.solve_triangular(overlap, strength.diag_embed(), upper=False, unitriangular=True)

    return Prepared(
        queries=q * from_start.to(dtype),
        keys=k * from_start.to(dtype),
        values=v,
        to_writes=(solved * left).to(dtype),
        to_outputs=(q @ k.mT) * left.to(dtype),
        to_state=k * to_end.to(dtype),
        fading=from_start[..., -1:, :],
    )


def _faded(log_decay: Tensor) -> Tensor:
    return log_decay.clamp(_FORGOTTEN, 0).exp()


def last_states(prepared: Prepared, chunks: Chunks, earlier: Tensor | None = None) -> Tensor:
    """Return the last state of each chunk that passes one on, and then one of zeros: (P + 1, K, G, S, V) in fp32.

    A chunk's last state is linear in its first: it is `carry @ first + fresh`. In the sampler each sequence goes on
    from an `earlier` state, and not from zeros.
    """
    own = Prepared._make(part[: chunks.passing] for part in prepared)
    from_values = own.to_state.mT @ own.to_writes  # (P, K, G, S, C)
    fresh = from_values @ own.values
    identity = torch.eye(own.keys.shape[-1], device=fresh.device)
    carry = torch.addcmul(-from_values @ own.keys, own.fading, identity)
    if earlier is not None:
        fresh = fresh.float()
        of_firsts = fresh[chunks.first_chunks]
        _add_product(of_firsts, carry[chunks.first_chunks], earlier)
        fresh[chunks.first_chunks] = of_firsts
    return _Scan.apply(carry, fresh, chunks)


class _Scan(torch.autograd.Function):
    """It runs in fp32, since a slow decay would round to 1. Autograd would launch several times as many kernels."""

    @staticmethod
    def forward(ctx: Any, carry: Tensor, fresh: Tensor, chunks: Chunks) -> Tensor:
        states = torch.cat([fresh, carry.new_zeros(1, *fresh.shape[1:])])
        for own, parents in chunks.depths:
            _add_product(states[own], carry[own], states[parents])
        ctx.save_for_backward(carry, states)
        ctx.chunks = chunks
        return states

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        carry, states = ctx.saved_tensors
        for_states = gradients[0].clone(memory_format=torch.contiguous_format)
        for own, parents in reversed(ctx.chunks.depths):
            if isinstance(parents, slice):
                _add_product(for_states[parents], carry[own].mT, for_states[own])
            else:
                for_states.index_add_(0, parents, carry[own].mT @ for_states[own])
        firsts = states.index_select(0, ctx.chunks.parents[: len(carry)])
        return for_states[:-1] @ firsts.mT, for_states[:-1], None


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    total.flatten(0, 2).baddbmm_(a.flatten(0, 2), b.flatten(0, 2))


def outputs(prepared: Prepared, first_states: Tensor) -> Tensor:
    """Return each token's output: (N, K, G, C, V)."""
    writes = prepared.to_writes @ (prepared.values - prepared.keys @ first_states)
    return prepared.queries @ first_states + prepared.to_outputs @ writes


# Around the rule


def _convolved(windows: Tensor, taps: Tensor) -> Tensor:
    """Each channel is a weighted sum of its own last few tokens: (N, lead + C, W) and (W, 1, taps) to (N, C, W)."""
    as_images = windows.mT[:, :, None]  # the fast kernels are for two dimensions, with the channels last in memory
    return F.conv2d(as_images, taps[:, :, None], groups=len(taps)).squeeze(2).mT


class _Convolution(torch.autograd.Function):
    """On a CPU, torch's own backward pass for this convolution takes a hundred times as long as its forward pass."""

    @staticmethod
    def forward(ctx: Any, windows: Tensor, taps: Tensor) -> Tensor:
        ctx.save_for_backward(windows, taps)
        return _convolved(windows, taps)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        windows, taps = ctx.saved_tensors
        [gradient] = gradients
        lead = taps.shape[2] - 1
        size = gradient.shape[1]
        for_windows = _convolved(F.pad(gradient, (0, 0, lead, lead)), taps.flip(2))
        if not ctx.needs_input_grad[1]:
            return for_windows, None
        for_taps = [(gradient * windows[:, tap : tap + size]).sum((0, 1)) for tap in range(lead + 1)]
        return for_windows, torch.stack(for_taps, dim=1)[:, None]


def _unit(x: Tensor, scale: float = 1.0) -> Tensor:
    squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square()
    return x * (scale * torch.rsqrt(squares + _KEY_EPS)).to(x.dtype)


# The block


class DeltaNet(Block):
    also_compiled = ("prepare", "gated_norm")

    def __init__(self, config: Config, layer: Layer, dropout: float, matrices_on: str | None = None) -> None:
        super().__init__(config, layer, dropout, matrices_on)
        self.delta: Sizes = config.delta
        heads = self.delta.value_heads
        channels = sum(self.delta.widths)

        self.delta_qkv = Linear(config.width, channels, device=matrices_on)
        self.delta_gate = Linear(config.width, heads * self.delta.value_size, device=matrices_on)
        self.delta_strength = Linear(config.width, heads, device=matrices_on)
        self.delta_forget = Linear(config.width, heads, device=matrices_on)
        self.delta_norm = Norm(replace(config, norm="rms"), self.delta.value_size)  # its weight is stored as it is

        # From scratch, these start as in transformers.
        self.delta_taps = nn.Parameter(config.init_std * torch.randn(channels, 1, self.delta.taps))
        self.delta_log_rate = nn.Parameter(torch.empty(heads).uniform_(0.01, 16).log())
        self.delta_forget_bias = nn.Parameter(torch.ones(heads))

    def before_attention(self, x: Tensor, angles: Angles) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # type: ignore[override]
        """Return the queries, keys and values (T, W), the decay's log and the strength (T, K * G), and the gate."""
        x = self.attn_norm(x)
        forget = F.softplus(self.delta_forget(x).float() + self.delta_forget_bias.float())
        log_decay = -self.delta_log_rate.float().exp() * forget
        strength = self.delta_strength(x).float().sigmoid()
        return self.delta_qkv(x), log_decay, strength, self.delta_gate(x)

    def mix(self, x: Tensor, angles: Angles, attend: masks.Attend, position: Tensor | None) -> Tensor:
        if not isinstance(attend, masks.Layout):
            raise TypeError("A delta net must know where sequences start. Give the decoder a masks.Layout.")
        *inputs, gate = self.before_attention(x, angles)
        kept = attend.states[self.layer.index] if attend.states else []

        if attend.forest is None:
            mixed = self._one_token_each(*inputs, *kept)
        else:
            if attend not in _chunks_of:
                _chunks_of[attend] = cut_into_chunks(attend.forest, self.delta.taps - 1, x.device, bool(kept))
            # The rule's temporaries are many times its inputs, so only the layer in hand has them.
            mixed = recomputed(partial(self._whole_sequences, _chunks_of[attend], kept), *inputs)
        return recomputed(self.gated_norm, mixed, gate)

    def gated_norm(self, mixed: Tensor, gate: Tensor) -> Tensor:
        return self.delta_norm.normalise(mixed).flatten(1) * F.silu(gate)

    def _whole_sequences(
        self, chunks: Chunks, kept: list[Tensor], qkv: Tensor, log_decay: Tensor, strength: Tensor
    ) -> Tensor:
        """Return (T, K * G, V). In the sampler, each sequence goes on from what is `kept` of it, and updates that."""
        lead = self.delta.taps - 1
        own_tokens = chunks.tokens[:, lead:]
        windows = _gathered(qkv, chunks.tokens)
        state = None
        if kept:
            last_inputs = kept[0]
            state = kept[1].unflatten(1, (self.delta.key_heads, -1))
            windows[chunks.first_chunks, :lead] = last_inputs.to(qkv.dtype)

        prepared = self.prepare(windows, _gathered(log_decay, own_tokens), _gathered(strength, own_tokens))
        states = last_states(prepared, chunks, state)
        first_states = states.to(qkv.dtype).index_select(0, chunks.parents)
        if state is not None:
            first_states[chunks.first_chunks] = state.to(qkv.dtype)
            last_inputs.copy_(windows[chunks.last_chunks[:, None], chunks.last_tokens])
            state.copy_(states[chunks.last_chunks])

        mixed = outputs(prepared, first_states)
        by_token = mixed.flatten(1, 2).transpose(1, 2).flatten(0, 1)  # (N * C, K * G, V)
        return by_token.index_select(0, chunks.places)

    def prepare(self, windows: Tensor, log_decay: Tensor, strength: Tensor) -> Prepared:
        by_group = (self.delta.key_heads, -1)
        log_decay = log_decay.mT.unflatten(1, by_group).contiguous()
        strength = strength.mT.unflatten(1, by_group).contiguous()
        return within_chunks(*self._heads(windows), log_decay, strength)

    def _heads(self, windows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Turn (N, lead + C, W) into the rule's q, k and v."""
        delta = self.delta
        activation = ACTIVATIONS[self.config.activation]
        qkv = activation(_Convolution.apply(windows, self.delta_taps.to(windows.dtype)))
        q, k, v = qkv.split(delta.widths, dim=2)
        q = _unit(q.unflatten(2, (delta.key_heads, 1, -1)), scale=delta.key_size**-0.5)
        k = _unit(k.unflatten(2, (delta.key_heads, 1, -1)))
        v = v.unflatten(2, (delta.key_heads, -1, delta.value_size))
        return q.movedim(1, 3).contiguous(), k.movedim(1, 3).contiguous(), v.movedim(1, 3).contiguous()

    def _one_token_each(
        self, qkv: Tensor, log_decay: Tensor, strength: Tensor, last_inputs: Tensor, state: Tensor, is_idle: Tensor
    ) -> Tensor:
        """Apply the rule at the top of this file in fp32, for the sampler. It updates `last_inputs` and `state`."""
        window = torch.cat([last_inputs.to(qkv.dtype), qkv[:, None]], dim=1)

        # A finished sequence may go on later, so it keeps what it has.
        last_inputs.copy_(torch.where(is_idle[:, None, None], window[:, :-1], window[:, 1:]))
        log_decay = log_decay.masked_fill(is_idle[:, None], 0)
        strength = strength.masked_fill(is_idle[:, None], 0)
        q, k, v = (x.float() for x in self._heads(window))  # each is one row

        state = state.unflatten(1, v.shape[1:3])  # (sequences, K, G, S, V)
        per_head = (*v.shape[:3], 1, 1)
        with torch.autocast(qkv.device.type, enabled=False):
            state *= log_decay.exp().view(per_head)
            state.addcmul_(k.mT, strength.view(per_head) * (v - k @ state))
            return (q @ state).flatten(1, 3).to(qkv.dtype)
