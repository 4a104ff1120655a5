"""The flex back end: one compiled kernel for the whole row, which skips the blocks where no query sees a key.

On a GPU it serves the models that varlen cannot: those that soft-cap their scores or have sinks, and any in fp32.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from masks import BLOCK, Attend, Forest, Layout, heads_first, to_device, tokens_first
from support import extra
from support.models.families import Layer


def flex(forest: Forest, device: torch.device) -> Attend:
    mask_for = cache(partial(block_mask, forest, device=device))

    def attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        softcap = layer.softcap

        def capped(score: Tensor, *indices: Tensor) -> Tensor:
            return softcap * torch.tanh(score / softcap)

        kernel = flex_kernel()
        if layer.has_sinks:
            kernel = partial(extra("layers.sinks", "Attention with sinks").by_log_sum, kernel)
        mixed = kernel(
            heads_first(q.contiguous()),
            heads_first(k.contiguous()),
            heads_first(v.contiguous()),
            score_mod=capped if softcap else None,
            block_mask=mask_for(layer.window),
            scale=layer.scale,
            enable_gqa=True,
            # Rows are whole blocks, which the compiler cannot tell from a varying length.
            kernel_options={"IS_DIVISIBLE": True},
        )
        return tokens_first(mixed)

    return Layout(attend, forest)


@cache
def flex_kernel() -> Callable[..., Tensor]:
    # After a graph break, flex would quietly compute the whole square.
    return torch.compile(flex_attention, fullgraph=True)  # type: ignore[return-value]


class BlockLists(NamedTuple):
    """Booleans for each (query block, key block)."""

    partly_seen: np.ndarray  # the mask must be applied here
    wholly_seen: np.ndarray


def block_lists(forest: Forest, window: int) -> BlockLists:
    """Work them out from each block's extremes, as torch's own helper would build the whole square of tokens."""
    stop = forest.stop.reshape(-1, BLOCK)
    position = forest.position.reshape(-1, BLOCK)
    key_block = np.arange(len(stop))
    query_block = key_block[:, None]
    first_query = BLOCK * query_block

    some = (key_block <= query_block) & (first_query < stop.max(1))
    every = (key_block < query_block) & (first_query + BLOCK <= stop.min(1))
    if window:
        lowest = position.min(1)
        highest = position.max(1)
        some &= lowest[:, None] - highest < window
        every &= highest[:, None] - lowest < window
    return BlockLists(some & ~every, every)


def block_mask(forest: Forest, window: int, device: torch.device) -> BlockMask:
    def on_device(array: np.ndarray) -> Tensor:
        return to_device(array.astype(np.int32), device)

    stop = on_device(forest.stop)
    position = on_device(forest.position)
    too_far = position - window

    def sees(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (q < stop[k])

    def sees_nearby(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return sees(batch, head, q, k) & (position[k] > too_far[q])

    # For each query block, flex wants a count of key blocks, and a list that has those first.
    lists: list[Any] = []
    for chosen in block_lists(forest, window):
        chosen_first = np.argsort(~chosen, axis=1, kind="stable")
        lists.append(on_device(chosen.sum(1)[None, None]))
        lists.append(on_device(chosen_first[None, None]))
    rule = sees_nearby if window else sees
    return BlockMask.from_kv_blocks(*lists, mask_mod=rule)  # type: ignore[misc]
