"""The packer, the plan, the deal and the collate; mixing, duplicates, the split, the report and the dump."""

import json
from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import data
import tiny
from support import UserError, hub
from support.command_line import parse
from support.options import Options
from support.rows.encoding import Sequence


def prepared(model, **options):
    options = parse(tiny.flags({"model": model} | options))
    origin = hub.locate(options, weights=False)
    return SimpleNamespace(
        **dict(
            zip(
                ("options", "tok", "dataset", "held_out", "plan"),
                data.prepare(hub.options_for(options, origin), origin),
            )
        )
    )


def contents(dataset, numbers=None):
    examples = dataset.take(range(len(dataset)) if numbers is None else numbers)
    return [tuple(tuple(sequence.ids.tolist()) for sequence in example.sequences) for example in examples]


def bigrams(sequences):
    return [pair for ids in sequences for pair in pairwise(ids)]


@given(st.lists(st.integers(2, 30), min_size=1, max_size=8), st.integers(2, 12), st.booleans())
def test_the_packer_loses_doubles_and_invents_no_target(lengths, size, apart):
    edges = np.cumsum([0, *lengths])
    documents = np.split(np.arange(edges[-1]), edges[1:-1])
    blocks = [data.pack(documents.__getitem__, edges, i, size, apart) for i in range(-(-(edges[-1] - 1) // size))]
    assert bigrams(s.ids for block in blocks for s in block) == bigrams(documents if apart else [range(edges[-1])])
    assert all(0 < sum(len(data.input_ids(sequence, Options())) for sequence in block) <= size for block in blocks)


def test_gpt2_on_wikitext_rows(tmp_path):
    texts = ["", " = Valkyria Chronicles III = \n", "", " Senjō no Valkyria 3 : Unrecorded Chronicles\n", " \n"]
    path = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in texts])
    found = prepared("openai-community/gpt2", data=path, block_size=8, dump=tmp_path / "dump.jsonl", eot="", pad="")
    first, second = tiny.read_lines(tmp_path / "dump.jsonl")
    ids = [796, 569, 18354, 7496, 17740, 6711, 796, 220, 198, 50256]
    assert first == {"row": 1, "input_ids": ids, "labels": [-100, *ids[1:]]} and second["input_ids"].count(50256) == 1
    assert bigrams(ids for block in contents(found.dataset) for ids in block) == bigrams([ids, second["input_ids"]])


@given(
    st.lists(st.tuples(st.integers(0, 12), st.sampled_from([1, 2, 0.25, 1.5])), min_size=1, max_size=3).filter(
        lambda s: s[0][0]
    ),
    st.sampled_from([{"batch_size": 1}, {"batch_size": 5}, {"batch_tokens": 25}]),
)
def test_each_epoch_takes_each_example_as_often_as_asked(sources, size):
    firsts = np.cumsum([0, *(count for count, _ in sources)]).tolist()
    tokens = np.random.default_rng(0).integers(2, 40, firsts[-1])
    dataset = SimpleNamespace(
        tokens=tokens,
        firsts=firsts,
        has_replies=True,
        sources=[SimpleNamespace(repeat=repeat) for _, repeat in sources],
    )
    plan, again = (data.Plan(dataset, Options(num_train_epochs=2, **size)) for _ in range(2))
    steps = [plan.numbers(step).tolist() for step in range(plan.steps)]
    assert steps == [again.numbers(step).tolist() for step in reversed(range(plan.steps))][::-1]
    assert all(steps) and plan.epoch(plan.steps) == 2
    assert all(
        len(s) <= size.get("batch_size", 99) and (len(s) == 1 or tokens[s].sum() <= size.get("batch_tokens", 999))
        for s in steps
    )
    for epoch in range(2):
        taken = Counter(
            number for step, numbers in enumerate(steps) if int(plan.epoch(step)) == epoch for number in numbers
        )
        for (count, repeat), first in zip(sources, firsts):
            times = [taken[number] for number in range(first, first + count)]
            assert abs(sum(times) - count * repeat) < 1 and set(times) <= {np.floor(repeat), np.ceil(repeat)}


def test_epochs_seeds_and_steps(llama, rows):
    orders = [prepared(llama, data=rows, epochs=2, seed=seed).plan for seed in (1, 2)]
    assert len({tuple(plan.numbers(step)) for plan in orders for step in (0, 1)}) == 4
    assert prepared(llama, data=rows, shuffle=False).plan.numbers(0).tolist() == list(range(14))
    assert prepared(llama, data=rows, epochs=1.3, batch_size=4).plan.steps == 6  # as Trainer rounds
    assert (
        prepared(llama, data=rows, per_device_train_batch_size=2, gradient_accumulation_steps=3).options.batch_size == 6
    )


EXAMPLES = st.lists(
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from([1, 30]), st.integers(1, 40)), min_size=1, max_size=2),
    min_size=1,
    max_size=12,
)


@given(EXAMPLES, st.integers(1, 4), st.sampled_from([1, 70, 200, 9999]), st.booleans(), st.booleans())
def test_dealing_and_collating_keep_every_target_once(shapes, rank_count, limit, packing, share):
    rng, examples, wanted = np.random.default_rng(0), [], Counter()
    for number, shape in enumerate(shapes):
        examples.append(data.Example(number, [], np.zeros(2, np.float32)))
        for side, (token, start, rest) in enumerate(shape):
            ids = np.append(np.full(start, token), rng.integers(0, 3, rest)).astype(np.uint32)
            weights = np.append(np.zeros(start), [1, *rng.choice([0, 0.5], rest - 1)]).astype(np.float32)
            examples[-1].sequences.append(Sequence(ids, weights, side))
            wanted.update((number, side, at - 1, ids[at - 1], ids[at], weights[at]) for at in np.flatnonzero(weights))
    options, found = Options(micro_batch_tokens=limit, packing=packing, share_prefixes=share), Counter()
    groups = data.deal(examples, rank_count, options)
    assert len(groups) % rank_count == 0 and sum(group[0] is data.FILLER for group in groups) < rank_count
    for group in groups:
        batch = data.collate(group, options, 0, torch.device("cpu"))
        assert len(batch.targets) and (len(batch.tokens) <= limit or len(group) == 1)
        columns = (
            batch.replies,
            batch.position[batch.predictors],
            batch.tokens[batch.predictors],
            batch.targets,
            batch.weights,
        )
        found.update(
            (batch.numbers[r // 2], r % 2, *rest) for r, *rest in zip(*(c.tolist() for c in columns)) if rest[-1]
        )
    assert found == wanted


def test_ranks_get_even_loads_and_shared_prompts_stay_together():
    rng = np.random.default_rng(0)

    def loads(prompt):
        ids = [
            np.append(np.arange(prompt), rng.integers(0, 999, rng.integers(20, 300))).astype(np.uint32)
            for _ in range(32)
        ]
        examples = [
            data.Example(n, [Sequence(one, np.float32(np.arange(len(one)) > prompt))], None)
            for n, one in enumerate(ids)
        ]
        return [data.row_length(group, Options()) for group in data.deal(examples, 4, Options(micro_batch_tokens=8192))]

    assert max(even := loads(0)) < 1.05 * np.mean(even)
    assert len(shared := loads(1500)) == 4 and max(shared) < 1.2 * np.mean(shared)


def test_with_pad_equal_to_eos_both_ends_are_targets_and_no_pad_is(tmp_path, llama):
    path = tiny.write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5, tiny.EOS]}, {"input_ids": [5, 6, 7, tiny.EOS]}])
    found = prepared(llama, data=path, packing=False)
    batch = data.collate(found.dataset.take([0, 1]), found.options, found.tok.pad_id, torch.device("cpu"))
    assert batch.tokens.view(2, 3).tolist() == [[5, tiny.EOS, tiny.EOS], [5, 6, 7]]
    assert (batch.predictors.tolist(), batch.targets.tolist()) == ([0, 3, 4, 5], [tiny.EOS, 6, 7, tiny.EOS])


def test_duplicates_overlap_and_the_split(tmp_path, llama, capsys):
    rows = tiny.make_rows(12)
    one, two, held = (
        tiny.write_rows(tmp_path / f"{n}.jsonl", part)
        for n, part in enumerate([rows[:8] + rows[:2], rows[7:], rows[10:]])
    )
    assert len(prepared(llama, data=[one, two], eval_data=held, allow_eval_overlap=True).dataset) == 15
    report = capsys.readouterr().out
    assert all(
        f"{what} (kept; --dedup removes them): {n}" in report
        for what, n in (("duplicates", 2), ("duplicates", 1), ("evaluation set", 2))
    )
    everything = contents(prepared(llama, data=tiny.write_rows(tmp_path / "all.jsonl", rows)).dataset)
    assert contents(prepared(llama, data=[one, two], eval_data=held, dedup=True).dataset) == everything[:10]
    found = prepared(llama, data=[f"{one}::3", two], val_size=0.25, dedup=True)
    held_out, trained = (
        [c for dataset in found.held_out for c in contents(dataset)],
        contents(found.dataset, found.plan.pool),
    )
    assert len(held_out) == 3 and sorted([*held_out, *set(trained)]) == sorted(everything)
    assert all(count == (3 if example in everything[:8] else 1) for example, count in Counter(trained).items())
    for options, message in (
        ({"val_size": 5}, "leaves none"),
        ({"eval_data": two}, "Only 0 of 5 training rows"),
    ):
        with pytest.raises(UserError, match=message):
            prepared(llama, data=two, **options)


def test_one_document_holds_out_its_last_blocks(tmp_path, llama):
    (path := tmp_path / "book.txt").write_text(" ".join(tiny.WORDS * 3))
    found = prepared(llama, data=path, block_size=16, val_size=0.2, dump=tmp_path / "dump.jsonl")
    trained, held = (
        [ids for block in contents(dataset) for ids in block] for dataset in (found.dataset, *found.held_out)
    )
    assert len(held) == 2 and bigrams(trained + held) == bigrams([[*found.tok.encode(path.read_text()), tiny.EOS]])
    assert bigrams(line["input_ids"] for line in tiny.read_lines(tmp_path / "dump.jsonl")) == bigrams(trained)


def test_the_report_marks_targets_and_the_dump_names_sides(tmp_path, llama):
    rows = [
        {"prompt": "one\x1b[2J ", "chosen": "yes", "rejected": "no", "id": 1},
        {"prompt": "two ", "chosen": "a", "rejected": "b"},
    ]
    path = tiny.write_rows(tmp_path / "pairs.jsonl", rows)
    output = tiny.run("data", model=llama, data=path, show=2, dump=tmp_path / "dump.jsonl").output
    assert (
        "one\\x1b[2J [[yes<|endoftext|>]]" in output
        and "two [[b<|endoftext|>]]" in output
        and "ignored keys: id" in output
    )
    dumped = [
        (line["row"], line["side"], sum(label >= 0 for label in line["labels"]))
        for line in tiny.read_lines(tmp_path / "dump.jsonl")
    ]
    assert dumped == [(0, "chosen", 4), (0, "rejected", 3), (1, "chosen", 2), (1, "rejected", 2)]
    assert "would overwrite" in tiny.run("data", model=llama, data=path, dump=path, status=2).output


@pytest.mark.parametrize(("width", "pad"), [("uint16", ""), ("uint32", ""), ("uint16", "~"), ("uint32", "~")])
def test_tokens_files_train_as_their_documents_do(tmp_path, llama, rows, width, pad):
    eos, pad_id = tiny.EOS, prepared(llama, data=rows, pad=pad).tok.pad_id
    np.array([[1, 2, eos, 3, 4, eos], [eos, 5, 6, eos, pad_id, pad_id]], width).tofile(tmp_path / "rows.tokens")
    documents = tiny.write_rows(tmp_path / "rows.jsonl", [{"input_ids": [n, n + 1, eos]} for n in (1, 3, 5)])
    common = {"model": llama, "context_size": 6, "pad": pad, "max_steps": 2, "learning_rate": 1e-3, "logging_steps": 1}
    tiny.train(data=tmp_path / "rows.tokens", token_dtype=width, output_dir=tmp_path / "tokens", **common)
    tiny.train(data=documents, output_dir=tmp_path / "documents", **common)
    assert tiny.logged(tmp_path / "tokens") == pytest.approx(tiny.logged(tmp_path / "documents"), abs=1e-5)


PLAIN = '{"question": "q", "answer": "a"}\n'
CHAT = '{"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a", "train": false}, '
TRANSCRIPTS = r'{"chosen": "\n\nHuman: hi\n\nAssistant: I am fine", "rejected": "\n\nHuman: hi\n\nAssistant: I am not"}'


@pytest.mark.parametrize(
    ("name", "content", "options", "shown"),
    [
        ("a.jsonl", PLAIN + '{"question": "q", "answer": "b", "label": false}', {"objective": "sft"}, "false: 1"),
        ("a.jsonl", PLAIN + '{"question": "q", "answer": "b", "tools": "s"}', {}, "ignored the key 'tools': 1"),
        ("a.jsonl", PLAIN + '{"question": "q", "answer": NaN}', {"skip_bad_rows": True}, "is missing or null"),
        ("a.jsonl", PLAIN, {"response_template": "A:"}, "no source is plain text"),
        ("a.jsonl", CHAT + '{"role": "assistant", "content": "b"}]}', {}, "\na<|im_end|>\n<|im_start|>assistant\n[[b"),
        ("a.jsonl", TRANSCRIPTS, {"objective": "sft"}, "Assistant:[[ I am fine"),
        (
            "a.txt",
            "Prompt\tCompletion\r\nsun\tset\r\n".encode("utf-16"),
            {"encoding": "utf-16"},
            "sun[[set<|endoftext|>]]",
        ),
        ("a.csv", "text\nDziękuję\n".encode("cp1250"), {"encoding": "cp1250"}, "ziękuję"),
    ],
)
def test_nothing_is_misread_in_silence(tmp_path, capsys, llama, name, content, options, shown):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    prepared(llama, data=tmp_path / name, **options)
    assert shown in "".join(capsys.readouterr())


STEERS = "\x1b]0;title\x07\x9b2J"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json.dumps({"text": STEERS, STEERS: 1})),
        ("a.jsonl", PLAIN + json.dumps({"question": "q", "answer": "a", STEERS: 1})),
        ("a.jsonl", json.dumps([{"role": STEERS, "content": "q"}, {"role": "gpt", "content": "a", STEERS: 1}])),
        ("a.jsonl", json.dumps({STEERS: 1})),
        ("a.jsonl", json.dumps([{"role": "user", "content": [{"type": STEERS}]}])),
        ("a.csv", f"{STEERS}\nprompt,completion\na,b\n"),
        (f"{STEERS}.txt", "a b"),
    ],
    ids=["key", "later key", "role", "error", "part", "title", "file"],
)
def test_data_cannot_steer_the_terminal(tmp_path, llama, name, content):
    (tmp_path / name).write_text(content)
    output = tiny.run("data", model=llama, data=tmp_path / name, status=None).output
    assert "\\x1b]0;title" in output and not {"\x1b", "\x07", "\x9b"} & set(output)


@pytest.mark.parametrize("is_text", [False, True])
def test_the_dump_can_hold_the_held_out_rows(tmp_path, llama, rows, is_text):
    (text := tmp_path / "a.txt").write_text("<|endoftext|>".join(row["prompt"] for row in tiny.make_rows(9)))
    options = {"data": text, "block_size": 16} if is_text else {"data": rows}
    options |= {"val_size": 4, "dump": tmp_path / "dump.jsonl"}
    found = prepared(llama, **options, dump_split="all")
    lines = tiny.read_lines(options["dump"])
    for split, dataset in (("train", found.dataset), ("eval", found.held_out[0])):
        used = [sequence for example in contents(dataset) for sequence in example]
        assert bigrams(line["input_ids"] for line in lines if line["split"] == split) == bigrams(used) != []
    prepared(llama, **options, dump_split="eval")
    assert tiny.read_lines(options["dump"]) == [line for line in lines if line["split"] == "eval"]


def test_what_would_spoil_or_lose_data_is_refused(tmp_path, llama):
    data, test = (tiny.write_rows(tmp_path / f"{name}.jsonl", tiny.make_rows(2)) for name in ("data", "test"))
    (tmp_path / "other").mkdir()
    pad_id = prepared(llama, data=data, pad="~").tok.pad_id
    np.array([[1, tiny.EOS, pad_id]] * 2, "uint16").tofile(narrow := tmp_path / "other" / "rows.tokens")
    for options, message in (
        ({"data": tmp_path}, "several splits"),
        ({"data": data, "eval_data": test, "dump": test, "max_steps": 0}, "would overwrite"),
        ({"data": data, "eval_data": f"{test}::0.5"}, "takes each row once"),
        ({"data": narrow, "context_size": 6, "pad": "~"}, "padding before its end"),
    ):
        with pytest.raises(UserError, match=message):
            prepared(llama, **options)
    assert tiny.read_lines(test) == tiny.make_rows(2)
