"""Fine-tune a Hugging Face language model. With neither --model nor --data, run the demo.

Tune every weight on chats, prompts and replies, preference pairs or plain text:
  python train.py --model HuggingFaceTB/SmolLM2-135M --data rows.jsonl --output_dir out
Train a LoRA adapter, and evaluate on a twentieth of the rows:
  python train.py --model HuggingFaceTB/SmolLM2-135M --data rows.jsonl --lora_rank 16 --val_size 0.05
Shard the model over eight GPUs:
  torchrun --nproc_per_node 8 train.py --model Qwen/Qwen3-8B --data rows.jsonl --output_dir out
"""

from support import command_line

if __name__ == "__main__":
    command_line.start(__doc__, "train")  # it answers --help and mistakes before the wait for torch

import math
import re
import signal
import sys
import time
from collections.abc import Callable
from contextlib import closing
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn
from zlib import crc32

import numpy as np
import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

import data
import losses
import masks
import model_utils
from model import Decoder
from run import Interrupted, Run, StepResult, evaluation_is_due, read_results, start_clock
from support import Stop, UserError, budget, extra, hardware, has_extra, hub, log, process, ranks
from support.batch import FILLER, Batch, Totals
from support.models import model_files, tensor_names, weights
from support.options import LENGTH, Options
from support.rows import cache, corpus
from support.runs import checkpoint, optimizers, output_folder, saving

_MOST_PENDING_STEPS = 100  # on a GPU, so that a run that seldom logs still stops soon after it has diverged


# The loop


def train(run: Run) -> None:
    """Take the run from its start, or from a checkpoint, to its export. A signal saves it, and raises `Interrupted`."""
    parameters = trained_parameters(run.model)
    optimizer = optimizers.as_one(run.make_optimizer(dict(parameters), run.options), parameters)
    run.record["optimizer"] = optimizers.summary(optimizer)
    scaler = GradScaler(run.device.type, enabled=run.options.precision == "fp16")
    if run.resumed:
        run.progress = checkpoint.restore(run.resumed, optimizer, dict(run.model.named_parameters()), scaler)
        log.say(f"Resuming from {run.resumed}, after step {run.step}")

    with log.Log(run.folder, run.step, run.plan.steps) as run.log:
        for prepare in run.before_training:
            prepare(run)
        try:
            take_steps(run, optimizer, scaler)

            # The export comes first, so that a failure in what follows costs no training.
            if run.step and not run.options.load_best_model_at_end:
                run.export()
            if run.options.save_strategy != "no":  # an extension or a branch goes on from here
                save_unless_saved(run, optimizer, scaler)
            if not run.ends_early:
                evaluate_if_due(run)
            for act in run.between_steps:
                act(run)
        except Stop as stop:
            save_unless_saved(run, optimizer, scaler)
            if run.step and isinstance(stop, UserError):
                run.log.say(f"Saved after step {run.step}. Mend the error, and {_how_to_resume(run)}")
            raise
        mark_finished(run)


def take_steps(run: Run, optimizer: Optimizer, scaler: GradScaler) -> None:
    run.log.start_bar(run.step)
    run.saved_at = time.monotonic()
    with closing(run.steps(run, run.step)) as steps, process.short_collections():
        while run.step < run.plan.steps:
            evaluate_if_due(run)
            if run.ends_early:
                break
            for act in run.between_steps:
                act(run)

            start_clock(run)
            batches, totals = next(steps)
            run.pending.append(train_step(run, optimizer, scaler, batches, totals))

            # A GPU runs behind its host, which waits for the results only when something needs them.
            if run.device.type != "cuda" or len(run.pending) == _MOST_PENDING_STEPS or run.is_over:
                read_results(run)
            run.log.bar.update()
            log_if_due(run)
            save_if_due(run, optimizer, scaler)


def train_step(run: Run, optimizer: Optimizer, scaler: GradScaler, batches: list[Batch], totals: Totals) -> StepResult:
    """Make one update: forward, backward, clip, step. Nothing in here waits for the device."""
    options = run.options
    figures = accumulate(run, batches, totals, scaler)

    parameters = trained_parameters(run.model)
    optimizers.require_all(optimizer, parameters)
    scaler.unscale_(optimizer)
    most = options.max_grad_norm or math.inf
    norm = torch.nn.utils.clip_grad_norm_(parameters.values(), most)
    loss_scale = scaler.scale(torch.ones((), device=run.device))

    # A group keeps the rate that it was made with as its peak, so all groups follow the schedule in proportion.
    for group in optimizer.param_groups:
        peak = group.setdefault("peak_lr", group.get("lr", options.learning_rate))
        group["lr"] = learning_rate(run.step, run.plan.steps, options, peak)
    scaler.step(optimizer)
    scaler.update()
    if run.step == run.plan.start:
        optimizers.check_first_step(optimizer, parameters)
    run.model.zero_grad()
    return StepResult(figures, totals, weights.whole(norm), loss_scale)


def accumulate(run: Run, batches: list[Batch], totals: Totals, scaler: GradScaler) -> dict[str, Any]:
    """Run forward and backward over this rank's micro-batches, and return the sums of their figures."""
    options = run.options
    ranks.meet()  # the first rank may still be logging, or deleting an old checkpoint

    # Seeded by the step, a resumed run draws the same dropout masks, and the same noise in a loss of your own.
    seeds = np.random.SeedSequence([options.seed, run.step, ranks.rank()])
    torch.manual_seed(seeds.generate_state(1)[0])

    results = []
    for batch in batches:
        if torch.distributed.is_initialized():  # copies of the model exchange their gradients only once a step
            is_last = batch is batches[-1]
            run.model.set_requires_all_reduce(is_last)
            run.model.set_reshard_after_backward(is_last or not run.keeps_gathered)
        with hardware.autocast(run.model.dtype, run.device):
            figures = run.forward(batch, run.loss, totals, options)

        # The loss is this micro-batch's share of the step's, so the ranks' gradients should be summed. FSDP averages.
        loss = figures["loss"] * ranks.size()
        scaler.scale(loss).backward()
        results.append({name: value.detach() for name, value in figures.items()})

    figures = losses.sum_over_batches(results) | model_utils.layer_figures(run.model)
    return figures | {"flops": flops_of(run.model, batches)}


def flops_of(model: Decoder, batches: list[Batch]) -> float:
    tokens = sum(len(batch.tokens) for batch in batches)
    targets = sum(len(batch.targets) for batch in batches)
    keys_seen = sum(batch.keys_seen for batch in batches)
    return budget.flops(model, tokens, targets, keys_seen)


# The optimizer


def trained_parameters(model: Decoder) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def build_optimizer(parameters: dict[str, Tensor], options: Options) -> Optimizer:
    """Make AdamW. A group may have an "lr" of its own, which the schedule scales as it does --learning_rate."""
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


def learning_rate(step: int, steps: int, options: Options, peak: float | None = None) -> float:
    """Follow Trainer's formulas. `step` counts from 0, and `peak` is --learning_rate unless it is given."""
    if peak is None:
        peak = options.learning_rate or 0.0
    kind = options.lr_scheduler_type
    floor = options.min_lr_ratio

    if options.warmup_steps >= 1:
        warmup = int(options.warmup_steps)
    else:
        share = options.warmup_steps or options.warmup_ratio
        warmup = math.ceil(share * steps)
    if step < warmup and kind == "warmup_stable_decay":  # only this one rises from the floor
        return peak * (floor + (1 - floor) * step / warmup)
    if step < warmup and kind != "constant":
        return peak * step / warmup

    decay_start = warmup
    if kind == "warmup_stable_decay":
        length = options.decay_steps if options.decay_steps >= 1 else options.decay_steps * steps
        decay_start = steps - math.ceil(round(length, 6))  # 0.2 of 15 steps is 3, though in floats it is just over
    done = max(step - decay_start, 0) / max(steps - decay_start, 1)
    decay = 1.0
    if kind == "linear":
        decay = 1 - done
    elif kind in ("cosine", "warmup_stable_decay"):
        decay = (1 + math.cos(math.pi * done)) / 2
    return peak * (floor + (1 - floor) * decay)


# Between steps


def log_if_due(run: Run) -> None:
    strategy = run.options.logging_strategy
    is_due = run.plan.is_due(strategy, run.options.logging_steps, run.step)
    if strategy == "no" or not (is_due or run.is_over):
        return

    read_results(run)
    latest = {
        "learning_rate": learning_rate(run.step - 1, run.plan.steps, run.options),
        "epoch": run.plan.epoch(run.step),
        "grad_norm": run.grad_norm,
    }
    progress = run.progress if is_due else deepcopy(run.progress)  # an extension goes on with the same sums
    line = progress.line(latest, budget.peak_flops(run.device))
    line["peak_memory_mib"] = max(ranks.gather(budget.peak_mib(run.device)))
    run.log.write(run.step, line)


def save_if_due(run: Run, optimizer: Optimizer, scaler: GradScaler) -> None:
    options = run.options
    minutes = (time.monotonic() - run.saved_at) / 60
    is_time = options.save_strategy != "no" and 0 < options.save_minutes < minutes

    # Each rank has its own signals and its own clock, and all must stop or save after the same step.
    signals, times = zip(*ranks.gather((run.signals, is_time)))
    if any(signals):
        raise Interrupted(f"after step {run.step}")
    is_kept = str(run.step) in options.keep_checkpoints
    if any(times) or is_kept or run.plan.is_due(options.save_strategy, options.save_steps, run.step):
        save_checkpoint(run, optimizer, scaler)


def save_unless_saved(run: Run, optimizer: Optimizer, scaler: GradScaler) -> None:
    if run.step and not ranks.on_first(lambda: output_folder.checkpoints(run.folder, after=run.step - 1)):
        save_checkpoint(run, optimizer, scaler)


def save_checkpoint(run: Run, optimizer: Optimizer, scaler: GradScaler) -> None:
    read_results(run)

    def write_model(folder: Path) -> list[str]:
        for add_files in run.in_checkpoints:
            add_files(run, folder)
        return run.save_model(folder)

    # `vars` is no copy, so the checkpoint has what those functions change in the progress.
    state = {"progress": vars(run.progress), "scaler": scaler.state_dict(), "run": run.record}
    state["optimizer"] = optimizers.summary(optimizer)
    moments = optimizers.tensors(optimizer, dict(run.model.named_parameters()))
    checkpoint.save(run.folder, state, moments, write_model, run.options)
    run.saved_at = time.monotonic()


def evaluate_if_due(run: Run) -> None:
    if not evaluation_is_due(run, run.step):
        return

    read_results(run)
    figures = run.evaluate()
    for react in run.after_evaluation:
        react(run, figures)


def mark_finished(run: Run) -> None:
    if not run.step:
        log.say("There are no steps to take, so no model was written.")
        return
    run.log.write(run.step, run.progress.summary())
    output_folder.finish(run.folder, run.record | {"progress": vars(run.progress)})
    run.log.close()
    run.log.say(f"The model is in {saving.model_folder(run.folder, run.options)}")


def _how_to_resume(run: Run) -> str:
    again = f"run again with --output_dir {run.folder}"
    return f"{again} and no --overwrite_output_dir" if run.options.overwrite_output_dir else again


# Before the loop


def tune(options: Options, customize: Callable[[Run], None] | None = None) -> Run:
    """Do one whole run, from its options to its export. `customize` may fill its seams, and change its model."""
    device, options = hardware.settle(options)
    with process.keeping_freed_memory(device), cache.closing_maps(), output_folder.claim(options) as options:
        # Everything that can be wrong with the data is found before the weights are fetched.
        run = read_data(options, device)
        add_extras(run)
        run.origin = hub.locate(run.options, weights=not options.from_scratch, commits=run.origin.commits)
        build_model(run)
        if customize:
            from support import scripts

            scripts.apply(customize, run)
        model_utils.inspect(run.model, run.blueprint)

        find_start(run)
        if run.record["finished"]:
            extra("extras.finished_runs", f"{run.folder} has finished already. Checking it").complete(run, load_model)
        if not run.record["finished"]:  # which it no longer is, if its weights are gone
            load_and_train(run)
        if run.record["finished"] or (run.step and not run.exit_status):
            for follow_up in run.after_training:
                follow_up(run)
    return run


def find_start(run: Run) -> None:
    """Make the run's record, compare it with what is stored, and find the checkpoint to go on from, if any."""
    run.record = _record_of(run)
    if run.options.config:
        extra("extras.earlier_runs", "--config").check_repeat(run)
    if run.parent:
        extra("extras.branches", "A branch").compare_with_parent(run)

    earlier = output_folder.earlier_run(run.options)
    if earlier and any(earlier["options"][name] != getattr(run.options, name) for name in LENGTH):
        purpose = f"{run.folder} holds a run of another length. Extending it"
        earlier = extra("extras.extensions", purpose).extend(run, earlier, learning_rate)
    run.record, run.resumed = checkpoint.find_resume_point(run.record, earlier, run.options)


def load_model(run: Run) -> None:
    fit_hardware(run)
    run.bare_model = model_utils.twin(run.model)
    model_utils.distribute(run.model, run.options, run.device, run.keeps_gathered)
    model_utils.load(run.model, run.blueprint, run.first_seed, run.resumed)
    if run.device.type == "cuda" and run.plan.steps:
        try_longest_example(run)
    for check in run.checks:
        check(run)


def load_and_train(run: Run) -> None:
    load_model(run)

    # Only now, with nothing left to refuse, is anything in the folder changed.
    run.record["options"] = asdict(run.options)
    ranks.on_first(lambda: output_folder.begin(run.folder, run.record, run.plan.steps))
    try:
        with process.noting_signals() as run.signals:
            train(run)
    except Interrupted as how_far:
        run.log.say(f"Stopped and saved {how_far}. To resume, {_how_to_resume(run)}")  # slurm.sbatch looks for this
        # The signal may have reached only one rank. All exit with the status that a shell gives for it.
        run.exit_status = process.KILLED_BY + max(ranks.gather(run.signals))[0]


def read_data(options: Options, device: torch.device) -> Run:
    # A resumed run, and every rank, takes the same commit of a model on the hub.
    earlier = output_folder.run_to_resume(options)
    commits = ranks.on_first(lambda: hub.locate(options, False, earlier.get("hub_commits")).commits)
    origin = hub.locate(options, weights=False, commits=commits)

    options, tok, dataset, held_out, plan = data.prepare(hub.options_for(options, origin), origin)
    run = Run(options, device, origin, tok, dataset, held_out, plan, build_optimizer)

    # The embedding grows only for a token that is used, but a resumed run keeps the size that it had.
    run.largest_id = max(source.prepared.largest_id for one in (dataset, *held_out) for source in one.sources)
    if earlier:
        run.largest_id = max(run.largest_id, earlier.get("vocab_size", tok.size) - 1)
    run.marker_ids = corpus.marker_ids(dataset.sources, tok, options, options.add_special_tokens + options.add_tokens)

    # A copy without that extra can still resume from a named checkpoint, with nothing changed.
    if "parent" in earlier or (options.resume_from_checkpoint and has_extra("extras.branches")):
        extra("extras.branches", "A branch").begin(run)
    return run


def add_extras(run: Run) -> None:
    """Import the extras that the options ask for, let each check its options, and put its functions in the seams."""
    options = run.options
    objective = f"--objective {options.objective}"

    if set(options.report_to) - {"none"}:
        trackers = extra("extras.trackers", "--report_to")
        trackers.check(options)
        run.before_training.append(trackers.connect)

    if run.objective.takes == "labelled":
        kto = extra("extras.methods.kto", objective).KTO(options)
        run.before_training.append(kto.reference_pass)
        run.steps = kto.steps
        run.evaluators = [kto.held_out_loss]
    elif run.objective.needs_reference:
        run.before_training.append(extra("extras.methods.reference", objective).reference_pass)

    reward_figures = []
    if run.objective.takes == "prompts" or options.reward or options.has_episodes:
        scorer = extra("extras.methods.scoring", "--reward" if options.reward else objective).Scorer(run)
        if scorer.names:
            run.evaluators.append(scorer.held_out_rewards)
            reward_figures = scorer.figure_names(run)
        if run.objective.takes == "prompts":
            rollouts = extra("extras.methods.grpo", objective).Rollouts(run, scorer)
            run.steps = rollouts.steps
            run.in_checkpoints.append(rollouts.add_to_checkpoint)

    if options.prompt or options.prompt_file:
        run.between_steps.append(extra("extras.sampling.samples", "Sampling from prompts").Samples(run).write_if_due)

    if options.load_best_model_at_end or options.early_stopping_patience:
        best_model = extra("extras.best_model", "Picking the best evaluation")
        best_model.check(run)
        run.checks.append(partial(best_model.check_metric, run.evaluators.copy(), reward_figures))
        run.after_evaluation.append(best_model.judge)
        run.between_steps.append(best_model.conclude_if_over)
        if options.load_best_model_at_end:
            run.before_training.append(best_model.restore)
            run.in_checkpoints.append(best_model.add_to_checkpoint)

    if find_spec("matplotlib") and has_extra("extras.curves"):
        run.after_training.append(extra("extras.curves", "The plot").draw_run)
    if options.push_to_hub:
        upload = extra("extras.upload", "--push_to_hub")
        upload.check(run)
        run.after_training.append(upload.push)


def build_model(run: Run) -> None:
    """Make a model that has no memory yet."""
    options = run.options
    run.blueprint = model_files.make_blueprint(run.origin, run.tok, options, run.marker_ids, run.largest_id + 1)
    run.model = model_utils.assemble(run.blueprint, options, run.device)
    masks.refuse_unsuited(options.attention, run.model.config, run.model.dtype, run.device)


def _record_of(run: Run) -> dict[str, Any]:
    """Return what run.json holds, and a resumed run compares."""
    sources = [source for dataset in (run.dataset, *run.held_out) for source in dataset.sources]
    return checkpoint.record_of(
        run.options,
        data=run.dataset.fingerprint,
        model=ranks.on_first(lambda: model_files.fingerprint(run.blueprint)),
        config=run.origin.config,
        held_out_fingerprints=[dataset.fingerprint for dataset in run.held_out],
        training_inputs=run.training_inputs,
        evaluation_inputs=run.evaluation_inputs,
        data_files={source.name: crc32(repr(source.prepared.recipe.contents).encode()) for source in sources},
        weights_checksum=run.blueprint.source.weights_checksum,
        hub_commits=run.origin.commits,
        vocab_size=run.blueprint.config.vocab,
        on_policy=run.objective.takes == "prompts",
        steps=run.plan.steps,
        **({"parent": run.parent} if run.parent else {}),
    )


def fit_hardware(run: Run) -> None:
    """Choose the kernels and the memory options, and say what is about to run."""
    model = run.model
    work = data.first_work(run.dataset, run.plan, run.options)
    attention = masks.choose_back_end(run.options.attention, model.config, model.dtype, run.device)
    compile = _wants_compiling(run, work) and all(ranks.gather(hardware.compiler_works(run.device)))
    run.options = replace(run.options, attention=attention, compile=compile)
    _describe(run)

    # Every back end but flex gives each branch a copy of the keys that it shares.
    keys_per_token = work.unshared_tokens / work.tokens if work.tokens and attention != "flex" else 1.0
    longest = max(dataset.longest(run.options) for dataset in (run.dataset, *run.held_out))
    demand = budget.Demand(longest, keys_per_token, run.options.batch_size or 1)
    if not run.dataset.has_replies and run.plan.steps:
        demand = extra("extras.methods.grpo", "Rollouts").with_rollouts(demand, run)
    run.options, run.keeps_gathered, run.spare_bytes = budget.fit(model, run.options, run.device, demand, run.blueprint)

    if run.plan.steps:
        saves = run.plan.times_due(run.options.save_strategy, run.options.save_steps)
        dtype = saving.export_dtype(run.blueprint, run.options)
        budget.check_disk(model, run.options, saves, dtype.itemsize, run.blueprint.carried_bytes)
    if compile:
        log.say("The blocks and the loss are compiled at their first use, which may take a minute or two.")
        log.say("Later steps are faster for it. --compile false starts sooner.")
    elif hardware.fuses(run.device):
        log.say("The loss and a few other small functions are compiled at their first use.")


def _wants_compiling(run: Run, work: data.Work) -> bool:
    if run.options.compile is not None:
        return run.options.compile
    if run.resumed:  # compiled code rounds differently, and a resumed run should end where an unbroken one would
        return output_folder.run_to_resume(run.options)["options"]["compile"]
    if not run.plan.steps:
        return False
    if run.options.load_in_4bit and run.device.type == "cuda":  # it would move no fewer bytes, and take more memory
        return False

    flops = budget.flops(run.model, work.tokens, work.targets, work.keys_seen)
    if not run.dataset.has_replies:  # their length is not known yet; this takes them to be as long as their prompts
        flops *= 1 + run.options.num_generations
    examples = run.plan.epoch(run.plan.steps) * len(run.plan.pool)
    return hardware.repays_compiling(flops / work.examples * examples, run.device)


def _describe(run: Run) -> None:
    options = run.options
    trained, frozen = budget.sizes(run.model.parameters())
    log.say(f"Model: {options.model}, {trained + frozen:,} parameters, {trained:,} of them trained")
    for note in model_files.notes(run.blueprint, options):
        log.say(f"  {note}")
    added = [name for name in run.model.state_dict() if tensor_names.is_added(run.blueprint.config, name)]
    new = {re.sub(r"^blocks\.\d+", "blocks.N", name) for name in added if name not in run.blueprint.stored}
    if new:
        log.say(f"  not in the model's files, so they start as your code makes them: {', '.join(sorted(new))}")

    size = f"{options.batch_size} examples" if options.batch_size else f"up to {options.batch_tokens:,} tokens"
    if run.objective.takes == "prompts":
        size = f"{options.batch_size} prompts with {options.num_generations} replies each"
    rate = f"learning rate {options.learning_rate:g} ({options.lr_scheduler_type})"
    log.say(f"Recipe: {options.objective}, {size} a step, {rate}" if run.plan.steps else "Recipe: no training steps")
    rates = (learning_rate(step, run.plan.steps, options, peak=1) for step in range(run.plan.steps))
    if options.lr_scheduler_type == "warmup_stable_decay" and max(rates, default=1) < 1:
        log.warn("The warm-up and --decay_steps are longer than the run, so the learning rate never reaches its peak.")
    kernels = f"{options.attention} attention, compiled" if options.compile else f"{options.attention} attention"
    log.say(f"Hardware: {ranks.size()} x {options.device}, {options.precision}, {kernels}")


def try_longest_example(run: Run) -> None:
    """Try the longest example on every rank now, rather than run out of memory hours from now."""
    # Adam's two moments do not exist yet, so these hold their place.
    parameters = list(trained_parameters(run.model).values())
    moments = [torch.empty_like(parameter) for parameter in 2 * parameters]

    [longest] = run.dataset.take([int(run.dataset.tokens.argmax())])
    longest = replace(longest, reference=FILLER.reference)  # the real one comes later
    if not run.dataset.has_replies:
        longest = extra("extras.methods.grpo", "Rollouts").with_stand_in_reply(longest, run.options)
    batch = data.collate([longest], run.options, run.pad_id, run.device)
    accumulate(run, [batch], run.dataset.totals([longest]), GradScaler(enabled=False))
    run.model.zero_grad()
    del moments


# The ways in


@dataclass(frozen=True)
class Result:
    folder: Path
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl
    model: Decoder  # in evaluation mode; under torchrun, sharded


def fit(customize: Callable[[Run], None] | None = None, kind: type[Options] = Options, **options: Any) -> Result:
    """Train from Python, with the command line's options and aliases as keywords. `data` may be a list of rows.

    A mistake raises UserError. Running it again with the same `output_dir` resumes, or returns the finished run.
    """
    from support import as_found

    with ranks.together(), as_found.left_as_found(), torch.enable_grad():
        run = tune(command_line.options_from(options, kind), customize)
        signals = max(ranks.gather(run.signals))  # it also waits until the first rank has written everything
        model = run.model
        if run.record["finished"] and not run.step:  # it had finished already, so nothing was loaded
            model = extra("extras.finished_runs", "fit").exported_model(run, load_model)
        result = Result(run.folder, log.read_metrics(run.folder), model.eval())
        del run  # its data's mapped files close as this block ends

    # The run is saved or finished. Its caller, a sweep perhaps, must hear of the signal too.
    if signals:
        signal.raise_signal(signals[0])
    return result


def main(
    arguments: list[str] | None = None,
    customize: Callable[[Run], None] | None = None,
    kind: type[Options] = Options,  # a script's subclass may have more options
) -> int:
    """Run a command line, by default this process's own, and return the exit status."""
    options = command_line.parse(sys.argv[1:] if arguments is None else arguments, kind=kind)
    return tune(options, customize).exit_status


def launch(customize: Callable[[Run], None], kind: type[Options] = Options, about: str | None = None) -> NoReturn:
    """Run a script's command line, alone or under torchrun, and exit. `about` opens its --help."""
    command_line.start(about, "train", kind)
    ranks.launch(partial(main, None, customize, kind))


if __name__ == "__main__":
    ranks.launch(main)
