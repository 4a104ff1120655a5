"""The parts of a checkpoint that are not the language model, such as a vision tower. They are never loaded or trained.

Each save copies them from the source's files, a bounded file at a time, so that it is a whole model of the same class.
"""

import math
from pathlib import Path

import torch

from support import UserError, log, ranks
from support.models import weights
from support.models.weights import Stored, Tensors


def size(carried: dict[str, Stored]) -> int:
    """In bytes."""
    return sum(math.prod(one.shape) * one.read(0, 0).itemsize for one in carried.values())


def outlines(carried: dict[str, Stored], dtype: torch.dtype) -> Tensors:
    """Their shapes and types, with no memory. Quantized ones are unpacked into `dtype`. Every rank must call it.

    It is empty if their files have gone, since the trained weights must be saved all the same.
    """
    if not carried:
        return {}
    files = {one.path for one in carried.values()}
    shapes: dict[str, tuple[int, ...]] = {}
    for path in files:
        shapes |= _shapes_in(path)

    # A quantized tensor has another shape in its file.
    is_there = all(
        shapes.get(key) == one.shape if type(one) is Stored else key in shapes for key, one in carried.items()
    )
    if all(ranks.gather(is_there)):
        types = {key: one.read(0, 0).dtype if type(one) is Stored else dtype for key, one in carried.items()}
        return {key: torch.empty(one.shape, dtype=types[key], device="meta") for key, one in carried.items()}
    problem = f"The weights in {min(files).parent} were removed or changed during the run"
    log.warn(f"{problem}. So this save has the language model, but not the {len(carried)} tensors of the other parts.")
    return {}


def _shapes_in(path: Path) -> dict[str, tuple[int, ...]]:
    try:
        return {key: one.shape for key, one in weights.contents(path).items()}
    except UserError:
        return {}


def refuse_if_adapted(in_adapter: dict[str, Stored]) -> None:
    """peft adapts a vision tower's matrices too, where their names match. Text never moves those from zero."""
    for key, one in in_adapter.items():
        if ".lora_A." not in key and (".lora_B." not in key or one.read().any()):
            raise UserError(f"{one.path} has trained {key}, which is not in the language model. Merge it with peft.")
