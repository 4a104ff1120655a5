"""The memory estimate against the measured peak, and the estimate alone for models that need a cluster.

python bench/memory.py measure    # 500M random weights on 4 CPU ranks: load, step, save, resume, export
python bench/memory.py growth     # a small model, then with ten times the vocabulary, and ten times the length
python bench/memory.py lengths    # a delta net and a mixture of experts, at a length and at five and ten times that
python bench/memory.py export     # export.py on 500M random weights, and on three times as many
python bench/memory.py calculate  # 8B and 70B on 8 to 64 GPUs
"""

import re
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from random_models import LLAMA, SHAPES, SLICES, write_run
from training import flags

import model_utils
from support import budget, log, ranks
from support.models import families, model_files
from support.options import Options

MEDIUM = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 16, "vocab_size": 32000}
MEDIUM |= {"num_attention_heads": 12, "num_key_value_heads": 4}
SMALL = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 8}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 4}
LARGE = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}


def one_rank() -> None:
    import train

    train.main()
    log.say(f"Peak: {max(ranks.gather(budget.peak_mib(torch.device('cpu')))):,.0f} MiB")


def random_run(folder: Path, shape: dict[str, int], rows: int, length: int) -> dict[str, Any]:
    """Write a model and rows of random ids, and return the options that train on them."""
    write_run(folder, shape, [length] * rows, torch.device("cpu"))
    options = {"model": folder, "data": folder / "rows.jsonl", "max_seq_length": length, "max_steps": 3}
    return options | {"device": "cpu", "precision": "fp32", "output_dir": folder / "out", "cache_dir": folder}


def figures(options: dict[str, Any], rank_count: int = 0) -> tuple[int, ...]:
    """A run's parameter count, and its printed estimate and its peak in MiB."""
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={rank_count}"] if rank_count else []
    command = [sys.executable, *launcher, __file__, "rank", *flags(options)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    patterns = r"([\d,]+) parameters", r"Memory: about ([\d,]+)", r"Peak: ([\d,]+)"
    return tuple(int(re.findall(pattern, output)[0].replace(",", "")) for pattern in patterns)


def measure() -> None:
    print("| run | parameters | estimate, MiB | peak of any rank, MiB | ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        first = random_run(Path(folder), MEDIUM, 8, 64) | {"batch_size": 4, "save_steps": 2}
        again = first | {"resume_from_checkpoint": f"{folder}/out/checkpoint-2", "output_dir": f"{folder}/again"}
        for title, options in (("load, 3 steps, save, export", first), ("resume, step, export", again)):
            size, estimate, peak = figures(options, 4)
            print(f"| {title} | {size:,} | {estimate:,} | {peak:,} | {peak / estimate:.2f} |", flush=True)


def growth() -> None:
    print("| vocabulary | length | peak, MiB | growth | weights and optimizer | activations | one logits matrix |")
    print("|---|---|---|---|---|---|---|")
    # What a token must keep for the backward pass: the inputs and outputs of its matmuls.
    width, mlp, layers = (SMALL[key] for key in ("hidden_size", "intermediate_size", "num_hidden_layers"))
    per_token, first = 4 * layers * (8 * width + 2 * mlp), None
    for vocab, length in ((16_000, 1024), (160_000, 1024), (16_000, 10_240)):
        with tempfile.TemporaryDirectory() as folder:
            options = random_run(Path(folder), SMALL | {"vocab_size": vocab}, 3, length)
            size, _, peak = figures(options | {"batch_size": 1, "gradient_checkpointing": False})
        now = np.array([peak * budget.MIB, 16 * size, per_token * length, 4 * vocab * length]) / budget.MIB
        first = now if first is None else first
        print(f"| {vocab:,} | {length:,} | {peak:,} |", " | ".join(f"{x:+,.0f}" for x in now - first), "|", flush=True)


def lengths() -> None:
    print("| shape | length | estimate, MiB | peak, MiB |\n|---|---|---|---|")
    for name, length in product(("delta", "experts"), (1024, 5120, 10240)):
        with tempfile.TemporaryDirectory() as folder:
            options = random_run(Path(folder), SLICES[name], 2, length) | {"precision": "auto", "max_steps": 2}
            _, estimate, peak = figures(options | {"batch_size": 1, "gradient_checkpointing": False, "compile": False})
        print(f"| {name} | {length:,} | {estimate:,} | {peak:,} |", flush=True)


def one_export() -> None:
    import export

    export.main()
    log.say(f"{budget.peak_mib(torch.device('cpu')):,.0f}")


def exports() -> None:
    print("| layers | the export in fp32, MiB | peak, MiB |\n|---|---|---|")
    for layers in (16, 60):
        with tempfile.TemporaryDirectory() as folder:
            write_run(Path(folder), MEDIUM | {"num_hidden_layers": layers}, [], torch.device("cpu"))
            options = {"model": folder, "output_dir": f"{folder}/out", "save_dtype": "fp32"}
            output = subprocess.check_output([sys.executable, __file__, "one export", *flags(options)], text=True)
            size = sum(path.stat().st_size for path in Path(folder, "out").iterdir())
        print(f"| {layers} | {size / budget.MIB:,.0f} | {output.split()[-1]} |", flush=True)


def calculate() -> None:
    print("| model | training | checkpointing | 8 GPUs | 16 | 32 | 64 |\n|---|---|---|---|---|---|---|")
    for name, shape in (("8B", SHAPES["lora"]), ("70B", LARGE)):
        config = families.describe(LLAMA | shape, 4096)
        matrices = [f"blocks.{x.index}.{m}" for x in config.layers for m in families.MATRICES if m in config.names]
        for rank, checkpointing in ((0, False), (0, True), (8, True)):
            blueprint = model_files.Blueprint(None, None, config, {}, matrices * bool(rank), [], {}, 2.0)  # type: ignore[arg-type]
            options = Options(precision="bf16", lora_rank=rank)
            model, cells = model_utils.build(blueprint, options, torch.device("meta")), []
            for count in (8, 16, 32, 64):
                options = Options(shard_size=count, gradient_checkpointing=checkpointing, compile=True)
                peak, _ = budget.bytes_needed(model, options, torch.device("cuda"), 4096, sharded=True)
                cells.append(f"{peak / budget.MIB:,.0f}")
            print(
                f"| {name} | {'LoRA' if rank else 'full'} | {'on' if checkpointing else 'off'} |",
                " | ".join(cells),
                "|",
            )


if __name__ == "__main__":
    jobs = {"measure": measure, "growth": growth, "lengths": lengths, "export": exports, "calculate": calculate}
    jobs |= {"rank": lambda: ranks.launch(one_rank), "one export": one_export}
    jobs[sys.argv.pop(1)]() if sys.argv[1:2] and sys.argv[1] in jobs else sys.exit(__doc__)
