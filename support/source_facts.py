"""What an export must know of the starting weights. It is found before step 1, as their files may be gone by the end.

Checkpoints and adapters keep it as source.json, so that export.py can round as the run itself would.
"""

import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from support import UserError, read_json, rounding, write_json
from support.weights import Stored, Tensors

_FILE = "source.json"
_PROBE = "blocks.0.down.weight"  # a matrix that every family has
_ROWS = 4  # of each tensor, which stand for all of it


@dataclass(frozen=True)
class Facts:
    dtype: str = "float32"  # the export's, by default
    exact: dict[str, list[str]] = field(default_factory=dict)  # for "bf16" and "fp16", the tensors that are exact in it
    checksums: dict[str, int] = field(default_factory=dict)  # of the first rows of the base model's tensors

    def rounds_stochastically(self, name: str, dtype: torch.dtype) -> bool:
        kinds = [kind for kind in self.exact if rounding.HALF_TYPES[kind] == dtype]
        return any(name in self.exact[kind] for kind in kinds)


def first_rows(stored: dict[str, Stored]) -> Tensors:
    return {name: tensor.read(0, _ROWS).clone() for name, tensor in stored.items()}


def survey(rows: Tensors, config: dict[str, Any]) -> Facts:
    """`rows` are the base model's `first_rows`, and are empty from scratch."""
    if not rows:
        return Facts(_dtype_named_by(config))
    exact = {}
    for kind, dtype in rounding.HALF_TYPES.items():
        exact[kind] = [name for name in rows if rounding.is_exact(rows[name], dtype)]
    checksums = {name: zlib.crc32(rows[name].float().numpy().tobytes()) for name in rows}

    probe = rows.get(_PROBE, torch.zeros(()))  # files that lack it are refused later, by name
    return Facts(str(probe.dtype).removeprefix("torch."), exact, checksums)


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
        return Facts(kept["dtype"], kept["exact"])

    # A checkpoint of format 1 has only its source's config to go by.
    run = read_json(folder / "state.json").get("run")
    if not run:
        return found
    dtype = _dtype_named_by(run["model_config"])
    was_exact = dtype != "float32" and not run["options"]["from_scratch"]
    kinds = {"bfloat16": ["bf16", "fp16"], "float16": ["fp16"]}[dtype] if was_exact else []
    return Facts(dtype, dict.fromkeys(kinds, names))
