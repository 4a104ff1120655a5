"""Who attends to whom: the forest layout, and the attention back ends that obey it.

A micro-batch is one flat row. Sequences that start alike share those tokens, so the row holds trees. Each token has
its `position` in its own sequence, and `stop`, the index just past its last descendant:

    query q sees key k  <=>  k <= q < stop[k]      (and position[q] - position[k] < window, in a sliding layer)

    token     A B C D X Y .       the sequences ABC, ABD and XY, and one pad
    position  0 1 2 2 0 1 0
    stop      4 4 3 4 6 6 7

That is causality, document isolation and padding at once. A pad is known by its place, never by its id, and it sees
itself, so no softmax row is empty.

Shapes: T tokens in the row, H heads, K key/value heads, S head size.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from support import UserError, extra, first_line, hardware, has_extra, log, ranks
from support.models.families import Config, Layer

Attend = Callable[[Tensor, Tensor, Tensor, Layer], Tensor]  # q (T, H, S), k and v (T, K, S) -> (T, H, S)
MIN_SHARED = 8  # a shorter common start, such as BOS alone, costs more in attention than it saves
TILE = 1024  # queries under one explicit mask, in the portable back end
BLOCK = 128  # flex attention's tile
_LARGEST_FLASH_HEAD = 256


# The layout


class Branch(NamedTuple):
    """What one sequence adds to the row: `D` above, whose path is `A B D`. Or else a stretch of pads."""

    path: np.ndarray  # where the sequence's tokens are in the row
    new: int  # how many of the last of them are its own
    is_padding: bool = False


@dataclass(frozen=True)
class Forest:
    tokens: np.ndarray  # (T,)
    position: np.ndarray  # (T,)
    stop: np.ndarray  # (T,)
    paths: list[np.ndarray]  # for each sequence, in the order given: where its tokens are in the row
    branches: list[Branch]  # in the order of the row
    lengths: list[int] | None = None  # of the whole sequences, where the row lacks their last tokens


class Layout:
    """What a block is told of its row. Called, it attends. A layer that mixes tokens in another way reads the rest."""

    def __init__(self, attend: Attend, forest: Forest | None, states: list[list[Tensor]] | None = None) -> None:
        self.attend = attend
        self.forest = forest  # None while the sampler adds one token to each sequence
        self.states = states  # in the sampler: what each layer keeps of each sequence, beside keys and values

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        return self.attend(q, k, v, layer)


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    """Count the tokens that two sequences share: their common prefix, if it is long enough to pay."""
    common = min(len(a), len(b))
    differences = np.flatnonzero(a[:common] != b[:common])
    if len(differences):
        common = int(differences[0])
    return common if common >= MIN_SHARED else 0


def lay_out(
    sequences: list[np.ndarray],
    share: bool = True,
    pad_id: int = 0,
    pad_to: int = 0,
    multiple: int = 1,
) -> Forest:
    """Pads fill each sequence to `pad_to` tokens (classic padding), and then the whole to a `multiple`."""
    # The row starts out as all pads, and longer than it can need to be.
    room = sum(max(len(ids), pad_to) for ids in sequences) + multiple
    tokens = np.full(room, pad_id)
    position = np.zeros(room, np.int64)
    stop = np.arange(1, room + 1)

    # Once sorted, a sequence has its longest common start with the one just before it.
    keys = [ids.tobytes() for ids in sequences]
    order = sorted(range(len(keys)), key=keys.__getitem__)

    paths = {}
    branches = []
    end = 0
    path = np.zeros(0, np.int64)
    for index in order:
        ids = sequences[index]
        shared = 0
        if share and not pad_to:
            shared = shared_length(tokens[path], ids)

        # Write out only what follows the common start. All of the path is an ancestor of that, so its stop moves.
        new = np.arange(end, end + len(ids) - shared)
        end += len(new)
        path = np.concatenate([path[:shared], new])
        tokens[new] = ids[shared:]
        position[new] = np.arange(shared, len(ids))
        stop[path] = end
        paths[index] = path
        if len(new):
            branches.append(Branch(path, len(new)))

        pads = max(pad_to - len(ids), 0)
        if index == order[-1]:
            pads += -(end + pads) % multiple
        if pads:
            branches.append(Branch(np.arange(end, end + pads), pads, is_padding=True))
        end += pads

    in_order = [paths[index] for index in sorted(paths)]
    return Forest(tokens[:end], position[:end], stop[:end], in_order, branches)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":  # from pinned memory, the copy does not make the host wait
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


# Tiles. A branch's own tokens are the queries, and its whole path the keys, so that it is plain causal attention.


class _Tile(NamedTuple):
    """Neighbouring queries, and a copy of the keys that they see. The last key is the last query's own."""

    queries: int
    keys: int
    reach: int  # the most keys that one query sees


class _Tiling(NamedTuple):
    tiles: list[_Tile]
    key_index: Tensor | None  # where the tiles' keys are in the row; None if they are simply the row

    def gather(self, x: Tensor) -> Tensor:
        if self.key_index is None:
            return x
        return x.index_select(0, self.key_index)


def _tiling(forest: Forest, device: torch.device, most_masked: int, window: int) -> _Tiling:
    """Make a tile for each branch. One that is more than plainly causal is cut into tiles of `most_masked` queries."""
    tiles = []
    keys = []
    for branch in forest.branches:
        length = len(branch.path)
        if branch.is_padding:
            first = 0
            reach = 1
        else:
            first = length - branch.new
            reach = window or length

        is_plain = first == 0 and reach >= length
        size = length if is_plain else most_masked
        for start in range(first, length, size):
            stop = min(start + size, length)
            earliest = max(start - reach + 1, 0)
            keys.append(branch.path[earliest:stop])
            count = stop - earliest
            tiles.append(_Tile(stop - start, count, min(reach, count)))

    index = np.concatenate(keys)
    if len(index) == len(forest.tokens):
        return _Tiling(tiles, None)
    return _Tiling(tiles, to_device(index, device))


# The portable back end


def portable(forest: Forest, device: torch.device) -> Attend:
    """Call attention once for each tile. It runs anywhere, and its cost follows the sequences, not the row."""
    # All layers with the same window use the same tiles and masks.
    tiling_for = cache(partial(_tiling, forest, device, TILE))
    mask_for = cache(_tile_mask)

    def attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        tiling = tiling_for(layer.window)
        query_counts = [tile.queries for tile in tiling.tiles]
        key_counts = [tile.keys for tile in tiling.tiles]
        keys = tiling.gather(k).split(key_counts)
        values = tiling.gather(v).split(key_counts)
        queries = q.split(query_counts)

        outputs = []
        for tile, *inputs in zip(tiling.tiles, queries, keys, values):
            q, k, v = map(heads_first, inputs)
            mask = mask_for(tile, q.dtype, device)
            mixed = attention(q, k, v, mask, layer)
            outputs.append(tokens_first(mixed))
        # Joining copies, and the backward pass would keep both.
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    return Layout(attend, forest)


def heads_first(x: Tensor) -> Tensor:
    return x[None].transpose(1, 2)  # (T, H, S) -> (1, H, T, S)


def tokens_first(x: Tensor) -> Tensor:
    return x.transpose(1, 2).squeeze(0)


def _tile_mask(tile: _Tile, dtype: torch.dtype, device: torch.device) -> Tensor | None:
    """Return what is added to a tile's scores, or None where it is plainly causal, which has a faster kernel."""
    if tile.queries == tile.keys == tile.reach:
        return None
    own_key = tile.keys - tile.queries  # of the first query
    seen = torch.ones(tile.queries, tile.keys, dtype=torch.bool, device=device)
    seen = seen.tril(own_key).triu(own_key - tile.reach + 1)
    return torch.where(seen, 0.0, -torch.inf).to(dtype)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, layer: Layer) -> Tensor:
    """Attend over (batch, heads, tokens, S). The mask is added to the scores; None is causal."""
    if layer.has_sinks:
        return extra("layers.sinks", "Attention with sinks").attend(attention, q, k, v, mask, layer)

    group = q.shape[1] // k.shape[1]
    if group > 1 and (layer.softcap or not q.is_cpu):  # CUDA's masked and fp32 kernels take no grouped queries
        k = k.repeat_interleave(group, dim=1)
        v = v.repeat_interleave(group, dim=1)
    if layer.softcap and not torch.is_grad_enabled():  # torch's kernel cannot cap
        return capped_attention(q, k, v, mask, layer)
    if layer.softcap:  # the scores are made again in backward, rather than kept
        return checkpoint(capped_attention, q, k, v, mask, layer, use_reentrant=False)

    grouped = q.shape[1] != k.shape[1]
    causal = mask is None
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=layer.scale, enable_gqa=grouped)


def capped_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, layer: Layer) -> Tensor:
    scores = (q @ k.mT).float() * (layer.scale / layer.softcap)
    scores = layer.softcap * torch.tanh(scores)
    if mask is None:
        mask = scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
    chances = (scores + mask).softmax(-1)
    return chances.to(v.dtype) @ v


# The varlen back end


def varlen(forest: Forest, device: torch.device) -> Attend:
    """Give FlashAttention all the tiles in one call. It needs no compiler, and no mask, so no tile is ever cut.

    Its causal rule lines up the last query with the last key, which is just what a tile needs. A pad also sees the
    pads before it, which is harmless, as nothing reads a pad's output.
    """
    from torch.nn.attention.varlen import varlen_attn

    # Later versions of torch refuse grouped queries without an argument that 2.11 does not have.
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        varlen_attn = partial(varlen_attn, enable_gqa=True)

    @cache
    def plan_for(window: int) -> tuple[_Tiling, _Bounds, _Bounds]:
        tiling = _tiling(forest, device, sys.maxsize, window)
        queries = _bounds([tile.queries for tile in tiling.tiles], device)
        keys = _bounds([tile.keys for tile in tiling.tiles], device)
        return tiling, queries, keys

    for_large_heads = portable(forest, device)  # some models have them in a few layers

    def attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Any:
        if q.shape[-1] > _LARGEST_FLASH_HEAD:
            return for_large_heads(q, k, v, layer)
        tiling, queries, keys = plan_for(layer.window)
        keys_before = layer.window - 1 if layer.window else -1  # -1 is all of them
        return varlen_attn(
            q,
            tiling.gather(k),
            tiling.gather(v),
            queries.edges,
            keys.edges,
            queries.longest,
            keys.longest,
            scale=layer.scale,
            window_size=(keys_before, 0),
        )

    return Layout(attend, forest)


class _Bounds(NamedTuple):
    edges: Tensor  # where each tile starts, and the last one ends
    longest: int  # known on the host, so nothing waits for the device


def _bounds(counts: list[int], device: torch.device) -> _Bounds:
    edges = np.cumsum([0, *counts], dtype=np.int32)
    # `longest` need only be an upper bound. At 1, as for a filler, the kernel would take its path for decoding.
    return _Bounds(to_device(edges, device), max(*counts, 2))


# Choosing a back end


def flex(forest: Forest, device: torch.device) -> Attend:
    return extra("extras.flex", "--attention flex").flex(forest, device)


BACK_ENDS = {"varlen": varlen, "flex": flex, "portable": portable}  # the fastest first


def row_multiple(back_end: str) -> int:
    return BLOCK if back_end == "flex" else 1


def choose_back_end(wanted: str, config: Config, dtype: torch.dtype, device: torch.device) -> str:
    """Return the first that suits the model and passes its check: `wanted`, or any if "auto", or else portable."""
    candidates = [wanted]
    if wanted == "auto":
        # On a T4, flex would not use the tensor cores.
        if device.type == "cuda" and not all(ranks.gather(hardware.is_ampere_or_newer(device))):
            return "portable"
        candidates = [name for name in BACK_ENDS if not obstacle(name, config, dtype, device)]

    for name in candidates:
        if name == "portable":
            break
        if name == "flex":
            log.say("Compiling flex attention, to check it. --attention portable starts sooner, and runs slower.")
        try:
            check_back_end(name, config, dtype, device)
            fault = ""
        except Exception as error:  # compilers and drivers fail in many ways
            fault = first_line(error)
        fault = max(ranks.gather(fault))  # all ranks must take the same back end
        if not fault:
            return name
        log.warn(f"{name.capitalize()} attention fails here ({fault}), so the next back end is used.")
    return "portable"


def obstacle(back_end: str, config: Config, dtype: torch.dtype, device: torch.device) -> str:
    """Say what a back end needs and does not have here, or return ""."""
    if back_end == "flex" and device.type != "cuda":
        return "CUDA: elsewhere it has no backward pass"
    if back_end == "flex" and not has_extra("extras.flex"):
        return "extras/flex.py, which this copy lacks"
    if back_end != "varlen":
        return ""
    if not hardware.is_ampere_or_newer(device):
        return "CUDA, on an Ampere GPU or a newer one"
    if dtype == torch.float32:
        return "--precision bf16 or fp16"
    if config.head_size > _LARGEST_FLASH_HEAD or config.head_size % 8:
        return f"a head size that is a multiple of 8 and at most 256, and this model's is {config.head_size}"
    if any(layer.softcap for layer in config.layers):
        return "a model that does not soft-cap its attention scores"
    if any(layer.has_sinks for layer in config.layers):
        return "a model without attention sinks"  # they need the gradient of the log-sum-exp, which it drops
    return ""


def refuse_unsuited(back_end: str, config: Config, dtype: torch.dtype, device: torch.device) -> None:
    need = obstacle(back_end, config, dtype, device)
    if need:
        raise UserError(f"--attention {back_end} needs {need}. Leave it out, or use --attention portable.")


def check_back_end(name: str, config: Config, dtype: torch.dtype, device: torch.device) -> None:
    """Raise unless a back end agrees with the portable one, forward and backward, on each kind of layer."""
    attending = [layer for layer in config.layers if config.at(layer).kv_heads]
    kinds = {(layer.window, layer.softcap, config.at(layer).head_size): layer for layer in attending}
    generator = torch.Generator().manual_seed(0)

    def draw(forest: Forest, heads: int, size: int) -> Tensor:
        x = torch.randn(len(forest.tokens), heads, size, generator=generator)
        return x.to(device, dtype).requires_grad_()

    for layer in kinds.values():
        own = config.at(layer)
        query_size = own.head_size + 1 if layer.has_sinks else own.head_size

        # Two sequences that share a start, and one that does not. The second length is past the layer's window,
        # and makes a compiler build its kernel for varying lengths.
        for length in (150, 280 + layer.window):
            ids = np.arange(length)
            sibling = np.append(ids[:100], ids[:40])
            forest = lay_out([ids, sibling, ids[1:50]], multiple=row_multiple(name))
            q = draw(forest, own.heads, query_size)
            k = draw(forest, own.kv_heads, own.head_size)
            v = draw(forest, own.kv_heads, own.head_size)

            results = []
            for back_end in (BACK_ENDS[name], portable):
                with hardware.autocast(dtype, device):
                    output = back_end(forest, device)(q, k, v, layer)
                gradients = torch.autograd.grad(output, (q, k, v), q.detach()[..., : own.head_size])
                results.append([output, *gradients])

            for got, wanted in zip(*results):
                error = (got - wanted).float().norm() / wanted.float().norm()
                if not error <= 0.03:  # several times bf16's rounding; a NaN fails too
                    raise ValueError("its results differ from the portable back end's")
