"""What `fit` puts back, so that a run inside a program leaves that as it was found. A command line needs none of it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from support import hardware


@contextmanager
def left_as_found() -> Iterator[None]:
    """Leave the program's random numbers, torch's settings and its free memory as they were."""
    cards = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)

    # An earlier run's model may be held only by reference cycles, and this run needs the room.
    gc.collect()
    try:
        with torch.random.fork_rng(cards), settings_restored():
            yield
    finally:
        gc.collect()  # the data's mapped files close only then


@contextmanager
def settings_restored() -> Iterator[None]:
    """Put back each global setting of torch's that hardware.py changes."""
    matmul = torch.backends.cuda.matmul
    precision = matmul.fp32_precision
    older_allows_tf32 = False
    with suppress(RuntimeError):
        older_allows_tf32 = matmul.allow_tf32
    cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    of_the_compiler = [(config, name, getattr(config, name)) for config, name, _ in hardware.compiler_settings()]
    try:
        yield
    finally:
        if not older_allows_tf32:
            matmul.allow_tf32 = False
        # Reading gives the value in effect, which may be inherited from torch.backends. Then it should stay inherited.
        matmul.fp32_precision = "none"
        if matmul.fp32_precision != precision:
            matmul.fp32_precision = precision
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
        for config, name, value in of_the_compiler:
            setattr(config, name, value)
        hardware.try_the_last_graph_first(True)  # it cannot be read, and this is torch's default
