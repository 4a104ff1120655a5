"""What a run shows: the plot and the table, the trackers with their real libraries, and the bar on a terminal."""

import json
import os
import re
import shutil
import signal
import struct
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pytest

import report
import tiny
from resuming import signal_in_step
from tiny import train
from train import fit

RECIPE = {"batch_size": 4, "max_steps": 6, "learning_rate": 3e-3, "logging_steps": 1, "val_size": 2, "eval_steps": 2}


def made_up(folder, losses, **options):
    folder.mkdir()
    (folder / "run.json").write_text(json.dumps({"options": {"seed": 1, "output_dir": str(folder)} | options}))
    lines = [{"step": step, "loss": loss + 1, "eval_loss": loss, "grad_norm": None} for step, loss in enumerate(losses)]
    return tiny.write_rows(folder / "metrics.jsonl", lines).parent


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["report.py", *arguments])
        try:
            report.main()
        except SystemExit as stop:
            return stop.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return call


def test_whatever_a_run_logged_is_drawn(tmp_path, command):
    (tmp_path / "a").mkdir()
    lines = [{"step": n, "eval_reward": n % 2, "my $x^$": n, "elapsed": n, "note": "text"} for n in range(3)]
    tiny.write_rows(tmp_path / "a" / "metrics.jsonl", lines)
    status, output, _ = command("a", "--out", "a.svg")
    drawn = set(re.findall(r"<!-- (.*) -->", (tmp_path / "a.svg").read_text()))
    assert status == 0 and {"evaluation reward", "my $x^$"} <= drawn and not {"elapsed", "note"} & drawn
    assert re.search(r"best eval_reward +1.0000 \(step 1\)", output)


def test_the_table_has_the_options_that_differ_and_the_losses(tmp_path, command):
    made_up(tmp_path / "a", [3, 1, 2], learning_rate=0.1, data=["x", "y"])
    with (made_up(tmp_path / "b$^$", [3, 2.5], learning_rate=0.2, data=["x"]) / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "lo')  # it is still running
    status, output, _ = command("a", "b$^$")
    assert status == 0 and (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert [re.split(r"  +", line) for line in output.splitlines()[:-1]] == [
        ["", "a", "b$^$"],
        ["learning_rate", "0.1", "0.2"],
        ["data", "x y", "x"],
        ["best eval_loss", "1.0000 (step 1)", "2.5000 (step 1)"],
        ["final eval_loss", "2.0000", "2.5000"],
        ["final loss", "3.0000", "3.5000"],
    ]


def test_a_plot_that_was_edited_is_kept(tmp_path, command):
    made_up(tmp_path / "a", [3, 1])
    (tmp_path / "curves.png").write_text("with my arrows")
    assert command("a")[0] == command("a")[0] == 0
    assert [path.read_text() for path in tmp_path.glob("curves.png?*")] == ["with my arrows"]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_each_panel_draws_what_was_logged(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
    report.draw([made_up(tmp_path / "a", []), made_up(tmp_path / "b", [3, 1])], tmp_path / "out.png")
    drawn = {axes.get_title(): [list(line.get_ydata()) for line in axes.lines] for axes in figures[0].axes}
    assert drawn == {"training loss": [[], [4, 2]], "evaluation loss": [[], [3, 1]]}
    legend = [text.get_text().strip() for text in figures[0].legends[0].texts]
    assert legend == [str(tmp_path / "a"), str(tmp_path / "b")]


@pytest.mark.parametrize(
    ("arguments", "message"), [("absent", "has no metrics.jsonl"), ("a --out x.bogus", "bogus"), ("a", "pip install")]
)
def test_a_mistake_gives_one_message(tmp_path, command, monkeypatch, arguments, message):
    made_up(tmp_path / "a", [1])
    if message == "pip install":
        monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    status, _, errors = command(*arguments.split())
    assert status == 2 and errors.count("error: ") == 1 and message in errors


def hide(module):
    sys.modules[module] = None


def test_a_missing_tracker_is_found_before_anything_is_written(tmp_path, llama, rows):
    options = {"model": llama, "data": rows, "output_dir": tmp_path / "out", "report_to": "tensorboard"}
    assert "pip install tensorboard" in train(**options, before=partial(hide, "tensorboard"), status=2).output
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    home = tmp_path_factory.mktemp("wandb")
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "CONFIG_DIR": home, "DATA_DIR": home}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(f"WANDB_{name}", str(value))
        yield


@pytest.fixture(scope="module")
def resumed(tmp_path_factory, llama, rows, offline):
    """A run that logged five steps, went back to its checkpoint after the second, and finished."""
    folder = tmp_path_factory.mktemp("resumed")
    options = {"model": llama, "data": rows, "output_dir": folder, "report_to": ["tensorboard", "wandb"], **RECIPE}
    train(**options, save_steps=2, save_total_limit=0, before=partial(signal_in_step, 5), status=128 + signal.SIGTERM)
    for step in (4, 5):
        shutil.rmtree(folder / f"checkpoint-{step}")
    assert "after step 2" in train(**options).output
    return folder


def logged_out():
    import wandb

    def refuse(**_):
        raise wandb.errors.UsageError("No API key configured.")

    wandb.init = refuse


def test_with_wandb_a_mistake_still_gives_one_message(tmp_path, llama, rows, offline):
    options = RECIPE | {"model": llama, "data": rows, "output_dir": tmp_path, "learning_rate": 1e30}
    assert train(**options, report_to="wandb", status=2).output.count("is not finite") == 1


def test_a_tracker_that_cannot_start_costs_no_run(tmp_path, llama, rows, offline):
    output = train(model=llama, data=rows, output_dir=tmp_path, report_to="wandb", before=logged_out, **RECIPE).output
    assert output.count("wandb login") == 1 and tiny.weights_in(tmp_path)


def signal_the_whole_group_in_step_3():
    """As SLURM does. wandb's service is in the group, and is gone before the step is logged."""

    def watch(run, step):
        if step == 3:
            os.killpg(0, signal.SIGTERM)
            time.sleep(1)

    os.setpgid(0, 0)
    tiny.WATCHERS.append(watch)


def test_a_signal_that_ends_wandbs_service_too_still_saves(tmp_path, llama, rows, offline):
    options = RECIPE | {"model": llama, "data": rows, "output_dir": tmp_path, "report_to": "wandb"}
    result = train(**options, before=signal_the_whole_group_in_step_3, status=None)
    assert result.statuses == [143] and "Stopped and saved after step 3" in result.output, result.output
    assert tiny.weights_in(tmp_path / "checkpoint-3") and len(tiny.logged(tmp_path)) == 3


def test_a_run_leaves_no_thread_behind_even_if_a_tracker_fails_to_start(tmp_path, llama, rows, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace())  # it has no `init`
    before = set(threading.enumerate())
    fit(model=llama, data=rows, output_dir=tmp_path, max_steps=1, device="cpu", report_to=["tensorboard", "wandb"])
    assert list(tmp_path.glob("tensorboard/events*")) and set(threading.enumerate()) <= before


@pytest.mark.parametrize(("key", "steps"), [("loss", [1, 2, 3, 4, 5, 6]), ("eval_loss", [0, 2, 4, 6])])
def test_tensorboard_shows_one_curve_after_a_resume(resumed, key, steps):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(resumed / "tensorboard")).Reload().Scalars(key)
    assert [event.step for event in events] == steps
    assert [event.value for event in events] == pytest.approx(tiny.logged(resumed, key))


def wandb_records(path):
    """An offline run is a LevelDB log: blocks of 32 KiB, in which each piece of a record has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""


def test_wandb_gets_one_run_and_one_curve_after_a_resume(resumed):
    records = [record for path in sorted(resumed.glob("wandb/offline-*/*.wandb")) for record in wandb_records(path)]
    ids = [record.run.run_id for record in records if record.HasField("run")]
    assert len(ids) >= 2 and set(ids) == {json.loads((resumed / "run.json").read_text())["id"]}
    assert any(record.metric.step_metric == "step" for record in records)
    lines = [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item} for record in records]
    for key in ("loss", "eval_loss"):
        assert {line["step"]: line[key] for line in lines if key in line} == report.curve(resumed, key)


def on_terminal(name):
    terminal = os.open(name, os.O_WRONLY | os.O_NOCTTY)
    os.dup2(terminal, 1)
    os.dup2(terminal, 2)


def test_a_terminal_gets_one_bar_and_a_file_gets_lines(tmp_path, llama, rows):
    import pty
    import termios
    from concurrent.futures import ThreadPoolExecutor

    def read_all():
        data = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while part := os.read(screen, 4096):
                data += part
        return data.decode()

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with ThreadPoolExecutor(1) as thread, open(terminal, "wb"):
        reading = thread.submit(read_all)
        before = partial(on_terminal, os.ttyname(terminal))
        train(model=llama, data=rows, output_dir=tmp_path / "a", ranks=2, before=before, **RECIPE)
    os.close(screen)
    shown = reading.result()
    finished = r"100%\S+ 6/6 \[[\d:]+<[\d:]+, loss [\d.]+, [\d,]+ tokens/s\]\r\n"
    bars = re.findall(finished + r"(?!\rEvaluating)", shown)  # that bar opens a line below, for a moment
    assert len(bars) == 1 and "step 6/6: eval_loss" in shown and "step 6/6: loss" not in shown, shown

    plain = train(model=llama, data=rows, output_dir=tmp_path / "b", **RECIPE).output
    assert "step 6/6: loss" in plain and "%|" not in plain
