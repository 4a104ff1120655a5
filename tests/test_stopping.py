"""A lost terminal, and a stop signal to a run whose reward hangs: the finished steps are saved, and the run ends."""

import json
import os
import pty
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import reward_functions
import tiny
from extras.methods import stopping
from resuming import in_step, signal_in_step, wait_until
from run import Interrupted
from support.process import noting_signals
from tiny import weights_in

FUNCTIONS = reward_functions.__file__


def with_sighup(handler, then):
    signal.signal(signal.SIGHUP, handler)
    then()


def lose_the_terminal_in_step_2():
    ours, terminal = pty.openpty()
    os.dup2(terminal, 1)
    os.dup2(terminal, 2)

    def hang_up():
        os.close(ours)
        signal.raise_signal(signal.SIGHUP)

    in_step(2, hang_up)


def test_a_lost_terminal_saves_the_step(tmp_path, llama, rows):
    before = partial(with_sighup, signal.SIG_DFL, lose_the_terminal_in_step_2)
    options = {"model": llama, "data": rows, "max_steps": 3, "logging_steps": 1, "show": 0}
    tiny.train(**options, output_dir=tmp_path, before=before, status=128 + signal.SIGHUP)
    assert weights_in(tmp_path / "checkpoint-2")


def test_under_nohup_the_run_goes_on(tmp_path, llama, rows):
    before = partial(with_sighup, signal.SIG_IGN, partial(signal_in_step, 1, signal.SIGHUP))
    tiny.train(model=llama, data=rows, max_steps=2, output_dir=tmp_path, before=before)
    assert weights_in(tmp_path)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, llama):
    folder = tmp_path_factory.mktemp("rows")
    data = tiny.write_rows(folder / "rows.jsonl", [{"prompt": f"{n}?", "kind": "plain"} for n in range(4)])
    held_out = tiny.write_rows(folder / "held.jsonl", [{"prompt": f"{n}!", "kind": "held"} for n in range(2)])
    options = {"model": llama, "data": data, "eval_data": held_out, "eval_steps": 2, "objective": "grpo", "lr": 1e-3}
    options |= {"batch_size": 2, "num_generations": 4, "max_completion_length": 2, "max_steps": 3}
    return options | {"reward": f"{FUNCTIONS}:hangs", "device": "cpu", "precision": "fp32"}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, recipe):
    folder = tmp_path_factory.mktemp("unbroken")
    tiny.train(**recipe, output_dir=folder)
    return folder


def test_a_signal_that_only_the_watcher_hears_still_stops_the_run():
    def work():
        pipe = signal.set_wakeup_fd(-1)
        os.write(pipe, bytes([signal.SIGTERM]))  # as when its handler is itself interrupted
        signal.pause()

    with noting_signals() as signals, pytest.raises(Interrupted):
        stopping.call(work, SimpleNamespace(signals=signals, step=1))
    assert signals == [signal.SIGTERM]


def hang(*settings):
    os.setpgid(0, 0)
    os.environ["HANG"] = json.dumps(settings)


def is_running(group):
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, _, its_group = (path / "stat").read_bytes().rpartition(b")")[2].split()[:3]
            if state != b"Z" and int(its_group) == group:
                return True
    return False


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("way", "where", "ranks"),
    [
        ("sleep", "evaluation", 0),
        ("system", "training", 0),
        slow("loop", "training", 2),
        slow("subprocess", "evaluation", 2),
        *[slow(way, "training", 0) for way in ("swallow", "async", "threads", "executor", "pool", "lasting pool")],
    ],
)
def test_a_signal_saves_a_run_whose_reward_hangs(tmp_path, recipe, unbroken, way, where, ranks):
    """Only the first rank gets the signal, and the last one hangs."""
    options = recipe | {"output_dir": tmp_path / "out"}
    mark, log = tmp_path / "mark", tmp_path / "log"
    processes = tiny.start("train", options, log, ranks, partial(hang, way, where, str(mark)))
    try:
        wait_until(mark.exists, processes[0].is_alive)
        processes[0].join(0.3)  # so that it is well inside
        processes[0].terminate()
        for process in processes:
            process.join(100)
        assert {process.exitcode for process in processes} == {128 + signal.SIGTERM}, log.read_text()
        assert not is_running(processes[-1].pid)
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    assert "Stopped and saved after step 2" in log.read_text()
    assert "after step 2" in tiny.train(**options).output
    torch.testing.assert_close(weights_in(tmp_path / "out"), weights_in(unbroken), atol=1e-5 if ranks else 0, rtol=0)
    assert tiny.logged(tmp_path / "out", "eval_reward") == tiny.logged(unbroken, "eval_reward")


def test_a_reward_can_terminate_its_forked_children(tmp_path, recipe):
    tiny.train(**recipe | {"reward": f"{FUNCTIONS}:with_a_time_limit", "max_steps": 1}, output_dir=tmp_path)
