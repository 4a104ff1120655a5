"""Which code a run used. People edit plaintune, so its version number does not say."""

import subprocess
from hashlib import sha256
from pathlib import Path
from typing import Any

from support import log

_ROOT = Path(__file__).resolve().parents[2]


def describe(rewards: tuple[str, ...] = ()) -> dict[str, Any]:
    """For run.json: a hash of all the code, one of each file, and the git commit, if the code is under git."""
    paths = list(_ROOT.glob("[!_]*.py"))
    for folder in ("support", "extras", "layers"):
        paths += (_ROOT / folder).rglob("*.py")
    assert paths, f"{_ROOT} holds no code"

    files = {}
    for path in sorted(paths):
        if not path.name.startswith("."):  # such as an editor's lock
            files[path.relative_to(_ROOT).as_posix()] = _hash(path.read_bytes())
    for reward in rewards:
        path = Path(reward.rpartition(":")[0]).expanduser()
        if path.suffix == ".py" and path.is_file():
            files[f"the reward's {path.name}"] = _hash(path.read_bytes())
    return {"hash": _hash(repr(files).encode()), "commit": _commit(), "files": files}


def _hash(data: bytes) -> str:
    return sha256(data).hexdigest()[:16]


def _commit() -> str | None:
    def git(*arguments: str) -> str:
        return subprocess.run(["git", "-C", _ROOT, *arguments], capture_output=True, text=True, check=True).stdout

    try:
        # An installed copy may lie inside some other project's repository.
        git("ls-files", "--error-unmatch", "train.py")
        return git("rev-parse", "HEAD").strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def report_changes(old: dict[str, Any] | None, new: dict[str, Any], checkpoint: Path) -> None:
    """A change is allowed, since it may be the fix that the run was stopped for."""
    if old is None:
        log.say(f"The code has changed since {checkpoint} was saved, by an earlier version of plaintune.")
    elif old["hash"] != new["hash"]:
        names = sorted({*old["files"], *new["files"]})
        changed = [name for name in names if old["files"].get(name) != new["files"].get(name)]
        listed = ", ".join(changed[:5]) + (" and more" if len(changed) > 5 else "")
        log.warn(f"The code has changed since {checkpoint} was saved ({listed}). The run goes on with the new code.")
