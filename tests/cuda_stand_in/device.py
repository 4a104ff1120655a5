"""The card: what it is, which tensors are on it, how much memory they take, and when the host waits for it."""

import ctypes
import subprocess
import sys
import weakref
import zlib
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
_TYPES = {"cpu": 0, "cuda": 1, "meta": 14}  # as c10::DeviceType numbers them


@dataclass(frozen=True)
class Card:
    """Under the names of torch.cuda.get_device_properties."""

    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    max_threads_per_multi_processor: int
    shared_memory_per_block_optin: int
    regs_per_multiprocessor: int = 65536
    warp_size: int = 32
    gcnArchName: str = ""


# The memory is what a new process finds free, about.
CARDS = {
    "H100": Card("NVIDIA H100 80GB HBM3", 9, 0, 80_500 * 2**20, 132, 2048, 227 * 1024),
    "A100": Card("NVIDIA A100-SXM4-80GB", 8, 0, 80_600 * 2**20, 108, 2048, 163 * 1024),
    "RTX4090": Card("NVIDIA GeForce RTX 4090", 8, 9, 23_800 * 2**20, 128, 1536, 99 * 1024),
    "T4": Card("Tesla T4", 7, 5, 15_000 * 2**20, 40, 1024, 64 * 1024),
}


@dataclass
class State:
    card: Card = CARDS["H100"]
    computes_on: torch.device = torch.device("cpu")  # or "meta", and then the card's tensors have shapes but no values
    allocated: int = 0
    peak: int = 0
    sizes: dict = field(default_factory=dict)  # of the storages that are alive
    waits: Counter = field(default_factory=Counter)  # by line of the project, and cause
    forbids_waiting: bool = False
    recording: Any = None  # the CUDA graph
    watchers: list = field(default_factory=list)  # each gets every launch: its name, inputs and outputs
    library: ctypes.CDLL | None = None


state = State()


def build():
    """The library of device.cpp, which is compiled once for each torch."""
    source = HERE / "device.cpp"
    path = HERE / "__pycache__" / f"device-{torch.__version__}-{zlib.crc32(source.read_bytes()):x}.so"
    path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            home = Path(torch.__file__).parent
            flags = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", source, "-o", path.with_suffix(".new"), *flags], check=True)
            path.with_suffix(".new").rename(path)
    return ctypes.CDLL(str(path))


def current():
    return torch.device("cuda", state.library.exchange_device(-1))


def label(holder, device):
    """Say that a tensor or a storage is on a device. Its memory stays where it is."""
    function = state.library.label_tensor if torch.is_tensor(holder) else state.library.label_storage
    function(ctypes.c_void_p(holder._cdata), _TYPES[device.type], -1 if device.index is None else device.index)


@contextmanager
def off_the_card(holders):
    """For as long as another device's kernel works on them."""
    homes = [holder.device for holder in holders]
    for holder in holders:
        label(holder, state.computes_on)
    try:
        yield
    finally:
        for holder, home in zip(holders, homes):
            label(holder, home)


def account_for(storage):
    key = storage._cdata
    if key not in state.sizes:
        weakref.finalize(storage, _release, key).atexit = False
    state.allocated += storage.nbytes() - state.sizes.get(key, 0)
    state.sizes[key] = storage.nbytes()
    state.peak = max(state.peak, state.allocated)
    if state.allocated > state.card.total_memory:
        raise torch.OutOfMemoryError(f"CUDA out of memory: {state.allocated:,} bytes are wanted")


def _release(key):
    state.allocated -= state.sizes.pop(key)


def wait(cause):
    if state.recording is not None:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({cause})")
    if state.forbids_waiting:
        raise RuntimeError(f"called a synchronizing CUDA operation ({cause})")
    frame = sys._getframe()
    while frame.f_back and not _is_the_projects(Path(frame.f_code.co_filename)):
        frame = frame.f_back
    state.waits[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno} {cause}"] += 1


def _is_the_projects(path):
    return path.is_relative_to(ROOT) and path.parent != HERE and "site-packages" not in path.parts
