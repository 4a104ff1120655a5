"""Read flags, or the keywords of `fit`, into checked options. This imports no torch.

Reading goes on after a mistake, so that one message can name them all.
"""

import difflib
import gc
import io
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from support import UserError, extra, printable
from support.options import DEFAULTS_UNDER, HUB_ID, PER_DEVICE, Option, Options

Settings = dict[str, Any]  # some options, by name

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
LEADING = ""  # among the flags, the key of the words that come before the first one
_SWITCHES = ("bf16", "fp16", "do_train", "do_eval")  # Trainer's flags that everyone types; they set other options


def parse(arguments: list[str], demo: bool = True, kind: type[Options] = Options) -> Options:
    """Return the options of a command line. `kind` may be a subclass that has options of its own."""
    return resolve(read_flags(arguments, kind), demo, kind)


def options_from(keywords: Settings, kind: type[Options] = Options) -> Options:
    """Return the options that `fit` was called with. None is an option that is not given."""
    given = {name: value for name, value in keywords.items() if value is not None}
    items = [item for value in given.values() for item in items_of(value) or [value]]
    if all(isinstance(item, str | int | float | os.PathLike) for item in items):
        return resolve(given, kind=kind)
    return extra("extras.python_values", "Giving fit rows or functions").options_from(given, kind)


def resolve(given: Settings, demo: bool = True, kind: type[Options] = Options) -> Options:
    """Return the options that these names and values come to, and print any warnings about them."""
    reader = Reader(kind)
    options = reader.options(given, demo)
    _refuse(reader.mistakes)

    lines = [f"note: {note}" for note in dict.fromkeys(reader.notes)]
    for name, option in kind.table().items():
        needed = option.needs.split()
        if needed and options.is_set(name) and not any(getattr(options, other) for other in needed):
            lines.append(f"warning: --{name} does nothing without --{needed[0]}.")
    if lines and os.environ.get("RANK", "0") == "0":
        print(printable("\n".join(lines)), file=sys.stderr)
    return options


def start(about: str | None, script: str, kind: type[Options] = Options) -> None:
    """Answer --help or a mistake on the command line, and exit. A script calls this before it waits for torch."""
    gc.set_threshold(100_000)  # frequent collections slow the imports by a fifth, and would interrupt steps
    if isinstance(sys.stdout, io.TextIOWrapper):  # a cluster's locale may lack the characters of an example
        sys.stdout.reconfigure(errors="backslashreplace")

    if "--help" in sys.argv or "-h" in sys.argv:
        from support import help_text

        sys.stdout.write(help_text.page(about or "", script, kind))  # one write, which `| head` cannot interrupt
        sys.exit(0)

    # Each node has files of its own. So ranks on several nodes join first, and then agree on who prints.
    if "RANK" in os.environ and os.environ.get("WORLD_SIZE") != os.environ.get("LOCAL_WORLD_SIZE"):
        return
    try:
        reads_data = script in ("train", "data")
        reader = Reader(kind)
        options = reader.options(read_flags(sys.argv[1:], kind), demo=reads_data)
        needs_no_data = options.download or (options.eval_data and options.max_steps == 0)
        if reads_data and not (reader.mistakes or options.data or options.dataset_name or needs_no_data):
            reader.mistakes.append("Give --data: a file, a folder, a glob or a URL. Leave out --model too, for a demo.")
        if script != "export":  # a run.json may name files that an export can lack
            reader.mistakes += _missing_paths(options, reads_data)
        _refuse(reader.mistakes)
    except (UserError, OSError) as error:
        if os.environ.get("RANK", "0") == "0":
            print(printable(f"error: {error}"), file=sys.stderr)
        else:
            time.sleep(10)  # torchrun ends all ranks as soon as one exits, so let the first one print
        sys.exit(2)


def read_flags(arguments: list[str], kind: type[Options] = Options) -> dict[str, list[str]]:
    """Return the words that follow each flag. A repeated flag adds to a list, and replaces any other value."""
    known = spellings(kind)
    booleans = [name for name, option in known.items() if option.type in (bool, bool | None)]
    flags: dict[str, list[str]] = {}
    name = LEADING
    for argument in arguments:
        flag = re.fullmatch(r"--([A-Za-z][\w-]*)(?:=(.*))?", argument, re.DOTALL)
        if not flag:
            flags.setdefault(name, []).append(argument)
            continue

        name = flag[1].replace("-", "_")
        words = [] if flag[2] is None else [flag[2]]
        if name not in known and name.removeprefix("no_") in booleans:
            name = name.removeprefix("no_")
            words.append("false")
        if name in known:
            name = known[name].name
            if known[name].type == tuple[str, ...]:
                words = flags.get(name, []) + words
        flags[name] = words
    return flags


def spellings(kind: type[Options]) -> dict[str, Option]:
    """Return the option that each name and alias stands for."""
    options = [Option(name, bool, None) for name in _SWITCHES] + list(kind.table().values())
    return {spelling: option for option in options for spelling in (option.name, *option.aliases.split())}


def hide_urls(given: Settings, kind: type[Options] = Options) -> Settings:
    """Return these options with each URL's password and query hidden from everything but its download."""
    may_have_secrets = any(re.search(r":/.*[@?#]", repr(value)) for value in given.values())
    return extra("extras.sources.urls", "A URL").hidden_in(given, kind) if may_have_secrets else given


def items_of(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def convert(name: str, kind: Any, value: Any) -> Any:
    """Return a value as the type `kind`. It goes by way of text, so that flags, files and Python all read alike.

    An option's type is str, int, float, bool, one of those `| None`, or tuple[str, ...].
    """
    if name == "chat_template_kwargs" and isinstance(value, dict):
        return json.dumps(value, default=str)
    if any(isinstance(item, dict | list) for item in items_of(value)):
        raise UserError(f"--{name} takes plain values, not nested ones. Put text with a colon or brackets in quotes.")
    texts = [str(item) for item in items_of(value)]
    if kind == tuple[str, ...] and texts:
        return tuple(texts)

    # In a type such as `int | None`, None is spelt "auto".
    kind, *alternatives = get_args(kind) or [kind]
    if type(None) in alternatives and texts == ["auto"]:
        return None
    if kind is bool and not texts:
        return True
    if len(texts) != 1:
        raise UserError(f"--{name} takes one value, and got {len(texts)}. Put a value with spaces in quotes.")

    [text] = texts
    try:
        if kind is bool:
            return BOOLEANS[text.lower()]
        if kind is int and float(text).is_integer():  # such as 1e3
            return int(float(text))
        return kind(text)
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number"}.get(kind, "a number")
        raise UserError(f"--{name} takes {wanted}, not '{text}'.") from None


def assign(settings: Settings, name: str, value: Any, spelling: str) -> None:
    """Set an option, unless another spelling has given it another value."""
    if settings.setdefault(name, value) != value:
        raise UserError(f"--{name} is given twice, with two values, by --{spelling} and another option. Leave out one.")


@dataclass
class Reader:
    """A reader turns names and values, as people write them, into options, and gathers what there is to say of them."""

    kind: type[Options]
    mistakes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    written: Settings = field(default_factory=dict)  # each value as it was given, by its spelling
    foreign: Any = None  # the translator of other trainers' options, once one of those has come

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Add a mistake that is raised in the block to the list, and go on after the block."""
        try:
            yield
        except UserError as error:
            self.mistakes.append(str(error))

    def options(self, given: Settings, demo: bool) -> Options:
        """Return the options. What is given overrides its --config, which overrides the defaults."""
        given = hide_urls(given, self.kind)
        if LEADING in given:
            given = self._translator().read_leading_words(given)
        if "config" in given:
            settings = extra("extras.config_files", "--config").read_over_config(self, given)
        else:
            settings = self.read(given, under={})
        if demo and not any(map(settings.get, ("model", "data", "dataset_name"))):
            settings = extra("extras.config_files", "The demo").over_demo(self, settings)

        settings = _implied_defaults(settings) | settings
        switches = {name: settings.pop(name) for name in _SWITCHES if name in settings}
        options = self.kind(**settings)

        if not options.model and not self.mistakes:  # a mistake, such as a misspelling, may be why it is missing
            self.mistakes.append("Give --model: a folder, or a hub id such as HuggingFaceTB/SmolLM2-135M.")
        self.mistakes += options.mistakes()
        if self.foreign:
            self.foreign.review(options)

        # In other trainers that flag only allows a folder to be in use, and their recipes have it as a rule.
        means_to_keep = switches.get("do_train") is False or options.resume_from_checkpoint.lower() == "true"
        if options.overwrite_output_dir and means_to_keep:
            problem = "--overwrite_output_dir deletes the folder's model and checkpoints here"
            self.mistakes.append(f"{problem}, and this command means to keep them. Leave it out.")
        is_a_repeat = options.config.endswith(("run.json", "state.json"))  # such a file lists every option
        if "packing" in self.written and options.packing and not (options.batch_tokens or is_a_repeat):
            self.notes.append("--packing changes only the speed here. For TRL's larger steps, give --batch_tokens.")
        if switches.get("do_eval") and not (options.eval_data or options.val_size or options.dataset_name):
            self.notes.append("--do_eval has nothing to evaluate on. --val_size 0.05 holds out what run_clm.py would.")
        if switches.get("do_eval") and "do_train" not in switches and options.max_steps != 0:
            self.notes.append("This run trains, though it has no --do_train. --max_steps 0 only evaluates.")
        return options

    def read(self, given: Settings, under: Settings) -> Settings:
        """Return what the flags, or the keys of one file, set. `under` holds the settings that they will override."""
        given = hide_urls(given, self.kind)
        known = spellings(self.kind)
        settings: Settings = {}
        theirs = {}
        self.written |= given
        for name, value in given.items():
            if name not in known or _has_foreign_value(known[name], value):
                theirs[name] = value
                continue
            with self.noting():
                assign(settings, known[name].name, convert(name, known[name].type, value), name)

        if theirs:
            with self.noting():
                theirs = self._translator().translate(theirs, settings, under)
        for name in theirs:
            nearest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.7)
            is_safe = nearest and known[nearest[0]].tag != "dangerous"  # a wrong guess must do no harm
            hint = f"Did you mean --{nearest[0]}?" if is_safe else "See --help."
            self.mistakes.append(f"Unknown option --{name}. {hint}")

        ways_to_size = ["batch_size" in settings, "batch_tokens" in settings, bool(settings.keys() & PER_DEVICE)]
        if ways_to_size.count(True) > 1:
            self.mistakes.append("Give only one of --batch_size, --batch_tokens and --per_device_train_batch_size.")
        with self.noting():
            _apply_switches(settings, under)
        return settings

    def _translator(self) -> Any:
        if not self.foreign:
            self.foreign = extra("extras.foreign_options", "Reading other trainers' options").Translator(self)
        return self.foreign


def _has_foreign_value(option: Option, value: Any) -> bool:
    """Return whether this is one of the values that other trainers give to three of our options, and we do not."""
    text = " ".join(map(str, items_of(value)))
    if option.name == "resume_from_checkpoint":
        return text.lower() in ("true", "false", "none", "null")
    return option.name in ("loss_type", "scale_rewards") and text not in option.choices.split()


def _apply_switches(settings: Settings, under: Settings) -> None:
    """Add what --do_train, --bf16 and --fp16 stand for."""
    if settings.get("do_train") is False:
        assign(settings, "max_steps", 0, "do_train")
    if settings.get("do_train") and under.get("max_steps") == 0:
        settings.setdefault("max_steps", Options.max_steps)

    turned_on = [name for name in ("bf16", "fp16") if settings.get(name)]
    otherwise = "fp16" if under.get("precision") == "fp16" else "bf16"  # "auto" takes bf16 wherever it can
    if len(turned_on) > 1:
        raise UserError("Give only one of --bf16 and --fp16, and no --dtype of the other type.")
    if turned_on:
        settings.setdefault("precision", turned_on[0])
    elif settings.get(otherwise) is False:
        settings.setdefault("precision", "fp32")


def _implied_defaults(settings: Settings) -> Settings:
    """Return the defaults that depend on other options."""
    defaults = dict(DEFAULTS_UNDER.get(settings.get("objective", ""), {}))
    if settings.get("num_generations_eval"):
        defaults["temperature"] = 1.0
    picks_the_best = settings.get("load_best_model_at_end") or settings.get("early_stopping_patience")
    if settings.get("tools") or settings.get("environment_factory"):
        defaults["prompt_style"] = "chat"
    if picks_the_best and (settings.get("reward") or settings.get("objective") == "grpo"):
        defaults["metric_for_best_model"] = "eval_reward"
    if settings.get("dataset_name"):
        splits = extra("extras.sources.splits", "--dataset_name")
        defaults["dataset_test_split"] = splits.implied_test_split(settings, bool(picks_the_best))
    return defaults


def _missing_paths(options: Options, reads_data: bool) -> Iterator[str]:
    """Yield a mistake for each plain path that leads nowhere. URLs, globs and hub ids are left to what reads them."""
    paths = [("prompt_file", options.prompt_file)]
    if options.chat_template.lower() != "chatml":
        paths.append(("chat_template", options.chat_template))
    for name, path in [("model", options.model), ("tokenizer", options.tokenizer)]:
        is_in_a_run = os.path.exists(Path(path).parent / "run.json")  # then the later error lists the run's folders
        if not HUB_ID.fullmatch(path) and not is_in_a_run:
            paths.append((name, path))
    if reads_data:
        paths += [("data", source.rsplit("::", 1)[0]) for source in options.data]
        paths += [("eval_data", source.rsplit("::", 1)[0]) for source in options.eval_data]
        paths += [("dataset_name", name) for name in options.dataset_name if not HUB_ID.fullmatch(name)]
        paths += [("reward", reward.rpartition(":")[0]) for reward in options.reward if ".py:" in reward]

    for name, path in paths:
        if path and not re.search(r"://|[*?\[]", path) and not os.path.exists(os.path.expanduser(path)):
            hint = " A data set on the hub is a --dataset_name." if name == "data" and "." not in path else ""
            yield f"--{name}: there is no such file or folder as {path}.{hint}"


def _refuse(mistakes: list[str]) -> None:
    """Raise one error that names all the mistakes, if there are any."""
    distinct = list(dict.fromkeys(mistakes))
    if len(distinct) == 1:
        raise UserError(distinct[0])
    if distinct:
        raise UserError("\n  ".join([f"There are {len(distinct)} things to change:", *distinct]))
