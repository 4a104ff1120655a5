"""Choose the rows that a run uses: those of its sources, less duplicates and held-out rows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from support import BadRow, UserError, extra, log
from support.options import Options, cache_folder
from support.rows import cache, chat, readers, shapes, sources
from support.rows.encoding import LOST_TURNS
from support.rows.shapes import Shape
from support.rows.sources import File
from support.rows.tokenizer import Tokenizer

FEW_DOCUMENTS = 20  # text with fewer holds out its last blocks, not whole documents
ALL_BLOCKS = (0, None)

_MANY_REPLIES = 10  # to one prompt
_ROWS_TRIED = 1000  # for a shape
_SIZE_TRIED = 1 << 21  # characters
_SPLIT_STREAM = 1  # beside the seed, it keeps these random draws apart from the plan's


@dataclass(frozen=True)
class Source:
    """The examples of one source that are used. Its methods take an example's index, as `kept` holds them."""

    name: str
    shape: Shape
    prepared: cache.Prepared
    kept: np.ndarray  # in file order
    repeat: float
    blocks: tuple[int, int | None] = ALL_BLOCKS  # of plain text: the range that is used
    notes: dict[str, int] = field(default_factory=dict)

    def column(self, name: str) -> np.ndarray:
        """Return a field of the cache's examples, such as "tokens" or "hash", for each one that is kept."""
        values = self.prepared.arrays.examples[name]
        return values.copy() if len(values) == len(self.kept) else values[self.kept]

    @property
    def turns(self) -> np.ndarray:
        turns = self.prepared.arrays.turns
        return turns[np.isin(turns["example"], self.kept)]

    def document(self, index: int) -> np.ndarray:
        """Return the ids of an example of plain text, which is always one sequence."""
        arrays = self.prepared.arrays
        start, length, _ = arrays.sequences[index].item()
        return arrays.tokens[start : start + length]

    def place(self, index: int) -> str:
        example = self.prepared.arrays.examples[index]
        return f"{self.prepared.recipe.files[example['file']].name}, line {example['line']}"

    def row(self, index: int) -> dict[str, Any]:
        """Return the row that the example came from, with every column and under the file's own keys."""
        return extra("extras.sources.row_store", "Reading an example's row").read(self.prepared, index)


class Selection(NamedTuple):
    training: list[Source]
    evaluation: list[Source]


class Located(NamedTuple):
    """A source that is yet to be read."""

    name: str  # as the report shows it
    files: list[File]
    repeat: float = 1.0


def choose_sources(
    options: Options,
    tokenizer: Tokenizer,
    objective: str | None,  # its name, for messages
    takes: str | None,  # the kind of example that it needs, or None where the data is to decide
    has_reward: bool = False,  # then rows that are not trained on need no reply
    trains: bool = True,
) -> Selection:
    """Prepare the sources, and split them. Chat rows give ChatML to a tokenizer that has no template."""

    def shape_of(source: Located, may_lack_replies: bool) -> Shape:
        return source_shape(source.files, options, tokenizer.eos_token, takes, may_lack_replies)

    for_training = [_locate(given, options, for_training=True) for given in options.data]
    for_evaluation = [_locate(given, options, for_training=False) for given in options.eval_data]

    if options.dataset_name:
        named, held_out = extra("extras.sources.named_data", "--dataset_name").locate(options)
        # A command that gives --dataset_name rows with true and false labels was written for TRL's KTO script.
        if takes is None and all(shape_of(split, has_reward).name.startswith("labelled") for split in named):
            objective, takes = "kto", "labelled"
        for_training += named
        for_evaluation += held_out

    # Every source is looked at before any is encoded: a mistake shows at once, and ChatML may change the tokenizer.
    to_train = [(source, shape_of(source, has_reward and not trains)) for source in for_training]
    to_evaluate = [(source, shape_of(source, has_reward)) for source in for_evaluation]
    by_name = {source.name: shape for source, shape in to_train + to_evaluate}
    if takes not in (None, "sft") or any(shape.kind == "pairs" for shape in by_name.values()):
        extra("extras.sources.kinds", f"--objective {objective or 'dpo'}").check(by_name, objective, takes)
    _require_named_keys(for_training + for_evaluation, options, tokenizer.eos_token)
    if options.response_template and {"plain text", "your own template"}.isdisjoint(s.name for s in by_name.values()):
        log.warn("--response_template acts on plain text, and no source is plain text.")
    if not tokenizer.template and any(shape.chat for shape in by_name.values()):
        tokenizer.use_chatml()

    training = [one for source, shape in to_train for one in encode_source(source, shape, tokenizer, options)]
    # A long row is evaluated as far as it fits, or the figures would be those of the short rows alone.
    cutting = options if options.overlong == "error" else replace(options, overlong="truncate")
    evaluation = []
    for source, shape in to_evaluate:
        is_unlimited = shape.kind == "prompts" and not options.overlong  # it has no loss, so any length can be scored
        limits = replace(options, max_seq_length=None) if is_unlimited else cutting
        evaluation += encode_source(source, shape, tokenizer, limits)
    for encoded in training + evaluation:
        _require_most_rows(encoded, options)
    if training:
        training, evaluation = _keep_apart(training, evaluation, options)
    if options.max_train_samples is None and options.max_eval_samples is None:
        return Selection(training, evaluation)
    return extra("extras.sources.limits", "A limit on the examples").keep_first(training, evaluation, options)


def _locate(given: str, options: Options, for_training: bool) -> Located:
    name, repeat = sources.split_repeat(given)
    if repeat != 1 and not for_training:
        raise UserError(f"{given}: evaluation takes each row once, so leave out the '::'.")
    return Located(name, sources.locate(name, cache_folder(options), for_training), repeat)


def source_shape(
    files: list[File],
    options: Options,
    end_token: str,
    takes: str | None = None,
    may_lack_replies: bool = False,
) -> Shape:
    """Return the shape of the source's first row, or with --skip_bad_rows of the first row that has one."""
    if any(file.kind == "tokens" for file in files):
        return Shape("tokens", "sft")

    rows = []
    size = 0
    for row in islice(readers.rows(files, options, end_token), _ROWS_TRIED):
        rows.append(row)
        size += row.size
        is_bad = isinstance(row.value, BadRow)
        if (is_bad and not options.skip_bad_rows) or (size > _SIZE_TRIED and not is_bad):
            break

    problems = []
    for index, row in enumerate(rows if options.skip_bad_rows else rows[:1]):
        try:
            if isinstance(row.value, BadRow):
                raise row.value
            values = [later.value for later in rows[index:]]
            if takes == "prompts" or may_lack_replies:
                prompt_sources = extra("extras.sampling.prompt_sources", "A row with no reply")
                if takes == "prompts" or prompt_sources.has_no_reply(row.value, options):
                    return prompt_sources.shape_of(values, options)
            return shapes.find_among(values, options, takes)
        except UserError as error:
            problems.append(f"{row.file}, line {row.line}: {error}")
    raise UserError(problems[0] if problems else f"{files[0].name} has no rows: it is empty, or only a header.")


def _require_named_keys(located: list[Located], options: Options, end_token: str) -> None:
    """Refuse a mistyped key. Its rows might be read by their other keys, and train something else."""
    missing = set(shapes.renames(options).values()) - {""}
    files = [file for source in located for file in source.files if file.kind != "tokens"]
    rows = readers.rows(files, options, end_token)
    while missing and (row := next(rows, None)):
        if isinstance(row.value, dict):
            nested = shapes.read_keys(row.value, {name: name for name in missing}, may_be_chat=False)
            missing -= {str(key).strip().lower() for key in (*row.value, *nested)}
    if missing:
        raise UserError(f"No row has the key '{min(missing)}', which --columns or --dataset_text_field names.")


def encode_source(source: Located, shape: Shape, tokenizer: Tokenizer, options: Options) -> list[Source]:
    """Return the source with all of its examples kept. Each .tokens file in it becomes a source of its own."""
    if shape.name == "tokens":
        parts = extra("extras.sources.token_files", source.name).prepare(source.files, shape, tokenizer, options)
    else:
        parts = [cache.prepare(source.files, shape, tokenizer, options)]

    result = []
    for part in parts:
        name = source.name if len(parts) == 1 else part.files[0]
        result.append(Source(name, shape, part, np.arange(len(part.arrays.examples)), source.repeat))
    return result


def _require_most_rows(source: Source, options: Options) -> None:
    """Stop if no row is left, or if over a tenth are dropped or cut short in ways that the user has not accepted."""
    prepared = source.prepared
    losses = prepared.dropped | {note: count for note, count in prepared.notes.items() if note == LOST_TURNS}
    ways_on = {reason: way for reason in losses if (way := _way_to_accept(reason, options))}
    rows = prepared.read - losses.get("empty", 0)
    if len(source.kept) and sum(losses[reason] for reason in ways_on) <= rows / 10:
        return

    reasons = [f"{reason}: {count:,}" for reason, count in (losses | prepared.notes).items()]
    problem = f"over a tenth of its {rows:,} rows would be lost"
    if not len(source.kept):
        problem = f"none of its {prepared.read:,} rows is left"
    raise UserError(f"{source.name}: {problem} ({'; '.join(reasons)}). {' '.join(dict.fromkeys(ways_on.values()))}")


def _way_to_accept(reason: str, options: Options) -> str | None:
    """Return what to do about rows that are lost for this reason, unless they or the options ask for that."""
    if reason.startswith("too long") or reason == LOST_TURNS:
        advice = f"Raise --max_seq_length ({options.max_seq_length}), or give --overlong drop or --overlong truncate."
        return None if options.overlong else advice
    if reason == "labelled false":
        advice = "--objective kto learns from both labels, and --objective sft from the true ones alone."
        return None if options.objective else advice
    is_asked_for = options.skip_bad_rows or reason in ("empty", "too short", "weight 0")
    return None if is_asked_for else "Mend those rows. --skip_bad_rows goes on with any others."


# Duplicates and the held-out split


def _keep_apart(training: list[Source], evaluation: list[Source], options: Options) -> Selection:
    is_duplicate = _is_duplicate(np.concatenate([source.column("hash") for source in training]))
    training = _count_or_remove(training, is_duplicate, "duplicates", options.dedup)
    if options.val_size:
        training, evaluation = _hold_out(training, options)

    # Held-out blocks are parts of documents, so they cannot be compared by an example's hash.
    comparable = [source for source in evaluation if source.blocks == ALL_BLOCKS]
    if comparable:
        overlap = np.concatenate([overlaps(source, comparable, options) for source in training])
        remove = options.dedup or not options.allow_eval_overlap
        if remove:
            _require_rest(len(overlap) - overlap.sum(), len(overlap), options)
        training = _count_or_remove(training, overlap, "also in the evaluation set", remove)
    return Selection(training, evaluation)


def _require_rest(left: int, rows: int, options: Options) -> None:
    if left < rows / 5 and options.max_steps:
        problem = f"Only {left:,} of {rows:,} training rows would be left, since the others have a held-out prompt"
        raise UserError(f"{problem}. Evaluate on other prompts, or give --allow_eval_overlap to train on them too.")


def _prompts(source: Source) -> np.ndarray:
    """Return what tells a source's rows apart. Where all have one prompt, such as "Write a poem.", that cannot."""
    prompts = source.prepared.arrays.examples["prompt"]
    has_one_prompt = len(prompts) >= _MANY_REPLIES and (prompts == prompts[0]).all()
    return source.column("hash" if has_one_prompt else "prompt")


def overlaps(source: Source, held_out: list[Source], options: Options) -> np.ndarray:
    """Flag each row that has a held-out row's prompt. In a chat, one of the two may be that of an earlier turn."""
    rows = np.concatenate([one.column("hash") for one in held_out])
    if options.allow_eval_overlap:
        return _count_in(rows, source.column("hash")) > 0

    last = np.concatenate([one.column("prompt") for one in held_out])
    earlier = [one.turns["prompt"] for one in held_out]
    is_asked_there = _count_in(np.concatenate([rows, last, *earlier]), _prompts(source)) > 0
    going_on = source.turns[_count_in(last, source.turns["prompt"]) > 0]
    return is_asked_there | np.isin(source.kept, going_on["example"])


def _is_duplicate(values: np.ndarray) -> np.ndarray:
    """Return, for each value, whether it has occurred before."""
    # A plain sort is several times faster than np.unique, so that is given only the values that repeat.
    ordered = np.sort(values)
    is_duplicate = np.isin(values, ordered[1:][ordered[1:] == ordered[:-1]])
    places = np.flatnonzero(is_duplicate)
    _, firsts = np.unique(values[places], return_index=True)
    is_duplicate[places[firsts]] = False
    return is_duplicate


def _count_in(values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return how often each of `wanted` occurs in `values`."""
    ordered = np.sort(values)
    return ordered.searchsorted(wanted, "right") - ordered.searchsorted(wanted, "left")


def _count_or_remove(chosen: list[Source], flags: np.ndarray, what: str, remove: bool) -> list[Source]:
    """Note the flagged examples, and perhaps remove them. There is a flag for each kept example of each source."""
    fate = "removed" if remove else "kept; --dedup removes them"
    ends = np.cumsum([len(source.kept) for source in chosen])
    result = []
    for source, own_flags in zip(chosen, np.split(flags, ends)):
        kept = source.kept[~own_flags] if remove else source.kept
        notes = source.notes | {f"{what} ({fate})": int(own_flags.sum())}
        result.append(replace(source, kept=kept, notes=notes))
    return result


def _hold_out(chosen: list[Source], options: Options) -> Selection:
    """Take each source's share of --val_size. A few long documents give their last blocks, and others random rows."""
    sizes = []
    for source in chosen:
        is_few = source.shape.kind == "text" and len(source.kept) < FEW_DOCUMENTS
        sizes.append(max(len(source.kept), block_count(source, options) if is_few else 0))
    total = sum(sizes)
    count = max(round(options.val_size * total), 1) if options.val_size < 1 else int(options.val_size)
    if count >= total:
        raise UserError(f"--val_size holds out {count:,} of {total:,} examples, which leaves none to train on.")

    training = []
    evaluation = []
    for source, size, share in zip(chosen, sizes, in_proportion(sizes, count)):
        if size > len(source.kept):  # it is counted in blocks
            note = "last blocks held out for evaluation"
            rest = replace(source, blocks=(0, size - share))
            held = replace(source, blocks=(size - share, None))
        else:
            note = "held out for evaluation"
            is_held = _draw(source, share, options)
            share = int(is_held.sum())
            rest = replace(source, kept=source.kept[~is_held])
            held = replace(source, kept=source.kept[is_held])

        training.append(replace(rest, notes=source.notes | {note: share}))
        if share:
            evaluation.append(replace(held, repeat=1.0, notes={}))
    return Selection(training, evaluation)


def _draw(source: Source, count: int, options: Options) -> np.ndarray:
    """Flag about `count` rows: those with the prompts of random rows, for as long as they fit in that count."""
    prompts = source.kept if options.allow_eval_overlap else _prompts(source)
    generator = np.random.default_rng([options.seed_of_data, _SPLIT_STREAM])
    drawn = prompts[generator.choice(len(prompts), count, replace=False)]
    drawn = drawn[~_is_duplicate(drawn)]

    sizes = _count_in(prompts, drawn)
    most = max(count, min(sizes, default=0))
    _require_rest(len(prompts) - most, len(prompts) - count, options)
    fits = sizes <= most
    return np.isin(prompts, drawn[fits][np.cumsum(sizes[fits]) <= most])


def block_count(source: Source, options: Options) -> int:
    """Return how many blocks a source of plain text is cut in. Its last token is only a target."""
    return math.ceil((source.column("tokens").sum() - 1) / options.max_seq_length)


def in_proportion(sizes: list[int], count: int) -> list[int]:
    """Divide `count` among these sizes. It is the running total that is rounded, so that the shares add up."""
    running_total = np.round(np.cumsum([0, *sizes]) * count / sum(sizes))
    return np.diff(running_total).astype(int).tolist()


def marker_ids(chosen: list[Source], tokenizer: Tokenizer, options: Options, added_tokens: Iterable[str]) -> list[int]:
    """Return the special tokens that the data relies on: those that its template writes, and those the user added."""
    uses_template = any(shapes.uses_template(source.shape, tokenizer, options) for source in chosen)
    ids = chat.marker_ids(tokenizer) if uses_template else []
    return ids + [tokenizer.added[token] for token in added_tokens]
