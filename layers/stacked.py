"""Experts in files. In memory a layer's experts are two stacked tensors: all their gates and ups, and all their downs.

Some checkpoints store each expert's matrices apart. peft has a layout of its own for the stacks' adapters.

Shapes: E experts, R LoRA's rank.
"""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from support import UserError
from support.models.families import Config
from support.models.tensor_names import STACKS, peft_name
from support.models.weights import Stored, Tensors


def is_stack(name: str) -> bool:
    """Whether it is a stack's matrices, by the decoder's name."""
    return name.endswith(tuple(f".{stack}.weight" for stack in STACKS))


@dataclass(frozen=True)
class Apart(Stored):
    """A stack whose matrices are each a tensor of their own."""

    experts: tuple[tuple[Stored, ...], ...]  # for each, its gate and its up, or its down

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        chosen = self.experts[start:stop]
        stack = self.experts[0][0].read(0, 0).new_empty(len(chosen), *self.shape[1:])
        for matrix, parts in zip(stack, chosen):
            for rows, part in zip(matrix.chunk(len(parts)), parts):
                rows.copy_(part.read())
        return stack


def _parts(config: Config) -> dict[str, list[str]]:
    """For the last part of a stack's key, what each expert's own matrices in it are called."""
    if not config.sparse or not config.sparse.apart:
        return {}
    gate, up, down = config.sparse.apart.split()
    return {"gate_up_proj": [gate, up], "down_proj": [down]}


def joined(found: dict[str, Stored], config: Config) -> dict[str, Stored]:
    """A model's tensors, with each stack that is stored apart under the key that it would have whole."""
    counts: dict[str, int] = {}
    for key in found:
        match = re.fullmatch(r"(.*\.experts)\.(\d+)\.\w+\.weight", key)
        if match:
            counts[match[1]] = max(counts.get(match[1], 0), int(match[2]) + 1)

    whole = dict(found)
    for path, count in counts.items():
        for stack, parts in _parts(config).items():
            keys = [[f"{path}.{expert}.{part}.weight" for part in parts] for expert in range(count)]
            whole[f"{path}.{stack}"] = _taken_from(whole, keys, f"{path}.{stack}")
    return whole


def _taken_from(found: dict[str, Stored], keys: list[list[str]], whole_key: str) -> Apart:
    for key in (key for own in keys for key in own):
        if key not in found:
            raise UserError(f"The weights lack {key}, though they have that layer's other experts.")
        if found[key].shape != found[keys[0][0]].shape or len(found[key].shape) != 2:
            raise UserError(f"{key} in {found[key].path} has the shape {found[key].shape}, unlike the other experts.")

    experts = tuple(tuple(found.pop(key) for key in own) for own in keys)
    first = experts[0][0]
    outputs, inputs = first.shape
    return Apart(first.path, whole_key, (len(keys), len(keys[0]) * outputs, inputs), experts)


def split(config: Config, key: str, stack: Tensor) -> Tensors:
    """Each expert's matrices, by their keys. Of a family that never stores them apart, the stack as it is."""
    path, _, leaf = key.rpartition(".")
    parts = _parts(config).get(leaf)
    if not parts:
        return {key: stack}

    apart = {}
    for expert, matrix in enumerate(stack):
        for part, rows in zip(parts, matrix.chunk(len(parts))):
            apart[f"{path}.{expert}.{part}.weight"] = rows
    return apart


# Adapters. They are held as peft stores them: A is (E * R, inputs), and B is (outputs, R * E).


def factors(lora_a: Tensor, lora_b: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each expert's own: (E, R, inputs) and (E, outputs, R)."""
    return lora_a.unflatten(0, (count, -1)), lora_b.unflatten(1, (-1, count)).permute(2, 0, 1)


def merged(stack: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float, transposed: bool) -> Tensor:
    a, b = factors(lora_a, lora_b, len(stack))
    left, right = (a.mT, b.mT) if transposed else (b, a)
    return stack.to(torch.float32, copy=True).baddbmm_(left, right, alpha=scale)


def adapter_path(config: Config, module: str, adapted: list[str]) -> str:
    """peft wraps the module that holds both stacks, and once for each. So with two, the first is a level deeper."""
    path = peft_name(config, module).rpartition(".")[0]
    is_inner = module.endswith("experts_up") and module.replace("experts_up", "experts_down") in adapted
    return f"{path}.base_layer" if is_inner else path


def with_adapters_named(found: dict[str, Stored], config: Config) -> dict[str, Stored]:
    """An adapter's tensors, with the stack's name in each key. peft leaves it out, and only the shapes tell."""
    widths = [experts.width for layer in config.layers if (experts := config.at(layer).experts)]
    named = dict(found)
    for key in found:
        match = re.fullmatch(r"((.*\.experts)(?:\.base_layer)?)\.lora_A\.weight", key)
        if not match or not widths or f"{match[1]}.lora_B.weight" not in found:
            continue
        a = named.pop(key)
        b = named.pop(f"{match[1]}.lora_B.weight")
        is_up = (a.shape[-1], b.shape[0]) == (config.width, 2 * widths[0])
        stack = "gate_up_proj" if is_up else "down_proj"
        named[f"{match[2]}.{stack}.lora_A"] = a
        named[f"{match[2]}.{stack}.lora_B"] = b
    return named
