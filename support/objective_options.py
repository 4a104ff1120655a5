"""The options that only some objectives have: those that cannot work are refused, and idle ones are named."""

from dataclasses import fields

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

    if takes != "prompts":
        _name_if_set(options, [option.name for option in fields(RolloutOptions)], "--objective grpo")
    if takes != "labelled":
        _name_if_set(options, ["desirable_weight", "undesirable_weight"], "--objective kto")
    if takes != "prompts" and not options.reward:
        _name_if_set(options, ["max_completion_length"], "--reward")


def _name_if_set(options: Options, names: list[str], needed: str) -> None:
    for name in names:
        if getattr(options, name) != FIELDS[name].default:
            log.warn(f"--{name} does nothing without {needed}.")
