"""Choose what LoRA trains: the matrices that get an adapter, the modules that train in full, and some tokens' rows.

Modules go by the decoder's names, such as blocks.3.q. The options and peft's files go by the checkpoint's.
"""

from collections.abc import Collection
from typing import Any

import torch

from support import UserError, hub
from support.models.families import TOP, Config
from support.models.tensor_names import is_stack, last_part, names_in_block, peft_name, stored_name
from support.models.weights import ROWS, Stored
from support.options import Options

# SmolLM2's unused ChatML rows lie under 0.04 of the usual distance from another row, and trained ones over 0.19.
_TWIN_DISTANCE = 0.1
_SAMPLE_SIZE = 32  # rows, from which the usual distance is measured


def choose(
    config: Config, options: Options, adapter_config: dict[str, Any], stored: Collection[str]
) -> tuple[list[str], list[str]]:
    """Return the matrices to adapt, and the modules to train in full. A starting adapter goes on with what it has."""
    unfrozen = matching(config, all_modules(config), options.modules_to_save, "--modules_to_save")
    named = None
    if options.target_modules != ("all-linear",):
        named = matching(config, all_matrices(config), options.target_modules, "--target_modules")

    if adapter_config:
        adapted, unfrozen = hub.adapters().targets(config, adapter_config, stored, named, unfrozen)
    else:
        adapted = [name for name in named or all_matrices(config) if name not in unfrozen]

    if all_stacks(config):
        adapted += config.sparse.adapted(config, options, stored if adapter_config else None)
    elif options.target_parameters:
        raise UserError("--target_parameters adapts stacked experts, and this model has none. Leave it out.")
    if not adapted and not adapter_config:
        raise UserError("--modules_to_save takes every one of --target_modules, which leaves LoRA nothing.")

    # To train a tied head is to train the embedding.
    return adapted, sorted({"embed" if config.tied and name == "head" else name for name in unfrozen})


def _in_blocks(config: Config) -> list[str]:
    return [f"blocks.{layer.index}.{name}" for layer in config.layers for name in names_in_block(config, layer.index)]


def all_modules(config: Config) -> list[str]:
    in_blocks = [name for name in _in_blocks(config) if last_part(name) not in config.not_modules]
    return in_blocks + [name for name in TOP if name in config.names]


def all_matrices(config: Config) -> list[str]:
    return [name for name in all_modules(config) if last_part(name) in config.matrices]


def all_stacks(config: Config) -> list[str]:
    return [name for name in _in_blocks(config) if is_stack(name)]


def matching(config: Config, modules: list[str], wanted: tuple[str, ...], option: str) -> list[str]:
    """Return the modules whose names in files end in one of `wanted`, as peft does. `option` is for the error."""
    spellings = {name: (f".{stored_name(config, name)}", f".{peft_name(config, name)}") for name in modules}
    found = set()
    for ending in " ".join(wanted).replace(",", " ").split():
        hits = [name for name in modules if any(spelling.endswith(f".{ending}") for spelling in spellings[name])]
        if not hits:
            known = dict.fromkeys(last_part(stored_name(config, name)) for name in modules)
            advice = f"Choose from: {', '.join(known)}."
            if option == "--target_modules" and all_stacks(config):
                advice += " For the experts, add --target_parameters experts."
            raise UserError(f"{option}: this model has no '{ending}' for it. {advice}")
        found.update(hits)
    return [name for name in modules if name in found]


def target_modules(config: Config, adapted: list[str]) -> list[str]:
    """Return short names for peft, such as q_proj, unless it would find more matrices by them than are adapted."""
    full_names = [peft_name(config, name) for name in adapted if not is_stack(name)]
    if config.carried or config.sparse:  # a vision tower has a q_proj too, and peft takes a down_proj for the experts'
        return full_names
    endings = tuple(dict.fromkeys(map(last_part, full_names)))
    found = {name for name in all_matrices(config) if stored_name(config, name).endswith(endings)}
    return list(endings) if found == set(adapted) else full_names


def never_trained(table: Stored, ids: list[int]) -> list[int]:
    """Return the tokens whose row is almost equal to another. Tokens that pre-training never saw get equal updates."""
    size = table.shape[0]
    ids = [token for token in ids if token < size]
    if not ids:
        return []

    # The sample is spread evenly. It starts half a stride in, since the first rows are often special tokens.
    stride = size // _SAMPLE_SIZE
    measured = [*ids, *range(stride // 2, size, max(stride, 1))]
    points = torch.cat([table.read(token, token + 1) for token in measured]).float()

    nearest = torch.full((len(measured),), torch.inf)
    for start in range(0, size, ROWS):
        part = table.read(start, start + ROWS).float()
        is_itself = torch.tensor(measured)[:, None] == torch.arange(start, start + len(part))
        distances = torch.cdist(points, part).masked_fill(is_itself, torch.inf)
        nearest = nearest.minimum(distances.amin(1))
    usual = nearest[len(ids) :].median()
    return [token for token, distance in zip(ids, nearest) if distance < _TWIN_DISTANCE * usual]
