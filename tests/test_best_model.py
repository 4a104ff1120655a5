"""--load_best_model_at_end and early stopping, against a plain run that keeps every checkpoint."""

import math
import shutil
from functools import partial

import pytest
import torch

import tiny
from resuming import assert_same_run, fail_in, flip_last_byte, in_step, in_turn, names
from tiny import logged, train, weights_in

STEPS = 10
BEST = {"load_best_model_at_end": True}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, llama):
    """Three rows are soon learned by heart, so the held-out loss falls and then rises."""
    folder = tmp_path_factory.mktemp("rows")
    data = tiny.write_rows(folder / "few.jsonl", tiny.make_rows(3))
    held_out = tiny.write_rows(folder / "other.jsonl", tiny.make_rows(3, seed=1))
    options = {"model": llama, "data": data, "eval_data": held_out, "max_steps": STEPS, "eval_steps": 1}
    options |= {"lr_scheduler_type": "constant", "learning_rate": 4e-2, "adam_epsilon": 1e-4, "logging_steps": 1}
    return options | {"device": "cpu", "precision": "fp32"}


@pytest.fixture(scope="module")
def plain(tmp_path_factory, recipe):
    folder = tmp_path_factory.mktemp("plain")
    train(**recipe, output_dir=folder, save_steps=1, save_total_limit=0)
    return folder


def best_step(folder, key="eval_loss", pick=min):
    scores = logged(folder, key)[1:]
    return 1 + scores.index(pick(scores))


def assert_exports(folder, plain, step, atol=0):
    torch.testing.assert_close(weights_in(folder), weights_in(plain / f"checkpoint-{step}"), atol=atol, rtol=0)


@pytest.mark.parametrize(("ranks", "atol"), [(0, 0), (2, 1e-4), pytest.param(3, 1e-4, marks=pytest.mark.slow)])
def test_the_export_is_the_best_evaluations_whatever_is_saved(tmp_path, recipe, plain, ranks, atol):
    step = best_step(plain)
    assert 1 < step < STEPS - 2
    output = train(**recipe, **BEST, output_dir=tmp_path, save_strategy="no", ranks=ranks).output
    assert_exports(tmp_path, plain, step, atol)
    assert logged(tmp_path, "best_step") == [step] and names(tmp_path, "best-*") == [f"best-{step}"]
    assert "No evaluation beat" not in output


@pytest.mark.parametrize(
    ("options", "key"),
    [({"metric_for_best_model": "accuracy"}, "eval_accuracy"), ({"greater_is_better": True}, "eval_loss")],
)
def test_another_figure_or_direction(tmp_path, recipe, plain, options, key):
    train(**recipe, **BEST, **options, output_dir=tmp_path)
    assert_exports(tmp_path, plain, best_step(plain, key, max))


def test_early_stopping_alone_exports_the_step_that_it_stops_at(tmp_path, recipe, plain):
    last = best_step(plain) + 2
    output = train(**recipe, early_stopping_patience=2, output_dir=tmp_path).output
    assert f"Stopped early, after step {last}" in output and len(logged(tmp_path)) == last
    assert_exports(tmp_path, plain, last)
    assert "has finished already" in train(**recipe, early_stopping_patience=2, output_dir=tmp_path).output


@pytest.mark.parametrize("more", [{}, {"lora_rank": 8, "learning_rate": 0.1}], ids=["full", "lora"])
def test_both_survive_a_stop_at_every_step(tmp_path, recipe, more):
    options = recipe | BEST | more | {"early_stopping_patience": 2, "save_total_limit": 1, "max_steps": 30}
    train(**options, output_dir=tmp_path / "whole")
    [best], last = logged(tmp_path / "whole", "best_step"), len(logged(tmp_path / "whole"))
    assert best + 2 == last < 30
    in_turn([(options | {"output_dir": tmp_path / "out"}, stop) for stop in [*range(1, last + 1), None]])
    assert_same_run(tmp_path / "out", tmp_path / "whole")

    # A checkpoint knows its best by itself, even in another folder.
    train(**options, output_dir=tmp_path / "new", resume_from_checkpoint=tmp_path / "out" / f"checkpoint-{last}")
    torch.testing.assert_close(weights_in(tmp_path / "new"), weights_in(tmp_path / "whole"), atol=0, rtol=0)


def test_the_starting_model_is_never_the_best_and_the_run_says_so(tmp_path, recipe, llama):
    output = train(**recipe | BEST | {"learning_rate": 1, "max_steps": 2}, output_dir=tmp_path).output
    start, *later = logged(tmp_path, "eval_loss")
    assert start < min(later) and "No evaluation beat the starting model" in output
    assert logged(tmp_path, "best_step") == [best_step(tmp_path)]
    assert not torch.equal(weights_in(tmp_path)["model.norm.weight"], weights_in(llama)["model.norm.weight"])


def test_mistakes_are_found_before_the_first_step(tmp_path, recipe, rows):
    def refusal(options):
        output = train(**options | BEST, output_dir=tmp_path, status=2).output
        assert "step 1/" not in output
        return output

    assert "Give --eval_data or --val_size" in refusal({"model": recipe["model"], "data": rows})
    assert "must be steps or epoch" in refusal(recipe | {"eval_strategy": "no"})
    assert "takes one of eval_loss" in refusal(recipe | {"metric_for_best_model": "bleu"})
    in_turn([(recipe | BEST | {"output_dir": tmp_path}, 2)])
    other = tiny.write_rows(tmp_path.parent / "other.jsonl", [{"prompt": "Another?", "completion": " yes"}])
    assert "the evaluation data differs" in refusal(recipe | {"eval_data": other})
    assert "--eval_steps was 1.0 and is now 3.0" in refusal(recipe | {"eval_steps": 3})
    assert "--eval_strategy was steps" in refusal(recipe | {"eval_strategy": "epoch"})
    assert "it has no state.json" in refusal(recipe | {"resume_from_checkpoint": next(tmp_path.glob("best-*"))})


@pytest.mark.parametrize("ranks", [0, 2])
def test_a_mistyped_metric_overwrites_nothing(tmp_path, recipe, plain, ranks):
    folder = shutil.copytree(plain, tmp_path / "out")
    options = recipe | BEST | {"metric_for_best_model": "reward_accuracy", "overwrite_output_dir": True}
    output = train(**options, output_dir=folder, ranks=ranks, status=2).output
    assert "takes one of eval_loss, eval_accuracy, perplexity in this run" in output
    assert names(folder, "*") == names(plain, "*")
    assert_exports(folder, plain, STEPS)


def test_a_run_with_one_evaluation_to_choose_from_says_so(tmp_path, recipe):
    output = train(**recipe | BEST | {"max_steps": 2, "eval_steps": 500}, output_dir=tmp_path).output
    assert "Only the last step will be evaluated" in output


def take_the_best_away_in_step(step, folder, out):
    in_step(step, lambda: shutil.move(next(out.glob("best-*")), folder))


def test_the_best_folder_may_be_edited_or_taken_away(tmp_path, recipe, plain):
    out = tmp_path / "out"
    options = recipe | BEST | {"output_dir": out, "save_steps": 1}
    in_turn([(options, STEPS - 2)])
    next(out.glob("best-*/generation_config.json")).write_text("{}")
    output = train(**options, before=partial(take_the_best_away_in_step, STEPS, tmp_path / "mine", out)).output
    assert "warning" not in output and f"after step {STEPS - 2}" in output
    assert_exports(out, plain, best_step(plain))


def test_damaged_best_weights_are_trained_again(tmp_path, recipe, plain):
    options = recipe | BEST | {"output_dir": tmp_path, "save_steps": 1}
    in_turn([(options, STEPS - 2)])
    flip_last_byte(next(tmp_path.glob("best-*/model.safetensors")))
    assert "is damaged (best/model.safetensors" in train(**options).output
    assert_exports(tmp_path, plain, best_step(plain))


def test_no_other_weights_pass_for_best_ones_that_are_gone(tmp_path, recipe, plain):
    out = tmp_path / "out"
    options = recipe | BEST | {"output_dir": out}
    hook = partial(take_the_best_away_in_step, STEPS, tmp_path / "mine", out)
    assert "The best weights have been removed" in train(**options, before=hook, status=2).output
    assert not (out / "config.json").exists()
    (tmp_path / "mine").rename(out / f"best-{best_step(plain)}")
    assert f"after step {STEPS}" in train(**options).output
    assert_exports(out, plain, best_step(plain))


def score_as(scores):
    def evaluate(run):
        return {"eval_loss": scores[run.step]}

    tiny.CUSTOMIZERS.append(lambda run: setattr(run, "evaluators", [evaluate]))


def test_a_start_that_is_not_finite_uses_no_patience(tmp_path, recipe):
    scores = [math.inf, 2.0, 1.0, 3.0, 0.0]
    train(**recipe, early_stopping_patience=1, output_dir=tmp_path, before=partial(score_as, scores))
    assert logged(tmp_path, "eval_loss") == [None, 2.0, 1.0, 3.0] and logged(tmp_path, "best_step") == [2]


@pytest.mark.parametrize("are_due_anyway", [False, True])
def test_an_early_stop_is_exported_before_the_last_samples(tmp_path, recipe, plain, are_due_anyway):
    (tmp_path / "prompts.txt").write_text("red")
    options = recipe | {"early_stopping_patience": 1, "prompt_file": tmp_path / "prompts.txt", "prompt_tokens": 1}
    options["prompt_every"] = best_step(plain) + 1 if are_due_anyway else 0
    result = train(
        **options,
        output_dir=tmp_path / "out",
        before=partial(fail_in, "extras.sampling.samples", "shared_out", 1),
        status=None,
    )
    assert "a late failure" in result.output
    assert_exports(tmp_path / "out", plain, len(logged(tmp_path / "out")))
