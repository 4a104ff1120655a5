"""Eight imaginary GPUs for a CPU-only torch. `CARDS` lists their kinds.

A tensor on one has torch's real CUDA dispatch key. So CUDA's autocast, FSDP and every `is_cuda` branch run as on a
card, while the CPU's kernels compute the values. `install` cannot be undone, so it needs a process of its own.

A tensor on the wrong device, a wrong type for a kernel, a wait while a graph is recorded, or more memory than the card
has, fails as on a card. tests/test_stand_in.py plants each of these.

It times nothing. It cannot see NCCL (gloo takes its place), races between streams, fragmentation, a real kernel's
rounding, or which kernel SDPA would choose. Attention and CUDA graphs are imitations. Compiled functions are traced
and then run operator by operator; or else Triton builds their kernels, which are never run.
"""

import ctypes
import shutil
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch._dynamo.device_interface import CudaInterface

from . import device, kernels
from .device import CARDS, state

__all__ = ["CARDS", "install", "obstacle", "state"]


def obstacle():
    """Why the stand-in cannot run here, or ""."""
    if not torch.__version__.endswith("+cpu"):
        return "the stand-in for CUDA needs a CPU-only build of torch for Linux"
    return "" if shutil.which("g++") else "the stand-in for CUDA needs g++"


def install(card="H100", compiler="trace"):
    """`compiler` is what torch.compile does:

    none      nothing
    trace     it traces whole graphs, forward and backward, and runs them operator by operator
    triton    it makes the card's own kernels. Those cannot run, so all tensors have shapes and no values
    """
    shapes_only = compiler == "triton"
    if obstacle():
        raise RuntimeError(obstacle())
    state.card = CARDS[card]
    state.computes_on = torch.device("meta" if shapes_only else "cpu")
    state.library = device.build()
    state.library.plug_in()
    kernels.register()
    _replace_the_driver()
    if shapes_only:  # torch would refuse to give the address of no memory
        torch.UntypedStorage.data_ptr = lambda storage: 0

    if compiler == "triton":
        from . import inductor

        inductor.install()
    elif compiler == "trace":
        torch.compile = partial(torch.compile, backend="aot_eager")
    else:
        torch.compile = lambda function, **settings: function


class Stream:
    """And an event. Each kernel has ended by the time that it returns, so there is nothing to order."""

    def __init__(self, *arguments, **settings):
        self.device = device.current()

    def record_event(self, event=None):
        return Stream()

    def synchronize(self):
        device.wait("synchronize")

    def _nothing(self, other=None):
        pass

    wait_stream = wait_event = record = wait = _nothing


class Graph:
    """A CUDA graph is a list of launches on the very tensors that were recorded. Recording changes no tensor."""

    def __init__(self):
        self.launches = []
        self.restorers = []

    def protect(self, tensors):
        for tensor in filter(torch.numel, tensors):
            before = kernels.compute(torch.ops.aten.clone.default, tensor)
            self.restorers.append(partial(kernels.compute, torch.ops.aten.copy_.default, tensor, before))

    def replay(self):
        for run, outputs in self.launches:
            for recorded, new in zip(outputs, kernels.tensors_in([run()])):
                if new is not recorded:
                    kernels.compute(torch.ops.aten.copy_.default, recorded, new)


@contextmanager
def _recording(graph, **settings):
    device.wait("recording a graph")
    state.recording = graph
    try:
        yield
    finally:
        state.recording = None
        while graph.restorers:
            graph.restorers.pop()()


def _set_device(wanted):
    index = wanted if isinstance(wanted, int) else torch.device(wanted).index
    return state.library.exchange_device(-1 if index is None else index)


def _resize(storage, size, resize=torch.UntypedStorage.resize_):
    """FSDP frees a parameter's memory, and takes it again. What it then holds is made NaN."""
    if storage.device.type != "cuda":
        return resize(storage, size)
    was_empty = storage.nbytes() == 0
    with device.off_the_card([storage]):
        resize(storage, size)
        if was_empty and state.computes_on.type == "cpu":
            ctypes.memset(storage.data_ptr(), 0xFF, size)
    device.account_for(storage)
    return storage


def _replace_the_driver():
    replacements = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 8,
        "current_device": lambda: device.current().index,
        "set_device": lambda wanted: _set_device(wanted),
        "_exchange_device": lambda wanted: _set_device(wanted),
        "_maybe_exchange_device": lambda wanted: _set_device(wanted),
        "get_device_properties": lambda *_: state.card,
        "mem_get_info": lambda *_: (state.card.total_memory - state.allocated, state.card.total_memory),
        "memory_allocated": lambda *_: state.allocated,
        "memory_reserved": lambda *_: state.allocated,
        "max_memory_allocated": lambda *_: state.peak,
        "reset_peak_memory_stats": lambda *_: setattr(state, "peak", state.allocated),
        "set_sync_debug_mode": lambda mode: setattr(state, "forbids_waiting", mode == "error"),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or state.card.major >= 8,
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda value, *_: torch.set_rng_state(value),
        "synchronize": lambda *_: device.wait("synchronize"),
        "Stream": Stream,
        "Event": type("Event", (Stream,), {}),
        "current_stream": lambda *_: Stream(),
        "stream": lambda stream: nullcontext(),
        "CUDAGraph": Graph,
        "graph": _recording,
        "is_current_stream_capturing": lambda: state.recording is not None,
    }
    for name in ("_lazy_init", "set_stream", "empty_cache", "manual_seed", "manual_seed_all", "graph_pool_handle"):
        replacements[name] = lambda *_: None
    for name, value in replacements.items():
        setattr(torch.cuda, name, value)
        if name in vars(CudaInterface):  # the compiler keeps its own references
            setattr(CudaInterface, name, staticmethod(value))
    torch.UntypedStorage.resize_ = _resize
