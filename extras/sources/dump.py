"""--dump: write each sequence's ids and labels, as `transformers` takes them.

The lines are the examples before packing and before SOURCE::N repeats them. A label is its own token's id, or -100
where the weight is 0. "row" counts from 0 in each source, the dropped rows included.
"""

import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from extras import output_files
from support import UserError
from support.files import refuse_to_overwrite
from support.options import Options
from support.rows.corpus import Selection, Source
from support.rows.shapes import NO_LABEL
from support.rows.sources import local_files, split_repeat
from support.runs import output_folder


def write(selection: Selection, options: Options) -> None:
    """Write the split that --dump_split names."""
    split = options.dump_split
    if split == "eval" and not selection.evaluation:
        raise UserError("--dump_split eval needs held-out rows. Give --eval_data or --val_size.")

    path = Path(options.dump).expanduser()
    _check_path(path, options)
    with output_files.private_file(path) as file:
        for name, chosen in zip(("train", "eval"), selection):
            mark = {} if split == "train" else {"split": name}
            for source in chosen if split in (name, "all") else []:
                for line in _lines(source, options.max_seq_length or 0):
                    print(json.dumps(line | mark), file=file)


def _check_path(path: Path, options: Options) -> None:
    """Check that the dump replaces no file but an earlier dump, and will not be read as data at the next start."""
    refuse_to_overwrite("--dump", [path], output_folder.inputs_of(options))
    if path.is_file():
        with path.open("rb") as earlier:
            start = earlier.read(64)  # an empty file holds nothing to lose
        if start and not re.match(rb'\{"row": \d+, "input_ids": \[', start):
            raise UserError(f"--dump would overwrite {path}, which is not an earlier dump. Name another file.")

    # Only a file that is there can be found by a folder or a glob.
    if not os.path.lexists(path):
        path.touch(0o600)
        for given in options.data + options.eval_data + options.dataset_name:
            if any(map(path.samefile, local_files(split_repeat(given).name))):
                path.unlink()
                raise UserError(f"--dump {path} would be read as part of {given} next time. Put it elsewhere.")


def _lines(source: Source, block: int) -> Iterator[dict[str, object]]:
    # Text whose last blocks are held out is cut where they start. The token after a block is its last target.
    first_block, stop_block = source.blocks
    skip = first_block * block
    room = sys.maxsize if stop_block is None else stop_block * block + 1

    for index, row in zip(source.kept, source.column("row")):
        if room <= 1:  # a lone token has no target
            return
        for ids, weights, side in source.prepared.example(index, limit=room):
            room -= len(ids)
            if skip:
                skipped = min(skip, len(ids))
                skip -= skipped
                ids = ids[skipped:]
                weights = weights[skipped:]
                weights[:1] = 0
                if len(ids) <= 1:
                    continue
            labels = np.where(weights != 0, ids, np.int64(NO_LABEL))
            line: dict[str, object] = {"row": int(row), "input_ids": ids.tolist(), "labels": labels.tolist()}
            if source.shape.kind == "pairs":
                line["side"] = "rejected" if side else "chosen"
            elif source.shape.kind == "labelled":
                line["label"] = side == 0
            yield line
