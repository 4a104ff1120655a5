"""The RoPE scalings that a Llama does without: YaRN, proportional, LongRoPE and dynamic NTK.

The last two choose their frequencies by the length of the whole sequence. transformers takes the longest of a batch.
Here each sequence goes by its own, and so gets what it would get there alone.

Shapes: T tokens in the row, F frequencies.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from masks import Forest, Layout, to_device
from model import frequencies as on_device
from support import UserError
from support.models.rotary import Keys, Rope, plain_frequencies


def make_rope(keys: Keys, dims: int, head_size: int) -> Rope:
    """`dims` of a head's features are turned. `keys` have both lengths filled in."""
    kind = keys["rope_type"]
    original = keys["original_max_position_embeddings"]
    factor = keys.get("factor", keys["max_position_embeddings"] / original)
    frequencies = plain_frequencies(keys["rope_theta"], dims)
    scale = 1.0
    beyond: ByLength | None = None

    if kind == "yarn":
        frequencies *= _yarn_multipliers(keys, dims, original, factor)
        scale = keys.get("attention_factor", _yarn_scale(keys, factor))
    elif kind == "proportional":  # the whole head is paired up, and the slowest pairs stand still
        frequencies = plain_frequencies(keys["rope_theta"], head_size) / keys.get("factor", 1.0)
        frequencies[dims // 2 :] = 0
    elif kind == "longrope":
        growth = math.log(max(factor, 1)) / math.log(original)
        scale = keys.get("attention_factor", math.sqrt(1 + growth))
        beyond = LongRope(original, Rope(tuple((frequencies / keys["long_factor"]).tolist()), scale))
        frequencies /= keys["short_factor"]
    elif kind == "dynamic":
        beyond = DynamicNtk(keys["max_position_embeddings"], factor)
    else:
        known = "linear, dynamic, llama3, yarn, longrope, proportional"
        raise UserError(f"The RoPE type '{kind}' is not supported. These are: {known}.")
    return Rope(tuple(frequencies.tolist()), scale, beyond)


def _yarn_multipliers(keys: Keys, dims: int, original: int, factor: float) -> np.ndarray:
    """Blend as Llama 3 does, but by a pair's index."""
    # The blend runs from the pair that turns beta_fast times over the original length, to that which turns beta_slow.
    turns = np.array([keys.get("beta_fast", 32), keys.get("beta_slow", 1)])
    periods = original / (2 * math.pi * turns)
    first, last = dims * np.log(periods) / (2 * math.log(keys["rope_theta"]))
    if keys.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, dims - 1)

    span = (last - first) or 0.001  # as in transformers, so as not to divide by zero
    pairs = np.arange(dims // 2)
    stretched = np.clip((pairs - first) / span, 0, 1)
    return 1 - stretched + stretched / factor


def _yarn_scale(keys: Keys, factor: float) -> float:
    """Attention over more tokens is flatter, so YaRN sharpens it. The 0.1 is its authors' fit."""
    growth = 0.1 * math.log(max(factor, 1))
    if keys.get("mscale") and keys.get("mscale_all_dim"):
        return (keys["mscale"] * growth + 1) / (keys["mscale_all_dim"] * growth + 1)
    return growth + 1


@dataclass(frozen=True)
class ByLength:
    limit: int  # the longest sequence that has the Rope's own frequencies

    def frequencies(self, own: Tensor, position: Tensor, layout: Layout) -> Tensor:
        """Return each token's frequencies, (T, 1, F), from the Rope's `own` (F,)."""
        if layout.forest is None:  # in the sampler, each token is the last of its sequence
            lengths = position + 1
        else:
            lengths = to_device(self._lengths_in(layout.forest), position.device)
        return self.at(lengths[:, None, None], own)

    def _lengths_in(self, forest: Forest) -> np.ndarray:
        """Return the length of each token's sequence: (T,). It is 0 for a pad."""
        lengths = np.zeros(len(forest.tokens), np.int64)
        for path, length in zip(forest.paths, forest.lengths or map(len, forest.paths)):
            sibling = lengths[path[0]]  # the length of another sequence that has the same first token of the row
            if sibling and self.alike(sibling) != self.alike(length):
                problem = f"Sequences of {sibling} and {length} tokens have different RoPE frequencies in this model"
                raise UserError(f"{problem}, so they cannot share a prefix. Add --share_prefixes false.")
            lengths[path] = length
        return lengths

    def alike(self, length: int) -> int:
        """Return the shortest length past the limit that has the same frequencies as this one, or else the limit."""
        raise NotImplementedError

    def at(self, lengths: Tensor, own: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class LongRope(ByLength):
    """It has a second set of frequencies, for all the tokens of a long sequence."""

    long: Rope
    outdates_cache = True  # as in transformers, the sampler makes a reply's keys again when it passes the limit

    def alike(self, length: int) -> int:
        return self.limit + (length > self.limit)

    def at(self, lengths: Tensor, own: Tensor) -> Tensor:
        return torch.where(lengths > self.limit, on_device(self.long, own.device), own)


@dataclass(frozen=True)
class DynamicNtk(ByLength):
    """Theta grows with each token past the limit."""

    factor: float
    outdates_cache = False  # as in transformers, a key in the sampler's cache keeps the angles that it was made with

    def alike(self, length: int) -> int:
        return max(length, self.limit)

    def at(self, lengths: Tensor, own: Tensor) -> Tensor:
        stretch = 1 + self.factor * (lengths - self.limit).clamp(min=0) / self.limit
        # The fastest pair keeps its frequency, and the slowest is slowed by the whole stretch.
        return own / stretch ** torch.linspace(0, 1, len(own), device=own.device)
