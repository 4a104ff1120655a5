"""Preparing a source in several processes."""

import os
import signal
import subprocess
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from chats import bot, user
from extras.sources import workers
from support import UserError
from support.rows import cache, shapes


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(cache, "BATCH_ROWS", 7)
    monkeypatch.setattr(cache, "SMALL_SOURCE", 1000)


@pytest.fixture
def started(monkeypatch):
    processes = []

    class Watched(subprocess.Popen):
        def __init__(self, *arguments, **settings):
            super().__init__(*arguments, **settings)
            processes.append(self)

    monkeypatch.setattr(subprocess, "Popen", Watched)
    return processes


CHATS = [{"messages": [user(f"{n} fox"), bot(n / 10, id=n), user("And?"), bot("x" * n)]} for n in range(90)]
CHATS[40] = {"messages": "["}


@pytest.mark.parametrize(
    ("content", "name", "options"),
    [
        (CHATS, "a.jsonl", {"chat_template": "chatml", "skip_bad_rows": True, "overlong": "drop"}),
        ("The fox jumps.\n" * 90, "a.txt", {"text_split": "line"}),
    ],
    ids=["chats", "text"],
)
def test_any_number_of_workers_gives_the_same_arrays(bench, started, content, name, options):
    bench.write(content, name)
    alone = bench.prepare(name=name, dataset_num_proc=1, **options)
    assert not started
    shared = bench.prepare(name=name, dataset_num_proc=3, cache_dir=str(bench.folder / "other"), **options)
    assert len(started) == 3 and all(process.poll() is not None for process in started)
    for part in ("tokens", "weights", "sequences", "examples"):
        assert np.array_equal(getattr(alone.arrays, part), getattr(shared.arrays, part))
    assert (alone.notes, alone.dropped, alone.read) == (shared.notes, shared.dropped, 90)


def test_a_bad_row_is_named_and_ends_the_workers(bench, started):
    with pytest.raises(UserError, match="line 41: messages should be valid JSON"):
        bench.prepare(CHATS, chat_template="chatml", dataset_num_proc=2)
    assert started and all(process.poll() is not None for process in started)


def test_a_small_source_and_a_programs_own_shape_start_none(bench, started, monkeypatch):
    bench.prepare(CHATS[:3], chat_template="chatml", dataset_num_proc=2, overlong="drop", skip_bad_rows=True)
    monkeypatch.setitem(shapes.SHAPES, "mine", ("say", "", lambda job: [shapes.join_texts(job, [("a fox", 1.0)])]))
    assert bench.prepare([{"say": 1}] * 900, dataset_num_proc=2).read == 900 and not started


def test_a_workers_error_its_death_and_its_prints(tmp_path, monkeypatch, capfd):
    (tmp_path / "pickle.py").write_text("raise SystemExit('the wrong module')")
    monkeypatch.chdir(tmp_path)
    with closing(workers.Workers(Path.read_text, 1)) as call:
        with pytest.raises(FileNotFoundError):
            call(tmp_path / "absent")
        assert "wrong module" in call(tmp_path / "pickle.py")
        os.kill(call.started[0].pid, signal.SIGKILL)
        with pytest.raises(UserError, match="--dataset_num_proc"):
            call(tmp_path / "pickle.py")
    with closing(workers.Workers(partial(print, flush=True), 1)) as call:
        assert call("said") is None and "said" in capfd.readouterr().err


def test_a_worker_ends_when_the_run_does():
    with closing(workers.Workers(abs, 1)) as call:
        assert call(-2) == 2
        [process] = call.started
        process.stdin.close()  # as the kernel does for a run that is killed
        assert process.wait(timeout=20) == 0
