"""A row to the ids of its prompt, for sampling. The row takes the road that it takes in training, up to its reply."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from support import BadRow
from support.options import EncodingOptions
from support.rows import detection, encoding, formats
from support.rows.conversations import MARKERS_NOTE
from support.rows.encoding import Encoded, Result, Sequence
from support.rows.formats import FIELD
from support.rows.job import Dropped, Job, Shape
from support.rows.messages import REPLY_KEYS, read_messages
from support.rows.row import Row
from support.rows.tokenizer import Tokenizer
from support.rows.values import as_text, is_blank, lower_keys

_NOT_OF_A_PROMPT = {*REPLY_KEYS.split(), *formats.PAIR.replace("|", " ").split(), "label", "text"}
_OTHER_PROMPTS = {*formats.QUESTION.split("|"), "instruction"}
_PROMPT_KEYS = {*_OTHER_PROMPTS, *formats.PROMPT.split("|"), *formats.MESSAGES.split("|"), "text"}


class Prompt(NamedTuple):
    ids: list[int]
    markers: int  # how many were kept as text


def ids_of(
    value: Any, tok: Tokenizer, options: EncodingOptions, system: str = "", shape: Shape | None = None
) -> Prompt:
    """`value` is text, messages, or any row, with or without its reply. `system` opens a chat that has none.

    `shape` is that of the row's source, if the row was trained or evaluated on.
    """
    options = replace(options, train_on_inputs=False)
    row = value
    if not shape or formats.SHAPES[shape.name].function is formats.plain_text:
        row, options = _as_training_row(value, options)
        shape = detection.find_shape(row, options, "sft")
    columns = detection.read_keys(row, detection.renames(options))
    has_system = not all(is_blank(columns.get(key)) for key in formats.SYSTEM.split("|"))
    if system and not has_system and formats.uses_template(shape, tok, options):
        row = row | {"system": system}
    try:
        job = _job_for(row, shape, tok, options, is_prompt=True)
    except Dropped as reason:
        raise BadRow(f"it has no prompt: {reason}") from None

    # Ids that are all targets are all prompt.
    ids, reply = _split_at_the_last_reply(job)
    if not ids and shape.name in ("tokenized", "segments"):
        ids = reply
    return Prompt(ids or [tok.eos_id], job.markers)  # an empty prompt starts a document


def reply_of(value: Any, tok: Tokenizer, options: EncodingOptions, shape: Shape | None = None) -> list[int]:
    """The ids of the last reply that training would teach; of a pair, the chosen one. Empty where there is none."""
    options = replace(options, train_on_inputs=False)
    try:
        shape = shape or detection.find_shape(value, options, "sft")
        job = _job_for(value, shape, tok, options, is_prompt=False)
    except (BadRow, Dropped):
        return []
    if shape.kind == "text" or not job.drafts:
        return []
    prompt, reply = _split_at_the_last_reply(job)
    return reply if prompt else []


def _job_for(row: Any, shape: Shape, tok: Tokenizer, options: EncodingOptions, is_prompt: bool) -> Job:
    if shape.kind == "pairs":
        shape = shape._replace(kind="sft")
    return encoding.Drafter(shape, tok, options).job_for(Row("", 0, row), is_prompt)


def _split_at_the_last_reply(job: Job) -> list[list[int]]:
    """The ids before the last stretch of targets, and those of that stretch."""
    draft = job.drafts[-1]
    job.first = False  # so that the first token is a target too, where the prompt is empty
    ids, weights, _ = encoding.to_sequence(job, draft, encoding.tokenize(draft.parts, job.tok))
    context = np.flatnonzero(weights == 0)
    start = context[-1] + 1 if len(context) else 0
    return [ids[:start].tolist(), ids[start:].tolist()]


# Sources of prompts alone, whose replies the model is to write


def shape_of(value: Any, options: EncodingOptions) -> Shape:
    """Such a source ignores no key, since a reward may read any."""
    try:
        whole_row, plain = _as_training_row(_without_reply(value, options), options)
    except BadRow:
        _refuse_a_null_prompt(value, options)
        found = ", ".join(map(str, value))
        raise BadRow(f"none of the keys {found:.500} is known to be a prompt. Name it: --columns prompt=KEY") from None
    shape = detection.find_shape(whole_row, plain, "sft")
    keys = detection.read_keys(value, {})
    mapped = tuple(yours for yours in detection.renames(options).values() if yours in keys)
    return Shape(shape.name, "prompts", chat=shape.chat, mapped=mapped)


def has_no_reply(value: Any, options: EncodingOptions) -> bool:
    """Whether a row has a prompt, and nothing that could be trained on."""
    row = detection.read_keys(value, detection.renames(options))
    try:
        shape = detection.find_shape(value, options, "sft")
    except BadRow:
        return detection.has_a_prompt(row, options)
    if shape.name == "chat":
        [chat] = detection.spellings_in(formats.MESSAGES, row).values()
        return all(message["role"] != "assistant" for message in read_messages(row[str(chat)]))
    return any(_is_several_answers(row.get(key)) for key in REPLY_KEYS.split())


def encode(rows: Iterable[Row], shape: Shape, tok: Tokenizer, options: EncodingOptions) -> list[Result]:
    """As `encoding.encode`. Each row becomes one sequence, with no targets."""
    return [encoding.attempt(_encoded, row, tok, options) for row in rows]


def _encoded(row: Row, tok: Tokenizer, options: EncodingOptions) -> Encoded:
    value = _without_reply(row.value, options)
    columns = detection.read_keys(value, detection.renames(options))
    texts = [columns[key] for key in _PROMPT_KEYS if key in columns]
    if texts and all(map(is_blank, texts)):
        raise Dropped("empty")
    ids, markers = ids_of(value, tok, options)

    # A prompt that is cut would ask something else, so --overlong truncate drops it too.
    limit = options.max_seq_length
    if (limit and len(ids) >= limit) or not (row.first and row.last):
        if options.overlong == "error":
            raise BadRow(f"its prompt leaves no room for a reply within --max_seq_length {limit:,}; see --overlong")
        raise Dropped("too long")
    if len(ids) < options.min_length:
        raise Dropped("too short")
    sequence = Sequence(np.array(ids, np.uint32), np.zeros(len(ids), np.float32))
    return Encoded([sequence], (MARKERS_NOTE,) if markers else ())


def _without_reply(value: Any, options: EncodingOptions) -> Any:
    """Beside a prompt, a key such as `answer` may hold anything. As in TRL, `prompt` is the prompt if it is there."""
    if not isinstance(value, dict) or options.data_formatter_template or not detection.has_a_prompt(value, options):
        return value
    names = detection.renames(options)
    unwanted = set(_NOT_OF_A_PROMPT)
    if "prompt" in detection.read_keys(value, names):
        unwanted |= _OTHER_PROMPTS

    # With --columns prompt=text answer=gold, the row's `text` must stay, and its `gold` must go.
    mapped_to_replies = {yours for known, yours in names.items() if known in unwanted}
    unwanted = (unwanted - set(names.values())) | mapped_to_replies
    return {key: item for key, item in lower_keys(value).items() if key not in unwanted}


# Any row as one that trains


def _is_several_answers(value: object) -> bool:
    return isinstance(value, list) and not any(isinstance(item, dict) for item in value)


def _as_training_row(value: Any, options: EncodingOptions) -> tuple[dict[str, Any], EncodingOptions]:
    """With an empty reply where it has none, and with the options under which it is then to be read."""
    plain = replace(options, columns=(), dataset_text_field="text", data_formatter_template="", response_template="")
    if isinstance(value, str):
        return _row_of(value), plain

    row: dict[str, Any] = {"messages": value} if isinstance(value, list) else lower_keys(value)
    row.pop("label", None)
    for key in REPLY_KEYS.split():
        if _is_several_answers(row.get(key)):
            row[key] = ""
    try:
        shape = detection.find_shape(row, options)
    except BadRow as error:
        if not detection.has_a_prompt(row, options):
            _refuse_a_null_prompt(value, options)
            raise error from None
        return row | {"completion": ""}, options

    if formats.SHAPES[shape.name].function is not formats.plain_text:
        return row, options
    columns = detection.read_keys(row, detection.renames(options))
    if shape.name == "plain text":
        text = as_text(columns["text"])
    else:
        text = _filled_in_part_way(columns, options)
    return _row_of(_before_the_last_reply(text, options)), plain


def _refuse_a_null_prompt(value: Any, options: EncodingOptions) -> None:
    """For a row with no shape. Reading drops null keys, so the advice to name the prompt's key would mislead."""
    if not isinstance(value, dict):
        return
    mapped = {yours for known, yours in detection.renames(options).items() if known in _PROMPT_KEYS}
    null_keys = lower_keys({key: key for key, item in value.items() if item is None})
    for key, as_written in null_keys.items():
        if key in _PROMPT_KEYS or key in mapped:
            raise BadRow(f"it has no prompt: '{as_written}' is null") from None


def _row_of(text: str) -> dict[str, Any]:
    """As a part, it stays text even if it spells a list of messages."""
    return {"prompt": [{"type": "text", "text": text}], "completion": ""}


def _filled_in_part_way(columns: dict[str, Any], options: EncodingOptions) -> str:
    """Up to what the model is to write: the first key that the row lacks, or else the last of several."""
    pattern = formats.with_newlines(options.data_formatter_template)
    fields = list(FIELD.finditer(pattern))
    unwritten = [found for found in fields if found[1].lower() not in columns]
    if len(fields) > 1 and not options.response_template:
        unwritten.append(fields[-1])
    if unwritten:
        pattern = pattern[: unwritten[0].start()]
        if not options.response_template:
            pattern = pattern.rstrip(" ")  # tokenizers join a space to the word after it
    return FIELD.sub(lambda found: as_text(columns[found[1].lower()]), pattern)


def _before_the_last_reply(text: str, options: EncodingOptions) -> str:
    reply_marker = formats.with_newlines(options.response_template)
    prompt_marker = formats.with_newlines(options.instruction_template)
    if not reply_marker:
        return text
    last_question = max(text.rfind(prompt_marker), 0) if prompt_marker else 0
    marker = text.find(reply_marker, last_question)
    return text if marker < 0 else text[: marker + len(reply_marker)]
