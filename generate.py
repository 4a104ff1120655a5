"""Sample from a model or an adapter folder. With no --prompt or --prompt_file, read prompts from the terminal.

python generate.py --model DIR --prompt TEXT [--chat] [--max_new_tokens N] [--temperature T]
python generate.py --model DIR --prompt_file ROWS [--output_file F.jsonl]
"""

from support.command_line import before_torch, parse, stop_at_mistakes
from support.help_text import FOR_SAMPLING

if __name__ == "__main__":
    before_torch(__doc__, first=FOR_SAMPLING)
    stop_at_mistakes(reads_data=False)

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

import model_utils
from extras.sampling import next_token, prompt_rows, sampler, sampling_copy
from extras.sampling.sampler import Reply, Request
from extras.weights import four_bit_options
from model import Decoder
from support import BadRow, UserError, hardware, hub, log, printable, process, ranks
from support.models import model_files
from support.options import Options, SamplingOptions, cache_folder
from support.rows import readers, sources, tokenizer
from support.rows.tokenizer import Tokenizer
from support.runs import output_folder

Line = dict[str, Any]  # of samples.jsonl, or of --output_file

_ROUND = 512  # replies that a rank samples, at most, before any is shown


# Prompts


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


# Replies


def _text_of(reply: list[int], prompt: list[int], stops: list[int], tok: Tokenizer) -> str:
    return tok.decode([token for token in reply if token not in stops], after=prompt)


def _line_of(prompt: list[int], reply: Reply, stops: list[int], tok: Tokenizer) -> Line:
    return {"prompt": tok.decode(prompt), "sample": _text_of(reply.ids, prompt, stops, tok), "stopped": reply.stopped}


def _request(prompt: list[int], number: int, step: int, options: SamplingOptions) -> Request:
    return Request(prompt, next_token.noise_key(options.seed, step, number, *prompt), options.prompt_tokens)


def shared_out(
    replies_to: Callable[[list[Request]], list[Reply]],
    prompts: list[list[int]],
    stops: list[int],
    tok: Tokenizer,
    options: SamplingOptions,
    step: int = 0,
) -> Iterator[Line]:
    """--prompt_samples replies to each prompt, in order. Each rank samples its own prompts, and all get every line."""
    samples = range(options.prompt_samples)
    size = max(_ROUND // len(samples), 1) * ranks.size()
    for start in range(0, len(prompts), size):
        some = prompts[start : start + size]
        mine = some[ranks.rank() :: ranks.size()]
        requests = [_request(prompt, number, step, options) for prompt in mine for number in samples]
        by_rank = [iter(replies) for replies in ranks.gather(replies_to(requests))]
        for index, prompt in enumerate(some):
            for _ in samples:
                yield _line_of(prompt, next(by_rank[index % ranks.size()]), stops, tok)


def sample(
    model: Decoder, prompts: list[list[int]], stops: list[int], tok: Tokenizer, options: SamplingOptions
) -> Iterator[Line]:
    """From a model as it is. Every rank must call it."""
    rule = next_token.rule_for(options, stops, tok.size)
    workspace = sampler.Workspace()

    def replies_to(requests: list[Request]) -> list[Reply]:
        return sampler.finished(sampler.sample(model, requests, rule, bool(options.compile), workspace=workspace))

    return shared_out(replies_to, prompts, stops, tok, options)


def _show(text: str, end: str = "\n") -> None:
    """A model may write anything. A pipe gets it as it is, but a terminal would obey it."""
    if ranks.rank() == 0:
        print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)


def stream(
    model: Decoder,
    prompt: list[int],
    stops: list[int],
    tok: Tokenizer,
    options: SamplingOptions,
    file: TextIO | None = None,
) -> str:
    """Print one reply as it comes, and return it."""
    rule = next_token.rule_for(options, stops, tok.size)
    shown = ""
    text = ""
    for [reply] in sampler.sample(model, [_request(prompt, 0, 0, options)], rule, bool(options.compile)):
        text = _text_of(reply.ids, prompt, stops, tok)
        if not text.endswith("\ufffd"):  # else a character's other bytes are still to come
            _show(text[len(shown) :], end="")
            shown = text
    _show(text[len(shown) :])
    _write(_line_of(prompt, reply, stops, tok), file)
    return text


def _write(line: Line, file: TextIO | None) -> None:
    if file:
        print(json.dumps(line, ensure_ascii=False), file=file, flush=True)


# The script


def _converse(
    model: Decoder, stops: list[int], tok: Tokenizer, options: Options, origin: hub.Origin, file: TextIO | None
) -> None:
    """Each line of the standard input is a prompt, or with --chat the user's next turn."""
    sign = "> " if sys.stdin.isatty() else ""
    is_chat = options.chat or options.prompt_style == "chat"
    history = []
    print(sign, end="", flush=True)
    for line in sys.stdin:
        text = line.rstrip("\r\n")
        history.append({"role": "user", "content": text})
        ids = encode(history if is_chat else text, tok, options, origin)
        reply = stream(model, ids, stops, tok, options, file)
        history.append({"role": "assistant", "content": reply})
        print(sign, end="", flush=True)


def main() -> None:
    options = parse(sys.argv[1:], demo=False)
    device, options = hardware.settle(options)
    origin = hub.locate(options, weights=True)
    tok = tokenizer.load(origin.tokenizer, origin.config, options)
    stops = model_files.stop_ids(origin, tok)
    prompts = read_prompts(tok, options, origin)
    if options.chat or options.prompt_style == "chat":
        encode("Hello", tok, options, origin)  # a missing template is found before the weights are loaded
    if options.output_file:
        ranks.on_first(lambda: output_folder.refuse_as_samples(Path(options.output_file).expanduser(), options))

    if not options.max_seq_length:  # the length chooses LongRoPE's frequencies
        longest = max(map(len, prompts), default=0) + options.prompt_tokens
        options = replace(options, max_seq_length=longest)

    with process.keeping_freed_memory(device), ExitStack() as stack:
        largest_id = max(map(max, prompts), default=0)
        base_as = four_bit_options.given_by(options)
        model = model_utils.load_frozen(origin, tok, options, device, least_vocab=largest_id + 1, **base_as)
        if device.type == "cuda" or not options.compile:
            sampling_copy.pack(model, device)
        file = None
        if options.output_file and ranks.rank() == 0:
            file = stack.enter_context(Path(options.output_file).expanduser().open("w", encoding="utf-8"))

        if not prompts:
            _converse(model, stops, tok, options, origin, file)
        elif len(prompts) == 1 and options.prompt_samples == 1:
            stream(model, prompts[0], stops, tok, options, file)
        else:
            for line in sample(model, prompts, stops, tok, options):
                _write(line, file)
                _show(f"--- {line['prompt']!r} ---\n{line['sample']}")


if __name__ == "__main__":
    ranks.launch(main)
