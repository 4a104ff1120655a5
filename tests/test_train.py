"""The loop: against Trainer, and against itself under every layout."""

import json
import math
import subprocess
import sys
from functools import partial

import pytest
import torch

import tiny
from comparing import padded
from model_cases import edit_config
from tiny import logged, train, weights_in

# Adam divides by the gradient's size, so with a tiny epsilon it magnifies the rounding of gradients near zero.
RECIPE = {
    "batch_size": 5,
    "max_steps": 4,
    "learning_rate": 3e-3,
    "adam_epsilon": 1e-5,
    "logging_steps": 1,
    "val_size": 1,
}


@pytest.mark.parametrize(
    ("family", "schedule"), [("llama", "linear"), ("gpt2", "cosine"), ("qwen2", "constant_with_warmup")]
)
def test_ten_steps_give_trainers_losses_and_weights(tmp_path, rows, family, schedule):
    from transformers import AutoTokenizer, Trainer, TrainingArguments

    model = tiny.make_model(tmp_path / "model", family)
    recipe = {"max_steps": 10, "learning_rate": 2e-3, "warmup_steps": 2, "lr_scheduler_type": schedule}
    recipe |= {"weight_decay": 0.1, "max_grad_norm": 0.5, "logging_steps": 1, "adam_epsilon": 1e-6}
    train(model=model, data=rows, output_dir=tmp_path / "ours", batch_size=4, shuffle=False, **recipe)

    tok, examples = AutoTokenizer.from_pretrained(tmp_path / "ours"), []
    for row in tiny.read_lines(rows):
        prompt, reply = tok.encode(row["prompt"]), [*tok.encode(row["completion"]), tiny.EOS]
        ids = prompt + reply
        examples.append({"input_ids": ids, "labels": [-100] * len(prompt) + reply, "attention_mask": [1] * len(ids)})
    settings = {"per_device_train_batch_size": 4, "use_cpu": True, "save_strategy": "no", "report_to": []}
    theirs = Trainer(tiny.oracle(model), TrainingArguments(tmp_path / "theirs", **settings, **recipe), padded, examples)
    theirs._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(examples)
    theirs.train()

    for key in ("loss", "learning_rate", "grad_norm", "epoch"):
        wanted = [line[key] for line in theirs.state.log_history if "loss" in line]
        assert logged(tmp_path / "ours", key) == pytest.approx(wanted, abs=1e-4 if key != "learning_rate" else 1e-9)
    torch.testing.assert_close(
        tiny.oracle(tmp_path / "ours").state_dict(), theirs.model.state_dict(), atol=1e-4, rtol=0
    )


@pytest.fixture(scope="module")
def alone(tmp_path_factory, llama, rows):
    folder = tmp_path_factory.mktemp("alone")
    train(model=llama, data=rows, output_dir=folder, micro_batch_tokens=1, share_prefixes=False, **RECIPE)
    return folder


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"share_prefixes": False},
        {"packing": False},
        {"micro_batch_tokens": 130, "gradient_checkpointing": True},
        {"ranks": 1},
        {"ranks": 2, "micro_batch_tokens": 90},
        {"ranks": 2, "shard_size": 1, "micro_batch_tokens": 90},
        {"ranks": 3, "gradient_checkpointing": True},
        {"ranks": 4, "shard_size": 2, "micro_batch_tokens": 60},  # the last step has 3 rows, and evaluation 1
    ],
    ids=str,
)
def test_every_layout_gives_what_each_example_gives_alone(tmp_path, llama, rows, alone, layout):
    train(model=llama, data=rows, output_dir=tmp_path, **RECIPE, **layout)
    for key in ("loss", "grad_norm", "eval_loss", "eval_accuracy", "tokens"):
        assert logged(tmp_path, key) == pytest.approx(logged(alone, key), abs=1e-5)
    torch.testing.assert_close(weights_in(tmp_path), weights_in(alone), atol=1e-5, rtol=0)


@pytest.mark.parametrize("ranks", [0, 2])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.03), ("fp16", 0.005)])
def test_half_precision_stays_close_to_fp32(tmp_path, llama, rows, alone, ranks, precision, tolerance):
    train(model=llama, data=rows, output_dir=tmp_path, precision=precision, ranks=ranks, **RECIPE)
    for key in ("loss", "eval_loss"):
        assert logged(tmp_path, key) == pytest.approx(logged(alone, key), abs=tolerance)
    assert logged(tmp_path, "grad_norm") == pytest.approx(logged(alone, "grad_norm"), rel=0.03)
    assert logged(tmp_path) != logged(alone)


def test_a_small_rate_moves_a_weight_of_one_in_bf16(tmp_path, llama, rows):
    recipe = {"max_steps": 2, "learning_rate": 1e-5, "precision": "bf16", "save_dtype": "fp32"}
    train(model=llama, data=rows, output_dir=tmp_path, from_scratch=True, **recipe)
    moved = (weights_in(tmp_path)["model.norm.weight"] - 1).abs()
    assert moved.min() > 0 and moved.max() < 3e-5


def test_from_scratch_starts_uniform_and_alike_on_any_ranks(tmp_path, llama, rows):
    for ranks in (0, 3):
        train(model=llama, data=rows, output_dir=tmp_path / str(ranks), from_scratch=True, ranks=ranks, **RECIPE)
    assert logged(tmp_path / "0")[0] == pytest.approx(math.log(tiny.VOCAB), abs=0.1)
    torch.testing.assert_close(weights_in(tmp_path / "0"), weights_in(tmp_path / "3"), atol=1e-5, rtol=0)


def test_evaluation_is_the_mean_over_all_targets(tmp_path, alone):
    from transformers import AutoTokenizer

    llama, texts = alone, {"short": ["red green"], "long": [" ".join(tiny.WORDS * 3), "stone river cloud seven north"]}
    files = [tiny.write_rows(tmp_path / f"{name}.jsonl", [{"text": text} for text in texts[name]]) for name in texts]
    train(model=llama, eval_data=files, max_steps=0, output_dir=tmp_path / "out", ranks=2)
    [line] = tiny.read_lines(tmp_path / "out" / "metrics.jsonl")
    model, tok, losses, hits = tiny.oracle(llama), AutoTokenizer.from_pretrained(llama), [], []
    for text in texts["short"] + texts["long"]:
        ids = torch.tensor([*tok.encode(text), tiny.EOS])
        logits = model(ids[None]).logits[0, :-1].detach()
        losses.append(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none"))
        hits.append(logits.argmax(1) == ids[1:])
    loss, accuracy = torch.cat(losses).mean().item(), torch.cat(hits).float().mean().item()
    assert accuracy > 0
    wanted = {"step": 0, "eval_loss": loss, "perplexity": math.exp(loss), "eval_accuracy": accuracy}
    wanted |= {"eval_short_loss": losses[0].mean().item(), "eval_long_loss": torch.cat(losses[1:]).mean().item()}
    assert line == pytest.approx(wanted, rel=1e-5)
    assert not (tmp_path / "out" / "config.json").exists()


@pytest.mark.slow
def test_a_command_copied_from_another_trainer_runs(tmp_path, llama, rows):

    from transformers import AutoTokenizer

    command = f"""--include_tokens_per_second=true --learning_rate=1e-05 --logging_steps=1 --logging_strategy=steps
        --max_steps=100 --model_name_or_path={llama} --output_dir={tmp_path} --per_device_train_batch_size=1
        --save_steps=50 --save_strategy=steps --add_special_tokens <|assistant|> <|user|> --use_flash_attn=false
        --training_data_path={rows}"""
    subprocess.run([sys.executable, tiny.ROOT / "train.py", *command.split()], check=True)
    for folder in (tmp_path, tmp_path / "checkpoint-50"):
        assert AutoTokenizer.from_pretrained(folder).encode("<|assistant|><|user|>") == [257, 258]
        assert tiny.oracle(folder).get_input_embeddings().num_embeddings == 259
    *steps, last = tiny.read_lines(tmp_path / "metrics.jsonl")
    keys = "step loss learning_rate epoch grad_norm tokens elapsed tokens_per_second peak_memory_mib"
    assert [line["step"] for line in steps] == list(range(1, 101)) and set(keys.split()) <= set(steps[0])
    assert set(last) == {"step", "train_runtime", "train_samples_per_second", "train_steps_per_second", "train_loss"}
    assert last["train_loss"] == pytest.approx(sum(logged(tmp_path)) / 100)


def test_run_json_repeats_the_run(tmp_path, alone):
    train(config=alone / "run.json", output_dir=tmp_path)
    assert logged(tmp_path) == logged(alone)


def test_sampling_changes_nothing_in_training_on_any_ranks(tmp_path, llama, rows):
    (prompts := tmp_path / "prompts.txt").write_text("one\n\nanother, longer prompt\n")
    sampling = {"prompt_file": prompts, "prompt_every": 3, "prompt_tokens": 5, "temperature": 0.8, "prompt_samples": 2}
    common = {"model": llama, "data": rows, "dropout": 0.1, **RECIPE}
    train(output_dir=tmp_path / "quiet", ranks=2, **common)
    train(output_dir=tmp_path / "two", ranks=2, **common, **sampling)
    train(output_dir=tmp_path / "one", **common, **sampling)
    torch.testing.assert_close(weights_in(tmp_path / "two"), weights_in(tmp_path / "quiet"), atol=0, rtol=0)
    two, one = (tiny.read_lines(tmp_path / name / "samples.jsonl") for name in ("two", "one"))
    assert [line["step"] for line in two] == [0] * 4 + [3] * 4 + [4] * 4
    assert two[:4] == one[:4] and two[0]["sample"] != two[1]["sample"]


def overflow_on_the_last_rank(calls):
    import losses
    from support import ranks

    count = iter(range(1000))

    def spoiled(batch, totals, options, head, hidden):
        if torch.is_grad_enabled() and next(count) in calls and ranks.rank() == ranks.size() - 1:
            hidden.register_hook(lambda gradient: gradient * math.inf)
        return losses.sft(batch, totals, options, head, hidden)

    losses.OBJECTIVES["sft"] = losses.Objective(spoiled)


def test_fp16_skips_and_counts_an_infinite_gradient(tmp_path, llama, rows):

    recipe = RECIPE | {"precision": "fp16", "save_steps": 1, "save_total_limit": 0}
    train(
        model=llama, data=rows, output_dir=tmp_path, ranks=2, before=partial(overflow_on_the_last_rank, [1]), **recipe
    )
    assert logged(tmp_path, "skipped_steps") == [1, 1, 1] and logged(tmp_path, "grad_norm")[1] is None
    first, second, third = (weights_in(tmp_path / f"checkpoint-{step}") for step in (1, 2, 3))
    assert all(torch.equal(first[name], second[name]) and not torch.equal(first[name], third[name]) for name in first)


@pytest.mark.parametrize(("precision", "step"), [("fp32", 2), pytest.param("fp16", 18, marks=pytest.mark.slow)])
def test_an_infinite_gradient_that_cannot_be_skipped_stops_the_run(tmp_path, llama, rows, precision, step):

    recipe = RECIPE | {"precision": precision, "save_steps": 1, "max_steps": 30, "eval_strategy": "no"}
    spoil = partial(overflow_on_the_last_rank, range(1, 99))
    result = train(model=llama, data=rows, output_dir=tmp_path, ranks=2, before=spoil, status=2, **recipe)
    assert result.output.count(f"error: Step {step} is not finite") == 1 and "rows.jsonl, line" in result.output
    assert not (tmp_path / f"checkpoint-{step}").exists() and not (tmp_path / "config.json").exists()
    assert all(value.isfinite().all() for value in weights_in(tmp_path / f"checkpoint-{step - 1}").values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": "absent.jsonl"}, "absent.jsonl"),
        ({"data": "empty.jsonl"}, "has no rows"),
        ({"model": "mamba"}, "The model type 'mamba' is not supported"),
        ({"learning_rte": 1}, "Did you mean --learning_rate?"),
        ({"max_seq_length": 4, "overlong": "drop"}, "none of its 14 rows is left"),
        ({"learning_rate": 1e30, "max_steps": 5}, "is not finite"),
        ({"objective": "dpo"}, "needs a chosen and a rejected reply"),
        ({"objective": "ppo"}, "takes one of sft, dpo"),
        ({"attention": "varlen"}, "--attention varlen needs CUDA"),
        ({"attention": "flex"}, "--attention flex needs CUDA"),
        ({"shard_size": 3}, "does not divide"),
    ],
    ids=str,
)
def test_a_mistake_gives_one_message_and_ends_every_rank(tmp_path, llama, rows, change, message):
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "mamba").mkdir()
    (tmp_path / "mamba" / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    change = {name: tmp_path / value if name in ("data", "model") else value for name, value in change.items()}
    result = train(**{"model": llama, "data": rows, "output_dir": tmp_path / "out"} | change, ranks=2, status=2)
    assert result.output.count("error: ") == 1 and message in result.output


def one_gpu():
    torch.cuda.device_count = lambda: 1
    torch.cuda.is_available = lambda: True
    torch.distributed.is_nccl_available = lambda: False


def test_more_ranks_than_gpus(llama, rows):
    result = train(model=llama, data=rows, device="cuda", ranks=2, before=one_gpu, status=2)
    assert result.output.count("There are 2 ranks on this node, but 1 usable cuda devices") == 1


def no_compiler():
    def fail(*arguments):
        raise RuntimeError("no C compiler")

    torch.compile = lambda *arguments, **settings: fail


def test_a_broken_compiler_is_reported_and_the_run_goes_on(tmp_path, llama, rows, alone):
    output = train(model=llama, data=rows, output_dir=tmp_path, compile=True, before=no_compiler, **RECIPE).output
    assert "torch.compile fails here (no C compiler)" in output
    assert logged(tmp_path) == pytest.approx(logged(alone), abs=1e-5)


def rehearse_on_the_cpu():
    import train as script

    tiny.WATCHERS.append(lambda run, step: script.try_longest_example(run))


def test_rehearsing_the_longest_example_changes_nothing(tmp_path, llama, rows, alone):
    train(model=llama, data=rows, output_dir=tmp_path, ranks=2, before=rehearse_on_the_cpu, **RECIPE)
    torch.testing.assert_close(weights_in(tmp_path), weights_in(alone), atol=1e-5, rtol=0)


def little_memory(free):
    from support import budget

    budget.free_bytes = lambda device: free


def test_memory_options_are_chosen_to_fit_or_the_run_is_refused_early(tmp_path, llama, rows):

    chosen = []
    for free in (1e9, 4e6, 1.35e6):
        train(model=llama, data=rows, output_dir=tmp_path / str(free), before=partial(little_memory, free), **RECIPE)
        options = json.loads((tmp_path / str(free) / "run.json").read_text())["options"]
        chosen.append((options["micro_batch_tokens"], options["gradient_checkpointing"]))
    assert chosen[0] == (2048, False) and 2048 > chosen[1][0] > chosen[2][0] and chosen[2][1]
    result = train(model=llama, data=rows, output_dir=tmp_path / "no", before=partial(little_memory, 1e5), status=2)
    assert "does not fit in memory" in result.output and not (tmp_path / "no").exists()


def test_an_edited_config_is_another_run(tmp_path, rows):

    common = {"model": tiny.make_model(tmp_path / "model"), "data": rows, "output_dir": tmp_path / "out"}
    train(**common)
    edit_config(common["model"], rms_norm_eps=0.1)
    assert "config.json differs in rms_norm_eps" in train(**common, status=2).output
