"""Extend a run in its own folder, so that it ends as if it had been that long from the start.

An unfinished run may be shortened in the same way, down to the steps that it has taken. If no checkpoint has the last
step, the steps since the newest one are taken again. DPO, IPO and KTO repeat their reference pass.
"""

import json
import shlex
import sys
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from itertools import count
from pathlib import Path

import data
from extras import finished_runs
from run import Run
from support import UserError, files, log, ranks
from support.command_line import hide_urls, items_of
from support.options import LENGTH, PER_DEVICE, Options
from support.runs import checkpoint, output_folder
from support.runs.output_folder import Record

Schedule = Callable[[int, int, Options], float]  # as `train.learning_rate` is


def extend(run: Run, earlier: Record, schedule: Schedule) -> Record:
    """Return the folder's record as that of the longer run. If it is some other run, return the record as it is."""
    earlier = earlier | {"options": hide_urls(earlier["options"])}  # an earlier release stored them whole
    longer = earlier | {"options": earlier["options"] | {name: run.record["options"][name] for name in LENGTH}}
    if checkpoint.differences(longer, run.record, run.options):
        return earlier

    old_options = replace(run.options, **{name: earlier["options"][name] for name in LENGTH})
    old_plan = copy(run.plan)
    old_plan.steps = earlier.get("steps") or data.Plan(run.dataset, old_options).steps
    if run.plan.steps == old_plan.steps:
        return longer

    saved = {_step_of(path): path for path in output_folder.checkpoints(run.folder)}
    last_saved = max(saved, default=run.plan.start)
    taken = earlier.get("progress", {}).get("step", old_plan.steps) if earlier["finished"] else last_saved
    if run.plan.steps < max(taken, 1):
        return earlier
    for step in range(run.plan.start, taken):
        if problem := _difference_in(step, run, old_plan, schedule):
            _refuse(run, earlier, problem, _to_branch_from(saved, step, run.options))

    def begin(run: Run) -> None:
        log.say(f"The run in {run.folder} will end after {run.plan.steps:,} steps, instead of {old_plan.steps:,}.")
        if last_saved < taken:
            log.say(f"Its last step has no checkpoint, so the steps from {last_saved + 1} to {taken} are taken again.")
        if earlier["finished"] or output_folder.models_in(run.folder):
            ranks.on_first(lambda: finished_runs.keep_all(run.folder, earlier))

    run.checks.append(begin)
    run.before_training.insert(0, lambda run: ranks.on_first(lambda: _drop_closing_line(run)))
    return longer | {"finished": False}


def _step_of(path: Path) -> int:
    return int(path.name.removeprefix("checkpoint-"))


def _difference_in(step: int, run: Run, old_plan: data.Plan, schedule: Schedule) -> str:
    """Say how a past step, which counts from 0, would have gone differently in the longer run."""
    options = run.options
    was = schedule(step, old_plan.steps, options)
    now = schedule(step, run.plan.steps, options)
    if was != now:
        advice = "A constant rate can be extended, after a warm-up that is given in whole steps"
        return f"step {step + 1:,} had the learning rate {was:.6g}, and would have {now:.6g}. {advice}"

    if options.load_best_model_at_end or options.early_stopping_patience:
        is_due = {plan.is_due(options.eval_strategy, options.eval_steps, step) for plan in (old_plan, run.plan)}
        if len(is_due) > 1:
            return "its evaluations steer it, and would have come after other steps, as --eval_steps is a fraction"
    return ""


def _drop_closing_line(run: Run) -> None:
    """A run logs its last step even where no line is due. The next line that is due covers those steps."""
    if run.progress.unlogged:
        lines = [line for line in log.read_metrics(run.folder) if line["step"] < run.step]
        with files.atomic_write(run.folder / "metrics.jsonl") as temporary:
            temporary.write_text("".join(json.dumps(line) + "\n" for line in lines))


# The refusal


def _to_branch_from(saved: dict[int, Path], steps_alike: int, options: Options) -> Path | None:
    """Return the newest checkpoint. One from before the decay is better, as its branch equals the unbroken run."""
    stable = [step for step in saved if step <= steps_alike and options.lr_scheduler_type == "warmup_stable_decay"]
    return saved[max(stable or saved)] if saved else None


def _refuse(run: Run, earlier: Record, problem: str, parent: Path | None) -> None:
    problem = f"The run in {run.folder} cannot be extended to {run.plan.steps:,} steps: {problem}"
    if not parent:
        raise UserError(f"{problem}. It has no checkpoint to branch from either, so choose another --output_dir.")
    raise UserError(f"{problem}. To branch from {parent.name} instead, run:\n  {_command(run, earlier, parent)}")


def _command(run: Run, earlier: Record, parent: Path) -> str:
    """Write the command on top of the stored options, since a run from `fit` had none."""
    is_a_command = sys.argv[0].endswith(".py") and any(word.startswith("--output") for word in sys.argv)
    words = [sys.argv[0] if is_a_command else "train.py", "--config", str(parent / "state.json")]
    if (run.folder / "run.json").exists():
        words[-1] = str(run.folder / "run.json")

    was = checkpoint.stored_options(earlier, type(run.options))
    left_out = {"config", "output_dir", "resume_from_checkpoint", *PER_DEVICE}
    for name, value in run.record["options"].items():
        is_given = value not in (None, "auto", "", [])
        if is_given and value != was[name] and name not in left_out:
            words += [f"--{name}", *map(str, items_of(value))]
    if earlier["ranks"] != ranks.size() and not run.options.shard_size:  # the stored one may not divide these ranks
        words += ["--shard_size", "auto"]

    stem = f"{run.folder.resolve()}-{run.plan.steps}"
    folders = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    folder = next(one for one in folders if not Path(one).exists())
    words += ["--resume_from_checkpoint", str(parent), "--output_dir", folder]
    launcher = f"torchrun --nproc_per_node {ranks.per_node()}" if ranks.size() > 1 else "python"
    return f"{launcher} {shlex.join(words)}"
