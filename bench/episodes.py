"""A model and rows for timing GRPO on episodes with a tool, beside TRL's GRPOTrainer with `tools`.

A step has 4 prompts x 8 episodes of 4 turns, after a system prompt and schemas of 1,000 tokens. A reply has 32 tokens,
and so has a result. The model's blocks are random, but its embedding and its head make every reply a call with a random
argument. So both sides do the same work, which a real model's replies would not promise.
A CPU times only a few layers. plaintune's memory grows faster with the depth than TRL's, so it may take more on many.
"""

import json
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import sampling
import torch
from random_models import write_run
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from turns import Job

from extras.agents import schemas
from support import write_json
from support.options import Options
from support.rows import chat, tokenizer

PROMPTS = 4
TURNS = 4
CHOICES = 4  # for each word of a call's argument
WORDS = [[f"w{place:02}{letter}" for letter in "abcd"[:CHOICES]] for place in range(27)]
END = "<|im_end|>"
# Each token of a stage is followed by any one of the next. The generation prompt ends with the first.
STAGES = [
    ["assistant\n"],
    ["<tool_call>"],
    ['\n{"name": "look", "arguments": {"key": "'],
    *WORDS,
    ['"}}\n'],
    ["</tool_call>"],
    [END],
]


def write_model(folder: Path, shape: dict[str, Any], device: torch.device) -> None:
    tokens = [token for stage in STAGES[1:-1] for token in stage]
    tokens += ["<tool_response>", "</tool_response>", "assistant\n", "user\n"]
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    unused = [f"t{index}" for index in range(shape["vocab_size"] - len(letters) - len(tokens) - 2)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(letters + unused)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens(tokens)
    backend.add_special_tokens(["<|im_start|>", END])

    end = backend.token_to_id(END)
    write_run(folder, shape | {"tie_word_embeddings": False, "eos_token_id": end, "bos_token_id": end}, [], device)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "pad_token": END}
    write_json(folder / "tokenizer_config.json", settings | {"chat_template": _template()})

    # A stage's embedding is so large that the blocks hardly turn it, and the head maps it to the next stage's tokens.
    [path] = folder.glob("*.safetensors")
    tensors = load_file(path)
    generator = torch.Generator().manual_seed(0)
    for stage, following in pairwise([backend.encode(token).ids[0] for token in stage] for stage in STAGES):
        direction = torch.randn(shape["hidden_size"], generator=generator)
        tensors["model.embed_tokens.weight"][stage] = (30 * direction).bfloat16()
        tensors["lm_head.weight"][following] = (35 * direction / direction.square().sum()).bfloat16()
    save_file(tensors, path.with_name("new"), {"format": "pt"})
    path.with_name("new").replace(path)


def _template() -> str:
    """TRL reads calls only with a template that it knows."""
    if trl := find_spec("trl"):
        return Path(str(trl.origin)).with_name("chat_templates").joinpath("qwen2_5.jinja").read_text()
    return tokenizer.CHATML.replace("'<tool_call>'", "'<tool_call>\\n'").replace("'</tool_call>'", "'\\n</tool_call>'")


def rows_for(folder: Path, count: int, system_tokens: int) -> list[dict[str, Any]]:
    tok = tokenizer.load(folder, json.loads((folder / "config.json").read_text()), Options())
    empty = [{"role": "system", "content": ""}, {"role": "user", "content": ""}]
    used = len(tok.encode(chat.template(tok).render(empty, {"tools": [schemas.of(sampling.look)]})))
    system = {"role": "system", "content": "x" * max(system_tokens - used, 1)}  # a letter is a token
    return [{"prompt": [system, {"role": "user", "content": f"{number:03} " * 8}]} for number in range(count)]


def job_for(folder: Path, shape: dict[str, Any], options: dict[str, Any], steps: int, prompts: int = PROMPTS) -> Job:
    write_model(folder, shape, torch.device(options["device"]))
    job = {"options": options | {"model": str(folder)}, "rows": rows_for(folder, prompts * steps, 1000)}
    return job | {"batch": prompts, "limit": 512, "longest": 1400, "steps": steps, "rounds_of_calls": TURNS - 1}
