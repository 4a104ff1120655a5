"""GRPO: sample a group of replies to each prompt, score them, and train on how each compares with its group.

Every rank gets all the replies, and so makes the same step of them, as it would of rows from a file.
"""

import math
import time
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import data
import losses
import masks
import model_utils
from extras.methods import rewards, scoring
from extras.methods.rewards import Answer, Reward
from extras.methods.scoring import Group
from extras.sampling import next_token, sampler
from model import Table
from run import Run, Steps, read_results
from support import UserError, budget, log, ranks
from support.batch import FILLER, Batch, Example, Totals
from support.models import weights
from support.options import Options
from support.rows.encoding import Sequence


class _Reply(NamedTuple):
    ids: list[int]
    advantage: float


_EPSILON = 1e-4  # added to a spread of rewards, as in TRL
_IDLE_STEPS_TO_WARN = 10
_GROUPS_LOGGED = 4  # of a step, without --log_completions


def loss(batch: Batch, totals: Totals, options: Options, head: Table, hidden: Tensor) -> losses.Figures:
    """Each sampled token is made likelier by its reply's advantage."""
    assert batch.advantages is not None
    advantages = batch.advantages
    nll = losses.negative_log_likelihood(batch, options, options.temperature)
    divergences = torch.zeros_like(batch.weights)

    def loss_of_each(head: Table, projected: Tensor, part: slice) -> Tensor:
        # The policy that sampled is the one being trained, so the ratio of the two is 1, and only its gradient counts.
        logps = -nll(head, projected, part)
        ratio = (logps - logps.detach()).exp()
        if batch.target_reference is None:
            return -advantages[part] * ratio

        # An estimate of the KL divergence from the starting policy, which is never negative.
        gap = batch.target_reference[part] - logps
        divergence = gap.exp() - gap - 1
        divergences[part] = divergence.detach()
        return (options.beta * divergence - advantages[part]) * ratio

    figures = {"loss": losses.weighted_sum(head, hidden, loss_of_each, batch.weights) / totals.weight}
    if options.beta:
        figures["kl"] = (divergences * batch.weights).sum() / totals.weight
    return figures


def check(run: Run) -> None:
    options = run.options
    objective = f"--objective {options.objective}"
    if options.max_steps == 0:
        return
    if options.batch_tokens:
        raise UserError(f"{objective} cannot know a step's tokens beforehand. Count its prompts with --batch_size.")
    if run.objective.needs_reward and options.num_generations < 2:
        raise UserError(f"{objective} compares the replies to a prompt. Give --num_generations 2 or more.")
    if run.objective.needs_reward and not options.temperature:
        raise UserError(f"{objective} needs replies that differ. Give a --temperature above 0.")


def longest_reply(options: Options, prompt_length: int) -> int:
    """Return the most tokens that a sampled reply may have, if it is to be trained on."""
    room = (options.max_seq_length or math.inf) - prompt_length
    return int(min(options.max_completion_length, room))


def with_stand_in_reply(prompt: Example, options: Options | None = None) -> Example:
    """Give a prompt a made-up reply, for estimates and trials: the longest that `options` allow, or else one token."""
    [(ids, weights, _)] = prompt.sequences
    length = longest_reply(options, len(ids)) if options else 1
    whole = Sequence(np.pad(ids, (0, length)), np.pad(weights, (0, length), constant_values=1))
    return replace(prompt, sequences=[whole], advantages=FILLER.advantages)


def with_rollouts(prompts: budget.Demand, run: Run) -> budget.Demand:
    """Return what the memory depends on once each prompt has its replies."""
    options = run.options
    longest = prompts.longest + longest_reply(options, prompts.longest)
    examples = prompts.examples * options.num_generations
    return budget.Demand(
        longest=longest,
        # Each reply has a copy of its prompt's keys, which comes to the most where the replies are very short.
        keys_per_token=max(prompts.keys_per_token, options.num_generations),
        examples=examples,
        keeps_starting_weights=options.beta > 0,
        for_the_sampler=sampler.bytes_to_keep(run.model, math.ceil(examples / ranks.size()), longest, run.device),
    )


def steps(scorer: scoring.Scorer, run: Run, first: int) -> Steps:
    """Nothing is read ahead, since each step's replies come from the weights that the step before it left."""
    options = run.options
    starting_weights = _starting_weights(run) if options.beta else {}
    watch = _Watch(scorer.rewards)
    for step in range(first, run.plan.steps):
        read_results(run)  # a model that has diverged must not write the next replies
        began = time.monotonic()
        metrics: rewards.Metrics = {}
        groups = sample_groups(scorer, run, step, metrics)
        seconds = time.monotonic() - began

        scores = np.array([[answer.score for answer in group] for group in groups])
        advantages = advantages_of(scores, options.scale_rewards)
        _log_rollouts(run, step + 1, groups, advantages)
        watch.check(run, groups, advantages)
        figures = _figures(scorer, groups, advantages, metrics) | {"sampling_seconds": seconds}

        examples = []
        prompts = run.dataset.take(run.plan.numbers(step))
        for prompt, group, of_group in zip(prompts, groups, advantages):
            replies = [_Reply(one.ids, value) for one, value in zip(group, of_group) if _is_trained(run, one, value)]
            examples += _examples_of(prompt, replies, options)
        batches = data.my_batches(examples, options, run.pad_id, run.device)
        if options.beta:
            batches = _with_reference(run, batches, starting_weights)
        yield data.Step(batches, _totals(groups, options, figures))


def sample_groups(scorer: scoring.Scorer, run: Run, step: int, metrics: rewards.Metrics) -> list[Group]:
    options = run.options
    asked = []
    times_met: Counter[int] = Counter()  # a repeated source may put a row in a step twice
    for number in map(int, run.plan.numbers(step)):
        times_met[number] += 1
        key = partial(next_token.noise_key, options.seed, step, number, times_met[number])
        noise = [key(sample) for sample in range(options.num_generations)]
        asked.append(scoring.Asked(number, noise, longest_reply(options, int(run.dataset.tokens[number]))))
    return scorer.answer(run, run.dataset, asked, options, metrics)


def advantages_of(scores: np.ndarray, scale: str) -> np.ndarray:
    """Return how much better each reply is than its group, (prompts, replies). A NaN score takes no part."""
    advantages = np.zeros(scores.shape, np.float32)
    spread_of_all = _spread(scores)
    for of_group, group in zip(advantages, scores):
        is_scored = ~np.isnan(group)
        known = group[is_scored]
        if len(set(known)) < 2:  # the mean of equal scores may be rounded, and would then differ from them
            continue
        divisors = {"group": _spread(known) + _EPSILON, "batch": spread_of_all + _EPSILON, "none": 1}
        of_group[is_scored] = (known - known.mean()) / divisors[scale]
    return advantages


def _spread(scores: np.ndarray) -> float:
    known = scores[~np.isnan(scores)]
    return float(known.std(ddof=1)) if len(known) > 1 else math.nan


def _log_rollouts(run: Run, step: int, groups: list[Group], advantages: np.ndarray) -> None:
    """Write the step's first groups, which are as random as its rows. `step` counts from 1, as in metrics.jsonl."""
    options = run.options
    strategy = options.logging_strategy
    is_logged = strategy != "no" and (step == run.plan.steps or run.plan.is_due(strategy, options.logging_steps, step))
    if not options.log_completions:
        groups = groups[:_GROUPS_LOGGED] if is_logged else []
    for index, (group, of_group) in enumerate(zip(groups, advantages.tolist())):
        for answer, advantage in zip(group, of_group):
            run.log.append("rollouts.jsonl", {"step": step, "group": index} | answer.line() | {"advantage": advantage})


def _counts(answer: Answer, options: Options) -> bool:
    return answer.stopped or not options.mask_truncated_completions


def _is_trained(run: Run, answer: Answer, advantage: float) -> bool:
    """With no other term, a reply with no advantage has no gradient. So it is left out, but not from the totals."""
    has_other_terms = run.options.beta > 0 or not run.objective.needs_reward or run.loss is not losses.objective
    has_gradient = advantage != 0 or has_other_terms
    return has_gradient and _counts(answer, run.options)


def _examples_of(prompt: Example, replies: list[_Reply], options: Options) -> list[Example]:
    """The replies branch from one copy of their prompt. An example is never split, so a large group makes several."""
    [start] = prompt.sequences
    can_share = options.share_prefixes and options.packing and len(start.ids) >= masks.MIN_SHARED
    parts: list[list[_Reply]] = []
    room = 0
    for reply in replies:
        if len(reply.ids) > room or not can_share:
            parts.append([])
            room = (options.micro_batch_tokens or 0) - len(start.ids)
        parts[-1].append(reply)
        room -= len(reply.ids)

    examples = []
    for part in parts:
        sequences = [_sequence_of(start, reply.ids, options) for reply in part]
        advantages = np.array([reply.advantage for reply in part], np.float32)
        examples.append(replace(prompt, sequences=sequences, advantages=advantages))
    return examples


def _sequence_of(prompt: Sequence, reply: list[int], options: Options) -> Sequence:
    """Use the very ids that were sampled. Their text, encoded again, might give other ids."""
    weight = 1 / len(reply) if options.loss_type == "grpo" else 1
    ids = np.append(prompt.ids, np.array(reply, np.uint32))
    weights = np.append(prompt.weights, np.full(len(reply), weight, np.float32))
    return Sequence(ids, weights)


def _totals(groups: list[Group], options: Options, figures: dict[str, float]) -> Totals:
    answers = [answer for group in groups for answer in group]
    divisors = {
        "dapo": sum(len(answer.ids) for answer in answers if _counts(answer, options)),
        "dr_grpo": len(answers) * options.max_completion_length,
        "grpo": len(answers),
    }
    tokens = sum(len(answer.question.ids) + len(answer.ids) for answer in answers)
    return Totals(len(answers), max(divisors[options.loss_type], 1), tokens, figures=figures)


@dataclass
class _Watch:
    """Stops a run whose reward functions give no scores, before it exports the model that it started from."""

    rewards: list[Reward]
    idle_steps: int = 0  # in a row
    unscored: int = 0  # prompts in a row

    def check(self, run: Run, groups: list[Group], advantages: np.ndarray) -> None:
        """Call it before each update."""
        if not run.objective.needs_reward:
            return
        answers = [answer for group in groups for answer in group]
        self._require_scores(run, answers, len(groups))

        learns = any(value and _counts(answer, run.options) for answer, value in zip(answers, advantages.flat))
        self.idle_steps = 0 if learns else self.idle_steps + 1
        if self.idle_steps == min(_IDLE_STEPS_TO_WARN, run.plan.steps):
            log.warn(f"For {self.idle_steps} steps nothing has been learned: {_why_idle(advantages)}.")

    def _require_scores(self, run: Run, answers: list[Answer], prompts: int) -> None:
        # The built-in rewards were tried on every row before the run.
        functions = [reward for reward in self.rewards if reward.weight and not reward.is_check]
        scored_by = {name for answer in answers for name, value in answer.scores.items() if not math.isnan(value)}
        self.unscored = 0 if scored_by else self.unscored + prompts

        # The list is kept in checkpoints, so that a resume does not forget it.
        before = run.progress.silent_rewards if run.step else [reward.name for reward in functions]
        silent = [reward for reward in functions if reward.name in before and reward.name not in scored_by]
        run.progress.silent_rewards = [reward.name for reward in silent]

        # Steps that had no scores at all are not worth a checkpoint.
        error = UserError if len(silent) == len(self.rewards) else rewards.RewardError
        # One reward may be for only some of the rows, so it has until every row has been met.
        if silent and (run.step + 1 == run.plan.steps or run.plan.epoch(run.step + 1) >= 1):
            raise error(rewards.none_scored(silent, "the replies so far"))
        if functions and self.unscored >= rewards.MOST_UNSCORED:
            raise error(rewards.none_scored(functions, f"the replies to the last {self.unscored:,} prompts"))


def _why_idle(advantages: np.ndarray) -> str:
    if advantages.any():
        return "the replies are cut off, and masked. Raise --max_completion_length"
    return "no reply has beaten another to its prompt. Try a finer reward, an easier task, or more or longer replies"


def _figures(
    scorer: scoring.Scorer, groups: list[Group], advantages: np.ndarray, metrics: rewards.Metrics
) -> dict[str, float]:
    answers = [answer for group in groups for answer in group]
    figures = rewards.figures(answers, scorer.rewards, metrics)
    figures["reward_std"] = _spread(np.array([answer.score for answer in answers]))
    figures["frac_reward_zero_std"] = rewards.mean(not of_group.any() for of_group in advantages)
    figures["entropy"] = sum(answer.entropy for answer in answers) / sum(len(answer.ids) for answer in answers)
    return {name: value for name, value in figures.items() if not math.isnan(value)}


# The KL term's reference is the model as the run began. Only what is trained has changed since, so only that is kept.


def _starting_weights(run: Run) -> dict[str, Tensor]:
    """Read them from the starting model's files, so a resumed run has the same. They are sharded as usual."""
    start = model_utils.StartingWeights(run.blueprint, run.first_seed)
    kept = {}
    for name, parameter in run.model.named_parameters():
        if parameter.requires_grad:
            kept[name] = torch.empty_like(parameter)
            weights.fill(kept[name], partial(start.rows, name, parameter.shape))
    return kept


def _with_reference(run: Run, batches: list[Batch], starting_weights: dict[str, Tensor]) -> list[Batch]:
    def log_probs(batch: Batch, head: Table, hidden: Tensor) -> Tensor:
        nll = losses.negative_log_likelihood(batch, run.options, run.options.temperature)
        return -losses.in_chunks(head, hidden, nll).scores

    _swap(run, starting_weights)
    with model_utils.evaluating(run.model, run.device):
        batches = [replace(batch, target_reference=run.forward(batch, log_probs)) for batch in batches]
    _swap(run, starting_weights)
    return batches


@torch.no_grad()
def _swap(run: Run, others: dict[str, Tensor]) -> None:
    for name, other in others.items():
        parameter = run.model.get_parameter(name)
        held = parameter.clone()
        parameter.copy_(other)
        other.copy_(held)
