"""Timing on a shared machine, whose speed drifts: the contenders take turns, a step each.

Each has a process of its own, so its start-up time and its peak memory are its own. A *round* is one step of each. A
ratio is taken within a round, where both sides met much the same machine, and its spread over the rounds is shown.
A job's first `warm` steps are not timed, and neither is compiling, which a new shape may bring in a later step.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median
from typing import Any

Job = dict[str, Any]


class Clock:
    """In a contender's process."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.seconds: list[float] = []  # of each step
        self.start = 0.0  # from the launch to the first step
        self.began: float | None = None
        self.profiler: Any = None
        self.shares: dict[str, float] = {}  # of the last step, if the job is profiled

    def begin(self) -> None:
        """Wait for this contender's turn."""
        self.start = self.start or time.time() - self.job["launched"]
        is_timed = len(self.seconds) >= self.job["warm"]
        if is_timed and "pipes" in self.job:
            orders, reports = self.job["pipes"]
            os.write(reports, b".")
            os.read(orders, 1)
        if is_timed and self.job.get("profiled"):
            from torch.profiler import profile

            self.profiler = profile()
            self.profiler.start()
        self.began = _now()

    def end(self) -> None:
        if self.began is not None:
            self.seconds.append(_now() - self.began)
        self.began = None
        if self.profiler:
            self.profiler.stop()
            self.shares = _shares(self.profiler, self.seconds[-1])
            self.profiler = None


def _now() -> float:
    """Read a clock that stands still while torch compiles."""
    from torch._dynamo.utils import calculate_time_spent

    return time.perf_counter() - calculate_time_spent()["total_wall_time"]


def _shares(profiler: Any, seconds: float) -> dict[str, float]:
    """Return the share of a step that matmuls took, and attention. Neither kind of operator calls the other."""
    matmuls = ("::mm", "::addmm", "::addmm_", "::bmm", "::baddbmm", "::_linear_pointwise")
    nanoseconds: Counter[str] = Counter()
    for event in profiler.profiler.kineto_results.events():
        if event.name().endswith(matmuls):
            nanoseconds["matmuls"] += event.duration_ns()
        elif "flash_attention_for_cpu" in event.name():
            nanoseconds["attention"] += event.duration_ns()
    return {kind: nanoseconds[kind] / 1e9 / seconds for kind in ("matmuls", "attention")}


class _Contender:
    def __init__(self, script: str, role: str, job: Job, folder: str, takes_turns: bool) -> None:
        self.path = Path(folder, "job.json")
        self.takes_turns = takes_turns
        self.is_waiting = False
        job = job | {"folder": folder, "launched": time.time()}
        if takes_turns:
            orders, self.orders = os.pipe()
            self.reports, reports = os.pipe()
            job["pipes"] = [orders, reports]
        self.path.write_text(json.dumps(job))

        launcher = [sys.executable]
        if role in ("ours", "peer") and job.get("ranks", 1) > 1:
            launcher += ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={job['ranks']}"]
        command = [*launcher, script, "--role", role, str(self.path)]
        self.process = subprocess.Popen(command, stdout=sys.stderr, pass_fds=job.get("pipes", ()))
        for pipe in job.get("pipes", ()):
            os.close(pipe)

    def wait(self) -> None:
        """Wait until it asks for a turn, or has ended."""
        if self.takes_turns:
            self.is_waiting = bool(os.read(self.reports, 1))
        else:
            self.process.wait()

    def take_a_turn(self) -> None:
        with suppress(BrokenPipeError):  # it was killed while it waited
            os.write(self.orders, b".")
        self.wait()

    def result(self) -> Job | None:
        return None if self.process.wait() else json.loads(self.path.read_text())


def run(script: str, contenders: dict[str, tuple[str, Job]], take_turns: bool) -> dict[str, Job]:
    """For each title, the result of its role and job, unless that failed. Without turns they run one after another."""
    with ExitStack() as stack:
        started = {}
        warming = []
        for title, (role, job) in contenders.items():
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            started[title] = _Contender(script, role, job, folder, take_turns)
            stack.callback(started[title].process.kill)
            if take_turns and job.get("warms_in_company"):  # compiling takes minutes, and mostly one core
                warming.append(started[title])
            else:
                for one in [*warming, started[title]]:
                    one.wait()
                warming = []
        for one in warming:
            one.wait()

        order = list(started.values())
        while any(one.is_waiting for one in order):
            for one in order:
                if one.is_waiting:
                    one.take_a_turn()
            order.reverse()  # so that none always follows the same one
        results = {title: one.result() for title, one in started.items()}

    for title in [title for title in results if results[title] is None]:
        print(f"{title} failed, and the rest goes on", file=sys.stderr)
    return {title: result for title, result in results.items() if result is not None}


def serve(roles: dict[str, Callable[[Job], Job]]) -> None:
    """If this process is a contender, play its role and exit."""
    if sys.argv[1:2] == ["--role"]:
        path = Path(sys.argv[3])
        result = roles[sys.argv[2]](json.loads(path.read_text()))
        if os.environ.get("RANK", "0") == "0":
            path.write_text(json.dumps(result))
        sys.exit(0)


def speeds(result: Job, warm: int) -> list[float]:
    """Return the tokens a second of each timed step."""
    return [tokens / seconds for tokens, seconds in zip(result["tokens"], result["seconds"])][warm:]


def ratios(ours: Job, theirs: Job, warm: int) -> list[float]:
    return [mine / other for mine, other in zip(speeds(ours, warm), speeds(theirs, warm))]


def spread(ratios: list[float]) -> str:
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
