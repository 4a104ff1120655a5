"""A script changes a run by putting plain functions in its fields."""

import json
import signal
from dataclasses import dataclass

import pytest
import torch

import losses
import tiny
import train
from support import Stop, UserError
from support.command_line import parse
from support.options import Options, encoding, opt, recipe
from support.rows import cache
from tiny import weights_in


@pytest.fixture
def usual(tmp_path, llama, rows):
    options = {"model": llama, "data": rows, "output_dir": tmp_path / "out", "device": "cpu", "precision": "fp32"}
    return options | {"max_steps": 4, "batch_size": 3, "val_size": 2, "eval_steps": 2, "logging_steps": 1}


def values(result, key):
    return {line["step"]: line[key] for line in result.metrics if key in line}


def test_each_seam_is_called_in_its_turn(usual):
    calls = []

    def note(name):
        return lambda run, *_: calls.append((name, run.step, (run.folder / "config.json").exists())) or {}

    def customize(run):
        run.checks.append(lambda run: calls.append(("check", (run.folder / "run.json").exists())))
        run.before_training.append(note("before"))
        run.evaluators.append(note("evaluate"))
        run.between_steps.append(note("between"))
        run.after_evaluation.append(note("evaluated"))
        run.in_checkpoints.append(note("checkpoint"))
        run.after_training.append(note("after"))

    train.fit(customize, **usual, save_steps=3)
    assert calls == [
        ("check", False),
        ("before", 0, False),
        *[(name, 0, False) for name in ("evaluate", "evaluated", "between")],
        ("between", 1, False),
        *[(name, 2, False) for name in ("evaluate", "evaluated", "between")],
        ("checkpoint", 3, False),
        ("between", 3, False),
        ("checkpoint", 4, True),
        *[(name, 4, True) for name in ("evaluate", "evaluated", "between")],
        ("after", 4, True),
    ]


def test_a_loss_and_an_optimizer_of_ones_own_take_the_step_that_autograd_gives(tmp_path, usual, llama):
    [row] = tiny.make_rows(1)

    def doubled(*arguments):
        plain = losses.objective(*arguments)["loss"]
        return {"loss": 2 * plain, "plain": plain}

    def customize(run):
        run.loss = doubled
        run.make_optimizer = lambda parameters, options: torch.optim.SGD(parameters.values(), options.learning_rate)

    one_step = {"data": [row], "val_size": 0, "eval_steps": None, "max_steps": 1, "lr": 0.1, "max_grad_norm": 0}
    result = train.fit(customize, **usual | one_step)

    from transformers import AutoTokenizer

    oracle = tiny.oracle(llama)
    ids = torch.tensor([[*AutoTokenizer.from_pretrained(llama).encode(row["prompt"] + row["completion"]), tiny.EOS]])
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(row["prompt"]), -100)
    loss = oracle(ids, labels=labels).loss
    loss.backward()
    assert values(result, "plain") == pytest.approx({1: loss.item()}, abs=1e-5)
    wanted = {name: parameter.detach() - 0.2 * parameter.grad for name, parameter in oracle.named_parameters()}
    torch.testing.assert_close(weights_in(result.folder), wanted, atol=1e-5, rtol=0)


def ending_after(step):
    return lambda run: run.after_evaluation.append(lambda run, figures: setattr(run, "ends_early", run.step == step))


@pytest.mark.parametrize("picks_the_best", [False, True])
def test_a_run_that_is_ended_early_exports_that_step(usual, picks_the_best):
    result = train.fit(ending_after(2), **usual, save_steps=1, load_best_model_at_end=picks_the_best)
    assert list(values(result, "loss")) == [1, 2] and list(values(result, "eval_loss")) == [0, 2]
    torch.testing.assert_close(weights_in(result.folder), weights_in(result.folder / "checkpoint-2"), atol=0, rtol=0)


def test_a_run_that_is_ended_before_its_first_step_writes_no_model(usual):
    result = train.fit(ending_after(0), **usual)
    assert list(values(result, "eval_loss")) == [0] and not list(result.folder.glob("**/*.safetensors"))


def test_an_evaluator_of_ones_own_picks_the_best_model_and_another_loss_has_no_perplexity(usual):
    def customize(run):
        run.evaluators.append(lambda run: {"eval_mine": -abs(run.step - 2)})
        run.loss = lambda *arguments: {"loss": 2 * losses.objective(*arguments)["loss"]}

    result = train.fit(customize, **usual, load_best_model_at_end=True, metric_for_best_model="mine")
    assert values(result, "best_step") == {4: 2} and not values(result, "perplexity")


class SourceFailed(UserError, Stop):
    pass


def test_a_source_that_fails_loses_no_finished_step(tmp_path, usual):
    def customize(run):
        def steps(run, first, planned=run.steps):
            for number, step in enumerate(planned(run, first)):
                if number == 3:
                    raise SourceFailed("no more")
                yield step

        run.steps = steps

    with pytest.raises(SourceFailed):
        train.fit(customize, **usual)
    assert json.loads((tmp_path / "out" / "checkpoint-3" / "state.json").read_text())["progress"]["step"] == 3
    resumed, whole = train.fit(**usual), train.fit(**usual | {"output_dir": tmp_path / "whole"})
    torch.testing.assert_close(weights_in(resumed.folder), weights_in(whole.folder), atol=0, rtol=0)


@dataclass(frozen=True)
class MyOptions(Options):
    strength: float = opt(1.0, "How hard to push.")


def test_a_scripts_own_option_is_stored_and_must_be_kept_by_a_resume(usual):
    def stop_at_once(run):
        run.before_training.append(lambda run: signal.raise_signal(signal.SIGTERM))

    run = train.tune(parse(tiny.flags(usual | {"strength": 3}), kind=MyOptions), stop_at_once)
    assert (run.exit_status, run.step, run.options.strength) == (143, 1, 3)
    with pytest.raises(UserError, match="--strength was 3.0 and is now 4.0"):
        train.tune(parse(tiny.flags(usual | {"strength": 4}), kind=MyOptions))


@pytest.mark.parametrize("declare", [recipe, encoding])
def test_a_scripts_own_option_does_not_keep_a_large_source_from_being_encoded(usual, monkeypatch, declare):
    @dataclass(frozen=True)
    class Local(Options):  # as with a class of __main__, no worker can import it
        strength: float = declare(1.0, "How hard to push.")

    monkeypatch.setattr(cache, "SMALL_SOURCE", 0)
    monkeypatch.setattr(cache, "BATCH_ROWS", 3)
    more = {"dataset_num_proc": 2, "cache_dir": usual["output_dir"].parent / "cache", "max_steps": 1}
    assert len(train.tune(parse(tiny.flags(usual | more), kind=Local)).dataset) == 12
