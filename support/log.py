"""What a run shows and keeps: the progress bar, and its files of metrics, samples, replies and rollouts."""

import json
import math
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from support import files, printable, ranks
from support.runs import manifest

Metrics = dict[str, float]
Line = dict[str, Any]  # of a JSON Lines file
Tracker = Callable[[Metrics, int], None]  # it is sent each line's metrics, and the step

_BAR_LAYOUT = "{l_bar}{bar}| {n}/{total} [{elapsed}<{remaining}{postfix}]"  # fits 80 columns


@dataclass
class Progress:
    """Where a run stands. A checkpoint keeps it, so a resumed run logs what an unbroken one would."""

    step: int = 0
    tokens: int = 0
    examples: int = 0
    skipped: int = 0  # fp16 steps whose gradients overflowed
    elapsed: float = 0.0
    loss_sum: float = 0.0
    unlogged: Metrics = field(default_factory=dict)  # sums over the steps since the last line
    # For --load_best_model_at_end and early stopping:
    start_score: float | None = None
    best_score: float | None = None
    best_step: int = 0
    since_best: int = 0  # evaluations
    judged_step: int = -1  # a resumed run may repeat that evaluation, which must not count twice
    missed: dict[str, int] = field(default_factory=dict)  # of the steps since the last line, those without a figure
    silent_rewards: list[str] = field(default_factory=list)  # under GRPO: those that have scored no reply yet
    own: dict[str, Any] = field(default_factory=dict)  # whatever a script keeps, as JSON

    def add(self, sums: Metrics, examples: int, tokens: int, seconds: float, elapsed: float) -> None:
        """Count one step. It took `seconds`, and the whole run so far has taken `elapsed`."""
        self.step += 1
        self.tokens += tokens
        self.examples += examples
        self.elapsed = elapsed
        self.loss_sum += sums["loss"]

        figures = sums | {"steps": 1, "tokens": tokens, "seconds": seconds}
        for name in self.unlogged.keys() - figures.keys():
            self.missed[name] = self.missed.get(name, 0) + 1
        for name in figures.keys() - self.unlogged.keys():
            self.missed[name] = int(self.unlogged.get("steps", 0))
        for name, value in figures.items():
            self.unlogged[name] = self.unlogged.get(name, 0) + value

    def line(self, latest: Metrics, peak_flops: float) -> Metrics:
        """Return the means since the last line. Speed counts only the time in steps, not evaluation or saving."""
        sums = self.unlogged
        self.unlogged = {}
        steps = sums.pop("steps")
        tokens = sums.pop("tokens")
        seconds = sums.pop("seconds")
        flops = sums.pop("flops")

        line = {name: value / (steps - self.missed.get(name, 0)) for name, value in sums.items()}
        self.missed = {}
        line |= latest
        line["tokens"] = self.tokens
        line["elapsed"] = self.elapsed
        line["tokens_per_second"] = tokens / seconds
        if peak_flops:
            line["mfu"] = flops / seconds / peak_flops
        if self.skipped:
            line["skipped_steps"] = self.skipped
        return line

    def summary(self) -> Metrics:
        """Return the run's last line, under Trainer's names."""
        line = {
            "train_runtime": self.elapsed,
            "train_samples_per_second": self.examples / self.elapsed,
            "train_steps_per_second": self.step / self.elapsed,
            "train_loss": self.loss_sum / self.step,
        }
        if self.best_score is not None:
            line |= {"best_step": self.best_step, "best_metric": self.best_score}
        return line


def say(text: str, is_printable: bool = False) -> None:
    """`is_printable` is for text that has been through `printable` already, and then been given colours."""
    if ranks.rank() == 0:
        tqdm.write(text if is_printable else printable(text))  # print would break up a bar
        sys.stdout.flush()


def warn(text: str, any_rank: bool = False) -> None:
    if any_rank or ranks.rank() == 0:
        with suppress(OSError):  # whatever read it may have been stopped by the signal that stops the run
            tqdm.write(f"warning: {printable(text)}", sys.stderr)


class _Bar(tqdm):
    # tqdm's thread would outlive the run. It only wakes bars that skip updates, and with miniters=1 these skip none.
    monitor_interval = 0


def bar(description: str, total: int, **settings: Any) -> tqdm:
    """Make a progress bar. It shows on the first rank, where there is a terminal. `settings` are tqdm's."""
    disable = None if ranks.rank() == 0 else True  # with None, tqdm looks for the terminal
    settings.setdefault("miniters", 1)
    return _Bar(desc=description, total=total, disable=disable, dynamic_ncols=True, **settings)


class Log(ExitStack):
    """The run's files of JSON Lines. Only the first rank writes them."""

    def __init__(self, folder: Path, step: int, steps: int) -> None:
        """`step` of the run's `steps` are done already, so the lines that will be written again are dropped."""
        super().__init__()
        self.folder = folder
        self.steps = steps
        self.trackers: list[Tracker] = []
        self.bar = _Bar(disable=True)
        self._claimed: set[str] = set()
        if ranks.rank() == 0:
            for name in manifest.listed(folder) & {"samples.jsonl", "replies.jsonl", "rollouts.jsonl"}:
                rewind(folder / name, step)
                (folder / name).chmod(0o600)
            manifest.claim(folder, "metrics.jsonl")
            (folder / "metrics.jsonl").touch()  # it holds only numbers, so it keeps the umask
            rewind(folder / "metrics.jsonl", step)

    def start_bar(self, step: int) -> None:
        self.bar = self.enter_context(bar("Training", self.steps, initial=step, bar_format=_BAR_LAYOUT))

    def append(self, name: str, line: Line) -> None:
        if ranks.rank() > 0:
            return
        if name not in self._claimed:
            manifest.claim(self.folder, name)
            self._claimed.add(name)
        with files.open_private(self.folder / name, "a") as file:
            file.write(json.dumps(line, ensure_ascii=False) + "\n")

    def write(self, step: int, metrics: Metrics) -> None:
        """Send one line of metrics to the file, the trackers and the screen."""
        # JSON has no infinity, so a value that is not finite is written as null.
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        line = {name: finite.get(name) for name in metrics}
        self.append("metrics.jsonl", {"step": step} | line)
        for send in self.trackers:
            send(finite, step)

        bar_shows_it = "loss" in metrics and not self.bar.disable and sys.stdout.isatty()
        if not bar_shows_it:
            shown = [f"{name} {_rounded(value)}" for name, value in metrics.items()]
            self.say(f"step {step}/{self.steps}: {', '.join(shown)}")

    def say(self, text: str) -> None:
        with suppress(OSError):  # the terminal has gone, or Ctrl-C has ended `| tee`, and the save is still to come
            say(text)

    def show(self, loss: float, speed: float) -> None:
        self.bar.set_postfix_str(f"loss {loss:.4f}, {speed:,.0f} tokens/s")


def read_metrics(folder: Path) -> list[Line]:
    path = folder / "metrics.jsonl"
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.is_file() else []


def _rounded(value: float) -> str:
    """Show four digits, but a large number in full, which reads better than an exponent."""
    return f"{value:,.0f}" if abs(value) > 999 else f"{value:.4g}"


def rewind(path: Path, step: int) -> None:
    """Truncate a file to the lines that came before the checkpoint after `step`."""
    kept_bytes = 0
    with path.open("r+b") as file:
        for text in file:
            line = _whole_line(text)
            if line is None or not _precedes_checkpoint(line, step):
                break
            kept_bytes += len(text)
        file.truncate(kept_bytes)


def _whole_line(text: bytes) -> Line | None:
    """Parse a line. Return None for one that a kill has cut short."""
    try:
        return json.loads(text) if text.endswith(b"\n") else None
    except ValueError:
        return None


def _precedes_checkpoint(line: Line, step: int) -> bool:
    """A step's rollouts and its training line come before its checkpoint. Its evaluation and samples come after."""
    if line["step"] == step:
        return "advantage" in line if "reply" in line else "loss" in line
    return line["step"] < step
