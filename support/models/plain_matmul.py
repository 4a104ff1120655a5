"""Tell whether a layer still does a plain matmul. Only then do LoRA, 4 bits and the sampler use one of their own."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_HARMLESS = (Tensor.T.__get__, Tensor.__len__, F.pad)  # type: ignore[attr-defined]


class _Recorder(TorchFunctionMode):
    """It lists the operations that a function asks torch for, and skips the matmul itself."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _HARMLESS:
            self.calls.append((function, *args))
        return args[0] if function is F.linear else function(*args, **kwargs or {})


def is_plain_matmul(forward: Callable[[Tensor], Tensor], layer: Any) -> bool:
    """Say whether `forward(x)` does nothing but `F.linear` of x, with the layer's weight and bias."""
    x = layer.weight.new_empty(0, 0)
    try:
        with _Recorder() as recorder:
            forward(x)
    except Exception:  # then it has looked at x
        return False

    match recorder.calls:
        case [(F.linear, given, weight, bias)]:
            has_weight = weight is layer.weight or weight._base is layer.weight  # a transpose is a view
            return given is x and has_weight and (bias is None) == (layer.bias is None)
    return False
