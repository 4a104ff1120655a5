"""Which rows a run uses: its sources, less duplicates and held-out rows. And the report that shows them."""

import os
import re
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from support import UserError, cache, chat, formats, log, sources
from support.options import Options, cache_folder
from support.tokenizer import Tokenizer

FEW_DOCUMENTS = 20  # text with fewer holds out its last blocks, not whole documents


@dataclass(frozen=True)
class Source:
    name: str
    shape: formats.Shape
    prepared: cache.Prepared
    kept: np.ndarray  # indices of prepared.examples, in file order
    repeat: float
    blocks: tuple[int, int | None] = (0, None)  # of plain text: the range that is used
    notes: dict[str, int] = field(default_factory=dict)

    def column(self, name: str) -> np.ndarray:
        values = np.asarray(self.prepared.examples[name])
        return values if len(values) == len(self.kept) else values[self.kept]

    def document(self, index: int) -> np.ndarray:
        start, length, _ = self.prepared.sequences[index].item()
        return self.prepared.tokens[start : start + length]

    def place(self, index: int) -> str:
        example = self.prepared.examples[index]
        return f"{self.prepared.files[example['file']]}, line {example['line']}"


def select(options: Options, tokenizer: Tokenizer) -> tuple[list[Source], list[Source]]:
    """The training sources and the evaluation sources. Chat rows give a tokenizer with no template ChatML."""
    found = []
    for index, given in enumerate(options.data + options.eval_data):
        name, repeat = split_repeat(given)
        if repeat != 1 and index >= len(options.data):
            raise UserError(f"{given}: evaluation takes each row once, so leave out the '::'.")
        files = sources.locate(name, cache_folder(options))
        shape = cache.shape_of(files, options, tokenizer.eos_token)
        if shape.chat and not tokenizer.template:
            tokenizer.use_chatml()  # before any source is encoded
        groups = [[file] for file in files] if shape.name == "tokens" else [files]
        found += [(index, group[0].name if len(groups) > 1 else name, repeat, shape, group) for group in groups]
    check_objective({name: shape for _, name, _, shape, _ in found}, options.objective)
    warn_of_idle_options([shape for _, _, _, shape, _ in found], options)
    training, evaluation = list[Source](), list[Source]()
    for index, name, repeat, shape, files in found:
        prepared = cache.prepare(files, shape, tokenizer, options)
        source = Source(name, shape, prepared, np.arange(len(prepared.examples)), repeat)
        (training if index < len(options.data) else evaluation).append(source)
    if training:
        training = count_or_remove(training, is_repeat(hashes(training)), "duplicates", options.dedup)
    if training and options.val_size:
        training, evaluation = hold_out(training, options)
    if training and (whole := [source for source in evaluation if source.blocks == (0, None)]):
        theirs, ours = hashes(whole), hashes(training)
        ordered = np.sort(ours)  # then only the few that are in both are looked for among the millions
        overlap = np.isin(ours, theirs[ordered.searchsorted(theirs) < ordered.searchsorted(theirs, "right")])
        training = count_or_remove(training, overlap, "also in the evaluation set", options.dedup)
    return training, evaluation


def split_repeat(given: str) -> tuple[str, float]:
    match = re.fullmatch(r"(.+)::(-?[\d.]+(?:e-?\d+)?)", given, re.DOTALL)
    if match and not (re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)?", match[2]) and 0 < float(match[2]) <= 1e6):
        raise UserError(f"{given}: the number after :: is how many times an epoch takes it: above 0, at most 1e6.")
    return (match[1], float(match[2])) if match else (given, 1.0)


def check_objective(shapes: dict[str, formats.Shape], objective: str | None) -> None:
    pairs = [name for name, shape in shapes.items() if shape.kind == "pairs"]
    others = [name for name in shapes if name not in pairs]
    if others and objective not in (None, "sft"):
        found = f"{others[0]} has {shapes[others[0]].name} rows"
        raise UserError(f"--objective {objective} needs a chosen and a rejected reply in each row, but {found}.")
    if others and pairs:
        advice = "Train on them apart, or give --objective sft to use only the chosen replies."
        raise UserError(f"{pairs[0]} has preference pairs and {others[0]} has not. {advice}")


def warn_of_idle_options(shapes: list[formats.Shape], options: Options) -> None:
    for key in sorted({*formats.renames(options).values()} - {key for shape in shapes for key in shape.mapped}):
        log.warn(f"No source's first row has the key '{key}', which --columns or --dataset_text_field names.")
    if options.response_template and not {"plain text", "your own template"} & {s.name for s in shapes}:
        log.warn("--response_template acts on plain text, and no source is plain text.")


def hashes(chosen: list[Source]) -> np.ndarray:
    return np.concatenate([source.column("hash") for source in chosen])


def is_repeat(values: np.ndarray) -> np.ndarray:
    """True at each value that has occurred before."""
    ordered, again = np.sort(values), np.zeros(len(values), bool)
    if (ordered[1:] == ordered[:-1]).any():  # the plain sort is several times faster than finding where
        order = np.argsort(values)
        starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
        again[:] = True
        again[np.minimum.reduceat(order, starts)] = False
    return again


def count_or_remove(chosen: list[Source], flags: np.ndarray, what: str, remove: bool) -> list[Source]:
    label, result = f"{what} ({'removed' if remove else 'kept; --dedup removes them'})", []
    for source, mine in zip(chosen, np.split(flags, np.cumsum([len(source.kept) for source in chosen]))):
        kept = source.kept[~mine] if remove else source.kept
        result.append(replace(source, kept=kept, notes=source.notes | {label: int(mine.sum())}))
    return result


def hold_out(chosen: list[Source], options: Options) -> tuple[list[Source], list[Source]]:
    """Each source gives its share of --val_size."""
    sizes = []
    for source in chosen:
        is_long = source.shape.kind == "text" and len(source.kept) < FEW_DOCUMENTS
        blocks = -(-(source.column("tokens").sum() - 1) // options.max_seq_length) if is_long else 0
        sizes.append(max(int(blocks), len(source.kept)))
    count = max(round(options.val_size * sum(sizes)), 1) if options.val_size < 1 else int(options.val_size)
    if count >= sum(sizes):
        raise UserError(f"--val_size holds out {count:,} of {sum(sizes):,} examples, which leaves none to train on.")
    shares = np.diff(np.round(np.cumsum([0, *sizes]) * count / sum(sizes))).astype(int)
    training, evaluation = [], []
    for source, size, share in zip(chosen, sizes, shares.tolist()):
        if size > len(source.kept):
            notes = source.notes | {"last blocks held out for evaluation": share}
            training.append(replace(source, blocks=(0, size - share), notes=notes))
            held = replace(source, blocks=(size - share, None))
        else:
            picked = np.random.default_rng([options.seed, 1]).choice(size, share, replace=False)
            notes = source.notes | {"held out for evaluation": share}
            training.append(replace(source, kept=np.delete(source.kept, picked), notes=notes))
            held = replace(source, kept=source.kept[np.sort(picked)])
        evaluation += [replace(held, repeat=1.0, notes={})] if share else []
    return training, evaluation


def markers(chosen: list[Source], tokenizer: Tokenizer, options: Options) -> list[int]:
    """The special tokens that the data relies on."""
    has_template = any(formats.uses_template(source.shape, tokenizer, options) for source in chosen)
    written = chat.marker_ids(tokenizer) if has_template else []
    return written + [tokenizer.added[token] for token in options.add_special_tokens]


def describe(source: Source, tokenizer: Tokenizer, options: Options) -> list[str]:
    prepared, lengths = source.prepared, source.column("tokens")
    ignored = f"; ignored keys: {', '.join(source.shape.ignored)}" if source.shape.ignored else ""
    repeat = f", taken {source.repeat:g} times an epoch" if source.repeat != 1 else ""
    lines = [f"{source.name}: {source.shape.name}{repeat}{ignored}"]
    counts = f"{lengths.sum():,} tokens, {source.column('targets').sum():,} targets"
    lines.append(f"  rows: {prepared.read:,} read, {len(source.kept):,} kept; {counts}")
    if len(prepared.files) > 1:
        lines.append(f"  {len(prepared.files):,} files: {', '.join(Path(name).name for name in prepared.files[:8])}")
    lines += [f"  dropped, {reason}: {count:,}" for reason, count in prepared.dropped.items()]
    lines += [f"  {note}: {count:,}" for note, count in (prepared.notes | source.notes).items() if count]
    if len(lengths):
        low, median, p90, p99, high = np.percentile(lengths, [0, 50, 90, 99, 100], method="nearest")
        lines.append(f"  tokens in a row: min {low:,}, median {median:,}, 90% {p90:,}, 99% {p99:,}, max {high:,}")
    return lines + [f"  note: {line}" for line in formats.advice(source.shape, tokenizer, options)]


def with_targets_marked(sequence: formats.Sequence, tokenizer: Tokenizer) -> str:
    """The text with its targets marked. The middle of a long stretch is left out."""
    opener, closer = ("\033[32m", "\033[0m") if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else ("[[", "]]")
    trained, text = sequence.weights > 0, ""
    edges = np.flatnonzero(trained[1:] != trained[:-1]) + 1
    for start, ids in zip([0, *edges], np.split(sequence.ids, edges)):
        part = tokenizer.decode(ids[:300], after=sequence.ids[max(start - 1, 0) : start])
        part += f" ... {len(ids) - 400:,} tokens ... " if len(ids) > 400 else ""
        part += tokenizer.decode(ids[max(len(ids) - 100, 300) :])
        part = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], part)  # text stays text
        text += opener + part + closer if trained[start] else part
    return text


def report(training: list[Source], evaluation: list[Source], tokenizer: Tokenizer, options: Options) -> str:
    lines = []
    for title, chosen in (("Training data", training), ("Evaluation data", evaluation)):
        for source in chosen:
            first, *rest = describe(source, tokenizer, options)
            if title == "Evaluation data" and options.val_size:  # its rows were counted above
                rest = rest[:1] if source.blocks == (0, None) else []
            lines += [f"{title} {first}", *rest]
    for source in training or evaluation:
        for index in source.kept[: options.show]:
            for sequence in source.prepared.example(index, limit=options.max_seq_length or 0):
                side = f", {('chosen', 'rejected')[sequence.side]}" if source.shape.kind == "pairs" else ""
                lines.append(f"--- {source.place(index)}{side}; targets are marked ---")
                lines.append(with_targets_marked(sequence, tokenizer))
    return "\n".join(lines) + "\n" * bool(options.show)


def dump(training: list[Source], evaluation: list[Source], path: Path, block: int) -> None:
    """Each sequence's ids and labels, as transformers takes them."""
    inputs = [Path(name).expanduser() for source in training + evaluation for name in source.prepared.files]
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise UserError(f"--dump would overwrite {path}, which this run reads. Name another file.")
    with path.open("w", encoding="utf-8") as file:
        for source in training:
            room = sys.maxsize if source.blocks[1] is None else source.blocks[1] * block + 1
            for index in source.kept:
                for ids, weights, side in source.prepared.example(index, limit=room) if room > 1 else []:
                    room -= len(ids)
                    file.write(f'{{"row": {source.prepared.examples[index]["row"]}')
                    for key, values in (("input_ids", ids), ("labels", np.where(weights > 0, ids, np.int64(-100)))):
                        file.write(f', "{key}": {values.tolist()}')
                    file.write(f', "side": "{("chosen", "rejected")[side]}"' * (source.shape.kind == "pairs") + "}\n")
