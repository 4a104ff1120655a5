"""What every run needs. Nothing in this folder imports from outside it, except by name through `extra`."""

import importlib
import json
import re
from pathlib import Path
from typing import Any

VERSION = "0.1.0"

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # but not the tab or the newline


def printable(text: str) -> str:
    """Data must not be able to steer a terminal. So all that is printed has its control characters spelled out."""
    return _CONTROL_CHARACTER.sub(lambda found: repr(found[0]).strip("'"), text)


class UserError(Exception):
    """A mistake that the user can mend. It is printed once, with no traceback, and the exit status is 2."""

    def __str__(self) -> str:
        return printable(super().__str__())


class BadRow(UserError):
    """A row that cannot be trained on. Whoever knows the file and line adds them, or counts the row as skipped."""


class Stop(Exception):
    """All ranks raise it together, between two steps. So the run can save the finished steps before it ends."""


def first_line(error: BaseException) -> str:
    """Of another library's error, to quote in ours."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def need(module: str, purpose: str) -> Any:
    """Import an optional dependency."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.split(".")[0]
        raise UserError(f"{purpose} needs {package} ({error}). Install it: pip install {package}") from None


def extra(module: str, purpose: str) -> Any:
    """Import a module of extras/ or layers/ by its name. This is the only way in which the core reaches one."""
    try:
        return __import__(module, fromlist=["__name__"])  # importlib would bypass the installed package's hook
    except ModuleNotFoundError as error:
        missing = str(error.name).removeprefix("plaintune.")
        if missing.partition(".")[0] not in ("extras", "layers"):
            raise
        path = module.replace(".", "/")
        problem = f"{purpose} needs {path}.py, and this copy of plaintune lacks {missing.replace('.', '/')}"
        raise UserError(f"{problem}. Restore it from the full source.") from None


def has_extra(module: str) -> bool:
    """Say whether this copy has a module that a run can do without."""
    return (Path(__file__).parent.parent / f"{module.replace('.', '/')}.py").exists()


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one where there is no such file."""
    try:
        value = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return value


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
