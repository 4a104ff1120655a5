"""Find what --model names: a folder or a hub id, holding a model, or a peft adapter and so its base model too."""

import gc
import glob
import os
import re
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from support import UserError, extra, first_line, log, read_json
from support.models import families
from support.models.weights import shards_in
from support.options import Options
from support.runs import checkpoint

# The weight formats that a model's folder or an option may ask for. Calling one imports it.
four_bit = partial(extra, "extras.weights.four_bit", "A base in 4 bits")
quantized = partial(extra, "extras.weights.quantized", "A quantized checkpoint")
adapters = partial(extra, "extras.weights.adapters", "An adapter as --model")
FOUR_BIT_OPTIONS = ("load_in_4bit", "bnb_4bit_quant_type", "use_bnb_nested_quant")
FOUR_BIT_FILE = "quantization_config.json"  # beside an adapter, since peft's own file has no place for its base's type

PROCESSOR_FILES = ["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"]
# These change a run in silence if they are missing. transformers always asks for them, so its caches know of them.
_SETTINGS_FILES = ["tokenizer_config.json", "chat_template.jinja", "generation_config.json"]
_NEEDED_FILES = ["config.json", "adapter_config.json", *_SETTINGS_FILES, *PROCESSOR_FILES, FOUR_BIT_FILE]
_NEEDED_FILES += ["tokenizer.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"]
_NEEDED_FILES += ["chat_template.json", "additional_chat_templates/*.jinja"]
SMALL_FILES = [*_NEEDED_FILES, "vocab.json", "merges.txt"]  # those two are read only where there is no tokenizer.json
# Many repositories hold their weights in several ways. As in transformers, the first that is there is taken.
WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"]
_ADAPTER_WEIGHTS = ["adapter_model.safetensors", "adapter_model.bin"]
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
        if weights:
            checkpoint.require_undamaged(folder)
        return folder

    name = options.model
    revision = options.revision
    folder = given = fetch_pinned(name, revision, weights)
    adapter_config = read_json(given / "adapter_config.json")
    if adapter_config and (base := adapters().base_of(given, adapter_config, is_local=not taken)):
        name, revision = base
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
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status in (401, 403):
            advice = "Check the name, and that the token from `hf auth login` or HF_TOKEN may read it."
            raise UserError(f"{name} is no folder, and the hub refuses access to it ({status}). {advice}") from None
        advice = "Check the name. For a node with no network, run `python data.py --download` first."
        raise UserError(f"{name} is no folder, and the hub did not give it ({first_line(error)}). {advice}") from None
    finally:
        if hides_bars:
            utils.enable_progress_bars()
        if shows_bars:
            gc.collect()  # they close only when they are collected


def _download(name: str, revision: str, weights: bool) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        folder = Path(snapshot_download(name, revision=revision or None, allow_patterns=SMALL_FILES))
    except errors.LocalEntryNotFoundError:  # there is no network, and the cache lacks one of them
        folder = Path(snapshot_download(name, revision=revision or None, allow_patterns=_NEEDED_FILES))
    if folder.parent.name == "snapshots" and not (folder.parents[1] / "trees" / f"{folder.name}.json").exists():
        _fetch_settings(name, folder)

    # The hub's client complains when no file matches, so each call also asks for one that is here already.
    download = partial(snapshot_download, name, revision=folder.name)
    for config, files in (("config.json", WEIGHTS), ("adapter_config.json", _ADAPTER_WEIGHTS)):
        for file in files if weights and (folder / config).exists() else []:
            download(allow_patterns=[config, file])
            if (folder / file).exists():
                shards = shards_in(folder / file) if file.endswith(".json") else []
                download(allow_patterns=[file, *map(glob.escape, shards)])
                break
    return folder


def _fetch_settings(name: str, folder: Path) -> None:
    """Without a listing of the repository, the client takes any snapshot for complete. So each file is asked for."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    for file in _SETTINGS_FILES:
        try:
            if try_to_load_from_cache(name, file, revision=folder.name) is None:  # nor is it known to be absent
                hf_hub_download(name, file, revision=folder.name)
        except errors.LocalEntryNotFoundError:
            raise FileNotFoundError(f"the cache cannot tell whether it has a {file}") from None
        except errors.EntryNotFoundError:  # it has none, and the cache now knows that
            pass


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
        rank, alpha = adapters().rank_and_alpha(origin, options)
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
