"""Write the decoder as a folder that transformers loads: its weights, its config and its tokenizer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from extras.weights import carried, wrappers
from layers import stacked
from support import ranks, write_json
from support.models import families, rotary, tensor_names, weights
from support.models.model_files import Blueprint, stop_ids
from support.models.weights import Finish, Make, Tensors
from support.options import ExportOptions


def export_dtype(blueprint: Blueprint, options: ExportOptions) -> torch.dtype:
    if options.save_dtype != "auto":
        return weights.DTYPES[options.save_dtype]
    return getattr(torch, blueprint.source.dtype)


def write_model(
    folder: Path,
    blueprint: Blueprint,
    parameters: Tensors,
    dtype: torch.dtype,
    make: Make | None = None,
    finish: Finish | None = None,
    stored_as: Tensors | None = None,
) -> list[str]:
    """As `weights.write`, by the decoder's names. LoRA's own tensors are left out. Every rank must call it."""
    config = blueprint.config
    names = [name for name in parameters if not tensor_names.is_lora(config, name)]
    name_of = {tensor_names.stored_name(config, name): name for name in names}
    tensors = {key: parameters[name] for key, name in name_of.items()}

    def by_key(function: Callable[..., Any] | None) -> Any:
        if function is None:
            return None
        return lambda key, *rest: function(name_of[key], *rest)

    def split(key: str, tensor: torch.Tensor) -> Tensors:
        """Experts lie as they did in the source. From scratch, they lie as transformers would save them."""
        name = name_of.get(key, "")
        source = blueprint.stored.get(name)
        if stacked.is_stack(name) and (source is None or isinstance(source, stacked.Apart)):
            return stacked.split(config, key, tensor)
        return {key: tensor}

    tensors |= carried.outlines(blueprint.carried, dtype)
    outlines = {tensor_names.stored_name(config, name): tensor for name, tensor in (stored_as or {}).items()}
    files = weights.write(
        folder, "model", tensors, dtype, by_key(make), by_key(finish), split, outlines, blueprint.carried
    )
    if ranks.rank() == 0:
        write_settings(folder, blueprint, dtype)
    return files


def write_settings(folder: Path, blueprint: Blueprint, dtype: torch.dtype | None) -> None:
    """The tokenizer and the generation settings; with a `dtype`, for a whole model, config.json too."""
    origin = blueprint.origin
    tok = blueprint.tokenizer
    stops = stop_ids(origin, tok)
    tok.save(folder)

    generation = dict(origin.generation)
    generation.setdefault("bos_token_id", origin.text_config.get("bos_token_id"))
    generation.pop("_from_model_config", None)  # it would let transformers rebuild these from config.json
    generation["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    has_row = tok.pad_id < blueprint.config.vocab  # transformers feeds the pad to a reply that has ended
    generation["pad_token_id"] = tok.pad_id if has_row else stops[0]
    write_json(folder / "generation_config.json", generation)

    if dtype is not None:
        write_json(folder / "config.json", _exported_config(blueprint, dtype, stops[0]))
        for name, contents in origin.processor.items():
            (folder / name).write_bytes(contents)


def _exported_config(blueprint: Blueprint, dtype: torch.dtype, eos_id: int) -> dict[str, Any]:
    dtype_name = str(dtype).removeprefix("torch.")
    source = blueprint.origin.config
    changes = {
        "dtype": dtype_name,
        "torch_dtype": dtype_name,  # the older key
        "tie_word_embeddings": blueprint.config.tied,
    }
    wrapper = wrappers.of(source)
    text = wrapper.text | source["text_config"] if wrapper else source
    text = with_old_rope_keys(text) | changes | {"vocab_size": blueprint.config.vocab}
    config = source | changes | {"text_config": text} if wrapper else text

    for part in (config, text):
        if not isinstance(part.get("eos_token_id"), list) and (part is text or "eos_token_id" in part):
            part["eos_token_id"] = eos_id
        # These speak of the source's own code, folder and number format, which the export does not have.
        for key in ("auto_map", "_name_or_path", "quantization_config"):
            part.pop(key, None)
    return config


def with_old_rope_keys(raw: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 ignores `rope_parameters` without a word, so an export says the same in the old keys too."""
    if not raw.get("rope_parameters") or not families.reads(raw, "rope_scaling"):
        return raw
    settings = families.settings(raw)
    scaling = rotary.keys_of(settings)
    theta = scaling.pop("rope_theta")
    share = scaling.pop("partial_rotary_factor")

    old = {"rope_theta": theta, "partial_rotary_factor": share}
    if raw["model_type"] == "gpt_neox":
        old |= {"rotary_emb_base": theta, "rotary_pct": share}
    if "sliding_attention" in raw["rope_parameters"]:
        old["rope_local_base_freq"] = rotary.keys_of(settings, "sliding_attention")["rope_theta"]
    if scaling["rope_type"] != "default":
        old["rope_scaling"] = scaling
    return raw | old
