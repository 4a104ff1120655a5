"""Models of real shapes with made-up weights, and rows of random ids, so that a benchmark needs no download."""

import json
import math
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import model_utils
from model import Decoder
from support import write_json
from support.models import families, tensor_names, weights

LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA |= {"max_position_embeddings": 8192, "rope_theta": 5e5, "dtype": "bfloat16", "eos_token_id": 0, "bos_token_id": 0}
QWEN = {"model_type": "qwen3", "vocab_size": 151936, "num_attention_heads": 16, "head_dim": 128, "rope_theta": 1e6}
QWEN |= {"tie_word_embeddings": True}
# Qwen3.5 0.8B, and Qwen3 30B-A3B at half its widths, with half its experts and a third of its layers.
DELTA = {"model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584}
DELTA |= {"num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
DELTA |= {"linear_num_value_heads": 16, "tie_word_embeddings": True}
EXPERTS = QWEN | {"model_type": "qwen3_moe", "hidden_size": 1024, "num_hidden_layers": 16, "num_key_value_heads": 2}
EXPERTS |= {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 384, "norm_topk_prob": True}
SHAPES: dict[str, dict[str, Any]] = {  # Qwen3 0.6B, Llama 3.2 1B, and Llama 3.1 8B
    "short": QWEN | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28},
    "full": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "lora": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
SHAPES |= {"4bit": SHAPES["lora"], "delta": DELTA, "experts": EXPERTS}
# What a CPU can train: the first layers of those two and of SmolLM2-135M, with that share of the vocabulary.
SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
SLICES: dict[str, dict[str, Any]] = {
    "delta": DELTA | {"num_hidden_layers": 4, "vocab_size": 41000},
    "experts": EXPERTS | {"num_hidden_layers": 2, "vocab_size": 6330},
    "episodes": SMOL | {"num_hidden_layers": 3, "vocab_size": 4915},
}


def uneven_lengths(count: int, longest: int) -> list[int]:
    """Like instruction data: with 4,096 as `longest`, the median is 256 tokens and one row in twenty is over 800."""
    lengths = np.random.default_rng(0).lognormal(np.log(longest / 16), 0.7, count)
    return lengths.clip(4, longest / 2).astype(int).tolist()


def write_run(folder: Path, shape: dict[str, Any], lengths: Sequence[int], device: torch.device) -> None:
    """A model, and rows.jsonl. The weights are drawn on `device`; with "meta" they are zeros that take no disk."""
    raw = LLAMA | shape
    config = families.describe(raw, 4096)
    with model_utils.no_init():
        tensors: Any = {tensor_names.stored_name(config, name): p for name, p in Decoder(config).named_parameters()}

    def draw(name: str, _: torch.Tensor) -> torch.Tensor:
        return 0.02 * torch.randn(tensors[name].shape, device=device) + name.endswith("norm.weight")

    if device.type == "meta":
        _write_zeros(folder / "model.safetensors", tensors)
    else:
        outputs = {
            name: weights.output(one, torch.bfloat16)._replace(finish=partial(draw, name))
            for name, one in tensors.items()
        }
        weights.write_outputs(folder, "model", outputs)
    write_json(folder / "config.json", raw)

    vocab = {"<|endoftext|>": 0} | {f"t{index}": index for index in range(1, config.vocab)}
    tokenizer = Tokenizer(models.WordLevel(vocab, "<|endoftext|>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    write_json(folder / "tokenizer_config.json", settings)

    generator = np.random.default_rng(0)
    rows = [{"input_ids": generator.integers(1, config.vocab, length).tolist()} for length in lengths]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _write_zeros(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    """A safetensors header, and then a hole."""
    entries = {}
    size = 0
    for name, tensor in tensors.items():
        stop = size + torch.bfloat16.itemsize * math.prod(tensor.shape)
        entries[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [size, stop]}
        size = stop
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
