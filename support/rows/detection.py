"""Which of formats.SHAPES a row has, going by its keys; and each key under the name that the shape knows it by."""

import re
import shlex
from collections.abc import Container, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from extras.sources import contents
from support import BadRow, UserError
from support.options import EncodingOptions, template_kwargs
from support.rows import chat, formats
from support.rows.conversations import VARIABLES
from support.rows.formats import FIELD, MASKS, MESSAGES, PROMPT, QUESTION, SHAPES, has_label, is_alpaca
from support.rows.job import Shape
from support.rows.row import is_message
from support.rows.tokenizer import Tokenizer
from support.rows.values import as_list, is_blank, lower_keys

WRITTEN_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value|name)["']\s*:""")  # as in a CSV cell
CHAT_ONLY_KEYS = frozenset(f"tools functions toolconfig {VARIABLES}".split())  # a raw prompt has no place for these

_OPENING_KEYS = ("prompt", "messages", "conversations", "conversation", "input", "chosen", "chosen_messages")
_RAW_PROMPT_SHAPES = ("prompt", "input", "preference", "labelled")  # by the first word of their names
_QUESTIONS = set(QUESTION.split("|"))


class Fit(NamedTuple):
    name: str  # of a shape
    keys: set[str]  # those of the row that it reads


def find_shape(value: Any, options: EncodingOptions, takes: str | None = None) -> Shape:
    """`takes` is the kind of example that is wanted. As "sft", a pair is read as its chosen reply alone."""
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
    if is_chat or is_alpaca(fit.name):
        used = used.union(variable_keys(options).split())
    elif not is_text:
        used = used - CHAT_ONLY_KEYS
    used = {mapped.get(key, key) for key in used}
    keeps_label = takes == "labelled" and function is formats.supervised and "label" in row
    if keeps_label or (function is formats.supervised and has_label(row)):
        used.add(mapped.get("label", "label"))
    ignored = [key for key in map(str, own_keys) if key.strip().lower() not in used]

    if function is formats.preference and takes != "sft":
        kind = "pairs"
    elif keeps_label:
        kind = "labelled"
    elif is_text and not options.response_template:
        kind = "text"
    else:
        kind = "sft"
    return Shape(fit.name, kind, tuple(ignored), is_chat, tuple(mapped.values()))


def find_among(values: list[Any], options: EncodingOptions, takes: str | None = None) -> Shape:
    """The first row's shape. But a key that only later rows fill may change it: an instruction, or a history."""
    first, *later = values
    shape = find_shape(first, options, takes)
    if not isinstance(first, dict):
        return shape

    names = renames(options)
    filled = {str(key).strip().lower(): value for key, value in first.items()}
    wanted = {names.get(key, key) for key in ("instruction", "history", "prompt")}
    for row in later:
        for key, value in lower_keys(row).items() if isinstance(row, dict) else ():
            if key in wanted and is_blank(filled.get(key)) and not is_blank(value):
                filled[key] = value

    # A prompt that only some rows have is no reason to refuse the others.
    fuller = find_shape(filled, options, takes)
    if (fuller.name, fuller.chat) == (shape.name, shape.chat):
        return shape
    return fuller if fuller.name == shape.name or is_alpaca(fuller.name) else shape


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
    if fits and not _is_a_whole_table(value):
        return max(fits, key=lambda fit: len(fit.keys & wanted))

    keys = ", ".join(map(str, value))
    if _is_a_whole_table(value):
        raise BadRow('this is a whole table, as pandas saves one by default. Save it with to_json(orient="records")')
    hint = (
        "Name the ones to use, as in: --columns prompt=KEY completion=KEY (or text=, messages=, chosen= and rejected=)"
    )
    if _has_a_prompt_key(row):
        hint += ". Rows that have no reply train under --objective grpo, with a --reward"
    raise BadRow(f"no known row shape has the keys {keys:.500}. {hint}")


def _is_a_whole_table(value: Any) -> bool:
    """Each column by its rows' numbers, each row by its number, or the names apart from the data."""
    if not isinstance(value, dict) or not value:
        return False
    is_by_column = all(isinstance(column, dict) and _are_numbers(column) for column in value.values())
    return is_by_column or _are_numbers(value) or "data" in value and ("columns" in value or "schema" in value)


def _are_numbers(keys: Iterable[Any]) -> bool:
    return all(str(key).isdigit() for key in keys)


def _fits(row: dict[str, Any], available: Container[str]) -> list[Fit]:
    fits = []
    for name, (needs, may_have, _) in SHAPES.items():
        if not needs or not all(spellings_in(needs, available).values()):
            continue
        if "label" in needs.split() and not has_label(row):
            continue
        spellings = spellings_in(f"{needs} {may_have}", row)
        if spellings.get("prompt") == "context" and any(key in available for key in _QUESTIONS):
            continue  # it is the passage that a question is about
        fits.append(Fit(name, set(filter(None, spellings.values()))))
    return fits


def _has_messages(row: dict[str, Any], keys: set[str]) -> bool:
    if keys.intersection(MESSAGES.split("|")):
        return True
    if "history" in keys and not is_blank(row["history"]) and row["history"] not in ([[]], [["", ""]]):
        return True
    others = keys - CHAT_ONLY_KEYS - {"history", "context", "system", "system_prompt", "instructions"}
    return any(_is_structured(row.get(key)) for key in others)


def _is_structured(value: object) -> bool:
    """Whether it is more than text. A list of parts may be only that."""
    if not isinstance(value, list | dict):
        return False
    items = value if isinstance(value, list) else [value]
    return not items or any(contents.kind_of(item) != "text" for item in items)


def has_a_prompt(row: dict[str, Any], options: EncodingOptions) -> bool:
    return _has_a_prompt_key(read_keys(row, renames(options)))


def _has_a_prompt_key(keys: Container[str]) -> bool:
    return any(key in keys for key in f"{PROMPT}|{QUESTION}|instruction".split("|"))


def variable_keys(options: EncodingOptions) -> str:
    """A row's key overrides the variable of its name in --chat_template_kwargs."""
    return " ".join(name.lower() for name in template_kwargs(options) if name.isidentifier())


def refuse_unread(row: dict[str, Any], unread: set[str], shape: Shape) -> None:
    """Most keys that a shape does not read are only named. These are known to change the context or the targets."""
    if SHAPES[shape.name].function not in (formats.supervised, formats.preference):
        return
    known = {"history", *MASKS.split()}
    if shape.name in ("input and output", "prompt and answer"):
        known.add("instruction")
    for key in sorted(unread & known):
        if not is_blank(row[key]):
            raise BadRow(f"it has '{key}', which rows of '{shape.name}' have no place for; --columns {key}= ignores it")


def spellings_in(keys: str, row: Container[str]) -> dict[str, str | None]:
    """For each key of a shape, the spelling that the row has."""
    spellings = {}
    for key in keys.split():
        choices = key.split("|")
        present = [choice for choice in choices if choice in row]
        spellings[choices[0]] = present[0] if present else None
    return spellings


def renames(options: EncodingOptions) -> dict[str, str]:
    """Each known key that the options map, and the user's own name for it; or "", where it is to be ignored."""
    known_keys = set()
    for needs, may_have, _ in SHAPES.values():
        known_keys.update(re.findall(r"\w+", f"{needs} {may_have}"))

    names = {}
    text_key = options.dataset_text_field.strip().lower()
    if text_key != "text":
        names["text"] = text_key
    for pair in options.columns:
        known, equals, yours = map(str.strip, pair.lower().partition("="))
        is_known = known in known_keys or known in variable_keys(options).split() or options.data_formatter_template
        if not equals or not is_known:
            choices = ", ".join(sorted(known_keys))
            raise UserError(f"--columns takes pairs like prompt=Q completion=A. On the left: {choices}.")
        names[known] = yours
    return names


def read_keys(value: object, names: dict[str, str], may_be_chat: bool = True) -> dict[str, Any]:
    """A row with its keys in lower case, and also under their known `names`. A bare list is a chat."""
    row: dict[str, Any] = {"messages": value} if isinstance(value, list) else lower_keys(value)
    if names:
        row |= {known: row[yours] for known, yours in names.items() if yours in row}
        row = {key: item for key, item in row.items() if names.get(key) != ""}

    # A table's cell can hold messages only as text. One reply may just look like messages, so the opening decides,
    # or else both replies of a pair.
    if may_be_chat:
        opening = next(filter(None, map(row.get, _OPENING_KEYS)), None)
        if _written_messages(opening) or all(_written_messages(row.get(key)) for key in ("chosen", "rejected")):
            row = {key: _written_messages(cell) or cell for key, cell in row.items()}
    return row


def _written_messages(cell: object) -> list[Any]:
    """Empty, unless the whole of a text is a message or a list of them."""
    if isinstance(cell, str) and WRITTEN_MESSAGES.match(cell):
        with suppress(BadRow):
            found = as_list(cell, "messages")
            if is_message(found[0]):
                return found
    return []


def advice(shape: Shape, tok: Tokenizer, options: EncodingOptions) -> list[str]:
    """Lines for the report, where a shape is read in a way that the user may not mean."""
    lines = []
    if formats.uses_template(shape, tok, options):
        unknown = chat.template(tok).unknown
        if unknown:
            lines.append(f"The template's markers are not tokens. Add them: --add_special_tokens {shlex.join(unknown)}")
        names = chat.template(tok).names | chat.template(tok, has_tools=True).names
        for name in sorted(tok.template_kwargs.keys() - names):
            lines.append(f"The chat template has no variable {name}, so --chat_template_kwargs does not change it.")
    elif tok.template and shape.name.split()[0] in _RAW_PROMPT_SHAPES:
        lines.append("The model has a chat template, and these prompts go in raw. --prompt_style chat applies it.")

    ignored = [key.strip().lower() for key in shape.ignored]
    if shape.kind == "sft" and "label" in ignored:
        lines.append("'label' is not true or false, so it is ignored and every row is trained on.")
    return lines
