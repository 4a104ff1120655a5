"""Read a checkpoint in FP8, in MXFP4 or in bitsandbytes' 4 bits as plain numbers, which is all that training sees."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from extras.weights import bnb_files
from support import UserError
from support.models.weights import Index, Stored

Scheme = dict[str, Any]  # config.json's quantization_config

_WAY_OUT = "Use the model's original weights; --lora_rank 8 --load_in_4bit holds those in 4 bits"

# FP8


@dataclass(frozen=True)
class _Scaled(Stored):
    """A matrix, or a stack of them, in which each block of numbers has a scale."""

    scales: Stored
    block: tuple[int, int]  # its rows and columns

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        values = super().read(start, stop).float()
        scales = self.scales.read().float()
        rows = torch.arange(self.shape[-2])
        if len(self.shape) == 2:
            rows = rows[start:stop]
        else:
            scales = scales[start:stop]

        # Each scale is repeated over its block. The last blocks may be cut short.
        scales = scales.reshape(*values.shape[:-2], *_grid(self.scales.shape, self.shape))
        height, width = self.block
        columns = torch.arange(self.shape[-1])
        return values.mul_(scales[..., rows // height, :][..., columns // width])


def _grid(scales: tuple[int, ...], matrix: tuple[int, ...]) -> tuple[int, ...]:
    """Return how many scales a matrix has, down and across. A lone number serves all of it."""
    return scales[-2:] if len(scales) == len(matrix) else (1, 1)


def _fp8(found: Index, scheme: Scheme) -> Index:
    # The inputs' scales only serve kernels that multiply in 8 bits. Despite its name, a scale_inv multiplies too.
    plain = {key: one for key, one in found.items() if not key.endswith(("activation_scale", "input_scale"))}
    for key in found:
        for ending in ("_scale_inv", "_scale"):
            if key + ending in plain and len(found[key].shape) > 1:
                plain[key] = _with_scales(found[key], plain.pop(key + ending), scheme)
    return plain


def _block_in(scheme: Scheme) -> list[int]:
    """Return the config's block size, if it has one. The shapes cannot tell, as the last blocks may be cut short."""
    if scheme.get("quant_method") == "fp8":
        return scheme.get("weight_block_size") or [128, 128]
    blocks = [(group.get("weights") or {}).get("block_structure") for group in scheme.get("config_groups", {}).values()]
    return blocks[0] if blocks and isinstance(blocks[0], list) and blocks.count(blocks[0]) == len(blocks) else []


def _with_scales(matrix: Stored, scales: Stored, scheme: Scheme) -> Stored:
    if matrix.read(0, 0).dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
        raise UserError(f"{matrix.key} has scales, but is not in FP8, so it cannot be read. {_WAY_OUT}.")
    if not scales.read(0, 0).is_floating_point():
        raise UserError(f"{scales.key} holds integers, and such scales cannot be read. {_WAY_OUT}.")

    grid = _grid(scales.shape, matrix.shape)
    sizes = matrix.shape[-2:]
    block = _block_in(scheme)
    if grid in ((1, 1), (sizes[0], 1)):  # one scale for the matrix, or for each row
        block = [sizes[0] // grid[0], sizes[1]]
    experts = matrix.shape[:-2]  # empty unless it is a stack
    has_known_layout = len(scales.shape) == len(matrix.shape) or scales.shape in (experts, (*experts, 1))
    covers_it = bool(block) and grid == tuple(math.ceil(size / step) for size, step in zip(sizes, block))
    if not has_known_layout or not covers_it:
        raise UserError(f"{scales.key} has the shape {scales.shape}, which does not fit {matrix.shape}. {_WAY_OUT}.")
    return _Scaled(matrix.path, matrix.key, matrix.shape, scales, (block[0], block[1]))


# MXFP4

# What four bits stand for: a sign, two of exponent and one of mantissa.
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EXPONENT_BIAS = 127


@dataclass(frozen=True)
class _Nibbles(Stored):
    """A stack of matrices (inputs, outputs), stored the other way round. Each 32 numbers share a power of two."""

    blocks: Stored  # (experts, outputs, inputs / 32, 16) bytes
    exponents: Stored  # (experts, outputs, inputs / 32)

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        levels = torch.tensor([*_MAGNITUDES, *(-one for one in _MAGNITUDES)])
        byte = torch.arange(256)
        pairs = torch.stack([levels[byte % 16], levels[byte // 16]], dim=1)  # the low half comes first

        # bf16 holds each of these exactly. An expert at a time bounds the temporaries.
        blocks = self.blocks.read(start, stop)
        stack = torch.empty(len(blocks), *self.shape[1:], dtype=torch.bfloat16)
        for matrix, packed, exponents in zip(stack, blocks, self.exponents.read(start, stop)):
            scales = (exponents.float() - _EXPONENT_BIAS).exp2()
            values = pairs[packed.int()].flatten(2) * scales[..., None]
            matrix.copy_(values.flatten(1).T)
        return stack


def _mxfp4(found: Index) -> Index:
    plain = dict(found)
    for key in [key.removesuffix("_blocks") for key in found if key.endswith("_blocks")]:
        blocks = plain.pop(f"{key}_blocks")
        exponents = plain.pop(f"{key}_scales", None)
        if exponents is None or len(blocks.shape) != 4 or exponents.shape != blocks.shape[:3]:
            raise UserError(f"{blocks.key} in {blocks.path} has no {key}_scales that fits it.")
        experts, outputs, groups, bytes_in_a_group = blocks.shape
        shape = (experts, 2 * groups * bytes_in_a_group, outputs)
        plain[key] = _Nibbles(blocks.path, key, shape, blocks, exponents)
    return plain


# The choice between them


def _method(scheme: Any) -> str:
    """Return the scheme's quant_method, or for compressed-tensors its format."""
    method = scheme.get("quant_method", "an unknown method") if isinstance(scheme, dict) else scheme
    if method == bnb_files.METHOD:
        return f"{method} in 8 bits"
    return str(scheme.get("format") if method == "compressed-tensors" else method)


def refuse_unreadable(scheme: Scheme) -> None:
    if not bnb_files.scheme_in(scheme) and _method(scheme) not in ("fp8", "fbgemm_fp8", "float-quantized", "mxfp4"):
        problem = f"config.json has a quantization_config for {_method(scheme)}, which is not supported"
        raise UserError(f"{problem}. {_WAY_OUT}.")


def as_plain(found: Index, scheme: Scheme, transposed: bool) -> Index:
    """Return the checkpoint's tensors, each of which reads as its plain values."""
    refuse_unreadable(scheme)
    if bnb_files.scheme_in(scheme):
        return bnb_files.as_plain(found, transposed)
    return _mxfp4(found) if _method(scheme) == "mxfp4" else _fp8(found, scheme)


def notes(scheme: Scheme) -> Iterator[str]:
    if not bnb_files.scheme_in(scheme):
        yield f"the {_method(scheme)} weights are unpacked as they are read, and the export is not quantized"
