"""What a CPU can show of the GPU path: whole graphs, few compilations, no waiting, and no wasted matmul."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

import model_utils
import tiny
from comparing import step_of
from support import hardware


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        pytest.param(
            "gpt2", {"lora_rank": 2, "gradient_checkpointing": True, "precision": "bf16"}, marks=pytest.mark.slow
        ),
    ],
)
def test_fifty_steps_of_varied_lengths_compile_a_few_whole_graphs(tmp_path, monkeypatch, capsys, family, settings):
    counter, compile = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(torch, "compile", partial(compile, backend=counter))
    torch._dynamo.reset()
    hardware.compiled_once.cache_clear()
    tiny.make_model(tmp_path, family, num_hidden_layers=3)
    compiled, eager = (tiny.loaded(tmp_path, objective="sft", compile=on, **settings) for on in (True, False))
    for step, lengths in enumerate(np.random.default_rng(0).integers(6, 100, (50, 2)).tolist()):
        loss = step_of(*compiled, lengths)()["loss"]
        if step == 0:
            torch.testing.assert_close(loss, step_of(*eager, lengths)()["loss"])
            torch.testing.assert_close(*([p.grad for p in one[0].parameters()] for one in (compiled, eager)))
            warm = counter.frame_count
    hardware.compiled_once.cache_clear()
    assert "cannot be compiled" not in capsys.readouterr().err  # which is what a graph break would come to
    assert 3 <= warm == counter.frame_count <= 5  # under LoRA the first block has halves of its own


def trace_only():
    torch.compile = partial(torch.compile, backend="aot_eager")


@pytest.mark.slow
def test_compiled_checkpointed_and_sharded_blocks_train_as_eager_ones_do(tmp_path, llama, rows):
    recipe = {"model": llama, "data": rows, "batch_size": 5, "learning_rate": 1e-3, "logging_steps": 1, "val_size": 1}
    fast = {"compile": True, "gradient_checkpointing": True, "ranks": 2, "before": trace_only}
    output = tiny.train(output_dir=tmp_path / "fast", **recipe, **fast).output
    assert "attention, compiled" in output and "cannot be compiled" not in output
    tiny.train(output_dir=tmp_path / "plain", **recipe)
    for key in ("loss", "grad_norm", "eval_loss"):
        assert tiny.logged(tmp_path / "fast", key) == pytest.approx(tiny.logged(tmp_path / "plain", key), rel=1e-4)


@pytest.mark.parametrize("objective", ["sft", "dpo", "orpo"])
def test_a_micro_batch_never_waits_for_the_device(llama, monkeypatch, objective):
    """Meta tensors have no values, so any .item(), nonzero() or copy to the host would raise."""
    monkeypatch.setattr(torch, "autocast", lambda *arguments, **settings: nullcontext())  # it refuses this device
    _, blueprint, options = tiny.loaded(llama, objective=objective, lora_rank=2, add_special_tokens="<x>")
    model = model_utils.build(blueprint, options, torch.device("meta"))
    figures = step_of(model, blueprint, options, [20, 30], "meta", sides=1 if objective == "sft" else 2)()
    assert figures["loss"].is_meta and model.embed.rows.grad.is_meta


@pytest.mark.parametrize("rank", [0, 2])
def test_no_matmul_is_computed_twice_or_for_a_token_that_predicts_nothing(llama, rank):
    model, blueprint, options = tiny.loaded(llama, objective="sft", lora_rank=rank)
    in_place = {torch.ops.aten.addmm_: lambda total, a, b, **_: 2 * a[0] * a[1] * b[1]}  # torch does not count it
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        figures = step_of(model, blueprint, replace(options, compile=False), [41])()
    counted = sum(count for op, count in counter.get_flop_counts()["Global"].items() if "mm" in str(op))
    tokens, targets, qkv, rest, head = 40, 21, 32 * 64, 32 * 32 + 3 * 32 * 48, 32 * tiny.VOCAB
    needed = qkv * 2 * tokens + rest * (tokens + targets) + head * targets  # multiplications in one forward pass
    assert counted == 6 * needed if not rank else 4 * needed * 0.9 < counted < 4 * needed * 1.15
    assert figures["flops"] == pytest.approx(
        counted + 2 * 12 * 32 * tokens * (tokens + 1) / 2, rel=0.1 if rank else 1e-9
    )
