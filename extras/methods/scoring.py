"""Play episodes on some rows, and have --reward score them: for an evaluation, and for rollouts."""

import math
from dataclasses import replace
from functools import partial
from itertools import chain, count
from statistics import stdev
from types import SimpleNamespace
from typing import NamedTuple

import data
from extras.methods import episodes, math_process, questions, rewards, stopping, user_code
from extras.methods.episodes import Episode
from extras.methods.rewards import Answer
from extras.methods.user_code import CodeError
from extras.sampling import next_token, reasoning, sampler
from run import Interrupted, Run, short_names
from support import UserError, extra, log, ranks
from support.models.families import Config
from support.options import Options
from support.rows import corpus
from support.rows.corpus import Source

Group = list[Answer]  # of one row

_NOT_ASKED = {"empty", "bad row", "too short", "weight 0"}  # these rows are no prompts, or the user has left them out
# An evaluation plays this many episodes for each slot at once: about 200 environments on a CPU, and 800 on a GPU.
_ROWS_FOR_A_SLOT = 3  # of the sampler, in one round of scoring. With fewer, most slots would wait for the longest reply


class Asked(NamedTuple):
    number: int  # of an example
    noise: list[int]  # a key for each episode that is wanted
    longest: float  # the most tokens in a prompt and its reply


class Scorer:
    """A run's reward functions, and the passes that sample replies for them to score."""

    def __init__(self, run: Run) -> None:
        """Load the rewards and the episode, check the rows, and tell the run what its results depend on."""
        options = run.options
        _check_sample_options(options)
        self.loader = user_code.Loader()
        self.splitter = reasoning.Splitter(run.tok)
        self.rewards = rewards.load(options, self.loader)
        self.player = episodes.one_reply(options)
        self.has_episodes = options.has_episodes
        self.has_environments = bool(options.environment_factory)
        if self.has_episodes:
            self.player = extra("extras.agents.players", "An episode").load(run, self.loader, self.splitter)

        # The names of what must give scores. Beside a --reward, an episode may return None.
        self.names = [reward.name for reward in self.rewards]
        self.own_name = f"{self.player.name}_returned" if self.player.name in self.names else self.player.name
        if self.player.may_score and not self.names:
            self.names = [self.own_name]
        if not self.names:
            if run.objective.needs_reward:
                choices = "exact, contains, number, math or FILE.py:NAME"
                way = ". Or give the environment a get_reward()" if self.has_environments else ""
                raise UserError(f"--objective {options.objective} needs a --reward: {choices}{way}.")
            return

        self.evaluated = _rows_to_evaluate(run)
        trained = [run.dataset] if run.objective.takes == "prompts" and run.plan.steps else []
        if options.episode or options.environment_factory or not all(reward.is_check for reward in self.rewards):
            questions.warn_of_tables([source for dataset in self.evaluated + trained for source in dataset.sources])

        columns = {"environments"} if options.environment_factory else set()
        uses = [
            (self.evaluated, "the held-out rows" if run.held_out else "the rows", run.evaluation_inputs),
            (trained, "the training rows", run.training_inputs),
        ]
        for datasets, whose, inputs in uses:
            if datasets:
                found, of_rows = questions.check_rows(run, datasets, self.rewards, self.splitter, whose)
                columns |= found
                inputs |= self.loader.fingerprints | of_rows
        self.rewards = [rewards.with_columns(reward, sorted(columns)) for reward in self.rewards]

        run.before_training.append(self._watch_for_the_end)
        if self.evaluated and not run.held_out:
            run.between_steps.append(self._score_training_rows)

    def _watch_for_the_end(self, run: Run) -> None:
        run.log.push(partial(self._at_the_end, run))

    def _at_the_end(self, run: Run, kind: type[BaseException] | None, *_: object) -> None:
        """It is called as the run's log closes, with the kind of exception that ends the run, if any."""
        math_process.close()
        self.loader.excuse_changes()
        if kind is CodeError and run.step:
            what = "the episode or a reward" if self.has_episodes else "a reward, or a column that it reads"
            run.log.say(f"If you change {what}, add --allow_reward_change to resume.")
        if kind is Interrupted:
            stopping.limit_the_exit(run)

    def answer(
        self,
        run: Run,
        dataset: data.Dataset,
        asked: list[Asked],
        options: Options,  # to sample with
        metrics: rewards.Metrics,  # what the functions log is added to it
    ) -> list[Group]:
        """Return each example's scored answers, on every rank. A rank plays and scores those of its own rows."""
        numbers = count()
        played = []
        for one in asked[ranks.rank() :: ranks.size()]:
            question = questions.question_of(dataset, one.number, self.splitter, self.rewards)
            played.append([Episode(question, noise, one.longest, next(numbers)) for noise in one.noise])
        episodes.play_all(run, self.player, list(chain(*played)), options)

        groups = [[self._answer_of(episode, run.model.config) for episode in group] for group in played]
        readable = [answer for answer in chain(*groups) if answer.environment is not None or not self.has_environments]
        logged: rewards.Metrics = {}
        failure = None

        def score() -> None:
            nonlocal failure
            try:
                rewards.score(self.rewards, readable, _state(run), logged)
            except CodeError as error:
                failure = error

        stopping.call(score, run)

        # A failure on any rank is raised on all, so that they can save together. Only its own rank has its cause.
        failures = [error for error in ranks.gather(failure) if error]
        if failures:
            raise failure if failure else failures[0]

        for answer in chain(*groups):
            answer.environment = None
        for of_a_rank in ranks.gather(logged):
            for name, values in of_a_rank.items():
                metrics.setdefault(name, []).extend(values)
        by_rank = [iter(theirs) for theirs in ranks.gather(groups)]
        return [next(by_rank[index % ranks.size()]) for index in range(len(asked))]

    def _answer_of(self, episode: Episode, config: Config) -> Answer:
        if self.player.asks_once:
            return _answer_of(episode, self.splitter, config)
        answer = _whole_answer_of(episode, self.splitter, config)
        if not math.isnan(episode.returned):
            answer.scores[self.own_name] = episode.returned
        elif episode.was_cancelled and self.player.may_score:
            answer.is_owed = [self.own_name]
        if self.has_environments and episode.environment is None:  # it timed out in `reset`, so no reward can read it
            answer.is_owed += [reward.name for reward in self.rewards]
        return answer

    def settle(self, answers: list[Answer]) -> None:
        """Give a cancelled episode the scores that it lacks: 0, but never more than any of these answers has."""
        weights = {reward.name: reward.weight for reward in self.rewards}
        for name in dict.fromkeys(name for answer in answers for name in answer.is_owed):
            known = [score for answer in answers if not math.isnan(score := answer.scores.get(name, math.nan))]
            worst = max([0.0, *known]) if weights.get(name, 1) < 0 else min([0.0, *known])
            for answer in answers:
                if name in answer.is_owed and (known or name in self.names):
                    answer.scores[name] = worst
                    answer.score = rewards.total(answer.scores, self.rewards)

    def none_scored(self, names: list[str], which: str) -> str:
        """Return the message for replies of which none has a score."""
        problem = f"--reward {' and '.join(names)} gave None or NaN for all of {which}. Check the columns that it reads"
        if not self.rewards:
            problem = f"The episode {names[0]} returned None or NaN for all of {which}, and there is no --reward"
        return f"{problem}. A bad reply needs a low score, and not None."

    def figures(self, answers: list[Answer], metrics: rewards.Metrics) -> log.Metrics:
        return rewards.figures(answers, self.names, metrics, self.has_episodes)

    def held_out_rewards(self, run: Run) -> log.Metrics:
        return {f"eval_{name}": value for name, value in self._evaluate(run).items()}

    def figure_names(self, run: Run) -> list[str]:
        return [f"eval_{name}" for name in self._figures([[] for _ in self.evaluated], {}, run.options)]

    def _score_training_rows(self, run: Run) -> None:
        """A run with no steps and no held-out rows scores its --data. The model may have been trained on that."""
        run.log.write(run.step, {f"train_{name}": value for name, value in self._evaluate(run).items()})

    def _evaluate(self, run: Run) -> log.Metrics:
        """Score the replies to each row, and write them. That may take long, so a signal ends it."""
        options = run.options
        sampling = options if options.num_generations_eval else Options()  # which is greedy
        samples = options.num_generations_eval or 1
        longest = options.max_seq_length if self.has_episodes else None  # one reply is scored, however long its prompt
        at_a_time = math.ceil(_ROWS_FOR_A_SLOT * sampler.pace_on(run.device).most_slots / samples) * ranks.size()

        by_source: list[list[Group]] = [[] for _ in self.evaluated]
        metrics: rewards.Metrics = {}
        with log.bar("Scoring", sum(map(len, self.evaluated)), leave=False) as bar:
            for index, dataset in enumerate(self.evaluated):
                for start in range(0, len(dataset), at_a_time):
                    if stopping.is_signalled(run):
                        raise Interrupted(f"after step {run.step}")
                    numbers = range(len(dataset))[start : start + at_a_time]
                    asked = [_held_out(index, number, longest or math.inf, options) for number in numbers]
                    by_source[index] += self.answer(run, dataset, asked, sampling, metrics)
                    bar.update(len(numbers))

        answers = [answer for groups in by_source for group in groups for answer in group]
        self.settle(answers)
        for answer in answers:
            run.log.append("replies.jsonl", {"step": run.step} | answer.line())
        figures = self._figures(by_source, metrics, options)
        rows = sum(map(len, by_source))
        if math.isnan(figures["reward"]) and (rows >= rewards.MOST_UNSCORED or not run.plan.steps):
            raise CodeError(self.none_scored(self.names, f"an evaluation's {rows * samples:,} replies"))
        return figures

    def _figures(self, by_source: list[list[Group]], metrics: rewards.Metrics, options: Options) -> log.Metrics:
        groups = list(chain(*by_source))
        figures = self.figures(list(chain(*groups)), metrics)

        # A row's replies are not independent, so the standard error is that of the rows' means.
        scores = [[answer.score for answer in group if not math.isnan(answer.score)] for group in groups]
        means = [rewards.mean(of_row) for of_row in scores if of_row]
        figures["reward_stderr"] = stdev(means) / math.sqrt(len(means)) if len(means) > 1 else math.nan
        if options.num_generations_eval:
            figures["pass_at_k"] = rewards.mean(max(of_row) for of_row in scores if of_row)

        if len(by_source) > 1:
            for name, of_source in zip(short_names(self.evaluated), by_source):
                figures[f"{name}_reward"] = rewards.mean(answer.score for answer in chain(*of_source))
        return figures


def _held_out(source: int, number: int, longest: float, options: Options) -> Asked:
    """Every evaluation has the same noise, so that two differ only by what was learned between them."""
    samples = range(options.num_generations_eval or 1)
    noise = [next_token.noise_key(options.seed, source, number, sample) for sample in samples]
    return Asked(number, noise, longest)


def _answer_of(episode: Episode, splitter: reasoning.Splitter, config: Config) -> Answer:
    question = episode.question
    [reply] = episode.replies
    said = reply.ids[:-1] if reply.stopped else reply.ids
    parts = splitter.split(question.text, said)

    # As in TRL a function gets text with no special tokens, or parts where the tokenizer says how to parse a reply.
    # But a block that the prompt opened is shown whole, or no reply could ever have the right format.
    message = {"role": "assistant", "content": parts.whole if parts.is_opened else splitter.tok.plain_text(said)}
    is_chat = not isinstance(question.prompt, str)
    is_parsed = any(map(splitter.tok.settings.get, ("response_template", "response_schema")))
    if is_chat and is_parsed and not parts.is_opened:
        message["content"] = parts.content
        message |= {"reasoning_content": parts.reasoning} if parts.reasoning else {}
    completion = [message] if is_chat else message["content"]
    return Answer(question, episode.sequences(config), parts, completion, reply.stopped, reply.entropy)


def _whole_answer_of(episode: Episode, splitter: reasoning.Splitter, config: Config) -> Answer:
    """The prompt is that of the episode's first call, and the built-in rewards grade its last reply."""
    replies = episode.replies
    messages = episode.messages or [{"role": "assistant", "content": ""}]  # it ended before its first reply
    ids = replies[0].request.prompt if replies else []
    question = replace(episode.question, ids=ids, text=splitter.tok.decode(ids), prompt=episode.opening)
    whole = splitter.tok.decode(replies[-1].ids) if replies else ""
    return Answer(
        question=question,
        sequences=episode.sequences(config),
        parts=reasoning.Parts(whole, "", splitter.split_text(messages[-1]["content"]).content),
        completion=messages,
        stopped=all(reply.stopped for reply in replies),
        entropy=sum(reply.entropy for reply in replies),
        played=rewards.Played(len(replies), episode.tool_calls, episode.failed_calls, episode.ended or None),
        environment=episode.environment,
    )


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


def _check_sample_options(options: Options) -> None:
    """Refuse the options that sound as if they shaped the replies that are scored, and do not."""
    instead = {
        "chat": ("--chat", "--prompt_style chat"),
        "system": ("--system", "--system_prompt"),
        "prompt_tokens": ("--prompt_tokens or --max_new_tokens", "--max_completion_length"),
    }
    for name, (flag, advice) in instead.items():
        if not options.is_set(name):
            continue
        text = f"{flag} is only for the samples of --prompt_file. For the rows of the data, use {advice}."
        if not options.prompt_file and not options.prompt:
            raise UserError(text)
        log.warn(text)
    if (options.num_generations_eval or 0) > 1 and not options.temperature:
        log.warn("At --temperature 0, the --num_generations_eval replies to a row are all the same.")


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
        limit = questions.positions_of(run) if options.overlong == "drop" else None
        unlimited = replace(options, max_seq_length=limit)
        if "prompt" in map(str.lower, source.shape.ignored):  # the loss reads the row's chat, so that is asked
            unlimited = replace(unlimited, columns=(*options.columns, "prompt="))
        shape = corpus.source_shape(files, unlimited, run.tok.eos_token, "prompts")
        [source] = corpus.encode_source(corpus.Located(source.name, files), shape, run.tok, unlimited)
        source = replace(source, kept=source.kept[:most])
        if too_long := source.prepared.dropped.get("too long"):
            log.say(f"{source.name}: {too_long:,} prompts fill the model's {limit:,} positions, and are not scored.")
    return data.Dataset([replace(source, kept=source.kept[: options.max_eval_samples])], options)
