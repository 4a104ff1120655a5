"""Read a .tokens file: bare ids in padded rows of one width. Only an index is cached, and the ids stay in the file."""

import sys
from collections import Counter
from hashlib import blake2b

import numpy as np

from support import BadRow, UserError
from support.options import Options
from support.rows import cache
from support.rows.cache import Prepared, Recipe
from support.rows.encoding import Encoded, Result, Results, Sequence
from support.rows.readers import Row
from support.rows.shapes import Shape
from support.rows.sources import File
from support.rows.tokenizer import Tokenizer

_ADVICE = "Check --context_size and --token_dtype"


class TokenFile(Prepared):
    def example(self, index: int, limit: int = sys.maxsize) -> list[Sequence]:
        """Read an example from the user's file, which may have changed since it was indexed. `limit` cuts no row."""
        [file] = self.recipe.files
        example = self.arrays.examples[index]
        row_type = _row_type(self.recipe)
        offset = int(example["row"]) * row_type.itemsize
        try:
            ids = np.fromfile(file.path, row_type.base, example["tokens"], offset=offset)
        except (OSError, ValueError):  # it is gone, or ends before this row
            ids = np.empty(0)
        lengths = self.arrays.sequences["length"][example["first"] :][: example["count"]]
        documents = np.split(ids.astype("<u4"), np.cumsum(lengths[:-1]))
        sequences = list(map(cache.all_targets, documents))

        hashed = b"".join(cache.start_mark(sequence) + sequence.ids.tobytes() for sequence in sequences)
        if blake2b(hashed, digest_size=8).digest() != example["hash"].tobytes():
            advice = "Restore it to resume; or touch it, and start a new run."
            raise UserError(f"{file.name} has changed since it was prepared. {advice}")
        return sequences


def prepare(files: list[File], shape: Shape, tokenizer: Tokenizer, options: Options) -> list[Prepared]:
    """Index each file as a source of its own."""
    for file in files:
        if file.kind != "tokens":
            raise UserError(f"{file.name} lies among .tokens files. Give the two kinds as separate sources.")
    return [TokenFile(**vars(cache.prepare([file], shape, tokenizer, options, _encode))) for file in files]


def _row_type(recipe: Recipe) -> np.dtype:
    chosen = recipe.options.token_dtype
    is_wide = recipe.tokenizer.size > 1 << 16 if chosen == "auto" else chosen == "uint32"
    return np.dtype(("<u4" if is_wide else "<u2", (recipe.options.max_seq_length,)))


def _encode(recipe: Recipe, notes: Counter[str]) -> Results:
    """Yield the documents in each row of the file, less the padding."""
    [file], _, _, tokenizer, options = recipe
    row_type = _row_type(recipe)

    # The file has no header, so a wrong width or type can only be told from its signs.
    size = file.path.stat().st_size
    if not size or size % row_type.itemsize:
        rows = f"rows of {options.max_seq_length} {row_type.base} ids"
        raise UserError(f"{file.name}: its {size:,} bytes are not whole {rows}. {_ADVICE}.")
    if options.token_dtype == "auto" and row_type.base == "<u2" and _seems_wide(file):
        raise UserError(f"{file.name}: every second id is 0, so it seems to be 32 bits wide. Give --token_dtype.")

    with file.path.open("rb") as stream:
        for line in range(1, size // row_type.itemsize + 1):
            ids = np.frombuffer(stream.read(row_type.itemsize), row_type.base)
            yield Row(file.name, line, None), _documents(_without_padding(ids, tokenizer), tokenizer, options)


def _seems_wide(file: File) -> bool:
    """Return whether every second uint16 is 0 or all ones, as the upper half of a small id or a pad would be."""
    sample = np.fromfile(file.path, "<u2", 4096)
    return len(set(sample)) > 8 and set(sample[1::2]) <= {0, 0xFFFF}  # among very few ids, that may be chance


def _without_padding(ids: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    all_ones = np.iinfo(ids.dtype).max
    real = np.flatnonzero((ids != tokenizer.pad_id) & (ids != all_ones))
    length = real[-1] + 1 if len(real) else 0

    # Where the pad is the end token, the first of a trailing run is a real end.
    pads_with_end = tokenizer.pad_id == tokenizer.eos_id
    if pads_with_end and length < len(ids) and ids[length] == tokenizer.eos_id:
        length += 1
    return ids[:length]


def _documents(ids: np.ndarray, tokenizer: Tokenizer, options: Options) -> Result:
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
        return Encoded([], ("empty",))
    if len(ids) < options.min_length:
        return Encoded([], ("too short",))
    no_weights = np.empty(0, np.float32)
    return Encoded([Sequence(document, no_weights) for document in documents])
