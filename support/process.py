"""What a run changes in its process, and puts back: signal handlers, the collector and malloc."""

import ctypes
import gc
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import torch

KILLED_BY = 128  # a shell's exit status is this plus the signal's number
STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGINT)

# The numbers of glibc's malloc settings.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"  # torch reads this variable


@contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Yield a list, to which each signal to stop is only added. A second Ctrl-C stops at once."""
    caught: list[int] = []
    terminals = [stream for stream in (1, 2) if os.isatty(stream)]

    def note(number: int, frame: FrameType | None) -> None:
        is_second_ctrl_c = number == signal.SIGINT and number in caught
        if is_second_ctrl_c and not torch.distributed.is_initialized():  # torchrun repeats signals by itself
            raise KeyboardInterrupt
        caught.append(number)
        for stream in terminals:
            if not os.isatty(stream):  # it has hung up, and every write to it would fail
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)

    before = {}
    if threading.current_thread() is threading.main_thread():  # Python gives signals to no other
        ignored = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else []  # by nohup
        before = {number: signal.signal(number, note) for number in STOP_SIGNALS if number not in ignored}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def short_collections() -> Iterator[None]:
    """Hide the objects that exist by now from the garbage collector, since they live for the whole run."""
    if gc.get_freeze_count():  # the program has frozen things for reasons of its own
        yield
        return

    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _malloc(function: str, *arguments: int) -> None:
    """Call one of glibc's functions for its heap. Other C libraries do not have them."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, function):
        getattr(libc, function)(*arguments)


def keep_freed_memory() -> None:
    """Do for a CPU what torch's allocator does for a GPU. Else each step takes its activations' page faults anew."""
    os.environ.setdefault(_HUGE_PAGES, "1")
    _malloc("mallopt", _M_TRIM_THRESHOLD, -1)  # never shrink the heap
    _malloc("mallopt", _M_MMAP_MAX, 0)  # large blocks come from the heap too


def return_freed_memory() -> None:
    """Give the system the holes in the heap. They add up where large temporaries come between tensors that stay."""
    _malloc("malloc_trim", 0)


@contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    # Under FSDP the kept heap would fragment, far past the memory estimate.
    if device.type == "cuda" or torch.distributed.is_initialized():
        yield
        return

    was_set = _HUGE_PAGES in os.environ
    keep_freed_memory()
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(_HUGE_PAGES, None)
        # malloc's settings cannot be read. These are where glibc's own end up, in a process that has large arrays.
        _malloc("mallopt", _M_MMAP_MAX, 65536)
        _malloc("mallopt", _M_MMAP_THRESHOLD, 32 * 2**20)
        _malloc("mallopt", _M_TRIM_THRESHOLD, 64 * 2**20)
        return_freed_memory()
