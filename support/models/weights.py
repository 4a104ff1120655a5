"""Named tensors in and out of Hugging Face folders, a slice or a bounded file at a time."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from support import UserError, first_line, ranks, read_json, write_json
from support.files import sync

Tensors = dict[str, Tensor]
Make = Callable[[str], Tensor]  # from a tensor's name to all of its values
Finish = Callable[[str, Tensor], Tensor]  # from its name and its values to those that are stored
Split = Callable[[str, Tensor], Tensors]  # from the same to the keys and the tensors that hold it in a file

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
FORMAT_VERSION = 1  # of exports and adapters; it is kept in each safetensors file's metadata
FILE_BYTES = 2**30  # a rank holds one such file at a time while saving
ROWS = 4096  # of an embedding, read at a time

_HEADER_START = 8  # a safetensors file opens with its header's length


@dataclass(frozen=True)
class Stored:
    """A tensor on disk."""

    path: Path
    key: str
    shape: tuple[int, ...]

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Some of its rows. A 0-dimensional tensor has none, and comes whole."""
        if self.path.suffix == ".bin":
            tensor = unpickled(self.path)[self.key]
        else:
            # The file is mapped anew each time, so pages that were read do not stay resident.
            with safe_open(self.path, "pt") as file:
                tensor = file.get_tensor(self.key)
        return tensor[start:stop] if self.shape else tensor


def unpickled(path: Path) -> Tensors:
    """The tensors of a .bin file. Unpickling is slow, so the last file is remembered for as long as it is unchanged."""
    status = path.stat()
    return _unpickled(path, version=(status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=1)
def _unpickled(path: Path, version: tuple[int, ...]) -> Tensors:
    # The older format cannot be mapped. zipfile.is_zipfile searches a file's end, where weights could fool it.
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)


def index(folder: Path, stem: str = "model") -> dict[str, Stored]:
    """The tensors of one file, or of the shards that its index names."""
    pickled = "pytorch_model.bin" if stem == "model" else f"{stem}.bin"
    files = _files_of(folder, f"{stem}.safetensors") or _files_of(folder, pickled)
    if not files:
        raise UserError(f"{folder} has no {stem}.safetensors. To train from its config alone, add --from_scratch.")

    found: dict[str, Stored] = {}
    for file in files:
        found |= contents(folder / file)
    return found


def _files_of(folder: Path, name: str) -> list[str]:
    weight_map = read_json(folder / f"{name}.index.json").get("weight_map", {})
    if (folder / name).exists():
        return [name]

    # The hub's own files are links out of their folder, so it is the name that is checked, and not where it leads.
    for file in weight_map.values():
        if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
            raise UserError(f"{folder / name}.index.json names {file!r}, which is not a file in its own folder.")
    return sorted(set(weight_map.values()))


def contents(path: Path) -> dict[str, Stored]:
    try:
        shapes = _shapes_in(path)
    except Exception as error:  # torch.load raises many kinds
        reason = first_line(error)
        raise UserError(f"{path} is missing, cut short, a Git LFS pointer, or not plain weights: {reason}") from None
    return {key: Stored(path, key, shape) for key, shape in shapes.items()}


def _shapes_in(path: Path) -> dict[str, tuple[int, ...]]:
    if path.suffix == ".bin":
        tensors = unpickled(path)
        return {key: tuple(tensor.shape) for key, tensor in tensors.items()}
    with safe_open(path, "pt") as file:
        keys = file.keys()
        return {key: tuple(file.get_slice(key).get_shape()) for key in keys}


# A tensor that FSDP has sharded is a DTensor. It is known by its `device_mesh`, since that class is slow to import.


def fill(tensor: Tensor, read: Callable[[int, int], Tensor]) -> None:
    """Copy in the rows that this rank holds, from `read(start, stop)`. A 0-dimensional tensor counts as one row."""
    mesh = getattr(tensor, "device_mesh", None)
    local = tensor.detach()
    if mesh is not None:
        local = local.to_local()  # type: ignore[attr-defined]
    if tensor.ndim == 0:
        local.copy_(read(0, 1).reshape(()))
        return

    # FSDP cuts as torch.chunk does, along the mesh's last axis, so the last shards may be short or empty.
    start = 0
    cut = 0
    if mesh is not None:
        cut = tensor.placements[-1].dim  # type: ignore[attr-defined]
        rows_per_shard = math.ceil(tensor.shape[cut] / mesh.shape[-1])
        start = mesh.get_coordinate()[-1] * rows_per_shard
    if cut == 1:
        for expert, rows in enumerate(local):
            rows.copy_(read(expert, expert + 1)[0, start : start + len(rows)])
    elif len(local) > 0:
        local.copy_(read(start, start + len(local)))


def cut_along(shape: tuple[int, ...], shards: int) -> int:
    """The dimension to shard. As a rule it is the first, but 8 stacked experts would lie on only 8 of 64 ranks."""
    is_uneven_stack = len(shape) == 3 and shape[0] % shards != 0
    return 1 if is_uneven_stack and shape[1] % shards == 0 else 0  # FSDP cuts other dimensions only evenly


def whole(tensor: Tensor) -> Tensor:
    """All of a sharded tensor. Every rank must call it."""
    if hasattr(tensor, "device_mesh"):
        return tensor.detach().full_tensor()  # type: ignore[attr-defined]
    return tensor.detach()


def write(
    folder: Path,
    stem: str,
    tensors: Tensors,
    dtype: torch.dtype,
    make: Make | None = None,
    finish: Finish | None = None,
    split: Split = lambda name, tensor: {name: tensor},
    stored_as: Tensors | None = None,
    copied: Mapping[str, Stored] | None = None,
) -> list[str]:
    """Every rank calls this, and they take turns at the files, whose names it returns.

    With `make`, `tensors` only give names, sizes and types. `finish` runs on the rank that writes a tensor.
    Floating-point tensors are stored in `dtype`. Integers and booleans keep their own type.
    `stored_as` has a tensor with no memory for any that is stored in another type, or whose shape `finish` changes.
    Those among `tensors` that are `copied` come from another file, as they are.
    """
    copied = copied or {}
    stored_as = stored_as or {}
    outlines = tensors | stored_as
    dtypes = {}
    sizes = {}
    for name, tensor in outlines.items():
        is_cast = tensor.is_floating_point() and name not in stored_as and name not in copied
        dtypes[name] = dtype if is_cast else tensor.dtype
        sizes[name] = tensor.numel() * dtypes[name].itemsize
    names_in = _split_into_files(stem, sizes)

    # In each round the ranks gather one file for each of them, and then all write at once.
    files = list(names_in)
    for first in range(0, len(files), ranks.size()):
        mine = {}
        for writer, file in enumerate(files[first : first + ranks.size()]):
            for name in names_in[file]:
                ranks.meet()  # merging or writing may have kept one rank for long
                if name in copied:
                    if writer == ranks.rank():
                        mine[name] = copied[name].read().to(dtypes[name]).contiguous()
                elif writer == ranks.rank():
                    tensor = make(name) if make else whole(tensors[name])
                    if finish:
                        tensor = finish(name, tensor)
                    mine |= split(name, tensor.to("cpu", dtypes[name]).contiguous())
                elif not make:
                    whole(tensors[name])  # the writer needs this rank's shard
        if mine:
            save(mine, folder / files[first + ranks.rank()])

    if len(files) > 1 and ranks.rank() == 0:
        weight_map: dict[str, str] = {}
        for file in files:
            for name in names_in[file]:
                keys = split(name, torch.empty(outlines[name].shape, device="meta"))
                weight_map |= dict.fromkeys(keys, file)
        listing = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        write_json(folder / f"{stem}.safetensors.index.json", listing)
    return files


def _split_into_files(stem: str, sizes: dict[str, int]) -> dict[str, list[str]]:
    """Each file's name, and the tensors that go in it. `sizes` are in bytes."""
    if sum(sizes.values()) <= FILE_BYTES or stem == "adapter_model":  # peft reads no shards
        return {f"{stem}.safetensors": list(sizes)}

    from huggingface_hub import split_state_dict_into_shards_factory  # slow to import

    split = split_state_dict_into_shards_factory(
        sizes,
        get_storage_size=lambda size: size,
        filename_pattern=stem + "{suffix}.safetensors",
        max_shard_size=FILE_BYTES,
    )
    return split.filename_to_tensors


def save(tensors: Tensors, path: Path) -> None:
    """One file, which is on the disk when this returns."""
    metadata = {"format": "pt", "plaintune_format_version": str(FORMAT_VERSION)}
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    _put_in_order(metadata, path)

    # safetensors lets only the owner read the file. The rest of a team gets the rights that it has to the folder.
    read_and_write = 0o666
    path.chmod(path.parent.stat().st_mode & read_and_write)
    sync(path)


def _put_in_order(metadata: dict[str, str], path: Path) -> None:
    """safetensors writes the metadata's keys in a random order, and the same weights should give the same file."""
    before = b'{"__metadata__":'
    ordered = json.dumps(metadata, separators=(",", ":")).encode()
    with path.open("r+b") as file:
        file.seek(_HEADER_START)
        found = file.read(len(before + ordered))
        if found.startswith(before) and sorted(found) == sorted(before + ordered):
            file.seek(_HEADER_START)
            file.write(before + ordered)
