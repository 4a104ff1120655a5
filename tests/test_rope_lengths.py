"""LongRoPE and dynamic NTK: each sequence has the frequencies that it has in transformers when it runs alone."""

import pytest
import torch

import tiny
from extras.sampling import next_token, sampler
from model_cases import LONG, rope
from support import UserError
from tiny import logged, train

LIMIT = 24
MODELS = {
    "longrope": ("phi3", rope("longrope", **LONG) | {"original_max_position_embeddings": LIMIT}),
    "dynamic": ("llama", rope("dynamic", factor=3.0) | {"max_position_embeddings": LIMIT}),
}


@pytest.fixture(scope="module", params=MODELS)
def source(request, tmp_path_factory):
    family, settings = MODELS[request.param]
    return tiny.make_model(tmp_path_factory.mktemp(request.param), family, **settings)


def starting_alike(length):
    return [*range(20, 34), *range(length, 2 * length - 14)]


def test_the_loss_is_that_of_each_sequence_alone(tmp_path, source):
    # transformers keeps the frequencies of the longest sequence so far, so the shortest go first.
    rows = [{"input_ids": ids, "labels": ids} for ids in map(starting_alike, (16, LIMIT, LIMIT + 1, 40))]
    rows.append({"input_ids": starting_alike(50), "labels": starting_alike(50)[:18] + [-100] * 32})
    theirs = tiny.oracle(source)
    counts = [sum(label != -100 for label in row["labels"][1:]) for row in rows]
    losses = [theirs(**{key: torch.tensor([row[key]]) for key in row}).loss.item() for row in rows]
    wanted = sum(loss * count for loss, count in zip(losses, counts)) / sum(counts)

    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    for number, layout in enumerate([{}, {"micro_batch_tokens": 1}, {"packing": False}]):
        out = tmp_path / str(number)
        train(model=source, data=data, output_dir=out, max_seq_length=64, max_steps=1, batch_size=5, **layout)
        assert logged(out) == [pytest.approx(wanted, abs=1e-5)]


def test_prefixes_are_shared_only_where_the_frequencies_agree(source):
    model, _, options = tiny.loaded(source, max_seq_length=LIMIT)
    assert options.share_prefixes
    with pytest.raises(UserError, match="cannot share a prefix"):
        tiny.logits_of(model, [starting_alike(16), starting_alike(40)])


@pytest.mark.parametrize("pace", [sampler.ON_A_CPU, sampler.ON_A_GPU._replace(most_slots=2)])
def test_replies_pass_the_limit_as_in_transformers(source, pace):
    model, _, options = tiny.loaded(source)
    prompts = [starting_alike(length) for length in (15, 20, LIMIT, LIMIT + 1, 30)]
    rule = next_token.rule_for(options, [tiny.EOS], tiny.VOCAB)
    requests = [sampler.Request(prompt, 0, 12) for prompt in prompts]
    replies = sampler.finished(sampler.sample(model, requests, rule, pace=pace))
    for prompt, reply in zip(prompts, replies):
        wanted = tiny.oracle(source).generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
        assert prompt + reply.ids == wanted[0].tolist()
