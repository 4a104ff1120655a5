"""Call a script's `customize`, and carry its changes into the weights, the batches and what a resume compares.

A change that would be lost in silence is refused. Only a run that has such a script imports this.

A new module keeps the values that it was made with, and is trained and saved under LoRA too. Loading and sharding
replace every parameter, so a script must reach one through its module. Under FSDP a block's weights are shards while
the loss runs. The optimizer is not a field of `Run`: a script that needs it keeps it in its own `make_optimizer`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from zlib import crc32

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from support import UserError, extra, has_extra

TRAINED_PARAMETERS = "the set of trained parameters"  # its name among the training inputs
_SEE_THE_WEIGHTS = ("checks", "before_training", "evaluators", "after_evaluation", "between_steps")  # of the seams


class _CountingWrites(TorchFunctionMode):
    """torch counts the writes to a tensor in its `_version`, except those through `.data`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_data = function == Tensor.data.__get__  # type: ignore[attr-defined]
        return args[0].detach() if is_data else function(*args, **kwargs or {})


def apply(customize: Callable[[Any], None], run: Any) -> None:
    usual_loss = run.loss
    usual_optimizer = run.make_optimizer
    usual_trained = _trained(run.model)
    usual_seams = {name: list(getattr(run, name)) for name in _SEE_THE_WEIGHTS}
    versions = {name: (parameter, parameter._version) for name, parameter in run.model.named_parameters()}

    with torch.random.fork_rng(devices=[]), _CountingWrites():
        torch.default_generator.manual_seed(run.first_seed)  # a new module starts the same on every rank
        customize(run)

    for name, (parameter, version) in versions.items():
        if parameter._version != version:  # a write to a tensor that has no memory does nothing
            advice = "Change it in a function of run.before_training, where run.step is 0."
            raise UserError(f"{name} was written to in `customize`, where it has no values yet. {advice}")
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:  # loading replaces the parameter
            advice = "Change gradients in make_optimizer, with optimizer.register_step_pre_hook."
            raise UserError(f"A hook on the gradient of {name} would be lost. {advice}")

    sees_the_weights = any(getattr(run, name) != usual for name, usual in usual_seams.items())
    _adopt_tensors(run)
    _make_room_for_hooks(run)

    if run.loss is not usual_loss:
        run.training_inputs["the script's loss"] = "its own"
    if run.make_optimizer is not usual_optimizer:
        run.training_inputs["the script's optimizer"] = "its own"
    if run.blueprint.trained != usual_trained:
        run.training_inputs[TRAINED_PARAMETERS] = str(crc32(repr(run.blueprint.trained).encode()))

    if has_extra("extras.script_watch"):
        watch = extra("extras.script_watch", "A script")
        if sees_the_weights:
            watch.WeightWatch(run, len(usual_seams["between_steps"]))
        if run.loss is not usual_loss:
            run.loss = watch.checked_once(run, run.loss)
        run.between_steps.append(watch.require_equal_buffers)


def _trained(model: nn.Module) -> list[str]:
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


def _adopt_tensors(run: Any) -> None:
    """Note what is trained now, and the values of any new tensors, which sharding would throw away."""
    model = run.model
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    for name, _ in model.named_parameters(remove_duplicate=False):
        if name not in tensors:  # the two would be loaded, and saved, as separate tensors
            raise UserError(f"{name} is a parameter that the model has under another name too. Give it only one.")

    given = {name: tensor.detach().cpu() for name, tensor in tensors.items() if not tensor.is_meta}
    run.blueprint = replace(run.blueprint, trained=_trained(model), given=given)
    model.to("meta")
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()  # it may have been frozen until now


def _make_room_for_hooks(run: Any) -> None:
    """A hook expects to see every token of every sequence. The batches, and the sampler, must know of it now.

    It sees them in the order of `batch.tokens`, with any fillers and pads. It also runs in the sampler.
    """
    count = _count_hooks(run.model)
    if count:
        run.options = replace(run.options, output_hidden_states=True, share_prefixes=False)

    def refuse_later_ones(run: Any) -> None:
        if _count_hooks(run.model) > count:
            raise UserError("A forward hook on the loaded model would miss tokens. Add it in `customize`.")

    run.before_training.append(refuse_later_ones)


def _count_hooks(model: nn.Module) -> int:
    """Leave out FSDP's own."""
    hooks = []
    for module in model.modules():
        hooks += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return sum(not getattr(hook, "__module__", "").startswith("torch.distributed") for hook in hooks)
