"""LoRA's loss curve beside peft with Trainer, in each precision, with and without the cast of the output to float.

python bench/lora_curve.py [--steps 30] [--precision fp32 bf16 fp16] [--sides ours peft ...] [--emulate fp16]

All sides start from one adapter. `peft+cast` is what Trainer does under --bf16: accelerate wraps the model's forward
in autocast, and casts its output to float. `peft` has the same autocast, and no cast. `peft+fused` is `peft`, but adds
the adapter's output inside the frozen matmul, as plaintune does. --emulate is for a precision that the CPU has no
matmul for, where torch's stand-in is tens of times slower than this script's.

In bf16 peft falls behind: it rounds a frozen layer's output, adds the adapter's and rounds again, so a small update
vanishes. The cast changes no loss, since the loss upcasts the logits anyway. The 20 rows are model-written.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from functools import partialmethod
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

HERE = Path(__file__).resolve().parent
MODEL, ROWS = "HuggingFaceTB/SmolLM2-135M", HERE / "alpaca20.jsonl"
SIDES = ["ours", "peft", "peft+cast", "peft+fused"]
# GradScaler starts at 65,536 and skips steps until that has fallen far enough, which would shift a short fp16 curve.
LOSS_SCALE = 1024.0
sys.path.insert(0, str(HERE.parent))

import train  # noqa: E402
from support import budget, process  # noqa: E402
from support.models import weights  # noqa: E402


class HalfMatmuls(TorchDispatchMode):
    """As the hardware does them: the products are exact, their sum is in fp32, and the result is rounded once."""

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), settings: Any = None) -> Any:
        is_matmul = function in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)
        if not is_matmul or arguments[0].dtype == torch.float32:
            return function(*arguments, **settings or {})
        return function(*(x.float() for x in arguments), **settings or {}).to(arguments[0].dtype)


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_start(folder: Path) -> None:
    import peft
    import transformers

    transformers.set_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    peft.get_peft_model(base, config).save_pretrained(folder / "start")
    data = ["--model", folder / "start", "--data", ROWS, "--dump", folder / "dump.jsonl"]
    subprocess.run([sys.executable, HERE.parent / "data.py", *data], check=True)


def ours(folder: Path, out: Path, recipe: dict[str, Any], precision: str) -> None:
    process.keep_freed_memory = lambda: None  # the peers' peaks are with malloc's own settings, so ours is too
    torch.amp.GradScaler.__init__ = partialmethod(torch.amp.GradScaler.__init__, init_scale=LOSS_SCALE)
    settings = {"batch_size": 2, "shuffle": False, "save_strategy": "no", "merge": False, "compile": False}
    train.fit(model=folder / "start", data=ROWS, output_dir=out, precision=precision, **settings, **recipe)


def peer(folder: Path, out: Path, recipe: dict[str, Any], precision: str, casts: bool) -> None:
    import peft
    import transformers
    from accelerate.utils import convert_outputs_to_fp32

    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, folder / "start", is_trainable=True)
    tok = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    rows = [{key: line[key] for key in ("input_ids", "labels")} for line in read_lines(folder / "dump.jsonl")]
    is_trainers_own = casts and precision == "bf16"
    settings = {"per_device_train_batch_size": 2, "save_strategy": "no", "report_to": [], "bf16": is_trainers_own}
    arguments = transformers.TrainingArguments(out, use_cpu=not torch.cuda.is_available(), **settings, **recipe)
    trainer = transformers.Trainer(model, arguments, transformers.DataCollatorForSeq2Seq(tok), rows)
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(rows)

    # Trainer has no setting for autocast without the cast, nor for fp16 on a CPU. So these are accelerate's steps.
    if precision != "fp32" and not is_trainers_own:
        model.forward = torch.autocast(model.device.type, weights.DTYPES[precision])(model.forward)
        if casts:
            model.forward = convert_outputs_to_fp32(model.forward)
    if precision == "fp16":
        scale_the_loss(trainer, LOSS_SCALE)

    trainer.train()
    lines = [line | {"peak_memory_mib": budget.peak_mib(model.device)} for line in trainer.state.log_history]
    (out / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def add_inside_the_matmul() -> None:
    """peft rounds the frozen layer's output, adds the adapter's, and rounds again. This rounds only their sum."""
    from peft.tuners.lora import Linear

    def forward(layer: Any, x: torch.Tensor) -> torch.Tensor:
        rows = x.flatten(0, -2)
        update = layer.lora_B["default"](layer.lora_A["default"](rows)) * layer.scaling["default"]
        return torch.addmm(update, rows, layer.base_layer.weight.T).unflatten(0, x.shape[:-1])

    Linear.forward = forward


def scale_the_loss(trainer: Any, scale: float) -> None:
    """A fixed scale, in place of GradScaler's."""
    backward = trainer.accelerator.backward
    trainer.accelerator.backward = lambda loss, **settings: backward(loss * scale, **settings)
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:
            parameter.register_hook(lambda gradient: gradient / scale)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--learning_rate", type=float, default=2e-4)
    parser.add_argument("--precision", nargs="+", default=["fp32", "bf16", "fp16"], choices=weights.DTYPES)
    parser.add_argument("--sides", nargs="+", default=SIDES, choices=SIDES)
    parser.add_argument("--emulate", nargs="+", default=[], choices=["bf16", "fp16"])
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)  # each curve has a process, and a peak, of its own
    options = parser.parse_args()
    recipe = {"max_steps": options.steps, "learning_rate": options.learning_rate}
    recipe["logging_steps"] = max(options.steps // 6, 1)

    if options.one:
        side, precision, folder = *options.one[:2], Path(options.one[2])
        out = folder / f"{side}, {precision}"
        with HalfMatmuls() if precision in options.emulate else nullcontext():
            if side == "ours":
                return ours(folder, out, recipe, precision)
            if side == "peft+fused":
                add_inside_the_matmul()
            return peer(folder, out, recipe, precision, casts=side == "peft+cast")

    with tempfile.TemporaryDirectory() as name:
        subprocess.run([sys.executable, __file__, "--start", name], check=True, stdout=sys.stderr)
        header = ""
        for precision in options.precision:
            for side in options.sides:
                if "+" in side and precision == "fp32":  # there it changes nothing
                    continue
                command = [sys.executable, __file__, *sys.argv[1:], "--one", side, precision, name]
                subprocess.run(command, check=True, stdout=sys.stderr)
                lines = read_lines(Path(name, f"{side}, {precision}", "metrics.jsonl"))
                lines = [line for line in lines if "loss" in line]
                if not header:
                    header = " | ".join(f"step {line['step']}" for line in lines)
                    print(f"| | {header} | peak MiB |\n|{'---|' * (len(lines) + 2)}")
                cells = " | ".join(f"{line['loss']:.4f}" for line in lines)
                print(f"| {precision}, {side} | {cells} | {lines[-1]['peak_memory_mib']:,.0f} |", flush=True)


if __name__ == "__main__":
    write_start(Path(sys.argv[2])) if sys.argv[1:2] == ["--start"] else main()
