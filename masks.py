"""Who attends to whom: the forest layout, and the two attention back ends that obey it.

A micro-batch is one flat row. Sequences that start alike share those tokens, so the row holds trees. Each token has
its `position` in its own sequence, and `stop`, the index just past its last descendant:

    query q sees key k  <=>  k <= q < stop[k]      (and position[q] - position[k] < window, in a sliding layer)

    token     A B C D X Y .       the sequences ABC, ABD and XY, and one pad
    position  0 1 2 2 0 1 0
    stop      4 4 3 4 6 6 7

That is causality, document isolation and padding at once. A pad is known by its place, never by its id, and it sees
itself, so no softmax row is empty.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from support.families import Config, Layer

Attend = Callable[[Tensor, Tensor, Tensor, Layer], Tensor]  # q (T, H, S), k and v (T, K, S) -> (T, H, S)
MIN_SHARED = 8  # a shorter common start, such as BOS alone, costs more in attention than it saves
TILE = 1024  # queries under one explicit mask, in the portable back end
BLOCK = 128  # flex attention's tile


@dataclass(frozen=True)
class Forest:
    tokens: np.ndarray
    position: np.ndarray
    stop: np.ndarray
    paths: list[np.ndarray]  # for each sequence, in the order given: where its tokens are in the row
    branches: list[tuple[np.ndarray, int]]  # in row order: a path, and how many of its last tokens are new; pads: -n


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    common = int(differences[0]) if len(differences) else length
    return common if common >= MIN_SHARED else 0


def lay_out(
    sequences: list[np.ndarray], share: bool = True, pad_id: int = 0, row: int = 0, multiple: int = 1
) -> Forest:
    """Pads fill each sequence to `row` tokens (classic padding), and then the whole to a `multiple`."""
    room = sum(max(len(ids), row) for ids in sequences) + multiple
    tokens, position, stop = np.full(room, pad_id), np.zeros(room, np.int64), np.arange(1, room + 1)
    paths, branches, end = {}, [], 0
    path = np.zeros(0, np.int64)
    order = sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes())  # common starts become neighbours
    for i in order:
        ids = sequences[i]
        shared = shared_length(tokens[path], ids) if share and not row else 0
        new = np.arange(end, end + len(ids) - shared)
        path = paths[i] = np.concatenate([path[:shared], new])
        end += len(new)
        tokens[new], position[new], stop[path] = ids[shared:], np.arange(shared, len(ids)), end
        pads = max(row - len(ids), 0)
        pads += -(end + pads) % multiple if i == order[-1] else 0  # the last sequence ends the row
        branches += [(path, len(new)), (np.arange(end, end + pads), -pads)]
        end += pads
    in_order = [paths[i] for i in range(len(sequences))]
    return Forest(tokens[:end], position[:end], stop[:end], in_order, [branch for branch in branches if branch[1]])


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def portable(forest: Forest, device: torch.device) -> Attend:
    """One attention call for each branch, over its ancestors and itself: cost follows the sequences, not the row."""

    @cache
    def tiles(window: int) -> tuple[Tensor | None, list[tuple[int, int, int]]]:
        keys, shapes = [], []
        for path, new in forest.branches:
            reach, first = (window or len(path), len(path) - new) if new > 0 else (1, 0)
            size = len(path) if first == 0 and reach >= len(path) else TILE
            for start in range(first, len(path), size):
                keys.append(path[max(start - reach + 1, 0) : start + size])
                shapes.append((min(size, len(path) - start), len(keys[-1]), min(reach, len(keys[-1]))))
        index = np.concatenate(keys)
        return (to_device(index, device) if len(index) > len(forest.tokens) else None), shapes

    @cache
    def mask(queries: int, keys: int, reach: int, dtype: torch.dtype) -> Tensor | None:
        if queries == keys == reach:
            return None
        seen = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
        return torch.where(seen.triu(keys - queries - reach + 1), 0.0, -torch.inf).to(dtype)

    def attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        index, shapes = tiles(layer.window)
        if index is not None:
            k, v = k.index_select(0, index), v.index_select(0, index)
        queries, keys, _ = zip(*shapes)
        outputs = []
        for shape, *tile in zip(shapes, q.split(queries), k.split(keys), v.split(keys)):
            heads_first = [x[None].transpose(1, 2) for x in tile]
            outputs.append(attention(*heads_first, mask(*shape, q.dtype), layer).transpose(1, 2).squeeze(0))  # type: ignore[call-arg]
        return torch.cat(outputs)

    return attend


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, layer: Layer) -> Tensor:
    """Over (batch, heads, tokens, S). The mask is added to the scores; None is causal."""
    if layer.softcap or not q.is_cpu:  # CUDA's masked and fp32 kernels take no grouped queries
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    if layer.softcap:
        return checkpoint(capped_attention, q, k, v, mask, layer, use_reentrant=False)  # the scores are not kept
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=layer.scale, enable_gqa=grouped)


def capped_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, layer: Layer) -> Tensor:
    scores = layer.softcap * torch.tanh((q @ k.mT).float() * (layer.scale / layer.softcap))
    scores = scores + (scores.new_full(scores.shape[-2:], -torch.inf).triu(1) if mask is None else mask)
    return scores.softmax(-1).to(v.dtype) @ v


def block_lists(forest: Forest, window: int) -> tuple[np.ndarray, np.ndarray]:
    """For each (query block, key block): whether the mask must be applied there, and whether all pairs are seen."""
    stop, position = forest.stop.reshape(-1, BLOCK), forest.position.reshape(-1, BLOCK)
    i, j = np.ogrid[: len(stop), : len(stop)]
    some, every = (j <= i) & (BLOCK * i < stop.max(1)), (j < i) & (BLOCK * (i + 1) <= stop.min(1))
    if window:
        some &= position.min(1)[:, None] - position.max(1) < window
        every &= position.max(1)[:, None] - position.min(1) < window
    return some & ~every, every


def block_mask(forest: Forest, window: int, device: torch.device) -> Any:
    from torch.nn.attention.flex_attention import BlockMask

    stop = to_device(forest.stop.astype(np.int32), device)
    position = to_device(forest.position.astype(np.int32), device)
    too_far = position - window

    def sees(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (q < stop[k])

    def sees_nearby(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return sees(batch, head, q, k) & (position[k] > too_far[q])

    lists: list[Any] = []
    for blocks in block_lists(forest, window):
        counts, chosen_first = blocks.sum(1), np.argsort(~blocks, axis=1, kind="stable")
        lists += [to_device(array[None, None].astype(np.int32), device) for array in (counts, chosen_first)]
    return BlockMask.from_kv_blocks(*lists, mask_mod=sees_nearby if window else sees)  # type: ignore[misc]


@cache
def flex_kernel() -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, fullgraph=True)  # a graph break would fall back to the whole square


def flex(forest: Forest, device: torch.device) -> Attend:
    """One kernel for the whole row, which skips the blocks where no query sees a key."""
    mask = cache(lambda window: block_mask(forest, window, device))
    whole = {"IS_DIVISIBLE": True}  # rows are whole blocks, which the compiler cannot tell from a varying length

    def attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        softcap = layer.softcap
        capped = (lambda score, *_: softcap * torch.tanh(score / softcap)) if softcap else None
        q, k, v = (x.contiguous()[None].transpose(1, 2) for x in (q, k, v))
        mixed = flex_kernel()(q, k, v, capped, mask(layer.window), layer.scale, enable_gqa=True, kernel_options=whole)
        return mixed.transpose(1, 2).squeeze(0)

    return attend


def check_flex(config: Config, dtype: torch.dtype, device: torch.device) -> None:
    """Raise unless flex agrees with the portable back end. The second length tries the variable-length kernel."""
    generator = torch.Generator().manual_seed(0)
    for layer, length in product({(one.window, one.softcap): one for one in config.layers}.values(), (150, 280)):
        ids = np.arange(length)
        forest = lay_out([ids, np.append(ids[:100], ids[:40]), ids[1:50]], multiple=BLOCK)
        shapes = [(len(forest.tokens), heads, config.head_size) for heads in (config.heads, *[config.kv_heads] * 2)]
        q, k, v = (torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes)
        results = []
        for back_end in (flex, portable):
            output = back_end(forest, device)(q, k, v, layer)
            results.append([output, *torch.autograd.grad(output, (q, k, v), q.detach())])
        for got, wanted in zip(*results):
            if not (got - wanted).float().norm() <= 0.03 * wanted.float().norm():
                raise ValueError("its results differ from the portable back end's")
