"""What is exported is what was trained: the rounding, export.py, and sources that change during a run."""

import json
import re
import shutil
from functools import partial

import pytest
import torch

import tiny
from model_cases import edit_weights, slow, their_logits
from resuming import fail_in, flip_last_byte, in_step, signal_in_step
from support.models import weights
from support.runs.saving import round_stochastically
from tiny import train, weights_in

NAME = "model.layers.1.mlp.up_proj.weight"
GENTLE = {"max_steps": 2, "save_steps": 2, "learning_rate": 2e-5}  # a tenth of a gap between two bf16 numbers
same_bits = partial(torch.testing.assert_close, atol=0, rtol=0)
export = partial(tiny.run, "export")


@pytest.fixture(scope="module")
def half(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("half"), dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, half, rows):
    root = tmp_path_factory.mktemp("runs")
    train(model=half, data=rows, output_dir=root / "full", **GENTLE)
    lora = {"lora_rank": 4, "target_modules": "up_proj", "add_special_tokens": "stone", "learning_rate": 3e-4}
    train(model=half, data=rows, output_dir=root / "saved", lora_rank=2, modules_to_save="down_proj", **GENTLE)
    train(model=half, data=rows, output_dir=root / "lora", **GENTLE | lora)
    return root


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("start", [1.0, -1.0, 0.0, 3.0, -0.37109375])
@pytest.mark.parametrize("share", [0.1, 0.7, -0.1, -0.7])
def test_a_number_goes_to_each_neighbour_as_often_as_it_is_near_it(dtype, start, share):
    start = torch.tensor(start, dtype=dtype)
    neighbour = torch.nextafter(start, torch.tensor(share * torch.inf, dtype=dtype))
    value = start.float() + abs(share) * (neighbour.float() - start.float())
    rounded = round_stochastically(value.repeat(40_000), dtype, "a name")
    assert ((rounded == start) | (rounded == neighbour)).all()
    assert (rounded == neighbour).float().mean().item() == pytest.approx(abs(share), abs=0.01)


def test_every_exact_number_keeps_its_bits_and_each_name_has_its_own_draws():
    bits = torch.arange(-(2**15), 2**15).to(torch.int16)
    numbers = bits[~bits.view(torch.bfloat16).isnan()]
    rounded = round_stochastically(numbers.view(torch.bfloat16).float(), torch.bfloat16, "a")
    assert torch.equal(rounded.view(torch.int16), numbers)
    a, again, b = (round_stochastically(torch.full((99,), 1.004), torch.bfloat16, name) for name in "aab")
    assert torch.equal(a, again) and not torch.equal(a, b)


def share_kept(source, exact, exported):
    """Of the training's update, along its own direction."""
    update = torch.cat([(exact[name].float() - source[name].float()).flatten() for name in source])
    kept = torch.cat([(exported[name].float() - source[name].float()).flatten() for name in source])
    return (kept @ update / (update @ update)).item()


def test_a_gentle_run_is_not_rounded_away(half, runs):
    source, exact = weights_in(half), weights_in(runs / "full" / "checkpoint-2")
    nearest = {name: value.bfloat16() for name, value in exact.items()}
    assert share_kept(source, exact, nearest) < 0.5
    assert share_kept(source, exact, weights_in(runs / "full")) == pytest.approx(1, abs=0.1)


def test_a_gentle_run_from_a_gentle_runs_checkpoint_is_not_rounded_away(tmp_path, half, runs, rows):
    train(model=runs / "full" / "checkpoint-2", data=rows, output_dir=tmp_path, save_dtype="bf16", **GENTLE)
    exact = weights_in(tmp_path / "checkpoint-2")
    assert share_kept(weights_in(half), exact, weights_in(tmp_path)) == pytest.approx(1, abs=0.1)


def test_a_merge_changes_only_adapted_weights_and_only_to_a_neighbour(half, runs):
    from peft import PeftModel

    base = tiny.oracle(half)
    base.resize_token_embeddings(tiny.VOCAB + 1)
    exact = PeftModel.from_pretrained(base, runs / "lora" / "adapter").merge_and_unload().state_dict()
    source, exported = weights_in(half), weights_in(runs / "lora")
    for name in source:
        assert torch.equal(exported[name][: len(source[name])], source[name]) != ("up_proj" in name)
    assert ((exported[NAME].float() - exact[NAME]).abs() <= exact[NAME].abs() * 2**-7).all()
    assert not torch.equal(exported[NAME], exact[NAME].bfloat16())


@pytest.mark.parametrize(
    ("kind", "saved"), [("full", "checkpoint-2"), ("lora", "checkpoint-2"), ("lora", "adapter"), ("saved", "adapter")]
)
def test_export_py_writes_the_runs_own_file(tmp_path, runs, kind, saved):
    export(model=runs / kind / saved, output_dir=tmp_path)
    for name in ("config.json", "generation_config.json", "tokenizer.json"):
        assert json.loads((tmp_path / name).read_text()) == json.loads((runs / kind / name).read_text()), name
    assert (tmp_path / "model.safetensors").read_bytes() == (runs / kind / "model.safetensors").read_bytes()


def test_tensors_that_share_their_memory_are_both_written(tmp_path):
    shared = torch.rand(4)
    weights.write(tmp_path, "model", {"a": shared, "b": shared})
    same_bits(weights_in(tmp_path), {"a": shared, "b": shared})


def test_the_same_weights_give_the_same_bytes(tmp_path):
    for number in range(20):
        weights.save({"a": torch.ones(2), "b": torch.zeros(3)}, tmp_path / f"{number}.safetensors")
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1
    assert weights_in(tmp_path, "0.*")["a"].tolist() == [1, 1]


def in_small_files():
    from support.models import weights

    weights.FILE_BYTES = 20_000


@pytest.mark.parametrize("kind", ["lora", *slow("full")])
def test_the_rank_count_does_not_enter_the_draw(tmp_path, runs, kind):
    resume = {"config": runs / kind / "run.json", "resume_from_checkpoint": runs / kind / "checkpoint-2"}
    train(**resume, output_dir=tmp_path, ranks=3, before=in_small_files)
    same_bits(weights_in(tmp_path), weights_in(runs / kind))


@pytest.mark.parametrize("scratch", [False, *slow(True)])
def test_weights_that_never_were_exact_go_to_the_nearest(tmp_path, llama, half, rows, scratch):
    options = {"model": half if scratch else llama, "from_scratch": scratch, "save_dtype": "bf16"}
    train(data=rows, output_dir=tmp_path, ranks=3, before=in_small_files, **options, **GENTLE)
    nearest = {name: value.bfloat16() for name, value in weights_in(tmp_path / "checkpoint-2").items()}
    same_bits(weights_in(tmp_path), nearest)
    if not scratch:  # the update is kept on average, beside what rounding alone does to the source
        source, exact = weights_in(llama), weights_in(tmp_path / "checkpoint-2")
        moved = {name: source[name] + nearest[name].float() - source[name].bfloat16().float() for name in source}
        assert share_kept(source, exact, moved) == pytest.approx(1, abs=0.15)
    export(model=tmp_path / "checkpoint-2", output_dir=tmp_path / "again", save_dtype="bf16")
    same_bits(weights_in(tmp_path / "again"), nearest)


def test_a_checkpoint_of_format_1_is_exported(tmp_path):
    saved = tiny.ROOT / "tests" / "stored" / "format-1" / "run" / "checkpoint-3"
    export(model=saved, output_dir=tmp_path)
    same_bits(their_logits(tiny.oracle(tmp_path)), their_logits(tiny.oracle(saved)))
    assert not list(tmp_path.glob("optimizer*"))


@pytest.mark.parametrize("ranks", [0, *slow(2)])
def test_an_fp32_export_of_a_bf16_run_has_the_frozen_weights_whole(tmp_path, llama, rows, ranks):
    from peft import PeftModel

    lora = {"lora_rank": 2, "target_modules": "up_proj", "precision": "bf16", "add_special_tokens": "<x>"}
    output = train(model=llama, data=rows, output_dir=tmp_path, ranks=ranks, **lora, **GENTLE).output
    assert "removed or changed" not in output
    source, exported = weights_in(llama), weights_in(tmp_path)
    assert all(torch.equal(exported[name][: tiny.VOCAB], source[name]) != ("up_proj" in name) for name in source)
    base = tiny.oracle(llama)
    base.resize_token_embeddings(tiny.VOCAB + 1)
    merged = PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(exported[NAME], merged.state_dict()[NAME], atol=1e-7, rtol=0)


def replace_weights(folder):
    edit_weights(folder, {name: value + 1 for name, value in weights_in(folder).items()})


def harm_in_step_2(harm, folder):
    in_step(2, partial(harm, folder))


@pytest.mark.parametrize("harm", [replace_weights, *slow(shutil.rmtree)])
def test_a_source_that_goes_or_changes_during_the_run_changes_no_bit(tmp_path, half, runs, harm):
    source = shutil.copytree(half, tmp_path / "source")
    hook = partial(harm_in_step_2, harm, source)
    output = train(config=runs / "lora" / "run.json", model=source, output_dir=tmp_path / "out", before=hook).output
    assert "removed or changed" not in output
    same_bits(weights_in(tmp_path / "out"), weights_in(runs / "lora"))
    refusal = export(model=tmp_path / "out" / "adapter", output_dir=tmp_path / "again", status=2).output
    assert ("base model has changed" if source.exists() else "There is no folder") in refusal


@pytest.mark.parametrize("harm", [shutil.rmtree, *slow(replace_weights)])
def test_where_only_the_source_had_the_exact_weights_the_run_stops_and_can_be_finished(tmp_path, llama, rows, harm):
    source = shutil.copytree(llama, tmp_path / "source")
    options = GENTLE | {"lora_rank": 2, "precision": "bf16", "before": partial(harm_in_step_2, harm, source)}
    out = tmp_path / "out"
    output = train(model=source, data=rows, output_dir=out, status=2, **options).output
    assert f"python export.py --model {out}/adapter --output_dir {out} --overwrite_output_dir" in output
    torch.testing.assert_close(weights_in(out), weights_in(llama), atol=1e-3, rtol=2**-8)

    shutil.copytree(llama, source, dirs_exist_ok=True)
    export(model=out / "adapter", output_dir=out, overwrite_output_dir=True)
    same_bits(weights_in(out)["model.embed_tokens.weight"], weights_in(llama)["model.embed_tokens.weight"])


@pytest.mark.parametrize(
    ("module", "name", "kept"), [("run", "mean_figures", "."), ("support.runs.saving", "write_whole", "adapter")]
)
def test_trained_weights_are_on_the_disk_before_anything_else_can_fail(tmp_path, runs, rows, module, name, kept):
    options = {"config": runs / "lora" / "run.json", "eval_data": rows, "eval_steps": 2, "save_strategy": "no"}
    options["allow_eval_overlap"] = True
    result = train(**options, output_dir=tmp_path, before=partial(fail_in, module, name, 2), status=None)
    assert "a late failure" in result.output
    same_bits(weights_in(tmp_path / kept), weights_in(runs / "lora" / kept))
    assert f"The trained model in {tmp_path / kept} is whole" in train(**options, output_dir=tmp_path).output


def a_hub_whose_branch_is_at(commit, snapshots, stop=None):
    import huggingface_hub

    huggingface_hub.snapshot_download = lambda name, revision, **_: snapshots / (revision or commit)
    signal_in_step(stop)


def test_a_run_stays_on_its_commit_when_the_branch_moves(tmp_path, half, runs):
    old, new = "a" * 40, "b" * 40
    shutil.copytree(half, tmp_path / old)
    replace_weights(shutil.copytree(half, tmp_path / new))
    options = {"config": runs / "lora" / "run.json", "model": "some/model", "output_dir": tmp_path / "out"}
    train(**options, before=partial(a_hub_whose_branch_is_at, old, tmp_path, stop=1), status=143)
    train(**options, before=partial(a_hub_whose_branch_is_at, new, tmp_path))
    same_bits(weights_in(tmp_path / "out"), weights_in(runs / "lora"))
    assert json.loads((tmp_path / "out" / "adapter" / "adapter_config.json").read_text())["revision"] == old


def test_export_py_refuses_what_would_lose_or_spoil_something(tmp_path, runs):
    run = shutil.copytree(runs / "full", tmp_path / "run")
    saved = run / "checkpoint-2"
    assert "Give --output_dir" in export(model=saved, status=2).output
    assert "which this run reads" in export(model=saved, output_dir=saved, overwrite_output_dir=True, status=2).output
    assert "folders are: checkpoint-2." in export(model=run / "checkpoint-1", output_dir=tmp_path, status=2).output
    assert "holds files already" in export(model=saved, output_dir=tmp_path, status=2).output
    assert "holds a run and its finished model" in export(model=saved, output_dir=run, status=2).output
    another = {"model": runs / "lora" / "adapter", "output_dir": run, "overwrite_output_dir": True}
    assert "whose logs are not of" in export(**another, status=2).output
    output = export(model=saved, output_dir=run, overwrite_output_dir=True, save_dtype="fp32", lr=1).output
    assert re.search("ignores .*--learning_rate", output)
    same_bits(weights_in(run), weights_in(saved))
    flip_last_byte(saved / "model.safetensors")
    assert "is damaged" in export(model=saved, output_dir=tmp_path / "new", status=2).output
