"""Reward functions: loading them, calling them as TRL does, and making figures of their scores."""

import asyncio
import importlib
import importlib.util
import inspect
import json
import math
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from statistics import fmean
from types import ModuleType
from typing import Any, NamedTuple

from extras.methods import fingerprints, graders, math_process
from extras.sampling.reasoning import Parts
from support import Stop, UserError, extra, first_line
from support.options import Options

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
    pass_at_k reward_stderr
"""
_OUR_KEYS = ("step", "group", "advantage", "content", "scores")  # of some lines. `log_extra` takes the place of none


class RewardError(UserError, Stop):
    """A reward function has failed. The steps before it are worth keeping."""


class Given(str):
    """A function from Python. Among the options, and in run.json, it is its name."""

    function: Callable[..., Any]

    def __new__(cls, function: Callable[..., Any]) -> "Given":
        named = getattr(function, "func", function)  # that of a functools.partial
        self = super().__new__(cls, getattr(named, "__name__", type(named).__name__))
        self.function = function
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class Reward(NamedTuple):
    name: str
    weight: float
    function: Callable[..., Any]
    is_check: bool  # one of those that are built in
    is_given: bool  # to `fit`, as a function
    fingerprints: dict[str, str]  # as it was loaded
    columns: tuple[str, ...] = ()  # those that the rows are known to have. A row that lacks one gives None


@dataclass(frozen=True)
class Question:
    """A row, as a reward sees it."""

    place: str
    ids: list[int]
    text: str  # of the ids
    prompt: str | list[Any]  # the row's own text or messages
    right_answers: list[str]
    is_false: bool  # by its label, so that it need have no right answer
    columns: dict[str, Any]  # all but the prompt


@dataclass
class Answer:
    """One of the model's replies, and its scores. NaN is no score."""

    question: Question
    ids: list[int]
    parts: Parts
    completion: str | list[dict[str, str]]  # what a function is given
    stopped: bool
    entropy: float
    score: float = math.nan  # the weighted sum
    scores: dict[str, float] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)  # from `log_extra`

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
        if len(self.scores) > 1:
            line["scores"] = {name: _or_null(value) for name, value in self.scores.items()}
        for name, value in self.extra.items():
            line[f"extra_{name}" if name in (*_OUR_KEYS, *line) else name] = value
        return line


def _or_null(value: float) -> float | None:
    return None if math.isnan(value) else value


# Loading


def load(options: Options) -> list[Reward]:
    rewards: list[Reward] = []
    modules: dict[str, ModuleType] = {}
    for given, weight in zip(options.reward, _weights(options)):
        if given == "accuracy_reward" and not isinstance(given, Given):  # TRL's name for it
            given = "math"
        is_check = given in graders.CHECKS and not isinstance(given, Given)
        if is_check and given == "math" and (problem := math_process.problem()):
            advice = "Install it: pip install math-verify. The extra plaintune[math] brings it too."
            raise UserError(f"--reward math needs math-verify, and {problem}. {advice}")
        is_model = not (is_check or isinstance(given, Given)) and _names_a_model(given)
        if is_model:
            function = extra("extras.methods.reward_models", "A model as --reward").RewardModel(given, options)
        else:
            function = graders.CHECKS[given] if is_check else _function(given, modules)
        name = Path(given).name if is_model else given.rpartition(":")[2]
        if name in [reward.name for reward in rewards]:
            name = f"{name}_{len(rewards) + 1}"

        known_by = {}
        if isinstance(given, Given):
            known_by = fingerprints.of_function(name, function)
        elif is_model:
            known_by = {f"the reward model {name}": function.frozen.fingerprint}
        elif not is_check:
            known_by = fingerprints.of_module(name, modules[given.rpartition(":")[0]])
        rewards.append(Reward(name, weight, function, is_check, isinstance(given, Given), known_by))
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


def _function(given: str, modules: dict[str, ModuleType]) -> Callable[..., Any]:
    if isinstance(given, Given):
        return given.function
    source, _, name = given.rpartition(":")
    if not source or not name.isidentifier():
        raise UserError(
            f"--reward takes {', '.join(graders.CHECKS)}, a reward model or FILE.py:FUNCTION, not '{given}'."
        )

    if source not in modules:
        modules[source] = _module(source)
    members = vars(modules[source])
    function = getattr(modules[source], name, None)
    if not callable(function):
        own = [key for key, one in members.items() if inspect.isfunction(one) and one.__globals__ is members]
        raise UserError(f"--reward: {source} has no function {name}. It defines: {', '.join(own) or 'none'}.")
    return function


def _module(source: str) -> ModuleType:
    """Import a file, or else an installed module, such as trl.rewards."""
    path = Path(source).expanduser()
    is_file = source.endswith(".py") or "/" in source
    if is_file and not (path.is_file() and path.suffix == ".py"):
        raise UserError(f"--reward: there is no Python file {source}.")
    try:
        if not is_file:
            return importlib.import_module(source)

        # The file may import its neighbours. They come last, so that one named data.py hides nothing of ours.
        if str(path.parent.resolve()) not in sys.path:
            sys.path.append(str(path.parent.resolve()))
        spec: Any = importlib.util.spec_from_file_location(f"_reward_{path.stem}", path)
        module = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = module  # dataclasses and pickle look a class's module up by its name
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # a cached .pyc could miss a quick edit
        return module
    except (Exception, SystemExit) as error:
        raise UserError(f"--reward: {source} cannot be loaded: {_described(error)}") from error


def _described(error: BaseException) -> str:
    """Describe an error, with the line of the user's code that it came from, since no traceback is printed."""
    text = type(error).__name__
    if str(error):
        text += f": {first_line(error)}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    theirs = [frame for frame in frames if not frame.filename.startswith(("<", sys.base_prefix + "/lib"))]
    if theirs:
        last = [frame for frame in theirs if frame.filename == theirs[0].filename][-1]
        text += f" ({last.filename}, line {last.lineno})"
    return text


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
            self.future = asyncio.run_coroutine_threadsafe(self._finish(), _event_loop())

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
            "completion_ids": [list(answer.ids) for answer in self.answers],
            "trainer_state": state,
            "log_metric": self._log_metric,
            "log_extra": self._log_extra,
        }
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
            return f"raised {_described(self.failure)}"
        try:
            if isinstance(self.result, str | dict):
                raise TypeError
            values = list(self.result)
        except Exception:
            return f"returned {self.result!r:.60}, and not a list with a number or None for each reply"
        if len(values) != len(self.answers):
            return f"returned {len(values)} scores for {len(self.answers)} replies"
        return _as_numbers(values)


def _as_numbers(values: list[Any]) -> list[float] | str:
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


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Return the one loop of all calls, since a function's client or lock belongs to the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def score(rewards: list[Reward], answers: list[Answer], state: object, metrics: Metrics) -> None:
    """Fill in the answers' scores. `state` is TRL's `trainer_state`."""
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
            raise RewardError(f"The reward {reward.name} {fault}.") from call.failure
        for answer, value in zip(answers, scores):
            answer.scores[reward.name] = value

    for answer in answers:
        parts = [reward.weight * answer.scores[reward.name] for reward in rewards]
        known = [part for part in parts if not math.isnan(part)]
        answer.score = math.fsum(known) if known else math.nan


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


def none_scored(rewards: list[Reward], which: str) -> str:
    """Return the message for replies of which none has a score."""
    names = " and ".join(reward.name for reward in rewards)
    problem = f"--reward {names} gave None or NaN for all of {which}"
    return f"{problem}. Check the columns that it reads. A bad reply needs a low score, and not None."


# Figures


def mean(values: Iterable[float]) -> float:
    """Average the values that are not NaN."""
    known = [value for value in values if not math.isnan(value)]
    return fmean(known) if known else math.nan


def figures(answers: list[Answer], rewards: list[Reward], metrics: Metrics) -> dict[str, float]:
    found = {
        "reward": mean(answer.score for answer in answers),
        "completion_length": mean(len(answer.ids) for answer in answers),
        "frac_cut_off": mean(not answer.stopped for answer in answers),
        "frac_unscored": mean(math.isnan(answer.score) for answer in answers),
    }
    for reward in rewards if len(rewards) > 1 else ():
        found[f"rewards/{reward.name}"] = mean(answer.scores[reward.name] for answer in answers)
    for name, values in metrics.items():
        found[f"rewards/{name}" if name in _OUR_FIGURES.split() else name] = mean(values)
    return found
