"""Train with Muon on the blocks' matrices, and with AdamW on the rest. It takes train.py's options.

python examples/muon.py --model HuggingFaceTB/SmolLM2-135M --data examples/demo.jsonl --output_dir muon
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the folder of train.py

import torch
from torch import Tensor
from torch.optim import Optimizer

import train
from run import Run
from support.models import weights
from support.options import Options, recipe


@dataclass(frozen=True)
class MuonOptions(Options):
    muon_momentum: float = recipe(0.95, "The decay rate of Muon's average of the gradients.", high=0.999999)


def orthogonalise(matrix: Tensor) -> Tensor:
    """Push the singular values towards 1, by five Newton-Schulz steps with Keller Jordan's coefficients."""
    if len(matrix) > len(matrix.T):  # the Gram matrix is smaller the other way round
        return orthogonalise(matrix.T).T
    x = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


class Muon(Optimizer):
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:  # made from its parameter, it is sharded alike, and so resumes on any number of ranks
                    state["momentum"] = torch.zeros_like(parameter)
                state["momentum"].lerp_(parameter.grad, 1 - group["momentum"])
                nesterov = parameter.grad.lerp(state["momentum"], group["momentum"])

                # It takes the whole matrix, so every rank gathers that, and then keeps its own rows of the result.
                update = torch.empty_like(parameter)
                weights.assign(update, orthogonalise(weights.whole(nesterov)))

                # At this scale an update is about as large as AdamW's, so both can have the same learning rate.
                scale = 0.2 * max(parameter.shape) ** 0.5
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.sub_(update, alpha=group["lr"] * scale)


def make_optimizers(parameters: dict[str, Tensor], options: Any) -> list[Optimizer]:
    matrices = {name: one for name, one in parameters.items() if name.startswith("blocks.") and one.ndim == 2}
    others = {name: one for name, one in parameters.items() if name not in matrices}
    settings = {"lr": options.learning_rate, "momentum": options.muon_momentum, "weight_decay": options.weight_decay}
    muon = Muon(matrices.values(), settings)
    return [muon, train.build_optimizer(others, options)] if others else [muon]


def customize(run: Run) -> None:
    run.make_optimizer = make_optimizers


if __name__ == "__main__":
    train.launch(customize, MuonOptions, __doc__)
