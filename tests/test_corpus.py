"""What a researcher's edit relies on: targets of negative weight, and an example's way back to its row."""

import datetime
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from cache_bench import END, PAIRS, ROOT, TEXT
from extras.sources import dump
from support import UserError
from support.options import Options
from support.rows import corpus, data_report, readers, shapes, tokenizer


def options_for(folder, name, **options):
    usual = {"data": (str(folder / name),), "cache_dir": str(folder / "cache"), "max_seq_length": 64}
    return Options(**usual | options)


def choose(folder, name="a.jsonl", objective=None, takes=None, **options):
    options = options_for(folder, name, **options)
    return corpus.choose_sources(options, tokenizer.load(folder, {}, options), objective, takes)


def rows_of(source):
    return [source.row(index) for index in source.kept]


def test_the_objective_says_whether_it_takes_pairs_whatever_its_name(bench):
    bench.write([{"prompt": "The", "chosen": " fox", "rejected": " dog"}])
    for takes, sides in ((None, [0, 1]), ("pairs", [0, 1]), ("sft", [0])):
        [source] = choose(bench.folder, objective="mine", takes=takes).training
        assert [sequence.side for sequence in source.prepared.example(0)] == sides
    bench.write(PAIRS)
    with pytest.raises(UserError, match="--objective mine needs a chosen and a rejected reply"):
        choose(bench.folder, objective="mine", takes="pairs")


@pytest.fixture
def scored(monkeypatch):
    """A shape whose reply has the row's score as its weight."""

    def draft(job):
        return [shapes.join_texts(job, [(job.text("ask"), 0.0), (job.text("say"), job.row["score"])])]

    monkeypatch.setitem(shapes.SHAPES, "scored", ("ask say score", "", draft))


@pytest.mark.parametrize("limit", [64, 3])
def test_a_negative_weight_makes_a_target(bench, scored, limit):
    scores = [-0.5, 1, 0, -2, -0.5]
    bench.write([{"ask": "The", "say": " quick brown fox", "score": score} for score in scores])
    prompt = bench.ids("The")
    reply = [*bench.ids(" quick brown fox"), 0][: limit - len(prompt)]

    selection = choose(bench.folder, max_seq_length=limit, overlong="truncate", dedup=True, skip_bad_rows=True)
    [source] = selection.training
    weights = [source.prepared.example(index)[0].weights.tolist() for index in source.kept]
    assert weights == [[0] * len(prompt) + [score] * len(reply) for score in (-0.5, 1, -2)]
    assert source.column("targets").tolist() == [len(reply)] * 3

    options = options_for(bench.folder, "a.jsonl")
    report = data_report.summary(selection, tokenizer.load(bench.folder, {}, options), options, show=1)
    assert f"{3 * len(reply)} targets" in report and "The[[ " in report and "duplicates (removed): 1" in report

    dump.write(selection, options_for(bench.folder, "a.jsonl", dump=str(bench.folder / "dump")))
    labels = [-100] * len(prompt) + reply
    expected = [{"row": row, "input_ids": prompt + reply, "labels": labels} for row in (0, 1, 3)]
    assert (bench.folder / "dump").read_text() == "".join(json.dumps(line) + "\n" for line in expected)


def test_the_weighted_loss_patch_takes_any_finite_importance(bench):
    copy = bench.folder / "copy"
    shutil.copytree(ROOT / "support", copy / "support")
    subprocess.run(["git", "apply", ROOT / "examples" / "weighted_loss.patch"], cwd=copy, check=True)
    bench.write([PAIRS[0] | {"importance": value} for value in (-1.5, 2, 0, 1e39, "high")])
    script = """
import json, pathlib
from support.rows import corpus, tokenizer
from support.options import Options

options = Options(data=("../a.jsonl",), cache_dir="cache", skip_bad_rows=True)
[source] = corpus.choose_sources(options, tokenizer.load(pathlib.Path(".."), {}, options), None, None).training
print(json.dumps([sorted(set(map(str, source.prepared.arrays.weights))), source.prepared.dropped]))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=copy, stdout=subprocess.PIPE, check=True)
    assert json.loads(done.stdout) == [["-1.5", "0.0", "2.0"], {"no target": 1, "bad row": 2}]


def test_an_example_reaches_its_own_row(bench):
    rows = [row | {"Answer": {"n": number, "é": None}} for number, row in enumerate(PAIRS)]
    too_long, bad = {"prompt": TEXT * 10, "completion": "a"}, {"prompt": "a"}
    bench.write([rows[0], too_long, *rows[1:8], bad], "part1.jsonl")
    bench.write(json.dumps([too_long, *rows[8:], rows[0]]), "part2.json")  # all on one line
    options = {"skip_bad_rows": True, "overlong": "drop", "dedup": True, "val_size": 5}
    [training], [held_out] = choose(bench.folder, "part*", **options)

    assert len(held_out.kept) == 5
    assert sorted(rows_of(training) + rows_of(held_out), key=lambda row: row["Answer"]["n"]) == rows
    for source in (training, held_out):
        for index, row in zip(source.kept, rows_of(source)):
            ids = bench.ids(row["prompt"]) + bench.ids(row["completion"])
            assert source.prepared.example(index)[0].ids.tolist() == [*ids, 0]
    assert training.row(-1) == rows[0]
    with pytest.raises(IndexError):
        training.row(len(rows) + 1)


def test_rows_are_read_again_only_once_and_only_if_asked_for(bench, monkeypatch):
    bench.write(PAIRS)
    [source] = choose(bench.folder).training
    assert not list(bench.folder.glob("cache/prepared/*/rows*"))
    assert source.row(3) == PAIRS[3]
    [again] = choose(bench.folder).training
    monkeypatch.delattr(readers, "rows")
    assert rows_of(again) == PAIRS


def test_text_and_token_files_have_no_columns(bench, monkeypatch):
    monkeypatch.setattr(readers, "BLOCK", 70_000)
    long = {"text": TEXT * 2000, "id": 1}
    bench.write(f"{TEXT * 2000}{END}short", "part1.txt")
    bench.write([long, {"text": "b", "id": 2}], "part2.jsonl")
    bench.write("text\tcontext\nc\t3\n", "part3.txt")
    [source] = choose(bench.folder, "part*", columns=("context=",)).training
    assert rows_of(source) == [{}, {}, long, {"text": "b", "id": 2}, {"text": "c", "context": "3"}]

    bench.write(np.array([5, 6, 7], "<u2"), "a.tokens")
    assert rows_of(choose(bench.folder, "a.tokens", max_seq_length=3).training[0]) == [{}]


def test_a_bare_chat_and_a_parquet_date_come_as_json(bench):
    chat = [{"role": "user", "content": "The"}, {"role": "assistant", "content": "fox"}]
    bench.write([chat])
    assert rows_of(choose(bench.folder).training[0]) == [{"messages": chat}]

    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = arrow.Table.from_pylist([PAIRS[0] | {"day": datetime.date(2025, 1, 2)}])
    parquet.write_table(table, bench.folder / "a.parquet")
    assert rows_of(choose(bench.folder, "a.parquet").training[0]) == [PAIRS[0] | {"day": "2025-01-02"}]


def test_the_rows_of_a_changed_file_are_not_kept_for_the_old_one(bench):
    bench.write(PAIRS)
    [source] = choose(bench.folder).training
    bench.write(PAIRS[::-1])
    with pytest.raises(UserError, match="has changed since it was prepared"):
        source.row(0)
    bench.write(PAIRS)
    assert rows_of(source) == PAIRS


@pytest.mark.parametrize("size", [3, 500])
def test_a_damaged_copy_of_the_rows_is_written_again(bench, size):
    bench.write(PAIRS)
    [source] = choose(bench.folder).training
    source.row(0)
    [path] = bench.folder.glob("cache/prepared/*/rows/texts")
    path.write_bytes(path.read_bytes()[:size])
    (path.parents[1] / ".partial-0123456789abcdef").mkdir()  # as a killed process leaves it
    assert rows_of(choose(bench.folder).training[0]) == PAIRS and not bench.temporaries()


RANK = """
import errno, fcntl, json, sys
sys.path.append("tests")
import cache_bench
from extras.sources import row_store

def no_locks(*_):
    raise OSError(errno.ENOLCK, "no locks here")

prepared = cache_bench.prepare_pairs(sys.argv[1])
if sys.argv[2] == "none":
    fcntl.flock = no_locks
print("ready", flush=True)
sys.stdin.read()
print(json.dumps([row_store.read(prepared, index) for index in range(prepared.read)]))
"""


@pytest.mark.parametrize("locks", ["some", pytest.param("none", marks=pytest.mark.slow)])
def test_several_ranks_ask_for_their_first_row_at_once(bench, locks):
    rows = [row | {"more": "x" * 100_000} for row in PAIRS]
    bench.write(rows)
    command = [sys.executable, "-c", RANK, str(bench.folder), locks]
    ranks = [subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(3)]
    try:
        assert [rank.stdout.readline() for rank in ranks] == [b"ready\n"] * 3
        for rank in ranks:
            rank.stdin.close()
        assert all(json.load(rank.stdout) == rows for rank in ranks)
    finally:
        for rank in ranks:
            with rank:
                rank.kill()
    assert not bench.temporaries()
