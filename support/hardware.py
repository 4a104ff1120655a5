"""The device: which one, in what precision, and which fast kernels work on it.

Every private name of torch's that the core uses is in this file. Each only buys speed, so where a later torch drops
one, the run goes on without that gain.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from support import UserError, first_line, log, ranks
from support.options import Options

Function = TypeVar("Function", bound=Callable[..., Any])

# What a device gets through in a second while it trains, roughly. Only --compile auto uses these, so they are round.
FLOPS_OF_A_GPU = 2e14
FLOPS_OF_A_CORE = 5e10
# Compiling takes about a minute, and saves a tenth of each step or more. So it pays in a run of ten minutes.
_SECONDS_THAT_REPAY_COMPILING = 600
# Rows of the head's gradient that are made at a time, where a product cannot be added in place.
ROWS_AT_A_TIME = 4096


def settle(options: Options) -> tuple[torch.device, Options]:
    """Return this rank's device, and the options with --device and --precision filled in."""
    device = choose_device(options.device, options.tf32)
    precision = options.precision
    if precision == "auto":
        precision = best_precision(device)

    if options.shard_size and ranks.size() % options.shard_size:
        raise UserError(f"--shard_size is {options.shard_size}, which does not divide the {ranks.size()} ranks.")
    return device, replace(options, device=device.type, precision=precision)


def choose_device(wanted: str, tf32: bool) -> torch.device:
    """Select this rank's device. `wanted` is the value of --device."""
    usable = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": 1 if torch.backends.mps.is_available() and ranks.size() == 1 else 0,
        "cpu": ranks.per_node(),
    }
    kind = wanted
    if wanted == "auto":
        kind = next(name for name, count in usable.items() if count)

    count = usable[kind]
    if ranks.per_node() > count:
        advice = f"Use --nproc_per_node {count}, or --device cpu." if count else "Use --device cpu."
        raise UserError(f"There are {ranks.per_node()} ranks on this node, but {count} usable {kind} devices. {advice}")
    if kind != "cuda":
        return torch.device(kind)

    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    if tf32:  # the compiler still reads the older setting, which raises if only the newer one allows TF32
        torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a graph for each new length, and sampling has many
    tune_the_compiler()
    compiled_once.cache_clear()  # a function that an earlier run could not compile is tried again
    return device


def best_precision(device: torch.device) -> str:
    """Return the fastest type that every rank has natively. Emulated bf16 is tens of times slower than fp32."""
    mine = "fp32"
    if device.type == "cuda":
        mine = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    elif device.type == "cpu":
        with suppress(AttributeError):
            mine = "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
    return max(ranks.gather(mine), key=["bf16", "fp16", "fp32"].index)


def is_ampere_or_newer(device: torch.device) -> bool:
    """FlashAttention needs such a GPU, and so does Triton to use the tensor cores."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def autocast(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    # A cache of cast weights would hold a second copy of the model.
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def repays_compiling(flops: float, device: torch.device) -> bool:
    """Say whether a run of this many FLOPs, over all ranks, gains more from compiling than it waits for it.

    Nothing is timed, so the same command on the same machine always decides alike.
    """
    if device.type == "mps":  # its compiler is a prototype
        return False
    rate = FLOPS_OF_A_GPU if device.type == "cuda" else FLOPS_OF_A_CORE * torch.get_num_threads()
    return flops / sum(ranks.gather(rate)) > _SECONDS_THAT_REPAY_COMPILING


@cache
def compiler_works(device: torch.device) -> bool:
    """Try the compiler, which needs a C compiler, and on a GPU Triton. TORCH_COMPILE_DISABLE=1 switches it off."""
    trial = torch.compile(lambda x: x + torch.compiler.is_compiling())
    try:
        return bool(trial(torch.zeros(8, device=device)).all())
    except Exception as error:  # compilers and drivers fail in many ways
        log.warn(f"torch.compile fails here ({first_line(error)}), so nothing is compiled.")
        return False


def fuses(device: torch.device) -> bool:
    return device.type == "cuda" and (torch.compiler.is_compiling() or compiler_works(device))


def fused(function: Function) -> Function:
    """Compile a chain of cheap operations in any GPU run, since each would be a pass over the GPU's memory."""

    @wraps(function)
    def call(*inputs: Any) -> Any:
        if torch.compiler.is_compiling() or not fuses(next(_tensors_in(inputs)).device):
            return function(*inputs)
        return compiled_once(function)(*inputs)

    return cast(Function, call)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile one graph for all lengths. If the compiler cannot, the function runs as it is, with a warning."""
    tune_the_compiler()
    current = torch.compile(function, fullgraph=True)

    def call(*inputs: Any) -> Any:
        nonlocal current
        # The first dimension of each input varies. Unmarked, a function is compiled once more, for its second length.
        mark_varying(_tensors_in(inputs), dimension=0)
        try:
            return current(*inputs)
        except Exception as error:
            is_the_compilers = type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))
            if not is_the_compilers:
                raise
            warn_once(f"{function.__name__} cannot be compiled ({first_line(error)}), so it runs as it is.")
        current = function
        return current(*inputs)

    return call


compiled_once = cache(compiled)


def mark_varying(tensors: Iterable[Tensor], dimension: int) -> None:
    for tensor in tensors:
        with suppress(AttributeError):
            torch._dynamo.maybe_mark_dynamic(tensor, dimension)


@cache
def warn_once(text: str) -> None:
    log.warn(text)


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors_in(value)


def tune_the_compiler() -> None:
    for config, name, value in compiler_settings():
        setattr(config, name, value)
    # A checkpointed block must be recomputed by the graph that ran it.
    try_the_last_graph_first(False)


def compiler_settings() -> list[tuple[Any, str, Any]]:
    """List each setting's config, its name, and the value that a run wants."""
    from torch._inductor import config as inductor

    settings = [
        # One function has a graph for training and one for evaluation, for each kind of layer, and for a lone token.
        (torch._dynamo.config, "recompile_limit", 64),
        # This one would compile the norms again whenever a length crosses a threshold.
        (inductor.triton, "mix_order_reduction", False),
    ]
    return [(config, name, value) for config, name, value in settings if hasattr(config, name)]


def try_the_last_graph_first(wanted: bool) -> None:
    with suppress(AttributeError):
        torch._C._dynamo.eval_frame._set_lru_cache(wanted)  # type: ignore[attr-defined]


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add a @ b to `total` without holding the whole product. `total` is fp32, and `a` and `b` may be narrower."""
    # Autocast leaves in-place and `out=` calls alone.
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif _sums_into_fp32(total.device, a.dtype):
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        for rows, part in zip(total.split(ROWS_AT_A_TIME), a.split(ROWS_AT_A_TIME)):
            rows += part @ b


@cache
def _sums_into_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Say whether addmm can add half-precision products to an fp32 tensor. That takes CUDA, and not every torch."""
    if device.type != "cuda":
        return False
    ones = torch.ones(16, 16, dtype=dtype, device=device)
    total = torch.ones(16, 16, device=device)
    try:
        torch.addmm(total, ones.T, ones, out_dtype=torch.float32, out=total)
    except (RuntimeError, TypeError):
        return False
    return bool((total == 1 + 16).all())
