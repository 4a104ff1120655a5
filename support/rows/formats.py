"""The shapes that a row may have, and which of its text is trained on in each.

A shape's function turns a row into drafts: lists of texts, each with a weight (see job.py). detection.py picks a
source's shape, and encoding.py makes tokens of the drafts. To add a shape, write its function and list it in SHAPES.
"""

import re
from collections.abc import Callable
from itertools import accumulate, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

from extras.sources import contents
from support import BadRow
from support.options import EncodingOptions
from support.rows.conversations import VARIABLES, conversation, is_empty
from support.rows.job import Draft, Dropped, Job, Part, Shape, join_texts
from support.rows.messages import Message, read_messages
from support.rows.tokenizer import Tokenizer
from support.rows.values import as_list, as_text, is_blank, lower_keys

ALPACA = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
FIELD = re.compile(r"\{\{\s*(.+?)\s*\}\}")  # a {{key}} of --data_formatter_template
IDENTICAL = "chosen and rejected are identical"
FLAGS = ("true", "false")
WORD = re.compile(r"[^\s\u3000-\u9fff\uff00-\uffef]*")  # Chinese and Japanese need no space to end one
NO_LABEL = -100  # how `transformers` labels a token that is not a target
MASKS = "completion_mask assistant_masks assistant_tokens_mask loss_mask"  # each is 1 at the targets

_LAST_SPEAKER = "\n\nAssistant:"  # in pairs that are whole transcripts


class Pair(NamedTuple):
    prompt: Any  # text or messages, as each reply is
    replies: list[Any]  # the chosen, then the rejected


def is_alpaca(shape_name: str) -> bool:
    return shape_name.startswith("Alpaca")


def uses_template(shape: Shape, tok: Tokenizer, options: EncodingOptions) -> bool:
    if shape.chat:
        return True
    return is_alpaca(shape.name) and options.prompt_style == "auto" and bool(tok.template)


# Plain text


def plain_text(job: Job) -> list[Draft]:
    """All of it is trained on; or with --response_template, what follows that marker."""
    if job.shape.name == "your own template":
        job.row["text"] = _filled_in(job, with_newlines(job.options.data_formatter_template))
    text = job.text("text")

    is_whole = job.first and job.last
    if is_whole and not text.replace(job.tok.eos_token, "").strip():
        raise Dropped("empty")
    if not job.options.response_template:
        return [join_texts(job, [(text, 1.0)], end=job.last, bos=job.first)]

    reply_marker = with_newlines(job.options.response_template)
    prompt_marker = with_newlines(job.options.instruction_template)
    if not is_whole:
        raise Dropped("too long")
    if reply_marker not in text:
        raise Dropped("no --response_template in it")
    return [join_texts(job, _split_at_markers(text, reply_marker, prompt_marker))]


def with_newlines(option: str) -> str:
    """A newline is hard to type in a shell, so \\n stands for one."""
    return option.replace("\\n", "\n")


def _filled_in(job: Job, pattern: str) -> str:
    for key in FIELD.findall(pattern):
        if key.lower() not in job.row:
            raise BadRow(f"--data_formatter_template needs '{key}', which is missing or null")
    return FIELD.sub(lambda found: job.text(found[1].lower()), pattern)


def _split_at_markers(text: str, reply_marker: str, prompt_marker: str) -> list[tuple[str, float]]:
    """Texts and their weights. A reply runs from the end of its marker to the next prompt marker, or to the end."""
    texts = []
    done = 0
    while (marker := text.find(reply_marker, done)) >= 0:
        start = marker + len(reply_marker)
        stop = text.find(prompt_marker, start) if prompt_marker else -1
        if stop < 0:
            stop = len(text)
        texts += [(text[done:start], 0.0), (text[start:stop], 1.0)]
        done = stop
    if done < len(text):
        texts.append((text[done:], 0.0))
    return texts


# A prompt and its reply


def supervised(job: Job) -> list[Draft]:
    """A chat, or a prompt and its reply. With a label, only the last reply counts, and a false one only under KTO."""
    if "label" not in job.row or read_label(job.row["label"]) or job.is_prompt:
        return _replies(job)
    if job.shape.kind != "labelled":
        raise Dropped("labelled false")
    return [draft._replace(side=1) for draft in _replies(job)]


def _replies(job: Job) -> list[Draft]:
    row = job.row
    if is_alpaca(job.shape.name):
        return completion(job, alpaca_prompt(job), row["output"])

    if "messages" in row:
        messages = read_messages(row["messages"], job.text("system"))
        start = _last_reply(messages) if "label" in row else 0
        return conversation(job, messages, start)

    if "prompt" in row:
        return completion(job, row["prompt"], row["completion"])
    return completion(job, _with_context(job, "input"), row["output"], spaced=True)


def _last_reply(messages: list[Message]) -> int:
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return max(replies, default=0)


def _with_context(job: Job, key: str) -> Any:
    """A question, after the passage that it is about."""
    if is_blank(job.row.get("context")):
        return job.row.get(key)
    job.notes.append("'context' put before the question")
    return "\n\n".join(filter(None, [job.text("context"), job.text(key)]))


def completion(job: Job, prompt: object, reply: object, spaced: bool = False) -> list[Draft]:
    """Each of the two is text or messages. `spaced` puts a space between texts that would run together."""
    history = _history(job)
    if uses_template(job.shape, job.tok, job.options):
        context = as_messages(job, prompt, "user")
        has_system = bool(context) and context[0]["role"] == "system"
        opening = 1 if has_system else 0
        context[opening:opening] = read_messages(history)
        messages = context + as_messages(job, reply, "assistant")

        # As in LLaMA-Factory, the replies of a history are trained too, unless the row judges only its last reply.
        trains_history = history and "label" not in job.row and "chosen" not in job.row and not job.is_prompt
        return conversation(job, messages, start=0 if trains_history else len(context))

    if history:
        raise BadRow("it has a history, which only a chat can hold; give --prompt_style chat")
    prompt = _raw_text(prompt)
    reply = _raw_text(reply)
    system = job.text("system")
    if system.strip() and system.strip() not in prompt:
        prompt = f"{system}\n\n{prompt}"
        job.notes.append("'system' put before the raw prompt")
    if not reply.strip():
        job.notes.append("empty reply")
    if spaced and _run_together(prompt, reply):
        reply = " " + reply
    return [join_texts(job, [(prompt, 0.0), (reply, 1.0)])]


def _history(job: Job) -> list[Any]:
    """Some tools write a pair of empty texts where there is none."""
    given = as_list(job.row.get("history", []), "history")
    return [item for item in given if not (isinstance(item, list) and all(map(is_blank, item)))]


def as_messages(job: Job, value: object, role: str) -> list[Message]:
    """Messages, from messages or from one speaker's content."""
    if isinstance(value, dict) and "messages" in value:  # OpenAI's preference rows
        job.row.setdefault("tools", value.get("tools"))
        value = value["messages"]
    if not isinstance(value, list | dict) or contents.are_parts(value):
        value = [{"role": role, "content": value}]
    elif role == "assistant" and not all(map(_has_a_speaker, as_list(value, "a reply"))):
        raise BadRow(f"a reply should be text or messages, not {value!r:.60}; to train on JSON, write it as a string")
    system = job.text("system") if role == "user" else ""
    return read_messages(value, system)


def _has_a_speaker(item: object) -> bool:
    return isinstance(item, dict) and not lower_keys(item).keys().isdisjoint(["role", "from", "type"])


def _raw_text(value: object) -> str:
    if not isinstance(value, list | dict):
        return as_text(value)
    if not contents.are_parts(value):
        raise BadRow("its prompt and reply should be text, as in the first row; or give --prompt_style chat")
    return contents.only_text(value, "a raw prompt or reply")


def _run_together(before: str, after: str) -> bool:
    return bool(before[-1:].strip() and after[:1].strip())


def alpaca_prompt(job: Job) -> str:
    system = job.text("system")
    instruction = job.text("instruction")
    given = job.text("input")
    if not instruction:  # some rows of a source may have only an input
        instruction = given
        given = ""
    has_input = bool(given.strip())
    if uses_template(job.shape, job.tok, job.options):
        return f"{instruction}\n\n{given}" if has_input else instruction

    sections = [system] if system else []
    sections.append(ALPACA.format(", paired with an input that provides further context" if has_input else ""))
    sections.append(f"### Instruction:\n{instruction}")
    if has_input:
        sections.append(f"### Input:\n{given}")
    sections.append("### Response:\n")
    return "\n\n".join(sections)


def read_label(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in (*FLAGS, "0", "1"):
        raise BadRow(f"a label should be true or false, not {value!r:.60}")
    return word in ("true", "1")


def has_label(row: dict[str, Any]) -> bool:
    """A label of 0 or 1 does not count here, since it may well be a class."""
    return str(row.get("label")).strip().lower() in FLAGS


# Preference pairs


def preference(job: Job) -> list[Draft]:
    """Drafts of both replies; or of the chosen one alone, where the objective takes no pairs."""
    row = job.row
    if is_alpaca(job.shape.name):
        given_prompt = alpaca_prompt(job)
    elif "prompt" in row:
        given_prompt = row["prompt"]
    else:
        given_prompt = _with_context(job, "question")
    prompt, (chosen, rejected) = split_pair(job, given_prompt)

    takes_both = job.shape.kind == "pairs"
    if chosen == rejected and (takes_both or not chosen):
        raise Dropped(IDENTICAL)
    replies = [chosen, rejected] if takes_both else [chosen]
    if any(map(is_empty, replies)):
        raise Dropped("an empty reply")
    if given_prompt is None and not prompt:
        raise BadRow("it has no prompt, and chosen and rejected have no common start; --columns prompt=KEY names one")

    spaced = "question" in row and "prompt" not in row
    drafts = []
    for side, reply in enumerate(replies):
        for draft in completion(job, prompt, reply, spaced):
            drafts.append(draft._replace(side=side))
    return drafts


def split_pair(job: Job, prompt: object) -> Pair:
    """What both replies start with is prompt too, unless they are strings and the row gives a prompt."""
    if job.shape.chat:
        return _split_chats(job, prompt)

    replies = [job.text("chosen"), job.text("rejected")]
    if prompt is not None:
        return Pair(prompt, replies)

    common = _common_words(replies)
    # With only the chosen reply trained, the words that both replies open with are worth learning too.
    if job.shape.kind != "pairs" and _LAST_SPEAKER in common:
        common = common[: common.rindex(_LAST_SPEAKER) + len(_LAST_SPEAKER)]
    common = common.rstrip(" ")  # tokenizers join a space to the word after it
    return Pair(common, [reply.removeprefix(common) for reply in replies])


def _common_words(texts: list[str]) -> str:
    """Their common start, less the last word if they part inside it."""
    common = commonprefix(texts)
    next_characters = [text.removeprefix(common)[:1] for text in texts]
    if not "".join(next_characters).strip():
        return common
    last_word_backwards = WORD.findall(common[::-1])[0]
    return common[: len(common) - len(last_word_backwards)]


def _split_chats(job: Job, prompt: object) -> Pair:
    context = as_messages(job, prompt or [], "user")
    chosen = as_messages(job, job.row["chosen"], "assistant")
    rejected = as_messages(job, job.row["rejected"], "assistant")

    common = []
    for message, other in zip(chosen, rejected):
        if message != other:
            break
        common.append(message)
    if common and common[0]["role"] != "assistant":  # whole chats, which may repeat the prompt
        context = [message for message in context if message not in chosen]

    replies = [chosen[len(common) :], rejected[len(common) :]]
    if any(reply and reply[0]["role"] != "assistant" for reply in replies):
        raise BadRow("chosen and rejected should part at an assistant's message")
    return Pair(context + common, replies)


# Rows that mark their own targets


def segments(job: Job) -> list[Draft]:
    given = as_list(job.row["segments"], "segments")
    found = [lower_keys(segment, "a segment") for segment in given]
    if not all(isinstance(segment.get("text"), str) for segment in found):
        raise BadRow("each segment needs a text and a label")

    texts = []
    for segment in found:
        weight = 1.0 if read_label(segment.get("label")) else 0.0
        texts.append((segment["text"], weight))

    trained = [text for text, weight in texts if weight != 0]
    if not any(job.tok.eos_token in text for text in trained):
        job.notes.append("no end token among its targets")
    return [join_texts(job, texts, end=False)]


def tokenized(job: Job) -> list[Draft]:
    ids = _whole_numbers(job, "input_ids")
    labels = _whole_numbers(job, "labels") if "labels" in job.row else ids
    if any(label not in (token, NO_LABEL) for token, label in _unpadded(job, list(zip(ids, labels)))):
        raise BadRow("each label should be its own input id or -100; labels must not be shifted")

    weights = [0.0 if label == NO_LABEL else 1.0 for label in labels]
    for key in MASKS.split():
        if key in job.row:
            weights = [weight if is_on else 0.0 for weight, is_on in zip(weights, _mask(job, key))]

    ids = _unpadded(job, ids)
    weights = _unpadded(job, weights)
    for token in ids:
        if not 0 <= token < job.tok.size:
            raise BadRow(f"id {token} is outside the vocabulary of {job.tok.size:,}; is it from another tokenizer?")
    edges = [*_document_starts(job), len(ids)]
    documents = [Part(ids[start:stop], weights[start:stop]) for start, stop in pairwise(edges)]
    return [Draft([document], bos=False) for document in documents]


def _whole_numbers(job: Job, key: str) -> list[int]:
    """One for each id. A table of floats has 1.0 for 1."""
    values = job.row[key] = as_list(job.row[key], key)
    if not set(map(type, values)) <= {int, bool}:
        if not all(isinstance(value, int | float) and value % 1 == 0 for value in values):
            raise BadRow(f"{key} should be a list of whole numbers")
        values = list(map(int, values))
    if key != "seq_lengths" and len(values) != len(job.row["input_ids"]):
        raise BadRow(f"input_ids and {key} should be of one length")
    return values


def _mask(job: Job, key: str) -> list[int]:
    values = _whole_numbers(job, key)
    if not set(values) <= {0, 1}:
        raise BadRow(f"{key} should have only 0 and 1")
    return values


def _unpadded(job: Job, values: list[Any]) -> list[Any]:
    if "attention_mask" not in job.row:
        return values
    return [value for value, is_real in zip(values, _whole_numbers(job, "attention_mask")) if is_real]


def _document_starts(job: Job) -> list[int]:
    """A row that was packed already says where its documents start, and they must not see each other."""
    if "seq_lengths" in job.row:
        lengths = _whole_numbers(job, "seq_lengths")
        if sum(lengths) != len(_unpadded(job, job.row["input_ids"])) or min(lengths, default=0) < 1:
            raise BadRow("seq_lengths should be above 0, and add up to the count of ids")
        return [0, *accumulate(lengths[:-1])]
    if "position_ids" in job.row:
        positions = _unpadded(job, _whole_numbers(job, "position_ids"))
        return [0] + [index for index, position in enumerate(positions) if index and position == 0]
    return [0]


class Rule(NamedTuple):
    """Keys are separated by spaces. In "a|b", a row may spell the key either way, and the function finds it as a."""

    needs: str
    may_have: str
    function: Callable[[Job], list[Draft]]


def _sides(name: str) -> str:
    return "|".join(
        f"{name}_{what}" for what in ("messages", "conversation", "conversations", "response", "completion")
    )


MESSAGES = "messages|conversations|conversation"
PROMPT = "prompt|context"
REPLY = "completion|response|target"
QUESTION = "input|question|query"
ANSWER = "output|answer"
PAIR = f"chosen|preferred_output|{_sides('chosen')} rejected|non_preferred_output|{_sides('rejected')}"
SYSTEM = "system|system_prompt|instructions"
OF_A_CHAT = f"{SYSTEM} tools|functions|toolconfig {VARIABLES}"
OF_A_PROMPT = f"history {OF_A_CHAT}"

# The first that fits wins.
SHAPES = {
    "tokenized": Rule("input_ids", f"labels attention_mask {MASKS} seq_lengths position_ids", tokenized),
    "Alpaca preference": Rule(f"instruction {PAIR}", f"input|context {OF_A_PROMPT}", preference),
    "preference": Rule(PAIR, f"prompt|{MESSAGES} question|input|query context {OF_A_PROMPT}", preference),
    "labelled": Rule(f"{PROMPT} {REPLY} label", OF_A_PROMPT, supervised),
    "labelled chat": Rule(f"{MESSAGES} label", OF_A_CHAT, supervised),
    "segments": Rule("segments", "", segments),
    "chat": Rule(MESSAGES, OF_A_CHAT, supervised),
    "Alpaca": Rule("instruction output|response", f"input|context|question|query {OF_A_PROMPT}", supervised),
    "prompt and reply": Rule(f"{PROMPT} {REPLY}", OF_A_PROMPT, supervised),
    "Alpaca with an answer": Rule(f"instruction {ANSWER}|{REPLY}", f"{QUESTION}|context {OF_A_PROMPT}", supervised),
    "input and output": Rule(f"{QUESTION} {ANSWER}|{REPLY}", f"context {OF_A_PROMPT}", supervised),
    "prompt and answer": Rule(f"input|{PROMPT} {ANSWER}", OF_A_PROMPT, supervised),
    "plain text": Rule("text", "", plain_text),
    "your own template": Rule("", "", plain_text),
}
AS_WRITTEN = dict(SHAPES)
