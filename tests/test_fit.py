"""`fit`, as a sweep or a notebook calls it."""

import gc
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import losses
import tiny
import train
from support import UserError, ranks

RECIPE = {"batch_size": 4, "max_steps": 2, "lr": 1e-3, "logging_steps": 1, "device": "cpu", "precision": "fp32"}


@pytest.fixture
def fit(tmp_path, monkeypatch, llama, rows):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "find_spec", lambda name: None)  # a plot for each run would double the time
    return partial(train.fit, model=llama, data=rows, **RECIPE)


@pytest.mark.parametrize("more", [{}, {"r": 2}, {"r": 2, "merge": False}], ids=str)
def test_fit_equals_the_command_line_and_returns_its_model(fit, tmp_path, llama, rows, more):
    result = fit(data=tiny.read_lines(rows), output_dir=Path("python"), eval_data=None, report_to=[], **more)
    tiny.train(model=llama, data=rows, output_dir=tmp_path / "shell", **RECIPE, **more)
    weights = [tiny.weights_in(folder, "**/*model.safetensors") for folder in (result.folder, tmp_path / "shell")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert result.folder == Path("python") and result.metrics == tiny.read_lines("python/metrics.jsonl")

    again = fit(output_dir="python", **more)  # it has finished, so it is only read
    wanted = tiny.oracle("python/adapter" if "merge" in more else "python")(torch.tensor([[1, 2, 3]])).logits[0]
    for one in (result, again):
        assert not one.model.training and one.metrics == result.metrics
        torch.testing.assert_close(tiny.logits_of(one.model, [[1, 2, 3]])[0], wanted, atol=1e-4, rtol=0)


def test_rows_may_be_chats_arrays_or_a_generator(fit):
    chat = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "green"}]
    assert fit(data=[chat, chat], eval_data=iter([{"messages": chat}]), max_steps=0).metrics[0]["eval_loss"] > 0
    assert fit(data=({"input_ids": np.arange(n)} for n in (5, 7))).metrics[0]["tokens"] == 12


def test_a_config_gives_options_and_keywords_override_it(fit):
    Path("recipe.toml").write_text("max_steps = 9\nlora_rank = 2")
    result = fit(config="recipe.toml")
    assert result.metrics[-1]["step"] == 2 and (result.folder / "adapter").is_dir()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"learning_rte": 1}, "Did you mean --learning_rate"),
        ({"batch_size": 1.5}, "a whole number"),
        ({"data": "absent.jsonl"}, "absent.jsonl"),
        ({"data": []}, "data is an empty list"),
        ({"data": {"text": ["a", "b"]}}, "a list of rows"),
        ({"data": [{"text": "a"}, 7]}, "data, row 2: a row is a dict"),
        ({"data": [{"text": {1}}]}, "row 1 cannot be written as JSON: it holds a set"),
        ({"data": [{"text": "a"}, {"txt": "b"}]}, "data.jsonl, line 2"),
        ({"lr": 1e30, "max_steps": 5}, "is not finite"),
    ],
    ids=str,
)
def test_a_mistake_raises_and_the_next_run_works(fit, mistake, message):
    before = process_state()
    with pytest.raises(UserError, match=message):
        fit(output_dir="out", **mistake)
    assert process_state() == before
    assert fit(output_dir="out").metrics[-1]["step"] == 2


def process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    threads = {thread.name for thread in threading.enumerate()}
    return handlers, gc.get_freeze_count() > 0, gc.get_threshold(), dict(os.environ), threads


@pytest.mark.parametrize("runs", [4, pytest.param(20, marks=pytest.mark.slow)])
def test_many_runs_leave_nothing_behind(fit, runs):
    fit = partial(fit, cache_dir="a-cache-of-its-own")
    gc.unfreeze()  # so that the runs freeze what exists, and must thaw it
    fit(val_size=2, save_steps=1)  # torch imports some things, and sets some variables, at their first use
    gc.collect()
    before, files, seed = process_state(), len(os.listdir("/proc/self/fd")), torch.get_rng_state()
    tensors = sum(type(thing) in (torch.Tensor, torch.nn.Parameter) for thing in gc.get_objects())
    folders = set()
    for number in range(runs):
        result = fit(data=tiny.make_rows(6, pairs=number % 2, seed=number), val_size=2, save_steps=1, dropout=0.1)
        folders.add(result.folder)
        assert len(os.listdir("/proc/self/fd")) <= files
        assert "a-cache-of-its-own" not in Path("/proc/self/maps").read_text()
    model = weakref.ref(result.model)
    del result
    gc.collect()
    assert len(folders) == runs and model() is None and process_state() == before
    assert sum(type(thing) in (torch.Tensor, torch.nn.Parameter) for thing in gc.get_objects()) <= tensors
    assert torch.equal(torch.get_rng_state(), seed)


def test_fit_works_outside_the_main_thread_and_without_gradients(fit):
    with ThreadPoolExecutor(1) as thread:
        there = thread.submit(fit).result()
    with torch.no_grad():
        here = fit()
    torch.testing.assert_close(tiny.weights_in(there.folder), tiny.weights_in(here.folder), atol=1e-6, rtol=0)


@pytest.fixture
def ctrl_c():
    """A shell starts a job in the background with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_saves_the_step_and_then_reaches_the_caller(fit, monkeypatch, ctrl_c):
    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return losses.sft(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setitem(losses.OBJECTIVES, "sft", losses.Objective(interrupted))
        fit(output_dir="out")
    assert Path("out/checkpoint-1").is_dir()
    torch.testing.assert_close(*(tiny.weights_in(fit(output_dir=name).folder) for name in ("out", "whole")))


def test_ctrl_c_in_the_last_evaluation_lets_the_run_finish_and_then_reaches_the_caller(fit, monkeypatch, ctrl_c):
    def interrupted(*arguments):
        if not torch.is_grad_enabled():
            signal.raise_signal(signal.SIGINT)
        return losses.sft(*arguments)

    monkeypatch.setitem(losses.OBJECTIVES, "sft", losses.Objective(interrupted))
    with pytest.raises(KeyboardInterrupt):
        fit(output_dir="out", val_size=1, eval_strategy="no")
    assert tiny.logged("out", "train_loss") and tiny.weights_in("out")


def test_a_list_of_rows_is_the_same_under_any_encoding(fit):
    rows = [{"prompt": "déjà", "completion": " vu"}]
    results = [fit(data=rows, encoding=encoding) for encoding in ("utf-8", "utf-16", "cp1252")]
    assert len({result.metrics[0]["loss"] for result in results}) == 1


def sweep(model, rows, folder, customize):
    """In each rank. The first mistake is met by all, the second by the first rank alone, the third by the last."""
    common = RECIPE | {"model": model, "data": tiny.read_lines(rows)[:1]}
    last = {"data": "absent.jsonl"} if ranks.rank() == ranks.size() - 1 else {}
    for mistake, message in (({"lr": -1}, "at least 0"), ({"output_dir": rows}, "is a file"), (last, "absent.jsonl")):
        with pytest.raises(UserError, match=message):
            train.fit(**common | {"output_dir": folder / "never"} | mistake)
    for name in ("first", "second"):
        assert train.fit(**common, output_dir=folder / name).metrics[-1]["step"] == 2


def use_as_main(*arguments):
    tiny.MAIN = partial(sweep, *arguments)


def test_on_several_ranks_a_mistake_raises_on_all_and_the_sweep_goes_on(fit, tmp_path, llama, rows):
    tiny.train(ranks=3, before=partial(use_as_main, llama, rows, tmp_path))
    alone = fit(data=tiny.read_lines(rows)[:1])
    assert tiny.logged(tmp_path / "second") == pytest.approx(tiny.logged(alone.folder), abs=1e-5)
