"""The files that a user names for a script to write: --dump, --output_file and report.py's --out.

An earlier file of that name may have been edited since. So unless the new one is the same, it is kept as NAME.~1~,
NAME.~2~ and so on, which is how `cp --backup=numbered` names it. No reader of data takes such a name.
"""

import filecmp
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import IO, Any

from support import files, printable

_STREAM_FOLDERS = ("/dev", "/dev/fd", "/proc/self/fd")  # /dev/stdout may lead to a file, which the shell has opened


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and str(path.parent) not in _STREAM_FOLDERS


@contextmanager
def keeping_earlier(path: Path) -> Iterator[None]:
    """Free `path` for the block to write. If the block fails before it has written anything, put the old file back."""
    if not _is_plain_file(path) or not path.stat().st_size:
        yield
        return

    path = path.resolve()  # a link stays one
    names = (path.with_name(f"{path.name}.~{number}~") for number in count(1))
    backup = next(name for name in names if not os.path.lexists(name))
    path.rename(backup)
    try:
        yield
    except BaseException:
        if not path.exists() or not path.stat().st_size:
            backup.replace(path)
        raise
    finally:
        if backup.exists() and path.exists() and filecmp.cmp(backup, path, shallow=False):
            backup.unlink()
        elif backup.exists():
            print(printable(f"note: The earlier {path.name} differs, and is kept as {backup}."), file=sys.stderr)


@contextmanager
def private_file(path: Path) -> Iterator[IO[Any]]:
    """Open a text file for rows or replies, which only its owner can read."""
    with keeping_earlier(path), files.open_private(path, "a") as file:
        if _is_plain_file(path):  # an empty one may have been there
            path.chmod(0o600)
        yield file
