"""Each patch in examples/ applies to a copy of the product, and does what it says."""

import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
from transformers import AutoTokenizer

import tiny
from tiny import logged, weights_in


def use_the_copy(folder):
    for name in [name for name in sys.modules if name.split(".")[0] == "support" or (folder / f"{name}.py").exists()]:
        del sys.modules[name]
    sys.path.insert(0, str(folder))


def patched(tmp_path, name):
    """A function that trains with the patched copy."""
    shutil.copytree(tiny.ROOT / "support", tmp_path / "copy" / "support")
    for path in tiny.ROOT.glob("*.py"):
        shutil.copy(path, tmp_path / "copy")
    subprocess.run(["git", "apply", tiny.ROOT / "examples" / f"{name}.patch"], cwd=tmp_path / "copy", check=True)
    return partial(tiny.train, before=partial(use_the_copy, tmp_path / "copy"), logging_steps=1)


def reply_logits(folder, row):
    tok = AutoTokenizer.from_pretrained(folder)
    ids, start = torch.tensor([*tok.encode(row["prompt"] + row["completion"]), tiny.EOS]), len(row["prompt"])
    return tiny.oracle(folder)(ids[None]).logits[0, start - 1 : -1].detach(), ids[start:]


def test_a_row_of_importance_three_counts_as_three_copies(tmp_path, llama):
    (a, b), recipe = tiny.make_rows(2), {"model": llama, "max_steps": 2, "learning_rate": 1e-3, "logging_steps": 1}
    weighted = tiny.write_rows(tmp_path / "weighted.jsonl", [a | {"importance": 3}, b])
    patched(tmp_path, "weighted_loss")(data=weighted, output_dir=tmp_path / "weighted", **recipe)
    tiny.train(data=tiny.write_rows(tmp_path / "copies.jsonl", [a, a, a, b]), output_dir=tmp_path / "copies", **recipe)
    assert logged(tmp_path / "weighted") == pytest.approx(logged(tmp_path / "copies"), abs=1e-5)


def test_distillation_lowers_the_divergence_from_the_teacher(tmp_path, llama):
    teacher, [row] = tiny.make_model(tmp_path / "teacher", "gpt2"), tiny.make_rows(1)
    recipe = {"data": tiny.write_rows(tmp_path / "row.jsonl", [row]), "max_steps": 5, "learning_rate": 3e-3}
    patched(tmp_path, "distillation")(model=llama, teacher=teacher, output_dir=tmp_path / "out", ranks=2, **recipe)
    student, wanted = (reply_logits(folder, row)[0].log_softmax(1) for folder in (llama, teacher))
    first, *_, last = logged(tmp_path / "out")
    assert first == pytest.approx(
        torch.nn.functional.kl_div(student, wanted, reduction="batchmean", log_target=True).item()
    )
    assert last < 0.8 * first


def test_lion_steps_by_signs_and_resumes(tmp_path, llama, rows):
    train = partial(
        patched(tmp_path, "lion_optimizer"), model=llama, data=rows, max_steps=3, learning_rate=1e-3, ranks=2
    )
    train(output_dir=tmp_path / "whole", save_steps=1, save_total_limit=0)
    train(output_dir=tmp_path / "resumed", resume_from_checkpoint=tmp_path / "whole" / "checkpoint-1")
    first, second = (weights_in(tmp_path / "whole" / f"checkpoint-{step}")["model.norm.weight"] for step in (1, 2))
    torch.testing.assert_close((second - first).abs(), torch.full((32,), 1e-3 * 2 / 3), atol=1e-6, rtol=0)
    torch.testing.assert_close(weights_in(tmp_path / "resumed"), weights_in(tmp_path / "whole"), atol=0, rtol=0)


def test_a_new_row_shape(tmp_path, llama):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"Term": "tor", "definition": "a rocky hill", "example": "a tor"}])
    output = patched(tmp_path, "row_shape")(model=llama, data=data, output_dir=tmp_path / "out").output
    assert 'Define tor (as in "a tor"):[[ a rocky hill<|endoftext|>]]' in output


def test_a_new_model_family(tmp_path):
    model, [row] = tiny.make_model(tmp_path / "model", "smollm3", no_rope_layers=[1, 0]), tiny.make_rows(1)
    data = tiny.write_rows(tmp_path / "row.jsonl", [row])
    patched(tmp_path, "model_family")(model=model, data=data, output_dir=tmp_path / "out")
    assert logged(tmp_path / "out") == pytest.approx(
        [torch.nn.functional.cross_entropy(*reply_logits(model, row)).item()]
    )
