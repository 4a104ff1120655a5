"""Download the files of a URL into the cache, once for each of their versions.

It has been run only against servers on loopback: plain HTTP, moto for S3, and a stand-in with the routes that
`huggingface_hub` 2.8 calls. gs:// and az:// share the code of s3://, and have never been run.
"""

import glob
import hashlib
import os
import re
import time
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from http.client import HTTPResponse
from pathlib import Path
from shutil import copyfileobj
from socket import gaierror
from ssl import SSLError
from urllib import parse, request
from urllib.error import URLError

from extras.sources import folders, urls
from support import UserError, need, read_json, write_json
from support.command_line import BOOLEANS
from support.files import atomic_write, remove, rename
from support.rows.cache import lock_in, short_hash
from support.rows.sources import File

WAITS = (0, 0.5, 1, 2, 4, 8)  # seconds before each attempt

_BACK_ENDS = {"s3": "s3fs", "gs": "gcsfs", "az": "adlfs"}
_VERSION_KEYS = ("ETag", "etag", "blob_id", "mtime")  # where fsspec's back ends put a file's version, best first


class _CutOff(ConnectionError):
    """A body that ended early."""


def download(url: str, cache: Path, for_training: bool) -> list[File]:
    folder = cache / "downloads" / short_hash(urls.address_of(url))
    if re.match("https?://", url, re.IGNORECASE):  # fsspec's own back end needs aiohttp, which the base install lacks
        return fetch(url, folder, _fetch_http)
    files = fetch(url, folder, partial(_fetch_fsspec, for_training=for_training))
    folders.refuse_several_splits(url, [file.name for file in files], for_training)  # an offline copy is checked too
    return files


def is_offline() -> bool:
    """Say whether offline mode was asked for, by a variable that `huggingface_hub` or `datasets` reads."""
    for_the_hub = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE", "")
    return BOOLEANS.get(os.environ.get("HF_DATASETS_OFFLINE", for_the_hub).lower(), False)


def fetch(url: str, folder: Path, attempt: Callable[[str, Path], Iterable[File]]) -> list[File]:
    """Bring the copy in `folder` up to date, with retries. Only in offline mode does the last copy serve instead."""
    index = folder / "files.json"  # each file's name, and which copy is its latest
    has_copy = os.path.exists(index)

    # Offline there is still one attempt. A cluster that cannot reach the hub may well reach its own storage.
    for wait in WAITS[:1] if is_offline() and has_copy else WAITS:
        time.sleep(wait)
        try:
            with lock_in(folder, f"downloading {url}"), atomic_write(index) as temporary:
                files = list(attempt(url, folder))
                write_json(temporary, {file.name: file.path.name for file in files})
            return files
        except UserError:
            raise
        except Exception as error:  # every back end has exception classes of its own
            failure = f"Cannot fetch {url}: {_described(error, url)}"
            is_refused = _is_refusal(error)
            if is_refused or type(error).__name__ == "OfflineModeIsEnabled":  # the hub's client is slow to import
                break

    if has_copy and is_offline():
        notes = (f"offline, so the last downloaded copy is used. {failure}",)
        return [File(urls.without_secrets(name), folder / copy, notes) for name, copy in read_json(index).items()]
    if has_copy and not is_refused:
        failure += ". To use the last downloaded copy, which may be out of date, set HF_HUB_OFFLINE=1."
    raise UserError(failure)


def _described(error: BaseException, url: str) -> str:
    """Say what went wrong, with no secret of the URL nor of one that it redirects to."""
    if urls.without_secrets(urls.address_of(url)) == url:
        words = [urls.without_secrets(word) for word in str(error).split()]
        return " ".join([f"{type(error).__name__}:", *words])

    # A library may quote a secret in any form, and so may a server. So none of their text is passed on.
    cause = error.reason if isinstance(error, URLError) else error
    details = [type(error).__name__, status_of(error)]
    if isinstance(cause, _CutOff | SSLError | gaierror):  # these know at most the host
        details.append(str(cause))
    elif isinstance(cause, OSError) and isinstance(cause.errno, int):
        details.append(os.strerror(cause.errno))
    return " ".join(map(str, filter(None, details)))


def status_of(error: BaseException) -> int:
    """Return the HTTP status, where urllib, aiohttp or the hub's client puts it, or else 0."""
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", 0)
    return status if isinstance(status, int) else 0


def _is_refusal(error: Exception) -> bool:
    """Return whether asking again would get the same answer."""
    if status_of(error) in range(400, 500) and status_of(error) not in (408, 429):  # a time-out, and too many requests
        return True
    # The clouds' libraries are optional, and their errors for missing credentials share no class.
    return isinstance(error, FileNotFoundError | PermissionError | ValueError) or "Credentials" in repr(error)


def keep(folder: Path, version: str, save: Callable[[Path], object]) -> Path:
    """Return the copy of this version of a file, which is saved first if it is new. It is never replaced."""
    path = folder / short_hash(version)
    if not (version and path.exists()):
        with atomic_write(path) as temporary:
            save(temporary)
            temporary.chmod(0o600)
    if version:
        return path

    # With no version, a copy is named by its contents, since another rank may be reading an earlier one.
    with path.open("rb") as file:
        named = folder / hashlib.file_digest(file, "sha256").hexdigest()
    if not named.exists():
        rename(path, named)
    remove(path)
    return named


class _BasicAuth(request.BaseHandler):
    """Sends a user and password to one server, and to no other that it redirects to."""

    def __init__(self, address: str, user: str) -> None:
        self.first = request.Request(address)
        self.credentials = b64encode(parse.unquote_to_bytes(user if ":" in user else f"{user}:")).decode()

    def http_request(self, sent: request.Request) -> request.Request:
        if parse.urlsplit(sent.full_url).netloc == self.first.host and sent.type in (self.first.type, "https"):
            sent.add_unredirected_header("Authorization", f"Basic {self.credentials}")
        return sent

    https_request = http_request


def _fetch_http(url: str, folder: Path) -> list[File]:
    scheme, user, place, query = urls.parts(urls.address_of(url))
    address = parse.quote(scheme + place + query, safe="%/:=&?~#+!$,;'@()*[]")
    opener = request.build_opener(_BasicAuth(address, user)) if user else request.build_opener()
    with opener.open(request.Request(address, headers={"User-Agent": "plaintune"}), timeout=60) as reply:
        if reply.peek(64).lstrip().lower().startswith((b"<!doctype html", b"<html")):
            raise UserError(f"Cannot fetch {url}: this is a web page. Give the link to the raw file.")
        stamp = reply.headers["ETag"] or reply.headers["Last-Modified"]
        path = keep(folder, f"{stamp} {reply.length}" if stamp else "", partial(_save_body, reply))
    return [File(urls.without_secrets(url), path)]


def _save_body(reply: HTTPResponse, path: Path) -> None:
    with path.open("wb") as out:
        copyfileobj(reply, out)
    # Read in blocks, a body that ends early raises nothing. `length` is what was promised and has not come.
    if reply.length:
        raise _CutOff(f"the body was cut off {reply.length:,} bytes early")


def _fetch_fsspec(url: str, folder: Path, for_training: bool) -> Iterator[File]:
    need(_BACK_ENDS.get(url.split(":")[0], "fsspec"), url)
    remote, root = need("fsspec", url).core.url_to_fs(urls.address_of(url))
    remote.invalidate_cache()  # fsspec keeps listings for as long as the process lives

    is_glob = glob.has_magic(urls.without_secrets(root))  # the ? of a query is no wildcard
    notes: tuple[str, ...] = ()
    if not is_glob and remote.info(root)["type"] == "file":
        details = {root: remote.info(root)}
        names = [root]
    else:
        details = remote.glob(root, detail=True) if is_glob else remote.find(root, detail=True)
        visible = [name for name in details if details[name]["type"] == "file" and "/." not in name.removeprefix(root)]
        names, notes = folders.data_files(url, visible, remote.cat_file, for_training)

    for name in names:
        stamp = next(filter(None, map(details[name].get, _VERSION_KEYS)), None)
        path = keep(folder, f"{name} {stamp}" if stamp else "", partial(remote.get_file, name))
        yield File(urls.without_secrets(remote.unstrip_protocol(name)), path, notes)
