"""The memory estimate against the measured peak, and the estimate alone for models that need a cluster.

python bench/memory.py measure    # 500M random weights on 4 CPU ranks: load, step, save, resume, export
python bench/memory.py calculate  # 8B and 70B on 8 to 64 GPUs
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from compare import flags
from gpu import LLAMA, SHAPES, write_model

import model_utils
from support import budget, families, log, model_files, ranks
from support.options import Options

MEDIUM = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 16, "vocab_size": 32000}
MEDIUM |= {"num_attention_heads": 12, "num_key_value_heads": 4}
LARGE = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}


def one_rank() -> None:
    import train

    train.main()
    log.say(f"Peak: {max(ranks.gather(budget.peak_mib(torch.device('cpu')))):,.0f} MiB")


def measure() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder, LLAMA | MEDIUM, torch.device("cpu"))
        rows = torch.randint(1, 32000, (8, 64)).tolist()
        (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in rows))
        options = {"model": folder, "data": folder / "rows.jsonl", "batch_size": 4, "max_steps": 3, "save_steps": 2}
        options |= {"device": "cpu", "precision": "fp32", "output_dir": folder / "out"}
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--nproc_per_node=4",
            __file__,
            "rank",
        ]
        print("| run | parameters | estimate, MiB | peak of any rank, MiB | ratio |\n|---|---|---|---|---|")
        for title in ("load, 3 steps, save, export", "resume, step, export"):
            output = subprocess.run(command + flags(options), check=True, stdout=subprocess.PIPE, text=True).stdout
            patterns = r"([\d,]+) parameters", r"Memory: about ([\d,]+)", r"Peak: ([\d,]+)"
            size, estimate, peak = (int(re.findall(pattern, output)[0].replace(",", "")) for pattern in patterns)
            print(f"| {title} | {size:,} | {estimate:,} | {peak:,} | {peak / estimate:.2f} |", flush=True)
            options |= {"resume_from_checkpoint": folder / "out" / "checkpoint-2", "output_dir": folder / "again"}


def calculate() -> None:
    print("| model | training | checkpointing | 8 GPUs | 16 | 32 | 64 |\n|---|---|---|---|---|---|---|")
    for name, shape in (("8B", SHAPES["lora"]), ("70B", LARGE)):
        config = families.describe(LLAMA | shape, 4096)
        matrices = [f"blocks.{x.index}.{m}" for x in config.layers for m in model_files.MATRICES if m in config.names]
        for rank, checkpointing in ((0, False), (0, True), (8, True)):
            blueprint = model_files.Blueprint(None, None, config, {}, matrices * bool(rank), [], {}, 2.0)  # type: ignore[arg-type]
            options = Options(precision="bf16", lora_rank=rank)
            model, cells = model_utils.build(blueprint, options, torch.device("meta")), []
            for count in (8, 16, 32, 64):
                options = Options(shard_size=count, gradient_checkpointing=checkpointing, compile=True)
                peak, _ = budget.need(model, options, torch.device("cuda"), 4096, sharded=True)
                cells.append(f"{peak / budget.MIB:,.0f}")
            print(
                f"| {name} | {'LoRA' if rank else 'full'} | {'on' if checkpointing else 'off'} |",
                " | ".join(cells),
                "|",
            )


if __name__ == "__main__":
    jobs = {"measure": measure, "calculate": calculate, "rank": lambda: ranks.launch(one_rank)}
    jobs[sys.argv.pop(1)]() if sys.argv[1:2] and sys.argv[1] in jobs else sys.exit(__doc__)
