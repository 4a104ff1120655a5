"""What LoRA trains: the matrices that get an adapter, the modules that train in full, and some tokens' rows.

Modules go by the decoder's names, such as blocks.3.q. The options and peft's files go by the checkpoint's.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from support import UserError
from support.models.families import MATRICES, TOKEN_TABLES, TOP, Config
from support.models.tensor_names import BARE, STACKS, last_part, names_in_block, our_name, peft_name, stored_name
from support.models.weights import ROWS, Stored
from support.options import LoraOptions

# SmolLM2's unused ChatML rows lie under 0.04 of the usual distance from another row, and trained ones over 0.19.
_TWIN_DISTANCE = 0.1
_SAMPLE_SIZE = 32  # rows, from which the usual distance is measured


class Modules(NamedTuple):
    adapted: list[str]  # matrices with LoRA
    unfrozen: list[str]  # modules that train in full


def for_new_adapter(config: Config, options: LoraOptions) -> Modules:
    unfrozen = matching(config, all_modules(config), options.modules_to_save, "--modules_to_save")
    targets = _named_targets(config, options)
    if targets is None:
        targets = all_matrices(config)

    adapted = [name for name in targets if name not in unfrozen] + _named_stacks(config, options)
    if not adapted:
        raise UserError("--modules_to_save takes every one of --target_modules, which leaves LoRA nothing.")
    _refuse_dropout_on_stacks(adapted, options)
    return Modules(adapted, _with_tied_head(config, unfrozen))


def for_stored_adapter(
    config: Config, options: LoraOptions, adapter_name: str, adapter_config: dict[str, Any], stored: Collection[str]
) -> Modules:
    """An adapter goes on with what it has. The options may only unfreeze more modules beside it."""
    modules = all_modules(config)
    adapted = [name for name in all_matrices(config) if f"{name}.lora_A" in stored]
    stacks = [name for name in all_stacks(config) if f"{name}.lora_A" in stored]
    _refuse_dropout_on_stacks(stacks, options)
    with_rows = [table for table in TOKEN_TABLES if stored_rows(config, adapter_config, table)]

    targets = _named_targets(config, options)
    unfrozen = matching(config, modules, options.modules_to_save, "--modules_to_save")
    changes_targets = targets is not None and set(targets) != set(adapted)
    if options.target_parameters and set(_named_stacks(config, options)) != set(stacks):
        raise UserError(f"{adapter_name} has adapters of its own, which cannot change. Leave out --target_parameters.")
    if changes_targets or set(unfrozen) & {*adapted, *with_rows}:
        advice = "Leave out --target_modules and --modules_to_save, or start from the merged model."
        raise UserError(f"{adapter_name} has adapters or token rows of its own, which cannot change. {advice}")

    # peft saves a module whose name ends in one of these, and so all the modules inside it too.
    for ending in adapter_config.get("modules_to_save") or []:
        unfrozen += [name for name in modules if f"{ending}." in f"{peft_name(config, name)}."]
    return Modules(adapted + stacks, _with_tied_head(config, unfrozen))


def _named_targets(config: Config, options: LoraOptions) -> list[str] | None:
    """None where --target_modules is left as it is."""
    if options.target_modules == ("all-linear",):
        return None
    return matching(config, all_matrices(config), options.target_modules, "--target_modules")


def _named_stacks(config: Config, options: LoraOptions) -> list[str]:
    stacks = all_stacks(config)
    if options.target_parameters and not stacks:
        raise UserError("--target_parameters adapts stacked experts, and this model has none. Leave it out.")
    if options.target_parameters == ("experts",):
        return stacks
    return matching(config, stacks, options.target_parameters, "--target_parameters")


def _refuse_dropout_on_stacks(adapted: list[str], options: LoraOptions) -> None:
    if options.lora_dropout and any(last_part(name) in STACKS for name in adapted):
        raise UserError("peft loads no adapter that has both dropout and adapted experts. Give --lora_dropout 0.")


def _with_tied_head(config: Config, modules: list[str]) -> list[str]:
    """To train a tied head is to train the embedding."""
    names = set(modules)
    if config.tied and "head" in names:
        names.remove("head")
        names.add("embed")
    return sorted(names)


def _in_blocks(config: Config) -> list[str]:
    return [f"blocks.{layer.index}.{name}" for layer in config.layers for name in names_in_block(config, layer.index)]


def all_modules(config: Config) -> list[str]:
    """Those that are modules to peft too."""
    in_blocks = [name for name in _in_blocks(config) if last_part(name) not in (*BARE, *STACKS)]
    return in_blocks + [name for name in TOP if name in config.names]


def all_stacks(config: Config) -> list[str]:
    return [name for name in _in_blocks(config) if last_part(name) in STACKS]


def all_matrices(config: Config) -> list[str]:
    return [name for name in all_modules(config) if last_part(name) in MATRICES]


def matching(config: Config, modules: list[str], wanted: tuple[str, ...], option: str) -> list[str]:
    """The modules whose stored names end in one of `wanted`, as peft chooses them. `option` is for the error."""

    def ends_in(module: str, ending: str) -> bool:
        spellings = (stored_name(config, module), peft_name(config, module))
        return any(f".{spelling}".endswith(f".{ending}") for spelling in spellings)

    found = set()
    for ending in " ".join(wanted).replace(",", " ").split():
        hits = [module for module in modules if ends_in(module, ending)]
        if not hits:
            known = dict.fromkeys(last_part(stored_name(config, module)) for module in modules)
            advice = f"Choose from: {', '.join(known)}."
            if option == "--target_modules" and all_stacks(config):
                advice += " For the experts, add --target_parameters experts."
            raise UserError(f"{option}: this model has no '{ending}' for it. {advice}")
        found.update(hits)
    return [module for module in modules if module in found]


def stored_rows(config: Config, adapter_config: dict[str, Any], table: str) -> list[int]:
    """The tokens whose rows of the embedding or the head an adapter holds, in its own order."""
    indices = adapter_config.get("trainable_token_indices") or []
    if not isinstance(indices, dict):  # a plain list is the embedding's
        indices = {config.names["embed"]: indices}

    for module, ids in indices.items():
        if config.tied or our_name(config, f"{module}.weight") == f"{table}.weight":
            return ids
    return []


def never_trained(table: Stored, ids: list[int]) -> list[int]:
    """Tokens that pre-training never saw get the same updates as each other, so each has a near twin."""
    size = table.shape[0]
    ids = [token for token in ids if token < size]
    if not ids:
        return []

    # The sample is spread evenly. It starts half a stride in, since the first rows are often special tokens.
    stride = size // _SAMPLE_SIZE
    sample = range(stride // 2, size, max(stride, 1))
    nearest = _distances_to_nearest(table, [*ids, *sample])
    usual = nearest[len(ids) :].median()
    return [token for token, distance in zip(ids, nearest) if distance < _TWIN_DISTANCE * usual]


def _distances_to_nearest(table: Stored, ids: list[int]) -> torch.Tensor:
    """From each of these rows to the nearest other row of the table."""
    points = torch.cat([table.read(token, token + 1) for token in ids]).float()
    nearest = torch.full((len(ids),), torch.inf)
    for start in range(0, table.shape[0], ROWS):
        part = table.read(start, start + ROWS).float()
        distances = torch.cdist(points, part)  # (ids, rows of the part)
        part_ids = torch.arange(start, start + len(part))
        is_itself = torch.tensor(ids)[:, None] == part_ids
        distances[is_itself] = torch.inf
        nearest = nearest.minimum(distances.amin(1))
    return nearest
