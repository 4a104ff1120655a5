"""Decide whether a row may be trained without a known key that its shape does not read.

It may if the key only repeats what is read, as UltraFeedback's `prompt` and Alpaca's `text` do, or if it is a label or
a weight that says nothing against the row. Otherwise training would lose part of the row, so the row is refused.
"""

import math
from contextlib import suppress
from typing import Any

from support import BadRow
from support.rows import shapes
from support.rows.chat import WAY_OUT, Template, Variables
from support.rows.messages import (
    BODY_KEYS,
    KEYS,
    Message,
    as_list,
    as_text,
    first_of,
    has_role,
    is_blank,
    lower_keys,
    read_messages,
)
from support.rows.shapes import Dropped, Job

_KEYS_TRIED = 8  # of one row's messages, beside the known ones
_SHORT_REPLY = 20  # characters, which a question may end in by chance
_TRUE = "true t yes y good"
_FALSE = "false f no n bad wrong incorrect rejected undesirable negative neg thumbs_down unsafe"
_REPLY_KEYS = f"{shapes.REPLY}|{shapes.ANSWER}".split("|")


def check(job: Job, key: str, value: object) -> None:
    """Raise unless the row loses nothing without this key."""
    if key == "label":
        _check_label(job, value)
    elif key in shapes.ROW_WEIGHTS and not isinstance(value, list) and not str(value).startswith("["):
        _check_weight(job, key, value)
    elif not _is_dispensable(job, key) and not _is_copy(job, key, value):
        problem = f"it has '{key}', which rows of '{job.shape.name}' have no place for"
        ways = f"--columns {key}= ignores it. To use it, say which key is which, as in --columns prompt=KEY"
        raise BadRow(f"{problem}; {ways} completion=KEY context=KEY, or give --data_formatter_template")


def _as_number(value: object) -> float:
    """Return 1 for a word that approves, 0 for one that does not, and NaN for a word that does neither."""
    word = str(value).strip().lower()
    with suppress(ValueError):
        return float(word)
    return 1 if word in _TRUE.split() else 0 if word in _FALSE.split() else math.nan


def _check_weight(job: Job, key: str, weight: object) -> None:
    """Drop a row whose weight is 0, and refuse one whose weight would have to scale its loss."""
    number = _as_number(weight)
    if job.shape.kind == "prompts":  # a reward may read it
        return
    if number == 0 and job.first:  # a long document's earlier pieces cannot be taken back
        raise Dropped("weight 0")
    is_factor = key.endswith(("weight", "scale"))  # the others are flags, or measurements that share their names
    if number <= 0 or (is_factor and abs(number - 1) > 0):
        ways = f"Weight its messages instead, or give --columns {key}= to train on it in full"
        raise BadRow(f"its '{key}' is {weight!r:.60}, and a whole row cannot be weighted. {ways}")


def _check_label(job: Job, label: object) -> None:
    """Refuse a label such as 0 or "no", which may be a class or may mark a bad reply. Beside text it is a class."""
    has_template_reply = len(shapes.FIELD.findall(job.options.data_formatter_template)) > 1
    is_mere_text = job.shape.kind == "text" and not (job.shape.name == "your own template" and has_template_reply)
    if job.shape.kind == "prompts" or job.shape.name == "tokenized" or is_mere_text:
        return
    is_doubtful = _as_number(label) <= 0
    if _as_number(job.shape.sole_label) <= 0:  # it tells no rows apart, until one has another
        is_doubtful = str(label) != job.shape.sole_label
    if is_doubtful and not _reply_spells_the_label(job):
        ways = "If it is a class, --columns label= ignores it. If not, write true and false, or give --objective kto"
        raise BadRow(f"its 'label' is {label!r:.60}, which may be a class or may judge the reply. {ways}")


def _reply_spells_the_label(job: Job) -> bool:
    """Return whether --columns takes the reply from a key such as `label_text`."""
    names = shapes.renames(job.options)
    return any(names.get(key, "").startswith("label") for key in _REPLY_KEYS)


def check_false_reply(job: Job) -> None:
    """Refuse to drop a row whose reply is "no" or the like, since its false label may be only that answer again."""
    replies = _texts_in(first_of(job.row, "completion output messages"))
    if replies and _as_number(replies[-1].rstrip(".!")) == 0:
        ways = "--columns label= trains on every row, and --objective kto trains against those labelled false"
        raise BadRow(f"its reply is {replies[-1]!r}, so its false 'label' may be the answer and no judgement. {ways}")


def check_message_keys(
    job: Job, template: Template, messages: list[Message], variables: Variables, keys: set[str]
) -> None:
    """Refuse the messages' keys that hold content and that the template does not write. Others are only noted."""

    def render_without(left_out: str) -> str:
        kept = [{key: message[key] for key in message if key != left_out} for message in messages]
        return template.try_render(kept, variables, prompt=kept[-1]["role"] != "assistant")

    whole = render_without("")
    known = keys & {*KEYS, *BODY_KEYS}
    for key in [*sorted(known), *sorted(keys - known)[:_KEYS_TRIED]]:
        if render_without(key) != whole:
            continue
        if key in known and not all(is_blank(one.get(key)) or isinstance(one[key], bool) for one in messages):
            raise BadRow(f"the chat template would lose a message's '{key}'; remove it, or {WAY_OUT}")
        job.notes.append(f"ignored the message key '{key:.30}'")


def _is_dispensable(job: Job, key: str) -> bool:
    if job.shape.name == "tokenized":  # the ids were made from the other keys
        return True
    if job.shape.name == "plain text" and (job.options.response_template or shapes.renames(job.options).get("text")):
        return True  # the user has chosen the text
    if job.shape.kind == "prompts":  # a reward may read these
        return key in (*_REPLY_KEYS, *shapes.PAIR.replace("|", " ").split())

    # Beside a reply, `answer` is the reference that a reward compares with.
    ends_in_reply = "messages" not in job.row or _ends_in_reply(job.row["messages"])
    return key == "answer" and job.shape.name != "plain text" and ends_in_reply


def _ends_in_reply(chat: object) -> bool:
    return any(message["role"] == "assistant" for message in read_messages(chat)[-1:])


def _is_copy(job: Job, key: str, value: object) -> bool:
    """Return whether the value is a part of what is read, or is the whole row as some template wrote it."""
    own = _texts_in(value)
    read = "".join(_texts_in(list(job.row.values())))
    if job.shape.name == "plain text" and key in _REPLY_KEYS:  # "Is it yes or no" does not hold its reply
        reply = "".join(own)
        is_set_off = len(reply) > _SHORT_REPLY or not read.removesuffix(reply)[-1:].isalnum()
        return read.endswith(reply) and is_set_off
    if key in _REPLY_KEYS and "messages" in job.row and not _ends_in_reply(job.row["messages"]):
        return False
    if all(text in read for text in own):
        return True

    needs, _, _ = shapes.SHAPES[job.shape.name]
    needed = _texts_in([job.row.get(name) for name in shapes.spellings_in(needs, ())])
    if "instruction" in job.row:  # Alpaca's prompt is often written out with no reply
        landmarks = _texts_in(job.row["instruction"])
    else:
        landmarks = [needed[0], needed[-1]] if len(needed) > 1 else []
    return key in ("text", "prompt") and bool(landmarks) and all(text in "".join(own) for text in landmarks)


def _texts_in(value: Any) -> list[str]:
    """Return the texts at any depth of a value, without the case and white space that a copy may have changed."""
    if isinstance(value, str) and value.startswith(('[{"', "[{'")):  # a table's cell
        with suppress(BadRow):
            value = as_list(value, "a cell")
    if has_role(value):
        value = first_of(lower_keys(value), "content value text parts")
    if isinstance(value, dict):
        value = [item for name, item in value.items() if name != "type"]
    if isinstance(value, list):
        return [text for item in value for text in _texts_in(item)]
    text = "" if value is None else "".join(as_text(value).casefold().split())
    return [text] if text else []
