"""Train a reward model: a scalar head on a reply's end token, which should score the chosen above the rejected.

It takes train.py's options. transformers' AutoModelForSequenceClassification loads the export, and so does --reward.

python examples/reward_model.py --model HuggingFaceTB/SmolLM2-135M --data examples/pairs.jsonl --output_dir judge
"""

import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the folder of train.py

import torch.nn.functional as F
from torch import Tensor, nn

import losses
import train
from extras.methods import reward_models
from model import Table
from run import Run
from support.batch import Batch, Totals
from support.options import Options, recipe

# The record says which examples the rows become. `customize` replaces its loss.
losses.OBJECTIVES["reward"] = losses.Objective(losses.sft, takes="pairs")


@dataclass(frozen=True)
class RewardOptions(Options):
    objective: str = recipe("reward", "The Bradley-Terry loss on preference pairs.", choices="reward")


def bradley_terry(
    score: nn.Module, batch: Batch, totals: Totals, options: Options, head: Table, hidden: Tensor
) -> losses.Figures:
    last_states = batch.states[-1][batch.states.ends]  # (pairs, 2, width), with the chosen reply first
    rewards = score(last_states).squeeze(2).float()
    margin = losses.margin(rewards)
    of_each_pair = {
        "loss": -F.logsigmoid(margin),
        "reward_accuracy": margin > 0,
        "reward_margin": margin,
        "chosen_reward": rewards[:, 0],
        "rejected_reward": rewards[:, 1],
    }
    # Each figure is this micro-batch's share of the step's mean. A rank with no pairs has a filler, which is not real.
    return {name: (values * batch.real).sum() / totals.examples for name, values in of_each_pair.items()}


def customize(run: Run) -> None:
    reward_models.export_as_classifier(run)
    train.build_model(run)  # again, now with no language-model head, and perhaps with a new pad token

    # As a part of the model, the new head is sharded, trained, saved and exported.
    run.model.score = nn.Linear(run.model.config.width, 1, bias=False)

    run.options = replace(run.options, output_hidden_states=True)
    run.loss = partial(bradley_terry, run.model.score)


if __name__ == "__main__":
    train.launch(customize, RewardOptions, __doc__)
