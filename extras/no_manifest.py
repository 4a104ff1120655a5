"""Work out which files are a run's own, in an output folder that has no manifest.

That is a folder of format 1, or one that was copied without its hidden files, or into which a checkpoint was copied.
"""

import re
from pathlib import Path

from support.runs import manifest

_STATE_FILES = r"(state|source|quantization_config)\.json|optimizer(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
IN_A_SAVED_MODEL = rf"{manifest.MODEL_FILES}|{manifest.ADAPTER_FILES}|{_STATE_FILES}"
_NAMES = re.compile(rf"{manifest.ENTRIES}|({manifest.MODEL_FOLDERS})/(best/)?({IN_A_SAVED_MODEL})")


def infer_files(folder: Path) -> set[str]:
    """Return what the manifest would list."""
    return _in_checkpoints(folder) | _named_as_ours(folder)


def _in_checkpoints(folder: Path) -> set[str]:
    """Each checkpoint lists its own files."""
    names = set()
    for path in folder.glob("*checkpoint-*/state.json"):
        state = manifest.read_record(path)
        if state and re.fullmatch(manifest.MODEL_FOLDERS, path.parent.name):
            names |= {f"{path.parent.name}/{name}" for name in [path.name, *state.get("files", [])]}
    return names


def _named_as_ours(folder: Path) -> set[str]:
    """Return the files that a run with the options in run.json would have written."""
    options = manifest.read_record(folder / "run.json").get("options")
    if not options:
        return set()
    entries = [path.name for path in folder.iterdir() if path.is_file() or re.fullmatch(r"best-\d+", path.name)]
    if options.get("lora_rank"):
        entries.append("adapter")
    if "tensorboard" in options.get("report_to", []):
        entries.append("tensorboard")
    return {name for entry in entries for name in manifest.files_at(folder, entry) if _NAMES.fullmatch(name)}
