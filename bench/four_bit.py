"""A 4-bit base beside a 16-bit one, and beside bitsandbytes.

python bench/four_bit.py values --data DIR  # SmolLM2-135M's first loss against bitsandbytes', and its bits a weight
python bench/four_bit.py speed              # a pass of 2,048 tokens; also with --compile, or --precision fp32
python bench/four_bit.py memory             # the estimate against the peak, on a Llama 3.2 1B shape
python bench/four_bit.py gsm8k --data DIR   # tune with and without the flag, and score each way to merge

DIR holds bench/gsm8k_train.jsonl and bench/gsm8k_test.jsonl. The GSM8K runs are LoRA of rank 8 for 40 steps, on one
seed. The speed is the median of 5 rounds, on a few layers.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import memory
import torch
from random_models import SHAPES, write_run
from training import ROOT, flags

import data
import losses
import model_utils
from extras.weights import four_bit
from model import Decoder
from support import hardware, hub, process
from support.command_line import parse
from support.models import model_files

MODEL = "HuggingFaceTB/SmolLM2-135M"
# A fifth of SmolLM2-135M, and an eighth of Llama 3.2 1B. Layers and vocabulary shrink alike, so their shares stay.
SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 6, "vocab_size": 9824}
SMOL |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
WIDE = SHAPES["full"] | {"num_hidden_layers": 2, "vocab_size": 128256 // 8}
CPU = torch.device("cpu")


def first_batch(**given: Any) -> tuple[Decoder, list[data.Example], Callable[[], torch.Tensor]]:
    """The model as train.py would make it, the examples of its first step, and their loss in one pass."""
    device, options = hardware.settle(parse(flags({"device": "cpu", "lora_rank": 8, "show": 0} | given)))
    origin = hub.locate(options, weights=True)
    options, tok, dataset, _, plan = data.prepare(hub.options_for(options, origin), origin)
    blueprint = model_files.make_blueprint(origin, tok, options, [])
    model = model_utils.build(blueprint, options, device)
    model_utils.distribute(model, options, device)
    model_utils.load(model, blueprint, options.seed)

    examples = dataset.take(plan.numbers(0))
    batch = data.collate(examples, options, tok.pad_id, device)
    read = partial(losses.sft, batch, dataset.totals(examples), options)

    def loss() -> torch.Tensor:
        with hardware.autocast(model.dtype, device):
            return model(batch.tokens, batch.position, batch.predictors, batch.attend, read)["loss"]

    return model, examples, loss


def loss_on_bitsandbytes(examples: list[data.Example], nested: bool, portable: bool) -> float:
    """transformers' own, in fp32. bitsandbytes has two kernels to nest scales: one in plain torch, and one for CPUs."""
    sys.modules["kernels"] = None  # type: ignore[assignment]  # or bitsandbytes would fetch code from the hub
    import bitsandbytes.functional

    del sys.modules["kernels"]
    import transformers

    quantize = bitsandbytes.functional.quantize_blockwise
    if portable:
        bitsandbytes.functional.quantize_blockwise = partial(_by_the_portable_kernel, quantize)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested
    )
    settings = {"dtype": torch.float32, "quantization_config": config, "use_kernels": False}
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, **settings)
    bitsandbytes.functional.quantize_blockwise = quantize
    model.train()  # to evaluate on some CPUs, bitsandbytes turns to bf16

    total = count = 0.0
    for example in examples:
        [sequence] = example.sequences
        ids = torch.tensor(sequence.ids.astype("int64"))
        weights = torch.tensor(sequence.weights[1:])
        with torch.no_grad():
            logits = model(ids[None]).logits[0, :-1]
        total += (torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none") * weights).sum().item()
        count += weights.sum().item()
    return total / count


def _by_the_portable_kernel(quantize: Callable[..., Any], values: torch.Tensor, blocksize: int) -> Any:
    _, state = quantize(values, blocksize=blocksize)
    kernel = torch.library.get_kernel("bitsandbytes::quantize_blockwise", "CUDA")  # with no CUDA, the portable one
    codes, _ = kernel.call_boxed(torch.DispatchKeySet(torch.DispatchKey.CPU), values, state.code, blocksize)
    return codes, state


def values(arguments: argparse.Namespace) -> None:
    lines = ["| scales | bits a weight | first loss | bitsandbytes' | difference |", "|---|---|---|---|---|"]
    rows = arguments.data / "bench/gsm8k_train.jsonl"
    for title, nested, portable in (
        ("fp32", False, False),
        ("nested; its portable kernel", True, True),
        ("nested; its CPU kernel", True, False),
    ):
        scheme = {"load_in_4bit": True, "use_bnb_nested_quant": nested}
        model, examples, loss = first_batch(model=MODEL, data=rows, batch_size=8, precision="fp32", **scheme)
        layers = four_bit.layers_in(model).values()
        held = sum(tensor.nbytes for layer in layers for tensor in (layer.weight, *layer.buffers()))
        bits = 8 * held / sum(layer.inputs * layer.outputs for layer in layers)
        with torch.no_grad():
            ours = loss().item()
        theirs = loss_on_bitsandbytes(examples, nested, portable)
        lines.append(f"| {title} | {bits:.3f} | {ours:.6f} | {theirs:.6f} | {abs(ours - theirs):.1e} |")
    print(*lines, sep="\n")


def speed(arguments: argparse.Namespace) -> None:
    """The two models take turns, so that a machine whose speed drifts slows both alike."""
    process.keep_freed_memory()
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter  # less swayed by other programs
    shapes = {"135M": SMOL, "1B": WIDE}
    lines = ["| shape | | tokens/s, 16 bits | tokens/s, 4 bits | share: median | least | most |", "|---" * 7 + "|"]
    for name in arguments.shapes:
        with tempfile.TemporaryDirectory() as folder:
            write_run(Path(folder), shapes[name], [257] * 8, CPU)  # a last token is not fed in
            options = {"model": folder, "data": f"{folder}/rows.jsonl", "cache_dir": folder, "batch_size": 8}
            options |= {"precision": arguments.precision, "compile": arguments.compile}
            model, _, plain = first_batch(**options)
            _, _, packed = first_batch(**options, load_in_4bit=True)

        seconds: dict[Any, list[float]] = {plain: [], packed: []}
        for _ in range(1 + arguments.rounds):
            for loss, times in seconds.items():
                began = clock()
                loss().backward()
                times.append(clock() - began)
        timed = [times[1:] for times in seconds.values()]  # the first round warms up
        shares = [a / b for a, b in zip(*timed)]
        how = str(model.dtype).removeprefix("torch.") + (", compiled" if arguments.compile else "")
        rates = " | ".join(f"{2048 / median(times):,.0f}" for times in timed)
        lines.append(f"| {name} | {how} | {rates} | {median(shares):.0%} | {min(shares):.0%} | {max(shares):.0%} |")
    print(*lines, sep="\n")


def peaks(arguments: argparse.Namespace) -> None:
    print("| base | parameters | estimate, MiB | peak, MiB | ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        options = memory.random_run(Path(folder), SHAPES["full"], 4, 512)
        options |= {"lora_rank": 8, "batch_size": 1, "max_steps": 2, "micro_batch_tokens": 512}
        options |= {"precision": arguments.precision, "overwrite_output_dir": True}
        for title, more in (
            ("4 bits", {"load_in_4bit": True}),
            ("4 bits, --merge false", {"load_in_4bit": True, "merge": False}),
            ("16 bits, --merge false", {"merge": False}),
        ):
            size, estimate, peak = memory.figures(options | more)
            print(f"| {title} | {size:,} | {estimate:,} | {peak:,} | {peak / estimate:.2f} |", flush=True)


def gsm8k(arguments: argparse.Namespace) -> None:
    def script(name: str, **options: Any) -> None:
        subprocess.run([sys.executable, ROOT / f"{name}.py", *flags(options)], check=True, stdout=sys.stderr)

    def logged(folder: Path, key: str) -> list[float]:
        lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return [line[key] for line in lines if key in line]

    common = {"data": arguments.data / "bench/gsm8k_train.jsonl", "precision": arguments.precision, "show": 0}
    common |= {"eval_data": arguments.data / "bench/gsm8k_test.jsonl", "eval_strategy": "epoch", "compile": False}
    lines = ["| | held-out loss before | after | peak, MiB |", "|---|---|---|---|"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for title, more in (("16 bits", {}), ("4 bits", {"load_in_4bit": True})):
            recipe = {"lora_rank": 8, "batch_size": 8, "max_steps": arguments.steps, "learning_rate": 5e-4}
            script("train", model=MODEL, output_dir=folder / title, **recipe, **common, **more)
            before, *_, after = logged(folder / title, "eval_loss")
            peak = logged(folder / title, "peak_memory_mib")[-1]
            lines.append(f"| {title} | {before:.4f} | {after:.4f} | {peak:,.0f} |")

        script("export", model=folder / "4 bits/adapter", output_dir=folder / "original", load_in_4bit=False)
        for title, model in (("rounded", "4 bits"), ("original", "original")):
            script("train", model=folder / model, output_dir=folder / f"score {title}", max_steps=0, **common)
            [loss] = logged(folder / f"score {title}", "eval_loss")
            lines.append(f"| 4 bits, merged into the {title} weights | | {loss:.4f} | |")
    print(*lines, sep="\n")


def main() -> None:
    jobs = {"values": values, "speed": speed, "memory": peaks, "gsm8k": gsm8k}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--precision", default="auto", choices=["auto", "bf16", "fp32"])
    parser.add_argument("--compile", action="store_true", help="for speed")
    parser.add_argument("--shapes", nargs="+", default=["135M", "1B"], choices=["135M", "1B"], help="for speed")
    parser.add_argument("--rounds", type=int, default=5, help="for speed")
    parser.add_argument("--steps", type=int, default=40, help="for gsm8k")
    arguments = parser.parse_args()
    if arguments.job in ("values", "gsm8k") and not arguments.data:
        parser.error(f"{arguments.job} needs --data")
    jobs[arguments.job](arguments)


if __name__ == "__main__":
    main()
