"""--report_to: send each line of metrics to TensorBoard or Weights & Biases too."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from run import Interrupted, Run
from support import first_line, log, need, ranks
from support.log import Metrics, Tracker
from support.options import Options
from support.runs import manifest


def check(options: Options) -> None:
    """Find a missing library now, before the weights are fetched."""
    for name in options.report_to:
        if name != "none":
            need(name, f"--report_to {name}")


def connect(run: Run) -> None:
    if ranks.rank() > 0:
        return
    if "tensorboard" in run.options.report_to:
        with _tolerating("TensorBoard did not start"):
            run.log.trackers.append(_until_it_fails(_tensorboard(run)))
    if "wandb" in run.options.report_to:
        with _tolerating("wandb did not start", "Run `wandb login`, or set WANDB_MODE=offline. "):
            run.log.trackers.append(_until_it_fails(_wandb(run)))


def _tensorboard(run: Run) -> Tracker:
    from torch.utils.tensorboard import SummaryWriter

    # The writer names its own file, so ours is known by an ending.
    ending = f".plaintune-{os.urandom(4).hex()}"
    writer = SummaryWriter(run.folder / "tensorboard", purge_step=run.step, filename_suffix=ending)
    run.log.callback(_tolerating("TensorBoard did not close")(writer.close))
    manifest.add(run.folder, [f"tensorboard/{path.name}" for path in run.folder.glob(f"tensorboard/*{ending}")])

    def send(metrics: Metrics, step: int) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)

    # Purging hides what a killed run logged from this step on, which includes the one line that still holds.
    for line in log.read_metrics(run.folder)[-1:]:
        if line.pop("step") == run.step:
            send({name: value for name, value in line.items() if value is not None}, run.step)
    return send


def _wandb(run: Run) -> Tracker:
    wandb = need("wandb", "--report_to wandb")
    # An argument would override wandb's own variable, so each is given only where that is not set.
    defaults = {
        "WANDB_RUN_ID": {"run_id": run.record["id"]},
        "WANDB_NAME": {"run_name": run.folder.resolve().name},
        "WANDB_DIR": {"root_dir": str(run.folder.resolve())},
        "WANDB_RESUME": {"resume": "allow"},
        "WANDB_CONSOLE": {"console": "off"},  # the screen shows samples, and errors that quote rows
    }
    settings: dict[str, Any] = {"x_disable_meta": True}  # it has the command line as typed, with any URL's password
    for variable, default in defaults.items():
        if not os.environ.get(variable):
            settings |= default
    config = {name: _without_folders(value) for name, value in run.record["options"].items()}
    theirs = wandb.init(config=config, settings=settings)

    def finish(failure: type[BaseException] | None, *_: object) -> None:
        with _tolerating("wandb did not close"):
            theirs.finish(exit_code=1 if failure and failure is not Interrupted else 0)

    run.log.push(finish)  # its own __exit__ prints a traceback
    theirs.define_metric("*", step_metric="step")  # wandb's own counter cannot go back to a checkpoint
    return lambda metrics, step: theirs.log(metrics | {"step": step})


def _without_folders(value: Any) -> Any:
    """Cut each absolute path in an option's value to its last part."""
    if isinstance(value, list | tuple):
        return [_without_folders(item) for item in value]
    if isinstance(value, str) and re.match(r"(file://|~\w*)?/[^/\s]+/", value):
        return Path(value).name
    return value


def _until_it_fails(send: Tracker) -> Tracker:
    is_working = True

    def send_safely(metrics: Metrics, step: int) -> None:
        nonlocal is_working
        if is_working:
            is_working = False
            with _tolerating("A tracker has failed, and is sent nothing more"):
                send(metrics, step)
                is_working = True

    return send_safely


@contextmanager
def _tolerating(problem: str, advice: str = "") -> Iterator[None]:
    """Turn a failure into a warning. A tracker only gets a copy of the metrics, so it is not worth a run."""
    try:
        yield
    except Exception as error:
        log.warn(f"{problem} ({first_line(error)}). {advice}metrics.jsonl has every line.")
