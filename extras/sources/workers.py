"""Encode a large source on all cores. Rendering chats is Python, and so takes only one core in each process.

No worker is made by `multiprocessing`. To fork is unsafe where torch or the tokenizer has threads, and to spawn would
run the user's script again. A worker is a plain `python` that reads arguments from a pipe and writes results to
another, so it ends by itself when the run does, however that ends. Each takes about 100 MiB.
"""

import gc
import os
import pickle
import subprocess
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from queue import SimpleQueue
from typing import Any, BinaryIO

from support import UserError
from support.rows import cache, shapes
from support.rows.encoding import Result, Results
from support.rows.readers import Row
from support.rows.shapes import Shape

_MOST = 16  # by default. The process that reads and writes the rows cannot feed many more
_START = "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); pickle.load(sys.stdin.buffer)()"
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "RAYON_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


def encode_all(
    encode: Callable[[list[Row]], list[Result]], batches: Iterator[list[Row]], shape: Shape, processes: int | None
) -> Results:
    """Yield each row with its result, in order, with only a few batches in memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    processes = processes or min(cores or 1, _MOST)
    threads = max(processes, 2)  # even in one process, a batch is rendered while another is in the tokenizer

    # A worker reads shapes.py anew, and so would lack a shape that a program has added to SHAPES as it ran.
    is_ours = shapes.SHAPES[shape.name] == shapes.AS_WRITTEN.get(shape.name)
    pending: deque[tuple[list[Row], Future[list[Result]]]] = deque()
    with ExitStack() as stack:
        pool = ThreadPoolExecutor(threads)
        stack.callback(pool.shutdown, cancel_futures=True)
        if processes > 1 and is_ours:
            encode = stack.enter_context(closing(Workers(encode, processes)))

        for batch in batches:
            pending.append((batch, pool.submit(encode, batch)))
            is_huge = sum(row.size for row in batch) >= 2 * cache.BATCH_SIZE  # two such are never in memory at once
            while len(pending) > (0 if is_huge else 2 * threads):
                oldest, future = pending.popleft()
                yield from zip(oldest, future.result())
        for batch, future in pending:
            yield from zip(batch, future.result())


class Workers:
    """Runs `function` in other processes. Call it from up to `count` threads, and close it when they are done."""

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
