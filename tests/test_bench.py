"""The benchmark's search for the peer's best setting, on made-up timings."""

import importlib
from dataclasses import replace

import pytest

import tiny

SPEEDS = {"plaintune": 120, "1": 50, "2 grouped": 60, "4 grouped": 40, "2 packed": 45, "4 packed": 55}
SPEEDS |= {"2 grouped compiled": 70, "4 packed compiled": 80, "1 checkpointed frugal": 30}


@pytest.fixture
def measure(monkeypatch):
    """Measure on a machine that is twice as fast in each run as in the one before."""
    monkeypatch.syspath_prepend(tiny.ROOT / "bench")
    compare = importlib.import_module("compare")
    workload = replace(compare.WORKLOADS["full"], make_job=lambda setup: {}, at_once=3)
    monkeypatch.setattr(compare, "machine", str)

    def measure(speeds):
        runs = []

        def run(workload, job, names, warm, steps):
            runs.append(names)
            timings = {"tokens": [1] * steps, "shares": {}}
            return {
                name: timings | {"seconds": [1 / speeds[name] / 2 ** len(runs)] * steps, "peak": speeds[name]}
                for name in names
                if name in speeds
            }

        monkeypatch.setattr(compare, "run", run)
        return compare.measure(workload, compare.Setup(None, None, {"precision": "fp32"}, 3), None)

    return measure


def test_the_ratio_is_against_the_fastest_setting_though_the_machine_drifts(measure):
    record = measure(SPEEDS)
    assert record["search"] == pytest.approx({name: SPEEDS[name] / 60 for name in record["search"]})
    assert list(record["final"]) == ["2 grouped", "2 grouped compiled", "4 packed compiled"]
    assert record["best"] == "4 packed compiled" and not record["failed"]
    assert record["final"][record["best"]]["ratios"] == pytest.approx([1.5, 1.5])
    assert record["leanest"] == {"setting": "1 checkpointed frugal", "peak": 30}


def test_a_setting_that_fails_is_named(measure):
    record = measure({name: speed for name, speed in SPEEDS.items() if name not in ("1", "4 packed compiled")})
    assert record["failed"] == ["1", "4 packed compiled"] and record["best"] == "2 grouped compiled"
