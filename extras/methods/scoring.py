"""Ask the model some rows, and have --reward score its replies: for an evaluation, and for rollouts."""

import re
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import data
from extras.methods import graders, rewards
from extras.methods.rewards import Answer, Question, Reward
from extras.sampling import prompt_rows, sampler
from run import Interrupted, Run, short_names
from support import BadRow, UserError, log, ranks
from support.options import Options
from support.rows import shapes
from support.rows.corpus import Source
from support.rows.messages import read_messages
from support.rows.tokenizer import Tokenizer

_TRAINING_ROWS_CHECKED = 1000  # before the first step, spread evenly
_ROWS_FOR_A_SLOT = 3  # of the sampler, in one round of scoring. With fewer, most slots would wait for the longest reply


class Asked(NamedTuple):
    number: int  # of an example
    noise: list[int]  # a key for each reply that is wanted
    limit: int  # of a reply's tokens


class Scorer:
    """A run's reward functions, and the passes that sample replies for them to score."""

    def __init__(self, run: Run) -> None:
        _check_sample_options(run.options)
        self.rewards = _load_rewards(run)

    def answer(
        self,
        run: Run,
        dataset: data.Dataset,
        asked: list[Asked],
        options: Options,  # to sample with
        metrics: rewards.Metrics,  # what the functions log is added to it
    ) -> list[list[Answer]]:
        """Return each example's scored replies, on every rank. A rank samples and scores those to its own rows."""
        tok = run.tok
        mine = asked[ranks.rank() :: ranks.size()]
        questions = [question_of(dataset, one.number, tok, run.options) for one in mine]
        requests = []
        for one, question in zip(mine, questions):
            requests += [sampler.Request(question.ids, noise, one.limit) for noise in one.noise]
        replies = iter(sampler.replies_from(run, requests, options, compile=bool(options.compile)))

        groups = []
        for one, question in zip(mine, questions):
            groups.append([_answer_of(question, next(replies), tok) for _ in one.noise])
        logged: rewards.Metrics = {}
        failure = None
        try:
            rewards.score(self.rewards, [answer for group in groups for answer in group], _state(run), logged)
        except rewards.RewardError as error:
            failure = error

        # A failure on any rank is raised on all, so that they can save together. Only its own rank has its cause.
        failures = [error for error in ranks.gather(failure) if error]
        if failures:
            raise failure if failure else failures[0]

        for of_a_rank in ranks.gather(logged):
            for name, values in of_a_rank.items():
                metrics.setdefault(name, []).extend(values)
        by_rank = [iter(theirs) for theirs in ranks.gather(groups)]
        return [next(by_rank[index % ranks.size()]) for index in range(len(asked))]

    def held_out_rewards(self, run: Run) -> log.Metrics:
        """Score a greedy reply to each held-out row, and write the replies. That may take long, so a signal ends it."""
        greedy = Options()
        is_exported = 0 < run.plan.steps == run.step  # then a signal comes too late to stop the run
        at_a_time = _ROWS_FOR_A_SLOT * sampler.pace_on(run.device).most_slots * ranks.size()
        by_source: list[list[Answer]] = []
        metrics: rewards.Metrics = {}
        with log.bar("Scoring", sum(map(len, run.held_out)), leave=False) as bar:
            for dataset in run.held_out:
                by_source.append([])
                for start in range(0, len(dataset), at_a_time):
                    if not is_exported and run.is_signalled():
                        raise Interrupted(f"after step {run.step}")
                    numbers = range(len(dataset))[start : start + at_a_time]
                    asked = [Asked(number, [0], run.options.max_completion_length) for number in numbers]
                    for [answer] in self.answer(run, dataset, asked, greedy, metrics):
                        run.log.append("replies.jsonl", {"step": run.step} | answer.line())
                        by_source[-1].append(answer)
                    bar.update(len(numbers))

        if run.step == 0:
            rewards.warn_of_silent([answer for answers in by_source for answer in answers], self.rewards)
        return self._line(run, by_source, metrics)

    def figure_names(self, run: Run) -> list[str]:
        return list(self._line(run, [[] for _ in run.held_out], {}))

    def _line(self, run: Run, by_source: list[list[Answer]], metrics: rewards.Metrics) -> log.Metrics:
        figures = rewards.figures([answer for answers in by_source for answer in answers], self.rewards, metrics)
        if len(by_source) > 1:
            for name, answers in zip(short_names(run.held_out), by_source):
                figures[f"{name}_reward"] = rewards.mean(answer.score for answer in answers)
        return {f"eval_{name}": value for name, value in figures.items()}


def _answer_of(question: Question, reply: sampler.Reply, tok: Tokenizer) -> Answer:
    said = reply.ids[:-1] if reply.stopped else reply.ids
    return Answer(question, reply.ids, tok.plain_text(said), reply.stopped, reply.entropy)


def _state(run: Run) -> SimpleNamespace:
    """Return the fields of Trainer's state that a reward has a use for."""
    return SimpleNamespace(
        global_step=run.step,
        max_steps=run.plan.steps,
        epoch=run.plan.epoch(run.step),
        num_train_epochs=len(run.plan.firsts) - 1,
        is_world_process_zero=ranks.rank() == 0,
        is_local_process_zero=ranks.rank() % ranks.per_node() == 0,
    )


def question_of(dataset: data.Dataset, number: int, tok: Tokenizer, options: Options) -> Question:
    [example] = dataset.take([number])
    place = dataset.place(number)
    row = example.row()
    shape = dataset.find(number).source.shape
    if shape.kind == "prompts":
        ids = example.sequences[0].ids.tolist()
    elif shape.kind == "text" or not row:
        raise UserError(f"--reward needs rows that have a prompt, and {place} is plain text or ids alone.")
    else:
        try:
            ids = prompt_rows.ids_of(row, tok, options, shape=shape).ids
        except BadRow as error:
            raise UserError(f"--reward cannot ask {place}: {error}") from None

    def own_reply() -> str:
        return tok.plain_text(prompt_rows.reply_of(row, tok, options, None if shape.kind == "prompts" else shape))

    names = shapes.renames(options)
    known = shapes.read_keys(row, names)
    is_false = example.sequences[0].side == 1 or (shapes.has_label(known) and not shapes.read_label(known["label"]))
    text = tok.decode(ids)
    return Question(
        place=place,
        ids=ids,
        text=text,
        prompt=_own_prompt(known) or text,
        right_answers=graders.answers_in(known, list(names), own_reply, is_false),
        columns={key: value for key, value in row.items() if key != "prompt"},
    )


def _own_prompt(row: dict[str, Any]) -> Any:
    """Return a chat up to its last reply, or else the row's prompt or question as it stands."""
    for key in shapes.MESSAGES.split("|"):
        with suppress(KeyError, BadRow):
            messages = read_messages(row[key])
            while messages and messages[-1]["role"] == "assistant":
                messages.pop()
            return messages
    if "prompt" in row or not row.keys() & {"instruction", "context"}:
        given = next((row[key] for key in ("prompt", *shapes.QUESTION.split("|")) if key in row), None)
        return given if isinstance(given, str | list) else None
    return None


def _check_sample_options(options: Options) -> None:
    """Refuse the options that sound as if they shaped the replies that are scored, and do not."""
    instead = {
        "chat": ("--chat", "--prompt_style chat"),
        "system": ("--system", "a 'system' key in each row"),
        "prompt_tokens": ("--prompt_tokens or --max_new_tokens", "--max_completion_length"),
    }
    for name, (flag, advice) in instead.items():
        if not options.is_set(name):
            continue
        text = f"{flag} is only for the samples of --prompt_file. For the rows of the data, use {advice}."
        if not options.prompt_file and not options.prompt:
            raise UserError(text)
        log.warn(text)


def _load_rewards(run: Run) -> list[Reward]:
    """Load the rewards, and find what they would fail on before any weights are loaded."""
    options = run.options
    objective = run.objective
    dataset = run.dataset
    held_out = run.held_out
    if not options.reward:
        if objective.needs_reward:
            raise UserError(
                f"--objective {options.objective} needs a --reward: exact, number, contains or FILE.py:NAME."
            )
        return []
    scores_rollouts = objective.takes == "prompts" and options.max_steps != 0
    if not held_out and not scores_rollouts:
        raise UserError("--reward scores replies to held-out rows. Give --eval_data or --val_size.")

    loaded = rewards.load(options)
    checked = [(source, range(len(source))) for source in held_out]
    if scores_rollouts:
        checked.append((dataset, range(0, len(dataset), 1 + len(dataset) // _TRAINING_ROWS_CHECKED)))

    if not all(reward.is_check for reward in loaded):
        _warn_of_tables([source for one, _ in checked for source in one.sources])

    columns: dict[str, Any] = {}
    for source, numbers in checked:
        questions = [question_of(source, number, run.tok, options) for number in numbers]
        for question in questions:
            columns |= question.columns
            run.largest_id = max(run.largest_id, *question.ids)
        for reward in loaded:
            if reward.is_check:
                _require_answers(reward, questions)
    return [rewards.with_columns(reward, list(columns)) for reward in loaded]


def _warn_of_tables(sources: list[Source]) -> None:
    """`datasets` would guess a type for each column. Here "007" stays as it was typed."""
    tables = [name for source in sources for name in source.prepared.files if re.search(r"(?i)\.[ct]sv\b", name)]
    if tables:
        log.warn(f"The cells of {tables[0]} reach a reward as text, numbers too. Convert them in the function.")


def _require_answers(reward: Reward, questions: list[Question]) -> None:
    lacking = [one for one in questions if graders.score(reward.function, "", one.right_answers) is None]
    if not lacking:
        return
    what = "an answer with a number in it" if reward.name == "number" else "an answer"
    count = f"{len(lacking):,} of {len(questions):,} rows"
    problem = f"--reward {reward.name} needs {what}, and {count} have none, such as {lacking[0].place}"
    if len(lacking) == len(questions):
        raise UserError(f"{problem}. Name its key, as in --columns answer=KEY. A reply labelled false is none.")
    log.warn(f"{problem}. It does not score those.")
