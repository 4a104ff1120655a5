"""A run removes only what a run wrote, and never reads its own output as data."""

import json
import os
import shutil
from functools import partial

import pytest
import torch

import tiny
from resuming import contents, names, on_call, refusal, signal_in_step, throw
from tiny import train, weights_in

USERS = """
    reference-photos/cat.jpg adapter/notes.md tensorboard/events.out.tfevents.1.mine checkpoint-2/notes.md
    checkpoint-99/mine.txt best-ideas/a.txt model-card.md samples.csv
""".split()  # noqa: SIM905


@pytest.fixture
def base(llama, rows):
    return {"model": llama, "data": rows, "max_steps": 2, "save_steps": 1}


def scatter(folder, files):
    for name in files:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"my {name}")


def test_overwriting_removes_all_of_the_old_run_and_nothing_else(tmp_path, base):
    out, fresh = tmp_path / "out", tmp_path / "fresh"
    best = {"val_size": 1, "eval_steps": 1, "load_best_model_at_end": True}
    train(**base, **best, output_dir=out, lora_rank=2, report_to="tensorboard")
    scatter(out, USERS)
    for folder in (out, fresh):
        train(**base | {"max_steps": 1}, output_dir=folder, overwrite_output_dir=True)
    files, wanted = ({str(path.relative_to(folder)) for path in contents(folder)} for folder in (out, fresh))
    assert files == wanted | set(USERS)
    assert all((out / name).read_text() == f"my {name}" for name in USERS)


def test_old_checkpoints_go_but_a_note_in_one_stays(tmp_path, base):
    options = base | {"max_steps": 4, "output_dir": tmp_path}
    train(**options, before=partial(signal_in_step, 1), status=143)
    scatter(tmp_path, ["checkpoint-1/notes.md"])
    train(**options, save_total_limit=1)
    assert names(tmp_path, "checkpoint-*") == ["checkpoint-1", "checkpoint-4"]
    assert names(tmp_path / "checkpoint-1") == ["notes.md"]


def test_a_folder_of_format_1_is_overwritten_by_its_known_names(tmp_path, base):
    out = shutil.copytree(tiny.ROOT / "tests" / "stored" / "format-1" / "run", tmp_path / "out")
    mine = ["reference-photos/cat.jpg", "adapter/notes.md", "tensorboard/events.out.tfevents.1.mine"]
    scatter(out, mine)
    train(**base, output_dir=out, overwrite_output_dir=True)
    assert names(out, "checkpoint-*") == ["checkpoint-1", "checkpoint-2"] and not names(out, "replaced")
    assert all((out / name).read_text() == f"my {name}" for name in mine)


def test_a_checkpoint_that_is_copied_in_makes_no_other_file_ours(tmp_path, base):
    train(**base, output_dir=tmp_path / "first")
    shutil.copytree(tmp_path / "first" / "checkpoint-1", tmp_path / "out" / "checkpoint-1")
    out, mine = tmp_path / "out", ["model.safetensors", "config.json", "checkpoint-2/model.safetensors"]
    scatter(out, mine)
    assert "after step 1" in train(**base, output_dir=out, save_total_limit=1).output
    assert all((out / "replaced" / name).read_text() == f"my {name}" for name in mine)


def test_the_name_of_a_file_that_was_taken_away_is_free_again(tmp_path, base):
    options = base | {"output_dir": tmp_path, "overwrite_output_dir": True}
    train(**options, lora_rank=2)
    shutil.rmtree(tmp_path / "adapter")
    train(**options)
    scatter(tmp_path, ["adapter/adapter_model.safetensors"])
    train(**options)
    assert (tmp_path / "adapter" / "adapter_model.safetensors").read_text().startswith("my ")


def test_a_folder_in_the_way_of_the_adapter_is_set_aside(tmp_path, base):
    mine = ["adapter/notes.md", "adapter/adapter_model.safetensors"]
    scatter(tmp_path, mine)
    assert "was in the way" in train(**base, output_dir=tmp_path, lora_rank=2, overwrite_output_dir=True).output
    assert all((tmp_path / "replaced" / name).read_text() == f"my {name}" for name in mine)
    assert weights_in(tmp_path / "adapter")


def test_a_file_in_the_way_is_set_aside_and_hides_no_model(tmp_path, base, llama):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    get_peft_model(tiny.oracle(llama), LoraConfig(r=2)).save_pretrained(tmp_path)
    scatter(tmp_path, ["metrics.jsonl", "config.json"])
    before = contents(tmp_path)
    assert "was in the way" in train(**base, output_dir=tmp_path, overwrite_output_dir=True).output
    for path, data in before.items():
        assert data == (path if path.name == "README.md" else tmp_path / "replaced" / path.name).read_bytes()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert torch.equal(loaded["model.norm.weight"], weights_in(tmp_path / "checkpoint-2")["model.norm.weight"])


@pytest.mark.parametrize("given_as", ["glob", "url", "link", "config"])
def test_an_input_is_safe_however_it_is_named(tmp_path, base, rows, given_as):
    (out := tmp_path / "out").mkdir()
    shutil.copy(rows, out / "samples.jsonl")
    (tmp_path / "link.jsonl").symlink_to(out / "samples.jsonl")
    (out / "config.json").write_text(json.dumps({"seed": 1}))
    ways = {
        "glob": {"data": out / "*.jsonl"},
        "url": {"data": (out / "samples.jsonl").as_uri()},
        "link": {"data": tmp_path / "link.jsonl"},
        "config": {"config": out / "config.json"},
    }
    assert "which this run reads" in refusal(base | ways[given_as] | {"overwrite_output_dir": True}, out)


@pytest.mark.parametrize("ending", ["", "/**/*.json*"])
def test_an_output_folder_inside_the_data_folder_is_not_data(tmp_path, base, rows, ending):
    shutil.copy(rows, tmp_path)
    options = base | {"data": f"{tmp_path}{ending}", "cache_dir": tmp_path / "cache"}
    train(**options, output_dir=tmp_path / "runs" / "first")
    assert "has finished already" in train(**options, output_dir=tmp_path / "runs" / "first").output
    train(**options, output_dir=tmp_path / "second")
    assert tiny.logged(tmp_path / "second") == tiny.logged(tmp_path / "runs" / "first")


def test_a_dump_takes_the_place_only_of_an_earlier_dump(tmp_path, llama, rows):
    def dump(data, path, status):
        return tiny.run("data", model=llama, data=data, dump=path, status=status).output

    scatter(tmp_path, ["thesis.tex"])
    for _ in range(2):
        dump(rows, tmp_path / "dump.jsonl", 0)
    before = contents(tmp_path)
    assert "not an earlier dump" in dump(rows, tmp_path / "thesis.tex", 2)
    assert "which this run reads" in dump(tmp_path / "dump.jsonl", tmp_path / "dump.jsonl", 2)
    assert "which this run reads" in dump((tmp_path / "dump.jsonl").as_uri(), tmp_path / "dump.jsonl", 2)
    assert "would be read as part of" in dump(tmp_path, tmp_path / "another.jsonl", 2)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("script", "flag"), [("data", "dump"), ("generate", "output_file")])
def test_an_output_file_is_private_and_an_edited_one_is_kept(tmp_path, llama, rows, script, flag):
    path = tmp_path / "out.jsonl"
    more = {"data": rows} if script == "data" else {"prompt": "red", "max_new_tokens": 2}
    write = partial(tiny.run, script, model=llama, **more, **{flag: path}, before=partial(os.umask, 0o022))
    write()
    fresh = path.read_text()
    path.write_text(fresh + "my note\n")
    path.chmod(0o644)
    for _ in range(2):
        write()
    assert contents(tmp_path) == {path: fresh.encode(), tmp_path / "out.jsonl.~1~": f"{fresh}my note\n".encode()}
    assert path.stat().st_mode & 0o777 == 0o600


def test_only_the_owner_reads_the_samples_and_replies(tmp_path, base):
    options = base | {"prompt": "red", "prompt_tokens": 1, "reward": "exact", "val_size": 1, "max_completion_length": 1}
    train(**options, output_dir=tmp_path, before=partial(os.umask, 0o022))
    modes = {name: (tmp_path / name).stat().st_mode & 0o777 for name in names(tmp_path, "*.jsonl") + ["config.json"]}
    assert modes == {"samples.jsonl": 0o600, "replies.jsonl": 0o600, "metrics.jsonl": 0o644, "config.json": 0o644}


def fail_to_put_the_weights_in():
    from support import files

    def is_the_export(source, target):
        return target.name == "model.safetensors"

    on_call(files, "rename", partial(throw, OSError("The disk has gone")), is_the_export)


def test_an_overwritten_run_is_deleted_only_once_there_is_a_new_model(tmp_path, base):
    train(**base, output_dir=tmp_path)
    model = weights_in(tmp_path)
    results = {data for path, data in contents(tmp_path).items() if path.name != ".written"}
    again = base | {"overwrite_output_dir": True, "seed": 7}
    assert "only evaluates" in refusal(again | {"max_steps": 0, "val_size": 1}, tmp_path)

    assert "is not finite" in train(**again | {"max_steps": 5, "lr": 1e30}, output_dir=tmp_path, status=2).output
    torch.testing.assert_close(weights_in(tmp_path), model, atol=0, rtol=0)
    train(**again, output_dir=tmp_path, before=fail_to_put_the_weights_in, status=2)
    assert results <= set(contents(tmp_path).values())

    train(**base, seed=7, output_dir=tmp_path)
    assert not names(tmp_path, "overwritten*") and not names(tmp_path, "replaced*")
    torch.testing.assert_close(weights_in(tmp_path), weights_in(tmp_path / "checkpoint-2"), atol=0, rtol=0)


def test_the_results_of_an_evaluation_outlast_later_runs(tmp_path, base, rows):
    results = []
    for more in ({}, {"max_eval_samples": 2}):
        train(**base | {"max_steps": 0}, eval_data=rows, **more, output_dir=tmp_path)
        results += [(tmp_path / name).read_bytes() for name in ("metrics.jsonl", "run.json")]
    train(**base, output_dir=tmp_path)
    assert set(results) <= set(contents(tmp_path).values()) and not tiny.logged(tmp_path, "eval_loss")
