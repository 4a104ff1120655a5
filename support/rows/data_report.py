"""Show what a run will train on: the report that every run starts with, and --dump."""

import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from support import UserError, printable
from support.options import DataOptions, EncodingOptions
from support.rows import detection
from support.rows.corpus import ALL_BLOCKS, Selection, Source
from support.rows.encoding import Sequence
from support.rows.formats import NO_LABEL
from support.rows.tokenizer import Tokenizer

_SIDES = ("chosen", "rejected")
_LABELS = ("true", "false")
_FILES_NAMED = 8
# Of a long stretch of tokens, only these many at each end are printed.
_HEAD = 300
_TAIL = 100
_GREEN = ("\033[32m", "\033[0m")
_BRACKETS = ("[[", "]]")


def summary(selection: Selection, tokenizer: Tokenizer, options: DataOptions, show: int) -> str:
    """Each source's counts, and then `show` examples of each with their targets marked. It is safe to print."""
    lines = []
    for source in selection.training:
        title, *details = describe(source, tokenizer, options)
        lines += [f"Training data {title}", *details]

    for source in selection.evaluation:
        title, counts, *details = describe(source, tokenizer, options)
        lines.append(f"Evaluation data {title}")
        # What --val_size held out was described with its source, above. Only its counts are new, if it is whole rows.
        if not options.val_size:
            lines += [counts, *details]
            continue
        if source.blocks == ALL_BLOCKS:
            lines.append(counts)
        lines += [f"  {note}: {count:,}" for note, count in source.notes.items() if count]

    lines = list(map(printable, lines))
    for source in selection.training or selection.evaluation:
        for index in source.kept[:show]:
            lines += _shown_example(source, index, tokenizer, options.max_seq_length or 0)
    text = "\n".join(lines)
    return text + "\n" if show else text


def describe(source: Source, tokenizer: Tokenizer, options: EncodingOptions) -> list[str]:
    """A title, a line of counts, and whatever else there is to say."""
    prepared = source.prepared
    title = f"{source.name}: {source.shape.name}"
    if source.repeat != 1:
        title += f", taken {source.repeat:g} times an epoch"
    if source.shape.ignored:
        title += f"; ignored keys: {', '.join(source.shape.ignored)}"

    lengths = source.column("tokens")
    targets = source.column("targets").sum()
    rows = f"{prepared.read:,} read, {len(source.kept):,} kept"
    trained = "prompts alone" if source.shape.kind == "prompts" else f"{targets:,} targets"
    lines = [title, f"  rows: {rows}; {lengths.sum():,} tokens, {trained}"]
    if source.shape.kind == "labelled":
        false = int(prepared.sequences["side"][source.column("first")].sum())
        lines.append(f"  labels: {len(source.kept) - false:,} true, {false:,} false")
        if false in (0, len(source.kept)):
            lines.append("  note: all its labels are alike, and KTO learns from the difference between the two")

    if len(prepared.files) > 1:
        names = [Path(name).name for name in prepared.files[:_FILES_NAMED]]
        lines.append(f"  {len(prepared.files):,} files: {', '.join(names)}")
    for reason, count in prepared.dropped.items():
        lines.append(f"  dropped, {reason}: {count:,}")
    for note, count in (prepared.notes | source.notes).items():
        if count:
            lines.append(f"  {note}: {count:,}")
    if len(lengths):
        percentiles = np.percentile(lengths, [0, 50, 90, 99, 100], method="nearest")
        low, median, p90, p99, high = percentiles
        lines.append(f"  tokens in a row: min {low:,}, median {median:,}, 90% {p90:,}, 99% {p99:,}, max {high:,}")
    for advice in detection.advice(source.shape, tokenizer, options):
        lines.append(f"  note: {advice}")
    return lines


def _shown_example(source: Source, index: int, tokenizer: Tokenizer, limit: int) -> list[str]:
    lines = []
    for sequence in source.prepared.example(index, limit):
        place = source.place(index)
        if source.shape.kind == "pairs":
            place += f", {_SIDES[sequence.side]}"
        elif source.shape.kind == "labelled":
            place += f", labelled {_LABELS[sequence.side]}"
        what = "the model writes what follows" if source.shape.kind == "prompts" else "targets are marked"
        lines.append(f"--- {printable(place)}; {what} ---")
        lines.append(with_targets_marked(sequence, tokenizer))
    return lines


def with_targets_marked(sequence: Sequence, tokenizer: Tokenizer) -> str:
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    opener, closer = _GREEN if has_colour else _BRACKETS

    # Each stretch is all targets, or has none.
    is_target = sequence.weights != 0
    edges = np.flatnonzero(is_target[1:] != is_target[:-1]) + 1
    text = ""
    for start, ids in zip([0, *edges], np.split(sequence.ids, edges)):
        token_before = sequence.ids[:start][-1:]
        stretch = _printable(ids, token_before, tokenizer)
        text += opener + stretch + closer if is_target[start] else stretch
    return text


def _printable(ids: np.ndarray, after: np.ndarray, tokenizer: Tokenizer) -> str:
    text = tokenizer.decode(ids[:_HEAD], after=after)
    left_out = len(ids) - _HEAD - _TAIL
    if left_out > 0:
        text += f" ... {left_out:,} tokens ... "
    text += tokenizer.decode(ids[_HEAD:][-_TAIL:])
    return printable(text)


def dump(training: list[Source], evaluation: list[Source], path: Path, block: int, split: str = "train") -> None:
    """Each sequence's ids and labels, as `transformers` takes them. `block` is plain text's block size."""
    for source in training + evaluation:
        if path.exists() and _reads(source, path):
            raise UserError(f"--dump would overwrite {path}, which this run reads. Name another file.")
    if path.is_file() and not _is_a_dump(path):
        raise UserError(f"--dump would overwrite {path}, which is not an earlier dump. Name another file.")
    if split == "eval" and not evaluation:
        raise UserError("--dump_split eval needs held-out rows. Give --eval_data or --val_size.")

    with path.open("w", encoding="utf-8") as file:
        for name, chosen in (("train", training), ("eval", evaluation)):
            if split not in (name, "all"):
                continue
            mark = {} if split == "train" else {"split": name}
            for source in chosen:
                for line in _dumped_lines(source, block):
                    print(json.dumps(line | mark), file=file)


def _is_a_dump(path: Path) -> bool:
    """Or an empty file, which is what a shell makes of `--dump /dev/stdout > file`."""
    with path.open("rb") as file:
        start = file.read(64)
    return not start or re.match(rb'\{"row": \d+, "input_ids": \[', start) is not None


def _reads(source: Source, path: Path) -> bool:
    inputs = [Path(name).expanduser() for name in source.prepared.files]
    return any(other.exists() and path.samefile(other) for other in inputs)


def _dumped_lines(source: Source, block: int) -> Iterator[dict[str, object]]:
    # Text whose last blocks are held out is cut where they start. The token after a block is its last target.
    first_block, stop_block = source.blocks
    skip = first_block * block
    room = sys.maxsize if stop_block is None else stop_block * block + 1

    for index in source.kept:
        if room <= 1:  # a lone token has no target
            return
        for ids, weights, side in source.prepared.example(index, limit=room):
            room -= len(ids)
            if skip:
                skipped = min(skip, len(ids))
                skip -= skipped
                ids = ids[skipped:]
                weights = weights[skipped:]
                weights[:1] = 0
                if len(ids) <= 1:
                    continue
            labels = np.where(weights != 0, ids, np.int64(NO_LABEL))
            line: dict[str, object] = {
                "row": int(source.prepared.examples[index]["row"]),
                "input_ids": ids.tolist(),
                "labels": labels.tolist(),
            }
            if source.shape.kind == "pairs":
                line["side"] = _SIDES[side]
            elif source.shape.kind == "labelled":
                line["label"] = side == 0
            yield line
