"""The preference objectives against trl, and against themselves under every layout."""

import math
from types import SimpleNamespace

import pytest
import torch

import tiny
from comparing import as_sgd
from tiny import logged, train, weights_in

RECIPE = {
    "batch_size": 4,
    "max_steps": 4,
    "learning_rate": 2e-3,
    "adam_epsilon": 1e-5,
    "logging_steps": 1,
    "val_size": 3,
}
FIGURES = "loss grad_norm reward_accuracy reward_margin chosen_reward rejected_reward chosen_logp rejected_logp"


@pytest.mark.parametrize("objective", ["dpo", "ipo"])
def test_three_steps_give_trls_figures_and_gradients(tmp_path, llama, pairs, objective):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    recipe = {"max_steps": 3, "learning_rate": 0.02, "max_grad_norm": 0, "beta": 0.3, "logging_steps": 1}
    train(
        model=llama,
        data=pairs,
        output_dir=tmp_path / "ours",
        objective=objective,
        batch_size=4,
        shuffle=False,
        **recipe | as_sgd(recipe["learning_rate"]),
    )
    settings = {
        "per_device_train_batch_size": 4,
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "save_strategy": "no",
    }
    config = DPOConfig(
        tmp_path / "theirs", loss_type=[objective.replace("dpo", "sigmoid")], optim="sgd", **settings, **recipe
    )
    tok, rows = AutoTokenizer.from_pretrained(tmp_path / "ours"), Dataset.from_list(tiny.read_lines(pairs))
    theirs = DPOTrainer(tiny.oracle(llama), tiny.oracle(llama), config, train_dataset=rows, processing_class=tok)
    theirs._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(rows)
    theirs.train()
    names = "loss - rewards/accuracies rewards/margins rewards/chosen rewards/rejected logps/chosen logps/rejected"
    for ours, name in zip(FIGURES.split(), names.split()):
        if wanted := [line[name] for line in theirs.state.log_history if name in line and "loss" in line]:
            assert logged(tmp_path / "ours", ours) == pytest.approx(wanted, abs=1e-4, rel=1e-5), name
        assert wanted or name == "-"
    assert logged(tmp_path / "ours")[0] == pytest.approx(math.log(2) if objective == "dpo" else 1 / 0.6**2)
    torch.testing.assert_close(
        tiny.oracle(tmp_path / "ours").state_dict(), theirs.model.state_dict(), atol=1e-5, rtol=0
    )


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("objective", ["simpo", "orpo"])
def test_reference_free_losses_and_gradients_are_trls(tmp_path, llama, pairs, objective):
    from transformers import AutoTokenizer
    from trl.experimental.cpo import CPOTrainer
    from trl.experimental.orpo import ORPOTrainer

    recipe = {"max_steps": 1, "learning_rate": 1, "max_grad_norm": 0, "beta": 0.7, "simpo_gamma": 0.4, "batch_size": 10}
    train(
        model=llama,
        data=pairs,
        output_dir=tmp_path,
        objective=objective,
        micro_batch_tokens=150,
        **recipe | as_sgd(recipe["learning_rate"]),
    )
    model, tok = tiny.oracle(llama), AutoTokenizer.from_pretrained(llama)

    def logps(prompt, reply):
        ids = torch.tensor([*tok.encode(prompt + reply), tiny.EOS])
        return model(ids[None]).logits[0].log_softmax(1)[range(len(ids) - 1), ids[1:]][len(prompt) - 1 :]

    sides = [[logps(row["prompt"], row[side]) for row in tiny.read_lines(pairs)] for side in ("chosen", "rejected")]
    means = [torch.stack([reply.mean() for reply in side]) for side in sides]
    trainer = SimpleNamespace(beta=0.7, simpo_gamma=0.4, loss_type="simpo", label_smoothing=0.0, alpha=0.0)
    trainer.accelerator = SimpleNamespace(device="cpu")
    if objective == "simpo":
        losses, chosen, rejected = CPOTrainer.cpo_loss(trainer, *means)
        loss = losses.mean()
    else:  # the SFT term counts the chosen replies, as SFT here does; trl's also counts their prompts
        losses, chosen, rejected, *_ = ORPOTrainer.odds_ratio_loss(trainer, *means)
        loss = -torch.cat(sides[0]).mean() - losses.mean()
    loss.backward()
    for key, wanted in (
        ("loss", loss),
        ("chosen_reward", chosen.mean()),
        ("reward_margin", (chosen - rejected).mean()),
    ):
        assert logged(tmp_path, key) == pytest.approx([wanted.item()], abs=1e-5)
    stepped = {name: parameter - parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(weights_in(tmp_path), stepped, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "objective", ["dpo", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ipo", "simpo", "orpo"))]
)
def test_the_layout_changes_nothing(tmp_path, llama, pairs, objective):
    common = {"model": llama, "data": pairs, "objective": objective, **RECIPE}
    train(output_dir=tmp_path / "alone", micro_batch_tokens=1, share_prefixes=False, **common)
    train(output_dir=tmp_path / "packed", **common)
    train(output_dir=tmp_path / "sharded", ranks=3, micro_batch_tokens=100, gradient_checkpointing=True, **common)
    for name in ("packed", "sharded"):
        for key in [*FIGURES.split(), "eval_loss", "eval_reward_margin"]:
            assert logged(tmp_path / name, key) == pytest.approx(logged(tmp_path / "alone", key), abs=1e-4, rel=1e-5), (
                key
            )
        torch.testing.assert_close(weights_in(tmp_path / name), weights_in(tmp_path / "alone"), atol=1e-4, rtol=0)


def test_the_reference_is_the_starting_policy(tmp_path, llama, pairs):
    train(
        model=llama,
        data=pairs,
        output_dir=tmp_path / "sft",
        objective="sft",
        lora_rank=4,
        **RECIPE | {"learning_rate": 0.05},
    )
    starts = {"adapter": {"model": tmp_path / "sft" / "adapter", "ranks": 2}, "merged": {"model": tmp_path / "sft"}}
    starts["half"] = starts["adapter"] | {"precision": "bf16"}
    for name, start in starts.items():
        train(data=pairs, output_dir=tmp_path / name, **start, **RECIPE)
        assert (
            logged(tmp_path / name)[0]
            == logged(tmp_path / name, "eval_loss")[0]
            == pytest.approx(math.log(2), abs=1e-6)
        )
        assert logged(tmp_path / name)[-1] < math.log(2) and len(logged(tmp_path / name, "reference_seconds")) == 1
    assert logged(tmp_path / "adapter", "chosen_logp")[0] == pytest.approx(
        logged(tmp_path / "merged", "chosen_logp")[0], abs=1e-3
    )


def test_sft_on_pairs_is_sft_on_the_chosen_replies(tmp_path, llama, pairs, rows):
    chosen = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in tiny.read_lines(pairs)]
    train(model=llama, data=tiny.write_rows(tmp_path / "chosen.jsonl", chosen), output_dir=tmp_path / "rows", **RECIPE)
    train(model=llama, data=pairs, objective="sft", output_dir=tmp_path / "pairs", **RECIPE)
    assert logged(tmp_path / "pairs") == logged(tmp_path / "rows")
    assert "--objective sft" in train(model=llama, data=[pairs, rows], output_dir=tmp_path / "mix", status=2).output


def test_useless_pairs_are_dropped_and_counted(tmp_path, llama):
    replies = [("a", "b"), ("same", "same"), ("", "b"), ("x" * 40 + "a", "x" * 40 + "b")]
    data = tiny.write_rows(
        tmp_path / "pairs.jsonl", [{"prompt": "say ", "chosen": c, "rejected": r} for c, r in replies]
    )
    output = tiny.run("data", model=llama, data=data, max_seq_length=16, overlong="truncate", skip_bad_rows=True).output
    assert "4 read, 1 kept" in output and output.count("dropped, ") == 3


@pytest.mark.slow
@tiny.needs_shared
@pytest.mark.parametrize("path", sorted((tiny.SHARED / "formats").glob("pref_*")), ids=lambda path: path.name)
def test_every_published_preference_file_trains(tmp_path, llama, path):
    columns = (
        {"columns": ["prompt=question", "chosen=response_j", "rejected=response_k"]} if "stack" in path.name else {}
    )
    recipe = {"max_seq_length": 4096, "overlong": "drop", "batch_size": 1, "max_steps": 2, "logging_steps": 1}
    train(model=llama, data=path, output_dir=tmp_path, tokenizer="openai-community/gpt2", **recipe, **columns)
    assert logged(tmp_path)[0] == pytest.approx(math.log(2)) and min(logged(tmp_path, "grad_norm")) > 0
