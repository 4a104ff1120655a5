"""Compute RoPE's frequencies, under each of the scalings that stretch a model to longer sequences.

RoPE turns each pair of a head's dimensions by the angle position x frequency. A scaling slows some of the frequencies
down, so that a longer sequence meets only angles that the model was trained on. Those that are not
Llama's own are in layers/ropes.py.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from support import extra

Settings = dict[str, Any]  # config.json, as `families.settings` gives it
Keys = dict[str, Any]  # one layer's RoPE keys, as `keys_of` gives them


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    scale: float  # of the cosines and sines
    beyond: Any = None  # how a sequence of over `beyond.limit` tokens gets other frequencies, if it does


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


def make_rope(settings: Settings, layer_type: str, head_size: int) -> Rope:
    keys = keys_of(settings, layer_type)
    kind = keys["rope_type"]
    dims = settings.get("rotary_dim") or int(head_size * keys["partial_rotary_factor"])

    # The model was pre-trained on `original` positions, and then stretched by `factor`.
    longest = settings["max_position_embeddings"]
    original_key = "original_max_position_embeddings"
    original: int = settings.get(original_key) or keys.get(original_key) or longest
    factor = keys.get("factor", longest / original)

    frequencies = plain_frequencies(keys["rope_theta"], dims)
    if kind == "linear":
        frequencies /= factor
    elif kind == "llama3":
        frequencies *= _llama3_multipliers(keys, frequencies, original, factor)
    elif kind != "default":
        keys |= {original_key: original, "max_position_embeddings": longest}
        return extra("layers.ropes", f"The RoPE type '{kind}'").make_rope(keys, dims, head_size)
    return Rope(tuple(frequencies.tolist()), 1.0)


def plain_frequencies(theta: float, dims: int) -> np.ndarray:
    """Return one for each pair, falling geometrically from 1 towards 1 / theta."""
    return theta ** -(np.arange(0, dims, 2) / dims)


def _llama3_multipliers(keys: Keys, frequencies: np.ndarray, original: int, factor: float) -> np.ndarray:
    """Slow waves are stretched, fast ones are kept, and those between are blended by how often they turn."""
    turns = original * frequencies / (2 * math.pi)  # over the original length
    slow = keys["low_freq_factor"]
    fast = keys["high_freq_factor"]
    kept = np.clip((turns - slow) / (fast - slow), 0, 1)
    return kept + (1 - kept) / factor
