"""A path or URL to a stream of rows, in bounded memory. Every guess made on the way is counted in `notes`."""

import csv
import glob
import gzip
import io
import json
import re
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from hashlib import sha256
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TextIO
from urllib import parse, request

import filelock

from support import BadRow, UserError, need, read_json, write_json
from support.options import Options

MAX_ROW, MAX_MESSAGES, MAX_DEPTH = 16 << 20, 1000, 64
BLOCK, PIECE = 1 << 20, 1 << 15  # how much is read at a time, and how much of a document is encoded at a time
WAITS = (0, 0.5, 1, 2, 4, 8)  # seconds before each attempt at a download
TOO_BIG, TOO_DEEP = "the row is over 16 MiB", "the row is nested over 64 levels deep"
NOT_UNICODE = "the text has a lone surrogate, or bytes that do not fit the file's encoding"
KINDS = "jsonl, ndjson, json, csv, tsv, txt, md, parquet, arrow, tokens"
SUFFIX = re.compile(rf"\.({KINDS.replace(', ', '|')})(\.gz)?$", re.I)
NOT_DATA = re.compile(r"(readme|license)\.(md|txt)|(dataset_(infos?|dict)|state)\.json|cache-\w+\.arrow", re.I)
SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation|uation)?(?![a-z])")
HEADERS = "text prompt completion response instruction input output question answer context target chosen rejected"
NO_DELIMITER = "\x1f"  # for a table of one column: a control character that no text has
STARTS = {"utf-16": b"\xff\xfe|\xfe\xff", "utf-16-le": b"[^\0]\0.\0", "utf-16-be": b"\0[^\0]\0"}
# A raw tab inside a string can only mean a tab, and NaN is how pandas writes a missing cell.
JSON = json.JSONDecoder(strict=False, parse_constant=lambda _: None)
Values = Iterator[tuple[int, Any, int]]  # what a reader yields: line, value (None if it is over MAX_ROW), size


class File(NamedTuple):
    name: str  # as the user knows it
    path: Path
    notes: tuple[str, ...] = ()


class Row(NamedTuple):
    file: str
    line: int
    value: Any  # a dict, a list, or a BadRow
    first: bool = True  # a long document comes in pieces; these two mark its ends
    last: bool = True
    size: int = 0  # in characters, roughly


def locate(source: str, cache: Path) -> list[File]:
    """The files of a source, on this machine."""
    if "://" in (path := source.removeprefix("file://")):
        return fetch(source, cache / "downloads" / sha256(source.encode()).hexdigest()[:32])
    if (place := Path(path).expanduser()).is_file():
        return [File(path, place)]
    folder = str(place) if place.is_dir() else ""
    found = glob.glob(f"{glob.escape(folder)}/**" if folder else str(place), recursive=True)
    names, notes = data_files(source, folder, [name for name in found if Path(name).is_file()])
    return [File(name, Path(name), notes) for name in names]


def data_files(source: str, folder: str, found: list[str]) -> tuple[list[str], tuple[str, ...]]:
    """The data among the files of a folder or a glob, and a note on the rest."""
    names = sorted(name for name in found if SUFFIX.search(name) and not NOT_DATA.fullmatch(Path(name).name))
    if not names:
        hint = f" For a hub data set, give hf://datasets/{source}" * bool(re.fullmatch(r"[\w-]+/[\w-]+", source))
        raise UserError(f"{source}: no such file, nor a folder or glob with data files ({KINDS}).{hint}")
    splits = {split[1]: name for name in names if (split := SPLIT.search(name.removeprefix(folder).lower()))}
    if any(SPLIT.fullmatch(SUFFIX.sub("", Path(name).name).lower()) for name in names):  # test.jsonl beside data.jsonl
        unnamed = [name for name in names if not SPLIT.search(name.removeprefix(folder).lower())]
        splits = dict(zip(["train"], unnamed)) | splits
    if folder and len(splits) > 1:
        raise UserError(f"{source} holds several splits ({', '.join(splits.values())}). Name one, by path or glob.")
    rest = sorted(Path(name).name for name in set(found) - set(names))
    return names, (f"not read: {', '.join(rest[:5])} ({len(rest)} in all)",) if rest else ()


@contextmanager
def locked(path: Path, task: str) -> Iterator[bool]:
    """Wait for a lock that dies with its holder. Where the file system has none, go on without, and yield False."""
    lock = filelock.FileLock(path, fallback_to_soft=False)  # a soft lock would outlive a killed holder
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except filelock.Timeout:
                sys.stderr.write(f"Waiting for another process that is {task}.\n")
                stack.enter_context(lock.acquire())
        yield lock.is_locked


def fetch(url: str, folder: Path) -> list[File]:
    """Bring the copy in `folder` up to date. Where the server cannot be reached, the last copy serves."""
    index, name = folder / "files.json", url.split("?")[0]  # a query may hold a signature
    with locked(folder / "lock", f"downloading {name}"):
        for wait in WAITS:
            time.sleep(wait)
            try:
                files = fetch_http(url, folder) if re.match("https?://", url) else list(fetch_fsspec(url, folder))
                store(index, "", partial(write_json, value={file.name: file.path.name for file in files}))
                return files
            except Exception as error:  # every back end has exception classes of its own
                failure = UserError(f"Cannot fetch {name}: {type(error).__name__}: {error}")
                status = getattr(error, "code", None) or getattr(getattr(error, "response", None), "status_code", 0)
                refused = status in range(400, 500) and status not in (408, 429) or "Credentials" in repr(error)
                if refused or isinstance(error, FileNotFoundError | PermissionError | ValueError | UserError):
                    raise (error if isinstance(error, UserError) else failure) from None
                if type(error).__name__ == "OfflineModeIsEnabled":
                    break
    if not index.exists():
        raise failure
    notes = (f"the last downloaded copy is used. {failure}",)
    return [File(name, folder / copy, notes) for name, copy in read_json(index).items()]


def store(path: Path, stamp: str, save: Callable[[Path], Any]) -> Path:
    """Keep one version of a file, whole or not at all. With no version stamp, it is saved anew."""
    path = path.with_name(sha256(stamp.encode()).hexdigest()[:32]) if stamp else path
    if not (stamp and path.exists()):
        with TemporaryDirectory(dir=path.parent) as scratch:
            save(draft := Path(scratch, "draft"))
            draft.replace(path)
    return path


def fetch_http(url: str, folder: Path) -> list[File]:
    def save(path: Path) -> None:
        with path.open("wb") as out:
            out.writelines(iter(lambda: reply.read(BLOCK), b""))
        if reply.length:
            raise ConnectionError(f"the body was cut off {reply.length:,} bytes early")

    query = request.Request(parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]"), headers={"User-Agent": "plaintune"})
    with request.urlopen(query, timeout=60) as reply:
        if reply.peek(64).lstrip().lower().startswith((b"<!doctype html", b"<html")):
            raise ValueError("this is a web page. Give the link to the raw file.")
        version = reply.headers["ETag"] or reply.headers["Last-Modified"]
        return [File(re.split("[?#]", url)[0], store(folder / "copy", version and f"{version} {reply.length}", save))]


def fetch_fsspec(url: str, folder: Path) -> Iterator[File]:
    need({"s3": "s3fs", "gs": "gcsfs", "az": "adlfs"}.get(url.split(":")[0], "fsspec"), url)
    fs, root = need("fsspec", url).core.url_to_fs(url)
    fs.invalidate_cache()
    if not glob.has_magic(root) and fs.info(root)["type"] == "file":
        found, names, notes = {root: fs.info(root)}, [root], tuple[str, ...]()
    else:
        found = fs.glob(root, detail=True) if glob.has_magic(root) else fs.find(root, detail=True)
        visible = [name for name in found if found[name]["type"] == "file" and "/." not in name.removeprefix(root)]
        names, notes = data_files(url, "" if glob.has_magic(root) else root, visible)
    for number, name in enumerate(names):
        version = next(filter(None, map(found[name].get, ("ETag", "etag", "blob_id", "mtime"))), "")
        path = store(folder / str(number), version and f"{name} {version}", partial(fs.get_file, name))
        yield File(fs.unstrip_protocol(name), path, notes)


def container(file: File) -> str:
    return suffix[1].lower() if (suffix := SUFFIX.search(file.name)) else ""


def rows(files: list[File], options: Options, end_token: str, notes: Counter[str] | None = None) -> Iterator[Row]:
    for file in files:
        try:
            with file.path.open("rb") as raw:
                stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
                yield from read(file, stream, options, end_token, Counter() if notes is None else notes)
        except (OSError, EOFError, ValueError, csv.Error, zlib.error) as error:  # pyarrow's errors are among these
            raise UserError(f"{file.name} cannot be read: {error}") from None


def read(file: File, stream: Any, options: Options, end_token: str, notes: Counter[str]) -> Iterator[Row]:
    head, kind = stream.peek(64), container(file)
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{file.name}, line 1: this is a Git LFS pointer, not the data. Run: git lfs pull")
    if kind in ("txt", "md"):
        first = (text := open_text(stream, notes)).readline(PIECE)
        notes.update(["read as plain text; if it is JSON Lines, name it .jsonl"] * first.startswith('{"'))
        text.seek(0)
        if len({cell.strip(' "\n').lower() for cell in first.split("\t")} & set(HEADERS.split())) < 2:
            return read_text(file, text, options, end_token)
        values = read_table(file, text, options, notes)  # as spreadsheets save "Text"
    elif kind in ("csv", "tsv"):
        values = read_table(file, open_text(stream, notes), options, notes)
    elif "json" in kind or re.match(rb"(\xef\xbb\xbf)?\s*[{\[]", head):
        values = read_json_lines(open_text(stream, notes))
    elif kind in ("parquet", "arrow") or head.startswith(b"PAR1"):
        values = read_arrow(file, head)
    else:
        raise UserError(f"{file.name}: unknown file type. Save it as one of: {KINDS}.")
    return (Row(file.name, line, check_limits(value, size), size=size) for line, value, size in values)


def check_limits(value: Any, size: int) -> Any:
    """The value, or a BadRow where it is no row or is past a limit."""
    if size > MAX_ROW:
        return BadRow(TOO_BIG)
    if not isinstance(value, dict | list):
        return value if isinstance(value, BadRow) else BadRow(f"a row is an object or a list, not {value!r:.40}")
    level = [value]
    for _ in range(MAX_DEPTH):
        if any(isinstance(item, list) and len(item) > MAX_MESSAGES and is_message(item[0]) for item in level):
            return BadRow(f"the row has over {MAX_MESSAGES:,} messages")
        inner = [part for item in level for part in ([*item, *item.values()] if type(item) is dict else item)]
        if not is_unicode("".join([part for part in inner if type(part) is str])):
            return BadRow(NOT_UNICODE)
        if not (level := [part for part in inner if type(part) in (dict, list)]):
            return value
    return BadRow(TOO_DEEP)


def is_unicode(text: str) -> bool:
    return text.isascii() or not re.search("[\ud800-\udfff]", text)


def is_message(value: Any) -> bool:
    keys = {key.strip().lower() for key in value} if isinstance(value, dict) else set()
    return {"role", "content"} <= keys or {"from", "value"} <= keys


def open_text(stream: Any, notes: Counter[str]) -> TextIO:
    """Text with \\n for every line end. The first block that is not plain ASCII decides the encoding."""
    blocks = (stream.read(BLOCK) for _ in range(64))
    block = next((block + stream.read(4) for block in blocks if not block.isascii() or b"\0" in block[:2]), b"")
    encoding = next((name for name, start in STARTS.items() if re.match(start, block, re.DOTALL)), None)
    foreign = len(block) - len(block.decode("ascii", "ignore"))
    if not encoding and len(block) - len(block.decode("utf-8", "ignore").encode()) > foreign / 2:
        # Western text has an accent here and there. Long runs mean another script, whose code pages all look alike.
        if sum(map(len, re.findall(rb"[\x80-\xff]{4,}", block))) > foreign / 4 or b"\0" in block:
            raise ValueError("it is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8 (iconv -f ITS_OWN -t utf-8).")
        encoding = "cp1252"
        words = b" ".join(re.findall(rb"[A-Za-z]{0,20}[\x80-\xff][A-Za-z\x80-\xff]{0,20}", block)[:3])
        notes[f"if '{words.decode(encoding, 'replace')}' is misspelt, save the file as UTF-8"] += 1
    notes.update([f"not UTF-8: read as {encoding}"] if encoding else [])
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding or "utf-8-sig", "surrogateescape")  # damaged bytes make bad rows


def lines(text: TextIO) -> Iterator[str]:
    """A line over the limit is cut just past it and comes at once. Its rest is passed over."""
    text.seek(0)
    while line := text.readline(MAX_ROW + 1):
        yield line
        while line and not line.endswith("\n"):
            line = text.readline(BLOCK)


def read_json_lines(text: TextIO) -> Values:
    array = (head := text.read(BLOCK)).lstrip().startswith("[")
    with suppress(ValueError, RecursionError):
        array = array and not is_message(JSON.raw_decode(head.lstrip()[1:].lstrip())[0])  # a bare chat is one row
    if array or re.match(r"\s*[{\[][ \t]*\n", head):
        yield from read_json_stream(head, text, array)
        return
    for number, line in enumerate(lines(text), 1):
        if (size := len(line.encode(errors="replace"))) > MAX_ROW or line.strip("\ufeff\x1a \t\n"):
            try:
                yield number, JSON.decode(line.lstrip("\ufeff").rstrip(", \n")) if size <= MAX_ROW else None, size
            except (ValueError, RecursionError) as error:
                yield number, BadRow(json_problem(error)), size


def json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON near {error.doc[max(error.pos - 15, 0) : error.pos + 15]!r}: {error.msg}"
    return TOO_DEEP if isinstance(error, RecursionError) else str(error)


def read_json_stream(text: str, rest: TextIO, array: bool) -> Values:
    """The items of arrays, or values that span lines. After a syntax error, there is no finding the next row."""
    at, line, inside, gap = 0, 1, False, re.compile(r"[^\s,\ufeff]|\Z")
    while True:
        start = next(gap.finditer(text, at)).start()
        at, line = start, line + text.count("\n", at, start)
        if array and text[at : at + 1] == ("]" if inside else "["):
            at, inside = at + 1, not inside
            continue
        try:
            value, at = JSON.raw_decode(text, start)
            yield line, value, at - start
            line += text.count("\n", start, at)
        except (ValueError, RecursionError) as error:
            if not (over := len(text) - at > MAX_ROW) and (block := rest.read(BLOCK)):
                text, at = text[at:] + block, 0
            elif at == len(text) and not inside:
                return
            else:
                line += text.count("\n", at, getattr(error, "pos", at))
                raise ValueError(f"line {line}: {f'{TOO_BIG}, or ' * over}{json_problem(error)}") from None


def read_table(file: File, text: TextIO, options: Options, notes: Counter[str]) -> Values:
    csv.field_size_limit(MAX_ROW - 1)
    titles, dialect = find_header(text.read(BLOCK), "\t,;|" if container(file) == "tsv" else ",;\t|", options)
    usual = (",", NO_DELIMITER, False)
    notes.update(f"read with {key} {value!r}" for key, value in dialect.items() if value not in usual)
    reader = csv.reader(source := lines(text), strict=True, **dialect)
    notes.update(f"skipped above the header: {title.strip():.60}" for title in islice(source, titles) if title.strip())
    names = [cell.strip() for cell in next(reader, [])]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ValueError(f"two columns are named '{twice[0]}'. Rename one.")
    while True:
        line = titles + reader.line_num + 1
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            yield line, BadRow(TOO_BIG if "limit" in str(error) else f"a quote is open or not doubled ({error})"), 0
            continue
        if [cell.strip() for cell in cells] == names:
            notes["skipped a repeat of the header"] += 1
        elif "".join(cells[len(names) :]).strip():
            yield line, BadRow(f"{len(cells)} cells under {len(names)} columns; quote text that holds a delimiter"), 0
        elif "".join(cells).strip(" \t\n\x1a"):
            notes.update(["fewer cells than columns"] if len(cells) < len(names) else [])
            yield line, {name: cell for name, cell in zip(names, cells) if name}, sum(map(len, cells))


def find_header(head: str, delimiters: str, options: Options) -> tuple[int, dict[str, Any]]:
    """The count of lines above the header, and the dialect. Known names decide, then a fit with the rows below."""
    mapped = [pair.partition("=")[2] for pair in options.columns]
    templated = re.findall(r"{{(.*?)}}", options.data_formatter_template)
    known = {name.strip().lower() for name in (*HEADERS.split(), options.dataset_text_field, *mapped, *templated)}
    choices: list[tuple[tuple[float, ...], int, dict[str, Any]]] = [((-1,), 0, {})]
    for delimiter in delimiters:
        reader, widest = csv.reader(io.StringIO(head), delimiter=delimiter), 0
        records = [(reader.line_num, cells) for cells in islice(reader, 200)]
        for index, (_, cells) in enumerate(records[:30]):
            names = [cell.strip(' "').lower() for cell in cells if cell.strip()]
            below = [len(other) == len(cells) > 1 for _, other in records[index + 1 :] if other]
            hits, fits_below = len(known & set(names)), round(sum(below) / max(len(below), 1))
            if len(names) > widest or hits >= (2 if widest > 1 else 1):  # else it is a row under a header
                score = hits, fits_below, min(len(names), 2), -index
                spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]) and cells[0][:1] != " "
                dialect = {"delimiter": delimiter if len(cells) > 1 else NO_DELIMITER, "skipinitialspace": spaced}
                choices.append((score, records[index - 1][0] if index else 0, dialect))
            widest = max(widest, len(names))
    _, titles, dialect = max(choices, key=lambda choice: choice[0])
    if dialect.get("delimiter") == "\t" and re.search(r'(^|\t)"([^"\t\n]|"")*+"[^\t\n]', head, re.MULTILINE):
        dialect["quoting"] = csv.QUOTE_NONE  # a cell such as: "Yes," she said
    return titles, dialect


def read_arrow(file: File, head: bytes) -> Values:
    with need("pyarrow", file.name).OSFile(str(file.path)) as stream:
        if head.startswith(b"ARROW1"):
            reader = need("pyarrow.ipc", file.name).open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        elif container(file) == "arrow":
            batches = need("pyarrow.ipc", file.name).open_stream(stream)
        else:
            batches = need("pyarrow.parquet", file.name).ParquetFile(stream, buffer_size=BLOCK).iter_batches(64)
        for line, row in enumerate((batch.slice(at, 1) for batch in batches for at in range(len(batch))), 1):
            yield line, without_nulls(row.to_pylist()[0]) if (size := row.nbytes) <= MAX_ROW else None, size


def without_nulls(value: Any) -> Any:
    """A column store gives every row every key, with null where the row had none."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def read_text(file: File, stream: TextIO, options: Options, end_token: str) -> Iterator[Row]:
    split = {"file": "", "line": r"|\n", "paragraph": r"|\n(?:[ \t]*\n)+|\n\Z"}[options.text_split]
    separator = re.compile(re.escape(end_token) + split + r"|\Z")
    # Markers are looked for in a whole document, so with them it is one row, and has a row's limit.
    longest = MAX_ROW + PIECE if options.response_template or "text" in options.data_formatter_template else 2 * PIECE
    text, line, first, block = "", 1, True, "."
    while block:
        text, at = text + (block := stream.read(BLOCK)), 0
        # A separator near the end waits, since the next block may hold more of it.
        cuts = [found.span() for found in separator.finditer(text) if not block or found.end() < len(text) - 256]
        if len(text) - (cuts[-1][1] if cuts else 0) > longest:
            cuts.append((between_words(text, len(text) - PIECE),) * 2)
        for start, stop in cuts:
            last = start < stop or not block
            if not (first and last) or text[at:start].strip():
                yield Row(file.name, line, check_limits({"text": text[at:start]}, start - at), first, last, start - at)
            at, line, first = stop, line + text.count("\n", at, stop), last
        text = text[at:]


def between_words(text: str, near: int) -> int:
    """A place soon after `near` where tokenizers part the text anyway: before a word's space, else a line's end."""
    for pattern in (r"(?<=\S)(?= [^\W\d])", r"(?<=\S\n)(?=\S)", r"(?<=\w)(?=[,.，。])"):
        if found := re.compile(pattern).search(text, near, near + PIECE // 2):
            return found.start()
    return near
