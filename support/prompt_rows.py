"""A row to the ids of its prompt, for sampling. The row takes the road that it takes in training, up to its reply."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from support import BadRow, detection, encoding, formats
from support.formats import FIELD
from support.job import Dropped
from support.messages import REPLY_KEYS
from support.options import EncodingOptions
from support.rows import Row
from support.tokenizer import Tokenizer
from support.values import as_text, is_blank, lower_keys


class Prompt(NamedTuple):
    ids: list[int]
    markers: int  # how many were kept as text


def ids_of(value: Any, tok: Tokenizer, options: EncodingOptions, system: str = "") -> Prompt:
    """`value` is text, messages, or any row, with or without its reply. `system` opens a chat that has none."""
    options = replace(options, train_on_inputs=False)
    row, options = _as_training_row(value, options)
    shape = detection.find_shape(row, options, takes_pairs=False)
    columns = detection.read_keys(row, detection.renames(options))
    has_system = not all(is_blank(columns.get(key)) for key in formats.SYSTEM.split("|"))
    if system and not has_system and formats.uses_template(shape, tok, options):
        row = row | {"system": system}
    try:
        job = encoding.Drafter(shape, tok, options).job_for(Row("", 0, row), is_prompt=True)
    except Dropped as reason:
        raise BadRow(f"it has no prompt: {reason}") from None

    draft = job.drafts[-1]
    job.first = False  # so that the first token is a target too, where the prompt is empty
    ids, weights, _ = encoding.to_sequence(job, draft, encoding.tokenize(draft.parts, tok))

    # The prompt is all that comes before the last stretch of targets. Ids that are all targets are all prompt.
    context = np.flatnonzero(weights == 0)
    if len(context):
        ids = ids[: context[-1] + 1]
    elif shape.name not in ("tokenized", "segments"):
        ids = ids[:0]
    return Prompt(ids.tolist() or [tok.eos_id], job.markers)  # an empty prompt starts a document


def _as_training_row(value: Any, options: EncodingOptions) -> tuple[dict[str, Any], EncodingOptions]:
    """With an empty reply where it has none, and with the options under which it is then to be read."""
    plain = replace(options, columns=(), dataset_text_field="text", data_formatter_template="", response_template="")
    if isinstance(value, str):
        return _row_of(value), plain

    row: dict[str, Any] = {"messages": value} if isinstance(value, list) else lower_keys(value)
    row.pop("label", None)
    for key in REPLY_KEYS.split():
        if isinstance(row.get(key), list) and not any(isinstance(item, dict) for item in row[key]):
            row[key] = ""  # several right answers
    try:
        shape = detection.find_shape(row, options)
    except BadRow as error:
        if not detection.has_a_prompt(row, options):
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
