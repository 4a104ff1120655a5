"""`Run` holds everything that a run works with, and the functions that train.py's loop calls.

There is no Trainer, so there are no callbacks or base classes. To change what a run does, put another plain function
in one of its seams, as `train.add_extras` does. Every rank calls each of them. This file also has the
default evaluator, the held-out loss.
"""

import math
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

import data
import losses
import model_utils
from support import Stop, UserError, hub, log, ranks
from support.batch import Batch, Totals
from support.log import Log, Metrics, Progress
from support.models.model_files import Blueprint
from support.options import Options
from support.rows.tokenizer import Tokenizer
from support.runs import saving

Steps = Generator[data.Step, None, None]


class Interrupted(Stop):
    """A signal has asked the run to stop. The message says how far it got."""


class StepResult(NamedTuple):
    """The results of one update. Its tensors are on the device, which may not have computed them yet."""

    figures: dict[str, Any]  # this rank's share of the loss, and of the objective's other figures
    totals: Totals
    grad_norm: Tensor  # before clipping
    loss_scale: Tensor  # 1 unless in fp16


# What a run does by default


def planned_steps(run: "Run", first: int) -> Steps:
    """Yield this rank's micro-batches for each step of the plan, from step number `first` on."""
    return run.feed(run.dataset, map(run.plan.numbers, range(first, run.plan.steps)))


def held_out_loss(run: "Run") -> Metrics:
    """Return the objective's figures over all the held-out sources, and each source's own loss."""
    return combine_sources(run, [mean_figures(run, dataset, dataset.all_totals) for dataset in run.with_targets])


@dataclass(slots=True)  # so that to set a misspelt seam is an error
class Run:
    options: Options  # with those that follow from the device, the data and the model filled in
    device: torch.device
    origin: hub.Origin  # where the starting model's files are
    tok: Tokenizer
    dataset: data.Dataset
    held_out: list[data.Dataset]  # one for each source
    plan: data.Plan

    # The seams. Re-evaluating a finished run calls only checks, before_training, evaluators and after_training.
    # A `support.Stop` that `steps` or an evaluator raises on all ranks saves the finished steps first.
    make_optimizer: Callable[[dict[str, Tensor], Options], Optimizer | list[Optimizer]]
    steps: Callable[["Run", int], Steps] = planned_steps
    loss: losses.Loss = losses.objective
    checks: list[Callable[["Run"], None]] = field(default_factory=list)  # the output folder is not yet touched
    before_training: list[Callable[["Run"], None]] = field(default_factory=list)
    evaluators: list[Callable[["Run"], Metrics]] = field(default_factory=lambda: [held_out_loss])
    after_evaluation: list[Callable[["Run", Metrics], None]] = field(default_factory=list)
    between_steps: list[Callable[["Run"], None]] = field(default_factory=list)  # before each step, and at the end
    in_checkpoints: list[Callable[["Run", Path], None]] = field(default_factory=list)  # each may add files to one
    after_training: list[Callable[["Run"], None]] = field(default_factory=list)  # also if it had finished already

    # Whatever else decides the weights, or only the evaluation: {what a message calls it: its fingerprint}.
    training_inputs: dict[str, str] = field(default_factory=dict)
    evaluation_inputs: dict[str, str] = field(default_factory=dict)

    # These are set while the run is prepared.
    largest_id: int = 0  # of the tokens that the model will be given
    marker_ids: list[int] = field(default_factory=list)  # special tokens that the model may never have been trained on
    parent: dict[str, Any] = field(default_factory=dict)  # of a branch: see extras/branches.py
    blueprint: Blueprint = field(init=False)
    model: Any = field(init=False)  # a Decoder, which FSDP gives more methods
    bare_model: Any = field(init=False)  # a copy of it from before it had memory, for the sampler to copy
    record: dict[str, Any] = field(init=False)  # what run.json holds
    resumed: Path | None = None  # the checkpoint that this start goes on from; in a finished run it may be the export
    keeps_gathered: bool = False  # under FSDP, the weights stay whole throughout a step
    spare_bytes: float = 0  # that training leaves free on each rank

    # These change while it trains.
    log: Log = field(init=False)
    progress: Progress = field(default_factory=Progress)
    pending: list[StepResult] = field(default_factory=list)  # of steps that were queued: see `read_results`
    pending_since: float = 0.0
    started_at: float | None = None  # as if there had been no break before a resume
    saved_at: float = 0.0
    grad_norm: float = math.nan  # of the latest step that was read
    ends_early: bool = False  # set it after an evaluation, and no further step is taken
    signals: list[int] = field(default_factory=list)  # the stop signals that this rank has caught
    exit_status: int = 0
    workspace: Any = None  # what the sampler keeps between its rounds

    @property
    def step(self) -> int:
        """The number of steps that have been taken."""
        return self.progress.step + len(self.pending)

    @property
    def is_over(self) -> bool:
        return self.ends_early or self.step == self.plan.steps

    @property
    def first_seed(self) -> int:
        """The seed of the starting weights. In a branch it is the first run's."""
        return self.parent.get("first_seed", self.options.seed)

    @property
    def objective(self) -> losses.Objective:
        return losses.OBJECTIVES[str(self.options.objective)]

    @property
    def folder(self) -> Path:
        return Path(self.options.output_dir)

    @property
    def with_targets(self) -> list[data.Dataset]:
        """The held-out sources that have a loss, which prompts alone do not."""
        return [dataset for dataset in self.held_out if dataset.has_replies]

    @property
    def pad_id(self) -> int:
        """Nothing reads a pad, so any id will do where the tokenizer's own has no row in the embedding."""
        return min(self.tok.pad_id, self.blueprint.config.vocab - 1)

    def feed(self, dataset: data.Dataset, steps: Iterable[Any]) -> Steps:
        return data.feed(dataset, steps, self.options, self.pad_id, self.device)

    def forward(self, batch: Batch, read: Callable[..., Any], *more: Any) -> Any:
        """Return `read(batch, *more, head, hidden)`, where `hidden` has the state that predicts each target."""
        keep_state = None
        if batch.layout_of_states:  # a copy holds the layers, so that they are freed with this pass
            batch = replace(batch, layout_of_states=replace(batch.states, layers=[]))
            keep_state = batch.states.layers.append
        read = partial(read, batch, *more)
        return self.model(batch.tokens, batch.position, batch.predictors, batch.attend, read, keep_state)

    def evaluate(self) -> Metrics:
        """Call every evaluator, and log their figures as one line."""
        figures: Metrics = {}
        for evaluator in self.evaluators:
            figures |= {name: float(value) for name, value in evaluator(self).items()}
        self.log.write(self.step, figures)
        return figures

    def save_model(self, folder: Path) -> list[str]:
        return saving.save(self.model, self.blueprint, self.options, folder)

    def export(self) -> None:
        saving.export(self.model, self.blueprint, self.options, self.folder)


def evaluation_is_due(run: Run, step: int) -> bool:
    """Say whether the held-out rows are evaluated after `step` steps."""
    strategy = run.options.eval_strategy
    if not run.held_out:
        return False
    if step == run.plan.steps:
        return True
    if step == 0:
        return strategy != "no"
    if step == run.plan.start and not run.after_evaluation:  # a branch leaves that step to its parent
        return False
    return run.plan.is_due(strategy, run.options.eval_steps, step)


# Reading the results of steps


def start_clock(run: Run) -> None:
    """Call it before a step. The time since the last results were read, such as an evaluation's, is not counted."""
    if not run.pending:
        run.pending_since = time.monotonic()
    if run.started_at is None:
        run.started_at = run.pending_since - run.progress.elapsed


def read_results(run: Run) -> None:
    """Wait for the steps that the host has queued on the device, and add their results to `run.progress`.

    It comes before anything is logged, evaluated or saved, so weights that have diverged never reach the disk.
    """
    results, run.pending = run.pending, []
    if not results:
        return
    all_sums = [ranks.sum_over_ranks(result.figures, run.device) for result in results]
    now = time.monotonic()
    seconds = (now - run.pending_since) / len(results)
    run.pending_since = now
    assert run.started_at is not None

    for result, sums in zip(results, all_sums):
        # In fp16 an overflow is routine: the scaler skips the step and halves its scale. Once the scale is down to 1,
        # or in any other precision, the run has diverged.
        run.grad_norm = result.grad_norm.item()
        overflowed = not math.isfinite(run.grad_norm)
        if not math.isfinite(sums["loss"]) or (overflowed and result.loss_scale.item() <= 1):
            raise _divergence_error(run, sums["loss"])
        if overflowed:
            run.progress.skipped += 1

        totals = result.totals
        sums |= {name: float(value) for name, value in totals.figures.items()}
        run.progress.add(sums, totals.examples, totals.tokens, seconds, now - run.started_at)
        run.log.show(sums["loss"], totals.tokens / seconds)


def _divergence_error(run: Run, loss: float) -> UserError:
    shown = 32
    numbers = run.plan.numbers(run.step)
    places = [run.dataset.place(number) for number in numbers[:shown]]
    if len(numbers) > shown:
        places.append("...")

    advice = "Lower --learning_rate"
    if run.options.precision == "fp16":
        advice += ", or use --precision bf16 or fp32"
    problem = f"Step {run.step + 1} is not finite: the loss is {loss:g} and the gradient norm is {run.grad_norm:g}"
    return UserError(f"{problem}. Nothing from that step on was saved. {advice}. Its rows: {'; '.join(places)}")


# The held-out loss


def mean_figures(run: Run, dataset: data.Dataset, totals: Totals) -> Metrics:
    """Return the loss's figures on one source. Divided by its `totals`, the micro-batches' figures add up to means."""
    results = []
    with model_utils.evaluating(run.model, run.device), log.bar("Evaluating", len(dataset), leave=False) as bar:
        for batches, of_the_group in run.feed(dataset, dataset.groups()):
            results += [run.forward(batch, run.loss, totals, run.options) for batch in batches]
            bar.update(of_the_group.examples)
    means = ranks.sum_over_ranks(losses.sum_over_batches(results), run.device)
    return means | {name: float(value) for name, value in totals.figures.items()}


def combine_sources(run: Run, means: list[Metrics]) -> Metrics:
    """Average the figures of the held-out sources. Each counts by its targets, or under other losses its examples."""
    datasets = run.with_targets
    is_per_target = run.objective.takes == "sft"
    sizes = [dataset.all_totals.weight if is_per_target else len(dataset) for dataset in datasets]

    line = {}
    for name in dict.fromkeys(name for mean in means for name in mean):
        values, weights = zip(*[(mean[name], size) for mean, size in zip(means, sizes) if name in mean])
        line[f"eval_{name}"] = float(np.average(values, weights=weights))
    if means and run.loss is losses.objective and run.objective.loss is losses.sft:
        line["perplexity"] = math.exp(min(line["eval_loss"], 700))  # beyond that a float overflows
    if len(means) > 1:
        for name, mean in zip(short_names(datasets), means):
            line[f"eval_{name}_loss"] = mean["loss"]
    return line


def short_names(datasets: list[data.Dataset]) -> list[str]:
    """Return the sources' file names up to the first dot, unless two would then be alike."""
    names = [dataset.sources[0].name for dataset in datasets]
    short = [Path(name).name.partition(".")[0] for name in names]
    return short if len(set(short)) == len(short) else names
