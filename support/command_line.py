"""Flags, a --config file or Python's keyword arguments, to checked Options. Imports no torch.

Reading goes on after a mistake, so that one message can name them all.
"""

import difflib
import gc
import io
import os
import re
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from extras import foreign_options
from extras.foreign_options import Meaning, Means, Renamed
from support import UserError, config_files, help_text, option_checks, printable
from support.option_checks import Settings, convert, is_list, noting, refuse
from support.options import DEFAULTS_UNDER, FIELDS, NAMES, PER_DEVICE, WHOLE_BATCH, Options

# An option, and those that would overrule it or clash with it. As a flag, it puts a config's rivals aside.
_RIVALS = {
    "batch_size": WHOLE_BATCH + PER_DEVICE,
    "batch_tokens": WHOLE_BATCH + PER_DEVICE,
    "per_device_train_batch_size": WHOLE_BATCH,
    "gradient_accumulation_steps": WHOLE_BATCH,
    "data": ("dataset_name", "dataset_config", "dataset_train_split", "dataset_test_split"),
    "dataset_name": ("data",),
    "eval_data": ("val_size", "dataset_test_split"),
    "val_size": ("eval_data", "dataset_test_split"),
    "dataset_test_split": ("eval_data", "val_size"),
    "warmup_ratio": ("warmup_steps",),
    "warmup_steps": ("warmup_ratio",),
    "num_train_epochs": ("max_steps",),
    "reward": ("reward_weights",),
    "logging_steps": ("logging_strategy",),
    "eval_steps": ("eval_strategy",),
    "save_steps": ("save_strategy",),
}
# These mean something only with LoRA, so a flag that turns it off puts them aside too.
_OF_LORA = ("lora_alpha", "lora_dropout", "target_modules", "target_parameters", "modules_to_save")
# A guess at what was meant must do no harm, and these delete files or publish them.
_NEVER_SUGGESTED = ("overwrite_output_dir", "save_total_limit", "push_to_hub")
_LEADING = ""  # among the flags, the key of the words that come before the first one
_PATIENCE = 10  # seconds that a rank gives the first one to print a mistake

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
DEMO = {
    "model": "HuggingFaceTB/SmolLM2-135M",
    "data": (str(EXAMPLES / "demo.jsonl"),),
    "val_size": 12.0,
    "batch_size": 8,
    "num_train_epochs": 3.0,
    "learning_rate": 3e-4,
    "warmup_steps": 2.0,
    "logging_steps": 3.0,
    "eval_strategy": "epoch",
    "prompt_file": str(EXAMPLES / "demo_prompts.jsonl"),
    "prompt_tokens": 32,
}


@dataclass
class Reading:
    """What some flags or a config file come to."""

    settings: Settings = field(default_factory=dict)
    mistakes: list[str] = field(default_factory=list)
    written: Settings = field(default_factory=dict)  # the options as they were given
    idle: list[str] = field(default_factory=list)  # the names of those that change nothing
    notes: list[str] = field(default_factory=list)
    is_whole: bool = True  # false where a config could not be read, and may hold an option that seems to be missing


# The ways in


def parse(arguments: list[str], demo: bool = True) -> Options:
    """The options of a command line."""
    return resolve(read_flags(arguments), demo)


def resolve(raw: Settings, demo: bool = True) -> Options:
    """What is given overrides its `config`, which overrides the defaults."""
    reading = _read_all(raw, demo)
    refuse(reading.mistakes)

    options = Options(**reading.settings)
    lines = [f"warning: {warning}" for warning in option_checks.idle_in(options)]
    if reading.idle:
        lines.append(f"note: These change nothing here: --{', --'.join(dict.fromkeys(reading.idle))}.")
    for note in reading.notes + foreign_options.notes_on(options, reading.written):
        lines.append(f"note: {note}")
    if lines and _is_first_rank():
        print(printable("\n".join(dict.fromkeys(lines))), file=sys.stderr)
    return options


def before_torch(about: str | None, list_options: bool = True, first: tuple[str, ...] = help_text.FOR_TRAINING) -> None:
    """What a script does before it imports torch. If --help is on the command line, it prints that and exits."""
    gc.set_threshold(100_000)  # frequent collections slow the imports by a fifth, and would interrupt steps
    if isinstance(sys.stdout, io.TextIOWrapper):  # a cluster's locale may lack the characters of an example
        sys.stdout.reconfigure(errors="backslashreplace")
    if "--help" not in sys.argv and "-h" not in sys.argv:
        return

    text = help_text.page(about or "", first) if list_options else (about or "").strip()
    sys.stdout.write(text + "\n")  # in one write, so that `| head` cannot close the pipe part-way
    sys.exit(0)


def stop_at_mistakes(reads_data: bool, checks_paths: bool = True) -> None:
    """If this process's command line has mistakes, print them and exit, without the wait for torch."""
    # Each node has files of its own. So ranks on several nodes join first, and then agree on who prints.
    if "RANK" in os.environ and os.environ.get("WORLD_SIZE") != os.environ.get("LOCAL_WORLD_SIZE"):
        return
    try:
        reading = _read_all(read_flags(sys.argv[1:]), demo=reads_data)
        options = Options(**reading.settings)
        mistakes = reading.mistakes
        if checks_paths:
            mistakes += option_checks.missing_paths(options, reads_data)
        if reads_data and reading.is_whole:
            mistakes += option_checks.lacking_for_data(options, mistakes)
        refuse(mistakes)
    except (UserError, OSError) as error:
        if _is_first_rank():
            print(printable(f"error: {error}"), file=sys.stderr)
        else:
            time.sleep(_PATIENCE)  # torchrun ends all ranks as soon as one exits
        sys.exit(2)


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


# Flags and files


def read_flags(arguments: list[str]) -> dict[str, list[str]]:
    """Each flag, with the words that follow it. A repeated flag adds to a list, and replaces any other value."""
    flags: dict[str, list[str]] = {}
    name = _LEADING
    for argument in arguments:
        flag = re.fullmatch(r"--([A-Za-z][\w-]*)(?:=(.*))?", argument, re.DOTALL)
        if flag:
            spelling = flag[1].replace("-", "_")
            name = NAMES.get(spelling, spelling)
            takes_many = name in FIELDS and is_list(FIELDS[name].type)
            if name not in flags or not takes_many:
                flags[name] = []
            if flag[2] is not None:
                flags[name].append(flag[2])
        else:
            flags.setdefault(name, []).append(argument)
    return flags


def _read_all(raw: Settings, demo: bool) -> Reading:
    raw = dict(raw)
    mistakes: list[str] = []

    # TRL's commands start with the objective, and other trainers take a file of options with no flag before it.
    command = ""
    for word in raw.pop(_LEADING, []):
        if word in foreign_options.TRL_COMMANDS and not command:
            command = word
        elif word.lower().endswith(config_files.SUFFIXES) and "config" not in raw:
            raw["config"] = word
        else:
            mistakes.append(f"'{word}' follows no option. Options look like --model NAME; see --help.")

    config = Reading()
    is_whole = "config" not in raw
    if "config" in raw:
        with noting(mistakes):
            config = read_file(Path(convert("config", str, raw["config"])).expanduser())
            is_whole = True
    given = read_options(raw, under=config.settings)
    mistakes += config.mistakes + given.mistakes
    written = config.written | given.written

    settings = override(config.settings, given.settings)
    if demo and not any(map(settings.get, ("model", "data", "dataset_name"))):
        if not EXAMPLES.is_dir():
            mistakes.append(f"The demo needs the folder {EXAMPLES}. Copy it too, or give --model and --data.")
        settings = override(override(DEMO, config.settings), given.settings)
    if command:
        with noting(mistakes):
            settings = foreign_options.with_command(command, settings)
    settings = _implied_defaults(settings) | foreign_options.evaluation_split(settings, written) | settings

    if is_whole:
        options = Options(**settings)
        mistakes += option_checks.mistakes_in(options) + foreign_options.mistakes_in(options, written)
    return Reading(settings, mistakes, written, config.idle + given.idle, config.notes + given.notes, is_whole)


def _implied_defaults(settings: Settings) -> Settings:
    defaults = DEFAULTS_UNDER.get(settings.get("objective", ""), {})
    picks_the_best = settings.get("load_best_model_at_end") or settings.get("early_stopping_patience")
    if picks_the_best and settings.get("reward"):
        return defaults | {"metric_for_best_model": "eval_reward"}
    return defaults


def override(old: Settings, new: Settings) -> Settings:
    """`new` over `old`, less the old settings that would keep a new one from having its effect."""
    aside = {rival for name in new for rival in _RIVALS.get(name, ())}
    if new.get("val_size") == 0 and "eval_data" not in new:  # holding out nothing says nothing of other files
        aside -= {"eval_data", "dataset_test_split"}
    if new.get("lora_rank") == 0:
        aside.update(_OF_LORA)
    kept = {name: value for name, value in old.items() if name not in aside}
    return kept | new


def read_file(path: Path) -> Reading:
    config = config_files.read(path)

    # A run.json, or a checkpoint's state.json, repeats that run in a new folder, with the batch size that it had.
    # The repeat must not replace the first run's model, on the disk or on the hub.
    is_a_run = "format_version" in config
    if is_a_run:
        record = config.get("run", config)
        config = record.get("options", {}) | dict.fromkeys([*PER_DEVICE, "config", "hub_model_id", "hub_private_repo"])
        config |= {"output_dir": "", "resume_from_checkpoint": "", "overwrite_output_dir": False, "push_to_hub": False}

    reading = read_options({name.replace("-", "_"): value for name, value in config.items() if value not in (None, [])})
    if config.get("config"):
        reading.mistakes.append("it names another config. Only one is read.")
    reading.mistakes = [f"{path}: {mistake}" for mistake in reading.mistakes]
    if is_a_run:  # it lists every option, and none of them in another trainer's sense
        reading.written = {}
    return reading


# Names and values


def read_options(raw: Settings, under: Settings | None = None) -> Reading:
    """Names and values as people write them, to fields of Options. `under` are the settings that they will override."""
    reading = Reading()
    set_by: dict[str, str] = {}
    defaults: Settings = {}
    for spelling, value in raw.items():
        with noting(reading.mistakes):
            name, value = _without_negation(spelling, value)
            meaning = _meaning(name, value, under or {})
            reading.written[name] = value
            if meaning == Meaning() and name != "do_eval":  # that one may yet choose a split
                reading.idle.append(spelling)
            if meaning.note:
                reading.notes.append(meaning.note)

            defaults = _both(defaults, meaning.defaults)
            for ours, setting in meaning.settings.items():
                if ours in set_by and reading.settings[ours] != setting:
                    names = f"--{set_by[ours]} and --{spelling}"
                    raise UserError(f"--{ours} is given twice, with two values, by {names}. Leave out one.")
                reading.settings[ours] = setting
                set_by[ours] = spelling

    named = reading.settings
    ways_to_size = ["batch_size" in named, "batch_tokens" in named, not named.keys().isdisjoint(PER_DEVICE)]
    if ways_to_size.count(True) > 1:
        reading.mistakes.append("Give only one of --batch_size, --batch_tokens and --per_device_train_batch_size.")
    reading.settings = defaults | named
    return reading


def _is_known(name: str) -> bool:
    return name in NAMES or name in foreign_options.RULES


def _without_negation(name: str, value: Any) -> tuple[str, Any]:
    """Trainer's scripts turn an option off with a bare --no_NAME."""
    rest = name.removeprefix("no_")
    if _is_known(name) or not _is_known(rest) or value != []:
        return name, value
    if rest in NAMES and FIELDS[NAMES[rest]].type not in (bool, bool | None):
        return name, value
    return rest, "false"


def _meaning(name: str, value: Any, under: Settings) -> Meaning:
    if name in NAMES and name not in foreign_options.SHARED:
        option = FIELDS[NAMES[name]]
        return Meaning({option.name: convert(name, option.type, value)})
    if _is_known(name):
        return foreign_options.meaning_of(name, value, under)

    meaningful = [other for other, rule in foreign_options.RULES.items() if isinstance(rule, Renamed | Means)]
    nearest = difflib.get_close_matches(name.lower(), [*NAMES, *meaningful], n=1, cutoff=0.7)
    is_safe = nearest and nearest[0] not in _NEVER_SUGGESTED
    hint = f"Did you mean --{nearest[0]}?" if is_safe else "See --help."
    raise UserError(f"Unknown option --{name}. {hint}")


def _both(one: Settings, other: Settings) -> Settings:
    """Several options may speak of the precision. One that is turned on counts, and not one that is off."""
    precisions = {settings.get("precision") for settings in (one, other)} & {"bf16", "fp16"}
    if len(precisions) > 1:
        raise UserError("Give only one of --bf16 and --fp16, and no --dtype of the other type.")
    both = one | other
    if precisions:
        [both["precision"]] = precisions
    return both
