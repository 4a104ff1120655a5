"""Sources of prompts alone, whose replies the model is to write: which keys of a row are asked, and which are left."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from typing import Any

import numpy as np

from extras.sampling import prompt_rows
from extras.sources import references, unread_keys
from support import BadRow
from support.options import Options
from support.rows import encoding, shapes
from support.rows.encoding import Encoded, Result, Sequence
from support.rows.messages import REPLY_KEYS, first_of, is_blank, lower_keys, read_messages
from support.rows.readers import Row
from support.rows.shapes import Dropped, Job, Shape
from support.rows.tokenizer import Tokenizer

# Only an episode or an environment knows what it will ask, so its rows may have any keys.
WHOLE_ROWS = Shape("rows for episodes, which are shown and counted as JSON", "prompts", chat=True)
_SHOWN = 200  # characters of such a row

_CHATS = shapes.MESSAGES.split("|")
_QUESTIONS = (*shapes.QUESTION.split("|"), "problem")
_PARTS = {*_QUESTIONS, "instruction"}  # beside a `prompt`, these are set aside
_REPLIES = {*REPLY_KEYS.split(), *shapes.PAIR.replace("|", " ").split()}


# A row's keys


def names_for(value: Any, options: Options) -> dict[str, str]:
    """Return what `shapes.renames` does, with the choice between a row's rival prompts added.

    A key that --columns names comes first, then `prompt` as in TRL, then a chat, and then a question.
    """
    names = prompt_rows.names_with_problem(value, options)
    if names.get("prompt") in _CHATS:  # its last reply is to be written anew, and not continued
        names |= {"messages": names["prompt"], "prompt": ""}

    row = shapes.read_keys(value, names)
    rivals = [key for key in ("prompt", *_CHATS) if key in row]
    named = [key for key, yours in shapes.renames(options).items() if yours and key in row]
    winners = [key for key in named if key in (*rivals, *_PARTS) and key != "input"]  # an input is only a part
    winners = winners or [key for key in rivals if not is_blank(row[key])][:1]
    return names | {key: "" for key in rivals if winners and key not in winners}


def _asked(row: dict[str, Any], options: Options) -> dict[str, Any]:
    """Remove keys such as `answer`, which may hold anything."""
    if options.data_formatter_template or not (shapes.has_prompt(row) or row.keys() & _CHATS):
        return row
    unwanted = {*_REPLIES, "label", "text", *(_PARTS if "prompt" in row else ())}
    return {key: item for key, item in row.items() if key not in unwanted}


def without_renames(options: Options) -> Options:
    """Return the options for a row whose keys have been renamed already."""
    return replace(options, columns=(), dataset_text_field="text")


# A source's shape


def has_no_reply(value: Any, options: Options) -> bool:
    """Return whether a row has a prompt, and nothing that could be trained on."""
    row = shapes.read_keys(value, prompt_rows.names_with_problem(value, options))
    try:
        shape = shapes.find_shape(value, options, "sft")
    except BadRow:
        return shapes.has_prompt(row)
    if shape.name == "chat":
        messages = read_messages(first_of(row, " ".join(_CHATS)))
        own = read_messages(row["prompt"]) if isinstance(row.get("prompt"), list) else []
        is_leftover = own != messages[: len(own)]  # its reply is to another prompt
        return is_leftover or all(message["role"] != "assistant" for message in messages)
    return any(prompt_rows.is_several_answers(row.get(key)) for key in REPLY_KEYS.split())


def shape_of(values: list[Any], options: Options) -> Shape:
    """Return the shape of the first row, with the columns of all these rows that no built-in reward reads."""
    if options.episode or options.environment_factory:
        return WHOLE_ROWS
    try:
        shape = _shape_of_row(values[0], options)
    except BadRow:
        prompt_rows.refuse_null_prompt(values[0], options)
        found = ", ".join(map(str, values[0]))
        raise BadRow(f"none of the keys {found:.500} is known to be a prompt. Name it: --columns prompt=KEY") from None
    shape = prompt_rows.shape_of_text(options) if prompt_rows.is_text(shape) else shape

    # What a function reads is known only once it is loaded.
    has_function = any(":" in reward or type(reward) is not str for reward in options.reward)
    unlike = {tuple(lower_keys(value)): value for value in values if isinstance(value, dict) and not has_function}
    ignored = dict.fromkeys(key for value in unlike.values() for key in unread_columns(value, options))
    return Shape(shape.name, "prompts", tuple(ignored), shape.chat)


def _shape_of_row(value: Any, options: Options) -> Shape:
    row = shapes.read_keys(value, names_for(value, options))
    return prompt_rows.detect(_asked(row, options), without_renames(options))[1]


def unread_columns(value: dict[str, Any], options: Options) -> list[str]:
    """Return the columns that are neither a part of the prompt nor the reference answer."""
    names = names_for(value, options)
    row = shapes.read_keys(value, names)
    reference, _ = references.find(value, row, options)
    used = {reference} if reference else set(_REPLIES)
    with suppress(BadRow):  # encoding will name it
        used |= _asked(row, options).keys() - {*_shape_of_row(value, options).ignored, "problem"}
    if shapes.has_label(row):
        used.add("label")

    columns = {column for key in used for column in shapes.columns_in(names.get(key) or key)}
    filled = lower_keys(value)
    return [str(key) for key in value if str(key).strip().lower() in filled.keys() - columns]


# Encoding


def encode(rows: Iterable[Row], shape: Shape, tok: Tokenizer, options: Options) -> list[Result]:
    """Do as `encoding.encode` does, but make each row one sequence with no targets."""
    encode_row = _encode_whole_row if shape == WHOLE_ROWS else _encode_row
    return [encoding.attempt(encode_row, row, tok, options) for row in rows]


def _encode_whole_row(row: Row, tok: Tokenizer, options: Options) -> Encoded:
    """Its tokens are never trained on. They show it in the report, and tell it from other rows."""
    shapes.read_keys(row.value, {})  # it refuses what is no row
    text = json.dumps(row.value, sort_keys=True, default=repr)
    if len(text) > _SHOWN:
        text = f"{text[:_SHOWN]} ... (checksum {sha256(text.encode()).hexdigest()[:16]})"
    ids = np.array(tok.encode(text), np.uint32)
    return Encoded([Sequence(ids, np.zeros(len(ids), np.float32))])


def prompt_of(value: Any, tok: Tokenizer, options: Options) -> prompt_rows.Prompt:
    row = shapes.read_keys(value, names_for(value, options))
    texts = [row[key] for key in prompt_rows.PROMPT_KEYS if key in row]
    if not texts:
        prompt_rows.refuse_null_prompt(value, options)
    elif all(map(is_blank, texts)):
        raise Dropped("empty")

    require_whole(row, tok, options, is_for_a_reward=lambda key: True)  # which keys they read is not known yet
    return prompt_rows.ids_of(_asked(row, options), tok, without_renames(options))


def require_whole(
    row: dict[str, Any], tok: Tokenizer, options: Options, is_for_a_reward: Callable[[str], bool]
) -> None:
    """Refuse a part of the prompt that is set aside, unless it is a copy, or a list or an object for a reward."""
    parts = _PARTS & row.keys()
    if not parts:
        return
    read = {key: item for key, item in _asked(row, options).items() if key in prompt_rows.PROMPT_KEYS - {"problem"}}
    job = Job(read, prompt_rows.shape_of_text(options), tok, options)
    for key in sorted(parts - read.keys()):
        if not is_blank(row[key]) and not (isinstance(row[key], list | dict) and is_for_a_reward(key)):
            unread_keys.check(job, key, row[key])


def _encode_row(row: Row, tok: Tokenizer, options: Options) -> Encoded:
    prompt = prompt_of(row.value, tok, options)

    # A prompt that is cut would ask something else, so --overlong truncate drops it too.
    limit = options.max_seq_length
    if (limit and len(prompt.ids) >= limit) or not (row.first and row.last):
        if options.overlong == "error":
            raise BadRow(f"its prompt leaves no room for a reply within --max_seq_length {limit:,}; see --overlong")
        raise Dropped("too long")
    if len(prompt.ids) < options.min_length:
        raise Dropped("too short")
    sequence = Sequence(np.array(prompt.ids, np.uint32), np.zeros(len(prompt.ids), np.float32))
    return Encoded([sequence], tuple(dict.fromkeys(prompt.notes)), prompt.hashes)
