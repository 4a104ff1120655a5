"""What makes a decoding step fast: CUDA graphs on a GPU, and on a CPU packed matrices and a shared prefix's keys.

Those for a CPU use private operators of torch's. Where a later torch drops them, sampling goes on without that gain.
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


_ATTEND_WITH_LOG_SUM: Any = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)


def can_share_keys(device: torch.device) -> bool:
    return device.type == "cpu" and _ATTEND_WITH_LOG_SUM is not None


def attend_past_a_shared_prefix(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, shared: int, scale: float) -> Tensor:
    """Decoding is bound by reading the KV cache, so the prefix that all slots share is read from the first alone.

    q is (B, K, G, S), and k and v (B, K, L, S). The two parts' outputs are mixed by the log-sums of their softmaxes.
    """
    q = q.to(k.dtype)
    all_queries = q.transpose(0, 1).flatten(1, 2)[None]  # (1, K, B * G, S)
    of_prefix = _ATTEND_WITH_LOG_SUM(all_queries, k[:1, :, :shared], v[:1, :, :shared], scale=scale)
    first, first_sum = (x[0].unflatten(1, (len(q), -1)).transpose(0, 1) for x in of_prefix)
    own_mask = mask[..., shared:]
    rest, rest_sum = _ATTEND_WITH_LOG_SUM(q, k[:, :, shared:], v[:, :, shared:], attn_mask=own_mask, scale=scale)
    share_of_prefix = torch.sigmoid(first_sum - rest_sum)[..., None]
    return torch.lerp(rest.float(), first.float(), share_of_prefix).to(q.dtype)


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
