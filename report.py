"""Draw the curves of one or more runs, and print the options in which they differ.

python report.py RUN_DIR... [--out F.png]
"""

import argparse
import json
import sys
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any

from support import UserError, need, read_json

PANELS = {
    "loss": "training loss", "eval_loss": "evaluation loss", "learning_rate": "learning rate",
    "grad_norm": "gradient norm", "tokens_per_second": "tokens per second",
    "eval_reward_accuracy": "evaluation reward accuracy",
}  # fmt: skip


def curve(folder: Path, key: str) -> dict[int, float]:
    if not (folder / "metrics.jsonl").is_file():
        raise UserError(f"{folder} has no metrics.jsonl. Name the --output_dir of a run.")
    points: dict[int, float] = {}
    for text in (folder / "metrics.jsonl").read_bytes().splitlines():
        with suppress(ValueError):  # a live run may be in the middle of a line
            line = json.loads(text)
            points |= {} if line.get(key) is None else {line["step"]: line[key]}
    return points


def table(folders: list[Path]) -> str:
    options = [read_json(folder / "run.json").get("options", {}) for folder in folders]
    names = dict.fromkeys(name for one in options for name in one if name != "output_dir")
    rows = [[name, *(cell(one.get(name)) for one in options)] for name in names]
    rows = [["", *map(str, folders)], *(row for row in rows if len(set(row[1:])) > 1)]
    held_out, trained = ([curve(folder, key) for folder in folders] for key in ("eval_loss", "loss"))
    best = [min(points, key=points.__getitem__, default=None) for points in held_out]
    rows.append(["best eval_loss", *("-" if s is None else f"{p[s]:.4f} (step {s})" for p, s in zip(held_out, best))])
    for name, curves in (("final eval_loss", held_out), ("final loss", trained)):
        rows.append([name, *(f"{points[max(points)]:.4f}" if points else "-" for points in curves)])
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(text.ljust(width) for text, width in zip(row, widths)).rstrip() for row in rows)


def cell(value: Any) -> str:
    return " ".join(value) or "-" if isinstance(value, list) else "-" if value in (None, "") else str(value)


def draw(folders: list[Path], out: Path) -> None:
    curves = {key: [curve(folder, key) for folder in folders] for key in PANELS}
    curves = {key: runs for key, runs in curves.items() if any(runs) or key == "loss"}
    rows = -(-len(curves) // 3)
    columns = -(-len(curves) // rows)
    figure = need("matplotlib.figure", "Drawing").Figure((4.5 * columns, 3.2 * rows + 0.4), layout="constrained")
    for number, (key, runs) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(rows, columns, number, title=PANELS[key], xlabel="step")
        for folder, points, dashes in zip(folders, runs, cycle(["-", "--", ":"])):  # equal curves all stay visible
            label = " " + str(folder).replace("$", r"\$") if number == 1 else None  # a name is not a formula
            axes.plot(list(points), list(points.values()), dashes, marker="." if len(points) < 40 else "", label=label)
        if key in ("learning_rate", "grad_norm", "tokens_per_second"):
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=min(len(folders), columns), frameon=False)
    figure.savefig(out, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR")
    parser.add_argument("--out", type=Path, default=Path("curves.png"), help="a .png, .svg or .pdf file [curves.png]")
    arguments = parser.parse_args()
    try:
        print(table(arguments.runs))
        draw(arguments.runs, arguments.out)
    except (UserError, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    print(f"The curves are in {arguments.out}")


if __name__ == "__main__":
    main()
