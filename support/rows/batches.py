"""A whole source through `encoding.encode`: a batch at a time, on all cores, in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import count

from extras.sampling import prompt_rows
from support import BadRow
from support.options import EncodingOptions
from support.rows import encoding, formats
from support.rows.encoding import Result, Results
from support.rows.job import Shape
from support.rows.row import Row
from support.rows.tokenizer import Tokenizer
from support.rows.workers import Workers

# A batch ends at either limit.
BATCH_ROWS = 512
BATCH_SIZE = 1 << 19  # characters
THREADS = 2  # in one process: one batch is rendered while another is in the tokenizer
BATCHES_ALONE = 3  # a source with no more is done before workers would have started


def encode_rows(
    rows: Iterator[Row], shape: Shape, tokenizer: Tokenizer, options: EncodingOptions, workers: int = 1
) -> Results:
    """Rows with what they become. That does not depend on the number of `workers`, which are processes."""
    encode_batch: Callable[[list[Row]], list[Result]]
    encode = prompt_rows.encode if shape.kind == "prompts" else encoding.encode
    encode_batch = partial(encode, shape=shape, tok=tokenizer, options=options)
    if not _is_ours(shape):
        workers = 1
    threads = max(workers, THREADS)

    pending: deque[tuple[list[Row], Future[list[Result]]]] = deque()
    with ExitStack() as stack:
        pool = ThreadPoolExecutor(threads)
        stack.callback(pool.shutdown, cancel_futures=True)
        for number in count():
            if number == BATCHES_ALONE and workers > 1:
                encode_batch = stack.enter_context(closing(Workers(encode_batch, workers)))
            batch = _next_batch(rows)
            sound_rows = [row for row in batch if not isinstance(row.value, BadRow)]
            if batch:
                pending.append((batch, pool.submit(encode_batch, sound_rows)))

            # At the end everything is waited for. So it is after a huge row, so that two are never in memory at once.
            size = sum(row.size for row in batch)
            may_be_pending = 2 * threads if 0 < size < 2 * BATCH_SIZE else 0
            while len(pending) > may_be_pending:
                oldest, future = pending.popleft()
                yield from _with_results(oldest, future.result())
            if not batch:
                return


def _is_ours(shape: Shape) -> bool:
    """A worker reads formats.py anew, and so would lack a shape that a program has added to SHAPES as it ran."""
    return formats.SHAPES[shape.name] == formats.AS_WRITTEN.get(shape.name)


def _next_batch(rows: Iterator[Row]) -> list[Row]:
    batch = []
    size = 0
    for row in rows:
        batch.append(row)
        size += row.size
        if len(batch) >= BATCH_ROWS or size >= BATCH_SIZE:
            break
    return batch


def _with_results(batch: list[Row], results_of_sound_rows: list[Result]) -> Results:
    results = iter(results_of_sound_rows)
    for row in batch:
        if isinstance(row.value, BadRow):
            yield row, row.value
        else:
            yield row, next(results)
