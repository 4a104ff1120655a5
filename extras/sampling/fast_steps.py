"""What makes a decoding step fast: CUDA graphs on a GPU, and on a CPU matrices that are laid out beforehand.

The second uses private operators of torch's. Where a later torch drops them, sampling goes on without that gain.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from support import first_line, hardware

# What a packed matrix is laid out for. It works with any count.
_ROWS_OF_A_DECODING_STEP = 32


def replayed(step: Callable[[], None], pool: Any) -> Callable[[], None]:
    """Record the CUDA kernels of a function that only changes tensors in place, and launch them as one.

    The first call runs as it is, since whatever is compiled or allocated at first use must not be recorded. Steps
    with the same `pool` share the memory of their temporaries.
    """
    graph = torch.cuda.CUDAGraph()
    replay: Callable[[], None] | None = None

    def call() -> None:
        nonlocal replay
        if replay:
            return replay()
        step()
        stream = torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):  # NCCL's thread goes on
                step()  # recording runs nothing
            replay = graph.replay
        except RuntimeError as error:
            hardware.warn_once(f"A decoding step cannot be recorded ({first_line(error)}), so sampling is slower.")
            torch.cuda.set_stream(stream)
            replay = step

    return call


def groups_without_waiting(device: torch.device, dtype: torch.dtype) -> bool:
    """Say whether the experts' grouped matmul is one kernel. Elsewhere torch reads the sizes back, and loops."""
    return dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


class PackedMatrix:
    """A CPU's matmul first copies its matrix into tiles, which for a few rows is half the work. This does it once."""

    def __init__(self, matrix: Tensor) -> None:
        """`matrix` has the shape (outputs, inputs)."""
        self.tiles = torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), _ROWS_OF_A_DECODING_STEP)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if bias is not None:
            bias = bias.to(x.dtype)
        return torch.ops.mkldnn._linear_pointwise(x, self.tiles, bias, "none", [], "")

    def add_product(self, total: Tensor, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.binary(x, total, self.tiles, None, "add")


@cache
def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu":
        return False
    ones = torch.ones(16, 16, dtype=dtype)
    try:
        packed = PackedMatrix(ones)
        return bool((packed.add_product(packed.linear(ones, ones[0]), ones) == 16 + 1 + 16).all())
    except (AttributeError, RuntimeError, TypeError):
        return False
