"""Read rows that mark their own targets: text with a template of the user's, labelled segments, and token ids."""

from itertools import accumulate, compress, groupby, pairwise

from support import BadRow
from support.rows import shapes
from support.rows.messages import as_list, lower_keys
from support.rows.shapes import MASKS, NO_LABEL, Draft, Dropped, Job, Part, join_texts, read_label


def with_newlines(option: str) -> str:
    """Replace each \\n by a newline, which is hard to type in a shell."""
    return option.replace("\\n", "\n")


def fill_in(job: Job) -> str:
    """Return --data_formatter_template with the row's values in it. Of several keys, the last is the reply."""
    pattern = with_newlines(job.options.data_formatter_template)
    keys = shapes.FIELD.findall(pattern)
    for key in keys:
        if key.lower() not in job.row:
            raise BadRow(f"--data_formatter_template needs '{key}', which is missing or null")
    texts = [job.text(key.lower()) for key in keys]
    if len(texts) > 1:
        _require_reply(job, texts[-1])
        job.asked = " ".join(texts[:-1]) if job.shape.kind == "text" else ""
    values = iter(shapes.keep_as_text(job, texts))
    return shapes.FIELD.sub(lambda _: next(values), pattern)


def _require_reply(job: Job, reply: str) -> None:
    for token in job.tok.boundaries:
        reply = reply.replace(token, "")
    if not reply.strip():
        raise Dropped(shapes.EMPTY)


def split_at_markers(job: Job, text: str) -> list[Draft]:
    """Train on each reply, which runs from the end of its marker to the next prompt marker or the end of the text."""
    reply_marker = with_newlines(job.options.response_template)
    prompt_marker = with_newlines(job.options.instruction_template)
    if not (job.first and job.last):
        raise Dropped("too long")
    if reply_marker not in text:
        raise Dropped("no --response_template in it")

    texts = []
    done = 0
    while (marker := text.find(reply_marker, done)) >= 0:
        start = marker + len(reply_marker)
        stop = text.find(prompt_marker, start) if prompt_marker else -1
        if stop < 0:
            stop = len(text)
        _require_reply(job, text[start:stop])
        texts += [(text[done:start], 0.0), (text[start:stop], 1.0)]
        done = stop
    if done < len(text):
        texts.append((text[done:], 0.0))
    return [join_texts(job, texts)]


def segments(job: Job) -> list[Draft]:
    found = [lower_keys(segment, "a segment") for segment in as_list(job.row["segments"], "segments")]
    if not all(isinstance(segment.get("text"), str) for segment in found):
        raise BadRow("each segment needs a text and a label")

    texts = [(segment["text"], float(read_label(segment.get("label")))) for segment in found]
    for weight, run in groupby(texts, key=lambda pair: pair[1]):
        reply = "".join(text for text, _ in run)
        if weight and job.shape.kind != "prompts":
            _require_reply(job, reply)
    if not any(job.tok.eos_token in text for text, weight in texts if weight):
        job.notes.append("no end token among its targets")
    return [join_texts(job, texts, end=False)]


def tokenized(job: Job) -> list[Draft]:
    keys = f"input_ids labels attention_mask {MASKS} seq_lengths position_ids".split()
    columns = {key: _whole_numbers(job.row[key], key) for key in keys if key in job.row}
    lengths = columns.pop("seq_lengths", None)
    for key, values in columns.items():
        if len(values) != len(columns["input_ids"]):
            raise BadRow(f"input_ids and {key} should be of one length")
        if key in MASKS.split() and not set(values) <= {0, 1}:
            raise BadRow(f"{key} should have only 0 and 1")
    if "attention_mask" in columns:
        columns = {key: list(compress(values, columns["attention_mask"])) for key, values in columns.items()}

    ids = columns["input_ids"]
    labels = columns.get("labels", ids)
    if any(label not in (token, NO_LABEL) for token, label in zip(ids, labels)):
        raise BadRow("each label should be its own input id or -100; labels must not be shifted")
    for token in ids:
        if not 0 <= token < job.tok.size:
            raise BadRow(f"id {token} is outside the vocabulary of {job.tok.size:,}; is it from another tokenizer?")

    weights = [0.0 if label == NO_LABEL else 1.0 for label in labels]
    for key in columns.keys() & MASKS.split():
        weights = [weight * is_on for weight, is_on in zip(weights, columns[key])]

    # A row that was packed already says where its documents start, and they must not see each other.
    if lengths is None:
        restarts = [index for index, position in enumerate(columns.get("position_ids", ())) if index and position == 0]
        edges = [0, *restarts, len(ids)]
    elif sum(lengths) == len(ids) and min(lengths, default=0) > 0:
        edges = [0, *accumulate(lengths)]
    else:
        raise BadRow("seq_lengths should be above 0, and add up to the count of ids")
    return [Draft(_parts(ids[start:stop], weights[start:stop]), bos=False) for start, stop in pairwise(edges)]


def _parts(ids: list[int], weights: list[float]) -> list[Part]:
    """Cut the ids wherever their weight changes."""
    parts = []
    start = 0
    for weight, stretch in groupby(weights):
        stop = start + len(list(stretch))
        parts.append(Part(ids[start:stop], weight))
        start = stop
    return parts


def _whole_numbers(value: object, key: str) -> list[int]:
    values = as_list(value, key)
    if set(map(type, values)) <= {int, bool}:
        return values
    if not all(isinstance(one, int | float) and one % 1 == 0 for one in values):  # a table of floats has 1.0 for 1
        raise BadRow(f"{key} should be a list of whole numbers")
    return list(map(int, values))
