"""GRPO: play a group of episodes on each row, score them, and train on how each compares with its group.

In plain GRPO an episode is one reply. Every rank gets all of them, and so makes the same step of them, as it would of
rows from a file. A group's sequences share their prompt, and an episode's turns all that came before, so a micro-batch
holds them as a tree.
"""

import math
import time
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import data
import losses
import model_utils
from extras.methods import rewards, rollouts, scoring
from extras.methods.rewards import Answer
from extras.methods.rollouts import Rollout, Sampled
from extras.methods.scoring import Group
from extras.methods.user_code import CodeError
from extras.sampling import next_token, sampler
from model import Table
from run import Run, Steps, read_results
from support import UserError, budget, log, ranks
from support.batch import FILLER, Batch, Example, Totals
from support.models import weights
from support.options import Options
from support.rows.encoding import Sequence

_EPSILON = 1e-4  # added to a spread of rewards, as in TRL
_IDLE_STEPS_TO_WARN = 10
_ROW_FOR_TREES = 4096  # tokens. Each micro-batch computes a shared prompt again, and an agent's is long
_GROUPS_LOGGED = 4  # of a rollout, without --log_completions


def loss(batch: Batch, totals: Totals, options: Options, head: Table, hidden: Tensor) -> losses.Figures:
    """Each sampled token is made likelier by its episode's advantage, until it has moved by more than epsilon."""
    sampled = batch if isinstance(batch, Sampled) else Sampled(**vars(batch))
    assert batch.advantages is not None
    advantages = batch.advantages
    nll = losses.negative_log_likelihood(batch, options, options.temperature)
    highest = 1 + (options.epsilon if options.epsilon_high is None else options.epsilon_high)
    divergences = torch.zeros_like(batch.weights)
    is_clipped = torch.zeros_like(batch.weights, dtype=torch.bool)

    def loss_of_each(head: Table, projected: Tensor, part: slice) -> Tensor:
        logps = -nll(head, projected, part)
        if sampled.old is not None and sampled.is_first_update:
            sampled.old[part] = logps.detach()

        # In a first update the policy that sampled is the one being trained. The ratio is 1, but it has a gradient.
        ratio = (logps - (logps.detach() if sampled.old is None else sampled.old[part])).exp()
        gain = advantages[part] * ratio
        if sampled.old is not None:
            clipped = advantages[part] * ratio.detach().clamp(1 - options.epsilon, highest)
            is_clipped[part] = clipped < gain
            gain = torch.where(clipped < gain, clipped, gain)
        if sampled.starting is None:
            return -gain

        # An estimate of the KL divergence from the starting policy, which is never negative.
        gap = sampled.starting[part] - logps
        divergence = gap.exp() - gap - 1
        divergences[part] = divergence.detach()
        return options.beta * divergence * ratio - gain

    figures = {"loss": losses.weighted_sum(head, hidden, loss_of_each, batch.weights) / totals.weight}
    if options.beta:
        figures["kl"] = (divergences * batch.weights).sum() / totals.weight
    if sampled.old is not None:
        figures["clip_ratio/region_mean"] = is_clipped.sum() / sampled.targets_in_step
    return figures


def _check(run: Run) -> None:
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
    """Return the most tokens that may follow a row's own in a sequence. An episode's length is not known beforehand."""
    room = (options.max_seq_length or math.inf) - prompt_length
    return int(max(room, 1) if options.has_episodes else min(options.max_completion_length, room))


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
        useful_row=_ROW_FOR_TREES if options.has_episodes else 0,
    )


class Rollouts:
    """The steps of a run. Nothing is read ahead, since a rollout comes from the weights that the step before left."""

    def __init__(self, run: Run, scorer: scoring.Scorer) -> None:
        _check(run)
        self.scorer = scorer
        self.watch = _Watch(scorer)
        self.rollout: Rollout | None = None  # the latest
        self.batches: list[Sampled] = []  # this rank's, of it

    def steps(self, run: Run, first: int) -> Steps:
        options = run.options
        starting_weights = _starting_weights(run) if options.beta else {}
        for step in range(first, run.plan.steps):
            read_results(run)  # a model that has diverged must not write the next replies
            if not _is_repeat(run.plan, step):
                self.batches = []
                self.rollout = self._sample(run, step)
            rollout = self._latest(run)
            if not self.batches:
                self.batches = rollouts.my_batches(run, step, rollout)
                rollout.totals.figures["frac_tokens_saved"] = rollouts.share_saved(run, rollout, self.batches)
                if options.beta:
                    self.batches = _with_reference(run, self.batches, starting_weights)

            if _is_repeat(run.plan, step):
                totals = replace(rollout.totals, figures=rollout.totals.figures | {"sampling_seconds": 0})
                yield data.Step([replace(batch, is_first_update=False) for batch in self.batches], totals)
            else:
                yield data.Step(list(self.batches), rollout.totals)

    def _latest(self, run: Run) -> Rollout:
        if not self.rollout:
            assert run.resumed
            self.rollout = rollouts.read(run.resumed)
        return self.rollout

    def _sample(self, run: Run, step: int) -> Rollout:
        options = run.options
        began = time.monotonic()
        metrics: rewards.Metrics = {}
        groups = self.scorer.answer(run, run.dataset, _asked(run, step), options, metrics)
        seconds = time.monotonic() - began

        answers = [answer for group in groups for answer in group]
        self.scorer.settle(answers)
        scores = np.array([[answer.score for answer in group] for group in groups])
        advantages = advantages_of(scores, options.scale_rewards)
        last = step
        while last + 1 < run.plan.steps and _is_repeat(run.plan, last + 1):
            last += 1
        _log_rollouts(run, range(step + 1, last + 2), groups, advantages)
        self.watch.check(run, groups, advantages, last + 1)

        figures = _figures(self.scorer, answers, advantages, metrics) | {"sampling_seconds": seconds}
        targets = max(sum(answer.length for answer in answers if _counts(answer, options)), 1)
        rollout = Rollout(_totals(answers, targets, options, figures), targets)
        for index, (group, of_group) in enumerate(zip(groups, advantages.tolist())):
            for answer, advantage in zip(group, of_group):
                if not _is_trained(run, answer, advantage):
                    continue
                for ids, is_target, _ in answer.sequences:
                    weight = 1 / answer.length if options.loss_type == "grpo" else 1
                    rollout.groups.append(index)
                    rollout.sequences.append(Sequence(ids, is_target * np.float32(weight)))
                    rollout.advantages.append(advantage)
        return rollout

    def add_to_checkpoint(self, run: Run, folder: Path) -> None:
        """Keep a rollout that has updates to come, since the policy that sampled it is gone."""
        if _is_repeat(run.plan, run.step):
            rollouts.write(self._latest(run), self.batches, folder)


def _is_repeat(plan: data.Plan, step: int) -> bool:
    """Say whether a step is a later update of the rollout before it. It may be the step after the plan's last."""
    epoch = bisect_right(plan.firsts, step) - 1
    nth = step - plan.firsts[epoch]
    return nth > 0 and plan.cuts(epoch)[nth] == plan.cuts(epoch)[nth + 1]


def _asked(run: Run, step: int) -> list[scoring.Asked]:
    options = run.options
    asked = []
    times_met: Counter[int] = Counter()  # a repeated source may put a row in a step twice
    for number in map(int, run.plan.numbers(step)):
        times_met[number] += 1
        key = partial(next_token.noise_key, options.seed, step, number, times_met[number])
        noise = [key(sample) for sample in range(options.num_generations)]
        asked.append(scoring.Asked(number, noise, options.max_seq_length or math.inf))
    return asked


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


def _log_rollouts(run: Run, steps: range, groups: list[Group], advantages: np.ndarray) -> None:
    """Write the first groups, which are as random as their rows. The rollout's `steps` count from 1, as logs do."""
    options = run.options
    strategy = options.logging_strategy
    step = steps[0]
    is_due = run.plan.steps in steps or any(run.plan.is_due(strategy, options.logging_steps, one) for one in steps)
    is_logged = strategy != "no" and is_due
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


def _totals(answers: list[Answer], targets: int, options: Options, figures: dict[str, float]) -> Totals:
    divisors = {"dapo": targets, "dr_grpo": len(answers) * options.max_completion_length, "grpo": len(answers)}
    tokens = sum(len(sequence.ids) for answer in answers for sequence in answer.sequences)
    return Totals(len(answers), divisors[options.loss_type], tokens, figures=figures)


@dataclass
class _Watch:
    """Stops a run that gets no replies or no scores, before it exports the model that it started from."""

    scorer: scoring.Scorer
    idle_rollouts: int = 0  # in a row
    unscored: int = 0  # prompts in a row

    def check(self, run: Run, groups: list[Group], advantages: np.ndarray, steps_after: int) -> None:
        """Call it on each rollout. `steps_after` is the count of steps once it has had its updates."""
        answers = [answer for group in groups for answer in group]
        if run.step == run.plan.start and all(one.played and one.played.ended and not one.sequences for one in answers):
            problem = "Every episode of the first step met a limit before its first reply"
            is_slow = any(one.played and one.played.ended == "timed_out" for one in answers)
            limit = "episode_timeout" if is_slow else "max_seq_length"
            raise UserError(f"{problem}. Raise --{limit}, which is {getattr(run.options, limit):g}.")
        if not run.objective.needs_reward:
            return
        self._require_scores(run, answers, len(groups), steps_after)

        learns = any(
            value and one.sequences and _counts(one, run.options) for one, value in zip(answers, advantages.flat)
        )
        self.idle_rollouts = 0 if learns else self.idle_rollouts + 1
        if self.idle_rollouts == min(_IDLE_STEPS_TO_WARN, math.ceil(run.plan.steps / run.options.num_iterations)):
            steps = min(self.idle_rollouts * run.options.num_iterations, run.plan.steps)
            log.warn(f"For {steps} steps nothing has been learned: {_why_idle(answers, advantages)}.")

    def _require_scores(self, run: Run, answers: list[Answer], prompts: int, steps_after: int) -> None:
        # The built-in rewards were tried on every row before the run.
        exempt = [reward.name for reward in self.scorer.rewards if reward.is_check or not reward.weight]
        functions = [name for name in self.scorer.names if name not in exempt]
        scored_by = {name for answer in answers for name, value in answer.scores.items() if not math.isnan(value)}
        self.unscored = 0 if scored_by else self.unscored + prompts

        # The list is kept in checkpoints, so that a resume does not forget it.
        before = run.progress.silent_rewards if run.step else functions
        silent = run.progress.silent_rewards = [name for name in functions if name in before and name not in scored_by]

        # Steps that had no scores at all are not worth a checkpoint.
        error = UserError if len(silent) == len(self.scorer.names) else CodeError
        # One reward may be for only some of the rows, so it has until every row has been met.
        if silent and (steps_after == run.plan.steps or run.plan.epoch(steps_after) >= 1):
            raise error(self.scorer.none_scored(silent, "the replies so far"))
        if functions and self.unscored >= rewards.MOST_UNSCORED:
            raise error(self.scorer.none_scored(functions, f"the replies to the last {self.unscored:,} prompts"))


def _why_idle(answers: list[Answer], advantages: np.ndarray) -> str:
    if not any(answer.sequences for answer in answers):
        return "no episode has got a reply. Each needs an `await ask(...)`"
    if advantages.any():
        return "the replies are cut off, and masked. Raise --max_completion_length"
    return "no reply has beaten another to its prompt. Try a finer reward, an easier task, or more or longer replies"


def _figures(
    scorer: scoring.Scorer, answers: list[Answer], advantages: np.ndarray, metrics: rewards.Metrics
) -> dict[str, float]:
    figures = scorer.figures(answers, metrics)
    figures["reward_std"] = _spread(np.array([answer.score for answer in answers]))
    figures["frac_reward_zero_std"] = rewards.mean(not of_group.any() for of_group in advantages)
    figures["entropy"] = sum(answer.entropy for answer in answers) / max(sum(answer.length for answer in answers), 1)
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


def _with_reference(run: Run, batches: list[Sampled], starting_weights: dict[str, Tensor]) -> list[Sampled]:
    def log_probs(batch: Batch, head: Table, hidden: Tensor) -> Tensor:
        nll = losses.negative_log_likelihood(batch, run.options, run.options.temperature)
        return -losses.in_chunks(head, hidden, nll).scores

    _swap(run, starting_weights)
    with model_utils.evaluating(run.model, run.device):
        batches = [replace(batch, starting=run.forward(batch, log_probs)) for batch in batches]
    _swap(run, starting_weights)
    return batches


@torch.no_grad()
def _swap(run: Run, others: dict[str, Tensor]) -> None:
    for name, other in others.items():
        parameter = run.model.get_parameter(name)
        held = parameter.clone()
        parameter.copy_(other)
        other.copy_(held)
