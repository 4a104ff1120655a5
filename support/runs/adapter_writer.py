"""Write what LoRA has trained as a folder that peft loads."""

from pathlib import Path
from typing import Any

import torch

from extras.weights import four_bit_options, wrappers
from layers import stacked
from support import log, ranks, write_json
from support.models import lora_choices, weights
from support.models.model_files import Blueprint
from support.models.tensor_names import (
    PEFT_LEAVES,
    PEFT_PREFIX,
    STACKS,
    is_added,
    is_lora,
    last_part,
    peft_name,
    stored_name,
)
from support.models.weights import Tensors
from support.options import LoraOptions
from support.runs import model_writer


def write_adapter(folder: Path, blueprint: Blueprint, parameters: Tensors, options: LoraOptions) -> list[str]:
    """Every rank must call it. Of `parameters`, it stores those that the base model's files cannot give back."""
    files = weights.write(folder, "adapter_model", _adapter_tensors(blueprint, parameters), torch.float32)
    if ranks.rank() == 0:
        write_json(folder / "adapter_config.json", _adapter_config(blueprint, options))
        model_writer.write_settings(folder, blueprint, dtype=None)
        unrounded = [peft_name(blueprint.config, name) for name in ("head", *blueprint.unfrozen)]
        four_bit_options.record(folder, options, unrounded)
    return files


def note_limits(blueprint: Blueprint) -> None:
    """vLLM serves an adapter only if it holds LoRA's two factors and nothing else."""
    if wrappers.of(blueprint.origin.config):
        log.say("For peft, load this adapter's base with AutoModelForImageTextToText: the keys are that class's.")
    merged = "It can serve the merged model"
    if blueprint.rows:
        advice = "For an adapter without them, train with --train_token_rows false"
        log.warn(f"vLLM refuses this adapter, since it holds trained token rows. {merged}. {advice}.")
    elif blueprint.unfrozen:
        log.warn(f"vLLM refuses this adapter, since it holds --modules_to_save. {merged}.")


def _adapter_tensors(blueprint: Blueprint, parameters: Tensors) -> Tensors:
    config = blueprint.config
    tensors = {}
    for name, parameter in parameters.items():
        module, _, leaf = name.rpartition(".")
        source = blueprint.stored.get(name)
        if is_lora(config, name) and last_part(module) in STACKS:
            path = stacked.adapter_path(config, module, blueprint.adapted)
            tensors[f"{PEFT_PREFIX}{path}.{PEFT_LEAVES[leaf]}"] = parameter
        elif is_lora(config, name):
            tensors[f"{PEFT_PREFIX}{peft_name(config, module)}.{PEFT_LEAVES[leaf]}"] = parameter
        elif module in blueprint.unfrozen or is_added(config, name):
            tensors[PEFT_PREFIX + peft_name(config, name)] = parameter
        elif source and source.path.parent == blueprint.origin.adapter:
            tensors[source.key] = parameter  # a resized embedding, which peft keeps in the adapter
        elif name == "head.bias" and "head" in blueprint.rows:
            # peft trains only the weight's rows, and would make up a bias of its own for a new token.
            tensors[f"{PEFT_PREFIX}{peft_name(config, module)}.token_adapter.base_layer.bias"] = parameter

    if _trains_tied_head(blueprint):
        head = parameters["embed.weight"].clone()  # safetensors takes no aliases
        tensors[PEFT_PREFIX + peft_name(config, "head.weight")] = head
    return tensors


def _trains_tied_head(blueprint: Blueprint) -> bool:
    """peft would go on using the base model's head, so the adapter must hold the trained table under both names."""
    return blueprint.config.tied and "embed" in blueprint.unfrozen


def _adapter_config(blueprint: Blueprint, options: LoraOptions) -> dict[str, Any]:
    config = blueprint.config
    saved = list(blueprint.unfrozen)
    if _trains_tied_head(blueprint):
        saved.append("head")

    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": blueprint.origin.name,
        "revision": blueprint.origin.revision or None,
        "r": options.lora_rank,
        "lora_alpha": options.lora_alpha,
        "lora_dropout": options.lora_dropout,
        "bias": "none",
        "fan_in_fan_out": config.transposed,
        "target_modules": _target_modules(blueprint),
        "inference_mode": True,
        "modules_to_save": [peft_name(config, name) for name in saved] or None,
    }
    stacks = [peft_name(config, name) for name in blueprint.adapted if last_part(name) in STACKS]
    if stacks:
        settings["target_parameters"] = stacks
    if blueprint.rows:
        settings["trainable_token_indices"] = _token_indices(blueprint)
    return settings


def _target_modules(blueprint: Blueprint) -> list[str]:
    """Short names such as q_proj, unless peft would find more matrices by them than have an adapter."""
    config = blueprint.config
    full_names = [peft_name(config, name) for name in blueprint.adapted if last_part(name) not in STACKS]
    if config.carried or config.sparse:  # a vision tower has a q_proj too, and peft takes a down_proj for the experts'
        return full_names
    endings = tuple(dict.fromkeys(map(last_part, full_names)))
    matrices = lora_choices.all_matrices(config)
    found = {name for name in matrices if stored_name(config, name).endswith(endings)}
    return list(endings) if found == set(blueprint.adapted) else full_names


def _token_indices(blueprint: Blueprint) -> list[int] | dict[str, list[int]]:
    """peft takes a plain list for the embedding, and applies it to a tied head too."""
    if blueprint.config.tied:
        return blueprint.rows["embed"]
    by_module = {}
    for table, ids in blueprint.rows.items():
        by_module[last_part(peft_name(blueprint.config, table))] = ids
    return by_module
