"""Fine-tune a Hugging Face language model. With neither --model nor --data, run the demo.

python train.py --model M --data F [options]
torchrun --nproc_per_node 8 train.py --model M --data F [options]
"""

from support.command_line import before_torch, parse

if __name__ == "__main__":
    before_torch(__doc__)

import gc
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import data
import generate
import losses
import model_utils
import report
from support import UserError, budget, checkpoint, corpus, hub, log, model_files, ranks, weights
from support.model_files import Blueprint
from support.options import Options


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

    def feed(self, dataset: data.Dataset, steps: Iterable[Any]) -> Iterator[tuple[list[data.Batch], data.Totals]]:
        return data.feed(dataset, steps, self.options, self.blueprint.tokenizer.pad_id, self.device)

    def forward(self, batch: data.Batch, read: Callable[..., Any], *more: Any) -> Any:
        """Returns `read(batch, *more, head, hidden)`, where `hidden` has the state that predicts each target."""
        return self.model(batch.tokens, batch.position, batch.predictors, batch.attend, partial(read, batch, *more))


def main() -> int | None:
    device, options = model_utils.choose_hardware(parse(sys.argv[1:]))
    log.check_trackers(options.report_to)
    with checkpoint.claim(options) as options:
        # Everything that can be wrong with the data is found before the weights are fetched.
        origin = hub.locate(options, weights=False)
        options, tok, dataset, held_out, plan = data.prepare(hub.options_for(options, origin), origin)
        prompts = generate.read_prompts(tok, options, origin)
        origin = hub.locate(options, weights=not options.from_scratch)
        blueprint = model_files.make_blueprint(origin, tok, options, corpus.markers(dataset.sources, tok, options))
        model = model_utils.build(blueprint, options, device)
        identity = ranks.on_first(lambda: model_files.fingerprint(blueprint))
        record = checkpoint.record_of(options, dataset.fingerprint, identity, origin.config)
        record, resumed = checkpoint.find_resume_point(record, options)
        if record["finished"]:
            log.say(f"The run in {options.output_dir} has finished already. --overwrite_output_dir starts again.")
            return 0

        run = fit_hardware(Run(options, device, blueprint, model, dataset, held_out, plan, prompts))
        model_utils.distribute(model, run.options, device)
        model_utils.load(model, blueprint, options.seed, resumed)
        record["options"] = asdict(run.options)
        folder = Path(options.output_dir)
        ranks.on_first(lambda: checkpoint.begin(folder, record, fresh=options.overwrite_output_dir))
        return train(run, record, resumed)


def fit_hardware(run: Run) -> Run:
    """Settle the back end and the memory options, and say what is about to run."""
    options, model, plan = model_utils.with_working_kernels(run.options, run.model, run.device), run.model, run.plan
    log.say("\n".join(model_utils.summary(model, run.blueprint, options)))
    options = budget.fit(model, options, run.device, max(d.longest(options) for d in (run.dataset, *run.held_out)))
    if plan.steps:
        planned = {"steps": plan.steps // plan.interval(options.save_steps), "epoch": len(plan.firsts) - 1, "no": 0}
        saves = planned[options.save_strategy]
        budget.check_disk(model, options, saves, model_files.export_dtype(run.blueprint, options).itemsize)
    return replace(run, options=options)


def train(run: Run, record: dict[str, Any], resumed: Path | None) -> int | None:
    options, model, plan, folder = run.options, run.model, run.plan, Path(run.options.output_dir)
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = make_optimizer(list(parameters.values()), options)
    scaler = torch.amp.GradScaler(run.device.type, enabled=options.precision == "fp16")
    gc.freeze()  # what exists by now lives for the whole run, so collections during steps stay short
    if run.device.type == "cuda" and plan.steps:
        try_longest_example(run, scaler)
    reference_seconds = attach_reference(run, record, resumed) if options.objective in losses.NEEDS_REFERENCE else 0
    progress = checkpoint.restore(resumed, optimizer, parameters, scaler) if resumed else log.Progress()
    if resumed:
        log.say(f"Resuming from {resumed}, after step {progress.step}")
    steps = run.feed(run.dataset, map(plan.numbers, range(progress.step, plan.steps)))
    signals, saved_at, run_began = ranks.catch_signals(), time.monotonic(), 0.0

    with log.Log(record, progress.step, plan.steps) as journal:
        if reference_seconds and not progress.step:
            journal.write(0, {"reference_seconds": reference_seconds})
        while True:
            step, at_an_end = progress.step, progress.step in (0, plan.steps)
            evaluates = at_an_end or plan.is_due(options.eval_strategy, options.eval_steps, step)
            if run.held_out and evaluates and (options.eval_strategy != "no" or step == plan.steps):
                journal.write(step, evaluate(run))
            if run.prompts and (at_an_end or (options.prompt_every and step % options.prompt_every == 0)):
                sample(run, journal, step)
            if step == plan.steps:
                break

            step_began = time.monotonic()
            run_began = run_began or step_began - progress.elapsed  # the first evaluation does not count
            batches, totals = next(steps)
            figures = accumulate(run, batches, totals, scaler, step)
            scaler.unscale_(optimizer)
            norm = torch.nn.utils.clip_grad_norm_(parameters.values(), options.max_grad_norm or math.inf)
            overdue = options.save_strategy != "no" and 0 < 60 * options.save_minutes < time.monotonic() - saved_at
            # The step's one wait for the device. The ranks also agree here on whether to save and to stop.
            sums = sum_over_ranks(figures | {"signals": len(signals), "overdue": overdue}, run.device)
            grad_norm = weights.whole(norm).item()
            must_stop, must_save = sums.pop("signals") > 0, sums.pop("overdue") > 0
            may_skip = scaler.is_enabled() and not math.isfinite(grad_norm) and scaler.get_scale() > 1
            if not math.isfinite(sums["loss"]) or not (math.isfinite(grad_norm) or may_skip):
                raise divergence_error(run, step, sums["loss"], grad_norm)
            for group in optimizer.param_groups:
                group["lr"] = rate = learning_rate(step, plan.steps, options)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

            now = time.monotonic()
            progress.add(sums, totals.examples, totals.tokens, now - step_began, now - run_began)
            progress.skipped += may_skip
            journal.advance(sums["loss"], totals.tokens / (now - step_began))
            last = progress.step == plan.steps and options.logging_strategy != "no"
            if last or plan.is_due(options.logging_strategy, options.logging_steps, progress.step):
                line = {"learning_rate": rate, "epoch": plan.epoch(progress.step), "grad_norm": grad_norm}
                memory = {"peak_memory_mib": max(ranks.gather(budget.peak_mib(run.device)))}
                journal.write(progress.step, progress.line(line, budget.peak_flops(run.device)) | memory)
            if must_stop or must_save or plan.is_due(options.save_strategy, options.save_steps, progress.step):
                state = {"progress": asdict(progress), "scaler": scaler.state_dict(), "run": record}
                moments = checkpoint.optimizer_tensors(optimizer, parameters)
                write = partial(model_utils.save, model, run.blueprint, options)
                checkpoint.save(folder, state, moments, write, options.save_total_limit)
                saved_at = time.monotonic()
            if must_stop:
                again = f"--output_dir {folder}" + " and no --overwrite_output_dir" * options.overwrite_output_dir
                journal.say(f"Stopped and saved after step {progress.step}. To resume, run again with {again}")
                return 128 + max(ranks.gather(signals))[0]

        if not plan.steps:
            log.say("There are no steps to take, so no model was written.")
            return 0
        journal.write(progress.step, progress.summary())
    checkpoint.finish(folder, record, partial(model_utils.export, model, run.blueprint, options))
    if ranks.rank() == 0 and find_spec("matplotlib"):
        report.draw([folder], folder / "curves.png")
    log.say(f"The model is in {folder}" + "/adapter" * bool(options.lora_rank and not options.merge))
    return 0


def accumulate(run: Run, batches: list[data.Batch], totals: data.Totals, scaler: Any, step: int) -> dict[str, Any]:
    """Forward and backward over this rank's micro-batches. Nothing in here waits for the device."""
    if run.options.dropout or run.options.lora_dropout:  # a resumed run draws the same masks
        torch.manual_seed(np.random.SeedSequence([run.options.seed, step, ranks.rank()]).generate_state(1)[0])
    results = []
    for batch in batches:
        if torch.distributed.is_initialized():  # replicas exchange their gradients once a step
            run.model.set_requires_all_reduce(batch is batches[-1])
        with model_utils.autocast(run.model.dtype, run.device):
            figures = run.forward(batch, losses.objective, totals, run.options)
        scaler.scale(figures["loss"] * ranks.size()).backward()  # FSDP averages over ranks, and a sum is wanted
        results.append({name: value.detach() for name, value in figures.items()})
    work = np.sum([(len(batch.tokens), len(batch.targets), batch.keys_seen) for batch in batches], axis=0)
    return sum_over_batches(results) | {"flops": budget.flops(run.model, *work.tolist())}


def try_longest_example(run: Run, scaler: Any) -> None:
    """Try the longest example on every rank now, rather than run out of memory hours from now."""
    moments = [torch.empty_like(p) for p in run.model.parameters() if p.requires_grad for _ in range(2)]  # Adam's
    longest = run.dataset.take([int(run.dataset.tokens.argmax())])
    batch = data.collate(longest, run.options, run.blueprint.tokenizer.pad_id, run.device)
    accumulate(run, [batch], run.dataset.totals(longest), scaler, 0)
    run.model.zero_grad()
    moments.clear()


def sum_over_batches(results: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: sum(figures[name] for figures in results) for name in results[0]}


def sum_over_ranks(figures: dict[str, Any], device: torch.device) -> dict[str, float]:
    """Each figure's sum over all ranks."""
    values = [v if isinstance(v, Tensor) else torch.full((), float(v), device=device) for v in figures.values()]
    return dict(zip(figures, ranks.add_up(torch.stack(values)).tolist()))


def make_optimizer(parameters: list[Tensor], options: Options) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in parameters if parameter.ndim > 1]},
        {"params": [parameter for parameter in parameters if parameter.ndim == 1], "weight_decay": 0.0},
    ]
    betas, decay = (options.adam_beta1, options.adam_beta2), options.weight_decay
    return torch.optim.AdamW(groups, betas=betas, eps=options.adam_epsilon, weight_decay=decay, fused=True)


def learning_rate(step: int, steps: int, options: Options) -> float:
    """Trainer's formulas. `step` counts from 0."""
    peak, kind = options.learning_rate or 0.0, options.lr_scheduler_type
    warmup = options.warmup_steps or options.warmup_ratio
    warmup = int(warmup) if options.warmup_steps >= 1 else math.ceil(warmup * steps)
    if step < warmup and kind != "constant":
        return peak * step / warmup
    done = (step - warmup) / max(steps - warmup, 1)
    decay = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}.get(kind, 1.0)
    return peak * (options.min_lr_ratio + (1 - options.min_lr_ratio) * decay)


def divergence_error(run: Run, step: int, loss: float, norm: float) -> UserError:
    numbers = run.plan.numbers(step)
    rows = "; ".join(map(run.dataset.place, numbers[:32])) + "; ..." * (len(numbers) > 32)
    advice = "Lower --learning_rate" + ", or use --precision bf16 or fp32" * (run.options.precision == "fp16")
    problem = f"Step {step + 1} is not finite: the loss is {loss:g} and the gradient norm is {norm:g}"
    return UserError(f"{problem}. It was not applied or saved. {advice}. Its rows: {rows}")


def without_gradients(run: Run, title: str, dataset: data.Dataset, steps: list[Any], *read: Any) -> dict[Any, Any]:
    """This rank's share of `steps`: for the example numbers of each micro-batch, what `Run.forward` returned."""
    results = {}
    with model_utils.evaluating(run.model, run.device), log.bar(title, sum(map(len, steps)), leave=False) as bar:
        for batches, totals in run.feed(dataset, steps):
            for batch in batches:
                results[tuple(batch.numbers)] = run.forward(batch, *read)
                bar.update(round(totals.examples / len(batches)))
    return results


def evaluate(run: Run) -> dict[str, float]:
    means, pairs = [], run.options.objective != "sft"
    for dataset in run.held_out:
        read = losses.objective, dataset.all_totals, run.options
        results = without_gradients(run, "Evaluating", dataset, dataset.groups(), *read)
        means.append(sum_over_ranks(sum_over_batches(list(results.values())), run.device))
    sizes = [len(dataset) if pairs else dataset.all_totals.weight for dataset in run.held_out]
    line = {f"eval_{name}": float(np.average([mean[name] for mean in means], weights=sizes)) for name in means[0]}
    line |= {} if pairs else {"perplexity": math.exp(min(line["eval_loss"], 700))}
    names = [Path(dataset.sources[0].name).name.split(".")[0] for dataset in run.held_out]
    names = names if len(set(names)) == len(names) else [dataset.sources[0].name for dataset in run.held_out]
    return line | {f"eval_{name}_loss": mean["loss"] for name, mean in zip(names, means) if len(means) > 1}


def sample(run: Run, journal: log.Log, step: int) -> None:
    tok = run.blueprint.tokenizer
    stops = model_files.stop_ids(run.blueprint.origin, tok)
    for result in generate.sample(run.model, run.prompts, stops, tok, run.options):
        journal.append("samples.jsonl", {"step": step} | result)
        text = f"{result['prompt']!r} -> {result['sample']!r}"
        journal.say(f"step {step}, sample: {text}" + ("" if result["stopped"] else " ..."))


def attach_reference(run: Run, record: dict[str, Any], resumed: Path | None) -> float:
    """Give each pair the starting policy's log-probabilities, and return the seconds that the training pairs took.

    A pair is scored in the micro-batch where training first meets it, so in eager mode the first loss is exactly ln 2.
    """
    datasets = [run.dataset, *run.held_out]
    if not run.plan.steps:
        log.warn("With no steps the model is its own reference, so rewards are 0. Compare the log-probabilities.")

    def compute() -> dict[str, Tensor]:
        if resumed:
            model_utils.load(run.model, run.blueprint, run.options.seed)
        steps = map(run.plan.numbers, range(min([run.plan.steps, *run.plan.firsts[1:2]])))  # later epochs repeat them
        started, found = time.monotonic(), {"0": score_pairs(run, run.dataset, list(steps))}
        found["seconds"] = torch.tensor(time.monotonic() - started)
        found |= {str(i): score_pairs(run, dataset, dataset.groups()) for i, dataset in enumerate(run.held_out, 1)}
        if resumed:
            model_utils.load(run.model, run.blueprint, run.options.seed, resumed)
        return found

    found = checkpoint.kept_reference(record, run.plan.steps, [dataset.fingerprint for dataset in datasets], compute)
    for i, dataset in enumerate(datasets):
        dataset.reference = found[str(i)].numpy()
    return found["seconds"].item()


def score_pairs(run: Run, dataset: data.Dataset, steps: list[np.ndarray]) -> Tensor:
    sums = torch.zeros(len(dataset) + 1, 3)  # chosen, rejected, and how often the pair was met; fillers go last
    log.say(f"Reference pass: {sum(map(len, steps)):,} pairs")
    results = without_gradients(run, "Reference", dataset, steps, losses.reply_log_probs, run.options)
    for numbers, logps in results.items():
        sums[list(numbers)] = torch.nn.functional.pad(logps.cpu(), (0, 1), value=1)
    sums = ranks.add_up(sums)[:-1]
    return sums[:, :2] / sums[:, 2:].clamp(min=1)


if __name__ == "__main__":
    ranks.launch(main)
