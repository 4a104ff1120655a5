"""What an export must know of the starting weights. It is found before step 1, as their files may be gone by the end.

Checkpoints and adapters keep it as source.json, so that export.py can round as the run itself would.
"""

import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from layers import stacked
from support import UserError, read_json, write_json
from support.models.weights import Stored, Tensors
from support.runs import rounding

_FILE = "source.json"
_PROBES = ("blocks.0.down.weight", "blocks.0.out.weight")  # the first that a model has says what type it is in
_ROWS = 4  # of each tensor, which stand for all of it


@dataclass(frozen=True)
class Facts:
    dtype: str = "float32"  # the export's, by default
    exact: dict[str, list[str]] = field(default_factory=dict)  # for "bf16" and "fp16", the tensors that are exact in it
    checksums: dict[str, int] = field(default_factory=dict)  # of the first rows of the base model's tensors
    wide: list[str] = field(default_factory=list)  # vectors that the source keeps in fp32, beside narrower matrices

    def rounds_stochastically(self, name: str, dtype: torch.dtype) -> bool:
        kinds = [kind for kind in self.exact if rounding.HALF_TYPES[kind] == dtype]
        return any(name in self.exact[kind] for kind in kinds)


def first_rows(stored: dict[str, Stored]) -> Tensors:
    return {name: first_of(name, tensor, _ROWS).clone() for name, tensor in stored.items()}


def first_of(name: str, tensor: Stored, rows: int) -> torch.Tensor:
    """Of a stack, those of its first expert."""
    if stacked.is_stack(name) and len(tensor.shape) == 3:
        return tensor.read(0, 1)[0, :rows]
    return tensor.read(0, rows)


def survey(rows: Tensors, config: dict[str, Any]) -> Facts:
    """`rows` are the base model's `first_rows`, and are empty from scratch."""
    if not rows:
        return Facts(_dtype_named_by(config))
    exact = {}
    for kind, dtype in rounding.HALF_TYPES.items():
        exact[kind] = [name for name in rows if rounding.is_exact(rows[name], dtype)]
    checksums = {name: zlib.crc32(rows[name].float().numpy().tobytes()) for name in rows}

    # Files that lack it are refused later, by name. No scheme quantizes the embedding.
    probes = ["embed.weight"] if config.get("quantization_config") else _PROBES
    dtype = next((rows[name].dtype for name in probes if name in rows), torch.float32)
    wide = [name for name in rows if rows[name].ndim == 1 and rows[name].dtype == torch.float32 != dtype]
    return Facts(str(dtype).removeprefix("torch."), exact, checksums, wide)


def _dtype_named_by(config: dict[str, Any]) -> str:
    return config.get("dtype") or config.get("torch_dtype") or "float32"


def write(folder: Path, facts: Facts) -> None:
    write_json(folder / _FILE, asdict(facts))


def for_export(folder: Path, found: Facts, names: list[str]) -> Facts:
    """Of the weights that a saved model or adapter was trained from. `found` are those of the files now at hand."""
    kept = read_json(folder / _FILE)
    if (folder / "adapter_config.json").exists():
        for name, checksum in kept.get("checksums", {}).items():
            if found.checksums.get(name, checksum) != checksum:
                advice = "Restore it, or name the right one as base_model_name_or_path in adapter_config.json."
                raise UserError(f"The base model has changed since {folder} was trained ({name} differs). {advice}")
        return found
    if "exact" in kept:
        return Facts(kept["dtype"], kept["exact"], wide=kept.get("wide", []))

    # A checkpoint of format 1 has only its source's config to go by.
    run = read_json(folder / "state.json").get("run")
    if not run:
        return found
    dtype = _dtype_named_by(run["model_config"])
    was_exact = dtype != "float32" and not run["options"]["from_scratch"]
    kinds = {"bfloat16": ["bf16", "fp16"], "float16": ["fp16"]}[dtype] if was_exact else []
    return Facts(dtype, dict.fromkeys(kinds, names))
