"""A program written against the names of the first release."""

import subprocess
import sys
from dataclasses import replace
from importlib import import_module

import pytest
import torch

import legacy
import losses
import tiny

TOOL = tiny.ROOT.parent / "shared" / "tools" / "released_names.py"


def test_each_module_finds_its_old_names_and_no_others():
    for released, value in legacy.NAMES.items():
        module, _, name = released.rpartition(".")
        assert getattr(import_module(module), name) is value, released
        assert not hasattr(import_module(module), "no_such_name")


@pytest.mark.slow
@pytest.mark.skipif(not TOOL.exists() or not (tiny.ROOT / ".git").exists(), reason="it needs git's history and a tool")
def test_every_released_name_still_binds():
    done = subprocess.run([sys.executable, TOOL, "23766de"], cwd=tiny.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_loop_of_ones_own_on_the_old_names_equals_the_script(tmp_path, llama, rows):
    import data
    import model_utils
    import train
    from support import corpus, hub, model_files
    from support.options import parse

    recipe = {"model": llama, "data": rows, "max_steps": 1, "lr": 1e-3, "lora_rank": 2, "max_grad_norm": 0}
    device, options = model_utils.choose_hardware(parse(tiny.flags(recipe | {"device": "cpu", "precision": "fp32"})))
    origin = hub.locate(options, weights=True)
    options, tok, dataset, held_out, plan = data.prepare(hub.options_for(options, origin), origin)
    blueprint = model_files.make_blueprint(origin, tok, options, corpus.markers(dataset.sources, tok, options))
    model = model_utils.build(blueprint, options, device)
    assert model_utils.with_working_kernels(options, model, device) == replace(options, attention="portable")
    assert "fp32, portable attention" in list(model_utils.summary(model, blueprint, options))[-1]
    model_utils.distribute(model, options, device)
    model_utils.load(model, blueprint, options.seed)
    start = model.blocks[0].q.lora_A
    assert torch.equal(model_utils.initial_rows(blueprint, "blocks.0.q.lora_A", start.shape, 42, 1, 2), start[1:])

    run = train.Run(options, device, blueprint, model, dataset, held_out, plan, [])
    optimizer = train.make_optimizer([one for one in model.parameters() if one.requires_grad], options)
    [(batches, totals)] = run.feed(dataset, [plan.numbers(0)])
    figures = train.accumulate(run, batches, totals, torch.amp.GradScaler(enabled=False), 0)
    optimizer.step()
    (tmp_path / "own").mkdir()
    model_utils.export(model, blueprint, options, tmp_path / "own")

    tiny.train(output_dir=tmp_path / "script", **recipe)
    assert [train.sum_over_ranks(figures, device)["loss"]] == tiny.logged(tmp_path / "script")
    torch.testing.assert_close(tiny.weights_in(tmp_path / "own"), tiny.weights_in(tmp_path / "script"))


def register_a_copy_of_dpo():
    losses.PREFERENCES["mine"] = losses.dpo


def test_a_loss_put_in_the_old_table_is_an_objective_with_a_reference(tmp_path, llama, pairs):
    recipe = {"model": llama, "data": pairs, "batch_size": 4, "lr": 1e-3, "logging_steps": 1}
    for name in ("mine", "dpo"):
        tiny.train(output_dir=tmp_path / name, objective=name, before=register_a_copy_of_dpo, **recipe)
    assert tiny.logged(tmp_path / "mine") == tiny.logged(tmp_path / "dpo")


def test_a_decoding_loop_of_ones_own_on_the_old_cache(llama):
    import numpy as np

    import generate
    import masks

    model, ids, cache = tiny.loaded(llama)[0], [5, 6, 7, 8], generate.Cache(1, 9)
    first = masks.portable(masks.lay_out([np.array(ids[:3])]), torch.device("cpu"))
    with torch.no_grad():
        for position, own in ((torch.arange(3), first), (torch.tensor([3]), None)):
            attend = cache.attend(position * 0, position, own)
            logits = model(torch.tensor(ids)[position], position, position[:1] * 0, attend, lambda head, x: head(x))
        torch.testing.assert_close(logits[0], tiny.logits_of(model, [ids])[0][-1])
