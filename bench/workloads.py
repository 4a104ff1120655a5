"""What compare.py times, and the settings of the peer's that it tries. training.py and sampling.py explain those."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import episodes
import numpy as np
import sampling
import torch
import training
from random_models import SLICES, write_run
from turns import Job


class Setup(NamedTuple):
    data: Path  # the public files
    folder: Path  # a temporary one
    options: dict[str, Any]  # plaintune's, for every workload
    steps: int


class Sides(NamedTuple):
    peer: str
    script: str
    our_role: str
    their_role: str


@dataclass(frozen=True)
class Workload:
    title: str
    sides: Sides
    make_job: Callable[[Setup], Job]
    leanest: str
    families: list[list[str]]  # of settings. The fastest of each family is also tried compiled
    others: list[str] = field(default_factory=list)
    at_once: int = 4  # processes that fit in 24 GB
    has_long_steps: bool = False  # so the search needs no step to warm up, and the final has a round less


def _on_a_file(setup: Setup, **own: Any) -> Job:
    own |= {key: str(setup.data / own[key]) for key in ("data", "chat_template") if key in own}
    options = {"batch_size": 8, "max_steps": setup.steps, "learning_rate": 2e-5, "shuffle": False, "show": 0}
    job = {"options": setup.options | options | own | {"cache_dir": str(setup.folder)}}
    return job | training.in_process("survey", job)


def _on_random_weights(name: str, setup: Setup) -> Job:
    lengths = np.random.default_rng(0).lognormal(np.log(200), 0.6, 8 * setup.steps).astype(int)
    write_run(setup.folder, SLICES[name], lengths.tolist(), torch.device("cpu"))
    job = _on_a_file(setup, data=setup.folder / "rows.jsonl", model=str(setup.folder))
    return job | {"plain_trainer": True}


def _questions(setup: Setup, count: int) -> list[str]:
    lines = (setup.data / "bench/gsm8k_train.jsonl").read_text().splitlines()[:count]
    return [f"Question: {json.loads(line)['prompt']}\nAnswer:" for line in lines]


def _sampling(setup: Setup) -> Job:
    from transformers import AutoTokenizer

    tok = AutoTokenizer.from_pretrained(setup.options["model"])
    prompts = [tok.encode(question) for question in _questions(setup, 8)]
    options = setup.options | {"compile": False}  # generate.py's default
    return {"options": options, "prompts": prompts, "limit": 256}


def _grpo(setup: Setup) -> Job:
    rows = [{"prompt": question} for question in _questions(setup, 4 * setup.steps)]
    return {"options": setup.options, "rows": rows, "batch": 4, "limit": 128, "longest": 256}


def _episodes(setup: Setup) -> Job:
    return episodes.job_for(setup.folder, SLICES["episodes"], setup.options, setup.steps)


TRL = Sides("TRL", training.__file__, "ours", "peer")
TRAINER = TRL._replace(peer="`Trainer`")
GRPO = Sides("TRL", sampling.__file__, "our_grpo", "their_grpo")
GENERATE = Sides("`generate`", sampling.__file__, "our_sampling", "their_sampling")

_GSM8K = partial(_on_a_file, data="bench/gsm8k_train.jsonl")
_TOOLS = partial(_on_a_file, data="bench/tool_calls.jsonl", chat_template="templates/qwen2.5.jinja", batch_size=4)
_PAIRS = partial(_on_a_file, data="bench/gsm8k_pairs.jsonl", objective="dpo")
_TEXT = partial(_on_a_file, data="bench/wikitext2_valid.txt", batch_size=2, max_seq_length=1024)
_LEAN = "1 checkpointed frugal"
_UNEVEN = [["1", "2 grouped", "4 grouped"], ["2 packed", "4 packed"]]

WORKLOADS = {
    "full": Workload("full fine-tune", TRL, _GSM8K, _LEAN, _UNEVEN),
    "lora": Workload("LoRA", TRL, partial(_GSM8K, lora_rank=8), _LEAN, _UNEVEN),
    "tools": Workload("tool calls", TRL, _TOOLS, _LEAN, [["1", "2", "4"], ["2 packed"]], at_once=3),
    # TRL does not pack pairs, and precomputes before it compiles.
    "dpo": Workload(
        "DPO",
        TRL,
        _PAIRS,
        f"{_LEAN} precomputed",
        [["1", "2 grouped"]],
        ["1 precomputed", "2 grouped precomputed"],
        at_once=3,
        has_long_steps=True,
    ),
    "text": Workload("plain text", TRL, _TEXT, _LEAN, [["1", "2"]]),  # its blocks have no padding
    "sampling": Workload(
        "sampling", GENERATE, _sampling, "dynamic frugal", [["static"]], ["dynamic", "continuous"], has_long_steps=True
    ),
    "grpo": Workload(
        "GRPO",
        GRPO,
        _grpo,
        _LEAN,
        [["2", "2 static", "8"], ["2 halved", "2 static halved"]],
        ["2 continuous"],
        at_once=3,
        has_long_steps=True,
    ),
    "episodes": Workload(
        "GRPO with a tool", GRPO, _episodes, _LEAN, [["1", "1 static", "4"]], ["1 continuous"], has_long_steps=True
    ),
    # In transformers, a delta net's packed rows would see each other.
    "delta": Workload("Qwen3.5 shape", TRAINER, partial(_on_random_weights, "delta"), _LEAN, _UNEVEN[:1], at_once=3),
    "experts": Workload(
        "64 experts",
        TRAINER,
        partial(_on_random_weights, "experts"),
        _LEAN,
        [["4 packed", "8 packed", "4 grouped"], ["4 packed halved"]],
        ["4 packed looped"],
        at_once=3,
    ),
}
