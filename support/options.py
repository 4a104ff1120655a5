"""Every option, with its default and its help, and the command line that sets them. Imports no torch."""

import difflib
import gc
import math
import os
import re
import sys
import textwrap
import tomllib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_args

from support import UserError, read_json


def opt(default: Any, help: str, aliases: str = "", choices: str = "", low: float = 0, high: float = math.inf) -> Any:
    """An option. `low` and `high` bound a number, inclusively; None as a default means "worked out at start-up"."""
    about = {"help": help, "aliases": aliases.split(), "choices": choices.split(), "low": low, "high": high}
    return field(default=default, metadata=about)


@dataclass(frozen=True)
class Options:
    model: str = opt("", "a folder, a hub id, or an adapter folder to go on training", "model_name_or_path")
    revision: str = opt("", "the hub branch, tag or commit", "model_revision")
    tokenizer: str = opt("", "a folder or hub id, if not the model's", "tokenizer_name_or_path tokenizer_name")
    from_scratch: bool = opt(False, "take only the model's config, and start from random weights")
    eot: str = opt("", "the end token; else the model's own, else <|endoftext|>")
    pad: str = opt("", "the pad token; else the model's own, else <|endoftext|>, else the end token")
    add_special_tokens: tuple[str, ...] = opt((), "tokens to add to the vocabulary")
    reuse_reserved_tokens: bool = opt(True, "give added tokens the model's unused reserved slots first")
    chat_template: str = opt("", "a Jinja file, or chatml; else the model's own, else chatml")

    data: tuple[str, ...] = opt(
        (), "files, folders, globs or URLs; SOURCE::N takes one N times", "training_data_path train_file dataset"
    )
    eval_data: tuple[str, ...] = opt((), "sources to evaluate on", "validation_data_path validation_file")
    val_size: float = opt(0.0, "a fraction or a count of rows to hold out for evaluation")
    max_seq_length: int | None = opt(
        None, "longest sequence, and text's block size; the model's, at most 4096", "block_size context_size", low=2
    )
    min_length: int = opt(0, "drop examples with fewer tokens")
    overlong: str | None = opt(None, "a row that is too long; drop, up to a tenth", choices="drop truncate error")
    columns: tuple[str, ...] = opt((), "map your keys to known ones: prompt=Q completion=A")
    dataset_text_field: str = opt("text", "the key of plain text")
    data_formatter_template: str = opt("", "make plain text of each row: 'Q: {{question}} A: {{answer}}'")
    response_template: str = opt("", "in plain text, train only on what follows this marker")
    instruction_template: str = opt("", "and only up to this one")
    prompt_style: str = opt("auto", "how Alpaca rows and string prompts are wrapped", choices="auto alpaca chat")
    train_on_inputs: bool = opt(False, "train on prompts too")
    text_split: str = opt("file", "what one document of a text file is", choices="file line paragraph")
    cross_document_attention: bool = opt(False, "let the documents of a block see each other")
    token_dtype: str = opt("auto", "the width of .tokens files", choices="auto uint16 uint32")
    dedup: bool = opt(False, "remove duplicates, and training rows that are in the evaluation set")
    skip_bad_rows: bool = opt(False, "count bad rows and go on")

    objective: str | None = opt(None, "the loss; dpo for pairs, else sft", choices="sft dpo ipo orpo simpo")
    beta: float = opt(0.1, "the preference objectives' beta", low=1e-9)
    simpo_gamma: float = opt(0.5, "SimPO's target margin")
    batch_size: int | None = opt(None, "examples (or blocks) in a step, over all ranks; 32", low=1)
    batch_tokens: int | None = opt(None, "instead: fill each step to this many tokens", low=1)
    per_device_train_batch_size: int | None = opt(None, "instead: this x accumulation x ranks is the batch", low=1)
    gradient_accumulation_steps: int | None = opt(None, "see --per_device_train_batch_size", low=1)
    num_train_epochs: float = opt(1.0, "passes over the data", "epochs")
    max_steps: int = opt(-1, "overrides the epochs; 0 only evaluates", low=-1)
    learning_rate: float | None = opt(None, "2e-5; LoRA 2e-4; preference 1e-6, with LoRA 1e-5", "lr")
    lr_scheduler_type: str = opt("linear", "the schedule", choices="linear cosine constant constant_with_warmup")
    warmup_steps: float = opt(0.0, "steps of linear warm-up; below 1, a share of the run")
    warmup_ratio: float = opt(0.0, "the same, as a share of the run", high=1)
    min_lr_ratio: float = opt(0.0, "where the decay ends, as a share of the peak", high=1)
    weight_decay: float = opt(0.0, "AdamW's decay; none on biases and norms")
    max_grad_norm: float = opt(1.0, "clip the gradient to this norm; 0 does not")
    adam_beta1: float = opt(0.9, "decay of the first moment", high=0.999999)
    adam_beta2: float = opt(0.999, "decay of the second moment", high=0.999999)
    adam_epsilon: float = opt(1e-8, "added to the denominator")
    seed: int = opt(42, "of the order, the split, new weights, dropout and sampling", high=2**32 - 1)
    shuffle: bool = opt(True, "a new order each epoch")
    dropout: float = opt(0.0, "on embeddings and residual branches; a config's own is not applied", high=0.99)

    lora_rank: int = opt(0, "0 trains every weight (torchrun itself rejects --r)", "r lora_r")
    lora_alpha: float | None = opt(None, "the update is scaled by alpha / rank; 2 x rank", low=1e-9)
    lora_dropout: float = opt(0.0, "on the adapters' inputs", high=0.99)
    target_modules: tuple[str, ...] = opt(("all-linear",), "the matrices to adapt, by the checkpoint's names")
    modules_to_save: tuple[str, ...] = opt((), "modules to train in full beside the adapters")

    device: str = opt("auto", "where to compute", choices="auto cuda mps cpu")
    precision: str = opt("auto", "bf16 where native, fp16 on older GPUs, else fp32", choices="auto bf16 fp16 fp32")
    attention: str = opt("auto", "the back end; flex on CUDA", choices="auto flex portable")
    compile: bool | None = opt(None, "compile the blocks and the loss; on CUDA")
    tf32: bool = opt(False, "allow TF32 in fp32 matmuls on CUDA")
    micro_batch_tokens: int | None = opt(None, "tokens in a forward pass; from free memory", low=1)
    gradient_checkpointing: bool | None = opt(None, "recompute activations; where needed to fit")
    shard_size: int | None = opt(None, "ranks that share one copy of the model; a node's. 1 is DDP", low=1)
    packing: bool = opt(True, "false gives classic right-padded rows")
    share_prefixes: bool = opt(True, "compute a common prefix once")
    cache_dir: str = opt("", "where prepared data is kept; ~/.cache/plaintune")

    output_dir: str = opt("", "the same command with the same folder resumes; a new folder under runs/")
    overwrite_output_dir: bool = opt(False, "start afresh in a folder that is in use")
    resume_from_checkpoint: str = opt("", "a checkpoint folder; the newest whole one")
    logging_strategy: str = opt("steps", "when to log", choices="steps epoch no")
    logging_steps: float = opt(10.0, "steps between lines; below 1, a share of the run", low=1e-9)
    eval_strategy: str = opt("steps", "when to evaluate", "evaluation_strategy", "steps epoch no")
    eval_steps: float = opt(0.1, "steps between evaluations; below 1, a share of the run", low=1e-9)
    save_strategy: str = opt("steps", "when to save a checkpoint", choices="steps epoch no")
    save_steps: float = opt(500.0, "steps between checkpoints; below 1, a share of the run", low=1e-9)
    save_minutes: float = opt(30.0, "also save after this long; 0 does not")
    save_total_limit: int = opt(2, "checkpoints to keep; 0 keeps all")
    save_dtype: str = opt("auto", "the export's type; the source's", choices="auto bf16 fp16 fp32")
    merge: bool = opt(True, "after LoRA, export the merged model beside adapter/")
    report_to: tuple[str, ...] = opt((), "also send metrics there", choices="none tensorboard wandb")

    prompt_file: str = opt("", "sample during training: one prompt a line, or JSON Lines of chats")
    prompt_every: int = opt(0, "steps between samples, beside the start and the end")
    prompt_tokens: int = opt(64, "the longest sample", "max_new_tokens", low=1)
    prompt_samples: int = opt(1, "samples for each prompt", low=1)
    temperature: float = opt(0.0, "0 is greedy")
    top_k: int = opt(0, "sample among the k likeliest tokens; 0 is all")
    top_p: float = opt(1.0, "sample among the likeliest tokens that hold this much probability", low=1e-9, high=1)
    repetition_penalty: float = opt(1.0, "above 1, tokens seen already are less likely", low=1e-9)

    show: int = opt(1, "examples to print in the report, with their targets marked")
    dump: str = opt("", "data.py: write the training set's ids and labels to this file")
    download: bool = opt(False, "data.py: also fetch the weights")
    prompt: tuple[str, ...] = opt((), "generate.py: prompts; with none, they are read from the terminal")
    chat: bool = opt(False, "apply the chat template to plain prompts")
    system: str = opt("", "a system message for --chat")


def between(first: str, stop: str) -> list[str]:
    return list(FIELDS)[list(FIELDS).index(first) : list(FIELDS).index(stop)]


FIELDS = {option.name: option for option in fields(Options)}
HEADINGS = {  # by the first option under each
    "model": "Model", "data": "Data", "objective": "Recipe", "lora_rank": "LoRA", "device": "Hardware and memory",
    "output_dir": "Output", "prompt_file": "Sampling", "show": "Inspecting and generating",
}  # fmt: skip
WHOLE_BATCH, PER_DEVICE = ("batch_size", "batch_tokens"), ("per_device_train_batch_size", "gradient_accumulation_steps")
# What a resumed run must keep. The model, the data and the options that encode it are judged by what they hold.
RECIPE = {"from_scratch", *between("objective", "device")} - {*PER_DEVICE}
NAMES = {alias: name for name, option in FIELDS.items() for alias in (name, *option.metadata["aliases"])}
# Other tools' spellings: name -> (the type of its value, the options that a value stands for).
SPELLINGS: dict[str, tuple[Any, Any]] = {
    "bf16": (bool, lambda on: {"precision": "bf16"} if on else {}),
    "fp16": (bool, lambda on: {"precision": "fp16"} if on else {}),
    "use_flash_attn": (bool, lambda on: {} if on else {"attention": "portable"}),
    "peft_method": (str, lambda method: {"lora": {"lora_rank": 8}, "none": {}}[method.lower()]),
    "validation_split_percentage": (float, lambda percent: {"val_size": percent / 100}),
    **dict.fromkeys(("include_tokens_per_second", "do_train", "do_eval"), (bool, lambda on: {})),
}
INSTEAD = {
    "deepspeed fsdp fsdp_config": "torchrun shards the model; --shard_size 1 is DDP, and the default is ZeRO-3",
    "per_device_eval_batch_size auto_find_batch_size": "--micro_batch_tokens sizes every forward pass",
    "torch_dtype dtype": "use --precision for compute and --save_dtype for the export",
    "attn_implementation": "use --attention",
    "torch_compile": "use --compile",
    "optim": "the optimizer is fused AdamW; train.py is the place to change it",
    "group_by_length padding_free": "examples are packed with no padding already",
    "dataloader_num_workers dataset_num_proc preprocessing_num_workers": "data is prepared once, with all cores",
    "load_in_4bit load_in_8bit": "quantized training is not supported; --lora_rank and torchrun save memory",
    "trust_remote_code": "no model's own code is ever run",
}
NEEDS = dict.fromkeys(("top_k", "top_p", "prompt_samples"), "temperature")  # any of these gives an option its effect
NEEDS |= {"prompt_every": "prompt_file", "system": "chat prompt_file"}
EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
DEMO = {
    "model": "HuggingFaceTB/SmolLM2-135M", "data": (str(EXAMPLES / "demo.jsonl"),), "val_size": 12.0,
    "batch_size": 8, "num_train_epochs": 3.0, "learning_rate": 3e-4, "warmup_steps": 2.0, "logging_steps": 3.0,
    "eval_strategy": "epoch", "prompt_file": str(EXAMPLES / "demo_prompts.jsonl"), "prompt_tokens": 32,
}  # fmt: skip
BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def parse(arguments: list[str], demo: bool = True) -> Options:
    """Flags override --config, which overrides the defaults."""
    flags: dict[str, list[str]] = {}
    values: list[str] | None = None
    for argument in arguments:
        if flag := re.fullmatch(r"--([A-Za-z][\w-]*)(?:=(.*))?", argument, re.DOTALL):
            name = flag[1].replace("-", "_")
            name = NAMES.get(name, name)
            values = flags[name] = flags.get(name, []) if name in FIELDS and is_list(FIELDS[name].type) else []
            values.extend([] if flag[2] is None else [flag[2]])
        elif values is None:
            raise UserError(f"'{argument}' follows no option. Options look like --model NAME; see --help.")
        else:
            values.append(argument)
    config = read_config(Path(convert("config", str, flags.pop("config")))) if "config" in flags else {}
    given = to_fields(flags)
    if demo and not any(chosen.get(name) for chosen in (config, given) for name in ("model", "data")):
        if not EXAMPLES.is_dir():
            raise UserError(f"The demo needs the folder {EXAMPLES}. Copy it too, or give --model and --data.")
        config = override(DEMO, config)
    return validate(Options(**override(config, given)))


def override(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """`new` over `old`, less the old settings that say the same thing in another way."""
    rivals = [(WHOLE_BATCH + PER_DEVICE, WHOLE_BATCH), (WHOLE_BATCH, PER_DEVICE), (("eval_data",), ("val_size",))]
    rivals += [(("val_size",), ("eval_data",)), (("warmup_ratio",), ("warmup_steps",))]
    stale = {name for winners, losers in rivals if new.keys() & winners for name in losers}
    return {name: value for name, value in old.items() if name not in stale} | new


def read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"--config: there is no file {path}.")
    try:
        config = tomllib.loads(path.read_text("utf-8-sig")) if path.suffix.lower() == ".toml" else read_json(path)
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None
    if is_run := "format_version" in config:  # a run.json, or a checkpoint's state.json: repeat it, in a new folder
        fresh = {"output_dir": "", "resume_from_checkpoint": "", "overwrite_output_dir": False}
        config = config.get("run", config).get("options", {}) | fresh
    given = {name.replace("-", "_"): value for name, value in config.items() if value not in (None, [])}
    return to_fields({name: value for name, value in given.items() if not (is_run and name in PER_DEVICE)})


def to_fields(raw: dict[str, Any]) -> dict[str, Any]:
    """Names and values as people write them, to fields of Options and values of their types."""
    implied: dict[str, Any] = {}
    named = {}
    for name, value in raw.items():
        if name in NAMES:
            named[NAMES[name]] = convert(name, FIELDS[NAMES[name]].type, value)
        elif name in SPELLINGS:
            kind, meaning = SPELLINGS[name]
            try:
                meant = meaning(convert(name, kind, value))
            except KeyError as error:
                raise UserError(f"--{name} takes lora or none, not {error}.") from None
            if meant.keys() & implied:
                raise UserError("Give only one of --bf16 and --fp16.")
            implied |= meant
        elif advice := [text for names, text in INSTEAD.items() if name in names.split()]:
            raise UserError(f"--{name} has no meaning here: {advice[0]}.")
        else:
            near = difflib.get_close_matches(name, [*NAMES, *SPELLINGS, "config"], n=1, cutoff=0.5)
            raise UserError(f"Unknown option --{name}. " + (f"Did you mean --{near[0]}?" if near else "See --help."))
    if sum(name in named for name in WHOLE_BATCH) + any(name in named for name in PER_DEVICE) > 1:
        raise UserError("Give only one of --batch_size, --batch_tokens and --per_device_train_batch_size.")
    return implied | named


def is_list(kind: Any) -> bool:
    return ... in get_args(kind)


def convert(name: str, kind: Any, value: Any) -> Any:
    texts = [str(item) for item in (value if isinstance(value, list) else [value])]
    if is_list(kind) and texts:
        return tuple(texts)
    if type(None) in get_args(kind) and texts == ["auto"]:
        return None
    kind = (get_args(kind) or [kind])[0]
    if kind is bool and not texts:
        return True
    if len(texts) != 1:
        raise UserError(f"--{name} takes one value, and got {len(texts)}. Put a value with spaces in quotes.")
    try:
        if kind is int and float(texts[0]).is_integer():
            return int(float(texts[0]))
        return BOOLEANS[texts[0].lower()] if kind is bool else kind(texts[0])
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise UserError(f"--{name} takes {wanted}, not '{texts[0]}'.") from None


def validate(options: Options) -> Options:
    for name, option in FIELDS.items():
        value, about = getattr(options, name), option.metadata
        if type(value) in (int, float) and not (math.isfinite(value) and about["low"] <= value <= about["high"]):
            top = f" and at most {about['high']:g}" if about["high"] < math.inf else ""
            raise UserError(f"--{name} must be at least {about['low']:g}{top}, not {value:g}.")
        for item in value if isinstance(value, tuple) else [value]:
            if about["choices"] and item is not None and item not in about["choices"]:
                raise UserError(f"--{name} takes one of {', '.join(about['choices'])}, not '{item}'.")
    if not options.model:
        raise UserError("Give --model: a folder, or a hub id such as HuggingFaceTB/SmolLM2-135M.")
    if options.val_size and options.eval_data:
        raise UserError("Give only one of --eval_data and --val_size.")
    if options.instruction_template and not options.response_template:
        raise UserError("--instruction_template needs --response_template.")
    for name, needed in NEEDS.items() if os.environ.get("RANK", "0") == "0" else ():
        if getattr(options, name) != FIELDS[name].default and not any(getattr(options, n) for n in needed.split()):
            print(f"warning: --{name} does nothing without --{needed.split()[0]}.", file=sys.stderr)
    return options


def cache_folder(options: Options) -> Path:
    return Path(options.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "plaintune").expanduser()


def before_torch(about: str | None) -> None:
    """What a script does before it imports torch. If --help is on the command line, it prints that and exits."""
    gc.set_threshold(100_000)  # frequent collections slow the imports by a fifth, and would interrupt steps
    if not {"--help", "-h"} & set(sys.argv):
        return
    print(f"{(about or '').strip()}\n\n  --config F  a TOML or JSON file of options, or a run.json; flags override it")
    for name, option in FIELDS.items():
        if name in HEADINGS:
            print(f"\n{HEADINGS[name]}:")
        spellings = ", ".join(f"--{alias}" for alias in (name, *option.metadata["aliases"]))
        default = " ".join(option.default) if isinstance(option.default, tuple) else option.default
        choices, shown = "|".join(option.metadata["choices"]), "" if default in ("", None) else f" [{default}]"
        print(f"  {spellings} {choices}".rstrip())
        print(textwrap.indent(textwrap.fill(option.metadata["help"] + shown, 90), " " * 8))
    print("\nAlso accepted:", ", ".join(f"--{name}" for name in SPELLINGS))
    sys.exit(0)
