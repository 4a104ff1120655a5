"""Ask the model some rows, and have --reward score its replies: for an evaluation, and for rollouts."""

import json
import math
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from hashlib import sha256
from types import SimpleNamespace
from typing import Any, NamedTuple

import data
from extras.methods import fingerprints, graders, rewards, stopping
from extras.methods.rewards import Answer, Question, Reward
from extras.sampling import prompt_rows, sampler
from run import Interrupted, Run, short_names
from support import BadRow, UserError, log, ranks
from support.models import families
from support.options import Options
from support.rows import corpus, shapes
from support.rows.corpus import Source
from support.rows.messages import read_messages
from support.rows.tokenizer import Tokenizer

Inputs = dict[str, str]  # fingerprints, by what a message calls them

_NOT_ASKED = {"empty", "bad row", "too short", "weight 0"}  # these rows are no prompts, or the user has left them out
_ROWS_FOR_A_SLOT = 3  # of the sampler, in one round of scoring. With fewer, most slots would wait for the longest reply


class Asked(NamedTuple):
    number: int  # of an example
    noise: list[int]  # a key for each reply that is wanted
    limit: int  # of a reply's tokens


class Scorer:
    """A run's reward functions, and the passes that sample replies for them to score."""

    def __init__(self, run: Run) -> None:
        """Load the rewards, check the rows, and tell the run what its results depend on."""
        options = run.options
        _check_sample_options(options)
        self.rewards = rewards.load(options)
        if not self.rewards:
            if run.objective.needs_reward:
                choices = "exact, number, contains or FILE.py:NAME"
                raise UserError(f"--objective {options.objective} needs a --reward: {choices}.")
            return

        self.evaluated = _rows_to_evaluate(run)
        trained = [run.dataset] if run.objective.takes == "prompts" and run.plan.steps else []
        if not all(reward.is_check for reward in self.rewards):
            _warn_of_tables([source for dataset in self.evaluated + trained for source in dataset.sources])

        of_functions = {part: value for reward in self.rewards for part, value in reward.fingerprints.items()}
        columns: set[str] = set()
        uses = [
            (self.evaluated, "the held-out rows" if run.held_out else "the rows", run.evaluation_inputs),
            (trained, "the training rows", run.training_inputs),
        ]
        for datasets, whose, inputs in uses:
            if datasets:
                found, of_rows = _check_rows(run, datasets, self.rewards, whose)
                columns |= found
                inputs |= of_functions | of_rows
        self.rewards = [rewards.with_columns(reward, sorted(columns)) for reward in self.rewards]

        run.before_training.append(self._watch_for_the_end)
        if self.evaluated and not run.held_out:
            run.between_steps.append(self._score_training_rows)

    def _watch_for_the_end(self, run: Run) -> None:
        run.log.push(partial(self._at_the_end, run))

    def _at_the_end(self, run: Run, kind: type[BaseException] | None, *_: object) -> None:
        """It is called as the run's log closes, with the kind of exception that ends the run, if any."""
        for reward in self.rewards:
            if reward.is_given:
                fingerprints.excuse_changes(reward.name, reward.function, reward.fingerprints)
        if kind is rewards.RewardError and run.step:
            run.log.say("If you change a reward, or a column that it reads, add --allow_reward_change to resume.")
        if kind is Interrupted:
            stopping.limit_the_exit(run)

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

        def score() -> None:
            nonlocal failure
            try:
                rewards.score(self.rewards, [answer for group in groups for answer in group], _state(run), logged)
            except rewards.RewardError as error:
                failure = error

        stopping.call(score, run)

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
        return {f"eval_{name}": value for name, value in self._evaluate(run).items()}

    def figure_names(self, run: Run) -> list[str]:
        return [f"eval_{name}" for name in self._figures([[] for _ in self.evaluated], {})]

    def _score_training_rows(self, run: Run) -> None:
        """A run with no steps and no held-out rows scores its --data. The model may have been trained on that."""
        run.log.write(run.step, {f"train_{name}": value for name, value in self._evaluate(run).items()})

    def _evaluate(self, run: Run) -> log.Metrics:
        """Score a greedy reply to each row, and write the replies. That may take long, so a signal ends it."""
        greedy = Options()
        at_a_time = _ROWS_FOR_A_SLOT * sampler.pace_on(run.device).most_slots * ranks.size()
        by_source: list[list[Answer]] = []
        metrics: rewards.Metrics = {}
        with log.bar("Scoring", sum(map(len, self.evaluated)), leave=False) as bar:
            for dataset in self.evaluated:
                by_source.append([])
                for start in range(0, len(dataset), at_a_time):
                    if stopping.is_signalled(run):
                        raise Interrupted(f"after step {run.step}")
                    numbers = range(len(dataset))[start : start + at_a_time]
                    asked = [Asked(number, [0], run.options.max_completion_length) for number in numbers]
                    for [answer] in self.answer(run, dataset, asked, greedy, metrics):
                        run.log.append("replies.jsonl", {"step": run.step} | answer.line())
                        by_source[-1].append(answer)
                    bar.update(len(numbers))

        figures = self._figures(by_source, metrics)
        count = sum(map(len, by_source))
        if math.isnan(figures["reward"]) and (count >= rewards.MOST_UNSCORED or not run.plan.steps):
            raise rewards.RewardError(rewards.none_scored(self.rewards, f"an evaluation's {count:,} replies"))
        return figures

    def _figures(self, by_source: list[list[Answer]], metrics: rewards.Metrics) -> log.Metrics:
        figures = rewards.figures([answer for answers in by_source for answer in answers], self.rewards, metrics)
        if len(by_source) > 1:
            for name, answers in zip(short_names(self.evaluated), by_source):
                figures[f"{name}_reward"] = rewards.mean(answer.score for answer in answers)
        return figures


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
        is_false=is_false,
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


# Before any weights are loaded


def _rows_to_evaluate(run: Run) -> list[data.Dataset]:
    options = run.options
    if run.held_out:
        # --val_size picks among the rows that were kept, so none of its own has been dropped.
        return run.held_out if options.val_size else [_with_every_prompt(one.sources[0], run) for one in run.held_out]
    if options.max_steps == 0:
        return [_with_every_prompt(source, run) for source in run.dataset.sources]
    if run.objective.takes != "prompts":
        raise UserError("--reward scores replies to held-out rows. Give --eval_data or --val_size.")
    return []


def _with_every_prompt(source: Source, run: Run) -> data.Dataset:
    """A row that is too long for the loss, or has no reply for it, can still be asked. It counts in the score."""
    options = run.options
    if source.prepared.dropped.keys() - _NOT_ASKED:
        is_cut = len(source.kept) < len(source.prepared.arrays.examples)  # to its share of a limit on the rows
        most = len(source.kept) if is_cut else None
        files = source.prepared.recipe.files
        unlimited = replace(options, max_seq_length=None)
        shape = corpus.source_shape(files, unlimited, run.tok.eos_token, "prompts")
        [source] = corpus.encode_source(corpus.Located(source.name, files), shape, run.tok, unlimited)
        source = replace(source, kept=source.kept[:most])
    return data.Dataset([replace(source, kept=source.kept[: options.max_eval_samples])], options)


def _check_rows(run: Run, datasets: list[data.Dataset], loaded: list[Reward], whose: str) -> tuple[set[str], Inputs]:
    """Find what the rewards would fail on. Return the rows' columns, and fingerprints of all that reaches a reward."""
    options = run.options
    context = max(families.settings(run.origin.text_config)["max_position_embeddings"], options.max_seq_length or 0)
    checks = [reward for reward in loaded if reward.is_check]
    functions = [reward for reward in loaded if not reward.is_check]
    is_read = cache(lambda name: any(rewards.reads(reward, name) for reward in functions))

    columns: set[str] = set()
    digests: defaultdict[str, Any] = defaultdict(sha256)
    graded: set[str] = set()  # the checks that can score some row
    ungraded = []
    rows = [(dataset, number) for dataset in datasets for number in range(len(dataset))]
    for index, (dataset, number) in enumerate(rows):
        question = question_of(dataset, number, run.tok, options)
        if len(question.ids) >= context:
            problem = f"its prompt has {len(question.ids):,} tokens, and the model has {context:,} positions"
            raise UserError(f"--reward cannot ask {question.place}: {problem}. Shorten the row, or remove it.")
        run.largest_id = max(run.largest_id, *question.ids)
        columns.update(question.columns)

        given = {f"the column '{name}'": value for name, value in question.columns.items() if is_read(name)}
        given["the text of the prompts"] = question.prompt
        given["the answer key"] = question.right_answers if checks else None
        for name, value in given.items():
            if value is not None:
                digests[name].update(json.dumps([index, value], sort_keys=True).encode())

        able = [one.name for one in checks if graders.score(one.function, "", question.right_answers) is not None]
        graded.update(able)
        if not (able or functions or question.is_false):
            ungraded.append(question.place)

    for reward in checks if rows else ():
        if reward.name not in graded:
            what = "an answer with a number in it" if reward.name == "number" else "an answer"
            advice = "Name its key, as in --columns answer=KEY. A reply labelled false is none."
            raise UserError(f"--reward {reward.name} needs {what}, and none of {whose} has one. {advice}")
    if ungraded:
        names = " and ".join(reward.name for reward in checks)
        problem = f"--reward {names} finds no answer in {len(ungraded):,} of {whose}, such as {ungraded[0]}"
        if len(ungraded) > len(rows) / 10 and not options.skip_bad_rows:
            raise UserError(f"{problem}. Mend them, use another reward, or give --skip_bad_rows to go on.")
        log.say(f"{problem}. Those are not scored.")
    return columns, {f"{name} of {whose}": digest.hexdigest()[:16] for name, digest in digests.items()}


def _warn_of_tables(sources: list[Source]) -> None:
    """`datasets` would guess a type for each column. Here "007" stays as it was typed."""
    tables = [name for source in sources for name in source.prepared.files if re.search(r"(?i)\.[ct]sv\b", name)]
    if tables:
        log.warn(f"The cells of {tables[0]} reach a reward as text, numbers too. Convert them in the function.")
