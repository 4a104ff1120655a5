"""--reward on held-out rows: the checks that are built in, and functions that were written for TRL."""

import json
import signal
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import reward_functions
import tiny
from tiny import logged
from train import UserError, fit

FUNCTIONS = reward_functions.__file__


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def score(tmp_path, llama):
    """A function that scores the model alone, and returns the line of metrics and those of replies.jsonl."""

    def run(rows, reward, **options):
        options = {"max_completion_length": 3, "precision": "fp32", "overwrite_output_dir": True} | options
        result = fit(model=llama, eval_data=rows, reward=reward, max_steps=0, output_dir=tmp_path / "out", **options)
        return result.metrics[0], tiny.read_lines(result.folder / "replies.jsonl")

    return run


@pytest.mark.parametrize("ranks", [0, 3])
def test_the_score_is_that_of_transformers_greedy_replies(tmp_path, llama, ranks):
    tok, model = AutoTokenizer.from_pretrained(llama), tiny.oracle(llama)
    rows, replies = tiny.make_rows(7), []
    for number, row in enumerate(rows):
        ids = torch.tensor([tok.encode(row["prompt"])])
        reply = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6)[0, ids.shape[1] :]
        replies.append(tok.decode(reply, skip_special_tokens=True))
        row["answer"] = replies[-1] if number < 3 else "wrong"
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    options = {"reward": "exact", "max_steps": 0, "max_completion_length": 6, "temperature": 1}
    tiny.train(model=llama, eval_data=data, output_dir=tmp_path / "out", ranks=ranks, **options)

    assert logged(tmp_path / "out", "eval_reward") == [3 / 7] and logged(tmp_path / "out", "eval_loss")
    lines = tiny.read_lines(tmp_path / "out" / "replies.jsonl")
    assert [line["reply"] for line in lines] == replies
    wanted = {"step": 0, "place": f"{data}, line 7", "prompt": rows[6]["prompt"], "reply": replies[6]}
    assert lines[6] == wanted | {"reference": "wrong", "score": 0, "stopped": False}


CHAT = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
LONGER = CHAT + "x<|im_end|>\n" + CHAT


@pytest.mark.parametrize(
    ("row", "options", "prompt", "reference"),
    [
        ({"prompt": "Q", "completion": " A"}, {}, "Q", " A"),
        ({"prompt": "Q", "completion": " A"}, {"train_on_inputs": True}, "Q", " A"),
        ({"question": "Q", "answer": 42}, {"prompt_style": "chat"}, CHAT, "42"),
        ({"question": "Q", "answer": ["a", "b"]}, {}, "Q", ["a", "b"]),
        ({"prompt": "Q", "completion": "long", "answer": "short"}, {}, "Q", "short"),
        ({"Problem": "Q", "gold": "A", "answer": "B"}, {"columns": ["prompt=Problem", "completion=gold"]}, "Q", "A"),
        ({"prompt": "Q", "solution": "A"}, {}, "Q", "A"),
        ({"messages": [user("Q"), bot("x"), user("Q"), bot("A")]}, {}, LONGER, "A"),
        ({"messages": [user("Q")], "ground_truth": "A"}, {}, CHAT, "A"),
        ({"prompt": [user("Q")], "answer": "A"}, {}, CHAT, "A"),
        ({"prompt": [user("Q"), bot("It is")], "ground_truth": "A"}, {}, CHAT + "It is", "A"),
        ({"instruction": "Q", "output": "A"}, {"chat_template": "chatml"}, CHAT, "A"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, {}, "Q", "A"),
        ({"text": "Q: x A: y"}, {"response_template": "A:"}, "Q: x A:", " y"),
        ({"segments": [{"text": "Q", "label": False}, {"text": "A", "label": True}]}, {}, "Q", "A"),
    ],
    ids=str,
)
@pytest.mark.parametrize("objective", [None, "grpo"])
def test_each_shape_gives_its_prompt_and_its_reference(score, row, options, prompt, reference, objective):
    metrics, [line] = score([row], "contains", objective=objective, **options)
    assert (line["prompt"], line["reference"], metrics["eval_reward"]) == (prompt, reference, 0)


def test_a_reply_that_is_labelled_false_is_no_right_answer(score):
    rows = [{"prompt": "Q", "completion": text, "label": label} for text, label in (("A", True), ("B", False))]
    metrics, lines = score(rows, "exact", objective="kto")
    assert [(line["reference"], line["score"]) for line in lines] == [("A", 0), (None, None)]
    assert metrics["eval_frac_unscored"] == 0.5


def test_many_answers_that_no_grader_can_read_stop_the_run(score, capsys):
    rows = [{"prompt": "Q", "answer": "7"}, {"prompt": "R", "answer": "many"}]
    with pytest.raises(UserError, match="no answer in 1 of the held-out rows, such as .*line 2"):
        score(rows, "number")
    assert score(rows, "number", skip_bad_rows=True)[0]["eval_frac_unscored"] == 0.5
    assert score(rows, ["number", "exact"])[0]["eval_frac_unscored"] == 0
    capsys.readouterr()
    assert score(rows + rows[:1] * 8, "number")[0]["eval_frac_unscored"] == 0.1
    assert "no answer in 1 of the held-out rows" in capsys.readouterr().out


def is_long(completions, long):
    return long


@pytest.mark.parametrize("objective", [None, "grpo"])
@pytest.mark.parametrize("key", ["prompt", "completion"])
def test_a_row_that_is_too_long_to_train_on_is_scored(score, key, objective):
    rows = [{"prompt": f"{n}?", "completion": "A", "long": 0} for n in range(11)]
    rows.insert(1, {"prompt": "Q", "completion": "A", "long": 1} | {key: "x" * 40})
    score = partial(score, rows, is_long, max_seq_length=20, objective=objective)
    metrics, lines = score()
    assert metrics["eval_reward"] == 1 / 12 and [line["prompt"] for line in lines] == [row["prompt"] for row in rows]
    assert score(max_eval_samples=4)[0]["eval_reward"] == 1 / 4


def test_a_chat_is_asked_as_the_loss_reads_it_though_another_row_is_too_long(score):
    rows = [{"prompt": "Q", "messages": [user("Q"), bot("A" * size)]} for size in [*range(1, 12), 99]]
    rows[0]["messages"][1]["content"] = ""
    _, lines = score(rows, "exact", max_seq_length=60)
    assert [(line["prompt"], line["reference"]) for line in lines[1:3]] == [(CHAT, "AA"), (CHAT, "AAA")]
    assert len(lines) == 12


def by_ids(completion_ids, prompts):
    return [None if prompt == "none" else sum(ids) % 3 for ids, prompt in zip(completion_ids, prompts)]


def test_several_sampled_replies_to_each_row(score):
    rows = [{"prompt": prompt} for prompt in ("a", "b", "none", "c", "d", "e")]
    metrics, lines = score(rows, by_ids, num_generations_eval=3)
    assert [line["prompt"] for line in lines] == [row["prompt"] for row in rows for _ in range(3)]
    assert len({line["reply"] for line in lines}) > 12
    scores = np.array([line["score"] for line in lines if line["prompt"] != "none"]).reshape(5, 3)
    assert metrics["eval_reward"] == pytest.approx(scores.mean())
    assert metrics["eval_pass_at_k"] == pytest.approx(scores.max(1).mean()) and scores.max(1).mean() > scores.mean()
    assert metrics["eval_reward_stderr"] == pytest.approx(scores.mean(1).std(ddof=1) / 5**0.5)
    assert score(rows, by_ids, num_generations_eval=3, temperature=1)[1] == lines
    assert score(rows, by_ids, num_generations_eval=3, seed=1)[1] != lines

    metrics, greedy = score(rows, by_ids, temperature=1)
    known = [line["score"] for line in greedy if line["score"] is not None]
    assert "eval_pass_at_k" not in metrics
    assert metrics["eval_reward_stderr"] == pytest.approx(np.std(known, ddof=1) / 5**0.5)
    assert score(rows, by_ids, num_generations_eval=2, top_k=1)[1][::2] == greedy
    assert score(rows[:1], by_ids)[0]["eval_reward_stderr"] is None


def test_a_finished_run_is_scored_again_under_other_sampling(tmp_path, llama, rows):
    recipe = {"model": llama, "data": rows, "val_size": 2, "max_steps": 1, "reward": f"{FUNCTIONS}:by_ids"}
    train = partial(fit, **recipe, max_completion_length=1, precision="fp32", output_dir=tmp_path)
    counts = []
    for more in [{}, {"num_generations_eval": 3}, {"num_generations_eval": 3}, {"num_generations_eval": 3, "top_k": 2}]:
        train(**more)
        counts.append(len(logged(tmp_path, "eval_pass_at_k")))
    assert counts == [0, 1, 1, 2]


def test_a_prompt_that_the_model_has_no_room_for_stops_the_run(score):
    rows = [{"prompt": "x" * count, "answer": "A"} for count in [*range(1, 12), 256]]
    with pytest.raises(UserError, match="line 12: its prompt has 256 tokens, and the model has 256 positions"):
        score(rows, "exact")
    assert len(score(rows, "exact", overlong="drop", max_seq_length=5)[1]) == 11


@pytest.mark.parametrize("prompt", ["Q", [user("Q")]], ids=["string", "chat"])
def test_a_function_is_called_as_trl_calls_it(score, prompt):
    calls = []
    rows = [{"prompt": prompt, "input": [1], "output": {"a": 2}, "text": "t"}, {"prompt": prompt, "Rare": 1}]
    _, lines = score(rows, lambda **given: calls.append(given) or [True, None], objective="grpo")
    [given], texts = calls, [line["reply"] for line in lines]
    assert given["prompts"] == [prompt] * 2 and lines[0]["prompt"] == (prompt if prompt == "Q" else CHAT)
    assert given["completions"] == (texts if prompt == "Q" else [[bot(text)] for text in texts])
    assert [len(ids) for ids in given["completion_ids"]] == [3, 3] and "prompt" not in given
    assert (given["input"], given["output"], given["Rare"]) == ([[1], None], [{"a": 2}, None], [None, 1])
    assert given["trainer_state"].global_step == 0 and [line["score"] for line in lines] == [1, None]


def test_trls_own_rewards_run(score):
    from trl.rewards import get_soft_overlong_punishment

    rewards = ["trl.rewards:think_format_reward", get_soft_overlong_punishment(4, 2)]
    metrics, _ = score([{"prompt": [user("Q")]}], rewards)
    assert metrics["eval_rewards/think_format_reward"] == 0 and metrics["eval_reward"] == -0.5


def test_several_rewards_with_weights_and_logs(score):
    rows = [{"prompt": "Q", "kind": "plain"}, {"prompt": "R", "kind": "other"}]
    rewards = [f"{FUNCTIONS}:slow_length", lambda completions: torch.ones(len(completions))]
    metrics, (first, second) = score(rows, rewards, reward_weights=[4, -1])
    assert (first["score"], second["score"]) == (len(first["reply"]) - 1, -1) and first["letters"] == len(
        first["reply"]
    )
    assert second["scores"] == {"slow_length": None, "<lambda>": 1}
    assert (metrics["eval_asked"], metrics["eval_rewards/loss"]) == (3, 4) and "eval_loss" not in metrics


def test_the_best_model_is_by_the_reward(tmp_path, llama, rows):
    def peaks_at_two(completions, trainer_state):
        return [-abs(trainer_state.global_step - 2)] * len(completions)

    recipe = {"max_steps": 4, "eval_steps": 1, "lr": 1e-3, "val_size": 2, "max_completion_length": 1}
    train = partial(fit, model=llama, data=rows, precision="fp32", **recipe)
    result = train(reward=peaks_at_two, load_best_model_at_end=True, output_dir=tmp_path / "best")
    assert result.metrics[-1]["best_step"] == 2
    assert json.loads((result.folder / "run.json").read_text())["options"]["metric_for_best_model"] == "eval_reward"
    train(output_dir=tmp_path / "plain", max_completion_length=None)
    assert logged(tmp_path / "plain", "eval_loss") == logged(tmp_path / "best", "eval_loss")


def test_a_file_may_import_its_neighbour(tmp_path, score):
    (tmp_path / "neighbour.py").write_text("SCORE = 2\n")
    (path := tmp_path / "data.py").write_text(
        "import neighbour\nf = lambda prompts: [neighbour.SCORE] * len(prompts)\n"
    )
    assert score([{"prompt": "Q"}], f"{path}:f")[0]["eval_reward"] == 2


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"reward": "exakt"}, "takes exact, contains, number, math, a reward model or FILE.py:FUNCTION"),
        ({"reward": "absent.py:f"}, "no Python file absent.py"),
        ({"reward": f"{FUNCTIONS}:absent"}, "It defines: by_ids, uneven"),
        ({"reward": "no_such_module:f"}, "ModuleNotFoundError"),
        ({"reward": lambda completions, solution: []}, "needs 'solution', which the rows lack"),
        ({"reward": "number"}, "an answer with a number in it"),
        ({"reward_weights": [1, 2]}, "a number for each of the 1 rewards"),
        ({"reward_weights": "nan"}, "a number for each"),
        ({"chat": True}, "use --prompt_style chat"),
        ({"max_new_tokens": 9}, "use --max_completion_length"),
        ({"data": [{"riddle": "Q"}], "objective": "grpo"}, "Name it: --columns prompt=KEY"),
        ({"val_size": None}, "Give --eval_data or --val_size"),
        ({"data": [{"text": f"some words {n}"} for n in range(30)]}, "is plain text"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, llama, rows, changes, said):
    with pytest.raises(UserError, match=said):
        fit(
            **{"model": llama, "data": rows, "val_size": 2, "reward": "exact", "output_dir": tmp_path / "out"} | changes
        )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("line", [1, 2])
@pytest.mark.parametrize(
    ("key", "columns"), [("prompt", []), ("Question", []), (" prompt ", []), ("problem", ["prompt=problem"])]
)
def test_a_null_prompt_is_named(tmp_path, llama, line, key, columns):
    rows = [{key: "Which?", "answer": "1"} for _ in range(3)]
    rows[line - 1][key] = None
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    with pytest.raises(UserError, match=f"line {line}: it has no prompt: '{key}' is null"):
        fit(model=llama, data=data, columns=columns, objective="grpo", reward="exact", output_dir=tmp_path / "out")


def test_with_no_steps_the_data_itself_is_scored_but_not_as_held_out(tmp_path, llama, capsys):
    (table := tmp_path / "rows.csv").write_text("question,answer\nQ,007\nR,8\n")

    def digits(answer):
        return [len(text) for text in answer]

    options = {"reward": digits, "max_steps": 0, "max_completion_length": 1, "output_dir": tmp_path / "out"}
    [line] = fit(model=llama, data=table, **options).metrics
    assert line["train_reward"] == 2 and not [name for name in line if name.startswith("eval_")]
    assert "reach a reward as text" in capsys.readouterr().err


def test_an_evaluation_with_no_score_is_an_error(score):
    with pytest.raises(UserError, match="gave None or NaN for all of an evaluation's 2 replies"):
        score([{"prompt": "Q"}, {"prompt": "R"}], lambda completions: [None] * len(completions))


def test_a_signal_ends_the_scoring_and_the_resumed_run_repeats_it(tmp_path, llama, rows):
    held_out = tiny.write_rows(tmp_path / "held.jsonl", [{"prompt": f"{n}?"} for n in range(200)])
    recipe = {"max_steps": 2, "eval_steps": 1, "max_completion_length": 1, "reward": f"{FUNCTIONS}:signals_once"}
    train = partial(tiny.train, model=llama, data=rows, eval_data=held_out, output_dir=tmp_path / "out", **recipe)
    assert "saved after step 1" in train(status=128 + signal.SIGTERM).output
    assert len(logged(tmp_path / "out", "eval_reward")) == 1
    train()
    steps = [line["step"] for line in tiny.read_lines(tmp_path / "out" / "replies.jsonl")]
    assert steps == [0] * 200 + [1] * 200 + [2] * 200
