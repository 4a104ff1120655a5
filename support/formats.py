"""A row to token sequences with targets.

A shape's function turns a row into drafts: lists of texts, each with a weight. `encode` tokenizes the texts of many
rows in one batch, joins them, and applies the length rules. To add a shape, write its function and list it in SHAPES.
"""

import re
import shlex
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from support import BadRow, UserError, chat
from support.options import Options
from support.sources import NOT_UNICODE, is_unicode
from support.tokenizer import ESCAPE, Tokenizer

ALPACA = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
FIELD = re.compile(r"\{\{\s*(.+?)\s*\}\}")
IDENTICAL = "chosen and rejected are identical"
FLAGS = ("true", "false")
WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")  # as in a CSV cell
WORD = re.compile(r"[^\s\u3000-\u9fff\uff00-\uffef]*")  # Chinese and Japanese need no space to end one


class Sequence(NamedTuple):
    ids: np.ndarray  # uint32
    weights: np.ndarray  # float32; above 0 where the token is a target
    side: int = 0  # 1 for a pair's rejected reply


class Encoded(NamedTuple):
    sequences: list[Sequence]  # none if the row is dropped, and then notes[0] is the reason
    notes: tuple[str, ...] = ()


class Shape(NamedTuple):
    name: str
    kind: str  # text, sft or pairs
    ignored: tuple[str, ...] = ()
    chat: bool = False  # its rows go through the chat template
    mapped: tuple[str, ...] = ()  # the keys that --columns names and that it has


class Part(NamedTuple):
    text: Any  # a string, or a list of ids
    weight: Any = 0.0  # a number, or one for each id
    joined: bool = False  # it continues other text, so the tokenizer must not put a space before it
    skip: int = 0  # leading ids that are there only as context


class Draft(NamedTuple):
    parts: list[Part]
    bos: bool = True  # start with the tokenizer's BOS; a template writes its own
    side: int = 0


class Dropped(Exception):
    """A sound row with nothing to train on. The message is the reason under which it is counted."""


@dataclass
class Job:
    """One row on its way through `encode`."""

    row: dict[str, Any]  # under the first of the names that SHAPES gives each key
    shape: Shape
    tok: Tokenizer
    options: Options
    first: bool = True  # false in the later pieces of a text file
    last: bool = True
    notes: list[str] = field(default_factory=list)
    drafts: list[Draft] = field(default_factory=list)

    def text(self, key: str) -> str:
        if not isinstance(value := self.row.get(key, ""), str | int | float):
            raise BadRow(f"'{key}' should be text, not {value!r:.60}")
        return str(value)


def join_texts(job: Job, texts: Iterable[tuple[str, float]], end: bool = True, bos: bool = True) -> Draft:
    """Texts and their weights, one after another; then the end token, unless the last one spells it."""
    parts, has_begun = list[Part](), not bos
    for text, weight in texts:
        parts.append(Part(text, weight, has_begun))
        has_begun |= bool(text)
    if end and (text := parts[-1].text.rstrip()).endswith(job.tok.eos_token):
        parts[-1] = parts[-1]._replace(text=text.removesuffix(job.tok.eos_token))
    return Draft([*parts, Part([job.tok.eos_id], parts[-1].weight)] if end else parts, bos)


def plain_text(job: Job) -> list[Draft]:
    given = job.options.data_formatter_template, job.options.response_template, job.options.instruction_template
    pattern, marker, question = (text.replace("\\n", "\n") for text in given)
    if job.shape.name == "your own template":
        if missing := [key for key in FIELD.findall(pattern) if key.lower() not in job.row]:
            raise BadRow(f"--data_formatter_template needs '{missing[0]}', which is missing or null")
        job.row["text"] = FIELD.sub(lambda found: job.text(found[1].lower()), pattern)
    text = job.text("text")
    if job.first and job.last and not text.replace(job.tok.eos_token, "").strip():
        raise Dropped("empty")
    if not marker:
        return [join_texts(job, [(text, 1.0)], job.last, job.first)]
    if not (job.first and job.last):
        raise Dropped("too long")
    if marker not in text:
        raise Dropped("no --response_template in it")
    until = f"(?={re.escape(question)})|\\Z" if question else "\\Z"
    pieces = re.findall(f"(?s)(.*?{re.escape(marker)})(.*?)(?:{until})", text)
    texts = [(piece, float(index)) for pair in pieces for index, piece in enumerate(pair)]
    rest = text[sum(len(piece) for piece, _ in texts) :]
    return [join_texts(job, texts + [(rest, 0.0)] * bool(rest))]


def conversation(job: Job, messages: list[chat.Message], start: int = 0) -> list[Draft]:
    """A draft for each assistant turn from `start` on. `add_turn` joins those that continue one another."""
    template, drafts, limit = chat.template(job.tok), [], job.options.max_seq_length
    messages, tools, count = template.escaped(messages, chat.read_tools(job.row.get("tools")))
    job.notes += ["markers kept as text"] * bool(count)
    for index, message in enumerate(messages):
        weight = message.get("weight", 1.0)
        if not isinstance(weight, int | float) or not 0 <= weight < 1e30:
            raise BadRow(f"a message's weight should be a number, 0 or more, not {weight!r:.60}")
        if message["role"] not in chat.USUAL:
            job.notes.append(f"unknown role '{message['role']:.20}', kept as context")
        if message["role"] != "assistant" or index < start or not weight:
            continue
        if not index:
            job.notes.append("an opening reply, with no prompt, kept as context")
            continue
        job.notes += ["empty reply"] * is_empty([message])
        prompt, reply = template.turn(messages[:index], tools, message)
        # Cut at the ends of turns, so that a turn is tokenized once however many prompts of the batch hold it.
        end = template.end
        pieces = prompt.split(end) if template.splits else [prompt]
        texts = [end * (n > 0) + piece + end * (n < len(pieces) - 1) for n, piece in enumerate(pieces)]
        parts = [Part(text, skip=int(n > 0)) for n, text in enumerate(texts)]  # the piece before has that end token
        drafts.append(Draft([*parts, Part(reply, weight, True), Part([template.end_id], weight)], False))
        if limit and len(prompt) > 8 * limit and len(job.tok.encode(prompt)) > limit:
            break  # this turn cannot fit, so the later ones need not be rendered
    if messages and messages[-1]["role"] != "assistant":
        job.notes.append("messages after the last reply left out")
    return drafts


def as_messages(job: Job, value: Any, role: str) -> list[chat.Message]:
    """Messages, from messages or from one speaker's text."""
    if isinstance(value, dict) and "messages" in value:  # OpenAI's preference rows
        job.row.setdefault("tools", value.get("tools"))
        value = value["messages"]
    value = value if isinstance(value, list | dict) else [{"role": role, "content": value}]
    return chat.read_messages(value, job.text("system") if role == "user" else "")


def completion(job: Job, prompt: Any, reply: Any, spaced: bool = False) -> list[Draft]:
    if uses_template(job.shape, job.tok, job.options):
        context = as_messages(job, prompt, "user")
        return conversation(job, context + as_messages(job, reply, "assistant"), len(context))
    if isinstance(prompt, list | dict) or isinstance(reply, list | dict):
        raise BadRow("its prompt and reply should be text, as in the first row; or give --prompt_style chat")
    prompt, reply = str(prompt), str(reply)
    space = " " if spaced and prompt[-1:].strip() and reply[:1].strip() else ""
    job.notes += ["empty reply"] * (not reply.strip())
    return [join_texts(job, [(prompt, 0.0), (space + reply, 1.0)])]


def uses_template(shape: Shape, tok: Tokenizer, options: Options) -> bool:
    return shape.chat or (shape.name.startswith("Alpaca") and options.prompt_style == "auto" and bool(tok.template))


def alpaca_prompt(job: Job) -> str:
    system, instruction, given = job.text("system"), job.text("instruction"), job.text("input")
    if uses_template(job.shape, job.tok, job.options):
        return f"{instruction}\n\n{given}" if given.strip() else instruction
    head = ALPACA.format(", paired with an input that provides further context" if given.strip() else "")
    sections = [system, head, f"### Instruction:\n{instruction}", given.strip() and f"### Input:\n{given}"]
    return "\n\n".join([*filter(None, sections), "### Response:\n"])


def split_pair(job: Job, prompt: Any) -> tuple[Any, list[Any]]:
    """A pair's prompt and its two replies. What both replies start with is prompt too, unless they are strings."""
    replies: list[Any]
    if not job.shape.chat:
        replies = [job.text("chosen"), job.text("rejected")]
        if prompt is not None:
            return prompt, replies
        prompt = commonprefix(replies)
        if any(reply[len(prompt) :][:1].strip() for reply in replies):  # they may part inside a word
            prompt = prompt[: len(prompt) - len(WORD.findall(prompt[::-1])[0])]
        if job.shape.kind == "sft" and (speaker := "\n\nAssistant:") in prompt:  # train the words that both open with
            prompt = prompt[: prompt.rindex(speaker) + len(speaker)]
        return prompt.rstrip(" "), [reply[len(prompt.rstrip(" ")) :] for reply in replies]
    context = as_messages(job, prompt or [], "user")
    replies = [as_messages(job, job.row[key], "assistant") for key in ("chosen", "rejected")]
    start = len(list(takewhile(lambda both: both[0] == both[1], zip(*replies))))
    if start and replies[0][0]["role"] != "assistant":  # whole chats, which may repeat the prompt
        context = [message for message in context if message not in replies[0]]
    if any(reply[start:] and reply[start]["role"] != "assistant" for reply in replies):
        raise BadRow("chosen and rejected should part at an assistant's message")
    return context + replies[0][:start], [reply[start:] for reply in replies]


def preference(job: Job) -> list[Draft]:
    given = alpaca_prompt(job) if "instruction" in job.row else job.row.get("prompt", job.row.get("question"))
    prompt, replies = split_pair(job, given)
    if replies[0] == replies[1] and (job.shape.kind == "pairs" or not replies[0]):
        raise Dropped(IDENTICAL)
    replies = replies if job.shape.kind == "pairs" else replies[:1]
    if any(map(is_empty, replies)):
        raise Dropped("an empty reply")
    if given is None and not prompt:
        raise BadRow("it has no prompt, and chosen and rejected have no common start; --columns prompt=KEY names one")
    spaced = "question" in job.row and "prompt" not in job.row
    sides = [completion(job, prompt, reply, spaced) for reply in replies]
    return [draft._replace(side=side) for side, drafts in enumerate(sides) for draft in drafts]


def is_empty(reply: str | list[chat.Message]) -> bool:
    if isinstance(reply, str):
        return not reply.strip()
    return not any(message["content"].strip() or "tool_calls" in message for message in reply)


def read_label(value: Any) -> bool:
    if (word := str(value).strip().lower()) not in (*FLAGS, "0", "1"):
        raise BadRow(f"a label should be true or false, not {value!r:.60}")
    return word in ("true", "1")


def has_label(row: dict[str, Any]) -> bool:
    return str(row.get("label")).strip().lower() in FLAGS


def supervised(job: Job) -> list[Draft]:
    """A chat, or a prompt and its reply. With a label, only the last reply counts, and only if the label is true."""
    row = job.row
    if "label" in row and not read_label(row["label"]):
        raise Dropped("labelled false")
    if "instruction" in row:
        return completion(job, alpaca_prompt(job), job.text("output"))
    if "messages" not in row:
        prompt, reply = (row["prompt"], row["completion"]) if "prompt" in row else (row["input"], row["output"])
        return completion(job, prompt, reply, spaced="input" in row)
    messages = chat.read_messages(row["messages"], job.text("system"))
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return conversation(job, messages, replies[-1] if replies and "label" in row else 0)


def segments(job: Job) -> list[Draft]:
    found = [chat.lower_keys(segment, "a segment") for segment in chat.as_list(job.row["segments"], "segments")]
    if not all(isinstance(segment.get("text"), str) for segment in found):
        raise BadRow("each segment needs a text and a label")
    texts = [(segment["text"], float(read_label(segment.get("label")))) for segment in found]
    job.notes += ["no end token among its targets"] * (not any(w and job.tok.eos_token in text for text, w in texts))
    return [join_texts(job, texts, end=False)]


def tokenized(job: Job) -> list[Draft]:
    ids = chat.as_list(job.row["input_ids"], "input_ids")
    labels = chat.as_list(job.row.get("labels", ids), "labels")
    mask = chat.as_list(job.row.get("attention_mask", [1] * len(ids)), "attention_mask")
    if not len(ids) == len(labels) == len(mask) or not set(map(type, ids + labels + mask)) <= {int, bool}:
        raise BadRow("input_ids, labels and attention_mask should be lists of whole numbers, all of one length")
    kept = [(index, label) for index, label, seen in zip(ids, labels, mask) if seen]
    if outside := [index for index, _ in kept if not 0 <= index < job.tok.size]:
        raise BadRow(f"id {outside[0]} is outside the vocabulary of {job.tok.size:,}; is it from another tokenizer?")
    if any(label not in (index, -100) for index, label in kept):
        raise BadRow("each label should be its own input id or -100; labels must not be shifted")
    return [Draft([Part([index for index, _ in kept], [label != -100 for _, label in kept])], False)]


MESSAGES, PROMPT, REPLY = "messages|conversations|conversation", "prompt|context", "completion|response|target"
PAIR = "chosen|preferred_output rejected|non_preferred_output"
# The first that fits wins. name: (keys it needs, keys it may have, its function); "a|b" reads b as a.
SHAPES: dict[str, tuple[str, str, Callable[[Job], list[Draft]]]] = {
    "tokenized": ("input_ids", "labels attention_mask", tokenized),
    "Alpaca preference": (f"instruction {PAIR}", "input|context system", preference),
    "preference": (PAIR, f"prompt|{MESSAGES} question|input system tools", preference),
    "labelled": (f"{PROMPT} {REPLY} label", "system tools", supervised),
    "labelled chat": (f"{MESSAGES} label", "system tools", supervised),
    "segments": ("segments", "", segments),
    "chat": (MESSAGES, "system tools", supervised),
    "Alpaca": ("instruction output|response", "input|context system", supervised),
    "prompt and reply": (f"{PROMPT} {REPLY}", "system tools", supervised),
    "input and output": ("input|question output|answer", "system", supervised),
    "plain text": ("text", "", plain_text),
    "your own template": ("", "", plain_text),
}


def renames(options: Options) -> dict[str, str]:
    pairs = [[name.strip() for name in pair.lower().partition("=")] for pair in options.columns]
    keys = {key for needs, extras, _ in SHAPES.values() for key in re.findall(r"\w+", f"{needs} {extras}")}
    if not all(yours and (known in keys or options.data_formatter_template) for known, _, yours in pairs):
        raise UserError(f"--columns takes pairs like prompt=Q completion=A. On the left: {', '.join(sorted(keys))}.")
    text = options.dataset_text_field.strip().lower()
    return ({} if text == "text" else {"text": text}) | {known: yours for known, _, yours in pairs}


def read_keys(value: Any, names: dict[str, str]) -> dict[str, Any]:
    row: dict[str, Any] = {"messages": value} if isinstance(value, list) else chat.lower_keys(value)
    row |= {known: row[yours] for known, yours in names.items() if yours in row}
    opening = row.get("prompt") or row.get("messages") or row.get("conversations") or row.get("chosen")
    if isinstance(opening, str) and WRITTEN_MESSAGES.match(opening):
        written = [key for key, cell in row.items() if isinstance(cell, str) and WRITTEN_MESSAGES.match(cell)]
        row |= {key: chat.parse_json(row[key], key) for key in written}
    return row


def spellings_in(keys: str, row: Container[str]) -> dict[str, str | None]:
    """For each key of a shape, the spelling that the row has."""
    choices = [key.split("|") for key in keys.split()]
    return {names[0]: next((name for name in names if name in row), None) for names in choices}


def best_fit(value: Any, row: dict[str, Any], wanted: set[str]) -> tuple[str, set[str]]:
    """The shape that uses most of the `wanted` keys, else the first that fits; and the keys that it uses."""
    fits = {}
    for candidate in ([key for key in row if row[key] is not None], row):  # `encode` names a needed key that is null
        for name, (needs, extras, _) in SHAPES.items():
            is_flag = "label" not in needs.split() or has_label(row)
            if needs and is_flag and all(spellings_in(needs, candidate).values()):
                fits[name] = {key for key in spellings_in(f"{needs} {extras}", row).values() if key}
    if not fits:
        keys = [*map(str, value), "KEY", "KEY"]
        line = shlex.join(["--columns", f"prompt={keys[0]}", f"completion={keys[1]}"])
        hint = f"Name the ones to use, as in: {line} (or text=, messages=, chosen= and rejected=)"
        raise BadRow(f"no known row shape has the keys {', '.join(keys[:-2])}. {hint}")
    return max(fits.items(), key=lambda fit: len(fit[1] & wanted))


def detect(value: Any, options: Options) -> Shape:
    names, keys = renames(options), list(value) if isinstance(value, dict) else []
    all_keys = read_keys(dict.fromkeys(keys, ""), names)  # those that are null in this row too
    row = dict.fromkeys(all_keys) | read_keys(value, names)
    mapped = {known: yours for known, yours in names.items() if yours in row}
    name, used = "your own template", {key.lower() for key in FIELD.findall(options.data_formatter_template)}
    if options.data_formatter_template and not used:
        raise UserError("--data_formatter_template names no key. Write them as {{key}}.")
    if not used or (list(row) == ["text"] and "text" not in used):
        name, used = best_fit(value, row, {*mapped, "text"} if options.response_template else {*mapped})
    function = SHAPES[name][2]
    has_messages = any(isinstance(row.get(key), list | dict) or key in MESSAGES.split("|") for key in used - {"tools"})
    is_chat = function not in (plain_text, tokenized, segments) and (has_messages or options.prompt_style == "chat")
    if function is not plain_text and not is_chat and not name.startswith("Alpaca"):
        used -= {"system", "tools"}
    used = {mapped.get(key, key) for key in used} | ({"label"} if function is supervised and has_label(row) else set())
    ignored = tuple(str(key) for key in keys if str(key).strip().lower() not in used)
    kind = "text" if function is plain_text and not options.response_template else "sft"
    kind = "pairs" if function is preference and options.objective != "sft" else kind
    return Shape(name, kind, ignored, is_chat, tuple(mapped.values()))


def advice(shape: Shape, tok: Tokenizer, options: Options) -> list[str]:
    lines, is_wrapped = [], uses_template(shape, tok, options)
    if tok.template and not is_wrapped and shape.name.split()[0] in ("prompt", "input", "preference", "labelled"):
        lines.append("The model has a chat template, and these prompts go in raw. --prompt_style chat applies it.")
    if is_wrapped and (unknown := chat.template(tok).unknown):
        lines.append(f"The template's markers are not tokens. Add them: --add_special_tokens {shlex.join(unknown)}")
    if shape.kind == "sft" and "label" in [key.strip().lower() for key in shape.ignored]:
        lines.append("'label' is not true or false, so it is ignored and every row is trained on.")
    return lines


def encode(rows: Iterable[Any], shape: Shape, tok: Tokenizer, options: Options) -> list[Encoded | BadRow]:
    """One result for each row. Safe to call from several threads."""
    names, (needs, extras, draft) = renames(options), SHAPES[shape.name]
    spellings: dict[tuple[str, ...], dict[str, str | None]] = {}
    listed = {*names.values(), *(key.strip().lower() for key in shape.ignored)}
    unread = {"system", "tools"} if not shape.chat and not shape.name.startswith("Alpaca") else set()

    def drafted(source: Any) -> Job:
        row = read_keys(source.value, names)
        if (keys := tuple(row)) not in spellings:
            if missing := [key for key, name in spellings_in(needs, row).items() if not name]:
                raise BadRow(f"'{missing[0]}' is missing or null, and this source's rows are '{shape.name}'")
            spellings[keys] = spellings_in(f"{needs} {extras}", row)
        taken = spellings[keys] | ({"label": "label"} if draft is supervised and has_label(row) else {})
        known = {key: row[name] for key, name in taken.items() if name} if needs else row
        job = Job(known, shape, tok, options, source.first, source.last)
        others = row.keys() - listed - ({*taken.values()} - unread) if needs else ()  # the first row lacks these
        job.notes += [f"ignored the key '{key:.30}'" for key in sorted(others)[:3]]
        job.drafts = draft(job)
        return job

    results = [attempt(drafted, source) for source in rows]
    jobs = [result for result in results if isinstance(result, Job)]
    ids = tokenize((part for job in jobs for draft in job.drafts for part in draft.parts), tok)
    return [attempt(within_limits, result, ids) if isinstance(result, Job) else result for result in results]


def attempt(step: Callable[..., Any], *arguments: Any) -> Any:
    """A step's result, or else what its row comes to."""
    try:
        return step(*arguments)
    except Dropped as reason:
        return Encoded([], (str(reason),))
    except BadRow as error:
        return error


def tokenize(parts: Iterable[Part], tok: Tokenizer) -> dict[tuple[str, bool], list[int]]:
    """The ids of each distinct (text, joined), but for texts that are not valid Unicode."""
    groups: dict[Any, list[tuple[str, bool]]] = {}
    for text, is_joined in {(part.text, part.joined) for part in parts if isinstance(part.text, str)}:
        if is_unicode(text):
            groups.setdefault((is_joined, ESCAPE in text), []).append((text, is_joined))
    ids = {}
    for (is_joined, is_escaped), keys in groups.items():
        ids.update(zip(keys, tok.encode_parts([text for text, _ in keys], is_joined, is_escaped)))
    return ids


def to_sequence(job: Job, draft: Draft, known: dict[tuple[str, bool], list[int]]) -> Sequence:
    ids: list[int] = []
    spans = []
    for text, weight, is_joined, skip in draft.parts:
        if (more := known.get((text, is_joined)) if isinstance(text, str) else text) is None:
            raise BadRow(NOT_UNICODE)
        ids += more[skip:]
        if weight:
            spans.append((len(ids) - len(more), len(ids), weight))
    whole = job.tok.opened(ids) if draft.bos else ids
    weights, shift = np.zeros(len(whole), np.float32), len(whole) - len(ids)
    for start, stop, weight in spans:
        weights[shift + start : shift + stop] = weight
    if job.options.train_on_inputs and job.shape.kind != "pairs":
        weights[:] = 1
    weights[: int(job.first)] = 0
    return Sequence(np.array(whole, np.uint32), weights, draft.side)


def add_turn(sequences: list[Sequence], new: Sequence, train_on_inputs: bool) -> None:
    """Let a turn extend the last sequence if that is how its prompt starts; else it starts another."""
    if sequences and (old := sequences[-1]).side == new.side:
        size = min(len(old.ids), len(new.ids))
        common = int(np.append(old.ids[:size] == new.ids[:size], False).argmin())
        if common == len(old.ids) and (train_on_inputs or not new.weights[:common].any()):
            new.weights[:common] = sequences.pop().weights
        elif train_on_inputs:
            new.weights[:common] = 0  # the last sequence trains them already
    sequences.append(new)


def within_limits(job: Job, known: dict[tuple[str, bool], list[int]]) -> Encoded:
    """A row's sequences, within the limits on length."""
    options, is_pair = job.options, job.shape.kind == "pairs"
    limit = options.max_seq_length if job.shape.kind != "text" else None
    sequences: list[Sequence] = []
    is_cut = False
    for draft in job.drafts:
        new = to_sequence(job, draft, known)
        if limit and len(new.ids) > limit:
            if options.overlong == "error":
                raise BadRow(f"it has {len(new.ids):,} tokens or more, over --max_seq_length {limit:,}; see --overlong")
            if sequences and not is_pair:
                job.notes.append("truncated to the turns that fit")
                break
            if options.overlong != "truncate":
                raise Dropped("too long")
            job.notes.append("truncated")
            new, is_cut = Sequence(new.ids[:limit], new.weights[:limit], new.side), True
        if np.count_nonzero(new.weights) or job.shape.kind == "text":
            add_turn(sequences, new, options.train_on_inputs and not is_pair)
    if len({sequence.side for sequence in sequences}) < 1 + is_pair:
        raise Dropped("too long: no target within the limit" if is_cut else "no target")
    if is_pair and np.array_equal(sequences[0].ids, sequences[-1].ids):
        raise Dropped("too long: the replies differ only past the limit" if is_cut else IDENTICAL)
    if job.first and job.last and max(len(sequence.ids) for sequence in sequences) < options.min_length:
        raise Dropped("too short")
    return Encoded(sequences, tuple(dict.fromkeys(job.notes)))
