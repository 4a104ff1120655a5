"""Each family and feature against transformers: logits, gradients, and the export."""

import json
from dataclasses import replace
from functools import partial
from importlib import import_module

import pytest
import torch
from safetensors.torch import load_file, save_file

import model_utils
import tiny
from model import Decoder, rope_angles
from model_cases import (
    ADDED,
    CASES,
    SEQUENCES,
    add_tensors,
    assert_holds,
    edit_config,
    edit_weights,
    loss_of,
    slow,
    their_logits,
)
from support import UserError, hub
from support.models import families, model_files, tensor_names, weights
from support.options import Options
from support.runs import saving

FAMILIES = [*families.FAMILIES, *families.IN_LAYERS]


@pytest.mark.parametrize("case", CASES)
def test_logits_gradients_and_export(tmp_path, case):
    source = tiny.make_model(tmp_path / "source", CASES[case][0], **CASES[case][1])
    (ours, blueprint, options), theirs = tiny.loaded(source, max_seq_length=40), tiny.oracle(source)
    got, wanted = tiny.logits_of(ours, SEQUENCES), their_logits(theirs)
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0)
    loss_of(got).backward()
    loss_of(wanted).backward()
    used = {name: p for name, p in theirs.named_parameters() if p.grad is not None}  # not a vision tower
    gradients = {tensor_names.our_name(ours.config, name): p.grad for name, p in used.items()}
    torch.testing.assert_close({name: p.grad for name, p in ours.named_parameters()}, gradients, atol=1e-4, rtol=1e-4)

    (out := tmp_path / "export").mkdir()
    saving.write_whole(ours, blueprint, options, out)
    assert tiny.weights_in(out).keys() == tiny.weights_in(source).keys()
    torch.testing.assert_close(their_logits(tiny.oracle(out)), wanted, atol=0, rtol=0)
    if CASES[case][0] not in ("ministral3", "qwen3_5_text", "qwen3_5_moe_text", "gemma4_text"):
        edit_config(out, drop=("rope_parameters", "dtype"))  # what transformers 4 reads, and writes
    torch.testing.assert_close(their_logits(tiny.oracle(out)), wanted, atol=0, rtol=0)
    torch.testing.assert_close(tiny.logits_of(tiny.loaded(out, max_seq_length=40)[0], SEQUENCES), got, atol=0, rtol=0)


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "qwen2"])
def test_old_configs_name_no_layer_types(tmp_path, family):
    tiny.make_model(tmp_path, family, num_hidden_layers=6, sliding_window=5)
    old = {"sliding_window": 5} | ({"use_sliding_window": True, "max_window_layers": 2} if family == "qwen2" else {})
    edit_config(tmp_path, drop=("layer_types", "rope_parameters", "_sliding_window_pattern"), **old)
    got = tiny.logits_of(tiny.loaded(tmp_path)[0], SEQUENCES)
    torch.testing.assert_close(got, their_logits(tiny.oracle(tmp_path)), atol=1e-4, rtol=0)


REAL = ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*REAL, "EleutherAI/pythia-70m", "openai-community/gpt2"])
def test_real_models(tmp_path, name):
    from transformers import AutoModelForCausalLM

    tiny.skip_unless_served(name)
    (ours, blueprint, options), theirs = tiny.loaded(name), tiny.oracle(name)
    start = "The old lighthouse keeper climbed the stairs every single night,"
    sequences = [blueprint.tokenizer.encode(start + end) for end in (" and lit the lamp.", " but not tonight.")]
    wanted = their_logits(theirs, sequences)
    if "pythia" not in name:  # there, transformers' own two attention kernels differ by 1e-2
        torch.testing.assert_close(tiny.logits_of(ours, sequences[:1])[0], wanted[0], atol=1e-4, rtol=0)

    saving.write_whole(ours, blueprint, options, tmp_path)
    torch.testing.assert_close(their_logits(tiny.oracle(tmp_path), sequences), wanted, atol=0, rtol=0)
    (tmp_path / "model.safetensors").unlink()

    # Packing changes the order of sums, and in these models fp32's rounding alone then moves logits by over 1e-4, and
    # by a different amount on each CPU. So the packed row is compared in fp64, but for the norms and RoPE's angles.
    ours.double().dtype = torch.float64
    exact = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64).eval()
    got, wanted = tiny.logits_of(ours, sequences), their_logits(exact, sequences)
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0)
    loss_of(got, sequences).backward()
    loss_of(wanted, sequences).backward()
    truth = {tensor_names.our_name(ours.config, name): p.grad for name, p in exact.named_parameters()}
    error = sum((p.grad - truth[name]).square().sum() for name, p in ours.named_parameters())
    size = sum(gradient.square().sum() for gradient in truth.values())
    assert (error / size).sqrt() < 1e-4


PUBLISHED = sorted([*tiny.SHARED.glob("configs/*.json"), *tiny.SHARED.glob("recent/*.json")])


@tiny.needs_shared
@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.stem)
def test_published_configs(path):
    from transformers import AutoConfig

    raw = json.loads(path.read_text())
    assert families.unknown_keys(families.text_config(raw)) == []
    with model_utils.no_init():
        ours = Decoder(families.describe(raw, 4096))
        theirs = tiny.their_class(raw["model_type"]).from_config(AutoConfig.for_model(**raw))
    config = ours.config
    tensors = theirs.state_dict()
    if config.tied:
        del tensors["lm_head.weight"]
    wanted = {name: t.shape for name, t in tensors.items() if not tensor_names.is_carried(config, name)}
    assert {tensor_names.peft_name(config, name): t.shape for name, t in ours.state_dict().items()} == wanted

    # The defaults that these configs leave to transformers decide RoPE too, which no shape shows.
    tables = [t for name, t in theirs.named_buffers() if name.endswith("inv_freq") and "vis" not in name]
    assert {len(t) for t in tables} == {len(layer.rope.frequencies) for layer in config.layers if layer.rope} or (
        raw["model_type"] == "gptj"
    )


def test_the_core_names_every_family_that_layers_has():
    homes = set(families.IN_LAYERS.values())
    assert {kind: home for home in homes for kind in import_module(home).FAMILIES} == families.IN_LAYERS


@pytest.mark.parametrize("family", FAMILIES)
def test_every_key_that_transformers_writes_is_known(family):
    from transformers import AutoConfig

    large = {"hidden_size_per_layer_input": 0} if family == "gemma4_text" else {}
    raw = json.loads(AutoConfig.for_model(family, **large).to_json_string(use_diff=False))
    families.describe(raw, 8)
    assert families.unknown_keys(raw) == []


@pytest.mark.parametrize("kind", ["mixtral", "smollm3", "granite", "gemma2", "qwen3_moe", "cohere", "deepseek_v3"])
def test_another_architecture_under_llamas_name_is_refused(kind):
    from transformers import AutoConfig

    settings = {"logits_scaling": 8.0} if kind == "granite" else {}
    raw = AutoConfig.for_model(kind, **settings).to_dict() | {"model_type": "llama"}
    with pytest.raises(UserError, match="not implemented for llama"):
        families.describe(raw, 8)


@pytest.mark.parametrize(
    ("family", "auto_map"),
    [
        ("phi3", {"AutoModelForCausalLM": "microsoft/Phi-3-mini-4k-instruct--modeling_phi3.Phi3ForCausalLM"}),
        ("llama", {"AutoTokenizer": "Xenova/gpt-4o"}),
        ("llama", {}),
    ],
)
def test_an_auto_map_that_changes_no_maths_is_accepted(family, auto_map):
    families.describe(tiny.sizes_of(family) | {"model_type": family, "auto_map": auto_map}, 8)


def test_a_safetensors_file_need_not_be_aligned_nor_have_metadata(tmp_path):
    values = torch.arange(6.0).view(2, 3)
    entries = {
        "odd": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
        "values": {"dtype": "F32", "shape": [2, 3], "data_offsets": [1, 25]},
    }
    header = json.dumps(entries).encode()
    contents = len(header).to_bytes(8, "little") + header + b"\x07" + values.numpy().tobytes()
    (tmp_path / "model.safetensors").write_bytes(contents)
    found = weights.index(tmp_path)
    assert_holds(found, {"values": values})
    weights.save({"values": values}, tmp_path / "aligned.safetensors")
    assert found["values"].checksum() == weights.index(tmp_path, "aligned")["values"].checksum()


def test_an_unknown_key_is_named_and_one_that_is_switched_off_is_not(tmp_path):
    edit_config(tiny.make_model(tmp_path), my_new_trick=3, num_local_experts=1, no_rope_layers=[1, 1], alibi=False)
    _, blueprint, options = tiny.loaded(tmp_path)
    [note] = model_files.notes(blueprint, options)
    assert note.endswith("unknown for llama, and not applied: my_new_trick")


@pytest.mark.parametrize("layout", ["shards", "bin", "old bin", "no prefix"])
def test_other_ways_to_store_weights(tmp_path, layout):
    theirs = tiny.oracle(tiny.make_model(tmp_path, "gpt2"))
    wanted, state = their_logits(theirs), {name: value.clone() for name, value in theirs.state_dict().items()}
    (tmp_path / "model.safetensors").rename(tmp_path / "aside")
    if layout == "shards":
        theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    elif layout == "no prefix":
        state = {name.removeprefix("transformer."): value for name, value in state.items() if name != "lm_head.weight"}
        save_file(state | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, tmp_path / "model.safetensors")
    else:
        torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=layout == "bin")
    ours = tiny.loaded(tmp_path)[0]
    assert ours.head is None
    torch.testing.assert_close(tiny.logits_of(ours, SEQUENCES), wanted, atol=1e-4, rtol=0)


def index_naming(file, folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"lm_head.weight": file}}))


def pickle_with_code(folder):
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Options()}, folder / "pytorch_model.bin")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: edit_config(folder, quantization_config={"bits": 4}), "quantization_config"),
        (lambda folder: edit_config(folder, rope_parameters={"rope_type": "spiral"}), "RoPE type 'spiral'"),
        (lambda folder: edit_config(folder, hidden_act="relu2"), "activation 'relu2'"),
        (lambda folder: edit_config(folder, drop=["hidden_size"]), "lacks 'hidden_size'"),
        (lambda folder: edit_config(folder, intermediate_size=50), r"has the shape \(32, 48\)"),
        (lambda folder: edit_config(folder, vocab_size=300), r"has the shape \(257, 32\)"),
        (lambda folder: edit_weights(folder, {"model.norm.weight": None}), "lack model.norm.weight"),
        (lambda folder: edit_weights(folder, {"lm_head.weight": None}), "lack lm_head.weight"),
        (lambda folder: edit_weights(folder, {"score.weight": torch.ones(2)}), "unexpected score.weight"),
        (lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"), "Git LFS pointer"),
        (lambda folder: (folder / "model.safetensors").unlink(), "--from_scratch"),
        (pickle_with_code, "not plain weights"),
        (lambda folder: edit_config(folder, num_local_experts=8), "sets num_local_experts to 8"),
        (lambda folder: edit_config(folder, no_rope_layers=[1, 0]), r"sets no_rope_layers to \[1, 0\]"),
        (lambda folder: edit_config(folder, logits_scaling=8.0), "logits_scaling .* not implemented for llama"),
        (lambda folder: edit_config(folder, auto_map={"AutoModelForCausalLM": "my.LlamaForCausalLM"}), "own code"),
        (lambda folder: edit_config(folder, auto_map={"AutoModel": "modeling_phi3.Phi3Model"}), "own code"),
        (lambda folder: edit_config(folder, transformers_weights="other.safetensors"), "sets transformers_weights"),
        (partial(index_naming, "../model.safetensors"), "not a file in its own folder"),
        (partial(index_naming, "/model.safetensors"), "not a file in its own folder"),
        (lambda folder: (folder / "generation_config.json").write_text('{"top_k": 1,}'), "not valid JSON"),
        (lambda folder: (folder / "generation_config.json").write_text('{"eos_token_id": "x"}'), "should be an id"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{% for %}"), "not valid Jinja"),
    ],
)
def test_refusals_name_the_cause(tmp_path, spoil, message):
    spoil(tiny.make_model(tmp_path))
    with pytest.raises(UserError, match=message):
        tiny.loaded(tmp_path)


@pytest.mark.parametrize(
    ("error", "message"), [("GatedRepoError", "is gated"), ("RepositoryNotFoundError", "no folder or hub model")]
)
def test_hub_refusals(monkeypatch, error, message):
    import huggingface_hub

    def refuse(*arguments, **settings):
        kind = getattr(huggingface_hub.errors, error)
        raise kind.__new__(kind)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(UserError, match=message):
        hub.fetch("some/model", "", weights=True)


@pytest.mark.parametrize("were_off", [False, True])
def test_a_fetch_leaves_the_hubs_progress_bars_as_they_were(tmp_path, monkeypatch, were_off):
    from huggingface_hub import utils

    seen = []

    def download(*arguments, **settings):
        seen.append(utils.are_progress_bars_disabled())
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr(import_module("huggingface_hub.utils.tqdm"), "progress_bar_states", {"_global": not were_off})
    assert hub.fetch("some/model", "", weights=False) == tmp_path
    assert seen == [True] and utils.are_progress_bars_disabled() == were_off


@pytest.mark.parametrize(
    ("family", "rows", "grown"),
    [
        ("gptj", 258, 259),
        *slow(("gptj", 257, 259), ("gptj", 288, 288), ("gpt2", 257, 259), ("gpt2", 258, 259), ("gpt2", 288, 288)),
    ],
)
def test_new_tokens_take_spare_rows_then_grow(tmp_path, family, rows, grown):
    from transformers import AutoTokenizer

    source = tiny.make_model(tmp_path / "source", family, vocab_size=rows)
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "a<x>b<y>c"}])
    common = {"model": source, "data": data, "add_special_tokens": ["<x>", "<y>", "<x>", "a"], "max_steps": 1}
    tiny.train(output_dir=tmp_path / "start", learning_rate=0, ranks=3, **common)
    tiny.train(output_dir=tmp_path / "moved", learning_rate=1e-3, **common)
    before, start, moved = (tiny.weights_in(tmp_path / name) for name in ("source", "start", "moved"))
    assert AutoTokenizer.from_pretrained(tmp_path / "start").encode("<x><y>") == [257, 258]
    for name in (name for name in before if len(before[name]) == rows):
        old = [i for i in range(rows) if i not in (257, 258)]
        assert len(start[name]) == grown and torch.equal(start[name][old], before[name][old])
        assert ((start[name][257:259] - before[name].mean(0)).abs() < 0.5 * before[name].std(0)).all()
        assert not torch.equal(start[name][257], start[name][258])
        assert (moved[name] - start[name])[257:259].abs().max() == pytest.approx(1e-3, rel=0.01)
    assert tiny.oracle(tmp_path / "moved").config.vocab_size == grown


def test_the_export_keeps_the_sources_type_and_can_be_sharded(tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    source = tiny.make_model(tmp_path / "source", dtype=torch.bfloat16)
    ours, blueprint, options = tiny.loaded(source)
    monkeypatch.setattr(weights, "FILE_BYTES", 20_000)
    for kind, dtype in (("auto", torch.bfloat16), ("fp32", torch.float32)):
        (folder := tmp_path / kind).mkdir()
        saving.write_whole(ours, blueprint, replace(options, save_dtype=kind), folder)
        assert (
            len(list(folder.glob("*.safetensors"))) > 2 and AutoModelForCausalLM.from_pretrained(folder).dtype == dtype
        )
        torch.testing.assert_close(tiny.oracle(folder).state_dict(), tiny.oracle(source).state_dict(), atol=0, rtol=0)


def test_far_positions_keep_their_own_angles_in_bf16():
    with torch.autocast("cpu", torch.bfloat16):
        cos, _ = rope_angles(families.Rope((1.0,), 1.0), torch.tensor([256, 257]))
    torch.testing.assert_close(cos.flatten(), torch.tensor([256.0, 257.0]).cos())


def test_a_tensor_larger_than_a_file_gets_one_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "FILE_BYTES", 100)
    tensors = {"a": torch.rand(10), "large": torch.rand(50), "b": torch.rand(10), "c": torch.rand(10)}
    weights.write(tmp_path, "model", tensors, torch.float32)
    assert_holds(weights.index(tmp_path), tensors)
    files = [sorted(load_file(path)) for path in tmp_path.glob("model-0000?-of-00003.safetensors")]
    assert sorted(files) == [["a", "b"], ["c"], ["large"]]


def test_a_bin_file_that_has_changed_is_read_again(tmp_path):
    for tensors in ({"a": torch.zeros(3)}, {"a": torch.ones(3), "scalar": torch.tensor(2.0)}):
        torch.save(tensors, tmp_path / "pytorch_model.bin")
        assert_holds(weights.index(tmp_path), tensors)


@pytest.mark.parametrize("family", FAMILIES)
def test_added_names_are_told_from_the_familys_and_read_back(family):
    sizes = tiny.SMALL | tiny.TRAITS.get(family, {}) | {"vocab_size": 50, "model_type": family}
    sizes |= {"intermediate_size": 48}
    for biases in (False, True):
        config = families.describe(sizes | {"attention_bias": biases, "mlp_bias": biases and family == "llama"}, 8)
        with model_utils.no_init():
            own = [name for name, _ in Decoder(config).named_parameters()]
        names = [*own, "blocks.0.out.lora_A", "blocks.1.out.lora_B", "embed.rows", *ADDED]
        assert [name for name in names if tensor_names.is_added(config, name)] == list(ADDED)
        for bias in ("blocks.0.down.bias", "blocks.0.out.bias"):
            assert tensor_names.is_added(config, bias) == (bias not in own)
        assert [tensor_names.our_name(config, tensor_names.stored_name(config, name)) for name in names] == names


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_added_tensors_are_exported_with_their_types_and_found_again(tmp_path, family):
    source, out = tiny.make_model(tmp_path / "source", family), tmp_path / "out"
    model, blueprint, options = tiny.loaded(source)
    parameters = dict(model.named_parameters()) | ADDED
    out.mkdir()
    saving.write_whole(add_tensors(model), blueprint, replace(options, save_dtype="bf16"), out)

    read_back = partial(model_files.make_blueprint, replace(blueprint.origin, folder=out), blueprint.tokenizer)
    again = read_back(options, [])
    assert again.stored.keys() == parameters.keys()
    assert again.stored["blocks.0.gain"].key == f"{blueprint.config.names['blocks']}.0.gain"
    assert_holds(again.stored, {name: t.bfloat16() if t.is_floating_point() else t for name, t in ADDED.items()})
    model_files.check_weights(again, parameters)
    for name, wanted in ADDED.items():
        weights.fill(filled := torch.zeros_like(wanted), again.stored[name].read)
        assert torch.equal(filled, wanted)

    before = model_files.fingerprint(again)
    edit_weights(out, {"gain": torch.tensor(9.0)})
    assert model_files.fingerprint(read_back(options, [])) != before


def test_an_added_tensor_may_be_absent_from_the_files_but_not_misshapen(tmp_path):
    model, blueprint, _ = tiny.loaded(tiny.make_model(tmp_path))
    own = dict(model.named_parameters())
    model_files.check_weights(blueprint, own | ADDED)

    edit_weights(tmp_path, {"model.embed_tokens.gain": torch.ones(tiny.VOCAB)})
    blueprint = replace(blueprint, stored=model_files.read_folder(tmp_path, blueprint.config)[0])
    model_files.check_weights(blueprint, own | {"embed.gain": torch.ones(tiny.VOCAB)})
    for shape in ((), (tiny.VOCAB + 1,)):
        with pytest.raises(UserError, match=r"model.embed_tokens.gain .* has the shape \(257,\)"):
            model_files.check_weights(blueprint, own | {"embed.gain": torch.ones(shape)})
    with pytest.raises(UserError, match="unexpected model.embed_tokens.gain"):
        model_files.check_weights(blueprint, own)
