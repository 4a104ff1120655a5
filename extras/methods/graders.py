"""The rewards that are built in. Each compares a reply with a right answer: true, false, or None if it cannot tell."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from support.rows.messages import REPLY_KEYS, as_text, is_blank

Check = Callable[[str, str], bool | None]

_ANSWER_KEYS = ("answer", "ground_truth")  # these count before the row's own reply
_LAST_RESORTS = ("solution", "reference", "answers")  # and these after it
# The first of these that a row has is what its label judges.
_OWN_REPLY_KEYS = ("messages", "conversations", "completion", "response", "target", "output", "answer")
_END_OF_THOUGHT = "</think>"

# A dash is a sign only where it follows no word, number or bracket, so 5-3 ends in 3. A comma is part of a number only
# before just three digits, so 1,2,3 ends in 3 too.
_NUMBER = r"""
    (?P<sign> (?<![\w)\]]) [-−–] [$€£]? )?
    (?P<digits> (?: \d{1,3} (?: ,\d{3} )+ (?!\d) | \d+ ) (?: \.\d+ )? | (?<![\w.]) \.\d+ )
    (?P<exponent> [eE] [-+]? \d{1,3} \b )?
    (?: / (?P<divisor> [1-9]\d* ) (?! [.,]?\d ) )?
"""
_ANY_NUMBER = re.compile(_NUMBER, re.VERBOSE)
_MARKED_NUMBER = re.compile(r"\#\#\#\# \s* [$€£]?" + _NUMBER, re.VERBOSE)  # how GSM8K ends a solution
_NUMBERED_HEADING = re.compile(r"#### *\d+[.)] +(?=[^\W\d]|\*)")  # and how Markdown starts a section

_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_LATEX_SPELLINGS = {"{,}": ",", ",\\!": ",", "\\$": "$"}
# A number that follows the first of these, or that the second follows, is only part of a formula.
_BEFORE_A_PART = re.compile(r"(\^|\\sqrt|\}\{)\{?$")
_AFTER_A_PART = re.compile(r" ?\\(pi|sqrt)")


def exact(reply: str, answer: str) -> bool | None:
    return reply.strip() == answer.strip()


def contains(reply: str, answer: str) -> bool | None:
    return answer.strip() in reply


def number(reply: str, answer: str) -> bool | None:
    wanted = last_number(answer)
    return None if wanted is None else last_number(reply) == wanted


CHECKS: dict[str, Check] = {"exact": exact, "number": number, "contains": contains}


def last_number(text: str) -> Decimal | None:
    """Return None where there is no number, or where the text ends in a formula, such as a root."""
    for latex, plain in _LATEX_SPELLINGS.items():
        text = text.replace(latex, plain)
    text = _LATEX_FRACTION.sub(r"\1/\2", _NUMBERED_HEADING.sub("", text))
    found = list(_MARKED_NUMBER.finditer(text)) or list(_ANY_NUMBER.finditer(text))
    if not found:
        return None
    last = found[-1]
    if _BEFORE_A_PART.search(text, 0, last.start()) or _AFTER_A_PART.match(text, last.end()):
        return None

    value = Decimal(last["digits"].replace(",", "") + (last["exponent"] or ""))
    if last["divisor"]:
        value /= Decimal(last["divisor"])
    return value.copy_negate() if last["sign"] else value


def score(check: Check, reply: str, answers: list[str]) -> float | None:
    """Return 1 if the reply agrees with any of the answers. On both sides, only what follows the thinking counts."""
    results = [check(_said(reply), _said(answer)) for answer in answers if _said(answer).strip()]
    known = [result for result in results if result is not None]
    return float(any(known)) if known else None


def _said(text: str) -> str:
    return text.rpartition(_END_OF_THOUGHT)[2]


def answers_in(columns: dict[str, Any], mapped: list[str], own_reply: Callable[[], str], is_false: bool) -> list[str]:
    """Return a row's right answers. `columns` has lower-case keys, and those in `mapped` were named by --columns."""
    if is_false:  # by its label, so its own reply is no right answer
        own_key = next((key for key in _OWN_REPLY_KEYS if key in columns), None)
        others = [key for key in (*_ANSWER_KEYS, *_LAST_RESORTS) if key != own_key]
        return _texts_under(others, columns)

    replies = REPLY_KEYS.split()
    named = [key for key in mapped if key in replies]
    return (
        _texts_under([*named, *_ANSWER_KEYS], columns)
        or _texts(own_reply())
        or _texts_under([*replies, *_LAST_RESORTS], columns)
    )


def _texts_under(keys: list[str], columns: dict[str, Any]) -> list[str]:
    return next(filter(None, (_texts(columns.get(key)) for key in keys)), [])


def _texts(value: object) -> list[str]:
    """Return the texts of one answer, or of a list of right ones. Messages and other objects give none."""
    items = value if isinstance(value, list) else [value]
    return [as_text(item) for item in items if not isinstance(item, dict | list) and not is_blank(item)]
