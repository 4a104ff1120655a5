"""A branch: a run in a new folder that goes on from another run's checkpoint, with its own recipe or data.

It keeps the weights, the optimizer's state and the step count. Its --model is the first run's, so that stays the
reference model. The parent's folder is only read. A branch's run.json has all that it needs of the parent, under
"parent", so once it has a checkpoint of its own the parent may be deleted.

On the same data, another --data_seed orders only the later epochs. The best model may be one of the parent's, if the
held-out rows and the metric are the same.
"""

from bisect import bisect_right
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import data
from extras import branch_overlap
from run import Run
from support import UserError, log, read_json
from support.command_line import hide_urls
from support.options import Options
from support.rows.tokenizer import CHATML
from support.runs import checkpoint, output_folder
from support.runs.output_folder import Record
from support.scripts import TRAINED_PARAMETERS

# One run's share of a plan: its first `step`, the step that it stopped before as `max_steps`, and these options.
Stretch = dict[str, Any]
_OF_A_PLAN = ("batch_size", "batch_tokens", "shuffle", "seed", "data_seed", "num_iterations")

_OF_THE_WEIGHTS = {"from_scratch", "add_special_tokens", "add_tokens", "reuse_reserved_tokens"}
_OF_THE_BEST = ("start_score", "best_score", "best_step", "since_best", "judged_step")  # in `Progress`


def begin(run: Run) -> None:
    """If the run is a branch, give it its parent, its plan and its parent's tokens. The model is yet to be built."""
    own = output_folder.earlier_run(run.options)
    named = Path(run.options.resume_from_checkpoint)
    state = checkpoint.read_state(named) if run.options.resume_from_checkpoint else {}
    if "parent" in own:
        run.parent = _same_parent(own, named, state, run.folder)
        if named.resolve() == Path(run.parent["checkpoint"]):  # to name it again is not to go back to it
            run.options = replace(run.options, resume_from_checkpoint="")
    elif state and not own:
        run.parent = _new_parent(named, state, run.dataset)
    else:
        return

    run.plan = _plan(run)
    # Other data may not need the tokens that the parent has learned.
    run.marker_ids += run.parent["token_rows"]
    if run.parent["has_chatml"] and not run.tok.template:
        run.tok.use_chatml()


def _same_parent(own: Record, named: Path, state: checkpoint.State, folder: Path) -> Record:
    parent = own["parent"]
    if not state or state["run"]["id"] == own["id"]:
        return parent
    if state["seal"] != parent["seal"]:
        problem = f"{folder} holds a branch from {parent['checkpoint']} as it was then, and {named} is another"
        advice = "Choose another --output_dir, or leave out --resume_from_checkpoint to go on with that branch."
        raise UserError(f"{problem}. {advice}")
    return parent | {"checkpoint": str(named.resolve())}  # it may have been moved


def _new_parent(path: Path, state: checkpoint.State, dataset: data.Dataset) -> Record:
    old = state["run"]
    options = checkpoint.stored_options(old)
    step = state["progress"]["step"]
    grandparent = old.get("parent", {})

    stretches = []
    if old["data_fingerprint"] == dataset.fingerprint:
        last = {"step": grandparent.get("step", 0), "max_steps": step} | {name: options[name] for name in _OF_A_PLAN}
        stretches = [*grandparent.get("on_this_data", []), last]

    rows = read_json(path / "adapter_config.json").get("trainable_token_indices") or []
    template = read_json(path / "tokenizer_config.json").get("chat_template")
    return {
        "checkpoint": str(path.resolve()),
        "id": old["id"],
        "seal": state["seal"],
        "step": step,
        "first_seed": grandparent.get("first_seed", options["seed"]),
        "on_this_data": stretches,
        "trained_on": branch_overlap.trained_on(old | {"options": hide_urls(old["options"])}),
        "token_rows": sorted(set().union(*rows.values())) if isinstance(rows, dict) else rows,
        "has_chatml": str(template).endswith(CHATML),
    }


# Which rows come next


class ContinuedPlan(data.Plan):
    """Follow another plan up to a step. The epoch in hand keeps its order, and its unseen examples are cut anew."""

    def __init__(self, dataset: data.Dataset, options: Options, before: data.Plan, step: int) -> None:
        self.before = before
        self.joint = bisect_right(before.firsts, step - 1) - 1  # the epoch of the last step that was taken
        self.taken = step - before.firsts[self.joint]  # of that epoch's steps
        super().__init__(dataset, options, before.firsts[0])

    def shuffled(self, epoch: int) -> np.ndarray:
        return self.before.order(epoch) if epoch <= self.joint else super().shuffled(epoch)

    def cut_epoch(self, epoch: int, seen: int = 0) -> range | list[int]:
        if epoch < self.joint:
            return self.before.cuts(epoch)
        if epoch > self.joint:
            return super().cut_epoch(epoch)
        cuts = self.before.cuts(epoch)
        *past, stop = cuts[: bisect_right(cuts, cuts[self.taken])]  # a rollout in hand gets all its updates
        return [*past, *super().cut_epoch(epoch, min(stop, len(self.pool)))]


def _plan(run: Run) -> data.Plan:
    """Replay the plans of the runs that have trained on this data. With none, the first epoch begins now."""
    start = run.parent["step"]
    plan = None
    for stretch in [*run.parent["on_this_data"], {"step": start}]:
        options = replace(run.options, **{name: stretch[name] for name in stretch if name != "step"})
        if plan:
            plan = ContinuedPlan(run.dataset, options, plan, stretch["step"])
        else:
            plan = data.Plan(run.dataset, options, stretch["step"])
    assert plan
    plan.start = start
    return plan


# What may change


def compare_with_parent(run: Run) -> None:
    """Refuse what the parent's weights do not allow, and record the other changes. It comes after `run.record`."""
    run.checks.append(branch_overlap.require_unseen)
    path = Path(run.parent["checkpoint"])
    state = checkpoint.read_state(path)
    if state.get("seal") != run.parent["seal"]:  # it is gone, so the branch has to go on from its own checkpoints
        return
    old = state["run"] | {"finished": True}  # then no flag excuses a change
    run.before_training.insert(0, partial(_take_over_progress, old, _evaluates_alike(old, run)))
    if "changes" in run.parent:
        return

    _require_same_model(run, old, path)
    changes = checkpoint.differences(old, run.record, run.options)
    step = run.plan.start
    if run.plan.steps < step or (run.plan.steps == step and changes):
        problem = f"{path} is after step {step}, and this branch would end after step {run.plan.steps}"
        raise UserError(f"{problem}. --max_steps counts the parent's steps too, as --epochs does on the same data.")
    run.parent["changes"] = changes
    run.record["parent"] = run.parent

    rows = "the rows that come next" if run.parent["on_this_data"] else "other data, from its beginning"
    log.say(f"Branch: from {path} to step {run.plan.steps:,}, on {rows}")
    for change in changes:
        log.say(f"  {change}")
    if run.objective.needs_reference or (run.objective.takes == "prompts" and run.options.beta):
        log.say(f"  the reference is the first run's starting model, {run.options.model}")


def _require_same_model(run: Run, old: Record, path: Path) -> None:
    names = (_OF_THE_WEIGHTS | run.options.listed_under("LoRA")) - {"lora_dropout"}
    on_its_model = run.record | {key: old[key] for key in checkpoint.OF_THE_MODEL if key in old}
    on_its_model["options"] = run.record["options"] | {name: old["options"][name] for name in names & {*old["options"]}}
    found = checkpoint.differences(on_its_model, run.record, run.options)

    instead = "start a new run, with the checkpoint as --model"

    # Chats may need their template's markers, where the parent's data did not.
    new_rows = {token for ids in run.blueprint.rows.values() for token in ids} - {*run.parent["token_rows"]}
    new_rows.update(range(old.get("vocab_size", run.blueprint.config.vocab), run.blueprint.config.vocab))
    if new_rows and on_its_model["options"] == run.record["options"]:
        tokens = run.tok.decode(sorted(new_rows))
        raise UserError(f"This run trains new rows for {tokens}, and {path} has no place for them. So {instead}.")
    if found:
        advice = f"Give the --model and the LoRA options of the first run, as --config {path / 'state.json'} does"
        raise UserError(f"A branch has its parent's model, but {'; '.join(found)}. {advice}. Or {instead}.")

    trained = old.get("training_inputs", {}).get(TRAINED_PARAMETERS)
    if trained and trained != run.training_inputs.get(TRAINED_PARAMETERS):
        raise UserError(f"A script chose which parameters {path} trained. A branch must train the same; or {instead}.")


def _evaluates_alike(old: Record, run: Run) -> bool:
    """Say whether the parent's best evaluation can be compared with the branch's."""
    was = checkpoint.stored_options(old)
    now = run.record["options"]
    names = run.options.listed_under("The best model") | run.options.listed_under("Rewards") | {"objective", "beta"}
    has_same_options = all(was[name] == now[name] for name in names - {"early_stopping_patience"})
    inputs = ("held_out_fingerprints", "evaluation_inputs", "training_inputs")  # a script's loss is among the last
    return has_same_options and all(old.get(key, run.record[key]) == run.record[key] for key in inputs)


def _take_over_progress(old: Record, evaluates_alike: bool, run: Run) -> None:
    """Drop those of the parent's figures that cannot be compared with the branch's."""
    progress = run.progress
    if run.step != run.plan.start:
        return
    was = checkpoint.stored_options(old)
    if not run.parent["on_this_data"] or was["objective"] != run.options.objective:
        progress.unlogged = {}
        progress.missed = {}

    if not evaluates_alike:
        for name in _OF_THE_BEST:
            setattr(progress, name, getattr(log.Progress, name))
    has_stopped = progress.since_best >= was["early_stopping_patience"] > 0
    if has_stopped and run.parent["changes"]:  # the changes get their chance
        progress.since_best = 0
