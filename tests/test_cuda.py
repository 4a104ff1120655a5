"""The CUDA path, against the CPU's. It runs on a GPU where there is one, and else on the stand-in."""

import gc
import os
import shutil
import signal
import sys
from functools import partial

import pytest
import torch

import agent_functions
import cards
import losses
import masks
import reward_functions
import tiny
from extras.sampling import fast_steps, next_token, sampler, sampling_copy
from extras.weights import four_bit
from extras.weights.bnb_files import Scheme
from support import as_found, budget, hardware
from support.models import families
from tiny import logged, weights_in

pytestmark = cards.needs_a_card
slow = partial(pytest.param, marks=pytest.mark.slow)
RECIPE = {
    "batch_size": 5,
    "max_steps": 4,
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-5,
    "logging_steps": 1,
    "val_size": 2,
}
CUDA = torch.device("cuda")
TWO = min(cards.COUNT, 2)
FAST = {"precision": "bf16", "compile": True, "compiler": "trace"}
EXACT = {"precision": "fp32", "compile": False, "attention": "portable"}
GRPO = {"objective": "grpo", "reward": f"{reward_functions.__file__}:by_ids", "max_completion_length": 12}


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("cpu")
    common = {"model": tiny.make_model(folder / "model", head_dim=32), "data": rows, **RECIPE}
    tiny.train(output_dir=folder / "out", **common)
    return common, folder / "out"


def assert_follows(folder, wanted, tolerance):
    for key in ("loss", "eval_loss"):
        assert logged(folder, key) == pytest.approx(logged(wanted, key), abs=tolerance)


# Kernels


def chosen_back_end(name, dtype, settings):
    config = families.describe(tiny.SMALL | {"vocab_size": 99, "num_key_value_heads": 2} | settings, 512)
    return masks.obstacle(name, config, dtype, CUDA), masks.choose_back_end(name, config, dtype, CUDA)


@pytest.mark.parametrize(
    ("name", "dtype", "settings"),
    [
        ("varlen", torch.bfloat16, {"model_type": "llama", "head_dim": 128}),
        ("varlen", torch.float16, {"model_type": "mistral", "head_dim": 64, "sliding_window": 70}),
        ("varlen", torch.bfloat16, {"model_type": "gemma3_text", "head_dim": 256, "sliding_window": 70}),
        ("flex", torch.bfloat16, {"model_type": "llama", "head_dim": 128}),
        slow(
            "flex",
            torch.float16,
            {"model_type": "gemma2", "head_dim": 64, "sliding_window": 70, "num_hidden_layers": 1},
        ),
        slow("flex", torch.bfloat16, {"model_type": "gpt_oss", "sliding_window": 70}),
        ("varlen", torch.bfloat16, {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0}),
    ],
)
def test_a_back_end_equals_the_portable_one(name, dtype, settings):
    need, chosen = cards.call(chosen_back_end, name, dtype, settings, compiler="trace")
    if need and cards.IS_REAL:
        pytest.skip(f"it needs {need}")
    assert chosen == name


def sum_products(dtype):
    a, b = torch.randn(2, 64, 5000, device=CUDA).to(dtype)
    total = torch.full((5000, 5000), 1000.0, device=CUDA)  # in bf16 the sum would move in steps of 4
    hardware.add_product(total, a.T, b)
    return (total - 1000 - a.T.float() @ b.float()).abs().max().item()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_products_are_summed_in_fp32(dtype):
    assert cards.call(sum_products, dtype) <= 0.2


@pytest.mark.skipif(not cards.IS_REAL, reason="it needs a real GPU's allocator")
def test_memory_that_the_allocator_holds_counts_as_free():
    held = torch.empty(2**30, dtype=torch.uint8, device=CUDA)
    del held
    assert budget.free_bytes(CUDA) >= torch.cuda.mem_get_info(CUDA)[0] + 2**29


def pack_on_both():
    matrix = (0.02 * torch.randn(4096, 2080)).bfloat16()
    wanted = four_bit.pack(matrix, Scheme())
    got = four_bit.pack(matrix.to(CUDA), Scheme())
    return [torch.equal(a.cpu(), b) for a, b in zip(got, wanted)]


def test_a_matrix_is_packed_to_the_same_bytes_as_on_a_cpu():
    """export.py packs on a CPU what the run packed on its GPU."""
    assert cards.call(pack_on_both) == [True] * 6


def through_the_head(folder):
    model = tiny.loaded(folder, "cuda")[0]
    head = model.head or model.embed
    hidden = torch.randn(30, 32, device=CUDA, requires_grad=True)
    targets = torch.randint(tiny.VOCAB, (30,)).to(CUDA)
    widths = []

    def score(head, projected, part):
        widths.append(projected.shape[1])
        return losses.cross_entropy(head, projected, targets[part])

    got = losses.weighted_sum(head, hidden, score, torch.ones(30, device=CUDA))
    wanted = torch.nn.functional.cross_entropy(head(hidden), targets, reduction="sum")
    torch.testing.assert_close(
        *[(loss, *torch.autograd.grad(loss, [hidden, *head.parameters()])) for loss in (got, wanted)]
    )
    return widths


@pytest.mark.parametrize("family", ["gptj", "gemma2"], ids=["with a bias", "soft-capped"])
def test_the_heads_matmul_has_a_multiple_of_8_rows_and_the_spare_ones_count_for_nothing(tmp_path, family):
    assert cards.call(through_the_head, tiny.make_model(tmp_path, family)) == [264]


# Training


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        (EXACT, 1e-4),
        (EXACT | {"precision": "fp16", "ranks": 1}, 0.01),
        (FAST | {"compile": False}, 0.03),
        slow(FAST | {"ranks": TWO}, 0.03),
        slow(FAST | {"gradient_checkpointing": True}, 0.03),
        slow(FAST | {"attention": "flex"}, 0.03),
        (EXACT | {"ranks": TWO, "shard_size": TWO, "micro_batch_tokens": 60}, 1e-4),
    ],
    ids=["fp32", "fp16 under FSDP", "a short run's defaults", "compiled under FSDP", "checkpointed", "flex", "sharded"],
)
def test_training_follows_the_cpu(tmp_path, on_cpu, settings, tolerance):
    common, wanted = on_cpu
    output = cards.train(output_dir=tmp_path, **common, **settings).output
    assert "fails here" not in output and "cannot be compiled" not in output
    assert_follows(tmp_path, wanted, tolerance)


@cards.needs_the_stand_in
@pytest.mark.parametrize(
    ("card", "defaults"),
    [("H100", "bf16, varlen"), slow("A100", "bf16, varlen"), slow("RTX4090", "bf16, varlen"), ("T4", "fp16, portable")],
)
def test_each_card_gets_its_defaults(tmp_path, on_cpu, card, defaults):
    common, wanted = on_cpu
    output = cards.train(card, output_dir=tmp_path, ranks=2, **common).output
    assert (
        f"Hardware: 2 x cuda, {defaults} attention\n" in output
        and "--shard_size 1, so the model is replicated" in output
    )
    assert "warning" not in output and "flex" not in output
    assert logged(tmp_path)[0] == pytest.approx(logged(wanted)[0], abs=0.03)
    if card != "T4":  # fp16 skips its first steps
        assert_follows(tmp_path, wanted, 0.03)


@pytest.mark.parametrize("kernels", [{}, slow(FAST)], ids=["eager", "compiled"])
@pytest.mark.parametrize("family", ["qwen3_5_moe", slow("gemma4"), slow("gpt_oss")])
def test_the_other_kinds_of_layer_follow_the_cpu(tmp_path, rows, family, kernels):
    (tmp_path / "prompts.txt").write_text("one\nanother one\n")
    model = tiny.make_model(tmp_path / "model", family, head_dim=32, **tiny.GEMMA_EXPERTS if family == "gemma4" else {})
    common = {"model": model, "data": rows, "prompt_file": tmp_path / "prompts.txt", "prompt_tokens": 20, **RECIPE}
    tiny.train(output_dir=tmp_path / "cpu", **common)
    assert "warning" not in cards.train(output_dir=tmp_path / "cuda", ranks=1, **common | (kernels or EXACT)).output
    assert logged(tmp_path / "cuda") == pytest.approx(logged(tmp_path / "cpu"), abs=0.05 if kernels else 1e-4)
    if not kernels:
        assert len({(tmp_path / name / "samples.jsonl").read_text() for name in ("cpu", "cuda")}) == 1


@pytest.mark.parametrize("kernels", [EXACT, slow(FAST)], ids=["eager", "compiled"])
def test_lora_dpo_samples_and_resumes_under_fsdp(tmp_path, on_cpu, pairs, kernels):
    (tmp_path / "prompts.txt").write_text("one\nanother one\n")
    common = on_cpu[0] | kernels | {"data": pairs, "lora_rank": 4, "add_special_tokens": "<x>", "precision": "bf16"}
    common |= {"prompt_file": tmp_path / "prompts.txt", "prompt_tokens": 4, "save_steps": 2, "ranks": 1}
    assert "fails here" not in cards.train(output_dir=tmp_path / "whole", **common).output
    start = shutil.copytree(tmp_path / "whole" / "checkpoint-2", tmp_path / "start")
    cards.train(output_dir=tmp_path / "resumed", resume_from_checkpoint=start, **common)
    assert logged(tmp_path / "whole")[0] == pytest.approx(0.6931, abs=1e-3 if kernels is EXACT else 0.01)  # two graphs
    torch.testing.assert_close(weights_in(tmp_path / "resumed"), weights_in(tmp_path / "whole"), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        (EXACT, 1e-4),
        slow(FAST | {"compile": False}, 0.03),
        slow(FAST, 0.03),
        slow(FAST | {"ranks": 1, "gradient_checkpointing": True}, 0.03),
    ],
    ids=["fp32", "a short run's defaults", "compiled", "checkpointed under FSDP"],
)
def test_a_4_bit_base_follows_the_cpu(tmp_path, on_cpu, settings, tolerance):
    common = on_cpu[0] | {"lora_rank": 4, "load_in_4bit": True, "prompt": "red green", "prompt_tokens": 20}
    tiny.train(output_dir=tmp_path / "cpu", **common)
    assert "warning" not in cards.train(output_dir=tmp_path / "cuda", **common, **settings).output
    assert_follows(tmp_path / "cuda", tmp_path / "cpu", tolerance)
    torch.testing.assert_close(weights_in(tmp_path / "cuda"), weights_in(tmp_path / "cpu"), atol=tolerance, rtol=0)


def name_what_is_compiled():
    def compile(function, real=torch.compile, **settings):
        print(f"compiling {function.__name__}")
        return real(function, backend="eager")

    torch.compile = compile


def test_a_short_run_fuses_the_small_functions_and_leaves_the_blocks(tmp_path, on_cpu):
    recipe = on_cpu[0] | {"lora_rank": 4, "load_in_4bit": True, "max_steps": 1, "val_size": 0}
    output = cards.train(compiler="trace", before=name_what_is_compiled, output_dir=tmp_path, **recipe).output
    names = {line.split()[1] for line in output.splitlines() if line.startswith("compiling")}
    assert names - {"<lambda>"} == {"cross_entropy", "_blocks", "normalise", "rotate", "gated_unit"}


def kill_all_at(step):
    tiny.WATCHERS.append(lambda run, number: number == step and os.kill(os.getpid(), signal.SIGKILL))


@pytest.mark.parametrize("count", [2, slow(3), slow(8)])
def test_a_killed_job_resumes_and_exports(tmp_path, on_cpu, count):
    """A step has 5 examples, so on 8 ranks some have none."""
    common, wanted = on_cpu
    train = partial(cards.train, output_dir=tmp_path, ranks=min(count, cards.COUNT), save_steps=2, **common)
    train(before=partial(kill_all_at, 4), status=None)
    assert not (tmp_path / "config.json").exists()
    assert "after step 2" in train().output
    assert_follows(tmp_path, wanted, 0.03)
    start = weights_in(common["model"])
    moved = [
        torch.cat([(weights_in(one)[name] - start[name]).flatten() for name in start]) for one in (tmp_path, wanted)
    ]
    assert torch.cosine_similarity(*moved, dim=0) > 0.98


def settings_around_fit(statement, options):
    from torch._inductor import config

    import train

    def settings():
        return {
            "tf32": torch.backends.cuda.matmul.fp32_precision,
            "cudnn": torch.backends.cuda.cudnn_sdp_enabled(),
            "graphs": torch._dynamo.config.recompile_limit,
            "reductions": config.triton.mix_order_reduction,
            "random": torch.get_rng_state().tolist(),
        }

    def reward(completions, **_):
        seen.append(settings())
        return list(range(len(completions)))

    exec(statement)
    seen = [settings()]
    train.fit(reward=reward, **options)
    seen.append(settings())
    torch.backends.fp32_precision = "ieee"
    return seen[0], seen[1], seen[-1], torch.backends.cuda.matmul.fp32_precision


@pytest.mark.parametrize(
    ("statement", "inherits"),
    [
        ("torch.backends.cuda.matmul.fp32_precision = 'tf32'; torch._dynamo.config.recompile_limit = 5", False),
        slow("torch.backends.cuda.matmul.allow_tf32 = True", False),
        slow("torch.backends.fp32_precision = 'tf32'", True),
    ],
)
def test_fit_uses_its_own_settings_and_leaves_the_callers(tmp_path, on_cpu, statement, inherits):
    options = on_cpu[0] | {"max_steps": 1, "max_completion_length": 1, "dropout": 0.1, "output_dir": tmp_path}
    before, during, after, inherited = cards.call(settings_around_fit, statement, options)
    assert after == before and before["tf32"] == "tf32"
    assert (during["tf32"], during["cudnn"], during["graphs"]) == ("ieee", False, 64)
    assert inherited == ("ieee" if inherits else "tf32")


# Steps that the host does not wait for


def forbid_waiting(also=None):
    """From the second step to the start of the last, which logs."""
    modes = {2: "error", 4: "default"}
    tiny.WATCHERS.append(lambda run, number: number in modes and torch.cuda.set_sync_debug_mode(modes[number]))
    if also:
        also()


@pytest.mark.parametrize(
    "more",
    [
        {"ranks": TWO, "micro_batch_tokens": 60},
        {"precision": "fp16", "attention": "portable", "ranks": TWO, "shard_size": TWO},
        {"lora_rank": 2, "load_in_4bit": True, "add_special_tokens": "<x>", "lora_dropout": 0.1},
        {"objective": "dpo"},
        {"objective": "kto"},
        {"family": "qwen3_5_moe"},
    ],
    ids=str,
)
def test_the_host_never_waits_in_a_step_that_does_not_log(tmp_path, on_cpu, pairs, more):
    recipe = on_cpu[0] | {"logging_steps": 10, "val_size": 0, "output_dir": tmp_path / "out"} | more
    if more.get("objective") == "dpo":
        recipe["data"] = pairs
    if more.get("objective") == "kto":
        labelled = [row | {"label": index % 2 == 0} for index, row in enumerate(tiny.make_rows(12))]
        recipe["data"] = tiny.write_rows(tmp_path / "rows.jsonl", labelled)
    if "family" in more:
        if cards.IS_REAL and not fast_steps.groups_without_waiting(CUDA, torch.bfloat16):
            pytest.skip("on this card torch's grouped matmul waits")
        recipe["model"] = tiny.make_model(tmp_path / "model", recipe.pop("family"), head_dim=32)
    cards.train(before=forbid_waiting, **recipe)
    assert len(logged(tmp_path / "out")) == 1


def look_at_the_loss():
    def loss(*arguments):
        figures = losses.objective(*arguments)
        assert figures["loss"] > 0
        return figures

    tiny.CUSTOMIZERS.append(lambda run: setattr(run, "loss", loss))


def test_a_wait_that_is_planted_in_the_loss_is_caught(tmp_path, on_cpu):
    recipe = on_cpu[0] | {"logging_steps": 10, "val_size": 0, "output_dir": tmp_path}
    output = cards.train(before=partial(forbid_waiting, look_at_the_loss), status=None, **recipe).output
    assert "called a synchronizing CUDA operation" in output


def signal_the_last_rank_at(step):
    is_last = int(os.environ["RANK"]) + 1 == int(os.environ["WORLD_SIZE"])
    tiny.WATCHERS.append(lambda run, number: is_last and number == step and signal.raise_signal(signal.SIGTERM))


def test_a_signal_between_two_logs_stops_after_its_own_step_and_the_line_is_the_cpus(tmp_path, on_cpu):
    common, wanted = on_cpu
    train = partial(
        cards.train, output_dir=tmp_path, ranks=TWO, **common | EXACT | {"logging_steps": 10, "eval_strategy": "no"}
    )
    assert "Stopped and saved after step 2" in train(before=partial(signal_the_last_rank_at, 2), status=143).output
    train()
    assert logged(tmp_path) == pytest.approx([sum(logged(wanted)) / 4], abs=1e-4)
    for key in ("grad_norm", "learning_rate", "tokens"):
        assert logged(tmp_path, key) == pytest.approx(logged(wanted, key)[-1:], rel=1e-3)


def spoil_a_gradient_in_step(step):
    def spoil(run, number):
        if number == step:
            run.model.norm.weight.register_hook(lambda gradient: gradient * torch.inf)

    tiny.WATCHERS.append(spoil)


def test_a_step_that_diverges_unseen_is_named_and_nothing_after_it_is_saved(tmp_path, on_cpu):
    recipe = on_cpu[0] | {
        "logging_strategy": "no",
        "val_size": 0,
        "max_steps": 9,
        "save_steps": 3,
        "output_dir": tmp_path,
    }
    output = cards.train(before=partial(spoil_a_gradient_in_step, 4), status=2, **recipe).output
    assert "error: Step 4 is not finite" in output
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-3"]
    assert all(value.isfinite().all() for value in weights_in(tmp_path / "checkpoint-3").values())


# Sampling


def replies_of(folder, device, compile):
    generator = torch.Generator().manual_seed(0)
    lengths, limits = (torch.randint(1, most, (80,), generator=generator).tolist() for most in (40, 200))
    prompts = [torch.randint(200, (length,), generator=generator).tolist() for length in lengths]
    requests = [
        sampler.Request(prompt, next_token.noise_key(sample, *prompt), limit)
        for prompt, limit in zip(prompts, limits)
        for sample in range(4)
    ]
    model = tiny.loaded(folder, device)[0].requires_grad_(False)
    rule = next_token.Rule(tuple(range(240, 257)), tiny.VOCAB, temperature=1.0)
    hardware.warn_once = sys.exit
    return [reply.ids for reply in sampler.finished(sampler.sample(model, requests, rule, compile))]


@pytest.mark.parametrize("compile", [False, slow(True)])
def test_replayed_steps_give_the_replies_of_a_cpu(tmp_path, compile):
    folder = tiny.make_model(tmp_path, head_dim=32)
    wanted = cards.call(replies_of, folder, "cpu", False)
    got = cards.call(replies_of, folder, "cuda", compile, compiler="trace" if compile else "none")
    assert sum(a != b for a, b in zip(got, wanted)) <= 2  # of 320: rounding may flip a near tie


def talk_on(folder, device):
    model = tiny.loaded(folder, device)[0].requires_grad_(False)
    hardware.warn_once = sys.exit
    return {reply.request.noise: reply.ids for reply in agent_functions.talk(model, None)}


@pytest.mark.parametrize("family", ["llama", slow("qwen3_5_text")])
def test_prompts_that_go_on_from_a_cache_give_the_replies_of_a_cpu(tmp_path, family):
    folder = tiny.make_model(tmp_path, family, head_dim=32, max_position_embeddings=512)
    assert cards.call(talk_on, folder, "cuda") == cards.call(talk_on, folder, "cpu")


def held_by_a_dropped_copy(folder):
    model, _, options = tiny.loaded(folder, "cuda", lora_rank=2)
    gc.disable()
    before = torch.cuda.memory_allocated()
    copy = sampling_copy.of(model, model, options, CUDA)
    held = torch.cuda.memory_allocated() - before
    del copy
    return held, torch.cuda.memory_allocated() - before


def test_a_dropped_sampling_copy_frees_its_padded_head_at_once(llama):
    held, left = cards.call(held_by_a_dropped_copy, llama)
    assert held >= 264 * 32 * 4 and left == 0


def precision_as_the_compiler_reads_it():
    with as_found.settings_restored():
        hardware.choose_device("cuda", tf32=True)
        during = torch.get_float32_matmul_precision()
    return during, torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.fp32_precision


def test_tf32_is_set_for_both_of_torchs_interfaces_and_put_back():
    assert cards.call(precision_as_the_compiler_reads_it) == ("high", "highest", "none")


def name_each_recording(room=None):
    def graph(*arguments, real=torch.cuda.graph, **settings):
        print("recording")
        return real(*arguments, **settings)

    def begin(run, number):
        print(f"sampled for step {number}")
        if room is not None:
            run.spare_bytes = room

    torch.cuda.graph = graph
    tiny.WATCHERS.append(begin)


@pytest.mark.parametrize(
    ("more", "room"),
    [
        ({}, None),
        ({"ranks": 1, "lora_rank": 2, "beta": 0.1}, None),
        slow({"ranks": TWO, "shard_size": TWO}, None),
        ({}, 0),
    ],
    ids=["alone", "LoRA under FSDP", "sharded", "with no room"],
)
def test_grpo_follows_the_cpu_and_records_its_graphs_once(tmp_path, on_cpu, more, room):
    """At this rate, replies from the weights of an earlier step would have another entropy."""
    common = on_cpu[0] | GRPO | {"learning_rate": 1e-2, "batch_size": 4, "num_generations": 4, "max_steps": 3} | more
    tiny.train(output_dir=tmp_path / "cpu", **common)
    output = cards.train(
        output_dir=tmp_path / "cuda", before=partial(name_each_recording, room), **common | EXACT
    ).output
    for key in ("reward", "grad_norm", "entropy"):
        assert logged(tmp_path / "cuda", key) == pytest.approx(logged(tmp_path / "cpu", key), rel=1e-3)
    before, _, last_round = output.rpartition("sampled for step 2")
    last_round = last_round.partition("sampled for step 3")[0]
    assert "recording" in before and ("recording" in last_round) == (room == 0)


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"ranks": 1, "lora_rank": 2, "beta": 0.1}], ids=str)
def test_grpo_runs_on_the_fast_path(tmp_path, on_cpu, more):
    common = on_cpu[0] | GRPO | more
    tiny.train(output_dir=tmp_path / "cpu", **common)
    assert "warning" not in cards.train(output_dir=tmp_path / "fast", **common | FAST).output
    assert logged(tmp_path / "fast", "entropy") == pytest.approx(logged(tmp_path / "cpu", "entropy"), rel=0.05)


@cards.needs_the_stand_in
def test_experts_sample_without_graphs_where_their_matmul_waits(tmp_path, rows):
    model = tiny.make_model(tmp_path / "model", "qwen3_moe", head_dim=32)
    recipe = {"model": model, "data": rows, "max_steps": 1, "prompt": "red", "prompt_tokens": 8}
    output = cards.train("A100", before=name_each_recording, output_dir=tmp_path / "out", **recipe).output
    assert "sample: 'red'" in output and "recording" not in output and "warning" not in output
