"""Examples to batches: the packer, the step plan and the collate. As a script, prepare the data and show it.

A row has become an example's tokens before it gets here, in support/rows/encoding.py.

python data.py --model M --data F [--show N] [--dump F] [--download]
"""

from support import command_line

if __name__ == "__main__":
    command_line.start(__doc__, "data")  # it answers --help and mistakes before the wait for torch

import hashlib
import heapq
import math
import sys
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

import masks
from losses import OBJECTIVES
from support import UserError, extra, hub, log, ranks
from support.batch import FILLER, Batch, Example, Totals
from support.options import Options
from support.rows import corpus, data_report, tokenizer
from support.rows.cache import all_targets
from support.rows.corpus import Source
from support.rows.encoding import Sequence

# What a shared token costs, beside 1 for any other. It is computed once, but each branch still attends to it.
_COST_OF_A_SHARED_TOKEN = 1 / 8
# Examples that each rank takes at a time, in a pass that trains nothing.
_GROUP = 128


class Step(NamedTuple):
    batches: list[Batch]  # this rank's
    totals: Totals


# Examples


def pack(
    document: Callable[[int], np.ndarray],
    edges: np.ndarray,
    block: int,
    size: int,
    apart: bool,
) -> list[Sequence]:
    """Cut one block from the stream of documents. Each ends with its end token, and starts at one of `edges`."""
    # A block takes one token more than its size. That token is only a target, so none is lost between blocks.
    start = block * size
    stop = min(start + size + 1, edges[-1])
    first = bisect_right(edges, start) - 1
    last = bisect_right(edges, stop - 1) - 1

    pieces = []
    for index in range(first, last + 1):
        edge = edges[index]
        pieces.append(document(index)[max(start - edge, 0) : stop - edge])
    if apart:  # each document is a sequence, and a lone token has nothing to predict it
        pieces = [piece for piece in pieces if len(piece) > 1]
    else:
        pieces = [np.concatenate(pieces)]

    return [all_targets(np.array(ids, np.uint32)) for ids in pieces]


class _Found(NamedTuple):
    source_number: int
    source: Source
    nth: int  # which of its kept rows, or of its blocks


class Dataset:
    """The examples of some sources, numbered from 0: rows, or blocks of plain text."""

    def __init__(self, sources: list[Source], options: Options) -> None:
        self.sources = sources
        self.size = options.max_seq_length or 0
        self.apart = not options.cross_document_attention
        self.reference: np.ndarray | None = None  # (examples, 2), after the reference pass
        self.edges: dict[int, np.ndarray] = {}  # for each source of plain text, where its documents start
        self.firsts = [0]  # the number of each source's first example, and then the count of all

        lengths = [np.zeros(0, np.int64)]
        for index, source in enumerate(sources):
            tokens = source.column("tokens")
            if source.shape.kind == "text":
                self.edges[index] = np.append(0, np.cumsum(tokens))
                tokens = self._block_lengths(source, int(tokens.sum()))
            lengths.append(tokens)
            self.firsts.append(self.firsts[-1] + len(tokens))
        self.tokens = np.concatenate(lengths)  # of each example
        self.fingerprint = self._fingerprint()

    def _block_lengths(self, source: Source, total: int) -> np.ndarray:
        starts = np.arange(0, total - 1, self.size)  # a lone last token is only a target, and no block
        lengths = np.diff(np.append(starts, total))
        first, stop = source.blocks
        return lengths[first:stop]

    def _fingerprint(self) -> str:
        """Hash the examples, for a resumed run to compare. It is stored, so what goes into it must not change."""
        digest = hashlib.sha256()
        for source in self.sources:
            digest.update(np.ascontiguousarray(source.column("hash")).data)
            digest.update(repr((source.repeat, source.blocks)).encode())
            if source.shape.kind == "text":
                digest.update(repr((self.size, self.apart)).encode())
        return digest.hexdigest()

    @property
    def has_replies(self) -> bool:
        return not any(source.shape.kind == "prompts" for source in self.sources)

    def __len__(self) -> int:
        return len(self.tokens)

    def find(self, number: int) -> _Found:
        index = bisect_right(self.firsts, number) - 1
        source = self.sources[index]
        skipped, _ = source.blocks
        return _Found(index, source, skipped + number - self.firsts[index])

    def take(self, numbers: Iterable[int]) -> list[Example]:
        examples = []
        for number in map(int, numbers):
            reference = None if self.reference is None else self.reference[number]
            row = partial(self._row, number)
            examples.append(Example(number, self.sequences(number), reference, row))
        return examples

    def sequences(self, number: int) -> list[Sequence]:
        index, source, nth = self.find(number)
        if source.shape.kind != "text":
            sequences = source.prepared.example(source.kept[nth])
            return [one for one in sequences if len(one.ids) > 1 or source.shape.kind == "prompts"]

        def document(index: int) -> np.ndarray:
            return source.document(source.kept[index])

        return pack(document, self.edges[index], nth, self.size, self.apart)

    def _row(self, number: int) -> dict[str, Any]:
        _, source, nth = self.find(number)
        if source.shape.kind == "text":  # a block is made of many rows
            return {}
        return source.row(source.kept[nth])

    def place(self, number: int) -> str:
        """Say where a user finds the example."""
        _, source, nth = self.find(number)
        if source.shape.kind == "text":
            return f"{source.name}, block {nth}"
        return source.place(source.kept[nth])

    def totals(self, examples: Iterable[Example]) -> Totals:
        numbers = []
        weight = 0.0
        rejected = 0
        for example in examples:
            numbers.append(example.number)
            chosen = [one.weights for one in example.sequences if one.side == 0]
            weight += sum(float(np.abs(weights).sum()) for weights in chosen)
            if len(chosen) < len(example.sequences):
                rejected += 1
        tokens = int(self.tokens[numbers].sum())
        return Totals(len(numbers), weight, tokens, rejected)

    def groups(self) -> list[np.ndarray]:
        """Split all the examples into the steps of a pass that trains nothing."""
        count = math.ceil(len(self) / (_GROUP * ranks.size()))
        return np.array_split(np.arange(len(self)), count)

    @cached_property
    def all_totals(self) -> Totals:
        return self.totals(example for numbers in self.groups() for example in self.take(numbers))

    def longest(self, options: Options) -> int:
        """Estimate the most tokens that one example puts in a row."""
        if not len(self):
            return 0
        if not self.has_replies:
            return int(self.tokens.max())
        # Sharing shortens some examples more than others, so the longest few are all laid out.
        # A sort finds them much faster than argpartition does, where many lengths are equal.
        few = 16
        least = np.sort(self.tokens)[-few:][0]
        longer = np.flatnonzero(self.tokens > least)
        as_long = np.flatnonzero(self.tokens == least)[:few]
        candidates = self.take([*longer, *as_long])
        return max(row_length([example], options) for example in candidates)


# Steps


class Plan:
    """Which examples each step takes: a function of the data, the seed and the batch size, and of nothing else."""

    start = 0  # in a branch, the count of the steps that its parent took

    def __init__(self, dataset: Dataset, options: Options, first: int = 0) -> None:
        """The first epoch begins with the step `first`."""
        self.tokens = dataset.tokens
        self.options = options
        self.pool = _one_epoch(dataset, options.seed_of_data)
        self.updates = 1 if dataset.has_replies else options.num_iterations  # on the same examples

        # Two epochs are cached, since reading ahead may be in the next one.
        self.order = lru_cache(maxsize=2)(self.shuffled)
        self.cuts = lru_cache(maxsize=2)(self.cut_epoch)

        # Under --batch_tokens, epochs differ in their count of steps.
        self.firsts = [first]  # the first step of each epoch
        if options.max_steps >= 0:
            while self.firsts[-1] < options.max_steps:
                self._add_epoch()
            self.steps = options.max_steps
        else:
            for _ in range(math.ceil(options.num_train_epochs)):
                self._add_epoch()
            epochs = range(len(self.firsts))
            steps = np.interp(options.num_train_epochs, epochs, self.firsts)
            self.steps = math.ceil(round(steps, 6))  # 0.3 of 10 steps is 3, though in floats it is just over

    def _add_epoch(self) -> None:
        epoch = len(self.firsts) - 1
        steps = len(self.cuts(epoch)) - 1
        self.firsts.append(self.firsts[-1] + steps)

    def shuffled(self, epoch: int) -> np.ndarray:
        if not self.options.shuffle:
            return self.pool
        # Each use of the seed adds a number of its own, so that their draws are unrelated.
        generator = np.random.default_rng([self.options.seed_of_data, 3, epoch])
        return generator.permutation(self.pool)

    def cut_epoch(self, epoch: int, seen: int = 0) -> range | list[int]:
        """Return where in the epoch's order its steps start and end, after its first `seen` examples."""
        size = self.options.batch_size
        if size and self.updates > 1:  # a step that ends where it starts takes the examples of the step before
            stops = np.arange(seen + size, len(self.pool) + size, size).clip(max=len(self.pool))
            return [seen, *stops.repeat(self.updates).tolist()]
        if size:
            return range(seen, len(self.pool) + size, size)

        cuts = [seen]
        tokens_before = np.append(0, np.cumsum(self.tokens[self.order(epoch)]))
        while cuts[-1] < len(self.pool):
            start = cuts[-1]
            stop = bisect_right(tokens_before, tokens_before[start] + self.options.batch_tokens) - 1
            cuts.append(max(stop, start + 1))  # an example over the budget is a step by itself
        return cuts

    def numbers(self, step: int) -> np.ndarray:
        """Return the numbers of the examples in this step, which counts from 0."""
        epoch = bisect_right(self.firsts, step) - 1
        cuts = self.cuts(epoch)
        stop = cuts[step - self.firsts[epoch] + 1]
        return self.order(epoch)[cuts[bisect_left(cuts, stop) - 1] : stop]

    def epoch(self, step: int) -> float:
        """Return how many epochs `step` finished steps come to."""
        whole = bisect_right(self.firsts, step) - 1
        if whole == len(self.firsts) - 1:
            return float(whole)
        first, following = self.firsts[whole : whole + 2]
        return whole + (step - first) / (following - first)

    def interval(self, steps: float) -> int:
        """Read an option such as --eval_steps, which below 1 is a share of the run."""
        if steps >= 1:
            return int(steps)
        return max(math.ceil(steps * self.steps), 1)

    def is_due(self, strategy: str, steps: float, step: int) -> bool:
        if strategy == "epoch":
            return self.epoch(step).is_integer()
        return strategy == "steps" and step % self.interval(steps) == 0

    def times_due(self, strategy: str, steps: float) -> int:
        """Count the last step too, whether or not it is due."""
        by_steps = math.ceil(self.steps / self.interval(steps)) - self.start // self.interval(steps)
        return {"steps": by_steps, "epoch": len(self.firsts) - 1, "no": 0}[strategy]


def _one_epoch(dataset: Dataset, seed: int) -> np.ndarray:
    """Return an epoch's example numbers. FILE::2.5 is there twice, and a random half of it a third time."""
    parts = [np.zeros(0, np.int64)]
    for index, source in enumerate(dataset.sources):
        first, stop = dataset.firsts[index : index + 2]
        count = stop - first
        if count:
            wanted = max(round(source.repeat * count), 1)
            times, remainder = divmod(wanted, count)
            generator = np.random.default_rng([seed, 2])
            lucky = generator.choice(count, remainder, replace=False)
            parts.append(np.tile(np.arange(first, stop), times))
            parts.append(first + np.sort(lucky))
    return np.concatenate(parts)


# Micro-batches


def input_ids(sequence: Sequence, options: Options) -> np.ndarray:
    """Return the tokens before the last target. Later ones predict nothing, so they are fed only for their states."""
    if options.output_hidden_states:
        return sequence.ids[: options.max_seq_length]  # the extra token of a block of text is the next block's
    is_target = sequence.weights != 0
    after_the_last = np.argmax(is_target[::-1])
    return sequence.ids[: len(sequence.ids) - 1 - after_the_last]


def forest_of(examples: list[Example], options: Options, pad_id: int = 0) -> masks.Forest:
    whole = [sequence for example in examples for sequence in example.sequences]
    sequences = [input_ids(sequence, options) for sequence in whole]
    padded_to = 0 if options.packing else max(map(len, sequences))
    multiple = masks.row_multiple(options.attention)
    forest = masks.lay_out(sequences, options.share_prefixes, pad_id, padded_to, multiple)
    return replace(forest, lengths=[len(sequence.ids) for sequence in whole])


def row_length(examples: list[Example], options: Options) -> int:
    """Count the row's tokens, without the pads that a back end adds at the end."""
    forest = forest_of(examples, replace(options, attention="portable"))
    return len(forest.tokens)


class Bin(NamedTuple):
    cost: int  # in tokens
    examples: list[Example]


def deal(examples: list[Example], rank_count: int, options: Options) -> list[list[Example]]:
    """Make micro-batches of about equal cost, as many for each rank. Examples that start alike stay together."""
    limit = options.micro_batch_tokens or sys.maxsize
    examples = sorted(examples, key=lambda example: example.sequences[0].ids.tobytes())
    sizes = _sizes(examples, options)
    savings = _savings(examples, options)

    # A round is one micro-batch on each rank. Start with the fewest that could do, and add more until all fit.
    total = np.minimum(sizes - savings, limit).sum()
    rounds = math.ceil(total / (limit * rank_count))
    while True:
        count = rounds * rank_count
        bins = spread(_clumps(examples, sizes, savings, count), count)
        if all(cost <= limit or len(held) == 1 for cost, held in bins):
            break
        rounds += 1 + rounds // 16  # a huge step gets there in few tries

    groups = [held for _, held in bins if held]
    while len(groups) % rank_count:
        groups.append([FILLER])
    return groups


def _sizes(examples: list[Example], options: Options) -> np.ndarray:
    """Count the tokens that each example takes by itself."""
    if options.packing:
        return np.array([row_length([example], options) for example in examples])
    widest = max(len(sequence.ids) for example in examples for sequence in example.sequences)
    return np.array([widest * len(example.sequences) for example in examples])


def _savings(examples: list[Example], options: Options) -> np.ndarray:
    """Return how much less each example costs in a micro-batch that has the one before it."""
    savings = np.zeros(len(examples), np.int64)
    if options.share_prefixes and options.packing:
        starts = [input_ids(example.sequences[0], options) for example in examples]
        for index in range(1, len(examples)):
            shared = masks.shared_length(starts[index - 1], starts[index])
            savings[index] = int(shared * (1 - _COST_OF_A_SHARED_TOKEN))
    return savings


def _clumps(examples: list[Example], sizes: np.ndarray, savings: np.ndarray, count: int) -> list[Bin]:
    """Join each example to the one before it where that halves its cost, but into no more than 1/count of the step."""
    costs = sizes - savings
    middles = (np.cumsum(costs) - costs / 2) / costs.sum()  # of each example, as a share of the step
    parts = (middles * count).astype(int)

    clumps: list[Bin] = []
    for index, example in enumerate(examples):
        shares_half = 2 * savings[index] >= sizes[index]
        if shares_half and parts[index] == parts[index - 1]:
            cost, held = clumps.pop()
            clumps.append(Bin(cost + costs[index], [*held, example]))
        else:
            clumps.append(Bin(sizes[index], [example]))
    return clumps


def spread(clumps: list[Bin], count: int) -> list[Bin]:
    """The largest clump goes to the emptiest bin. Ranks wait for each other, so bins come out in order of cost."""
    # A bin's number breaks ties in the heap, the same way on every rank.
    heap = [(0, number, list[Example]()) for number in range(count)]
    for cost, clump in sorted(clumps, key=lambda clump: -clump[0]):
        load, number, held = heap[0]
        heapq.heapreplace(heap, (load + cost, number, held + clump))
    return [Bin(load, held) for load, _, held in sorted(heap, reverse=True)]


def collate(examples: list[Example], options: Options, pad_id: int, device: torch.device) -> Batch:
    """Lay the examples out as one row, and list their targets beside it. A pad is never listed, whatever its id."""
    forest = forest_of(examples, options, pad_id)
    sequences = [(index, sequence) for index, example in enumerate(examples) for sequence in example.sequences]

    predictors, targets, weights = [], [], []
    for (_, sequence), path in zip(sequences, forest.paths):
        trained = np.flatnonzero(sequence.weights != 0)
        if len(trained) == 0:
            # A filler keeps one target of weight 0, so that its rank runs the head as the others do.
            trained = np.array([1])
        predictors.append(path[trained - 1])  # token i is predicted from the state at token i - 1
        targets.append(sequence.ids[trained].astype(np.int64))
        weights.append(sequence.weights[trained])

    counts = [len(listed) for listed in targets]
    sequence_of = np.repeat(np.arange(len(sequences)), counts)
    example_of = np.repeat([index for index, _ in sequences], counts)
    side_of = np.repeat([sequence.side for _, sequence in sequences], counts)

    to_device = partial(masks.to_device, device=device)
    numbers = [example.number for example in examples]
    references = [example.reference for example in examples if example.reference is not None]
    has_reference = len(references) == len(examples)
    advantages = [example.advantages for example in examples if example.advantages is not None]
    has_advantages = len(advantages) == len(examples)
    layout_of_states = None
    if options.output_hidden_states:
        from support import states

        layout_of_states = states.lay_out(forest.paths, examples, to_device)
    return Batch(
        tokens=to_device(forest.tokens),
        position=to_device(forest.position),
        attend=masks.BACK_ENDS.get(options.attention, masks.portable)(forest, device),
        predictors=to_device(np.concatenate(predictors)),
        targets=to_device(np.concatenate(targets)),
        weights=to_device(np.concatenate(weights)),
        replies=to_device(2 * example_of + side_of),
        real=to_device(np.array(numbers) != FILLER.number),
        reference=to_device(np.stack(references)) if has_reference else None,
        numbers=numbers,
        keys_seen=int((forest.position + 1).sum()),  # a token at position p sees p + 1 keys
        examples=examples,
        example_of=to_device(example_of),
        sequence_of=to_device(sequence_of),
        advantages=to_device(np.concatenate(advantages)[sequence_of]) if has_advantages else None,
        layout_of_states=layout_of_states,
    )


def my_batches(examples: list[Example], options: Options, pad_id: int, device: torch.device) -> list[Batch]:
    """Return this rank's micro-batches. Every rank deals the whole step alike, so none has to tell another."""
    groups = deal(examples or [FILLER], ranks.size(), options)
    return [collate(group, options, pad_id, device) for group in groups[ranks.rank() :: ranks.size()]]


def feed(
    dataset: Dataset,
    steps: Iterable[Iterable[int]],
    options: Options,
    pad_id: int,
    device: torch.device,
) -> Generator[Step, None, None]:
    """Yield this rank's micro-batches for each step. A thread builds the next step while this one runs."""

    def build(numbers: Iterable[int]) -> Step:
        examples = dataset.take(numbers)
        # A new thread starts on GPU 0. Any other kind of device is left alone by -1.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            batches = my_batches(examples, options, pad_id, device)
        return Step(batches, dataset.totals(examples))

    with ThreadPoolExecutor(1) as thread:
        pending: deque[Future[Step]] = deque()
        for numbers in steps:
            pending.append(thread.submit(build, numbers))
            if len(pending) > 1:
                yield pending.popleft().result()
        if pending:
            yield pending.popleft().result()


# Preparing a run's data


class Work(NamedTuple):
    """What some steps come to, if each were one row."""

    examples: int
    tokens: int
    unshared_tokens: int  # with no prefix shared
    targets: int
    keys_seen: int


def first_work(dataset: Dataset, plan: Plan, options: Options) -> Work:
    """Measure the start of the first few steps, which stands for the whole run in estimates."""
    shared = replace(options, attention="portable")
    unshared = replace(shared, share_prefixes=False)
    total = np.zeros(len(Work._fields), np.int64)
    for step in range(plan.firsts[0], plan.steps)[:4]:
        examples = dataset.take(plan.numbers(step)[:256])
        if not dataset.has_replies:
            examples = list(map(extra("extras.methods.grpo", "Rollouts").with_stand_in_reply, examples))
        batch = collate(examples, shared, 0, torch.device("cpu"))
        total += Work(
            examples=len(examples),
            tokens=len(batch.tokens),
            unshared_tokens=row_length(examples, unshared),
            targets=len(batch.targets),
            keys_seen=batch.keys_seen,
        )
    return Work(*total.tolist())


class PreparedData(NamedTuple):
    options: Options  # with those that follow from the data filled in
    tok: tokenizer.Tokenizer
    dataset: Dataset
    held_out: list[Dataset]  # one for each source
    plan: Plan


def prepare(options: Options, origin: hub.Origin) -> PreparedData:
    """Read the data, plan the steps, and report on both."""
    only_evaluates = options.eval_data and options.max_steps == 0
    if not (options.data or options.dataset_name or only_evaluates):
        raise UserError("Give --data: a file, a folder, a glob or a URL. Leave out --model too, to run the demo.")
    if options.objective not in (None, *OBJECTIVES):
        raise UserError(f"--objective takes one of {', '.join(OBJECTIVES)}, not '{options.objective}'.")

    tok = tokenizer.load(origin.tokenizer, origin.config, options)
    takes = OBJECTIVES[options.objective].takes if options.objective else None
    if takes == "prompts" and options.text_split == "file":  # each line is a prompt, as in a --prompt_file
        options = replace(options, text_split="line")
    if options.system_prompt:
        options = extra("extras.sources.prompts", "--system_prompt").with_implied_style(options, tok)
    trains = options.max_steps != 0
    selection = corpus.choose_sources(options, tok, options.objective, takes, bool(options.reward), trains)
    training, evaluation = selection
    options = _with_defaults(options, {source.shape.kind for source in training + evaluation})

    dataset = Dataset(training, options)
    if len(set(ranks.gather(dataset.fingerprint))) > 1:
        raise UserError("The ranks found different data at the same paths. Give every node the same files.")
    held_out = [Dataset([source], options) for source in evaluation]
    plan = Plan(dataset, options)

    log.say(data_report.summary(selection, tok, options, options.show), is_printable=True)
    if plan.steps:
        work = first_work(dataset, plan, options)
        saved = 1 - work.tokens / work.unshared_tokens
        log.say(f"Plan: {len(plan.pool):,} examples an epoch, {plan.steps:,} steps")
        if dataset.has_replies:
            log.say(f"Prefix sharing saves {saved:.0%} of the first steps' tokens")
    if options.dump:
        ranks.on_first(lambda: extra("extras.sources.dump", "--dump").write(selection, options))
    return PreparedData(options, tok, dataset, held_out, plan)


def _with_defaults(options: Options, kinds: set[str]) -> Options:
    """Fill in the objective, the rate and the batch size. `kinds` are those of the sources' examples."""
    name = options.objective or _objective_for(kinds)
    objective = OBJECTIVES[name]
    rate = options.learning_rate
    if rate is None:
        rate = objective.lora_learning_rate if options.lora_rank else objective.learning_rate

    replies = options.num_generations if objective.takes == "prompts" else 1
    batch_size = _examples_per_step(options, replies)
    options = replace(options, objective=name, learning_rate=rate, batch_size=batch_size)
    _warn_of_idle_options(options, objective.takes)
    return options


def _warn_of_idle_options(options: Options, takes: str) -> None:
    """Name those that are set, but belong to another schedule or objective, which may have come from the data."""
    needed: dict[str, str] = {}
    if takes != "prompts":
        needed |= dict.fromkeys(sorted(options.listed_under("GRPO")), "--objective grpo")
    if takes != "labelled":
        needed |= dict.fromkeys(["desirable_weight", "undesirable_weight"], "--objective kto")
    if takes != "prompts" and not options.reward:
        needed["max_completion_length"] = "--reward"
    if options.lr_scheduler_type != "warmup_stable_decay":
        needed["decay_steps"] = "--lr_scheduler_type warmup_stable_decay"
    for name in needed:
        if options.is_set(name):
            log.warn(f"--{name} does nothing without {needed[name]}.")
    if options.output_file:
        log.warn("--output_file is generate.py's. A run writes samples.jsonl and replies.jsonl in its --output_dir.")


def _objective_for(kinds: set[str]) -> str:
    if "pairs" in kinds:
        return "dpo"
    return "kto" if "labelled" in kinds else "sft"


def _examples_per_step(options: Options, replies_to_a_prompt: int) -> int | None:
    """Return the batch size over all ranks, or None where --batch_tokens sizes the steps instead."""
    if options.batch_tokens:
        return None
    if options.batch_size:
        return options.batch_size
    if options.per_device_train_batch_size or options.gradient_accumulation_steps:
        per_device = options.per_device_train_batch_size or 8  # Trainer's default
        accumulation = options.gradient_accumulation_steps or 1
        replies = per_device * accumulation * ranks.size()
        if replies % replies_to_a_prompt:
            problem = f"A step would have {replies} replies, which is no multiple of --num_generations"
            raise UserError(f"{problem} ({replies_to_a_prompt}). Change either, or count prompts with --batch_size.")
        return replies // replies_to_a_prompt
    return 32


def main() -> None:
    options = command_line.parse(sys.argv[1:])
    origin = hub.locate(options, weights=options.download and not options.from_scratch)
    if options.data or options.dataset_name or not options.download:
        prepare(hub.options_for(options, origin), origin)
    if options.download:
        log.say(f"The model is in {origin.folder}. With no network, set HF_HUB_OFFLINE=1.")


if __name__ == "__main__":
    ranks.launch(main)
