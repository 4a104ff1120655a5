"""A chat's row to drafts, one for each assistant turn that is trained. turns.py finds each turn's two texts."""

import sys
from contextlib import suppress

from support import BadRow
from support.rows import chat, turns
from support.rows.job import CONTEXT, Draft, Job, Part
from support.rows.messages import SPELLED, USUAL, Message, read_tools
from support.rows.sandbox import WAY_OUT
from support.rows.turns import Variables
from support.rows.values import as_json, as_list, as_object, is_blank, with_booleans

# A row's keys that are given to the template, beside its tools and the names in --chat_template_kwargs.
VARIABLES = "documents enable_thinking reasoning_effort chat_template_kwargs"
MARKERS_NOTE = "markers kept as text"

_READ_KEYS = {"role", "content", "tool_calls", "reasoning_content", "weight", SPELLED}  # of a message
_OF_A_RESULT = {"tool_call_id", "name"}  # these only pair a tool's result with its call
_KEYS_NOTED = 8  # of one row
_LONG_CHAT = 32  # messages. With no more, it is faster to render each turn's whole context than excerpts
_LONG_TOKEN = 8  # characters. A text with no more than this for each token of the limit is not worth measuring
_LONGEST_TOKEN = 32  # on average, so that the start of a longer text is enough to measure


def conversation(job: Job, messages: list[Message], start: int = 0) -> list[Draft]:
    """A draft for each assistant turn from `start` on. `encoding.add_turn` joins those that continue one another."""
    variables = _variables(job)
    template = chat.template(job.tok, has_tools="tools" in variables)
    if "system" in job.row and job.text("system") not in ("", messages[0]["content"] if messages else ""):
        job.notes.append("ignored the row's 'system', since the chat has its own")
    for name in sorted(variables.keys() - template.names - {"tools"})[:_KEYS_NOTED]:
        job.notes.append(f"the chat template has no variable {name:.30}")

    messages, variables, job.markers, special = template.escape(messages, variables)
    if job.markers:
        job.notes.append(MARKERS_NOTE)
    for token in sorted(special)[:_KEYS_NOTED]:
        job.notes.append(f"{token} in a message, kept as a special token")
    if job.is_prompt:
        return [_prompt_alone(template, messages, start, variables)]

    # A long chat's turns come from excerpts, for as long as their prompts agree with a render of the whole chat.
    whole = turns.transcript(template, messages, variables) if len(messages) - start > _LONG_CHAT else ""
    last = 0  # the index of the last trained turn
    prompt = ""  # and its prompt
    drafts: list[Draft] = []
    for index, message in enumerate(messages):
        if not _is_trained(job, message, index) or index < start:
            continue
        if not drafts:
            _require_documents(template, messages[:index], variables)
        turn = turns.continuation(template, messages, last, index, prompt, variables) if whole else None
        if not turn or not whole.startswith(turn.prompt, len(prompt)):
            turn = turns.exchange(template, messages[:index], message, variables)
            whole = prompt = ""
        prompt += turn.prompt
        last = index
        for name, is_on in turn.switched.items():
            job.notes.append(f"a turn that needs {name} {'true' if is_on else 'false'}, and was given it")
        continued = drafts[-1] if drafts and whole else None
        drafts.append(_draft_of(turn, message.get("weight", 1.0), template, job, continued))
        if _is_far_too_long(job, prompt):
            break  # this turn cannot fit, so the later ones need not be rendered

    if messages and messages[-1]["role"] != "assistant":
        job.notes.append("messages after the last reply left out")
    _note_unwritten_keys(job, template, messages, variables)
    return drafts


def _variables(job: Job) -> Variables:
    """The row's own, which override --chat_template_kwargs."""
    kwargs = job.tok.template_kwargs
    variables = {name: kwargs[name] for name in ("tools", "documents") if kwargs.get(name)}  # these must not be lost
    for name in (*VARIABLES.split(), *kwargs, "tools"):
        if not is_blank(job.row.get(name.lower())):
            variables[name] = job.row[name.lower()]
    if not variables:
        return variables

    own = as_object(variables.pop("chat_template_kwargs", {}), "chat_template_kwargs")
    variables |= {name: value for name, value in own.items() if value is not None}
    variables = with_booleans(variables)

    if "documents" in variables:
        variables["documents"] = as_list(variables["documents"], "documents")
    tools = read_tools(variables.pop("tools", None))
    return variables | {"tools": tools} if tools else variables


def _is_trained(job: Job, message: Message, index: int) -> bool:
    role = message["role"]
    if role not in USUAL and role != "developer":
        job.notes.append(f"unknown role '{role:.20}', kept as context")
    if role != "assistant":
        if message.get("weight"):
            job.notes.append(f"a weight on a message of role '{role:.20}', which is never trained")
        return False
    if message.get("weight") == 0:
        job.notes.append("a reply marked as not to be trained, kept as context")
        return False
    if index == 0:
        job.notes.append("an opening reply, with no prompt, kept as context")
        return False
    if is_empty([message]):
        job.notes.append("empty reply")
    return True


def is_empty(reply: str | list[Message]) -> bool:
    if isinstance(reply, str):
        return not reply.strip()
    return not any(message["content"].strip() or "tool_calls" in message for message in reply)


def _draft_of(turn: turns.Exchange, weight: float, template: chat.Template, job: Job, continued: Draft | None) -> Draft:
    # The last part of a continued prompt is cut again with the new text. An end token that it skips is no new part.
    tail = continued.parts[-2] if continued else Part("")
    parts = _prompt_parts(f"{tail.text}{turn.prompt}", template)[tail.skip :]
    after = str(parts[-1].text)[-CONTEXT:]
    if template.splits:
        parts.append(Part(turn.reply + turn.end, weight, joined=True, after=after))
    else:
        parts.append(Part(turn.reply, weight, joined=True, after=after))
        parts.append(Part([job.tok.added[turn.end]], weight))
    return Draft(parts, bos=False, continues=bool(continued))


def _prompt_parts(prompt: str, template: chat.Template) -> list[Part]:
    """Cut at the ends of turns, so that a turn is tokenized once however many prompts of the batch hold it."""
    end = template.end
    if not template.splits or end not in prompt:
        return [Part(prompt)]

    # A tokenizer treats the start of a text specially. So each later piece is encoded after the end token, as it is
    # in the whole prompt, and that token's id is then skipped: the piece before has it. Interned, it is held once too.
    first, *middle, last = prompt.split(end)
    parts = [Part(sys.intern(first + end))]
    for piece in middle:
        parts.append(Part(sys.intern(end + piece + end), skip=1))
    parts.append(Part(end + last, skip=1))
    return parts


def _is_far_too_long(job: Job, prompt: str) -> bool:
    limit = job.options.max_seq_length
    if not limit or len(prompt) <= _LONG_TOKEN * limit:
        return False
    return len(job.tok.encode(prompt[: _LONGEST_TOKEN * limit])) > limit


def _prompt_alone(template: chat.Template, messages: list[Message], start: int, variables: Variables) -> Draft:
    """It asks for the reply at `start`; or else for the chat's next reply, or for its last one again."""
    stop = start or len(messages)
    while not start and stop and messages[stop - 1]["role"] == "assistant":
        stop -= 1
    context = messages[:stop]
    if not context:
        raise BadRow("a chat needs messages, with one to reply to")

    # Where the row has its reply, thinking is switched as training would switch it.
    has_reply = not is_empty(messages[stop : stop + 1])
    if has_reply:
        with suppress(BadRow):
            variables = variables | turns.exchange(template, context, messages[stop], variables).switched
    template.require_whole(context, variables)
    _require_documents(template, context, variables)
    if context[-1]["role"] == "assistant" and not has_reply:
        return Draft([Part(_left_open(template, context, variables))], bos=False)
    text = template.render(list(map(template.spelling.of, context)), prompt=True, variables=variables)
    return Draft([Part(text)], bos=False)


def _left_open(template: chat.Template, messages: list[Message], variables: Variables) -> str:
    """A prompt that ends with an assistant's message has begun the reply, and the model goes on from there."""
    whole = _render(template, messages, variables)
    begun = messages[-1]["content"]
    for text in (begun, begun.strip()):  # some templates trim a message
        start = whole.rfind(text)
        if text.strip() and start >= 0:
            return whole[: start + len(text)]
    raise BadRow("its prompt ends with an assistant's message, which the chat template does not write as it is")


# What the template leaves out


def _render(template: chat.Template, messages: list[Message], variables: Variables) -> str:
    is_prompt = messages[-1]["role"] != "assistant"
    return template.render(list(map(template.spelling.of, messages)), prompt=is_prompt, variables=variables)


def _require_documents(template: chat.Template, context: list[Message], variables: Variables) -> None:
    if "documents" not in variables:
        return
    prompt = _render(template, context, variables)
    for document in variables["documents"]:
        fields = document.values() if isinstance(document, dict) else [document]
        text = max((field for field in fields if isinstance(field, str)), key=len, default="")
        if not turns.holds(prompt, text):
            problem = f"the chat template would lose its documents, such as {as_json(document):.60}"
            raise BadRow(f"{problem}; --columns documents= ignores them, or {WAY_OUT}")


def _note_unwritten_keys(job: Job, template: chat.Template, messages: list[Message], variables: Variables) -> None:
    keys: set[str] = set()
    for message in messages:
        if len(message) > 2:
            keys |= message.keys() - _READ_KEYS - (_OF_A_RESULT if message["role"] == "tool" else set())
    if not keys:
        return

    def render_without(left_out: set[str]) -> str | None:
        kept = [{key: message[key] for key in message if key not in left_out} for message in messages]
        with suppress(BadRow):
            return _render(template, kept, variables)
        return None

    whole = render_without(set())
    are_all_unwritten = render_without(keys) == whole
    for key in sorted(keys)[:_KEYS_NOTED]:
        if are_all_unwritten or render_without({key}) == whole:
            job.notes.append(f"ignored the message key '{key:.30}'")
