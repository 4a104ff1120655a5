"""Turn a row into the ids of its prompt, for sampling. The row is read by the same code as in training."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from extras.sources import prompts
from extras.sources.marked_rows import with_newlines
from support import BadRow
from support.options import Options
from support.rows import chat, encoding, shapes
from support.rows.encoding import Drafter
from support.rows.messages import REPLY_KEYS, Message, as_text, is_blank, is_empty, lower_keys
from support.rows.readers import Row
from support.rows.shapes import Chat, Draft, Dropped, Job, Part, Shape
from support.rows.tokenizer import Tokenizer

PROMPT_KEYS = {*f"{shapes.PROMPT}|{shapes.MESSAGES}|{shapes.QUESTION}".split("|"), "instruction", "problem", "text"}


class Prompt(NamedTuple):
    ids: list[int]
    notes: list[str]  # for the report
    hashes: tuple[bytes, ...]  # they keep held-out prompts out of training
    messages: list[Message]  # none unless it went through the chat template
    variables: chat.Variables  # the row's own, for that template


def ids_of(value: Any, tok: Tokenizer, options: Options, system: str = "", shape: Shape | None = None) -> Prompt:
    """Return the prompt of a text, of messages, or of any row with or without its reply.

    `system` opens a chat that has none. `shape` is that of the row's source, if the row was trained or evaluated on.
    """
    options = replace(options, train_on_inputs=False, system_prompt="" if system else options.system_prompt)
    job = _job_for(value, shape, tok, options)
    if system and is_blank(job.row.get("system")) and shapes.uses_template(job.shape, tok, options):
        job.row["system"] = system
    _, _, function = shapes.SHAPES[job.shape.name]
    try:
        last = function(job)[-1]
    except Dropped as reason:
        raise BadRow(f"it has no prompt: {reason}") from None
    hashes = encoding.prompt_hashes(job, [last])
    messages = []
    variables: chat.Variables = {}
    if isinstance(last, Chat):
        messages = last.messages[: _place_of_reply(last)]
        template, escaped, variables = chat.prepare(job, last.messages)
        last = Draft([Part(_generation_prompt(template, escaped, len(messages), variables))], bos=False)

    ids, reply = _split_at_last_reply(job, [last])
    if not ids and job.shape.name in ("tokenized", "segments"):  # ids that are all targets are all prompt
        ids = reply
    return Prompt(ids or [tok.eos_id], job.notes, hashes, messages, variables)  # an empty prompt starts a document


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


def _place_of_reply(given: Chat) -> int:
    """Ask for the reply at the chat's `start`. Without one, ask for its next reply, or for its last one again."""
    stop = given.start or len(given.messages)
    while not given.start and stop and given.messages[stop - 1]["role"] == "assistant":
        stop -= 1
    return stop


def _generation_prompt(template: chat.Template, messages: list[Message], stop: int, variables: chat.Variables) -> str:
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
        if not shape or is_text(shape):
            value, shape = detect(value, options)
        shape = shape if shape.kind == "labelled" else shape._replace(kind="prompts")
        is_raw = is_text(shape)  # --system_prompt is added below
        job = Drafter(shape, tok, replace(options, system_prompt="") if is_raw else options).job_for(Row("", 0, value))
        if not is_raw:
            return job
        value = _text_before_reply(job)
    job = Job({"prompt": value}, shape_of_text(options), tok, options)
    prompts.complete(job)
    return job


def names_with_problem(value: Any, options: Options) -> dict[str, str]:
    """Return what `shapes.renames` does. Sets of exercises call the question `problem`, and have no other prompt."""
    names = shapes.renames(options)
    row = shapes.read_keys(value, names)
    others = PROMPT_KEYS - {"problem", "context", "instruction", "text"}
    if "problem" in row and not row.keys() & others and not options.data_formatter_template:
        names["question"] = names.pop("problem", "problem")
    return names


def is_text(shape: Shape) -> bool:
    return shape.name in ("plain text", "your own template")


def shape_of_text(options: Options) -> Shape:
    return Shape("prompt and reply", "prompts", chat=options.prompt_style == "chat")


def detect(value: Any, options: Options) -> tuple[dict[str, Any], Shape]:
    """Return the row without its label or its list of right answers, and its shape if the reply is optional."""
    row: dict[str, Any] = {"messages": value} if isinstance(value, list) else lower_keys(value)
    names = names_with_problem(row, options)
    if names != shapes.renames(options):
        row["question"] = shapes.read_keys(row, names)["question"]
    if "label" not in names.values():
        row.pop("label", None)
    row |= {key: "" for key in REPLY_KEYS.split() if is_several_answers(row.get(key))}
    try:
        return row, shapes.find_shape(row, options)
    except BadRow:
        if shapes.has_prompt(shapes.read_keys(row, shapes.renames(options))):
            return row, shapes.find_shape(row | {"completion": None}, options)
        refuse_null_prompt(value, options)
        raise


def refuse_null_prompt(value: Any, options: Options) -> None:
    """Name a prompt that is null. Reading drops such a key, so the advice to name the prompt's key would mislead."""
    mapped = {yours for known, yours in shapes.renames(options).items() if known in PROMPT_KEYS}
    for key, item in value.items() if isinstance(value, dict) else ():
        if item is None and str(key).strip().lower() in PROMPT_KEYS | mapped:
            raise BadRow(f"it has no prompt: '{key}' is null") from None


def is_several_answers(value: object) -> bool:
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
