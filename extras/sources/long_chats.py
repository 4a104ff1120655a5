"""Render a long chat in linear time, where rendering each turn's whole context would take quadratic time.

Most templates write each message from only that one, its neighbours and the chat's first few. With such a template, a
turn can be found from a short excerpt of the chat. Each result is checked against one render of the whole chat, so
this file adds only speed.

ChatML and the templates of SmolLM2, Llama 2 and 3.1, Qwen2.5, Gemma 2 and 3, Phi and Granite are of this kind. Even
with those, the time is quadratic from the first turn that fails the check, or that needs thinking switched.
"""

from contextlib import suppress
from functools import lru_cache
from os.path import commonprefix

import jinja2
from jinja2 import nodes

from support import BadRow, UserError
from support.rows.chat import SEAM, Template, Turn, Variables, find_turn
from support.rows.messages import Message

_EXCERPT = 4  # messages that are kept on each side of an excerpt's gap

# With these names a template can count messages, or read distant ones. The idioms below use them and do neither.
_NONLOCAL_NAMES = {"messages", "loop_messages", "loop", "namespace", "cycler", "joiner"}
_IDIOMS = jinja2.Environment().parse(
    "{{ loop.first }}{{ loop.last }}{{ loop.index0 == 0 }}{{ loop.index0 % 2 }}{{ messages | length != 0 }}"
    "{{ messages[0] }}{{ messages[loop.index0 - 1] }}{{ messages[loop.index0 + 1] }}"
    "{% set messages = messages[1:] %}{% set loop_messages = messages[1:] %}{% set loop_messages = messages %}"
)
_LOCAL_NODES = [*_IDIOMS.body[0].iter_child_nodes(), *_IDIOMS.body[1:]]


def transcript(template: Template, messages: list[Message], variables: Variables) -> str:
    """Render the whole chat, as far as a generation prompt changes nothing. Return "" if excerpts cannot be used."""
    if _writes_locally(template) and template.splits:
        with suppress(UserError):  # the turn that is at fault raises it, if that turn is reached
            template.require_whole(messages, variables)
            return commonprefix([template.render(messages, variables, prompt) for prompt in (True, False)])
    return ""


def turn_from_excerpt(
    template: Template, messages: list[Message], last: int, index: int, last_prompt: str, variables: Variables
) -> Turn | None:
    """Find the turn at `index` from an excerpt of the chat. `last` is the index of the turn before it, or 0."""
    gap = max(last - 2 * _EXCERPT, 0) // 2 * 2  # even, since a template may check that roles alternate
    excerpt = messages[: min(_EXCERPT, last)] + messages[_EXCERPT + gap : last]
    with suppress(BadRow):
        before = template.render(excerpt, variables) if last else ""
        turn = find_turn(template, excerpt + messages[last:index], messages[index], variables)
        added = turn.prompt.removeprefix(before)
        has_same_seam = turn.prompt[-SEAM:] == (last_prompt[-SEAM:] + added)[-SEAM:]
        if turn.prompt.startswith(before) and has_same_seam and not turn.switched:
            return turn._replace(prompt=added, continues=last > 0)
    return None


@lru_cache(maxsize=8)
def _writes_locally(template: Template) -> bool:
    return _is_local(template.jinja.environment.parse(template.source))


def _is_local(node: nodes.Node, depth: int = 0) -> bool:
    if isinstance(node, nodes.Name):
        return node.name not in _NONLOCAL_NAMES
    is_main_loop = depth == 1 and isinstance(node, nodes.For) and isinstance(node.iter, nodes.Name) and not node.test
    children = node.iter_child_nodes(exclude=["iter"] if is_main_loop else [])
    return node in _LOCAL_NODES or all(_is_local(child, depth + 1) for child in children)
