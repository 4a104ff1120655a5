"""One plain decoder for every family. support/models/families.py says which modules a family has.

Add a parameter, a buffer or a module as you would anywhere in torch. It starts with the values that you give it here,
unless the model's files have it, and it is saved with the rest.

Shapes: T tokens in the flat row, N targets, D width, H heads, K key/value heads, S head size, V vocabulary.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from masks import Attend
from support import extra, hardware
from support.models.families import Config, Layer, Rope

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
Angles = tuple[Tensor, Tensor] | None  # RoPE's cosines and sines, (T, 1, turned pairs), in fp32


def _matrix(shape: tuple[int, int], device: str | None) -> nn.Parameter:
    """Return a new matrix. On the "meta" device it has no memory, and model_utils.py gives it its values later."""
    values = torch.empty(shape, device=device)
    if not values.is_meta:
        values.normal_(std=0.02)
    return nn.Parameter(values)


class Linear(nn.Module):
    is_plain = False  # model_utils.py sets it where `forward` is only a matmul, and so may be replaced by a faster one

    def __init__(
        self,
        inputs: int,
        outputs: int,
        bias: bool = False,
        transposed: bool = False,  # GPT-2 stores its matrices the other way round
        device: str | None = None,
    ) -> None:
        super().__init__()
        self.inputs = inputs
        self.outputs = outputs
        self.transposed = transposed
        self.weight = _matrix((inputs, outputs) if transposed else (outputs, inputs), device)
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        """An edit here holds everywhere: under LoRA, in 4 bits, and in the sampler."""
        weight = self.weight.T if self.transposed else self.weight
        return F.linear(x, weight, self.bias)


class Norm(nn.Module):
    def __init__(self, config: Config, size: int) -> None:
        super().__init__()
        self.kind = config.norm
        self.eps = config.eps
        # Gemma stores the weight less one.
        start = 0.0 if self.kind == "gemma" else 1.0
        self.weight = nn.Parameter(torch.full((size,), start))
        self.bias = nn.Parameter(torch.zeros(size)) if self.kind == "layer" else None

    def forward(self, x: Tensor) -> Tensor:
        if hardware.fuses(x.device):  # then it keeps only its input anyway
            return self.normalise(x)
        return recomputed(self.normalise, x)

    @hardware.fused
    def normalise(self, x: Tensor) -> Tensor:
        """Normalise in fp32, whatever the compute type."""
        weight = self.weight.float()
        if self.kind == "gemma":
            weight = weight + 1

        wide = x.float()
        if self.bias is None:
            normed = F.rms_norm(wide, weight.shape, weight, self.eps)
        else:
            normed = F.layer_norm(wide, weight.shape, weight, self.bias.float(), self.eps)
        return normed.to(x.dtype)


class Table(nn.Module):
    """A row for each token: an embedding, an output head, or both where they are tied."""

    padded: Tensor | None = None  # its `matrix`, in a copy that is only for sampling

    def __init__(self, config: Config, size: int, bias: bool = False, device: str | None = None) -> None:
        super().__init__()
        self.config = config
        self.weight = _matrix((size, config.width), device)
        self.bias = nn.Parameter(torch.zeros(size)) if bias else None

    def lookup(self, ids: Tensor) -> Tensor:
        """Use it as an embedding: (T,) -> (T, D)."""
        return F.embedding(ids, self.weight)

    def forward(self, hidden: Tensor) -> Tensor:
        """Use it as a head: (N, D) -> (N, V). The loss calls the two halves itself, so make any change in those."""
        return self.logits(self.project(hidden))

    def matrix(self, dtype: torch.dtype) -> Tensor:
        """Return the table in the compute type. On a GPU it is padded to a multiple of 8 rows, for fast matmuls."""
        matrix = self.weight.detach().to(dtype)
        missing = -len(matrix) % 8 if matrix.is_cuda else 0
        return F.pad(matrix, (0, 0, 0, missing)) if missing else matrix

    def project(self, hidden: Tensor, weight: Tensor | None = None) -> Tensor:
        """`weight` is the table's `matrix`, which the loss makes once for all its chunks."""
        if weight is None:
            weight = self.weight if self.padded is None else self.padded
        bias = None if self.bias is None else F.pad(self.bias, (0, len(weight) - len(self.bias)))
        return F.linear(hidden, weight, bias)

    def logits(self, projected: Tensor) -> Tensor:
        logits = scaled(projected[:, : self.config.vocab], self.config.logit_scale)
        cap = self.config.logit_softcap
        if cap:
            logits = cap * torch.tanh(logits / cap)
        return logits


class Block(nn.Module):
    """Attention is passed in, so that training and sampling share the block. The halves around it compile alone."""

    def __init__(self, config: Config, layer: Layer, dropout: float, matrices_on: str | None = None) -> None:
        super().__init__()
        self.config = config
        self.layer = layer
        self.dropout = nn.Dropout(dropout)
        width = config.width
        mlp_width = config.mlp_width
        q_width = config.heads * config.head_size
        kv_width = config.kv_heads * config.head_size

        def linear(inputs: int, outputs: int, name: str) -> Linear:
            return Linear(inputs, outputs, name in config.biased, config.transposed, matrices_on)

        def norm(size: int, name: str) -> nn.Module:
            return Norm(config, size) if name in config.names else nn.Identity()

        # Each matrix is fused, or not, as the family's checkpoints store it. So an export is only a renaming.
        if "qkv" in config.names:
            self.qkv = linear(width, q_width + 2 * kv_width, "qkv")
        if "q" in config.names:
            self.q = linear(width, q_width, "q")
            self.k = linear(width, kv_width, "k")
        if "v" in config.names:
            self.v = linear(width, kv_width, "v")
        self.out = linear(q_width, width, "out")

        if "gate_up" in config.names:
            self.gate_up = linear(width, 2 * mlp_width, "gate_up")
        if "gate" in config.names:
            self.gate = linear(width, mlp_width, "gate")
        if "up" in config.names:
            self.up = linear(width, mlp_width, "up")
        if "down" in config.names:
            self.down = linear(mlp_width, width, "down")

        # A norm that the family lacks does nothing.
        self.attn_norm = norm(width, "attn_norm")
        self.attn_post_norm = norm(width, "attn_post_norm")
        self.mlp_norm = norm(width, "mlp_norm")
        self.mlp_post_norm = norm(width, "mlp_post_norm")
        self.q_norm = norm(q_width if config.wide_qk_norm else config.head_size, "q_norm")
        self.k_norm = norm(kv_width if config.wide_qk_norm else config.head_size, "k_norm")

    def forward(
        self,
        x: Tensor,  # (T, D)
        angles: Angles,
        attend: Attend,
        keep: Tensor | None,  # the only tokens whose output is needed; None is all
        position: Tensor | None = None,  # (T,), 0 where a sequence starts: for any other mixing of tokens
    ) -> Tensor:
        mixed = self.mix(x, angles, attend, position)  # (T, H * S)
        if keep is not None:
            x = x.index_select(0, keep)
            mixed = mixed.index_select(0, keep)
        return self.after_attention(x, mixed)

    def mix(self, x: Tensor, angles: Angles, attend: Attend, position: Tensor | None) -> Tensor:
        q, k, v = self.before_attention(x, angles)
        return attend(q, k, v, self.layer).flatten(1)

    def before_attention(self, x: Tensor, angles: Angles) -> tuple[Tensor, Tensor, Tensor]:
        """Return q (T, H, S), and k and v (T, K, S)."""
        config = self.config
        by_head = (-1, config.head_size)
        x = self.attn_norm(x)

        if config.qkv_by_head:
            fused = self.qkv(x).unflatten(1, (config.heads, -1))
            q, k, v = fused.chunk(3, dim=2)
        elif "qkv" in config.names:
            fused = self.qkv(x).unflatten(1, by_head)
            counts = [config.heads, config.kv_heads, config.kv_heads]
            q, k, v = fused.split(counts, dim=1)
        else:
            q = self.q(x).unflatten(1, by_head)
            k = self.k(x).unflatten(1, by_head)
            v = self.v(x).unflatten(1, by_head)

        if config.wide_qk_norm:
            q = self.q_norm(q.flatten(1)).view_as(q)
            k = self.k_norm(k.flatten(1)).view_as(k)
        else:
            q = self.q_norm(q)
            k = self.k_norm(k)

        q = rotate(q, angles, config.interleaved)
        k = rotate(k, angles, config.interleaved)
        return q, k, v

    def after_attention(self, x: Tensor, mixed: Tensor) -> Tensor:
        config = self.config
        update = self.attn_post_norm(self.out(mixed))
        attended = x + scaled(self.dropout(update), config.residual_scale)

        # In a parallel block the MLP reads the block's input, as attention did. GPT-J has one norm for both.
        if not config.parallel:
            normed = self.mlp_norm(attended)
        elif "mlp_norm" in config.names:
            normed = self.mlp_norm(x)
        else:
            normed = self.attn_norm(x)

        update = self.mlp_post_norm(self.mlp(normed))
        return attended + scaled(self.dropout(update), config.residual_scale)

    def mlp(self, x: Tensor) -> Tensor:
        activation = ACTIVATIONS[self.config.activation]

        def plain(up: Tensor) -> Tensor:
            return self.down(activation(up))

        def gated(gate: Tensor, up: Tensor) -> Tensor:
            return self.down(gated_unit(activation, gate, up))

        if "gate_up" in self.config.names:
            gate, up = self.gate_up(x).chunk(2, dim=1)
            return recomputed(gated, gate, up)
        if "gate" in self.config.names:
            return recomputed(gated, self.gate(x), self.up(x))
        return recomputed(plain, self.up(x))


def _class_of(layer: Layer) -> type[Block]:
    if layer.mixer == "attention" and layer.feed_forward == "mlp":
        return Block
    return extra("layers.blocks", "This model's kind of layer").class_of(layer.mixer, layer.feed_forward)


class Decoder(nn.Module):
    def __init__(
        self,
        config: Config,
        dtype: torch.dtype = torch.float32,  # to compute in
        dropout: float = 0.0,
        matrices_on: str | None = None,  # "meta" gives the family's own matrices no memory
    ) -> None:
        super().__init__()
        self.config = config
        self.dtype = dtype
        self.dropout = nn.Dropout(dropout)

        self.embed = Table(config, config.vocab, device=matrices_on)
        self.positions = None
        if "positions" in config.names:
            self.positions = Table(config, config.positions, device=matrices_on)

        self.blocks = nn.ModuleList()
        for layer in config.layers:
            self.blocks.append(_class_of(layer)(config.at(layer), layer, dropout, matrices_on))

        self.norm = Norm(config, config.width)
        self.head = None if config.tied else Table(config, config.vocab, "head" in config.biased, matrices_on)

    def forward(
        self,
        tokens: Tensor,  # (T,)
        position: Tensor,  # (T,)
        predictors: Tensor,  # (N,) the places in the row whose next token is wanted
        attend: Attend,
        read: Callable[[Table, Tensor], Any],
        keep_state: Callable[[Tensor], None] | None = None,  # is given each block's input, and the final states (T, D)
    ) -> Any:
        """`read(head, hidden)` gets the states at `predictors`. It runs in here, while FSDP has the head gathered."""
        x = scaled(self.embed.lookup(tokens), self.config.embed_scale)  # (T, D)
        if self.positions is not None:
            x = x + self.positions.lookup(position)
        x = self.dropout(x.to(self.dtype))

        layers = self.config.layers
        ropes = {layer.rope for layer in layers}
        angles = {rope: rope_angles(rope, position, attend) for rope in ropes}
        for block, layer in zip(self.blocks, layers):
            keep = None
            if keep_state:
                keep_state(x)
            elif layer is layers[-1]:  # past the last attention, a token that predicts no target has no effect
                keep = predictors
            x = block(x, angles[layer.rope], attend, keep, position)

        x = self.norm(x)
        if keep_state:
            keep_state(x)
            x = x.index_select(0, predictors)
        return read(self.head or self.embed, x)  # (N, D)


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Keep only the inputs of cheap steps. Backward repeats them, but not a matmul that comes last."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    return checkpoint(function, *inputs, use_reentrant=False)


@hardware.fused
def gated_unit(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate) * up


def scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


@cache
def frequencies(rope: Rope, device: torch.device) -> Tensor:
    return torch.tensor(rope.frequencies, dtype=torch.float32, device=device)


def rope_angles(rope: Rope | None, position: Tensor, layout: Attend | None = None) -> Angles:
    """Return the cosines and sines in fp32: bf16 cannot even tell position 256 from 257."""
    if rope is None:
        return None
    speeds = frequencies(rope, position.device)
    if rope.beyond:  # the frequencies depend on the length of each token's sequence
        speeds = rope.beyond.frequencies(speeds, position, layout)
    angles = position[:, None, None].float() * speeds
    return angles.cos() * rope.scale, angles.sin() * rope.scale


@hardware.fused
def rotate(x: Tensor, angles: Angles, interleaved: bool) -> Tensor:
    """Turn pairs of each head's features by their token's angles."""
    if angles is None:
        return x
    cos, sin = angles

    # Some families turn only the first features of a head.
    turned = 2 * cos.shape[-1]
    left_alone = x.shape[-1] - turned
    rest = []
    if left_alone:
        x, *rest = x.split([turned, left_alone], dim=-1)

    # A pair is two neighbours, or one feature from each half.
    if interleaved:
        a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    else:
        a, b = x.chunk(2, dim=-1)

    # Either way the pairs come out as two halves. q and k get the same order, so their scores are unchanged.
    first = (a * cos - b * sin).to(x.dtype)
    second = (b * cos + a * sin).to(x.dtype)
    return torch.cat([first, second, *rest], dim=-1)
