"""Add a loss on a middle layer's states to any objective, and log it as hidden_loss. It takes train.py's options.

The loss here is the states' mean square, which keeps the residual stream small.

python examples/hidden_loss.py --model HuggingFaceTB/SmolLM2-135M --data examples/demo.jsonl --output_dir small
"""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the folder of train.py

from torch import Tensor

import losses
import train
from model import Table
from support import UserError
from support.batch import Batch, Totals
from support.options import Options, recipe


@dataclass(frozen=True)
class HiddenOptions(Options):
    hidden_layer: int | None = recipe(
        None, "Read the states after this many blocks, where 0 is the embedding. By default it is half of them."
    )
    hidden_weight: float = recipe(1e-3, "The weight of hidden_loss in the loss.")


def with_hidden_loss(batch: Batch, totals: Totals, options: Any, head: Table, hidden: Tensor) -> losses.Figures:
    figures = losses.objective(batch, totals, options, head, hidden)

    # There is a state for every token of every sequence, be it a prompt's or a target.
    states = batch.states[options.hidden_layer].float()
    squares = states.square().mean(1) * batch.states.real

    # Divided by the whole step's count, it adds up to the same mean however the step is split.
    figures["hidden_loss"] = squares.sum() / totals.tokens
    figures["loss"] = figures["loss"] + options.hidden_weight * figures["hidden_loss"]
    return figures


def customize(run: Any) -> None:
    blocks = len(run.model.blocks)
    layer = blocks // 2 if run.options.hidden_layer is None else run.options.hidden_layer
    if layer > blocks:
        raise UserError(f"--hidden_layer is {layer}, but this model has only {blocks} blocks.")

    run.options = replace(run.options, hidden_layer=layer, output_hidden_states=True)
    run.loss = with_hidden_loss


if __name__ == "__main__":
    train.launch(customize, HiddenOptions, __doc__)
