"""Distil a frozen --teacher: lower the KL divergence between its next-token distributions and the student's.

It takes train.py's options. By default the student learns at the data's targets, by KL(teacher || student). With
--objective on_policy it replies to the data's prompts, and learns on its own replies, by KL(student || teacher).

python examples/distill.py --model HuggingFaceTB/SmolLM2-135M --data examples/demo.jsonl --output_dir student \\
    --teacher HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the folder of train.py

from torch import Tensor

import losses
import train
from extras.methods.frozen_models import FrozenModel
from model import Table
from support import UserError
from support.batch import Batch, Totals
from support.options import DEFAULTS_UNDER, Options, free, recipe

# An objective that takes prompts is given the model's own replies. `customize` replaces its loss.
losses.OBJECTIVES["on_policy"] = losses.Objective(losses.sft, takes="prompts")
DEFAULTS_UNDER["on_policy"] = {"beta": 0.0, "temperature": 1.0}


@dataclass(frozen=True)
class DistillOptions(Options):
    objective: str = recipe("sft", "Learn at the targets, or on its own replies.", choices="sft on_policy")
    teacher: str = free("", "The model to learn from: a folder, an adapter or a hub id. It has no default.")


def distillation_loss(
    teacher: FrozenModel, batch: Batch, totals: Totals, options: Options, head: Table, hidden: Tensor
) -> losses.Figures:
    their_head, their_hidden = teacher.head_and_hidden(batch)
    vocab = min(head.config.vocab, their_head.config.vocab)  # an embedding may have spare rows, of no token

    # It is called for a chunk of the targets at a time, so neither model's logits ever exist in full.
    def divergence(head: Table, projected: Tensor, part: slice) -> Tensor:
        student = head.logits(projected)[:, :vocab].float().log_softmax(1)
        wanted = their_head(their_hidden[part])[:, :vocab].float().log_softmax(1)
        if options.objective == "on_policy":
            return (student.exp() * (student - wanted)).sum(1)
        return (wanted.exp() * (wanted - student)).sum(1)

    return {"loss": losses.weighted_sum(head, hidden, divergence, batch.weights) / totals.weight}


def customize(run: Any) -> None:
    name = run.options.teacher
    if not name:
        raise UserError("Give --teacher: the model to learn from.")
    teacher = FrozenModel(name)
    if teacher.tok.backend.get_vocab() != run.tok.backend.get_vocab():
        raise UserError(f"--teacher {name} has another vocabulary than the student, with its added tokens.")

    teacher.load(run.options, run.device)
    run.training_inputs["the teacher"] = teacher.fingerprint  # a resumed run must have the same
    run.loss = partial(distillation_loss, teacher)


if __name__ == "__main__":
    train.launch(customize, DistillOptions, __doc__)
