"""How recent checkpoints lie on disk: other parts beside the language model, experts apart, and FP8 and MXFP4."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import tiny
from model_cases import SEQUENCES, edit_config, edit_weights, their_logits
from support import UserError
from support.models import model_files, weights
from support.runs import saving
from tiny import train, weights_in


def exported(source, folder, **options):
    model, blueprint, parsed = tiny.loaded(source, **options)
    folder.mkdir()
    saving.write_whole(model, blueprint, parsed, folder)
    return folder


# Wrappers


def test_the_other_parts_pass_unchanged_into_checkpoints_and_the_export(tmp_path, rows):
    source, out = tiny.make_model(tmp_path / "source", "qwen3_5", dtype=torch.bfloat16), tmp_path / "out"
    wide = {name: torch.randn(4) for name in weights_in(source) if name.endswith("A_log")}  # as in the real ones
    edit_weights(
        source, wide | {"mtp.layers.0.mlp.up_proj.weight": torch.randn(3, 5), "mtp.norm.weight": torch.ones(3)}
    )
    (source / "preprocessor_config.json").write_text('{"patch_size":   4}')
    before = weights_in(source)
    others = {name: value for name, value in before.items() if name.startswith(("mtp", "model.visual"))}

    recipe = {"model": source, "data": rows, "max_steps": 2, "save_steps": 1, "lr": 1e-3, "add_special_tokens": "<x>"}
    assert "copied into the export: visual, mtp" in train(output_dir=out, ranks=3, **recipe).output
    tiny.run("export", model=out / "checkpoint-2", output_dir=tmp_path / "again")
    for folder in (out / "checkpoint-1", out, tmp_path / "again"):
        after = weights_in(folder)
        assert after.keys() == before.keys()
        torch.testing.assert_close({name: after[name] for name in others}, others, atol=0, rtol=0)
        assert (folder / "preprocessor_config.json").read_text() == '{"patch_size":   4}'
        assert tiny.oracle(folder).config.text_config.vocab_size == tiny.VOCAB + 1
    assert {name: value.dtype for name, value in after.items()} == {name: value.dtype for name, value in before.items()}
    torch.testing.assert_close(after, weights_in(out), atol=0, rtol=0)


def zero_in_place(folder):
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(8 + int.from_bytes(file.read(8), "little"))
        file.write(bytes((folder / "model.safetensors").stat().st_size - file.tell()))


@pytest.mark.parametrize("harm", [shutil.rmtree, zero_in_place])
def test_the_export_is_whole_even_if_the_source_has_gone_or_changed(tmp_path, harm):
    source = tiny.make_model(tmp_path / "source", "gemma3")
    tower = json.loads((source / "config.json").read_text())["vision_config"]
    edit_config(source, vision_config=tower | {"_name_or_path": str(tmp_path)})
    wanted = {name: value.clone() for name, value in weights_in(source).items()}
    model, blueprint, options = tiny.loaded(source)
    harm(source)
    saving.write_whole(model, blueprint, options, tmp_path)
    torch.testing.assert_close(weights_in(tmp_path), wanted, atol=0, rtol=0)
    assert not [path for path in tmp_path.glob("*.json") if str(tmp_path) in path.read_text()]


def test_an_adapter_may_have_idle_factors_in_the_vision_tower_but_no_trained_ones(tmp_path):
    from peft import LoraConfig, get_peft_model

    base = tiny.oracle(tiny.make_model(tmp_path / "source", "gemma3"))
    theirs = get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj"]))
    for part in ("language_model", "vision_tower"):
        for name, parameter in theirs.named_parameters():
            if "lora_B" in name and part in name:
                parameter.data.normal_()
        theirs.save_pretrained(tmp_path / part)
    got = tiny.logits_of(tiny.loaded(tmp_path / "language_model")[0], SEQUENCES)
    torch.testing.assert_close(got, their_logits(theirs), atol=1e-4, rtol=0)
    with pytest.raises(UserError, match="vision_tower.* is not in the language model"):
        tiny.loaded(tmp_path / "vision_tower")


def test_peft_refuses_a_wrappers_adapter_for_the_text_model_alone(tmp_path, rows):
    """That is what AutoModelForCausalLM makes of Qwen3.5. With short names, peft would go on without the factors."""
    from peft import AutoPeftModelForCausalLM

    source, out = tiny.make_model(tmp_path / "source", "qwen3_5"), tmp_path / "out"
    assert "AutoModelForImageTextToText" in train(model=source, data=rows, output_dir=out, lora_rank=2).output
    with pytest.raises(ValueError, match="not found in the base model"):
        AutoPeftModelForCausalLM.from_pretrained(out / "adapter")


# Experts


@pytest.mark.parametrize("apart", [True, False])
def test_experts_are_exported_as_they_came_also_in_shards(tmp_path, monkeypatch, apart):
    source = tiny.make_model(tmp_path / "source", "qwen3_5_moe")
    if not apart:
        tiny.oracle(source).save_pretrained(source := tmp_path / "fused", save_original_format=False)
        tiny.write_tokenizer(source)
    assert any("experts.0." in key for key in weights_in(source)) == apart

    monkeypatch.setattr(weights, "FILE_BYTES", 20_000)
    out = exported(source, tmp_path / "out")
    torch.testing.assert_close(weights_in(out), weights_in(source), atol=0, rtol=0)
    listed = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert listed == {key: path.name for path in out.glob("*.safetensors") for key in load_file(path)}
    torch.testing.assert_close(their_logits(tiny.oracle(out)), their_logits(tiny.oracle(source)), atol=0, rtol=0)


EXPERT = "model.layers.1.block_sparse_moe.experts"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{EXPERT}.1.w3.weight": None}, f"lack {EXPERT}.1.w3.weight"),
        ({f"{EXPERT}.1.w2.weight": torch.ones(3, 3)}, "unlike the other experts"),
        ({f"{EXPERT}.2.w{n}.weight": None for n in (1, 2, 3)}, r"has the shape \(2, "),
    ],
)
def test_a_missing_or_misshapen_expert_is_named(tmp_path, changes, message):
    edit_weights(tiny.make_model(tmp_path, "mixtral"), changes)
    with pytest.raises(UserError, match=message):
        tiny.loaded(tmp_path)


@pytest.mark.parametrize(
    ("family", "stacks", "version", "turned"),
    [
        ("qwen3_moe", "down_proj", "0.18.1", True),
        ("qwen3_moe", "down_proj", "0.19.0", True),
        ("qwen3_moe", "down_proj", "0.19.1", False),
        ("qwen3_moe", "gate_up_proj down_proj", None, True),
        ("qwen3_moe", "down_proj", None, None),
        ("qwen3_moe", "down_proj", "0.19.1.dev0@abc", None),
        ("gpt_oss", "down_proj", None, False),
        ("gpt_oss", "gate_up_proj down_proj", "0.19.0", True),
        ("gpt_oss", "down_proj", "0.19.0", None),
    ],
)
def test_experts_adapters_are_read_as_their_peft_wrote_them(tmp_path, family, stacks, version, turned):
    """The experts' down_proj is square. peft itself makes the other layout, if it is told that a stack is turned."""
    from peft import LoraConfig, get_peft_model

    width = {"moe_intermediate_size" if family == "qwen3_moe" else "intermediate_size": 32}
    base = tiny.oracle(tiny.make_model(tmp_path / "source", family, **width))
    for layer in base.model.layers:
        layer.mlp.experts.is_transposed ^= bool(turned)
    targets = [f"mlp.experts.{name}" for name in stacks.split()]
    theirs = get_peft_model(
        base, LoraConfig(r=3, target_modules=[], target_parameters=targets, init_lora_weights=False)
    )
    theirs.save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "adapter_config.json").read_text()) | {"peft_version": version}
    settings = {key: value for key, value in settings.items() if value is not None}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))

    if turned is None:
        with pytest.raises(UserError, match="does not tell which way round"):
            tiny.loaded(tmp_path)
        return
    model, blueprint, options = tiny.loaded(tmp_path)
    (tmp_path / "ours").mkdir()
    saving.save(model, blueprint, options, tmp_path / "ours")
    for one in (model, tiny.loaded(tmp_path / "ours")[0]):
        torch.testing.assert_close(tiny.logits_of(one, SEQUENCES), their_logits(theirs), atol=1e-4, rtol=0)


# Fewer bits


BY_EIGHTS = {"quant_method": "fp8", "weight_block_size": [8, 8]}


def to_fp8(folder, grid, ending="_scale_inv"):
    """Returns the weights as transformers unpacks them. `grid` gives the scales' shape from a matrix's."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    plain, changes = {name: value.clone() for name, value in weights_in(folder).items()}, {}
    for name, value in plain.items():
        if "_proj" in name and value.ndim > 1:
            scales = 0.01 + torch.rand(grid(*value.shape))
            changes |= {name: (5 * value).to(torch.float8_e4m3fn), name + ending: scales}
            plain[name] = Fp8Dequantize(None)._dequantize_one(changes[name], scales, torch.float32)
    edit_weights(folder, changes)
    return plain


@pytest.mark.parametrize(
    ("family", "scheme", "grid", "ending"),
    [
        (
            "qwen3_moe",
            {"quant_method": "fp8", "weight_block_size": [8, 8]},
            lambda o, i: (o // 8, i // 8),
            "_scale_inv",
        ),
        ("mistral3", {"quant_method": "fp8", "weight_block_size": None}, lambda *_: (), "_scale_inv"),
        ("llama", {"quant_method": "compressed-tensors", "format": "float-quantized"}, lambda o, i: (o, 1), "_scale"),
        ("gemma4_text", BY_EIGHTS, lambda *shape: (*shape[:-2], shape[-2] // 8, shape[-1] // 8), "_scale_inv"),
    ],
    ids=["blocks", "one scale", "rows", "stacked"],
)
def test_fp8_is_read_by_its_scales_and_exported_plain(tmp_path, family, scheme, grid, ending):
    source = tiny.make_model(tmp_path / "source", family, **tiny.GEMMA_EXPERTS if "gemma" in family else {})
    wanted = to_fp8(source, grid, ending)
    edit_config(source, quantization_config=scheme)
    out = exported(source, tmp_path / "out")
    torch.testing.assert_close(weights_in(out), wanted, atol=0, rtol=0)
    assert "quantization_config" not in (out / "config.json").read_text()

    _, blueprint, options = tiny.loaded(source)
    assert "unpacked as they are read" in " ".join(model_files.notes(blueprint, options))
    for stored in blueprint.stored.values():  # a rank reads only some rows
        assert torch.equal(stored.read(1, 3), stored.read()[1:3])


def test_fp8_blocks_may_overhang_the_matrix(tmp_path):
    key = "model.layers.0.mlp.up_proj.weight"  # 48 by 32
    scales = torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    edit_weights(
        tiny.make_model(tmp_path), {key: torch.ones(48, 32).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
    )
    compressed = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    groups = {"config_groups": {"group_0": {"weights": {"block_structure": [20, 20]}}}}
    for scheme in (BY_EIGHTS | {"weight_block_size": [20, 20]}, compressed | groups):
        edit_config(tmp_path, quantization_config=scheme)
        wanted = torch.kron(scales, torch.ones(20, 20))[:48, :32]
        assert torch.equal(tiny.loaded(tmp_path)[0].blocks[0].up.weight, wanted)

    for scheme in (BY_EIGHTS, compressed):  # blocks of 16 would fit too, and are not guessed
        edit_config(tmp_path, quantization_config=scheme)
        with pytest.raises(UserError, match="does not fit"):
            tiny.loaded(tmp_path)
    edit_config(tmp_path, drop=["quantization_config"])
    with pytest.raises(UserError, match="is in FP8, and no scales"):
        tiny.loaded(tmp_path)


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_other_schemes_are_refused_with_the_way_out(tmp_path, method):
    edit_config(tiny.make_model(tmp_path), quantization_config={"quant_method": method, "bits": 4})
    with pytest.raises(UserError, match=f"{method}, which is not supported. Use the model's original weights"):
        tiny.loaded(tmp_path)


def test_mxfp4_is_read_as_transformers_unpacks_it(tmp_path, rows):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source = tiny.make_model(tmp_path / "source", "gpt_oss", dtype=torch.bfloat16, intermediate_size=64)
    wanted, changes = {name: value.clone() for name, value in weights_in(source).items()}, {}
    for name in [name for name in wanted if name.endswith("_proj")]:
        experts, inputs, outputs = wanted[name].shape
        draw = partial(torch.randint, dtype=torch.uint8)
        blocks, scales = (
            draw(256, (experts, outputs, inputs // 32, 16)),
            draw(118, 124, (experts, outputs, inputs // 32)),
        )
        changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
        wanted[name] = convert_moe_packed_tensors(blocks, scales)
    edit_weights(source, changes)
    edit_config(source, quantization_config={"quant_method": "mxfp4"})

    train(model=source, data=rows, output_dir=tmp_path / "out", max_steps=1, lr=0, ranks=2)
    torch.testing.assert_close(weights_in(tmp_path / "out"), wanted, atol=0, rtol=0)
    got = tiny.logits_of(tiny.loaded(source)[0], SEQUENCES)
    torch.testing.assert_close(got, their_logits(tiny.oracle(tmp_path / "out")), atol=1e-4, rtol=0)
