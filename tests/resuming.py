"""Ways to interrupt a run, and to compare its folder with that of an unbroken run."""

import signal
import time
from functools import partial

import pytest
import torch

import tiny
from tiny import train, weights_in

CLOCKS = ("elapsed", "second", "runtime", "memory")


def on_call(owner, name, action, when=lambda *arguments: True):
    """Do `action` before each call of a function whose arguments pass `when`."""
    function = getattr(owner, name)

    def patched(*arguments, **settings):
        if when(*arguments):
            action()
        return function(*arguments, **settings)

    setattr(owner, name, patched)


def in_step(number, action):
    """On the last rank only."""
    from support import ranks

    def watch(run, step):
        if step == number and ranks.rank() == ranks.size() - 1:
            action()

    tiny.WATCHERS.append(watch)


def signal_in_step(step, number=signal.SIGTERM, times=1):
    in_step(step, lambda: [signal.raise_signal(number) for _ in range(times)])


def run_each(commands):
    import train as script
    from support import ranks

    def main(customize):
        for options, stop in commands:
            tiny.WATCHERS.clear()
            signal_in_step(stop)
            assert script.main(tiny.flags(options), customize) == (143 if stop else 0)
            ranks.gather(None)

    tiny.MAIN = main


def in_turn(commands, ranks=0):
    """Several runs in one set of processes, which saves their start-up. Each has a step to stop after, or None."""
    return train(ranks=ranks, before=partial(run_each, commands))


def metrics(folder):
    lines = tiny.read_lines(folder / "metrics.jsonl")
    return [{key: value for key, value in line.items() if not any(word in key for word in CLOCKS)} for line in lines]


def assert_same_run(folder, wanted, atol=0):
    torch.testing.assert_close(weights_in(folder), weights_in(wanted), atol=atol, rtol=0)
    assert metrics(folder) == [pytest.approx(line, abs=atol, rel=atol) for line in metrics(wanted)]


def names(folder, pattern="*"):
    return sorted(path.name for path in folder.glob(pattern))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def refusal(options, folder):
    """The message of a run that is refused, and that leaves the folder as it was."""
    before = contents(folder)
    output = train(**options, output_dir=folder, status=2).output
    assert contents(folder) == before and output.count("error: ") == 1
    return output.split("error: ")[1]


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def throw(error):
    raise error


def wait_until(condition, is_alive):
    while not condition():
        assert is_alive()
        time.sleep(0.02)


def fail_in(module, name, step):
    from importlib import import_module

    in_step(step, lambda: on_call(import_module(module), name, partial(throw, RuntimeError("a late failure"))))
