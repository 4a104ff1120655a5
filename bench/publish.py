"""Write the manual's speed table, its plot and the README's headline from docs/speed.json, which compare.py fills.

python bench/publish.py
"""

import json
import math
import re
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
RECORDS = ROOT / "docs" / "speed.json"
HEADLINE = ("full", "lora", "tools", "dpo", "sampling", "grpo")
Records = dict[str, dict[str, Any]]  # by workload


def add(name: str, record: dict[str, Any], order: list[str]) -> None:
    records = json.loads(RECORDS.read_text()) | {name: record}
    text = json.dumps({name: records[name] for name in order if name in records}, indent=1)
    RECORDS.write_text(re.sub(r"(?m)(?<=\d\.\d{6})\d+(?=,?$)", "", text) + "\n")
    main()


def _best(record: dict[str, Any]) -> dict[str, Any]:
    return record["final"][record["best"]]


def _machines(records: Records) -> str:
    titles: dict[str, list[str]] = {}
    for record in records.values():
        titles.setdefault(record["machine"], []).append(record["title"])
    if len(titles) == 1:
        return next(iter(titles))
    return "; ".join(f"{', '.join(own)} {machine}" for machine, own in titles.items())


def table(records: Records) -> str:
    header = ["workload", "tokens/s", "ratio (range)", "peer's best setting", "peak MiB", "peer's", "peer's leanest"]
    lines = [[*header, "matmuls, attention"], ["---"] * 8]
    for record in records.values():
        best = _best(record)
        ratios = best["ratios"]
        cells = [record["title"], f"{best['speeds'][0]:,.0f}"]
        cells += [f"{median(ratios):.2f}x ({min(ratios):.2f}–{max(ratios):.2f})", f"{record['peer']}: {record['best']}"]
        cells += [f"{peak:,.0f}" for peak in (*best["peaks"], record["leanest"]["peak"])]
        lines.append([*cells, f"{record['profile']['matmuls']:.0%}, {record['profile']['attention']:.0%}"])

    text = f"Measured {_machines(records)}."
    gaps = [_best(record)["loss_gap"] for record in records.values() if _best(record)["loss_gap"] is not None]
    if gaps:
        rounded_up = math.ceil(max(gaps) * 1e4) / 1e4
        text += f" Where both sides train on the same rows, their losses differ by at most {rounded_up:.4f}."
    failed = [f"{name} ({record['title']})" for record in records.values() for name in record["failed"]]
    if failed:
        text += f" These settings of the peer's failed: {', '.join(failed)}."
    return "\n".join([*(f"| {' | '.join(cells)} |" for cells in lines), "", text])


def headline(records: Records) -> str:
    chosen = {name: records[name] for name in HEADLINE if name in records}
    figures = [f"{record['title']} {median(_best(record)['ratios']):.1f}x" for record in chosen.values()]
    machines = re.sub(r" \(torch .*?\)", "", _machines(chosen))
    return f"Beside the best setting found for TRL or `generate`, {machines}: {', '.join(figures)}."


def pages(records: Records) -> dict[Path, str]:
    """Return what each page should hold. Only the part between its two markers is written here."""
    parts = {ROOT / "docs" / "benchmarks.md": table(records), ROOT / "README.md": headline(records)}
    texts = {}
    for path, part in parts.items():
        before, start, _, end, after = re.split(r"(<!-- .*bench/publish\.py -->)", path.read_text())
        texts[path] = f"{before}{start}\n\n{part}\n\n{end}{after}"
    return texts


def plot(records: Records) -> None:
    from matplotlib.figure import Figure

    titles = [f"{record['title']}, beside {record['peer'].strip('`')}" for record in records.values()]
    rounds = [_best(record)["ratios"] for record in records.values()]
    middles = list(map(median, rounds))
    ranges = [[median(one) - min(one) for one in rounds], [max(one) - median(one) for one in rounds]]

    figure = Figure((8, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="plaintune's speed over that of the peer's best setting found, on a CPU")
    bars = axes.barh(titles, middles, xerr=ranges, color="#1f6fb2")
    axes.bar_label(bars, fmt="%.2fx", padding=4)
    axes.axvline(1, color="#b0b0b0")
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "speed.png", dpi=100)


def main() -> None:
    records = json.loads(RECORDS.read_text())
    for path, text in pages(records).items():
        path.write_text(text)
    plot(records)


if __name__ == "__main__":
    main()
