"""Each patch in examples/, and each edit in docs/hacking.md, applies to a copy of the product and does what it says."""

import doctest
import re
import subprocess
import sys
from functools import partial

import pytest
import torch

import tiny
from product import call, copied
from tiny import logged, reply_log_prob, reply_logits, weights_in

HACKING = tiny.ROOT / "docs" / "hacking.md"


def patched(tmp_path, name):
    train = copied(tmp_path)
    subprocess.run(["git", "apply", tiny.ROOT / "examples" / f"{name}.patch"], cwd=tmp_path / "copy", check=True)
    return train


def edited(tmp_path, heading):
    train = copied(tmp_path)
    diff = re.search(rf"### {heading}.*?```diff\n(.*?)```", HACKING.read_text(), re.DOTALL)[1]
    for hunk in re.split(r"(?m)^--- ", diff)[1:]:
        name, *lines = hunk.splitlines(keepends=True)
        path, old = tmp_path / "copy" / name.strip(), "".join(line[1:] for line in lines if line[0] != "+")
        assert path.read_text().count(old) == 1, hunk
        path.write_text(path.read_text().replace(old, "".join(line[1:] for line in lines if line[0] != "-")))
    return train


@pytest.mark.slow
def test_the_walk_through_shows_real_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = doctest.testfile(str(HACKING), module_relative=False, optionflags=doctest.NORMALIZE_WHITESPACE)
    assert result.attempted > 20 and not result.failed


def test_the_script_with_an_option_of_its_own_ends_early(tmp_path, llama, rows):
    (tmp_path / "mine.py").write_text(re.search(r"```python\n(.*?)```", HACKING.read_text(), re.DOTALL)[1])
    options = {"model": llama, "data": rows, "val_size": 2, "max_steps": 6, "eval_steps": 2, "device": "cpu"}
    tiny.train(**options, lr=1e-3, output_dir=tmp_path / "plain")
    first, second, *_ = logged(tmp_path / "plain", "eval_loss")
    options |= {"lr": 1e-3, "precision": "fp32", "good_enough": (first + second) / 2, "output_dir": tmp_path / "out"}
    call(sys.executable, tmp_path / "mine.py", *tiny.flags(options), PYTHONPATH=tiny.ROOT)
    assert logged(tmp_path / "out", "eval_loss") == pytest.approx([first, second]) and weights_in(tmp_path / "out")


def test_a_new_preference_loss_gets_its_reference(tmp_path, llama):
    [row] = tiny.make_rows(1, pairs=True)
    recipe = {"data": tiny.write_rows(tmp_path / "pair.jsonl", [row]), "max_steps": 2, "save_steps": 1, "lr": 1e-4}
    edited(tmp_path, "A preference loss")(model=llama, objective="hinge", output_dir=tmp_path / "out", **recipe)

    def margin(folder):
        chosen, rejected = (reply_log_prob(folder, row | {"completion": row[key]}) for key in ("chosen", "rejected"))
        return chosen - rejected

    gain = margin(tmp_path / "out" / "checkpoint-1") - margin(llama)
    assert 0.1 < gain < 10 and logged(tmp_path / "out") == pytest.approx([1, 1 - 0.1 * gain], abs=1e-4)


@pytest.mark.parametrize("key", ["importance", "advantage"])
def test_a_target_of_negative_weight_is_pushed_down(tmp_path, llama, key):
    good, bad = tiny.make_rows(2)
    data = tiny.write_rows(tmp_path / "rows.jsonl", [good | {key: 1}, bad | {key: -2}])
    recipe = {"model": llama, "data": data, "output_dir": tmp_path / "out", "lr": 1e-4, "ranks": 3}
    counts = [len(row["completion"]) + 1 for row in (good, bad)]
    if key == "importance":
        patched(tmp_path, "weighted_loss")(**recipe)
        counts[1] *= 2
    else:
        edited(tmp_path, "A weight for each target")(objective="advantage", **recipe)
    wanted = (2 * reply_log_prob(llama, bad) - reply_log_prob(llama, good)) / sum(counts)
    assert logged(tmp_path / "out") == pytest.approx([wanted], abs=1e-4)
    assert reply_log_prob(tmp_path / "out", bad) < reply_log_prob(llama, bad) - 0.1


def test_a_group_keeps_its_own_rate_through_the_schedule_and_a_resume(tmp_path, llama, rows):
    # With no momentum and no memory, Adam moves every weight by the learning rate.
    recipe = {"model": llama, "data": rows, "lora_rank": 2, "lr": 1e-4, "max_steps": 4, "adam_beta1": 0}
    recipe |= {"adam_beta2": 0, "save_steps": 1, "save_total_limit": 0}
    train = partial(edited(tmp_path, "A learning rate"), **recipe)
    train(output_dir=tmp_path / "whole")
    train(output_dir=tmp_path / "resumed", resume_from_checkpoint=tmp_path / "whole" / "checkpoint-2")
    before, after = weights_in(tmp_path / "whole" / "checkpoint-2"), weights_in(tmp_path / "resumed" / "checkpoint-3")
    for name in before:
        rate = 0.5 * 1e-4 * (16 if "lora_B" in name else 1)
        assert (after[name] - before[name]).abs().max().item() == pytest.approx(rate, rel=1e-2), name


@pytest.mark.parametrize(
    "more", [{}, pytest.param({"ranks": 3}, marks=pytest.mark.slow), {"ranks": 2, "lora_rank": 2}], ids=str
)
def test_an_added_parameter_and_buffer_keep_their_values_and_are_saved(tmp_path, llama, more):
    [row] = tiny.make_rows(1)
    recipe = {"model": llama, "data": tiny.write_rows(tmp_path / "row.jsonl", [row]), "max_steps": 2, "lr": 1e-3}
    train = partial(edited(tmp_path, "A parameter or a buffer"), save_steps=1, **recipe, **more)
    train(output_dir=tmp_path / "whole")
    train(output_dir=tmp_path / "resumed", resume_from_checkpoint=tmp_path / "whole" / "checkpoint-1")

    # At first the gain and the damping cancel, so the model is the source's own.
    wanted = torch.nn.functional.cross_entropy(*reply_logits(llama, row)).item()
    assert logged(tmp_path / "whole")[0] == pytest.approx(wanted, abs=1e-5)
    trained = weights_in(tmp_path / "whole")
    moved = (trained["model.layers.1.gain"] - 2).abs()
    assert moved.min() > 0 and moved.max() < 2e-3 and trained["model.layers.1.damping"] == 0.5
    torch.testing.assert_close(weights_in(tmp_path / "resumed"), trained, atol=0, rtol=0)


def test_a_row_of_importance_three_counts_as_three_copies(tmp_path, llama):
    (a, b), recipe = tiny.make_rows(2), {"model": llama, "max_steps": 2, "learning_rate": 1e-3, "logging_steps": 1}
    weighted = tiny.write_rows(tmp_path / "weighted.jsonl", [a | {"importance": 3}, b])
    patched(tmp_path, "weighted_loss")(data=weighted, output_dir=tmp_path / "weighted", **recipe)
    tiny.train(data=tiny.write_rows(tmp_path / "copies.jsonl", [a, a, a, b]), output_dir=tmp_path / "copies", **recipe)
    assert logged(tmp_path / "weighted") == pytest.approx(logged(tmp_path / "copies"), abs=1e-5)


def test_a_new_row_shape(tmp_path, llama):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"Term": "tor", "definition": "a rocky hill", "example": "a tor"}])
    output = patched(tmp_path, "row_shape")(model=llama, data=data, output_dir=tmp_path / "out").output
    assert 'Define tor (as in "a tor"):[[ a rocky hill<|endoftext|>]]' in output


def test_a_new_model_family(tmp_path):
    model, [row] = tiny.make_model(tmp_path / "model", "ernie4_5", use_bias=True), tiny.make_rows(1)
    data = tiny.write_rows(tmp_path / "row.jsonl", [row])
    patched(tmp_path, "model_family")(model=model, data=data, output_dir=tmp_path / "out")
    assert logged(tmp_path / "out") == pytest.approx(
        [torch.nn.functional.cross_entropy(*reply_logits(model, row)).item()]
    )
