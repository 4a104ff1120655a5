"""Rows to token sequences with targets.

`encode` has each row's shape draft it, tokenizes the texts of all the drafts in one batch, joins their ids, and applies
the rules on length. batches.py does that for a whole source.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from support import BadRow
from support.options import EncodingOptions
from support.rows import text_files
from support.rows.detection import CHAT_ONLY_KEYS, read_keys, refuse_unread, renames, spellings_in, variable_keys
from support.rows.formats import IDENTICAL, SHAPES, has_label, is_alpaca, supervised, uses_template
from support.rows.job import CONTEXT, Draft, Dropped, Job, Part, Shape
from support.rows.row import NOT_UNICODE, Row, is_unicode
from support.rows.tokenizer import ESCAPE, Tokenizer

_TOKENIZED_AT_ONCE = 1 << 20  # characters
_COMPARED_AT_ONCE = 4096  # texts
_IGNORED_KEYS_NOTED = 3  # of one row


class Sequence(NamedTuple):
    ids: np.ndarray  # uint32
    weights: np.ndarray  # float32; a token is a target unless its weight is 0, and a weight may be negative
    side: int = 0  # 1 for a reply that is rejected, or labelled false

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker sends millions of these, and bytes are pickled several times faster than small arrays."""
        ids = self.ids.astype(np.uint32).tobytes()
        weights = self.weights.astype(np.float32).tobytes()
        return _from_bytes, (ids, weights, self.side)


def _from_bytes(ids: bytes, weights: bytes, side: int) -> Sequence:
    return Sequence(np.frombuffer(ids, np.uint32), np.frombuffer(weights, np.float32), side)


class Encoded(NamedTuple):
    sequences: list[Sequence]  # none if the row is dropped, and then notes[0] is the reason
    notes: tuple[str, ...] = ()


T = TypeVar("T")
Result = Encoded | BadRow
Results = Generator[tuple[Row, Result], None, None]
Key = tuple[str, bool, str]  # a Part's text, whether it is joined, and what it comes after
KnownIds = dict[Key, list[int]]


def encode(rows: Iterable[Row], shape: Shape, tok: Tokenizer, options: EncodingOptions) -> list[Result]:
    """One result for each row. Safe to call from several threads."""
    drafter = Drafter(shape, tok, options)
    drafted = [attempt(drafter.job_for, row) for row in rows]

    limit = _limit_of(shape, options)
    parts = []
    for job in drafted:
        if isinstance(job, Job):
            for draft in job.drafts:
                if limit and len(draft.parts) > limit:
                    _drop_parts_past(limit, draft.parts)
                parts += draft.parts
    known = tokenize(parts, tok, limit)

    results = []
    for job in drafted:
        if isinstance(job, Job):
            results.append(attempt(within_limits, job, known))
        else:
            results.append(job)  # it was dropped, or is bad
    return results


def _limit_of(shape: Shape, options: EncodingOptions) -> int | None:
    return None if shape.kind == "text" else options.max_seq_length  # plain text is cut in blocks later


def _drop_parts_past(limit: int, parts: list[Part]) -> None:
    """A part that is not blank is a token at least. So what is left is still too long, and the rest need no ids."""
    filled = [index for index, part in enumerate(parts) if part.text and str(part.text).strip() and not part.skip]
    if len(filled) > limit + 1:
        del parts[filled[limit + 1] :]


def attempt(step: Callable[..., T], *arguments: object) -> T | Result:
    """A step's result, or else what its row comes to."""
    try:
        return step(*arguments)
    except Dropped as reason:
        return Encoded([], (str(reason),))
    except BadRow as error:
        return error


class _Keys(NamedTuple):
    spellings: dict[str, str]  # the row's own for each key of its shape that it has
    unread: set[str]


class Drafter:
    """Hands each row to its shape's function, with the keys that the function expects."""

    def __init__(self, shape: Shape, tok: Tokenizer, options: EncodingOptions) -> None:
        self.shape = shape
        self.tok = tok
        self.options = options
        self.names = renames(options)
        self.needs, self.may_have, self.function = SHAPES[shape.name]
        self.is_chat = uses_template(shape, tok, options)
        if self.is_chat:
            self.may_have += f" {variable_keys(options)}"
        self.keys: dict[tuple[str, ...], _Keys] = {}  # by a row's keys, which seldom vary

        # The report lists the first row's ignored keys already, so only those of later rows are noted.
        self.reported = {key.strip().lower() for key in shape.ignored}
        self.reported.update(self.names.values())

    def job_for(self, row: Row, is_prompt: bool = False) -> Job:
        columns = read_keys(row.value, self.names, self.shape.chat)
        job = Job(columns, self.shape, self.tok, self.options, row.first, row.last, is_prompt=is_prompt)
        if self.needs:  # else it is the user's own template, which may read any key
            spellings, unread = self._keys_of(columns)
            job.row = {key: columns[spelling] for key, spelling in spellings.items()}
            is_labelled = self.shape.kind == "labelled"
            if is_labelled and "label" not in columns:
                raise BadRow("'label' is missing or null, and this objective needs one in every row")
            if is_labelled or (self.function is supervised and has_label(columns)):
                job.row["label"] = columns["label"]
                unread = unread - {"label"}
            if unread:
                refuse_unread(columns, unread - set(self.names.values()), self.shape)
                ignored = sorted(unread - self.reported)[:_IGNORED_KEYS_NOTED]
                job.notes += [f"ignored the key '{key:.30}'" for key in ignored]
        try:
            job.drafts = self.function(job)
        except BadRow as error:
            raise BadRow(f"{error}{self._hint(job, columns, error)}") from None
        return job

    def _hint(self, job: Job, columns: dict[str, Any], error: BadRow) -> str:
        """A column may have a known name by chance. If the row is sound without it, that is a way out."""
        if not self.needs or "--columns" in str(error):
            return ""
        for key, spelling in self._keys_of(columns).spellings.items():
            if key in ("context", "history", "system", "tools"):
                without = replace(job, row={name: value for name, value in job.row.items() if name != key})
                if isinstance(attempt(self.function, without), list):
                    return f"; --columns {spelling}= ignores the row's '{spelling}'"
        return ""

    def _keys_of(self, columns: dict[str, Any]) -> _Keys:
        keys = tuple(columns)
        if keys in self.keys:
            return self.keys[keys]

        found = spellings_in(f"{self.needs} {self.may_have}", columns)
        spellings = {key: spelling for key, spelling in found.items() if spelling}
        for key in spellings_in(self.needs, columns).keys() - spellings.keys():
            has_input_instead = key == "instruction" and is_alpaca(self.shape.name) and "input" in spellings
            if not has_input_instead:
                raise BadRow(f"'{key}' is missing or null, and this source's rows are '{self.shape.name}'")

        read = set(spellings.values())
        if not self.is_chat:
            read -= CHAT_ONLY_KEYS
        self.keys[keys] = _Keys(spellings, columns.keys() - read)
        return self.keys[keys]


def tokenize(parts: Iterable[Part], tok: Tokenizer, limit: int | None = None) -> KnownIds:
    """The ids of each distinct text, but for those that are not valid Unicode. Far past `limit` ids, a text is cut."""
    distinct = {(part.text, part.joined, part.after) for part in parts if isinstance(part.text, str)}
    keys = [key for key in distinct if is_unicode(key[0]) and is_unicode(key[2])]
    longest = 2 * text_files.PIECE
    known = {key: _piece_by_piece(key, tok, limit) for key in keys if len(key[0]) > longest}

    following = [key for key in keys if key[2] and key not in known]
    for start in range(0, len(following), _COMPARED_AT_ONCE):
        known |= _in_context(following[start : start + _COMPARED_AT_ONCE], tok)

    others = [key for key in keys if key not in known]
    found = _ids_of({(text, joined) for text, joined, _ in others}, tok)
    return known | {key: found[key[:2]] for key in others}


def _in_context(keys: list[Key], tok: Tokenizer) -> KnownIds:
    """What a tokenizer makes of a text depends on what is before it: a marker may swallow a space, or a word get one.

    So a text that follows another is encoded after the end of that one. If the ids of that end are still there, the
    rest are the text's. If not, a token spans the two, as in sun + set. That text is left out, to be encoded apart.
    """
    ends = {(after, False) for _, _, after in keys}
    wholes = {(after + text, False) for text, _, after in keys}
    found = _ids_of(ends | wholes, tok)

    known = {}
    for text, joined, after in keys:
        start = found[after, False]
        whole = found[after + text, False]
        if whole[: len(start)] == start:
            known[text, joined, after] = whole[len(start) :]
    return known


def _ids_of(texts: set[tuple[str, bool]], tok: Tokenizer) -> dict[tuple[str, bool], list[int]]:
    """Of each text, joined or not. Joined text and escaped text each need a variant of the tokenizer."""
    groups = defaultdict(list)
    size = 0
    for text, joined in texts:
        size += len(text)
        groups[joined, ESCAPE in text, size // _TOKENIZED_AT_ONCE].append(text)

    found = {}
    for (joined, escaped, _), group in groups.items():
        for text, ids in zip(group, tok.encode_parts(group, joined, escaped)):
            found[text, joined] = ids
    return found


def _piece_by_piece(key: Key, tok: Tokenizer, limit: int | None) -> list[int]:
    """Encoding takes some 135 bytes of memory a character, so a long text is cut between words."""
    text, joined, after = key
    ids: list[int] = []
    start = 0
    while start < len(text) and not (limit and len(ids) > limit + 1):  # one id may be skipped
        stop = text_files.between_words(text, start + text_files.PIECE)
        [piece_ids] = tokenize([Part(text[start:stop], joined=joined, after=after)], tok).values()
        ids += piece_ids
        joined = True
        after = text[stop - CONTEXT : stop]
        start = stop
    return ids


def to_sequence(job: Job, draft: Draft, known: KnownIds) -> Sequence:
    """The ids of a draft's parts, end to end, each with its part's weight."""
    ids: list[int] = []
    trained_spans = []
    for text, weight, joined, skip, after in draft.parts:
        part_ids = known.get((text, joined, after)) if isinstance(text, str) else text
        if part_ids is None:
            raise BadRow(NOT_UNICODE)
        ids += part_ids[skip:] if skip else part_ids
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
    return Sequence(np.fromiter(whole, np.uint32, len(whole)), weights, draft.side)


def _trains_on_inputs(job: Job) -> bool:
    return job.options.train_on_inputs and job.shape.kind not in ("pairs", "labelled")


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


def _joined(job: Job, known: KnownIds, limit: int | None) -> Iterator[Draft]:
    """Yield whole drafts. Turns that `add_turn` would join become one, and only their new ids are compared."""

    def ids_of(parts: list[Part]) -> list[int]:
        return to_sequence(job, Draft(parts, bos=False), known).ids.tolist()

    joined = None
    for draft in job.drafts:
        if not draft.continues:
            whole: list[Part] = []
            length = 0
        old = ids_of(whole[-2:])
        new = to_sequence(job, draft, known)
        whole[-2:] = draft.parts
        length += len(new.ids) - len(old)

        prompt = ids_of(draft.parts[:-1])
        is_kept = new.weights.any() and not (limit and length > limit)
        if joined and draft.continues and is_kept and prompt[: len(old)] == old:
            joined.parts.extend([Part(prompt[len(old) :]), draft.parts[-1]])
            continue
        if joined:
            yield joined
        joined = draft._replace(parts=whole.copy())
    if joined:
        yield joined


def within_limits(job: Job, known: KnownIds) -> Encoded:
    """A row's sequences, within the limits on length."""
    options = job.options
    is_text = job.shape.kind == "text"
    limit = _limit_of(job.shape, options)

    sequences: list[Sequence] = []
    is_cut = False
    is_continued = any(draft.continues for draft in job.drafts)
    for draft in _joined(job, known, limit) if is_continued else job.drafts:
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
    """A document may be of any length, so it goes through in pieces, which are cut between words."""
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
