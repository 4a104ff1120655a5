"""What --model names: a folder or a hub id, holding a model, or a peft adapter and so its base model too."""

import gc
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from extras.weights import four_bit_options, wrappers
from support import UserError, first_line, log, read_json
from support.models import families
from support.options import LoraOptions, ModelOptions, Options

# Whoever has loaded a model with transformers has the first of these in their cache, but maybe not the second.
_NEEDED_FILES = [
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]
_OTHER_FILES = [
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    *wrappers.PROCESSOR_FILES,
    four_bit_options.ADAPTER_FILE,
]
SMALL_FILES = _NEEDED_FILES + _OTHER_FILES
# Many repositories hold their weights in both formats. The second is fetched only where the first is absent.
WEIGHTS = (
    ["model*.safetensors*", "adapter_model.safetensors"],
    ["pytorch_model*.bin*", "adapter_model.bin"],
)
# Keys of adapter_config.json that are read, or that leave the maths alone. Any other that is set is refused.
ADAPTER_KEYS = """
    peft_type task_type base_model_name_or_path revision r lora_alpha lora_dropout use_rslora target_modules
    exclude_modules layers_to_transform layers_pattern modules_to_save trainable_token_indices ensure_weight_tying
    fan_in_fan_out inference_mode auto_mapping peft_version megatron_core qalora_group_size eva_config target_parameters
""".split()  # noqa: SIM905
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
    generation: dict[str, Any] = field(default_factory=dict)  # its generation_config.json
    commits: dict[str, str] = field(default_factory=dict)  # for each NAME@REVISION taken from the hub
    processor: dict[str, bytes] = field(default_factory=dict)  # the files that say how images or sounds are read

    @property
    def text_config(self) -> dict[str, Any]:
        """The part of config.json that is the language model's."""
        return wrappers.text_config(self.config)

    @property
    def position_limit(self) -> int:
        """Most families can run past the length that they were trained on. These two have a table of positions."""
        if self.config["model_type"] in ("gpt2", "gptj"):
            return families.settings(self.config)["max_position_embeddings"]
        return sys.maxsize


def locate(options: ModelOptions, weights: bool, commits: dict[str, str] | None = None) -> Origin:
    """Find the model, and fetch what is not here yet. Without `weights`, that is only the small files.

    A branch on the hub may move at any time. With an earlier Origin's `commits`, the files are the same as they were.
    """
    pins = commits or {}
    taken = {}

    def fetch_pinned(name: str, revision: str, weights: bool) -> Path:
        key = f"{name}@{revision}"
        folder = fetch(name, pins.get(key, revision), weights)
        if not Path(name).expanduser().is_dir():
            taken[key] = folder.name  # the hub's cache names a snapshot by its commit
        return folder

    name = options.model
    revision = options.revision
    given = fetch_pinned(name, revision, weights)

    folder = given
    adapter_config = read_json(given / "adapter_config.json")
    if adapter_config:
        check_adapter(adapter_config, given)
        name = adapter_config["base_model_name_or_path"]
        revision = adapter_config.get("revision") or ""
        folder = fetch_pinned(name, revision, weights)

    config = read_json(folder / "config.json")
    if not config:
        advice = f"Try {name}/adapter" if (folder / "adapter").is_dir() else "If it is a run, name a checkpoint"
        raise UserError(f"{name} has no config.json, so it is not a model. {advice}.")
    families.describe(config, length=1)  # refuse what is not supported before anything large is fetched

    if options.tokenizer:
        tokenizer = fetch_pinned(options.tokenizer, "", weights=False)
    elif (given / "tokenizer_config.json").exists():  # an adapter's own may have added tokens
        tokenizer = given
    else:
        tokenizer = folder

    # An adapter must find its base from any working directory, so a local one is named by its full path.
    if Path(name).expanduser().is_dir():
        name = str(folder)
    adapter = given if adapter_config else None
    revision = taken.get(f"{name}@{revision}", revision)
    generation = _generation_config(folder)
    files = [folder / file for file in wrappers.PROCESSOR_FILES if wrappers.of(config)]
    processor = {file.name: file.read_bytes() for file in files if file.is_file()}
    return Origin(name, revision, folder, config, tokenizer, adapter, adapter_config, generation, taken, processor)


def _generation_config(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    generation = read_json(path)
    given = generation.get("eos_token_id")
    ids = given if isinstance(given, list) else [given]
    if given is not None and not all(isinstance(one, int) for one in ids):
        raise UserError(f"{path}: eos_token_id should be an id or a list of ids, not {given!r:.60}.")
    return generation


def fetch(name: str, revision: str, weights: bool) -> Path:
    """The folder of that name, or else the hub's copy of that repository."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.parent.name and (folder.parent / "run.json").exists():  # such as a checkpoint that has been removed
        others = sorted(path.name for path in folder.parent.glob("[!.]*/"))
        raise UserError(f"There is no folder {name}. That run's folders are: {', '.join(others) or 'none'}.")
    if folder.exists() or not _HUB_ID.fullmatch(name):
        raise UserError(f"There is no folder {name}. A model is a folder that holds config.json, or a hub id.")

    from huggingface_hub import errors  # slow to import

    is_watched = sys.stderr.isatty() and os.environ.get("RANK", "0") == "0"
    try:
        with _progress_bars(shown=weights and is_watched):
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


def _download(name: str, revision: str, weights: bool) -> Path:
    from huggingface_hub import errors, snapshot_download

    def snapshot(patterns: list[str]) -> Path:
        download = partial(snapshot_download, name, revision=revision or None, ignore_patterns="*model*/*")
        try:
            return Path(download(allow_patterns=SMALL_FILES + patterns))
        except errors.LocalEntryNotFoundError:  # there is no network, and the cache lacks one of them
            return Path(download(allow_patterns=_NEEDED_FILES + patterns))

    if not weights:
        return snapshot([])
    for patterns in WEIGHTS:
        folder = snapshot(patterns)
        if any(list(folder.glob(pattern)) for pattern in patterns):
            break
    return folder


@contextmanager
def _progress_bars(shown: bool) -> Iterator[None]:
    """The hub's switch is for the whole process, so it is put back afterwards."""
    from huggingface_hub import utils

    def switch(on: bool) -> None:
        is_on = not utils.are_progress_bars_disabled()
        if on and not is_on:
            utils.enable_progress_bars()
        elif is_on and not on:
            utils.disable_progress_bars()

    were_shown = not utils.are_progress_bars_disabled()
    switch(shown)
    try:
        yield
    finally:
        switch(were_shown)
    if shown:
        gc.collect()  # the hub's progress bars close only when they are collected


def check_adapter(config: dict[str, Any], folder: Path) -> None:
    if config.get("peft_type") != "LORA" or not config.get("base_model_name_or_path"):
        raise UserError(f"{folder}/adapter_config.json must have peft_type LORA and a base_model_name_or_path.")
    for key, value in config.items():
        is_set = value and value != "none"
        is_plain_init = key == "init_lora_weights" and value in _PLAIN_INITS
        if is_set and key not in ADAPTER_KEYS and not is_plain_init:
            raise UserError(f"The adapter in {folder} sets {key}={value}, which is not supported. Merge it with peft.")


def options_for(options: Options, origin: Origin) -> Options:
    """The options that follow from the model: the sequence length, and a starting adapter's shape."""
    positions = families.settings(origin.config)["max_position_embeddings"]
    length = options.max_seq_length or min(positions, _LONGEST_DEFAULT)
    if length > origin.position_limit:
        raise UserError(f"--max_seq_length is {length}, but this model has only {origin.position_limit} positions.")

    if origin.adapter_config:
        rank = origin.adapter_config["r"]
        alpha = _plain_alpha(origin.adapter_config)
        agrees = options.lora_rank in (0, rank) and options.lora_alpha in (None, alpha)
        if not agrees or options.from_scratch:
            advice = "Leave out --lora_rank, --lora_alpha and --from_scratch, or start from the merged model."
            raise UserError(f"{options.model} is an adapter of rank {rank} and alpha {alpha:g}. {advice}")
    else:
        rank = options.lora_rank
        alpha = options.lora_alpha or 2.0 * rank

    if rank and options.from_scratch:
        raise UserError("LoRA adapts trained weights. Leave out --lora_rank or --from_scratch.")
    if not rank:
        _check_without_lora(options)
    options = four_bit_options.settled(options, origin.text_config, origin.adapter)
    if options.load_in_4bit:
        four_bit_options.refuse_experts(families.describe(origin.config, length))
    return replace(options, max_seq_length=length, lora_rank=rank, lora_alpha=alpha or None)


def _plain_alpha(adapter_config: dict[str, Any]) -> float:
    """rsLoRA scales by alpha / sqrt(rank). That is plain LoRA's alpha / rank, with a larger alpha."""
    alpha = float(adapter_config["lora_alpha"])
    if adapter_config.get("use_rslora"):
        return alpha * adapter_config["r"] ** 0.5
    return alpha


def _check_without_lora(options: LoraOptions) -> None:
    if options.lora_dropout:
        log.warn("--lora_dropout does nothing without --lora_rank.")
    if options.target_parameters:
        raise UserError("--target_parameters needs LoRA. Add --lora_rank 8.")
    if options.lora_alpha or options.modules_to_save or options.target_modules != ("all-linear",):
        raise UserError("--lora_alpha, --target_modules and --modules_to_save need LoRA. Add --lora_rank 8.")
