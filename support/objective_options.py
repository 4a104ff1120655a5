"""The options that only some objectives have: those that cannot work are refused, and idle ones are named."""

from dataclasses import fields, replace

from support import UserError, log
from support.options import FIELDS, Options, RolloutOptions


def check(options: Options, takes: str, needs_reward: bool) -> None:
    """The last two are from the objective's record."""
    objective = f"--objective {options.objective}"
    if options.max_steps != 0:
        if takes == "prompts" and options.batch_tokens:
            raise UserError(f"{objective} cannot know a step's tokens beforehand. Count its prompts with --batch_size.")
        if takes == "labelled" and options.batch_size == 1:
            raise UserError(f"{objective} pairs each prompt with another row's reply. Give --batch_size 2 or more.")
        if needs_reward and options.num_generations < 2:
            raise UserError(f"{objective} compares the replies to a prompt. Give --num_generations 2 or more.")
        if needs_reward and not options.temperature:
            raise UserError(f"{objective} needs replies that differ. Give a --temperature above 0.")

    if takes == "prompts" or options.reward:
        _check_sample_options(options)
    if options.output_file:
        log.warn("--output_file is generate.py's. A run writes samples.jsonl and replies.jsonl in its --output_dir.")
    if takes != "prompts":
        _name_if_set(options, [option.name for option in fields(RolloutOptions)], "--objective grpo")
    if takes != "labelled":
        _name_if_set(options, ["desirable_weight", "undesirable_weight"], "--objective kto")
    if takes != "prompts" and not options.reward:
        _name_if_set(options, ["max_completion_length"], "--reward")


def _check_sample_options(options: Options) -> None:
    """These sound as if they shaped the replies that are scored, and they do not."""
    instead = {
        "chat": "--prompt_style chat",
        "system": "a 'system' key in each row",
        "prompt_tokens": "--max_completion_length",
    }
    for name, advice in instead.items():
        if getattr(options, name) == FIELDS[name].default:
            continue
        spelled = " or --".join([name, *FIELDS[name].metadata["aliases"]])
        text = f"--{spelled} is only for the samples of --prompt_file. For the rows of the data, use {advice}."
        if not options.prompt_file and not options.prompt:
            raise UserError(text)
        log.warn(text)


def for_reading(options: Options, takes: str | None) -> Options:
    """What is read differently where the model is to reply to the rows."""
    if takes == "prompts" and options.text_split == "file":  # as in a --prompt_file
        options = replace(options, text_split="line")
    if options.reward and options.max_steps == 0 and not options.eval_data and not options.val_size:
        options = replace(options, data=(), eval_data=options.data)  # there is nothing to hold rows out from
    return options


def _name_if_set(options: Options, names: list[str], needed: str) -> None:
    for name in names:
        if getattr(options, name) != FIELDS[name].default:
            log.warn(f"--{name} does nothing without {needed}.")
