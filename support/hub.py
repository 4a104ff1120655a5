"""Find what --model names: a folder or a hub id, holding a model, or a peft adapter and so its base model too."""

import gc
import os
import re
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from support import UserError, extra, first_line, log, read_json
from support.models import families
from support.options import Options

# The weight formats that a model's folder or an option may ask for. Calling one imports it.
four_bit = partial(extra, "extras.weights.four_bit", "A base in 4 bits")
quantized = partial(extra, "extras.weights.quantized", "A quantized checkpoint")
FOUR_BIT_OPTIONS = ("load_in_4bit", "bnb_4bit_quant_type", "use_bnb_nested_quant")
FOUR_BIT_FILE = "quantization_config.json"  # beside an adapter, since peft's own file has no place for its base's type

PROCESSOR_FILES = ["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"]
# Whoever has loaded a model with transformers has these in their cache, but maybe not the other small files.
_NEEDED_FILES = ["config.json", "adapter_config.json", "generation_config.json"]
_NEEDED_FILES += ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
SMALL_FILES = [*_NEEDED_FILES, *PROCESSOR_FILES, FOUR_BIT_FILE]
SMALL_FILES += ["tokenizer.model", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"]
SMALL_FILES += ["chat_template.json", "additional_chat_templates/*.jinja"]
# Many repositories hold their weights in both formats. The second is fetched only where the first is absent.
_WEIGHTS = (["model*.safetensors*", "adapter_model.safetensors"], ["pytorch_model*.bin*", "adapter_model.bin"])

# Keys of adapter_config.json that are read, or that leave the maths alone. Any other that is set is refused.
_ADAPTER_KEYS = """
    peft_type task_type base_model_name_or_path revision r lora_alpha lora_dropout use_rslora target_modules
    exclude_modules layers_to_transform layers_pattern modules_to_save trainable_token_indices ensure_weight_tying
    fan_in_fan_out inference_mode auto_mapping peft_version megatron_core qalora_group_size eva_config target_parameters
"""
_PLAIN_INITS = (True, "gaussian", "eva", "orthogonal")  # the values of init_lora_weights that leave the base as it is
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_LONGEST_DEFAULT = 4096  # of --max_seq_length: a model's own limit may be far more than fits in memory


@dataclass(frozen=True)
class Origin:
    """Where the starting model's files are."""

    name: str  # of the base model, as an adapter records it
    revision: str
    folder: Path  # of the base model
    config: dict[str, Any]  # its config.json
    tokenizer: Path
    adapter: Path | None
    adapter_config: dict[str, Any]  # empty with no adapter
    generation: dict[str, Any]  # its generation_config.json
    commits: dict[str, str]  # for each NAME@REVISION taken from the hub
    processor: dict[str, bytes]  # the files that say how images or sounds are read

    @property
    def text_config(self) -> dict[str, Any]:
        return families.text_config(self.config)

    @property
    def position_limit(self) -> int:
        """Most families can run past the length that they were trained on. These two have a table of positions."""
        if self.config["model_type"] in ("gpt2", "gptj"):
            return families.settings(self.config)["max_position_embeddings"]
        return sys.maxsize


def locate(options: Options, weights: bool, commits: dict[str, str] | None = None) -> Origin:
    """Find the model, and fetch what is not here yet. Without `weights`, that is only the small files.

    A branch on the hub may move at any time. With an earlier Origin's `commits`, the files are the same as they were.
    """
    taken = {}

    def fetch_pinned(name: str, revision: str, weights: bool) -> Path:
        key = f"{name}@{revision}"
        folder = fetch(name, (commits or {}).get(key, revision), weights)
        if not Path(name).expanduser().is_dir():
            taken[key] = folder.name  # the hub's cache names a snapshot by its commit
        return folder

    name = options.model
    revision = options.revision
    folder = given = fetch_pinned(name, revision, weights)
    adapter_config = read_json(given / "adapter_config.json")
    if adapter_config:
        _check_adapter(adapter_config, given)
        name = adapter_config["base_model_name_or_path"]
        revision = adapter_config.get("revision") or ""
        folder = fetch_pinned(name, revision, weights)

    config = read_json(folder / "config.json")
    if not config:
        advice = f"Try {name}/adapter" if (folder / "adapter").is_dir() else "If it is a run, name a checkpoint"
        raise UserError(f"{name} has no config.json, so it is not a model. {advice}.")

    # What is not supported is refused before anything large is fetched.
    scheme = families.text_config(config).get("quantization_config")
    if scheme:
        quantized().refuse_unreadable(scheme)
    families.describe(config, length=1)

    tokenizer = given if (given / "tokenizer_config.json").exists() else folder  # an adapter may have added tokens
    if options.tokenizer:
        tokenizer = fetch_pinned(options.tokenizer, "", weights=False)

    # An adapter must find its base from any working directory, so a local one is named by its full path.
    if Path(name).expanduser().is_dir():
        name = str(folder)
    adapter = given if adapter_config else None
    revision = taken.get(f"{name}@{revision}", revision)
    generation = _generation_config(folder / "generation_config.json")
    processor = families.wrappers().processor_files(folder) if families.is_wrapper(config) else {}
    return Origin(name, revision, folder, config, tokenizer, adapter, adapter_config, generation, taken, processor)


def _check_adapter(config: dict[str, Any], folder: Path) -> None:
    if config.get("peft_type") != "LORA" or not config.get("base_model_name_or_path"):
        raise UserError(f"{folder}/adapter_config.json must have peft_type LORA and a base_model_name_or_path.")
    for key, value in config.items():
        is_set = value and value != "none"
        is_plain_init = key == "init_lora_weights" and value in _PLAIN_INITS
        if is_set and key not in _ADAPTER_KEYS.split() and not is_plain_init:
            raise UserError(f"The adapter in {folder} sets {key}={value}, which is not supported. Merge it with peft.")


def _generation_config(path: Path) -> dict[str, Any]:
    generation = read_json(path)
    given = generation.get("eos_token_id")
    ids = given if isinstance(given, list) else [given]
    if given is not None and not all(isinstance(one, int) for one in ids):
        raise UserError(f"{path}: eos_token_id should be an id or a list of ids, not {given!r:.60}.")
    return generation


def fetch(name: str, revision: str, weights: bool) -> Path:
    """Return the folder of that name, or else the hub's copy of that repository."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.parent.name and (folder.parent / "run.json").exists():  # such as a checkpoint that has been removed
        others = sorted(path.name for path in folder.parent.glob("[!.]*/"))
        raise UserError(f"There is no folder {name}. That run's folders are: {', '.join(others) or 'none'}.")
    if folder.exists() or not _HUB_ID.fullmatch(name):
        raise UserError(f"There is no folder {name}. A model is a folder that holds config.json, or a hub id.")

    from huggingface_hub import errors, utils  # slow to import

    # The switch for the hub's progress bars is for the whole process, so it is put back afterwards.
    shows_bars = weights and sys.stderr.isatty() and os.environ.get("RANK", "0") == "0"
    hides_bars = not shows_bars and not utils.are_progress_bars_disabled()
    if hides_bars:
        utils.disable_progress_bars()
    try:
        return _download(name, revision, weights)
    except errors.GatedRepoError:
        raise UserError(f"{name} is gated. Accept its terms on the hub, then run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{name} has no revision '{revision}'.") from None
    except errors.RepositoryNotFoundError:
        raise UserError(f"There is no folder or hub model {name}. If it is private, run `hf auth login`.") from None
    except Exception as error:  # the hub's client passes on its HTTP library's errors
        advice = "Check the name. For a node with no network, run `python data.py --download` first."
        raise UserError(f"{name} is no folder, and the hub did not give it ({first_line(error)}). {advice}") from None
    finally:
        if hides_bars:
            utils.enable_progress_bars()
        if shows_bars:
            gc.collect()  # they close only when they are collected


def _download(name: str, revision: str, weights: bool) -> Path:
    from huggingface_hub import errors, snapshot_download

    download = partial(snapshot_download, name, revision=revision or None, ignore_patterns="*model*/*")
    for patterns in _WEIGHTS if weights else [[]]:
        try:
            folder = Path(download(allow_patterns=SMALL_FILES + patterns))
        except errors.LocalEntryNotFoundError:  # there is no network, and the cache lacks one of them
            folder = Path(download(allow_patterns=_NEEDED_FILES + patterns))
        if any(list(folder.glob(pattern)) for pattern in patterns):
            break
    return folder


def options_for(options: Options, origin: Origin) -> Options:
    """Fill in the options that follow from the model: the sequence length, a starting adapter's shape, and 4 bits."""
    positions = families.settings(origin.text_config)["max_position_embeddings"]
    length = options.max_seq_length or min(positions, _LONGEST_DEFAULT)
    if length > origin.position_limit:
        raise UserError(f"--max_seq_length is {length}, but this model has only {origin.position_limit} positions.")
    if not families.describe(origin.config, length).can_share_prefixes:
        options = replace(options, share_prefixes=False)

    rank = options.lora_rank
    alpha = options.lora_alpha or 2.0 * rank
    if origin.adapter:
        rank = origin.adapter_config["r"]
        alpha = float(origin.adapter_config["lora_alpha"])
        if origin.adapter_config.get("use_rslora"):  # its alpha / sqrt(rank) is a larger alpha / rank
            alpha *= rank**0.5
        agrees = options.lora_rank in (0, rank) and options.lora_alpha in (None, alpha)
        if not agrees or options.from_scratch:
            advice = "Leave out --lora_rank, --lora_alpha and --from_scratch, or start from the merged model."
            raise UserError(f"{options.model} is an adapter of rank {rank} and alpha {alpha:g}. {advice}")
    if rank and options.from_scratch:
        raise UserError("LoRA adapts trained weights. Leave out --lora_rank or --from_scratch.")
    if not rank:
        _check_without_lora(options)
    options = replace(options, max_seq_length=length, lora_rank=rank, lora_alpha=alpha or None)

    is_recorded = origin.adapter and (origin.adapter / FOUR_BIT_FILE).exists()
    if is_recorded or origin.text_config.get("quantization_config") or any(four_bit_options(options).values()):
        return four_bit().settled(options, origin)
    return replace(options, load_in_4bit=None, use_bnb_nested_quant=None)  # to say false changes no run's recipe


def four_bit_options(options: Options) -> dict[str, Any]:
    return {name: getattr(options, name) for name in FOUR_BIT_OPTIONS}


def _check_without_lora(options: Options) -> None:
    if options.lora_dropout:
        log.warn("--lora_dropout does nothing without --lora_rank.")
    if options.target_parameters:
        raise UserError("--target_parameters needs LoRA. Add --lora_rank 8.")
    if options.lora_alpha or options.modules_to_save or options.target_modules != ("all-linear",):
        raise UserError("--lora_alpha, --target_modules and --modules_to_save need LoRA. Add --lora_rank 8.")
