"""Checkpoints of a larger model, which also sees or hears. Their language model lies inside `text_config`.

Only the language model is trained. The other tensors and the processor's files pass into the export as they are.
"""

from dataclasses import dataclass, field
from typing import Any

from support import UserError

Raw = dict[str, Any]  # a config.json


@dataclass(frozen=True)
class Wrapper:
    text: Raw  # the defaults of its text_config
    stored: dict[str, str]  # what checkpoints call the modules outside the blocks, and the blocks
    fixed: Raw = field(default_factory=dict)  # keys of text_config that this class does not read


# transformers has these names in memory, and so an adapter has them.
IN_MEMORY = {
    "embed": "model.language_model.embed_tokens",
    "blocks": "model.language_model.layers",
    "norm": "model.language_model.norm",
    "head": "lm_head",
}
_LLAVA = {
    "embed": "language_model.model.embed_tokens",
    "blocks": "language_model.model.layers",
    "norm": "language_model.model.norm",
    "head": "language_model.lm_head",
}

# By config.json's model_type.
WRAPPERS = {
    "gemma3": Wrapper(
        {"model_type": "gemma3_text", "vocab_size": 262208},
        _LLAVA,
        fixed={"final_logit_softcapping": None},
    ),
    "mistral3": Wrapper({"model_type": "mistral", "tie_word_embeddings": True}, _LLAVA),
    "qwen3_5": Wrapper({"model_type": "qwen3_5_text"}, IN_MEMORY),
    "qwen3_5_moe": Wrapper({"model_type": "qwen3_5_moe_text"}, IN_MEMORY),
    "gemma4": Wrapper({"model_type": "gemma4_text"}, IN_MEMORY),
}
# How the keys of the tensors that are only carried start, but for a "model." before them.
OTHER_PARTS = ("vision_tower.", "audio_tower.", "visual.", "multi_modal_projector.", "embed_vision.", "embed_audio.")
PROCESSOR_FILES = ["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"]

# Where the outer config has one of these, it counts for the language model too.
_FROM_OUTSIDE = "tie_word_embeddings bos_token_id eos_token_id pad_token_id dtype torch_dtype quantization_config"


def of(raw: Raw) -> Wrapper | None:
    return WRAPPERS.get(str(raw.get("model_type")))


def text_config(raw: Raw) -> Raw:
    """The language model's config. That of a plain language model is the whole."""
    wrapper = of(raw)
    if wrapper is None:
        return raw
    inner = raw.get("text_config")
    if not isinstance(inner, dict):
        raise UserError(f"config.json is of the type {raw['model_type']}, but has no text_config.")
    outer = {key: raw[key] for key in _FROM_OUTSIDE.split() if raw.get(key) is not None}
    return wrapper.text | inner | outer | wrapper.fixed
