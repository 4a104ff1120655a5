"""Adapters to and from peft, token rows, and the merge."""

import json
import shutil
from itertools import product

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model

import tiny
from model_cases import ADDED, SEQUENCES, add_tensors, assert_holds, edit_config, edit_weights, slow, their_logits
from support import UserError
from support.models import lora_choices, model_files
from support.runs import saving
from tiny import logged, train, weights_in

LORA = {
    "lora_rank": 4,
    "max_steps": 3,
    "batch_size": 4,
    "learning_rate": 2e-2,
    "adam_epsilon": 1e-5,
    "logging_steps": 1,
}
WITH_NEW = [*SEQUENCES, [257, 3, 258, 4, 5]]


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    rows = [row | {"completion": f"<x>{row['completion']}<y>"} for row in tiny.make_rows(8)]
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "marked.jsonl", rows)


@pytest.mark.parametrize(
    ("family", "added"),
    [
        ("llama", False),
        ("gpt2", True),
        *slow(("llama", True), ("gpt2", False), *product(["gpt_neox", "phi3", "gemma2"], [False, True])),
    ],
)
def test_our_adapter_in_peft_and_merged(tmp_path, marked, family, added):
    source, out = tiny.make_model(tmp_path / "source", family), tmp_path / "out"
    tokens = {"add_special_tokens": ["<x>", "<y>"]} if added else {}
    train(model=source, data=marked, output_dir=out, gradient_checkpointing=True, weight_decay=0.1, **LORA, **tokens)
    sequences, adapter = WITH_NEW if added else SEQUENCES, weights_in(out / "adapter")
    got = tiny.logits_of(tiny.loaded(out / "adapter")[0], sequences)
    in_peft = AutoPeftModelForCausalLM.from_pretrained(out / "adapter", attn_implementation="eager")
    for theirs in (in_peft, tiny.oracle(out)):
        torch.testing.assert_close(got, their_logits(theirs, sequences), atol=1e-4, rtol=0)
    assert all(value.abs().max() > 0 for name, value in adapter.items() if "lora_B" in name)
    before, after = weights_in(source), weights_in(out)
    assert before.keys() == after.keys()  # tied stays tied
    for name in before:
        is_adapted = f"base_model.model.{name.removesuffix('weight')}lora_A.weight" in adapter and name.endswith(
            "weight"
        )
        assert torch.equal(after[name][: len(before[name])], before[name]) != is_adapted


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"target_modules": "all-linear", "use_rslora": True, "fan_in_fan_out": True}),
        ("gpt_neox", {"trainable_token_indices": {"embed_in": [257, 258], "lm_head": [258]}}),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
        ("gemma2", {"modules_to_save": ["lm_head"]}),
        ("gemma2", {"trainable_token_indices": {"embed_tokens": [257, 258], "lm_head": [258, 3]}}),
        ("gemma2", {"trainable_token_indices": {"lm_head": [257, 258]}}),
        ("gpt2", {"fan_in_fan_out": True, "trainable_token_indices": [258, 257]}),
        *slow(
            ("gemma2", {"trainable_token_indices": {"embed_tokens": [257, 258], "lm_head": [257, 258]}}),
            ("llama", {"target_modules": ["q_proj", "v_proj"]}),
            ("glm4", {"target_modules": ["gate_up_proj"], "layers_to_transform": [1]}),
        ),
    ],
    ids=str,
)
def test_pefts_adapter_here_and_back(tmp_path, rows, family, settings):
    source, start, out = tiny.make_model(tmp_path / "source", family), tmp_path / "start", tmp_path / "out"
    base, grows = tiny.oracle(source), "trainable_token_indices" in settings
    if grows:
        base.resize_token_embeddings(259, mean_resizing=False)
    theirs = get_peft_model(base, LoraConfig(r=4, lora_alpha=12, task_type="CAUSAL_LM", **settings))
    for parameter in filter(lambda parameter: parameter.requires_grad, theirs.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    theirs.save_pretrained(start)
    sequences = WITH_NEW if grows else SEQUENCES
    wanted = their_logits(theirs, sequences)
    torch.testing.assert_close(tiny.logits_of(tiny.loaded(start)[0], sequences), wanted, atol=1e-4, rtol=0)

    train(model=start, data=rows, output_dir=out, max_steps=1, learning_rate=0)
    base = tiny.oracle(source)
    base.resize_token_embeddings(259 if grows else 257, mean_resizing=False)
    for again in (PeftModel.from_pretrained(base, out / "adapter"), tiny.oracle(out)):
        torch.testing.assert_close(their_logits(again, sequences), wanted, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_sharding_changes_nothing_and_an_adapter_goes_on(tmp_path, llama, marked):
    common = {
        "data": marked,
        "eval_data": marked,
        "allow_eval_overlap": True,
        "add_special_tokens": ["<x>", "<y>"],
        **LORA,
    }
    train(model=llama, output_dir=tmp_path / "one", **common)
    train(
        model=llama,
        output_dir=tmp_path / "three",
        ranks=3,
        gradient_checkpointing=True,
        micro_batch_tokens=50,
        **common,
    )
    for part in (".", "adapter"):
        torch.testing.assert_close(
            *(weights_in(tmp_path / name / part) for name in ("one", "three")), atol=1e-4, rtol=0
        )
    train(model=llama, output_dir=tmp_path / "half", ranks=2, precision="bf16", merge=False, **common)
    assert logged(tmp_path / "half") == pytest.approx(logged(tmp_path / "one"), abs=0.03)
    assert not (tmp_path / "half" / "config.json").exists()
    train(
        model=tmp_path / "three" / "adapter",
        output_dir=tmp_path / "on",
        data=marked,
        eval_data=marked,
        allow_eval_overlap=True,
        max_steps=2,
    )
    first, last = logged(tmp_path / "on", "eval_loss")[::2]
    assert first == pytest.approx(logged(tmp_path / "three", "eval_loss")[-1], abs=1e-5) and last < first
    assert weights_in(tmp_path / "on" / "adapter").keys() == weights_in(tmp_path / "three" / "adapter").keys()


def test_modules_to_save_keeps_a_tied_head_tied(tmp_path, llama, rows):
    train(
        model=llama,
        data=rows,
        output_dir=tmp_path,
        modules_to_save=["lm_head", "norm"],
        target_modules="q_proj,v_proj",
        **LORA,
    )
    changed = {name for name, value in weights_in(llama).items() if not torch.equal(value, weights_in(tmp_path)[name])}
    assert {name.split(".")[-2] for name in changed} == {"embed_tokens", "norm", "q_proj", "v_proj"}
    wanted = their_logits(tiny.oracle(tmp_path))
    torch.testing.assert_close(
        their_logits(PeftModel.from_pretrained(tiny.oracle(llama), tmp_path / "adapter")), wanted, atol=1e-4, rtol=0
    )
    assert tiny.loaded(tmp_path / "adapter")[0].head is None


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]}, {}),
        ({"instruction": "hi", "output": "ho"}, {"chat_template": "chatml"}),
    ],
)
def test_only_never_trained_template_tokens_get_rows(tmp_path, row, settings):
    from tokenizers import Tokenizer

    source = tiny.make_model(tmp_path / "source", vocab_size=260)
    backend = Tokenizer.from_file(str(source / "tokenizer.json"))
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    backend.save(str(source / "tokenizer.json"))
    head = weights_in(source)["lm_head.weight"].clone()
    head[258] = head[259] + 1e-3  # what pre-training makes of two tokens that it never sees
    edit_weights(source, {"lm_head.weight": head})
    data = tiny.write_rows(tmp_path / "rows.jsonl", [row])
    train(model=source, data=data, output_dir=tmp_path / "out", **LORA, **settings)
    before, after = weights_in(source), weights_in(tmp_path / "out")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert (before[name] != after[name]).any(1).nonzero().flatten().tolist() == [258]
    assert 258 in json.loads((tmp_path / "out" / "generation_config.json").read_text())["eos_token_id"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "untrained"), [("SmolLM2-135M", [1, 2]), ("SmolLM2-135M-Instruct", [])])
def test_never_trained_tokens_of_real_models(name, untrained):
    from support import hub
    from support.models import weights

    model = f"HuggingFaceTB/{name}"
    tiny.skip_unless_served(model)
    table = weights.index(hub.fetch(model, "", weights=True))["model.embed_tokens.weight"]
    assert lora_choices.never_trained(table, [0, 1, 2]) == untrained


def test_a_merge_into_bf16_is_rounded_once(tmp_path, rows):
    source = tiny.make_model(tmp_path / "source")
    train(model=source, data=rows, output_dir=tmp_path / "out", precision="bf16", save_dtype="bf16", **LORA)
    name, adapter = "model.layers.1.mlp.up_proj", weights_in(tmp_path / "out" / "adapter")
    a, b = (adapter[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB")
    wanted = (weights_in(source)[f"{name}.weight"] + 2 * b @ a).bfloat16()
    assert torch.equal(weights_in(tmp_path / "out")[f"{name}.weight"], wanted)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox"])
def test_an_adapter_keeps_added_tensors_and_peft_still_loads_it(tmp_path, family):
    source = tiny.make_model(tmp_path / "source", family)
    model, blueprint, options = tiny.loaded(source, lora_rank=2, modules_to_save="lm_head")
    wanted = tiny.logits_of(model, SEQUENCES)
    for name in ("plain", "added"):
        (tmp_path / name).mkdir()
        saving.save(add_tensors(model) if name == "added" else model, blueprint, options, tmp_path / name)

    plain, added = (model_files.read_folder(tmp_path / name, blueprint.config)[0] for name in ("plain", "added"))
    assert added.keys() == plain.keys() | ADDED.keys()
    assert_holds(added, ADDED)
    assert len({(tmp_path / name / "adapter_config.json").read_text() for name in ("plain", "added")}) == 1
    in_peft = PeftModel.from_pretrained(tiny.oracle(source), tmp_path / "added")
    torch.testing.assert_close(their_logits(in_peft), wanted, atol=1e-4, rtol=0)


def test_the_frozen_base_is_in_the_compute_type(llama):
    model = tiny.loaded(llama, lora_rank=2, precision="bf16")[0]
    assert {(p.requires_grad, p.dtype) for p in model.parameters()} == {(True, torch.float32), (False, torch.bfloat16)}


def test_refusals(tmp_path, llama):
    with pytest.raises(UserError, match="no 'c_attn' for it. Choose from: q_proj"):
        tiny.loaded(llama, lora_rank=2, target_modules="c_attn")
    get_peft_model(tiny.oracle(llama), LoraConfig(r=4)).save_pretrained(tmp_path / "plain")
    with pytest.raises(UserError, match="an adapter of rank 4"):
        tiny.loaded(tmp_path / "plain", lora_rank=2)
    get_peft_model(tiny.oracle(llama), LoraConfig(use_dora=True)).save_pretrained(tmp_path / "dora")
    with pytest.raises(UserError, match="use_dora"):
        tiny.loaded(tmp_path / "dora")


def test_a_folder_with_weights_and_an_adapter_is_its_own_base(tmp_path, llama, rows):
    both = tiny.make_model(tmp_path / "both")
    edit_weights(both, {"model.norm.weight": torch.ones(32)})
    get_peft_model(tiny.oracle(llama), LoraConfig(r=2, init_lora_weights=False)).save_pretrained(tmp_path / "adapter")
    shutil.copytree(tmp_path / "adapter", both, dirs_exist_ok=True)
    wanted = their_logits(tiny.oracle(both))

    train(model=both, data=rows, output_dir=tmp_path / "out", max_steps=1, learning_rate=0)
    assert weights_in(tmp_path / "out" / "adapter").keys() == weights_in(tmp_path / "adapter").keys()
    for folder in (both, tmp_path / "out", tmp_path / "out" / "adapter"):
        torch.testing.assert_close(tiny.logits_of(tiny.loaded(folder)[0], SEQUENCES), wanted, atol=1e-4, rtol=0)


def test_options_that_would_undo_an_adapter_are_refused(tmp_path, llama):
    config = LoraConfig(target_modules=["q_proj"], trainable_token_indices=[3])
    get_peft_model(tiny.oracle(llama), config).save_pretrained(tmp_path)
    assert len(tiny.loaded(tmp_path, target_modules="q_proj")[1].adapted) == 2
    for options in ({"modules_to_save": "q_proj"}, {"modules_to_save": "lm_head"}, {"target_modules": "up_proj"}):
        with pytest.raises(UserError, match="cannot change"):
            tiny.loaded(tmp_path, **options)
    with pytest.raises(UserError, match="leaves LoRA nothing"):
        tiny.loaded(llama, lora_rank=2, target_modules="q_proj", modules_to_save="q_proj")


def test_a_new_token_of_a_head_with_a_bias_has_the_same_logits_in_peft(tmp_path, marked):
    source, out = tiny.make_model(tmp_path / "source", "gptj"), tmp_path / "out"
    train(model=source, data=marked, output_dir=out, add_special_tokens=["<x>", "<y>"], **LORA)
    in_peft = AutoPeftModelForCausalLM.from_pretrained(out / "adapter", attn_implementation="eager")
    wanted = their_logits(tiny.oracle(out), WITH_NEW)
    torch.testing.assert_close(their_logits(in_peft, WITH_NEW), wanted, atol=1e-5, rtol=0)
    torch.testing.assert_close(tiny.logits_of(tiny.loaded(out / "adapter")[0], WITH_NEW), wanted, atol=1e-4, rtol=0)


def with_a_token_past_the_embedding(folder):
    """As Gemma 3's text models have their image token."""
    from tokenizers import Tokenizer

    backend = Tokenizer.from_file(str(tiny.make_model(folder) / "tokenizer.json"))
    backend.add_special_tokens(["<image>"])
    backend.save(str(folder / "tokenizer.json"))
    return folder


def test_the_table_grows_only_for_a_token_that_is_asked_for_or_used(tmp_path, rows):
    source = with_a_token_past_the_embedding(tmp_path / "source")
    using = tiny.write_rows(tmp_path / "using.jsonl", [{"input_ids": [1, 257, 2]}])
    cases = {"unused": ({}, 257), "asked": ({"add_special_tokens": "<image>"}, 258), "used": ({"data": using}, 258)}
    for name, (options, size) in cases.items():
        output = train(**{"model": source, "data": rows, "output_dir": tmp_path / name} | LORA | options).output
        assert len(weights_in(tmp_path / name)["lm_head.weight"]) == size
        assert ("vLLM refuses this adapter" in output) == (size == 258)
    in_peft = PeftModel.from_pretrained(tiny.oracle(source), tmp_path / "unused" / "adapter")
    wanted = their_logits(tiny.oracle(tmp_path / "unused"))
    torch.testing.assert_close(their_logits(in_peft), wanted, atol=1e-4, rtol=0)
    tiny.run("generate", model=tmp_path / "unused" / "adapter", prompt="red", prompt_tokens=2)


def test_a_pad_that_has_no_row_is_not_the_exports_pad_for_sampling(tmp_path, rows):
    source = with_a_token_past_the_embedding(tmp_path / "source")
    settings = json.loads((source / "tokenizer_config.json").read_text())
    (source / "tokenizer_config.json").write_text(json.dumps(settings | {"pad_token": "<image>"}))
    train(model=source, data=rows, output_dir=tmp_path / "out", packing=False, max_steps=1)
    assert tiny.oracle(tmp_path / "out").generation_config.pad_token_id == tiny.EOS


def test_a_resumed_run_keeps_the_size_of_its_table(tmp_path, rows):
    source = with_a_token_past_the_embedding(tmp_path / "source")
    using = tiny.write_rows(tmp_path / "using.jsonl", [{"input_ids": [1, 257, 2]}])
    options = {"model": source, "data": rows, "max_steps": 2, "save_steps": 1}
    train(**options, eval_data=using, output_dir=tmp_path / "whole")
    train(**options, output_dir=tmp_path / "resumed", resume_from_checkpoint=tmp_path / "whole" / "checkpoint-1")
    assert len(weights_in(tmp_path / "resumed")["lm_head.weight"]) == 258
    torch.testing.assert_close(weights_in(tmp_path / "resumed"), weights_in(tmp_path / "whole"), atol=0, rtol=0)


def test_an_adapter_can_do_without_token_rows_where_the_table_has_room(tmp_path, llama, marked):
    source, out = tiny.make_model(tmp_path / "source", vocab_size=260), tmp_path / "out"
    options = LORA | {"data": marked, "add_special_tokens": ["<x>", "<y>"], "train_token_rows": False}
    assert "vLLM" not in train(model=source, output_dir=out, **options).output
    assert all(".lora_" in name for name in weights_in(out / "adapter"))
    in_peft = PeftModel.from_pretrained(tiny.oracle(source), out / "adapter")
    wanted = their_logits(tiny.oracle(out), WITH_NEW)
    torch.testing.assert_close(their_logits(in_peft, WITH_NEW), wanted, atol=1e-4, rtol=0)
    assert "has no row for <y>" in train(model=llama, output_dir=tmp_path / "no", status=2, **options).output


# An adapter's base


@pytest.fixture
def base_and_adapter(tmp_path):
    base = tiny.make_model(tmp_path / "base", "mistral", dtype=torch.bfloat16)
    (tmp_path / "adapter").mkdir()
    saving.save(*tiny.loaded(base, lora_rank=2), tmp_path / "adapter")
    return base, tmp_path / "adapter"


def change_rows(folder, change):
    table = weights_in(folder)["lm_head.weight"].clone()
    edit_weights(folder, {"lm_head.weight": change(table)})


def nudge_one_number(table):
    table.view(torch.int16)[200, 17] += 1
    return table


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda base: change_rows(base, nudge_one_number), "head.weight"),
        (lambda base: change_rows(base, lambda table: table[[*range(255), 256, 255]]), "head.weight"),
        (lambda base: edit_config(base, rope_parameters={"rope_theta": 10001.0}), "rope"),
        (lambda base: edit_config(base, rms_norm_eps=1e-5), "eps"),
        (lambda base: edit_config(base, sliding_window=8), "window"),
        (lambda base: edit_config(base, hidden_act="gelu"), "activation"),
    ],
)
def test_an_adapter_refuses_another_base(base_and_adapter, change, named):
    base, adapter = base_and_adapter
    change(base)
    with pytest.raises(UserError, match=f"base model has changed.*{named} differs"):
        tiny.loaded(adapter)
    (adapter / "source.json").unlink()
    tiny.loaded(adapter)


def test_every_script_refuses_another_base(tmp_path, base_and_adapter, rows):
    base, adapter = base_and_adapter
    change_rows(base, nudge_one_number)
    out = {"output_dir": tmp_path / "out"}
    for script, options in {"train": out | {"data": rows}, "generate": {"prompt": "a"}, "export": out}.items():
        assert "base model has changed" in tiny.run(script, model=adapter, status=2, **options).output


def test_an_adapter_takes_its_base_in_another_place_type_and_layout(tmp_path, base_and_adapter):
    base, adapter = base_and_adapter
    tiny.oracle(base).save_pretrained(moved := tmp_path / "moved", max_shard_size="20KB")
    old_layout = {"rope_theta": 10000, "use_cache": False, "max_position_embeddings": 512, "_name_or_path": "x"}
    edit_config(moved, drop=["rope_parameters", "head_dim"], **old_layout)
    shutil.rmtree(base)
    settings = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": str(moved)}))
    got = tiny.logits_of(tiny.loaded(adapter)[0], SEQUENCES)
    torch.testing.assert_close(got, their_logits(tiny.oracle(moved)), atol=1e-4, rtol=0)


def test_an_adapter_that_kept_only_its_bases_first_rows_is_checked_by_those(base_and_adapter):
    base, adapter = base_and_adapter
    kept = json.loads((adapter / "source.json").read_text())
    (adapter / "source.json").write_text(json.dumps({key: kept[key] for key in ("dtype", "exact", "checksums")}))
    tiny.loaded(adapter)
    change_rows(base, torch.neg)
    with pytest.raises(UserError, match="base model has changed"):
        tiny.loaded(adapter)


def test_the_checksums_that_adapters_keep_stay_the_same():
    identity = tiny.loaded(tiny.ROOT / "tests" / "stored" / "format-1" / "model")[1].source.identity
    assert sum(identity.values()) == 63964902466
