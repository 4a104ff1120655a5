"""How much of a gentle run's fall in loss its bf16 export keeps. transformers works out every loss, in fp32.

The run is SmolLM2-135M on 64 short sums, for 8 steps at the default rates, with LoRA and in full.

python bench/export_loss.py
"""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import train  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M"
RECIPES = {"LoRA of rank 8": {"lora_rank": 8}, "full tuning": {}}

Row = dict[str, str]


def sums(count: int) -> list[Row]:
    rng = random.Random(0)
    pairs = [(rng.randrange(100), rng.randrange(100)) for _ in range(count)]
    return [{"prompt": f"What is {a} + {b}?", "completion": f" It is {a + b}."} for a, b in pairs]


def load(folder: Path | str) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def loss_on(rows: list[Row], model: PreTrainedModel) -> float:
    tok = AutoTokenizer.from_pretrained(MODEL)
    total = 0.0
    count = 0
    for row in rows:
        start = len(tok.encode(row["prompt"]))
        ids = torch.tensor([*tok.encode(row["prompt"] + row["completion"]), tok.eos_token_id])
        logits = model(ids[None]).logits[0]
        total += torch.nn.functional.cross_entropy(logits[start - 1 : -1], ids[start:], reduction="sum").item()
        count += len(ids) - start
    return total / count


def main() -> None:
    rows = sums(64)
    before = loss_on(rows, load(MODEL))
    lines = ["| | before | exact | to the nearest | the export |", "|---|---|---|---|---|"]
    for title, recipe in RECIPES.items():
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            train.fit(model=MODEL, data=rows, batch_size=8, save_steps=8, output_dir=folder, **recipe)
            exact_export = ["--model", folder / "checkpoint-8", "--output_dir", folder / "exact", "--save_dtype=fp32"]
            subprocess.run([sys.executable, ROOT / "export.py", *exact_export], check=True)

            exact = loss_on(rows, load(folder / "exact"))
            nearest = load(folder / "exact")
            for parameter in nearest.parameters():
                parameter.data = parameter.data.bfloat16().float()
            rounded = [loss_on(rows, nearest), loss_on(rows, load(folder))]
        cells = [f"{loss:.3f} ({(before - loss) / (before - exact):.1%})" for loss in rounded]
        lines.append(f"| {title} | {before:.3f} | {exact:.3f} | {' | '.join(cells)} |")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
