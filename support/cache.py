"""Prepare a source once: its key, the lock, and the memory-mapped arrays that training reads."""

import os
import shutil
import struct
import sys
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from hashlib import blake2b, sha256
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from support import BadRow, UserError, formats, read_json, sources, write_json
from support.formats import Encoded, Sequence, Shape
from support.options import ENCODING, Options, cache_folder
from support.sources import PIECE, File, Row
from support.tokenizer import Tokenizer

FORMAT_VERSION = 1
HASH_WHOLE = 1 << 30  # a larger source is known by its sizes, times and samples
BATCH_ROWS, BATCH_SIZE, THREADS = 512, 1 << 19, 2  # the tokenizer spreads each batch over all cores
SEQUENCE = np.dtype({"names": ["start", "length", "side"], "formats": ["<i8"] * 3})
COUNTS = ["first", "count", "row", "file", "line", "tokens", "targets"]
EXAMPLE = np.dtype({"names": [*COUNTS, "hash"], "formats": ["<i8"] * len(COUNTS) + ["<u8"]})
ARRAYS: dict[str, Any] = {"tokens": "<u4", "weights": "<f4", "sequences": SEQUENCE, "examples": EXAMPLE}
Results = Iterator[tuple[Row, Encoded | BadRow]]


@dataclass(frozen=True)
class Prepared:
    tokens: np.ndarray
    weights: np.ndarray | None  # beside `tokens`; None where every token but a sequence's first is a target
    sequences: np.ndarray  # of SEQUENCE: spans of `tokens`
    examples: np.ndarray  # of EXAMPLE: spans of `sequences`
    files: list[str]
    read: int
    dropped: dict[str, int]
    notes: dict[str, int]

    def example(self, index: int, limit: int = sys.maxsize) -> list[Sequence]:
        """A document may be of any length, so `limit` bounds the tokens read of each sequence."""
        first, count = self.examples[index].item()[:2]
        found = []
        for start, length, side in self.sequences[first : first + count].tolist():
            span = slice(start, start + min(length, limit))
            weights = np.arange(min(length, limit)) > 0 if self.weights is None else self.weights[span]
            found.append(Sequence(np.array(self.tokens[span], np.uint32), np.array(weights, np.float32), side))
        return found


def shape_of(files: list[File], options: Options, end_token: str) -> Shape:
    """The shape of the source's first row; with --skip_bad_rows, of the first that has one."""
    if tokenized := [file.name for file in files if sources.container(file) == "tokens"]:
        if len(tokenized) < len(files):
            raise UserError(f"{tokenized[0]} lies among files of another kind. Give them as separate sources.")
        return Shape("tokens", "sft", ())
    errors = []
    for row in islice(sources.rows(files, options, end_token), 1000 if options.skip_bad_rows else 1):
        try:
            if isinstance(row.value, BadRow):
                raise row.value
            return formats.detect(row.value, options)
        except UserError as error:
            errors.append(f"{row.file}, line {row.line}: {error}")
    raise UserError(errors[0] if errors else f"{files[0].name} has no rows: it is empty, or only a header.")


def prepare(files: list[File], shape: Shape, tokenizer: Tokenizer, options: Options) -> Prepared:
    try:
        folder = cache_folder(options) / "prepared" / key(files, shape, tokenizer, options)
        if not is_whole(folder):
            with sources.locked(folder.with_suffix(".lock"), f"preparing {files[0].name}") as alone:
                if not is_whole(folder):
                    publish(folder, alone, files, shape, tokenizer, options)
    except OSError as error:
        raise UserError(f"Cannot prepare {files[0].name}: {error}. --cache_dir names where it is written.") from None
    about = read_json(folder / "about.json")
    read, dropped, name = about["read"], about["dropped"], files[0].name
    long = sum(count for reason, count in dropped.items() if reason.startswith("too long"))
    if long > read / 10 and options.overlong is None:
        advice = "Raise --max_seq_length, or give --overlong drop or --overlong truncate."
        raise UserError(f"{name}: {long:,} of {read:,} rows are over {options.max_seq_length} tokens. {advice}")
    if not about["sizes"]["examples"]:
        reasons = "; ".join([*(f"{reason}: {count:,}" for reason, count in dropped.items()), *about["notes"]])
        raise UserError(f"{name}: none of its {read:,} rows is left to train on ({reasons}).")
    arrays: dict[str, Any] = {"weights": None}
    arrays |= {part: np.memmap(folder / part, ARRAYS[part], "r") for part, size in about["sizes"].items() if size}
    if shape.name == "tokens":
        arrays["tokens"] = np.memmap(files[0].path, token_type(tokenizer, options), "r")
    notes = about["notes"] | {note: 1 for file in files for note in file.notes}
    return Prepared(**arrays, files=[file.name for file in files], read=read, dropped=dropped, notes=notes)


def key(files: list[File], shape: Shape, tokenizer: Tokenizer, options: Options) -> str:
    unused = {"max_seq_length"} if shape.kind == "text" else set()
    chosen = [(name, getattr(options, name)) for name in sorted(ENCODING - unused)]
    digest = sha256(repr((FORMAT_VERSION, shape, chosen, tokenizer.fingerprint())).encode())
    for module in ("sources", "formats", "chat", "tokenizer", "cache"):  # users edit these
        digest.update(Path(__file__).with_name(f"{module}.py").read_bytes())
    sampled = sum(file.path.stat().st_size for file in files) > HASH_WHOLE
    for file in files:
        status = file.path.stat()
        digest.update(repr((Path(file.name).name, status.st_size, sampled and status.st_mtime_ns)).encode())
        with file.path.open("rb") as stream:
            for offset in range(0, status.st_size, 1 << 26 if sampled else 1 << 16):
                stream.seek(offset)
                digest.update(stream.read(1 << 16))
    return digest.hexdigest()[:32]


def is_whole(folder: Path) -> bool:
    with suppress(OSError, KeyError, UserError):
        sizes = read_json(folder / "about.json")["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    return False


def publish(folder: Path, alone: bool, files: list[File], shape: Shape, tokenizer: Tokenizer, options: Options) -> None:
    """Build in a draft folder and rename it, so that a cache is whole or absent."""
    damaged = [folder] if folder.exists() and not is_whole(folder) else []
    for stale in [*damaged, *(folder.parent.glob(f"{folder.name}.draft-*") if alone else ())]:
        shutil.rmtree(stale, ignore_errors=True)
    draft = folder.with_suffix(f".draft-{os.urandom(8).hex()}")
    draft.mkdir()
    try:
        times, notes = [file.path.stat().st_mtime_ns for file in files], Counter[str]()
        rows = cut_long_documents(sources.rows(files, options, tokenizer.eos_token, notes), shape, options)
        is_ids = shape.name == "tokens"
        results = token_rows(files, tokenizer, options) if is_ids else encode_rows(rows, shape, tokenizer, options)
        write_json(draft / "about.json", write(draft, results, files, shape, options, notes))
        if times != [file.path.stat().st_mtime_ns for file in files]:
            raise UserError(f"{files[0].name} changed while it was being read. Run again once it is complete.")
        draft.rename(folder)
    except OSError:
        if not is_whole(folder):  # where there are no locks, another process may have been quicker
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def cut_long_documents(rows: Iterator[Row], shape: Shape, options: Options) -> Iterator[Row]:
    """Encoding takes some 135 bytes of memory a character, so a long document is cut between words."""
    for row in rows:
        at, text = 0, None
        if row.size > 2 * PIECE and shape[:2] == ("plain text", "text") and isinstance(row.value, dict):
            text = formats.read_keys(row.value, formats.renames(options)).get("text")
        while isinstance(text, str) and len(text) - at > 2 * PIECE:
            start, at = at, sources.between_words(text, at + PIECE)
            yield row._replace(value={"text": text[start:at]}, first=row.first and not start, last=False, size=PIECE)
        yield row._replace(value={"text": text[at:]}, first=False, size=PIECE) if text and at else row
        if isinstance(row.value, BadRow) and not options.skip_bad_rows:
            return


def encode_rows(rows: Iterator[Row], shape: Shape, tokenizer: Tokenizer, options: Options) -> Results:
    """Rows with what they become, in order. One batch is read and rendered while another is in the tokenizer."""
    pending: deque[tuple[list[Row], Future]] = deque()
    with ThreadPoolExecutor(THREADS) as pool:
        while True:
            batch, size = list[Row](), 0
            while len(batch) < BATCH_ROWS and size < BATCH_SIZE and (row := next(rows, None)):
                batch.append(row)
                size += row.size
            good = [row for row in batch if not isinstance(row.value, BadRow)]
            pending.append((batch, pool.submit(formats.encode, good, shape, tokenizer, options)))
            while len(pending) > (THREADS if 0 < size < 2 * BATCH_SIZE else 0):  # a huge row goes alone
                done, future = pending.popleft()
                results = iter(future.result())
                yield from ((row, row.value if isinstance(row.value, BadRow) else next(results)) for row in done)
            if not batch:
                return


def token_type(tokenizer: Tokenizer, options: Options) -> np.dtype:
    wide = options.token_dtype == "uint32" or options.token_dtype == "auto" and tokenizer.size > 1 << 16
    return np.dtype("<u4" if wide else "<u2")


def token_rows(files: list[File], tokenizer: Tokenizer, options: Options) -> Results:
    """The documents in each row of a .tokens file, less the padding."""
    [file], dtype, width, eos = files, token_type(tokenizer, options), options.max_seq_length or 0, tokenizer.eos_id
    advice, size = "Check --context_size and --token_dtype", file.path.stat().st_size
    if not size or size % (width * dtype.itemsize):
        raise UserError(f"{file.name}: its {size:,} bytes are not whole rows of {width} {dtype} ids. {advice}.")
    start = np.fromfile(file.path, dtype, 4096)
    if options.token_dtype == "auto" and dtype == "<u2" and len(set(start)) > 8 and set(start[1::2]) <= {0, 65535}:
        raise UserError(f"{file.name}: every second id is 0, so it seems to be 32 bits wide. Give --token_dtype.")
    with file.path.open("rb") as stream:
        for line, data in enumerate(iter(lambda: stream.read(width * dtype.itemsize), b""), 1):
            row, ids = Row(file.name, line, None), np.frombuffer(data, dtype)
            real = np.flatnonzero((ids != tokenizer.pad_id) & (ids != np.iinfo(dtype).max))
            length = real[-1] + 1 if len(real) else 0
            ids = ids[: length + (tokenizer.pad_id == eos and length < width and ids[length] == eos)]
            ends = [] if options.cross_document_attention else (np.flatnonzero(ids[:-1] == eos) + 1).tolist()
            if len(ids) and ids.max() >= tokenizer.size:
                yield row, BadRow(f"id {ids.max()} is beyond the vocabulary of {tokenizer.size:,}. {advice}")
            elif tokenizer.pad_id != eos and (ids == tokenizer.pad_id).any():
                yield row, BadRow(f"it has padding before its end. {advice}, and --pad")
            elif len(ids) <= len(ends) + 1 or len(ids) < options.min_length:
                yield row, Encoded([], ("no targets" if len(ids) <= len(ends) + 1 else "too short",))
            else:
                yield row, Encoded([Sequence(part, np.empty(0, np.float32)) for part in np.split(ids, ends)], ())


def write(folder: Path, results: Results, files: list[File], shape: Shape, options: Options, notes: Counter) -> Any:
    """Append each example to the arrays as it comes, and return the counts."""
    numbers, dropped = {file.name: number for number, file in enumerate(files)}, Counter[str]()
    in_place = shape.name == "tokens"
    weighted, read = not in_place and shape.kind != "text", 0
    with ExitStack() as stack:
        out = {name: stack.enter_context((folder / name).open("wb", 1 << 20)) for name in ARRAYS}
        end = written = 0  # tokens and sequences so far
        for row, result in tqdm(results, f"Preparing {files[0].name}", unit=" rows", delay=2, disable=None):
            if row.first:
                begin = end = read * (options.max_seq_length or 0) if in_place else end
                line, digest, spans, targets, bad = row.line, blake2b(digest_size=8), list[list[int]](), 0, False
            if isinstance(result, BadRow):
                if not options.skip_bad_rows:
                    raise UserError(f"{row.file}, line {row.line}: {result} (--skip_bad_rows counts and skips it)")
                if dropped["bad row"] < 5 and not bad:
                    notes[f"skipped {row.file}, line {row.line}: {result}"] += 1
                result, bad = Encoded([], ()), True
            for sequence in result.sequences:
                ids = np.ascontiguousarray(sequence.ids, "<u4")
                if row.first or not spans:  # a document's later pieces extend its one sequence
                    spans.append([end, 0, sequence.side])
                    digest.update(struct.pack("<q", ~sequence.side))
                spans[-1][1] += len(ids)
                end += len(ids)
                digest.update(ids.data)
                out["tokens"].write(b"" if in_place else ids.data)
                if weighted:
                    weights = np.ascontiguousarray(sequence.weights, "<f4")
                    targets += int(np.count_nonzero(weights > 0))
                    digest.update(b"" if (weights[1:] == 1).all() else weights.data)  # all targets, as in plain text
                    out["weights"].write(weights.data)
            if result.sequences and result.notes:
                notes.update(result.notes)
            if row.last and spans and not bad:
                counts = (end - begin, targets if weighted else end - begin - len(spans))
                out["sequences"].writelines(struct.pack("<3q", *span) for span in spans)
                place = (written, len(spans), read, numbers[row.file], line)
                out["examples"].write(struct.pack("<7q", *place, *counts) + digest.digest())
                written += len(spans)
            elif row.last:
                dropped["bad row" if bad else result.notes[0]] += 1
                if end > begin:  # take back the pieces of a document that turned out bad
                    end = begin
                    out["tokens"].truncate(out["tokens"].seek(4 * end))
            read += row.last
        for stream in out.values():
            stream.flush()
            os.fsync(stream.fileno())
        sizes = {name: stream.tell() for name, stream in out.items()}
    return {"format_version": FORMAT_VERSION, "sizes": sizes, "read": read, "dropped": dropped, "notes": notes}
