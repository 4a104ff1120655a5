"""Turn a row into the ids of its prompt, for sampling. The row is read by the same code as in training."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from extras.sources import unread_keys
from extras.sources.marked_rows import with_newlines
from support import BadRow
from support.options import Options
from support.rows import chat, encoding, shapes
from support.rows.encoding import Drafter, Encoded, Result, Sequence
from support.rows.messages import REPLY_KEYS, as_text, first_of, is_blank, is_empty, lower_keys, read_messages
from support.rows.readers import Row
from support.rows.shapes import Chat, Draft, Dropped, Job, Part, Shape
from support.rows.tokenizer import Tokenizer

_NOT_OF_A_PROMPT = {*REPLY_KEYS.split(), *shapes.PAIR.replace("|", " ").split(), "label", "text"}
_OTHER_PROMPTS = {*shapes.QUESTION.split("|"), "instruction"}
_PROMPT_KEYS = {*_OTHER_PROMPTS, *shapes.PROMPT.split("|"), *shapes.MESSAGES.split("|"), "text"}


class Prompt(NamedTuple):
    ids: list[int]
    markers: int  # how many were kept as text
    hashes: tuple[bytes, ...]  # they keep held-out prompts out of training


def ids_of(value: Any, tok: Tokenizer, options: Options, system: str = "", shape: Shape | None = None) -> Prompt:
    """Return the prompt of a text, of messages, or of any row with or without its reply.

    `system` opens a chat that has none. `shape` is that of the row's source, if the row was trained or evaluated on.
    """
    job = _job_for(value, shape, tok, replace(options, train_on_inputs=False))
    if system and is_blank(job.row.get("system")) and shapes.uses_template(job.shape, tok, options):
        job.row["system"] = system
    _, _, function = shapes.SHAPES[job.shape.name]
    try:
        last = function(job)[-1]
    except Dropped as reason:
        raise BadRow(f"it has no prompt: {reason}") from None
    hashes = encoding.prompt_hashes(job, [last])
    if isinstance(last, Chat):
        last = Draft([Part(_generation_prompt(job, last))], bos=False)

    ids, reply = _split_at_last_reply(job, [last])
    if not ids and job.shape.name in ("tokenized", "segments"):  # ids that are all targets are all prompt
        ids = reply
    return Prompt(ids or [tok.eos_id], job.notes.count(chat.MARKERS_NOTE), hashes)  # an empty prompt starts a document


def reply_of(value: Any, tok: Tokenizer, options: Options, shape: Shape | None = None) -> list[int]:
    """Return the ids of the last reply that training would teach, if any. Of a pair, that is the chosen one."""
    options = replace(options, train_on_inputs=False)
    try:
        shape = shape or shapes.find_shape(value, options, "sft")
        shape = shape._replace(kind="sft") if shape.kind == "pairs" else shape
        job, drafts, _ = Drafter(shape, tok, options).draft(Row("", 0, value))
    except (BadRow, Dropped):
        return []
    if shape.kind == "text" or not drafts:
        return []
    prompt, reply = _split_at_last_reply(job, drafts)
    return reply if prompt else []


def _split_at_last_reply(job: Job, drafts: list[Draft]) -> tuple[list[int], list[int]]:
    """Return the ids before the last run of targets, and those of that run."""
    job.first = False  # so that the first token is a target too, where the prompt is empty
    known = encoding.tokenize([part for draft in drafts for part in draft.parts], job.tok)
    *_, (ids, weights, _) = encoding.to_sequences(job, drafts, known)
    context = np.flatnonzero(weights == 0)
    start = context[-1] + 1 if len(context) else 0
    return ids[:start].tolist(), ids[start:].tolist()


def _generation_prompt(job: Job, given: Chat) -> str:
    """Ask for the reply at the chat's `start`. Without one, ask for its next reply, or for its last one again."""
    template, messages, variables = chat.prepare(job, given.messages)
    stop = given.start or len(messages)
    while not given.start and stop and messages[stop - 1]["role"] == "assistant":
        stop -= 1
    context = messages[:stop]
    if not context:
        raise BadRow("a chat needs messages, with one to reply to")

    # Where the row has its reply, thinking is switched as training would switch it.
    has_reply = not is_empty(messages[stop : stop + 1])
    if has_reply:
        with suppress(BadRow):
            variables = variables | chat.find_turn(template, context, messages[stop], variables).switched
    template.require_whole(context, variables)
    template.require_documents(context, variables)
    if has_reply or context[-1]["role"] != "assistant":
        return template.render(context, variables)
    return _left_open(template.render(context, variables, prompt=False), context[-1]["content"])


def _left_open(whole: str, begun: str) -> str:
    """Cut a chat after its last message, which is the start of a reply that the model is to go on with."""
    for text in (begun, begun.strip()):  # some templates trim a message
        start = whole.rfind(text)
        if text.strip() and start >= 0:
            return whole[: start + len(text)]
    raise BadRow("its prompt ends with an assistant's message, which the chat template does not write as it is")


# Reading a row that may lack its reply


def _job_for(value: Any, shape: Shape | None, tok: Tokenizer, options: Options) -> Job:
    if not isinstance(value, str):
        if not shape or _is_text(shape):
            value, shape = _detect(value, options)
        shape = shape if shape.kind == "labelled" else shape._replace(kind="prompts")
        job = Drafter(shape, tok, options).job_for(Row("", 0, value))
        if not _is_text(shape):
            return job
        value = _text_before_reply(job)
    return Job({"prompt": value}, _shape_of_text(options), tok, options)


def _is_text(shape: Shape) -> bool:
    return shape.name in ("plain text", "your own template")


def _shape_of_text(options: Options) -> Shape:
    return Shape("prompt and reply", "prompts", chat=options.prompt_style == "chat")


def _detect(value: Any, options: Options) -> tuple[dict[str, Any], Shape]:
    """Return the row without its label or its list of right answers, and its shape if the reply is optional."""
    row: dict[str, Any] = {"messages": value} if isinstance(value, list) else lower_keys(value)
    row.pop("label", None)
    row |= {key: "" for key in REPLY_KEYS.split() if _is_several_answers(row.get(key))}
    try:
        return row, shapes.find_shape(row, options)
    except BadRow:
        if shapes.has_prompt(shapes.read_keys(row, shapes.renames(options))):
            return row, shapes.find_shape(row | {"completion": None}, options)
        _refuse_null_prompt(value, options)
        raise


def _refuse_null_prompt(value: Any, options: Options) -> None:
    """Name a prompt that is null. Reading drops such a key, so the advice to name the prompt's key would mislead."""
    mapped = {yours for known, yours in shapes.renames(options).items() if known in _PROMPT_KEYS}
    for key, item in value.items() if isinstance(value, dict) else ():
        if item is None and str(key).strip().lower() in _PROMPT_KEYS | mapped:
            raise BadRow(f"it has no prompt: '{key}' is null") from None


def _is_several_answers(value: object) -> bool:
    return isinstance(value, list) and not any(isinstance(item, dict) for item in value)


def _text_before_reply(job: Job) -> str:
    """Return a row's text up to what the model is to write."""
    reply_marker = with_newlines(job.options.response_template)
    prompt_marker = with_newlines(job.options.instruction_template)
    pattern = "{{text}}" if job.shape.name == "plain text" else with_newlines(job.options.data_formatter_template)

    # The model writes the first key that the row lacks, or else the last of several.
    fields = list(shapes.FIELD.finditer(pattern))
    unwritten = [found for found in fields if found[1].lower() not in job.row]
    if len(fields) > 1 and not reply_marker:
        unwritten.append(fields[-1])
    if unwritten:
        pattern = pattern[: unwritten[0].start()]
        pattern = pattern if reply_marker else pattern.rstrip(" ")  # tokenizers join a space to the word after it
    values = [as_text(job.row[key.lower()]) for key in shapes.FIELD.findall(pattern)]
    filling = iter(values if job.shape.name == "plain text" else shapes.keep_as_text(job, values))
    text = shapes.FIELD.sub(lambda _: next(filling), pattern)

    last_question = max(text.rfind(prompt_marker), 0) if prompt_marker else 0
    marker = text.find(reply_marker, last_question) if reply_marker else -1
    return text if marker < 0 else text[: marker + len(reply_marker)]


# Sources of prompts alone, whose replies the model is to write


def shape_of(value: Any, options: Options) -> Shape:
    """Return the shape of such a source. It ignores no key, since a reward may read any."""
    try:
        _, shape = _detect(_without_reply(value, options), options)
    except BadRow:
        _refuse_null_prompt(value, options)
        found = ", ".join(map(str, value))
        raise BadRow(f"none of the keys {found:.500} is known to be a prompt. Name it: --columns prompt=KEY") from None
    shape = _shape_of_text(options) if _is_text(shape) else shape
    return Shape(shape.name, "prompts", chat=shape.chat)


def has_no_reply(value: Any, options: Options) -> bool:
    """Return whether a row has a prompt, and nothing that could be trained on."""
    row = shapes.read_keys(value, shapes.renames(options))
    try:
        shape = shapes.find_shape(value, options, "sft")
    except BadRow:
        return shapes.has_prompt(row)
    if shape.name == "chat":
        messages = read_messages(first_of(row, shapes.MESSAGES.replace("|", " ")))
        return all(message["role"] != "assistant" for message in messages)
    return any(_is_several_answers(row.get(key)) for key in REPLY_KEYS.split())


def encode(rows: Iterable[Row], shape: Shape, tok: Tokenizer, options: Options) -> list[Result]:
    """Do as `encoding.encode` does, but make each row one sequence with no targets."""
    return [encoding.attempt(_encode_row, row, tok, options) for row in rows]


def _encode_row(row: Row, tok: Tokenizer, options: Options) -> Encoded:
    value = _without_reply(row.value, options)
    names = shapes.renames(options)
    columns = shapes.read_keys(value, names)
    texts = [columns[key] for key in _PROMPT_KEYS if key in columns]
    if texts and all(map(is_blank, texts)):
        raise Dropped("empty")
    _require_whole_prompt(row.value, Job(columns, _shape_of_text(options), tok, options), names)
    ids, markers, hashes = ids_of(value, tok, options)

    # A prompt that is cut would ask something else, so --overlong truncate drops it too.
    limit = options.max_seq_length
    if (limit and len(ids) >= limit) or not (row.first and row.last):
        if options.overlong == "error":
            raise BadRow(f"its prompt leaves no room for a reply within --max_seq_length {limit:,}; see --overlong")
        raise Dropped("too long")
    if len(ids) < options.min_length:
        raise Dropped("too short")
    sequence = Sequence(np.array(ids, np.uint32), np.zeros(len(ids), np.float32))
    return Encoded([sequence], (chat.MARKERS_NOTE,) if markers else (), hashes)


def _require_whole_prompt(value: Any, job: Job, names: dict[str, str]) -> None:
    """Refuse an `input` or the like that was set aside for the sake of `prompt`, unless that repeats it."""
    for key, item in shapes.read_keys(value, names).items():
        is_set_aside = key in _OTHER_PROMPTS and key not in job.row and key not in names.values()
        if is_set_aside and not is_blank(item) and not isinstance(item, list | dict):  # those are a reward's data
            unread_keys.check(job, key, item)


def _without_reply(value: Any, options: Options) -> Any:
    """Remove keys such as `answer`, which may hold anything. As in TRL, `prompt` is the prompt if it is there."""
    names = shapes.renames(options)
    known_keys = shapes.read_keys(value, names)
    if not isinstance(value, dict) or options.data_formatter_template or not shapes.has_prompt(known_keys):
        return value
    unwanted = _NOT_OF_A_PROMPT | _OTHER_PROMPTS if "prompt" in known_keys else _NOT_OF_A_PROMPT

    # With --columns prompt=text answer=gold, the row's `text` must stay, and its `gold` must go.
    mapped_to_replies = {yours for known, yours in names.items() if known in unwanted}
    unwanted = (unwanted - set(names.values())) | mapped_to_replies
    return {key: item for key, item in lower_keys(value).items() if key not in unwanted}
