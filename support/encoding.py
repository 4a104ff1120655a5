"""Rows to token sequences with targets.

`encode` has each row's shape draft it, tokenizes the texts of all the drafts in one batch, joins their ids, and applies
the rules on length. `encode_rows` does that for a whole source, a batch at a time.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

from support import BadRow, text_files
from support.detection import CHAT_ONLY_KEYS, read_keys, renames, spellings_in
from support.formats import IDENTICAL, SHAPES, Draft, Dropped, Job, Part, Shape, has_label, is_alpaca, supervised
from support.options import EncodingOptions
from support.rows import NOT_UNICODE, Row, is_unicode
from support.tokenizer import ESCAPE, Tokenizer

# A batch ends at either limit. The tokenizer spreads each over all cores, so two threads are enough to keep it busy.
BATCH_ROWS = 512
BATCH_SIZE = 1 << 19  # characters
THREADS = 2

_IGNORED_KEYS_NOTED = 3  # of one row


class Sequence(NamedTuple):
    ids: np.ndarray  # uint32
    weights: np.ndarray  # float32; a token is a target unless its weight is 0, and a weight may be negative
    side: int = 0  # 1 for a pair's rejected reply


class Encoded(NamedTuple):
    sequences: list[Sequence]  # none if the row is dropped, and then notes[0] is the reason
    notes: tuple[str, ...] = ()


T = TypeVar("T")
Result = Encoded | BadRow
Results = Generator[tuple[Row, Result], None, None]
KnownIds = dict[tuple[str, bool], list[int]]  # by a Part's text, and whether it is joined


def encode(rows: Iterable[Row], shape: Shape, tok: Tokenizer, options: EncodingOptions) -> list[Result]:
    """One result for each row. Safe to call from several threads."""
    drafter = _Drafter(shape, tok, options)
    drafted = [attempt(drafter.job_for, row) for row in rows]

    parts = []
    for job in drafted:
        if isinstance(job, Job):
            for draft in job.drafts:
                parts += draft.parts
    known = tokenize(parts, tok)

    results = []
    for job in drafted:
        if isinstance(job, Job):
            results.append(attempt(within_limits, job, known))
        else:
            results.append(job)  # it was dropped, or is bad
    return results


def attempt(step: Callable[..., T], *arguments: object) -> T | Result:
    """A step's result, or else what its row comes to."""
    try:
        return step(*arguments)
    except Dropped as reason:
        return Encoded([], (str(reason),))
    except BadRow as error:
        return error


class _Drafter:
    """Hands each row to its shape's function, with the keys that the function expects."""

    def __init__(self, shape: Shape, tok: Tokenizer, options: EncodingOptions) -> None:
        self.shape = shape
        self.tok = tok
        self.options = options
        self.names = renames(options)
        self.needs, self.may_have, self.function = SHAPES[shape.name]
        self.spellings: dict[tuple[str, ...], dict[str, str]] = {}  # by a row's keys, which seldom vary

        # The report lists the first row's ignored keys already, so only those of later rows are noted.
        self.reported = {key.strip().lower() for key in shape.ignored}
        self.reported.update(self.names.values())
        self.has_raw_prompts = not shape.chat and not is_alpaca(shape.name)

    def job_for(self, row: Row) -> Job:
        columns = read_keys(row.value, self.names)
        job = Job(columns, self.shape, self.tok, self.options, row.first, row.last)
        if self.needs:  # else it is the user's own template, which may read any key
            spellings = self._spellings_in(columns)
            job.row = {key: columns[spelling] for key, spelling in spellings.items()}
            job.notes += self._notes_on_ignored(columns, spellings)
        job.drafts = self.function(job)
        return job

    def _spellings_in(self, columns: dict[str, Any]) -> dict[str, str]:
        keys = tuple(columns)
        if keys not in self.spellings:
            for key, spelling in spellings_in(self.needs, columns).items():
                if not spelling:
                    raise BadRow(f"'{key}' is missing or null, and this source's rows are '{self.shape.name}'")
            found = spellings_in(f"{self.needs} {self.may_have}", columns)
            self.spellings[keys] = {key: spelling for key, spelling in found.items() if spelling}

        if self.function is supervised and has_label(columns):
            return self.spellings[keys] | {"label": "label"}
        return self.spellings[keys]

    def _notes_on_ignored(self, columns: dict[str, Any], spellings: dict[str, str]) -> list[str]:
        used = set(spellings.values())
        if self.has_raw_prompts:
            used -= CHAT_ONLY_KEYS
        ignored = sorted(columns.keys() - used - self.reported)
        return [f"ignored the key '{key:.30}'" for key in ignored[:_IGNORED_KEYS_NOTED]]


def tokenize(parts: Iterable[Part], tok: Tokenizer) -> KnownIds:
    """The ids of each distinct text, but for those that are not valid Unicode."""
    distinct = {(text, joined) for text, _, joined, _ in parts if isinstance(text, str)}

    # Joined text and escaped text each need a variant of the tokenizer, and so a call of their own.
    groups = defaultdict(list)
    for text, joined in distinct:
        if is_unicode(text):
            groups[joined, ESCAPE in text].append(text)

    known = {}
    for (joined, escaped), texts in groups.items():
        for text, ids in zip(texts, tok.encode_parts(texts, joined, escaped)):
            known[text, joined] = ids
    return known


def to_sequence(job: Job, draft: Draft, known: KnownIds) -> Sequence:
    """The ids of a draft's parts, end to end, each with its part's weight."""
    ids: list[int] = []
    trained_spans = []
    for text, weight, joined, skip in draft.parts:
        part_ids = known.get((text, joined)) if isinstance(text, str) else text
        if part_ids is None:
            raise BadRow(NOT_UNICODE)
        ids += part_ids[skip:]
        if weight:
            trained_spans.append((len(ids) - len(part_ids), len(ids), weight))

    whole = job.tok.opened(ids) if draft.bos else ids
    bos_length = len(whole) - len(ids)
    weights = np.zeros(len(whole), np.float32)
    for start, stop, weight in trained_spans:
        weights[bos_length + start : bos_length + stop] = weight

    if _trains_on_inputs(job):
        weights[:] = 1
    if job.first:
        weights[:1] = 0  # nothing comes before the first token to predict it
    return Sequence(np.array(whole, np.uint32), weights, draft.side)


def _trains_on_inputs(job: Job) -> bool:
    return job.options.train_on_inputs and job.shape.kind != "pairs"


def add_turn(sequences: list[Sequence], new: Sequence, train_on_inputs: bool) -> None:
    """Let a turn extend the last sequence if that is how its prompt starts; else it starts another."""
    if sequences and sequences[-1].side == new.side:
        old = sequences[-1]
        common = _common_length(old.ids, new.ids)
        is_all_prompt = train_on_inputs or not new.weights[:common].any()
        if common == len(old.ids) and is_all_prompt:
            new.weights[:common] = old.weights
            sequences.pop()
        elif train_on_inputs:
            new.weights[:common] = 0  # the last sequence trains them already
    sequences.append(new)


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    size = min(len(a), len(b))
    differences = np.flatnonzero(a[:size] != b[:size])
    return int(differences[0]) if len(differences) else size


def within_limits(job: Job, known: KnownIds) -> Encoded:
    """A row's sequences, within the limits on length."""
    options = job.options
    is_text = job.shape.kind == "text"
    limit = None if is_text else options.max_seq_length  # plain text is cut in blocks later

    sequences: list[Sequence] = []
    is_cut = False
    for draft in job.drafts:
        new = to_sequence(job, draft, known)
        if limit and len(new.ids) > limit:
            if options.overlong == "error":
                raise BadRow(f"it has {len(new.ids):,} tokens or more, over --max_seq_length {limit:,}; see --overlong")
            if sequences and job.shape.kind != "pairs":
                job.notes.append("truncated to the turns that fit")
                break
            if options.overlong != "truncate":
                raise Dropped("too long")
            job.notes.append("truncated")
            new = Sequence(new.ids[:limit], new.weights[:limit], new.side)
            is_cut = True
        if is_text or np.count_nonzero(new.weights):
            add_turn(sequences, new, _trains_on_inputs(job))

    _drop_if_useless(job, sequences, is_cut)
    distinct_notes = tuple(dict.fromkeys(job.notes))
    return Encoded(sequences, distinct_notes)


def _drop_if_useless(job: Job, sequences: list[Sequence], is_cut: bool) -> None:
    is_pair = job.shape.kind == "pairs"
    sides = {sequence.side for sequence in sequences}
    sides_needed = 2 if is_pair else 1
    if len(sides) < sides_needed:
        raise Dropped("too long: no target within the limit" if is_cut else "no target")

    if is_pair and np.array_equal(sequences[0].ids, sequences[-1].ids):
        raise Dropped("too long: the replies differ only past the limit" if is_cut else IDENTICAL)

    is_whole = job.first and job.last
    if is_whole and job.options.min_length:
        longest = max(len(sequence.ids) for sequence in sequences)
        if longest < job.options.min_length:
            raise Dropped("too short")


def cut_long_documents(rows: Iterator[Row], shape: Shape, options: EncodingOptions) -> Iterator[Row]:
    """Encoding takes some 135 bytes of memory a character, so a long document is cut between words."""
    are_documents = shape.name == "plain text" and shape.kind == "text"
    longest = 2 * text_files.PIECE
    for row in rows:
        text = None
        if are_documents and row.size > longest and isinstance(row.value, dict):
            text = read_keys(row.value, renames(options)).get("text")
        if isinstance(text, str) and len(text) > longest:
            yield from _pieces(row, text, longest)
        else:
            yield row

        # This row will stop the run. Reading on would only delay that, for ever if the row has no end.
        if isinstance(row.value, BadRow) and not options.skip_bad_rows:
            return


def _pieces(row: Row, text: str, longest: int) -> Iterator[Row]:
    row = row._replace(size=text_files.PIECE)
    start = 0
    while len(text) - start > longest:
        stop = text_files.between_words(text, start + text_files.PIECE)
        yield row._replace(value={"text": text[start:stop]}, last=False)
        row = row._replace(first=False)
        start = stop
    yield row._replace(value={"text": text[start:]})


def encode_rows(rows: Iterator[Row], shape: Shape, tokenizer: Tokenizer, options: EncodingOptions) -> Results:
    """Rows with what they become, in order. One batch is read and rendered while another is in the tokenizer."""
    pending: deque[tuple[list[Row], Future[list[Result]]]] = deque()
    with ThreadPoolExecutor(THREADS) as pool:
        while True:
            batch = _next_batch(rows)
            sound_rows = [row for row in batch if not isinstance(row.value, BadRow)]
            pending.append((batch, pool.submit(encode, sound_rows, shape, tokenizer, options)))

            # At the end everything is waited for. So it is after a huge row, so that two are never in memory at once.
            size = sum(row.size for row in batch)
            may_be_pending = THREADS if 0 < size < 2 * BATCH_SIZE else 0
            while len(pending) > may_be_pending:
                oldest, future = pending.popleft()
                yield from _with_results(oldest, future.result())
            if not batch:
                return


def _next_batch(rows: Iterator[Row]) -> list[Row]:
    batch = []
    size = 0
    for row in rows:
        batch.append(row)
        size += row.size
        if len(batch) >= BATCH_ROWS or size >= BATCH_SIZE:
            break
    return batch


def _with_results(batch: list[Row], results_of_sound_rows: list[Result]) -> Results:
    results = iter(results_of_sound_rows)
    for row in batch:
        if isinstance(row.value, BadRow):
            yield row, row.value
        else:
            yield row, next(results)
