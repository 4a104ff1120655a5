"""Prepare a source once: the key that names its folder, the lock, and the rename that makes it appear whole."""

import os
import shutil
from collections import Counter
from contextlib import ExitStack
from dataclasses import fields, replace
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any

from extras.sampling import prompt_rows
from extras.sources.token_files import token_rows, token_type
from support import BadRow, UserError, read_json, write_json
from support.options import ENCODING, DataOptions, EncodingOptions, cache_folder
from support.rows import arrays, batches, encoding, readers, sources, workers
from support.rows.arrays import ARRAYS, FORMAT_VERSION, Prepared
from support.rows.detection import find_among
from support.rows.job import Shape
from support.rows.row_store import RowStore
from support.rows.sources import File
from support.rows.tokenizer import Tokenizer

_ROWS_TRIED = 1000  # for a shape
_SIZE_TRIED = 1 << 21  # characters


def source_shape(
    files: list[File],
    options: EncodingOptions,
    end_token: str,
    takes: str | None = None,  # the kind of example that is wanted
    may_lack_replies: bool = False,  # for a source that need only be scored
) -> Shape:
    """The shape of the source's first row; with --skip_bad_rows, of the first that has one."""
    token_files = [file for file in files if sources.container(file) == "tokens"]
    if token_files:
        if len(token_files) < len(files):
            raise UserError(f"{token_files[0].name} lies among files of another kind. Give them as separate sources.")
        return Shape("tokens", "sft")

    first_rows = []
    size = 0
    for row in islice(readers.rows(files, options, end_token), _ROWS_TRIED):
        first_rows.append(row)
        size += row.size
        is_fatal = isinstance(row.value, BadRow) and not options.skip_bad_rows
        if is_fatal or (size > _SIZE_TRIED and not isinstance(row.value, BadRow)):
            break

    problems = []
    for index, row in enumerate(first_rows if options.skip_bad_rows else first_rows[:1]):
        try:
            if isinstance(row.value, BadRow):
                raise row.value
            if takes == "prompts" or (may_lack_replies and prompt_rows.has_no_reply(row.value, options)):
                return prompt_rows.shape_of(row.value, options)
            return find_among([later.value for later in first_rows[index:]], options, takes)
        except UserError as error:
            problems.append(f"{row.file}, line {row.line}: {error}")
    if problems:
        raise UserError(problems[0])
    raise UserError(f"{files[0].name} has no rows: it is empty, or only a header.")


def prepare(files: list[File], shape: Shape, tokenizer: Tokenizer, options: DataOptions) -> Prepared:
    """The source's arrays, which are built first if the cache lacks them."""
    name = files[0].name
    keyed_options = _keyed_options(options, shape)
    try:
        contents_hash = sources.contents_hash(files)
        folder = cache_folder(options) / "prepared" / _key(contents_hash, shape, tokenizer, keyed_options)
        if not is_whole(folder):
            with sources.locked(folder.with_suffix(".lock"), f"preparing {name}") as is_alone:
                if not is_whole(folder):  # the process that this one waited for may have built it
                    count = options.dataset_num_proc or workers.default_count()
                    publish(folder, is_alone, files, shape, tokenizer, keyed_options, count)
    except OSError as error:
        raise UserError(f"Cannot prepare {name}: {error}. --cache_dir names where it is written.") from None

    about = read_json(folder / "about.json")
    _refuse_heavy_losses(name, about, keyed_options)

    mapped: dict[str, Any] = {"weights": None}
    for part, size in about["sizes"].items():
        if size:  # an empty file cannot be mapped
            mapped[part] = arrays.mapped(folder / part, ARRAYS[part])

    row_store = None
    user_file = None
    if shape.name == "tokens":
        mapped["tokens"] = arrays.mapped(files[0].path, token_type(tokenizer, keyed_options))
        user_file = arrays.UserFile(files[0].path)
    else:
        row_store = RowStore(
            path=folder.absolute() / "rows",
            row_numbers=mapped["examples"]["row"],
            files=[file._replace(path=file.path.absolute()) for file in files],
            contents_hash=contents_hash,
            options=keyed_options,
            end_token=tokenizer.eos_token,
        )

    notes = about["notes"]
    for file in files:
        notes |= dict.fromkeys(file.notes, 1)
    return Prepared(
        **mapped,
        files=[file.name for file in files],
        read=about["read"],
        dropped=about["dropped"],
        notes=notes,
        row_store=row_store,
        largest_id=about["largest_id"],
        user_file=user_file,
    )


def _refuse_heavy_losses(name: str, about: dict[str, Any], options: EncodingOptions) -> None:
    read = about["read"]
    dropped = about["dropped"]
    too_long = sum(dropped[reason] for reason in dropped if reason.startswith("too long"))
    if too_long > read / 10 and options.overlong is None:
        advice = "Raise --max_seq_length, or give --overlong drop or --overlong truncate."
        raise UserError(f"{name}: {too_long:,} of {read:,} rows are over {options.max_seq_length} tokens. {advice}")

    if not about["sizes"]["examples"]:
        reasons = [f"{reason}: {count:,}" for reason, count in dropped.items()]
        reasons += about["notes"]
        raise UserError(f"{name}: none of its {read:,} rows is left to train on ({'; '.join(reasons)}).")


def _keyed_options(options: EncodingOptions, shape: Shape) -> EncodingOptions:
    """All that encoding gets to see. If it could read an option that the key lacks, a stale cache would be used."""
    values = {option.name: getattr(options, option.name) for option in fields(EncodingOptions)}
    keyed = EncodingOptions(**values)
    if shape.kind == "text":  # it is cut in blocks later, so one cache serves every block size
        return replace(keyed, max_seq_length=None)
    return keyed


def key(files: list[File], shape: Shape, tokenizer: Tokenizer, options: EncodingOptions) -> str:
    """The name of the source's folder in the cache."""
    return _key(sources.contents_hash(files), shape, tokenizer, _keyed_options(options, shape))


def _key(contents_hash: str, shape: Shape, tokenizer: Tokenizer, options: EncodingOptions) -> str:
    settings = [(name, getattr(options, name)) for name in sorted(ENCODING)]
    inputs = (FORMAT_VERSION, contents_hash, shape, settings, tokenizer.fingerprint(), sorted(tokenizer.own))
    digest = sha256(repr(inputs).encode())
    for path in sorted(Path(__file__).parent.glob("[!.]*.py")):  # users edit the code that encodes
        digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


def is_whole(folder: Path) -> bool:
    try:
        about = read_json(folder / "about.json")
        for name in ARRAYS:
            path = folder / name
            if path.stat().st_size != about["sizes"][name] or arrays.checksum(path) != about["checksums"][name]:
                return False
        return True
    except (OSError, KeyError, UserError):
        return False


def publish(
    folder: Path,
    alone: bool,
    files: list[File],
    shape: Shape,
    tokenizer: Tokenizer,
    options: EncodingOptions,
    processes: int = 1,
) -> None:
    """Build in a draft folder and rename it, so that a cache is whole or absent. `alone` says that a lock is held."""
    if folder.exists() and not is_whole(folder):
        shutil.rmtree(folder, ignore_errors=True)
    if alone:  # then a draft can only be a killed process's
        for stale in folder.parent.glob(f"{folder.name}.draft-*"):
            shutil.rmtree(stale, ignore_errors=True)

    draft = folder.with_suffix(f".draft-{os.urandom(8).hex()}")
    draft.mkdir()
    try:
        times_before = _modification_times(files)
        _build(draft, files, shape, tokenizer, options, processes)
        if _modification_times(files) != times_before:
            raise UserError(f"{files[0].name} changed while it was being read. Run again once it is complete.")
        draft.rename(folder)
    except OSError:
        if not is_whole(folder):  # where there are no locks, another process may have been quicker
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _modification_times(files: list[File]) -> list[int]:
    return [file.path.stat().st_mtime_ns for file in files]


def _build(
    folder: Path, files: list[File], shape: Shape, tokenizer: Tokenizer, options: EncodingOptions, processes: int
) -> None:
    notes: Counter[str] = Counter()
    # An error's traceback would keep these generators alive, with their open file and their threads.
    with ExitStack() as stack:
        if shape.name == "tokens":
            results = token_rows(files, tokenizer, options)
        else:
            rows = readers.rows(files, options, tokenizer.eos_token, notes)
            stack.callback(rows.close)
            pieces = encoding.cut_long_documents(rows, shape, options)
            results = batches.encode_rows(pieces, shape, tokenizer, options, processes)
        stack.callback(results.close)
        about = arrays.write(folder, results, files, shape, options, notes)
    write_json(folder / "about.json", about)
