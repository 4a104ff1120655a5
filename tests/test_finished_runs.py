"""A command in a finished run's folder, or a repeat of that run, gives what it would give in a new folder, or stops."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

import tiny
import train
from product import copied
from resuming import contents, flip_last_byte
from support import UserError
from tiny import logged, weights_in

RECIPE = {"batch_size": 4, "max_steps": 2, "lr": 1e-2, "device": "cpu", "precision": "fp32"}


@pytest.fixture
def fit(tmp_path, monkeypatch, llama, rows):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "find_spec", lambda name: None)  # a plot for each run would double the time
    return partial(train.fit, model=llama, data=rows, output_dir=tmp_path / "out", **RECIPE)


def untrainable(run):
    run.steps = None


def assert_same_weights(folder, wanted):
    torch.testing.assert_close(weights_in(folder), weights_in(wanted), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({}, {"save_dtype": "bf16"}),
        ({"save_dtype": "bf16", "save_steps": 2}, {"save_dtype": "fp32"}),
        ({"lora_rank": 2, "merge": False}, {"merge": True}),
        ({"lora_rank": 2}, {"chat_template": "chatml.jinja"}),
        ({"save_dtype": "fp16", "load_best_model_at_end": True, "val_size": 2}, {"save_dtype": "auto"}),
    ],
    ids=str,
)
def test_another_export_is_made_without_training(fit, tmp_path, first, then):
    (tmp_path / "chatml.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    out = fit(**first).folder
    earlier = {data for path, data in contents(out).items() if path.suffix in (".safetensors", ".jsonl")}
    fit(untrainable, **first | then)
    fresh = fit(**first | then, output_dir="fresh").folder
    assert_same_weights(out, fresh)
    for path in [*fresh.glob("*config.json"), *fresh.glob("*.jinja")]:
        assert (out / path.name).read_bytes() == path.read_bytes()

    after = contents(out)
    assert earlier <= set(after.values())
    fit(untrainable, **first | then)
    assert contents(out) == after


def test_rounded_weights_never_pass_for_exact_ones(fit):
    exact = fit(output_dir="exact").folder
    fit(save_dtype="bf16")
    assert_same_weights(fit(save_dtype="fp32").folder, exact)
    fit(untrainable, save_dtype="fp16")
    assert_same_weights(fit(untrainable).folder, exact)


def as_in_format_2(folder):
    record = json.loads((folder / "run.json").read_text())
    for key in ("exported", "progress", "training_inputs", "evaluation_inputs", "data_files", "weights_checksum"):
        del record[key]
    record["code"]["hash"] = "of an earlier version"
    (folder / "run.json").write_text(json.dumps(record | {"format_version": 2}))


def remove(pattern, folder):
    next(folder.glob(pattern)).unlink()


@pytest.mark.parametrize(
    ("harm", "more", "is_old"),
    [
        (partial(remove, "model-00002-*"), {"save_steps": 2}, False),
        (partial(remove, "model-00002-*"), {"save_steps": 2}, True),
        (lambda out: flip_last_byte(next(out.glob("model-00001-*"))), {"lora_rank": 2}, False),
        (partial(remove, "tokenizer.json"), {}, False),
    ],
    ids=["shard", "shard of format 2", "bit", "tokenizer"],
)
def test_a_model_that_is_not_whole_is_written_again(fit, monkeypatch, harm, more, is_old):
    monkeypatch.setattr("support.models.weights.FILE_BYTES", 40_000)
    out = fit(**more).folder
    wanted = {name: tensor.clone() for name, tensor in weights_in(out).items()}
    if is_old:
        as_in_format_2(out)
    harm(out)
    fit(untrainable, **more)
    torch.testing.assert_close(weights_in(out), wanted, atol=0, rtol=0)
    assert (out / "tokenizer.json").exists()


def test_a_model_that_is_gone_is_trained_again(fit):
    out = fit(save_steps=1).folder
    wanted = weights_in(out)
    (out / "model.safetensors").unlink()
    shutil.rmtree(out / "checkpoint-2")
    fit()
    torch.testing.assert_close(weights_in(out), wanted, atol=0, rtol=0)


@pytest.mark.parametrize("pairs", [False, True])
def test_other_held_out_rows_and_prompts_get_their_results(fit, pairs):
    data, first, second = (tiny.make_rows(6, pairs, seed) for seed in range(3))
    fit = partial(fit, data=data, prompt_tokens=4)
    out = fit(eval_data=first, prompt="red").folder
    before = {name: tiny.read_lines(out / name) for name in ("metrics.jsonl", "samples.jsonl")}
    fit(untrainable, eval_data=second, prompt="stone")
    fresh = fit(eval_data=second, prompt="stone", output_dir="fresh").folder
    assert logged(out, "eval_loss")[-1] == pytest.approx(logged(fresh, "eval_loss")[-1], abs=1e-6)
    assert tiny.read_lines(out / "samples.jsonl")[-1] == tiny.read_lines(fresh / "samples.jsonl")[-1]
    assert all(tiny.read_lines(out / name)[: len(lines)] == lines for name, lines in before.items())

    after = contents(out)
    fit(untrainable, eval_data=second, prompt="stone")
    assert contents(out) == after


@pytest.mark.slow
def test_on_two_ranks_the_missing_results_are_the_same(fit, llama, rows):
    out = fit().folder
    more = {"save_dtype": "bf16", "eval_data": tiny.write_rows(out.parent / "eval.jsonl", tiny.make_rows(3, seed=5))}
    tiny.train(model=llama, data=rows, output_dir=out, ranks=2, **RECIPE, **more)
    fresh = fit(**more, output_dir="fresh").folder
    assert_same_weights(out, fresh)
    assert logged(out, "eval_loss") == pytest.approx(logged(fresh, "eval_loss")[-1:], abs=1e-5)


def with_inputs(table, value):
    return lambda run: getattr(run, table).update({"my table": value})


def test_a_runs_other_inputs_are_part_of_its_identity(fit):
    fit(with_inputs("training_inputs", "a"))
    with pytest.raises(UserError, match="my table changed"):
        fit(with_inputs("training_inputs", "b"))

    fit = partial(fit, val_size=2, eval_steps=1)
    results = [fit(with_inputs("evaluation_inputs", value), output_dir="scored") for value in "aab"]
    assert [sum("eval_loss" in line for line in result.metrics) for result in results] == [3, 3, 4]
    fit(with_inputs("evaluation_inputs", "a"), output_dir="best", load_best_model_at_end=True)
    with pytest.raises(UserError, match="my table changed"):
        fit(with_inputs("evaluation_inputs", "b"), output_dir="best", load_best_model_at_end=True)


def test_a_run_has_not_finished_with_a_loss_that_was_edited_since(fit, tmp_path, llama, rows):
    out = fit().folder
    in_the_copy = copied(tmp_path)
    with (tmp_path / "copy" / "losses.py").open("a") as file:
        file.write("# an edit\n")
    assert "losses.py changed" in in_the_copy(model=llama, data=rows, output_dir=out, **RECIPE, status=2).output


@pytest.mark.parametrize(("flag", "change"), [("data", "training data"), ("eval_data", "evaluation data")])
def test_a_repeat_on_changed_rows_is_refused_unless_it_names_them(fit, tmp_path, flag, change):
    paths = {name: tmp_path / f"{name}.jsonl" for name in ("data", "eval_data")}
    for seed, path in enumerate(paths.values()):
        tiny.write_rows(path, tiny.make_rows(4, seed=seed))
    repeat = partial(train.fit, config=fit(**paths).folder / "run.json")
    repeat(seed=1, train_on_inputs=True)
    tiny.write_rows(paths[flag], tiny.make_rows(4, seed=7))
    for more in ({}, {"seed": 1, "train_on_inputs": True}):
        with pytest.raises(UserError, match=f"the {change} differs .*{flag}.jsonl"):
            repeat(**more)
    assert repeat(**{flag: paths[flag]}).metrics


def test_a_change_deep_in_the_starting_model_is_noticed(fit, tmp_path, llama):
    model = shutil.copytree(llama, tmp_path / "model")
    out = fit(model=model).folder
    tensors = {name: tensor.clone() for name, tensor in weights_in(model).items()}
    tensors["model.embed_tokens.weight"][-1] += 1
    save_file(tensors, model / "model.safetensors")
    for again in (partial(fit, model=model), partial(train.fit, config=out / "run.json")):
        with pytest.raises(UserError, match="the starting model differs"):
            again()


def test_a_damaged_checkpoint_is_no_model(fit, tmp_path):
    saved = fit(save_steps=2, val_size=2, eval_steps=1, load_best_model_at_end=True).folder / "checkpoint-2"
    (saved / "optimizer.safetensors").unlink()
    adapter = fit(model=saved, lora_rank=2, merge=False, output_dir="lora").folder / "adapter"
    for name in ("model.safetensors", "best/model.safetensors"):
        flip_last_byte(saved / name)
    for model in (saved, saved / "best", adapter):
        with pytest.raises(UserError, match="checkpoint-2 is damaged"):
            fit(model=model, output_dir="next")
    assert "is damaged" in tiny.run("generate", model=saved, prompt="red", status=2).output


def test_a_tokenizer_that_an_earlier_version_wrote_is_left_alone(fit):
    out = fit().folder
    (out / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    as_in_format_2(out)
    before = contents(out)
    fit(untrainable)
    assert contents(out) == before
