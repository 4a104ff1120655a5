"""Whether a model's base is held in 4 bits, and how: by the options, or else as its own folder says."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from extras.weights import bnb_files
from extras.weights.bnb_files import Scheme
from support import UserError, log, read_json, write_json
from support.models.families import Config
from support.options import LoraOptions, Options

NAMES = ("load_in_4bit", "bnb_4bit_quant_type", "use_bnb_nested_quant")
ADAPTER_FILE = "quantization_config.json"  # peft's own file has no place for what an adapter was trained on


def settled(options: Options, config: dict[str, Any], adapter: Path | None) -> Options:
    """`config` is the base model's config.json. Where 4 bits play no part, all three options come back as None."""
    of_files = bnb_files.scheme_in(config.get("quantization_config"))
    recorded = read_json(adapter / ADAPTER_FILE) if adapter else {}
    own = bnb_files.scheme_in(recorded) if recorded else of_files
    if options.from_scratch:
        own = None

    is_on = options.load_in_4bit
    if is_on is None:
        is_on = own is not None
    if not is_on:
        if options.bnb_4bit_quant_type or options.use_bnb_nested_quant:
            log.warn("--bnb_4bit_quant_type and --use_bnb_nested_quant do nothing without --load_in_4bit.")
        off = False if own or of_files else None
        return replace(options, load_in_4bit=off, bnb_4bit_quant_type=None, use_bnb_nested_quant=None)

    scheme = of_files or own or Scheme()
    if options.bnb_4bit_quant_type is not None:
        scheme = scheme._replace(kind=options.bnb_4bit_quant_type)
    if options.use_bnb_nested_quant is not None:
        scheme = scheme._replace(is_nested=options.use_bnb_nested_quant)
    if of_files and scheme != of_files:
        log.warn(f"The model is in 4 bits already ({_in_words(of_files)}), and is loaded as it is, not as asked.")
        scheme = of_files
    if scheme.kind not in ("nf4", "fp4"):
        raise UserError(f"The quantization_config of {options.model} has the type {scheme.kind}, and not nf4 or fp4.")
    return replace(options, load_in_4bit=True, bnb_4bit_quant_type=scheme.kind, use_bnb_nested_quant=scheme.is_nested)


def given_by(options: LoraOptions) -> dict[str, Any]:
    """The three options, as keywords."""
    return {name: getattr(options, name) for name in NAMES}


def scheme_of(options: LoraOptions) -> Scheme | None:
    if not options.load_in_4bit:
        return None
    return Scheme(options.bnb_4bit_quant_type or "nf4", options.use_bnb_nested_quant is not False)


def require_lora(options: Options) -> None:
    if options.load_in_4bit and not options.lora_rank and options.max_steps != 0:
        problem = "Weights in 4 bits cannot be trained, since a step is far smaller than the gap between two levels"
        advice = "Add --lora_rank 8 to train adapters beside them, or --load_in_4bit false to train them unpacked"
        raise UserError(f"{problem}. {advice}.")


def refuse_experts(config: Config) -> None:
    if any(config.at(layer).experts for layer in config.layers):
        advice = "Train with --load_in_4bit false; LoRA and more ranks save memory too"
        raise UserError(f"Stacked experts cannot be held in 4 bits, and they are most of this model. {advice}.")


def record(folder: Path, options: LoraOptions, skipped: list[str]) -> None:
    """Beside an adapter, so that it is sampled from, merged and trained on with the base that it knows."""
    if options.load_in_4bit is not None:
        write_json(folder / ADAPTER_FILE, bnb_files.settings_of(scheme_of(options), skipped))


def notes(options: LoraOptions, config: dict[str, Any]) -> list[str]:
    """What a run or an export says of its base."""
    scheme = scheme_of(options)
    if scheme:
        return [f"the blocks' frozen matrices are rounded to 4 bits: {_in_words(scheme)}"]
    if options.load_in_4bit is None:
        return []
    if bnb_files.scheme_in(config.get("quantization_config")):
        return ["the base model's files have only 4-bit matrices, so those are unpacked; the originals are not in them"]
    return ["the adapter was trained on matrices that were rounded to 4 bits, and now has the original ones"]


def _in_words(scheme: Scheme) -> str:
    scales = "nested" if scheme.is_nested else "fp32"
    return f"{scheme.kind.upper()}, with {scales} scales"
