"""A row as a reward sees it, and the check of every row before any weights are loaded."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from functools import cache, partial
from hashlib import sha256
from typing import Any

import data
from extras.methods import final_answers, graders, rewards
from extras.methods.rewards import Question, Reward
from extras.sampling import prompt_rows, prompt_sources
from extras.sampling.reasoning import Splitter
from extras.sources import references
from run import Run
from support import BadRow, UserError, log
from support.models import families
from support.options import Options
from support.rows import readers, shapes
from support.rows.corpus import Source
from support.rows.messages import REPLY_KEYS, read_messages

Inputs = dict[str, str]  # fingerprints, by what a message calls them


def question_of(dataset: data.Dataset, number: int, splitter: Splitter, loaded: list[Reward]) -> Question:
    try:
        return _question_of(dataset, number, splitter, loaded)
    except BadRow as error:
        raise UserError(f"--reward cannot ask {dataset.place(number)}: {error}") from None


def _question_of(dataset: data.Dataset, number: int, splitter: Splitter, loaded: list[Reward]) -> Question:
    tok = splitter.tok
    [example] = dataset.take([number])
    place = dataset.place(number)
    value = example.row()
    source = dataset.find(number).source
    shape = source.shape
    options = source.prepared.recipe.options

    if shape == prompt_sources.WHOLE_ROWS:
        if not value and any(readers.kind_of(file, options) == "text" for file in source.prepared.recipe.files):
            raise UserError(f"An episode is given a row's keys, and {place} is plain text. Use JSON Lines or CSV.")
        ids, messages = [], []
        row = shapes.read_keys(value, shapes.renames(options))
    elif shape.kind == "prompts":
        ids = example.sequences[0].ids.tolist()
        row = shapes.read_keys(value, prompt_sources.names_for(value, options))
        prompt_sources.require_whole(row, tok, options, partial(_is_read, value, loaded))
        messages = prompt_sources.prompt_of(value, tok, options).messages if value and options.system_prompt else []
    elif shape.kind == "text" or not value:
        raise UserError(f"--reward needs rows that have a prompt, and {place} is plain text or ids alone.")
    else:
        ids, _, _, messages, _ = prompt_rows.ids_of(value, tok, options, shape=shape)
        row = shapes.read_keys(value, shapes.renames(options))
    text = tok.decode(ids)

    is_false = example.sequences[0].side == 1 or (shapes.has_label(row) and not shapes.read_label(row["label"]))
    key, found = references.find(value, row, options, is_false)
    right_answers = [splitter.split_text(one).content for one in references.texts_of(key, found, row, text)]
    if not key and not is_false:
        own_reply = prompt_rows.reply_of(row, tok, prompt_sources.without_renames(options), _unless_prompts(shape))
        right_answers = [splitter.split(text, own_reply).content]

    # A function also gets a reference under the name that --columns gives it.
    renamed = {name: row.get(name) for name, yours in shapes.renames(options).items() if yours and name in row}
    columns = {name: item for name, item in value.items() if name != "prompt"}
    return Question(
        place=place,
        ids=ids,
        text=text,
        prompt=(options.system_prompt and messages) or _own_prompt(row) or text,
        right_answers=[answer for answer in right_answers if answer.strip()],
        is_false=is_false,
        columns=columns | {name: item for name, item in renamed.items() if name in REPLY_KEYS.split()},
        row=value,
    )


def _is_read(value: dict[str, Any], loaded: list[Reward], key: str) -> bool:
    spellings = [name for name in value if name.strip().lower() == key]
    return any(rewards.reads(reward, name) for reward in loaded if not reward.is_check for name in spellings)


def _unless_prompts(shape: shapes.Shape) -> shapes.Shape | None:
    return None if shape.kind == "prompts" else shape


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


def check_rows(
    run: Run, datasets: list[data.Dataset], loaded: list[Reward], splitter: Splitter, whose: str
) -> tuple[set[str], Inputs]:
    """Find what the rewards would fail on. Return the rows' columns, and fingerprints of all that reaches a reward."""
    checks = [reward for reward in loaded if reward.is_check]
    functions = [reward for reward in loaded if not reward.is_check]
    is_read = cache(lambda name: any(rewards.reads(reward, name) for reward in functions))
    context = positions_of(run)

    columns: set[str] = set()
    unread: dict[tuple[str, ...], list[str]] = {}  # by a row's keys, which seldom vary
    digests: defaultdict[str, Any] = defaultdict(sha256)
    graded: set[str] = set()  # the checks that can score some row
    ungraded = []
    rows = [(dataset, number) for dataset in datasets for number in range(len(dataset))]
    for index, (dataset, number) in enumerate(rows):
        question = question_of(dataset, number, splitter, loaded)
        if len(question.ids) >= context:
            problem = f"its prompt has {len(question.ids):,} tokens, and the model has {context:,} positions"
            raise UserError(f"--reward cannot ask {question.place}: {problem}. Shorten it, or give --overlong drop.")
        run.largest_id = max([run.largest_id, *question.ids])
        columns.update(question.columns)
        if tuple(question.columns) not in unread:
            unread[tuple(question.columns)] = _unreported_columns(dataset, number, run.options)

        given = {f"the column '{name}'": value for name, value in question.columns.items() if is_read(name)}
        given["the text of the prompts"] = question.prompt
        given["the answer key"] = question.right_answers if checks else None
        for name, value in given.items():
            if value is not None:
                digests[name].update(json.dumps([index, value], sort_keys=True).encode())

        able = [one.name for one in checks if graders.score(one.function, "", question.right_answers) is not None]
        graded.update(able)
        if not (able or functions or question.is_false or not checks):
            ungraded.append(question.place)
        if any(one.function is graders.number and one.name not in able for one in checks):
            _refuse_formula(question, run.options)

    for reward in checks if rows else ():
        if reward.name not in graded:
            what = "an answer with a number in it" if reward.name == "number" else "an answer"
            advice = "Name its key, as in --columns answer=KEY or answer=KEY.INNER. A reply labelled false is none."
            raise UserError(f"--reward {reward.name} needs {what}, and none of {whose} has one. {advice}")
    if ungraded:
        names = " and ".join(reward.name for reward in checks)
        problem = f"--reward {names} finds no answer in {len(ungraded):,} of {whose}, such as {ungraded[0]}"
        if len(ungraded) > len(rows) / 10 and not run.options.skip_bad_rows:
            raise UserError(f"{problem}. Mend them, use another reward, or give --skip_bad_rows to go on.")
        log.say(f"{problem}. Those are not scored.")
    if ignored := sorted({name for names in unread.values() for name in names if not is_read(name)}):
        log.say(f"Of {whose}, no prompt or reward reads these ignored keys: {', '.join(ignored)}")
    return columns, {f"{name} of {whose}": digest.hexdigest()[:16] for name, digest in digests.items()}


def positions_of(run: Run) -> int:
    """Return how many tokens the model can take. A prompt must have fewer."""
    return max(families.settings(run.origin.text_config)["max_position_embeddings"], run.options.max_seq_length or 0)


def _unreported_columns(dataset: data.Dataset, number: int, options: Options) -> list[str]:
    """Return a row's columns that only a function could read, less those that the report on the data has named."""
    shape = dataset.find(number).source.shape
    if shape.kind != "prompts" or shape == prompt_sources.WHOLE_ROWS:
        return []
    [example] = dataset.take([number])
    return [name for name in prompt_sources.unread_columns(example.row(), options) if name not in shape.ignored]


def _refuse_formula(question: Question, options: Options) -> None:
    for answer in filter(final_answers.is_formula, () if options.skip_bad_rows else question.right_answers):
        problem = f"--reward number compares plain numbers, and the answer of {question.place} is not one"
        ways = "--reward math compares formulas, and --skip_bad_rows leaves such rows unscored"
        raise UserError(f"{problem}: {answer[-80:]!r}. {ways}.")


def warn_of_tables(sources: list[Source]) -> None:
    """`datasets` would guess a type for each column. Here "007" stays as it was typed."""
    tables = [name for source in sources for name in source.prepared.files if re.search(r"(?i)\.[ct]sv\b", name)]
    if tables:
        log.warn(f"The cells of {tables[0]} reach a reward as text, numbers too. Convert them in the function.")
