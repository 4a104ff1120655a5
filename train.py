"""Fine-tune a Hugging Face language model. With neither --model nor --data, run the demo.

Tune every weight on chats, prompts and replies, preference pairs or plain text:
  python train.py --model HuggingFaceTB/SmolLM2-135M --data rows.jsonl --output_dir out
Train a LoRA adapter, and evaluate on a twentieth of the rows:
  python train.py --model HuggingFaceTB/SmolLM2-135M --data rows.jsonl --lora_rank 16 --val_size 0.05
Shard the model over eight GPUs:
  torchrun --nproc_per_node 8 train.py --model Qwen/Qwen3-8B --data rows.jsonl --output_dir out
"""

from support.command_line import before_torch, parse, stop_at_mistakes

if __name__ == "__main__":
    before_torch(__doc__)
    stop_at_mistakes(reads_data=True)

import math
import signal
import sys
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

import data
import evaluation
import export
import generate
import losses
import masks
import model_utils
import report
from extras import best_model, upload
from extras.methods import kto, questions, rewards
from extras.methods.rewards import Reward
from extras.sampling import sampler
from extras.weights import carried, four_bit_options
from model import Decoder
from support import UserError, budget, hardware, hub, log, process, python_api, ranks, summary
from support.models import model_files, weights
from support.models.model_files import Blueprint
from support.options import OptimizerOptions, Options, SaveOptions, longest_reply
from support.rows import corpus, tokenizer
from support.runs import checkpoint, manifest, model_writer, output_folder

Steps = Generator[data.Step, None, None]

_MOST_UNREAD_STEPS = 100  # on a GPU, so that a run that seldom logs still stops soon after it has diverged


@dataclass(frozen=True)
class Run:
    options: Options
    device: torch.device
    blueprint: Blueprint
    model: Any  # a Decoder, which FSDP gives more methods
    dataset: data.Dataset
    held_out: list[data.Dataset]
    plan: data.Plan
    prompts: list[list[int]]
    rewards: list[Reward] = field(default_factory=list)
    keeps_gathered: bool = False  # under FSDP, the weights stay whole throughout a step
    workspace: sampler.Workspace = field(default_factory=sampler.Workspace)

    @property
    def objective(self) -> losses.Objective:
        return losses.OBJECTIVES[str(self.options.objective)]

    @property
    def folder(self) -> Path:
        return Path(self.options.output_dir)

    @property
    def pad_id(self) -> int:
        """Nothing reads a pad, so any id will do where the tokenizer's own has no row in the embedding."""
        return min(self.blueprint.tokenizer.pad_id, self.blueprint.config.vocab - 1)

    def feed(self, dataset: data.Dataset, steps: Iterable[Any]) -> Steps:
        return data.feed(dataset, steps, self.options, self.pad_id, self.device)

    def save_model(self, folder: Path) -> list[str]:
        return export.save(self.model, self.blueprint, self.options, folder)

    def forward(self, batch: data.Batch, read: Callable[..., Any], *more: Any) -> Any:
        """Returns `read(batch, *more, head, hidden)`, where `hidden` has the state that predicts each target."""
        read = partial(read, batch, *more)
        return self.model(batch.tokens, batch.position, batch.predictors, batch.attend, read)


# The loop asks such a function for each step's micro-batches, from the step numbered by its second argument on.
StepSource = Callable[[Run, int], Steps]


def planned_steps(run: Run, first: int) -> Steps:
    if run.objective.takes == "prompts":
        from extras.methods import grpo  # a copy that only tunes on its data can do without this file

        return grpo.steps(run, first)
    numbers = map(run.plan.numbers, range(first, run.plan.steps))
    steps = run.feed(run.dataset, numbers)
    return kto.with_baselines(steps, run, first) if run.objective.takes == "labelled" else steps


# The loop


def train(
    run: Run,
    record: dict[str, Any],
    resumed: Path | None,
    source: StepSource = planned_steps,
    signals: list[int] | None = None,  # the stop signals that come are added to it
) -> int:
    """Take the run from its start, or from a checkpoint, to its export. Returns the exit status."""
    options = run.options
    optimizer = build_optimizer(trained_parameters(run.model), options)
    scaler = GradScaler(run.device.type, enabled=options.precision == "fp16")
    if run.device.type == "cuda" and run.plan.steps:
        try_longest_example(run, scaler)

    progress = log.Progress()
    with process.noting_signals(signals) as signals:
        reference_seconds = 0.0
        if run.objective.needs_reference:
            reference_seconds = evaluation.attach_reference(run, record, resumed, signals)
            if any(ranks.gather(signals)):
                return _stop(run, "the reference pass so far", signals)

        if resumed:
            progress = checkpoint.restore(resumed, optimizer, trained_parameters(run.model), scaler)
            best_model.restore(resumed, run.folder, progress, options, checkpoint.has_whole_best(resumed))
            log.say(f"Resuming from {resumed}, after step {progress.step}")

        with log.Log(record, progress.step, run.plan.steps) as journal:
            if reference_seconds and not progress.step:
                journal.write(0, {"reference_seconds": reference_seconds})
            with closing(source(run, progress.step)) as steps, process.short_collections():
                try:
                    is_done = _loop(run, steps, optimizer, scaler, progress, journal, record, signals)
                except rewards.RewardError:  # every rank has it, and between two steps
                    _save_finished_steps(run, optimizer, scaler, progress, record)
                    if progress.step:
                        log.say(f"Saved after step {progress.step}. Mend the reward, and {_how_to_resume(run)}")
                    raise
            if not is_done:
                return _stop(run, f"after step {progress.step}", signals)
            _finish(run, progress, journal, record)
    return 0


def _loop(
    run: Run,
    steps: Steps,
    optimizer: Optimizer,
    scaler: GradScaler,
    progress: log.Progress,
    journal: log.Log,
    record: dict[str, Any],
    signals: list[int],
) -> bool:
    """Returns whether the training is done. If a signal has stopped it, it is saved."""
    options = run.options
    plan = run.plan
    save_by = _next_timed_save(options)
    began = None

    while True:
        is_last = progress.step == plan.steps
        if is_last:
            _export_latest(run)
        if _evaluation_is_due(run, progress.step):
            is_exported = is_last and plan.steps > 0  # then a signal comes too late to stop the run
            scores = evaluation.score(run, journal, progress.step, [] if is_exported else signals)
            if scores is None:
                _save_finished_steps(run, optimizer, scaler, progress, record)
                return False
            figures = evaluation.evaluate(run) | scores
            journal.write(progress.step, figures)
            best_model.consider(figures, progress, options, run.folder, run.save_model)
        if not is_last and best_model.is_out_of_patience(progress, options):
            is_last = True
            _export_latest(run)
        if _samples_are_due(run, progress.step) or (run.prompts and is_last):
            evaluation.sample(run, journal, progress.step)
        if is_last:
            return True

        if began is None:  # the first evaluation does not count, and the time before a resume does
            began = time.monotonic() - progress.elapsed

        # The host queues steps for the device, and waits for their results only when something needs them.
        unread: list[StepResult] = []
        count_them = partial(_count_steps, run, unread, progress, time.monotonic(), began)
        for step in range(progress.step, plan.steps):
            try:
                batches, totals = next(steps)
            except rewards.RewardError:  # the steps before it are then saved
                count_them()
                raise
            unread.append(train_step(run, optimizer, scaler, batches, totals, step))
            journal.bar.update()

            # All ranks stop or save after the same step.
            wishes = ranks.gather((bool(signals), time.monotonic() > save_by))
            must_stop = any(wants_stop for wants_stop, _ in wishes)
            must_save = any(wants_save for _, wants_save in wishes)
            must_save |= plan.is_due(options.save_strategy, options.save_steps, step + 1)
            if must_stop or must_save or _results_are_due(run, step + 1):
                break

        latest = count_them()
        journal.show(latest["loss"], latest["tokens_per_second"])
        if _log_is_due(run, progress.step):
            journal.write(progress.step, _training_line(run, progress, latest["grad_norm"]))
        if must_save or must_stop:
            _save_checkpoint(run, optimizer, scaler, progress, record)
            save_by = _next_timed_save(options)
        if must_stop:
            return False


@dataclass(frozen=True)
class StepResult:
    """Its tensors are on the device, which may not have got to them yet."""

    figures: dict[str, Any]  # this rank's share of the loss, and of the objective's other figures
    totals: data.Totals
    grad_norm: Tensor  # before clipping
    loss_scale: Tensor  # 1 unless in fp16


def train_step(
    run: Run, optimizer: Optimizer, scaler: GradScaler, batches: list[data.Batch], totals: data.Totals, step: int
) -> StepResult:
    """One update: forward, backward, clip, step. Every rank must call it. Nothing in here waits for the device."""
    options = run.options
    figures = accumulate(run, batches, totals, scaler, step)

    scaler.unscale_(optimizer)
    most = options.max_grad_norm or math.inf
    norm = torch.nn.utils.clip_grad_norm_(run.model.parameters(), most)
    loss_scale = scaler.scale(torch.ones((), device=run.device))

    # A group keeps the rate that it was made with as its peak, so all groups follow the schedule in proportion.
    for group in optimizer.param_groups:
        peak = group.setdefault("peak_lr", group.get("lr", options.learning_rate))
        group["lr"] = learning_rate(step, run.plan.steps, options, peak)
    scaler.step(optimizer)
    scaler.update()
    run.model.zero_grad()
    return StepResult(figures, totals, weights.whole(norm), loss_scale)


def _count_steps(
    run: Run, results: list[StepResult], progress: log.Progress, queued_from: float, began: float
) -> dict[str, float]:
    """Wait for some steps' results, and add them to the progress. Returns the latest loss, norm and speed.

    It comes before anything is saved, so weights that have diverged never reach the disk.
    """
    all_sums = [ranks.sum_over_ranks(result.figures, run.device) for result in results]
    now = time.monotonic()
    latest = {}
    for result, sums in zip(results, all_sums):
        # In fp16 an overflow is routine: the scaler skips the step and halves its scale. Once the scale is down to 1,
        # or in any other precision, the run has diverged.
        grad_norm = result.grad_norm.item()
        overflowed = not math.isfinite(grad_norm)
        if not math.isfinite(sums["loss"]) or (overflowed and result.loss_scale.item() <= 1):
            raise divergence_error(run, progress.step, sums["loss"], grad_norm)
        if overflowed:
            progress.skipped += 1

        totals = result.totals
        seconds = (now - queued_from) / len(results)
        sums |= {name: float(value) for name, value in totals.figures.items()}
        progress.add(sums, totals.examples, totals.tokens, seconds, now - began)
        latest = {"loss": sums["loss"], "grad_norm": grad_norm, "tokens_per_second": totals.tokens / seconds}
    return latest


def accumulate(
    run: Run, batches: list[data.Batch], totals: data.Totals, scaler: GradScaler, step: int
) -> dict[str, Any]:
    """Forward and backward over this rank's micro-batches."""
    options = run.options
    ranks.meet()  # the first rank may still be logging, or deleting an old checkpoint
    if options.dropout or options.lora_dropout:  # seeded by the step, a resumed run draws the same masks
        seeds = np.random.SeedSequence([options.seed, step, ranks.rank()])
        torch.manual_seed(seeds.generate_state(1)[0])

    results = []
    for batch in batches:
        if torch.distributed.is_initialized():  # copies of the model exchange their gradients only once a step
            is_last = batch is batches[-1]
            run.model.set_requires_all_reduce(is_last)
            run.model.set_reshard_after_backward(is_last or not run.keeps_gathered)
        with hardware.autocast(run.model.dtype, run.device):
            figures = run.forward(batch, losses.objective, totals, options)

        # The loss is this micro-batch's share of the step's, so the ranks' gradients should be summed. FSDP averages.
        loss = figures["loss"] * ranks.size()
        scaler.scale(loss).backward()
        results.append({name: value.detach() for name, value in figures.items()})

    figures = losses.sum_over_batches(results) | model_utils.layer_figures(run.model)
    return figures | {"flops": flops_of(run.model, batches)}


def flops_of(model: Decoder, batches: list[data.Batch]) -> float:
    tokens = sum(len(batch.tokens) for batch in batches)
    targets = sum(len(batch.targets) for batch in batches)
    keys_seen = sum(batch.keys_seen for batch in batches)
    return budget.flops(model, tokens, targets, keys_seen)


# The optimizer


def trained_parameters(model: Decoder) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def build_optimizer(parameters: dict[str, Tensor], options: OptimizerOptions) -> Optimizer:
    """A group may have an "lr" of its own. The schedule then scales it, as it does --learning_rate."""
    groups: dict[str, dict[str, Any]] = {
        "matrices": {"params": []},
        "vectors": {"params": [], "weight_decay": 0.0},  # biases and norms
    }
    for name, parameter in parameters.items():
        is_matrix = parameter.ndim > 1 and not name.endswith(".bias")  # stacked experts have a bias each
        group = "matrices" if is_matrix else "vectors"
        groups[group]["params"].append((name, parameter))

    return torch.optim.AdamW(
        [group | {"name": name} for name, group in groups.items() if group["params"]],
        lr=options.learning_rate or 0.0,
        betas=(options.adam_beta1, options.adam_beta2),
        eps=options.adam_epsilon,
        weight_decay=options.weight_decay,
        fused=True,
    )


def learning_rate(step: int, steps: int, options: OptimizerOptions, peak: float | None = None) -> float:
    """Trainer's formulas. `step` counts from 0, and `peak` is --learning_rate unless it is given."""
    if peak is None:
        peak = options.learning_rate or 0.0
    kind = options.lr_scheduler_type

    if options.warmup_steps >= 1:
        warmup = int(options.warmup_steps)
    else:
        share = options.warmup_steps or options.warmup_ratio
        warmup = math.ceil(share * steps)
    if step < warmup and kind != "constant":
        return peak * step / warmup

    done = (step - warmup) / max(steps - warmup, 1)
    decay = 1.0
    if kind == "linear":
        decay = 1 - done
    elif kind == "cosine":
        decay = (1 + math.cos(math.pi * done)) / 2
    floor = options.min_lr_ratio
    return peak * (floor + (1 - floor) * decay)


# Between steps. Here `step` counts the steps that are finished.


def _results_are_due(run: Run, step: int) -> bool:
    # Only a GPU runs behind its host. And a model that has diverged must not write the next step's replies.
    if run.device.type != "cuda" or run.objective.takes == "prompts" or step % _MOST_UNREAD_STEPS == 0:
        return True
    return _log_is_due(run, step) or _evaluation_is_due(run, step) or _samples_are_due(run, step)


def _evaluation_is_due(run: Run, step: int) -> bool:
    strategy = run.options.eval_strategy
    if not run.held_out:
        return False
    if step == run.plan.steps:
        return True
    if step == 0:
        return strategy != "no"
    return run.plan.is_due(strategy, run.options.eval_steps, step)


def _samples_are_due(run: Run, step: int) -> bool:
    every = run.options.prompt_every
    return bool(run.prompts) and (step == 0 or (every > 0 and step % every == 0))


def _log_is_due(run: Run, step: int) -> bool:
    strategy = run.options.logging_strategy
    if step == run.plan.steps:
        return strategy != "no"
    return run.plan.is_due(strategy, run.options.logging_steps, step)


def _next_timed_save(options: SaveOptions) -> float:
    if not options.save_minutes or options.save_strategy == "no":
        return math.inf
    return time.monotonic() + 60 * options.save_minutes


def _training_line(run: Run, progress: log.Progress, grad_norm: float) -> dict[str, float]:
    latest = {
        "learning_rate": learning_rate(progress.step - 1, run.plan.steps, run.options),
        "epoch": run.plan.epoch(progress.step),
        "grad_norm": grad_norm,
    }
    line = progress.line(latest, budget.peak_flops(run.device))
    peaks = ranks.gather(budget.peak_mib(run.device))
    return line | {"peak_memory_mib": max(peaks)}


def _save_checkpoint(
    run: Run, optimizer: Optimizer, scaler: GradScaler, progress: log.Progress, record: dict[str, Any]
) -> None:
    best = best_model.weights_in(run.folder, progress, run.options)
    state = {"progress": asdict(progress), "scaler": scaler.state_dict(), "run": record}
    moments = checkpoint.optimizer_tensors(optimizer, trained_parameters(run.model))
    checkpoint.save(run.folder, state, moments, run.save_model, run.options.save_total_limit, best)


def _save_finished_steps(
    run: Run, optimizer: Optimizer, scaler: GradScaler, progress: log.Progress, record: dict[str, Any]
) -> None:
    is_saved = ranks.on_first(lambda: output_folder.checkpoints(run.folder, after=progress.step - 1))
    if progress.step and not is_saved:
        _save_checkpoint(run, optimizer, scaler, progress, record)


def _export_latest(run: Run) -> None:
    """It comes before the last evaluation and samples, so that a failure in them costs no training."""
    if run.plan.steps and not run.options.load_best_model_at_end:
        export.publish(run.model, run.blueprint, run.options, run.folder)


def _how_to_resume(run: Run) -> str:
    again = f"run again with --output_dir {run.folder}"
    return f"{again} and no --overwrite_output_dir" if run.options.overwrite_output_dir else again


def _stop(run: Run, what: str, signals: list[int]) -> int:
    with suppress(BrokenPipeError):  # Ctrl-C also ends `| tee`
        log.say(f"Stopped and saved {what}. To resume, {_how_to_resume(run)}")  # slurm.sbatch looks for these words

    # The signal may have reached only one rank. All exit with the status that a shell gives for it.
    number = max(ranks.gather(signals))[0]
    return process.KILLED_BY + number


def _finish(run: Run, progress: log.Progress, journal: log.Log, record: dict[str, Any]) -> None:
    options = run.options
    if not run.plan.steps:
        log.say("There are no steps to take, so no model was written.")
        return

    # Only now is it known which weights are wanted.
    if options.load_best_model_at_end:
        best = best_model.weights_in(run.folder, progress, options)
        if best:
            model_utils.go_back_to(run.model, best)
        export.publish(run.model, run.blueprint, options, run.folder)

    journal.write(progress.step, progress.summary() | best_model.report(progress, options, run.plan.steps))
    ranks.on_first(lambda: output_folder.write_run(run.folder, record | {"finished": True}))
    if ranks.rank() == 0 and find_spec("matplotlib"):
        manifest.claim(run.folder, "curves.png")
        report.draw([run.folder], run.folder / "curves.png")
    journal.close()
    journal.say(f"The model is in {export.model_folder(run.folder, options)}")


def divergence_error(run: Run, step: int, loss: float, norm: float) -> UserError:
    shown = 32
    numbers = run.plan.numbers(step)
    places = [run.dataset.place(number) for number in numbers[:shown]]
    if len(numbers) > shown:
        places.append("...")

    advice = "Lower --learning_rate"
    if run.options.precision == "fp16":
        advice += ", or use --precision bf16 or fp32"
    problem = f"Step {step + 1} is not finite: the loss is {loss:g} and the gradient norm is {norm:g}"
    return UserError(f"{problem}. Nothing from that step on was saved. {advice}. Its rows: {'; '.join(places)}")


# Before the loop


@dataclass(frozen=True)
class Outcome:
    options: Options  # with those that were worked out at start-up filled in
    status: int  # to exit with
    model: Decoder | None  # None if the run had finished already
    signals: tuple[int, ...] = ()  # that came to any rank, even too late to stop the run


def tune(options: Options, source: StepSource = planned_steps) -> Outcome:
    """One whole run, from its options to its export."""
    device, options = hardware.settle(options)
    log.check_trackers(options.report_to)
    with process.keeping_freed_memory(device), output_folder.claim(options) as options:
        upload.check(options, Path(options.output_dir))
        run = _prepare(options, device)
        record, resumed = checkpoint.find_resume_point(_record_of(run), run.options)
        if record["finished"]:
            log.say(f"The run in {run.folder} has finished already. --overwrite_output_dir starts again.")
            _push(run)
            return Outcome(run.options, 0, None)

        run = fit_hardware(run, resumed)
        model_utils.distribute(run.model, run.options, device, run.keeps_gathered)
        model_utils.load(run.model, run.blueprint, options.seed, resumed)
        if best_model.is_wanted(options):
            _check_evaluations(run)

        # Only now, with nothing left to refuse, is anything in the folder changed.
        record["options"] = asdict(run.options)
        ranks.on_first(lambda: output_folder.begin(run.folder, record, fresh=options.overwrite_output_dir))
        signals: list[int] = []
        status = train(run, record, resumed, source, signals)
        if status == 0 and run.plan.steps:
            _push(run)
    return Outcome(run.options, status, run.model, tuple(max(ranks.gather(signals))))


def _push(run: Run) -> None:
    upload.push(run.options, run.folder, export.model_folder(run.folder, run.options))


def _prepare(options: Options, device: torch.device) -> Run:
    """The data, and a model that has no weights yet."""
    # A resumed run, and every rank, takes the same commit of a model on the hub.
    earlier = output_folder.run_to_resume(options)
    commits = ranks.on_first(lambda: hub.locate(options, False, earlier.get("hub_commits")).commits)

    # Everything that can be wrong with the data is found before the weights are fetched.
    origin = hub.locate(options, weights=False, commits=commits)
    options = hub.options_for(options, origin)
    four_bit_options.require_lora(options)
    options, tok, dataset, held_out, plan = data.prepare(options, origin)
    prompts = generate.read_prompts(tok, options, origin)
    best_model.check(options, options, has_held_out=bool(held_out))
    scorers, largest_asked = questions.prepare(options, tok, dataset, held_out)

    # The embedding grows only for a token that is used, but a resumed run keeps the size that it had.
    used = [source.prepared.largest_id for one in (dataset, *held_out) for source in one.sources]
    least_vocab = 1 + max([*used, largest_asked, *map(max, prompts)])
    if earlier:
        least_vocab = max(least_vocab, earlier.get("vocab_size", tok.size))

    origin = hub.locate(options, weights=not options.from_scratch, commits=commits)
    markers = corpus.marker_ids(dataset.sources, tok, options, options.add_special_tokens + options.add_tokens)
    blueprint = model_files.make_blueprint(origin, tok, options, markers, least_vocab)
    model = model_utils.build(blueprint, options, device)
    masks.refuse_unsuited(options.attention, model.config, model.dtype, device)
    return Run(options, device, blueprint, model, dataset, held_out, plan, prompts, scorers)


def _check_evaluations(run: Run) -> None:
    """For a run that picks its best model or stops early."""
    best_model.metric_among(evaluation.figure_names(run), run.options)
    before_the_last = range(1, run.plan.steps)
    if before_the_last and not any(_evaluation_is_due(run, step) for step in before_the_last):
        log.warn("Only the last step will be evaluated, so there is none to compare it with. Lower --eval_steps.")


def _record_of(run: Run) -> dict[str, Any]:
    """What run.json holds, and a resumed run compares."""
    blueprint = run.blueprint
    return checkpoint.record_of(
        run.options,
        data=run.dataset.fingerprint,
        model=ranks.on_first(lambda: model_files.fingerprint(blueprint)),
        config=blueprint.origin.config,
        held_out_fingerprints=[dataset.fingerprint for dataset in run.held_out],
        hub_commits=blueprint.origin.commits,
        vocab_size=blueprint.config.vocab,
        on_policy=run.objective.takes == "prompts",
    )


def fit_hardware(run: Run, resumed: Path | None = None) -> Run:
    """Settle the kernels and the memory options, and say what is about to run."""
    model = run.model
    plan = run.plan
    on_policy = run.objective.takes == "prompts"
    work = data.first_work(run.dataset, plan, run.options)
    attention = masks.choose_back_end(run.options.attention, model.config, model.dtype, run.device)
    compile = _wants_compiling(run, work, resumed) and all(ranks.gather(hardware.compiler_works(run.device)))
    options = replace(run.options, attention=attention, compile=compile)
    log.say("\n".join(summary.lines(model, run.blueprint, options, on_policy)))

    # Every back end but flex gives each branch a copy of the keys that it shares.
    keys_per_token = 1.0
    if work.tokens and attention != "flex":
        keys_per_token = work.unshared_tokens / work.tokens
    longest = max(dataset.longest(options) for dataset in (run.dataset, *run.held_out))
    demand = budget.Demand(longest, keys_per_token, options.batch_size or 1)
    if on_policy and plan.steps:
        demand = budget.of_rollouts(demand, options)
        replies = math.ceil(demand.examples / ranks.size())
        demand = demand._replace(for_the_sampler=sampler.bytes_to_keep(model, replies, demand.longest, run.device))
    in_four_bits = partial(model_utils.build_in_four_bits, run.blueprint, options, run.device)
    options, keeps_gathered, spare = budget.fit(model, options, run.device, demand, in_four_bits)

    if plan.steps:
        saves = 0
        if options.save_strategy == "steps":
            saves = plan.steps // plan.interval(options.save_steps)
        elif options.save_strategy == "epoch":
            saves = len(plan.firsts) - 1
        dtype = model_writer.export_dtype(run.blueprint, options)
        budget.check_disk(model, options, saves, dtype.itemsize, carried.size(run.blueprint.carried))
    if compile:
        log.say("The blocks and the loss are compiled at their first use, which may take a minute or two.")
        log.say("Later steps are faster for it. --compile false starts sooner.")
    elif hardware.fuses(run.device):
        log.say("The loss and a few other small functions are compiled at their first use.")
    return replace(run, options=options, keeps_gathered=keeps_gathered, workspace=sampler.Workspace(room=spare))


def _wants_compiling(run: Run, work: data.Work, resumed: Path | None) -> bool:
    if run.options.compile is not None:
        return run.options.compile
    if resumed:  # compiled code rounds differently, and a resumed run should end where an unbroken one would
        return checkpoint.options_in(resumed)["compile"]
    if not run.plan.steps:
        return False
    if run.blueprint.four_bit and run.device.type == "cuda":  # it would move no fewer bytes, and take more memory
        return False

    flops = budget.flops(run.model, work.tokens, work.targets, work.keys_seen)
    if not run.dataset.has_replies:  # their length is not known yet; this takes them to be as long as their prompts
        flops *= 1 + run.options.num_generations
    examples = run.plan.epoch(run.plan.steps) * len(run.plan.pool)
    return hardware.repays_compiling(flops / work.examples * examples, run.device)


def try_longest_example(run: Run, scaler: GradScaler) -> None:
    """Try the longest example on every rank now, rather than run out of memory hours from now."""
    # Adam's two moments do not exist yet, so these hold their place.
    parameters = list(trained_parameters(run.model).values())
    moments = [torch.empty_like(parameter) for parameter in 2 * parameters]

    number = int(run.dataset.tokens.argmax())
    [longest] = run.dataset.take([number])
    longest = replace(longest, reference=data.FILLER.reference)  # the real one comes later
    if not run.dataset.has_replies:
        longest = data.with_stand_in_reply(longest, longest_reply(run.options, int(run.dataset.tokens[number])))
    batch = data.collate([longest], run.options, run.pad_id, run.device)
    accumulate(run, [batch], run.dataset.totals([longest]), scaler, 0)
    run.model.zero_grad()
    del moments


# The two ways in


@dataclass(frozen=True)
class Result:
    folder: Path
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl
    model: Decoder  # in evaluation mode; under torchrun, sharded


def fit(**options: Any) -> Result:
    """Train from Python, with the command line's options and aliases as keywords. `data` may be a list of rows.

    A mistake raises UserError. Running it again with the same `output_dir` resumes, or returns the finished run.
    """
    with ranks.together(), process.left_as_found(), hardware.settings_restored(), torch.enable_grad():
        outcome = tune(python_api.options_from(options))
        folder = Path(outcome.options.output_dir)
        ranks.meet()  # the first rank has written everything
        metrics = python_api.read_metrics(folder)
        model = outcome.model or _finished_model(outcome.options)

    # The run is saved or finished. Its caller, a sweep perhaps, must hear of the signal too.
    if outcome.signals:
        signal.raise_signal(outcome.signals[0])
    return Result(folder, metrics, model.eval())


def _finished_model(options: Options) -> Decoder:
    folder = export.model_folder(Path(options.output_dir), options)
    plain = Options(model=str(folder))
    origin = hub.locate(plain, weights=True)
    tok = tokenizer.load(origin.tokenizer, origin.config, plain)
    device = hardware.choose_device(options.device, options.tf32)
    return model_utils.load_frozen(origin, tok, options, device)


def main(arguments: list[str] | None = None, source: StepSource = planned_steps) -> int:
    """Run a command line, by default this process's own, and return the exit status."""
    if arguments is None:
        arguments = sys.argv[1:]
    return tune(parse(arguments), source).status


if __name__ == "__main__":
    ranks.launch(main)
