"""A copy of a model that is only good for sampling, and fast at it.

A model in training would cast its fp32 weights anew for every token, and under FSDP its ranks would wait for each
other. The copy is whole, and in the compute type.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import model_utils
from extras.sampling import fast_steps
from model import Decoder, Linear, Table
from support import budget, process, ranks
from support.models import weights
from support.options import Options


def bytes_of(model: Decoder, shards: int, device: torch.device) -> int:
    """Count a copy's bytes. A CPU copies even the frozen matrices, and a GPU shares them if they are whole."""
    if device.type != "cuda":
        return budget.computing_bytes(model.parameters(), model.dtype)
    head = (model.head or model.embed).weight
    is_copied_only_to_be_padded = len(head) % 8 != 0 and shards == 1 and not head.requires_grad
    return budget.gathered_bytes(model.parameters(), model.dtype, shards) + is_copied_only_to_be_padded * head.nbytes


def of(model: Decoder, bare: Decoder, options: Options, device: torch.device) -> Decoder | None:
    """Make a copy, if it takes under half of each rank's free memory. Every rank must call it."""
    if not all(ranks.gather(2 * bytes_of(model, options.shard_size or 1, device) < budget.free_bytes(device))):
        return None

    copy = model_utils.twin(bare).eval()
    for name, module in copy.named_modules():
        _take_values(module, model.get_submodule(name), model.dtype)
        _pack(module, copy, device)
    return copy


@torch.no_grad()
def refresh(copy: Decoder, model: Decoder) -> None:
    """On a GPU: take the weights that have been trained since, into the same memory. Every rank must call it."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            own = copy.get_parameter(name)
            own.copy_(weights.whole(parameter.to(own.dtype)))


def _take_values(module: nn.Module, original: nn.Module, dtype: torch.dtype) -> None:
    """Give a module the original's tensors. One that is whole and has the right type is shared, not copied."""
    for name in dict(module.named_buffers(recurse=False)):
        setattr(module, name, getattr(original, name))
    for name in dict(module.named_parameters(recurse=False)):
        value = getattr(original, name).detach()
        if value.ndim > 1 and value.is_floating_point():
            value = value.to(dtype)
        setattr(module, name, nn.Parameter(weights.whole(value), requires_grad=False))


def pack(model: Decoder, device: torch.device) -> None:
    """Make a frozen model's matmuls faster for a few rows. It is then only good for sampling."""
    for module in model.modules():
        _pack(module, model, device)
    process.return_freed_memory()  # of the unpacked matrices


def _plain_project(self: Table, hidden: Tensor, weight: Tensor | None = None) -> Tensor:
    """A packed head stands for this, so it is used only while `Table.project` has this very code."""
    if weight is None:
        weight = self.weight if self.padded is None else self.padded
    bias = None if self.bias is None else F.pad(self.bias, (0, len(weight) - len(self.bias)))
    return F.linear(hidden, weight, bias)


def _pack(module: Any, model: Decoder, device: torch.device) -> None:
    """A layer that does anything but a plain matmul keeps its own way to multiply."""
    kind: type = type(module)
    is_head = module is (model.head or model.embed)
    if is_head and device.type == "cuda":
        module.padded = module.matrix(model.dtype)
        module.weight.data = module.padded[: len(module.weight)]

    if not fast_steps.can_pack(device, model.dtype):
        return
    if kind is Table and is_head and model_utils.has_same_code(module.project, _plain_project):
        module.project = partial(fast_steps.PackedMatrix(module.weight).linear, bias=module.bias)

    if kind not in (Linear, model_utils.LoraLinear) or "forward" in vars(module):
        return
    if not module.is_plain or not module.weight.is_floating_point():
        return
    packed = fast_steps.PackedMatrix(module.weight.T if module.transposed else module.weight)
    del module.weight
    if kind is Linear:
        module.forward = partial(packed.linear, bias=module.bias)
    else:
        module.add_base_product = lambda _, total, x: packed.add_product(total, x)
