"""Find the answer that a solution ends with, and read it as a number if it is one. Nothing here does algebra."""

import re
from decimal import Decimal

MINUS = r"[-−–‐‑‒－﹣]"
_VARIABLE = r"(?<![^\W\d])(?<!['’])[a-zA-Zα-ω](?![^\W\d])"  # a letter that stands alone
_FUNCTION = "sqrt|sin|cos|tan|log|ln"
_UNIT = r"(?:[kcm]?[mgslL]|mph|lbs?|oz|ft|in|hr?s?|min|st|nd|rd|th|[ap]m)\b"

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{(?!\s*\})| +([^\s${]+))")
_MARKED = re.compile(r"####(\W{0,5}\d[\W\d]*?)$", re.MULTILINE)  # as GSM8K ends a solution. A heading has words
_TEXT_COMMAND = re.compile(r"\\(?:text\w*|mbox|mathrm|mathbf)\s*\{([^{}]*)\}")
_PROSE = re.compile(
    rf"""
      (?<![\\\w]) (?<!\d\ ) (?! (?:and|or|{_FUNCTION})\b ) [^\W\d_]{{2,}} \s+ -? [\w$\\]  # a word that is no unit
    | [^\d\s] :\s | \S \ * \n \s* \w                 # a label, or a second line
    | [\u0e00-\u0eff\u3040-\u9fff]{{3}}              # Thai, Japanese or Chinese
    """,
    re.VERBOSE,
)

# Formatting that does not change a number's value. It is rewritten in this order.
_FORMATTING = {
    r"\{,\}": ",",
    r"\\!|\\(?=[$%])|<<[^<>]*>>": "",  # the last is how GSM8K notes a calculation
    r"\\[,; ()\[\]]|\\q?quad|\\displaystyle|\\end\{\w+\*?\}|~|</?\w+>": " ",
    r"(?<!\w)\*\*|\*\*(?!\w)": "",
    r"\^\{?\\circ\}?": " ",
    r"(?:(?<=[a-z]{2})|(?<=[ /][ms])) ?(?:\^\{?[23]\}?|[²³])|(?<=[ck]m)[23]\b": " ",  # a unit's power
    r"\\approx|[-=]>": "=",
    r"(?<![\d}])\\[dt]?frac\{(-?\d+)\}\{(\d+)\}": r"\1/\2",
    rf"(?<==)\s*{MINUS} ": " -",
}
_NUMBER = re.compile(
    rf"""
    (?P<sign> (?<![A-Z]{{2}}) {MINUS} [$€£]? )?      # COVID-19 has none
    (?P<digits> (?: \d{{1,3}} (?: [,\ \u00a0\u202f] \d{{3}} )+ (?!\d) | \d+ ) (?: \.\d+ )? | (?<![\w.]) \.\d+ )
    (?P<exponent> [eE] [-+]? \d{{1,3}} \b )?
    (?: / (?P<divisor> [1-9]\d* ) (?! [.,]?\d ) )?
    """,
    re.VERBOSE,
)

# A number is only a part of something if its digits follow the first of these, or are followed by the second.
_BEFORE_A_PART = re.compile(
    rf"""
    (?: (?: [\d)\]}}] | {_VARIABLE} ) \ ? (?: [+*x]+ | {MINUS} )       # these are operators only after an operand
      | [/^_√×÷·±<>≤≥≠{{] | [<>!]= | \d\ :                             # and these always
      | \\[a-zA-Z]+ [(\[]? | (?: {_FUNCTION} | \d | {_VARIABLE} ) \(   # a function
      | minus | negative | 负 | 分之
    ) \ ? {MINUS}? \Z
    | (?: \d [.,:'’\ ] | {_VARIABLE} ) \Z                              # 9,5 and 9:30 and 2 3/4 and x2
    """,
    re.VERBOSE,
)
_AFTER_A_PART = re.compile(
    rf"""
      (?! {_UNIT} ) [a-zA-Z]{{1,3}} \b | [(^_²³½¼¾α-ω] (?![α-ω])       # a factor or a power, as in 3x and 5²
    | [.,]? \ ? \\[a-zA-Z] | \ (?: {_FUNCTION} | pi ) \b               # a function or a constant
    | \ ? (?: [+*/×÷·<>] | {MINUS} ) \ ? (?: {_VARIABLE} | [\\(√] )    # an operator and its operand
    | \ ? (?: (?i: hundred|thousand|million|billion|trillion ) | [百千万萬亿億만억] )
    """,
    re.VERBOSE,
)
_OF_A_LIST = re.compile(rf"(?:\d|{_VARIABLE}), {MINUS}?\d++(?! [a-z]{{2}})|[(\[]{MINUS}?\d+,\d+[)\]]")

# An answer that stands alone may have a name before it, as in x = 5 and (B) 5, and a unit after it.
_NAME = re.compile(r"\A[\s$]*+(?:[a-zA-Z]\s*=|[^a-zA-Z]*=|\([A-E]\))")
_MORE_THAN_A_UNIT = re.compile(r"[!|]|\b[abcnxyz]{1,2}\b")


def number_in(text: str, is_reference: bool = False) -> Decimal | None:
    """Return the number in the last box, or after ####, or else the last one. A formula or a list has no value."""
    marked = _last_box(text) or _last_marked(text)
    stands_alone = bool(marked) or (is_reference and not _is_prose(text))
    text = _TEXT_COMMAND.sub(r" \1 ", marked or text)
    if stands_alone:
        text = "=" + _NAME.sub("", text)
    for formatting, plain in _FORMATTING.items():
        text = re.sub(formatting, plain, text)
    text = re.sub(" +", " ", text)

    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return None
    last = numbers[-1]
    before, after = text[: last.start("digits")], text[last.end() :]
    if _BEFORE_A_PART.search(before[-20:]) or _AFTER_A_PART.match(after):
        return None
    if any(found.end() >= last.end("digits") for found in _OF_A_LIST.finditer(text)):
        return None
    if stands_alone and (re.search(r"[\da-zA-Z]", before) or _MORE_THAN_A_UNIT.search(after)):
        return None

    value = Decimal(re.sub(r"[,\s]", "", last["digits"]) + (last["exponent"] or ""))
    if last["divisor"]:
        value /= Decimal(last["divisor"])
    return value.copy_negate() if last["sign"] else value


def is_formula(reference: str) -> bool:
    has_mathematics = re.search(rf"[\d\\^]|{_VARIABLE} ?[-+*/] ?{_VARIABLE}", reference)
    return bool(has_mathematics) and number_in(reference, is_reference=True) is None


def for_math_verify(text: str) -> str:
    """Put a bare answer in a box. math-verify looks for mathematics in prose, and in 3x^2 + 1 it would find 1.

    In prose with no box, math-verify picks the answer. It finds none that touches Chinese or Japanese text.
    """
    marked = _last_marked(text)
    if has_box(text) or (_is_prose(text) and not marked):
        return text

    # In a box, 2 000 and 18°C would be products.
    answer = re.sub("</?answer>", "", marked or text).strip().removesuffix(".")
    plain = None if re.search(r"[\\%=]|\d[eE/a-z]", answer) else number_in(answer, is_reference=True)
    return f"\\boxed{{{answer if plain is None else format(plain, 'f')}}}"


def has_box(text: str) -> bool:
    return bool(_BOX.search(text))


def _last_box(text: str) -> str:
    """Return what the last box holds. One that was cut off keeps its brace, and so is no number."""
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return ""
    if boxes[-1][1]:  # it has no braces
        return boxes[-1][1]
    start = boxes[-1].end()
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", text[start:]):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[start : start + brace.start()]
    return text[start - 1 :]


def _last_marked(text: str) -> str:
    return next(reversed(_MARKED.findall(text)), "")


def _is_prose(text: str) -> bool:
    return bool(_PROSE.search(_TEXT_COMMAND.sub("", text)))
