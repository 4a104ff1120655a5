"""The sampler's slots, its noise and its copy of the model, against transformers and against one reply at a time."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import tiny
from agent_functions import talk
from extras.sampling import fast_steps, next_token, sampler, sampling_copy
from extras.sampling.next_token import Rule
from extras.sampling.sampler import Pace, Request
from model_cases import CASES
from support import budget, hardware

CPU = torch.device("cpu")
STOPS = tuple(range(240, 257))  # a random model meets one of these after a dozen tokens or so
RANDOM = Rule(STOPS, tiny.VOCAB, temperature=1.0)
PACES = {
    "one slot": Pace(1, 1, 4, False),
    "a few slots": Pace(5, 1, 4, False),
    "as on a GPU": Pace(20, 4, 16, True),
}


def some_requests(prompts=7, samples=4, seed=0):
    rng, start = random.Random(seed), list(range(50, 62))
    found = [start * (n % 2) + rng.choices(range(200), k=rng.randint(1, 30)) for n in range(prompts)]
    return [Request(ids, next_token.noise_key(n, *ids), rng.randint(1, 25)) for ids in found for n in range(samples)]


def replies(model, requests, rule=RANDOM, **settings):
    return sampler.finished(sampler.sample(model, requests, rule, **settings))


def without_a_cache(model, request, rule):
    """transformers' logits for the whole sequence so far, at every token."""
    ids, entropy = list(request.prompt), 0
    while len(ids) < len(request.prompt) + request.limit and not (len(ids) > len(request.prompt) and ids[-1] in STOPS):
        tokens = torch.tensor([ids])
        logits = model(tokens).logits[:, -1].detach()
        place, noise = torch.tensor([len(ids) - 1]), torch.tensor([request.noise])
        ids += next_token.choose(logits, tokens, place, noise, rule).tokens.tolist()
        entropy += torch.distributions.Categorical(logits=logits / rule.temperature).entropy().item()
    return ids[len(request.prompt) :], entropy


@pytest.mark.parametrize("case", ["llama", "gpt2", "window", "soft caps"])
def test_any_pace_gives_the_replies_of_a_model_without_a_cache(tmp_path, case):
    tiny.make_model(tmp_path, CASES[case][0], **CASES[case][1])
    rule = RANDOM._replace(temperature=0.8, repetition_penalty=1.3, top_k=100)
    model, theirs, requests = tiny.loaded(tmp_path)[0], tiny.oracle(tmp_path), some_requests()
    wanted, entropies = zip(*[without_a_cache(theirs, request, rule) for request in requests])
    assert {ids[-1] in STOPS for ids in wanted} == {True, False}
    for pace in PACES.values():
        got = replies(model, requests, rule, pace=pace)
        assert [reply.ids for reply in got] == list(wanted), pace
        assert [reply.stopped for reply in got] == [ids[-1] in STOPS for ids in wanted]
        assert [reply.entropy for reply in got] == pytest.approx(entropies, rel=1e-4)


@pytest.mark.parametrize("case", ["llama", "gpt2", "window", "soft caps"])
def test_replies_past_a_long_shared_prefix_are_those_of_a_model_without_a_cache(tmp_path, case, monkeypatch):
    tiny.make_model(tmp_path, CASES[case][0], **CASES[case][1])
    model, theirs, counts = tiny.loaded(tmp_path)[0], tiny.oracle(tmp_path), []
    requests = [one._replace(prompt=list(range(150)) + one.prompt) for one in some_requests(prompts=3)]

    def noted(*arguments, attend=fast_steps.attend_past_a_shared_prefix):
        counts.append(arguments[-2])
        return attend(*arguments)

    monkeypatch.setattr(fast_steps, "attend_past_a_shared_prefix", noted)
    wanted, entropies = zip(*[without_a_cache(theirs, request, RANDOM) for request in requests])
    got = replies(model, requests)
    assert [reply.ids for reply in got] == list(wanted) and (150 in counts or case in ("window", "soft caps"))
    assert [reply.entropy for reply in got] == pytest.approx(entropies, rel=1e-4)


def test_a_prompt_is_run_once_and_a_finished_reply_costs_nothing(llama):
    model, requests, passes = tiny.loaded(llama)[0], some_requests(prompts=9), []
    model.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[1]))
    got = replies(model, requests, pace=Pace(8, 1, 4, False))
    of_prompts = [position for position in passes if position.min() == 0]
    of_replies = [position for position in passes if position.min() > 0]
    assert sum(map(len, of_prompts)) <= sum(len(request.prompt) for request in requests[::4])
    assert sum(map(len, of_replies)) == sum(len(reply.ids) - 1 for reply in got)
    # New replies come in while old ones go on.
    assert any(len(later) > len(earlier) for earlier, later in zip(of_replies, of_replies[1:])) and len(of_prompts) > 3


def test_the_slots_fit_in_free_memory(llama, monkeypatch):
    model, requests, counts = tiny.loaded(llama)[0], some_requests(), []
    wanted = replies(model, requests)
    model.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[2])))
    # A slot has some 60 positions of 256 bytes, and 8 KB of logits.
    for free, most in ((150_000, 4), (1, 1)):
        counts.clear()
        monkeypatch.setattr(budget, "free_bytes", lambda device, free=free: free)
        assert [reply.ids for reply in replies(model, requests)] == [reply.ids for reply in wanted]
        assert max(counts) == most


def test_the_host_looks_only_now_and_then(llama):
    model, requests = tiny.loaded(llama)[0], [Request([1, 2, 3], 0, 33)]
    looks = sampler.sample(model, requests, RANDOM._replace(stops=()), pace=sampler.ON_A_GPU)
    assert [len(reply.ids) for [reply] in looks] == [1, 17, 33]


@pytest.mark.parametrize(
    "case", ["llama", *(pytest.param(case, marks=pytest.mark.slow) for case in ("two ropes", "soft caps", "gpt2"))]
)
def test_a_decoding_step_is_one_graph_for_all_shapes(tmp_path, monkeypatch, capsys, case):
    """A wait for the host would break the graph."""
    tiny.make_model(tmp_path, CASES[case][0], **CASES[case][1])
    *_, options = trained = tiny.loaded(tmp_path, lora_rank=2)
    graphs, shapes = [], set()

    def back_end(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=back_end))
    monkeypatch.setattr(fast_steps, "can_pack", lambda *_: False)
    step = hardware.compiled(sampler.decode)

    def counted(model, slots, *more):
        shapes.add(slots.tokens.shape)
        step(model, slots, *more)

    monkeypatch.setattr(sampler, "_compiled_decode", lambda: counted)
    rule = RANDOM._replace(top_p=0.9, repetition_penalty=1.2)
    for seed in range(2):  # as in training, each round has a new copy and new slots
        model, requests = sampling_copy.of(trained[0], trained[0], options, CPU), some_requests(7 + seed, seed=seed)
        got = replies(model, requests, rule, compile=True, pace=Pace(16 + 16 * seed, 4, 16, True))
        assert [reply.ids for reply in got] == [reply.ids for reply in replies(model, requests, rule)]
    assert len(graphs) == 1 and "cannot be compiled" not in capsys.readouterr().err
    assert {count for count, _ in shapes} <= {8, 16, 32} and 3 < len(shapes) < 12


@pytest.mark.slow
def test_the_compilers_own_kernels_give_the_same_replies(llama, capsys):
    model, requests = tiny.loaded(llama)[0].requires_grad_(False), some_requests()
    torch.compiler.reset()
    got = replies(model, requests, compile=True, pace=PACES["as on a GPU"])
    assert [reply.ids for reply in got] == [reply.ids for reply in replies(model, requests)]
    assert "cannot be compiled" not in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("more", [{}, {"lora_rank": 2, "add_special_tokens": "<new>"}], ids=["full", "lora"])
@pytest.mark.parametrize("case", ["llama", "gpt2", "gptj"])
def test_the_copy_has_the_models_logits(tmp_path, case, more, precision):
    tiny.make_model(tmp_path, CASES[case][0], **CASES[case][1])
    model, _, options = tiny.loaded(tmp_path, precision=precision, **more)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    before = {name: value.clone() for name, value in model.state_dict().items()}
    copy = sampling_copy.of(model, model, options, CPU)
    with torch.no_grad(), hardware.autocast(model.dtype, CPU):
        [got], [wanted] = (tiny.logits_of(one, [list(range(40))]) for one in (copy, model))
    assert (got - wanted).float().norm() / wanted.float().norm() < {"fp32": 1e-5, "bf16": 0.02}[precision]
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def draws(logits, rule, noise, position):
    tokens = torch.zeros(len(noise), 1, dtype=torch.int64)
    return next_token.choose(logits.expand(len(noise), -1), tokens, position, noise, rule).tokens


@pytest.mark.parametrize("varying", ["noise", pytest.param("position", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("top_k", "top_p"),
    [
        (0, 1.0),
        pytest.param(300, 1.0, marks=pytest.mark.slow),
        pytest.param(0, 0.7, marks=pytest.mark.slow),
        (400, 0.8),
    ],
)
def test_tokens_come_with_transformers_probabilities(top_k, top_p, varying):
    logits, count = 0.5 * torch.randn(1, 700, generator=torch.Generator().manual_seed(0)), 40_000
    steady, rising = torch.full((count,), 7), torch.arange(count)
    noise, position = (rising, steady) if varying == "noise" else (steady, rising)
    chosen = draws(logits, Rule((), 700, 0.7, top_k, top_p), noise, position)
    for warp in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(top_k or 700), TopPLogitsWarper(top_p)):
        logits = warp(None, logits)
    expected, counts = count * logits.softmax(1)[0], chosen.bincount(minlength=700)
    assert not counts[expected == 0].any()

    # Pearson's statistic, within four of its standard deviations. And a draw says nothing of the next.
    cells = int((expected > 0).sum())
    assert abs(((counts - expected) ** 2 / expected)[expected > 0].sum() - cells) < 4 * (2 * cells) ** 0.5
    assert abs(np.corrcoef(chosen[1:], chosen[:-1])[0, 1]) < 4 / count**0.5


def test_rounding_seldom_changes_a_draw():
    logits, noise = 2 * torch.randn(1, 5000, generator=torch.Generator().manual_seed(0)), torch.arange(2000)
    exact, rounded = (draws(one, Rule((), 5000, 1.0), noise, noise * 0) for one in (logits, logits.bfloat16()))
    assert (exact != rounded).float().mean() < 0.02


def test_a_spare_row_of_the_head_is_never_chosen():
    logits, noise = torch.tensor([[0.0, 0.0, 50.0]]), torch.arange(50)
    assert set(draws(logits, Rule((), 2, 1.0), noise, noise).tolist()) == {0, 1}


def test_generate_writes_the_same_lines_on_any_ranks(tmp_path, llama):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": f"{n} é?", "answer": n} for n in range(4)])
    run = partial(
        tiny.run, "generate", model=llama, prompt_file=rows, temperature=1, prompt_samples=2, max_new_tokens=5
    )
    shown = run().output
    assert run(output_file=tmp_path / "one.jsonl").output == shown
    run(output_file=tmp_path / "five.jsonl", ranks=5)
    lines = tiny.read_lines(tmp_path / "one.jsonl")
    assert lines == tiny.read_lines(tmp_path / "five.jsonl") and len({line["sample"] for line in lines}) == 8
    assert [line["prompt"] for line in lines] == [f"{n} é?" for n in range(4) for _ in range(2)]
    assert list(lines[0]) == ["prompt", "sample", "stopped"]

    tiny.run("generate", model=llama, prompt="a", output_file=tmp_path / "one.jsonl")
    assert [line["prompt"] for line in tiny.read_lines(tmp_path / "one.jsonl")] == ["a"]
    before = rows.read_bytes()
    assert "would overwrite" in run(output_file=rows, status=2).output and rows.read_bytes() == before
    assert "folder that exists" in run(output_file=tmp_path / "no" / "x.jsonl", status=2).output


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss", "qwen3_5_text"])
def test_a_prompt_that_goes_on_from_a_cache_gets_the_reply_of_a_model_without_one(tmp_path, family, monkeypatch):
    tiny.make_model(tmp_path, family, max_position_embeddings=512)
    model, theirs, wanted = tiny.loaded(tmp_path)[0].eval(), tiny.oracle(tmp_path), {}
    for pace in [*PACES.values(), Pace(20, 1, 4, False), None]:
        if not pace:  # the slots become fewer as they grow longer
            monkeypatch.setattr(budget, "free_bytes", lambda device: 400_000)
        for reply in talk(model, pace):
            key = reply.request.noise
            if key not in wanted:
                wanted[key] = without_a_cache(theirs, reply.request, RANDOM)
            assert (reply.ids, reply.entropy) == (wanted[key][0], pytest.approx(wanted[key][1], rel=1e-4)), pace


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("pace", [sampler.ON_A_CPU, PACES["as on a GPU"]])
def test_what_is_in_an_owners_slot_is_not_computed_again(tmp_path, family, pace):
    model = tiny.loaded(tiny.make_model(tmp_path, family))[0].eval()
    prefilled = []
    model.register_forward_pre_hook(lambda _, inputs: prefilled.append(len(inputs[0]) if inputs[3].forest else 0))
    scheduler = sampler.Scheduler(model, RANDOM, pace=pace, expected=3)
    requests = [Request(list(range(30)), noise, 3 + 4 * noise, owner=noise + 1) for noise in range(3)]
    with torch.no_grad():
        for _ in range(3):
            got = list(map(scheduler.add, requests))
            while scheduler.has_work():
                scheduler.advance()
            requests = [one.request._replace(prompt=one.request.prompt + one.ids + [7] * 40) for one in got]
    assert list(filter(None, prefilled)) == [30, 3 * 41, 3 * 41]  # a reply's last token was never fed
