"""A source's name (a path, a folder, a glob or a URL) to files on this machine. readers.py reads their rows."""

import glob
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatch
from functools import lru_cache, partial
from hashlib import file_digest, sha256
from http.client import HTTPResponse
from itertools import takewhile
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from urllib import parse, request

import filelock

from support import UserError, need, printable, read_json, write_json
from support.runs import manifest

KINDS = "jsonl, ndjson, json, csv, tsv, txt, md, parquet, arrow, tokens"
SUFFIX = re.compile(rf"\.({KINDS.replace(', ', '|')})(\.gz)?$", re.I)
# These have a data file's ending, but are a data set's documents, or the bookkeeping of `save_to_disk`.
NOT_DATA = re.compile(r"(readme|license)\.(md|txt)|(dataset_(infos?|dict)|state)\.json|cache-\w+\.arrow", re.I)
SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation|uation)?(?![a-z])")

WAITS = (0, 0.5, 1, 2, 4, 8)  # seconds before each attempt at a download
HASH_WHOLE = 1 << 30  # a source with more bytes is known by its sizes, times and samples

_SAMPLE_SIZE = 1 << 16
_SAMPLE_EVERY = 1 << 26
_BACK_ENDS = {"s3": "s3fs", "gs": "gcsfs", "az": "adlfs"}
_VERSION_KEYS = ("ETag", "etag", "blob_id", "mtime")  # where fsspec's back ends put a file's version, best first
_URL_PUNCTUATION = "%/:=&?~#+!$,;'@()*[]"


class File(NamedTuple):
    name: str  # as the user knows it
    path: Path
    notes: tuple[str, ...] = ()  # for the report


Fetcher = Callable[[str, Path], Iterable[File]]  # one attempt to download a URL's files into a folder


class Listing(NamedTuple):
    names: list[str]
    notes: tuple[str, ...]


def locate(source: str, cache: Path) -> list[File]:
    """The files of a source, on this machine."""
    name = source.removeprefix("file://")
    if "://" in name:
        return fetch(source, cache / "downloads" / short_hash(source))

    path = Path(name).expanduser()
    if path.is_file():
        return [File(name, path)]

    folder = str(path) if path.is_dir() else ""
    listing = data_files(source, folder, files_in(path, cache))
    return [File(name, Path(name), listing.notes) for name in listing.names]


def files_in(path: Path, cache: Path) -> list[str]:
    """All the user's files in a folder or a glob, whether they are data or not."""
    found = _matches(path)
    for part in ("prepared", "downloads", "rows"):  # the cache may lie in the folder too
        ours = os.path.abspath(cache / part) + os.sep
        found = [match for match in found if not os.path.abspath(match).startswith(ours)]
    return found


def local_files(source: str) -> list[str]:
    """The data files that a folder or a glob stands for now. A URL has none."""
    name = source.removeprefix("file://")
    if "://" in name:
        return []
    return list(filter(is_data, _matches(Path(name).expanduser())))


def would_read(source: str, file: Path) -> bool:
    """Whether a folder or a glob would take in a file that is yet to be written."""
    pattern = os.path.abspath(os.path.expanduser(source.removeprefix("file://")))
    path = Path(os.path.abspath(file))
    if not is_data(path.name):
        return False
    if os.path.isdir(pattern):
        return path.is_relative_to(pattern)
    return path.match(pattern) or ("**" in pattern and fnmatch(str(path), pattern.replace("**/", "*")))


def _matches(path: Path) -> list[str]:
    """Of a folder or a glob. Output folders that lie below it are passed over, unless it names a file in them."""
    if path.is_dir():
        root = path
        pattern = f"{glob.escape(str(path))}/**"
    else:
        root = _fixed_part(path)
        pattern = str(path)
    found = [match for match in glob.glob(pattern, recursive=True) if Path(match).is_file()]
    if not glob.has_magic(Path(pattern).name):
        return found

    @lru_cache(maxsize=4096)
    def is_in_output(folder: Path) -> bool:
        is_below_root = len(folder.parts) > len(root.parts)
        return is_below_root and (manifest.is_output(folder) or is_in_output(folder.parent))

    return [match for match in found if not is_in_output(Path(match).parent)]


def _fixed_part(pattern: Path) -> Path:
    """The folder that a glob starts from."""
    return Path(*takewhile(lambda part: not glob.has_magic(part), pattern.parts[:-1]))


def container(file: File) -> str:
    """Which of KINDS the file's name ends in, if any."""
    suffix = SUFFIX.search(file.name)
    return suffix[1].lower() if suffix else ""


def data_files(source: str, folder: str, found: list[str]) -> Listing:
    """The data among the files of a folder or a glob, and a note on the rest. For a glob, `folder` is empty."""
    names = sorted(filter(is_data, found))
    if not names:
        message = f"{source}: no such file, nor a folder or glob with data files ({KINDS})."
        if re.fullmatch(r"[\w-]+/[\w-]+", source):
            message += f" For a data set on the hub, give --dataset_name {source}"
        raise UserError(message)

    # A whole folder would put its test set in the training data. A glob is the user's own choice.
    splits = _splits_in(folder, names)
    if folder and len(splits) > 1:
        raise UserError(f"{source} holds several splits ({', '.join(splits.values())}). Name one, by path or glob.")

    unread = set(found) - set(names)
    if not unread:
        return Listing(names, ())
    shown = sorted(Path(name).name for name in unread)[:5]
    note = f"not read: {', '.join(shown)} ({len(unread)} in all)"
    return Listing(names, (note,))


def is_data(name: str) -> bool:
    return bool(SUFFIX.search(name)) and not NOT_DATA.fullmatch(Path(name).name)


def _splits_in(folder: str, names: list[str]) -> dict[str, str]:
    """Each split that the paths name, and one file of it."""
    splits = {}
    unnamed = []
    for name in names:
        split = SPLIT.search(name.removeprefix(folder).lower())
        if split:
            splits[split[1]] = name
        else:
            unnamed.append(name)

    # Beside test.jsonl, data.jsonl is the training split, though it does not say so.
    stems = [SUFFIX.sub("", Path(name).name) for name in names]
    if unnamed and any(SPLIT.fullmatch(stem.lower()) for stem in stems):
        return {"train": unnamed[0]} | splits
    return splits


def contents_hash(files: list[File]) -> str:
    """It changes when the files do, and not when they move to another folder."""
    total_size = sum(file.path.stat().st_size for file in files)
    is_sampled = total_size > HASH_WHOLE
    stride = _SAMPLE_EVERY if is_sampled else _SAMPLE_SIZE

    digest = sha256()
    for file in files:
        status = file.path.stat()
        changed_at = status.st_mtime_ns if is_sampled else None
        about = (Path(file.name).name, status.st_size, changed_at)
        digest.update(repr(about).encode())
        with file.path.open("rb") as stream:
            for offset in range(0, status.st_size, stride):
                stream.seek(offset)
                digest.update(stream.read(_SAMPLE_SIZE))
    return digest.hexdigest()


def short_hash(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:32]


@contextmanager
def locked(path: Path, task: str) -> Iterator[bool]:
    """Wait for a lock that dies with its holder. Where the file system has none, go on without, and yield False."""
    lock = filelock.FileLock(path, fallback_to_soft=False)  # a soft lock would outlive a killed holder
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except filelock.Timeout:
                sys.stderr.write(f"Waiting for another process that is {printable(task)}.\n")
                stack.enter_context(lock.acquire())
        yield lock.is_locked


def fetch(url: str, folder: Path, fetch_files: Fetcher | None = None) -> list[File]:
    """Bring the copy in `folder` up to date. Where the server cannot be reached, the last copy serves."""
    if fetch_files is None:
        # fsspec's own HTTP back end needs aiohttp, which the base install lacks.
        fetch_files = fetch_http if re.match("https?://", url) else fetch_fsspec
    index = folder / "files.json"  # each file's name, and which copy is its latest
    shown = url.split("?")[0]  # a query may hold a signature
    with locked(folder / "lock", f"downloading {shown}"):
        for wait in WAITS:
            time.sleep(wait)
            try:
                return _download(url, folder, index, fetch_files)
            except UserError:
                raise
            except Exception as error:  # every back end has exception classes of its own
                failure = UserError(f"Cannot fetch {shown}: {type(error).__name__}: {error}")
                if _is_refusal(error):
                    raise failure from None
                if _is_offline(error):
                    break

    if not index.exists():
        raise failure
    notes = (f"the last downloaded copy is used. {failure}",)
    copies = read_json(index)
    return [File(name, folder / copy, notes) for name, copy in copies.items()]


def _download(url: str, folder: Path, index: Path, fetch_files: Fetcher) -> list[File]:
    files = list(fetch_files(url, folder))
    copies = {file.name: file.path.name for file in files}
    store(index, "", partial(write_json, value=copies))
    return files


def _is_refusal(error: Exception) -> bool:
    """Whether asking again would get the same answer. An old copy must not hide such an error."""
    if isinstance(error, FileNotFoundError | PermissionError | ValueError):
        return True

    response = getattr(error, "response", None)
    status = getattr(error, "code", None) or getattr(response, "status_code", 0)
    try_later = (408, 429)  # a time-out, and too many requests
    if status in range(400, 500) and status not in try_later:
        return True

    # The clouds' libraries are optional, and their errors for missing credentials share no class.
    return "Credentials" in repr(error)


def _is_offline(error: Exception) -> bool:
    from huggingface_hub.errors import OfflineModeIsEnabled  # here, since it is slow to import

    return isinstance(error, OfflineModeIsEnabled)


def store(path: Path, stamp: str, save: Callable[[Path], object]) -> Path:
    """Keep one version of a file, whole or not at all. With no version stamp, it is saved anew, at `path`."""
    if stamp:
        path = path.with_name(short_hash(stamp))
        if path.exists():
            return path

    with TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, "draft")
        save(draft)
        draft.replace(path)
    return path


def _store_version(path: Path, stamp: str, save: Callable[[Path], object]) -> Path:
    """With no stamp, a copy is known by its contents. So a rank never replaces one that another rank is reading."""
    if stamp:
        return store(path, stamp, save)
    with TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, "draft")
        save(draft)
        with draft.open("rb") as file:
            digest = file_digest(file, "sha256").hexdigest()
        return store(path, digest, draft.replace)


def fetch_http(url: str, folder: Path) -> list[File]:
    address = parse.quote(url, safe=_URL_PUNCTUATION)
    query = request.Request(address, headers={"User-Agent": "plaintune"})
    with request.urlopen(query, timeout=60) as reply:
        start = reply.peek(64).lstrip().lower()
        if start.startswith((b"<!doctype html", b"<html")):
            raise ValueError("this is a web page. Give the link to the raw file.")

        version = reply.headers["ETag"] or reply.headers["Last-Modified"]
        stamp = f"{version} {reply.length}" if version else ""
        path = _store_version(folder / "copy", stamp, partial(_save_body, reply))
    name = re.split("[?#]", url)[0]
    return [File(name, path)]


def _save_body(reply: HTTPResponse, path: Path) -> None:
    with path.open("wb") as out:
        copyfileobj(reply, out)
    # Read in blocks, a body that ends early raises nothing. `length` is what was promised and has not come.
    if reply.length:
        raise ConnectionError(f"the body was cut off {reply.length:,} bytes early")


def fetch_fsspec(url: str, folder: Path) -> Iterator[File]:
    scheme = url.split(":")[0]
    need(_BACK_ENDS.get(scheme, "fsspec"), url)
    remote, root = need("fsspec", url).core.url_to_fs(url)
    remote.invalidate_cache()  # fsspec keeps listings for as long as the process lives

    if glob.has_magic(root):
        details = remote.glob(root, detail=True)
        listing = data_files(url, "", _visible_files(root, details))
    elif remote.info(root)["type"] == "file":
        details = {root: remote.info(root)}
        listing = Listing([root], ())
    else:
        details = remote.find(root, detail=True)
        listing = data_files(url, root, _visible_files(root, details))

    for number, name in enumerate(listing.names):
        stamp = _stamp(name, details[name])
        path = _store_version(folder / str(number), stamp, partial(remote.get_file, name))
        yield File(remote.unstrip_protocol(name), path, listing.notes)


def _visible_files(root: str, details: dict[str, dict[str, Any]]) -> list[str]:
    files = [name for name in details if details[name]["type"] == "file"]
    return [name for name in files if "/." not in name.removeprefix(root)]


def _stamp(name: str, details: dict[str, Any]) -> str:
    for key in _VERSION_KEYS:
        if details.get(key):
            return f"{name} {details[key]}"
    return ""
