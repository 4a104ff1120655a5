"""The plumbing for files: an atomic write, a lock, a checksum, and a guard against overwriting an input."""

import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import filelock

from support import UserError

TEMPORARY = re.compile(r"\.partial(-[0-9a-f]{16})?")  # no user would choose such a name


def temporary_path(folder: Path) -> Path:
    """Return a name that was never used. Under NFS, another node may take a used name for the folder that had it."""
    return folder / f".partial-{os.urandom(8).hex()}"


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to make a file or a folder at. It becomes `path` only if the block succeeds."""
    temporary = temporary_path(path.parent)
    try:
        yield temporary
        sync(*temporary.rglob("*"), temporary)
        rename(temporary, path)
    finally:
        remove(temporary)


def open_private(path: Path, mode: str = "w") -> IO[Any]:
    """Open a file for what comes from the user's rows. If it is new, only its owner can read it."""
    encoding = None if "b" in mode else "utf-8"
    return open(path, mode, encoding=encoding, opener=lambda name, flags: os.open(name, flags, 0o600))


def rename(source: Path, target: Path) -> None:
    """Rename a file or a folder, and wait until the disk has the new name."""
    source.replace(target)
    sync(target.parent)


def sync(*paths: Path) -> None:
    """Wait until these files or folders are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(path: Path) -> None:
    """Remove a file, a link or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, if_taken: Callable[[], None]) -> Iterator[None]:
    """Hold a lock that ends with this process. If another process has it, call `if_taken` and then wait.

    On a file system without locks, go on without one. filelock would use a mere file there, which outlives a kill.
    """
    # The file is made first, so that a folder that we may not write to is not taken for one without locks.
    path.parent.mkdir(parents=True, exist_ok=True)
    path.open("a").close()
    lock = filelock.FileLock(path, fallback_to_soft=False)
    with ExitStack() as held:
        try:
            held.enter_context(lock.acquire(timeout=0))
        except filelock.Timeout:
            if_taken()
            held.enter_context(lock.acquire())
        except OSError:
            pass
        yield


def checksum(path: Path) -> int:
    """Return the file's CRC-32. Checkpoints store it, so it cannot change."""
    value = 0
    with path.open("rb") as file:
        while piece := file.read(4 * 2**20):
            value = zlib.crc32(piece, value)
    return value


def refuse_to_overwrite(flag: str, outputs: Iterable[Path], inputs: Iterable[str | Path]) -> None:
    """Stop if a file or a folder that `flag` would write is one of the inputs, under any name or link."""
    read = {_identity(Path(name).expanduser()) for name in inputs} - {None}
    for path in outputs:
        if _identity(path) in read:
            raise UserError(f"{flag} would overwrite {path}, which this run reads. Choose another {flag}.")


def _identity(path: Path) -> tuple[int, int] | None:
    if not os.path.exists(path):  # a URL may be too long for a file's name, and then Path.exists would raise
        return None
    status = path.stat()
    return status.st_dev, status.st_ino
