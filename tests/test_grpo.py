"""GRPO against trl on the same replies, and against itself on any layout."""

import json
import os
from functools import partial

import pytest
import torch

import reward_functions
import tiny
from comparing import as_sgd
from tiny import logged, weights_in

FUNCTIONS = reward_functions.__file__
STOPS = list(range(240, 257))
KINDS = ["plain", "flat", "plain", "other", "plain", "plain", "odd", "flat", "plain"]
RECIPE = {"objective": "grpo", "batch_size": 3, "num_generations": 4, "max_completion_length": 10, "max_steps": 3}
RECIPE |= {"logging_steps": 1, "reward": f"{FUNCTIONS}:uneven", "lr": 1e-3, "adam_epsilon": 1e-5}
FIGURES = "loss grad_norm reward reward_std completion_length entropy frac_cut_off frac_reward_zero_std tokens"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its replies end soon, and at different lengths."""
    return tiny.make_model(tmp_path_factory.mktemp("stops"), eos_token_id=STOPS)


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    rows = [{"prompt": row["prompt"], "kind": kind} for row, kind in zip(tiny.make_rows(9), KINDS)]
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "prompts.jsonl", rows)


@pytest.fixture
def train(model, prompts):
    return partial(tiny.train, model=model, data=prompts, **RECIPE)


def set_variable(name, value):
    os.environ[name] = str(value)


def trl_on(replies, start, folder, prompts, settings, functions):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    class OnOurReplies(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *more):
            of_step = [(prompt, ids) for step, prompt, ids in replies if step == self.state.global_step]
            assert [tok.encode(prompt) for prompt, _ in of_step] == prompt_ids
            return [ids for _, ids in of_step], None, None

    tok = AutoTokenizer.from_pretrained(folder, padding_side="left")
    usual = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "optim": "sgd", "logging_steps": 1}
    usual |= {"shuffle_dataset": False, "num_generations": 4, "max_completion_length": 10, "max_steps": 3}
    config = GRPOConfig(
        folder / "trl", per_device_train_batch_size=12, gradient_checkpointing=False, **usual, **settings
    )
    trainer = OnOurReplies(start, functions, config, Dataset.from_list(tiny.read_lines(prompts)), processing_class=tok)
    trainer.eos_token_ids = STOPS
    trainer.train()
    return trainer


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"beta": 0.3, "temperature": 0.7},
        {"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True},
        {"loss_type": "grpo", "scale_rewards": "batch", "reward_weights": [2, -0.5], "beta": 0.1},
        {"mask_truncated_completions": True, "reward_weights": [1, 1]},
        {"num_iterations": 2},
        {"num_iterations": 3, "epsilon": 0.1, "epsilon_high": 0.3, "beta": 0.2, "loss_type": "grpo"},
    ],
    ids=str,
)
def test_three_steps_give_trls_figures_and_gradients(tmp_path, train, model, prompts, settings):
    from transformers import AutoTokenizer

    names = ["uneven", "slow_length"][: len(settings.get("reward_weights", [1]))]
    settings = settings | {"max_grad_norm": 0}
    ours = settings | as_sgd(0.2) | {"reward": [f"{FUNCTIONS}:{name}" for name in names], "shuffle": False}
    ours["lr"] = ours.pop("learning_rate")
    train(
        output_dir=tmp_path, micro_batch_tokens=60, before=partial(set_variable, "REPLIES", tmp_path / "r.log"), **ours
    )
    functions = [getattr(reward_functions, name) for name in names]
    if "slow_length" in names:  # trl decodes a stop token that is not special, so that function goes by our texts
        tok = AutoTokenizer.from_pretrained(model)

        async def slow_length(completions, completion_ids, **more):
            texts = [tok.decode([token for token in ids if token not in STOPS]) for ids in completion_ids]
            return await reward_functions.slow_length(texts, **more | {"log_metric": lambda *_: None})

        functions[1] = slow_length
    replies, settings["learning_rate"] = tiny.read_lines(tmp_path / "r.log"), 0.2
    theirs = trl_on(replies, tiny.oracle(model), tmp_path, prompts, settings, functions)

    keys = {"loss": "loss", "reward": "reward", "reward_std": "reward_std"}
    keys |= {"completion_length": "completions/mean_length", "frac_cut_off": "completions/clipped_ratio"}
    keys |= {} if "mask_truncated_completions" in settings else {"entropy": "entropy"}
    keys |= {"kl": "kl"} if "beta" in settings and "loss_type" not in settings else {}
    if "num_iterations" in settings:  # trl logs the others only with a rollout's first update
        keys = {"loss": "loss", "clip_ratio/region_mean": "clip_ratio/region_mean"}
        assert 0.1 < logged(tmp_path, "clip_ratio/region_mean")[1] < 0.9
    for key, name in keys.items():
        wanted = [line[name] for line in theirs.state.log_history if "loss" in line]
        assert logged(tmp_path, key) == pytest.approx(wanted, abs=1e-5, rel=1e-5), key
    trained, start = tiny.oracle(tmp_path).state_dict(), tiny.oracle(model).state_dict()
    torch.testing.assert_close(trained, theirs.model.state_dict(), atol=1e-5, rtol=0)
    assert max((trained[name] - start[name]).abs().max() for name in start) > 0.01


def test_the_reference_of_an_adapter_is_that_adapter_as_in_trl(tmp_path, train, model, prompts, rows):
    from peft import PeftModel

    tiny.train(model=model, data=rows, lora_rank=2, lr=0.05, max_steps=3, output_dir=tmp_path / "sft")
    start, out = tmp_path / "sft" / "adapter", tmp_path / "out"
    settings = {"beta": 0.5, "max_grad_norm": 0}
    ours = settings | {"adam_beta1": 0, "adam_epsilon": 2.0**40, "lr": 0.2 * 2.0**40, "shuffle": False}
    train(model=start, output_dir=out, before=partial(set_variable, "REPLIES", tmp_path / "r.log"), **ours)
    policy = PeftModel.from_pretrained(tiny.oracle(model), start, is_trainable=True)
    replies, settings["learning_rate"] = tiny.read_lines(tmp_path / "r.log"), 0.2
    theirs = trl_on(replies, policy, out, prompts, settings, reward_functions.uneven)

    wanted = [line["kl"] for line in theirs.state.log_history if "loss" in line]
    assert logged(out, "kl") == pytest.approx(wanted, abs=1e-6) and logged(out, "kl")[0] == 0 and wanted[-1] > 1e-3
    for name, value in weights_in(out / "adapter").items():
        torch.testing.assert_close(value, policy.get_parameter(name.replace(".weight", ".default.weight")).detach())


def without_room_for_a_copy():
    from support import budget

    def then_run_out(*arguments, fit=budget.fit):
        fitted = fit(*arguments)
        budget.free_bytes = lambda device: 50_000  # so the model stays sharded, and there is one slot
        return fitted

    budget.fit = then_run_out


LORA_AND_KL = {"lora_rank": 2, "beta": 0.2}


@pytest.mark.parametrize(
    ("more", "ranks"),
    [
        (LORA_AND_KL, 2),
        pytest.param(LORA_AND_KL, 4, marks=pytest.mark.slow),
        pytest.param({}, 4, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_layout_and_a_resume_change_nothing(tmp_path, train, more, ranks):
    """Rounding may flip a near tie between two tokens. With this seed the closest are 0.2% apart."""
    train = partial(train, seed=1, val_size=2, eval_steps=1, save_steps=1, save_total_limit=0, prompt="Hi", **more)
    train = partial(train, num_generations_eval=2)
    train(output_dir=tmp_path / "one")
    train(output_dir=tmp_path / "apart", micro_batch_tokens=1, share_prefixes=False)
    train(output_dir=tmp_path / "ranks", ranks=ranks, shard_size=2, micro_batch_tokens=50, gradient_checkpointing=True)
    train(output_dir=tmp_path / "tight", ranks=min(ranks, 3), before=without_room_for_a_copy)
    for name in ("apart", "ranks", "tight"):
        for key in [*FIGURES.split(), "eval_reward", "eval_pass_at_k", "eval_reward_stderr", "kl"]:
            assert logged(tmp_path / name, key) == pytest.approx(logged(tmp_path / "one", key), abs=1e-4), (name, key)
        for file in ("replies.jsonl", "samples.jsonl", "rollouts.jsonl"):
            assert tiny.read_lines(tmp_path / name / file) == tiny.read_lines(tmp_path / "one" / file)
        torch.testing.assert_close(weights_in(tmp_path / name), weights_in(tmp_path / "one"), atol=1e-4, rtol=0)

    resume = {"resume_from_checkpoint": tmp_path / "one" / "checkpoint-1"}
    train(output_dir=tmp_path / "resumed", **resume)
    torch.testing.assert_close(weights_in(tmp_path / "resumed"), weights_in(tmp_path / "one"), atol=0, rtol=0)
    refused = train(output_dir=tmp_path / "resumed", temperature=0.5, reward=f"{FUNCTIONS}:by_ids", status=2, **resume)
    assert "--temperature was 1.0" in refused.output and "--reward was" in refused.output


def note_tokens(path):
    def noting(steps, run, first):
        for step in steps(run, first):
            with open(path, "a") as file:
                print(sum(len(batch.tokens) for batch in step.batches), file=file)
            yield step

    tiny.CUSTOMIZERS.append(lambda run: setattr(run, "steps", partial(noting, run.steps)))


def test_a_prompt_is_computed_once_and_a_group_with_no_advantage_not_at_all(tmp_path, train):
    data = tiny.write_rows(tmp_path / "row.jsonl", [{"prompt": "x" * 100}])
    settings = {"data": data, "reward": f"{FUNCTIONS}:only_at_first", "save_steps": 1, "save_total_limit": 0}
    train(output_dir=tmp_path / "out", before=partial(note_tokens, tmp_path / "tokens"), **settings)
    first, *later = tiny.read_lines(tmp_path / "tokens")
    assert 100 < first < 100 + 4 * 10 and later == [1, 1]  # a filler's one token
    assert logged(tmp_path / "out", "frac_reward_zero_std") == [0, 1, 1]
    assert logged(tmp_path / "out", "grad_norm")[1:] == [0, 0]

    # Adam's momentum goes on.
    before, after = (weights_in(tmp_path / "out" / f"checkpoint-{step}")["model.norm.weight"] for step in (1, 2))
    assert (after - before).abs().max() > 1e-4


@pytest.mark.parametrize(
    ("fault", "ranks", "said"),
    [
        ("raises", 2, "raised KeyError: 'boom' (" + FUNCTIONS),
        pytest.param("raises", 3, "raised KeyError: 'boom' (" + FUNCTIONS, marks=pytest.mark.slow),
        ("exits", 0, "raised SystemExit"),
        ("short", 0, "returned 3 scores for 4 replies"),
        ("nothing", 0, "returned None, and not a list"),
        ("text", 0, "returned the score '1'"),
    ],
)
def test_a_failing_reward_is_named_and_loses_no_step(tmp_path, train, prompts, fault, ranks, said):
    held_out = tiny.write_rows(tmp_path / "held.jsonl", [{"prompt": "Why?", "kind": "plain"}])
    train = partial(train, reward=f"{FUNCTIONS}:fragile", shuffle=False, max_steps=4, ranks=ranks, eval_data=held_out)
    train = partial(train, eval_steps=1, early_stopping_patience=3)
    output = train(output_dir=tmp_path / "out", before=partial(set_variable, "FAULT", fault), status=2).output
    assert output.count("error:") == 1 and f"The reward fragile {said}" in output and f"on {prompts}, line 7." in output
    assert (tmp_path / "out" / "checkpoint-2" / "state.json").exists() and "--allow_reward_change" in output
    if fault in ("raises", "short"):
        assert "after step 2" in train(output_dir=tmp_path / "out").output
        train(output_dir=tmp_path / "whole")
        torch.testing.assert_close(weights_in(tmp_path / "out"), weights_in(tmp_path / "whole"), atol=0, rtol=0)
        for name in ("replies.jsonl", "rollouts.jsonl"):
            assert (tmp_path / "out" / name).read_text() == (tmp_path / "whole" / name).read_text()


def test_rollouts_are_whole_groups_and_each_step_is_there_once(tmp_path, model, prompts):
    from train import fit

    seen = []

    def noted(completions, completion_ids, trainer_state, log_extra):
        seen.extend((trainer_state.global_step + 1, text) for text in completions)
        log_extra("size", [len(ids) for ids in completion_ids])
        log_extra("advantage", ["mine"] * len(completions))
        return reward_functions.by_ids(completion_ids)

    recipe = RECIPE | {"reward": noted, "batch_size": 6, "logging_steps": 2, "save_steps": 1, "save_total_limit": 0}
    train = partial(fit, model=model, data=tiny.read_lines(prompts) * 2, precision="fp32", **recipe)
    train(output_dir=tmp_path / "all", log_completions=True)
    lines = tiny.read_lines(tmp_path / "all" / "rollouts.jsonl")
    assert [(line["step"], line["reply"]) for line in lines] == seen and len(lines) == 3 * 6 * 4
    for start in range(0, len(lines), 4):
        group = lines[start : start + 4]
        assert len({(line["step"], line["group"], line["place"], line["prompt"]) for line in group}) == 1
        scores = torch.tensor([line["score"] for line in group])
        wanted = (scores - scores.mean()) / (scores.std() + 1e-4)
        assert [line["advantage"] for line in group] == pytest.approx(wanted.tolist(), abs=1e-5)
        assert all(line["size"] >= 1 and line["extra_advantage"] == "mine" for line in group)

    train(output_dir=(few := tmp_path / "few"))
    wanted = [line for line in lines if line["step"] > 1 and line["group"] < 4]
    assert tiny.read_lines(few / "rollouts.jsonl") == wanted and (few / "rollouts.jsonl").stat().st_mode & 0o077 == 0
    train(output_dir=few, resume_from_checkpoint=few / "checkpoint-2", allow_reward_change=True)
    assert tiny.read_lines(few / "rollouts.jsonl") == wanted


def test_it_learns_what_the_reward_asks_for(tmp_path, model, prompts):
    from train import fit

    def vowels(completions):
        return [sum(map(text.count, "aeiou")) for text in completions]

    recipe = {"objective": "grpo", "batch_size": 4, "max_completion_length": 4, "max_steps": 30, "lr": 1e-2}
    result = fit(model=model, data=prompts, val_size=3, reward=vowels, output_dir=tmp_path, precision="fp32", **recipe)
    scores = [line["eval_reward"] for line in result.metrics if "eval_reward" in line]
    assert scores[0] < 1 and scores[-1] > 3
    options = json.loads((tmp_path / "run.json").read_text())["options"]
    assert [options[name] for name in ("reward", "beta", "temperature", "num_generations")] == [["vowels"], 0, 1, 8]


def test_several_updates_skip_no_prompt_and_go_on_from_any_step(tmp_path, model, prompts):
    from train import fit

    def train(folder, **more):
        recipe = RECIPE | {"batch_size": 4, "num_iterations": 3, "max_steps": None, "lr_scheduler_type": "constant"}
        recipe |= {"save_steps": 1, "save_total_limit": 0, "log_completions": True, "precision": "fp32", "beta": 0.1}
        fit(model=model, data=prompts, output_dir=tmp_path / folder, **recipe | more)
        lines = tiny.read_lines(tmp_path / folder / "rollouts.jsonl")
        return [(line["step"], line["place"]) for line in lines[::4]]

    whole = train("whole")
    assert [step for step, _ in whole] == [1] * 4 + [4] * 4 + [7] and len({place for _, place in whole}) == 9
    assert len(logged(tmp_path / "whole")) == 9
    kept = sorted(path.parent.name[-1] for path in (tmp_path / "whole").glob("*/rollout.safetensors"))
    assert kept == list("124578")

    train("extended", max_steps=5)
    assert train("extended") == whole
    torch.testing.assert_close(weights_in(tmp_path / "extended"), weights_in(tmp_path / "whole"), atol=0, rtol=0)
    assert logged(tmp_path / "extended") == logged(tmp_path / "whole")

    # A branch gives the rollout in hand its updates, and then goes on in its own way.
    branch = train("branch", resume_from_checkpoint=tmp_path / "whole" / "checkpoint-1", num_iterations=1, batch_size=3)
    assert branch == list(zip([4] * 3 + [5] * 2, [place for _, place in whole[4:]]))
    assert logged(tmp_path / "branch")[:2] == logged(tmp_path / "whole")[1:3]


def test_a_size_per_device_counts_replies(tmp_path, model, prompts):
    recipe = {name: value for name, value in RECIPE.items() if name != "batch_size"} | {"max_steps": 1, "ranks": 2}
    train = partial(tiny.train, model=model, data=prompts, output_dir=tmp_path, **recipe)
    assert "6 replies, which is no multiple" in train(per_device_train_batch_size=3, status=2).output
    assert "3 prompts with 4 replies each" in train(per_device_train_batch_size=2, gradient_accumulation_steps=3).output


def test_a_reply_ends_at_the_longest_sequence_and_a_longer_prompt_is_dropped(tmp_path, train):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "x" * n, "kind": "plain"} for n in (1, 10, 12)])
    noting = partial(set_variable, "REPLIES", tmp_path / "r.log")
    output = train(data=data, output_dir=tmp_path / "out", max_seq_length=12, overlong="drop", before=noting).output
    longest = {}
    for _, prompt, ids in tiny.read_lines(tmp_path / "r.log"):
        longest[len(prompt)] = max(longest.get(len(prompt), 0), len(ids))
    assert longest == {1: 10, 10: 2} and "dropped, too long: 1" in output


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"num_generations": 1}, "--num_generations 2 or more"),
        ({"temperature": 0}, "--temperature above 0"),
        ({"reward": None}, "needs a --reward"),
        ({"batch_size": None, "batch_tokens": 99}, "Count its prompts"),
        ({"objective": None, "reward": None}, "train under --objective grpo"),
        ({"objective": "dpo", "beta": 0}, "--beta must be above 0"),
        ({"reward": "exact"}, "--columns answer=KEY"),
    ],
    ids=str,
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, model, prompts, changes, said):
    from train import UserError, fit

    with pytest.raises(UserError, match=said):
        fit(model=model, data=prompts, output_dir=tmp_path / "out", **RECIPE | changes)
    assert not (tmp_path / "out").exists()


def test_a_text_file_has_a_prompt_on_each_line_and_idle_steps_are_explained(tmp_path, llama):
    (lines := tmp_path / "prompts.txt").write_text("One?\n\nTwo?\nThree?\n")
    changes = {"reward": f"{FUNCTIONS}:by_ids", "max_completion_length": 1, "max_steps": 10, "num_generations": 2}
    changes |= {"mask_truncated_completions": True, "top_k": 5}
    output = tiny.train(model=llama, data=lines, output_dir=tmp_path / "out", **RECIPE | changes).output
    assert "3 kept" in output and "the replies are cut off, and masked" in output
