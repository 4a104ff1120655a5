"""Bytes moved, kernel launches, waits and peak memory on a GPU, counted at real shapes without one.

python bench/count.py [--only loss unpack 8b ...] [--card H100] [--verbose] [-- train.py's options]

train.py itself runs, as the first of its ranks, on the tests' stand-in for CUDA, with tensors that have only shapes.
What torch.compile makes is counted as the Triton kernels that Inductor writes for the card, so it needs `triton`.
A kernel moves each of its tensors once. The figures are those of the second step, which does not log.
A peak is the sum of the live tensors. A card also needs its context, cuBLAS's workspace and room for fragmentation.
"""

import argparse
import io
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import turns
from random_models import LLAMA, SHAPES, write_run
from training import ROOT, flags
from turns import Job

sys.path.append(str(ROOT / "tests"))

import cuda_stand_in
import data
import losses
import train
from cuda_stand_in.kernels import tensors_in
from extras.weights import four_bit
from model import Linear, Table
from support import budget, ranks
from support.models import families
from support.options import Options

LENGTH = 4096
QWEN_8B = SHAPES["short"] | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
QWEN_8B |= {"num_attention_heads": 32, "tie_word_embeddings": False}
# For each run: its shape, its ranks, and its options. The batch is that of all the ranks.
RUNS: dict[str, tuple[Job, int, Job]] = {
    "8b": (QWEN_8B, 8, {"batch_size": 32, "micro_batch_tokens": 2 * LENGTH}),
    "1b": (SHAPES["full"], 8, {"batch_size": 64}),
    "lora": (SHAPES["lora"], 8, {"batch_size": 32, "lora_rank": 8}),
    "4bit": (
        SHAPES["4bit"],
        1,
        {"batch_size": 1, "lora_rank": 8, "load_in_4bit": True, "gradient_checkpointing": True},
    ),
    "delta": (SHAPES["delta"] | {"num_hidden_layers": 4}, 8, {"batch_size": 32}),
    "experts": (SHAPES["experts"] | {"num_hidden_layers": 4}, 8, {"batch_size": 32}),
}

_MATMULS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "_grouped_mm"}
_OF_FSDP = {"allreduce_", "_allgather_base_", "_reduce_scatter_base_", "_foreach_copy_", "_chunk_cat"}
_OF_FSDP |= {"split_with_sizes_copy"}
_OF_THE_UPDATE = {"_foreach_norm", "_foreach_mul_", "_fused_adamw_"}
_NO_KERNEL = {"empty", "empty_strided", "set_", "resize_", "view", "as_strided", "_reshape_alias", "unfold"}
_OVERWRITE_THE_FIRST = {"copy_", "fill_", "zero_", "_foreach_copy_", "_allgather_base_", "_reduce_scatter_base_"}
_LOOK_UP_IN_THE_FIRST = {"index", "index_select", "gather"}


@dataclass
class Counts:
    launches: Counter[str] = field(default_factory=Counter)
    moved: Counter[str] = field(default_factory=Counter)  # bytes

    def add(self, name: str, arguments: Any, written: list[torch.Tensor]) -> None:
        if name in _NO_KERNEL:
            return
        if name in _OVERWRITE_THE_FIRST:
            arguments = arguments[1:]
        moved = sum(map(_bytes_of, tensors_in([*arguments, *written])))
        if name in _LOOK_UP_IN_THE_FIRST:  # it reads no more of the table than it writes
            moved -= max(_bytes_of(arguments[0]) - _bytes_of(written[0]), 0)
        self.launches[name] += 1
        self.moved[name] += moved

    def moved_by(self, names: set[str]) -> int:
        return sum(self.moved[name] for name in names)

    @property
    def outside_matmuls(self) -> int:
        return self.moved.total() - self.moved_by(_MATMULS | _OF_FSDP | _OF_THE_UPDATE)


def _bytes_of(tensor: torch.Tensor) -> int:
    """A broadcast tensor is smaller than its shape says."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes()) if tensor.is_cuda else 0


@contextmanager
def counting() -> Iterator[Counts]:
    counts = Counts()
    cuda_stand_in.state.watchers.append(counts.add)
    yield counts
    cuda_stand_in.state.watchers.remove(counts.add)


def per_logit(shape: Job) -> float:
    """The loss and its gradient, with a frozen head, since a trained one's own gradient is no traffic of logits."""
    torch.compiler.reset()  # a run has only one head
    config = families.describe(LLAMA | shape, LENGTH)
    with torch.device("cuda"):
        head = Table(config, config.vocab).bfloat16().requires_grad_(False)
        hidden = torch.empty(4 * LENGTH, config.width, dtype=torch.bfloat16, requires_grad=True)
        batch: Any = argparse.Namespace(
            targets=torch.zeros(len(hidden), dtype=torch.long), weights=torch.ones(len(hidden))
        )
    for _ in range(2):  # the first compiles
        with counting() as counts:
            losses.sft(batch, data.Totals(1, 1.0, 1), Options(compile=False), head, hidden)["loss"].backward()
    return counts.outside_matmuls / (len(hidden) * config.vocab)


def per_weight() -> float:
    """One of an 8B model's largest matrices, with nested scales."""
    with torch.device("cuda"):
        layer = four_bit.FourBitLinear(Linear(4096, 14336, device="meta"), 64, is_nested=True)
        layer.is_plain = True
        x = torch.empty(1, layer.inputs, dtype=torch.bfloat16)
    for _ in range(2):
        with counting() as counts:
            layer(x)
    return counts.outside_matmuls / (layer.inputs * layer.outputs)


def small_functions(job: Job) -> Job:
    cuda_stand_in.install(job["card"], "triton")
    return {
        "a logit, in the loss": per_logit(QWEN_8B),
        "the same, soft-capped": per_logit(QWEN_8B | {"model_type": "gemma2"}),
        "the same, with GPT-2's 50,257 tokens": per_logit(SHAPES["short"] | {"vocab_size": 50257}),
        "a 4-bit weight, to unpack it": per_weight(),
    }


class Counted(Exception):
    """It ends a run before its export."""


def one_step(job: Job) -> Job:
    cuda_stand_in.install(job["card"], "triton")
    state = cuda_stand_in.state
    shape, rank_count, options = RUNS[job["run"]]
    folder = Path(job["folder"])
    write_run(folder, shape, [LENGTH] * 3 * options["batch_size"], torch.device("meta"))
    if rank_count > 1:
        _pretend_to_be_first_of(rank_count)
    budget.check_disk = lambda *_: None  # nothing is saved
    result = {}

    def second_step_counted(planned: Any, run: train.Run, first: int) -> Any:
        steps = list(planned(run, first))
        yield steps[0]
        state.waits.clear()
        torch.cuda.reset_peak_memory_stats()
        with counting() as counts:
            yield steps[1]
        tokens = max(len(batch.tokens) for batch in steps[1].batches)
        result.update(
            layout=f"{len(steps[1].batches)} x {tokens:,} tokens, {run.options.shard_size} to a copy",
            launches=counts.launches,
            moved=counts.moved,
            waits=dict(state.waits),
            peak=state.peak,
        )
        raise Counted

    def customize(run: train.Run) -> None:
        run.steps = partial(second_step_counted, run.steps)

    places = {"model": folder, "data": folder / "rows.jsonl", "output_dir": folder / "out", "cache_dir": folder}
    usual = {"show": 0, "max_seq_length": LENGTH, "dataset_num_proc": 1, "compile": job["compile"]}
    with suppress(Counted), redirect_stdout(io.StringIO()) as output:
        train.main([*flags(places | usual | options), *job["more"]], customize)
    return result | {"estimate": re.findall(r"Memory: about ([\d,]+)", output.getvalue())[0]}


def _pretend_to_be_first_of(count: int) -> None:
    """torch's fake back end has collectives that do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
    ranks.gather = lambda value: [value] * count


def line_of(result: Job) -> list[str]:
    counts = Counts(Counter(result["launches"]), Counter(result["moved"]))
    gigabytes = [counts.outside_matmuls, *map(counts.moved_by, (_MATMULS, _OF_FSDP, _OF_THE_UPDATE))]
    return [
        result["layout"],
        *(f"{size / 1e9:,.0f}" for size in gigabytes),
        f"{counts.launches.total():,}",
        "; ".join(f"{count} at {place}" for place, count in result["waits"].items()) or "0",
        f"{result['peak'] / budget.MIB:,.0f}",
        result["estimate"],
    ]


def main() -> None:
    turns.serve({"small": small_functions, "step": one_step})
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", default=["small", *RUNS], choices=["small", *RUNS])
    parser.add_argument("--card", default="H100", choices=cuda_stand_in.CARDS)
    parser.add_argument("--compile", nargs="+", default=["false", "true"], choices=["false", "true"])
    parser.add_argument("--verbose", action="store_true", help="list the kernels too")
    parser.add_argument("more", nargs="*", help="train.py's options, after --")
    arguments = parser.parse_args()

    def counted(role: str, **job: Any) -> Job:
        job |= {"card": arguments.card, "more": arguments.more}
        results = turns.run(__file__, {role: (role, job)}, take_turns=False)
        return results.get(role) or sys.exit(1)

    lines = []
    if "small" in arguments.only:
        lines += ["| bytes moved for | counted |", "|---|---|"]
        lines += [f"| {title} | {size:.1f} |" for title, size in counted("small").items()]
    titles = ["run", "`--compile`", "a rank's step", "GB outside matmuls", "in them", "in FSDP", "in the update"]
    titles += ["launches", "waits", "peak MiB", "estimate"]
    runs = [name for name in RUNS if name in arguments.only]
    if runs:
        lines += ["", f"| {' | '.join(titles)} |", "|---" * len(titles) + "|"]
    for run in runs:
        for compile in arguments.compile:
            result = counted("step", run=run, compile=compile)
            lines.append(f"| {' | '.join([run, compile, *line_of(result)])} |")
            if arguments.verbose:
                for name, size in Counter(result["moved"]).most_common():
                    print(f"{size / 1e9:9.1f} GB {result['launches'][name]:6,} x {name}", file=sys.stderr)
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
