"""Named tensors in and out of Hugging Face folders, a slice or a bounded file at a time."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from support import UserError, first_line, ranks, read_json, write_json

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
FORMAT_VERSION = 1  # of exports and adapters; it is kept in each safetensors file's metadata
Tensors = dict[str, Tensor]
Make = Callable[[str], Tensor]
FILE_BYTES = 2**30  # a rank holds one such file at a time while saving


@dataclass(frozen=True)
class Stored:
    """A tensor on disk."""

    path: Path
    key: str
    shape: tuple[int, ...]

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Some of its rows. The file is mapped anew each time, so pages that were read do not stay resident."""
        if self.path.suffix == ".bin":
            return unpickled(self.path)[self.key][start:stop]
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(self.key)[start:stop] if self.shape else file.get_tensor(self.key)


@lru_cache(maxsize=1)
def unpickled(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"PK"  # the older format cannot be mapped
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)


def index(folder: Path, stem: str = "model") -> dict[str, Stored]:
    """The tensors of one file, or of the shards that its index names."""
    for name in (f"{stem}.safetensors", "pytorch_model.bin" if stem == "model" else f"{stem}.bin"):
        shards = read_json(folder / f"{name}.index.json").get("weight_map", {}).values()
        if files := [name] if (folder / name).exists() else sorted(set(shards)):
            return {key: tensor for file in files for key, tensor in contents(folder / file).items()}
    raise UserError(f"{folder} has no {stem}.safetensors. To train from its config alone, add --from_scratch.")


def contents(path: Path) -> dict[str, Stored]:
    try:
        if path.suffix == ".bin":
            return {key: Stored(path, key, tuple(tensor.shape)) for key, tensor in unpickled(path).items()}
        with safe_open(path, "pt") as file:
            return {key: Stored(path, key, tuple(file.get_slice(key).get_shape())) for key in file.keys()}  # noqa: SIM118
    except Exception as error:  # torch.load raises many kinds
        reason = first_line(error)
        raise UserError(f"{path} is missing, cut short, a Git LFS pointer, or not plain weights: {reason}") from None


def fill(tensor: Any, read: Callable[[int, int], Tensor]) -> None:
    """Copy in the rows that this rank holds. FSDP cuts as torch.chunk does, so a shard may be short or empty."""
    start, local = 0, tensor.detach()
    if hasattr(tensor, "device_mesh"):
        mesh, local = tensor.device_mesh, local.to_local()
        start = mesh.get_coordinate()[-1] * -(-len(tensor) // mesh.shape[-1])
    if len(local):
        local.copy_(read(start, start + len(local)))


def whole(tensor: Any) -> Tensor:
    """All of a sharded tensor. Every rank must call it."""
    return tensor.detach().full_tensor() if hasattr(tensor, "device_mesh") else tensor.detach()


def write(folder: Path, stem: str, tensors: Tensors, dtype: torch.dtype, make: Make | None = None) -> None:
    """Every rank calls this, and they take turns at the files. With `make`, `tensors` only give names and sizes."""
    groups, used = list[list[str]](), 0
    for name, tensor in tensors.items():
        size = tensor.numel() * dtype.itemsize
        if not groups or (used + size > FILE_BYTES and stem != "adapter_model"):  # peft reads no shards
            groups, used = [*groups, []], 0
        groups[-1].append(name)
        used += size
    files = [f"{stem}-{number + 1:05}-of-{len(groups):05}.safetensors" for number in range(len(groups))]
    files = files if len(files) > 1 else [f"{stem}.safetensors"]
    for first in range(0, len(groups), ranks.size()):  # gather a file for each rank, then all write at once
        mine = {}
        for rank, names in enumerate(groups[first : first + ranks.size()]):
            for name in names:
                tensor = tensors[name] if make else whole(tensors[name])
                if rank == ranks.rank():
                    mine[name] = (make(name) if make else tensor).to("cpu", dtype).contiguous()
        if mine:
            save(mine, folder / files[first + ranks.rank()])
    if len(files) > 1 and ranks.rank() == 0:
        total = sum(tensor.numel() for tensor in tensors.values()) * dtype.itemsize
        places = {name: file for file, names in zip(files, groups) for name in names}
        write_json(folder / f"{stem}.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": places})


def save(tensors: Tensors, path: Path) -> None:
    try:
        save_file(tensors, path, {"format": "pt", "plaintune_format_version": str(FORMAT_VERSION)})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors would keep it from the rest of a team
    sync(path)


def sync(*paths: Path) -> None:
    for descriptor in (os.open(path, os.O_RDONLY) for path in paths):
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
