"""The starting policy's log-probabilities, which a preference run keeps in its output folder for a resume.

The file's name ends with its checksum, and not with .safetensors, since vLLM would load it as weights.
"""

from hashlib import sha256
from pathlib import Path

from support import ranks
from support.models import weights
from support.models.weights import Tensors
from support.runs import atomic, manifest
from support.runs.checkpoint import checksum
from support.runs.output_folder import Record


def stem_for(record: Record, steps: int, data: list[str]) -> Path:
    """By all that decides which pairs are scored, and by what model. `data` are fingerprints."""
    options = record["options"]
    about = [  # this order is part of the stored format
        options["seed"],
        options["shuffle"],
        options["batch_size"],
        options["batch_tokens"],
        options["max_seq_length"],
        steps,
        record["model_fingerprint"],
        record["model_config"],
        data,
    ]
    key = sha256(repr(about).encode()).hexdigest()[:16]
    return Path(options["output_dir"], f"reference-{key}")


def read(stem: Path) -> Tensors:
    """Nothing, unless there is an undamaged file. Every rank must call it."""

    def find_whole() -> Path | None:
        for path in stem.parent.glob(f"{stem.name}_*"):
            if path.name.endswith(f"_{checksum(path)}"):
                return path
        return None

    path = ranks.on_first(find_whole)
    found = weights.contents(path) if path else {}
    return {name: stored.read().clone() for name, stored in found.items()}


def write(stem: Path, tensors: Tensors) -> None:
    """Every rank must call it."""
    folder = stem.parent
    with atomic.draft_in(folder) as draft:
        ranks.on_first(lambda: weights.save(tensors, draft / "new"))

    def replace_the_old() -> None:
        name = f"{stem.name}_{checksum(draft / 'new')}"
        manifest.put(folder, draft / "new", name)
        manifest.discard_all(folder, rf"(?!{name}$){stem.name}_\d+")
        draft.rmdir()

    ranks.on_first(replace_the_old)
