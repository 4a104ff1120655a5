"""Start from a peft adapter, ours or another's: find its base, check both, and go on with its rank and its targets."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from support import UserError, hub, read_json
from support.hub import Origin
from support.models import families, lora_choices, model_files
from support.models.families import TOKEN_TABLES, Config
from support.models.model_files import SOURCE_FILE, ExportInfo
from support.models.tensor_names import our_name, peft_name
from support.models.weights import Index
from support.options import Options

# Keys of adapter_config.json that are read, or that leave the maths alone. Any other that is set is refused.
_ADAPTER_KEYS = """
    peft_type task_type base_model_name_or_path revision r lora_alpha lora_dropout use_rslora target_modules
    exclude_modules layers_to_transform layers_pattern modules_to_save trainable_token_indices ensure_weight_tying
    fan_in_fan_out inference_mode auto_mapping peft_version megatron_core qalora_group_size eva_config target_parameters
"""
_PLAIN_INITS = (True, "gaussian", "eva", "orthogonal")  # the values of init_lora_weights that leave the base as it is


def base_of(folder: Path, settings: dict[str, Any], is_local: bool) -> tuple[str, str] | None:
    """Return the name and the revision of the adapter's base, or None if that is in the adapter's own folder."""
    _refuse_unsupported(settings, folder)
    has_model = (folder / "config.json").exists() and any((folder / file).exists() for file in hub.WEIGHTS)
    if has_model and is_local:  # as in transformers, which goes by the name for a repository on the hub
        return None
    if not settings.get("base_model_name_or_path"):
        raise UserError(f"{folder}/adapter_config.json must have a base_model_name_or_path.")
    return settings["base_model_name_or_path"], settings.get("revision") or ""


def _refuse_unsupported(settings: dict[str, Any], folder: Path) -> None:
    if settings.get("peft_type") != "LORA":
        raise UserError(f"{folder}/adapter_config.json must have peft_type LORA.")
    for key, value in settings.items():
        is_set = value and value != "none"
        is_plain_init = key == "init_lora_weights" and value in _PLAIN_INITS
        if is_set and key not in _ADAPTER_KEYS.split() and not is_plain_init:
            raise UserError(f"The adapter in {folder} sets {key}={value}, which is not supported. Merge it with peft.")


def rank_and_alpha(origin: Origin, options: Options) -> tuple[int, float]:
    rank = origin.adapter_config["r"]
    alpha = float(origin.adapter_config["lora_alpha"])
    if origin.adapter_config.get("use_rslora"):  # its alpha / sqrt(rank) is a larger alpha / rank
        alpha *= rank**0.5
    agrees = options.lora_rank in (0, rank) and options.lora_alpha in (None, alpha)
    if not agrees or options.from_scratch:
        advice = "Leave out --lora_rank, --lora_alpha and --from_scratch, or start from the merged model."
        raise UserError(f"{options.model} is an adapter of rank {rank} and alpha {alpha:g}. {advice}")
    return rank, alpha


def read(origin: Origin, config: Config, base: ExportInfo) -> Index:
    """Return the adapter's tensors, if this is the base that it was trained on. peft's adapters cannot tell."""
    assert origin.adapter
    kept = read_json(origin.adapter / SOURCE_FILE)
    for part, now in (("identity", base.identity), ("checksums", base.checksums)):  # older ones have only the second
        for name, checksum in kept.get(part, {}).items():
            if now.get(name, checksum) != checksum:
                problem = f"The base model has changed since {origin.adapter} was trained ({name} differs)"
                advice = f"Restore {origin.name}, or name the right base in the adapter's adapter_config.json"
                raise UserError(f"{problem}. {advice}. To use another on purpose, remove its {SOURCE_FILE}.")

    tensors, in_towers = model_files.read_folder(origin.adapter, config)
    if in_towers:
        families.wrappers().refuse_if_trained(in_towers)

    # Where peft has kept the head's token rows tied to the embedding's, it writes them under both names.
    embed, head = tensors.get("embed.rows"), tensors.get("head.rows")
    if config.tied and embed and head and embed.read().equal(head.read()):
        del tensors["head.rows"]
    return tensors


def targets(
    config: Config, settings: dict[str, Any], stored: Collection[str], named: list[str] | None, unfrozen: list[str]
) -> tuple[list[str], list[str]]:
    """Return the adapted matrices, and the modules that train in full. `named` and `unfrozen` are the options'."""
    own = [name for name in lora_choices.all_matrices(config) if f"{name}.lora_A" in stored]
    with_rows = [table for table in TOKEN_TABLES if stored_rows(config, settings, table)]
    if named not in (None, own) or set(unfrozen) & {*own, *with_rows}:
        advice = "Leave out --target_modules and --modules_to_save, or start from the merged model."
        raise UserError(f"The adapter has targets or token rows of its own, which cannot change. {advice}")

    # peft saves a module whose name ends in one of these, and so all the modules inside it too.
    saved = []
    for ending in settings.get("modules_to_save") or []:
        saved += [name for name in lora_choices.all_modules(config) if f"{ending}." in f"{peft_name(config, name)}."]
    return own, unfrozen + saved


def stored_rows(config: Config, settings: dict[str, Any], table: str) -> list[int]:
    """Return the tokens whose rows of "embed" or "head" an adapter holds, in its own order."""
    indices = settings.get("trainable_token_indices") or []
    if not isinstance(indices, dict):  # a plain list is the embedding's
        indices = {config.names["embed"]: indices}
    for module, ids in indices.items():
        if config.tied or our_name(config, f"{module}.weight") == f"{table}.weight":
            return ids
    return []


def least_vocab(config: Config, settings: dict[str, Any], stored: Index) -> int:
    """An adapter may bring tables that have grown already, or the rows that they are to grow by."""
    sizes = [token + 1 for table in TOKEN_TABLES for token in stored_rows(config, settings, table)]
    sizes += [stored[f"{table}.weight"].shape[0] for table in TOKEN_TABLES if f"{table}.weight" in stored]
    return max(sizes, default=0)


def notes(origin: Origin, options: Options) -> Iterator[str]:
    rate = origin.adapter_config.get("lora_dropout")
    if rate and rate != options.lora_dropout:
        yield f"not applied: the adapter's lora_dropout {rate}; --lora_dropout is {options.lora_dropout:g}"
