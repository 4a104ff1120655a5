"""Rewards as people write them for TRL."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path


def by_ids(completion_ids, **kwargs):
    return [float(sum(ids) % 7) for ids in completion_ids]


def uneven(prompts, completion_ids, kind, trainer_state, **kwargs):
    """Some groups have equal scores, and some replies have none. It notes what it was given."""
    if "REPLIES" in os.environ:
        lines = [[trainer_state.global_step, prompt, ids] for prompt, ids in zip(prompts, completion_ids)]
        with open(os.environ["REPLIES"], "a") as file:
            file.write("".join(json.dumps(line) + "\n" for line in lines))
    scores = [None if sum(ids) % 5 == 0 else float(sum(ids) % 7) for ids in completion_ids]
    return [0.5 if one == "flat" else score for one, score in zip(kind, scores)]


async def slow_length(completions, kind, log_metric, log_extra, **kwargs):
    await asyncio.sleep(0.001)
    log_metric("asked", 3)
    log_metric("loss", 4)
    log_extra("letters", [len(text) for text in completions])
    return [len(text) / 4 if one == "plain" else float("nan") for text, one in zip(completions, kind)]


def fragile(completion_ids, kind, trainer_state, **kwargs):
    fault = os.environ.get("FAULT") if trainer_state.global_step >= 2 and "odd" in kind else None
    if fault == "raises":
        raise KeyError("boom")
    if fault == "exits":
        sys.exit(1)
    scores = by_ids(completion_ids)
    return {None: scores, "short": scores[1:], "nothing": None, "text": ["1"] * len(scores)}[fault]


def only_at_first(completion_ids, trainer_state, **kwargs):
    return by_ids(completion_ids) if trainer_state.global_step == 0 else [1.0] * len(completion_ids)


STEPS_SEEN = set()


def signals_once(completions, trainer_state):
    """At the second evaluation, unless the run has resumed there."""
    STEPS_SEEN.add(trainer_state.global_step)
    if sorted(STEPS_SEEN) == [0, 1]:
        os.kill(os.getpid(), signal.SIGTERM)
    return [0] * len(completions)


def never(completions):
    return [None] * len(completions)


def constant(completions):
    return [1.0] * len(completions)


# Rewards that hang. The variable HANG names the way, and the file that says that it has begun.


def _spin():
    while True:
        pass


def _swallow():
    for _ in range(5):
        with suppress(BaseException):
            re.fullmatch("(a+)+b", "a" * 99)  # it holds the GIL


def _in_a_pool(kind):
    with kind() as pool:
        list(pool.map(time.sleep, [999] * 3))


def _in_a_lasting_pool():
    POOLS.append(get_context("fork").Pool(1))
    time.sleep(0.05)
    POOLS[0].map(time.sleep, [999] * 3)


POOLS = []
WAYS = {
    "sleep": lambda: time.sleep(999),
    "loop": _spin,
    "swallow": _swallow,
    "subprocess": lambda: subprocess.run("sleep 999; true", shell=True, check=False),
    "system": lambda: os.system("sleep 999"),
    "threads": lambda: ThreadPoolExecutor(1).submit(time.sleep, 999).result(),
    "executor": lambda: _in_a_pool(lambda: ProcessPoolExecutor(1, get_context("fork"))),
    "pool": lambda: _in_a_pool(lambda: get_context("fork").Pool(2)),
    "lasting pool": _in_a_lasting_pool,
    "async": lambda: asyncio.sleep(999),
}


def hangs(completion_ids, trainer_state, kind):
    """On the last rank, after two steps: in the third, or in an evaluation, whose rows are of the kind "held"."""
    way, where, mark = json.loads(os.environ.get("HANG", "[0, 0, 0]"))
    is_last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    if way and is_last and trainer_state.global_step == 2 and (where == "evaluation") == ("held" in kind):
        Path(mark).touch()
        return WAYS[way]() or [0] * len(completion_ids)
    return by_ids(completion_ids)


def with_a_time_limit(completion_ids):
    """It ends its children as a code sandbox does, and has an alarm, which only the main thread can set."""
    signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, print))
    for _ in range(5):
        child = get_context("fork").Process(target=time.sleep, args=[20], daemon=True)
        child.start()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
    return by_ids(completion_ids)
