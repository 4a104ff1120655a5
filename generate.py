"""Sample from a model or an adapter folder. With no --prompt or --prompt_file, read prompts from the terminal.

python generate.py --model DIR --prompt TEXT [--chat] [--max_new_tokens N] [--temperature T]
"""

from support.command_line import before_torch, parse

if __name__ == "__main__":
    before_torch(__doc__)

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import masks
import model_utils
from model import Decoder
from support import BadRow, UserError, chat, hub, log, model_files, ranks, sources, tokenizer
from support.families import Layer
from support.options import Options, cache_folder
from support.tokenizer import Tokenizer

BATCH = 16  # prompts sampled at once


class Cache:
    """Keys and values of a batch of sequences, each at its own length, and the attention that reads them."""

    def __init__(self, count: int, length: int) -> None:
        self.count, self.length, self.layers = count, length, dict[int, Tensor]()

    def attend(self, owners: Tensor, position: Tensor, prompts: masks.Attend | None) -> masks.Attend:
        """The first pass takes the prompts as one packed row. Each later one takes a token of each sequence."""
        seen = int(position.max()) + 1
        distance = position[:, None, None, None] - torch.arange(0 if prompts else seen, device=position.device)

        def attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
            if prompts:
                self.layers[layer.index] = v.new_zeros(2, self.count, self.length, *k.shape[1:])
            self.layers[layer.index][:, owners, position] = torch.stack([k, v])
            if prompts:
                return prompts(q, k, v, layer)
            keys, values = self.layers[layer.index][:, :, :seen].transpose(2, 3)  # (batch, K, seen, S)
            mask = torch.where((distance >= 0) & (distance < (layer.window or seen)), 0.0, -torch.inf)
            return masks.attention(q[:, :, None], keys, values, mask.to(q.dtype), layer)[:, :, 0]

        return attend


def next_tokens(logits: Tensor, seen: Tensor, draws: Tensor, options: Options) -> Tensor:
    """A token for each row of logits. `draws` are uniform in [0, 1)."""
    penalty = options.repetition_penalty
    logits = torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)
    if not options.temperature:
        return logits.argmax(1)
    logits, ids = logits.topk(min(options.top_k or logits.shape[1], logits.shape[1]))  # likeliest first
    chances = (logits / options.temperature).softmax(1)
    chances *= chances.cumsum(1) - chances < options.top_p
    bounds = chances.cumsum(1)
    return ids.gather(1, (bounds < draws[:, None] * bounds[:, -1:]).sum(1, keepdim=True))[:, 0]


def generate(
    model: Decoder, prompts: list[list[int]], seeds: list[int], stops: list[int], vocab: int, options: Options
) -> Iterator[list[list[int]]]:
    """The replies so far, after each token. A reply depends on its prompt and its seed, not on its batch."""
    device, config = next(model.parameters()).device, model.config
    room = config.positions if "positions" in config.names else sys.maxsize
    forest = masks.lay_out([np.array(prompt) for prompt in prompts], share=False)
    owners, rows = np.zeros(len(forest.tokens), np.int64), torch.arange(len(prompts), device=device)
    for index, path in enumerate(forest.paths):
        owners[path] = index
    arrays = forest.tokens, forest.position, owners, np.array([path[-1] for path in forest.paths])
    tokens, position, owner, last = (masks.to_device(array, device) for array in arrays)
    cache = Cache(len(prompts), max(map(len, prompts)) + options.prompt_tokens)
    attend = cache.attend(owner, position, masks.portable(forest, device))
    generators = [np.random.default_rng([options.seed, seed, *prompt]) for seed, prompt in zip(seeds, prompts)]
    seen = torch.zeros(len(prompts), vocab, dtype=torch.bool, device=device)  # spare embedding rows are no tokens
    replies, going = [list[int]() for _ in prompts], set(range(len(prompts)))
    eager = torch.compiler.set_stance("force_eager") if options.compile else nullcontext()
    with eager, model_utils.evaluating(model, device, many_passes=True):
        while going:
            seen[owner, tokens] = True
            logits = model(tokens, position, last, attend, lambda head, hidden: head(hidden))
            draws = torch.tensor([generator.random() for generator in generators], device=device)
            mine = next_tokens(logits[:, :vocab].float(), seen, draws, options)
            chosen = ranks.gather(mine.tolist())[0]  # the ranks must agree
            for index in list(going):
                replies[index].append(chosen[index])
                longest = min(options.prompt_tokens, room + 1 - len(prompts[index]))
                if chosen[index] in stops or len(replies[index]) >= longest:
                    going.remove(index)
            yield replies
            tokens, position = torch.tensor(chosen, device=device), (position[last] + 1).clamp(max=room - 1)
            attend, owner, last = cache.attend(rows, position, None), rows, rows


def encode(prompt: Any, tok: Tokenizer, options: Options, origin: hub.Origin) -> list[int]:
    """Of text, or of a chat in any shape that training takes."""
    if isinstance(prompt, str) and not options.chat:
        ids = tok.encode(prompt) or [tok.eos_id]  # an empty prompt starts a document
    else:
        prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        row = {"system": options.system} | (prompt if isinstance(prompt, dict) else {"messages": prompt})
        ids, markers = chat.prompt_ids(tok, row)
        if markers:
            log.warn(f"{markers} turn markers or end tokens inside a message are taken as plain text.")
    if len(ids) > origin.position_limit:
        raise UserError(f"The prompt has {len(ids):,} tokens, and this model has {origin.position_limit:,} positions.")
    return ids


def read_prompts(tok: Tokenizer, options: Options, origin: hub.Origin) -> list[list[int]]:
    prompts = [encode(prompt, tok, options, origin) for prompt in options.prompt]
    files = sources.locate(options.prompt_file, cache_folder(options)) if options.prompt_file else []
    for row in sources.rows(files, replace(options, text_split="line"), "\0"):
        try:
            if isinstance(value := row.value, BadRow):
                raise value
            text = value.get("text", value.get("prompt", value)) if isinstance(value, dict) else value
            if not isinstance(text, str) or text.strip():
                prompts.append(encode(text, tok, options, origin))
        except UserError as error:
            raise UserError(f"{row.file}, line {row.line}: {error}") from None
    if files and not prompts:
        raise UserError(f"{options.prompt_file} has no prompts.")
    return prompts


def sample(
    model: Decoder, prompts: list[list[int]], stops: list[int], tok: Tokenizer, options: Options
) -> Iterator[dict[str, Any]]:
    jobs = [(prompt, seed) for prompt in prompts for seed in range(options.prompt_samples)]
    for start in range(0, len(jobs), BATCH):
        batch, seeds = map(list, zip(*jobs[start : start + BATCH]))
        *_, replies = generate(model, batch, seeds, stops, tok.size, options)
        for prompt, reply in zip(batch, replies):
            text = tok.decode([i for i in reply if i not in stops], after=prompt)
            yield {"prompt": tok.decode(prompt), "sample": text, "stopped": reply[-1] in stops}


def stream(model: Decoder, prompt: list[int], stops: list[int], tok: Tokenizer, options: Options) -> str:
    shown = text = ""
    for [reply] in generate(model, [prompt], [0], stops, tok.size, options):
        text = tok.decode([i for i in reply if i not in stops], after=prompt)
        if not text.endswith("\ufffd"):  # else a character's other bytes are still to come
            print(text[len(shown) :], end="", flush=True)
            shown = text
    print(text[len(shown) :], flush=True)
    return text


def main() -> None:
    device, options = model_utils.choose_hardware(replace(parse(sys.argv[1:], demo=False), compile=False))
    origin = hub.locate(options, weights=True)
    tok = tokenizer.load(origin.tokenizer, origin.config, options)
    prompts = read_prompts(tok, options, origin)
    if options.chat:
        encode("Hello", tok, options, origin)  # fail before the weights are loaded
    longest = max(map(len, prompts), default=0) + options.prompt_tokens  # chooses LongRoPE's frequencies
    options = replace(options, max_seq_length=options.max_seq_length or longest)
    model, stops = model_utils.load_frozen(origin, tok, options, device), model_files.stop_ids(origin, tok)
    if len(prompts) * options.prompt_samples == 1:
        stream(model, prompts[0], stops, tok, options)
    elif prompts:
        for result in sample(model, prompts, stops, tok, options):
            print(f"--- {result['prompt']!r} ---\n{result['sample']}", flush=True)
    else:
        history, sign = [], "> " * sys.stdin.isatty()
        print(sign, end="", flush=True)
        for line in sys.stdin:
            history.append({"role": "user", "content": line.rstrip("\r\n")})
            ids = encode(history if options.chat else history[-1]["content"], tok, options, origin)
            history.append({"role": "assistant", "content": stream(model, ids, stops, tok, options)})
            print(sign, end="", flush=True)


if __name__ == "__main__":
    ranks.launch(main)
