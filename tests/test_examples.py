"""The scripts in examples/, each against an independent reference. Only a rank imports one, as each adds objectives."""

import json
import re
import shutil
import sys
from functools import partial
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F

import tiny
from product import call
from resuming import assert_same_run, signal_in_step
from tiny import logged, reply_logits, weights_in

SCRIPTS = ["muon", "distill", "reward_model", "hidden_loss"]


def use(name, stop=None):
    import train

    script = import_module(f"examples.{name}")
    [kind] = [value for key, value in vars(script).items() if re.fullmatch(r"\w+Options", key)]
    tiny.CUSTOMIZERS.append(script.customize)
    tiny.MAIN = partial(train.main, kind=kind)
    signal_in_step(stop)


def example(name, stop=None, **options):
    options = {"logging_steps": 1, "status": 143 if stop else 0} | options
    return tiny.train(before=partial(use, name, stop), **options).output


def ids_of(folder, text):
    from transformers import AutoTokenizer

    return torch.tensor([[*AutoTokenizer.from_pretrained(folder).encode(text), tiny.EOS]])


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("teacher"), "gpt2", vocab_size=tiny.VOCAB + 7)


@pytest.fixture
def recipes(llama, rows, pairs, teacher):
    common = {"model": llama, "data": rows, "max_steps": 4, "batch_size": 4, "lr": 1e-3, "adam_epsilon": 1e-4}
    common |= {"val_size": 2, "eval_steps": 2}
    own = {"distill": {"teacher": teacher}, "reward_model": {"data": pairs}}
    return {name: common | own.get(name, {}) for name in SCRIPTS}


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.parametrize("more", [{}, pytest.param({"lora_rank": 2}, marks=pytest.mark.slow)], ids=str)
def test_each_resumes_exactly_and_on_other_ranks_but_not_under_train_py(tmp_path, recipes, name, more):
    recipe = recipes[name] | more
    example(name, **recipe, output_dir=tmp_path / "whole")
    example(name, 2, **recipe, output_dir=tmp_path / "same")
    shutil.copytree(tmp_path / "same", tmp_path / "others")
    plain = {key: value for key, value in recipe.items() if key != "teacher"}
    assert "the script's" in tiny.train(**plain, output_dir=tmp_path / "same", status=2).output

    example(name, **recipe, output_dir=tmp_path / "same")
    assert_same_run(tmp_path / "same", tmp_path / "whole")
    example(name, 3, **recipe, output_dir=tmp_path / "others", ranks=3, micro_batch_tokens=60)
    example(name, **recipe, output_dir=tmp_path / "others", ranks=2, gradient_checkpointing=True, packing=False)
    assert_same_run(tmp_path / "others", tmp_path / "whole", atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_each_runs_under_torchrun_from_any_folder_with_fewer_examples_than_ranks(tmp_path, recipes, name):
    script = tiny.ROOT / "examples" / f"{name}.py"
    assert len(script.read_text().splitlines()) <= 80
    assert f"examples/{name}.py" in call(sys.executable, script, "--help", cwd=tmp_path)
    flags = tiny.flags(recipes[name] | {"batch_size": 2, "precision": "fp32", "logging_steps": 1})
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", 3]
    call(*torchrun, script, *flags, "--output_dir", "three", cwd=tmp_path)
    call(sys.executable, script, *flags, "--output_dir", "one", cwd=tmp_path)
    assert_same_run(tmp_path / "three", tmp_path / "one", atol=1e-5)


def test_muon_takes_the_steps_of_torchs_muon_and_adamw(tmp_path, llama, monkeypatch):
    [row] = tiny.make_rows(1)
    recipe = {"model": llama, "data": tiny.write_rows(tmp_path / "row.jsonl", [row]), "max_steps": 3, "lr": 1e-2}
    recipe |= {"lr_scheduler_type": "constant", "max_grad_norm": 0, "weight_decay": 0.1, "adam_epsilon": 1e-4}
    example("muon", **recipe, output_dir=tmp_path / "out", ranks=2)

    model = tiny.oracle(llama)
    named = dict(model.named_parameters())
    matrices = [one for name, one in named.items() if name.endswith("proj.weight")]
    norms = {"params": [one for one in named.values() if one.ndim == 1], "weight_decay": 0}
    muon = torch.optim.Muon(matrices, 1e-2, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    adam = torch.optim.AdamW([{"params": [model.lm_head.weight]}, norms], 1e-2, eps=1e-4, weight_decay=0.1)
    monkeypatch.setattr(
        torch.Tensor, "bfloat16", torch.Tensor.clone
    )  # torch's orthogonalises in bf16, and ours in fp32
    ids = ids_of(llama, row["prompt"] + row["completion"])
    for _ in range(3):
        model(ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < len(row["prompt"]), -100)).loss.backward()
        muon.step()
        adam.step()
        model.zero_grad()
    wanted = {name: one.detach() for name, one in named.items()}
    torch.testing.assert_close(weights_in(tmp_path / "out"), wanted, atol=1e-5, rtol=0)


# Distillation


def small_chunks():
    from support import budget

    budget.chunk_size = lambda *_: 4
    from model import Table

    logits = Table.logits

    def of_one_chunk(self, projected):
        assert len(projected) <= 4
        return logits(self, projected)

    Table.logits = of_one_chunk
    use("distill")


def test_distillation_has_the_loss_and_the_gradient_of_the_whole_kl(tmp_path, llama, teacher):
    [row] = tiny.make_rows(1)
    recipe = {"model": llama, "data": tiny.write_rows(tmp_path / "row.jsonl", [row]), "teacher": teacher}
    tiny.train(before=small_chunks, **recipe, output_dir=tmp_path / "out")

    student = tiny.oracle(llama)
    logits = student(ids_of(llama, row["prompt"] + row["completion"])).logits[0, len(row["prompt"]) - 1 : -1]
    wanted = reply_logits(teacher, row)[0][:, : tiny.VOCAB]
    loss = F.kl_div(logits.log_softmax(1), wanted.log_softmax(1), reduction="batchmean", log_target=True)
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in student.parameters()])
    assert len(logits) > 8 and logged(tmp_path / "out") == pytest.approx([loss.item()], rel=1e-5)
    assert logged(tmp_path / "out", "grad_norm") == pytest.approx([norm.item()], rel=1e-4)


def test_on_policy_distillation_lowers_the_divergence_on_the_students_own_replies(tmp_path, llama, teacher):
    prompt = "What is red?"
    recipe = {"data": tiny.write_rows(tmp_path / "row.jsonl", [{"prompt": prompt}]), "max_steps": 12, "lr": 3e-3}
    recipe |= {"objective": "on_policy", "temperature": 0, "num_generations": 1, "max_completion_length": 8}
    example("distill", model=llama, teacher=teacher, output_dir=tmp_path / "out", ranks=2, **recipe)

    ids = ids_of(llama, prompt)[:, :-1]
    ids = tiny.oracle(llama).generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=8)
    logits = (tiny.oracle(folder)(ids).logits[0, len(prompt) - 1 : -1, : tiny.VOCAB] for folder in (llama, teacher))
    student, wanted = (one.log_softmax(1) for one in logits)
    divergence = F.kl_div(wanted, student, reduction="batchmean", log_target=True)
    first, *_, last = logged(tmp_path / "out")
    assert first == pytest.approx(divergence.item(), rel=1e-5) and last < 0.8 * first


def test_another_vocabulary_and_a_resume_with_another_teacher_are_refused(tmp_path, recipes, llama, teacher):
    recipe = recipes["distill"] | {"output_dir": tmp_path / "out"}
    swapped = shutil.copytree(teacher, tmp_path / "swapped")
    spec = json.loads((swapped / "tokenizer.json").read_text())
    vocab = spec["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (swapped / "tokenizer.json").write_text(json.dumps(spec))
    assert "another vocabulary" in example("distill", **recipe | {"teacher": swapped}, status=2)

    example("distill", 1, **recipe)
    other = recipe | {"teacher": llama, "allow_reward_change": True}
    assert "the teacher changed" in example("distill", **other, status=2)
    moved = shutil.copytree(teacher, tmp_path / "moved")
    onto_the_teacher = recipe | {"teacher": moved, "output_dir": moved, "overwrite_output_dir": True}
    assert "would overwrite" in example("distill", **onto_the_teacher, status=2)
    assert "after step 1" in example("distill", **recipe | {"teacher": moved})


# The reward model


def as_chats(pair):
    reply = {key: [{"role": "assistant", "content": pair[key].strip()}] for key in ("chosen", "rejected")}
    return {"prompt": [{"role": "user", "content": pair["prompt"]}]} | reply


def their_scores(folder, prompts, replies, model=None):
    """Score a padded batch, as a user of transformers would."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tok = AutoTokenizer.from_pretrained(folder)
    if isinstance(prompts[0], str):
        texts = [prompt + reply + tok.eos_token for prompt, reply in zip(prompts, replies)]
    else:
        texts = [tok.apply_chat_template(prompt + reply, tokenize=False) for prompt, reply in zip(prompts, replies)]
    model = model or AutoModelForSequenceClassification.from_pretrained(folder)
    return model(**tok(texts, padding=True, add_special_tokens=False, return_tensors="pt")).logits[:, 0].detach()


@pytest.mark.parametrize(
    ("family", "is_chat", "more"),
    [("llama", False, {}), ("gpt2", True, {}), ("qwen3", True, {"lora_rank": 2})],
    ids=str,
)
def test_transformers_gives_the_reward_models_scores(tmp_path, family, is_chat, more):
    model = tiny.make_model(tmp_path / "model", family)
    pairs = tiny.make_rows(9, pairs=True)
    pairs = list(map(as_chats, pairs)) if is_chat else pairs
    files = {"data": pairs[:6], "eval_data": pairs[6:]}
    recipe = {name: tiny.write_rows(tmp_path / f"{name}.jsonl", rows) for name, rows in files.items()}
    out = tmp_path / "out"
    example("reward_model", model=model, **recipe, **more, max_steps=8, lr=3e-3, output_dir=out)

    prompts = [pair["prompt"] for pair in pairs[6:]]
    chosen, rejected = (their_scores(out, prompts, [pair[key] for pair in pairs[6:]]) for key in ("chosen", "rejected"))
    wanted = {"chosen_reward": chosen, "rejected_reward": rejected, "loss": -F.logsigmoid(chosen - rejected)}
    for name, values in wanted.items():
        assert logged(out, f"eval_{name}")[-1] == pytest.approx(values.mean().item(), abs=1e-4)
    assert logged(out)[-1] < 0.5 * logged(out)[0]


def test_peft_loads_a_reward_models_adapter(tmp_path, pairs):
    from peft import AutoPeftModelForSequenceClassification as Auto

    base, out = tiny.make_model(tmp_path / "base"), tmp_path / "out"  # it is untied, and gets a pad token
    example("reward_model", model=base, data=pairs, lora_rank=2, max_steps=3, lr=1e-2, output_dir=out)
    adapted = Auto.from_pretrained(out / "adapter", num_labels=1)
    adapted.config.pad_token_id = tiny.VOCAB
    texts = ["red?", "blue?"], [" yes", " no, never"]
    torch.testing.assert_close(their_scores(out, *texts, adapted), their_scores(out, *texts))


@pytest.mark.parametrize("is_chat", [False, True])
def test_grpo_learns_from_a_reward_model(tmp_path, llama, is_chat):
    pairs = tiny.make_rows(4, pairs=True)
    pairs = list(map(as_chats, pairs)) if is_chat else pairs
    judge = tmp_path / "judge"
    example("reward_model", model=llama, data=tiny.write_rows(tmp_path / "pairs.jsonl", pairs), output_dir=judge)

    (tmp_path / "seen.py").write_text(
        "def seen(prompts, completions, log_extra):\n"
        "    log_extra('given', list(zip(prompts, completions)))\n"
        "    return [0] * len(prompts)\n"
    )
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": pair["prompt"]} for pair in pairs])
    recipe = {"model": llama, "data": prompts, "objective": "grpo", "reward": [judge, f"{tmp_path}/seen.py:seen"]}
    recipe |= {"max_completion_length": 5, "num_generations": 3, "output_dir": tmp_path / "out", "ranks": 2}
    tiny.train(**recipe)
    lines = tiny.read_lines(tmp_path / "out" / "rollouts.jsonl")
    wanted = their_scores(judge, *zip(*(line["given"] for line in lines)))
    assert len(lines) == 12 and [line["scores"]["judge"] for line in lines] == pytest.approx(wanted.tolist(), abs=1e-4)
    assert logged(tmp_path / "out", "grad_norm")[0] > 0

    refused = tiny.train(**recipe | {"reward": llama, "output_dir": tmp_path / "other"}, status=2)
    assert "is not a reward model" in refused.output
    assert "would overwrite" in tiny.train(**recipe | {"output_dir": judge}, overwrite_output_dir=True, status=2).output


# A loss on hidden states


@pytest.mark.parametrize("layer", [0, 1, 2])
def test_the_hidden_loss_is_of_transformers_states_at_every_token(tmp_path, llama, layer):
    rows = tiny.make_rows(3)  # the last two share their start
    recipe = {"model": llama, "data": tiny.write_rows(tmp_path / "rows.jsonl", rows), "output_dir": tmp_path / "out"}
    example("hidden_loss", **recipe, hidden_layer=layer, hidden_weight=0.5, ranks=4 * (layer == 1))

    model = tiny.oracle(llama)
    states, losses = [], []
    for row in rows:
        ids = ids_of(llama, row["prompt"] + row["completion"])
        output = model(ids, output_hidden_states=True)
        states.append(output.hidden_states[layer][0])
        start = len(row["prompt"])
        losses.append(F.cross_entropy(output.logits[0, start - 1 : -1], ids[0, start:], reduction="none"))
    hidden_loss = torch.cat(states).square().mean()
    loss = torch.cat(losses).mean() + 0.5 * hidden_loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    for name, wanted in {"hidden_loss": hidden_loss, "loss": loss, "grad_norm": norm}.items():
        assert logged(tmp_path / "out", name) == pytest.approx([wanted.item()], rel=1e-4)


def test_under_grpo_the_hidden_loss_covers_replies_that_have_no_advantage(tmp_path, llama):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "red?", "answer": "never said"}])
    recipe = {"objective": "grpo", "reward": "exact", "max_completion_length": 3, "hidden_layer": 2}
    example("hidden_loss", model=llama, data=data, **recipe, output_dir=tmp_path / "out")
    assert logged(tmp_path / "out", "frac_reward_zero_std") == [1]
    assert 0.5 < logged(tmp_path / "out", "hidden_loss")[0] < 2, "normalised states have a mean square near 1"
