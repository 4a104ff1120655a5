"""The CUDA tests, then plaintune beside Trainer and peft on random weights. It needs no network and no data.

python bench/gpu.py [--only tests full lora] [--rehearse]

--rehearse runs the benchmark's own code on a CPU, with a tiny model.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from compare import ROOT, compare
from tokenizers import Tokenizer, models

import model_utils
from model import Decoder
from support import budget, families, weights, write_json

LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA |= {"max_position_embeddings": 8192, "rope_theta": 5e5, "dtype": "bfloat16", "eos_token_id": 0, "bos_token_id": 0}
SHAPES: dict[str, dict[str, Any]] = {  # Llama 3.2 1B, and Llama 3.1 8B
    "full": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "lora": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "tiny": {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 1000},
}
OPTIONS: dict[str, dict[str, Any]] = {
    "full": {"batch_size": 8},
    "lora": {"batch_size": 2, "lora_rank": 8, "micro_batch_tokens": 4096, "gradient_checkpointing": True},
}
PEERS = {"full": ["2", "2 compiled"], "lora": ["1 checkpointed"]}


def write_run(folder: Path, shape: dict[str, Any], rows: int, length: int, device: torch.device) -> None:
    """A Llama of random weights, and rows.jsonl, of random ids."""
    raw = LLAMA | shape
    config = families.describe(raw, 4096)
    with model_utils.no_init():
        tensors: Any = {families.stored_name(config, name): p for name, p in Decoder(config).named_parameters()}

    def draw(name: str) -> torch.Tensor:
        return 0.02 * torch.randn(tensors[name].shape, device=device) + name.endswith("norm.weight")

    weights.write(folder, "model", tensors, torch.bfloat16, draw)
    write_json(folder / "config.json", raw)
    vocab = {"<|endoftext|>": 0} | {f"t{index}": index for index in range(1, config.vocab)}
    Tokenizer(models.WordLevel(vocab, "<|endoftext|>")).save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    ids = np.random.default_rng(0).integers(1, config.vocab, (rows, length)).tolist()
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ids))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", default=["tests", *OPTIONS], choices=["tests", *OPTIONS])
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if not arguments.rehearse and not torch.cuda.is_available():
        sys.exit("There is no CUDA device. --rehearse tries this script on a CPU.")
    device, length = (torch.device("cpu"), 64) if arguments.rehearse else (torch.device("cuda"), 4096)
    pytest = [sys.executable, "-m", "pytest", "-q", "tests/test_cuda.py", *(["-n", "4"] if find_spec("xdist") else [])]
    tests = subprocess.Popen(pytest, cwd=ROOT) if "tests" in arguments.only and device.type == "cuda" else None
    with tempfile.TemporaryDirectory() as root:
        folders = {name: Path(root, name) for name in OPTIONS if name in arguments.only}
        for name, folder in folders.items():  # while the tests run
            folder.mkdir()
            write_run(folder, SHAPES["tiny" if arguments.rehearse else name], 64, length, device)
        torch.cuda.empty_cache()
        status = tests.wait() if tests else 0
        # Trainer would spread over every GPU that it sees, and multiply its batch.
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        for name, folder in folders.items():
            options = {"model": str(folder), "data": f"{folder}/rows.jsonl", "max_steps": 8, "learning_rate": 2e-5}
            options |= {"device": device.type, "precision": "fp32" if arguments.rehearse else "bf16", "show": 0}
            job = {"options": options | OPTIONS[name], "warm": 3, "plain_trainer": True}
            compare(name, job, PEERS[name][: 1 if arguments.rehearse else None], budget.peak_flops(device))
    sys.exit(status)


if __name__ == "__main__":
    main()
