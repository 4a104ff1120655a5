"""A path or URL to a stream of rows, in bounded memory. Every guess made on the way is counted in `notes`."""

import codecs
import csv
import glob
import gzip
import hashlib
import io
import json
import os
import re
import shutil
import sys
import time
import urllib.parse
import urllib.request
import uuid
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from support import BadRow, UserError, need, read_json, write_json
from support.options import Options

MAX_ROW, MAX_MESSAGES, MAX_DEPTH = 16 << 20, 1000, 64
BLOCK, PIECE = 1 << 20, 1 << 15  # bytes read at a time; characters of a document encoded at a time
WAITS = (0.5, 1, 2, 4, 8)  # seconds between attempts at a download
TOO_BIG = "the row is over 16 MiB"
SUFFIX = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|md|parquet|arrow|tokens)(\.gz)?$", re.I)
NOT_DATA = re.compile(r"(readme|license)\.(md|txt)|(dataset_(infos?|dict)|state)\.json|cache-\w+\.arrow", re.I)
SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation|uation)?(?![a-z])")
HEADERS = "text prompt completion response instruction input output question answer context target chosen rejected"
JSON = json.JSONDecoder(strict=False)  # a raw tab inside a string can only mean a tab
Values = Iterator[tuple[int, Any, int]]  # what a reader yields: line, value, size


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
    if "://" in source.removeprefix("file://"):
        return fetch(source, cache / "downloads" / hashlib.sha256(source.encode()).hexdigest()[:32])
    path = os.path.expanduser(source.removeprefix("file://"))
    if os.path.isfile(path):
        return [File(source, Path(path))]
    folder = path if os.path.isdir(path) else ""
    found = glob.glob(os.path.join(glob.escape(path), "**") if folder else path, recursive=True)
    names, notes = choose(source, folder, [name for name in found if os.path.isfile(name)])
    return [File(name, Path(name), notes) for name in names]


def choose(source: str, folder: str, found: list[str]) -> tuple[list[str], tuple[str, ...]]:
    """The data among the files of a folder or a glob, and a note on the rest."""
    names = sorted(name for name in found if SUFFIX.search(name) and not NOT_DATA.fullmatch(Path(name).name))
    if not names:
        kinds = ".jsonl, .json, .csv, .tsv, .txt, .md (each also .gz), .parquet, .arrow or .tokens"
        hint = "A data set on the hub is written hf://datasets/OWNER/NAME."
        raise UserError(f"{source}: " + (f"no file there ends in {kinds}." if found else f"no such file. {hint}"))
    splits = {split[1]: name for name in names if (split := SPLIT.search(name.removeprefix(folder).lower()))}
    if folder and len(splits) > 1:
        raise UserError(f"{source} holds several splits ({', '.join(splits.values())}). Name one, by path or glob.")
    rest = sorted(Path(name).name for name in set(found) - set(names))
    return names, (f"not read: {', '.join(rest[:5])} ({len(rest)} in all)",) if rest else ()


@contextmanager
def locked(path: Path, task: str) -> Iterator[bool]:
    """Wait for a lock that dies with its holder. Where the file system has none, go on without, and yield False."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path)
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except filelock.Timeout:
                print(f"Waiting for another process that is {task}.", file=sys.stderr, flush=True)
                stack.enter_context(lock.acquire())
        yield lock.is_locked


def fetch(url: str, folder: Path) -> list[File]:
    """Bring the copy in `folder` up to date. Where the server cannot be reached, the last copy serves."""
    index = folder / "files.json"
    with locked(folder / "lock", f"downloading {url.split('?')[0]}"):
        for wait in (*WAITS, None):
            try:
                files = fetch_http(url, folder) if re.match("https?://", url) else fetch_fsspec(url, folder)
                write_json(draft := folder / uuid.uuid4().hex, {file.name: file.path.name for file in files})
                draft.replace(index)
                return files
            except UserError:
                raise
            except Exception as error:  # every back end has exception classes of its own
                status = getattr(error, "code", None) or getattr(getattr(error, "response", None), "status_code", 0)
                final = isinstance(error, FileNotFoundError | PermissionError | ValueError)
                final |= status in range(400, 500) and status not in (408, 429) or "Credentials" in repr(error)
                if not final and wait is not None and "Offline" not in type(error).__name__:
                    time.sleep(wait)
                elif final or not index.exists():
                    raise UserError(f"Cannot fetch {url.split('?')[0]}: {type(error).__name__}: {error}") from None
                else:
                    break
    notes = ("the server could not be reached, so the last downloaded copy is used",)
    return [File(name, folder / copy, notes) for name, copy in read_json(index).items()]


def download(folder: Path, name: str, stamp: str, save: Callable[[Path], Any]) -> Path:
    """The copy of one version of a file. With no version stamp, it is downloaded every time."""
    path = folder / hashlib.sha256(f"{name} {stamp}".encode()).hexdigest()[:32]
    if not (stamp and path.exists()):
        draft = folder / f"{uuid.uuid4().hex}.part"
        try:
            save(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return path


def fetch_http(url: str, folder: Path) -> list[File]:
    address = urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]")
    with urllib.request.urlopen(urllib.request.Request(address, headers={"User-Agent": "plaintune"}), timeout=60) as r:

        def save(path: Path) -> None:
            with path.open("wb") as out:
                shutil.copyfileobj(r, out)
            if r.length:
                raise ConnectionError(f"the body was cut off {r.length} bytes early")

        name, version = re.split("[?#]", url)[0], r.headers["ETag"] or r.headers["Last-Modified"]
        return [File(name, download(folder, name, f"{version} {r.length}" if version else "", save))]


def fetch_fsspec(url: str, folder: Path) -> list[File]:
    try:
        fs, root = need("fsspec", url).core.url_to_fs(url)
    except ImportError as error:
        package = {"s3": "s3fs", "gs": "gcsfs", "az": "adlfs"}.get(url.split(":")[0])
        raise UserError(f"{url}: {error}" + (f". Install it: pip install {package}" if package else "")) from None
    fs.invalidate_cache()
    if not glob.has_magic(root) and fs.info(root)["type"] == "file":
        found, names, notes = {root: fs.info(root)}, [root], tuple[str, ...]()
    else:
        found = fs.glob(root, detail=True) if glob.has_magic(root) else fs.find(root, detail=True)
        visible = [name for name in found if found[name]["type"] == "file" and "/." not in name.removeprefix(root)]
        names, notes = choose(url, "" if glob.has_magic(root) else root, visible)
    files = []
    for name in names:
        keys = ("ETag", "etag", "blob_id", "generation", "mtime", "created")
        stamp = next((f"{found[name][key]} {found[name]['size']}" for key in keys if found[name].get(key)), "")
        path = download(folder, name, stamp, lambda draft, name=name: fs.get_file(name, str(draft)))  # type: ignore[misc]
        files.append(File(fs.unstrip_protocol(name), path, notes))
    return files


def rows(files: list[File], options: Options, end_token: str, notes: Counter[str] | None = None) -> Iterator[Row]:
    notes = Counter() if notes is None else notes
    for file in files:
        try:
            yield from read(file, options, end_token, notes)
        except (OSError, EOFError, ValueError, zlib.error) as error:  # pyarrow's errors are among these
            raise UserError(f"{file.name} cannot be read: {error}") from None


def container(file: File) -> str:
    return suffix[1].lower() if (suffix := SUFFIX.search(file.name)) else ""


def read(file: File, options: Options, end_token: str, notes: Counter[str]) -> Iterator[Row]:
    with file.path.open("rb") as raw:
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        head, kind = stream.peek(64), container(file)
        if head.startswith(b"version https://git-lfs"):
            raise UserError(f"{file.name}, line 1: this is a Git LFS pointer, not the data. Run: git lfs pull")
        if kind == "parquet" or kind == "arrow" or not kind and head.startswith(b"PAR1"):
            values = read_arrow(file, head)
        elif kind in ("txt", "md"):
            yield from read_text(file, decode(file, stream, notes), options, end_token)
            return
        elif kind in ("csv", "tsv"):
            values = read_table(file, decode(file, stream, notes), options, notes)
        elif "json" in kind or head.removeprefix(codecs.BOM_UTF8).lstrip()[:1] in (b"{", b"["):
            values = read_json_rows(file, decode(file, stream, notes))
        else:
            raise UserError(f"{file.name}: unknown file type. Save it as .jsonl, .json, .csv, .txt or .parquet.")
        for line, value, size in values:
            yield Row(file.name, line, checked(value, size), size=size)


def checked(value: Any, size: int) -> Any:
    """The value, or a BadRow where it is no row or is past a limit."""
    if isinstance(value, BadRow) or size > MAX_ROW:
        return value if isinstance(value, BadRow) else BadRow(TOO_BIG)
    if not isinstance(value, dict | list):
        return BadRow(f"a row is an object with keys or a list of messages, not {value!r:.40}")
    level = [value]
    for _ in range(MAX_DEPTH):
        if any(isinstance(item, list) and len(item) > MAX_MESSAGES and is_message(item[0]) for item in level):
            return BadRow(f"the row has over {MAX_MESSAGES:,} messages")
        inner = [part for item in level for part in (item.values() if isinstance(item, dict) else item)]
        try:
            "".join([part for part in inner if type(part) is str]).encode()
        except UnicodeEncodeError:
            return BadRow("the text has a lone surrogate, or bytes that do not fit the file's encoding")
        if not (level := [part for part in inner if type(part) in (dict, list)]):
            return value
    return BadRow(f"the row is nested over {MAX_DEPTH} levels deep")


def is_message(value: Any) -> bool:
    keys = {key.strip().lower() for key in value} if isinstance(value, dict) else set()
    return {"role", "content"} <= keys or {"from", "value"} <= keys


def decode(file: File, stream: Any, notes: Counter[str]) -> Iterator[str]:
    """Blocks of text with \\n for every line end. The first block that is not plain ASCII decides the encoding."""
    decoder, newlines = None, io.IncrementalNewlineDecoder(None, translate=True)
    for block in chain(iter(lambda: stream.read(BLOCK), b""), [b""]):
        if decoder is None and (not block.isascii() or b"\0" in block[:2]):
            block += stream.read(4)  # the deciding character may straddle the block's end
            encoding = guess_encoding(file, block)
            notes.update([] if encoding == "utf-8-sig" else [f"not UTF-8: read as {encoding}"])
            decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
        yield newlines.decode(decoder.decode(block, not block) if decoder else block.decode(), not block)


def guess_encoding(file: File, block: bytes) -> str:
    marks = {b"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32", b"\xff\xfe|\xfe\xff": "utf-16", codecs.BOM_UTF8: "utf-8-sig"}
    for pattern, encoding in (marks | {b"[^\0]\0.\0": "utf-16-le", b"\0[^\0]\0": "utf-16-be"}).items():
        if re.match(pattern, block, re.DOTALL):
            return encoding
    foreign = len(block) - len(block.decode("ascii", "ignore"))
    if len(block) - len(block.decode("utf-8", "ignore").encode()) <= foreign / 4:
        return "utf-8-sig"  # a few damaged bytes make bad rows, not another encoding
    # Western text has an accent here and there. Long runs mean another script, which cannot be told from its kin.
    if sum(map(len, re.findall(rb"[\x80-\xff]{4,}", block))) <= foreign / 4 and b"\0" not in block:
        return "cp1252"
    raise UserError(f"{file.name} is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8 (iconv -f ITS_OWN -t utf-8).")


def lines(blocks: Iterable[str]) -> Iterator[str]:
    """Lines, with their ends. One over the limit is cut just past it and comes at once; its rest is passed over."""
    rest, skipping = "", False
    for block in blocks:
        if skipping:
            _, end, block = block.partition("\n")
            skipping = not end
        *whole, rest = (rest + block).split("\n")
        yield from (line + "\n" for line in whole)
        if len(rest) > MAX_ROW:
            yield rest
            rest, skipping = "", True
    yield rest


def read_json_rows(file: File, blocks: Iterator[str]) -> Values:
    head = next(blocks)
    start, array = head.lstrip(), head.lstrip().startswith("[")
    with suppress(ValueError, RecursionError):
        array = array and not is_message(JSON.raw_decode(start[1:].lstrip())[0])  # a bare chat is one row
    if array or re.match(r"[{\[][ \t]*\n", start):
        yield from read_json_stream(file, chain([head], blocks), array)
        return
    for number, line in enumerate(lines(chain([head], blocks)), 1):
        size = len(line.encode(errors="replace")) if len(line) <= MAX_ROW else len(line)
        if size > MAX_ROW:
            yield number, None, size
        elif text := line.lstrip("\ufeff").strip().rstrip(",\x1a"):
            try:
                yield number, JSON.decode(text), size
            except (ValueError, RecursionError) as error:
                yield number, BadRow(complaint(error)), size


def complaint(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return f"the row is nested over {MAX_DEPTH} levels deep" if isinstance(error, RecursionError) else str(error)


def read_json_stream(file: File, blocks: Iterator[str], array: bool) -> Values:
    """The items of arrays, or values that span lines. After a syntax error, there is no finding the next row."""
    text, at, line, inside, gap = "", 0, 1, False, re.compile(r"[^\s,\ufeff]|\Z")
    while True:
        start = next(gap.finditer(text, at)).start()
        at, line = start, line + text.count("\n", at, start)
        if array and text[at : at + 1] == "[]"[inside]:
            at, inside = at + 1, not inside
            continue
        try:
            value, at = JSON.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            over = len(text) - at > MAX_ROW
            if not over and (block := next(blocks, None)) is not None:
                text, at = text[at:] + block, 0
                continue
            if at == len(text) and not inside:
                return
            reason = TOO_BIG + " or " * over + complaint(error) if over else complaint(error)
            line += text.count("\n", at, getattr(error, "pos", at))
            raise UserError(f"{file.name}, line {line}: {reason}. The rest of the file cannot be read.") from None
        yield line, value, at - start
        line += text.count("\n", start, at)


def read_table(file: File, blocks: Iterator[str], options: Options, notes: Counter[str]) -> Values:
    csv.field_size_limit(MAX_ROW - 1)
    head = next(blocks)
    titles, dialect = find_header(head, "\t,;|" if container(file) == "tsv" else ",;\t|", options)
    odd = {key: value for key, value in dialect.items() if value not in (",", False)}
    notes.update(f"read as a table with {key} {value!r}" for key, value in odd.items())
    source = lines(chain([head], blocks))
    notes.update(f"skipped above the header: {text.strip()[:60]}" for text in islice(source, titles) if text.strip())
    reader, names = csv.reader(source, strict=True, **dialect), list[str]()
    while True:
        line = titles + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            reason = TOO_BIG if "limit" in str(error) else f"a quote is left open or not doubled ({error})"
            yield line, BadRow(reason), 0
            continue
        if cells is None:
            return
        if not "".join(cells).strip(" \t\n\x1a"):
            continue
        if not names:
            names = [cell.strip() for cell in cells]
            if twice := [name for name, count in Counter(names).items() if name and count > 1]:
                raise UserError(f"{file.name}, line {line}: two columns are named '{twice[0]}'. Rename one.")
        elif [cell.strip() for cell in cells] == names:
            notes["skipped a repeat of the header"] += 1
        elif "".join(cells[len(names) :]).strip():
            yield line, BadRow(f"{len(cells)} cells under {len(names)} columns; quote text that holds a delimiter"), 0
        else:
            notes.update(["fewer cells than columns"] if len(cells) < len(names) else [])
            yield line, {name: cell for name, cell in zip(names, cells) if name}, sum(map(len, cells))


def find_header(head: str, delimiters: str, options: Options) -> tuple[int, dict[str, Any]]:
    """The count of lines above the header, and the dialect. The header with most known names wins, then the one
    that fits the rows below, then the earliest."""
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
            score = (len(known & set(names)), round(sum(below) / max(len(below), 1)), min(len(names), 2), -index)
            if len(names) > widest or score[0] > (widest > 1):
                spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]) and cells[0][:1] != " "
                dialect = {"delimiter": delimiter if len(cells) > 1 else "\x1f", "skipinitialspace": spaced}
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
            size = row.nbytes
            yield line, without_nulls(row.to_pylist()[0]) if size <= MAX_ROW else None, size


def without_nulls(value: Any) -> Any:
    """A column store gives every row every key, with null where the row had none."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def read_text(file: File, blocks: Iterator[str], options: Options, end_token: str) -> Iterator[Row]:
    split = {"file": "", "line": r"\n", "paragraph": r"\n(?:[ \t]*\n)+|\n\Z"}[options.text_split]
    separator = re.compile("|".join(filter(None, [re.escape(end_token), split, r"\Z"])))
    # Markers are looked for in a whole document, so with them it is one row, and has a row's limit.
    longest = MAX_ROW + PIECE if options.response_template or options.data_formatter_template else PIECE
    text, line, first = "", 1, True
    for block in chain(blocks, [None]):
        text, at = text + (block or ""), 0
        for match in separator.finditer(text):
            last = block is None or match.end() < len(text) - 256  # else the next block may hold more of it
            while (cut := match.start()) - at > 2 * longest or last:
                if more := cut - at > 2 * longest:
                    cut = between_words(text, at + longest)
                if more or not first or text[at:cut].strip():
                    value = checked({options.dataset_text_field: text[at:cut]}, cut - at)
                    yield Row(file.name, line, value, first, not more, cut - at)
                cut = cut if more else match.end()
                at, line, first = cut, line + text.count("\n", at, cut), not more
                if not more:
                    break
            if not last:
                break
        text = text[at:]


def between_words(text: str, near: int) -> int:
    """A place soon after `near` where tokenizers part the text anyway: before a word's space, else a line's end."""
    for pattern in (r"(?<=\S)(?= [^\W\d])", r"(?<=\w\n)(?=\w)|(?<=\S\n)(?=\S)", r"(?<=\w)(?=[,.，。])"):
        if found := re.compile(pattern).search(text, near, near + PIECE // 2):
            return found.start()
    return near
