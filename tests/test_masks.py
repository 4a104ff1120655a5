"""The forest and the back ends against a dense mask, and the chunked head against whole logits."""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import losses
import masks
import tiny
import train
from comparing import dense
from extras import flex
from support import budget
from support.models import families
from support.models.families import Layer

CPU = torch.device("cpu")


def sequence_lists(longest):
    """Runs of few distinct tokens, so that sequences often start alike, repeat, or contain one another."""
    runs = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 3, 9, longest])), min_size=1, max_size=4)
    return st.lists(runs.map(lambda runs: np.repeat(*zip(*runs))), min_size=1, max_size=6)


def test_the_layout_of_a_small_forest(monkeypatch):
    monkeypatch.setattr(masks, "MIN_SHARED", 1)
    forest = masks.lay_out([np.array(ids) for ids in ([1, 2, 3], [1, 2, 4], [5, 6])], pad_id=9, multiple=7)
    assert forest.tokens.tolist() == [1, 2, 3, 4, 5, 6, 9]
    assert (forest.position.tolist(), forest.stop.tolist()) == ([0, 1, 2, 2, 0, 1, 0], [4, 4, 3, 4, 6, 6, 7])


def test_a_shared_bos_does_not_join_sequences():
    assert masks.lay_out([np.array([1, 2]), np.array([1, 3])]).stop.tolist() == [2, 2, 4, 4]


@given(sequence_lists(20), st.booleans(), st.booleans(), st.sampled_from([1, 16]))
def test_the_forest_holds_each_sequence_and_nothing_else(sequences, share, padded, multiple):
    forest = masks.lay_out(sequences, share, 0, max(map(len, sequences)) * padded, multiple)
    for ids, path in zip(sequences, forest.paths, strict=True):
        assert forest.tokens[path].tolist() == ids.tolist() and forest.position[path].tolist() == list(range(len(ids)))
    q, k = np.ogrid[: len(forest.tokens), : len(forest.tokens)]
    assert (((k <= q) & (q < forest.stop[k])) == dense(forest)).all() and len(forest.tokens) % multiple == 0
    if share and not padded and multiple == 1:  # one token for each distinct long prefix
        long = {tuple(ids[:n]) for ids in sequences for n in range(masks.MIN_SHARED, len(ids) + 1)}
        assert (forest.position >= masks.MIN_SHARED - 1).sum() == len(long)


@settings(max_examples=60)
@given(sequence_lists(20), st.sampled_from([0, 1, 6]), st.sampled_from([0.0, 1.5]), st.booleans())
def test_the_portable_back_end_equals_a_dense_mask(sequences, window, softcap, padded):
    forest = masks.lay_out(sequences, pad_to=max(map(len, sequences)) * padded, multiple=8)
    q, k, v = (torch.randn(len(forest.tokens), heads, 8, dtype=torch.float32).requires_grad_() for heads in (4, 2, 2))
    scores = torch.einsum("qhs,khs->hqk", q, k.repeat_interleave(2, 1)) * 0.3
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    chances = scores.masked_fill(~torch.from_numpy(dense(forest, window)), -torch.inf).softmax(-1)
    wanted = torch.einsum("hqk,khs->qhs", chances, v.repeat_interleave(2, 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(masks, "TILE", 7)
        got = masks.portable(forest, CPU)(q, k, v, Layer(0, window, 0.3, softcap, None))
    results = [(out, *torch.autograd.grad(out, (q, k, v), q.detach())) for out in (got, wanted)]
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)


@settings(max_examples=40)
@given(sequence_lists(200), st.sampled_from([0, 50, 300]))
def test_flex_block_lists_are_exact(sequences, window):
    forest = masks.lay_out(sequences, multiple=masks.BLOCK)
    mask, wanted, count = (
        flex.block_mask(forest, window, CPU),
        dense(forest, window),
        len(forest.tokens) // masks.BLOCK,
    )
    index = torch.arange(len(forest.tokens))
    assert (mask.mask_mod(0, 0, index[:, None], index[None]).numpy() == wanted).all()
    blocks = wanted.reshape(count, masks.BLOCK, count, masks.BLOCK)
    for i in range(count):
        partial = set(mask.kv_indices[0, 0, i, : mask.kv_num_blocks[0, 0, i]].tolist())
        full = set(mask.full_kv_indices[0, 0, i, : mask.full_kv_num_blocks[0, 0, i]].tolist())
        needed = set(np.flatnonzero(blocks[i].any((0, 2))))
        assert full == set(np.flatnonzero(blocks[i].all((0, 2)))) and not full & partial
        assert partial | full >= needed if window else partial | full == needed  # a window's bound is by position


def test_a_window_skips_far_blocks():
    partial, full = flex.block_lists(masks.lay_out([np.arange(128 * 40)]), 256)
    assert (partial | full).sum(1).max() == 3


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_forward_equals_the_portable_back_end(monkeypatch):
    from torch.nn.attention.flex_attention import flex_attention

    monkeypatch.setattr(flex, "flex_kernel", lambda: flex_attention)
    forest = masks.lay_out([np.arange(150), np.append(np.arange(90), np.arange(30)), np.arange(5, 25)], multiple=128)
    q, k, v = (torch.randn(len(forest.tokens), heads, 16) for heads in (4, 2, 2))
    for layer in (Layer(0, 0, 0.3, 0.0, None), Layer(0, 20, 0.3, 1.5, None)):
        torch.testing.assert_close(
            *(back_end(forest, CPU)(q, k, v, layer) for back_end in (masks.flex, masks.portable))
        )


@pytest.fixture
def flash_on_the_cpu():
    """FlashAttention's two kernels as its documentation describes them, so that torch's own varlen_attn runs here."""

    def flash(q, k, v, query_edges, key_edges, most_queries, most_keys, scale, window_size_left, window_size_right):
        assert query_edges.dtype == key_edges.dtype == torch.int32 and window_size_right == 0
        assert (query_edges[0], key_edges[0], query_edges[-1], key_edges[-1]) == (0, 0, len(q), len(k))
        assert query_edges.diff().max() <= most_queries > 1 and key_edges.diff().max() <= most_keys
        assert all(x.stride(-1) == 1 for x in (q, k, v))
        seen = torch.zeros(len(q), len(k), dtype=torch.bool)
        for (q0, q1), (k0, k1) in zip(pairwise(query_edges.tolist()), pairwise(key_edges.tolist()), strict=True):
            back = torch.arange(k1 - (q1 - q0), k1)[:, None] - torch.arange(k0, k1)  # the last query meets the last key
            seen[q0:q1, k0:k1] = (back >= 0) & ((back <= window_size_left) | (window_size_left < 0))
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        chances = (torch.einsum("qhs,khs->hqk", q, k) * scale).masked_fill(~seen, -torch.inf).softmax(-1)
        return chances, k, v

    def window(settings):
        return [settings[name] for name in ("scale", "window_size_left", "window_size_right")]

    def forward(q, k, v, *more, **settings):
        chances, _, v = flash(q, k, v, *more[:4], *window(settings))
        return torch.einsum("hqk,khs->qhs", chances, v).contiguous(), *(torch.empty(0) for _ in range(4))

    def backward(slope, q, k, v, out, lse, *more, **settings):
        chances, keys, values = flash(q, k, v, *more[:4], *window(settings))
        for_scores = torch.einsum("qhs,khs->hqk", slope, values) - (slope * out).sum(-1).T[..., None]
        for_scores = chances * for_scores * settings["scale"]
        for_k, for_v = torch.einsum("hqk,qhs->khs", for_scores, q), torch.einsum("hqk,qhs->khs", chances, slope)
        ungrouped = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (for_k, for_v))
        return torch.einsum("hqk,khs->qhs", for_scores, keys).contiguous(), *ungrouped

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(sequences=sequence_lists(20), window=st.sampled_from([0, 1, 6]), padded=st.booleans())
def test_the_varlen_back_end_equals_a_dense_mask(flash_on_the_cpu, sequences, window, padded):
    forest = masks.lay_out(sequences, pad_to=max(map(len, sequences)) * padded)
    q, k, v = (torch.randn(len(forest.tokens), heads, 8).requires_grad_() for heads in (4, 2, 2))
    scores = torch.einsum("qhs,khs->hqk", q, k.repeat_interleave(2, 1)) * 0.3
    chances = scores.masked_fill(~torch.from_numpy(dense(forest, window)), -torch.inf).softmax(-1)
    wanted = torch.einsum("hqk,khs->qhs", chances, v.repeat_interleave(2, 1))
    got = masks.varlen(forest, CPU)(q, k, v, Layer(0, window, 0.3, 0.0, None))
    real = np.unique(np.concatenate(forest.paths))  # nothing reads a pad's output
    results = [(out[real], *torch.autograd.grad(out[real], (q, k, v), q.detach()[real])) for out in (got, wanted)]
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)
    assert got.isfinite().all()


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("mistral", {"sliding_window": 9}),
        pytest.param("gpt_neox", {}, marks=pytest.mark.slow),
        pytest.param("phi3", {}, marks=pytest.mark.slow),
    ],
)
def test_a_run_on_varlen_equals_one_on_the_portable_back_end(
    tmp_path, monkeypatch, capsys, flash_on_the_cpu, pairs, family, more
):
    monkeypatch.setattr(masks, "obstacle", lambda *arguments: "")
    recipe = {"model": tiny.make_model(tmp_path / "model", family, **more), "data": pairs, "val_size": 2, "lr": 1e-3}
    recipe |= {"batch_size": 3, "logging_steps": 1, "precision": "fp32", "device": "cpu", "adam_epsilon": 1e-5}
    for attention in ("auto", "portable"):
        train.fit(output_dir=tmp_path / attention, attention=attention, **recipe)
    assert "varlen attention" in capsys.readouterr().out
    torch.testing.assert_close(*(tiny.weights_in(tmp_path / name) for name in ("auto", "portable")), atol=1e-5, rtol=0)


def chain(forest, device):
    """A wrong back end, in which sequences see each other."""
    return masks.portable(masks.lay_out([np.arange(len(forest.tokens))]), device)


def windowless(forest, device):
    return lambda q, k, v, layer: masks.portable(forest, device)(q, k, v, replace(layer, window=0))


@pytest.mark.parametrize("wrong", [chain, windowless])
def test_the_self_check_refuses_a_wrong_back_end(monkeypatch, wrong):
    config = families.describe(tiny.SMALL | {"model_type": "mistral", "vocab_size": 9, "sliding_window": 300}, 512)
    monkeypatch.setitem(masks.BACK_ENDS, "flex", masks.portable)
    masks.check_back_end("flex", config, torch.float32, CPU)
    monkeypatch.setitem(masks.BACK_ENDS, "flex", wrong)
    with pytest.raises(ValueError, match="its results differ"):
        masks.check_back_end("flex", config, torch.float32, CPU)


@pytest.mark.parametrize(
    ("wanted", "broken", "chosen"),
    [
        ("auto", [], "varlen"),
        ("auto", ["varlen"], "flex"),
        ("auto", ["varlen", "flex"], "portable"),
        ("flex", [], "flex"),
        ("varlen", ["varlen"], "portable"),
    ],
)
def test_a_broken_back_end_gives_way_to_the_next(monkeypatch, capsys, llama, wanted, broken, chosen):
    monkeypatch.setattr(masks, "obstacle", lambda *arguments: "")
    for name in ("varlen", "flex"):
        monkeypatch.setitem(masks.BACK_ENDS, name, chain if name in broken else masks.portable)
    assert masks.choose_back_end(wanted, tiny.loaded(llama)[0].config, torch.float32, CPU) == chosen
    assert re.findall(r"(\w+) attention fails here", capsys.readouterr().err.lower()) == broken


@pytest.mark.parametrize(
    ("capability", "dtype", "config", "need"),
    [
        ((8, 0), torch.bfloat16, {"head_dim": 256}, ""),
        ((9, 0), torch.float16, {"model_type": "mistral"}, ""),
        ((7, 5), torch.float16, {}, "Ampere"),
        ((9, 0), torch.float32, {}, "bf16 or fp16"),
        ((9, 0), torch.bfloat16, {"head_dim": 264}, "head size"),
        ((9, 0), torch.bfloat16, {"head_dim": 100}, "head size"),
        ((9, 0), torch.bfloat16, {"model_type": "gemma2"}, "soft-cap"),
    ],
)
def test_where_varlen_applies(monkeypatch, capability, dtype, config, need):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    config = families.describe(tiny.SMALL | {"model_type": "llama", "vocab_size": 9} | config, 64)
    found = masks.obstacle("varlen", config, dtype, torch.device("cuda"))
    assert need in found and bool(found) == bool(need)
    assert not masks.obstacle("flex", config, dtype, torch.device("cuda"))


def test_changing_one_sequence_does_not_move_another(llama):
    model, kept = tiny.loaded(llama)[0], list(range(100, 120))
    first, second = (tiny.logits_of(model, [other, kept])[1] for other in ([1] * 12, [2] * 12))
    assert torch.equal(first, second)


@pytest.mark.parametrize("anticipated", [False, True])
@pytest.mark.parametrize("family", ["gptj", "gemma2"])
def test_chunks_of_logits_give_the_whole_matrixs_gradients(tmp_path, monkeypatch, family, anticipated):
    monkeypatch.setattr(budget, "chunk_size", lambda *_: 7)
    model = tiny.loaded(tiny.make_model(tmp_path, family))[0]
    head, hidden, sizes = model.head or model.embed, torch.randn(30, 32, requires_grad=True), []
    targets, weights = torch.randint(tiny.VOCAB, (30,)), torch.rand(30)

    def score(head, projected, part):
        sizes.append(len(projected))
        return losses.cross_entropy(head, projected, targets[part])

    wanted = (torch.nn.functional.cross_entropy(head(hidden), targets, reduction="none") * weights).sum()
    if anticipated:
        got = losses.weighted_sum(head, hidden, score, weights)
    else:
        got = (losses.Scores.apply(head, score, hidden, *head.parameters()) * weights).sum()
    results = [(loss, *torch.autograd.grad(loss * 0.3, [hidden, *head.parameters()])) for loss in (got, wanted)]
    torch.testing.assert_close(*results)
    assert max(sizes) <= 7 and sum(sizes) == (30 if anticipated else 60)
