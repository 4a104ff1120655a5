"""The first hour on a GPU: the CUDA tests, and plaintune beside its peers. It needs no network and no data.

python bench/gpu.py [--only tests full lora ...] [--ranks 8] [--out DIR] [--rehearse]

Each part has a process of its own, which is stopped before ten minutes are up. A part that fails does not stop the
rest. Each figure is appended to gpu.jsonl in --out as it comes, and gpu.md there is the manual's table of all of them.

The weights are random. The peer is Trainer with peft; with Liger, and unsloth, where they are installed, though those
two have never been run. There is no time for a search, so its settings are a fixed few. --rehearse runs this script's
own code on a CPU, with a tiny model.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import episodes
import gpu_table
import numpy as np
import sampling
import torch
from random_models import LLAMA, SHAPES, uneven_lengths, write_run
from training import ROOT, compare

import masks
from support import budget, first_line, hardware, write_json
from support.models import families

Keep = Callable[[dict[str, Any]], None]
TINY = {"hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 1000, "head_dim": 8}
STEPS, WARM = 8, 3
SECONDS_FOR_A_PART = 570
# For each workload: its options, with the batch of one rank; plaintune's variants; and the peers' settings.
WORKLOADS: dict[str, dict[str, Any]] = {
    "short": {
        "options": {"batch_size": 64, "lora_rank": 8},
        "variants": {"not compiled": {"compile": False}},
        "peers": ["8 grouped", "16 packed compiled", "16 grouped liger", "16 grouped unsloth"],
    },
    "full": {"options": {"batch_size": 8}, "variants": {}, "peers": ["2", "2 compiled", "4 liger"]},
    "lora": {
        "options": {"batch_size": 4, "lora_rank": 8},
        "variants": {"checkpointed": {"micro_batch_tokens": 4096, "gradient_checkpointing": True}},
        "peers": ["1", "1 compiled", "1 checkpointed", "1 liger", "1 unsloth"],
    },
    "delta": {"options": {"batch_size": 8}, "variants": {"not compiled": {"compile": False}}, "peers": ["1", "2"]},
    "experts": {"options": {"batch_size": 8}, "variants": {}, "peers": ["2", "2 halved", "2 looped"]},
    "4bit": {  # the goal is a peak of at most 7,578 MiB, which torchtune publishes
        "options": {"batch_size": 1, "lora_rank": 8, "load_in_4bit": True, "gradient_checkpointing": True},
        "variants": {"compiled": {"compile": True}},
        "peers": ["1 checkpointed", "1 checkpointed liger", "1 checkpointed unsloth"],
    },
}


def tests(marks: str) -> bool:
    workers = ["-n", str(min(os.cpu_count() or 1, 8))] if find_spec("xdist") else []
    return not subprocess.call(
        [sys.executable, "-m", "pytest", "-q", "-m", marks, "tests/test_cuda.py", *workers], cwd=ROOT
    )


def attention(device: torch.device, length: int, keep: Keep) -> bool:
    """One layer of Qwen3 0.6B's heads, forward and backward, on each back end and three kinds of row."""
    config = families.describe(LLAMA | SHAPES["short"], length)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    fresh = partial(np.random.default_rng(0).integers, 0, config.vocab)
    start = fresh(length // 4)
    rows = {
        "4 long sequences": [fresh(length) for _ in range(4)],
        "48 short, uneven ones": [fresh(count) for count in uneven_lengths(48, length)],
        "48 with a shared start": [np.append(start, fresh(count)) for count in uneven_lengths(48, length)],
    }

    def milliseconds(name: str, sequences: list[np.ndarray]) -> float:
        masks.check_back_end(name, config, dtype, device)
        forest = masks.lay_out(sequences, multiple=masks.row_multiple(name))
        attend = masks.BACK_ENDS[name](forest, device)
        shapes = [(len(forest.tokens), n, config.head_size) for n in (config.heads, config.kv_heads, config.kv_heads)]
        q, k, v = (torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes)
        for repeats in (2, 10):  # the first few warm up
            began = time.perf_counter()
            for _ in range(repeats):
                with hardware.autocast(dtype, device):
                    output = attend(q, k, v, config.layers[0])
                gradients = torch.autograd.grad(output, (q, k, v), q.detach())
            gradients[0][0, 0, 0].item()  # wait for the device
        return 1000 * (time.perf_counter() - began) / repeats

    print(f"\n| attention, ms | {' | '.join(masks.BACK_ENDS)} |\n|{'---|' * (1 + len(masks.BACK_ENDS))}")
    passed = True
    for title, sequences in rows.items():
        cells = []
        for name in masks.BACK_ENDS:
            try:
                need = masks.obstacle(name, config, dtype, device)
                cells.append("does not apply" if need else f"{milliseconds(name, sequences):.2f}")
            except Exception as error:
                cells.append(f"failed: {first_line(error)}")
                passed = False
            keep({"workload": "attention", "run": name, "rows": title, "milliseconds": cells[-1]})
        print(f"| {title} | {' | '.join(cells)} |", flush=True)
    return passed


def is_available(setting: str, device: torch.device, ranks: int) -> bool:
    if "unsloth" in setting:
        return bool(find_spec("unsloth")) and device.type == "cuda" and ranks == 1
    if "liger" in setting:
        return bool(find_spec("liger_kernel")) and device.type == "cuda"
    return device.type == "cuda" or "compiled" not in setting


def workload(name: str, device: torch.device, length: int, ranks: int, keep: Keep) -> bool:
    chosen, is_real = WORKLOADS[name], device.type == "cuda"
    batch = chosen["options"]["batch_size"] * ranks
    lengths = uneven_lengths(batch * STEPS, length) if name == "short" else [length] * batch * STEPS
    peers = [setting for setting in chosen["peers"] if is_available(setting, device, ranks)]
    if name == "4bit" and not find_spec("bitsandbytes"):
        peers = []
    for setting in chosen["peers"]:
        if setting not in peers:
            print(f"{name}: the peer '{setting}' is not installed, or does not run here", file=sys.stderr)

    with tempfile.TemporaryDirectory() as folder:
        write_run(Path(folder), SHAPES[name] | ({} if is_real else TINY), lengths, device)
        torch.cuda.empty_cache()
        options = {"model": folder, "data": f"{folder}/rows.jsonl", "max_steps": STEPS, "learning_rate": 2e-5}
        options |= {"device": device.type, "precision": "bf16" if is_real else "fp32", "show": 0}
        options |= chosen["options"] | {"batch_size": batch, "compile": is_real and name != "4bit"}  # as in a long run
        job = {"options": options, "warm": WARM, "plain_trainer": True, "ranks": ranks}
        return compare(name, job, peers, budget.peak_flops(device) * ranks, chosen["variants"], keep)


def rollouts(part: str, device: torch.device, length: int, keep: Keep) -> bool:
    """256 replies of a Qwen3 0.6B shape, on one device. It has many end tokens, so that their lengths differ."""
    is_real = device.type == "cuda"
    shape = SHAPES["short"] | ({} if is_real else TINY)
    count = 32 if is_real else 2
    limit = length // 8
    generator = np.random.default_rng(0)
    prompts = [generator.integers(1, shape["vocab_size"], n).tolist() for n in uneven_lengths(3 * count, length // 2)]

    with tempfile.TemporaryDirectory() as folder:
        # Random weights choose all tokens about alike. So these end a reply after `limit / 3` tokens, on average.
        stops = list(range(3 * shape["vocab_size"] // limit))
        write_run(Path(folder), shape, [], device)
        write_json(Path(folder, "generation_config.json"), {"eos_token_id": stops})
        options = {"model": folder, "device": device.type, "precision": "bf16" if is_real else "fp32"}
        job = {"options": options | {"compile": is_real}, "prompts": prompts[:count], "limit": limit}
        job |= {"rows": [{"prompt": " ".join(f"t{token}" for token in ids)} for ids in prompts]}
        job |= {"batch": count, "steps": 3}
        runs: dict[str, Any] = {"plaintune": {}, "plaintune, not compiled": {"changes": {"compile": False}}}
        if part == "sampling":
            settings = ["dynamic", "static compiled" if is_real else "static", "continuous"]
            runs |= {f"generate, {setting}": {"setting": setting} for setting in settings}
        elif find_spec("trl"):
            runs |= {f"TRL, {setting}": {"setting": setting} for setting in ("8 checkpointed", "16")}
        return sampling.compare(part, job, runs, keep)


def with_a_tool(device: torch.device, keep: Keep) -> bool:
    """The episodes of episodes.py, with a Qwen3 0.6B shape on one device."""
    is_real = device.type == "cuda"
    options = {"device": device.type, "precision": "bf16" if is_real else "fp32", "compile": is_real}
    runs: dict[str, Any] = {"plaintune": {}}
    if find_spec("trl"):
        runs |= {f"TRL, {setting}": {"setting": setting} for setting in ("4", "8 checkpointed")}
    with tempfile.TemporaryDirectory() as folder:
        shape = SHAPES["short"] | ({} if is_real else TINY)
        job = episodes.job_for(Path(folder), shape, options, 3, episodes.PROMPTS if is_real else 1)
        return sampling.compare("episodes", job, runs, keep)


def run_part(name: str, arguments: argparse.Namespace, keep: Keep) -> bool:
    device, length = (torch.device("cpu"), 128) if arguments.rehearse else (torch.device("cuda"), 4096)
    if name in ("tests", "slow_tests"):
        return tests("not slow" if name == "tests" else "slow")
    if name == "attention":
        return attention(device, length, keep)
    if name in WORKLOADS:
        return workload(name, device, length, arguments.ranks, keep)
    if name == "episodes":
        return with_a_tool(device, keep)
    return rollouts(name, device, length, keep)


def in_its_own_process(name: str, rank_count: int) -> str:
    """How the part ended."""
    environment = dict(os.environ)
    if "tests" not in name:  # Trainer would spread over every GPU that it sees, and multiply its batch
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(rank_count))))
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[: rank_count if name in WORKLOADS else 1])

    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, *sys.argv, "--part", name]
        process = subprocess.Popen(command, env=environment | {"TMPDIR": scratch}, start_new_session=True)
        try:
            return "failed" if process.wait(SECONDS_FOR_A_PART) else "passed"
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main() -> None:
    names = ["tests", *WORKLOADS, "sampling", "grpo", "episodes", "attention", "slow_tests"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="*", default=names, choices=names, help="with none, only the table is written")
    parser.add_argument("--ranks", type=int, default=1, help="the peers then use DDP")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    count = torch.cuda.device_count()
    if arguments.ranks < 1 or (arguments.only and not arguments.rehearse and count < arguments.ranks):
        sys.exit(f"--ranks is {arguments.ranks}, and there are {count} CUDA devices. --rehearse tries this on a CPU.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    figures = arguments.out / "gpu.jsonl"
    figures.touch()

    def keep(line: dict[str, Any]) -> None:
        device = gpu_table.REHEARSAL if arguments.rehearse else torch.cuda.get_device_name()
        with figures.open("a") as file:
            print(
                json.dumps({"device": device, "torch": torch.__version__, "ranks": arguments.ranks} | line), file=file
            )

    if arguments.part:
        sys.exit(0 if run_part(arguments.part, arguments, keep) else 1)

    failed = []
    for name in arguments.only:
        began = time.monotonic()
        ending = in_its_own_process(name, arguments.ranks)
        keep({"workload": name, "ending": ending, "minutes": (time.monotonic() - began) / 60})
        if ending != "passed":
            failed.append(f"{name} {ending}")

    table = gpu_table.of([json.loads(line) for line in figures.read_text().splitlines()])
    (arguments.out / "gpu.md").write_text(table)
    print(f"\n{table}\nThis is {arguments.out / 'gpu.md'}")
    sys.exit("; ".join(failed) or 0)


if __name__ == "__main__":
    main()
