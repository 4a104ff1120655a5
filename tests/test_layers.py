"""The families of layers/ and the wrappers, trained, sampled and adapted. test_models.py has their logits."""

import json
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import masks
import model_utils
import tiny
from comparing import dense, padded, step_of
from extras import flex
from extras.sampling import sampler
from extras.sampling.next_token import Rule
from layers import delta_net, experts
from model import Decoder
from model_cases import CASES, SEQUENCES, edit_config, loss_of, their_logits
from support import UserError, budget
from support.models import families, tensor_names, weights
from support.models.families import Layer
from tiny import logged, train, weights_in

CPU = torch.device("cpu")
NEW = """
    gemma3 mistral3 qwen3_5 qwen3_5_moe gemma4 gemma4_text qwen3_5_text qwen3_5_moe_text ministral3 olmo3 smollm3
    qwen3_moe mixtral gpt_oss
""".split()  # noqa: SIM905
NEW += ["gemma4 experts", "some layers dense", "experts in a loop"]
RECIPE = {"batch_size": 5, "max_steps": 4, "learning_rate": 1e-3, "adam_epsilon": 1e-4, "logging_steps": 1}


def every_family(*quick):
    """`make test-all` runs them all."""
    cases = [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in NEW]
    return pytest.mark.parametrize("case", cases)


def made(folder, case, **more):
    return tiny.make_model(folder, CASES[case][0], **CASES[case][1] | more)


@pytest.fixture(scope="module")
def long_rows(tmp_path_factory):
    """Of one to three chunks. Some share more than a chunk, and some less."""
    rows = tiny.make_rows(13)
    rows = [
        row | {"prompt": "A start of some length. " * (index % 5) + row["prompt"]} for index, row in enumerate(rows)
    ]
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "long.jsonl", rows)


def trainers_run(model, rows, folder, **recipe):
    from transformers import AutoTokenizer, Trainer, TrainingArguments

    tok, examples = AutoTokenizer.from_pretrained(folder), []
    for row in tiny.read_lines(rows):
        prompt, reply = tok.encode(row["prompt"]), [*tok.encode(row["completion"]), tiny.EOS]
        ids = prompt + reply
        examples.append({"input_ids": ids, "labels": [-100] * len(prompt) + reply, "attention_mask": [1] * len(ids)})
    recipe["per_device_train_batch_size"] = recipe.pop("batch_size")
    arguments = TrainingArguments(folder / "theirs", use_cpu=True, save_strategy="no", report_to=[], **recipe)
    theirs = Trainer(tiny.oracle(model), arguments, padded, examples)
    theirs._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(examples)
    theirs.train()
    return theirs


@pytest.mark.slow
@every_family("qwen3_5_moe")
def test_training_follows_trainer_in_any_layout_and_resumes_exactly(tmp_path, long_rows, case):
    model = made(tmp_path / "model", case)
    run = partial(train, model=model, data=long_rows, shuffle=False, save_steps=2, **RECIPE)
    run(output_dir=tmp_path / "packed")
    theirs = trainers_run(model, long_rows, tmp_path / "packed", **RECIPE)
    wanted = [line["loss"] for line in theirs.state.log_history if "loss" in line]
    assert logged(tmp_path / "packed") == pytest.approx(wanted, abs=1e-4)
    exported = tiny.oracle(tmp_path / "packed")
    assert type(exported) is type(theirs.model)
    torch.testing.assert_close(exported.state_dict(), theirs.model.state_dict(), atol=1e-4, rtol=0)

    run(output_dir=tmp_path / "alone", micro_batch_tokens=1, share_prefixes=False)
    run(output_dir=tmp_path / "ranks", ranks=2, gradient_checkpointing=True, packing=False)
    for other in ("alone", "ranks"):
        assert logged(tmp_path / other) == pytest.approx(logged(tmp_path / "packed"), abs=1e-5)
        torch.testing.assert_close(weights_in(tmp_path / other), weights_in(tmp_path / "packed"), atol=1e-4, rtol=0)

    run(output_dir=tmp_path / "resumed", resume_from_checkpoint=tmp_path / "packed" / "checkpoint-2")
    torch.testing.assert_close(weights_in(tmp_path / "resumed"), weights_in(tmp_path / "packed"), atol=0, rtol=0)
    run(output_dir=tmp_path / "mesh", ranks=2, resume_from_checkpoint=tmp_path / "packed" / "checkpoint-2")
    torch.testing.assert_close(weights_in(tmp_path / "mesh"), weights_in(tmp_path / "packed"), atol=1e-4, rtol=0)


@every_family("qwen3_5_moe_text", "gpt_oss", "gemma4 experts", "ministral3")
def test_sampling_gives_transformers_greedy_replies(tmp_path, case):
    ours, theirs = tiny.loaded(made(tmp_path, case))[0], tiny.oracle(tmp_path)
    start = list(range(100, 170))
    prompts = [[5], [7, 8], start, start[:64], start[:30], start + [1, 2, 3], list(range(20, 45))]
    requests = [sampler.Request(prompt, 0, 4 + index) for index, prompt in enumerate(prompts) for _ in range(2)]
    wanted = []
    for prompt, _, limit, *_ in requests[::2]:
        ids = torch.tensor([prompt])
        ids = theirs.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit, do_sample=False)
        wanted += 2 * [ids[0, len(prompt) :].tolist()]

    for pace in (sampler.ON_A_CPU, sampler.Pace(5, 1, 4, False), sampler.Pace(10, 4, 16, True)):
        replies = sampler.finished(sampler.sample(ours, requests, Rule((tiny.EOS,), tiny.VOCAB), pace=pace))
        assert [reply.ids for reply in replies] == wanted, pace


def has_experts(folder):
    return any("experts" in key for key in weights_in(folder))


@every_family("gpt_oss")
def test_an_adapter_loads_in_peft_and_merges(tmp_path, rows, case):
    from peft import PeftModel

    source, out = made(tmp_path / "source", case), tmp_path / "out"
    more = {"target_parameters": "experts"} if has_experts(source) else {}
    train(model=source, data=rows, output_dir=out, lora_rank=3, ranks=2, **RECIPE | {"learning_rate": 2e-2}, **more)
    adapter = weights_in(out / "adapter")
    assert all(value.any() for value in adapter.values())

    got = tiny.logits_of(tiny.loaded(out / "adapter")[0], SEQUENCES)
    in_peft = PeftModel.from_pretrained(tiny.oracle(source), out / "adapter")
    for theirs in (in_peft, tiny.oracle(out)):
        torch.testing.assert_close(got, their_logits(theirs), atol=1e-4, rtol=0)
    in_peft.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(weights_in(tmp_path / "again"), adapter, atol=0, rtol=0)  # so the keys are peft's own

    tiny.run("export", model=out / "adapter", output_dir=tmp_path / "merged")
    torch.testing.assert_close(weights_in(tmp_path / "merged"), weights_in(out), atol=0, rtol=0)
    assert weights_in(out).keys() == weights_in(source).keys()


@pytest.mark.parametrize(
    ("case", "stacks"),
    [("mixtral", ["gate_up_proj"]), ("gpt_oss", ["down_proj"]), ("gemma4 experts", ["down_proj", "gate_up_proj"])],
)
def test_pefts_adapter_of_experts_has_the_same_logits_and_gradients_here(tmp_path, case, stacks):
    from peft import LoraConfig, get_peft_model

    targets = {"target_modules": ["0.self_attn.o_proj"], "target_parameters": [f"experts.{name}" for name in stacks]}
    if "gemma" in case:
        targets["target_modules"] = ["language_model.layers.0.self_attn.o_proj", "router.proj"]
    theirs = get_peft_model(tiny.oracle(made(tmp_path / "source", case)), LoraConfig(r=3, **targets))
    trained = {name: parameter for name, parameter in theirs.named_parameters() if parameter.requires_grad}
    for parameter in trained.values():
        parameter.data += 0.05 * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path / "adapter")

    ours, blueprint, _ = tiny.loaded(tmp_path / "adapter")
    got, wanted = tiny.logits_of(ours, SEQUENCES), their_logits(theirs)
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0)
    loss_of(got).backward()
    loss_of(wanted).backward()
    gradients = {blueprint.stored[name].key: p.grad for name, p in ours.named_parameters() if p.requires_grad}
    wanted = {name.replace(".default", ""): parameter.grad for name, parameter in trained.items()}
    torch.testing.assert_close(gradients, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        ("mixtral", {"target_parameters": "experts"}, "needs LoRA"),
        ("llama", {"lora_rank": 2, "target_parameters": "experts"}, "this model has none"),
        ("mixtral", {"lora_rank": 2, "target_parameters": "experts", "lora_dropout": 0.1}, "Give --lora_dropout 0"),
        ("mixtral", {"lora_rank": 2, "target_parameters": "w1"}, "Choose from: gate_up_proj, down_proj"),
        ("qwen3_moe", {"lora_rank": 2, "target_modules": "down_proj"}, "add --target_parameters experts"),
    ],
)
def test_lora_options_that_cannot_work_say_what_would(tmp_path, case, options, message):
    with pytest.raises(UserError, match=message):
        tiny.loaded(made(tmp_path, case), **options)


@pytest.mark.parametrize("key", ["hidden_size_per_layer_input", "num_kv_shared_layers"])
def test_the_small_kind_of_gemma_4_is_refused_by_name(key):
    text = tiny.sizes_of("gemma4_text") | {key: 1}
    with pytest.raises(UserError, match=f"E2B or E4B .*{key}"):
        families.describe({"model_type": "gemma4", "text_config": text}, 8)


def test_gemma_4s_first_config_layout(tmp_path):
    wanted = their_logits(tiny.oracle(made(tmp_path, "gemma4_text")))
    first = {"global_head_dim": 32, "num_global_key_value_heads": 1, "layer_types": 2 * ["sliding_attention"]}
    edit_config(tmp_path, drop=("per_layer_config", "rope_parameters"), **first)
    torch.testing.assert_close(their_logits(tiny.oracle(tmp_path)), wanted, atol=0, rtol=0)
    torch.testing.assert_close(tiny.logits_of(tiny.loaded(tmp_path)[0], SEQUENCES), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", ["qwen3_5_moe_text", "gemma4 experts", "gpt_oss"])
def test_from_scratch_every_tensor_gets_a_value_whatever_the_ranks(tmp_path, case):
    model = tiny.loaded(made(tmp_path, case), from_scratch=True)[0]
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    loss = loss_of(tiny.logits_of(model, SEQUENCES)) / len(SEQUENCES)
    assert loss.item() == pytest.approx(np.log(tiny.VOCAB), abs=0.3)


# The delta net


@pytest.fixture(scope="module")
def delta_block(tmp_path_factory):
    return tiny.loaded(made(tmp_path_factory.mktemp("delta"), "qwen3_5_text"))[0].blocks[0]


def token_by_token(block, x):
    """The layer's definition, on one sequence, in fp64."""
    qkv, log_decay, strength, gate = (part.double() for part in block.before_attention(x, None))
    taps = block.delta_taps.double()
    qkv = torch.nn.functional.conv1d(torch.nn.functional.pad(qkv.T, (3, 0)), taps, groups=len(taps)).T
    q, k, v = torch.nn.functional.silu(qkv).split([32, 32, 48], dim=1)
    q, k = (part.view(-1, 2, 16).repeat_interleave(2, dim=1) for part in (q, k))
    q, k = (part / (part.square().sum(2, keepdim=True) + 1e-6).sqrt() for part in (q, k))

    state, outputs = torch.zeros(4, 16, 12, dtype=torch.float64), []
    for t, value in enumerate(v.view(-1, 4, 12)):
        state = state * log_decay[t].exp()[:, None, None]
        error = value - torch.einsum("hs,hsv->hv", k[t], state)
        state = state + torch.einsum("h,hs,hv->hsv", strength[t], k[t], error)
        outputs.append(torch.einsum("hs,hsv->hv", q[t] / 4, state))
    return block.gated_norm(torch.stack(outputs).float(), gate.float())


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 30)), min_size=1, max_size=5), st.sampled_from([8, 16]))
def test_any_forest_gives_each_sequence_the_rule_token_by_token(delta_block, shapes, chunk):
    generator = np.random.default_rng(0)
    start = generator.integers(0, 50, 40)
    sequences = [np.append(start[:shared], generator.integers(0, 50, own)) for shared, own in shapes]
    sequences.append(start[:16])  # it may add no token of its own
    forest = masks.lay_out(sequences, multiple=5)
    table = torch.randn(50, 32, generator=torch.Generator().manual_seed(0)).requires_grad_()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delta_net, "CHUNK", chunk)
        mixed = delta_block.mix(table[forest.tokens], None, masks.portable(forest, CPU), None)
    got = mixed[np.concatenate(forest.paths)]
    wanted = torch.cat([token_by_token(delta_block, table[ids]) for ids in sequences])
    inputs = [table, delta_block.delta_taps, delta_block.delta_log_rate]
    for ours, exact in zip(*([out, *torch.autograd.grad(out.sum(), inputs)] for out in (got, wanted))):
        assert (ours - exact).norm() < 1e-4 * exact.norm()


def test_a_shared_prefixs_whole_chunks_are_run_once():
    start = np.arange(64 * 5 + 10)
    forest = masks.lay_out([np.append(start, [token] * 20) for token in range(3)])
    chunks = delta_net.cut_into_chunks(forest, 3, CPU)
    assert chunks.passing == 5 and chunks.parents.tolist() == [5, 0, 1, 2, 3, 4, 4, 4]


# Experts


def test_experts_without_a_token_hang_no_rank_and_the_load_is_logged(tmp_path):
    model = made(tmp_path / "model", "qwen3_moe", num_experts=16, num_experts_per_tok=1, num_hidden_layers=1)
    data = tiny.write_rows(tmp_path / "row.jsonl", [{"prompt": "ab", "completion": "cdefg"}])
    run = partial(train, model=model, data=data, max_steps=2, logging_steps=1, lr=1e-3, adam_epsilon=1e-4)
    output = run(output_dir=tmp_path / "one").output
    run(output_dir=tmp_path / "three", ranks=3)
    torch.testing.assert_close(weights_in(tmp_path / "three"), weights_in(tmp_path / "one"), atol=1e-5, rtol=0)
    assert "router_aux_loss_coef 0.001. There is no balancing loss" in output

    from transformers import AutoTokenizer

    ids = torch.tensor([AutoTokenizer.from_pretrained(model).encode("abcdefg")])
    [scores] = tiny.oracle(model)(ids, output_router_logits=True).router_logits
    visits = scores[1:].argmax(1).bincount(minlength=16)  # the last block runs only for the targets
    assert logged(tmp_path / "one", "expert_imbalance")[0] == pytest.approx(visits.max() / (6 / 16))
    assert logged(tmp_path / "one", "idle_experts")[0] == (visits == 0).sum() / 16 > 0.5


@pytest.mark.parametrize("case", ["qwen3_5_moe_text", "gemma4 experts", "gpt_oss"])
def test_a_micro_batch_never_waits_for_the_device(tmp_path, monkeypatch, case):
    """Meta tensors have no values, so any .item(), nonzero() or copy to the host would raise."""
    lora = {"lora_rank": 2, "target_parameters": "experts", "precision": "bf16"}
    _, blueprint, options = tiny.loaded(made(tmp_path, case), objective="sft", **lora)
    monkeypatch.setattr(torch, "autocast", lambda *arguments, **settings: nullcontext())  # it refuses this device
    monkeypatch.setattr("layers.experts.has_grouped_kernel", lambda *_: True)
    with model_utils.no_init():
        model = model_utils.build(blueprint, options, torch.device("meta")).bfloat16()
    figures = step_of(model, blueprint, options, [20, 150], "meta")()
    assert figures["expert_imbalance"].is_meta and model.blocks[0].experts_up.lora_A.grad.is_meta


@pytest.mark.parametrize(
    ("case", "lora"),
    [
        ("qwen3_5_moe_text", {}),
        ("gemma4 experts", {}),
        ("gpt_oss", {}),
        pytest.param("qwen3_5_moe_text", {"lora_rank": 3, "target_parameters": "experts"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_bf16_stays_near_fp32_and_compiles_whole(tmp_path, monkeypatch, capsys, case, lora):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    torch._dynamo.reset()
    load = partial(tiny.loaded, made(tmp_path, case), objective="sft", **lora)
    wanted = step_of(*load(compile=False), [90, 30])()
    model, blueprint, options = load(precision="bf16", compile=bool(lora), gradient_checkpointing=True)
    got = step_of(model, blueprint, replace(options, compile=False), [90, 30])()
    assert "cannot be compiled" not in capsys.readouterr().err
    assert got["loss"].item() == pytest.approx(wanted["loss"].item(), abs=0.05)
    assert got["expert_imbalance"].item() == pytest.approx(wanted["expert_imbalance"].item(), rel=0.1)


@pytest.mark.slow
def test_the_real_compiler_gives_the_grouped_matmul_a_layout_that_it_takes():
    stack = experts.Stack(6, 64, 48, bias=False, transposed=False).with_lora(4, 2.0, 0.0)
    factors = [torch.nn.init.normal_(factor) for factor in (stack.lora_A, stack.lora_B)]
    inputs = torch.randn(20, 64).bfloat16(), stack.matrices(torch.bfloat16).detach()
    ends = torch.tensor([3, 3, 9, 12, 19, 20], dtype=torch.int32)
    outputs = [function(*inputs, ends) for function in (torch.compile(stack, fullgraph=True), stack)]
    torch.testing.assert_close(*([one, *torch.autograd.grad(one.square().sum(), factors)] for one in outputs))


def test_idle_visits_change_no_logit_and_no_gradient(tmp_path, monkeypatch):
    model, results = tiny.loaded(made(tmp_path, "gpt_oss"))[0], []
    for multiple in (1, 16):
        monkeypatch.setattr(experts, "stretch_multiple", lambda x, multiple=multiple: multiple)
        logits = tiny.logits_of(model, SEQUENCES)
        gradients = torch.autograd.grad(loss_of(logits), list(model.parameters()))
        results.append([logits, gradients, experts.load_figures(model)])
    torch.testing.assert_close(*results)


def test_each_rank_holds_an_even_share_of_fewer_experts_than_ranks(tmp_path):
    """Or where no dimension divides, the estimate counts the largest share."""
    model, _, options = tiny.loaded(made(tmp_path, "mixtral"))  # 3 experts, of 96 x 32 and 32 x 48
    stacks = [parameter for parameter in model.parameters() if parameter.ndim == 3]
    assert {weights.cut_along(stack.shape, 8) for stack in stacks} == {1}
    in_stacks, total = (sum(p.numel() for p in some) for some in (stacks, model.parameters()))
    for shards, largest in ((8, total / 8), (5, (total - in_stacks) / 5 + in_stacks / 3)):
        needed = budget.bytes_needed(model, replace(options, shard_size=shards), CPU, 10, True)
        assert needed.state == pytest.approx(16 * largest)


def test_an_adapter_on_the_router_is_refused_with_the_way_out(tmp_path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=["q_proj"], target_parameters=["gate.weight"])
    get_peft_model(tiny.oracle(made(tmp_path / "source", "mixtral")), config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(UserError, match="mlp.gate.lora_A.* Merge this one with peft"):
        tiny.loaded(tmp_path / "adapter")


# Sinks


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("window", [0, 20])
def test_sinks_on_both_back_ends_equal_a_dense_softmax(monkeypatch, window):
    from torch.nn.attention.flex_attention import flex_attention

    monkeypatch.setattr(flex, "flex_kernel", lambda: flex_attention)
    monkeypatch.setattr(masks, "TILE", 16)
    forest = masks.lay_out([np.arange(70), np.append(np.arange(30), np.arange(20))], multiple=128)
    q, k, v = (torch.randn(128, heads, size) for heads, size in ((4, 17), (2, 16), (2, 16)))
    scores = 0.3 * torch.einsum("qhs,khs->hqk", q[..., :16], k.repeat_interleave(2, 1))
    scores = scores.masked_fill(~torch.from_numpy(dense(forest, window)), -torch.inf)
    chances = torch.cat([scores, q[..., 16].T[..., None]], dim=2).softmax(2)[..., :-1]
    wanted = torch.einsum("hqk,khs->qhs", chances, v.repeat_interleave(2, 1))
    for back_end in (flex.flex, masks.portable):
        torch.testing.assert_close(back_end(forest, CPU)(q, k, v, Layer(0, window, 0.3, 0.0, None, "sinks")), wanted)


def test_sinks_never_go_through_varlen(monkeypatch):
    monkeypatch.setattr("support.hardware.is_ampere_or_newer", lambda device: True)
    config = families.describe(tiny.sizes_of("gpt_oss") | {"model_type": "gpt_oss"}, 8)
    assert "sinks" in masks.obstacle("varlen", config, torch.bfloat16, CPU)
    masks.check_back_end("portable", config, torch.float32, CPU)


# The estimates

MID_SIZED = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "vocab_size": 300}
LARGER = {
    "qwen3_5_text": {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    "qwen3_moe": {"num_experts": 16, "moe_intermediate_size": 96},
    "gemma4_text": tiny.GEMMA_EXPERTS | {"global_head_dim": 64, "moe_intermediate_size": 96},
    "gpt_oss": {},
}


@pytest.mark.parametrize("family", LARGER)
def test_the_estimates_follow_what_torch_counts(tmp_path, monkeypatch, family):
    folder = tiny.make_model(tmp_path, family, **MID_SIZED | LARGER[family])
    model, blueprint, options = tiny.loaded(folder, objective="sft", compile=False)
    forest = masks.lay_out([np.arange(256)])
    position = torch.from_numpy(forest.position)

    # What the first block keeps for backward, by the memory that the kept tensors lie in.
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    block, x = model.blocks[0], torch.randn(256, 128, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = block(x, None, masks.portable(forest, CPU), None, position)
    for parameter in block.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    estimate = budget._kept_by_a_layer(block.config, 1.0)
    assert output.requires_grad and estimate == pytest.approx(sum(kept.values()) / (4 * 256), rel=0.35)

    # The matmuls of one forward pass are a third of a step's. Attention is left out on both sides.
    monkeypatch.setattr("layers.experts.has_grouped_kernel", lambda *_: False)  # torch does not count that kernel
    with FlopCounterMode(display=False) as counter:
        tiny.logits_of(model, [list(range(256))])
    counted = sum(count for op, count in counter.get_flop_counts()["Global"].items() if "mm" in str(op))
    assert budget.flops(model, 256, 256, 0) / 3 == pytest.approx(counted, rel=0.15 if "3_5" in family else 0.01)


@tiny.needs_shared
@pytest.mark.parametrize(
    ("name", "total", "active"),  # as their makers publish them, in billions
    [
        ("Qwen3-30B-A3B", 30.5, 3.3),
        ("gpt-oss-20b", 20.9, 3.6),
        ("Qwen3.5-35B-A3B", 35, 3),
        ("Gemma-4-26B-A4B", 25.2, 3.8),
    ],
)
def test_published_sizes(name, total, active):
    config = families.describe(json.loads((tiny.SHARED / "recent" / f"{name}.json").read_text()), 4096)
    with model_utils.no_init():
        model = Decoder(config)
    assert sum(budget.sizes(model.parameters())) / 1e9 == pytest.approx(total, rel=0.015)
    assert budget.flops(model, 1, 1, 0) / 6e9 == pytest.approx(active, rel=0.1)
    assert not any(tensor_names.is_added(config, name) for name in model.state_dict())
    assert all(tensor_names.our_name(config, tensor_names.stored_name(config, n)) == n for n in model.state_dict())
