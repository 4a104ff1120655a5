"""The kernels that torch.compile makes for each card are built, and what they move is counted. None is run."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

import cards
import tiny
from extras.sampling import next_token, sampler
from support import hardware

pytestmark = [
    pytest.mark.slow,
    cards.needs_the_stand_in,
    pytest.mark.skipif(not find_spec("triton"), reason="it needs triton, which `make test-all` installs"),
]
each_card = pytest.mark.parametrize("card", ["T4", "A100", "H100"], ids=["sm_75", "sm_80", "sm_90"])
WIDTHS = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128}


def kernels_built():
    from cuda_stand_in import inductor

    return inductor.built


def stop_after_one_step():
    def stop(run, number):
        if number == 2:
            print("built:", *kernels_built(), flush=True)
            os._exit(0)

    tiny.WATCHERS.append(stop)


@each_card
@pytest.mark.parametrize(
    ("family", "settings", "options", "kernel"),
    [
        ("llama", {}, {"lora_rank": 8, "load_in_4bit": True}, "embedding"),
        ("qwen3", {}, {"compile": True, "gradient_checkpointing": True}, "silu_backward"),
        ("gemma2", {"head_dim": 256, "num_hidden_layers": 1}, {"compile": True}, "tanh_backward"),
        ("qwen3_5_moe_text", {"moe_intermediate_size": 64}, {"compile": True}, "cumsum"),
    ],
    ids=["a short run in 4 bits", "compiled", "soft-capped", "a delta net and experts"],
)
def test_a_step_builds(tmp_path, rows, card, family, settings, options, kernel):
    model = tiny.make_model(tmp_path / "model", family, **WIDTHS | settings)
    recipe = {"model": model, "data": rows, "batch_size": 5, "val_size": 2, "output_dir": tmp_path / "out"}
    output = cards.train(card, "triton", stop_after_one_step, **recipe, **options).output
    warnings = [line for line in output.splitlines() if line.startswith("warning")]
    assert len(warnings) == (card == "T4" and "moe" in family), warnings  # experts compile only in bf16
    built = output.partition("built:")[2]
    assert "log_softmax_backward" in built and kernel in built
    assert ("triton_tem" in built) == (family == "gemma2" and card != "T4")  # flex attention's templates


def decode_once(folder):
    model = tiny.loaded(folder, "cuda", precision="auto")[0].requires_grad_(False)
    model.to(model.dtype)
    slots = sampler.empty_slots(model, 8, 129, torch.device("cuda"))
    rule = next_token.Rule((0,), tiny.VOCAB, temperature=0.7, top_p=0.9)
    hardware.warn_once = sys.exit
    with torch.no_grad(), hardware.autocast(model.dtype, slots.tokens.device):
        hardware.compiled(sampler.decode)(model, slots, rule, slots.position[:1])
    return kernels_built()


@each_card
def test_a_decoding_step_builds(tmp_path, card):
    built = cards.call(decode_once, tiny.make_model(tmp_path, **WIDTHS), card=card, compiler="triton")
    assert any("argmax" in name for name in built)


def counted(name, *more):
    """The lines of bench/count.py's table, by their first cells, each as a dict."""
    command = [sys.executable, tiny.ROOT / "bench" / "count.py", "--only", name, "--compile", "false", *more]
    lines = subprocess.check_output(command, text=True).strip().splitlines()
    titles, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {row[0]: dict(zip(titles, row)) for row in rows}


def test_the_loss_and_unpacking_pass_over_memory_once():
    """A logit is read for its loss, and read and written for its gradient. A weight is half a byte in, and two out."""
    moved = {title: float(line["counted"]) for title, line in counted("small").items()}
    assert 6 <= moved["a logit, in the loss"] <= 8 and 6 <= moved["the same, with GPT-2's 50,257 tokens"] <= 8
    assert 2.5 <= moved["a 4-bit weight, to unpack it"] <= 3


@pytest.mark.parametrize(
    ("name", "title", "most"),
    [("8b", "GB outside matmuls", 500), ("delta", "launches", 2500), ("4bit", "estimate", 7578)],
)
def test_a_step_at_a_real_shape_stays_within_its_count(name, title, most):
    line = counted(name)[name]
    number, peak, estimate = (int(line[key].replace(",", "")) for key in (title, "peak MiB", "estimate"))
    assert number <= most and line["waits"] == "0"
    assert peak <= estimate <= 1.25 * peak


def test_the_estimate_covers_the_keys_that_a_t4_repeats():
    line = counted("1b", "--card", "T4", "--", "--gradient_checkpointing=false", "--lora_rank=8")["1b"]
    peak, estimate = (int(line[key].replace(",", "")) for key in ("peak MiB", "estimate"))
    assert peak <= estimate <= 1.25 * peak
