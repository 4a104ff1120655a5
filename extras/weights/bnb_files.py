"""The 4-bit format of bitsandbytes: what its tensors mean, and how its checkpoints and its settings are stored.

A matrix of the shape (outputs, inputs) is flattened, and cut into *blocks*, as a rule of 64 weights. A block has one
*scale*, its largest magnitude. A weight is that scale times one of 16 *levels*, and its *code* says which.

An fp32 scale would add half a bit to each weight. So *nested* scales get the same treatment in their turn: their mean
is taken off, and each group of 256 has one scale of its own, and a byte for each member.
"""

import json
import math
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from support import UserError, first_line
from support.models.weights import Index, Stored

METHOD = "bitsandbytes"  # as the quant_method of a config.json
GROUP = 256  # blocks whose nested scales share a scale

_STATE = ".quant_state.bitsandbytes__"  # in the key of a matrix's description, between its own key and nf4 or fp4
_ORIGINAL = "Use the model that it was made from, with --lora_rank 8 --load_in_4bit"


class Packed(NamedTuple):
    """One matrix. Its last block is filled up with codes that mean nothing."""

    codes: Tensor  # (blocks, half a block), uint8: two codes to a byte, the first in the high half
    levels: Tensor  # (16,)
    scales: Tensor  # (blocks,): fp32, or if they are nested, uint8 codes for the three below
    scale_levels: Tensor | None = None  # (256,)
    group_scales: Tensor | None = None  # (groups,)
    mean_scale: Tensor | None = None  # ()

    def block_scales(self) -> Tensor:
        """Return each block's scale: (blocks, 1), in fp32."""
        if self.scale_levels is None or self.group_scales is None or self.mean_scale is None:
            return self.scales[:, None]
        levels = self.scale_levels.index_select(0, self.scales.int())
        of_groups = self.group_scales[:, None].expand(-1, GROUP).flatten()[: len(levels)]
        return (levels * of_groups + self.mean_scale)[:, None]

    def blocks(self, part: slice = slice(None)) -> Tensor:
        """Return the weights of some blocks: (blocks, block), in fp32."""
        both = self.codes[part].int()
        codes = torch.stack([both >> 4, both & 15], dim=2).flatten(1)
        return self.levels[codes] * self.block_scales()[part]


# Checkpoints


@dataclass(frozen=True)
class StoredPacked(Stored):
    """A matrix that is on disk in 4 bits. It reads as the plain one that bitsandbytes would unpack."""

    parts: Index  # by what follows the matrix's key, and "" for its codes
    block: int
    mean_scale: float | None  # None unless its scales are nested
    dtype: torch.dtype  # that it had before
    transposed: bool  # `shape` is (inputs, outputs), as in GPT-2's plain checkpoints

    def packed(self) -> Packed:
        # For the sake of FSDP, the bytes may be stored as if they were numbers of another type.
        codes = self.parts[""].read().flatten().view(torch.uint8)
        scales = self.parts[".absmax"].read()
        missing = len(scales) * self.block // 2 - len(codes)
        if missing:
            codes = torch.nn.functional.pad(codes, (0, missing))
        codes = codes.view(len(scales), -1)

        levels = self.parts[".quant_map"].read().float()
        if self.mean_scale is None:
            return Packed(codes, levels, scales.float())
        scale_levels = self.parts[".nested_quant_map"].read().float()
        group_scales = self.parts[".nested_absmax"].read().float()
        return Packed(codes, levels, scales, scale_levels, group_scales, torch.tensor(self.mean_scale))

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        if self.transposed:  # each row has a weight from all over the matrix
            inputs, outputs = self.shape
            return self._rows(0, outputs, inputs).T[start:stop].contiguous()
        outputs, inputs = self.shape
        rows = range(outputs)[start:stop]
        return self._rows(rows.start, len(rows), inputs)

    def checksum(self) -> int:
        """Hash it as it is stored, since unpacking is slow."""
        return zlib.crc32(repr([self.mean_scale, *(part.checksum() for part in self.parts.values())]).encode())

    def _rows(self, first: int, count: int, width: int) -> Tensor:
        """Only the blocks that they lie in are unpacked."""
        first_block, skipped = divmod(first * width, self.block)
        last_block = math.ceil((first + count) * width / self.block)
        values = self.packed().blocks(slice(first_block, last_block)).flatten()
        return values[skipped : skipped + count * width].view(count, width).to(self.dtype)


def as_plain(found: Index, transposed: bool = False) -> Index:
    """Return a checkpoint's tensors, with one entry for all the parts of each 4-bit matrix.

    `transposed` says that the family's plain checkpoints store the blocks' matrices as (inputs, outputs).
    """
    plain = dict(found)
    for state_key in [key for key in found if _STATE in key]:
        key = state_key.partition(_STATE)[0]
        is_head = key.endswith("lm_head.weight")
        try:
            matrix = _described(key, found[state_key], found, transposed and not is_head)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            problem = f"The 4-bit matrix {key} in {found[state_key].path.parent} cannot be read: {reason}"
            raise UserError(f"{problem}. {_ORIGINAL}.") from None

        del plain[state_key]
        for part in matrix.parts.values():
            del plain[part.key]
        plain[key] = matrix
    return plain


def _described(key: str, stored_state: Stored, found: Index, transposed: bool) -> StoredPacked:
    state = json.loads(stored_state.read().numpy().tobytes())
    if len(state["shape"]) != 2:
        raise ValueError(f"it has the shape {state['shape']}, and stacked experts are not supported in 4 bits")
    outputs, inputs = state["shape"]
    block = state["blocksize"]
    if block < 2 or state.get("nested_blocksize", GROUP) != GROUP:
        raise ValueError("its blocks are of a size that bitsandbytes does not write")

    # A part of the wrong size would give wrong weights, and not always an error.
    blocks = math.ceil(outputs * inputs / block)
    sizes = {".absmax": blocks, ".quant_map": 16}
    if "nested_offset" in state:
        sizes |= {".nested_absmax": math.ceil(blocks / GROUP), ".nested_quant_map": 256}
    parts = {ending: found[key + ending] for ending in ("", *sizes)}
    for ending, size in sizes.items():
        if parts[ending].shape != (size,):
            raise ValueError(f"{ending[1:]} has the shape {parts[ending].shape}, and not ({size},)")
    item_bytes = parts[""].read(0, 1).element_size()
    if math.prod(parts[""].shape) != math.ceil(outputs * inputs / 2 / item_bytes):
        raise ValueError(f"its codes are not those of {outputs} x {inputs} weights")

    shape = (inputs, outputs) if transposed else (outputs, inputs)
    dtype = getattr(torch, state["dtype"])
    return StoredPacked(parts[""].path, key, shape, parts, block, state.get("nested_offset"), dtype, transposed)


# Settings, under the keys of transformers' BitsAndBytesConfig


class Scheme(NamedTuple):
    kind: str = "nf4"  # or fp4
    is_nested: bool = True


def scheme_in(settings: Any) -> Scheme | None:
    """Return None unless these are the settings of a 4-bit model. The defaults are those of transformers."""
    if not isinstance(settings, dict) or settings.get("quant_method", METHOD) != METHOD:
        return None
    if not settings.get("load_in_4bit", settings.get("_load_in_4bit")):
        return None
    return Scheme(settings.get("bnb_4bit_quant_type", "fp4"), bool(settings.get("bnb_4bit_use_double_quant")))
