"""The decoder's names for its tensors, to the keys in a file and back."""

import re

from support.models.families import MATRICES, TOKEN_TABLES, TOP, Config

STACKS = ("experts_up", "experts_down")  # modules that hold one matrix for each expert
# What a block holds as plain tensors, and not as modules.
BARE = (
    "sinks",
    "output_scale",
    "router_input_scale",
    "router_output_scale",
    "delta_taps",
    "delta_log_rate",
    "delta_forget_bias",
)

PEFT_PREFIX = "base_model.model."  # of every key in an adapter
PEFT_LEAVES = {"lora_A": "lora_A.weight", "lora_B": "lora_B.weight", "rows": "token_adapter.trainable_tokens_delta"}
BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$")  # old checkpoints store masks and angles
_VERBATIM = "added."  # the rest of such a key is the decoder's own name
_STACK_LEAVES = {"weight": "", "bias": "_bias"}  # checkpoints hold a stack as plain tensors


def _of_block(config: Config, index: int) -> Config:
    """Files may hold more blocks than the config has."""
    return config.at(config.layers[index]) if index < len(config.layers) else config


def names_in_block(config: Config, index: int) -> dict[str, str]:
    """The modules that a block has, and what checkpoints call them."""
    config = _of_block(config, index)
    return {name: config.names[name] for name in block_modules(config)}


def stored_name(config: Config, name: str) -> str:
    """blocks.3.q.weight is model.layers.3.self_attn.q_proj.weight in Llama's checkpoints. It names modules too."""
    return _their_name(config, name, {})


def peft_name(config: Config, name: str) -> str:
    """peft names modules as transformers has them in memory, where the head is always lm_head."""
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
    """The decoder's name for a key of a model or an adapter. Files differ in how keys start, so that is ignored."""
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
    top = {"lm_head": "head"}
    for ours in TOP:
        if ours in config.names:
            top[last_part(config.names[ours])] = ours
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
    """Whether it is a mask or a table of angles, which the decoder works out for itself."""
    key = key.removeprefix(PEFT_PREFIX)
    return not key.startswith(_VERBATIM) and BUFFERS.search(key) is not None


def is_carried(config: Config, key: str) -> bool:
    """Whether it belongs to a part of the checkpoint that is not the language model."""
    return key.removeprefix(PEFT_PREFIX).removeprefix("model.").startswith(config.carried)


def is_lora(config: Config, name: str) -> bool:
    """Whether it is one of an adapter's two factors, or the token rows that LoRA trains."""
    path, _, leaf = name.rpartition(".")
    module = _family_module(config, path)
    if leaf == "rows":
        return module in TOKEN_TABLES
    return leaf in ("lora_A", "lora_B") and module in (*MATRICES, *STACKS)


def is_added(config: Config, name: str) -> bool:
    """Whether someone has added this tensor to model.py: it is neither the family's own nor LoRA's."""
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
    """Which of the family's modules is at this path, if any: q for blocks.3.q, and head for head."""
    in_block = re.fullmatch(r"blocks\.(\d+)\.(\w+)", path)
    if in_block and in_block[2] in names_in_block(config, int(in_block[1])):
        return in_block[2]
    if path in TOP and path in config.names:
        return path
    return None


def block_modules(config: Config) -> list[str]:
    return [name for name in config.names if name not in (*TOP, "blocks")]


def last_part(name: str) -> str:
    return name.rpartition(".")[-1]
