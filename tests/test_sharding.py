"""How far a model is sharded over GPUs, that one slow rank times no other out, and that a restarted job joins."""

import os
import subprocess
import sys
import threading
import time
from dataclasses import replace
from datetime import timedelta
from functools import partial
from importlib import import_module

import pytest
import torch

import cards
import model_utils
import reward_functions
import tiny
from cuda_stand_in import CARDS, state
from extras.weights.bnb_files import Scheme
from support import budget, ranks
from support.models import families, lora_choices, model_files
from support.options import Options

LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
GRPO = {"objective": "grpo", "reward": f"{reward_functions.__file__}:by_ids", "max_completion_length": 4}
WIDTHS = {"1B": (2048, 8192, 16), "5B": (3072, 12288, 32), "8B": (4096, 14336, 32), "70B": (8192, 28672, 80)}


def fitted(monkeypatch, size, card, count, free=None, **given):
    """For examples of 4,096 tokens, four to a rank."""
    sizes = dict(zip(("hidden_size", "intermediate_size", "num_hidden_layers"), WIDTHS[size]))
    config = families.describe(LLAMA | sizes, 4096)
    adapted = lora_choices.all_matrices(config) if "lora_rank" in given else []
    blueprint = model_files.Blueprint(None, None, config, {}, adapted, [], {}, 2.0)
    if given.get("load_in_4bit"):
        blueprint = replace(blueprint, four_bit=Scheme())
    options = Options(precision="bf16", batch_size=4 * count, **given)
    model = model_utils.build(blueprint, options, torch.device("meta"))

    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(min(count, 8)))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: count > 1)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: count)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: CARDS[card].name)
    monkeypatch.setattr(ranks, "gather", lambda value: [value])
    monkeypatch.setattr(budget, "free_bytes", lambda device: free or CARDS[card].total_memory)
    return budget.fit(model, options, torch.device("cuda"), budget.Demand(4096, examples=4 * count))


# A trained parameter takes 16 bytes, and a frozen one 2. So the four sizes take 22, 78, 120 and 1,050 GiB in full.
@pytest.mark.parametrize(
    ("size", "card", "count", "given", "shards", "checkpointing"),
    [
        ("1B", "H100", 8, {}, 1, False),
        ("1B", "H100", 16, {}, 1, False),
        ("5B", "H100", 8, {}, 2, False),
        ("8B", "A100", 8, {}, 4, False),
        ("8B", "H100", 8, {"lora_rank": 8}, 1, False),
        ("8B", "RTX4090", 8, {"lora_rank": 8}, 1, True),  # with no NVLink, recomputing is cheaper than gathering
        ("8B", "T4", 4, {"lora_rank": 8}, 2, True),
        ("70B", "H100", 32, {}, 32, True),
        ("1B", "H100", 8, {"shard_size": 8}, 8, False),
    ],
    ids=str,
)
def test_a_model_is_sharded_only_as_far_as_memory_needs(
    monkeypatch, capsys, size, card, count, given, shards, checkpointing
):
    options = fitted(monkeypatch, size, card, count, **given).options
    assert (options.shard_size, options.gradient_checkpointing) == (shards, checkpointing)
    assert f"Sharding: --shard_size {shards}," in capsys.readouterr().out


def test_a_4_bit_8b_model_is_let_onto_an_8_gb_card_and_not_onto_a_smaller_one(monkeypatch):
    fit = partial(fitted, monkeypatch, "8B", "RTX4090", 1, lora_rank=8, load_in_4bit=True)
    assert fit(free=7578 * budget.MIB).options.gradient_checkpointing
    with pytest.raises(budget.UserError, match="does not fit in memory"):
        fit(free=7400 * budget.MIB)


def count_the_gathers(memory):
    state.card = replace(state.card, total_memory=memory)
    state.watchers.append(lambda name, *_: name == "_allgather_base_" and ranks.rank() == 0 and print("gathered"))
    tiny.WATCHERS.append(lambda run, number: print(f"begins {number}"))


@cards.needs_the_stand_in
def test_on_a_small_card_the_chosen_shards_fit_are_gathered_once_a_step_and_train_as_a_cpu_does(tmp_path, rows):
    """The weights, gradients and moments take 68 MB, and the stand-in refuses more memory than its card has."""
    model = tiny.make_model(tmp_path / "model", hidden_size=256, intermediate_size=512, num_hidden_layers=7)
    recipe = {"model": model, "data": rows, "batch_size": 7, "max_steps": 2, "logging_steps": 1, "lr": 1e-4}
    tiny.train(output_dir=tmp_path / "cpu", **recipe)
    small = partial(count_the_gathers, 72 * 10**6)
    output = cards.train(before=small, ranks=2, micro_batch_tokens=90, output_dir=tmp_path / "cuda", **recipe).output
    assert "--shard_size 2, so 2 ranks share each copy of the model, and gather it once a step" in output
    assert output.count("gathered") == (1 + 2) * (7 + 1)  # the longest example and two steps; the blocks and the root
    assert tiny.logged(tmp_path / "cuda") == pytest.approx(tiny.logged(tmp_path / "cpu"), rel=0.01)


def be_slow_once(place):
    """On the first rank, for longer than the time-out of the group that stands for NCCL's."""
    module, name = place.split(":")
    owner = import_module(module)
    function = getattr(owner, name)

    def slowly(*arguments, **settings):
        setattr(owner, name, function)
        print("being slow")
        time.sleep(6)
        return function(*arguments, **settings)

    def begin(run, number):
        torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=4))
        if number == 1 and ranks.rank() == 0:
            setattr(owner, name, slowly)

    tiny.WATCHERS.append(begin)


@pytest.mark.parametrize(
    ("place", "more"),
    [
        ("support.runs.manifest:discard", {"save_steps": 1, "save_total_limit": 1}),  # then a step
        pytest.param(
            "support.log:say", {"logging_steps": 1, "val_size": 2, "eval_steps": 1}, marks=pytest.mark.slow
        ),  # then an evaluation
        pytest.param("support.runs.saving:_merged", {"lora_rank": 2}, marks=pytest.mark.slow),
        pytest.param("extras.methods.rewards:score", GRPO, marks=pytest.mark.slow),
    ],
    ids=["deleting a checkpoint", "logging", "merging the export", "a reward"],
)
def test_slow_work_on_one_rank_times_no_other_out(tmp_path, llama, rows, place, more):
    recipe = {"model": llama, "data": rows, "batch_size": 4, "max_steps": 3, "output_dir": tmp_path, **more}
    assert "being slow" in tiny.train(ranks=2, before=partial(be_slow_once, place), **recipe).output
    assert tiny.weights_in(tmp_path)


def test_ranks_join_through_a_store_that_earlier_attempts_have_used(tmp_path, monkeypatch, llama, rows):
    """torchrun's agent keeps the store, and each node counts only the restarts that its own workers caused."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    monkeypatch.setattr(tiny, "free_port", lambda: store.port)
    for dies_joining in (False, True, False):
        before = partial(restarted, dies_joining)
        tiny.run("data", model=llama, data=rows, ranks=2, before=before, status=9 if dies_joining else 0)


def restarted(dies_joining):
    os.environ["TORCHELASTIC_RESTART_COUNT"] = os.environ["RANK"]
    ranks.TIME_OUT = timedelta(seconds=30)
    if dies_joining:  # the first rank never comes, and the second dies as it waits
        threading.Timer(0.5, os._exit, [9]).start()
        if os.environ["RANK"] == "0":
            time.sleep(30)


def fail_once_on_the_second_node(marker):
    """The source of a script for torchrun. The first node's worker is still healthy when the job restarts."""
    return f"""
import os, pathlib, time
from support import ranks

def main():
    ranks.meet()
    marker = pathlib.Path({str(marker)!r})
    if not ranks.on_first(marker.exists):
        marker.touch()
        os._exit(1) if ranks.rank() == 1 else time.sleep(300)
    print("restarts:", sorted(ranks.gather(os.environ["TORCHELASTIC_RESTART_COUNT"])), flush=True)

ranks.launch(main)
"""


@pytest.mark.slow
def test_two_nodes_join_again_when_torchrun_restarts_them(tmp_path):
    (tmp_path / "job.py").write_text(fail_once_on_the_second_node(tmp_path / "failed"))
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max_restarts=1", "--rdzv_backend=c10d"]
    command += [f"--rdzv_endpoint=127.0.0.1:{tiny.free_port()}", "--local_addr=127.0.0.1", tmp_path / "job.py"]
    environment = os.environ | {"PYTHONPATH": str(tiny.ROOT)}
    agents = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    try:
        for agent in agents:
            assert "restarts: ['0', '1']" in agent.communicate(timeout=120)[0]
    finally:
        for agent in agents:
            agent.terminate()  # torchrun ends its workers
            agent.wait()
