"""What a run shows and keeps: the progress bar, metrics.jsonl, samples.jsonl and the trackers."""

import json
import math
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from support import UserError, need, ranks


@dataclass
class Progress:
    """Where a run stands. A checkpoint keeps it, so a resumed run logs what an unbroken one would."""

    step: int = 0
    tokens: int = 0
    examples: int = 0
    skipped: int = 0  # fp16 steps whose gradients overflowed
    elapsed: float = 0.0
    loss_sum: float = 0.0
    unlogged: dict[str, float] = field(default_factory=dict)  # sums over the steps since the last line

    def add(self, sums: dict[str, float], examples: int, tokens: int, seconds: float, elapsed: float) -> None:
        self.step, self.tokens, self.examples = self.step + 1, self.tokens + tokens, self.examples + examples
        self.elapsed, self.loss_sum = elapsed, self.loss_sum + sums["loss"]
        for name, value in (sums | {"steps": 1, "tokens": tokens, "seconds": seconds}).items():
            self.unlogged[name] = self.unlogged.get(name, 0) + value

    def line(self, latest: dict[str, float], peak_flops: float) -> dict[str, float]:
        """Means since the last line. Speed counts only the time in steps, not evaluation or saving."""
        sums, self.unlogged = self.unlogged, {}
        steps, tokens, seconds, flops = (sums.pop(name) for name in ("steps", "tokens", "seconds", "flops"))
        line = {name: value / steps for name, value in sums.items()} | latest
        line |= {"tokens": self.tokens, "elapsed": self.elapsed, "tokens_per_second": tokens / seconds}
        line |= {"mfu": flops / seconds / peak_flops} if peak_flops else {}
        return line | ({"skipped_steps": self.skipped} if self.skipped else {})

    def summary(self) -> dict[str, float]:
        counts = {"samples": self.examples, "steps": self.step}
        speeds = {f"train_{name}_per_second": count / self.elapsed for name, count in counts.items()}
        return {"train_runtime": self.elapsed} | speeds | {"train_loss": self.loss_sum / self.step}


def say(text: str) -> None:
    if ranks.rank() == 0:
        tqdm.write(text)
        sys.stdout.flush()


def warn(text: str) -> None:
    if ranks.rank() == 0:
        tqdm.write(f"warning: {text}", sys.stderr)


def bar(description: str, total: int, **settings: Any) -> tqdm:
    """Shown on the first rank, where there is a terminal."""
    return tqdm(desc=description, total=total, disable=True if ranks.rank() else None, dynamic_ncols=True, **settings)


def check_trackers(names: tuple[str, ...]) -> None:
    for name in set(names) - {"none"}:
        need(name, f"--report_to {name}")


class Log(ExitStack):
    """Only the first rank writes. A resumed run first drops the lines that it is going to write again."""

    def __init__(self, record: dict[str, Any], step: int, steps: int) -> None:
        super().__init__()
        self.folder, self.steps = Path(record["options"]["output_dir"]), steps
        self.trackers: list[Callable[[dict[str, float], int], None]] = []
        if ranks.rank() == 0:
            rewind(self.folder / "samples.jsonl", step)
            last = rewind(self.folder / "metrics.jsonl", step)
            if "tensorboard" in record["options"]["report_to"]:
                self.connect_tensorboard(step, last)
            if "wandb" in record["options"]["report_to"]:
                self.connect_wandb(record)
        layout = "{l_bar}{bar}| {n}/{total} [{elapsed}<{remaining}{postfix}]"  # fits 80 columns
        self.bar = self.enter_context(bar("Training", steps, initial=step, bar_format=layout))

    def connect_tensorboard(self, step: int, last: dict[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        def send(metrics: dict[str, float], step: int) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)

        # Purging hides what a killed run logged from this step on, which includes the one line that still holds.
        writer = self.enter_context(SummaryWriter(self.folder / "tensorboard", purge_step=step))
        if last.pop("step", None) == step:
            send({name: value for name, value in last.items() if value is not None}, step)
        self.trackers.append(send)

    def connect_wandb(self, record: dict[str, Any]) -> None:
        wandb = need("wandb", "--report_to wandb")
        settings = {"id": record["id"], "name": self.folder.name, "dir": self.folder, "config": record["options"]}
        try:
            run = wandb.init(resume="allow", **settings)
        except wandb.Error as error:
            raise UserError(f"wandb did not start: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
        self.push(lambda failure, *_: run.finish(int(bool(failure))))  # its own __exit__ prints a traceback
        run.define_metric("*", step_metric="step")  # wandb's own counter cannot go back to a checkpoint
        self.trackers.append(lambda metrics, step: run.log(metrics | {"step": step}))

    def append(self, name: str, line: dict[str, Any]) -> None:
        if ranks.rank() == 0:
            with (self.folder / name).open("a", encoding="utf-8") as file:
                file.write(json.dumps(line, ensure_ascii=False) + "\n")

    def write(self, step: int, metrics: dict[str, float]) -> None:
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        self.append("metrics.jsonl", {"step": step} | dict.fromkeys(metrics) | finite)  # JSON has no infinity
        for send in self.trackers:
            send(finite, step)
        if "loss" not in metrics or self.bar.disable or not sys.stdout.isatty():  # else the bar shows it
            shown = [f"{name} {value:{',.0f' if abs(value) > 999 else '.4g'}}" for name, value in metrics.items()]
            self.say(f"step {step}/{self.steps}: {', '.join(shown)}")

    def say(self, text: str) -> None:
        with suppress(BrokenPipeError):  # Ctrl-C also ends `| tee`, and the save or the export is still to come
            say(text)

    def advance(self, loss: float, speed: float) -> None:
        self.bar.set_postfix_str(f"loss {loss:.4f}, {speed:,.0f} tokens/s", refresh=False)
        self.bar.update()


def rewind(path: Path, step: int) -> dict[str, Any]:
    """Cut a file back to the checkpoint after `step`, and return the last line that stays.

    A step's training line comes before its checkpoint; its evaluation and its samples come after.
    """
    last = {}
    if path.exists():
        with path.open("r+b") as file:
            end = 0
            with suppress(ValueError):  # a kill may have cut the last line short
                for text in file:
                    line = json.loads(text)
                    is_done = line["step"] < step or (line["step"] == step and "loss" in line)
                    if not text.endswith(b"\n") or not is_done:
                        break
                    end, last = end + len(text), line
            file.truncate(end)
    return last
