"""When a run compiles, what it does where the compiler fails, and what it counts of memory."""

import json
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import losses
import tiny
from support import budget, hardware

CPU = torch.device("cpu")


def on_a_core_of(flops):
    hardware.FLOPS_OF_A_CORE = flops
    hardware.compiler_works = lambda device: True
    torch.compile = lambda function, **settings: function


def compiled(folder):
    return json.loads((folder / "run.json").read_text())["options"]["compile"]


def test_a_run_compiles_if_it_is_long_and_a_resumed_one_decides_as_it_did(tmp_path, llama, rows):
    """A step of these rows is 6e7 FLOPs, so on this core ten minutes are five steps."""
    train = partial(tiny.train, model=llama, data=rows, batch_size=14, save_steps=2, before=partial(on_a_core_of, 1e6))
    short, long = train(output_dir=tmp_path / "short", max_steps=3), train(output_dir=tmp_path / "long", max_steps=12)
    assert not compiled(tmp_path / "short") and "compiled" not in short.output
    assert compiled(tmp_path / "long") and "--compile false starts sooner" in long.output

    for first, steps, speed in (("short/checkpoint-2", 3, 1), ("long/checkpoint-10", 12, 1e15)):
        elsewhere = {"before": partial(on_a_core_of, speed), "resume_from_checkpoint": tmp_path / first}
        train(output_dir=tmp_path / str(steps), max_steps=steps, **elsewhere)
        assert compiled(tmp_path / str(steps)) == (steps == 12)


@pytest.mark.parametrize(("tokens", "compiles"), [(3e6, False), (3e7, True)])
def test_on_a_gpu_a_two_minute_run_does_not_wait_for_the_compiler(tokens, compiles):
    assert hardware.repays_compiling(6 * 1.2e9 * tokens, torch.device("cuda")) == compiles


def test_a_function_that_cannot_be_compiled_runs_as_it_is(monkeypatch, capsys):
    def branchy(x):
        return x + 1 if x.sum() > 0 else x - 1

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    function = hardware.compiled(branchy)
    assert [function(torch.tensor([x, x])).tolist() for x in (1, -1)] == [[2, 2], [-2, -2]]
    assert capsys.readouterr().err.count("branchy cannot be compiled") == 1


def test_a_private_name_that_torch_drops_costs_only_its_gain(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **settings: function)
    monkeypatch.delattr(torch._dynamo, "maybe_mark_dynamic")
    monkeypatch.delattr(torch._C._dynamo.eval_frame, "_set_lru_cache")
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    assert hardware.compiled(torch.neg)(torch.ones(2)).tolist() == [-1, -1]
    assert hardware.best_precision(CPU) == "fp32"


def test_free_memory_counts_what_the_allocator_holds_and_does_not_use(monkeypatch):
    for name, value in (("mem_get_info", (100, 1000)), ("memory_reserved", 700), ("memory_allocated", 200)):
        monkeypatch.setattr(torch.cuda, name, lambda device, value=value: value)
    assert budget.free_bytes(torch.device("cuda")) == 600


def test_the_estimate_counts_each_branchs_copy_of_shared_keys(llama):
    model, _, options = tiny.loaded(llama, gradient_checkpointing=False)
    alone, shared = (budget.bytes_needed(model, options, CPU, 1000, False, copies).peak for copies in (1, 4))
    keys_and_values, layers = 2 * 16 * 4, 2 + 3  # bytes; with the temporaries of the layer in hand
    assert shared - alone == 1000 * 3 * keys_and_values * layers


def on_a_disk_with(free):
    shutil.disk_usage = lambda path: SimpleNamespace(free=free)


def test_a_run_starts_only_if_a_checkpoint_by_the_clock_has_room(tmp_path, llama, rows):
    twice_the_export = 2 * (llama / "model.safetensors").stat().st_size
    train = partial(tiny.train, model=llama, data=rows, before=partial(on_a_disk_with, twice_the_export))
    assert "--save_strategy no" in train(output_dir=tmp_path, status=2).output
    train(output_dir=tmp_path, save_strategy="no")


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, function, types, arguments=(), settings=None):
        result = function(*arguments, **settings or {})
        known = {x.data_ptr() for x in arguments if torch.is_tensor(x)}
        if torch.is_tensor(result) and result.data_ptr() not in known:
            self.shapes.append((tuple(result.shape), result.dtype))
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_heads_gradient_exists_once_and_in_fp32(monkeypatch, llama, dtype):
    monkeypatch.setattr(budget, "chunk_size", lambda *_: 7)
    monkeypatch.setattr(hardware, "ROWS_AT_A_TIME", 100)
    head, hidden, targets = tiny.loaded(llama)[0].embed, torch.randn(30, 32), torch.randint(tiny.VOCAB, (30,))

    def score(head, projected, part):
        return losses.cross_entropy(head, projected, targets[part])

    with Allocations() as made:
        _, (_, gradient) = losses.in_chunks(head, hidden.to(dtype), score, torch.ones(30))
    cast = [dtype] if dtype != torch.float32 else []  # of the head itself, once
    assert [kind for shape, kind in made.shapes if sorted(shape) == [32, tiny.VOCAB]] == [*cast, torch.float32]
    [wanted] = torch.autograd.grad(
        torch.nn.functional.cross_entropy(head(hidden), targets, reduction="sum"), head.weight
    )
    assert (gradient - wanted).norm() < (0.02 if cast else 1e-6) * wanted.norm()
