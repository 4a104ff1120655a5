"""Why the same files give other tokens than they gave a stopped run: the readings that have been corrected since.

This runs only when a resume has been refused, to name the cause. It reads the sources again, and looks for the things
that reading 1 got wrong.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from support import corpus, hub, readers, sources, tokenizer
from support.formats import MASKS
from support.options import Options, cache_folder
from support.values import Number

READING = 2  # run.json records it. Raise it, and add the cause here, when a correction changes some rows' tokens

_BY_KEY = {
    "loss loss_weight loss_mask loss_scale trainable masked": "a turn's flag or weight is followed",
    f"{MASKS} seq_lengths position_ids": "masks and the edges of packed documents are followed",
    "history": "a history is read as earlier turns",
    "documents enable_thinking reasoning_effort chat_template_kwargs": "a row's variables reach the template",
    "system system_prompt instructions": "a system text is put before a raw prompt",
    "functions toolconfig input_schema": "tools are read in more forms",
    "context": "a context is put before its question",
    "instruction": "an instruction is read in every row that has one",
    "thinking reasoning reasoning_content": "reasoning is given to the template as the template reads it",
    "arguments": "a call's arguments are given as the row spells them, and a call ends at its own token",
}
_CAUSE_OF_KEY = {key: cause for keys, cause in _BY_KEY.items() for key in keys.split()}
_ROLES = ("observation", "ipython", "function", "developer", "tool_call", "tool_response", "tool_result")
_LIKE_A_TOKEN = re.compile(r"<[^<>\s]{1,30}>")
_CAUSES_NAMED = 5


def explain(options: Options) -> str:
    origin = hub.locate(options, weights=False)
    tok = tokenizer.load(origin.tokenizer, origin.config, options)
    places: dict[str, str] = {}
    for given in options.data:
        files = sources.locate(corpus.split_repeat(given).name, cache_folder(options))
        for file in files:
            if sources.container(file) in ("csv", "tsv"):
                places.setdefault("a table is read as the csv module wrote it", file.name)
        with_rows = [file for file in files if sources.container(file) != "tokens"]
        for row in readers.rows(with_rows, options, tok.eos_token, Counter()):
            for cause in _causes_in(row.value, tok):
                places.setdefault(cause, f"{row.file}, line {row.line}")

    strips_spaces = any(token["lstrip"] or token["rstrip"] for token in tok.spec["added_tokens"])
    if strips_spaces or tok.variant(joined=True, escaped=False) is not tok.backend:
        places["a reply's first token is the one that the tokenizer gives it after its prompt"] = "any row"
    if "think" in tok.template:
        places["a turn follows its own render, with thinking switched as the turn needs"] = "any chat"
    if "tool_use" in tok.other_templates:
        places["rows with tools take the template named tool_use"] = "any such row"
    if options.skip_bad_rows:
        places["some rows that were skipped as bad are read, and others refused"] = "any row"
    if not places:
        return "its files changed, or this plaintune has corrected how some of their rows are read"

    causes = [f"{cause}, as in {place}" for cause, place in places.items()][:_CAUSES_NAMED]
    way_out = "finish the run with the plaintune that began it, or give its last checkpoint as --model to a new run"
    return (
        f"unless its files changed, this plaintune has corrected how they are read: {'; '.join(causes)}. So {way_out}"
    )


def _causes_in(value: Any, tok: tokenizer.Tokenizer) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _causes_in(item, tok)
    if not isinstance(value, dict):
        return

    fields = {str(key).strip().lower(): item for key, item in value.items()}
    for key, item in fields.items():
        if key in _CAUSE_OF_KEY:
            yield _CAUSE_OF_KEY[key]
        elif isinstance(item, bool | Number) and key not in ("label", "weight", "train"):
            yield "numbers and true or false are trained as they are written"
        elif key in ("role", "from") and item in _ROLES:
            yield f"the role '{item}' is given to the template as the template reads it"
        elif key == "role" and item == "tool" and not isinstance(fields.get("content", ""), str):
            yield "a tool's result is given to the template as the row spells it"
        elif key == "type" and str(item).startswith(("reasoning", "thinking")):
            yield "a part that is reasoning is no longer glued to the answer"
        elif key in ("content", "value") and isinstance(item, str):
            tokens = set(_LIKE_A_TOKEN.findall(item))
            if tokens & tok.special.keys():
                yield "an end token in a message is kept as text"
            if "</think>" in tokens:
                yield "thinking is switched on for a turn that has reasoning"
        if key != "tools":
            yield from _causes_in(item, tok)
