"""Rewards as people write them for TRL."""

import asyncio
import json
import os
import signal
import sys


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
