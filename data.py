"""Examples to batches: the packer, the step plan and the collate. As a script, prepare the data and show it.

python data.py --model M --data F [--show N] [--dump F] [--download]
"""

from support.command_line import before_torch, parse

if __name__ == "__main__":
    before_torch(__doc__)

import hashlib
import heapq
import math
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import masks
from support import UserError, corpus, hub, log, ranks, tokenizer
from support.corpus import Source
from support.formats import Sequence
from support.options import Options


@dataclass(frozen=True)
class Example:
    number: int  # in its Dataset; -1 for a filler
    sequences: list[Sequence]
    reference: np.ndarray  # the starting policy's log-probabilities of a pair's two replies


@dataclass(frozen=True)
class Totals:
    """Of a whole step, over all ranks: what its sums are divided by."""

    examples: int
    weight: float  # of the targets; in pairs, of the chosen replies'
    tokens: int


@dataclass(frozen=True)
class Batch:
    """One micro-batch: a flat row of T tokens, and a list of N targets from E examples."""

    tokens: Tensor  # (T,)
    position: Tensor  # (T,)
    attend: masks.Attend
    predictors: Tensor  # (N,) where the token before each target is in the row
    targets: Tensor  # (N,)
    weights: Tensor  # (N,)
    replies: Tensor  # (N,) 2 x the target's example, plus 1 in a rejected reply
    real: Tensor  # (E,) 0 for a filler
    reference: Tensor  # (E, 2)
    numbers: list[int]
    keys_seen: int  # by all queries together, for counting FLOPs


Bin = tuple[int, list[Example]]  # a cost in tokens, and the examples that make it up
FILLER = Example(-1, [Sequence(np.zeros(2, np.uint32), np.zeros(2, np.float32))], np.zeros(2, np.float32))


def pack(
    document: Callable[[int], np.ndarray], edges: np.ndarray, block: int, size: int, apart: bool
) -> list[Sequence]:
    """One block of the stream of documents, each of which ends with its end token and starts at one of `edges`.

    A block takes one token more than its size. That token is only a target, so none is lost between blocks.
    """
    start, stop = block * size, min((block + 1) * size + 1, edges[-1])
    first, last = np.searchsorted(edges, [start, stop - 1], side="right") - 1
    pieces = [document(i)[max(start - edges[i], 0) : stop - edges[i]] for i in range(first, last + 1)]
    pieces = [piece for piece in pieces if len(piece) > 1] if apart else [np.concatenate(pieces)]
    return [Sequence(np.array(ids, np.uint32), np.float32(np.arange(len(ids)) > 0)) for ids in pieces]  # type: ignore[arg-type]


class Dataset:
    """The examples of some sources, numbered from 0: rows, or blocks of plain text."""

    def __init__(self, sources: list[Source], options: Options) -> None:
        self.sources, self.size, self.apart = sources, options.max_seq_length or 0, not options.cross_document_attention
        self.edges, lengths, digest = {}, [np.zeros(0, np.int64)], hashlib.sha256()
        for index, source in enumerate(sources):
            tokens = source.column("tokens")
            digest.update(np.ascontiguousarray(source.column("hash")).data)
            digest.update(repr((source.repeat, source.blocks)).encode())
            if source.shape.kind == "text":
                self.edges[index] = edges = np.append(0, np.cumsum(tokens))
                starts = np.arange(0, edges[-1] - 1, self.size)  # a lone last token is only a target, and no block
                tokens = np.diff(np.append(starts, edges[-1]))[slice(*source.blocks)]
                digest.update(repr((self.size, self.apart)).encode())
            lengths.append(tokens)
        self.tokens, self.fingerprint = np.concatenate(lengths), digest.hexdigest()
        self.firsts = np.cumsum([len(part) for part in lengths]).tolist()  # of each source's examples, then the end
        self.reference = np.broadcast_to(FILLER.reference, (len(self.tokens), 2))

    def __len__(self) -> int:
        return len(self.tokens)

    def find(self, number: int) -> tuple[int, Source, int]:
        index = bisect_right(self.firsts, number) - 1
        return index, self.sources[index], number - self.firsts[index] + self.sources[index].blocks[0]

    def take(self, numbers: Iterable[int]) -> list[Example]:
        return [Example(int(number), self.sequences(number), self.reference[number]) for number in numbers]

    def sequences(self, number: int) -> list[Sequence]:
        index, source, nth = self.find(number)
        if source.shape.kind != "text":
            return [sequence for sequence in source.prepared.example(source.kept[nth]) if len(sequence.ids) > 1]
        return pack(lambda i: source.document(source.kept[i]), self.edges[index], nth, self.size, self.apart)

    def place(self, number: int) -> str:
        _, source, nth = self.find(number)
        return f"{source.name}, block {nth}" if source.shape.kind == "text" else source.place(source.kept[nth])

    def totals(self, examples: Iterable[Example]) -> Totals:
        counts = [(sum(float(s.weights.sum()) for s in e.sequences if not s.side), e.number) for e in examples]
        weights, numbers = zip(*counts)
        return Totals(len(numbers), sum(weights), int(self.tokens[list(numbers)].sum()))

    def groups(self) -> list[np.ndarray]:
        """All the examples, as steps of a pass that trains nothing."""
        return np.array_split(np.arange(len(self)), -(-len(self) // (128 * ranks.size())))

    @cached_property
    def all_totals(self) -> Totals:
        return self.totals(example for numbers in self.groups() for example in self.take(numbers))

    def longest(self, options: Options) -> int:
        """About the most tokens that one example puts in a row."""
        least = np.sort(self.tokens)[-16:][:1]  # much faster than argpartition where many lengths are equal
        candidates = [*np.flatnonzero(self.tokens > least), *np.flatnonzero(self.tokens == least)[:16]]
        return max((row_length([example], options) for example in self.take(candidates)), default=0)


class Plan:
    """Which examples each step takes: a function of the data, the seed and the batch size, and of nothing else."""

    def __init__(self, dataset: Dataset, options: Options) -> None:
        self.tokens, self.options = dataset.tokens, options
        self.order = lru_cache(maxsize=2)(self.shuffled)
        pool = [np.zeros(0, np.int64)]
        for source, first, stop in zip(dataset.sources, dataset.firsts, dataset.firsts[1:]):
            count = stop - first
            times, part = divmod(max(round(source.repeat * count), 1), count) if count else (0, 0)
            extra = np.random.default_rng([options.seed, 2]).choice(count, part, replace=False)
            pool += [np.tile(np.arange(first, stop), times), first + np.sort(extra)]
        self.pool = np.concatenate(pool)
        if options.max_steps and not len(self.pool):
            raise UserError("No example is left to train on. Lower --val_size, or leave out --dedup.")
        self.firsts, epochs = [0], options.num_train_epochs  # the first step of each epoch
        while self.firsts[-1] < options.max_steps or (options.max_steps < 0 and len(self.firsts) <= math.ceil(epochs)):
            self.firsts.append(self.firsts[-1] + len(self.cuts(len(self.firsts) - 1)) - 1)
        by_epochs = math.ceil(round(np.interp(epochs, range(len(self.firsts)), self.firsts), 6))
        self.steps = options.max_steps if options.max_steps >= 0 else by_epochs

    def shuffled(self, epoch: int) -> tuple[np.ndarray, list[int]]:
        """An epoch's order, and under --batch_tokens where its steps start and end."""
        generator = np.random.default_rng([self.options.seed, 3, epoch])
        order, cuts = generator.permutation(self.pool) if self.options.shuffle else self.pool, [0]
        if budget := self.options.batch_tokens:
            before = np.append(0, np.cumsum(self.tokens[order]))
            while cuts[-1] < len(order):
                cuts.append(max(int(before.searchsorted(before[cuts[-1]] + budget, "right")) - 1, cuts[-1] + 1))
        return order, cuts

    def cuts(self, epoch: int) -> range | list[int]:
        size = self.options.batch_size
        return range(0, len(self.pool) + size, size) if size else self.order(epoch)[1]

    def numbers(self, step: int) -> np.ndarray:
        """Of the examples that follow `step` finished steps."""
        epoch = bisect_right(self.firsts, step) - 1
        cuts, nth = self.cuts(epoch), step - self.firsts[epoch]
        return self.order(epoch)[0][cuts[nth] : cuts[nth + 1]]

    def epoch(self, step: int) -> float:
        whole = bisect_right(self.firsts, step) - 1
        first, *later = self.firsts[whole : whole + 2]
        return whole + ((step - first) / (later[0] - first) if later else 0.0)

    def interval(self, steps: float) -> int:
        """Of an option such as --eval_steps, which below 1 is a share of the run."""
        return max(int(steps) if steps >= 1 else math.ceil(steps * self.steps), 1)

    def is_due(self, strategy: str, steps: float, step: int) -> bool:
        if strategy == "epoch":
            return self.epoch(step).is_integer()
        return strategy == "steps" and step % self.interval(steps) == 0


def input_ids(sequence: Sequence) -> np.ndarray:
    """The tokens before the last target. Later ones predict nothing."""
    return sequence.ids[: len(sequence.ids) - 1 - np.argmax(sequence.weights[::-1] > 0)]


def forest_of(examples: list[Example], options: Options, pad_id: int = 0) -> masks.Forest:
    sequences = [input_ids(sequence) for example in examples for sequence in example.sequences]
    row = 0 if options.packing else max(map(len, sequences))
    multiple = masks.BLOCK if options.attention == "flex" else 1
    return masks.lay_out(sequences, options.share_prefixes, pad_id, row, multiple)


def row_length(examples: list[Example], options: Options) -> int:
    return len(forest_of(examples, replace(options, attention="portable")).tokens)


def deal(examples: list[Example], rank_count: int, options: Options) -> list[list[Example]]:
    """Micro-batches of about equal cost, the same number for each rank. Examples that start alike stay together."""
    limit, share = options.micro_batch_tokens or sys.maxsize, options.share_prefixes and options.packing
    examples = sorted(examples, key=lambda example: example.sequences[0].ids.tobytes())
    starts = [input_ids(example.sequences[0]) for example in examples]
    sizes = [row_length([example], options) for example in examples]
    if not options.packing:
        widest = max(len(sequence.ids) for example in examples for sequence in example.sequences)
        sizes = [widest * len(example.sequences) for example in examples]
    # A shared token is computed once, but each branch still attends to it.
    savings = [0] + [masks.shared_length(a, b) * 7 // 8 * share for a, b in zip(starts, starts[1:])]
    costs = np.subtract(sizes, savings)  # of each example, where it follows its neighbour
    middles = (np.cumsum(costs) - costs / 2) / costs.sum()  # of each example, as a share of the step's cost
    rounds = -(-int(costs.clip(max=limit).sum()) // (limit * rank_count))
    while True:  # add rounds until every micro-batch fits
        count, clumps = rounds * rank_count, list[Bin]()
        cuts = np.diff((middles * count).astype(int), prepend=0)  # into `count` even parts
        for example, size, saving, cut in zip(examples, sizes, savings, cuts):
            cost, held = clumps.pop() if 2 * saving >= size and not cut else (saving, [])
            clumps.append((cost + size - saving, [*held, example]))
        bins = spread(clumps, count)
        if all(cost <= limit or len(held) == 1 for cost, held in bins):
            used = sum(bool(held) for _, held in bins)
            return [held or [FILLER] for _, held in bins[: used + -used % rank_count]]
        rounds += 1 + rounds // 16


def spread(clumps: list[Bin], count: int) -> list[Bin]:
    """The largest clump goes to the emptiest bin. Ranks wait for each other, so bins come out in order of cost."""
    bins: list[tuple[int, int, list[Example]]] = [(0, index, []) for index in range(count)]
    for cost, clump in sorted(clumps, key=lambda pair: -pair[0]):
        load, index, held = bins[0]
        heapq.heapreplace(bins, (load + cost, index, held + clump))
    return [(load, held) for load, _, held in sorted(bins, reverse=True)]


def collate(examples: list[Example], options: Options, pad_id: int, device: torch.device) -> Batch:
    """Targets are listed by position, so no pad is ever one, whatever its id."""
    forest = forest_of(examples, options, pad_id)
    sequences = [(index, sequence) for index, example in enumerate(examples) for sequence in example.sequences]
    columns = []
    for (index, (ids, weights, side)), path in zip(sequences, forest.paths):
        at = np.flatnonzero(weights > 0) if weights.any() else np.array([1])  # a filler must reach the head too
        columns.append((path[at - 1], ids[at].astype(np.int64), weights[at], np.full(len(at), 2 * index + side)))
    numbers = [example.number for example in examples]
    arrays = dict(zip(("predictors", "targets", "weights", "replies"), map(np.concatenate, zip(*columns))))
    arrays |= {"tokens": forest.tokens, "position": forest.position, "real": np.array(numbers) >= 0}
    arrays["reference"] = np.stack([example.reference for example in examples])
    return Batch(
        **{name: masks.to_device(array, device) for name, array in arrays.items()},
        attend=(masks.flex if options.attention == "flex" else masks.portable)(forest, device),
        numbers=numbers,
        keys_seen=int(forest.position.sum()) + len(forest.position),
    )


def feed(
    dataset: Dataset, steps: Iterable[Iterable[int]], options: Options, pad_id: int, device: torch.device
) -> Iterator[tuple[list[Batch], Totals]]:
    """This rank's micro-batches for each step's examples. The next step is built while this one runs."""

    def build(numbers: Iterable[int]) -> tuple[list[Batch], Totals]:
        examples = dataset.take(numbers)
        mine = deal(examples, ranks.size(), options)[ranks.rank() :: ranks.size()]
        with torch.cuda.device(device if device.type == "cuda" else -1):  # a new thread starts on GPU 0
            return [collate(group, options, pad_id, device) for group in mine], dataset.totals(examples)

    with ThreadPoolExecutor(1) as thread:
        pending = []
        for numbers in steps:
            pending.append(thread.submit(build, numbers))
            if len(pending) > 1:
                yield pending.pop(0).result()
        yield from (future.result() for future in pending)


def prepare(options: Options, origin: hub.Origin) -> tuple[Options, tokenizer.Tokenizer, Dataset, list[Dataset], Plan]:
    """Read the data and report on it. The options come back with those that follow from the data filled in."""
    if not options.data and not (options.eval_data and options.max_steps == 0):
        raise UserError("Give --data: a file, a folder, a glob or a URL. Leave out --model too, to run the demo.")
    tok = tokenizer.load(origin.tokenizer, origin.config, options)
    training, evaluation = corpus.select(options, tok)
    pairs = (training + evaluation)[0].shape.kind == "pairs"
    rate = ((2e-5, 2e-4), (1e-6, 1e-5))[pairs][options.lora_rank > 0]
    parts = options.per_device_train_batch_size, options.gradient_accumulation_steps
    size = (parts[0] or 8) * (parts[1] or 1) * ranks.size() if any(parts) else 32  # 8 is Trainer's default
    options = replace(
        options,
        objective=options.objective or ("dpo" if pairs else "sft"),
        learning_rate=rate if options.learning_rate is None else options.learning_rate,
        batch_size=None if options.batch_tokens else options.batch_size or size,
    )
    dataset = Dataset(training, options)
    if len(set(ranks.gather(dataset.fingerprint))) > 1:
        raise UserError("The ranks found different data at the same paths. Give every node the same files.")
    plan = Plan(dataset, options)
    log.say(corpus.report(training, evaluation, tok, options))
    if steps := [dataset.take(plan.numbers(step)[:256]) for step in range(min(plan.steps, 4))]:
        shared = sum(row_length(step, options) for step in steps)
        alone = sum(row_length(step, replace(options, share_prefixes=False)) for step in steps)
        log.say(f"Plan: {len(plan.pool):,} examples an epoch, {plan.steps:,} steps")
        log.say(f"Prefix sharing saves {1 - shared / alone:.0%} of the first steps' tokens")
    if options.dump:
        ranks.on_first(lambda: corpus.dump(training, evaluation, Path(options.dump), dataset.size))
    return options, tok, dataset, [Dataset([source], options) for source in evaluation], plan


def main() -> None:
    options = parse(sys.argv[1:])
    origin = hub.locate(options, weights=options.download and not options.from_scratch)
    if options.data or not options.download:
        prepare(hub.options_for(options, origin), origin)
    if options.download:
        log.say(f"The model is in {origin.folder}. With no network, set HF_HUB_OFFLINE=1.")


if __name__ == "__main__":
    ranks.launch(main)
