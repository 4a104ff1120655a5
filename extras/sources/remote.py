"""Download the files of a URL into the cache, once for each of their versions."""

import glob
import hashlib
import re
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from http.client import HTTPResponse
from pathlib import Path
from shutil import copyfileobj
from urllib import parse, request

from extras.sources import folders
from support import UserError, need, read_json, write_json
from support.files import atomic_write, remove, rename
from support.rows.cache import lock_in, short_hash
from support.rows.sources import File

WAITS = (0, 0.5, 1, 2, 4, 8)  # seconds before each attempt

_BACK_ENDS = {"s3": "s3fs", "gs": "gcsfs", "az": "adlfs"}
_VERSION_KEYS = ("ETag", "etag", "blob_id", "mtime")  # where fsspec's back ends put a file's version, best first


def download(url: str, cache: Path) -> list[File]:
    # fsspec's own HTTP back end needs aiohttp, which the base install lacks.
    attempt = _fetch_http if re.match("https?://", url) else _fetch_fsspec
    return fetch(url, cache / "downloads" / short_hash(url), attempt)


def fetch(url: str, folder: Path, attempt: Callable[[str, Path], Iterable[File]]) -> list[File]:
    """Bring the copy in `folder` up to date, with retries. Where the server cannot be reached, the last copy serves."""
    index = folder / "files.json"  # each file's name, and which copy is its latest
    shown = url.split("?")[0]  # a query may hold a signature
    for wait in WAITS:
        time.sleep(wait)
        try:
            with lock_in(folder, f"downloading {shown}"), atomic_write(index) as temporary:
                files = list(attempt(url, folder))
                write_json(temporary, {file.name: file.path.name for file in files})
            return files
        except UserError:
            raise
        except Exception as error:  # every back end has exception classes of its own
            failure = UserError(f"Cannot fetch {shown}: {type(error).__name__}: {error}")
            if _is_refusal(error):
                raise failure from None
            if type(error).__name__ == "OfflineModeIsEnabled":  # the hub's client is slow to import
                break

    if not index.exists():
        raise failure
    notes = (f"the last downloaded copy is used. {failure}",)
    return [File(name, folder / copy, notes) for name, copy in read_json(index).items()]


def _is_refusal(error: Exception) -> bool:
    """Return whether asking again would get the same answer. An old copy must not hide such an error."""
    status = getattr(error, "code", None) or getattr(getattr(error, "response", None), "status_code", 0)
    if status in range(400, 500) and status not in (408, 429):  # a time-out, and too many requests
        return True
    # The clouds' libraries are optional, and their errors for missing credentials share no class.
    return isinstance(error, FileNotFoundError | PermissionError | ValueError) or "Credentials" in repr(error)


def keep(folder: Path, version: str, save: Callable[[Path], object]) -> Path:
    """Return the copy of this version of a file, which is saved first if it is new. It is never replaced."""
    path = folder / short_hash(version)
    if not (version and path.exists()):
        with atomic_write(path) as temporary:
            save(temporary)
    if version:
        return path

    # With no version, a copy is named by its contents, since another rank may be reading an earlier one.
    with path.open("rb") as file:
        named = folder / hashlib.file_digest(file, "sha256").hexdigest()
    if not named.exists():
        rename(path, named)
    remove(path)
    return named


def _fetch_http(url: str, folder: Path) -> list[File]:
    address = parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]")
    with request.urlopen(request.Request(address, headers={"User-Agent": "plaintune"}), timeout=60) as reply:
        if reply.peek(64).lstrip().lower().startswith((b"<!doctype html", b"<html")):
            raise ValueError("this is a web page. Give the link to the raw file.")
        stamp = reply.headers["ETag"] or reply.headers["Last-Modified"]
        path = keep(folder, f"{stamp} {reply.length}" if stamp else "", partial(_save_body, reply))
    return [File(re.split("[?#]", url)[0], path)]


def _save_body(reply: HTTPResponse, path: Path) -> None:
    with path.open("wb") as out:
        copyfileobj(reply, out)
    # Read in blocks, a body that ends early raises nothing. `length` is what was promised and has not come.
    if reply.length:
        raise ConnectionError(f"the body was cut off {reply.length:,} bytes early")


def _fetch_fsspec(url: str, folder: Path) -> Iterator[File]:
    need(_BACK_ENDS.get(url.split(":")[0], "fsspec"), url)
    remote, root = need("fsspec", url).core.url_to_fs(url)
    remote.invalidate_cache()  # fsspec keeps listings for as long as the process lives

    is_glob = glob.has_magic(root)
    notes: tuple[str, ...] = ()
    if not is_glob and remote.info(root)["type"] == "file":
        details = {root: remote.info(root)}
        names = [root]
    else:
        details = remote.glob(root, detail=True) if is_glob else remote.find(root, detail=True)
        visible = [name for name in details if details[name]["type"] == "file" and "/." not in name.removeprefix(root)]
        names, notes = folders.data_files(url, "" if is_glob else root, visible)

    for name in names:
        stamp = next(filter(None, map(details[name].get, _VERSION_KEYS)), None)
        path = keep(folder, f"{name} {stamp}" if stamp else "", partial(remote.get_file, name))
        yield File(remote.unstrip_protocol(name), path, notes)
