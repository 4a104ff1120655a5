import json
from pathlib import Path
from typing import Any

from support.command_line import options_from  # noqa: F401  # SHIM


def read_metrics(folder: Path) -> list[dict[str, Any]]:  # OLD: this belongs beside what writes the file
    path = folder / "metrics.jsonl"
    if not path.is_file():
        return []
    return [json.loads(line) for line in path.read_bytes().splitlines()]
