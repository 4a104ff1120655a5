"""An ordinary change by a script, or to model.py, works or fails loudly."""

import json
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

import losses
import model
import tiny
import train
from resuming import assert_same_run, run_each
from support import UserError
from support.models import weights
from tiny import logged, weights_in


@pytest.fixture
def usual(tmp_path, llama, rows):
    options = {"model": llama, "data": rows, "output_dir": tmp_path / "out", "device": "cpu", "precision": "fp32"}
    return options | {"max_steps": 4, "batch_size": 3, "lr": 1e-2, "logging_steps": 1, "save_steps": 2}


def resumed(customize, options):
    """Run the second half again, in a folder that has only the first checkpoint."""
    folder = options["output_dir"].with_name("resumed")
    shutil.copytree(options["output_dir"] / "checkpoint-2", folder / "checkpoint-2")
    return train.fit(customize, **options | {"output_dir": folder}).folder


def assert_same_weights(folder, wanted):
    torch.testing.assert_close(weights_in(folder), weights_in(wanted), atol=0, rtol=0)


# What is trained is saved

UNFROZEN = ["norm.weight", "blocks.0.attn_norm.weight", "blocks.1.q.weight", "embed.weight"]


def unfreeze(run):
    for name in UNFROZEN:
        run.model.get_parameter(name).requires_grad_()


@pytest.mark.parametrize("more", [{}, {"precision": "bf16"}, {"add_special_tokens": "stone"}], ids=str)
def test_base_weights_that_are_unfrozen_beside_lora_are_saved(tmp_path, usual, llama, more):
    from peft import PeftModel

    options = usual | {"lora_rank": 2} | more
    result = train.fit(unfreeze, **options)
    assert {result.model.get_parameter(name).dtype for name in UNFROZEN} == {torch.float32}
    assert_same_weights(resumed(unfreeze, options), result.folder)
    with pytest.raises(UserError, match="the set of trained parameters changed"):
        train.fit(**options)

    tiny.run("export", model=result.folder / "adapter", output_dir=tmp_path / "merged")
    assert_same_weights(tmp_path / "merged", result.folder)
    assert not weights_in(result.folder)["model.norm.weight"].equal(weights_in(llama)["model.norm.weight"])

    ids = torch.arange(20)[None]
    base = tiny.oracle(llama)
    base.resize_token_embeddings(result.model.config.vocab)
    adapted = PeftModel.from_pretrained(base, result.folder / "adapter")
    torch.testing.assert_close(adapted(ids).logits, tiny.oracle(result.folder)(ids).logits, atol=1e-4, rtol=0)


def add_a_probe(run):
    run.model.probe = nn.Linear(32, 3)
    run.model.probe.bias.data.fill_(2)

    def loss(batch, totals, options, head, hidden):
        squares = run.model.probe(hidden).square().sum(1)
        plain = losses.objective(batch, totals, options, head, hidden)["loss"]
        return {"loss": plain + (squares * batch.weights).sum() / totals.weight}

    run.loss = loss


def test_a_scripts_new_module_starts_as_it_was_made_on_any_ranks(tmp_path, usual):
    train.fit(add_a_probe, **usual | {"max_steps": 1, "lr": 0, "output_dir": tmp_path / "start"})
    start = weights_in(tmp_path / "start")
    assert start["probe.bias"].tolist() == [2, 2, 2] and start["probe.weight"].std() > 0.05

    options = usual | {"lora_rank": 2, "adam_epsilon": 1e-4}
    train.fit(add_a_probe, **options)
    tiny.train(**options | {"output_dir": tmp_path / "three"}, ranks=3, before=partial(customized, add_a_probe))
    assert_same_run(tmp_path / "three", tmp_path / "out", atol=1e-5)
    assert_same_weights(resumed(add_a_probe, options), tmp_path / "out")
    assert train.fit(add_a_probe, **options).model.probe.weight.equal(weights_in(tmp_path / "out")["probe.weight"])


def customized(change, commands=None):
    tiny.CUSTOMIZERS.append(change)
    if commands:
        run_each(commands)


def test_noise_in_a_loss_is_the_same_after_a_resume(usual):
    def add_noise(run):
        run.loss = lambda *given: losses.objective(*given[:-1], given[-1] + torch.randn_like(given[-1]))

    whole = train.fit(add_noise, **usual).folder
    assert_same_weights(resumed(add_noise, usual), whole)


def unfreeze_later(run):
    run.between_steps.append(lambda run: run.model.norm.requires_grad_(run.step > 0))


def tie(run):
    run.model.blocks[1].mlp_norm.weight = run.model.norm.weight


def hook_later(run):
    run.before_training.append(lambda run: run.model.norm.register_forward_hook(lambda *_: None))


def write_to_data(run):
    run.model.norm.weight.data[0] = 1


def mask_a_gradient(run):
    run.model.blocks[0].q.lora_B.register_hook(lambda gradient: gradient * 0)


def halve_the_norm(run):
    weights.assign(run.model.norm.weight, weights.whole(run.model.norm.weight) / 2)


def change_a_matrix(change, run):
    """A sum of the values' bits shows neither a power of two nor another order."""

    def start(run):
        weight = run.model.blocks[0].q.weight
        weights.assign(weight, change(weights.whole(weight)))

    run.before_training.append(start)


def write_too_early(run):
    nn.init.zeros_(run.model.norm.weight)


def add_without_values(run):
    run.model.probe = nn.Linear(2, 2, device="meta")


def optimize(make):
    return lambda run: setattr(run, "make_optimizer", lambda parameters, options: make(list(parameters.values())))


class Wrapper(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.others = [torch.optim.AdamW(parameters[:1])]


class Forgetful(torch.optim.SGD):
    def step(self):
        self.momenta = {"all": torch.zeros(3)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (unfreeze_later, "norm.weight requires a gradient, but no optimizer has it"),
        (tie, "norm.weight is a parameter that the model has under another name too"),
        (hook_later, "Add it in `customize`"),
        (write_to_data, "norm.weight was written to in `customize`"),
        (mask_a_gradient, "A hook on the gradient of blocks.0.q.lora_B would be lost"),
        (lambda run: run.before_training.append(halve_the_norm), "changed norm.weight, which is frozen under LoRA"),
        (lambda run: run.between_steps.append(halve_the_norm), "changed norm.weight, which is frozen under LoRA"),
        (partial(change_a_matrix, lambda weight: weight / 2), "changed blocks.0.q.weight"),
        (partial(change_a_matrix, lambda weight: weight.flip(0)), "changed blocks.0.q.weight"),
        (lambda run: setattr(run, "loss", lambda *given: given[-1].sum()), "A loss returns a dict of tensors"),
        (write_too_early, "norm.weight was written to in `customize`"),
        (add_without_values, "probe.weight is not in the model's files, and was made without values"),
        (optimize(lambda given: torch.optim.SGD(given[1:])), "lora_A requires a gradient, but no optimizer has it"),
        (optimize(lambda given: torch.optim.SGD([*given, nn.Parameter(torch.ones(1))])), "would not be saved"),
        (optimize(lambda given: [torch.optim.SGD(given), torch.optim.SGD(given[:1])]), "in two optimizers"),
        (optimize(Wrapper), "Cannot save the optimizer's 'others'.*as a list"),
        (optimize(Forgetful), "Cannot save the optimizer's 'momenta'"),
        (lambda run: setattr(run, "loss", lambda batch, *_: batch.states), "needs the option --output_hidden_states"),
    ],
)
def test_a_change_that_cannot_work_stops_the_run_in_its_first_steps(usual, change, message):
    with pytest.raises(UserError, match=message):
        train.fit(change, **usual, lora_rank=2)
    assert not list(usual["output_dir"].glob("**/*.safetensors"))


def test_a_parameter_that_the_loss_does_not_use_is_named(usual, capsys):
    train.fit(lambda run: setattr(run.model, "probe", nn.Linear(2, 2)), **usual)
    assert "The loss does not depend on probe.weight" in capsys.readouterr().err


def test_a_mean_and_a_parameter_outside_the_model_are_named(usual, capsys):
    probe = nn.Linear(32, 5, bias=False)
    train.fit(lambda run: setattr(run, "loss", lambda *given: {"loss": probe(given[-1]).mean()}), **usual)
    warnings = capsys.readouterr().err
    assert warnings.count("does not read `totals`") == warnings.count("shape (5, 32) that is not a part") == 1
    train.fit(add_a_probe, **usual, overwrite_output_dir=True)
    assert "warning" not in capsys.readouterr().err


def test_a_misspelt_seam_is_an_error(usual):
    with pytest.raises(AttributeError, match="loss_fn"):
        train.fit(lambda run: setattr(run, "loss_fn", None), **usual)


def edit_then_freeze(run):
    def start(run):
        if run.step == 0:
            halve_the_norm(run)
            run.model.norm.requires_grad_(False)

    def count(run):
        run.progress.own["calls"] = run.progress.own.get("calls", 0) + 1
        if run.step == 1:
            run.model.blocks[0].requires_grad_(False)

    run.model.norm.requires_grad_()
    run.before_training.append(start)
    run.between_steps.append(count)
    run.evaluators.append(lambda run: {"eval_calls": torch.tensor(run.progress.own.get("calls", 0))})


@pytest.mark.parametrize("ranks", [0, 2])
def test_edited_weights_frozen_ones_and_a_scripts_own_state_survive_a_resume(tmp_path, usual, llama, ranks):
    options = usual | {"lora_rank": 2, "val_size": 2}
    commands = [(options, 2), (options, None), (options | {"output_dir": tmp_path / "whole"}, None)]
    tiny.train(ranks=ranks, before=partial(customized, edit_then_freeze, commands))
    assert_same_run(tmp_path / "out", tmp_path / "whole")
    assert logged(tmp_path / "out", "eval_calls") == [0, 1, 2, 3, 4]
    saved = weights_in(tmp_path / "out" / "adapter")["base_model.model.model.norm.weight"]
    assert saved.equal(weights_in(llama)["model.norm.weight"] / 2)


def test_a_scripts_state_reaches_a_later_evaluation_and_a_branch_names_what_stays_frozen(tmp_path, usual, capsys):
    folder = train.fit(edit_then_freeze, **usual).folder
    train.fit(edit_then_freeze, **usual, eval_data=[{"text": "some other words"}])
    assert logged(folder, "eval_calls") == [5]
    assert "had frozen" not in capsys.readouterr().err

    branch = {"output_dir": tmp_path / "branch", "resume_from_checkpoint": folder / "checkpoint-2"}
    train.fit(edit_then_freeze, **usual | branch)
    assert "had frozen 10 parameters, such as blocks.0." in capsys.readouterr().err
    assert_same_weights(tmp_path / "branch", folder)


def test_a_resume_that_would_set_the_weights_again_is_refused(usual):
    def customize(run):
        run.before_training.append(halve_the_norm)

    train.fit(customize, **usual)
    with pytest.raises(UserError, match="changed norm.weight as the run resumed"):
        resumed(customize, usual)


def test_weights_that_a_script_changes_at_the_end_are_exported_and_never_taken_from_a_checkpoint(usual):
    def customize(run):
        run.between_steps.append(lambda run: run.is_over and halve_the_norm(run))

    folder = train.fit(customize, **usual).folder
    wanted = weights_in(folder / "checkpoint-4")["model.norm.weight"] / 2
    assert weights_in(folder)["model.norm.weight"].equal(wanted)
    (folder / "model.safetensors").unlink()
    assert weights_in(train.fit(customize, **usual).folder)["model.norm.weight"].equal(wanted)


def count_targets(run):
    def loss(batch, *more):
        run.model.seen += len(batch.targets)
        return losses.objective(batch, *more)

    run.model.register_buffer("seen", torch.zeros(1))
    run.loss = loss


def test_a_buffer_that_differs_between_ranks_is_refused(usual):
    output = tiny.train(**usual, ranks=2, before=partial(customized, count_targets), status=2).output
    assert "The ranks' copies of seen differ" in output


# Any optimizer


class Counting(torch.optim.Optimizer):
    """It keeps numbers in an attribute and in its groups, as published optimizers do."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "scale": 1.0})
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for group in self.param_groups:
            group["scale"] *= 1.1
            for parameter in group["params"]:
                parameter -= group["lr"] * group["scale"] / self.count * parameter.grad


def two_optimizers(parameters, lr):
    matrices = [one for one in parameters if one.ndim == 2]
    others = [one for one in parameters if one.ndim != 2]
    return [torch.optim.Adafactor(matrices, lr), torch.optim.Adagrad(others, lr / 2, eps=1e-4)]


NAMES = "Adadelta Adafactor Adagrad Adam Adamax ASGD NAdam RAdam RMSprop Rprop"
MAKERS = {name: getattr(torch.optim, name) for name in NAMES.split()}
MAKERS |= {"SGD": partial(torch.optim.SGD, momentum=0.9), "counting": Counting, "two": two_optimizers}
MAKERS["Muon"] = lambda given, lr: [
    torch.optim.Muon([one for one in given if one.ndim == 2], lr),
    torch.optim.AdamW([one for one in given if one.ndim != 2], lr),
]


def use_optimizer(name, run):
    run.make_optimizer = lambda parameters, options: MAKERS[name](list(parameters.values()), lr=options.learning_rate)


@pytest.mark.parametrize("name", MAKERS)
def test_any_optimizer_resumes_exactly(usual, name):
    whole = train.fit(partial(use_optimizer, name), **usual).folder
    assert_same_weights(resumed(partial(use_optimizer, name), usual), whole)


@pytest.mark.parametrize(
    "name", ["two", *(pytest.param(name, marks=pytest.mark.slow) for name in ("counting", "Rprop"))]
)
def test_state_of_any_shape_resumes_on_other_ranks(tmp_path, usual, name):
    whole = train.fit(partial(use_optimizer, name), **usual | {"output_dir": tmp_path / "whole"}).folder
    for ranks, stop in [(2, 1), (3, 2), (0, 3), (2, None)]:
        tiny.train(ranks=ranks, before=partial(customized, partial(use_optimizer, name), [(usual, stop)]))
    assert_same_run(tmp_path / "out", whole, atol=1e-5)


def test_a_branch_refuses_the_state_of_another_optimizer(tmp_path, usual):
    train.fit(**usual)
    branch = usual | {"resume_from_checkpoint": tmp_path / "out" / "checkpoint-2", "output_dir": tmp_path / "branch"}
    with pytest.raises(UserError, match="has the state of AdamW, not of Adafactor and Adagrad"):
        train.fit(partial(use_optimizer, "two"), **branch)


def test_a_branch_may_freeze_more_but_not_drop_what_a_script_unfroze(tmp_path, usual):
    branch = usual | {"resume_from_checkpoint": tmp_path / "out" / "checkpoint-2", "output_dir": tmp_path / "branch"}
    train.fit(**usual)
    train.fit(lambda run: run.model.norm.requires_grad_(False), **branch)
    before, after = (weights_in(folder) for folder in (branch["resume_from_checkpoint"], branch["output_dir"]))
    assert [name for name in before if before[name].equal(after[name])] == ["model.norm.weight"]

    train.fit(unfreeze, **usual, lora_rank=2, overwrite_output_dir=True)
    with pytest.raises(UserError, match="A script chose which parameters"):
        train.fit(**branch, lora_rank=2, overwrite_output_dir=True)


def test_in_fp16_two_optimizers_skip_a_step_together(usual, llama):
    def overflow_in_one(run):
        use_optimizer("two", run)
        run.before_training.append(lambda run: run.model.norm.weight.register_hook(lambda grad: grad * torch.inf))

    result = train.fit(overflow_in_one, **usual | {"precision": "fp16", "max_steps": 1})
    assert logged(result.folder, "skipped_steps") == [1]
    assert_same_weights(result.folder, llama)


# Hidden states


def whole_states(llama, text):
    from transformers import AutoTokenizer

    ids = torch.tensor([[*AutoTokenizer.from_pretrained(llama).encode(text), tiny.EOS]])
    return tiny.oracle(llama)(ids, output_hidden_states=True).hidden_states


def test_a_hook_sees_every_token_of_every_sequence_in_the_last_block(usual, llama):
    rows = tiny.make_rows(3)[1:]  # they share their start
    seen = []
    train.fit(
        lambda run: run.model.norm.register_forward_hook(lambda module, given, output: seen.append(output.detach())),
        **usual | {"data": rows, "max_steps": 1},
    )
    wanted = [whole_states(llama, row["prompt"] + row["completion"])[-1][0] for row in rows]
    assert any(torch.allclose(seen[0], torch.cat(order), atol=1e-4) for order in (wanted, wanted[::-1]))


def test_the_last_state_of_each_reply_is_that_of_its_end_token(usual, llama):
    [pair] = tiny.make_rows(2, pairs=True)[1:]
    seen = []

    def watch(run):
        def loss(batch, *more):
            seen.append((batch.states[1][batch.states.ends].detach(), len(batch.tokens), len(batch.states.places)))
            return losses.objective(batch, *more)

        run.options = replace(run.options, output_hidden_states=True)
        run.loss = loss

    train.fit(watch, **usual | {"data": [pair], "max_steps": 1})
    [(last, computed, given)] = seen
    wanted = [whole_states(llama, pair["prompt"] + pair[key])[1][0, -1] for key in ("chosen", "rejected")]
    torch.testing.assert_close(last[0], torch.stack(wanted), atol=1e-4, rtol=0)
    assert given - computed > len(pair["prompt"]), "the prompt is still computed once"


def test_feeding_the_last_token_changes_no_loss_and_stays_within_the_positions(tmp_path, usual):
    gpt2 = tiny.make_model(tmp_path / "gpt2", "gpt2", max_position_embeddings=16)
    options = usual | {"model": gpt2, "data": [{"text": " ".join(tiny.WORDS)}], "adam_epsilon": 1e-4}
    train.fit(**options)
    train.fit(**options | {"output_dir": tmp_path / "all"}, output_hidden_states=True)
    assert logged(tmp_path / "all") == pytest.approx(logged(tmp_path / "out"), abs=1e-5)


# One place where a linear layer is computed


def halved_output(self, x, forward=model.Linear.forward):
    return forward(self, x) / 2


def halved_weight(self, x):
    return torch.nn.functional.linear(x, self.weight / 2, self.bias)


@pytest.mark.parametrize("edit", ["in the file", "by a script", "a hook"])
@pytest.mark.parametrize("more", [{}, {"lora_rank": 2}, {"lora_rank": 2, "load_in_4bit": True}], ids=str)
def test_an_edited_linear_layer_is_trained_and_sampled(tmp_path, usual, llama, monkeypatch, edit, more):
    """The reference is the plain code, on a model whose matrices are halved. That is exact in 4 bits too."""
    halved = tiny.oracle(llama)
    for name, parameter in halved.named_parameters():
        if name.endswith("proj.weight"):
            parameter.data /= 2
    halved.save_pretrained(shutil.copytree(llama, tmp_path / "halved"))
    options = usual | more | {"max_steps": 1, "lr": 0, "prompt": "red green", "prompt_tokens": 20}

    def outcome(customize=None, **changes):
        folder = train.fit(customize, **options | changes).folder
        return logged(folder), [json.dumps(line) for line in tiny.read_lines(folder / "samples.jsonl")]

    def add_hooks(run):
        for module in run.model.modules():
            if isinstance(module, model.Linear):
                module.register_forward_hook(lambda module, given, output: output / 2)

    loss, samples = outcome(model=tmp_path / "halved", output_dir=tmp_path / "reference")
    assert outcome(output_dir=tmp_path / "unedited")[1] != samples
    changes = {"in the file": None, "a hook": add_hooks}
    changes["by a script"] = lambda run: monkeypatch.setattr(model.Linear, "forward", halved_output)
    if edit == "in the file":
        monkeypatch.setattr(model.Linear, "forward", halved_weight)
    assert outcome(changes[edit]) == (pytest.approx(loss, abs=1e-5), samples)


def test_an_edit_that_is_switched_on_later_holds_under_lora(tmp_path, usual, monkeypatch):
    plain = logged(train.fit(**usual | {"output_dir": tmp_path / "plain"}, lora_rank=2).folder)
    is_on = []

    def forward(self, x):
        return torch.nn.functional.linear(x, self.weight / 2 if any(is_on) else self.weight, self.bias)

    monkeypatch.setattr(model.Linear, "forward", forward)
    train.fit(lambda run: run.between_steps.append(lambda run: is_on.append(run.step > 0)), **usual, lora_rank=2)
    first, second, *_ = logged(tmp_path / "out")
    assert first == pytest.approx(plain[0]) and abs(second - plain[1]) > 0.01


def test_in_bf16_loras_update_is_added_before_the_output_is_rounded(llama):
    layer = tiny.loaded(llama, lora_rank=2, precision="bf16")[0].blocks[0].q
    x = torch.randn(500, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    with torch.no_grad():
        layer.lora_B.fill_(1e-4)
        update = 2 * x.float() @ layer.lora_A.T @ layer.lora_B.T
        wanted = (x.float() @ layer.weight.float().T + update).bfloat16()
        with torch.autocast("cpu", torch.bfloat16):
            got = layer(x)
            rounded_twice = torch.nn.functional.linear(x, layer.weight) + update.bfloat16()
    assert (got != wanted).sum() < (rounded_twice != wanted).sum() / 10


@pytest.mark.parametrize(("family", "precision"), [("gptj", "fp32"), ("gpt2", "bf16")])
def test_only_layers_that_are_plain_matmuls_get_faster_ones(tmp_path, monkeypatch, family, precision):
    from extras.sampling import fast_steps, sampling_copy

    tiny.make_model(tmp_path, family)
    monkeypatch.setattr(fast_steps, "can_pack", lambda *_: True)
    monkeypatch.setattr(fast_steps.PackedMatrix, "__init__", lambda *_: None)  # not every CPU can pack bf16

    def packed():
        adapted = {"gptj": "fc_in", "gpt2": "c_fc"}[family]
        decoder = tiny.loaded(tmp_path, lora_rank=2, target_modules=adapted, precision=precision)[0]
        sampling_copy.pack(decoder, torch.device("cpu"))
        block = decoder.blocks[0]
        are_packed = [not hasattr(layer, "weight") for layer in (block.up, block.down)]
        return [*are_packed, "project" in vars(decoder.head or decoder.embed), block.up.is_plain]

    assert packed() == 4 * [True]
    monkeypatch.setattr(
        model.Linear, "forward", lambda self, x: torch.nn.functional.linear(x.clamp(max=9), self.weight)
    )
    monkeypatch.setattr(model.Table, "project", lambda self, hidden, weight=None: hidden @ self.weight.T * 2)
    assert packed() == 4 * [False]
