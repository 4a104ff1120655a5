"""A 4-bit base, against bitsandbytes, and against transformers and peft on top of it."""

import json
import re
import shutil
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from extras.weights import bnb_files
from extras.weights.bnb_files import Scheme
from support import UserError, budget
from support.models import weights
from support.models.tensor_names import our_name
from tiny import logged, train, weights_in

LORA = {"lora_rank": 4, "batch_size": 5, "max_steps": 4, "learning_rate": 1e-2, "adam_epsilon": 1e-5}
LORA |= {"logging_steps": 1, "save_steps": 2}
FOUR = LORA | {"load_in_4bit": True}
IDS = [[5, 9, 200, 31, 7, 7, 64, 120], [5, 9, 200, 3, 88]]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def bnb():
    """As on a GPU, it takes the nearest level for a nested scale. Its kernel for CPUs misses that once in 500."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)  # or it would fetch code from the hub
        import bitsandbytes.functional as functional
    quantize = functional.quantize_blockwise
    portable = torch.library.get_kernel("bitsandbytes::quantize_blockwise", "XLA")  # it has no kernel of that kind

    def by_the_portable_kernel(values, blocksize):
        _, state = quantize(values, blocksize=blocksize)
        codes, _ = portable.call_boxed(torch.DispatchKeySet(torch.DispatchKey.CPU), values, state.code, blocksize)
        return codes, state

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(functional, "quantize_blockwise", by_the_portable_kernel)
        yield functional


def on_bnb(folder, **settings):
    """transformers' model in 4 bits. In evaluation mode, bitsandbytes would turn to bf16 on some CPUs."""
    from transformers import BitsAndBytesConfig

    given = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True} | settings
    return tiny.oracle(folder, quantization_config=BitsAndBytesConfig(**given), use_kernels=False).train()


def saved_by_bnb(source, folder, **settings):
    on_bnb(source, **settings).save_pretrained(folder)
    tiny.write_tokenizer(folder)
    return folder


@torch.no_grad()
def assert_same_logits(ours, theirs):
    for got, ids in zip(tiny.logits_of(ours, IDS), IDS):
        torch.testing.assert_close(got, theirs(torch.tensor([ids])).logits[0], atol=1e-4, rtol=0)


def packed_names(model):
    return {name for name, parameter in model.named_parameters() if parameter.dtype == torch.uint8}


def assert_same_run(got, wanted, tolerance=2e-5):
    assert logged(got) == pytest.approx(logged(wanted), abs=tolerance)
    torch.testing.assert_close(weights_in(got), weights_in(wanted), atol=5 * tolerance, rtol=0)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, llama, rows):
    folder = tmp_path_factory.mktemp("tuned")
    train(model=llama, data=rows, eval_data=rows, allow_eval_overlap=True, output_dir=folder, **FOUR)
    return folder


@pytest.fixture(scope="module")
def packed_llama(tmp_path_factory, bnb, llama):
    return saved_by_bnb(llama, tmp_path_factory.mktemp("packed"))


# The format


@pytest.mark.parametrize(
    "scheme", [Scheme(kind, nested) for kind in ("nf4", "fp4") for nested in (True, False)], ids=str
)
@pytest.mark.parametrize(("shape", "dtype"), [((700, 416), torch.bfloat16), ((7, 11), torch.float32)], ids=str)
def test_a_matrix_is_packed_as_bitsandbytes_packs_it(bnb, scheme, shape, dtype):
    """The first has several pieces, a group that is not full, and a block of zeros. The second ends in half a byte."""
    from extras.weights import four_bit

    matrix = (0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(0))).to(dtype)
    matrix[100:101] = 0
    codes, state = bnb.quantize_4bit(matrix.float(), quant_type=scheme.kind, compress_statistics=scheme.is_nested)
    with torch.compiler.set_stance("force_eager"):  # it would compile a kernel for the odd shape
        wanted = bnb.dequantize_4bit(codes, state)

    packed = four_bit.pack(matrix, scheme)
    assert torch.equal(packed.levels, state.code)
    if scheme.kind == "nf4":  # FP4 has two codes for zero
        assert torch.equal(packed.codes.flatten()[: len(codes)], codes.flatten())
    if scheme.is_nested:
        assert torch.equal(packed.scale_levels, state.state2.code)
    assert torch.equal(packed.scales, state.absmax)
    plainly = packed.blocks().flatten()[: matrix.numel()].view(shape)
    torch.testing.assert_close(plainly, wanted, atol=0, rtol=1e-6)
    assert torch.equal(four_bit.unpack(packed, shape, dtype), plainly.to(dtype))


def test_nested_scales_cost_under_a_fifth_of_a_bit():
    from extras.weights import four_bit

    packed = four_bit.pack(torch.randn(576, 576), Scheme())
    assert 4.125 < 8 * sum(part.nbytes for part in packed) / 576**2 < 4.2


# The model


@pytest.mark.parametrize(
    "family",
    ["llama", "gpt2", *(pytest.param(one, marks=slow) for one in ("gptj", "gpt_neox", "phi3", "gemma2", "qwen2"))],
)
def test_logits_and_gradients_are_those_of_peft_on_bitsandbytes(tmp_path, bnb, family):
    """LoRA is on some matrices only, so the gradient also passes through layers that have none."""
    import peft

    targets = {"gpt2": ["c_attn"], "gptj": ["v_proj"], "gpt_neox": ["dense"]}.get(family, ["o_proj", "down_proj"])
    folder = tiny.make_model(tmp_path / "model", family)
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    # One nested scale of this GPT-J lies on a tie, which the last bit of bitsandbytes' fp32 mean decides.
    is_nested = family != "gptj"
    theirs = peft.get_peft_model(on_bnb(folder, bnb_4bit_use_double_quant=is_nested), config).train()
    theirs.save_pretrained(tmp_path / "adapter")
    settings = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text()) | {"init_lora_weights": True}
    (tmp_path / "adapter" / "adapter_config.json").write_text(json.dumps(settings))

    ours, blueprint, _ = tiny.loaded(tmp_path / "adapter", load_in_4bit=True, use_bnb_nested_quant=is_nested)
    assert_same_logits(ours, theirs)
    tiny.logits_of(ours, IDS[:1])[0].square().mean().backward()
    theirs(torch.tensor(IDS[:1])).logits.square().mean().backward()
    wanted = {
        our_name(blueprint.config, name.replace(".default", "")): one.grad
        for name, one in theirs.named_parameters()
        if one.requires_grad
    }
    got = {name: one.grad for name, one in ours.named_parameters() if one.requires_grad}
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=slow)], ids=["eager", "traced"])
def test_no_unpacked_matrix_is_kept_for_the_backward_pass(llama, compiled):
    """The compiler's choice of what to keep is made before any kernel is, so none need be built."""
    model, *_ = tiny.loaded(llama, lora_rank=2, load_in_4bit=True, target_modules=["o_proj", "up_proj"])
    block = model.blocks[0]
    x = torch.randn(5, 32, requires_grad=True)
    [wanted] = torch.autograd.grad(block.after_attention(x, x).sum(), x)

    half = block.after_attention
    if compiled:
        half = torch.compile(half, backend="aot_eager_decomp_partition", fullgraph=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one) or one, lambda one: one):
        output = half(x, x)
    assert 0 < max(one.numel() for one in kept if one.is_floating_point()) <= 5 * 64
    torch.testing.assert_close(torch.autograd.grad(output.sum(), x)[0], wanted)


def test_a_matrix_is_unpacked_once_for_each_pass(llama, monkeypatch):
    from extras.weights import four_bit

    model, *_ = tiny.loaded(llama, lora_rank=2, load_in_4bit=True)
    calls = []
    unpack = four_bit.unpack
    monkeypatch.setattr(four_bit, "unpack", lambda *given: calls.append(1) or unpack(*given))
    logits = tiny.logits_of(model, IDS)[0]
    assert len(calls) == 14
    logits.sum().backward()
    assert len(calls) == 14 + 11  # the first q, k and v read the frozen embedding, which needs no gradient


def test_modules_that_train_in_full_stay_out_of_it(tmp_path, bnb, llama, rows):
    """peft gets its base from the settings beside the adapter."""
    import peft

    more = {"modules_to_save": "k_proj", "add_special_tokens": "<x>", "bnb_4bit_quant_type": "fp4"}
    train(model=llama, data=rows, output_dir=tmp_path, use_bnb_nested_quant=False, **FOUR, **more)
    ours, *_ = tiny.loaded(tmp_path / "adapter")
    assert len(packed_names(ours)) == 12 and ours.blocks[0].k.weight.requires_grad

    base = on_bnb(llama, **json.loads((tmp_path / "adapter" / "quantization_config.json").read_text()))
    base.resize_token_embeddings(tiny.VOCAB + 1)
    assert_same_logits(ours, peft.PeftModel.from_pretrained(base, tmp_path / "adapter").train())
    assert_same_logits(ours, tiny.oracle(tmp_path))


# Checkpoints that are in 4 bits already


@pytest.mark.parametrize(
    ("family", "settings", "count"),
    [
        ("llama", {}, 14),
        ("llama", {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}, 14),
        ("llama", {"llm_int8_skip_modules": ["model.layers.1.mlp"], "bnb_4bit_quant_storage": "bfloat16"}, 11),
        ("gpt2", {}, 8),
    ],
    ids=["nested", "fp4", "skipped modules, a packed head, stored as bf16", "transposed"],
)
def test_a_checkpoint_of_bitsandbytes_loads_as_it_is(tmp_path, bnb, family, settings, count):
    source = tiny.make_model(tmp_path / "plain", family)
    folder = saved_by_bnb(source, tmp_path / "packed", **settings)
    theirs = on_bnb(source, **settings)
    ours, *_ = tiny.loaded(folder, lora_rank=2)
    assert len(packed_names(ours)) == count
    assert_same_logits(ours, theirs)

    unpacked, *_ = tiny.loaded(folder, load_in_4bit=False)
    assert not packed_names(unpacked)
    assert_same_logits(unpacked, theirs)


@pytest.mark.parametrize("block", [64, 128])
def test_any_rows_of_a_stored_matrix_can_be_read(tmp_path, bnb, block):
    matrix = torch.randn(9, 50).bfloat16()
    codes, state = bnb.quantize_4bit(matrix, blocksize=block, quant_type="nf4", compress_statistics=True)
    parts = {f"w.{key}": value for key, value in state.as_dict(packed=True).items()}
    save_file({"w": codes} | parts, tmp_path / "model.safetensors")
    [stored] = bnb_files.as_plain(weights.index(tmp_path)).values()
    wanted = bnb.dequantize_4bit(codes, state)
    for start, stop in ((0, None), (0, 1), (3, 7), (8, 99), (20, 30)):
        torch.testing.assert_close(stored.read(start, stop), wanted[start:stop], atol=0, rtol=0)


@pytest.mark.slow
def test_tuning_such_a_checkpoint_equals_packing_its_original(tmp_path, packed_llama, rows, tuned):
    output = train(
        model=packed_llama, data=rows, output_dir=tmp_path, bnb_4bit_quant_type="fp4", ranks=2, **LORA
    ).output
    assert "is loaded as it is" in output
    assert_same_run(tmp_path, tuned)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


def without(tensors, ending):
    del tensors[f"model.layers.0.mlp.up_proj.weight{ending}"]


def shortened(tensors, ending):
    key = f"model.layers.0.mlp.up_proj.weight{ending}"
    tensors[key] = tensors[key][:-1].clone()


@pytest.mark.parametrize(
    ("damage", "ending"),
    [(without, ""), (without, ".nested_absmax"), (shortened, ""), (shortened, ".absmax")]
    + [(damage, ".quant_state.bitsandbytes__nf4") for damage in (without, shortened)],
)
def test_a_damaged_matrix_is_refused_by_name(tmp_path, packed_llama, damage, ending):
    folder = shutil.copytree(packed_llama, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    damage(tensors, ending)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"layers\.0\.mlp\.up_proj\.weight"):
        tiny.loaded(folder, lora_rank=2)


@pytest.mark.parametrize(
    "settings",
    [{"quant_method": "gptq"}, {"quant_method": "awq"}, {"quant_method": "bitsandbytes", "load_in_8bit": True}],
)
def test_other_schemes_are_refused_with_the_way_out(tmp_path, llama, settings):
    config = json.loads((llama / "config.json").read_text()) | {"quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=f"{settings['quant_method']}.*original weights.*--load_in_4bit"):
        tiny.loaded(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "gemma3"])
def test_a_wrapper_that_bitsandbytes_quantized_keeps_its_other_parts(tmp_path, bnb, rows, family):
    """Its vision tower is in 4 bits too, and is exported unpacked."""
    source = tiny.make_model(tmp_path / "source", family)
    packed = saved_by_bnb(source, tmp_path / "packed")
    for ours in (tiny.loaded(packed, lora_rank=2)[0], tiny.loaded(source, lora_rank=2, load_in_4bit=True)[0]):
        assert_same_logits(ours, on_bnb(source))
    assert "warning" not in train(model=packed, data=rows, output_dir=tmp_path / "out", ranks=2, **LORA).output
    shapes = [{name: value.shape for name, value in weights_in(one).items()} for one in (tmp_path / "out", source)]
    assert shapes[0] == shapes[1]
    assert_same_logits(tiny.loaded(tmp_path / "out" / "adapter")[0], tiny.oracle(tmp_path / "out"))


def test_a_base_in_4_bits_is_evaluated_without_lora(tmp_path, llama, rows, tuned):
    train(model=llama, eval_data=rows, output_dir=tmp_path, load_in_4bit=True, max_steps=0)
    assert logged(tmp_path, "eval_loss") == pytest.approx(logged(tuned, "eval_loss")[:1], abs=1e-6)


def test_stacked_experts_are_refused_by_name(tmp_path):
    with pytest.raises(UserError, match="Stacked experts cannot be held in 4 bits"):
        tiny.loaded(tiny.make_model(tmp_path, "mixtral"), lora_rank=2, load_in_4bit=True)


def test_a_weight_that_is_not_finite_is_not_rounded_away(tmp_path, llama):
    folder = shutil.copytree(llama, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][9, 3] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match="up_proj.weight .* not finite"):
        tiny.loaded(folder, lora_rank=2, load_in_4bit=True)


# Runs


def test_without_lora_it_is_an_error_that_says_why(tmp_path, llama, packed_llama, rows):
    for start in ({"model": llama, "load_in_4bit": True}, {"model": packed_llama}):
        output = train(data=rows, output_dir=tmp_path, status=2, **start).output
        assert "cannot be trained" in output and "--lora_rank 8" in output


def test_the_adapter_loads_in_peft_and_the_export_scores_as_the_log_said(tmp_path, bnb, llama, rows, tuned):
    import peft

    assert logged(tuned, "eval_loss")[-1] < logged(tuned, "eval_loss")[0] - 0.1
    ours, *_ = tiny.loaded(tuned / "adapter")
    assert_same_logits(ours, peft.PeftModel.from_pretrained(on_bnb(llama), tuned / "adapter").train())
    assert_same_logits(ours, tiny.oracle(tuned))
    train(model=tuned, data=rows, eval_data=rows, max_steps=0, output_dir=tmp_path)
    assert logged(tmp_path, "eval_loss") == pytest.approx(logged(tuned, "eval_loss")[-1:], abs=1e-5)


def test_export_merges_into_the_rounded_weights_or_the_original_ones(tmp_path, llama, tuned):
    import peft

    tiny.run("export", model=tuned / "checkpoint-4", output_dir=tmp_path / "rounded")
    torch.testing.assert_close(weights_in(tmp_path / "rounded"), weights_in(tuned), atol=0, rtol=0)

    output = tiny.run("export", model=tuned / "adapter", output_dir=tmp_path / "original", load_in_4bit=False).output
    assert "now has the original ones" in output
    wanted = peft.PeftModel.from_pretrained(tiny.oracle(llama), tuned / "adapter").merge_and_unload().state_dict()
    for name, tensor in weights_in(tmp_path / "original").items():
        torch.testing.assert_close(tensor, wanted[name])


def remove_at_the_first_step(folder):
    tiny.WATCHERS.append(lambda run, step: shutil.rmtree(folder, ignore_errors=True))


def test_the_export_needs_no_files_and_keeps_a_transposed_bf16_model_as_it_was(tmp_path, rows):
    model = tiny.make_model(tmp_path / "model", "gpt2", torch.bfloat16)
    copy = shutil.copytree(model, tmp_path / "copy")
    train(model=model, data=rows, output_dir=tmp_path / "out", before=partial(remove_at_the_first_step, model), **FOUR)
    copy.rename(model)
    tiny.run("export", model=tmp_path / "out" / "adapter", output_dir=tmp_path / "exact", save_dtype="fp32")
    assert_same_logits(tiny.loaded(tmp_path / "out" / "adapter")[0], tiny.oracle(tmp_path / "exact"))
    wanted = {name: tensor.bfloat16() for name, tensor in weights_in(tmp_path / "exact").items()}
    torch.testing.assert_close(weights_in(tmp_path / "out"), wanted, atol=0, rtol=0)


@pytest.mark.parametrize(
    "hardware",
    [
        {"ranks": 3, "gradient_checkpointing": True},
        pytest.param({"ranks": 4, "shard_size": 2}, marks=slow),
        pytest.param({"ranks": 7, "micro_batch_tokens": 32}, marks=slow),  # some ranks have no codes of a matrix
        pytest.param({"compile": True}, marks=slow),
        pytest.param({"compile": True, "ranks": 2, "gradient_checkpointing": True}, marks=slow),
    ],
    ids=str,
)
def test_the_result_does_not_depend_on_the_hardware(tmp_path, llama, rows, tuned, hardware):
    output = train(model=llama, data=rows, output_dir=tmp_path, **FOUR, **hardware).output
    assert "warning" not in output
    assert_same_run(tmp_path, tuned)


def check_scales():
    def check(run, step):
        layer = run.model.blocks[0].q
        kinds = []
        hook = layer.register_forward_pre_hook(lambda *_: kinds.append((layer.weight.dtype, layer.scales.dtype)))
        if step == 1:
            tiny.WATCHERS.append(lambda *_: print("held as", set(kinds)))
        else:
            hook.remove()

    tiny.WATCHERS.append(check)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_fsdp_casts_neither_codes_nor_scales(tmp_path, llama, rows, precision):
    common = {"model": llama, "data": rows, "use_bnb_nested_quant": False, **FOUR}
    train(output_dir=tmp_path / "exact", **common)
    output = train(output_dir=tmp_path / "half", ranks=2, precision=precision, before=check_scales, **common).output
    assert "held as {(torch.uint8, torch.float32)}" in output
    assert logged(tmp_path / "half") == pytest.approx(logged(tmp_path / "exact"), abs=0.03)


def test_a_run_resumes_exactly_and_only_in_4_bits(tmp_path, llama, rows, tuned):
    common = {"model": llama, "data": rows, "output_dir": tmp_path, "resume_from_checkpoint": tuned / "checkpoint-2"}
    assert "--load_in_4bit was True" in train(status=2, **common, **LORA).output
    train(**common, **FOUR)
    torch.testing.assert_close(weights_in(tmp_path), weights_in(tuned), atol=0, rtol=0)


@pytest.mark.slow
def test_the_best_adapter_remembers_its_base(tmp_path, llama, rows):
    train(
        model=llama,
        data=rows,
        eval_data=rows,
        allow_eval_overlap=True,
        eval_steps=1,
        load_best_model_at_end=True,
        output_dir=tmp_path,
        **FOUR,
    )
    assert packed_names(tiny.loaded(tmp_path / "checkpoint-4" / "best")[0])


@pytest.fixture(scope="module")
def unpacked_llama(tmp_path_factory, packed_llama):
    """A plain model of bitsandbytes' values."""
    folder = tmp_path_factory.mktemp("unpacked")
    tiny.oracle(packed_llama, use_kernels=False).dequantize().save_pretrained(folder)
    tiny.write_tokenizer(folder)
    return folder


@pytest.mark.parametrize(
    ("objective", "ranks"),
    [("dpo", 0)]
    + [pytest.param(one, 0, marks=slow) for one in ("ipo", "orpo", "simpo", "kto", "grpo")]
    + [pytest.param(one, 2, marks=slow) for one in ("dpo", "grpo")],
)
def test_an_objective_learns_as_on_a_plain_model_of_those_values(
    tmp_path, llama, unpacked_llama, rows, pairs, objective, ranks
):
    import reward_functions

    common = {"objective": objective, "data": pairs, **LORA, "max_steps": 2, "learning_rate": 1e-3}
    if objective == "kto":
        labelled = [row | {"label": index % 3 > 0} for index, row in enumerate(tiny.make_rows(10))]
        common["data"] = tiny.write_rows(tmp_path / "labelled.jsonl", labelled)
    if objective == "grpo":
        common |= {"data": rows, "reward": f"{reward_functions.__file__}:by_ids", "beta": 0.1}
        common |= {"max_completion_length": 6, "num_generations": 3}
    train(model=unpacked_llama, output_dir=tmp_path / "plain", **common)
    train(model=llama, output_dir=tmp_path / "packed", load_in_4bit=True, ranks=ranks, **common)
    assert logged(tmp_path / "packed", "grad_norm") == pytest.approx(logged(tmp_path / "plain", "grad_norm"), rel=1e-3)
    assert_same_run(tmp_path / "packed", tmp_path / "plain")


@pytest.mark.parametrize("more", [{}, pytest.param({"compile": True}, marks=slow)], ids=str)
def test_generate_gives_an_adapter_the_base_that_it_was_trained_on(tmp_path, llama, unpacked_llama, tuned, more):
    def samples(model, **options):
        prompts = {"prompt": ["red green", "seven"], "max_new_tokens": 16, "output_file": tmp_path / "out.jsonl"}
        tiny.run("generate", model=model, **prompts, **options)
        return tiny.read_lines(tmp_path / "out.jsonl")

    assert samples(tuned / "adapter", **more) == samples(tuned) != samples(tuned / "adapter", load_in_4bit=False)
    assert samples(llama, load_in_4bit=True, **more) == samples(unpacked_llama)


# Memory


def test_the_estimate_counts_the_bytes_that_are_held(llama):
    plain, _, options = tiny.loaded(llama, lora_rank=2)
    packed, *_ = tiny.loaded(llama, lora_rank=2, load_in_4bit=True)
    assert budget.sizes(packed.parameters()) == budget.sizes(plain.parameters())
    assert budget.flops(packed, 9, 5, 20) == budget.flops(plain, 9, 5, 20)

    held = sum(one.nbytes * (4 if one.requires_grad else 1) for one in [*packed.parameters(), *packed.buffers()])
    assert budget.bytes_needed(packed, options, torch.device("cpu"), 9, sharded=False).state == held


def have_free(mib):
    budget.free_bytes = lambda device: mib * budget.MIB


def test_a_run_that_does_not_fit_is_told_of_4_bits_where_they_would_do(tmp_path, rows):
    model = tiny.make_model(tmp_path / "model", hidden_size=256, intermediate_size=512, num_hidden_layers=12)
    common = {"model": model, "data": rows, "output_dir": tmp_path / "out", "max_steps": 1, "batch_size": 1}
    tight = common | {"before": partial(have_free, 28), "merge": False}
    assert "With --lora_rank 8 --load_in_4bit it would fit" in train(status=2, **tight).output
    [told] = re.findall(
        r"With --load_in_4bit it would fit, in about (\d+)", train(status=2, lora_rank=8, **tight).output
    )
    assert int(told) < 28
    train(lora_rank=8, load_in_4bit=True, **tight)

    hopeless = common | {"before": partial(have_free, 2), "output_dir": tmp_path / "other"}
    output = train(status=2, lora_rank=8, **hopeless).output
    assert "does not fit" in output and "4bit" not in output


def hide_layers():
    """Forget these packages, and make any import of them fail."""
    for name in [name for name in sys.modules if name.startswith(("layers.", "extras.weights."))]:
        del sys.modules[name]
    sys.modules["layers"] = sys.modules["extras.weights"] = None


def test_a_run_in_16_bits_needs_no_extra_and_records_nothing(tmp_path, llama, rows):
    train(model=llama, data=rows, output_dir=tmp_path, before=hide_layers, **LORA)
    assert not list(tmp_path.rglob("quantization_config.json"))
    assert "finished already" in train(model=llama, data=rows, output_dir=tmp_path, load_in_4bit=False, **LORA).output
