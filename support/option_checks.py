"""An option's value from the text that was written for it, and all that can be wrong with a set of options."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import Field
from pathlib import Path
from typing import Any, get_args

from extras.methods.graders import CHECKS
from support import UserError
from support.options import DEFAULTS_UNDER, FIELDS, NO_SPLIT, Options, template_kwargs, weights_of_rewards

Settings = dict[str, Any]  # some options, by name

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
# An option that has no effect unless one of some others is set.
NEEDS = {
    "top_k": ["temperature"],
    "top_p": ["temperature"],
    "prompt_samples": ["temperature"],
    "dump_split": ["dump"],
    "prompt_every": ["prompt_file", "prompt"],
    "reward_weights": ["reward"],
    "system": ["chat", "prompt_file"],
    "metric_for_best_model": ["load_best_model_at_end", "early_stopping_patience"],
    "greater_is_better": ["load_best_model_at_end", "early_stopping_patience"],
    "dataset_config": ["dataset_name"],
    "dataset_train_split": ["dataset_name"],
    "dataset_test_split": ["dataset_name"],
    "max_eval_samples": ["eval_data", "val_size", "dataset_name", "reward"],
    "hub_model_id": ["push_to_hub"],
    "hub_private_repo": ["push_to_hub"],
}
HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@.+)?")


# Mistakes are gathered, so that one start shows them all


@contextmanager
def noting(mistakes: list[str]) -> Iterator[None]:
    """A mistake inside the block ends only the block, and is added to the list."""
    try:
        yield
    except UserError as error:
        mistakes.append(str(error))


def refuse(mistakes: list[str]) -> None:
    """Raise one error that names them all, if there are any."""
    distinct = list(dict.fromkeys(mistakes))
    if len(distinct) == 1:
        raise UserError(distinct[0])
    if distinct:
        raise UserError("\n  ".join([f"There are {len(distinct)} things to change:", *distinct]))


# One value


def is_list(kind: Any) -> bool:
    """Whether a type is `tuple[str, ...]`."""
    return ... in get_args(kind)


def texts_of(value: Any) -> list[str]:
    """The words that a command line would have for a value."""
    items = value if isinstance(value, list | tuple) else [value]
    return [json.dumps(item, default=str) if isinstance(item, dict) else str(item) for item in items]


def convert(name: str, kind: Any, value: Any) -> Any:
    """An option's value, as the type `kind`. It goes by way of text, so flags, files and Python all read alike."""
    items = value if isinstance(value, list | tuple) else [value]
    if name != "chat_template_kwargs" and any(isinstance(item, dict | list) for item in items):
        raise UserError(f"--{name} takes plain values, not nested ones. Put text with a colon or brackets in quotes.")
    texts = texts_of(value)
    if is_list(kind) and texts:
        return tuple(texts)

    # In a type such as `int | None`, None is spelt "auto".
    alternatives = get_args(kind) or [kind]
    if type(None) in alternatives and texts == ["auto"]:
        return None
    kind = alternatives[0]

    if kind is bool and not texts:
        return True
    if len(texts) != 1:
        raise UserError(f"--{name} takes one value, and got {len(texts)}. Put a value with spaces in quotes.")
    [text] = texts
    if name == "scale_rewards" and text.lower() in BOOLEANS:  # as in TRL
        return "group" if BOOLEANS[text.lower()] else "none"
    try:
        if kind is bool:
            return BOOLEANS[text.lower()]
        if kind is int and float(text).is_integer():  # such as 1e3
            return int(float(text))
        return kind(text)
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise UserError(f"--{name} takes {wanted}, not '{text}'.") from None


def _check_value(option: Field, value: Any) -> None:
    low = option.metadata["low"]
    high = option.metadata["high"]
    if type(value) in (int, float) and not (math.isfinite(value) and low <= value <= high):
        top = f" and at most {high:g}" if high < math.inf else ""
        raise UserError(f"--{option.name} must be at least {low:g}{top}, not {value:g}.")

    choices = option.metadata["choices"]
    items = value if isinstance(value, tuple) else [value]
    for item in items:
        if choices and item is not None and item not in choices:
            raise UserError(f"--{option.name} takes one of {', '.join(choices)}, not '{item}'.")


# All the options together


def mistakes_in(options: Options) -> list[str]:
    mistakes: list[str] = []
    for name, option in FIELDS.items():
        with noting(mistakes):
            _check_value(option, getattr(options, name))

    if not options.model:
        mistakes.append("Give --model: a folder, or a hub id such as HuggingFaceTB/SmolLM2-135M.")
    if options.val_size and options.eval_data:
        mistakes.append("Give only one of --eval_data and --val_size.")
    if options.val_size and options.dataset_name and options.dataset_test_split != (NO_SPLIT,):
        mistakes.append("Give only one of --dataset_test_split and --val_size.")
    if not options.beta and options.objective not in DEFAULTS_UNDER:
        mistakes.append("--beta must be above 0, except under --objective grpo.")
    if options.instruction_template and not options.response_template:
        mistakes.append("--instruction_template needs --response_template.")
    if options.reward:
        with noting(mistakes):
            weights_of_rewards(options)
    with noting(mistakes):
        for name in sorted(template_kwargs(options).keys() & {"messages", "add_generation_prompt"}):
            mistakes.append(f"--chat_template_kwargs cannot set {name}, which changes from turn to turn.")
    return mistakes


def idle_in(options: Options) -> list[str]:
    """A warning for each option that is set, and lacks another that it needs."""
    warnings = []
    for name, needed in NEEDS.items():
        is_set = getattr(options, name) != FIELDS[name].default
        if is_set and not any(getattr(options, other) for other in needed):
            warnings.append(f"--{name} does nothing without --{needed[0]}.")
    return warnings


# What a run would find out one at a time, as it came to need each thing


def lacking_for_data(options: Options, earlier: list[str]) -> list[str]:
    """Of the scripts that read training data. One of the `earlier` mistakes may be a misspelt --data."""
    mistakes = []
    only_evaluates = options.eval_data and options.max_steps == 0
    is_named = any("--data" in mistake for mistake in earlier)
    if not (options.data or options.dataset_name or only_evaluates or options.download or is_named):
        mistakes.append("Give --data: a file, a folder, a glob or a URL. Leave out --model too, to run the demo.")
    for reward in options.reward:
        if reward not in CHECKS and ":" not in reward:
            mistakes.append(f"--reward takes {', '.join(CHECKS)} or FILE.py:FUNCTION, not '{reward}'.")
    if options.lora_rank and options.from_scratch:
        mistakes.append("LoRA adapts trained weights. Leave out --lora_rank or --from_scratch.")
    return mistakes


def missing_paths(options: Options, reads_data: bool) -> list[str]:
    """A mistake for each plain path that leads nowhere. URLs, globs and hub ids are left to whatever reads them."""
    paths = {"prompt_file": [options.prompt_file]}
    if options.chat_template.lower() != "chatml":
        paths["chat_template"] = [options.chat_template]
    for name in ("model", "tokenizer"):
        given = getattr(options, name)
        is_in_a_run = os.path.exists(Path(given).parent / "run.json")  # then hub.py lists the run's folders
        if not HUB_ID.fullmatch(given) and not is_in_a_run:
            paths[name] = [given]
    if reads_data:
        paths["data"] = [source.rsplit("::", 1)[0] for source in options.data]
        paths["eval_data"] = [source.rsplit("::", 1)[0] for source in options.eval_data]
        paths["dataset_name"] = [name for name in options.dataset_name if not HUB_ID.fullmatch(name)]
        paths["reward"] = [reward.rpartition(":")[0] for reward in options.reward if ".py:" in reward]

    mistakes = []
    for name, given in paths.items():
        for path in given:
            is_plain = path and not re.search(r"://|[*?\[]", path)
            if is_plain and not os.path.exists(os.path.expanduser(path)):
                mistake = f"--{name}: there is no such file or folder as {path}."
                if name == "data" and re.fullmatch(r"[\w-]+/[\w-]+", path):
                    mistake += " For a data set on the hub, use --dataset_name."
                if name in ("data", "eval_data") and "," in path:
                    mistake += " Give each file's path as a value of its own, with no commas."
                mistakes.append(mistake)
    return mistakes
