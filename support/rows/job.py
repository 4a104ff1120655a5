"""A row on its way to tokens, and the drafts that its shape's function makes of it: texts, each with a weight."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from extras.sources import contents
from support import BadRow
from support.options import EncodingOptions
from support.rows.tokenizer import Tokenizer
from support.rows.values import as_text

CONTEXT = 64  # characters of the text before a part, which the tokenizer is shown with it


class Shape(NamedTuple):
    """What a source's first row has shown about all of its rows."""

    name: str  # its key in SHAPES
    # "text" is cut in blocks. The others make an example of each row: "sft" with its replies, "pairs" with two sides,
    # "labelled" with one reply on the side that its label says, and "prompts" with no reply.
    kind: str
    ignored: tuple[str, ...] = ()  # the keys that it does not read
    chat: bool = False  # its rows go through the chat template
    mapped: tuple[str, ...] = ()  # the keys that --columns names and that it has


class Part(NamedTuple):
    text: str | list[int]  # or ids, which need no tokenizer
    weight: float | list[float] = 0.0  # or one for each id. A token is a target unless this is 0
    joined: bool = False  # it continues other text, so the tokenizer must not put a space before it
    skip: int = 0  # leading ids that are there only as context
    after: str = ""  # how the text that it continues ends


class Draft(NamedTuple):
    """A sequence that is yet to be tokenized."""

    parts: list[Part]
    bos: bool = True  # start with the tokenizer's BOS; a template writes its own
    side: int = 0  # 1 for a reply that is rejected, or labelled false
    continues: bool = False  # its parts replace the last two of the draft before it: the prompt's end, and the reply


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
    is_prompt: bool = False  # the row is to be sampled from, and may lack its reply
    markers: int = 0  # that its messages spell

    def text(self, key: str) -> str:
        value = self.row.get(key, "")
        if not isinstance(value, list | dict):
            return as_text(value)
        if not contents.are_parts(value):
            raise BadRow(f"'{key}' should be text, not {value!r:.60}")
        return contents.only_text(value, f"'{key}'")


def join_texts(job: Job, texts: Iterable[tuple[str, float]], end: bool = True, bos: bool = True) -> Draft:
    """Texts and their weights, one after another; then one end token, with the last text's weight."""
    parts = []
    before = ""
    for text, weight in texts:
        parts.append(Part(text, weight, joined=bool(before) or not bos, after=before))
        before = (before + text[-CONTEXT:])[-CONTEXT:]
    if not end:
        return Draft(parts, bos)

    # The last text may spell the end token itself, which must not make two.
    trimmed = text.rstrip()
    if trimmed.endswith(job.tok.eos_token):
        parts[-1] = parts[-1]._replace(text=trimmed.removesuffix(job.tok.eos_token))
    parts.append(Part([job.tok.eos_id], weight))
    return Draft(parts, bos)
