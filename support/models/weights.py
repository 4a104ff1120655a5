"""Read and write the tensors of a Hugging Face folder, a slice or a bounded file at a time."""

import json
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from support import UserError, extra, first_line, ranks, read_json, write_json
from support.files import sync

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
FILE_BYTES = 2**30  # a rank holds one such file at a time while saving
ROWS = 4096  # of an embedding, read at a time

_METADATA = {"format": "pt", "plaintune_format_version": "1"}  # of each safetensors file
_CHECKED_AT_ONCE = 2**22  # numbers. Stored checksums depend on it, so it cannot change
_HEADER_START = 8  # a safetensors file opens with its header's length
_pickled = partial(extra, "extras.weights.pickled", "Weights in a .bin file")


@dataclass(frozen=True)
class Stored:
    """A tensor on disk."""

    path: Path
    key: str
    shape: tuple[int, ...]

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Return some of its rows. A 0-dimensional tensor has none, and comes whole."""
        if self.path.suffix == ".bin":
            tensor = _pickled().tensors_in(self.path)[self.key]
        else:
            # The file is mapped anew each time, so pages that were read do not stay resident.
            with safe_open(self.path, "pt") as file:
                tensor = file.get_tensor(self.key)
        return tensor[start:stop] if self.shape else tensor

    def checksum(self) -> int:
        """Hash all of its values, whatever their type, by the sums of their bits along each row and each column.

        That is several times faster than a CRC of them all, and it runs on every core.
        """
        shape = self.shape or (1,)
        rows = math.ceil(_CHECKED_AT_ONCE / max(math.prod(shape[1:]), 1))
        value = 0
        for start in range(0, shape[0], rows):
            bits = torch.atleast_2d(self.read(start, start + rows).float()).flatten(0, -2).view(torch.int32)
            sums = torch.cat([bits.sum(0, dtype=torch.int32), bits.sum(1, dtype=torch.int32)])
            value = zlib.crc32(sums.numpy().tobytes(), value)
        return value


Tensors = dict[str, Tensor]
Index = dict[str, Stored]


def index(folder: Path, stem: str = "model") -> Index:
    """Return the tensors of one file, or of the shards that its index names."""
    pickled = "pytorch_model.bin" if stem == "model" else f"{stem}.bin"
    files = _files_of(folder, f"{stem}.safetensors") or _files_of(folder, pickled)
    if not files:
        raise UserError(f"{folder} has no {stem}.safetensors. To train from its config alone, add --from_scratch.")
    return {key: stored for file in files for key, stored in contents(folder / file).items()}


def _files_of(folder: Path, name: str) -> list[str]:
    return [name] if (folder / name).exists() else shards_in(folder / f"{name}.index.json")


def shards_in(index: Path) -> list[str]:
    # The hub's own files are links out of their folder, so it is the name that is checked, and not where it leads.
    files = read_json(index).get("weight_map", {}).values()
    for file in files:
        if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
            raise UserError(f"{index} names {file!r}, which is not a file in its own folder.")
    return sorted(set(files))


def contents(path: Path) -> Index:
    try:
        if path.suffix == ".bin":
            tensors = _pickled().tensors_in(path)
            return {key: Stored(path, key, tuple(tensors[key].shape)) for key in tensors}
        with safe_open(path, "pt") as file:
            keys = file.keys()
            return {key: Stored(path, key, tuple(file.get_slice(key).get_shape())) for key in keys}
    except Exception as error:  # torch.load raises many kinds
        reason = first_line(error)
        raise UserError(f"{path} is missing, cut short, a Git LFS pointer, or not plain weights: {reason}") from None


# A tensor that FSDP has sharded is a DTensor. It is known by its `device_mesh`, since that class is slow to import.


def fill(tensor: Tensor, read: Callable[[int, int], Tensor]) -> None:
    """Copy in the rows that this rank holds, from `read(start, stop)`. A 0-dimensional tensor counts as one row."""
    local = tensor.detach()
    start = 0
    cut = 0
    if hasattr(tensor, "device_mesh"):
        # FSDP cuts as torch.chunk does, along the mesh's last axis, so the last shards may be short or empty.
        mesh = tensor.device_mesh
        local = local.to_local()  # type: ignore[attr-defined]
        cut = tensor.placements[-1].dim  # type: ignore[attr-defined]
        start = mesh.get_coordinate()[-1] * math.ceil(tensor.shape[cut] / mesh.shape[-1])

    if tensor.ndim == 0:
        local.copy_(read(0, 1).reshape(()))
    elif cut == 1:
        for expert, rows in enumerate(local):
            rows.copy_(read(expert, expert + 1)[0, start : start + len(rows)])
    elif len(local) > 0:
        local.copy_(read(start, start + len(local)))


def assign(tensor: Tensor, values: Tensor) -> None:
    """Copy in this rank's part of `values`, which are whole."""
    fill(tensor, lambda start, stop: torch.atleast_1d(values)[start:stop])


def cut_along(shape: tuple[int, ...], shards: int) -> int:
    """Return the dimension to shard. It is the first, except that 8 stacked experts would lie on 8 of 64 ranks."""
    is_uneven_stack = len(shape) == 3 and shape[0] % shards != 0
    return 1 if is_uneven_stack and shape[1] % shards == 0 else 0  # FSDP cuts other dimensions only evenly


def whole(tensor: Tensor) -> Tensor:
    """Return all of a sharded tensor. Every rank must call it."""
    if hasattr(tensor, "device_mesh"):
        return tensor.detach().full_tensor()  # type: ignore[attr-defined]
    return tensor.detach()


# Writing


class Output(NamedTuple):
    """A tensor that is to be written."""

    held: Tensor  # it may be sharded, or have no memory
    shape: tuple[int, ...]  # on disk
    dtype: torch.dtype  # on disk
    finish: Callable[[Tensor], Tensor] = Tensor.detach  # from all of `held` to the values, on the rank that writes them


def output(tensor: Tensor, dtype: torch.dtype) -> Output:
    """Return the plain way to write a tensor. Integers and booleans keep their own type."""
    return Output(tensor, tensor.shape, dtype if tensor.is_floating_point() else tensor.dtype)


def write(folder: Path, stem: str, tensors: Tensors, dtype: torch.dtype | None = None) -> list[str]:
    """Write the tensors, by default in their own types, and return the files' names. Every rank must call it."""
    return write_outputs(folder, stem, {key: output(tensor, dtype or tensor.dtype) for key, tensor in tensors.items()})


def write_outputs(
    folder: Path, stem: str, outputs: dict[str, Output], split: Callable[[str, Tensor], Tensors] | None = None
) -> list[str]:
    """The ranks take turns at the files. `split` may store a tensor in parts, under other keys.

    Each tensor is copied, since safetensors refuses two that share their memory.
    """
    sizes = {key: math.prod(one.shape) * one.dtype.itemsize for key, one in outputs.items()}
    keys_in = _split_into_files(stem, sizes)
    files = list(keys_in)

    # In each round the ranks gather one file for each of them, and then all write at once.
    written = []
    for first in range(0, len(files), ranks.size()):
        mine: Tensors = {}
        for writer, file in enumerate(files[first : first + ranks.size()]):
            for key in keys_in[file]:
                ranks.meet()  # merging or writing may have kept one rank for long
                if writer == ranks.rank():
                    one = outputs[key]
                    tensor = one.finish(whole(one.held)).to("cpu", one.dtype, copy=True).contiguous()
                    mine |= split(key, tensor) if split else {key: tensor}
                else:
                    whole(outputs[key].held)  # the writer needs this rank's shard
        if mine:
            save(mine, folder / files[first + ranks.rank()])
            written.append((files[first + ranks.rank()], list(mine)))

    if len(files) > 1:
        by_all = sorted(pair for of_rank in ranks.gather(written) for pair in of_rank)
        weight_map = {key: file for file, keys in by_all for key in keys}
        if ranks.rank() == 0:
            listing = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
            write_json(folder / f"{stem}.safetensors.index.json", listing)
    return files


def _split_into_files(stem: str, sizes: dict[str, int]) -> dict[str, list[str]]:
    """Return each file's name, and the keys that go in it. `sizes` are in bytes."""
    if sum(sizes.values()) <= FILE_BYTES or stem == "adapter_model":  # peft reads no shards
        return {f"{stem}.safetensors": list(sizes)}

    from huggingface_hub import split_state_dict_into_shards_factory as split  # slow to import

    pattern = stem + "{suffix}.safetensors"
    return split(sizes, get_storage_size=int, filename_pattern=pattern, max_shard_size=FILE_BYTES).filename_to_tensors


def save(tensors: Tensors, path: Path) -> None:
    """Write one file, which is on the disk when this returns."""
    try:
        save_file(tensors, path, _METADATA)
    except SafetensorError as error:
        raise OSError(str(error)) from None

    # safetensors writes the metadata's keys in a random order, and the same weights should give the same file.
    ordered = b'{"__metadata__":' + json.dumps(_METADATA, separators=(",", ":")).encode()
    with path.open("r+b") as file:
        file.seek(_HEADER_START)
        if sorted(file.read(len(ordered))) == sorted(ordered):
            file.seek(_HEADER_START)
            file.write(ordered)

    # safetensors lets only the owner read the file. The rest of a team gets the rights that it has to the folder.
    path.chmod(path.parent.stat().st_mode & 0o666)
    sync(path)
