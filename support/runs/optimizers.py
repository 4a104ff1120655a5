"""Any optimizer, or several: checking that they cover the trained parameters, and saving and restoring their state."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from support import UserError, extra, log
from support.models import weights
from support.models.weights import Tensors

Parameters = Mapping[str, Tensor]
Summary = dict[str, list[Any]]  # see `summary`

# These endings mark entries of the optimizer's state in its file: a Python number, and a plain tensor under FSDP.
_NUMBER = ":number"
_UNSHARDED = ":unsharded"


class Several(Optimizer):
    """Optimizers of different parameters, as one. In fp16 they skip a step together."""

    def __init__(self, parts: list[Optimizer]) -> None:
        self.parts = parts
        self.param_groups = [group for part in parts for group in part.param_groups]
        self.state = defaultdict(dict)
        for part in parts:
            self.state.update(part.state)
            part.state = self.state

    def step(self, closure: Any = None) -> Any:
        for part in self.parts:
            part.step()


def as_one(made: Optimizer | list[Optimizer], parameters: Parameters) -> Optimizer:
    optimizer = Several(list(made)) if isinstance(made, list | tuple) else made
    given = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if len(set(given)) < len(given):
        raise UserError("A parameter is in two optimizers, or in two groups. Give it to only one.")
    if not set(given) <= set(parameters.values()):
        advice = "Make it an attribute of run.model in `customize`, and use only the parameters that you are given."
        raise UserError(f"The optimizer has a tensor that the model does not train, so it would not be saved. {advice}")

    for part in _parts(optimizer):
        name = type(part).__name__
        if name in ("Adafactor", "Rprop") and torch.distributed.is_initialized():
            extra("extras.whole_steps", f"{name} under torchrun").step_on_whole_tensors(part)
    return optimizer


def require_all(optimizer: Optimizer, parameters: Parameters) -> None:
    given = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    for name, parameter in parameters.items():
        if parameter not in given:
            advice = "Set requires_grad in `customize`, and give each parameter that has it to an optimizer."
            raise UserError(f"{name} requires a gradient, but no optimizer has it. {advice}")


def check_first_step(optimizer: Optimizer, parameters: Parameters) -> None:
    """Find out now, and not at the first checkpoint, whether the state can be saved. The gradients are still there."""
    tensors(optimizer, parameters)
    idle = [name for name, parameter in parameters.items() if parameter.grad is None]
    if idle:
        log.warn(f"The loss does not depend on {idle[0]}, so it is not trained ({len(idle):,} such parameters).")


def _parts(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.parts if isinstance(optimizer, Several) else [optimizer]


def _holders(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return the places beside `optimizer.state` where people keep things: the groups, and the attributes."""
    return [*optimizer.param_groups, *map(vars, _parts(optimizer))]


# Saving


def summary(optimizer: Optimizer) -> Summary:
    """Return its classes, and the numbers outside its state, such as a step counter."""
    numbers = []
    for holder in _holders(optimizer):
        numbers.append({key: value for key, value in holder.items() if isinstance(value, int | float)})
    return {"classes": [type(part).__name__ for part in _parts(optimizer)], "numbers": numbers}


def tensors(optimizer: Optimizer, parameters: Parameters) -> Tensors:
    """Return the optimizer's state under the names PARAMETER.KEY, so that any number of ranks can read it back.

    Under FSDP a plain tensor must be equal on all ranks. It comes back plain only if it was saved under FSDP too.
    """
    _refuse_hidden_state(optimizer)
    found = {}
    for name, parameter in parameters.items():
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, int | float):
                dtype = torch.float64 if isinstance(value, float) else None
                found[f"{name}.{key}{_NUMBER}"] = torch.tensor(value, dtype=dtype)
            elif not isinstance(value, Tensor):
                raise UserError(f"Cannot save the optimizer's '{key}'. Its state may hold only tensors and numbers.")
            elif value.ndim and _is_dtensor(parameter) and not _is_dtensor(value):
                found[f"{name}.{key}{_UNSHARDED}"] = value
            else:
                found[f"{name}.{key}"] = value
    return found


def _refuse_hidden_state(optimizer: Optimizer) -> None:
    advice = "Keep tensors in self.state[parameter], and return several optimizers from make_optimizer as a list."
    for owner in optimizer.state:
        if not isinstance(owner, Tensor):
            raise UserError(f"Cannot save the optimizer's state['{owner}'], which is of no parameter. {advice}")

    for holder in _holders(optimizer):
        for key in holder.keys() - {"state", "param_groups", "defaults", "lr", "peak_lr"}:
            for item in _items_in(holder[key]):
                is_another = isinstance(item, Optimizer) and item.state is not optimizer.state
                if is_another or (isinstance(item, Tensor) and not isinstance(item, nn.Parameter)):
                    raise UserError(f"Cannot save the optimizer's '{key}', which is outside its state. {advice}")


def _items_in(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _items_in(item)
    else:
        yield value


def _is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # the class is slow to import


# Restoring


def restore(optimizer: Optimizer, parameters: Parameters, path: Path, state: dict[str, Any]) -> None:
    """`state` is the state.json of the checkpoint at `path`."""
    if "optimizer" in state:
        _restore_numbers(optimizer, state["run"]["optimizer"], state["optimizer"], path)

    has_state = any(name.startswith("optimizer") for name in state["files"])  # plain SGD has none
    for stored in weights.index(path, "optimizer").values() if has_state else ():
        name = stored.key
        while name and name not in parameters:  # both the parameter's name and the key may contain dots
            name = name.rpartition(".")[0]
        if not name:
            problem = f"{path} has optimizer state ({stored.key}) for a parameter that this model lacks"
            raise UserError(f"{problem}. Use the script and the code that saved it.")
        key = stored.key.removeprefix(f"{name}.").removesuffix(_NUMBER).removesuffix(_UNSHARDED)
        if parameters[name].requires_grad:  # a branch may have frozen it
            optimizer.state[parameters[name]][key] = _value(stored, parameters[name])


def _restore_numbers(optimizer: Optimizer, as_built: Summary, as_saved: Summary, path: Path) -> None:
    """Only a number that has changed in training is state. The others are settings, which a branch may change."""
    now = summary(optimizer)
    if now["classes"] != as_saved["classes"]:
        problem = f"{path} has the state of {' and '.join(as_saved['classes'])}, not of {' and '.join(now['classes'])}"
        raise UserError(f"{problem}. Use the optimizer that saved it, or start a new run with it as --model.")

    for holder, first, last in zip(_holders(optimizer), as_built["numbers"], as_saved["numbers"]):
        for key, value in last.items():
            if key not in ("lr", "peak_lr") and value != first.get(key):
                holder[key] = value


def _value(stored: weights.Stored, parameter: Any) -> Tensor | float:
    """Read one entry of a parameter's state. A tensor is laid out as `parameter.new_empty(shape)` would be."""
    if stored.key.endswith(_NUMBER):
        return stored.read().item()
    if stored.key.endswith(_UNSHARDED) or not stored.shape:
        return stored.read().to(parameter.device, copy=True)
    if stored.shape == parameter.shape:
        value = torch.empty_like(parameter, dtype=stored.read(0, 0).dtype)
        weights.fill(value, stored.read)
        return value

    value = stored.read().to(parameter.device, copy=True)
    if _is_dtensor(parameter):
        return type(parameter).from_local(value, parameter.device_mesh)  # every rank holds all of it
    return value
