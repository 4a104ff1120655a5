"""What only a GPU can show. `python bench/gpu.py` runs these, and then the benchmark."""

import shutil

import pytest
import torch

import masks
import model_utils
import tiny
from support import families
from tiny import logged, train, weights_in

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
RECIPE = {
    "batch_size": 5,
    "max_steps": 4,
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-5,
    "logging_steps": 1,
    "val_size": 2,
}
EAGER = {"device": "cuda", "compile": False, "attention": "portable"}


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("cpu")
    common = {"model": tiny.make_model(folder / "model", head_dim=32), "data": rows, **RECIPE}
    train(output_dir=folder / "out", **common)
    return common, folder / "out"


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.bfloat16, {"model_type": "llama", "head_dim": 128}),
        (torch.float16, {"model_type": "gemma2", "head_dim": 64, "sliding_window": 70, "num_hidden_layers": 1}),
    ],
)
def test_flex_equals_the_portable_back_end(dtype, settings):
    raw = tiny.SMALL | {"vocab_size": 99, "num_key_value_heads": 2} | settings
    with model_utils.autocast(dtype, torch.device("cuda")):
        masks.check_flex(families.describe(raw, 512), dtype, torch.device("cuda"))  # raises where they differ


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        (EAGER, 1e-4),
        (EAGER | {"precision": "fp16", "ranks": 1}, 0.01),
        ({"device": "cuda", "precision": "bf16", "ranks": min(torch.cuda.device_count(), 2)}, 0.03),
        ({"device": "cuda", "precision": "bf16", "gradient_checkpointing": True}, 0.03),
    ],
    ids=["fp32", "fp16 under FSDP", "bf16, flex and compiled, under FSDP", "the same, checkpointed and alone"],
)
def test_training_follows_the_cpu(tmp_path, on_cpu, settings, tolerance):
    common, wanted = on_cpu
    output = train(output_dir=tmp_path, **common, **settings).output
    assert "fails here" not in output
    for key in ("loss", "eval_loss"):
        assert logged(tmp_path, key) == pytest.approx(logged(wanted, key), abs=tolerance)


@pytest.mark.parametrize("kernels", [EAGER, {"device": "cuda"}], ids=["eager", "flex and compiled"])
def test_lora_dpo_samples_and_resumes_over_nccl(tmp_path, on_cpu, pairs, kernels):
    (tmp_path / "prompts.txt").write_text("one\nanother one\n")
    common = on_cpu[0] | kernels | {"data": pairs, "lora_rank": 4, "add_special_tokens": "<x>", "precision": "bf16"}
    common |= {"prompt_file": tmp_path / "prompts.txt", "prompt_tokens": 4, "save_steps": 2, "ranks": 1}
    assert "fails here" not in train(output_dir=tmp_path / "whole", **common).output
    start = shutil.copytree(tmp_path / "whole" / "checkpoint-2", tmp_path / "start")
    train(output_dir=tmp_path / "resumed", resume_from_checkpoint=start, **common)
    assert logged(tmp_path / "whole")[0] == pytest.approx(0.6931, abs=1e-3 if kernels is EAGER else 0.01)  # two graphs
    torch.testing.assert_close(weights_in(tmp_path / "resumed"), weights_in(tmp_path / "whole"), atol=1e-4, rtol=0)
