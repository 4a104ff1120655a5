"""Plots of metrics.jsonl: a run's own curves.png, and those of report.py."""

import json
import math
import re
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

from support import UserError, need, printable, read_json

if TYPE_CHECKING:  # report.py does not wait for torch
    from run import Run

Curve = dict[int, float]  # a metric, by step

# These keys of metrics.jsonl come first, under these titles. Any other that a run has logged follows, under its name.
PANELS = {
    "loss": "training loss",
    "eval_loss": "evaluation loss",
    "reward": "training reward",
    "eval_reward": "evaluation reward",
    "learning_rate": "learning rate",
    "grad_norm": "gradient norm",
    "tokens_per_second": "tokens per second",
    "eval_reward_accuracy": "evaluation reward accuracy",
}
# Counters, and what is logged only once.
_NOT_DRAWN = re.compile(
    r"step|epoch|tokens|elapsed|reference_seconds|best_(step|metric)|train_(runtime|loss|(samples|steps)_per_second)"
)
_FROM_ZERO = ("learning_rate", "grad_norm", "tokens_per_second")  # panels whose axis starts at 0
_MOST_COLUMNS = 4
_PANEL_WIDTH = 4.5  # inches
_PANEL_HEIGHT = 3.2
_LEGEND_HEIGHT = 0.4
_FEW_POINTS = 40  # a curve with fewer gets a dot on each, since a line alone would not show a single point


def curves_of(folder: Path) -> dict[str, Curve]:
    """A branch's curves begin with its parent's, up to the step that it branched from."""
    own = _logged_in(folder)
    parent = _record_in(folder).get("parent")
    if not parent:
        return own

    home = Path(parent["checkpoint"]).parent
    for place in (home, folder.resolve().parent / home.name):  # the two may have been moved together
        if _record_in(place).get("id") == parent["id"] and (place / "metrics.jsonl").is_file():
            for key, curve in curves_of(place).items():
                own[key] = {step: curve[step] for step in curve if step <= parent["step"]} | own.get(key, {})
            break
    return own


def _record_in(folder: Path) -> dict[str, Any]:
    with suppress(UserError, OSError):
        return read_json(folder / "run.json")
    return {}


def _logged_in(folder: Path) -> dict[str, Curve]:
    path = folder / "metrics.jsonl"
    if not path.is_file():
        raise UserError(f"{folder} has no metrics.jsonl. Name the --output_dir of a run.")

    found: dict[str, Curve] = {}
    for text in path.read_bytes().splitlines():
        try:
            line = json.loads(text)
        except ValueError:  # a live run may be in the middle of a line
            continue
        if "train_runtime" in found:  # the finished run was evaluated again, in a way that the earlier lines were not
            found = {key: curve for key, curve in found.items() if not key.startswith(("eval_", "perplexity"))}
        for key, value in line.items():
            if isinstance(value, int | float):
                found.setdefault(key, {})[line["step"]] = value
    return found


def draw_run(run: "Run") -> None:
    # These are imported here, so that report.py needs no torch, and answers --help with nothing installed.
    from support import ranks
    from support.runs import manifest

    if ranks.rank() == 0 and run.step:  # else the run had finished already, and has its plot
        manifest.claim(run.folder, "curves.png")
        draw([run.folder], run.folder / "curves.png")


def draw(folders: list[Path], out: Path) -> None:
    """Draw a panel for each metric that any of the runs has logged, and always one for the loss."""
    runs = [curves_of(folder) for folder in folders]
    panels = {}
    for key in [*PANELS, *(key for run in runs for key in run if not _NOT_DRAWN.fullmatch(key))]:
        curves = [run.get(key, {}) for run in runs]
        if any(curves) or key == "loss":
            panels[key] = curves

    rows = math.ceil(len(panels) / _MOST_COLUMNS)
    columns = math.ceil(len(panels) / rows)
    size = (_PANEL_WIDTH * columns, _PANEL_HEIGHT * rows + _LEGEND_HEIGHT)
    figure = need("matplotlib.figure", "Drawing").Figure(size, layout="constrained")
    for number, (key, curves) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, number, title=_as_it_is(PANELS.get(key, key)), xlabel="step")
        _draw_panel(axes, curves, from_zero=key in _FROM_ZERO)

    # A run looks the same in every panel, so the first one's lines make the legend. matplotlib would leave out a
    # label that starts with an underscore.
    for line, folder in zip(figure.axes[0].lines, folders):
        line.set_label(" " + _as_it_is(str(folder)))
    figure.legend(loc="outside lower center", ncols=min(len(folders), columns), frameon=False)
    figure.savefig(out, dpi=110)


def _as_it_is(text: str) -> str:
    """matplotlib takes what is between dollar signs for a formula."""
    return printable(text).replace("$", r"\$")


def _draw_panel(axes: Any, curves: list[Curve], from_zero: bool) -> None:
    styles = cycle(["-", "--", ":"])  # so that equal curves all stay visible
    for points, style in zip(curves, styles):
        marker = "." if len(points) < _FEW_POINTS else ""
        axes.plot(list(points), list(points.values()), style, marker=marker)

    if from_zero:
        _, top = axes.get_ylim()
        axes.set_ylim(0, 1.05 * top)  # with room above a flat curve
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.grid(alpha=0.3)
