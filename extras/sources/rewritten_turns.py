"""Find a turn whose chat does not start with its generation prompt, or loses some of the reply.

Mistral's template moves the system message to the last question, and DeepSeek's deletes reasoning. With such a
template, the reply is what it writes for the turn after a stub question.
"""

import json
import re
from functools import lru_cache
from os.path import commonprefix

from support import BadRow
from support.rows import chat
from support.rows.chat import SECOND_BLOCK, WAY_OUT, Template, Turn, Variables
from support.rows.messages import Message

_UNFINISHED_TAG = re.compile(r"<[^<>]*\Z|\[[^\[\]]*\Z")
_OPEN_TAG = re.compile(r"(<[\w:]+>)(\s*)\Z")
_TEMPLATES_OWN_BLOCK = re.compile(r"\A\s*(?:<think>)?\s*</think>\s*(?=<think>)")


def find_turn(template: Template, prompts: list[tuple[str, Variables]], message: Message, variables: Variables) -> Turn:
    """Return the turn after one of the generation `prompts`, each of which comes with what was switched for it."""
    errors = []
    for prompt, switched in reversed(prompts) if chat.has_reasoning(message) else prompts:
        try:
            reply, end = _reply_after_stub(template, prompt, message, variables | switched)
            return Turn(prompt, reply, end, switched)
        except BadRow as error:
            errors.append(error)
    if str(errors[0]) != SECOND_BLOCK:
        raise errors[0]
    if template.names.isdisjoint(chat.THINKING) or len(prompts) > 1:
        raise BadRow(f"{SECOND_BLOCK}; remove the reasoning, or {WAY_OUT}")
    raise BadRow(f"{SECOND_BLOCK}; remove the reasoning, or do not switch thinking off for this row")


def _reply_after_stub(template: Template, prompt: str, message: Message, variables: Variables) -> tuple[str, str]:
    """Return the reply and the token that ends its turn."""
    head, opener = _opening(template, chat.settings_of(variables))
    written = template.stub_turn(message, variables)
    if not written.startswith(head):
        problem = f"the chat template does not write this turn after its generation prompt, which ends {head[-40:]!r}"
        raise BadRow(SECOND_BLOCK if "</think>" in head and chat.has_reasoning(message) else f"{problem}; {WAY_OUT}")
    reply, end = template.cut_at_end(written.removeprefix(head), message)
    reply = _TEMPLATES_OWN_BLOCK.sub("", reply)  # an empty one, where the content brings its own

    # A tag that the prompt leaves open is not written again. Anything else that only the prompt has is just prompt.
    tag = _OPEN_TAG.search(prompt[-chat.SEAM :])
    if tag and reply.lstrip().startswith(tag[1]):
        reply = reply.lstrip().removeprefix(tag[1]).removeprefix(tag[2])
    elif tag and tag[1] in opener and f"</{tag[1][1:]}" not in reply:
        problem = f"the chat template opens each reply with {tag[1]}, and this one does not start with it"
        raise BadRow(f"{problem}; start the content with reasoning in that tag, or {WAY_OUT}")
    elif not tag and opener.strip() and prompt.endswith(opener) and message.get("reasoning_content"):
        raise BadRow(SECOND_BLOCK)

    fault = chat.fault_of(prompt, reply, message)
    if fault:
        raise BadRow(fault)
    return reply, end


@lru_cache(64)
def _opening(template: Template, settings: str) -> tuple[str, str]:
    """Return the head and the opener that follow a question Q. With a reply R, a template like DeepSeek's writes:

    the generation prompt    <|User|>Q<|Assistant|><think>       Q, head, opener
    the whole chat           <|User|>Q<|Assistant|>R<|end|>      Q, head, R, trailer
    """
    variables = template.needs | json.loads(settings)
    _, _, invitation = template.render(template.stub, variables).partition(chat.QUESTION)
    head = commonprefix([invitation, template.stub_turn(chat.STUB_REPLY, variables)])
    if head != invitation:  # <think> and </think> start alike, but have nothing in common
        head = _UNFINISHED_TAG.sub("", head)
    return head, invitation.removeprefix(head)
