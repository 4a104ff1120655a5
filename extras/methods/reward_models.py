"""Reward models, as transformers' AutoModelForSequenceClassification has them: exporting one, and --reward MODEL.

Such a model has a matrix named `score`, which reads the final state of the last token that is not a pad.
"""

import json
import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

import masks
from extras.methods.frozen_models import FrozenModel
from run import Run
from support import UserError
from support.models import model_files
from support.options import Options
from support.rows import chat

_NEW_PAD = "<|pad|>"
_TOKENS_AT_ONCE = 4096


def export_as_classifier(run: Run) -> None:
    """Change the config and the tokenizer, so that transformers reads the token that training reads: the end token.

    That drops the head, and may add a token. So build the model again afterwards.
    """
    tok = run.tok
    ends = model_files.stop_ids(run.origin, tok)
    if tok.pad_id in ends:  # transformers would pass over it, and read the token before
        in_use = {*ends, *tok.prefix, *chat.marker_ids(tok)}
        spare = [token for token, token_id in tok.special.items() if token_id not in in_use]
        tok.named["pad_token"] = spare[0] if spare else _NEW_PAD
    tok.add([tok.named["pad_token"]])

    # Many templates write a newline after a turn's end token. A whole chat must not end with that.
    after_the_end = chat.template(tok).trailer.removeprefix(chat.template(tok).end) if tok.template else ""
    if after_the_end:
        tok.template = _without_ending(tok.template, after_the_end)

    config = run.origin.config
    family = re.sub("For[A-Z].*|LMHeadModel", "", (config.get("architectures") or [""])[0])
    config["architectures"] = [f"{family}ForSequenceClassification"]
    config |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}, "pad_token_id": tok.pad_id}


def _without_ending(template: str, ending: str) -> str:
    body = template.removesuffix("\n")  # Jinja drops a template's last newline
    has_ending = f"not add_generation_prompt and whole_chat.endswith({json.dumps(ending)})"
    result = f"whole_chat[:-{len(ending)}] if {has_ending} else whole_chat"
    return "{% set whole_chat %}\n" + body + "{% endset %}{{ " + result + " }}"


class RewardModel:
    """A reward function that scores each prompt and its reply with a model."""

    def __init__(self, name: str, options: Options) -> None:
        self.frozen = FrozenModel(name)
        if "score.weight" not in self.frozen.tensor_names:
            advice = "examples/reward_model.py trains one."
            raise UserError(f"--reward {name} is not a reward model, since it has no score.weight. {advice}")
        score = nn.Linear(self.frozen.config.width, 1, bias=False, device="meta")
        self.frozen.load(options, torch.device(options.device), score=score)

    def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        sequences = list(map(self._ids, prompts, completions))
        count = max(_TOKENS_AT_ONCE // max(map(len, sequences)), 1)
        groups = [sequences[start : start + count] for start in range(0, len(sequences), count)]
        return [score for group in groups for score in self._scores(group)]

    def _ids(self, prompt: Any, completion: Any) -> np.ndarray:
        """Write a chat with the reward model's own template and no tools, and give plain text its end token."""
        tok = self.frozen.tok
        if isinstance(prompt, str):
            ids = [*tok.encode(prompt + completion), tok.eos_id]
        else:
            template = chat.template(tok)
            messages, variables, _ = template.escape(prompt + completion, {})  # a reply must not forge a turn
            [ids] = tok.encode_parts([template.render(messages, variables, prompt=False)], escaped=True)

        while len(ids) > 1 and ids[-1] == self.frozen.origin.text_config.get("pad_token_id"):
            ids.pop()
        return np.array(ids[-self.frozen.origin.position_limit :])

    def _scores(self, sequences: list[np.ndarray]) -> list[float]:
        shares = not any(layer.rope and layer.rope.beyond for layer in self.frozen.config.layers)
        forest = replace(masks.lay_out(sequences, shares), lengths=list(map(len, sequences)))
        ends = masks.to_device(np.array([path[-1] for path in forest.paths]), self.frozen.device)
        score = self.frozen.model.get_submodule("score")
        return self.frozen.read(forest, ends, lambda head, hidden: score(hidden)).flatten().tolist()
