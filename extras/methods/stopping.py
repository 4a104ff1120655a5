"""Let a stop signal end a run whose reward function hangs.

The function runs in the main thread, since many use `signal.alarm`. A stop signal raises an exception in it, as Ctrl-C
does in any program. Meanwhile a thread watches for what a signal handler cannot see: a signal to another rank, and one
that comes while the main thread is inside C code, such as `os.system`.

The step in hand is given up, and the one before it is saved. SIGKILL is still needed for a loop that catches
`BaseException` for ever, and for C code that never checks for signals.
"""

import multiprocessing
import os
import select
import signal
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType

from run import Interrupted, Run
from support import process, ranks

# A function may catch the exception, or hang again as it cleans up. So this signal keeps raising it.
_AGAIN = signal.SIGVTALRM
_AGAIN_SECONDS = 0.05
_LOOK_SECONDS = 0.2
_RETURNED = 0  # the watcher's pipe carries the numbers of signals, and then this
_EXIT_SECONDS = 3


class _Abandon(BaseException):
    """It is no Exception, so that `except Exception` in a reward lets it pass."""


def is_signalled(run: Run) -> bool:
    """Say whether any rank has caught a stop signal. Every rank must call it."""
    return any(ranks.gather(run.signals))


def call(work: Callable[[], None], run: Run) -> None:
    """Call `work`, and raise `Interrupted` on all ranks if any has a stop signal. Every rank must call it.

    The work is void then even if it has returned: the signal may have ended its subprocesses, and so changed scores.
    """
    if threading.current_thread() is threading.main_thread():
        _call_watched(work, run)
    else:  # Python gives signals to no other thread
        work()
    if is_signalled(run):
        raise Interrupted(f"after step {run.step}")


def _call_watched(work: Callable[[], None], run: Run) -> None:
    began = time.monotonic()
    noting = _our_handlers()
    heard: set[int] = set()  # by the watcher

    def interruptible() -> None:
        if not run.signals:
            work()

    def interrupt(number: int, frame: FrameType | None) -> None:
        if number in noting:
            noting[number](number, frame)
        if any(caller.f_code is interruptible.__code__ for caller, _ in traceback.walk_stack(frame)):
            kill_children(began)
            # This timer counts CPU time. It reaches a loop that holds the GIL, and so keeps the watcher from running.
            signal.setitimer(signal.ITIMER_VIRTUAL, _AGAIN_SECONDS)
            raise _Abandon

    def watch() -> None:
        while True:
            if _RETURNED not in heard and select.select([reader], [], [], _LOOK_SECONDS)[0]:
                heard.update(os.read(reader, 4096))
            has_signal = bool(run.signals or heard & noting.keys())
            returned, signalled = zip(*ranks.gather((_RETURNED in heard, has_signal)))
            if any(signalled):
                kill_children(began)
            if all(returned):
                return
            if any(signalled):
                signal.pthread_kill(main_thread, _AGAIN)
                time.sleep(_AGAIN_SECONDS)

    main_thread = threading.get_ident()
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with ExitStack() as undo:
        undo.callback(os.close, reader)
        undo.callback(os.close, writer)
        for number in (*noting, _AGAIN):
            undo.callback(signal.signal, number, signal.signal(number, interrupt))
        undo.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
        undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))

        watching = undo.enter_context(ThreadPoolExecutor(1)).submit(watch)
        try:
            with suppress(_Abandon):
                interruptible()
        finally:
            os.write(writer, bytes([_RETURNED]))
        watching.result()

    # The watcher's signal may have ended a handler before that could note its own.
    run.signals += sorted(heard.intersection(noting).difference(run.signals))


def kill_children(since: float) -> None:
    """Kill the processes that this one has started since then, and theirs. Only Linux has /proc to list them."""
    children: dict[int, list[int]] = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended
            fields = (path / "stat").read_bytes().rpartition(b")")[2].split()
            parent = int(fields[1])
            started = (int(fields[19]) + 1) / os.sysconf("SC_CLK_TCK")  # since the boot, rounded up
            if time.clock_gettime(time.CLOCK_BOOTTIME) - started <= time.monotonic() - since:
                children.setdefault(parent, []).append(int(path.name))

    descendants = children.get(os.getpid(), [])
    for pid in descendants:  # the list grows meanwhile
        descendants += children.get(pid, [])
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def limit_the_exit(run: Run) -> None:
    """Python's exit waits for all threads and pools. If it comes now, it waits only a few seconds for a reward's."""
    is_exiting = threading.Event()

    def cut_short() -> None:
        if not is_exiting.wait(60):  # the program that called `fit` has gone on
            return
        time.sleep(_EXIT_SECONDS)
        children = multiprocessing.active_children()
        threads = [one for one in threading.enumerate() if not one.daemon and one is not threading.main_thread()]
        for child in children:
            child.kill()
        if children or threads:
            os._exit(run.exit_status)

    threading._register_atexit(is_exiting.set)  # type: ignore[attr-defined]  # `atexit` comes only after that wait
    threading.Thread(target=cut_short, daemon=True).start()


# A forked child inherits the handlers, and would only note the SIGTERM of `Process.terminate`. So it gets the default
# ones back. Until then the signals are blocked, since Python drops those that reach a child before it is set up.


def _our_handlers() -> dict[int, Callable[[int, FrameType | None], None]]:
    handlers = {int(number): signal.getsignal(number) for number in process.STOP_SIGNALS}
    ours = (__name__, process.__name__)
    return {number: one for number, one in handlers.items() if callable(one) and getattr(one, "__module__", "") in ours}


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _our_handlers())


def _reset_in_child() -> None:
    for number in _our_handlers():
        signal.set_wakeup_fd(-1)
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])


os.register_at_fork(
    before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, _our_handlers()),
    after_in_parent=_unblock,
    after_in_child=_reset_in_child,
)
