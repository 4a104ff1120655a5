"""The stand-in for CUDA must fail where a card would. So faults are planted, in torch's calls and in the product."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn

import cards
import masks
from cuda_stand_in import state

pytestmark = cards.needs_the_stand_in


def ones(*shape, device="cuda", **settings):
    return torch.ones(shape or 4, device=device, **settings)


def flash(dtype=torch.bfloat16, size=8, edges=torch.int32):
    x = ones(3, 2, size, dtype=dtype)
    ends = torch.tensor([0, 3], dtype=edges, device="cuda")
    return varlen_attn(x, x, x, ends, ends, 3, 3, window_size=(-1, 0))


def while_recording(function):
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        function()


FAULTS = {
    "a tensor left on the host": (lambda: ones() + ones(device="cpu"), "same device"),
    "a tensor on another card": (lambda: ones() @ ones(device="cuda:1"), "same device"),
    "the card's indices on the host": (lambda: ones(device="cpu")[ones().long()], "same device"),
    "numpy on the card": (lambda: ones().numpy(), "can't convert cuda"),
    "a matmul of integers": (lambda: ones(2, 2).long() @ ones(2, 2).long(), "not implemented"),
    "FlashAttention in fp32": (lambda: flash(dtype=torch.float32), "fp16 or bf16"),
    "FlashAttention on an odd head": (lambda: flash(size=12), "multiple of 8"),
    "FlashAttention with long edges": (lambda: flash(edges=torch.int64), "int32"),
    "a wait while recording": (lambda: while_recording(lambda: ones().sum().item()), "is capturing"),
    "more memory than the card has": (lambda: torch.empty(2**21, dtype=torch.uint8, device="cuda"), "out of memory"),
}


def errors_of_the_faults():
    state.card = replace(state.card, total_memory=2**20)
    flash()  # so each fault is all that is wrong
    errors = {}
    for name, (fault, _) in FAULTS.items():
        try:
            fault()
        except (RuntimeError, TypeError) as error:
            errors[name] = str(error)
    return errors


def test_each_planted_fault_raises():
    errors = cards.call(errors_of_the_faults)
    assert [name for name, (_, words) in FAULTS.items() if words not in errors.get(name, "")] == []


def test_a_t4_has_no_flash_attention():
    with pytest.raises(RuntimeError, match="Ampere"):
        cards.call(flash, torch.float16, card="T4")


def waits_of_each():
    x = ones()
    host = torch.ones(4)
    calls = [
        *(x.tolist, x.cpu, x.nonzero, host.cuda, lambda: bool(x[0]), lambda: x[x > 0], lambda: x[[0, 1]]),
        *(lambda: x * 2, lambda: x * torch.tensor(2.0), lambda: host.pin_memory().to("cuda", non_blocking=True)),
    ]
    found = []
    for call in calls:
        state.waits.clear()
        call()
        found.append(bool(state.waits))
    return found


def test_hidden_waits_are_seen_and_nothing_else_is():
    assert cards.call(waits_of_each) == [True] * 7 + [False] * 3


def replayed_with_a_python_number():
    total = torch.zeros(1, device="cuda")
    numbers = iter([1, 10, 100])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += next(numbers)
    recorded = total.item()
    graph.replay()
    graph.replay()
    return recorded, total.item()


def test_recording_runs_nothing_and_bakes_in_pythons_values():
    assert cards.call(replayed_with_a_python_number) == (0, 2)


def types_under_autocast():
    x = ones(8, 8)
    with torch.autocast("cuda", torch.bfloat16):
        return (x @ x).dtype, (x @ x).sum().dtype


def test_autocast_is_cudas_which_unlike_a_cpus_sums_in_fp32():
    assert cards.call(types_under_autocast) == (torch.bfloat16, torch.float32)


def leave_the_batch_on_the_host():
    masks.to_device = lambda array, device: torch.from_numpy(array.copy())


def send_every_batch_to_the_first_card():
    masks.to_device = lambda array, device: torch.from_numpy(array.copy()).to("cuda:0")


@pytest.mark.parametrize("fault", [leave_the_batch_on_the_host, send_every_batch_to_the_first_card])
def test_a_fault_in_the_product_ends_a_run(tmp_path, llama, rows, fault):
    train = partial(cards.train, model=llama, data=rows, output_dir=tmp_path, attention="portable", ranks=2)
    result = train(before=fault, status=None)
    assert 0 not in result.statuses and "to be on the same device" in result.output
