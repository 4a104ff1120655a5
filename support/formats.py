"""The shapes that a row may have, and which of its text is trained on in each.

A shape's function turns a row into drafts: lists of texts, each with a weight. detection.py picks a source's shape, and
encoding.py makes tokens of the drafts. To add a shape, write its function and list it in SHAPES, at the end.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple

from support import BadRow, _released_names, chat
from support.messages import USUAL, Message, as_list, lower_keys, read_messages, read_tools
from support.options import EncodingOptions
from support.tokenizer import Tokenizer

if not TYPE_CHECKING:
    __getattr__ = _released_names(__name__)

ALPACA = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
FIELD = re.compile(r"\{\{\s*(.+?)\s*\}\}")  # a {{key}} of --data_formatter_template
IDENTICAL = "chosen and rejected are identical"
FLAGS = ("true", "false")
WORD = re.compile(r"[^\s\u3000-\u9fff\uff00-\uffef]*")  # Chinese and Japanese need no space to end one
NO_LABEL = -100  # how `transformers` labels a token that is not a target

_MAX_WEIGHT = 1e30  # well within float32
_LONG_TOKEN = 8  # characters. A text with no more than this for each token of the limit is not worth measuring
_LAST_SPEAKER = "\n\nAssistant:"  # in pairs that are whole transcripts


class Shape(NamedTuple):
    """What a source's first row has shown about all of its rows."""

    name: str  # its key in SHAPES
    kind: str  # "text" is cut in blocks, "sft" makes an example of each row, and "pairs" one with two sides
    ignored: tuple[str, ...] = ()  # the keys that it does not read
    chat: bool = False  # its rows go through the chat template
    mapped: tuple[str, ...] = ()  # the keys that --columns names and that it has


class Part(NamedTuple):
    text: str | list[int]  # or ids, which need no tokenizer
    weight: float | list[float] = 0.0  # or one for each id. A token is a target unless this is 0
    joined: bool = False  # it continues other text, so the tokenizer must not put a space before it
    skip: int = 0  # leading ids that are there only as context


class Draft(NamedTuple):
    """A sequence that is yet to be tokenized."""

    parts: list[Part]
    bos: bool = True  # start with the tokenizer's BOS; a template writes its own
    side: int = 0  # 1 for a pair's rejected reply


class Pair(NamedTuple):
    prompt: Any  # text or messages, as each reply is
    replies: list[Any]  # the chosen, then the rejected


class Dropped(Exception):
    """A sound row with nothing to train on. The message is the reason under which it is counted."""


@dataclass
class Job:
    """One row on its way through `encoding.encode`."""

    row: dict[str, Any]  # under the first of the names that SHAPES gives each key
    shape: Shape
    tok: Tokenizer
    options: EncodingOptions
    first: bool = True  # false in the later pieces of a long document
    last: bool = True  # false in its earlier pieces
    notes: list[str] = field(default_factory=list)  # the report counts the rows that have each
    drafts: list[Draft] = field(default_factory=list)

    def text(self, key: str) -> str:
        value = self.row.get(key, "")
        if not isinstance(value, str | int | float):
            raise BadRow(f"'{key}' should be text, not {value!r:.60}")
        return str(value)


def is_alpaca(shape_name: str) -> bool:
    return shape_name.startswith("Alpaca")


def uses_template(shape: Shape, tok: Tokenizer, options: EncodingOptions) -> bool:
    if shape.chat:
        return True
    return is_alpaca(shape.name) and options.prompt_style == "auto" and bool(tok.template)


def join_texts(job: Job, texts: Iterable[tuple[str, float]], end: bool = True, bos: bool = True) -> Draft:
    """Texts and their weights, one after another; then one end token, with the last text's weight."""
    parts = []
    has_begun = not bos
    for text, weight in texts:
        parts.append(Part(text, weight, has_begun))
        if text:
            has_begun = True
    if not end:
        return Draft(parts, bos)

    # The last text may spell the end token itself, which must not make two.
    trimmed = text.rstrip()
    if trimmed.endswith(job.tok.eos_token):
        parts[-1] = parts[-1]._replace(text=trimmed.removesuffix(job.tok.eos_token))
    parts.append(Part([job.tok.eos_id], weight))
    return Draft(parts, bos)


# Plain text


def plain_text(job: Job) -> list[Draft]:
    """All of it is trained on; or with --response_template, what follows that marker."""
    if job.shape.name == "your own template":
        job.row["text"] = _filled_in(job, _with_newlines(job.options.data_formatter_template))
    text = job.text("text")

    is_whole = job.first and job.last
    if is_whole and not text.replace(job.tok.eos_token, "").strip():
        raise Dropped("empty")
    if not job.options.response_template:
        return [join_texts(job, [(text, 1.0)], end=job.last, bos=job.first)]

    reply_marker = _with_newlines(job.options.response_template)
    prompt_marker = _with_newlines(job.options.instruction_template)
    if not is_whole:
        raise Dropped("too long")
    if reply_marker not in text:
        raise Dropped("no --response_template in it")
    return [join_texts(job, _split_at_markers(text, reply_marker, prompt_marker))]


def _with_newlines(option: str) -> str:
    """A newline is hard to type in a shell, so \\n stands for one."""
    return option.replace("\\n", "\n")


def _filled_in(job: Job, pattern: str) -> str:
    for key in FIELD.findall(pattern):
        if key.lower() not in job.row:
            raise BadRow(f"--data_formatter_template needs '{key}', which is missing or null")
    return FIELD.sub(lambda found: job.text(found[1].lower()), pattern)


def _split_at_markers(text: str, reply_marker: str, prompt_marker: str) -> list[tuple[str, float]]:
    """Texts and their weights. A reply runs from the end of its marker to the next prompt marker, or to the end."""
    reply_end = r"\Z"
    if prompt_marker:
        reply_end = rf"(?={re.escape(prompt_marker)})|\Z"
    exchange = rf"(.*?{re.escape(reply_marker)})(.*?)(?:{reply_end})"

    texts = []
    done = 0
    for prompt, reply in re.findall(exchange, text, re.DOTALL):
        texts += [(prompt, 0.0), (reply, 1.0)]
        done += len(prompt) + len(reply)
    if done < len(text):
        texts.append((text[done:], 0.0))
    return texts


# Chats


def conversation(job: Job, messages: list[Message], start: int = 0) -> list[Draft]:
    """A draft for each assistant turn from `start` on. `encoding.add_turn` joins those that continue one another."""
    template = chat.template(job.tok)
    tools = read_tools(job.row.get("tools"))
    messages, tools, markers = template.escaped(messages, tools)
    if markers:
        job.notes.append("markers kept as text")

    drafts = []
    for index, message in enumerate(messages):
        role = message["role"]
        weight = _weight_of(message)
        if role not in USUAL:
            job.notes.append(f"unknown role '{role:.20}', kept as context")
        if role != "assistant" or index < start or weight == 0:
            continue
        if index == 0:
            job.notes.append("an opening reply, with no prompt, kept as context")
            continue
        if is_empty([message]):
            job.notes.append("empty reply")

        prompt, reply = template.turn(messages[:index], tools, message)
        parts = _prompt_parts(prompt, template)
        parts.append(Part(reply, weight, joined=True))
        parts.append(Part([template.end_id], weight))
        drafts.append(Draft(parts, bos=False))
        if _is_far_too_long(job, prompt):
            break  # this turn cannot fit, so the later ones need not be rendered

    if messages and messages[-1]["role"] != "assistant":
        job.notes.append("messages after the last reply left out")
    return drafts


def _weight_of(message: Message) -> float:
    weight = message.get("weight", 1.0)
    if not isinstance(weight, int | float) or not 0 <= weight < _MAX_WEIGHT:
        raise BadRow(f"a message's weight should be a number, 0 or more, not {weight!r:.60}")
    return weight


def _prompt_parts(prompt: str, template: chat.Template) -> list[Part]:
    """Cut at the ends of turns, so that a turn is tokenized once however many prompts of the batch hold it."""
    end = template.end
    if not template.splits or end not in prompt:
        return [Part(prompt)]

    # A tokenizer treats the start of a text specially. So each later piece is encoded after the end token, as it is
    # in the whole prompt, and that token's id is then skipped: the piece before has it.
    first, *middle, last = prompt.split(end)
    parts = [Part(first + end)]
    for piece in middle:
        parts.append(Part(end + piece + end, skip=1))
    parts.append(Part(end + last, skip=1))
    return parts


def _is_far_too_long(job: Job, prompt: str) -> bool:
    limit = job.options.max_seq_length
    if not limit or len(prompt) <= _LONG_TOKEN * limit:
        return False
    return len(job.tok.encode(prompt)) > limit


def as_messages(job: Job, value: object, role: str) -> list[Message]:
    """Messages, from messages or from one speaker's text."""
    if isinstance(value, dict) and "messages" in value:  # OpenAI's preference rows
        job.row.setdefault("tools", value.get("tools"))
        value = value["messages"]
    if not isinstance(value, list | dict):
        value = [{"role": role, "content": value}]
    system = job.text("system") if role == "user" else ""
    return read_messages(value, system)


def is_empty(reply: str | list[Message]) -> bool:
    if isinstance(reply, str):
        return not reply.strip()
    return not any(message["content"].strip() or "tool_calls" in message for message in reply)


# A prompt and its reply


def supervised(job: Job) -> list[Draft]:
    """A chat, or a prompt and its reply. With a label, only the last reply counts, and only if the label is true."""
    row = job.row
    if "label" in row and not read_label(row["label"]):
        raise Dropped("labelled false")
    if "instruction" in row:
        return completion(job, alpaca_prompt(job), job.text("output"))

    if "messages" in row:
        messages = read_messages(row["messages"], job.text("system"))
        start = _last_reply(messages) if "label" in row else 0
        return conversation(job, messages, start)

    spaced = "input" in row
    if "prompt" in row:
        return completion(job, row["prompt"], row["completion"], spaced)
    return completion(job, row["input"], row["output"], spaced)


def _last_reply(messages: list[Message]) -> int:
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return max(replies, default=0)


def completion(job: Job, prompt: object, reply: object, spaced: bool = False) -> list[Draft]:
    """Each of the two is text or messages. `spaced` puts a space between texts that would run together."""
    if uses_template(job.shape, job.tok, job.options):
        context = as_messages(job, prompt, "user")
        messages = context + as_messages(job, reply, "assistant")
        return conversation(job, messages, start=len(context))

    if isinstance(prompt, list | dict) or isinstance(reply, list | dict):
        raise BadRow("its prompt and reply should be text, as in the first row; or give --prompt_style chat")
    prompt = str(prompt)
    reply = str(reply)
    if not reply.strip():
        job.notes.append("empty reply")
    if spaced and _run_together(prompt, reply):
        reply = " " + reply
    return [join_texts(job, [(prompt, 0.0), (reply, 1.0)])]


def _run_together(before: str, after: str) -> bool:
    return bool(before[-1:].strip() and after[:1].strip())


def alpaca_prompt(job: Job) -> str:
    system = job.text("system")
    instruction = job.text("instruction")
    given = job.text("input")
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
    given_prompt = row.get("prompt", row.get("question"))
    if "instruction" in row:
        given_prompt = alpaca_prompt(job)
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
    ids = as_list(job.row["input_ids"], "input_ids")
    labels = as_list(job.row.get("labels", ids), "labels")
    mask = as_list(job.row.get("attention_mask", [1] * len(ids)), "attention_mask")
    types = set(map(type, ids + labels + mask))
    if not len(ids) == len(labels) == len(mask) or not types <= {int, bool}:
        raise BadRow("input_ids, labels and attention_mask should be lists of whole numbers, all of one length")

    ids = [token for token, is_real in zip(ids, mask) if is_real]
    labels = [label for label, is_real in zip(labels, mask) if is_real]
    for token in ids:
        if not 0 <= token < job.tok.size:
            raise BadRow(f"id {token} is outside the vocabulary of {job.tok.size:,}; is it from another tokenizer?")
    if any(label not in (token, NO_LABEL) for token, label in zip(ids, labels)):
        raise BadRow("each label should be its own input id or -100; labels must not be shifted")

    weights = [0.0 if label == NO_LABEL else 1.0 for label in labels]
    return [Draft([Part(ids, weights)], bos=False)]


class Rule(NamedTuple):
    """Keys are separated by spaces. In "a|b", a row may spell the key either way, and the function finds it as a."""

    needs: str
    may_have: str
    function: Callable[[Job], list[Draft]]


MESSAGES = "messages|conversations|conversation"
PROMPT = "prompt|context"
REPLY = "completion|response|target"
PAIR = "chosen|preferred_output rejected|non_preferred_output"

# The first that fits wins.
SHAPES = {
    "tokenized": Rule("input_ids", "labels attention_mask", tokenized),
    "Alpaca preference": Rule(f"instruction {PAIR}", "input|context system", preference),
    "preference": Rule(PAIR, f"prompt|{MESSAGES} question|input system tools", preference),
    "labelled": Rule(f"{PROMPT} {REPLY} label", "system tools", supervised),
    "labelled chat": Rule(f"{MESSAGES} label", "system tools", supervised),
    "segments": Rule("segments", "", segments),
    "chat": Rule(MESSAGES, "system tools", supervised),
    "Alpaca": Rule("instruction output|response", "input|context system", supervised),
    "prompt and reply": Rule(f"{PROMPT} {REPLY}", "system tools", supervised),
    "input and output": Rule("input|question output|answer", "system", supervised),
    "plain text": Rule("text", "", plain_text),
    "your own template": Rule("", "", plain_text),
}
