"""Stopping, killing and resuming, against unbroken runs; and what may happen to an output folder."""

import errno
import fcntl
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
import torch

import tiny
from bench import kills
from product import copied
from resuming import (
    assert_same_run,
    contents,
    flip_last_byte,
    in_step,
    in_turn,
    names,
    on_call,
    refusal,
    run_each,
    signal_in_step,
    throw,
    wait_until,
)
from support import UserError, files
from support.options import Options
from support.runs import output_folder
from tiny import logged, train, weights_in

STEPS = 6  # three epochs of 9 rows, each a full step and a short one
RECIPE = {
    "device": "cpu", "precision": "fp32", "batch_size": 6, "num_train_epochs": 3, "val_size": 1, "warmup_steps": 1,
    "learning_rate": 3e-3, "adam_epsilon": 1e-4, "weight_decay": 0.1, "logging_steps": 1, "eval_steps": 3,
    "save_steps": 2,
}  # fmt: skip


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    model = tiny.make_model(folder / "model", num_hidden_layers=1, tie_word_embeddings=True)
    return RECIPE | {"model": model, "data": tiny.write_rows(folder / "rows.jsonl", tiny.make_rows(10))}


@pytest.fixture(scope="module")
def kinds(base, pairs):
    lora = {"lora_rank": 2, "add_special_tokens": "stone river"}  # an added token's rows are trained too
    return {"full": base, "lora": base | lora, "dpo": base | {"data": pairs}, "fp16": base | {"precision": "fp16"}}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, kinds):
    root = tmp_path_factory.mktemp("unbroken")
    in_turn([(options | {"output_dir": root / kind}, None) for kind, options in kinds.items()])
    return root


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("stopped")
    train(**base, output_dir=folder, before=partial(signal_in_step, 5), status=143)
    return folder


@pytest.fixture
def stopped(tmp_path, stopped_once):
    """A run with checkpoint-4 and checkpoint-5."""
    return shutil.copytree(stopped_once, tmp_path / "out")


@pytest.mark.parametrize("ranks", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_stop_at_every_step_changes_no_bit(tmp_path, kinds, ranks):
    commands = []
    for kind, options in kinds.items():  # a line of metrics spans two steps, so half of the stops fall within one
        options = options | {"dropout": 0.1, "lora_dropout": 0.1, "logging_steps": 2, "save_steps": STEPS}
        commands += [(options | {"output_dir": tmp_path / "whole" / kind}, None)]
        commands += [(options | {"output_dir": tmp_path / kind}, stop) for stop in [*range(1, STEPS + 1), None]]
    assert in_turn(commands, ranks).output.count("Resuming from") == STEPS * len(kinds)
    for kind in kinds:
        assert_same_run(tmp_path / kind, tmp_path / "whole" / kind)
        ours, theirs = (folder / kind / f"checkpoint-{STEPS}" for folder in (tmp_path, tmp_path / "whole"))
        torch.testing.assert_close(*(weights_in(path, "*.safetensors") for path in (ours, theirs)), atol=0, rtol=0)
        scalers = [json.loads((path / "state.json").read_text())["scaler"] for path in (ours, theirs)]
        assert scalers[0] == scalers[1] and bool(scalers[0]) == (kind == "fp16")


@pytest.mark.slow
def test_a_stop_at_every_step_with_a_new_layout_each_time(tmp_path, base, kinds, unbroken):
    layouts = [(2, {}), (0, {"micro_batch_tokens": 70}), (3, {}), (4, {"shard_size": 2}), (1, {"packing": False})]
    layouts += [(0, {"gradient_checkpointing": True}), (0, {})]
    for stop, (ranks, layout) in zip([*range(1, STEPS + 1), None], layouts, strict=True):
        in_turn([(options | layout | {"output_dir": tmp_path / kind}, stop) for kind, options in kinds.items()], ranks)
    for kind in ("full", "lora", "dpo"):
        assert_same_run(tmp_path / kind, unbroken / kind, atol=1e-5)
    folders = base["model"], tmp_path / "fp16", unbroken / "fp16"
    start, ours, theirs = (torch.cat([t.flatten() for t in weights_in(folder).values()]) for folder in folders)
    assert (ours - theirs).norm() < 0.02 * (theirs - start).norm()
    assert logged(tmp_path / "fp16", "step") == logged(unbroken / "fp16", "step")
    assert logged(tmp_path / "fp16") == pytest.approx(logged(unbroken / "fp16"), abs=0.005)


class Assorted(torch.optim.Optimizer):
    """Its state has every kind of entry, and each of them steers the update."""

    def __init__(self, parameters, has_plain_tensor):
        super().__init__(parameters, {"lr": RECIPE["learning_rate"]})
        self.has_plain_tensor = has_plain_tensor

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            if not state:
                state["slow.average"] = torch.zeros_like(parameter, dtype=torch.float64)
                state["history"] = parameter.new_zeros(3)
                state.update(count=0, decay=1.0, is_odd=False, ticks=torch.tensor(0))
                if self.has_plain_tensor:
                    state["plain"] = torch.zeros(2)
            assert [type(state[key]) for key in ("count", "decay", "is_odd")] == [int, float, bool]
            assert (state["slow.average"].dtype, state["ticks"].dtype) == (torch.float64, torch.int64)
            state.update(count=state["count"] + 1, decay=state["decay"] * 0.9, is_odd=not state["is_odd"])
            state["ticks"] += 2
            state["history"] += parameter.new_ones(3)
            state["slow.average"].lerp_(parameter.grad.double(), 0.3)

            size = state["decay"] * state["count"] + state["is_odd"] + state["ticks"].item()
            if self.has_plain_tensor:
                size += state["plain"].add_(torch.ones(2)).sum().item()
            parameter -= self.param_groups[0]["lr"] * size * state["slow.average"].float() * state["history"].mean()


def use_optimizer(kind, commands):
    def build(parameters, options):
        if kind == "stateless":
            return torch.optim.SGD(parameters.values(), lr=RECIPE["learning_rate"])
        return Assorted(parameters.values(), has_plain_tensor=kind == "plain")

    tiny.CUSTOMIZERS.append(lambda run: setattr(run, "make_optimizer", build))
    run_each(commands)


@pytest.mark.parametrize(("kind", "layouts"), [("any", [0, 2, 0]), ("plain", [2, 1]), ("stateless", [0, 0])])
def test_all_of_any_optimizers_state_is_restored_on_any_ranks(tmp_path, base, unbroken, kind, layouts):
    train(before=partial(use_optimizer, kind, [(base | {"output_dir": tmp_path / "whole"}, None)]))
    for ranks, stop in zip(layouts, [*range(2, len(layouts) + 1), None], strict=True):
        train(ranks=ranks, before=partial(use_optimizer, kind, [(base | {"output_dir": tmp_path / "out"}, stop)]))
    assert_same_run(tmp_path / "out", tmp_path / "whole", atol=1e-5)
    assert logged(tmp_path / "whole") != logged(unbroken / "full")


def test_dpo_keeps_the_starting_policy_as_its_reference_when_the_file_is_damaged(tmp_path, kinds, unbroken):
    in_turn([(kinds["dpo"] | {"output_dir": tmp_path}, 3)])
    flip_last_byte(next(tmp_path.glob("reference-*")))
    assert "Reference pass" in train(**kinds["dpo"], output_dir=tmp_path).output
    assert_same_run(tmp_path, unbroken / "dpo")


def signal_in_the_reference_pass():
    import losses

    on_call(losses, "reply_log_probs", partial(signal.raise_signal, signal.SIGUSR1))


@pytest.mark.parametrize("ranks", [0, 2])
def test_the_reference_pass_stops_on_a_signal_and_goes_on_from_there(tmp_path, kinds, unbroken, ranks):
    options = kinds["dpo"] | {"output_dir": tmp_path}
    output = train(**options, ranks=ranks, before=signal_in_the_reference_pass, status=128 + signal.SIGUSR1).output
    assert "Reference pass: 9 pairs" in output and "Stopped and saved the reference pass so far" in output
    assert "Reference pass: 3 pairs" in train(**options).output
    assert len(names(tmp_path, "reference-*")) == 1
    assert_same_run(tmp_path, unbroken / "dpo", atol=1e-5 if ranks else 0)


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_text("{")], ids=["lost", "damaged"])
def test_checkpoints_resume_without_run_json(stopped, base, unbroken, harm):
    identity = json.loads((stopped / "run.json").read_text())["id"]
    harm(stopped / "run.json")
    assert "--seed was 42" in refusal(base | {"seed": 7}, stopped)
    assert "after step 5" in train(**base, output_dir=stopped).output
    assert json.loads((stopped / "run.json").read_text())["id"] == identity
    assert_same_run(stopped, unbroken / "full")


def test_a_resume_under_changed_code_names_the_file(tmp_path, stopped, base):
    in_the_copy, copy = copied(tmp_path), tmp_path / "copy"
    with (copy / "losses.py").open("a") as file:
        file.write("# an edit\n")
    (copy / "unrelated.py").touch()
    (copy / ".#train.py").symlink_to("an editor's lock")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in ("init", "add .", "commit -m all", "rev-parse HEAD"):
        commit = subprocess.check_output([*git, *command.split()], cwd=copy, text=True).strip()

    before = json.loads((stopped / "run.json").read_text())["code"]
    assert "code has changed" not in train(**base, output_dir=shutil.copytree(stopped, tmp_path / "same")).output
    assert "was saved (losses.py)" in in_the_copy(**base, output_dir=stopped).output
    after = json.loads((stopped / "run.json").read_text())["code"]
    assert after["commit"] == commit and after["hash"] != before["hash"]


def write_the_optimizer_elsewhere(folder):
    """As a node does whose view of a network file system is out of date."""
    from support import ranks
    from support.models import weights

    def save(tensors, path, save=weights.save):
        is_astray = ranks.rank() == 1 and path.name.startswith("optimizer")
        save(tensors, folder / path.name if is_astray else path)

    weights.FILE_BYTES = 40_000
    weights.save = save


def test_a_shard_that_never_arrives_is_noticed_before_older_checkpoints_go(tmp_path, stopped, base):
    hook = partial(write_the_optimizer_elsewhere, tmp_path)
    output = train(**base, output_dir=stopped, ranks=2, save_total_limit=1, before=hook, status=2).output
    assert "optimizer-00002" in output and "is not there" in output
    assert names(stopped, "checkpoint-*") == ["checkpoint-4", "checkpoint-5"]


def test_no_temporary_folder_has_the_name_of_an_earlier_one(tmp_path):
    seen = []
    for _ in range(2):
        output_folder.write_together(tmp_path, seen.append, "checkpoint-1")
    assert seen[0] != seen[1]


def test_a_batch_size_given_per_device_is_kept_when_the_ranks_change(tmp_path, base, unbroken):
    options = {name: value for name, value in base.items() if name != "batch_size"} | {"per_device_train_batch_size": 3}
    first, second = tmp_path / "first", tmp_path / "second"
    in_turn([(options | {"output_dir": first}, 1)], ranks=2)
    train(**options, output_dir=second, resume_from_checkpoint=first / "checkpoint-1")
    train(**options, output_dir=first)
    assert_same_run(first, unbroken / "full", atol=1e-5)
    torch.testing.assert_close(weights_in(second), weights_in(first), atol=0, rtol=0)


def test_the_stored_checkpoint_of_format_1_resumes(tmp_path, monkeypatch):
    """Never make these files anew: a later format gets a folder of its own."""
    monkeypatch.chdir(shutil.copytree(tiny.ROOT / "tests" / "stored" / "format-1", tmp_path / "moved"))
    result = train(config="recipe.toml", output_dir="run")
    assert "after step 3" in result.output and "by an earlier version" in result.output
    assert "warning" not in result.output
    train(config="recipe.toml", output_dir="whole")
    assert_same_run(Path("run"), Path("whole"), atol=1e-5)


def test_a_stored_run_whose_tokens_differ_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tiny.ROOT / "tests" / "stored" / "format-1", tmp_path / "moved"))
    [path] = Path().glob("*.jsonl")
    first, second, *others = tiny.read_lines(path)
    tiny.write_rows(path, [first, second | {"system": "Be brief."}, *others])
    output = train(config="recipe.toml", output_dir="run", status=2).output
    assert "the training data's tokens differ (its files changed)" in output and "--allow_eval_overlap" in output
    assert Path("run/checkpoint-3").is_dir()


def test_the_stored_checkpoint_of_format_2_resumes_with_its_best_model(tmp_path, monkeypatch):
    """Never make these files anew. The model and the rows are those of format 1."""
    shutil.copytree(tiny.ROOT / "tests" / "stored", tmp_path / "moved")
    monkeypatch.chdir(tmp_path / "moved" / "format-2")
    assert "after step 3" in train(config="recipe.toml", output_dir="run").output
    train(config="recipe.toml", output_dir="whole")
    assert logged("run", "best_step") == [1]
    assert_same_run(Path("run"), Path("whole"), atol=1e-5)


def test_the_stored_checkpoint_of_format_3_resumes(tmp_path, monkeypatch):
    """Never make these files anew. The model and the rows are those of format 1."""
    shutil.copytree(tiny.ROOT / "tests" / "stored", tmp_path / "moved")
    monkeypatch.chdir(tmp_path / "moved" / "format-3")
    assert "after step 3" in train(config="recipe.toml", output_dir="run").output
    train(config="recipe.toml", output_dir="whole")
    assert_same_run(Path("run"), Path("whole"), atol=1e-5)


def test_checkpoints_load_in_transformers_and_peft(base, unbroken):
    from peft import PeftModel

    ids = torch.arange(20)[None]
    (start := tiny.oracle(base["model"])).resize_token_embeddings(tiny.VOCAB + 1)
    adapted = PeftModel.from_pretrained(start, unbroken / "lora" / "checkpoint-6")
    torch.testing.assert_close(adapted(ids).logits, tiny.oracle(unbroken / "lora")(ids).logits)
    saved, exported = tiny.oracle(unbroken / "full" / "checkpoint-6"), tiny.oracle(unbroken / "full")
    assert torch.equal(saved(ids).logits, exported(ids).logits)


@pytest.mark.slow
def test_a_few_sigkills(tmp_path, base):
    landed, distances = kills.torment(tmp_path, base["model"], kills=3, seed=1)
    assert landed.total() == 3 and max(distances) < 1e-5


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("model.safetensors", flip_last_byte),
        ("optimizer.safetensors", lambda path: os.truncate(path, 9000)),
        ("config.json", Path.unlink),
        ("state.json", lambda path: os.truncate(path, 100)),
        ("state.json", lambda path: path.write_text(path.read_text().replace('"step": 5', '"step": 3'))),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(stopped, base, unbroken, name, harm):
    harm(stopped / "checkpoint-5" / name)
    output = train(**base, output_dir=stopped).output
    assert f"checkpoint-5 is damaged ({name}" in output and "after step 4" in output
    assert names(stopped, "*checkpoint*") == ["checkpoint-4", "checkpoint-6", "damaged-checkpoint-5"]
    assert_same_run(stopped, unbroken / "full")


def test_with_every_checkpoint_damaged_the_run_starts_again(stopped, base, unbroken):
    for step, name in ((4, "model"), (5, "optimizer")):
        flip_last_byte(stopped / f"checkpoint-{step}" / f"{name}.safetensors")
    assert train(**base, output_dir=stopped, ranks=2).output.count("is damaged") == 2
    assert_same_run(stopped, unbroken / "full", atol=1e-5)


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def fill_the_log():
    from support import log

    on_call(log.Log, "append", partial(throw, OSError(errno.ENOSPC, "No space left on device")))


def test_a_full_disk_loses_nothing(stopped, base, unbroken):
    saved = contents(stopped / "checkpoint-4") | contents(stopped / "checkpoint-5")
    model_fits = (stopped / "checkpoint-5" / "model.safetensors").stat().st_size + 1000  # the moments are twice that
    for hook in (partial(limit_files, model_fits), fill_the_log):
        output = train(**base, output_dir=stopped, save_total_limit=1, before=hook, status=2).output
        assert "Earlier checkpoints are whole. Free some space" in output
        assert saved.items() <= contents(stopped).items() and not names(stopped, ".partial*")
    train(**base, output_dir=stopped, save_total_limit=1)
    assert names(stopped, "checkpoint-*") == ["checkpoint-6"]
    assert_same_run(stopped, unbroken / "full")


def test_another_recipe_data_or_model_is_refused_by_name(tmp_path, stopped, base):
    message = refusal(base | {"learning_rate": 0.01, "seed": 7}, stopped)
    assert "--learning_rate was 0.003 and is now 0.01; --seed was 42 and is now 7" in message
    (data := tmp_path / "rows.jsonl").write_text(base["data"].read_text().replace("red", "rod", 1))
    assert "the training data's tokens differ (--data changed)" in refusal(base | {"data": data}, stopped)
    assert "the starting model differs" in refusal(
        base | {"model": shutil.copytree(stopped / "checkpoint-4", tmp_path / "m")}, stopped
    )


def test_paths_and_logging_may_change(tmp_path, stopped, base, unbroken):
    moved = {"model": shutil.copytree(base["model"], tmp_path / "model"), "data": shutil.copy(base["data"], tmp_path)}
    with (stopped / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')  # as a kill may leave it
    moved["warmup_ratio"] = 0.5  # which does nothing beside warmup_steps
    changes = {"save_steps": 1, "cache_dir": tmp_path / "cache", "resume_from_checkpoint": True}
    assert "after step 5" in train(**base | moved | changes, output_dir=stopped).output
    assert_same_run(stopped, unbroken / "full")


def test_a_newer_format_is_refused(stopped, base):
    record = json.loads((stopped / "run.json").read_text())
    (stopped / "run.json").write_text(json.dumps(record | {"format_version": 99}))
    assert "has format 99, from a newer plaintune" in refusal(base, stopped)


def test_a_finished_run_is_left_alone(tmp_path, base, unbroken):
    before = contents(folder := shutil.copytree(unbroken / "full", tmp_path / "out"))
    assert "has finished already" in train(**base, output_dir=folder).output and contents(folder) == before
    assert "--num_train_epochs was 3.0 and is now 2.0" in refusal(base | {"num_train_epochs": 2}, folder)
    assert "would overwrite" in refusal(base | {"model": folder, "overwrite_output_dir": True}, folder)
    data = shutil.copy(base["data"], folder / "samples.jsonl")
    assert "would overwrite" in refusal(base | {"data": data, "overwrite_output_dir": True}, folder)


def test_other_peoples_files_are_kept(tmp_path, base):
    (tmp_path / "run.json").write_text('{"format_version": "2.0"}')
    (tmp_path / "thesis.tex").write_text("mine")
    assert "not from a plaintune run (run.json, thesis.tex)" in refusal(base, tmp_path)
    train(**base, output_dir=tmp_path, overwrite_output_dir=True)
    assert (tmp_path / "thesis.tex").read_text() == "mine"


def test_a_run_that_cannot_start_removes_only_a_folder_that_it_made(tmp_path, base):
    for folder in (tmp_path / "new", tmp_path):
        train(**base | {"data": "absent.jsonl"}, output_dir=folder, status=2)
    assert tmp_path.is_dir() and not (tmp_path / "new").exists()


def pause_in_step_2(flag):
    in_step(2, lambda: (flag.touch(), time.sleep(600)))


def test_a_live_run_is_not_disturbed_and_a_killed_one_holds_no_lock(tmp_path, base, unbroken):
    folder, flag = tmp_path / "out", tmp_path / "paused"
    [live] = tiny.start("train", base | {"output_dir": folder}, tmp_path / "log", before=partial(pause_in_step_2, flag))
    try:
        wait_until(flag.exists, live.is_alive)
        assert "Another run is writing" in refusal(base | {"overwrite_output_dir": True}, folder)
    finally:
        live.kill()
        live.join()
    train(**base, output_dir=folder)
    assert_same_run(folder, unbroken / "full")


def test_the_lock_is_a_plain_flock_as_in_earlier_versions_and_ends_with_the_claim(tmp_path):
    options = Options(output_dir=str(tmp_path))
    with (tmp_path / ".lock").open("a") as theirs:
        with output_folder.claim(options):
            with pytest.raises(BlockingIOError):
                fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with pytest.raises(UserError, match="Another run is writing"), output_folder.claim(options):
                pass
        fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(UserError, match="Another run is writing"), output_folder.claim(options):
            pass


def no_locks():
    fcntl.flock = lambda *_: throw(OSError(errno.ENOSYS, "Function not implemented"))


def test_a_file_system_without_locks(stopped, base, unbroken):
    train(**base, output_dir=stopped, before=no_locks)
    assert_same_run(stopped, unbroken / "full")


def die_on(module, function, name):
    def is_the_file(*arguments):
        return Path(arguments[-1]).name == name

    on_call(module, function, partial(signal.raise_signal, signal.SIGKILL), is_the_file)


def die_on_moving(name):
    die_on(os, "renames", name)


@pytest.mark.parametrize("name", ["optimizer.safetensors", "model.safetensors"])
def test_an_overwrite_that_is_killed_takes_nothing_from_the_old_run(tmp_path, base, unbroken, name):
    folder = shutil.copytree(unbroken / "full", tmp_path / "out")
    options = base | {"seed": 7, "overwrite_output_dir": True}
    train(**options, output_dir=folder, before=partial(die_on_moving, name), status=-9)
    assert "Resuming" not in train(**options, output_dir=folder).output
    train(**options, output_dir=tmp_path / "whole")
    assert_same_run(folder, tmp_path / "whole")
    assert names(folder) == names(tmp_path / "whole")


def test_a_resume_keeps_as_many_checkpoints_as_the_run_did(tmp_path, base):
    options = base | {"output_dir": tmp_path, "save_steps": 1}
    in_turn([(options | {"save_total_limit": 0}, 3), (options, None)])
    assert len(names(tmp_path, "checkpoint-*")) == STEPS


def test_going_back_to_a_named_checkpoint(tmp_path, base, unbroken):
    folder, options = tmp_path / "out", base | {"save_total_limit": 0}
    in_turn([(options | {"output_dir": folder}, 5)])
    assert "Cannot resume from absent" in refusal(options | {"resume_from_checkpoint": "absent"}, folder)
    options |= {"resume_from_checkpoint": folder / "checkpoint-2"}
    assert "--seed was 42" in refusal(options | {"seed": 7}, folder)
    output = in_turn([(options | {"output_dir": folder}, stop) for stop in (3, None)]).output
    assert "checkpoint-2, after step 2" in output and "checkpoint-3, after step 3" in output
    assert names(folder, "undone-*") == ["undone-checkpoint-4", "undone-checkpoint-5"]
    assert_same_run(folder, unbroken / "full")


def die_after_a_sharded_export():
    from support.models import weights

    weights.FILE_BYTES = 20_000
    die_on(files, "rename", "config.json")


def test_an_export_leaves_nothing_of_an_earlier_one(tmp_path, base, kinds, unbroken):
    train(**kinds["lora"], output_dir=tmp_path, save_strategy="no", before=die_after_a_sharded_export, status=-9)
    assert len(names(tmp_path, "model*")) > 3 and names(tmp_path, "adapter") and not names(tmp_path, "config.json")
    assert "holds another run" in refusal(base, tmp_path)  # its adapter is whole
    train(**base, output_dir=tmp_path, overwrite_output_dir=True)
    assert names(tmp_path) == names(unbroken / "full")
    assert_same_run(tmp_path, unbroken / "full")


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_even_with_saving_off(tmp_path, base, unbroken, number):
    hook = partial(signal_in_step, 4, number)
    output = train(**base, output_dir=tmp_path, save_strategy="no", before=hook, status=128 + number).output
    assert "Stopped and saved after step 4" in output and names(tmp_path, "checkpoint-*") == ["checkpoint-4"]
    torch.testing.assert_close(*(weights_in(f / "checkpoint-4") for f in (tmp_path, unbroken / "full")), atol=0, rtol=0)


def test_a_second_ctrl_c_stops_at_once(stopped, base):
    train(**base, output_dir=stopped, before=partial(signal_in_step, 6, signal.SIGINT, 2), status=130)
    assert names(stopped, "checkpoint-*") == ["checkpoint-4", "checkpoint-5"]


def an_hour_passes_in_step_3():
    clock = time.monotonic
    in_step(3, lambda: setattr(time, "monotonic", lambda: clock() + 3600))


def test_save_minutes_by_the_clock_of_any_rank(tmp_path, base):
    options = base | {"save_steps": 100, "save_minutes": 59}
    train(**options, output_dir=tmp_path, ranks=2, before=an_hour_passes_in_step_3)
    assert names(tmp_path, "checkpoint-*") == ["checkpoint-3", "checkpoint-6"]


def test_a_rank_that_dies_ends_the_others(stopped, base):
    result = train(**base, output_dir=stopped, ranks=2, before=partial(signal_in_step, 6, signal.SIGKILL), status=None)
    assert result.statuses == [1, -9] and names(stopped, "checkpoint-*") == ["checkpoint-4", "checkpoint-5"]


def ask_for_a_petabyte():
    in_step(6, lambda: torch.empty(2**50, dtype=torch.uint8))


def test_running_out_of_memory_on_one_rank_gives_advice(stopped, base):
    result = train(**base, output_dir=stopped, ranks=2, before=ask_for_a_petabyte, status=2)
    assert result.output.count("error: ") == 1 and "Out of memory. Lower --micro_batch_tokens" in result.output
    assert names(stopped, "checkpoint-*") == ["checkpoint-4", "checkpoint-5"]


def prepare_slowly():
    from datetime import timedelta

    from support import hub, ranks

    def dawdle():
        torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=0.05))
        time.sleep(0.5 * (ranks.rank() == 0))

    on_call(hub, "locate", dawdle)


def test_preparation_may_outlast_the_time_out_of_collectives(base):
    assert "Plan: 9 examples" in tiny.run("data", **base, ranks=2, before=prepare_slowly).output


@contextmanager
def torchrun(settings, options, log):
    command = [sys.executable, "-m", "torch.distributed.run", "--master_addr", "127.0.0.1", *tiny.flags(settings)]
    with log.open("w") as file:
        agent = subprocess.Popen([*command, tiny.ROOT / "train.py", *tiny.flags(options)], stdout=file, stderr=file)
    try:
        yield agent
    finally:
        agent.terminate()  # torchrun ends its workers
        with suppress(subprocess.TimeoutExpired):
            agent.wait(60)
        agent.kill()


@pytest.mark.slow
def test_two_nodes_with_their_own_caches_give_the_one_process_result(tmp_path, base, unbroken):
    group = {"nnodes": 2, "nproc_per_node": 1, "master_port": tiny.free_port()}

    def node(rank):
        options = base | {"output_dir": tmp_path / "out", "cache_dir": tmp_path / f"cache-{rank}"}
        return torchrun(group | {"node_rank": rank}, options, tmp_path / f"{rank}.log")

    with node(0) as first, node(1) as second:
        assert (first.wait(400), second.wait(400)) == (0, 0), (tmp_path / "0.log").read_text()
    assert names(tmp_path / "cache-0") and names(tmp_path / "cache-1")
    assert_same_run(tmp_path / "out", unbroken / "full", atol=1e-5)


@pytest.mark.slow
def test_torchrun_passes_on_a_signal_and_waits_for_the_save(tmp_path, base):
    folder, log = tmp_path / "out", tmp_path / "log"
    options = base | {"lr_scheduler_type": "constant", "save_strategy": "no", "eval_strategy": "no"}
    settings = {"nproc_per_node": 2, "master_port": tiny.free_port(), "signals_to_handle": "SIGTERM,SIGINT,SIGUSR1"}
    with torchrun(settings, options | {"output_dir": folder, "max_steps": 9999}, log) as agent:
        wait_until((folder / "metrics.jsonl").exists, lambda: agent.poll() is None)
        agent.send_signal(signal.SIGUSR1)
        agent.wait(400)
    [saved], steps = folder.glob("checkpoint-*"), len(logged(folder))
    assert f"Stopped and saved after step {steps}." in log.read_text()
    train(**options, output_dir=tmp_path / "whole", max_steps=steps)
    torch.testing.assert_close(weights_in(saved), weights_in(tmp_path / "whole"), atol=1e-5, rtol=0)
