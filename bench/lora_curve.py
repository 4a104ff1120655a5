"""LoRA's loss curve beside peft with Trainer, from one initial adapter, with and without their cast to float.

python bench/lora_curve.py [--steps 500] [--precision fp32|bf16] [--sides ours peft peft+cast]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
MODEL, ROWS = "HuggingFaceTB/SmolLM2-135M", HERE / "alpaca20.jsonl"
sys.path.insert(0, str(HERE.parent))


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def peer(side: str, folder: Path, recipe: dict[str, Any], precision: str) -> None:
    import peft
    import torch
    import transformers

    from support.budget import peak_mib

    transformers.set_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if side == "start":
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
        return peft.get_peft_model(base, config).save_pretrained(folder / side)
    model = peft.PeftModel.from_pretrained(base, folder / "start", is_trainable=True)
    if side == "peft+cast":
        base.lm_head.register_forward_hook(lambda module, inputs, logits: logits.float())
    tok = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    rows = [{key: line[key] for key in ("input_ids", "labels")} for line in read_lines(folder / "dump.jsonl")]
    settings = {"per_device_train_batch_size": 2, "save_strategy": "no", "report_to": [], "bf16": precision == "bf16"}
    arguments = transformers.TrainingArguments(
        folder / side, use_cpu=not torch.cuda.is_available(), **settings, **recipe
    )
    trainer = transformers.Trainer(model, arguments, transformers.DataCollatorForSeq2Seq(tok), rows)
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(rows)
    trainer.train()
    lines = [line | {"peak_memory_mib": peak_mib(model.device)} for line in trainer.state.log_history]
    (folder / side / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    parser.add_argument("--sides", nargs="+", default=["ours", "peft", "peft+cast"])
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)  # each side has a process, and so a peak, of its own
    options = parser.parse_args()
    recipe = {"max_steps": options.steps, "learning_rate": 1e-4, "logging_steps": max(options.steps // 10, 1)}
    if options.peer:
        return peer(options.peer[0], Path(options.peer[1]), recipe, options.precision)
    curves = {}
    with tempfile.TemporaryDirectory() as folder:
        data = ["--model", f"{folder}/start", "--data", str(ROWS)]
        ours = [*data, f"--output_dir={folder}/ours", "--batch_size=2", "--shuffle=false", "--save_strategy=no"]
        ours += [f"--precision={options.precision}", "--merge=false", *(f"--{k}={v}" for k, v in recipe.items())]
        commands = {side: [__file__, *sys.argv[1:], "--peer", side, folder] for side in ("start", "peft", "peft+cast")}
        commands["dump"] = [str(HERE.parent / "data.py"), *data, "--dump", f"{folder}/dump.jsonl"]
        commands["ours"] = [str(HERE.parent / "train.py"), *ours]
        for side in ("start", "dump", *options.sides):
            subprocess.run([sys.executable, *commands[side]], check=True, stdout=sys.stderr)
        for side in options.sides:
            curves[side] = [line for line in read_lines(Path(folder, side, "metrics.jsonl")) if "loss" in line]
    print(f"| step | {' | '.join(curves)} |\n|{'---|' * (len(curves) + 1)}")
    for lines in zip(*curves.values()):
        print(f"| {lines[0]['step']} |", " | ".join(f"{line['loss']:.4f}" for line in lines), "|")
    print("| peak MiB |", " | ".join(f"{lines[-1]['peak_memory_mib']:,.0f}" for lines in curves.values()), "|")


if __name__ == "__main__":
    main()
