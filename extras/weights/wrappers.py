"""Checkpoints of a larger model, which also sees or hears. Their language model lies inside `text_config`.

Only the language model is loaded and trained. Each save copies the other tensors, such as a vision tower's, so that it
is a whole model of the same class. Each rank keeps those tensors in the host's memory.

An adapter has the keys that peft gives that class. peft's AutoPeftModelForCausalLM builds another class for Qwen3.5,
and so fails to load it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from support import UserError, hub
from support.models import families
from support.models.families import Config
from support.models.rotary import Settings
from support.models.weights import Index, Output, Stored
from support.options import Options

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


def without(raw: Settings, keys: tuple[str, ...]) -> Settings:
    """Drop these keys at any depth, since each part has a config of its own."""
    kept = {key: value for key, value in raw.items() if key not in keys}
    return {key: without(value, keys) if isinstance(value, dict) else value for key, value in kept.items()}


def processor_files(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in hub.PROCESSOR_FILES if (folder / name).is_file()}


@dataclass(frozen=True)
class _InMemory(Stored):
    values: Tensor
    was_quantized: bool

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        return self.values[start:stop] if self.shape else self.values


def in_memory(carried: Index) -> Index:
    """Copy the other parts into the host's memory, since their files may be gone or changed by the time of a save."""
    copies: Index = {}
    for key, stored in carried.items():
        values = stored.read().clone()
        copies[key] = _InMemory(stored.path, key, stored.shape, values, _is_quantized(stored))
    return copies


def _is_quantized(stored: Stored) -> bool:
    return stored.was_quantized if isinstance(stored, _InMemory) else type(stored) is not Stored


def outputs(carried: Index, dtype: torch.dtype) -> dict[str, Output]:
    """Return how to copy the other parts. Quantized ones are unpacked into `dtype`."""
    return {key: _copy_of(one, dtype) for key, one in carried.items()}


def _copy_of(stored: Stored, dtype: torch.dtype) -> Output:
    own_type = dtype if _is_quantized(stored) else stored.read(0, 0).dtype
    return Output(torch.empty(0), stored.shape, own_type, lambda _: stored.read())


def refuse_if_trained(in_adapter: Index) -> None:
    """peft adapts a vision tower's matrices too, where their names match. Text never moves those from zero."""
    for key, one in in_adapter.items():
        if ".lora_A." not in key and (".lora_B." not in key or one.read().any()):
            raise UserError(f"{one.path} has trained {key}, which is not in the language model. Merge it with peft.")


def notes(origin: hub.Origin, carried: Index, options: Options) -> Iterator[str]:
    if carried:
        parts = dict.fromkeys(key.removeprefix("model.").partition(".")[0] for key in carried)
        yield f"not trained, and copied into the export: {', '.join(parts)}"
    elif options.from_scratch and families.is_wrapper(origin.config):
        yield "only the language model is made, so the export lacks the other parts"
    if options.lora_rank and families.is_wrapper(origin.config):
        yield "for peft, load the adapter's base with AutoModelForImageTextToText: the keys are that class's"
