"""Checkpoints of a larger model, which also sees or hears. Their language model lies inside `text_config`.

Only the language model is loaded and trained. Each save copies the other tensors, such as a vision tower's, from the
source's files, so that it is a whole model of the same class.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from support import UserError, hub, log, ranks
from support.models import families, weights
from support.models.families import Config
from support.models.rotary import Settings
from support.models.weights import Index, Output, Stored

# The defaults of each wrapper's text_config. `families.WRAPPERS` lists the same names.
_DEFAULTS: dict[str, Settings] = {
    "gemma3": {"model_type": "gemma3_text", "vocab_size": 262208},
    "gemma4": {"model_type": "gemma4_text"},
    "mistral3": {"model_type": "mistral", "tie_word_embeddings": True},
    "qwen3_5": {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text"},
}
# Where the outer config has one of these, it counts for the language model too.
_FROM_OUTSIDE = "tie_word_embeddings bos_token_id eos_token_id pad_token_id dtype torch_dtype quantization_config"

# transformers has these names in memory, and so an adapter has them. Older wrappers' files have LLaVA's.
_IN_MEMORY = {
    "embed": "model.language_model.embed_tokens",
    "blocks": "model.language_model.layers",
    "norm": "model.language_model.norm",
    "head": "lm_head",
}
_LLAVA = {name: f"language_model.{families.LLAMA[name]}" for name in _IN_MEMORY}
# The prefixes of the other parts' keys, but for a "model." before them.
_OTHER_PARTS = ("vision_tower.", "audio_tower.", "visual.", "multi_modal_projector.", "embed_vision.", "embed_audio.")


def inner_config(raw: Settings) -> Settings:
    if not isinstance(raw.get("text_config"), dict):
        raise UserError(f"config.json is of the type {raw['model_type']}, but has no text_config.")
    return _DEFAULTS[raw["model_type"]] | raw["text_config"]


def text_config(raw: Settings) -> Settings:
    """Return the language model's config as the wrapper's class applies it."""
    text = inner_config(raw) | {key: raw[key] for key in _FROM_OUTSIDE.split() if raw.get(key) is not None}
    if raw["model_type"] == "gemma3":  # that class does not read this key
        text["final_logit_softcapping"] = None
    return text


def wrap(config: Config, raw: Settings) -> Config:
    """Give the language model the names that it has inside the wrapper."""
    names = config.names | (_LLAVA if raw["model_type"] in ("gemma3", "mistral3") else _IN_MEMORY)
    return replace(config, names=names, in_memory=config.in_memory | _IN_MEMORY, carried=config.carried + _OTHER_PARTS)


def processor_files(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in hub.PROCESSOR_FILES if (folder / name).is_file()}


def outputs(carried: Index, dtype: torch.dtype) -> dict[str, Output]:
    """Return how to copy the other parts; quantized ones are unpacked into `dtype`. Every rank must call it.

    It returns nothing if their files have gone, since the trained weights must be saved all the same.
    """
    files = {one.path for one in carried.values()}
    found: Index = {}
    with suppress(UserError):
        for path in files:
            found |= weights.contents(path)

    # A quantized tensor has another shape in its file.
    is_there = all(found.get(key) == one if type(one) is Stored else key in found for key, one in carried.items())
    if all(ranks.gather(is_there)):
        return {key: _copy_of(one, dtype) for key, one in carried.items()}
    problem = f"The weights in {min(files).parent} were removed or changed during the run"
    log.warn(f"{problem}. So this save has the language model, but not the {len(carried)} tensors of the other parts.")
    return {}


def _copy_of(stored: Stored, dtype: torch.dtype) -> Output:
    own_type = stored.read(0, 0).dtype if type(stored) is Stored else dtype
    return Output(torch.empty(0), stored.shape, own_type, lambda _: stored.read())


def refuse_if_trained(in_adapter: Index) -> None:
    """peft adapts a vision tower's matrices too, where their names match. Text never moves those from zero."""
    for key, one in in_adapter.items():
        if ".lora_A." not in key and (".lora_B." not in key or one.read().any()):
            raise UserError(f"{one.path} has trained {key}, which is not in the language model. Merge it with peft.")


def notes(origin: hub.Origin, carried: Index, from_scratch: bool) -> Iterator[str]:
    if carried:
        parts = dict.fromkeys(key.removeprefix("model.").partition(".")[0] for key in carried)
        yield f"not trained, and copied into the export: {', '.join(parts)}"
    elif from_scratch and families.is_wrapper(origin.config):
        yield "only the language model is made, so the export lacks the other parts"
