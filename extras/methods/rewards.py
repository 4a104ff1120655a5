"""Reward functions: loading them, calling them as TRL does, and making figures of their scores."""

import asyncio
import inspect
import json
import math
import re
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from extras.methods import graders, math_process, user_code
from extras.methods.user_code import CodeError, Given, Loader
from extras.sampling.reasoning import Parts
from support import UserError, extra
from support.options import Options
from support.rows.encoding import Sequence
from support.rows.messages import Message

Metrics = dict[str, list[float]]  # what functions have given to `log_metric`

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?")
ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
MOST_UNSCORED = 64  # prompts in a row. Fewer may all lack a score by chance
_ROWS_NAMED = 4
# A function's own metric of such a name is logged under "rewards/", so that it takes the place of none of ours.
_OUR_FIGURES = """
    step steps seconds flops loss kl learning_rate epoch grad_norm tokens elapsed tokens_per_second mfu skipped_steps
    peak_memory_mib accuracy reward reward_std completion_length frac_cut_off frac_unscored frac_reward_zero_std entropy
    sampling_seconds reward_accuracy reward_margin chosen_reward rejected_reward chosen_logp rejected_logp
    pass_at_k reward_stderr frac_tokens_saved clip_ratio/region_mean turns tools/call_frequency tools/failure_frequency
    frac_too_long frac_timed_out expert_imbalance idle_experts
"""
_OUR_KEYS = ("step", "group", "advantage", "content", "scores")  # of some lines. `log_extra` takes the place of none


class Reward(NamedTuple):
    name: str
    weight: float
    function: Callable[..., Any]
    is_check: bool = False  # one of those that are built in
    columns: tuple[str, ...] = ()  # those that the rows are known to have. A row that lacks one gives None


@dataclass(frozen=True)
class Question:
    """A row, as a reward or an episode sees it."""

    place: str
    ids: list[int]
    text: str  # of the ids
    prompt: str | list[Any]  # the row's own text or messages
    right_answers: list[str]
    is_false: bool  # by its label, so that it need have no right answer
    columns: dict[str, Any]  # all but the prompt
    row: dict[str, Any]  # as the file has it


class Played(NamedTuple):
    """How an episode went. These are also keys of its line in the logs."""

    turns: int
    tool_calls: int
    failed_calls: int
    ended: str | None  # the limit that it met


@dataclass
class Answer:
    """One of the model's replies, or all those of an episode, and its scores. NaN is no score."""

    question: Question
    sequences: list[Sequence]  # the sampled tokens have a weight of 1
    parts: Parts  # of the last reply
    completion: str | list[Message]  # what a function is given
    stopped: bool
    entropy: float
    played: Played | None = None  # under --episode, --tools or --environment_factory
    environment: Any = None  # until it is scored
    is_owed: list[str] = field(default_factory=list)  # the scores that a cancelled episode could not get
    score: float = math.nan  # the weighted sum
    scores: dict[str, float] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)  # from `log_extra`

    @property
    def length(self) -> int:
        """The count of the sampled tokens."""
        return sum(int(np.count_nonzero(sequence.weights)) for sequence in self.sequences)

    @property
    def ids(self) -> list[int]:
        """As in TRL, those after the first prompt, with the tools' results unless the history was rewritten."""
        return [token for ids, weights, _ in self.sequences for token in ids[weights.argmax() :].tolist()]

    def line(self) -> dict[str, Any]:
        """Return its line of replies.jsonl or rollouts.jsonl."""
        right = self.question.right_answers
        line: dict[str, Any] = {
            "place": self.question.place,
            "prompt": self.question.text,
            "reply": self.parts.whole,
            "reference": right[0] if len(right) == 1 else right or None,
            "score": _or_null(self.score),
            "stopped": self.stopped,
        }
        if self.parts.content != self.parts.whole:
            line["content"] = self.parts.content
        if self.played:
            line |= {"messages": self.completion, **self.played._asdict()}
        if len(self.scores) > 1:
            line["scores"] = {name: _or_null(value) for name, value in self.scores.items()}
        for name, value in self.extra.items():
            line[f"extra_{name}" if name in (*_OUR_KEYS, *line) else name] = value
        return line


def _or_null(value: float) -> float | None:
    return None if math.isnan(value) else value


# Loading


def load(options: Options, loader: Loader) -> list[Reward]:
    rewards: list[Reward] = []
    for given, weight in zip(options.reward, _weights(options)):
        if given == "accuracy_reward" and not isinstance(given, Given):  # TRL's name for it
            given = "math"
        is_check = given in graders.CHECKS and not isinstance(given, Given)
        if is_check and given == "math" and (problem := math_process.problem()):
            advice = "Install it: pip install math-verify. The extra plaintune[math] brings it too."
            raise UserError(f"--reward math needs math-verify, and {problem}. {advice}")
        is_model = not (is_check or isinstance(given, Given)) and _names_a_model(given)
        name = Path(given).name if is_model else user_code.name_of(given)
        if name in [reward.name for reward in rewards]:
            name = f"{name}_{len(rewards) + 1}"

        if is_model:
            function = extra("extras.methods.reward_models", "A model as --reward").RewardModel(given, options)
            loader.fingerprints[f"the reward model {name}"] = function.frozen.fingerprint
        elif is_check:
            function = graders.CHECKS[given]
        else:
            takes = f"{', '.join(graders.CHECKS)}, a reward model or FILE.py:FUNCTION"
            function = loader.load(given, "reward", f"the reward {name}", takes)
        rewards.append(Reward(name, weight, function, is_check))
    return rewards


def _names_a_model(given: str) -> bool:
    is_on_the_hub = "/" in given and ":" not in given and not given.endswith(".py")
    return is_on_the_hub or Path(given).expanduser().is_dir()


def _weights(options: Options) -> list[float]:
    count = len(options.reward)
    texts = options.reward_weights or ("1",) * count
    if count and (len(texts) != count or not all(map(_NUMBER.fullmatch, texts))):
        raise UserError(f"--reward_weights takes a number for each of the {count} rewards, not '{' '.join(texts)}'.")
    return list(map(float, texts))


def with_columns(reward: Reward, columns: list[str]) -> Reward:
    """`columns` are those that some rows have. A function that needs any other could never be called."""
    for name, parameter in {} if reward.is_check else _parameters(reward.function).items():
        is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if is_named and parameter.default is parameter.empty and name not in (*ALWAYS_GIVEN, *columns):
            offered = ", ".join([*ALWAYS_GIVEN, *columns])
            raise UserError(f"The reward {reward.name} needs '{name}', which the rows lack. It can have: {offered}.")
    return reward._replace(columns=tuple(columns))


def reads(reward: Reward, name: str) -> bool:
    """Say whether a function is given this column, or other keyword."""
    parameters = _parameters(reward.function)
    return name in parameters or any(one.kind is one.VAR_KEYWORD for one in parameters.values())


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function).parameters)


# Calling


class _Call:
    """One function on some answers. It starts at once, and an async one runs beside the others until `scores`."""

    def __init__(self, reward: Reward, answers: list[Answer], state: object, metrics: Metrics) -> None:
        self.answers = answers
        self.metrics = metrics
        self.result: Any = None
        self.failure: BaseException | None = None
        try:
            if reward.is_check:
                pairs = [(answer.parts.content, answer.question.right_answers) for answer in answers]
                self.result = [graders.score(reward.function, *pair) for pair in pairs]
            else:
                self.result = reward.function(**self._arguments(reward, state))
        except (Exception, SystemExit) as error:
            self.failure = error
        self.future = None
        if inspect.isawaitable(self.result):
            self.future = asyncio.run_coroutine_threadsafe(self._finish(), user_code.event_loop())

    async def _finish(self) -> None:
        try:
            self.result = await self.result
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            self.failure = error

    def _arguments(self, reward: Reward, state: object) -> dict[str, Any]:
        """Each value is a copy, since a function may change it, and a row has many replies."""
        questions = [answer.question for answer in self.answers]
        names = dict.fromkeys([*reward.columns, *(name for question in questions for name in question.columns)])
        arguments: dict[str, Any] = {name: [deepcopy(one.columns.get(name)) for one in questions] for name in names}
        arguments |= {
            "prompts": [deepcopy(question.prompt) for question in questions],
            "completions": [deepcopy(answer.completion) for answer in self.answers],
            "completion_ids": [answer.ids for answer in self.answers],
            "trainer_state": state,
            "log_metric": self._log_metric,
            "log_extra": self._log_extra,
        }
        if "environments" in reward.columns:
            arguments["environments"] = [answer.environment for answer in self.answers]
        return {name: value for name, value in arguments.items() if reads(reward, name)}

    def _log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(str(name), []).append(float(value))

    def _log_extra(self, column: str, values: Iterable[Any]) -> None:
        """It may be given the values all at once, or a few at a time."""
        lacking = (answer for answer in self.answers if str(column) not in answer.extra)
        for value, answer in zip(values, lacking):
            text = json.dumps(value, default=_for_json, skipkeys=True).encode(errors="replace")
            answer.extra[str(column)] = json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN

    def scores(self) -> list[float] | str:
        """Return the scores, or else say what went wrong."""
        if self.future:
            self.future.result()
        if self.failure:
            return f"raised {user_code.described(self.failure)}"
        try:
            if isinstance(self.result, str | dict):
                raise TypeError
            values = list(self.result)
        except Exception:
            return f"returned {self.result!r:.60}, and not a list with a number or None for each reply"
        if len(values) != len(self.answers):
            return f"returned {len(values)} scores for {len(self.answers)} replies"
        return as_numbers(values)


def as_numbers(values: list[Any]) -> list[float] | str:
    """Return scores as floats, or else say what is wrong with them."""
    numbers = []
    for value in values:
        try:
            number = math.nan if value is None else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.inf
        if math.isinf(number) or isinstance(value, str):
            return f"returned the score {value!r:.60}, which is neither a finite number nor None"
        numbers.append(number)
    return numbers


def _for_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def score(rewards: list[Reward], answers: list[Answer], state: object, metrics: Metrics) -> None:
    """Fill in the answers' scores, beside any that their episodes returned. `state` is TRL's `trainer_state`."""
    if not answers:
        return
    calls = [_Call(reward, answers, state, metrics) for reward in rewards]
    try:
        results = [call.scores() for call in calls]
    finally:
        for call in calls:
            if call.future:  # after a stop signal it is still running
                call.future.cancel()
    for reward, call, scores in zip(rewards, calls, results):
        if isinstance(scores, str):
            fault = _with_its_row(scores, reward, answers, state)
            raise CodeError(f"The reward {reward.name} {fault}.") from call.failure
        for answer, value in zip(answers, scores):
            answer.scores[reward.name] = value

    for answer in answers:
        answer.score = total(answer.scores, rewards)


def total(scores: dict[str, float], rewards: list[Reward]) -> float:
    """What an episode returns has a weight of 1."""
    weights = {reward.name: reward.weight for reward in rewards}
    known = [weights.get(name, 1) * value for name, value in scores.items() if not math.isnan(value)]
    return math.fsum(known) if known else math.nan


def _with_its_row(fault: str, reward: Reward, answers: list[Answer], state: object) -> str:
    """A call has many rows. To find the one at fault, the function is called again, on one row's replies at a time."""
    by_place: dict[str, list[Answer]] = {}
    for answer in answers:
        by_place.setdefault(answer.question.place, []).append(answer)
    for place, replies in by_place.items() if len(by_place) > 1 else ():
        again = _Call(reward, replies, state, {}).scores()
        if isinstance(again, str):
            return f"{again}, on {place}"

    places = list(by_place)[:_ROWS_NAMED]
    more = f" and {len(by_place) - len(places):,} more rows" if len(by_place) > len(places) else ""
    return f"{fault}, on {'; '.join(places)}{more}"


# Figures


def mean(values: Iterable[float]) -> float:
    """Average the values that are not NaN."""
    known = [value for value in values if not math.isnan(value)]
    return fmean(known) if known else math.nan


def figures(answers: list[Answer], names: list[str], metrics: Metrics, are_episodes: bool) -> dict[str, float]:
    """`names` are those of the rewards."""
    found = {
        "reward": mean(answer.score for answer in answers),
        "completion_length": mean(answer.length for answer in answers),
        "frac_cut_off": mean(not answer.stopped for answer in answers),
        "frac_unscored": mean(math.isnan(answer.score) for answer in answers),
    }
    if are_episodes:
        played = [answer.played for answer in answers if answer.played]
        calls = sum(one.tool_calls for one in played)
        found |= {
            "turns": mean(one.turns for one in played),
            "tools/call_frequency": mean(one.tool_calls for one in played),
            "tools/failure_frequency": sum(one.failed_calls for one in played) / max(calls, 1),
            "frac_too_long": mean(one.ended == "too_long" for one in played),
            "frac_timed_out": mean(one.ended == "timed_out" for one in played),
        }
    names = list(dict.fromkeys([*names, *(name for answer in answers for name in answer.scores)]))
    for name in names if len(names) > 1 else ():
        found[f"rewards/{name}"] = mean(answer.scores.get(name, math.nan) for answer in answers)
    for name, values in metrics.items():
        found[f"rewards/{name}" if name in _OUR_FIGURES.split() else name] = mean(values)
    return found
