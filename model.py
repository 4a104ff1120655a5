"""One plain decoder for every family. support/families.py says which modules a family has.

Shapes: T tokens in the flat row, N targets, D width, H heads, K key/value heads, S head size, V vocabulary.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from masks import Attend
from support.families import Config, Layer, Rope

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu, "relu": F.relu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh"),
}  # fmt: skip
Angles = tuple[Tensor, Tensor] | None  # RoPE's cosines and sines, (T, 1, turned pairs), in fp32


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool, transposed: bool) -> None:
        super().__init__()
        self.inputs, self.outputs, self.transposed = inputs, outputs, transposed
        self.weight = nn.Parameter(torch.empty((inputs, outputs) if transposed else (outputs, inputs)))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.T if self.transposed else self.weight, self.bias)


class Norm(nn.Module):
    def __init__(self, config: Config, size: int) -> None:
        super().__init__()
        self.kind, self.eps = config.norm, config.eps
        self.weight = nn.Parameter(torch.empty(size))
        self.bias = nn.Parameter(torch.empty(size)) if config.norm == "layer" else None

    def forward(self, x: Tensor) -> Tensor:
        return recomputed(self.normalise, x)

    def normalise(self, x: Tensor) -> Tensor:
        weight = self.weight.float() + 1 if self.kind == "gemma" else self.weight.float()
        if self.bias is not None:
            return F.layer_norm(x.float(), weight.shape, weight, self.bias.float(), self.eps).to(x.dtype)
        return F.rms_norm(x.float(), weight.shape, weight, self.eps).to(x.dtype)


class Table(nn.Module):
    """A row for each token: an embedding, an output head, or both where they are tied."""

    def __init__(self, config: Config, size: int, bias: bool = False) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(size, config.width))
        self.bias = nn.Parameter(torch.empty(size)) if bias else None

    def lookup(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)

    def project(self, hidden: Tensor, weight: Tensor | None = None) -> Tensor:
        return F.linear(hidden, self.weight if weight is None else weight, self.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        """As a head: the logits."""
        return self.logits(self.project(hidden))

    def logits(self, projected: Tensor) -> Tensor:
        logits, cap = scaled(projected, self.config.logit_scale), self.config.logit_softcap
        return cap * torch.tanh(logits / cap) if cap else logits


class Block(nn.Module):
    """Attention is passed in, so that training and sampling share the block. The halves around it compile alone."""

    if TYPE_CHECKING:  # the modules are made by name

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, config: Config, layer: Layer, dropout: float) -> None:
        super().__init__()
        self.config, self.layer, self.dropout = config, layer, nn.Dropout(dropout)
        d, mlp = config.width, config.mlp_width
        q, kv = config.heads * config.head_size, config.kv_heads * config.head_size
        matrices = {"qkv": (d, q + 2 * kv), "q": (d, q), "k": (d, kv), "v": (d, kv), "out": (q, d)}
        matrices |= {"gate_up": (d, 2 * mlp), "gate": (d, mlp), "up": (d, mlp), "down": (mlp, d)}
        for name, (inputs, outputs) in matrices.items():
            if name in config.names:
                self.add_module(name, Linear(inputs, outputs, name in config.biased, config.transposed))
        norms = dict.fromkeys(("attn_norm", "attn_post_norm", "mlp_norm", "mlp_post_norm"), d)
        norms["q_norm"], norms["k_norm"] = (q, kv) if config.wide_qk_norm else (config.head_size, config.head_size)
        for name, size in norms.items():
            self.add_module(name, Norm(config, size) if name in config.names else nn.Identity())

    def forward(self, x: Tensor, angles: Angles, attend: Attend, keep: Tensor | None) -> Tensor:
        mixed = attend(*self.before_attention(x, angles), self.layer).flatten(1)  # (T, H * S)
        if keep is not None:
            x, mixed = x.index_select(0, keep), mixed.index_select(0, keep)
        return self.after_attention(x, mixed)

    def before_attention(self, x: Tensor, angles: Angles) -> tuple[Tensor, Tensor, Tensor]:
        config, x, size = self.config, self.attn_norm(x), self.config.head_size
        if config.qkv_by_head:
            q, k, v = self.qkv(x).unflatten(1, (-1, 3 * size)).chunk(3, dim=2)
        elif "qkv" in config.names:
            q, k, v = self.qkv(x).unflatten(1, (-1, size)).split([config.heads, config.kv_heads, config.kv_heads], 1)
        else:
            q, k, v = (matrix(x).unflatten(1, (-1, size)) for matrix in (self.q, self.k, self.v))
        if config.wide_qk_norm:
            q, k = self.q_norm(q.flatten(1)).view_as(q), self.k_norm(k.flatten(1)).view_as(k)
        else:
            q, k = self.q_norm(q), self.k_norm(k)
        return rotate(q, angles, config.interleaved), rotate(k, angles, config.interleaved), v  # (T, H or K, S)

    def after_attention(self, x: Tensor, mixed: Tensor) -> Tensor:
        config = self.config
        attended = x + scaled(self.dropout(self.attn_post_norm(self.out(mixed))), config.residual_scale)
        norm = self.attn_norm if config.parallel and "mlp_norm" not in config.names else self.mlp_norm  # GPT-J has one
        update = self.mlp(norm(x if config.parallel else attended))
        return attended + scaled(self.dropout(self.mlp_post_norm(update)), config.residual_scale)

    def mlp(self, x: Tensor) -> Tensor:
        names, activation = self.config.names, ACTIVATIONS[self.config.activation]
        if "gate" not in names and "gate_up" not in names:
            return recomputed(lambda up: self.down(activation(up)), self.up(x))
        gate, up = self.gate_up(x).chunk(2, dim=1) if "gate_up" in names else (self.gate(x), self.up(x))
        return recomputed(lambda gate, up: self.down(activation(gate) * up), gate, up)


class Decoder(nn.Module):
    def __init__(self, config: Config, dtype: torch.dtype = torch.float32, dropout: float = 0.0) -> None:
        super().__init__()
        self.config, self.dtype, self.dropout = config, dtype, nn.Dropout(dropout)
        self.embed = Table(config, config.vocab)
        self.positions = Table(config, config.positions) if "positions" in config.names else None
        self.blocks = nn.ModuleList(Block(config, layer, dropout) for layer in config.layers)
        self.norm = Norm(config, config.width)
        self.head = None if config.tied else Table(config, config.vocab, "head" in config.biased)

    def forward(
        self, tokens: Tensor, position: Tensor, predictors: Tensor, attend: Attend, read: Callable[[Table, Tensor], Any]
    ) -> Any:
        """`read(head, hidden)` gets the states at `predictors`. It runs in here, while FSDP has the head gathered."""
        x = scaled(self.embed.lookup(tokens), self.config.embed_scale)  # (T, D)
        if self.positions is not None:
            x = x + self.positions.lookup(position)
        x = self.dropout(x.to(self.dtype))
        layers = self.config.layers
        angles = {rope: rope_angles(rope, position) for rope in {layer.rope for layer in layers}}
        for block, layer in zip(self.blocks, layers):
            # Past the last attention, a token that predicts no target has no effect.
            x = block(x, angles[layer.rope], attend, predictors if layer is layers[-1] else None)
        return read(self.head or self.embed, self.norm(x))  # (N, D)


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Keep only the inputs of cheap steps. Backward repeats them, but not a matmul that comes last."""
    return checkpoint(function, *inputs, use_reentrant=False) if torch.is_grad_enabled() else function(*inputs)


def scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


@cache
def frequencies(rope: Rope, device: torch.device) -> Tensor:
    return torch.tensor(rope.frequencies, dtype=torch.float32, device=device)


def rope_angles(rope: Rope | None, position: Tensor) -> Angles:
    if rope is None:
        return None
    angles = position[:, None, None].float() * frequencies(rope, position.device)
    return angles.cos() * rope.scale, angles.sin() * rope.scale


def rotate(x: Tensor, angles: Angles, interleaved: bool) -> Tensor:
    """Turned pairs come out as two halves in either layout: q and k get the same order, so scores are unchanged."""
    if angles is None:
        return x
    (cos, sin), turned = angles, 2 * angles[0].shape[-1]
    head, *rest = x.split([turned, x.shape[-1] - turned], dim=-1) if turned < x.shape[-1] else [x]
    a, b = head.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else head.chunk(2, dim=-1)
    return torch.cat([(a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype), *rest], dim=-1)
