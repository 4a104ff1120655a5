"""Run an optimizer that cannot work on shards, as torch's Adafactor and Rprop cannot, on one whole tensor at a time."""

from typing import Any

from torch import Tensor, nn

from support.models import weights


def step_on_whole_tensors(optimizer: Any) -> None:
    """Change its `step`. Every rank then holds all of its state, and takes the same step."""
    own_step = optimizer.step

    def step() -> None:
        groups = optimizer.param_groups
        for group in groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    step_one(group, parameter)
        optimizer.param_groups = groups

    def step_one(group: dict[str, Any], parameter: Any) -> None:
        whole = nn.Parameter(weights.whole(parameter))
        whole.grad = weights.whole(parameter.grad)

        # State that one process has saved comes back sharded.
        state = optimizer.state.pop(parameter, {})
        state |= {key: weights.whole(value) for key, value in state.items() if isinstance(value, Tensor)}
        optimizer.state[whole] = state
        optimizer.param_groups = [group | {"params": [whole]}]
        own_step()
        optimizer.state[parameter] = optimizer.state.pop(whole)
        weights.assign(parameter, whole.detach())

    optimizer.step = step
