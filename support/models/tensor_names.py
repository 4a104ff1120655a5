"""Translate the decoder's names for its tensors to the keys in a file, and back."""

import re

from support.models.families import TOKEN_TABLES, TOP, Config

STACKS = ("experts_up", "experts_down")  # modules that hold one matrix for each expert
PEFT_PREFIX = "base_model.model."  # of every key in an adapter

_OBSOLETE = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$")  # old checkpoints store masks and angles
_VERBATIM = "added."  # the rest of such a key is the decoder's own name
_STACK_LEAVES = {"weight": "", "bias": "_bias"}  # checkpoints hold a stack as plain tensors


def _of_block(config: Config, index: int) -> Config:
    return config.at(config.layers[index]) if index < len(config.layers) else config  # files may hold more blocks


def names_in_block(config: Config, index: int) -> dict[str, str]:
    """Return the modules that a block has, and what checkpoints call them."""
    return {ours: theirs for ours, theirs in _of_block(config, index).names.items() if ours not in (*TOP, "blocks")}


def stored_name(config: Config, name: str) -> str:
    """Return a checkpoint's name for a tensor or a module: model.layers.3.self_attn.q_proj for a Llama's blocks.3.q."""
    return _their_name(config, name, {})


def peft_name(config: Config, name: str) -> str:
    """Return peft's name, which is the one that transformers has in memory. There the head is always lm_head."""
    return _their_name(config, name, config.in_memory | {"head": "lm_head"})


def _their_name(config: Config, name: str, renamed: dict[str, str]) -> str:
    parts = name.split(".")
    if parts[0] == "blocks" and len(parts) > 2 and parts[1].isdigit():
        ours = parts[2]
        names = names_in_block(config, int(parts[1]))
        if ours in names:
            parts[2] = renamed.get(ours, names[ours])
            if ours in STACKS and len(parts) == 4 and parts[3] in _STACK_LEAVES:
                parts[2:] = [parts[2] + _STACK_LEAVES[parts[3]]]
    if parts[0] in (*TOP, "blocks"):
        parts[0] = (config.names | renamed).get(parts[0], parts[0])
    key = ".".join(parts)

    # An added tensor may have any name, and a few would be misread: extra.norm.weight looks like the final norm.
    if is_added(config, name) and (our_name(config, key) != name or is_obsolete(key) or is_carried(config, key)):
        return _VERBATIM + name
    return key


def our_name(config: Config, key: str) -> str:
    """Return the decoder's name for a model's or an adapter's key. Files differ in prefixes, so those are ignored."""
    key = key.removeprefix(PEFT_PREFIX)
    if key.startswith(_VERBATIM):
        return key.removeprefix(_VERBATIM)

    # Take off the modules that peft wraps around its own tensors and the base model's.
    name = re.sub(r"\.(base_layer|token_adapter)|(?<=lora_[AB])\.weight", "", key)
    name = name.replace("trainable_tokens_delta", "rows")

    in_block = re.search(r"(?:^|\.)(?:h|layers)\.(\d+)\.(.+)", name)
    if in_block:
        index, rest = in_block.groups()
        return f"blocks.{index}.{_our_name_in_block(config, int(index), rest)}"

    # A module outside the blocks is known by the last part of its name.
    top = {"lm_head": "head"} | {last_part(config.names[ours]): ours for ours in TOP if ours in config.names}
    path, _, leaf = name.rpartition(".")
    module = top.get(last_part(path))
    return f"{module}.{leaf}" if module else key


def _our_name_in_block(config: Config, index: int, name: str) -> str:
    for ours, stored in names_in_block(config, index).items():
        for theirs in (stored, config.in_memory.get(ours, stored)):
            for leaf, ending in _STACK_LEAVES.items():
                if ours in STACKS and name == theirs + ending:
                    return f"{ours}.{leaf}"
            if name == theirs or name.startswith(f"{theirs}."):
                return ours + name.removeprefix(theirs)
    return name


def is_obsolete(key: str) -> bool:
    """Return whether it is a mask or a table of angles, which the decoder works out for itself."""
    key = key.removeprefix(PEFT_PREFIX)
    return not key.startswith(_VERBATIM) and _OBSOLETE.search(key) is not None


def is_carried(config: Config, key: str) -> bool:
    """Return whether it belongs to a part of the checkpoint that is not the language model."""
    return key.removeprefix(PEFT_PREFIX).removeprefix("model.").startswith(config.carried)


def is_lora(config: Config, name: str) -> bool:
    """Return whether it is one of an adapter's two factors, or the token rows that LoRA trains."""
    path, _, leaf = name.rpartition(".")
    module = _family_module(config, path)
    if leaf == "rows":
        return module in TOKEN_TABLES
    return leaf in ("lora_A", "lora_B") and module in config.matrices


def is_added(config: Config, name: str) -> bool:
    """Return whether someone has added this tensor to model.py: it is neither the family's own nor LoRA's."""
    is_module = _family_module(config, name) or re.fullmatch(r"blocks(\.\d+)?", name)
    if is_module or is_lora(config, name):
        return False

    path, _, leaf = name.rpartition(".")
    module = _family_module(config, path)
    if module is None:
        return True
    in_block = re.match(r"blocks\.(\d+)\.", name)
    if in_block:
        config = _of_block(config, int(in_block[1]))
    is_layer_norm = config.norm == "layer" and module.endswith("norm")
    has_bias = is_layer_norm or module in config.biased
    return not (leaf == "weight" or (leaf == "bias" and has_bias))


def _family_module(config: Config, path: str) -> str | None:
    """Return which of the family's modules is at this path, if any: q for blocks.3.q, and head for head."""
    in_block = re.fullmatch(r"blocks\.(\d+)\.(\w+)", path)
    if in_block and in_block[2] in names_in_block(config, int(in_block[1])):
        return in_block[2]
    return path if path in TOP and path in config.names else None


def is_stack(name: str) -> bool:
    """Return whether it is a stack of experts, or that stack's weight."""
    return last_part(name.removesuffix(".weight")) in STACKS


def last_part(name: str) -> str:
    return name.rpartition(".")[-1]
