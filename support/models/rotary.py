"""Compute RoPE's frequencies, under each of the scalings that stretch a model to longer sequences.

RoPE turns each pair of a head's dimensions by the angle position x frequency. A scaling slows some of the frequencies
down, so that a longer sequence meets only angles that the model was trained on.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from support import UserError

Settings = dict[str, Any]  # config.json, as `families.settings` gives it
Keys = dict[str, Any]  # one layer's RoPE keys, as `keys_of` gives them


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    scale: float  # of the cosines and sines


def keys_of(settings: Settings, layer_type: str = "full_attention") -> Keys:
    """Return one layer's RoPE keys, from the old layout (rope_theta, rope_scaling) or the new (rope_parameters)."""
    # In the old layout, the sliding layers of Gemma 3 and OLMo 3 have no scaling, and may have a theta of their own.
    if layer_type == "sliding_attention" and "rope_local_base_freq" in settings:
        theta = settings["rope_local_base_freq"] or settings["rope_theta"]
        old: Keys = {}
    else:
        theta = settings["rope_theta"]
        old = settings.get("rope_scaling") or {}

    # The new layout has either one set of keys for each layer type, or one for all.
    parameters: dict[str, Any] = settings.get("rope_parameters") or {}
    new: Keys = parameters.get(layer_type, parameters)

    share = settings.get("partial_rotary_factor") or 1.0
    keys = {"rope_theta": theta, "partial_rotary_factor": share} | new | old
    kind = old.get("rope_type") or old.get("type") or new.get("rope_type") or new.get("type") or "default"
    if settings["model_type"] == "phi3" and kind in ("su", "yarn"):  # its earlier names for LongRoPE
        kind = "longrope"
    keys["rope_type"] = kind
    return {key: value for key, value in keys.items() if value is not None}


def old_keys(settings: Settings) -> Settings:
    """Return the keys that say in the old layout what rope_parameters says."""
    scaling = keys_of(settings)
    old = {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor")}
    if settings["model_type"] == "gpt_neox":
        old |= {"rotary_emb_base": old["rope_theta"], "rotary_pct": old["partial_rotary_factor"]}
    if "sliding_attention" in settings["rope_parameters"]:
        old["rope_local_base_freq"] = keys_of(settings, "sliding_attention")["rope_theta"]
    if scaling["rope_type"] != "default":
        old["rope_scaling"] = scaling
    return old


def make_rope(settings: Settings, layer_type: str, head_size: int, length: int) -> Rope:
    """`length` is the longest sequence to come. Dynamic RoPE and LongRoPE choose their frequencies by it."""
    keys = keys_of(settings, layer_type)
    kind = keys["rope_type"]
    theta = keys["rope_theta"]
    dims = settings.get("rotary_dim") or int(head_size * keys["partial_rotary_factor"])

    # The model was pre-trained on `original` positions, and then stretched by `factor`.
    longest = settings["max_position_embeddings"]
    original_key = "original_max_position_embeddings"
    original: int = settings.get(original_key) or keys.get(original_key) or longest
    factor = keys.get("factor", longest / original)

    frequencies = _frequencies(theta, dims)
    scale = 1.0
    if kind == "linear":
        frequencies /= factor
    elif kind == "dynamic":
        stretch = factor * max(length, longest) / longest - factor + 1
        frequencies = _frequencies(theta * stretch ** (dims / (dims - 2)), dims)
    elif kind == "llama3":
        frequencies *= _llama3_multipliers(keys, frequencies, original, factor)
    elif kind == "yarn":
        frequencies *= _yarn_multipliers(keys, dims, original, factor)
        scale = keys.get("attention_factor", _yarn_scale(keys, factor))
    elif kind == "longrope":
        frequencies /= keys["long_factor" if length > original else "short_factor"]
        growth = math.log(max(factor, 1)) / math.log(original)
        scale = keys.get("attention_factor", math.sqrt(1 + growth))
    elif kind == "proportional":  # the whole head is paired up, and the slowest pairs stand still
        frequencies = _frequencies(theta, head_size) / keys.get("factor", 1.0)
        frequencies[dims // 2 :] = 0
    elif kind != "default":
        known = "linear, dynamic, llama3, yarn, longrope, proportional"
        raise UserError(f"The RoPE type '{kind}' is not supported. These are: {known}.")
    return Rope(tuple(frequencies.tolist()), scale)


def _frequencies(theta: float, dims: int) -> np.ndarray:
    """Return one for each pair, falling geometrically from 1 towards 1 / theta."""
    return theta ** -(np.arange(0, dims, 2) / dims)


def _llama3_multipliers(keys: Keys, frequencies: np.ndarray, original: int, factor: float) -> np.ndarray:
    """Slow waves are stretched, fast ones are kept, and those between are blended by how often they turn."""
    turns = original * frequencies / (2 * math.pi)  # over the original length
    slow = keys["low_freq_factor"]
    fast = keys["high_freq_factor"]
    kept = np.clip((turns - slow) / (fast - slow), 0, 1)
    return kept + (1 - kept) / factor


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
