"""What --model names: a folder or a hub id, holding a model, or a peft adapter and so its base model too."""

import gc
import os
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from support import UserError, families, first_line, log, read_json
from support.options import Options

SMALL_FILES = ["*config.json", "tokenizer*", "*_tokens*.json", "vocab.json", "merges.txt", "*.jinja"]
WEIGHTS = (["model*.safetensors*", "adapter_model.safetensors"], ["pytorch_model*.bin*", "adapter_model.bin"])
# Keys of adapter_config.json that are read, or that leave the maths alone. Any other that is set is refused.
ADAPTER_KEYS = """peft_type task_type base_model_name_or_path revision r lora_alpha lora_dropout use_rslora
target_modules exclude_modules layers_to_transform layers_pattern modules_to_save trainable_token_indices
ensure_weight_tying fan_in_fan_out inference_mode auto_mapping peft_version megatron_core qalora_group_size
eva_config""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Origin:
    name: str  # of the base model, as an adapter records it
    revision: str
    folder: Path
    config: dict[str, Any]
    tokenizer: Path
    adapter: Path | None
    adapter_config: dict[str, Any]

    @property
    def position_limit(self) -> int:
        """Most families can run past the length that they were trained on. These two have a table of positions."""
        has_table = self.config["model_type"] in ("gpt2", "gptj")
        return families.settings(self.config)["max_position_embeddings"] if has_table else sys.maxsize


def fetch(name: str, revision: str, weights: bool) -> Path:
    if (folder := Path(name).expanduser()).is_dir():
        return folder.resolve()
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise UserError(f"There is no folder {name}. A model is a folder that holds config.json, or a hub id.")
    from huggingface_hub import errors, snapshot_download, utils

    is_watched = sys.stderr.isatty() and os.environ.get("RANK", "0") == "0"
    try:
        for patterns in WEIGHTS if weights else ([],):
            (utils.enable_progress_bars if weights and is_watched else utils.disable_progress_bars)()
            wanted = SMALL_FILES + patterns
            found = snapshot_download(name, revision=revision or None, allow_patterns=wanted, ignore_patterns="*/*")
            if any(next(Path(found).glob(pattern), None) for pattern in patterns):
                break
        if weights and is_watched:
            gc.collect()  # the hub's progress bars close only when they are collected
        return Path(found)
    except errors.GatedRepoError:
        raise UserError(f"{name} is gated. Accept its terms on the hub, then run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{name} has no revision '{revision}'.") from None
    except errors.RepositoryNotFoundError:
        raise UserError(f"There is no folder or hub model {name}. If it is private, run `hf auth login`.") from None
    except Exception as error:  # the hub's client passes on its HTTP library's errors
        advice = "Check the name. For a node with no network, run `python data.py --download` first."
        raise UserError(f"{name} is no folder, and the hub did not give it ({first_line(error)}). {advice}") from None


def locate(options: Options, weights: bool) -> Origin:
    name, revision = options.model, options.revision
    folder = given = fetch(name, revision, weights)
    adapter = read_json(given / "adapter_config.json")
    if adapter:
        check_adapter(adapter, given)
        name, revision = adapter["base_model_name_or_path"], adapter.get("revision") or ""
        folder = fetch(name, revision, weights)
    if not (config := read_json(folder / "config.json")):
        advice = f"Try {name}/adapter" if (folder / "adapter").is_dir() else "If it is a run, name a checkpoint"
        raise UserError(f"{name} has no config.json, so it is not a model. {advice}.")
    families.describe(config, 1)  # refuse what is not supported before anything large is fetched
    tokenizer = given if (given / "tokenizer_config.json").exists() else folder
    tokenizer = fetch(options.tokenizer, "", False) if options.tokenizer else tokenizer
    name = str(folder) if Path(name).expanduser().is_dir() else name
    return Origin(name, revision, folder, config, tokenizer, given if adapter else None, adapter)


def check_adapter(config: dict[str, Any], folder: Path) -> None:
    if config.get("peft_type") != "LORA" or not config.get("base_model_name_or_path"):
        raise UserError(f"{folder}/adapter_config.json must have peft_type LORA and a base_model_name_or_path.")
    for key, value in config.items():
        harmless = key == "init_lora_weights" and value in (True, "gaussian", "eva", "orthogonal")
        if value and value != "none" and key not in ADAPTER_KEYS and not harmless:
            raise UserError(f"The adapter in {folder} sets {key}={value}, which is not supported. Merge it with peft.")


def options_for(options: Options, origin: Origin) -> Options:
    """The options that follow from the model: the sequence length, and a starting adapter's shape."""
    length = options.max_seq_length or min(families.settings(origin.config)["max_position_embeddings"], 4096)
    if length > origin.position_limit:
        raise UserError(f"--max_seq_length is {length}, but this model has only {origin.position_limit} positions.")
    rank, alpha = options.lora_rank, options.lora_alpha or 2.0 * options.lora_rank
    if adapter := origin.adapter_config:
        rank = adapter["r"]
        alpha = float(adapter["lora_alpha"] * (rank**0.5 if adapter.get("use_rslora") else 1))
        if options.lora_rank not in (0, rank) or options.lora_alpha not in (None, alpha) or options.from_scratch:
            advice = "Leave out --lora_rank, --lora_alpha and --from_scratch, or start from the merged model."
            raise UserError(f"{options.model} is an adapter of rank {rank} and alpha {alpha:g}. {advice}")
    if rank and options.from_scratch:
        raise UserError("LoRA adapts trained weights. Leave out --lora_rank or --from_scratch.")
    if not rank and options.lora_dropout:
        log.warn("--lora_dropout does nothing without --lora_rank.")
    if not rank and (options.lora_alpha or options.modules_to_save or options.target_modules != ("all-linear",)):
        raise UserError("--lora_alpha, --target_modules and --modules_to_save need LoRA. Add --lora_rank 8.")
    return replace(options, max_seq_length=length, lora_rank=rank, lora_alpha=alpha or None)
