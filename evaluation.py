"""Passes that train nothing: the held-out loss and reward, samples, and the reference pass."""

import math
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

import data
import generate
import losses
import model_utils
from extras.methods import kto, questions, reference_file, rewards
from extras.sampling import sampler
from support import log, ranks
from support.models import model_files
from support.options import SamplingOptions

if TYPE_CHECKING:
    from train import Run

_ROWS_FOR_A_SLOT = 3  # of the sampler, in one round of scoring. With fewer, most slots would wait for the longest reply


def without_gradients(
    run: "Run",
    title: str,
    dataset: data.Dataset,
    steps: list[np.ndarray],
    *read: Any,
    signals: list[int] | None = None,  # once any rank has one, the pass ends after its current step
) -> dict[tuple[int, ...], Any]:
    """This rank's share of `steps`: for the example numbers of each micro-batch, `run.forward(batch, *read)`."""
    results = {}
    count = sum(map(len, steps))
    with model_utils.evaluating(run.model, run.device), log.bar(title, count, leave=False) as bar:
        for batches, totals in run.feed(dataset, steps):
            for batch in batches:
                results[tuple(batch.numbers)] = run.forward(batch, *read)
                bar.update(round(totals.examples / len(batches)))
            if signals is not None and any(ranks.gather(signals)):
                break
    return results


def evaluate(run: "Run") -> dict[str, float]:
    """For a line of metrics.jsonl: the objective's figures over all the held-out sources, and each one's own loss."""
    means = [_mean_figures(run, dataset) for dataset in _with_replies(run)]
    return _line_of(run, means)


def _with_replies(run: "Run") -> list[data.Dataset]:
    """Prompts alone have no loss."""
    return [dataset for dataset in run.held_out if dataset.has_replies]


def figure_names(run: "Run") -> list[str]:
    """The keys that an evaluation will have. An objective may log anything, so it is tried on one example."""
    means = []
    for dataset in _with_replies(run):
        [example] = dataset.take([0])
        example = replace(example, reference=data.FILLER.reference)  # the real one comes later
        batch = data.collate([example], run.options, run.pad_id, run.device)
        with model_utils.evaluating(run.model, run.device):
            figures = run.forward(batch, losses.objective, dataset.all_totals, run.options)
        means.append(dict.fromkeys(figures, 0.0))
    names = list(_line_of(run, means))
    if run.rewards:
        names += _reward_line(run, [[] for _ in run.held_out], {})
    return names


def _line_of(run: "Run", means: list[dict[str, float]]) -> dict[str, float]:
    # A source counts by what its mean was taken over.
    datasets = _with_replies(run)
    if run.objective.takes == "sft":
        sizes = [dataset.all_totals.weight for dataset in datasets]
    else:
        sizes = [float(len(dataset)) for dataset in datasets]
    line = {}
    for name in dict.fromkeys(name for mean in means for name in mean):
        values, weights = zip(*[(mean[name], size) for mean, size in zip(means, sizes) if name in mean])
        line[f"eval_{name}"] = float(np.average(values, weights=weights))

    if means and run.objective.loss is losses.sft:
        line["perplexity"] = math.exp(min(line["eval_loss"], 700))  # beyond that a float overflows
    if len(means) > 1:
        for name, mean in zip(_short_names(datasets), means):
            line[f"eval_{name}_loss"] = mean["loss"]
    return line


def _mean_figures(run: "Run", dataset: data.Dataset) -> dict[str, float]:
    # With the whole source's totals as the divisor, the micro-batches' figures add up to its means.
    totals = dataset.all_totals
    if run.objective.takes == "labelled":
        totals = kto.with_baseline(totals, run, dataset, np.arange(len(dataset)), dataset.mismatched_reference[0])
    read = losses.objective, totals, run.options
    results = without_gradients(run, "Evaluating", dataset, dataset.groups(), *read)
    mine = losses.sum_over_batches(list(results.values()))
    return ranks.sum_over_ranks(mine, run.device) | {name: float(value) for name, value in totals.figures.items()}


def _short_names(datasets: list[data.Dataset]) -> list[str]:
    """Their files' names up to the first dot, unless two would then be alike."""
    names = [dataset.sources[0].name for dataset in datasets]
    short = [Path(name).name.partition(".")[0] for name in names]
    return short if len(set(short)) == len(short) else names


def score(run: "Run", journal: log.Log, step: int, signals: list[int]) -> dict[str, float] | None:
    """For a line of metrics.jsonl: --reward's scores of greedy replies to the held-out rows. It writes the replies.

    That may take long, so once any rank has a signal it ends early, with None.
    """
    if not run.rewards:
        return {}
    greedy = SamplingOptions()
    at_a_time = _ROWS_FOR_A_SLOT * sampler.pace_on(run.device).most_slots * ranks.size()
    by_source: list[list[rewards.Answer]] = []
    metrics: rewards.Metrics = {}
    with log.bar("Scoring", sum(map(len, run.held_out)), leave=False) as bar:
        for dataset in run.held_out:
            by_source.append([])
            for start in range(0, len(dataset), at_a_time):
                if any(ranks.gather(signals)):
                    return None
                numbers = range(len(dataset))[start : start + at_a_time]
                asked = [questions.Asked(number, [0], run.options.max_completion_length) for number in numbers]
                for [answer] in questions.answer(run, dataset, asked, greedy, step, metrics):
                    journal.append("replies.jsonl", {"step": step} | answer.line())
                    by_source[-1].append(answer)
                bar.update(len(numbers))

    if step == 0:
        rewards.warn_of_silent([answer for answers in by_source for answer in answers], run.rewards)
    return _reward_line(run, by_source, metrics)


def _reward_line(run: "Run", by_source: list[list[rewards.Answer]], metrics: rewards.Metrics) -> dict[str, float]:
    answers = [answer for answers in by_source for answer in answers]
    figures = rewards.figures(answers, run.rewards, metrics)
    if len(by_source) > 1:
        for name, answers in zip(_short_names(run.held_out), by_source):
            figures[f"{name}_reward"] = rewards.mean(answer.score for answer in answers)
    return {f"eval_{name}": value for name, value in figures.items()}


def sample(run: "Run", journal: log.Log, step: int) -> None:
    tok = run.blueprint.tokenizer
    stops = model_files.stop_ids(run.blueprint.origin, tok)
    replies_to = partial(sampler.replies_from, run, options=run.options)
    for result in generate.shared_out(replies_to, run.prompts, stops, tok, run.options, step):
        journal.append("samples.jsonl", {"step": step} | result)
        ending = "" if result["stopped"] else " ..."
        journal.say(f"step {step}, sample: {result['prompt']!r} -> {result['sample']!r}{ending}")


def attach_reference(
    run: "Run", record: dict[str, Any], resumed: Path | None, signals: list[int] | None = None
) -> float:
    """Give each pair the starting policy's log-probabilities, and return the seconds that the training pairs took.

    So there is no second model. The scores are kept in the output folder, for a resumed run. After a signal those
    that are done are kept, the others are NaN, and the next start goes on with them.
    """
    if not run.plan.steps:
        log.warn("With no steps the model is its own reference, so rewards are 0. Compare the log-probabilities.")

    # They are stored as "0" for the training pairs, "1" and on for the held-out sources, and "seconds".
    datasets = [run.dataset, *_with_replies(run)]
    stem = reference_file.stem_for(record, run.plan.steps, [dataset.fingerprint for dataset in datasets])
    scores = reference_file.read(stem)
    if not scores or any(tensor.isnan().any() for tensor in scores.values()):
        if resumed:  # the scores were lost, and the model has moved on. So go back to the starting weights for a while
            model_utils.load(run.model, run.blueprint, run.options.seed)
        _fill_in(scores, run, signals)
        if run.objective.takes == "labelled":
            kto.fill_in_reference(scores, run, datasets, signals)
        reference_file.write(stem, scores)
        if resumed:
            model_utils.go_back_to(run.model, resumed)

    for index, dataset in enumerate(datasets):
        dataset.reference = scores[str(index)].numpy()
        if run.objective.takes == "labelled":
            dataset.mismatched_reference = scores[f"mismatched {index}"].numpy()
    return scores["seconds"].item()


def _fill_in(scores: dict[str, Tensor], run: "Run", signals: list[int] | None) -> None:
    # A pair is scored in the micro-batch where training first meets it, so in eager mode the first loss is exactly
    # ln 2. Later epochs only repeat the pairs.
    plan = run.plan
    count = min(plan.steps, plan.firsts[1]) if plan.steps else 0
    passes = [(run.dataset, [plan.numbers(step) for step in range(count)])]
    passes += [(dataset, dataset.groups()) for dataset in _with_replies(run)]

    if not scores:
        scores["seconds"] = torch.tensor(0.0)
        for index, (dataset, steps) in enumerate(passes):
            scores[str(index)] = torch.zeros(len(dataset), 2)
            for numbers in steps:
                scores[str(index)][numbers] = torch.nan

    for index, (dataset, steps) in enumerate(passes):
        known = scores[str(index)]
        left = [numbers for numbers in steps if known[numbers].isnan().any()]
        if not left:
            continue
        started = time.monotonic()
        found = pair_scores(run, dataset, left, signals)
        scores[str(index)] = torch.where(found.isnan(), known, found)
        if dataset is run.dataset:
            scores["seconds"] += time.monotonic() - started
        if any(ranks.gather(signals)):
            return


def pair_scores(run: "Run", dataset: data.Dataset, steps: list[np.ndarray], signals: list[int] | None = None) -> Tensor:
    """(pairs, 2), on every rank. A pair that is not reached gets NaN."""
    what = "pairs" if run.objective.takes == "pairs" else "replies"
    log.say(f"Reference pass: {sum(map(len, steps)):,} {what}")
    read = losses.reply_log_probs, run.options
    results = without_gradients(run, "Reference", dataset, steps, *read, signals=signals)

    # A repeated pair may be scored on several ranks, so each rank says which it has met.
    scores = torch.zeros(len(dataset), 2)
    met = torch.zeros(len(dataset), 1)
    for numbers, logps in results.items():
        if data.FILLER.number not in numbers:
            scores[list(numbers)] = logps.cpu()
            met[list(numbers)] = 1
    return ranks.add_up(scores) / ranks.add_up(met)
