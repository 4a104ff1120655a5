"""plaintune beside its peers' best settings on a CPU. It writes the manual's table and plot, in over two hours.

python bench/compare.py --data DIR [--workloads full lora ...] [--precision bf16] [--settings "2 grouped" ...]

DIR holds public files. Under bench/: gsm8k_train.jsonl and gsm8k_test.jsonl, the first 2,000 and 200 problems of
OpenAI's GSM8K as prompt and completion; gsm8k_pairs.jsonl, 500 rows of a prompt with a right (chosen) and a wrong
(rejected) solution from that release's example_model_solutions.jsonl; tool_calls.jsonl, 86 chats with tools from
microsoft-foundry/fine-tuning; and wikitext2_valid.txt, by Merity et al. Under templates/: qwen2.5.jinja, from TRL.

For each workload:

1. The search times the peer's settings without compiling, a step each.
2. The final times plaintune, as a long run has it, beside the fastest of those and beside compiled ones. The
   published ratio is the lowest.
3. The peer's leanest setting runs alone for its peak memory, and plaintune alone for its profile.

With --model, --settings, --steps or --no-compile the table is only printed.
"""

import argparse
import json
import os
import sys
import tempfile
import traceback
from importlib.metadata import version
from pathlib import Path
from statistics import fmean, median

import publish
import torch
import turns
from turns import Job
from workloads import WORKLOADS, Setup, Workload

MODEL = "HuggingFaceTB/SmolLM2-135M"
OURS = "plaintune"


def run(workload: Workload, job: Job, names: list[str], warm: int, steps: int) -> dict[str, Job]:
    """Run plaintune or settings of the peer's in turns, and return the results of those that did not fail."""
    job = job | {"warm": warm, "steps": steps}
    if "max_steps" in job["options"]:
        job["options"] = job["options"] | {"max_steps": steps}
    sides = workload.sides
    contenders = {}
    for name in names:
        in_company = "compiled" in name and job["options"].get("objective") != "dpo"  # whose reference pass is timed
        own = {"setting": name, "warms_in_company": in_company}
        contenders[name] = (sides.our_role if name == OURS else sides.their_role, job | own)
    return turns.run(sides.script, contenders, take_turns=True)


def search(workload: Workload, job: Job, settings: list[str]) -> dict[str, float]:
    """Return each setting's speed, as a share of the fastest. Each heat has the best so far, since machines drift."""
    warm = 0 if workload.has_long_steps else 1
    shares: dict[str, float] = {}
    while settings:
        best = [max(shares, key=shares.__getitem__)] if shares else []
        count = workload.at_once - len(best)
        heat, settings = best + settings[:count], settings[count:]
        results = run(workload, job, heat, warm, warm + 1)
        speeds = {name: turns.speeds(result, warm)[0] for name, result in results.items()}
        shares = {name: share * speeds[best[0]] for name, share in shares.items()} | speeds
        shares = {name: speed / max(shares.values()) for name, speed in shares.items()}
    return shares


def finalists(families: list[list[str]], shares: dict[str, float]) -> list[str]:
    def fastest(settings: list[str]) -> str:
        return max(settings, key=lambda name: shares.get(name, 0))

    return [fastest(list(shares)), *(f"{fastest(family)} compiled" for family in families)]


def final(workload: Workload, job: Job, settings: list[str], steps: int) -> dict[str, Job]:
    """Return each setting's figures, beside those of the run of plaintune that it took turns with."""
    figures = {}
    size = workload.at_once - 1
    for start in range(0, len(settings), size):
        results = run(workload, job, [OURS, *settings[start : start + size]], 1, steps)
        ours = results.pop(OURS)
        for name, theirs in results.items():
            gaps = [abs(a - b) for a, b in zip(ours.get("losses", []), theirs.get("losses", []))]
            figures[name] = {
                "ratios": turns.ratios(ours, theirs, 1),
                "speeds": [fmean(turns.speeds(one, 1)) for one in (ours, theirs)],
                "peaks": [ours["peak"], theirs["peak"]],
                "loss_gap": max(gaps, default=None),
            }
    return figures


def measure(workload: Workload, setup: Setup, given: list[str] | None) -> Job:
    job = workload.make_job(setup)
    precision = setup.options["precision"]
    families = [family for family in workload.families if precision == "bf16" or "halved" not in family[0]]
    settings = [] if given else [name for family in families for name in family] + workload.others
    shares = search(workload, job, settings)
    chosen = given or finalists(families, shares)
    figures = final(workload, job, chosen, setup.steps)

    # Adam's state is there from the second step, so the search's peaks would be too low.
    peaks = {name: one["peaks"][1] for name, one in figures.items()}
    peaks[workload.leanest] = run(workload, job, [workload.leanest], 1, 2)[workload.leanest]["peak"]
    leanest = min(peaks, key=peaks.__getitem__)
    profiled = run(workload, job | {"profiled": True}, [OURS], 1, 2)[OURS]
    return {
        "title": workload.title,
        "peer": workload.sides.peer,
        "machine": machine(precision),
        "search": shares,
        "final": figures,
        "failed": [name for name in settings if name not in shares] + [name for name in chosen if name not in figures],
        "best": min(figures, key=lambda name: median(figures[name]["ratios"])),
        "leanest": {"setting": leanest, "peak": peaks[leanest]},
        "profile": profiled["shares"],
    }


def machine(precision: str) -> str:
    cpu = torch.cpu.get_capabilities()
    bf16 = "AMX" if cpu.get("amx_bf16") else "native bf16" if cpu.get("avx512_bf16") else "no native bf16"
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl", "peft"))
    return f"in {precision} on {torch.get_num_threads()} cores of an {cpu['cpu_name']} with {bf16} ({versions})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--settings", nargs="+", help="the peer's, in place of a search")
    parser.add_argument("--steps", type=int, help="of the final, whose first only warms up; by default 3 or 4")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="plaintune's")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    arguments = parser.parse_args()
    if arguments.steps is not None and arguments.steps < 2:
        parser.error("--steps must be 2 or more: one to warm up, and one to time")
    if not (arguments.data / "bench").is_dir():
        parser.error(f"{arguments.data} has no folder bench/. --help lists the files.")

    os.environ["TQDM_DISABLE"] = "1"
    options = {"model": arguments.model, "device": "cpu", "precision": arguments.precision}
    options["compile"] = arguments.compile
    is_published = arguments.model == MODEL and arguments.compile and not (arguments.settings or arguments.steps)
    records = {}
    for name in arguments.workloads:
        steps = arguments.steps or (3 if WORKLOADS[name].has_long_steps else 4)
        try:
            with tempfile.TemporaryDirectory() as folder:
                setup = Setup(arguments.data.resolve(), Path(folder), options, steps)
                records[name] = measure(WORKLOADS[name], setup, arguments.settings)
        except Exception:  # a run that it needs has failed. The other workloads still have their turn
            traceback.print_exc()
            continue
        print(json.dumps(records[name]), flush=True)
        if is_published:
            publish.add(name, records[name], order=list(WORKLOADS))

    print(f"\n{publish.table(records)}")
    failed = [name for name in arguments.workloads if name not in records]
    sys.exit(f"These workloads failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
