"""Which of formats.SHAPES a row has, going by its keys; and each key under the name that the shape knows it by."""

import re
import shlex
from collections.abc import Container
from typing import Any, NamedTuple

from support import BadRow, UserError, chat, formats
from support.formats import FIELD, MESSAGES, SHAPES, Shape, has_label, is_alpaca
from support.messages import lower_keys, parse_json
from support.options import EncodingOptions
from support.tokenizer import Tokenizer

WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")  # as in a CSV cell
CHAT_ONLY_KEYS = frozenset({"system", "tools"})  # a raw prompt has no place for these

_OPENING_KEYS = ("prompt", "messages", "conversations", "chosen")
_RAW_PROMPT_SHAPES = ("prompt", "input", "preference", "labelled")  # by the first word of their names


class Fit(NamedTuple):
    name: str  # of a shape
    keys: set[str]  # those of the row that it reads


def find_shape(value: Any, options: EncodingOptions, takes_pairs: bool | None = None) -> Shape:
    """Where `takes_pairs` is False, a pair is read as its chosen reply alone."""
    names = renames(options)
    own_keys = list(value) if isinstance(value, dict) else []

    # A key that is null in this row still says what the source's shape is, so it is put back.
    all_keys = read_keys(dict.fromkeys(own_keys, ""), names)
    row = dict.fromkeys(all_keys) | read_keys(value, names)
    mapped = {known: yours for known, yours in names.items() if yours in row}

    fit = _fit(value, row, set(mapped), options)
    _, _, function = SHAPES[fit.name]
    is_text = function is formats.plain_text
    is_chat = False
    if function not in (formats.plain_text, formats.tokenized, formats.segments):
        is_chat = options.prompt_style == "chat" or _has_messages(row, fit.keys)

    used = fit.keys
    if not (is_text or is_chat or is_alpaca(fit.name)):
        used = used - CHAT_ONLY_KEYS
    used = {mapped.get(key, key) for key in used}
    if function is formats.supervised and has_label(row):
        used.add("label")
    ignored = [key for key in map(str, own_keys) if key.strip().lower() not in used]

    if function is formats.preference and takes_pairs is not False:
        kind = "pairs"
    elif is_text and not options.response_template:
        kind = "text"
    else:
        kind = "sft"
    return Shape(fit.name, kind, tuple(ignored), is_chat, tuple(mapped.values()))


def _fit(value: Any, row: dict[str, Any], mapped_keys: set[str], options: EncodingOptions) -> Fit:
    if options.data_formatter_template:
        keys = {key.lower() for key in FIELD.findall(options.data_formatter_template)}
        if not keys:
            raise UserError("--data_formatter_template names no key. Write them as {{key}}.")
        # A text file may be mixed with the sources that the template is meant for.
        is_other_text = list(row) == ["text"] and "text" not in keys
        if not is_other_text:
            return Fit("your own template", keys)

    wanted = mapped_keys | {"text"} if options.response_template else mapped_keys
    return best_fit(value, row, wanted)


def best_fit(value: Any, row: dict[str, Any], wanted: set[str]) -> Fit:
    """The shape that uses most of the `wanted` keys, else the first that fits."""
    # A shape that needs a null key comes last. It is still better than none: `encode` then names that key.
    filled = [key for key in row if row[key] is not None]
    fits = _fits(row, filled) + _fits(row, row)
    if fits:
        return max(fits, key=lambda fit: len(fit.keys & wanted))

    keys = list(map(str, value))
    prompt, completion, *_ = keys + ["KEY", "KEY"]
    flag = shlex.join(["--columns", f"prompt={prompt}", f"completion={completion}"])
    hint = f"Name the ones to use, as in: {flag} (or text=, messages=, chosen= and rejected=)"
    raise BadRow(f"no known row shape has the keys {', '.join(keys)}. {hint}")


def _fits(row: dict[str, Any], available: Container[str]) -> list[Fit]:
    fits = []
    for name, (needs, may_have, _) in SHAPES.items():
        if not needs or not all(spellings_in(needs, available).values()):
            continue
        if "label" in needs.split() and not has_label(row):
            continue
        spellings = spellings_in(f"{needs} {may_have}", row)
        fits.append(Fit(name, set(filter(None, spellings.values()))))
    return fits


def _has_messages(row: dict[str, Any], keys: set[str]) -> bool:
    if keys.intersection(MESSAGES.split("|")):
        return True
    return any(isinstance(row.get(key), list | dict) for key in keys - {"tools"})


def spellings_in(keys: str, row: Container[str]) -> dict[str, str | None]:
    """For each key of a shape, the spelling that the row has."""
    spellings = {}
    for key in keys.split():
        choices = key.split("|")
        present = [choice for choice in choices if choice in row]
        spellings[choices[0]] = present[0] if present else None
    return spellings


def renames(options: EncodingOptions) -> dict[str, str]:
    """Each known key that the options map, and the user's own name for it."""
    known_keys = set()
    for needs, may_have, _ in SHAPES.values():
        known_keys.update(re.findall(r"\w+", f"{needs} {may_have}"))

    names = {}
    text_key = options.dataset_text_field.strip().lower()
    if text_key != "text":
        names["text"] = text_key
    for pair in options.columns:
        known, _, yours = map(str.strip, pair.lower().partition("="))
        is_known = known in known_keys or options.data_formatter_template  # which may name any key
        if not yours or not is_known:
            choices = ", ".join(sorted(known_keys))
            raise UserError(f"--columns takes pairs like prompt=Q completion=A. On the left: {choices}.")
        names[known] = yours
    return names


def read_keys(value: object, names: dict[str, str]) -> dict[str, Any]:
    """A row with its keys in lower case, and also under their known `names`. A bare list is a chat."""
    row: dict[str, Any] = {"messages": value} if isinstance(value, list) else lower_keys(value)
    row |= {known: row[yours] for known, yours in names.items() if yours in row}

    # A table's cell can hold messages only as text. The opening decides, since a reply may just look like messages.
    opening = next(filter(None, map(row.get, _OPENING_KEYS)), None)
    if _is_written_messages(opening):
        for key, cell in row.items():
            if _is_written_messages(cell):
                row[key] = parse_json(cell, key)
    return row


def _is_written_messages(cell: object) -> bool:
    return isinstance(cell, str) and bool(WRITTEN_MESSAGES.match(cell))


def advice(shape: Shape, tok: Tokenizer, options: EncodingOptions) -> list[str]:
    """Lines for the report, where a shape is read in a way that the user may not mean."""
    lines = []
    if formats.uses_template(shape, tok, options):
        unknown = chat.template(tok).unknown
        if unknown:
            lines.append(f"The template's markers are not tokens. Add them: --add_special_tokens {shlex.join(unknown)}")
    elif tok.template and shape.name.split()[0] in _RAW_PROMPT_SHAPES:
        lines.append("The model has a chat template, and these prompts go in raw. --prompt_style chat applies it.")

    ignored = [key.strip().lower() for key in shape.ignored]
    if shape.kind == "sft" and "label" in ignored:
        lines.append("'label' is not true or false, so it is ignored and every row is trained on.")
    return lines
