"""A Qwen3.5 shape and a mixture of experts, with random weights, beside transformers' Trainer.

python bench/recent.py speed [--shapes delta experts] [--settings ...] [--precision bf16] [--lora_rank 8]
python bench/recent.py growth    # the peak memory at a length, and at five and ten times that

A step has 8 rows of uneven lengths. bench/compare.py explains the method and the settings. Trainer cannot pack rows for
a delta net: its documents would leak into each other.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from compare import compare
from memory import figures, random_run
from random_models import DELTA, EXPERTS, write_run

# 4 of Qwen3.5-0.8B's 24 layers, with a sixth of its vocabulary. Qwen3-30B-A3B at half its widths and experts.
SHAPES: dict[str, dict[str, Any]] = {
    "delta": DELTA | {"num_hidden_layers": 4, "vocab_size": 41000},
    "experts": EXPERTS | {"num_hidden_layers": 3, "vocab_size": 9500},
}
SETTINGS = {"delta": ["2 grouped", "1"], "experts": ["4 packed", "4 packed halved"]}  # the likeliest
BATCH = 8


def speed(name: str, arguments: argparse.Namespace) -> bool:
    lengths = np.random.default_rng(0).lognormal(np.log(200), 0.6, BATCH * arguments.steps).astype(int)
    with tempfile.TemporaryDirectory() as folder:
        write_run(Path(folder), SHAPES[name], lengths.tolist(), torch.device("cpu"))
        options = {"model": folder, "data": f"{folder}/rows.jsonl", "batch_size": BATCH, "max_steps": arguments.steps}
        options |= {"learning_rate": 2e-5, "device": "cpu", "precision": arguments.precision, "compile": True}
        options |= {"show": 0, "save_dtype": "bf16"}
        if arguments.lora_rank:
            options |= {"lora_rank": arguments.lora_rank}
        if arguments.lora_rank and name == "experts":  # peft's all-linear would take the experts too
            options |= {"target_modules": "q_proj,k_proj,v_proj,o_proj"}
        job = {"options": options, "warm": 1, "plain_trainer": True}
        if name == "experts":  # each takes 9 GB
            job["peers_at_once"] = 1
        return compare(name, job, arguments.settings or SETTINGS[name])


def growth(name: str, precision: str) -> bool:
    print(f"\n| {name}: length | estimate, MiB | peak, MiB | growth for each 1,000 tokens |\n|{'---|' * 4}")
    earlier = None
    for length in (1024, 5120, 10240):
        with tempfile.TemporaryDirectory() as folder:
            options = random_run(Path(folder), SHAPES[name], 2, length) | {"precision": precision, "max_steps": 2}
            _, estimate, peak = figures(options | {"batch_size": 1, "gradient_checkpointing": False, "compile": False})
        slope = f"{1000 * (peak - earlier[1]) / (length - earlier[0]):,.0f}" if earlier else ""
        print(f"| {length:,} | {estimate:,} | {peak:,} | {slope} |", flush=True)
        earlier = length, peak
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["speed", "growth"])
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--settings", nargs="+", help="Trainer's; by default the likeliest")
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--lora_rank", type=int, default=0)
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    arguments = parser.parse_args()
    if arguments.part == "speed":
        passed = [speed(name, arguments) for name in arguments.shapes]
    else:
        passed = [growth(name, arguments.precision) for name in arguments.shapes]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
