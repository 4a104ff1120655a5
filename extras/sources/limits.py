"""--max_train_samples and --max_eval_samples: keep only the first examples. Those of plain text are its blocks."""

from dataclasses import replace

import numpy as np

from support import log
from support.options import Options
from support.rows.corpus import Selection, Source, block_count, in_proportion


def keep_first(training: list[Source], evaluation: list[Source], options: Options) -> Selection:
    return Selection(
        _first_examples(training, options.max_train_samples, "--max_train_samples", options),
        _first_examples(evaluation, options.max_eval_samples, "--max_eval_samples", options),
    )


def _first_examples(chosen: list[Source], most: int | None, option: str, options: Options) -> list[Source]:
    """Take each source's share of `most` from its start."""
    sizes = []
    for source in chosen:
        examples = range(block_count(source, options)) if source.shape.kind == "text" else source.kept
        sizes.append(len(examples[slice(*source.blocks)]))
    if most is None or sum(sizes) <= most:
        return chosen

    result = []
    for source, size, share in zip(chosen, sizes, in_proportion(sizes, most)):
        if not share:
            log.warn(f"{option} {most} leaves nothing of {source.name}.")
        elif source.shape.kind == "text":
            first, _ = source.blocks
            # Only the documents that those blocks reach are kept. The token after a block is its last target.
            ends = np.cumsum(source.column("tokens"))
            reached = int(ends.searchsorted((first + share) * (options.max_seq_length or 0) + 1)) + 1
            notes = source.notes | {f"blocks left out by {option}": size - share}
            result.append(replace(source, kept=source.kept[:reached], blocks=(first, first + share), notes=notes))
        else:
            notes = source.notes | {f"left out by {option}": size - share}
            result.append(replace(source, kept=source.kept[:share], notes=notes))
    return result
