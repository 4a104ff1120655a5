"""From the fp32 weights that training leaves to a half-precision export, without rounding the training away.

Most models start out exact in bf16, and a gentle run moves each weight by less than the gap to the next bf16 number.
Rounded to the nearest, all those weights would fall back to where they began. So they are rounded *stochastically*:
a weight that is a tenth of the way across a gap goes to the far side one time in ten, which is right on average.

Weights that did not start on such numbers have no common place to fall back to. For them the nearest has half the
noise, and is better.
"""

import zlib

import torch
from torch import Tensor

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

_PIECE = 2**20  # numbers rounded at a time, to bound the temporaries
_MOSTLY = 0.9  # bf16's few smallest numbers are not exact in fp16


def is_exact(values: Tensor, dtype: torch.dtype) -> bool:
    values = values[values != 0].float()  # zeros, as in unused rows, say nothing
    exact = values.to(dtype).float() == values
    return bool(exact.sum() >= _MOSTLY * len(values))


def stochastically(values: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Of a whole tensor, on the CPU. The draws depend only on its name, and a number that is exact stays as it is."""
    if values.dtype == dtype:
        return values
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    rounded = torch.empty(values.shape, dtype=dtype)

    for piece, result in zip(values.reshape(-1).split(_PIECE), rounded.view(-1).split(_PIECE)):
        near = piece.to(dtype)
        error = piece.float() - near.float()
        outwards = torch.full_like(error, torch.inf).copysign(error)
        far = torch.nextafter(near, outwards.to(dtype))  # the neighbour on the other side
        chance_of_far = error / (far.float() - near.float())
        draws = torch.rand(len(piece), generator=generator)
        torch.where(draws < chance_of_far, far, near, out=result)
    return rounded
