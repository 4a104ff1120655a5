"""Held-out prompts are never trained on, and rows do not leave a run unless the user has accepted why."""

import os

import numpy as np
import pytest

import data
import tiny
from support import UserError, hub
from support.command_line import parse


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def tokenized(prompt, reply):
    asked, said = list(prompt.strip().encode()), list(reply.encode())
    return {"input_ids": asked + said, "labels": [-100] * len(asked) + said}


def transcripts(prompt, reply):
    asked = f"\n\nHuman: {prompt}\n\nAssistant:"
    return {"chosen": asked + reply, "rejected": f"{asked} It is not."}


def with_tool(prompt, reply):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    return {"messages": [*chat(prompt), call, {"role": "tool", "content": reply}, chat("", reply)[1]]}


# Each makes a row of a prompt and a reply, and comes with the options that it needs.
SHAPES = {
    "raw": (lambda prompt, reply: {"prompt": prompt, "completion": reply}, {}),
    "on inputs": (lambda prompt, reply: {"prompt": prompt, "completion": reply}, {"train_on_inputs": True}),
    "question": (lambda prompt, reply: {"question": prompt, "answer": reply}, {}),
    "chat": (lambda prompt, reply: {"messages": chat(prompt, reply)}, {}),
    "greeted": (lambda prompt, reply: {"messages": chat("Hi", "Hello", prompt, reply)}, {}),
    "tools": (with_tool, {}),
    "alpaca": (lambda prompt, reply: {"instruction": prompt, "output": reply}, {}),
    "pair": (lambda prompt, reply: {"prompt": prompt, "chosen": reply, "rejected": " no"}, {}),
    "kto": (lambda prompt, reply: {"prompt": prompt, "completion": reply, "label": "0" in reply}, {"objective": "kto"}),
    "grpo": (lambda prompt, reply: {"prompt": prompt, "answer": reply}, {"objective": "grpo", "reward": "exact"}),
    "marked": (lambda prompt, reply: {"text": f"{prompt.strip()} A:{reply}"}, {"response_template": "A:"}),
    "tokenized": (tokenized, {}),
    "transcripts": (transcripts, {}),
    "formatted": (lambda prompt, reply: {"q": prompt, "a": reply}, {"data_formatter_template": "Q: {{q}} A:{{a}}"}),
}


@pytest.fixture
def split(llama, tmp_path):
    """Return the rows that a run trains on, and those that it holds out."""

    def split(rows, held=None, **options):
        options = {"model": llama, "data": tiny.write_rows(tmp_path / "a.jsonl", rows)} | options
        if held:
            options["eval_data"] = tiny.write_rows(tmp_path / "b.jsonl", held)
        parsed = parse(tiny.flags(options))
        origin = hub.locate(parsed, weights=False)
        found = data.prepare(hub.options_for(parsed, origin), origin)
        sides = (found.dataset.sources, [source for one in found.held_out for source in one.sources])
        return [[source.row(index) for source in side for index in source.kept] for side in sides]

    return split


def rows_in(shape, numbers, replies=3, end=""):
    make, _ = SHAPES[shape]
    return [make(f"What is {n}?{end}", f" It is {k}.") | {"n": n} for k in range(replies) for n in numbers]


def numbers_of(rows):
    return {row["n"] for row in rows}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_split_keeps_each_prompt_on_one_side(split, shape):
    training, held = split(rows_in(shape, range(10)), val_size=9, **SHAPES[shape][1])
    assert (len(training), len(held)) == (21, 9)
    assert not numbers_of(training) & numbers_of(held)


@pytest.mark.parametrize("shape", SHAPES)
def test_rows_with_an_evaluation_prompt_leave_the_training(split, shape, capsys):
    make, options = SHAPES[shape]
    held = [make(f"What is {n}?\n", " Another reply.") for n in (2, 5, 99)]
    training, evaluated = split(rows_in(shape, range(8)), held, **options)
    assert numbers_of(training) == {0, 1, 3, 4, 6, 7} and evaluated == held
    assert "also in the evaluation set (removed): 6" in capsys.readouterr().out


@pytest.mark.parametrize("shape", ["raw", "question", "chat", "tools", "pair", "alpaca"])
@pytest.mark.parametrize("held", [{"prompt": "What is 2?", "gold": 2}, {"messages": chat("What is 2?"), "gold": 2}])
def test_a_prompt_is_the_same_in_another_shape(split, shape, held):
    training, _ = split(rows_in(shape, range(4)), [held], reward="exact")
    assert numbers_of(training) == {0, 1, 3}


def test_a_chat_that_goes_on_from_a_held_out_one_or_leads_to_it_is_removed(split):
    talk = ["a", "b", "c", "d", "e", "f"]
    rows = [{"messages": chat(*texts)} for texts in (talk[:2], talk[:4], talk, ["a", "b", "x", "y"], ["x", "y"])]
    assert split(rows, [{"messages": chat("a", "b", "c", "other")}])[0] == rows[3:]


def test_the_system_message_and_the_documents_are_part_of_the_prompt(split):
    rows = [{"system": f"Text {n}", "messages": chat("Sum it up.", "Done.")} for n in range(4)]
    assert split(rows, [rows[1] | {"messages": chat("Sum it up.", "Other.")}])[0] == [rows[0], *rows[2:]]


@pytest.mark.parametrize("prompt", ["Write a poem.", ""])
def test_rows_that_all_have_one_prompt_are_told_apart_by_their_replies(split, prompt):
    rows = [{"prompt": prompt, "completion": f" Poem {n}"} for n in range(12)]
    assert list(map(len, split(rows, val_size=3))) == [9, 3]
    assert split(rows, rows[:2])[0] == rows[2:]


def test_one_very_common_prompt_does_not_become_the_held_out_set(split):
    rows = rows_in("raw", [0], replies=30) + rows_in("raw", range(1, 31), replies=1)
    _, held = split(rows, val_size=12)
    assert 0 not in numbers_of(held) and 0 < len(held) <= 12


@pytest.mark.parametrize(("replies", "options"), [(1, {}), (3, {"allow_eval_overlap": True})])
def test_the_draw_is_that_of_stored_runs_where_no_prompt_repeats_or_overlap_is_allowed(split, replies, options):
    rows = rows_in("raw", range(20), replies)
    drawn = sorted(np.random.default_rng([7, 1]).choice(len(rows), 5, replace=False))
    training, held = split(rows, val_size=5, seed=7, **options)
    assert held == [rows[index] for index in drawn] and len(training) == len(rows) - 5


def test_evaluating_on_the_training_file_must_be_asked_for(split):
    rows = tiny.make_rows(4)
    with pytest.raises(UserError, match=r"Only 0 of 4 training rows.*--allow_eval_overlap"):
        split(rows, rows)
    assert split(rows, rows, allow_eval_overlap=True) == [rows, rows]
    assert split(rows, rows, max_steps=0)[1] == rows


def test_a_split_that_would_leave_almost_nothing_is_refused(split):
    greeted = [*rows_in("greeted", range(20), replies=1), {"messages": chat("Well?", "Yes.")}]
    with pytest.raises(UserError, match=r"Only 1 of 21 .*--allow_eval_overlap"):
        split(greeted, [{"messages": chat("Hi", "Hello")}])
    with pytest.raises(UserError, match=r"Only 1 of 90 .*--allow_eval_overlap"):
        split(rows_in("raw", [0], replies=99) + rows_in("raw", [1], replies=1), val_size=0.1)


@pytest.mark.parametrize("options", [{"data_formatter_template": "{{q}} {{text}}"}, {"response_template": "A:"}])
def test_a_row_that_is_marked_bad_is_not_trained_as_text(split, options):
    good = {"q": "Q", "text": "Q A: yes"}
    assert split([good, good | {"sample_weight": 0}], **options)[0] == [good]
    with pytest.raises(UserError, match="its 'label' is False"):
        split([good, good | {"label": False}], **options)


@pytest.mark.parametrize(
    "row", [{"text": "Is it yes or no", "completion": "no"}, {"messages": chat("Yes or no"), "response": "no"}]
)
def test_a_reply_that_its_question_ends_in_is_no_copy(split, row):
    with pytest.raises(UserError, match="have no place for"):
        split([row])


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"instruction": "Sort.", "input": "<noinput>", "output": "Done.", "prompt": "Task: Sort. Reply:"}, {}),
        ({"text": "Dull.", "label": 0, "label_text": "bad"}, {"columns": ["prompt=text", "completion=label_text"]}),
    ],
)
def test_ordinary_rows_with_spare_keys_are_read(split, row, options):
    assert len(split([row, row | {"label": 1}], **options)[0]) == 2


def test_a_document_of_the_evaluation_text_is_not_trained_on(split):
    rows = [{"text": f"Document {n}"} for n in range(5)]
    assert split(rows, rows[:2])[0] == rows[2:]


@pytest.mark.parametrize("options", [{}, {"overlong": "drop"}])
def test_a_long_evaluation_row_stays(split, options):
    held = [{"prompt": "Short?", "completion": " yes"}, {"prompt": "Long?", "completion": " yes" * 50}]
    assert split(rows_in("raw", range(3)), held, max_seq_length=32, **options)[1] == held


GOOD = rows_in("chat", range(8), replies=1)
PAIRS = rows_in("pair", range(8), replies=1)
LABELLED = [row | {"label": True} for row in rows_in("raw", range(8), replies=1)]
UNANSWERED = {"messages": chat("Well?")}
LONG = {"messages": chat("Well?", "yes " * 99)}


@pytest.mark.parametrize(
    ("good", "others", "way_on"),
    [
        (GOOD, [UNANSWERED] * 2, {"skip_bad_rows": True}),
        (GOOD * 2, [UNANSWERED, LONG], {"overlong": "drop"}),
        (PAIRS, [{"prompt": "a", "chosen": "b", "rejected": "b"}] * 2, {"skip_bad_rows": True}),
        (LABELLED, [LABELLED[0] | {"label": False}] * 2, {"objective": "sft"}),
    ],
)
def test_a_run_stops_if_over_a_tenth_is_dropped_for_any_reason(split, good, others, way_on):
    [name] = way_on
    with pytest.raises(UserError, match=f"a tenth of its {len(good) + 2} rows.*--{name}"):
        split(good + others)
    assert split(good + others, **way_on)[0] == good
    assert split(good * 3 + others)[0] == good * 3


def test_chats_that_lose_their_later_turns_count_too(split):
    rows = [*GOOD, {"messages": chat("Hi", "Hello", "Well?", "yes " * 99)}]
    with pytest.raises(UserError, match=r"turns that fit: 1.*--overlong"):
        split(rows)
    assert split(rows, overlong="truncate")[0] == rows


@pytest.mark.parametrize("key", ["input", "instruction", "question"])
def test_a_part_of_the_prompt_does_not_vanish_under_grpo(split, key):
    options = SHAPES["grpo"][1]
    with pytest.raises(UserError, match=f"it has '{key}'"):
        split([{"prompt": "Translate:", key: "red", "answer": "rouge"}], **options)
    for row, more in (({"prompt": "Translate: red"}, {}), ({"prompt": "Translate:"}, {"columns": f"{key}="})):
        assert len(split([row | {key: "red", "answer": "rouge"}], **options, **more)[0]) == 1


def test_blank_documents_do_not_count_as_dropped(split):
    assert len(split([{"text": ""}, {"text": "One."}, {"text": " \n"}])[0]) == 1


@pytest.mark.parametrize("options", [{"columns": "completion=anser"}, {"dataset_text_field": "anser"}])
def test_a_key_that_no_row_has_is_refused(split, options):
    with pytest.raises(UserError, match="No row has the key 'anser'"):
        split([{"prompt": "a", "completion": "b", "answer": "c"}], **options)


def test_a_key_that_only_a_late_row_has_is_no_mistake(split):
    rows = [{"prompt": "a", "completion": "b"}] * 1500 + [{"prompt": "a", "completion": "b", "Rules": "c"}]
    assert len(split(rows, columns="system=rules")[0]) == 1501


def test_only_the_owner_can_read_the_cache(split, tmp_path):
    before = os.umask(0o022)
    try:
        split(tiny.make_rows(3), cache_dir=tmp_path / "cache")
    finally:
        os.umask(before)
    [folder] = tmp_path.glob("cache/prepared/*")
    written = list(folder.glob("*/*"))
    assert {"tokens", "texts"} <= {path.name for path in written}
    assert not any(path.stat().st_mode & 0o077 for path in [folder, *written])
