"""What a run says of itself before it starts: its model, its recipe and its hardware."""

import re
from collections.abc import Iterator

from torch import nn

from support import budget, ranks
from support.models import model_files
from support.models.model_files import Blueprint
from support.options import Options


def lines(model: nn.Module, blueprint: Blueprint, options: Options, samples_replies: bool = False) -> Iterator[str]:
    trained, frozen = budget.sizes(model.parameters())
    yield f"Model: {options.model}, {trained + frozen:,} parameters, {trained:,} of them trained"
    for note in model_files.notes(blueprint, options):
        yield f"  {note}"
    added = _added_and_not_stored(model, blueprint)
    if added:
        yield f"  not in the model's files, so they start as model.py makes them: {', '.join(added)}"

    size = f"{options.batch_size} examples" if options.batch_size else f"up to {options.batch_tokens:,} tokens"
    if samples_replies:
        size = f"{options.batch_size} prompts with {options.num_generations} replies each"
    rate = f"learning rate {options.learning_rate:g} ({options.lr_scheduler_type})"
    yield f"Recipe: {options.objective}, {size} a step, {rate}"

    parts = [f"{ranks.size()} x {options.device}", options.precision, f"{options.attention} attention"]
    if options.compile:
        parts.append("compiled")
    yield f"Hardware: {', '.join(parts)}"


def _added_and_not_stored(model: nn.Module, blueprint: Blueprint) -> list[str]:
    """Each is named once for all blocks."""
    names = set()
    for name in model.state_dict():
        if model_files.is_added(blueprint.config, name) and name not in blueprint.stored:
            names.add(re.sub(r"^blocks\.\d+", "blocks.N", name))
    return sorted(names)
