"""The product's own files, and ways to copy them and to run a command."""

import os
import shutil
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path

import tiny
from tiny import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FOLDERS = [name for name in ("support", "extras", "layers") if (ROOT / name).is_dir()]
TOP = sorted(ROOT.glob("*.py"))
SUPPORT = sorted(ROOT.glob("support/**/*.py"))
MODULES = TOP + sorted(path for name in FOLDERS for path in (ROOT / name).rglob("*.py"))
assert TOP and SUPPORT, f"{ROOT} holds no product"


def call(*command, cwd=ROOT, status=0, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def copy_product(folder, without=()):
    """`without` names the top-level files and folders to leave out."""
    folder.mkdir(exist_ok=True)
    for name in FOLDERS:
        if name not in without:
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in TOP:
        if path.name not in without:
            shutil.copy(path, folder)
    return folder


def copied(tmp_path):
    """Return a function that trains with a copy of the product."""
    copy = copy_product(tmp_path / "copy")
    return partial(tiny.train, before=partial(tiny.import_from, copy), logging_steps=1)


def import_only_from(folder):
    """Hide every other checkout, such as an editable install, which would supply the files that `folder` lacks."""
    sys.path[:] = [entry for entry in sys.path if not Path(entry, "support", "command_line.py").exists()]
    tiny.import_from(folder)
