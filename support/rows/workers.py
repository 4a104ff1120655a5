"""One function, called in other processes. Rendering chats is Python, and so takes only one core in each.

They are not made by `multiprocessing`. To fork is unsafe where torch or the tokenizer has threads, and to spawn would
run the user's script again in each. A worker is a plain `python` that reads arguments from a pipe and writes results to
another, so it ends by itself when the run does, however that ends.
"""

import gc
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, BinaryIO

from support import UserError

_MOST = 16  # by default. The process that reads and writes the rows cannot feed many more
_START = "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); pickle.load(sys.stdin.buffer)()"
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "RAYON_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


def default_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST)


class Workers:
    """Call it as you would `function`, from up to `count` threads. Close it when they are done."""

    def __init__(self, function: Callable[[Any], Any], count: int) -> None:
        self.greeting = b"".join(map(pickle.dumps, (sys.path, _serve, function)))
        self.started: list[subprocess.Popen] = []
        self.idle: SimpleQueue[subprocess.Popen | None] = SimpleQueue()
        for _ in range(count):
            self.idle.put(None)  # each is started when it is first needed

    def __call__(self, argument: Any) -> Any:
        worker = self.idle.get()
        request = pickle.dumps(argument)
        try:
            if worker is None:
                worker = self._start()
                request = self.greeting + request
            assert worker.stdin and worker.stdout
            worker.stdin.write(request)
            worker.stdin.flush()
            result, error = pickle.load(worker.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            advice = "If memory ran out, lower --dataset_num_proc; 1 starts no process."
            raise UserError(f"A process that prepares the data has ended, or could not start. {advice}") from None
        finally:
            self.idle.put(worker)
        if error:
            raise error
        return result

    def _start(self) -> subprocess.Popen:
        # With -P a user's own pickle.py is not imported. In a session of its own, Ctrl-C reaches only the run.
        worker = subprocess.Popen(
            [sys.executable, "-P", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _ONE_THREAD,
            start_new_session=True,
        )
        self.started.append(worker)
        return worker

    def close(self) -> None:
        for worker in self.started:
            with suppress(BrokenPipeError), worker:
                worker.kill()


def _serve() -> None:
    # The pipe is kept for results. Whatever the function prints goes where errors do.
    results: BinaryIO = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    gc.set_threshold(100_000)  # a batch makes many objects, and few cycles

    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # the run has ended
        function = pickle.load(sys.stdin.buffer)
        while True:
            argument = pickle.load(sys.stdin.buffer)
            answer: tuple[Any, Exception | None]
            try:
                answer = function(argument), None
            except Exception as error:
                error.add_note(f"In a worker; --dataset_num_proc 1 uses none:\n{traceback.format_exc()}")
                answer = None, error
            pickle.dump(answer, results)
            results.flush()
    os._exit(0)  # there may be results that can no longer be flushed
