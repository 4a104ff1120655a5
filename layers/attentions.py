"""Attention with something more before it or after it. The back ends see plain queries, keys and values.

Shapes: T tokens in the flat row, D width, H heads, K key/value heads, S head size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from masks import Attend
from model import Angles, Block, Linear, recomputed, rotate
from support.models.families import Config, Layer


class GatedAttention(Block):
    """Qwen3.5's. Beside its query each head makes a gate, which says how much of what the head finds is let through."""

    def __init__(self, config: Config, layer: Layer, dropout: float, matrices_on: str | None = None) -> None:
        super().__init__(config, layer, dropout, matrices_on)
        self.q = Linear(config.width, 2 * self.q.outputs, "q" in config.biased, device=matrices_on)

    def mix(self, x: Tensor, angles: Angles, attend: Attend, position: Tensor | None) -> Tensor:
        q, k, v, gate = self.before_attention(x, angles)
        return recomputed(_gated, attend(q, k, v, self.layer), gate).flatten(1)

    def before_attention(self, x: Tensor, angles: Angles) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # type: ignore[override]
        size = self.config.head_size
        x = self.attn_norm(x)
        q, gate = self.q(x).unflatten(1, (-1, 2 * size)).chunk(2, dim=2)
        k = self.k(x).unflatten(1, (-1, size))
        v = self.v(x).unflatten(1, (-1, size))
        return rotate(self.q_norm(q), angles, False), rotate(self.k_norm(k), angles, False), v, gate


def _gated(mixed: Tensor, gate: Tensor) -> Tensor:
    return mixed * gate.sigmoid()


class NormedValues(Block):
    """Gemma 4's. Its values are normalised too, with no weight, and the block's whole output has a fixed scale."""

    output_scale: Tensor

    def __init__(self, config: Config, layer: Layer, dropout: float, matrices_on: str | None = None) -> None:
        super().__init__(config, layer, dropout, matrices_on)
        self.register_buffer("output_scale", torch.ones(1))

    def before_attention(self, x: Tensor, angles: Angles) -> tuple[Tensor, Tensor, Tensor]:
        by_head = (-1, self.config.head_size)
        x = self.attn_norm(x)
        q = self.q(x).unflatten(1, by_head)
        k = self.k(x).unflatten(1, by_head)
        v = k  # where a layer has no matrix for values, they are the keys as those are before their norm and RoPE
        if "v" in self.config.names:
            v = self.v(x).unflatten(1, by_head)

        v = recomputed(self._normed, v)
        return rotate(self.q_norm(q), angles, False), rotate(self.k_norm(k), angles, False), v

    def _normed(self, v: Tensor) -> Tensor:
        return F.rms_norm(v.float(), v.shape[-1:], eps=self.config.eps).to(v.dtype)

    def after_attention(self, x: Tensor, mixed: Tensor) -> Tensor:
        return super().after_attention(x, mixed) * self.output_scale.to(x.dtype)


class SharpeningAttention(Block):
    """Ministral 3's. Attention over more tokens is flatter, so past the original length its queries grow in steps."""

    def mix(self, x: Tensor, angles: Angles, attend: Attend, position: Tensor | None) -> Tensor:
        assert position is not None
        growth, original_length = self.config.sharpening
        scale = 1 + growth * torch.log1p((position // original_length).float())

        q, k, v = self.before_attention(x, angles)
        q = q * scale[:, None, None].to(q.dtype)
        return attend(q, k, v, self.layer).flatten(1)
