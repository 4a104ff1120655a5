"""Sample from a model or an adapter folder. With no --prompt or --prompt_file, read prompts from the terminal.

python generate.py --model DIR --prompt TEXT [--chat] [--max_new_tokens N] [--temperature T]
"""

from support.command_line import before_torch, parse

if __name__ == "__main__":
    before_torch(__doc__)

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import masks
import model_utils
from model import Decoder
from support import (
    BadRow,
    UserError,
    hardware,
    hub,
    log,
    model_files,
    printable,
    process,
    prompt_rows,
    ranks,
    readers,
    sources,
    tokenizer,
)
from support.families import Layer
from support.options import Options, SamplingOptions, cache_folder
from support.tokenizer import Tokenizer

BATCH = 16  # prompts sampled at once


# Tokens. Shapes: B sequences, L their longest length, K key/value heads, S head size, V vocabulary.


class Cache:
    """Keys and values of a batch of sequences, each at its own length, and the attention that reads them."""

    def __init__(self, count: int, length: int) -> None:
        self.count = count
        self.length = length
        self.layers: dict[int, Tensor] = {}  # keys and values, (2, B, L, K, S)

    def attend(self, owners: Tensor, position: Tensor, prompts: masks.Attend | None) -> masks.Attend:
        """For a pass over tokens of the sequences `owners`.

        The first pass takes the prompts as one packed row, and brings its own attention. Each later one takes a token
        of each sequence.
        """

        def remember(k: Tensor, v: Tensor, layer: Layer) -> Tensor:
            if layer.index not in self.layers:
                self.layers[layer.index] = v.new_zeros(2, self.count, self.length, *k.shape[1:])
            kept = self.layers[layer.index]
            kept[:, owners, position] = torch.stack([k, v])
            return kept

        if prompts:

            def first_pass(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
                remember(k, v, layer)
                return prompts(q, k, v, layer)

            return first_pass

        seen = int(position.max()) + 1
        places = torch.arange(seen, device=position.device)
        distance = position[:, None, None, None] - places  # (B, 1, 1, seen)

        def later_pass(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
            kept = remember(k, v, layer)
            keys, values = kept[:, :, :seen].transpose(2, 3)  # (B, K, seen, S)
            reach = layer.window or seen
            visible = (distance >= 0) & (distance < reach)
            mask = torch.where(visible, 0.0, -torch.inf).to(q.dtype)
            mixed = masks.attention(q.unsqueeze(2), keys, values, mask, layer)
            return mixed.squeeze(2)

        return later_pass


def next_tokens(logits: Tensor, seen: Tensor, draws: Tensor, options: SamplingOptions) -> Tensor:
    """A token for each row of logits (B, V). `seen` marks the tokens so far, and `draws` are uniform in [0, 1)."""
    penalty = options.repetition_penalty
    penalised = torch.where(logits > 0, logits / penalty, logits * penalty)
    logits = torch.where(seen, penalised, logits)
    if not options.temperature:
        return logits.argmax(1)

    vocab = logits.shape[1]
    logits, ids = logits.topk(min(options.top_k or vocab, vocab))  # the likeliest first
    chances = (logits / options.temperature).softmax(1)
    likelier = chances.cumsum(1) - chances
    chances = chances.masked_fill(likelier >= options.top_p, 0)

    # Lay the chances end to end, and see in whose stretch each draw falls.
    ends = chances.cumsum(1)
    points = draws[:, None] * ends[:, -1:]
    chosen = (ends < points).sum(1, keepdim=True)
    return ids.gather(1, chosen).squeeze(1)


def generate(
    model: Decoder,
    prompts: list[list[int]],
    seeds: list[int],
    stops: list[int],
    vocab: int,  # the tokenizer's: spare rows of the head are no tokens
    options: SamplingOptions,
) -> Iterator[list[list[int]]]:
    """The replies so far, after each token. A reply depends on its prompt and its seed, not on its batch."""
    device = next(model.parameters()).device
    to_device = partial(masks.to_device, device=device)
    count = len(prompts)
    vocab = min(vocab, model.config.vocab)
    if max(map(max, prompts)) >= model.config.vocab:
        raise UserError("The prompt has a token that the tokenizer knows, but that the model has no row for.")
    generators = [np.random.default_rng([options.seed, seed, *prompt]) for seed, prompt in zip(seeds, prompts)]

    # A model with a table of positions cannot run past its end.
    room = model.config.positions if "positions" in model.config.names else sys.maxsize
    limits = [min(options.prompt_tokens, room + 1 - len(prompt)) for prompt in prompts]

    # The first pass is over the prompts, packed in one row.
    forest = masks.lay_out([np.array(prompt) for prompt in prompts], share=False)
    owner_of_token = np.zeros(len(forest.tokens), np.int64)
    for index, path in enumerate(forest.paths):
        owner_of_token[path] = index
    tokens = to_device(forest.tokens)
    position = to_device(forest.position)
    owners = to_device(owner_of_token)
    last = to_device(np.array([path[-1] for path in forest.paths]))
    cache = Cache(count, max(map(len, prompts)) + options.prompt_tokens)
    attend = cache.attend(owners, position, masks.portable(forest, device))

    seen = torch.zeros(count, vocab, dtype=torch.bool, device=device)
    replies: list[list[int]] = [[] for _ in prompts]
    unfinished = set(range(count))
    with hardware.uncompiled(bool(options.compile)), model_utils.evaluating(model, device, many_passes=True):
        while unfinished:
            seen[owners, tokens] = True
            logits = model(tokens, position, last, attend, lambda head, hidden: head(hidden))
            draws = to_device(np.array([generator.random() for generator in generators], np.float32))
            mine = next_tokens(logits[:, :vocab].float(), seen, draws, options)
            chosen = ranks.gather(mine.tolist())[0]  # ranks that disagreed would run different numbers of passes

            for index in list(unfinished):
                replies[index].append(chosen[index])
                if chosen[index] in stops or len(replies[index]) >= limits[index]:
                    unfinished.remove(index)
            yield replies

            # Each later pass is over one token of each sequence, finished or not.
            tokens = torch.tensor(chosen, device=device)
            position = (position[last] + 1).clamp(max=room - 1)
            owners = last = torch.arange(count, device=device)
            attend = cache.attend(owners, position, None)


# Text


def encode(prompt: Any, tok: Tokenizer, options: Options, origin: hub.Origin) -> list[int]:
    """Of text, or of a row of any shape that training takes."""
    if options.chat:
        options = replace(options, prompt_style="chat")
    ids, markers = prompt_rows.ids_of(prompt, tok, options, options.system)
    if markers:
        log.warn(f"{markers} turn markers or end tokens inside a message are taken as plain text.")
    if len(ids) > origin.position_limit:
        raise UserError(f"The prompt has {len(ids):,} tokens, and this model has {origin.position_limit:,} positions.")
    return ids


def read_prompts(tok: Tokenizer, options: Options, origin: hub.Origin) -> list[list[int]]:
    """Those of --prompt, and then those of --prompt_file."""
    prompts = [encode(prompt, tok, options, origin) for prompt in options.prompt]
    if not options.prompt_file:
        return prompts

    files = sources.locate(options.prompt_file, cache_folder(options))
    by_line = replace(options, text_split="line")
    for row in readers.rows(files, by_line, end_token="\0"):  # a prompt may spell the real end token
        try:
            if isinstance(row.value, BadRow):
                raise row.value
            if not _is_blank(row.value):
                prompts.append(encode(row.value, tok, options, origin))
        except UserError as error:
            raise UserError(f"{row.file}, line {row.line}: {error}") from None
    if not prompts:
        raise UserError(f"{options.prompt_file} has no prompts.")
    return prompts


def _is_blank(row: Any) -> bool:
    return isinstance(row, dict) and all(isinstance(value, str) and not value.strip() for value in row.values())


def _text_of(reply: list[int], prompt: list[int], stops: list[int], tok: Tokenizer) -> str:
    return tok.decode([token for token in reply if token not in stops], after=prompt)


def sample(
    model: Decoder, prompts: list[list[int]], stops: list[int], tok: Tokenizer, options: SamplingOptions
) -> Iterator[dict[str, Any]]:
    """--prompt_samples replies to each prompt, as lines of samples.jsonl."""
    repeated = [prompt for prompt in prompts for _ in range(options.prompt_samples)]
    seeds = list(range(options.prompt_samples)) * len(prompts)
    for start in range(0, len(repeated), BATCH):
        part = slice(start, start + BATCH)
        *_, replies = generate(model, repeated[part], seeds[part], stops, tok.size, options)
        for prompt, reply in zip(repeated[part], replies):
            yield {
                "prompt": tok.decode(prompt),
                "sample": _text_of(reply, prompt, stops, tok),
                "stopped": reply[-1] in stops,
            }


def _show(text: str, end: str = "\n") -> None:
    """A model may write anything. A pipe gets it as it is, but a terminal would obey it."""
    print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)


def stream(model: Decoder, prompt: list[int], stops: list[int], tok: Tokenizer, options: SamplingOptions) -> str:
    """Print one reply as it comes, and return it."""
    shown = ""
    text = ""
    for [reply] in generate(model, [prompt], [0], stops, tok.size, options):
        text = _text_of(reply, prompt, stops, tok)
        if not text.endswith("\ufffd"):  # else a character's other bytes are still to come
            _show(text[len(shown) :], end="")
            shown = text
    _show(text[len(shown) :])
    return text


def _converse(model: Decoder, stops: list[int], tok: Tokenizer, options: Options, origin: hub.Origin) -> None:
    """Each line of the standard input is a prompt, or with --chat the user's next turn."""
    sign = "> " if sys.stdin.isatty() else ""
    is_chat = options.chat or options.prompt_style == "chat"
    history = []
    print(sign, end="", flush=True)
    for line in sys.stdin:
        text = line.rstrip("\r\n")
        history.append({"role": "user", "content": text})
        ids = encode(history if is_chat else text, tok, options, origin)
        reply = stream(model, ids, stops, tok, options)
        history.append({"role": "assistant", "content": reply})
        print(sign, end="", flush=True)


def main() -> None:
    options = parse(sys.argv[1:], demo=False)
    device, options = hardware.settle(replace(options, compile=False))
    origin = hub.locate(options, weights=True)
    tok = tokenizer.load(origin.tokenizer, origin.config, options)
    stops = model_files.stop_ids(origin, tok)
    prompts = read_prompts(tok, options, origin)
    if options.chat or options.prompt_style == "chat":
        encode("Hello", tok, options, origin)  # a missing template is found before the weights are loaded

    if not options.max_seq_length:  # the length chooses LongRoPE's frequencies
        longest = max(map(len, prompts), default=0) + options.prompt_tokens
        options = replace(options, max_seq_length=longest)

    with process.keeping_freed_memory(device):
        largest_id = max(map(max, prompts), default=0)
        model = model_utils.load_frozen(origin, tok, options, device, least_vocab=largest_id + 1)
        if not prompts:
            _converse(model, stops, tok, options, origin)
        elif len(prompts) == 1 and options.prompt_samples == 1:
            stream(model, prompts[0], stops, tok, options)
        else:
            for result in sample(model, prompts, stops, tok, options):
                _show(f"--- {result['prompt']!r} ---\n{result['sample']}")


if __name__ == "__main__":
    ranks.launch(main)
