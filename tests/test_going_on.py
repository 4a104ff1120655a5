"""Extending a run and branching from one, against unbroken runs; the schedule and the seed that go with them."""

import json
import re
import shlex
import shutil
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch

import reward_functions
import tiny
import train
from extras.curves import curves_of
from resuming import assert_same_run, contents, flip_last_byte, in_turn, metrics, names
from support import UserError
from support.options import Options
from tiny import logged, weights_in

WSD = "warmup_stable_decay"
CHATS = [{"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]}]


@pytest.fixture
def recipe(llama, rows):
    """12 training rows, so an epoch is two steps of 5 and one of 2."""
    options = {"model": llama, "data": rows, "val_size": 2, "batch_size": 5, "device": "cpu", "precision": "fp32"}
    options |= {"learning_rate": 3e-3, "adam_epsilon": 1e-4, "warmup_steps": 2, "logging_steps": 3, "eval_steps": 3}
    return options | {"lr_scheduler_type": "constant_with_warmup"}


@pytest.fixture
def fit(recipe, tmp_path, monkeypatch):
    """Train in this process, into a folder of that name. `fit.seen` has the rows' numbers of each step taken."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)

    def watch(run):
        def steps(run, first, planned=run.steps):
            for step in planned(run, first):
                fit.seen.append(sorted(number for batch in step.batches for number in batch.numbers))
                yield step

        run.steps = steps

    def fit(folder, **options):
        fit.seen = []
        train.fit(watch, **recipe | options, output_dir=folder)
        return Path(folder)

    return fit


@pytest.fixture(scope="module")
def kinds(pairs, tmp_path_factory):
    labelled = [row | {"label": number % 3 > 0} for number, row in enumerate(tiny.make_rows(14))]
    grpo = {"objective": "grpo", "reward": reward_functions.by_ids, "num_generations": 2, "max_completion_length": 3}
    return {
        "full": {"dropout": 0.1},
        "lora": {"lora_rank": 2, "add_special_tokens": "stone"},
        "tokens": {"batch_size": None, "batch_tokens": 250},
        "dpo": {"data": pairs, "batch_size": 3},
        "kto": {"data": labelled, "objective": "kto"},
        "grpo": grpo | {"beta": 0.1},
        "best": {"load_best_model_at_end": True, "greater_is_better": True},
    }


KINDS = ["full", "lora", "tokens", "dpo", "kto", "grpo", "best"]


def assert_same_weights(folder, wanted, atol=0):
    torch.testing.assert_close(weights_in(folder), weights_in(wanted), atol=atol, rtol=0)


def record(folder):
    return json.loads((folder / "run.json").read_text())


# Extending


@pytest.mark.parametrize("kind", KINDS)
def test_an_extended_run_equals_one_that_was_that_long(fit, kinds, kind):
    fit = partial(fit, **kinds[kind])
    short = weights_in(fit("out", max_steps=4))  # no line, evaluation or checkpoint is due after that step
    fit("out", max_steps=7)
    assert_same_run(fit("out", epochs=4), fit("whole", epochs=4))
    assert any(weights_in(path).keys() == short.keys() for path in Path("out").glob("replaced*"))


def test_an_extension_takes_only_the_new_steps_and_keeps_the_earlier_result(fit):
    short = weights_in(fit("out", max_steps=4))
    fit("out", max_steps=6)
    assert len(fit.seen) == 2 and record(Path("out"))["finished"]
    [earlier] = Path("out").glob("replaced*/model.safetensors")
    torch.testing.assert_close(weights_in(earlier.parent), short, atol=0, rtol=0)
    assert logged(earlier.parent, "step")[-1] == 4

    fit("out", epochs=2)  # which is as long
    assert not fit.seen
    with pytest.raises(UserError, match="--max_steps was 6 and is now 5"):
        fit("out", max_steps=5)
    with pytest.raises(UserError, match=r"--learning_rate was .*--max_steps was 6 and is now 9"):
        fit("out", max_steps=9, learning_rate=1e-3)

    # The shorter run's export must never pass for the longer one's.
    wanted = weights_in("out")
    Path("out/model.safetensors").unlink()
    shutil.rmtree("out/checkpoint-6")
    torch.testing.assert_close(weights_in(fit("out", max_steps=6)), wanted, atol=0, rtol=0)


def test_a_run_that_saved_nothing_is_extended_by_taking_its_steps_again(fit, capsys):
    fit("out", max_steps=4, save_strategy="no")
    assert not names(Path("out"), "checkpoint-*")
    assert_same_run(fit("out", max_steps=6), fit("whole", max_steps=6))
    assert "the steps from 1 to 4 are taken again" in capsys.readouterr().out


def test_extensions_and_stops_on_other_ranks(tmp_path, recipe):
    options = recipe | {"lr_scheduler_type": WSD, "decay_steps": 2, "output_dir": tmp_path / "out"}
    in_turn([(options | {"max_steps": 6}, 3)], ranks=2)  # before its decay, so it may grow
    in_turn([(options | {"max_steps": 8}, 5)], ranks=3)
    in_turn([(options | {"max_steps": 9}, None), (options | {"max_steps": 9, "output_dir": tmp_path / "whole"}, None)])
    assert_same_run(tmp_path / "out", tmp_path / "whole", atol=1e-5)


@pytest.mark.parametrize(
    ("schedule", "parent"),
    [
        ({"lr_scheduler_type": "linear"}, 6),
        ({"warmup_steps": 0.3}, 6),
        ({"lr_scheduler_type": WSD, "decay_steps": 3}, 4),  # the decay's first step still has the full rate
        ({"load_best_model_at_end": True, "eval_steps": 0.5}, 6),
    ],
    ids=str,
)
def test_a_refused_extension_prints_the_command_that_branches(fit, schedule, parent):
    fit = partial(fit, save_steps=2, save_total_limit=0, **schedule)
    before = contents(fit("my run", max_steps=6))
    with pytest.raises(UserError, match="cannot be extended to 10 steps") as refusal:
        fit("my run", max_steps=10)
    python, script, *arguments = shlex.split(str(refusal.value).splitlines()[-1])
    assert (python, script) == ("python", "train.py") and train.main(arguments) == 0

    assert record(Path("my run-10"))["parent"]["step"] == parent and logged("my run-10", "step")[-1] == 10
    assert contents(Path("my run")) == before
    if parent == 4:
        assert_same_weights("my run-10", fit("whole", max_steps=10))


# Branching


@pytest.mark.parametrize("kind", KINDS)
def test_a_branch_that_decays_from_step_5_equals_the_unbroken_run(fit, kinds, kind):
    fit = partial(fit, **kinds[kind])
    parent = fit("parent", max_steps=9, keep_checkpoints=5, save_steps=1, save_total_limit=1)
    assert names(parent, "checkpoint-*") == ["checkpoint-5", "checkpoint-9"]
    before = contents(parent)

    decaying = {"lr_scheduler_type": WSD, "decay_steps": 3, "max_steps": 8}
    branch = fit("branch", resume_from_checkpoint=parent / "checkpoint-5", **decaying)
    whole = fit("whole", **decaying)
    assert_same_weights(branch, whole)
    assert metrics(branch) == [line for line in metrics(whole) if line["step"] > 5]
    assert contents(parent) == before
    for key in ("loss", "learning_rate", "eval_loss"):
        assert curves_of(branch).get(key) == curves_of(whole).get(key)


def test_a_branch_on_other_ranks_stops_resumes_and_outlives_its_parent(tmp_path, recipe, pairs):
    recipe |= {"data": pairs, "batch_size": 3}
    parent, branch, whole = tmp_path / "parent", tmp_path / "branch", tmp_path / "whole"
    decaying = recipe | {"lr_scheduler_type": WSD, "decay_steps": 3, "max_steps": 7}
    in_turn([(recipe | {"max_steps": 4, "output_dir": parent}, None), (decaying | {"output_dir": whole}, None)])
    decaying |= {"resume_from_checkpoint": parent / "checkpoint-4", "output_dir": branch}
    in_turn([(decaying, 5)], ranks=3)
    shutil.rmtree(parent)
    in_turn([(decaying, None)], ranks=2)
    assert_same_weights(branch, whole, atol=1e-5)


def test_the_record_names_the_parent_and_the_changes(fit):
    fit("parent", max_steps=3)
    options = {"config": "parent/run.json", "resume_from_checkpoint": "parent/checkpoint-3", "max_steps": 5}
    train.fit(**options, learning_rate=1e-3, output_dir="branch")
    parent = record(Path("branch"))["parent"]
    assert (parent["checkpoint"], parent["step"]) == (str(Path("parent/checkpoint-3").resolve()), 3)
    assert parent["changes"] == ["--learning_rate was 0.003 and is now 0.001", "--max_steps was 3 and is now 5"]
    assert logged("branch", "learning_rate") == [1e-3] and set(logged("branch", "step")) == {5}

    with pytest.raises(UserError, match="is a branch.*add --resume_from_checkpoint"):
        train.fit(config="branch/run.json", output_dir="again")
    Path("moved").mkdir()
    for name in ("parent", "branch"):
        shutil.move(name, "moved")
    assert list(curves_of(Path("moved/branch"))["loss"]) == [3, 5]


@pytest.mark.parametrize(
    "change",
    [{"batch_size": 2}, {"batch_size": None, "batch_tokens": 120}, {"data_seed": 1}, {"seed": 1}, {"shuffle": False}],
    ids=str,
)
def test_on_the_same_data_branches_of_branches_meet_each_row_once_an_epoch(fit, change):
    plain = {"val_size": None, "eval_steps": None, "save_steps": 1, "save_total_limit": 0}
    fit("a", max_steps=4, **plain)
    steps = fit.seen
    fit("b", resume_from_checkpoint="a/checkpoint-4", max_steps=5, **plain | change)
    steps += fit.seen
    fit("c", resume_from_checkpoint="b/checkpoint-5", epochs=3, **plain | {"batch_size": 3})
    met = [number for step in steps + fit.seen for number in step]
    assert [sorted(met[start : start + 14]) for start in range(0, len(met), 14)] == 3 * [list(range(14))]
    assert logged("c", "epoch")[-1] == 3 and max(map(len, fit.seen)) == 3


def test_on_other_data_a_branch_starts_at_the_beginning_with_its_parents_optimizer(fit, llama):
    plain = {"val_size": None, "eval_steps": None, "warmup_steps": None, "max_grad_norm": 0, "shuffle": False}
    old, new = tiny.make_rows(10), tiny.make_rows(7, seed=1)
    fit("parent", data=old, **plain)
    fit("branch", data=new, resume_from_checkpoint="parent/checkpoint-2", **plain)
    assert fit.seen == [[0, 1, 2, 3, 4], [5, 6]] and logged("branch", "epoch") == [0.5, 1]
    assert_same_weights("branch", fit("both", data=old + new, **plain))
    assert_same_weights(
        fit("branch", data=new, resume_from_checkpoint="parent/checkpoint-2", epochs=2, **plain),
        fit("longer", data=new, resume_from_checkpoint="parent/checkpoint-2", max_steps=6, **plain),
    )


def test_a_branch_keeps_the_first_runs_reference_model(fit, llama):
    [pair] = tiny.make_rows(1, pairs=True, seed=5)
    plain = {"val_size": None, "eval_steps": None, "logging_steps": 1}
    fit("parent", data=tiny.make_rows(6, pairs=True), max_steps=4, **plain)
    fit("branch", data=[pair], resume_from_checkpoint="parent/checkpoint-4", **plain)

    def margin(folder):
        chosen, rejected = (
            tiny.reply_log_prob(folder, pair | {"completion": pair[key]}) for key in ("chosen", "rejected")
        )
        return chosen - rejected

    gain = 0.1 * (margin("parent") - margin(llama))
    assert abs(gain) > 0.01 and logged("branch", "reward_margin") == pytest.approx([gain], abs=1e-4)


def test_a_branch_keeps_the_tokens_that_its_parent_has_learned(fit):
    plain = {"val_size": None, "eval_steps": None, "lora_rank": 2, "warmup_steps": None}
    fit("chat", data=CHATS, max_steps=2, **plain)
    fit("text", resume_from_checkpoint="chat/checkpoint-2", max_steps=3, **plain | {"learning_rate": 0})
    assert_same_weights("text/adapter", "chat/adapter")
    assert Path("text/chat_template.jinja").read_text() == Path("chat/chat_template.jinja").read_text()


def test_what_a_branch_cannot_be(fit, tmp_path):
    fit("parent", max_steps=4, save_steps=2)
    branch = partial(fit, "branch", resume_from_checkpoint="parent/checkpoint-4", max_steps=6)
    for change, message in [
        ({"model": "parent"}, "the starting model differs"),
        ({"lora_rank": 2}, "--lora_rank was 0 and is now 2"),
        ({"add_tokens": "<x>"}, "--add_tokens was"),
        ({"max_steps": 3}, "is after step 4, and this branch would end after step 3"),
        ({"max_steps": 4, "learning_rate": 1}, "would end after step 4"),
        ({"seed": 1}, "rows have a held-out prompt.*--val_size 2 --data_seed 42"),
        ({"data": CHATS, "val_size": None, "eval_steps": None}, r"trains new rows for <\|im_start"),
    ]:
        with pytest.raises(UserError, match=message):
            branch(**change)
        assert not Path("branch").exists()

    branch(seed=1, data_seed=42)
    with pytest.raises(UserError, match="holds a branch from .*checkpoint-4"):
        branch(seed=1, data_seed=42, resume_from_checkpoint="parent/checkpoint-2")


def test_a_branch_is_never_evaluated_on_what_an_ancestor_trained_on(fit, rows):
    first, second = tiny.read_lines(rows), tiny.make_rows(8, seed=3)
    mine = tiny.write_rows(Path("mine.jsonl"), first)
    fit("a", data=mine, max_steps=2)
    fit("same split", data=mine, resume_from_checkpoint="a/checkpoint-2", max_steps=3, train_on_inputs=True)
    fit("b", data=second, resume_from_checkpoint="a/checkpoint-2", max_steps=3)

    branch = partial(fit, "c", resume_from_checkpoint="b/checkpoint-3", max_steps=4)
    grown = first + tiny.make_rows(20, seed=4)[14:]
    for leaking in ({"data": grown, "val_size": 8}, {"data": second, "val_size": None, "eval_data": first[:5]}):
        with pytest.raises(UserError, match=r"trained on mine.jsonl, where \d rows have a held-out prompt"):
            branch(**leaking)
    tiny.write_rows(mine, grown)
    with pytest.raises(UserError, match="mine.jsonl is not as an earlier run of this branch read it"):
        branch(data=mine)
    branch(data=mine, allow_eval_overlap=True)


def test_held_out_rows_are_checked_from_another_folder_and_at_a_later_start(fit, rows, monkeypatch):
    mine = tiny.write_rows(Path("mine.jsonl"), tiny.read_lines(rows))
    fit("a", data=mine, max_steps=2)
    on_other_data = partial(fit, "b", data=tiny.make_rows(8, seed=3), resume_from_checkpoint="a/checkpoint-2")
    on_other_data(val_size=None, eval_steps=None, max_steps=3)
    with pytest.raises(UserError, match="12 rows have a held-out prompt"):
        on_other_data(val_size=None, eval_data=mine, max_steps=4)

    monkeypatch.chdir("b")
    with pytest.raises(UserError, match="rows have a held-out prompt"):
        fit("../c", data="../mine.jsonl", resume_from_checkpoint="../a/checkpoint-2", max_steps=3, seed=1)


def test_a_branch_may_hold_out_fewer_of_a_texts_last_blocks_but_not_more(fit):
    Path("book.txt").write_text(" ".join(map(str, range(200))))
    on_text = partial(fit, data="book.txt", max_seq_length=16)
    on_text("a", val_size=4, max_steps=2)
    branch = partial(on_text, resume_from_checkpoint="a/checkpoint-2", max_steps=3)
    assert logged(branch("fewer", val_size=2), "eval_loss")
    for more in ({"val_size": 5}, {"val_size": 4, "max_seq_length": 32}):
        with pytest.raises(UserError, match="have a held-out prompt"):
            branch("more", **more)


def test_to_name_the_parent_again_never_takes_a_branch_back(tmp_path, recipe):
    parent, branch = tmp_path / "parent", recipe | {"max_steps": 7, "output_dir": tmp_path / "branch"}
    named = branch | {"resume_from_checkpoint": parent / "checkpoint-2"}
    commands = [(recipe | {"max_steps": 2, "output_dir": parent}, None), (named, 3), (branch, 4), (named, 5)]
    output = in_turn(commands).output
    shutil.rmtree(parent)
    output += in_turn([(named, None)]).output
    assert re.findall(r"Resuming from .* after step (\d)", output) == ["2", "3", "4", "5"]


def test_an_unfinished_extension_can_be_shortened_again(tmp_path, recipe):
    out, whole = (recipe | {"output_dir": tmp_path / name} for name in ("out", "whole"))
    lengths = [(2, None), (400, 4), (6, None)]
    in_turn([(out | {"max_steps": steps}, stop) for steps, stop in lengths] + [(whole | {"max_steps": 6}, None)])
    assert_same_run(tmp_path / "out", tmp_path / "whole")


def test_a_branch_that_has_lost_its_checkpoints_goes_back_to_its_parents(fit):
    fit("parent", max_steps=4)
    options = {"max_steps": 6, "learning_rate": 1e-3}
    shutil.copytree(fit("branch", resume_from_checkpoint="parent/checkpoint-4", **options), "wanted")
    for path in ("branch/model.safetensors", "branch/checkpoint-6/model.safetensors"):
        flip_last_byte(Path(path))
    assert_same_weights(fit("branch", **options), "wanted")
    assert len(fit.seen) == 2


def test_a_kept_checkpoint_stays_when_a_later_command_does_not_name_it(fit):
    fit("out", max_steps=3, keep_checkpoints=[1, 7], save_strategy="no")
    fit("out", max_steps=9, save_steps=2)
    assert names(Path("out"), "checkpoint-*") == [f"checkpoint-{step}" for step in (1, 7, 8, 9)]


@pytest.mark.parametrize("stored", ["format-1", "format-2", "format-3"])
def test_a_stored_run_is_branched(tmp_path, monkeypatch, stored):
    monkeypatch.chdir(shutil.copytree(tiny.ROOT / "tests" / "stored", tmp_path / "moved") / stored)
    fit = partial(train.fit, config="recipe.toml", precision="fp32", load_best_model_at_end=False)
    fit(resume_from_checkpoint="run/checkpoint-3", output_dir="branch", max_steps=6)
    fit(output_dir="whole")
    assert "--max_steps was -1 and is now 6" in record(Path("branch"))["parent"]["changes"]
    assert_same_weights("branch", "whole", atol=1e-5)


# The schedule and the seeds


@pytest.mark.parametrize(
    ("steps", "warmup", "given", "decay", "floor"),
    [(20, 3, 6, 6, 0), (15, 0, 0.2, 3, 0), (20, 4, 0.26, 6, 0.1), (10, 6, 8, 8, 0), (9, 2, 0, 0, 0)],
)
def test_warmup_stable_decay_is_trainers(steps, warmup, given, decay, floor):
    from transformers import get_scheduler

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    settings = {"num_decay_steps": decay, "min_lr_ratio": floor}
    [factor] = get_scheduler(WSD, optimizer, warmup, steps, scheduler_specific_kwargs=settings).lr_lambdas
    options = Options(
        learning_rate=0.5, lr_scheduler_type=WSD, warmup_steps=warmup, decay_steps=given, min_lr_ratio=floor
    )
    ours = [train.learning_rate(step, steps, options) for step in range(steps)]
    assert ours == pytest.approx([0.5 * factor(step) for step in range(steps)], abs=1e-12)


def test_the_data_seed_alone_decides_the_split_and_the_order(fit, rows):
    def run(name, **seeds):
        folder = fit(name, data=f"{rows}::1.5", lora_rank=2, **seeds)
        return fit.seen, record(folder)["held_out_fingerprints"], logged(folder)

    *data, losses = run("a", seed=1)
    *same_data, other_losses = run("b", seed=2, data_seed=1)
    *other_data, _ = run("c", seed=1, data_seed=2)
    assert same_data == data and other_losses != losses
    assert other_data[0] != data[0] and other_data[1] != data[1]
    assert max(Counter(number for step in data[0] for number in step).values()) == 2
    assert not run("a", seed=1, data_seed=1)[0], "to give the default is no change"
