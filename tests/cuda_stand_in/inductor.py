"""torch.compile as on the card: Inductor writes Triton kernels, and Triton builds them. None is run.

Inductor's own code allocates the buffers and launches the kernels. So memory and launches are counted as for any other
operator, but there can be no values.
"""

import torch
import triton
from torch._inductor import config
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.compiler import GPUTarget

from .device import state

_CACHED_ROW = 16384  # numbers

built = []  # the names of the kernels that have a binary for the card


class Driver:
    def get_current_target(self):
        return GPUTarget("cuda", 10 * state.card.major + state.card.minor, state.card.warp_size)

    def get_current_device(self):
        return 0


def _build(kernel, *_, **__):
    """With the first of the settings that autotuning would try."""
    binary = kernel._precompile_config(kernel.configs[0]).kernel
    limit = state.card.shared_memory_per_block_optin
    if binary.metadata.shared > limit:
        raise triton.OutOfResources(binary.metadata.shared, limit, "shared memory")
    assert binary.asm["cubin"]
    built.append(kernel.fn.__name__)


def _passes(kernel, name):
    """A reduction may loop over its row more than once. Only a short row is then still in the cache."""
    if (kernel.size_hints or {}).get("r0_", 0) <= _CACHED_ROW:
        return 1
    _, *loops = kernel.fn.src.split("for r0_offset")
    return max(sum(f"tl.load({name} +" in loop for loop in loops), 1)


def _launch(kernel, *arguments, **_):
    tensors = {name: value for name, value in zip(kernel.fn.arg_names, arguments) if torch.is_tensor(value)}
    read = [[value] * _passes(kernel, name) for name, value in tensors.items() if not name.startswith("out_ptr")]
    written = [value for name, value in tensors.items() if "out_ptr" in name]
    for watcher in state.watchers:
        watcher(kernel.fn.__name__, read, written)


def _empty(sizes, strides, dtype):
    return torch.empty_strided(sizes, strides, dtype=dtype, device="cuda")


def install():
    triton.runtime.driver.set_active(Driver())
    triton_helpers.set_driver_to_gpu = lambda: None
    CachingAutotuner.precompile = _build
    CachingAutotuner.run = _launch
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch._C._dynamo.guards._empty_strided_cuda = _empty

    # These would time kernels, load them, or take them from another run. Only a default holds in autograd's thread too.
    for name in ("shape_padding", "use_static_cuda_launcher", "use_static_triton_launcher", "fx_graph_cache"):
        config._config[name].default = False
    config._config["compile_threads"].default = 1
    torch._functorch.config._config["enable_autograd_cache"].default = False
