"""The sampler's work on the device: prefill and decoding, in *slots* that each hold a sequence and its KV cache.

A prompt is prefilled once, and copied to the slots of all its replies. A decoding step then adds a token to every
slot. It changes the slots in place and asks nothing of the host, so a GPU can replay it.

Shapes: B slots, L their length, H heads, K key/value heads, S head size, V vocabulary.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import masks
from extras.sampling import fast_steps, next_token
from extras.sampling.next_token import Rule
from model import Decoder, Table
from support.models.families import Config, Layer

_COPIES_OF_LOGITS = 8  # that choosing a token may hold, in fp32


class Slots(NamedTuple):
    tokens: Tensor  # (B, L) the prompt, and the reply so far
    position: Tensor  # (B,) of the newest token, which has no keys yet
    last: Tensor  # (B,) the position at which the reply is cut off
    noise: Tensor  # (B,)
    entropy: Tensor  # (B, L) of the distribution that each of the reply's tokens was drawn from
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
            entropy=self.entropy[:, :length],
            keys=[tensor[:, :, :length] for tensor in self.keys],
            values=[tensor[:, :, :length] for tensor in self.values],
        )
        return shorter.each(lambda tensor: tensor[start:stop].detach())

    def copy_from(self, other: "Slots") -> None:
        for own, theirs in zip(self.tensors(), other.tensors()):
            own.copy_(theirs)

    def tensors(self) -> list[Tensor]:
        *plain, keys, values, states = self
        return [*plain, *keys, *values, *(tensor for state in states for tensor in state)]


def empty_slots(model: Decoder, count: int, length: int, device: torch.device) -> Slots:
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
        entropy=zeros(count, length),
        is_idle=torch.ones(count, dtype=torch.bool, device=device),
        keys=[zeros(shape, dtype=model.dtype) for shape in shapes],
        values=[zeros(shape, dtype=model.dtype) for shape in shapes],
        states=[[zeros(count, *shape) for shape in own] for own in state_shapes],
    )


def bytes_of_a_slot(model: Decoder, length: int) -> int:
    one = empty_slots(model, 1, length, torch.device("meta"))
    kept = [*one.keys, *one.values, *(tensor for state in one.states for tensor in state)]
    return sum(tensor.nbytes for tensor in kept) + _COPIES_OF_LOGITS * 4 * model.config.vocab


# Decoding


def decode(model: Decoder, slots: Slots, rule: Rule, stops: Tensor, shared: int = 0) -> None:
    """Add one token to each slot that is not idle. `stops` are the rule's, on the device.

    An idle slot goes through the model too, at position 0. That overwrites its first key and value, and nothing else.
    If none is idle, `shared` may count the first tokens that all of them have in common.
    """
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
        mask = mask_for[layer.window]
        if shared and not (layer.window or layer.softcap or layer.has_sinks):
            mixed = fast_steps.attend_past_a_shared_prefix(grouped, keys, values, mask, shared, layer.scale)
        else:
            mixed = masks.attention(grouped, keys, values, mask, layer)
        return mixed.flatten(1, 2)

    states = [[*state, slots.is_idle] for state in slots.states]
    logits = model(slots.tokens[rows, position], position, rows, masks.Layout(attend, None, states), _logits)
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

    # An idle slot writes its newest token again.
    place = slots.position[:, None]
    for kept, new in ((slots.tokens, chosen), (slots.entropy, entropy)):
        kept.scatter_(1, place, torch.where(is_live[:, None], new[:, None], kept.gather(1, place)))

    has_stopped = (chosen[:, None] == stops).any(1)
    slots.is_idle.logical_or_(has_stopped | (slots.position >= slots.last))


# Prefill


class Start(NamedTuple):
    """What a slot is to be filled with."""

    prompt: list[int]
    cached: int  # how many of the prompt's first tokens are in the slot already, with their keys and values
    noise: int
    limit: int


def scalings_by_length(config: Config) -> set[Any]:
    """LongRoPE and dynamic NTK give a sequence other frequencies once it is longer than their `limit`."""
    return {layer.rope.beyond for layer in config.layers if layer.rope and layer.rope.beyond}


def has_usual_frequencies(model: Decoder, length: int) -> bool:
    return all(length <= scaling.limit for scaling in scalings_by_length(model.config))


def prefill(model: Decoder, slots: Slots, starts: list[Start], rule: Rule, stops: Tensor) -> None:
    """Run the uncached tokens as one forest, and choose each slot's next token. All slots have a cache, or none."""
    device = slots.tokens.device
    to_device = partial(masks.to_device, device=device)
    cached = np.array([start.cached for start in starts])
    lengths = np.array([len(start.prompt) for start in starts])
    can_share = not cached.any() and has_usual_frequencies(model, int(lengths.max()))

    prompts = list(dict.fromkeys((tuple(start.prompt), start.cached) for start in starts))
    prompt_of = [prompts.index((tuple(start.prompt), start.cached)) for start in starts]
    forest = masks.lay_out([np.array(prompt[skipped:]) for prompt, skipped in prompts], can_share)
    for path, (_, skipped) in zip(forest.paths, prompts):
        forest.position[path] += skipped
    paths = [forest.paths[index] for index in prompt_of]

    # For each new token of each slot: where it is in the forest, and where it goes.
    source = to_device(np.concatenate(paths))
    slot = to_device(np.repeat(np.arange(len(starts)), lengths - cached))
    tokens = to_device(forest.tokens)
    position = to_device(forest.position)
    place = position[source]

    limits = np.array([start.limit for start in starts])
    slots.tokens[slot, place] = tokens[source]
    slots.position.copy_(to_device(lengths - 1))
    slots.last.copy_(to_device(lengths - 1 + limits))
    slots.noise.copy_(to_device(np.array([start.noise for start in starts])))
    slots.is_idle.zero_()

    if cached.any():
        slot_of = [prompt_of.index(index) for index in range(len(prompts))]
        to_earlier_tokens = _attend_to_slots(slots, forest, slot_of, position, model.dtype)
    else:
        to_earlier_tokens = masks.portable(forest, device)
        for state in slots.states:
            for tensor in state:
                tensor.zero_()

    def attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        slots.keys[layer.index][slot, :, place] = k[source]
        slots.values[layer.index][slot, :, place] = v[source]
        return to_earlier_tokens(q, k, v, layer)

    ends = to_device(np.array([path[-1] for path in forest.paths]))
    layout = masks.Layout(attend, replace(forest, paths=paths, lengths=lengths.tolist()), slots.states)
    logits = model(tokens, position, ends, layout, _logits)
    _append(slots, logits[to_device(np.array(prompt_of))], rule, stops)


def _attend_to_slots(
    slots: Slots, forest: masks.Forest, slot_of: list[int], position: Tensor, dtype: torch.dtype
) -> masks.Attend:
    """Let the tokens of each of the forest's sequences attend to its slot, which has their own keys by then."""

    @cache
    def mask_for(start: int, stop: int, window: int) -> Tensor:
        return mask_up_to(position[start:stop], int(forest.position[stop - 1]) + 1, window, dtype)[:, 0, 0]

    def attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        outputs = []
        for path, slot in sorted(zip(forest.paths, slot_of), key=lambda pair: pair[0][0]):
            start, stop = int(path[0]), int(path[-1]) + 1
            mask = mask_for(start, stop, layer.window)
            keys = slots.keys[layer.index][slot : slot + 1, :, : mask.shape[1]]
            values = slots.values[layer.index][slot : slot + 1, :, : mask.shape[1]]
            mixed = masks.attention(masks.heads_first(q[start:stop]), keys, values, mask, layer)
            outputs.append(masks.tokens_first(mixed))
        return torch.cat(outputs)

    return attend
