"""Split a sampled reply into its reasoning and its content.

The markers are learned from the model's own chat template: it renders a probe message, with a sentinel as its reasoning
and another as its content, and what it writes around the two are the markers. For gpt-oss that gives:

    <|channel|>analysis<|message|>  REASONING  <|end|><|start|>assistant<|channel|>final<|message|>  CONTENT
    the opener                                 the closer, which ends with the header of a reply that has no reasoning
"""

import re
from os.path import commonprefix
from typing import NamedTuple

from extras.sources.prompts import TAG
from support.rows import chat
from support.rows.chat import ANSWER, QUESTION, Template
from support.rows.messages import Message
from support.rows.tokenizer import Tokenizer

_THOUGHT = "Zq2Zq"
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
_UNFINISHED_TAG = re.compile(r"<[^<>]*\Z|\[[^\[\]]*\Z")


class Markers(NamedTuple):
    opener: str
    closer: str
    header: str = ""


# Some models think in these though their template never writes them, as R1's and some of Gemma 4's do not.
USUAL = [Markers("<think>", "</think>"), Markers("[THINK]", "[/THINK]"), Markers("<|channel>thought", "<channel|>")]


class Parts(NamedTuple):
    whole: str  # with the markers, and with the opener if the prompt wrote that
    reasoning: str
    content: str  # empty if the reply ends while it thinks
    is_opened: bool = False  # by the prompt


class Splitter:
    """What is known of how one tokenizer's model marks its reasoning."""

    def __init__(self, tok: Tokenizer) -> None:
        self.tok = tok
        self.head, learned = _learn(chat.template(tok)) if tok.template else ("", [])
        self.patterns = [_pattern_for(markers) for markers in learned + USUAL]
        self.own = learned[0] if learned else None  # the markers that the template writes
        self.header_tags = TAG.findall(self.own.header) if self.own else []

    def split(self, prompt: str, ids: list[int]) -> Parts:
        """`ids` are the reply's, without the token that stopped it. `prompt` has its special tokens spelled."""
        opener = self._left_open_by(prompt)
        whole = opener + self.tok.decode(ids)
        if not self._markers_in(whole):
            text = self.tok.plain_text(ids)
            return Parts(text, "", text)

        _, reasoning, content, _ = self.split_text(whole)
        for token, token_id in self.tok.special.items():
            if token in whole and token_id in ids:
                reasoning, content = reasoning.replace(token, ""), content.replace(token, "")
        return Parts(whole, reasoning, content, bool(opener))

    def split_text(self, text: str) -> Parts:
        """The content is what follows the last marker, if that is a closer."""
        found = self._markers_in(text)
        if not found:
            return Parts(text, "", text)
        last = found[-1]
        start = last.end() if last["closer"] else len(text)
        return Parts(text, last.re.sub("", text[:start]).strip(), text[start:].lstrip())

    def split_reasoning(self, prompt: str, text: str) -> tuple[str, str]:
        """Return a reply's reasoning and the rest. If the template has no place for reasoning, all is the rest."""
        whole = self._left_open_by(prompt) + text
        opener = re.match(rf"\s*{_loosely(self.own.opener)}", whole) if self.own and self.own.opener else None
        if not self.own or not opener:
            return "", whole
        reasoning, _, rest = whole[opener.end() :].partition(_first_tag(self.own.closer) or self.own.closer)
        return reasoning.strip(), rest.lstrip()

    def content_of(self, rest: str, has_calls: bool) -> str:
        """Return what a reply says beside its reasoning and its calls, with no header and no special token."""
        if self.header_tags:  # what comes before a call is the start of the call's own header
            rest = "" if has_calls else rest.rpartition(self.header_tags[-1])[2]
        for token in self.tok.special:
            rest = rest.replace(token, "")
        return rest.strip() if has_calls else rest

    def _markers_in(self, text: str) -> list[re.Match[str]]:
        """Return the markers of the kind that comes first. Inside a block, another kind's are only words."""
        by_kind = filter(None, [list(pattern.finditer(text)) for pattern in self.patterns])
        return min(by_kind, key=lambda found: found[0].start(), default=[])

    def _left_open_by(self, prompt: str) -> str:
        """Return the opener that the prompt's last turn leaves open, with the white space after it, or ""."""
        is_chat = bool(self.head) and self.head in prompt
        turn = prompt.rpartition(self.head)[2] if is_chat else prompt
        found = self._markers_in(turn)
        if not found or found[-1]["closer"]:
            return ""

        # Raw text may only mention the tag. It opens a block at the very end, or at the start of a line or a turn.
        before, after = turn[: found[-1].start()], turn[found[-1].end() :]
        starts_a_turn = before.rstrip(" ").endswith(("\n", ":", ">")) and not after.startswith((".", ","))
        if is_chat or not after.strip() or starts_a_turn:
            return found[-1][0] + after.removesuffix(after.lstrip())
        return ""


def _learn(template: Template) -> tuple[str, list[Markers]]:
    """Return the text that heads an assistant's turn, and the markers if the template writes any reasoning."""

    def after_question(*reply: Message) -> str:
        variables = template.needs | dict.fromkeys(chat.THINKING, True)
        return template.try_render([*template.stub, *reply], variables, prompt=not reply).partition(QUESTION)[2]

    thinking = chat.STUB_REPLY | {"reasoning_content": _THOUGHT}
    before, _, after = after_question(thinking).partition(_THOUGHT)
    closer = after.partition(ANSWER)[0].strip()
    if not after:  # Gemma 4's writes it only beside a call
        before, _, after = after_question(thinking | {"tool_calls": [_CALL]}).partition(_THOUGHT)
        closer = _first_tag(after.lstrip())

    plain = after_question(chat.STUB_REPLY).partition(ANSWER)[0]
    head = _UNFINISHED_TAG.sub("", commonprefix([after_question(), plain]))

    # Where the prompt opens a block and every reply has one, the opener is common to both, but is no part of the head.
    tags = TAG.findall(head)
    if tags and _letters_of(tags[-1]) == _letters_of(_first_tag(closer) or "think"):
        head = head.rpartition(tags[-1])[0]
    if not closer:
        return head.strip(), []

    header = plain.removeprefix(head).strip()
    markers = Markers(before.removeprefix(head).strip(), closer, header if closer.endswith(header) else "")
    return head.strip(), [markers]


def _pattern_for(markers: Markers) -> re.Pattern[str]:
    """Match a closer or else an opener. Any other use of the opener's first tag, as for a tool call, is no content."""
    header = _loosely(markers.header)
    tags = TAG.findall(markers.header)
    if len(tags) > 1:  # a real header may name more than the probe's, such as a format
        header = ".{0,40}?".join(map(_loosely, markers.header.rpartition(tags[-1])[:2]))

    closers = filter(None, [_loosely(markers.closer), header])
    openers = filter(None, [_loosely(markers.opener), _loosely(_first_tag(markers.opener))])
    return re.compile("|".join([f"(?P<closer>{'|'.join(closers)})", *openers]))


def _first_tag(text: str) -> str:
    found = TAG.match(text)
    return found[0] if found else ""


def _letters_of(tag: str) -> str:
    return re.sub(r"\W", "", tag)


def _loosely(text: str) -> str:
    """Return a pattern for a marker with any white space, or none, where it has some."""
    return r"\s*".join(map(re.escape, text.split()))
