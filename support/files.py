"""The plumbing that the cache and the output folder share: an atomic write, a lock and a checksum."""

import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock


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
    """Hold a lock that ends with this process. If another process has it, call `if_taken` and then wait."""
    lock = filelock.FileLock(path)
    try:
        held = lock.acquire(timeout=0)
    except filelock.Timeout:
        if_taken()
        held = lock.acquire()
    with held:
        yield


def checksum(path: Path) -> int:
    """Return the file's CRC-32. Checkpoints store it, so it cannot change."""
    value = 0
    with path.open("rb") as file:
        while piece := file.read(4 * 2**20):
            value = zlib.crc32(piece, value)
    return value
