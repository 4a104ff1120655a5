"""A .tokens file: bare ids in padded rows of one width. Training maps the file itself, so only an index is cached."""

import numpy as np

from support import BadRow, UserError
from support.options import EncodingOptions
from support.rows.encoding import Encoded, Result, Results, Sequence
from support.rows.row import Row
from support.rows.sources import File
from support.rows.tokenizer import Tokenizer

_UINT16 = np.dtype("<u2")
_UINT32 = np.dtype("<u4")
_ADVICE = "Check --context_size and --token_dtype"
_IDS_SAMPLED = 4096
_FEW_IDS = 8  # with no more distinct ids than this, a pattern may be chance


def token_type(tokenizer: Tokenizer, options: EncodingOptions) -> np.dtype:
    if options.token_dtype == "auto":
        return _UINT32 if tokenizer.size > 1 << 16 else _UINT16
    return _UINT32 if options.token_dtype == "uint32" else _UINT16


def token_rows(files: list[File], tokenizer: Tokenizer, options: EncodingOptions) -> Results:
    """The documents in each row of the one file, less the padding."""
    [file] = files
    dtype = token_type(tokenizer, options)
    width = options.max_seq_length or 0
    row_size = width * dtype.itemsize

    # The file has no header, so a wrong width or type can only be told from its signs.
    size = file.path.stat().st_size
    if not size or size % row_size:
        raise UserError(f"{file.name}: its {size:,} bytes are not whole rows of {width} {dtype} ids. {_ADVICE}.")
    if options.token_dtype == "auto" and dtype == _UINT16 and _seems_wide(file):
        raise UserError(f"{file.name}: every second id is 0, so it seems to be 32 bits wide. Give --token_dtype.")

    with file.path.open("rb") as stream:
        line = 0
        while data := stream.read(row_size):
            line += 1
            ids = _without_padding(np.frombuffer(data, dtype), tokenizer)
            yield Row(file.name, line, None), _documents(ids, tokenizer, options)


def _seems_wide(file: File) -> bool:
    """Read as two uint16, the upper half of a uint32 is 0 for a small id, and all ones for padding."""
    sample = np.fromfile(file.path, _UINT16, _IDS_SAMPLED)
    upper_halves = set(sample[1::2])
    return len(set(sample)) > _FEW_IDS and upper_halves <= {0, 0xFFFF}


def _without_padding(ids: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    all_ones = np.iinfo(ids.dtype).max
    real = np.flatnonzero((ids != tokenizer.pad_id) & (ids != all_ones))
    length = real[-1] + 1 if len(real) else 0

    # Where the pad is the end token, the first of a trailing run is a real end.
    pads_with_end = tokenizer.pad_id == tokenizer.eos_id
    if pads_with_end and length < len(ids) and ids[length] == tokenizer.eos_id:
        length += 1
    return ids[:length]


def _documents(ids: np.ndarray, tokenizer: Tokenizer, options: EncodingOptions) -> Result:
    if len(ids) and ids.max() >= tokenizer.size:
        return BadRow(f"id {ids.max()} is beyond the vocabulary of {tokenizer.size:,}. {_ADVICE}")
    if tokenizer.pad_id != tokenizer.eos_id and (ids == tokenizer.pad_id).any():
        return BadRow(f"it has padding before its end. {_ADVICE}, and --pad")

    documents = [ids]
    if not options.cross_document_attention:
        end_tokens = np.flatnonzero(ids[:-1] == tokenizer.eos_id)
        documents = np.split(ids, (end_tokens + 1).tolist())

    # Every token but a document's first is a target, so no weights are kept.
    if len(ids) <= len(documents):
        return Encoded([], ("no targets",))
    if len(ids) < options.min_length:
        return Encoded([], ("too short",))
    no_weights = np.empty(0, np.float32)
    return Encoded([Sequence(document, no_weights) for document in documents])
