"""The processes of a job: joining them, agreeing among them, and ending all of them with one message."""

import atexit
import errno
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
import torch.distributed as dist

from support import UserError, printable

T = TypeVar("T")
OUT_OF_MEMORY = """Out of memory. Lower --micro_batch_tokens or --max_seq_length, or use --gradient_checkpointing, \
--lora_rank or more ranks. Checkpoints are untouched, and the same command with new memory options resumes."""
DISK_FULL = "Earlier checkpoints are whole. Free some space or lower --save_total_limit, and run the command again."

# Gloo notices a dead rank at once, but NCCL may learn of one only from its time-out.
TIME_OUT = timedelta(minutes=30)

patient: Any = None  # the group for `gather`, which may wait for hours while one rank prepares data
_world: Any = None  # the default group that `patient` was made in


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def per_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", size()))


# Agreeing. Every rank must call each of these, in the same order.


class _Failure(NamedTuple):
    """A rank that has met a mistake sends this to `gather`, in place of a value."""

    error: Exception


def gather(value: T) -> list[T]:
    """Return every rank's value, on every rank. It travels over gloo, which waits as long as it takes."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value, patient)

    for received in values:
        if isinstance(received, _Failure):
            received.error.is_shared = True  # type: ignore[attr-defined]
            raise received.error
    return values


def meet() -> None:
    """Wait for all ranks, however long one takes. It comes before NCCL's collectives, which would time out instead."""
    gather(None)


def on_first(function: Callable[[], T]) -> T:
    """Wait for all ranks, run `function` on the first, and give all of them its result, or its mistake."""
    meet()
    result: Any = None
    try:
        if rank() == 0:
            result = function()
    except (UserError, OSError) as error:
        result = _Failure(error)
    return gather(result)[0]


def add_up(tensor: torch.Tensor) -> torch.Tensor:
    """Sum a tensor over the ranks, in place."""
    if size() > 1:
        dist.all_reduce(tensor)
    return tensor


def sum_over_ranks(figures: dict[str, Any], device: torch.device) -> dict[str, float]:
    """Sum tensors or plain numbers, with one exchange and one wait for the device."""
    values = []
    for value in figures.values():
        if not isinstance(value, torch.Tensor):
            value = torch.full((), float(value), device=device)
        values.append(value)
    sums = add_up(torch.stack(values))
    return dict(zip(figures, sums.tolist()))


# Joining and leaving


def _join() -> dist.Store | None:
    """Under torchrun, join the other ranks, unless that is done. Return the job's store, if this call made it."""
    global patient, _world
    store = None
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ and not dist.is_initialized():
        shared, index, count = next(dist.rendezvous("env://?use_libuv=1"))  # the other kind of store has no queues
        store = dist.PrefixStore(_name_of_this_attempt(shared, index, count), shared)
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        dist.init_process_group(
            backend="cpu:gloo,cuda:nccl" if has_nccl else "gloo",
            store=store,
            rank=index,
            world_size=count,
            timeout=TIME_OUT,
        )

    if dist.is_initialized() and _world is not dist.group.WORLD:
        patient = dist.new_group(backend="gloo", timeout=timedelta(days=7))
        _world = dist.group.WORLD
    return store


def _name_of_this_attempt(store: dist.Store, index: int, count: int) -> str:
    """Agree on a new name: a restarted job finds its old keys in the store, and nodes count restarts differently."""
    mine = os.urandom(8).hex()
    if index > 0:
        store.queue_push("plaintune", mine)
        firsts = store.get(mine)
        store.queue_push("plaintune", firsts)
        return firsts.decode()

    # Dead ranks may have left questions in the queue too. Only a living one sends the answer back.
    for _ in range(count - 1):
        while (asker := store.queue_pop("plaintune").decode()) != mine:
            store.set(asker, mine)
    return mine


def _leave() -> None:
    global patient, _world
    if dist.is_initialized():
        dist.destroy_process_group()
    patient = None
    _world = None


@contextmanager
def together() -> Iterator[None]:
    """Join the ranks for a run inside a program, and raise any rank's mistake on all of them."""
    if _join() is not None:
        atexit.register(_leave)  # not sooner: a sharded model needs the group, and so does the next run
    try:
        yield
        meet()
    except (UserError, OSError) as error:
        # The other ranks are waiting in some `gather`, or have met the same mistake and come here too.
        if size() > 1 and not hasattr(error, "is_shared"):
            gather(_Failure(error))
        raise


def launch(main: Callable[[], int | None]) -> NoReturn:
    """Run a script, alone or under torchrun. A user's mistake is printed once, and the exit status is 2."""
    store = None
    try:
        store = _join()
        status = main() or 0
        meet()
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # as in `python data.py ... | head`
        os._exit(141)
    except Exception as error:
        _fail(error, store)
    _leave()
    sys.exit(status)


def _message_for(error: Exception) -> str:
    """Return what to tell the user, or "" if the error is a fault of the code's, and needs its traceback."""
    # The allocators of the CPU and of MPS have no exception of their own.
    refused = isinstance(error, RuntimeError) and re.search("(t allocate|not enough|out of) memory", str(error))
    if refused or isinstance(error, MemoryError | torch.OutOfMemoryError):
        return f"error: {OUT_OF_MEMORY}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"error: {error}. {DISK_FULL}"
    if isinstance(error, UserError | OSError):
        return f"error: {error}"
    return ""


def _fail(error: Exception, store: Any) -> NoReturn:
    """Exit with one message. The ranks count their errors in the store, which needs no other rank to take part."""
    message = _message_for(error)
    is_first = True
    if store is not None:
        with suppress(RuntimeError):  # the store goes with the node that serves it
            mine = 1 if message else 0
            is_first = store.add("errors", mine) == mine
            # Else this is the same mistake, or the broken connection that followed it. Wait for the message, since
            # torchrun kills all ranks as soon as one exits.
            if not is_first:
                store.wait(["printed"], timedelta(seconds=10))

    if is_first and not message:
        raise error
    sys.stdout.flush()
    if is_first:
        print(printable(message), file=sys.stderr, flush=True)
    if store is None:
        sys.exit(2)

    with suppress(RuntimeError):
        store.set("printed", "")
        store.add("leaving", 1)
        # The store may live in the first rank, and the others need it to know not to print.
        deadline = time.monotonic() + 3
        while rank() == 0 and time.monotonic() < deadline and store.add("leaving", 0) < size():
            time.sleep(0.1)
    os._exit(2)  # an orderly exit would wait for ranks that are inside a collective
