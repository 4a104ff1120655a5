"""The product's own files, and ways to copy them and to run a command."""

import os
import shutil
import subprocess
import tomllib
from functools import partial

import tiny
from tiny import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def call(*command, cwd=ROOT, status=0, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def copied(tmp_path):
    """A function that trains with a copy of the product."""
    shutil.copytree(tiny.ROOT / "support", tmp_path / "copy" / "support")
    for path in tiny.ROOT.glob("*.py"):
        shutil.copy(path, tmp_path / "copy")
    return partial(tiny.train, before=partial(tiny.import_from, tmp_path / "copy"), logging_steps=1)
