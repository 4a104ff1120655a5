"""The lines that bench/gpu.py has kept, as a table for the manual, with each goal beside its figure."""

from itertools import groupby
from typing import Any

Line = dict[str, Any]

REHEARSAL = "a CPU, in a rehearsal whose figures mean nothing"
TITLES = {
    "full": "full tuning, Llama 3.2 1B",
    "lora": "LoRA, Llama 3.1 8B",
    "short": "LoRA on short rows, Qwen3 0.6B",
    "4bit": "LoRA in 4 bits, Llama 3.1 8B",
    "delta": "full tuning, Qwen3.5 0.8B",
    "experts": "full tuning, 64 experts",
    "sampling": "sampling, Qwen3 0.6B",
    "grpo": "GRPO, Qwen3 0.6B",
    "episodes": "GRPO with a tool, Qwen3 0.6B",
}
# The least that one H100 should give.
GOALS = {"full": {"MFU, %": 50, "ratio": 1.5}, "lora": {"tokens/s": 13_000}, "short": {"tokens/s": 60_000}}
GOALS["episodes"] = {"ratio": 6}
_COLUMNS = ["workload", "tokens/s", "MFU, %", "peak MiB", "the best peer", "its tokens/s", "ratio", "goal"]


def of(lines: list[Line]) -> str:
    """A table for each machine. Where something was run again, the last run counts."""

    def machine(line: Line) -> str:
        return f"{line['ranks']} x {line['device']}, with torch {line['torch']}"

    text = []
    for title, group in groupby(sorted(lines, key=machine), machine):
        latest = {(line["workload"], line.get("run")): line for line in group}
        text += [f"On {title}:", "", _row(_COLUMNS), "|---" * len(_COLUMNS) + "|"]
        for name in TITLES:
            runs = {run: line for (workload, run), line in latest.items() if workload == name and "seconds" in line}
            if "plaintune" in runs:
                text.append(_row(_cells(name, runs)))
        parts = [line for line in latest.values() if "ending" in line]
        endings = [f"{line['workload']} {line['ending']} in {line['minutes']:.1f} min" for line in parts]
        text += ["", f"Parts: {'; '.join(endings)}.", ""]
    return "\n".join(text)


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _seconds(line: Line) -> float:
    return sum(line["seconds"][line["warm"] :])


def _speed(line: Line) -> float:
    return sum(line["tokens"][line["warm"] :]) / _seconds(line)


def _cells(name: str, runs: dict[str, Line]) -> list[str]:
    ours = runs["plaintune"]
    figures = {"tokens/s": _speed(ours), "peak MiB": ours["peak"]}
    if ours.get("rate"):
        figures["MFU, %"] = 100 * ours["flops"] / _seconds(ours) / ours["rate"]
    peers = [run for run in runs if not run.startswith("plaintune")]
    best = max(peers, key=lambda run: _speed(runs[run]), default="")
    if best:
        figures["its tokens/s"] = _speed(runs[best])
        figures["ratio"] = _speed(ours) / _speed(runs[best])

    verdicts = []
    if "H100" in ours["device"] and ours["ranks"] == 1:
        for what, least in GOALS.get(name, {}).items():
            verdict = "not measured" if what not in figures else "met" if figures[what] >= least else "MISSED"
            verdicts.append(f"{what} {least:,}: {verdict}")

    cells = {what: f"{value:.2f}x" if what == "ratio" else f"{value:,.0f}" for what, value in figures.items()}
    cells |= {"workload": TITLES[name], "the best peer": best, "goal": "; ".join(verdicts)}
    return [cells.get(column, "") for column in _COLUMNS]
