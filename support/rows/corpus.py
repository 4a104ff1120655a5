"""Which rows a run uses: its sources, less duplicates and held-out rows. data_report.py shows them."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from extras.sources import named_data
from support import UserError, log
from support.options import DataOptions, EncodingOptions, cache_folder
from support.rows import cache, chat, detection, formats, sources
from support.rows.arrays import Prepared
from support.rows.formats import Shape
from support.rows.sources import File
from support.rows.tokenizer import Tokenizer

FEW_DOCUMENTS = 20  # text with fewer holds out its last blocks, not whole documents
ALL_BLOCKS = (0, None)

_NEEDS = {
    "pairs": "a chosen and a rejected reply",
    "labelled": "a reply and its true or false label",
    "prompts": "a prompt",
}
_REPEAT = re.compile(r"(.+)::(-?[\d.]+(?:e-?\d+)?)", re.DOTALL)  # loose, so that a mistyped number is not a path
_UNSIGNED_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)(e-?\d+)?")
_MAX_REPEAT = 1e6
_SPLIT_STREAM = 1  # beside the seed, it keeps these random draws apart from the plan's


@dataclass(frozen=True)
class Source:
    """The examples of one source that are used. Its methods take an index of `prepared.examples`, as `kept` holds."""

    name: str
    shape: Shape
    prepared: Prepared
    kept: np.ndarray  # in file order
    repeat: float
    blocks: tuple[int, int | None] = ALL_BLOCKS  # of plain text: the range that is used
    notes: dict[str, int] = field(default_factory=dict)

    def column(self, name: str) -> np.ndarray:
        """A field of arrays.EXAMPLE, for each kept example."""
        values = np.asarray(self.prepared.examples[name])
        if len(values) == len(self.kept):
            return values  # with no copy of what may be millions
        return values[self.kept]

    def document(self, index: int) -> np.ndarray:
        """The ids of an example of plain text, which is always one sequence."""
        start, length, _ = self.prepared.sequences[index].item()
        return self.prepared.tokens[start : start + length]

    def place(self, index: int) -> str:
        example = self.prepared.examples[index]
        return f"{self.prepared.files[example['file']]}, line {example['line']}"

    def row(self, index: int) -> dict[str, Any]:
        """The row that the example came from, with every column and under the file's own keys.

        A bare chat comes as {"messages": ...}. Text files and .tokens files have no columns, and give an empty dict.
        """
        if self.prepared.row_store is None:
            return {}
        return self.prepared.row_store.row(index)


class Selection(NamedTuple):
    training: list[Source]
    evaluation: list[Source]


class Repeated(NamedTuple):
    name: str
    times: float  # an epoch


class _Found(NamedTuple):
    """A source that is yet to be prepared."""

    name: str
    repeat: float
    shape: Shape
    files: list[File]


def choose_sources(
    options: DataOptions,
    tokenizer: Tokenizer,
    objective: str | None,
    takes: str | None,
    has_reward: bool = False,  # then rows that are not trained on need no reply
    trains: bool = True,
) -> Selection:
    """Prepare the sources, and split them. Chat rows give ChatML to a tokenizer that has no template.

    `takes` is the kind of example that the objective needs, or None where the data is to decide. `objective` is its
    name, and is used only in messages.
    """
    # Every source is looked at before any is encoded: a mistake shows at once, and ChatML may change the tokenizer.
    named = named_data.locate(options)
    if takes is None and _are_labelled(named.training, options, tokenizer):
        objective = "kto"
        takes = "labelled"
    if has_reward and not (trains or named.evaluation or options.eval_data or options.val_size):
        named = named_data.Named([], named.training)  # there is nothing to hold rows out from

    for_training = []
    for given in options.data:
        name, repeat = split_repeat(given)
        files = sources.locate(name, cache_folder(options))
        for_training += _find(name, files, repeat, options, tokenizer, takes, has_reward and not trains)
    for name, files in named.training:
        for_training += _find(name, files, 1.0, options, tokenizer, takes, has_reward and not trains)

    for_evaluation = []
    for given in options.eval_data:
        name, repeat = split_repeat(given)
        if repeat != 1:
            raise UserError(f"{given}: evaluation takes each row once, so leave out the '::'.")
        files = sources.locate(name, cache_folder(options))
        for_evaluation += _find(name, files, repeat, options, tokenizer, takes, has_reward)
    for name, files in named.evaluation:
        for_evaluation += _find(name, files, 1.0, options, tokenizer, takes, has_reward)

    everything = for_training + for_evaluation
    check_kinds({found.name: found.shape for found in everything}, objective, takes)
    warn_of_idle_options([found.shape for found in everything], options)

    training = [_prepare(found, tokenizer, options) for found in for_training]
    evaluation = [_prepare(found, tokenizer, options) for found in for_evaluation]
    if training:
        training, evaluation = _kept_apart(training, evaluation, options)

    block_size = options.max_seq_length or 0
    return Selection(
        _first_examples(training, options.max_train_samples, block_size, "--max_train_samples"),
        _first_examples(evaluation, options.max_eval_samples, block_size, "--max_eval_samples"),
    )


def _are_labelled(splits: list[named_data.Split], options: DataOptions, tokenizer: Tokenizer) -> bool:
    """A command that gives --dataset_name rows with true and false labels was written for TRL's KTO script."""
    shapes = [cache.source_shape(split.files, options, tokenizer.eos_token, None, True) for split in splits]
    return bool(shapes) and all(shape.name.startswith("labelled") for shape in shapes)


def _kept_apart(training: list[Source], evaluation: list[Source], options: DataOptions) -> Selection:
    # Duplicates go first, or the split could put a row on both sides.
    training = count_or_remove(training, is_repeat(hashes(training)), "duplicates", options.dedup)
    if options.val_size:
        training, evaluation = hold_out(training, options)

    # Held-out blocks are parts of documents, so they cannot be compared by an example's hash.
    comparable = [source for source in evaluation if source.blocks == ALL_BLOCKS]
    if comparable:
        overlap = _is_among(hashes(training), hashes(comparable))
        training = count_or_remove(training, overlap, "also in the evaluation set", options.dedup)
    return Selection(training, evaluation)


def split_repeat(given: str) -> Repeated:
    """The two parts of SOURCE::N."""
    match = _REPEAT.fullmatch(given)
    if not match:
        return Repeated(given, 1.0)
    name, number = match.groups()
    if not _UNSIGNED_NUMBER.fullmatch(number) or not 0 < float(number) <= _MAX_REPEAT:
        raise UserError(f"{given}: the number after :: is how many times an epoch takes it: above 0, at most 1e6.")
    return Repeated(name, float(number))


def _find(
    name: str,
    files: list[File],
    repeat: float,
    options: DataOptions,
    tokenizer: Tokenizer,
    takes: str | None,
    may_lack_replies: bool,
) -> list[_Found]:
    shape = cache.source_shape(files, options, tokenizer.eos_token, takes, may_lack_replies)
    if shape.chat and not tokenizer.template:
        tokenizer.use_chatml()

    # A .tokens file is mapped where it lies, so each is a source of its own.
    if shape.name == "tokens" and len(files) > 1:
        return [_Found(file.name, repeat, shape, [file]) for file in files]
    return [_Found(name, repeat, shape, files)]


def _prepare(found: _Found, tokenizer: Tokenizer, options: DataOptions) -> Source:
    prepared = cache.prepare(found.files, found.shape, tokenizer, options)
    kept = np.arange(len(prepared.examples))
    return Source(found.name, found.shape, prepared, kept, found.repeat)


def check_kinds(shapes: dict[str, Shape], objective: str | None, takes: str | None) -> None:
    """Each source has what the objective needs; and either all have pairs, or none has. `shapes` is by their names."""
    for name, shape in shapes.items():
        if takes in _NEEDS and shape.kind not in (takes, "prompts"):
            raise UserError(
                f"--objective {objective} needs {_NEEDS[takes]} in each row, but {name} has {shape.name} rows."
            )

    with_pairs = [name for name in shapes if shapes[name].kind == "pairs"]
    without = [name for name in shapes if shapes[name].kind not in ("pairs", "prompts")]
    if without and with_pairs:
        advice = "Train on them apart, or give --objective sft to use only the chosen replies."
        raise UserError(f"{with_pairs[0]} has preference pairs and {without[0]} has not. {advice}")


def warn_of_idle_options(shapes: list[Shape], options: EncodingOptions) -> None:
    unused_keys = set(filter(None, detection.renames(options).values()))
    for shape in shapes:
        unused_keys.difference_update(shape.mapped)
    for key in sorted(unused_keys):
        log.warn(f"No source's first row has the key '{key}', which --columns or --dataset_text_field names.")

    has_text = any(shape.name in ("plain text", "your own template") for shape in shapes)
    if options.response_template and not has_text:
        log.warn("--response_template acts on plain text, and no source is plain text.")


def hashes(chosen: list[Source]) -> np.ndarray:
    return np.concatenate([source.column("hash") for source in chosen])


def is_repeat(values: np.ndarray) -> np.ndarray:
    """True at each value that has occurred before."""
    # A plain sort is several times faster than one that keeps places, and is enough where nothing repeats.
    ordered = np.sort(values)
    is_new = ordered[1:] != ordered[:-1]
    if is_new.all():
        return np.zeros(len(values), bool)

    # In sorted order, equal values make a run. The least place in a run is where its value first occurs.
    places = np.argsort(values)
    run_starts = np.flatnonzero(np.append(True, is_new))
    first_places = np.minimum.reduceat(places, run_starts)
    repeats = np.ones(len(values), bool)
    repeats[first_places] = False
    return repeats


def _is_among(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """As np.isin, which is slow on millions of values unless `others` is first cut down to the few that are in both."""
    ordered = np.sort(values)
    is_in_both = ordered.searchsorted(others, "left") < ordered.searchsorted(others, "right")
    return np.isin(values, others[is_in_both])


def count_or_remove(chosen: list[Source], flags: np.ndarray, what: str, remove: bool) -> list[Source]:
    """`flags` has an entry for each kept example of each source, in order."""
    fate = "removed" if remove else "kept; --dedup removes them"
    ends = np.cumsum([len(source.kept) for source in chosen])
    result = []
    for source, own_flags in zip(chosen, np.split(flags, ends)):
        kept = source.kept[~own_flags] if remove else source.kept
        notes = source.notes | {f"{what} ({fate})": int(own_flags.sum())}
        result.append(replace(source, kept=kept, notes=notes))
    return result


def hold_out(chosen: list[Source], options: DataOptions) -> Selection:
    """Each source gives its share of --val_size."""
    sizes = [_size_to_split(source, options.max_seq_length or 0) for source in chosen]
    shares = _shares(sizes, options.val_size)

    training = []
    evaluation = []
    for source, size, share in zip(chosen, sizes, shares):
        if size > len(source.kept):  # it is counted in blocks
            edge = size - share
            notes = source.notes | {"last blocks held out for evaluation": share}
            rest = replace(source, blocks=(0, edge))
            held = replace(source, blocks=(edge, None))
        else:
            generator = np.random.default_rng([options.seed, _SPLIT_STREAM])
            picked = np.sort(generator.choice(size, share, replace=False))
            notes = source.notes | {"held out for evaluation": share}
            rest = replace(source, kept=np.delete(source.kept, picked))
            held = replace(source, kept=source.kept[picked])

        training.append(replace(rest, notes=notes))
        if share:
            evaluation.append(replace(held, repeat=1.0, notes={}))
    return Selection(training, evaluation)


def _size_to_split(source: Source, block_size: int) -> int:
    """The count of its examples; or of its blocks, where it is a few long documents."""
    examples = len(source.kept)
    if source.shape.kind != "text" or examples >= FEW_DOCUMENTS:
        return examples
    inputs = source.column("tokens").sum() - 1  # the last token is only a target
    return max(math.ceil(inputs / block_size), examples)


def _shares(sizes: list[int], val_size: float) -> list[int]:
    total = sum(sizes)
    is_fraction = val_size < 1
    count = max(round(val_size * total), 1) if is_fraction else int(val_size)
    if count >= total:
        raise UserError(f"--val_size holds out {count:,} of {total:,} examples, which leaves none to train on.")
    return _in_proportion(sizes, count)


def _in_proportion(sizes: list[int], count: int) -> list[int]:
    # It is the running total that is rounded, so that the shares add up to the count.
    running_total = np.round(np.cumsum([0, *sizes]) * count / sum(sizes))
    return np.diff(running_total).astype(int).tolist()


def _first_examples(chosen: list[Source], most: int | None, block_size: int, option: str) -> list[Source]:
    """Each source gives its share of `most`, from its start. The examples of plain text are its blocks."""
    if most is None:
        return chosen
    sizes = [_example_count(source, block_size) for source in chosen]
    if sum(sizes) <= most:
        return chosen

    result = []
    for source, size, share in zip(chosen, sizes, _in_proportion(sizes, most)):
        if not share:
            log.warn(f"{option} {most} leaves nothing of {source.name}.")
        elif source.shape.kind == "text":
            first, _ = source.blocks
            # The documents that those blocks reach. The token after a block is its last target.
            ends = np.cumsum(source.column("tokens"))
            reached = int(ends.searchsorted((first + share) * block_size + 1)) + 1
            notes = source.notes | {f"blocks left out by {option}": size - share}
            result.append(replace(source, kept=source.kept[:reached], blocks=(first, first + share), notes=notes))
        else:
            notes = source.notes | {f"left out by {option}": size - share}
            result.append(replace(source, kept=source.kept[:share], notes=notes))
    return result


def _example_count(source: Source, block_size: int) -> int:
    if source.shape.kind != "text":
        return len(source.kept)
    inputs = source.column("tokens").sum() - 1  # the last token is only a target
    return len(range(math.ceil(inputs / block_size))[slice(*source.blocks)])


def marker_ids(
    chosen: list[Source],
    tokenizer: Tokenizer,
    options: EncodingOptions,
    added_tokens: Iterable[str],
) -> list[int]:
    """The special tokens that the data relies on: those that its template writes, and those that the user added."""
    ids = []
    if any(formats.uses_template(source.shape, tokenizer, options) for source in chosen):
        ids += chat.marker_ids(tokenizer)
    return ids + [tokenizer.added[token] for token in added_tokens]
