"""Fine-tune Hugging Face language models: `plaintune.fit(model=..., data=...)`.

The files in this package are the checkout's, unchanged, so they import each other as `data`, `model` and `support`. A
user's own files may have those names too. So here our modules get an `__import__` of their own, which takes those
names as relative to this package. Nothing is added to sys.path, and no top-level name is taken.

The wheel has this file as __init__.py. Under that name in the checkout, it would hide the `packaging` library.
"""

import builtins
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

__all__ = ["Result", "UserError", "fit"]

_FOLDER = Path(__file__).parent
if not (_FOLDER / "train.py").exists():
    # An editable install has only this file here, and puts the checkout on sys.path.
    _FOLDER = next(Path(entry) for entry in reversed(sys.path) if Path(entry, "support", "command_line.py").exists())
    sys.modules[__name__].__path__.append(str(_FOLDER))
_OURS = {"extras", "layers", "support", *(path.stem for path in _FOLDER.glob("[!_]*.py"))}


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
    if level == 0 and name.partition(".")[0] in _OURS:
        return builtins.__import__(name, {"__package__": __name__}, None, fromlist, 1)
    return builtins.__import__(name, globals, locals, fromlist, level)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{__name__}.") else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder)


def __getattr__(name: str) -> Any:
    """Importing the package does not import torch, so that `plaintune train --help` answers at once."""
    if name == "UserError":
        return import_module(f"{__name__}.support").UserError
    if name in __all__:
        return getattr(import_module(f"{__name__}.train"), name)
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
