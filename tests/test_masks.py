"""The forest and both back ends against a dense mask, and the chunked head against whole logits."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import losses
import masks
import model_utils
import tiny
from support import budget
from support.families import Layer

CPU = torch.device("cpu")


def sequence_lists(longest):
    """Runs of few distinct tokens, so that sequences often start alike, repeat, or contain one another."""
    runs = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 3, 9, longest])), min_size=1, max_size=4)
    return st.lists(runs.map(lambda runs: np.repeat(*zip(*runs))), min_size=1, max_size=6)


def dense(forest, window=0):
    """From the paths alone: a token sees the earlier tokens of each sequence that it is in, and a pad sees itself."""
    mask = np.eye(len(forest.tokens), dtype=bool)
    for path in forest.paths:
        for at, index in enumerate(path):
            mask[index, path[max(at + 1 - window, 0) if window else 0 : at]] = True
    return mask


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
    forest = masks.lay_out(sequences, row=max(map(len, sequences)) * padded, multiple=8)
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
        masks.block_mask(forest, window, CPU),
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
    partial, full = masks.block_lists(masks.lay_out([np.arange(128 * 40)]), 256)
    assert (partial | full).sum(1).max() == 3


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_forward_equals_the_portable_back_end(monkeypatch):
    from torch.nn.attention.flex_attention import flex_attention

    monkeypatch.setattr(masks, "flex_kernel", lambda: flex_attention)
    forest = masks.lay_out([np.arange(150), np.append(np.arange(90), np.arange(30)), np.arange(5, 25)], multiple=128)
    q, k, v = (torch.randn(len(forest.tokens), heads, 16) for heads in (4, 2, 2))
    for layer in (Layer(0, 0, 0.3, 0.0, None), Layer(0, 20, 0.3, 1.5, None)):
        torch.testing.assert_close(
            *(back_end(forest, CPU)(q, k, v, layer) for back_end in (masks.flex, masks.portable))
        )


def test_the_self_check_refuses_a_wrong_flex(monkeypatch, llama):
    config = tiny.loaded(llama)[0].config
    chain = lambda forest, device: masks.portable(masks.lay_out([np.arange(len(forest.tokens))]), device)  # noqa: E731
    monkeypatch.setattr(masks, "flex", masks.portable)
    masks.check_flex(config, torch.float32, CPU)
    monkeypatch.setattr(masks, "flex", chain)
    with pytest.raises(ValueError, match="its results differ"):
        masks.check_flex(config, torch.float32, CPU)


@pytest.mark.parametrize(("flex", "chosen"), [(masks.portable, "flex"), (None, "portable")])
def test_a_broken_flex_gives_way_to_the_portable_back_end(monkeypatch, capsys, llama, flex, chosen):
    model, _, options = tiny.loaded(llama)
    monkeypatch.setattr(masks, "flex", flex)
    assert model_utils.with_working_kernels(replace(options, attention="flex"), model, CPU).attention == chosen
    assert ("Flex attention fails here" in capsys.readouterr().err) == (chosen == "portable")


def test_changing_one_sequence_does_not_move_another(llama):
    model, kept = tiny.loaded(llama)[0], list(range(100, 120))
    first, second = (tiny.logits_of(model, [other, kept])[1] for other in ([1] * 12, [2] * 12))
    assert torch.equal(first, second)


@pytest.mark.parametrize("anticipated", [False, True])
@pytest.mark.parametrize("family", ["gptj", "gemma2"])
def test_chunks_of_logits_give_the_whole_matrixs_gradients(tmp_path, monkeypatch, family, anticipated):
    monkeypatch.setattr(budget, "chunk_size", lambda vocab, device: 7)
    model = tiny.loaded(tiny.make_model(tmp_path, family))[0]
    head, hidden, sizes = model.head or model.embed, torch.randn(30, 32, requires_grad=True), []
    targets, weights = torch.randint(tiny.VOCAB, (30,)), torch.rand(30)

    def score(logits, part):
        sizes.append(len(logits))
        return losses.cross_entropy(logits, targets[part])

    wanted = (torch.nn.functional.cross_entropy(head(hidden), targets, reduction="none") * weights).sum()
    if anticipated:
        got = losses.weighted_sum(head, hidden, score, weights)
    else:
        got = (losses.Scores.apply(head, score, hidden, *head.parameters()) * weights).sum()
    results = [(loss, *torch.autograd.grad(loss * 0.3, [hidden, *head.parameters()])) for loss in (got, wanted)]
    torch.testing.assert_close(*results)
    assert max(sizes) <= 7 and sum(sizes) == (30 if anticipated else 60)
