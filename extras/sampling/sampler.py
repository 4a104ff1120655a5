"""Prompts to replies, many at once: for samples, scores, rollouts and generate.py.

Each reply that is under way has a *slot*, which holds its tokens and their KV cache. A prompt is prefilled once, and
copied to the slots of all its replies. A decoding step then adds a token to every slot. It changes the slots in place
and asks nothing of the host, so a GPU can replay it. Now and then the host looks at the slots, moves the unfinished
replies to the front, and gives the free slots to waiting ones.

Shapes: B slots, L their length, H heads, K key/value heads, S head size, V vocabulary.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import masks
import model_utils
from extras.sampling import fast_steps, next_token, sampling_copy
from extras.sampling.next_token import Rule
from model import Decoder, Table
from run import Run
from support import UserError, budget, hardware, ranks
from support.models import model_files
from support.models.families import Layer
from support.options import Options

_PROMPT_TOKENS = 4096  # in one pass, unless a single prompt is longer
_SHARE_OF_FREE_MEMORY = 0.7  # for the slots. The rest is for the passes
_FEWEST_SLOTS = 8  # in a step on a GPU, where fewer would be no faster
_COPIES_OF_LOGITS = 8  # that choosing a token may hold, in fp32


class Request(NamedTuple):
    """A request is for one reply. Those with the same prompt should be neighbours."""

    prompt: list[int]
    noise: int  # from `next_token.noise_key`. Nothing else is random, so a reply does not depend on its batch
    limit: int  # the most tokens


@dataclass
class Reply:
    ids: list[int] = field(default_factory=list)  # with the token that stopped it
    stopped: bool = False  # else it was cut off at its limit
    entropy: float = 0.0  # summed over its tokens; 0 if it is greedy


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


class Slots(NamedTuple):
    tokens: Tensor  # (B, L) the prompt, and the reply so far
    position: Tensor  # (B,) of the newest token, which has no keys yet
    last: Tensor  # (B,) the position at which the reply is cut off
    noise: Tensor  # (B,)
    entropy: Tensor  # (B,)
    is_idle: Tensor  # (B,) finished, or empty
    keys: list[Tensor]  # for each layer, (B, K, L, S)
    values: list[Tensor]
    states: list[list[Tensor]]  # for each layer, what else it keeps of a sequence: (B, ...)

    def each(self, change: Callable[[Tensor], Tensor]) -> "Slots":
        def of_all(tensors: list[Tensor]) -> list[Tensor]:
            return list(map(change, tensors))

        *plain, keys, values, states = self
        return Slots._make([*map(change, plain), of_all(keys), of_all(values), list(map(of_all, states))])

    def part(self, start: int, stop: int, length: int) -> "Slots":
        """Return a view of some slots. Detached, a slice is a tensor like any other to the compiler."""
        shorter = self._replace(
            tokens=self.tokens[:, :length],
            keys=[tensor[:, :, :length] for tensor in self.keys],
            values=[tensor[:, :, :length] for tensor in self.values],
        )
        return shorter.each(lambda tensor: tensor[start:stop].detach())


@dataclass
class Workspace:
    """What one round of sampling leaves for the next. A CUDA graph holds the addresses of the weights and the slots
    that it was recorded on, so it can be replayed for only as long as those are kept."""

    copy: Decoder | None = None
    slots: Slots | None = None
    steps: dict[Any, Callable[[], None]] = field(default_factory=dict)  # by their shapes and settings
    pool: Any = None  # of the graphs' temporaries


# On the device


def decode(model: Decoder, slots: Slots, rule: Rule, stops: Tensor) -> None:
    """Add one token to each slot that is not idle. `stops` are the rule's, on the device."""
    device = slots.tokens.device
    count, length = slots.tokens.shape
    rows = torch.arange(count, device=device)
    position = slots.position.masked_fill(slots.is_idle, 0)  # a finished reply may be past the model's last position
    windows = {layer.window for layer in model.config.layers}
    mask_for = {window: mask_up_to(position, length, window, model.dtype) for window in windows}

    def attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        keys = slots.keys[layer.index]
        values = slots.values[layer.index]
        keys[rows, :, position] = k
        values[rows, :, position] = v

        # The heads that share a key head are passed as if they were its tokens, so the cache is read only once.
        grouped = q.unflatten(1, (k.shape[1], -1))  # (B, K, H / K, S)
        return masks.attention(grouped, keys, values, mask_for[layer.window], layer).flatten(1, 2)

    logits = model(slots.tokens[rows, position], position, rows, masks.Layout(attend, None, slots.states), _logits)
    _append(slots, logits, rule, stops)


def mask_up_to(position: Tensor, length: int, window: int, dtype: torch.dtype) -> Tensor:
    """Return the attention mask of each slot's newest token: (B, 1, 1, L)."""
    distance = position[:, None, None, None] - torch.arange(length, device=position.device)
    visible = distance >= 0
    if window:
        visible = visible & (distance < window)
    return torch.where(visible, 0.0, -torch.inf).to(dtype)


def _logits(head: Table, hidden: Tensor) -> Tensor:
    return head(hidden)


def _append(slots: Slots, logits: Tensor, rule: Rule, stops: Tensor) -> None:
    chosen, entropy = next_token.choose(logits, slots.tokens, slots.position, slots.noise, rule)
    is_live = ~slots.is_idle
    slots.position.add_(is_live.long())
    slots.entropy.add_(torch.where(is_live, entropy, 0.0))

    # An idle slot writes its newest token again.
    place = slots.position[:, None]
    newest = torch.where(is_live[:, None], chosen[:, None], slots.tokens.gather(1, place))
    slots.tokens.scatter_(1, place, newest)

    has_stopped = (chosen[:, None] == stops).any(1)
    slots.is_idle.logical_or_(has_stopped | (slots.position >= slots.last))


def _scalings_by_length(model: Decoder) -> set[Any]:
    """LongRoPE and dynamic NTK give a sequence other frequencies once it is longer than their `limit`."""
    return {layer.rope.beyond for layer in model.config.layers if layer.rope and layer.rope.beyond}


def _prefill(model: Decoder, slots: Slots, requests: list[Request], rule: Rule, stops: Tensor) -> None:
    """Run the requests' prompts as one forest, fill a slot for each request, and choose its first token."""
    device = slots.tokens.device
    to_device = partial(masks.to_device, device=device)
    prompts = list(dict.fromkeys(tuple(request.prompt) for request in requests))
    can_share = all(len(prompt) <= scaling.limit for scaling in _scalings_by_length(model) for prompt in prompts)
    forest = masks.lay_out([np.array(prompt) for prompt in prompts], can_share)
    prompt_of = [prompts.index(tuple(request.prompt)) for request in requests]

    # For each token of each request: where it is in the forest, and where it goes.
    lengths = np.array([len(request.prompt) for request in requests])
    source = to_device(np.concatenate([forest.paths[index] for index in prompt_of]))
    slot = to_device(np.repeat(np.arange(len(requests)), lengths))
    tokens = to_device(forest.tokens)
    position = to_device(forest.position)
    place = position[source]

    limits = np.array([request.limit for request in requests])
    slots.tokens[slot, place] = tokens[source]
    slots.position.copy_(to_device(lengths - 1))
    slots.last.copy_(to_device(lengths - 1 + limits))
    slots.noise.copy_(to_device(np.array([request.noise for request in requests])))
    slots.entropy.zero_()
    slots.is_idle.zero_()

    within_prompts = masks.portable(forest, device)

    def attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        slots.keys[layer.index][slot, :, place] = k[source]
        slots.values[layer.index][slot, :, place] = v[source]
        return within_prompts(q, k, v, layer)

    ends = to_device(np.array([path[-1] for path in forest.paths]))
    of_requests = replace(forest, paths=[forest.paths[index] for index in prompt_of])
    logits = model(tokens, position, ends, masks.Layout(attend, of_requests, slots.states), _logits)
    _append(slots, logits[to_device(np.array(prompt_of))], rule, stops)


# On the host


def sample(
    model: Decoder,
    requests: list[Request],
    rule: Rule,
    compile: bool = False,
    pace: Pace | None = None,
    workspace: Workspace | None = None,  # of an earlier round with this model
) -> Iterator[list[Reply]]:
    """Yield the replies so far, after each look. If the model is sharded, every rank must call it."""
    device = next(model.parameters()).device
    is_sharded = hasattr(model, "reshard")
    pace = pace or pace_on(device)
    if is_sharded:  # every pass gathers the model, so the ranks agree on each one
        pace = pace._replace(tokens_per_look=1, has_few_shapes=False)

    requests = [_within_the_model(request, model) for request in requests]
    scheduler = _Scheduler(model, requests, rule, pace, compile and not is_sharded, workspace or Workspace())
    with model_utils.evaluating(model, device, many_passes=True):
        while any(ranks.gather(scheduler.has_work())) if is_sharded else scheduler.has_work():
            # Each branch is one pass. A rank that has no work left decodes an idle slot.
            admitted = scheduler.admit()
            if admitted:
                scheduler.start(admitted)
            else:
                scheduler.decode()
            scheduler.look()
            yield scheduler.replies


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


class _Scheduler:
    """The slots, the requests that are in them, and those that wait. A request is known by its index."""

    def __init__(
        self, model: Decoder, requests: list[Request], rule: Rule, pace: Pace, compile: bool, workspace: Workspace
    ) -> None:
        self.model = model
        self.requests = requests
        self.rope_limits = [scaling.limit for scaling in _scalings_by_length(model) if scaling.outdates_cache]
        self.rule = rule
        self.pace = pace
        self.compile = compile
        self.workspace = workspace
        self.device = next(model.parameters()).device
        self.stops = torch.tensor(rule.stops, dtype=torch.int64, device=self.device)

        # Every reply may run to its limit.
        longest = max((len(request.prompt) + request.limit for request in requests), default=2)
        wanted = min(max(len(requests), 1), pace.most_slots)
        self.slots = self._slots_for(wanted, _slot_length(longest, pace))
        self.size = min(wanted, len(self.slots.tokens))

        self.replies = [Reply() for _ in requests]
        self.running: list[int] = []  # in the first slots
        self.waiting: deque[list[int]] = deque()  # those with one prompt start together
        for _, same in groupby(range(len(requests)), lambda index: requests[index].prompt):
            group = list(same)
            self.waiting += [group[start : start + self.size] for start in range(0, len(group), self.size)]

    def _slots_for(self, count: int, length: int) -> Slots:
        """Reuse the workspace's slots if they are enough. Else make new ones, enough for the earlier rounds too."""
        workspace = self.workspace
        old_count, old_length = workspace.slots.tokens.shape if workspace.slots else (0, 0)
        if workspace.slots and count <= old_count and length <= old_length:
            return workspace.slots

        workspace.slots = None
        workspace.steps = {}
        workspace.pool = None
        room = _SHARE_OF_FREE_MEMORY * budget.free_bytes(self.device)
        if max(count, old_count) * _bytes_of_a_slot(self.model, max(length, old_length)) <= room:
            count = max(count, old_count)
            length = max(length, old_length)
        count = max(min(count, int(room / _bytes_of_a_slot(self.model, length))), 1)
        workspace.slots = _empty_slots(self.model, count, length, self.device)
        return workspace.slots

    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def admit(self) -> list[int]:
        """Prompts take a pass of their own, so they wait until a quarter of the slots are free."""
        free = self.size - len(self.running)
        if 4 * free < self.size:
            return []

        admitted: list[int] = []
        tokens = 0
        while self.waiting and len(admitted) + len(self.waiting[0]) <= free:
            tokens += len(self._next_stage(self.waiting[0][0]).prompt)
            if admitted and tokens > _PROMPT_TOKENS:
                break
            admitted += self.waiting.popleft()
        return admitted

    def _next_stage(self, index: int) -> Request:
        """LongRoPE's limit outdates a reply's KV cache. So the reply pauses there, and goes on as a longer prompt."""
        prompt, noise, limit = self.requests[index]
        made = self.replies[index].ids
        prompt = prompt + made
        pauses = [last + 1 - len(prompt) for last in self.rope_limits if len(prompt) <= last]
        return Request(prompt, noise, min([limit - len(made), *pauses]))

    def start(self, admitted: list[int]) -> None:
        first = len(self.running)
        self.running += admitted
        requests = [self._next_stage(index) for index in admitted]
        slots = self.slots.part(first, len(self.running), self.slots.tokens.shape[1])
        _prefill(self.model, slots, requests, self.rule, self.stops)
        if self.rope_limits:
            slots.entropy.add_(torch.tensor([self.replies[index].entropy for index in admitted], device=self.device))

    def decode(self) -> None:
        """Decode until the next look. Attention reads only as much of the KV cache as can be filled by then."""
        tokens = 1
        length = 2
        for index in self.running:
            request = self.requests[index]
            made = len(self.replies[index].ids)
            more = min(self.pace.tokens_per_look, request.limit - made)
            tokens = max(tokens, more)
            length = max(length, len(request.prompt) + made + more)

        count = max(len(self.running), 1)
        if self.pace.has_few_shapes:
            power_of_two = 1 << (count - 1).bit_length()
            count = min(max(power_of_two, _FEWEST_SLOTS), self.size)
        step = self._step_for(count, length + -length % self.pace.length_step)
        for _ in range(tokens):
            step()

    def _step_for(self, count: int, length: int) -> Callable[[], None]:
        workspace = self.workspace
        key = count, length, self.rule, self.compile
        if key in workspace.steps:
            return workspace.steps[key]

        slots = self.slots.part(0, count, length)
        if self.compile:
            hardware.mark_varying([slots.tokens], dimension=1)
            hardware.mark_varying(slots.keys + slots.values, dimension=2)
        function = _compiled_decode() if self.compile else decode
        step: Callable[[], None] = partial(function, self.model, slots, self.rule, self.stops)
        if self._can_record():
            workspace.pool = workspace.pool or torch.cuda.graph_pool_handle()
            step = workspace.steps[key] = fast_steps.replayed(step, workspace.pool)
        return step

    def _can_record(self) -> bool:
        if self.device.type != "cuda" or not self.pace.has_few_shapes:
            return False
        return not self.model.config.sparse or fast_steps.groups_without_waiting(self.device, self.model.dtype)

    def look(self) -> None:
        """Read the new tokens, and compact the slots. It is the only place where the host waits for the device."""
        count = len(self.running)
        tokens = self.slots.tokens[:count].cpu().numpy()
        positions = self.slots.position[:count].tolist()
        entropies = self.slots.entropy[:count].tolist()
        is_idle = self.slots.is_idle[:count].tolist()
        for slot, index in enumerate(self.running):
            reply = self.replies[index]
            known = len(self.requests[index].prompt) + len(reply.ids)
            reply.ids += tokens[slot, known : positions[slot] + 1].tolist()
            reply.stopped = reply.ids[-1] in self.rule.stops
            reply.entropy = entropies[slot]
            if is_idle[slot] and not reply.stopped and len(reply.ids) < self.requests[index].limit:  # it has paused
                self.waiting.append([index])

        # The unfinished replies at the back fill the holes at the front.
        live = is_idle.count(False)
        holes = [slot for slot in range(live) if is_idle[slot]]
        movers = [slot for slot in range(live, count) if not is_idle[slot]]
        if holes:
            to = masks.to_device(np.array(holes), self.device)
            source = masks.to_device(np.array(movers), self.device)
            filled = self.slots.part(0, count, max(positions) + 1)
            filled.each(lambda tensor: tensor.index_copy_(0, to, tensor.index_select(0, source)))
        if live < count:
            self.slots.is_idle[live:] = True
            self.slots.position[live:] = 0  # a later step may read less of the slots than these had filled
        for hole, mover in zip(holes, movers):
            self.running[hole] = self.running[mover]
        del self.running[live:]


def _slot_length(longest: int, pace: Pace) -> int:
    """One position is spare, so that the compiler never sees a step read them all."""
    return longest + -longest % pace.length_step + 1


def _bytes_of_a_slot(model: Decoder, length: int) -> int:
    one = _empty_slots(model, 1, length, torch.device("meta"))
    kept = [*one.keys, *one.values, *(tensor for state in one.states for tensor in state)]
    return sum(tensor.nbytes for tensor in kept) + _COPIES_OF_LOGITS * 4 * model.config.vocab


def bytes_to_keep(model: Decoder, replies: int, longest: int, device: torch.device) -> int:
    """Estimate what a workspace holds after a round of so many replies. Only a GPU gains from keeping one."""
    if device.type != "cuda":
        return 0
    slots = min(replies, ON_A_GPU.most_slots) * _bytes_of_a_slot(model, _slot_length(longest, ON_A_GPU))
    return slots + sampling_copy.bytes_of(model, 1, device)


def _empty_slots(model: Decoder, count: int, length: int, device: torch.device) -> Slots:
    zeros = partial(torch.zeros, device=device)
    configs = [model.config.at(layer) for layer in model.config.layers]
    shapes = [(count, config.kv_heads, length, config.head_size) for config in configs]
    state_shapes: list[list[tuple[int, ...]]] = [
        config.delta.state_shapes if config.delta else [] for config in configs
    ]
    return Slots(
        tokens=zeros(count, length, dtype=torch.int64),
        position=zeros(count, dtype=torch.int64),
        last=zeros(count, dtype=torch.int64),
        noise=zeros(count, dtype=torch.int64),
        entropy=zeros(count),
        is_idle=torch.ones(count, dtype=torch.bool, device=device),
        keys=[zeros(shape, dtype=model.dtype) for shape in shapes],
        values=[zeros(shape, dtype=model.dtype) for shape in shapes],
        states=[[zeros(count, *shape) for shape in own] for own in state_shapes],
    )


def replies_from(run: Run, requests: list[Request], options: Options, compile: bool = False) -> list[Reply]:
    """Sample this rank's own requests from a model that is being trained. Every rank must call it."""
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
    with torch.compiler.set_stance("force_eager") if has_compiled_blocks else nullcontext():
        replies = finished(sample(model, requests, rule, compile, workspace=workspace))

    if not all(ranks.gather(_is_worth_keeping(workspace, run))):
        run.workspace = None
    return replies


def _is_worth_keeping(workspace: Workspace, run: Run) -> bool:
    if run.device.type != "cuda" or not workspace.copy or not workspace.slots:
        return False
    count, length = workspace.slots.tokens.shape
    copy = sampling_copy.bytes_of(run.model, run.options.shard_size or 1, run.device)
    return copy + count * _bytes_of_a_slot(run.model, length) <= run.spare_bytes


def finished(looks: Iterator[list[Reply]]) -> list[Reply]:
    last = deque(looks, maxlen=1)
    return last[0] if last else []
