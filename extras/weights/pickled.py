"""Read pytorch_model.bin and its kin: the pickles that held weights before safetensors."""

from functools import lru_cache
from pathlib import Path

import torch

from support.models.weights import Tensors


def tensors_in(path: Path) -> Tensors:
    """Return the tensors of a .bin file. Unpickling is slow, so the last file is cached while it is unchanged."""
    status = path.stat()
    return _load(path, version=(status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=1)
def _load(path: Path, version: tuple[int, ...]) -> Tensors:
    # The older format cannot be mapped. zipfile.is_zipfile searches a file's end, where weights could fool it.
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
