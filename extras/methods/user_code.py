"""The user's own rewards, episodes and tools: loading them, the threads that they run in, and naming their errors."""

import asyncio
import ctypes
import importlib
import importlib.util
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from types import ModuleType
from typing import Any

from extras.methods import fingerprints
from support import Stop, UserError, first_line

_ROOT = Path(__file__).parents[2]
_NOT_THE_USERS = ("<", f"{sys.base_prefix}/lib", f"{_ROOT}/extras/", f"{_ROOT}/support/")


class CodeError(UserError, Stop):
    """A reward function or an episode has failed. The steps before it are worth keeping."""


class Given(str):
    """A function or a class from Python. Among the options, and in run.json, it is its name."""

    function: Callable[..., Any]

    def __new__(cls, function: Callable[..., Any]) -> "Given":
        named = getattr(function, "func", function)  # that of a functools.partial
        self = super().__new__(cls, getattr(named, "__name__", type(named).__name__))
        self.function = function
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def name_of(given: str) -> str:
    return given.rpartition(":")[2]


class Loader:
    """It imports each file once, so a tool and a reward may share its variables, and it takes their fingerprints."""

    def __init__(self) -> None:
        self.fingerprints: dict[str, str] = {}  # of all that was loaded, as it was then
        self.modules: dict[str, ModuleType] = {}
        self.given: dict[str, Callable[..., Any]] = {}  # to `fit`, by their titles

    def load(self, given: str, option: str, title: str, takes: str = "FILE.py:FUNCTION") -> Callable[..., Any]:
        """`title` is what a message calls it, such as "the reward f". `takes` says what the option takes."""
        if isinstance(given, Given):
            self.given[title] = given.function
            self.fingerprints |= fingerprints.of_function(title, given.function)
            return given.function

        source, _, name = given.rpartition(":")
        if not source or not name.isidentifier():
            raise UserError(f"--{option} takes {takes}, not '{given}'.")
        if source not in self.modules:
            self.modules[source] = _module(source, option)
        module = self.modules[source]
        function = getattr(module, name, None)
        if not callable(function):
            own = [key for key, one in vars(module).items() if getattr(one, "__module__", "") == module.__name__]
            raise UserError(f"--{option}: {source} has no function {name}. It defines: {', '.join(own) or 'none'}.")
        self.fingerprints |= fingerprints.of_module(title, module)
        return function

    def excuse_changes(self) -> None:
        """Call it after a run."""
        for title, function in self.given.items():
            fingerprints.excuse_changes(title, function, self.fingerprints)


def _module(source: str, option: str) -> ModuleType:
    """Import a file, or else an installed module, such as trl.rewards."""
    path = Path(source).expanduser()
    is_file = source.endswith(".py") or "/" in source
    if is_file and not (path.is_file() and path.suffix == ".py"):
        raise UserError(f"--{option}: there is no Python file {source}.")
    try:
        if not is_file:
            return importlib.import_module(source)

        # The file may import its neighbours. They come last, so that one named data.py hides nothing of ours.
        if str(path.parent.resolve()) not in sys.path:
            sys.path.append(str(path.parent.resolve()))
        spec: Any = importlib.util.spec_from_file_location(f"_reward_{path.stem}", path)
        module = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = module  # dataclasses and pickle look a class's module up by its name
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # a cached .pyc could miss a quick edit
        return module
    except (Exception, SystemExit) as error:
        raise UserError(f"--{option}: {source} cannot be loaded: {described(error)}") from error


def described(error: BaseException) -> str:
    """Describe an error, with the line of the user's code that it came from, since no traceback is printed."""
    text = type(error).__name__
    if str(error):
        text += f": {first_line(error)}"
    theirs = [one for one in traceback.extract_tb(error.__traceback__) if not one.filename.startswith(_NOT_THE_USERS)]
    if theirs:
        last = [frame for frame in theirs if frame.filename == theirs[0].filename][-1]
        text += f" ({last.filename}, line {last.lineno})"
    return text


# Threads


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """Return the one loop of all calls, since a function's client or lock belongs to the loop that first used it."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_ThreadForEachCall())

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # a task that raises one of these also ends `run_forever`
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop


os.register_at_fork(after_in_child=event_loop.cache_clear)  # a child has none of its parent's threads


class _ThreadForEachCall(ThreadPoolExecutor):
    """For `asyncio.to_thread`. In a pool, slow calls would hold up the others, and one that hangs, Python's exit."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        return Worker().submit(partial(function, *arguments, **keywords))


class Worker:
    """A thread that runs plain functions one after another, for as long as anything refers to this."""

    def __init__(self) -> None:
        self.jobs: SimpleQueue[Any] = SimpleQueue()
        self.thread = threading.Thread(target=_work, args=[self.jobs], daemon=True)
        self.thread.start()
        weakref.finalize(self, self.jobs.put, None)

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        job, future = job_for(function)
        self.jobs.put(job)
        return future

    def interrupt(self) -> None:
        """Raise SystemExit in its function. An endless loop would else compete for the GIL for the rest of the run.

        Processes that the function has started are not killed.
        """
        thread = ctypes.c_ulong(self.thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))


def _work(jobs: SimpleQueue[Any]) -> None:
    for job in iter(jobs.get, None):
        job()
        del job


def job_for(function: Callable[[], Any]) -> tuple[Callable[[], None], Future[Any]]:
    """Return a job that any thread may run, and the future that then gets the function's result."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def job() -> None:
        try:
            future.set_result(function())
        except StopIteration as error:  # an asyncio future cannot hold one
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    return job, future
