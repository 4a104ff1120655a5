"""Show what a run will train on. Every run starts with this report."""

import os
import sys
from pathlib import Path

import numpy as np

from support import extra, printable
from support.options import Options
from support.rows.corpus import ALL_BLOCKS, Selection, Source
from support.rows.encoding import Sequence, advice
from support.rows.tokenizer import Tokenizer

_SIDES = {"pairs": (", chosen", ", rejected"), "labelled": (", labelled true", ", labelled false")}
# Of a long stretch of tokens, only these many at each end are printed.
_HEAD = 300
_TAIL = 100


def summary(selection: Selection, tokenizer: Tokenizer, options: Options, show: int) -> str:
    """Return each source's counts, and then `show` examples of each with their targets marked. It is safe to print."""
    lines = []
    for source in selection.training:
        title, *details = describe(source, tokenizer, options)
        lines += [f"Training data {title}", *details]

    for source in selection.evaluation:
        title, counts, *details = describe(source, tokenizer, options)
        # What --val_size held out was described with its source, above. Only its counts are new, if it is whole rows.
        if options.val_size:
            details = _counted(source.notes)
        is_counted = source.blocks == ALL_BLOCKS or not options.val_size
        lines += [f"Evaluation data {title}", *([counts] if is_counted else []), *details]

    lines = list(map(printable, lines))
    for source in selection.training or selection.evaluation:
        sides = _SIDES.get(source.shape.kind, ("", ""))
        what = "the model writes what follows" if source.shape.kind == "prompts" else "targets are marked"
        what = "an episode starts from this" if options.has_episodes else what
        for index in source.kept[:show]:
            for sequence in source.prepared.example(index, options.max_seq_length or 0):
                lines.append(f"--- {printable(source.place(index))}{sides[sequence.side]}; {what} ---")
                lines.append(with_targets_marked(sequence, tokenizer))
    return "\n".join(lines) + ("\n" if show else "")


def describe(source: Source, tokenizer: Tokenizer, options: Options) -> list[str]:
    """Return a title, a line of counts, and whatever else there is to say about a source."""
    prepared = source.prepared
    title = f"{source.name}: {source.shape.name}"
    if source.repeat != 1:
        title += f", taken {source.repeat:g} times an epoch"
    if source.shape.ignored:
        title += f"; ignored keys: {', '.join(source.shape.ignored)}"

    lengths = source.column("tokens")
    trained = "prompts alone" if source.shape.kind == "prompts" else f"{source.column('targets').sum():,} targets"
    lines = [title, f"  rows: {prepared.read:,} read, {len(lengths):,} kept; {lengths.sum():,} tokens, {trained}"]
    if source.shape.kind == "labelled":
        lines += extra("extras.sources.kinds", "KTO").describe_labels(source)

    if len(prepared.files) > 1:
        names = [Path(name).name for name in prepared.files[:8]]
        lines.append(f"  {len(prepared.files):,} files: {', '.join(names)}")
    lines += [f"  dropped, {reason}: {count:,}" for reason, count in prepared.dropped.items()]
    lines += _counted(prepared.notes | source.notes)
    if len(lengths):
        low, median, p90, p99, high = np.percentile(lengths, [0, 50, 90, 99, 100], method="nearest")
        lines.append(f"  tokens in a row: min {low:,}, median {median:,}, 90% {p90:,}, 99% {p99:,}, max {high:,}")
    return lines + [f"  note: {note}" for note in advice(source.shape, tokenizer, options)]


def _counted(notes: dict[str, int]) -> list[str]:
    return [f"  {note}: {count:,}" for note, count in notes.items() if count]


def with_targets_marked(sequence: Sequence, tokenizer: Tokenizer) -> str:
    """Return a sequence's text, with its targets in green, or in brackets where there is no terminal."""
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    opener, closer = ("\033[32m", "\033[0m") if has_colour else ("[[", "]]")

    # Each stretch is all targets, or has none.
    is_target = sequence.weights != 0
    edges = np.flatnonzero(is_target[1:] != is_target[:-1]) + 1
    text = ""
    for start, ids in zip([0, *edges], np.split(sequence.ids, edges)):
        stretch = tokenizer.decode(ids[:_HEAD], after=sequence.ids[:start][-1:])
        if len(ids) > _HEAD + _TAIL:
            stretch += f" ... {len(ids) - _HEAD - _TAIL:,} tokens ... "
        stretch = printable(stretch + tokenizer.decode(ids[_HEAD:][-_TAIL:]))
        text += opener + stretch + closer if is_target[start] else stretch
    return text
