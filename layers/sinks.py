"""gpt-oss's attention sinks. Each head has one more, learned score in its softmax, which stands for no token at all.

The share of attention that it gets is thrown away, so a head can attend to nothing. The score travels to the back end
as one more feature at the end of each query. So nothing between the block and the kernel has to know of it.

Shapes: B batch, T tokens, H heads, S head size.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Angles, Block
from support.models.families import Config, Layer

_ALIGNMENT = 8  # the fast kernels want heads of a multiple of it


class AttentionWithSinks(Block):
    def __init__(self, config: Config, layer: Layer, dropout: float, matrices_on: str | None = None) -> None:
        super().__init__(config, layer, dropout, matrices_on)
        self.sinks = nn.Parameter(torch.zeros(config.heads))

    def before_attention(self, x: Tensor, angles: Angles) -> tuple[Tensor, Tensor, Tensor]:
        """The queries are (T, H, S + 1)."""
        q, k, v = super().before_attention(x, angles)
        sinks = self.sinks.to(q.dtype)[:, None].expand(len(q), -1, -1)
        return torch.cat([q, sinks], dim=2), k, v


def attend(
    attention: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, layer: Layer
) -> Tensor:
    """Attend by way of an `attention` that knows no sinks, over (B, heads, tokens, S)."""
    size = k.shape[-1]

    # In decoding, the scores are few, and the keys far too many to copy.
    if mask is not None and mask.ndim == 4:
        scores = (q[..., :size] @ k.mT).float() * layer.scale + mask
        chances = torch.cat([scores, q[..., size:].float()], dim=-1).softmax(-1)
        return chances[..., :-1].to(v.dtype) @ v

    # Otherwise the sink becomes a first key that all see, and whose value is zero. That key alone has the queries' last
    # feature, so its score is the sink's.
    wider = size + 1 + -(size + 1) % _ALIGNMENT
    k = F.pad(k, (0, wider - size, 1, 0))
    v = F.pad(v, (0, wider - size, 1, 0))
    k[:, :, 0, size] = 1 / layer.scale

    # The causal kernel pairs each query with a key, so the new key gets a query too, whose output is dropped.
    more_queries = 1 if mask is None else 0
    q = F.pad(q, (0, wider - size - 1, more_queries, 0))
    if mask is not None:
        mask = F.pad(mask, (1, 0))
    mixed = attention(q, k, v, mask, replace(layer, mixer="attention"))
    return mixed[:, :, more_queries:, :size]


def by_log_sum(flex: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, **settings: Any) -> Tensor:
    """Attend with flex attention, which also gives the log of its softmax's divisor. The sink adds a term to that."""
    from torch.nn.attention.flex_attention import AuxRequest

    mixed, more = flex(q[..., :-1].contiguous(), k, v, return_aux=AuxRequest(lse=True), **settings)
    share_of_tokens = torch.sigmoid(more.lse - q[..., -1].float())  # (B, H, T)
    return (mixed * share_of_tokens[..., None]).to(mixed.dtype)
