"""Prompts to replies, many at once: for samples, scores, episodes and generate.py. This is continuous batching.

Each reply that is under way has one of the slots of slots.py. Now and then the host looks at them, moves the unfinished
replies to the front, and gives the free slots to waiting ones. A finished reply that has an *owner* stays in its slot
for as long as there is room, so that the owner's next prompt can go on from its KV cache.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch

import masks
import model_utils
from extras.sampling import fast_steps, next_token, sampling_copy
from extras.sampling.next_token import Rule
from extras.sampling.slots import (
    Slots,
    Start,
    bytes_of_a_slot,
    decode,
    empty_slots,
    has_usual_frequencies,
    prefill,
    scalings_by_length,
)
from model import Decoder
from run import Run
from support import UserError, budget, hardware, process, ranks
from support.models import model_files
from support.options import Options

_PROMPT_TOKENS = 4096  # in one pass, unless a single prompt is longer
_SHARE_OF_FREE_MEMORY = 0.7  # for the slots. The rest is for the passes
_LONG_PREFIX = 128  # tokens
_FEWEST_SLOTS = 8  # in a step on a GPU, where fewer would be no faster


def never(ids: list[int]) -> bool:
    return False


class Request(NamedTuple):
    """A request is for one reply. Those with the same prompt should be neighbours."""

    prompt: list[int]
    noise: int  # from `next_token.noise_key`. Nothing else is random, so a reply does not depend on its batch
    limit: int  # the most tokens
    is_complete: Callable[[list[int]], bool] = never  # it may end the reply after any token
    owner: object = None  # such as an episode, which may ask again


@dataclass(eq=False)
class Reply:
    request: Request
    ids: list[int] = field(default_factory=list)  # with the token that stopped it
    stopped: bool = False  # else it was cut off at its limit
    entropy: float = 0.0  # summed over its tokens; 0 if it is greedy
    cached: int = 0  # while it waits: how many of its prompt's tokens are in the slot that is kept for it

    @property
    def is_finished(self) -> bool:
        return self.stopped or len(self.ids) >= self.request.limit


class Pace(NamedTuple):
    most_slots: int  # more would be no faster
    tokens_per_look: int
    length_step: int  # a step reads a multiple of it from each slot
    has_few_shapes: bool  # a step takes a power of two of slots, some of them idle


# On a GPU, looking makes the host wait, and each new shape must be recorded. On a CPU neither costs anything.
ON_A_GPU = Pace(most_slots=256, tokens_per_look=16, length_step=128, has_few_shapes=True)
ON_A_CPU = Pace(most_slots=64, tokens_per_look=1, length_step=8, has_few_shapes=False)


def pace_on(device: torch.device) -> Pace:
    return ON_A_CPU if device.type == "cpu" else ON_A_GPU


@dataclass
class Workspace:
    """What one round of sampling leaves for the next. A CUDA graph holds the addresses of the weights and the slots
    that it was recorded on, so it can be replayed for only as long as those are kept."""

    copy: Decoder | None = None
    slots: Slots | None = None
    steps: dict[Any, Callable[[], None]] = field(default_factory=dict)  # by their shapes and settings
    pool: Any = None  # of the graphs' temporaries


class _Held(NamedTuple):
    """What is in a slot."""

    reply: Reply
    cache: np.ndarray | None = None  # unless it is running: the tokens that have their keys and values there

    @property
    def length(self) -> int:
        return len(self.reply.request.prompt) + len(self.reply.ids) if self.cache is None else len(self.cache)


class Scheduler:
    """The slots, the replies that are in them, and those that wait. Requests may be added between any two passes."""

    def __init__(
        self,
        model: Decoder,
        rule: Rule,
        compile: bool = False,
        pace: Pace | None = None,
        workspace: Workspace | None = None,  # of an earlier round with this model
        expected: int = 1,  # replies at a time
    ) -> None:
        self.model = model
        self.rule = rule
        self.device = next(model.parameters()).device
        self.is_sharded = hasattr(model, "reshard")  # every pass gathers the model, so the ranks agree on each one
        self.pace = pace or pace_on(self.device)
        if self.is_sharded:
            self.pace = self.pace._replace(tokens_per_look=1, has_few_shapes=False)
        self.compile = compile and not self.is_sharded
        self.workspace = workspace or Workspace()
        self.stops = torch.tensor(rule.stops, dtype=torch.int64, device=self.device)
        self.rope_limits = [scaling.limit for scaling in scalings_by_length(model.config) if scaling.outdates_cache]

        self.expected = expected
        self.longest = 2  # of the requests so far, if each reply runs to its limit
        self.wanted = (0, 0)  # the count and the length that the slots were made for. Memory may have cut the count
        self.slots = empty_slots(model, 0, 0, torch.device("meta"))
        self.held: list[_Held | None] = []  # for each slot
        self.waiting: deque[Reply] = deque()

    def add(self, request: Request) -> Reply:
        """Return the reply, which later passes fill in. One that has a cache goes first, so nothing evicts that."""
        reply = Reply(_within_the_model(request, self.model))
        self.longest = max(self.longest, len(request.prompt) + reply.request.limit)
        if request.owner:
            self._claim_a_cache(reply)
        if reply.cached:
            self.waiting.appendleft(reply)
        else:
            self.waiting.append(reply)
        return reply

    def forget(self, owner: object) -> None:
        """Free an owner's slots, and drop the replies that it still waits for."""
        self.waiting = deque(reply for reply in self.waiting if reply.request.owner is not owner)
        self.held = [None if held and held.reply.request.owner is owner else held for held in self.held]

    def has_work(self) -> bool:
        return bool(self.waiting or self._running())

    def advance(self) -> list[Reply]:
        """Prefill some prompts, or else decode until the next look. Return the replies that have finished."""
        self._make_room()
        count = len(self._running())
        self._gather(list(self._running()), first=0)
        self.slots.is_idle[count:] = True
        self.slots.position[count:] = 0  # a later step may read less of the slots than these had filled

        admitted = self._admit(free=len(self.held) - count)
        if admitted:
            self._start(admitted, first=count)
        else:  # with a sharded model, a rank that has no work decodes an idle slot
            self._decode()
        return self._look()

    # The slots

    def _running(self) -> dict[int, Reply]:
        return {slot: held.reply for slot, held in enumerate(self.held) if held and held.cache is None}

    def _claim_a_cache(self, reply: Reply) -> None:
        """Of the slots of the owner's finished replies, take the one that has most of this prompt."""
        prompt = np.array(reply.request.prompt)
        usable = {}
        for slot, held in enumerate(self.held):
            is_the_owners = held and held.reply.request.owner is reply.request.owner and held.reply.is_finished
            if held and is_the_owners and held.cache is not None:
                usable[slot] = self._usable_part(held.cache, prompt)
        if usable:
            slot = max(usable, key=lambda slot: usable[slot])
            reply.cached = usable[slot]
            self.held[slot] = _Held(reply, prompt[: reply.cached]) if reply.cached else None

    def _usable_part(self, cache: np.ndarray, prompt: np.ndarray) -> int:
        common = masks.shared_length(cache, prompt[:-1])  # the last token is fed in any case, for its logits
        cannot_go_back = any(self.slots.states) and common < len(cache)  # a delta net has only its latest state
        if cannot_go_back or not has_usual_frequencies(self.model, max(len(cache), len(prompt))):
            return 0
        return common

    def _make_room(self) -> None:
        """Make the slots, or larger ones if the requests have outgrown them."""
        old_count, old_length = self.wanted
        count = min(max(self.expected, len(self._running()) + len(self.waiting), old_count, 1), self.pace.most_slots)
        length = _slot_length(self.longest, self.pace)
        if count == old_count and length <= old_length:
            return
        if 0 < old_length < length:  # the next prompts will be longer still
            length = _slot_length(self.longest * 3 // 2, self.pace)
        self.wanted = count, max(length, old_length)

        old_slots = self.slots
        self.slots = self._slots_for(*self.wanted)
        count = min(count, len(self.slots.tokens))
        if count < len(self.held):  # memory is short, so all replies go on as longer prompts
            self.waiting += self._running().values()
            self.held = []
            for reply in self.waiting:
                reply.cached = 0
        kept = len(self.held)
        if kept and self.slots is not old_slots:
            self.slots.part(0, kept, old_length).copy_from(old_slots.part(0, kept, old_length))
        self.held += [None] * (count - kept)

    def _slots_for(self, count: int, length: int) -> Slots:
        """Reuse the workspace's slots if they are enough. Else make new ones, enough for the earlier rounds too."""
        workspace = self.workspace
        old_count, old_length = workspace.slots.tokens.shape if workspace.slots else (0, 0)
        if workspace.slots and count <= old_count and length <= old_length:
            return workspace.slots

        workspace.slots = None
        workspace.steps = {}
        workspace.pool = None
        if old_count:  # larger slots do not fit in the holes that these leave in the heap
            process.return_freed_memory()
        room = _SHARE_OF_FREE_MEMORY * budget.free_bytes(self.device)
        if max(count, old_count) * bytes_of_a_slot(self.model, max(length, old_length)) <= room:
            count = max(count, old_count)
            length = max(length, old_length)
        count = max(min(count, int(room / bytes_of_a_slot(self.model, length))), 1)
        workspace.slots = empty_slots(self.model, count, length, self.device)
        return workspace.slots

    def _gather(self, chosen: list[int], first: int) -> None:
        """Make the chosen slots a row that starts at `first`. Those outside it swap with the others inside it."""
        row = range(first, first + len(chosen))
        holes = [slot for slot in row if slot not in chosen]
        movers = [slot for slot in chosen if slot not in row]
        swaps = [*zip(holes, movers), *zip(movers, holes)]
        moved = {to: self.held[source] for to, source in swaps}
        copies = [(to, source) for to, source in swaps if moved[to]]
        if copies:
            length = max(held.length for held in moved.values() if held)
            to, source = masks.to_device(np.array(copies).T, self.device)
            for tensor in self.slots.part(0, len(self.held), length).tensors():
                tensor.index_copy_(0, to, tensor.index_select(0, source))
        self.held = [moved.get(slot, held) for slot, held in enumerate(self.held)]

    # Prefill

    def _admit(self, free: int) -> list[Reply]:
        """Prompts take a pass of their own, so they wait until a quarter of the slots are free."""
        if 4 * free < len(self.held):
            return []

        admitted: list[Reply] = []
        tokens = 0
        while self.waiting:
            first = self.waiting[0]
            group = [first] if first.cached else self._next_group()
            tokens += len(first.request.prompt) + len(first.ids) - first.cached
            fits = not admitted or (tokens <= _PROMPT_TOKENS and bool(first.cached) == bool(admitted[0].cached))
            if len(admitted) + len(group) > free or not fits:
                break
            admitted += [self.waiting.popleft() for _ in group]
        return admitted

    def _next_group(self) -> list[Reply]:
        """Return the first waiting replies that have the same prompt. They start together."""
        prompt = self.waiting[0].request.prompt
        return list(takewhile(lambda reply: reply.request.prompt == prompt, islice(self.waiting, len(self.held))))

    def _start(self, admitted: list[Reply], first: int) -> None:
        row = slice(first, first + len(admitted))
        if admitted[0].cached:
            self._gather([slot for slot, held in enumerate(self.held) if held and held.reply in admitted], first)
            admitted = [held.reply for held in self.held[row] if held]
        else:
            empty_ones_first = sorted(range(first, len(self.held)), key=lambda slot: bool(self.held[slot]))
            taken = empty_ones_first[: len(admitted)]
            self.held = [None if slot in taken else held for slot, held in enumerate(self.held)]
            self._gather(taken, first)
        self.held[row] = map(_Held, admitted)

        slots = self.slots.part(row.start, row.stop, self.slots.tokens.shape[1])
        prefill(self.model, slots, list(map(self._next_stage, admitted)), self.rule, self.stops)
        for reply in admitted:
            reply.cached = 0

    def _next_stage(self, reply: Reply) -> Start:
        """LongRoPE's limit outdates a reply's KV cache. So the reply pauses there, and goes on as a longer prompt."""
        prompt = reply.request.prompt + reply.ids
        pauses = [last + 1 - len(prompt) for last in self.rope_limits if len(prompt) <= last]
        return Start(prompt, reply.cached, reply.request.noise, min([reply.request.limit - len(reply.ids), *pauses]))

    # Decoding

    def _decode(self) -> None:
        """Decode until the next look. Attention reads only as much of the KV cache as can be filled by then."""
        running = self._running()
        tokens = 1
        length = 2
        for reply in running.values():
            made = len(reply.ids)
            more = min(self.pace.tokens_per_look, reply.request.limit - made)
            tokens = max(tokens, more)
            length = max(length, len(reply.request.prompt) + made + more)

        count = max(len(running), 1)
        if self.pace.has_few_shapes:
            power_of_two = 1 << (count - 1).bit_length()
            count = min(max(power_of_two, _FEWEST_SLOTS), len(self.held))
        step = self._step_for(count, length + -length % self.pace.length_step)

        # A slot that is idle in these steps loses its first key and value, which its owner may need again.
        may_idle = tokens > 1 or count > len(running)
        has_owners = any(held.reply.request.owner for held in self.held[:count] if held)
        firsts = [tensor[:count, :, 0] for tensor in self.slots.keys + self.slots.values if may_idle and has_owners]
        saved = [tensor.clone() for tensor in firsts]
        if not may_idle and (shared := self._shared_prefix(list(running.values()), length)):
            step = partial(step, shared=shared)
        for _ in range(tokens):
            step()
        for tensor, values in zip(firsts, saved):
            tensor.copy_(values)

    def _shared_prefix(self, replies: list[Reply], length: int) -> int:
        """Count the first tokens that all have in common, if it pays to read their keys only once."""
        if len(replies) < 2 or self.compile or not fast_steps.can_share_keys(self.device):
            return 0
        prompts = [reply.request.prompt for reply in replies]
        shared = masks.shared_length(np.array(min(prompts)), np.array(max(prompts)))
        return shared if shared >= _LONG_PREFIX and has_usual_frequencies(self.model, length) else 0

    def _step_for(self, count: int, length: int) -> Callable[..., None]:
        workspace = self.workspace
        key = count, length, self.rule, self.compile
        if key in workspace.steps:
            return workspace.steps[key]

        slots = self.slots.part(0, count, length)
        if self.compile:
            hardware.mark_varying([slots.tokens, slots.entropy], dimension=1)
            hardware.mark_varying(slots.keys + slots.values, dimension=2)
        function = _compiled_decode() if self.compile else decode
        step: Callable[..., None] = partial(function, self.model, slots, self.rule, self.stops)
        if self._can_record():
            workspace.pool = workspace.pool or torch.cuda.graph_pool_handle()
            step = workspace.steps[key] = fast_steps.replayed(step, workspace.pool)
        return step

    def _can_record(self) -> bool:
        if self.device.type != "cuda" or not self.pace.has_few_shapes:
            return False
        return not self.model.config.sparse or fast_steps.groups_without_waiting(self.device, self.model.dtype)

    def _look(self) -> list[Reply]:
        """Read the new tokens. It is the only place where the host waits for the device."""
        running = self._running()
        count = len(running)
        tokens = self.slots.tokens[:count].cpu().numpy()
        positions = self.slots.position[:count].tolist()
        entropies = self.slots.entropy[:count].cpu().numpy()
        is_idle = self.slots.is_idle[:count].tolist()
        for slot, reply in running.items():
            request = reply.request
            for place in range(len(request.prompt) + len(reply.ids), positions[slot] + 1):
                reply.ids.append(int(tokens[slot, place]))
                reply.entropy += float(entropies[slot, place])
                reply.stopped = reply.ids[-1] in self.rule.stops or request.is_complete(reply.ids)
                if reply.stopped:
                    break

            if reply.is_finished:
                self.held[slot] = _Held(reply, tokens[slot, : positions[slot]].copy()) if request.owner else None
            elif is_idle[slot]:  # it has paused
                self.held[slot] = None
                self.waiting.append(reply)
        return [reply for reply in running.values() if reply.is_finished]


@cache
def _compiled_decode() -> Callable[..., None]:
    return hardware.compiled(decode)


def _within_the_model(request: Request, model: Decoder) -> Request:
    config = model.config
    if max(request.prompt) >= config.vocab:
        raise UserError("The prompt has a token that the tokenizer knows, but that the model has no row for.")
    if "positions" not in config.names:
        return request
    # A table of positions has an end. The last token is never fed in, so it needs none.
    return request._replace(limit=min(request.limit, config.positions + 1 - len(request.prompt)))


def _slot_length(longest: int, pace: Pace) -> int:
    """One position is spare, so that the compiler never sees a step read them all."""
    return longest + -longest % pace.length_step + 1


def bytes_to_keep(model: Decoder, replies: int, longest: int, device: torch.device) -> int:
    """Estimate what a workspace holds after a round of so many replies. Only a GPU gains from keeping one."""
    if device.type != "cuda":
        return 0
    slots = min(replies, ON_A_GPU.most_slots) * bytes_of_a_slot(model, _slot_length(longest, ON_A_GPU))
    return slots + sampling_copy.bytes_of(model, 1, device)


# The ways in


def sample(
    model: Decoder,
    requests: list[Request],
    rule: Rule,
    compile: bool = False,
    pace: Pace | None = None,
    workspace: Workspace | None = None,
) -> Iterator[list[Reply]]:
    """Yield the replies so far, after each look. If the model is sharded, every rank must call it."""
    scheduler = Scheduler(model, rule, compile, pace, workspace)
    with model_utils.evaluating(model, scheduler.device, many_passes=True):
        yield from _looks(scheduler, requests)


def _looks(scheduler: Scheduler, requests: list[Request]) -> Iterator[list[Reply]]:
    replies = list(map(scheduler.add, requests))
    while any(ranks.gather(scheduler.has_work())) if scheduler.is_sharded else scheduler.has_work():
        scheduler.advance()
        yield replies


def finished(looks: Iterator[list[Reply]]) -> list[Reply]:
    last = deque(looks, maxlen=1)
    return last[0] if last else []


def replies_from(run: Run, requests: list[Request], options: Options) -> list[Reply]:
    """Sample this rank's own requests from a model that is being trained. Every rank must call it."""
    with serving(run, options) as scheduler:
        return finished(_looks(scheduler, requests))


@contextmanager
def serving(run: Run, options: Options, compile: bool = False, expected: int = 1) -> Iterator[Scheduler]:
    """Give this rank a scheduler for a model that is being trained. Every rank must call it."""
    tok = run.blueprint.tokenizer
    rule = next_token.rule_for(options, model_files.stop_ids(run.blueprint.origin, tok), tok.size)
    workspace = run.workspace = run.workspace or Workspace()
    if workspace.copy:
        ranks.meet()
        sampling_copy.refresh(workspace.copy, run.model)
    else:
        workspace.copy = sampling_copy.of(run.model, run.bare_model, run.options, run.device)
    model = workspace.copy or run.model

    # Blocks that were compiled for training would be compiled again. On a CPU, packing gains more than compiling.
    compile = compile and model is not run.model and run.device.type == "cuda"
    has_compiled_blocks = run.options.compile and model is run.model
    stance = torch.compiler.set_stance("force_eager") if has_compiled_blocks else nullcontext()
    with stance, model_utils.evaluating(model, run.device, many_passes=True):
        scheduler = Scheduler(model, rule, compile, workspace=workspace, expected=expected)
        yield scheduler
    vars(scheduler).clear()  # its users may be in reference cycles, and training needs the memory now

    if not all(ranks.gather(_is_worth_keeping(workspace, run))):
        run.workspace = None


def _is_worth_keeping(workspace: Workspace, run: Run) -> bool:
    if run.device.type != "cuda" or not workspace.copy or not workspace.slots:
        return False
    count, length = workspace.slots.tokens.shape
    copy = sampling_copy.bytes_of(run.model, run.options.shard_size or 1, run.device)
    return copy + count * bytes_of_a_slot(run.model, length) <= run.spare_bytes
