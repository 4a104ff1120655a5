"""Watch what a script does while the run trains, so that no change is lost in silence, or undone by a resume."""

from collections.abc import Iterator
from typing import Any
from zlib import crc32

import torch
from torch import Tensor, nn

import losses
from run import Run
from support import UserError, log, ranks
from support.batch import Batch, Totals
from support.models.tensor_names import is_added

Checksums = dict[str, int]  # of this rank's share of each tensor


# The weights


class WeightWatch:
    """It compares checksums of the weights around the script's functions, but never between ordinary steps."""

    def __init__(self, run: Run, usual_between_steps: int) -> None:
        """So many of `run.between_steps` are not the script's."""
        self.loaded: Checksums = {}
        self.exported: Checksums = {}
        run.checks.insert(0, self.note_loaded)
        run.before_training.insert(0, _freeze_again)
        run.before_training.append(self.check_start)
        run.in_checkpoints.append(self.check_checkpoint)
        run.between_steps.insert(usual_between_steps, self.note_exported)
        run.between_steps.append(self.export_last_changes)

    def note_loaded(self, run: Run) -> None:
        self.loaded = _checksums(run.model.named_parameters())

    def check_start(self, run: Run) -> None:
        changed = _changed(run, self.loaded)
        if changed and run.step > run.plan.start:
            problem = f"The script changed {changed[0]} as the run resumed, which would undo its training"
            raise UserError(f"{problem}. before_training is called at each start, so check that run.step is 0.")
        _require_saved(run, changed)

        frozen = sorted(set(run.progress.own.get("frozen", [])).intersection(_frozen_now(run)))
        if frozen and run.step == run.plan.start:
            problem = f"The parent's script had frozen {len(frozen)} parameters, such as {frozen[0]}, and they stay so"
            log.warn(f"{problem}. To train them in this branch, set their requires_grad in before_training.")

    def require_saved(self, run: Run) -> None:
        if run.options.lora_rank:  # or else every tensor is saved, and the checksums can be spared
            _require_saved(run, _changed(run, self.loaded))

    def check_checkpoint(self, run: Run, folder: Any) -> None:
        self.require_saved(run)
        run.progress.own["frozen"] = _frozen_now(run)

    def note_exported(self, run: Run) -> None:
        if run.is_over:
            self.exported = _checksums(run.model.named_parameters())

    def export_last_changes(self, run: Run) -> None:
        """The script may have put other weights in the model, such as their moving average."""
        if run.is_over and run.step and _changed(run, self.exported):
            self.require_saved(run)
            run.export()
            run.progress.own["changed_for_the_export"] = True  # so no checkpoint can stand in for it


def _require_saved(run: Run, changed: list[str]) -> None:
    for name in changed if run.options.lora_rank else []:
        if name not in run.blueprint.trained and not is_added(run.blueprint.config, name):
            problem = f"The script changed {name}, which is frozen under LoRA, so the adapter would lack that"
            advice = "Set its requires_grad in `customize`, and it is saved. You may freeze it in before_training."
            raise UserError(f"{problem}. {advice}")


def _frozen_now(run: Run) -> list[str]:
    parameters = dict(run.model.named_parameters())
    return [name for name in run.blueprint.trained if not parameters[name].requires_grad]


def _freeze_again(run: Run) -> None:
    for name in run.progress.own.get("frozen", []):
        run.model.get_parameter(name).requires_grad_(False)


def _checksums(tensors: Iterator[tuple[str, Any]]) -> Checksums:
    found = {}
    for name, tensor in tensors:
        local = tensor.detach().to_local() if hasattr(tensor, "device_mesh") else tensor.detach()
        found[name] = crc32(local.cpu().flatten().view(torch.uint8).numpy())
    return found


def _changed(run: Run, before: Checksums) -> list[str]:
    now = _checksums(run.model.named_parameters())
    mine = [name for name in now if now[name] != before.get(name)]
    return sorted({name for of_a_rank in ranks.gather(mine) for name in of_a_rank})


def require_equal_buffers(run: Run) -> None:
    """A checkpoint holds one rank's copy of a buffer. After the first step it shows whether the others differ."""
    if run.step != run.plan.start + 1 or ranks.size() == 1:
        return
    saved = run.model.state_dict().keys() & run.blueprint.given.keys()
    first, *others = ranks.gather(_checksums(pair for pair in run.model.named_buffers() if pair[0] in saved))
    for name in first:
        if any(theirs[name] != first[name] for theirs in others):
            advice = "Update it from a sum over the ranks (ranks.add_up), or register it with persistent=False."
            raise UserError(f"The ranks' copies of {name} differ, and only one would be saved. {advice}")


# The loss


class _WatchedTotals(Totals):
    """They note whether any of the three divisors has been read."""

    were_read = False

    def __getattribute__(self, name: str) -> Any:
        if name in ("weight", "tokens", "examples"):
            self.were_read = True
        return super().__getattribute__(name)


def checked_once(run: Run, loss: losses.Loss) -> losses.Loss:
    """Return the loss, with checks on its first call in training."""
    is_checked = False

    def checked(batch: Batch, totals: Any, *more: Any) -> losses.Figures:
        nonlocal is_checked
        if is_checked:
            return loss(batch, totals, *more)

        totals = _WatchedTotals(**vars(totals))
        figures = loss(batch, totals, *more)
        is_a_dict = isinstance(figures, dict) and "loss" in figures
        if not is_a_dict or not all(isinstance(value, Tensor) and not value.ndim for value in figures.values()):
            raise UserError('A loss returns a dict of tensors that have no dimensions, such as {"loss": total}.')
        if not torch.is_grad_enabled():
            return figures

        is_checked = True
        if not totals.were_read:
            problem = "The loss does not read `totals`. Losses are added up over micro-batches and ranks"
            log.warn(f"{problem}, so a mean would grow with their number. Divide a sum by totals.weight instead.")
        if not torch.distributed.is_initialized():  # under FSDP the graph has other copies of the parameters
            _warn_of_strays(run.model, figures["loss"])
        return figures

    return checked


def _warn_of_strays(model: nn.Module, loss: Tensor) -> None:
    """Walk the autograd graph, whose leaves are the tensors that get a gradient."""
    nodes = [loss.grad_fn] if loss.grad_fn else []
    seen = set(nodes)
    for node in nodes:  # the list grows meanwhile
        new = {following for following, _ in node.next_functions if following and following not in seen}
        seen |= new
        nodes += new

    own = set(model.parameters())
    for node in nodes:
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter) and leaf not in own:
            problem = f"The loss uses a parameter of the shape {tuple(leaf.shape)} that is not a part of run.model"
            log.warn(f"{problem}, so it is neither trained nor saved. Attach it in `customize`, or freeze it.")
