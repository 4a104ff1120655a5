"""What a run shows and keeps: the progress bar, metrics.jsonl, samples.jsonl, replies.jsonl and the trackers."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from support import first_line, need, printable, ranks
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
        """Means since the last line. Speed counts only the time in steps, not evaluation or saving."""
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
        """The run's last line, under Trainer's names."""
        return {
            "train_runtime": self.elapsed,
            "train_samples_per_second": self.examples / self.elapsed,
            "train_steps_per_second": self.step / self.elapsed,
            "train_loss": self.loss_sum / self.step,
        }


def say(text: str, is_printable: bool = False) -> None:
    """`is_printable` is for text that has been through `printable` already, and then been given colours."""
    if ranks.rank() == 0:
        tqdm.write(text if is_printable else printable(text))  # print would break up a bar
        sys.stdout.flush()


def warn(text: str, any_rank: bool = False) -> None:
    if any_rank or ranks.rank() == 0:
        with suppress(BrokenPipeError):  # whatever read it may have been stopped by the signal that stops the run
            tqdm.write(f"warning: {printable(text)}", sys.stderr)


class _Bar(tqdm):
    # tqdm's thread would outlive the run. It only wakes bars that skip updates, and with miniters=1 these skip none.
    monitor_interval = 0


def bar(description: str, total: int, **settings: Any) -> tqdm:
    """Shown on the first rank, where there is a terminal. `settings` are tqdm's."""
    disable = None if ranks.rank() == 0 else True  # with None, tqdm looks for the terminal
    settings.setdefault("miniters", 1)
    return _Bar(desc=description, total=total, disable=disable, dynamic_ncols=True, **settings)


def check_trackers(names: tuple[str, ...]) -> None:
    """Find a missing library now, before anything is fetched or written."""
    for name in names:
        if name != "none":
            need(name, f"--report_to {name}")


class Log(ExitStack):
    """Only the first rank writes. A resumed run first drops the lines that it is going to write again."""

    def __init__(self, record: dict[str, Any], step: int, steps: int) -> None:
        """`record` is what run.json holds, and `step` of the run's `steps` are done already."""
        super().__init__()
        self.folder = Path(record["options"]["output_dir"])
        self.steps = steps
        self.trackers: list[Tracker] = []
        self._claimed: set[str] = set()
        if ranks.rank() == 0:
            self._start(record, step)
        self.bar = self.enter_context(bar("Training", steps, initial=step, bar_format=_BAR_LAYOUT))

    def _start(self, record: dict[str, Any], step: int) -> None:
        for name in manifest.listed(self.folder) & {"samples.jsonl", "replies.jsonl"}:
            rewind(self.folder / name, step)
        manifest.claim(self.folder, "metrics.jsonl")
        last = rewind(self.folder / "metrics.jsonl", step)

        report_to = record["options"]["report_to"]
        if "tensorboard" in report_to:
            with _tolerating("TensorBoard did not start"):
                self.connect_tensorboard(step, last)
        if "wandb" in report_to:
            with _tolerating("wandb did not start", "Run `wandb login`, or set WANDB_MODE=offline. "):
                self.connect_wandb(record)

    def connect_tensorboard(self, step: int, last: Line) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # The writer names its own file, so ours is known by an ending.
        ending = f".plaintune-{os.urandom(4).hex()}"
        writer = SummaryWriter(self.folder / "tensorboard", purge_step=step, filename_suffix=ending)
        self.callback(_tolerating("TensorBoard did not close")(writer.close))
        manifest.add(self.folder, [f"tensorboard/{path.name}" for path in self.folder.glob(f"tensorboard/*{ending}")])

        def send(metrics: Metrics, step: int) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)

        # Purging hides what a killed run logged from this step on, which includes the one line that still holds.
        if last.pop("step", None) == step:
            finite = {name: value for name, value in last.items() if value is not None}
            send(finite, step)
        self.trackers.append(send)

    def connect_wandb(self, record: dict[str, Any]) -> None:
        wandb = need("wandb", "--report_to wandb")
        run = wandb.init(
            id=record["id"],
            name=self.folder.name,
            dir=self.folder,
            config=record["options"],
            resume="allow",
        )

        def finish(failure: type[BaseException] | None, *_: object) -> None:
            with _tolerating("wandb did not close"):
                run.finish(exit_code=1 if failure else 0)

        def send(metrics: Metrics, step: int) -> None:
            run.log(metrics | {"step": step})

        self.push(finish)  # the run's own __exit__ prints a traceback
        run.define_metric("*", step_metric="step")  # wandb's own counter cannot go back to a checkpoint
        self.trackers.append(send)

    def append(self, name: str, line: Line) -> None:
        if ranks.rank() > 0:
            return
        if name not in self._claimed:
            manifest.claim(self.folder, name)
            self._claimed.add(name)
        with (self.folder / name).open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, ensure_ascii=False) + "\n")

    def write(self, step: int, metrics: Metrics) -> None:
        """One line of metrics: to the file, to the trackers and to the screen."""
        # JSON has no infinity, so a value that is not finite is written as null.
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        line = {name: finite.get(name) for name in metrics}
        self.append("metrics.jsonl", {"step": step} | line)
        working = []
        for send in self.trackers:
            with _tolerating("A tracker has failed, and is sent nothing more"):
                send(finite, step)
                working.append(send)
        self.trackers = working

        bar_shows_it = "loss" in metrics and not self.bar.disable and sys.stdout.isatty()
        if not bar_shows_it:
            shown = [f"{name} {_rounded(value)}" for name, value in metrics.items()]
            self.say(f"step {step}/{self.steps}: {', '.join(shown)}")

    def say(self, text: str) -> None:
        with suppress(BrokenPipeError):  # Ctrl-C also ends `| tee`, and the save or the export is still to come
            say(text)

    def show(self, loss: float, speed: float) -> None:
        self.bar.set_postfix_str(f"loss {loss:.4f}, {speed:,.0f} tokens/s")


@contextmanager
def _tolerating(problem: str, advice: str = "") -> Iterator[None]:
    """A tracker only gets a copy of the metrics, so nothing that happens to it is worth a run."""
    try:
        yield
    except Exception as error:
        warn(f"{problem} ({first_line(error)}). {advice}metrics.jsonl has every line.")


def _rounded(value: float) -> str:
    """Four digits, but a large number in full, which reads better than an exponent."""
    return f"{value:,.0f}" if abs(value) > 999 else f"{value:.4g}"


def rewind(path: Path, step: int) -> Line:
    """Cut a file back to the checkpoint after `step`, and return the last line that stays."""
    if not path.exists():
        return {}

    last = {}
    kept_bytes = 0
    with path.open("r+b") as file:
        for text in file:
            line = _whole_line(text)
            if line is None or not _precedes_checkpoint(line, step):
                break
            last = line
            kept_bytes += len(text)
        file.truncate(kept_bytes)
    return last


def _whole_line(text: bytes) -> Line | None:
    """None for a line that a kill has cut short."""
    try:
        return json.loads(text) if text.endswith(b"\n") else None
    except ValueError:
        return None


def _precedes_checkpoint(line: Line, step: int) -> bool:
    """A step's training line comes before its checkpoint. Its evaluation and its samples come after."""
    if line["step"] == step:
        return "loss" in line and "reply" not in line
    return line["step"] < step
