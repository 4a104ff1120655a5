"""The processes of a job: joining them, agreeing among them, and ending all of them with one message."""

import contextlib
import errno
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from support import UserError

T = TypeVar("T")
OUT_OF_MEMORY = """Out of memory. Lower --micro_batch_tokens or --max_seq_length, or use --gradient_checkpointing, \
--lora_rank or more ranks. Checkpoints are untouched, and the same command with new memory options resumes."""
DISK_FULL = "Earlier checkpoints are whole. Free some space or lower --save_total_limit, and run the command again."
patient = None  # the group for `gather`, which may wait for hours while one rank prepares data


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def per_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", size()))


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank. It travels over gloo, which waits as long as it takes."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value, patient)
    return values


def on_first(function: Callable[[], T]) -> T:
    """Wait for all ranks, run `function` on the first, and give all of them its result."""
    gather(None)
    return gather(function() if rank() == 0 else None)[0]  # type: ignore[return-value]


def add_up(tensor: torch.Tensor) -> torch.Tensor:
    if size() > 1:
        dist.all_reduce(tensor)
    return tensor


def catch_signals() -> list[int]:
    """From now on a request to stop is only noted, in the list returned. A second Ctrl-C stops at once."""
    caught: list[int] = []

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in caught and not dist.is_initialized():  # torchrun repeats signals
            raise KeyboardInterrupt
        caught.append(number)

    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, note)
    return caught


def launch(main: Callable[[], int | None]) -> NoReturn:
    """Run a script, alone or under torchrun. A user's mistake is printed once, and the exit status is 2."""
    global patient
    store = None
    try:
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            store, index, count = next(dist.rendezvous("env://"))
            store = dist.PrefixStore(f"plaintune{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}", store)
            backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
            # Gloo notices a dead rank at once, but NCCL may learn of one only from its time-out.
            dist.init_process_group(backend, store=store, rank=index, world_size=count, timeout=timedelta(minutes=30))
            patient = dist.new_group(backend="gloo", timeout=timedelta(days=7))
        status = main() or 0
        gather(None)
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # as in `python data.py ... | head`
        os._exit(141)
    except Exception as error:
        fail(error, store)
    if dist.is_initialized():
        dist.destroy_process_group()
        patient = None
    sys.exit(status)


def fail(error: Exception, store: Any) -> NoReturn:
    refused = isinstance(error, RuntimeError) and re.search("(t allocate|not enough|out of) memory", str(error))
    memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(refused)
    advice = f". {DISK_FULL}" if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
    expected, first = memory or isinstance(error, UserError | OSError), True
    if store is not None:
        with contextlib.suppress(RuntimeError):  # the store goes with the node that serves it
            earlier = store.add("errors", int(expected)) - int(expected)
            first = earlier == 0  # else this is the same mistake, or the broken connection that followed it
            if not first:
                store.wait(["printed"], timedelta(seconds=10))  # torchrun kills all ranks as soon as one exits
    if first and not expected:
        raise error
    sys.stdout.flush()
    if first:
        print(f"error: {OUT_OF_MEMORY if memory else error}{advice}", file=sys.stderr, flush=True)
    if store is None:
        sys.exit(2)
    with contextlib.suppress(RuntimeError):
        store.set("printed", "")
        if store.add("leaving", 1) == size():
            store.set("all leaving", "")
        for _ in range(30):  # the store may live in this process, and the others need it to know not to print
            time.sleep(0 if rank() or store.check(["all leaving"]) else 0.1)
    os._exit(2)  # an orderly exit would wait for ranks that are inside a collective
