"""Draw the curves of one or more runs, and print the options in which they differ.

python report.py RUN_DIR... [--out F.png]
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from extras.curves import Curve, curves_of, draw
from support import UserError, printable, read_json
from support.command_line import hide_urls


def curve(folder: Path, key: str) -> Curve:
    return curves_of(folder).get(key, {})


def table(folders: list[Path]) -> str:
    """Make a column for each run: the options in which the runs differ, and then their losses and rewards."""
    header = ["", *map(str, folders)]
    rows = [header, *_differing_options(folders)]

    held_out = [curve(folder, "eval_loss") for folder in folders]
    trained = [curve(folder, "loss") for folder in folders]
    rows.append(["best eval_loss", *map(_best, held_out)])
    rows.append(["final eval_loss", *map(_final, held_out)])
    rows.append(["final loss", *map(_final, trained)])
    scored = [curve(folder, "eval_reward") for folder in folders]
    if any(scored):
        rows.append(["best eval_reward", *(_best(points, max) for points in scored)])
        rows.append(["final eval_reward", *map(_final, scored)])

    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = []
    for row in rows:
        padded = [text.ljust(width) for text, width in zip(row, widths)]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def _differing_options(folders: list[Path]) -> list[list[str]]:
    runs = [hide_urls(read_json(folder / "run.json").get("options", {})) for folder in folders]
    names = dict.fromkeys(name for options in runs for name in options)
    rows = []
    for name in names:
        cells = [cell(options.get(name)) for options in runs]
        if name != "output_dir" and len(set(cells)) > 1:
            rows.append([name, *cells])
    return rows


def cell(value: object) -> str:
    if isinstance(value, list):
        value = " ".join(value)
    return "-" if value in (None, "") else str(value)


def _best(points: Curve, pick: Callable[..., int] = min) -> str:
    if not points:
        return "-"
    step = pick(points, key=lambda step: points[step])
    return f"{points[step]:.4f} (step {step})"


def _final(points: Curve) -> str:
    return f"{points[max(points)]:.4f}" if points else "-"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR")
    parser.add_argument("--out", type=Path, default=Path("curves.png"), help="a .png, .svg or .pdf file [curves.png]")
    arguments = parser.parse_args()
    from extras.output_files import keeping_earlier  # after --help, which needs nothing to be installed

    try:
        print(printable(table(arguments.runs)))
        with keeping_earlier(arguments.out):
            draw(arguments.runs, arguments.out)
    except (UserError, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    print(f"The curves are in {arguments.out}")


if __name__ == "__main__":
    main()
