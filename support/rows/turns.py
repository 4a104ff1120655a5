"""One assistant turn of a chat, to the text that the model is given and the text that it should write.

The prompt is the template's generation prompt for the messages before the turn. For the reply, in this order:

1. Render the chat through this turn. If that starts with the prompt, and loses nothing, the rest is the reply.
2. The same with thinking switched on or off, as the turn has reasoning or not.
3. The template moves or deletes text, as Mistral's does a system message. So the reply is what it writes for this
   turn after a stub question.
"""

import re
from contextlib import suppress
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple

from support import BadRow, UserError
from support.rows.messages import Message
from support.rows.sandbox import WAY_OUT
from support.rows.tokenizer import ESCAPE
from support.rows.values import as_json

if TYPE_CHECKING:
    from support.rows.chat import Template

Variables = dict[str, Any]  # a template's, beside the messages: the tools, documents, and --chat_template_kwargs

THINKING = ("enable_thinking", "thinking")  # the variables that switch it
_SEAM = 80  # characters on each side of where a prompt and its reply meet
_EXCERPT = 4  # messages that are kept on each side of an excerpt's gap
_OPEN_TAG = re.compile(r"(<[\w:]+>)(\s*)\Z")
_TWO_BLOCKS = re.compile(r"</?think>\s*<think>")
_TEMPLATES_OWN_BLOCK = re.compile(r"\A\s*(?:<think>)?\s*</think>\s*(?=<think>)")
_SECOND_BLOCK = "the turn's reasoning would make a second think block, after the chat template's own"


class Exchange(NamedTuple):
    prompt: str
    reply: str  # without `end`
    end: str  # the token that ends the turn
    switched: Variables  # those that were set in order to make it work


def exchange(template: "Template", context: list[Message], message: Message, variables: Variables) -> Exchange:
    template.require_whole([*context, message], variables)
    spelled = [template.spelling.of(one) for one in (*context, message)]
    switches = _switches(template, message, variables)

    prompts = []
    for switched in switches:
        settings = variables | switched
        prompt = template.render(spelled[:-1], variables=settings)
        whole = template.render(spelled, prompt=False, variables=settings)
        prompts.append((prompt, switched))
        if whole.startswith(prompt):
            reply, end = template.cut_at_end(whole[len(prompt) :], message)
            if not _fault(prompt, reply, message):
                return Exchange(prompt, reply, end, switched)

    if _has_reasoning(message):
        prompts.reverse()
    errors = []
    for prompt, switched in prompts:
        try:
            reply, end = _after_a_stub(template, prompt, message, variables | switched)
            return Exchange(prompt, reply, end, switched)
        except BadRow as error:
            errors.append(error)
    if str(errors[0]) != _SECOND_BLOCK:
        raise errors[0]
    if template.names.isdisjoint(THINKING) or len(switches) > 1:
        raise BadRow(f"{_SECOND_BLOCK}; remove the reasoning, or {WAY_OUT}")
    raise BadRow(f"{_SECOND_BLOCK}; remove the reasoning, or do not switch thinking off for this row")


def transcript(template: "Template", messages: list[Message], variables: Variables) -> str:
    """Render the whole chat, as far as a generation prompt changes nothing. It is empty if excerpts cannot be used."""
    if template.is_local and template.splits:
        with suppress(UserError):  # the turn that is at fault raises it, if that turn is reached
            template.require_whole(messages, variables)
            spelled = list(map(template.spelling.of, messages))
            return commonprefix([template.render(spelled, None, prompt, variables) for prompt in (True, False)])
    return ""


def continuation(
    template: "Template", messages: list[Message], last: int, index: int, last_prompt: str, variables: Variables
) -> Exchange | None:
    """Find the turn at `index` from an excerpt. Its prompt is only what it adds to that of the turn at `last`."""
    gap = max(last - 2 * _EXCERPT, 0) // 2 * 2  # even, since a template may check that roles alternate
    excerpt = messages[: min(_EXCERPT, last)] + messages[_EXCERPT + gap : last]
    with suppress(BadRow):
        before = template.render(list(map(template.spelling.of, excerpt)), variables=variables) if last else ""
        turn = exchange(template, excerpt + messages[last:index], messages[index], variables)
        added = turn.prompt.removeprefix(before)
        has_same_seam = turn.prompt[-_SEAM:] == (last_prompt[-_SEAM:] + added)[-_SEAM:]
        if turn.prompt.startswith(before) and has_same_seam and not turn.switched:
            return turn._replace(prompt=added)
    return None


def _has_reasoning(message: Message) -> bool:
    content = message["content"]
    return bool(message.get("reasoning_content")) or "</think>" in content or content.lstrip().startswith("<think>")


def _switches(template: "Template", message: Message, variables: Variables) -> list[Variables]:
    """Nothing; and then thinking as the turn has it, if the template has that switch and the user has not set it."""
    names = [name for name in THINKING if name in template.names]
    if not names or any(name in variables or name in template.kwargs for name in THINKING):
        return [{}]
    return [{}, {names[0]: _has_reasoning(message)}]


def _after_a_stub(template: "Template", prompt: str, message: Message, variables: Variables) -> tuple[str, str]:
    head, opener = template.opening(variables)
    written = template.stub_turn(message, variables)
    if not written.startswith(head):
        problem = f"the chat template does not write this turn after its generation prompt, which ends {head[-40:]!r}"
        raise BadRow(_SECOND_BLOCK if "</think>" in head and _has_reasoning(message) else f"{problem}; {WAY_OUT}")
    reply, end = template.cut_at_end(written.removeprefix(head), message)
    reply = _TEMPLATES_OWN_BLOCK.sub("", reply)  # an empty one, where the content brings its own

    # A tag that the prompt leaves open is not written again. Anything else that only the prompt has is just prompt.
    tag = _OPEN_TAG.search(prompt[-_SEAM:])
    if tag and reply.lstrip().startswith(tag[1]):
        reply = reply.lstrip().removeprefix(tag[1]).removeprefix(tag[2])
    elif tag and tag[1] in opener and f"</{tag[1][1:]}" not in reply:
        problem = f"the chat template opens each reply with {tag[1]}, and this one does not start with it"
        raise BadRow(f"{problem}; start the content with reasoning in that tag, or {WAY_OUT}")
    elif not tag and opener.strip() and prompt.endswith(opener) and message.get("reasoning_content"):
        raise BadRow(_SECOND_BLOCK)

    fault = _fault(prompt, reply, message)
    if fault:
        raise BadRow(fault)
    return reply, end


def _fault(prompt: str, reply: str, message: Message) -> str:
    """What is wrong with this reply as the message's, or "" if nothing is."""
    content = message["content"]
    if _has_reasoning(message):
        seam = prompt[-_SEAM:] + reply[:_SEAM]
        if _TWO_BLOCKS.search(seam) and not _TWO_BLOCKS.search(content[:_SEAM]):
            return _SECOND_BLOCK

    # The prompt may have written the tags that the content starts with.
    starts_with_a_tag = content.lstrip().startswith("<")
    if not holds(reply, content) and not (starts_with_a_tag and holds(prompt[-_SEAM:] + reply, content)):
        return f"the chat template would lose part of the reply {content!r:.60}; {WAY_OUT}"
    if not holds(reply, message.get("reasoning_content") or ""):
        return f"the chat template would lose reasoning_content; {WAY_OUT}"
    if not all(holds(reply, str(call["function"]["name"])) for call in message.get("tool_calls", ())):
        return f"the chat template would lose tool calls; {WAY_OUT}"
    return ""


def holds(text: str, content: str) -> bool:
    """Whether the content is in the text, whitespace aside. A template may write it as a string of JSON."""
    if content.strip() in text or as_json(content.strip())[1:-1] in text:
        return True
    return re.sub(r"\s+", "", content) in re.sub(r"\s+", "", text)


def with_reasoning_hidden(message: Message) -> tuple[Message, str]:
    """Templates that delete reasoning find it by its closing tag. Returns the message without one, and its stand-in."""
    hidden = f"</{ESCAPE}think>"
    return message | {"content": message["content"].replace("</think>", hidden)}, hidden
