"""Read preference pairs: a prompt with two replies, or two whole chats or transcripts that start alike."""

import re
from os.path import commonprefix
from typing import Any

from support import BadRow
from support.rows import shapes
from support.rows.messages import is_empty
from support.rows.shapes import EMPTY, IDENTICAL, Chat, Draft, Dropped, Job

_WORD = re.compile(r"[^\s\u3000-\u9fff\uff00-\uffef]*")  # Chinese and Japanese need no space to end one
_LAST_SPEAKER = "\n\nAssistant:"  # in pairs that are whole transcripts


def drafts(job: Job) -> list[Draft | Chat]:
    """Train on both replies, or on the chosen one alone if the objective takes no pairs."""
    if shapes.is_alpaca(job.shape):
        given = shapes.alpaca_prompt(job)
    else:
        given = job.row["prompt"] if "prompt" in job.row else shapes.with_context(job, "question")
    if job.shape.chat:
        prompt, replies = _split_chats(job, given)
    elif given is None:
        prompt, replies = _split_texts(job)
    else:
        prompt, replies = given, [job.text("chosen"), job.text("rejected")]

    takes_both = job.shape.kind == "pairs"
    if replies[0] == replies[1] and (takes_both or not replies[0]):
        raise Dropped(IDENTICAL)
    replies = replies if takes_both else replies[:1]
    if any(map(is_empty, replies)):
        raise Dropped(EMPTY)
    if given is None and not prompt:
        raise BadRow("it has no prompt, and chosen and rejected have no common start; --columns prompt=KEY names one")

    spaced = "question" in job.row and "prompt" not in job.row
    found = []
    for side, reply in enumerate(replies):
        found += [draft._replace(side=side) for draft in shapes.completion(job, prompt, reply, spaced)]
    return found


def _split_texts(job: Job) -> tuple[str, list[str]]:
    """Return the words that both sides of a pair start with, which are its prompt, and the two replies."""
    replies = [job.text("chosen"), job.text("rejected")]
    common = commonprefix(replies)
    if any(reply.removeprefix(common)[:1].strip() for reply in replies):  # they may part inside a word
        common = common.removesuffix(_WORD.findall(common[::-1])[0][::-1])
    if _LAST_SPEAKER in common:
        job.asked = common[: common.rindex(_LAST_SPEAKER) + len(_LAST_SPEAKER)]
        # With only the chosen reply trained, the words that both replies open with are worth learning too.
        common = common if job.shape.kind == "pairs" else job.asked
    common = common.rstrip(" ")  # tokenizers join a space to the word after it
    return common, [reply.removeprefix(common) for reply in replies]


def _split_chats(job: Job, prompt: object) -> tuple[Any, list[Any]]:
    """Return the prompt and both replies. The messages that both start with are part of the prompt."""
    context = shapes.as_messages(job, prompt or [], "user")
    chosen = shapes.as_messages(job, job.row["chosen"], "assistant")
    rejected = shapes.as_messages(job, job.row["rejected"], "assistant")

    common = 0
    while common < min(len(chosen), len(rejected)) and chosen[common] == rejected[common]:
        common += 1
    if common and chosen[0]["role"] != "assistant":  # they are whole chats, which may repeat the prompt
        context = [message for message in context if message not in chosen]

    replies = [chosen[common:], rejected[common:]]
    if any(reply and reply[0]["role"] != "assistant" for reply in replies):
        raise BadRow("chosen and rejected should part at an assistant's message")
    return context + chosen[:common], replies
