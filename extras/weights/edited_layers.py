"""Tell whether a layer is still a plain matmul. Only then may the sampler, or 4 bits, put a faster one in its place."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from model import Linear

_HARMLESS = (Tensor.T.__get__, Tensor.__len__, F.pad)  # type: ignore[attr-defined]


class _Recorder(TorchFunctionMode):
    """It lists the operations that a function asks torch for."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _HARMLESS:
            self.calls.append((function, *args))
        return function(*args, **kwargs or {})


def is_plain_matmul(forward: Callable[[Tensor], Tensor], matrix: Tensor, bias: Tensor | None) -> bool:
    """Say whether `forward(x)` is `F.linear(x, matrix, bias)`. It is given no rows, so the test costs nothing."""
    x = matrix.new_empty(0, matrix.shape[1])
    try:
        with _Recorder() as recorder:
            forward(x)
    except Exception:  # then it has looked at the rows
        return False

    match recorder.calls:
        case [(F.linear, given, weight, their_bias)]:
            has_bias = their_bias is bias or (bias is not None and their_bias is not None and bias.equal(their_bias))
            return given is x and weight.is_set_to(matrix) and has_bias
    return False


def is_linear_edited() -> bool:
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        layer = Linear(2, 3, bias=True)
    return not is_plain_matmul(layer.forward, layer.weight, layer.bias)
