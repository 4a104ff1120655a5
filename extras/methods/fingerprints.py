"""Fingerprints of rewards and episodes, by which a resumed run tells that one has changed, and names the change.

A function from a file is known by that file, and by the files beside it that it imports. One that is given to `fit`
may have no file, so it is known by its bytecode and by the values that it uses. Only hashes leave this module.
"""

import ast
import dis
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

# These may be renewed, and decide no score.
_CREDENTIAL = re.compile(r"(?i)(api_?key|password|(access|auth|hf)_token)$")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_DEEPEST = 60  # values inside each other

# A function may count its calls, or fill a cache, and that is no change. For each part that a run in this process has
# altered, this has {(its name, its fingerprint after the run): its fingerprint before, or "" if it had none}.
_before_a_run: dict[tuple[str, str], str] = {}


def digest(contents: str | bytes) -> str:
    if isinstance(contents, str):
        contents = contents.encode(errors="backslashreplace")
    return sha256(contents).hexdigest()[:16]


# Files


def of_module(title: str, module: ModuleType) -> dict[str, str]:
    """Hash a module's file and, unless it is an installed one, the files that it imports from its own folder."""
    path = Path(str(module.__file__))
    root = path.parents[len(module.__package__.split(".")) if module.__package__ else 0]
    paths = [path]
    for one in () if _is_installed(module.__name__) else paths:  # the list grows meanwhile
        paths += [other for other in dict.fromkeys(_imported_by(one, root)) if other not in paths]
    return {f"the file {one.relative_to(root)} of {title}": digest(one.read_bytes()) for one in paths}


def _imported_by(path: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(ast.parse(path.read_bytes(), path)):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        for alias in node.names:
            place = root
            name = alias.name
            if isinstance(node, ast.ImportFrom):
                place = path.parents[node.level - 1] if node.level else root
                name = f"{node.module or ''}.{name}"
            for part in filter(None, name.split(".")):
                place /= part
                yield from filter(Path.is_file, [place.with_suffix(".py"), place / "__init__.py"])


def _is_standard(module: str | None) -> bool:
    return str(module).partition(".")[0] in sys.stdlib_module_names


def _is_installed(module: str | None) -> bool:
    file = getattr(sys.modules.get(str(module)), "__file__", None)
    return _is_standard(module) or "-packages" in str(file)


# Functions


def of_function(title: str, function: Callable[..., Any]) -> dict[str, str]:
    """Hash the function's code, and each of its arguments, variables and attributes apart."""
    parts = {part: _before_a_run.get((part, value), value) for part, value in _as_it_is(title, function).items()}
    return {part: value for part, value in parts.items() if value}


def excuse_changes(title: str, function: Callable[..., Any], before: dict[str, str]) -> None:
    """Call it after a run. What differs from `before` is the function's own doing."""
    for part, value in _as_it_is(title, function).items():
        if before.get(part) != value:
            _before_a_run[part, value] = before.get(part, "")


def _as_it_is(title: str, function: Callable[..., Any]) -> dict[str, str]:
    hasher = _Hasher()
    return {f"{part} of {title}": hasher.hash(value) for part, value in _parts(function).items()}


def _parts(function: Any) -> dict[str, Any]:
    """Return all that decides what a callable does, by what a message calls it."""
    if isinstance(function, partial):
        by_position = {f"argument {number}": value for number, value in enumerate(function.args, 1)}
        return _parts(function.func) | by_position | _named("the argument", function.keywords)
    if isinstance(function, MethodType):
        return _parts(function.__func__) | _parts(function.__self__)
    if isinstance(function, type):
        return {"the class": function}
    if not isinstance(function, FunctionType):
        return {"the class": type(function)} | _named("the attribute", _attributes(function))

    code = function.__code__
    variables = {} if _is_installed(function.__globals__.get("__name__")) else _globals_of(function)
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # it has no value yet
            variables[name] = cell.cell_contents
    defaults = dict(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ())))
    defaults |= function.__kwdefaults__ or {}
    return {"the code": code} | _named("the default", defaults) | _named("the variable", variables)


def _named(kind: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{kind} '{name}'": value for name, value in _without_credentials(values).items()}


def _without_credentials(values: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in values.items() if not (isinstance(key, str) and _CREDENTIAL.search(key))}


def _globals_of(function: FunctionType) -> dict[str, Any]:
    """Return the globals that it reads. Of the user's own modules, return the members that it names."""
    codes = [function.__code__]
    for code in codes:  # the list grows meanwhile
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    read = {one.argval for code in codes for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL"}
    found = {name: function.__globals__[name] for name in sorted(read & function.__globals__.keys())}

    named = {name for code in codes for name in code.co_names}
    for name, value in list(found.items()):
        if isinstance(value, ModuleType) and not _is_installed(value.__name__):
            found |= {f"{name}.{member}": vars(value)[member] for member in named & vars(value).keys()}
    return found


def _attributes(value: Any) -> dict[str, Any]:
    slots = [name for name, member in vars(type(value)).items() if isinstance(member, MemberDescriptorType)]
    return dict(getattr(value, "__dict__", {})) | {name: getattr(value, name, None) for name in slots}


class _Hasher:
    """Hashes a value by its contents, so that neither addresses nor the order of a set count."""

    def __init__(self) -> None:
        self.known: dict[int, tuple[Any, str]] = {}  # by id. The value is kept, so that no other gets its id

    def hash(self, value: Any, depth: int = 0) -> str:
        if value is None or isinstance(value, str | bytes | int | float):
            return repr(value) if depth else digest(repr(value))
        if id(value) not in self.known and depth < _DEEPEST:
            self.known[id(value)] = value, "itself"  # it may be among its own contents
            if isinstance(value, dict):
                hashes = sorted(self.hash(item, depth + 1) for item in _without_credentials(value).items())
            elif isinstance(value, set | frozenset):
                hashes = sorted(self.hash(item, depth + 1) for item in value)
            else:
                hashes = [self.hash(item, depth + 1) for item in _contents(value)]
            self.known[id(value)] = value, digest(repr(hashes))
        return self.known.get(id(value), (value, "too deep"))[1]


def _contents(value: Any) -> list[Any]:
    """Return the simpler values that one is made of."""
    kind = type(value)
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, type | FunctionType) and _is_installed(value.__module__):
        return [value.__qualname__]
    if isinstance(value, FunctionType):
        return [_parts(value)]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type):
        members = {name: one for name, one in vars(value).items() if callable(one) or not name.startswith("__")}
        return [value.__bases__, members]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, staticmethod | classmethod) or "__wrapped__" in getattr(value, "__dict__", ()):
        return [value.__wrapped__]
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, np.ndarray | np.generic):
        return [value.tolist()] if value.dtype.hasobject else [value.shape, digest(value.tobytes())]
    if kind in (torch.Tensor, torch.nn.Parameter) and not value.is_meta:
        return [value.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy()]
    if isinstance(value, torch.nn.Module):
        return [kind, value.state_dict()]
    if isinstance(value, SimpleNamespace | Namespace) or not _is_installed(kind.__module__):
        return [kind, _attributes(value)]
    if hasattr(kind, "to_dict"):  # a table, or a config
        return [value.to_dict()]

    # Other libraries' objects, such as clients, have their settings in public attributes and their handles in private.
    attributes = {} if _is_standard(kind.__module__) else _attributes(value)
    settings = {name: one for name, one in attributes.items() if not name.startswith("_")}
    if settings:
        return [kind, settings]

    # A path, a date or a formula is a value, and so has its own `==`. A lock, a pool or an open file has none.
    is_value = kind.__eq__ is not object.__eq__ and value is not os.environ
    return [kind, _ADDRESS.sub("", repr(value))] if is_value else [kind]
