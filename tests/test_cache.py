"""Preparing a source: the arrays, the key, the lock, and .tokens files. The oracle is `tokenizers` itself."""

import errno
import json
import os
import resource
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import tokenizers

import tiny
from cache_bench import END, PAIRS, ROOT, TEXT
from product import copy_product
from support import UserError
from support.options import Options
from support.rows import cache, encoding, readers


def ids_of(data):
    return [[sequence.ids.tolist() for sequence in data.example(index)] for index in range(len(data.arrays.examples))]


def test_the_arrays_hold_every_row_in_order(bench, monkeypatch):
    monkeypatch.setattr(cache, "BATCH_ROWS", 3)
    bench.write(PAIRS[:5], "part1.jsonl")
    bench.write(PAIRS[5:], "part2.jsonl")
    data, reply = bench.prepare(name="part*"), [*bench.ids(" jumps over"), 0]
    assert ids_of(data) == [[bench.ids(row["prompt"]) + reply] for row in PAIRS]
    assert data.example(7)[0].weights.tolist() == [0] * len(bench.ids("The fox 7")) + [1] * len(reply)
    assert data.arrays.examples[["row", "file", "line", "targets"]][7].item() == (7, 1, 3, len(reply))
    assert data.arrays.examples["tokens"].sum() == len(data.arrays.tokens) == len(data.arrays.weights)
    assert not data.arrays.tokens.flags.owndata and data.read == 20 and not data.dropped


def test_a_pair_is_one_example_with_two_sides(bench):
    data = bench.prepare([{"prompt": "The", "chosen": " fox", "rejected": " dog"}])
    assert [sequence.side for sequence in data.example(0)] == [0, 1]


def test_a_hash_follows_ids_and_weights_and_not_the_source(bench):
    rows = [{"input_ids": [5, 6, 7], "labels": labels} for labels in ([5, 6, 7], [-100, -100, 7], [5, 6, 7])]
    first, masked, again = bench.prepare(rows).arrays.examples["hash"]
    assert first == again != masked
    assert bench.prepare(rows[1:], "b.jsonl").arrays.examples["hash"][0] == masked
    assert bench.prepare(np.array([5, 6, 7], "<u2"), "a.tokens", max_seq_length=3).arrays.examples["hash"][0] == first


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_document_cut_in_pieces_has_the_ids_of_the_whole(bench, monkeypatch, name):
    documents = [TEXT * 3000, "short", "狐狸，跳过。" * 30_000, TEXT * 3000]
    content = END.join(documents) if name == "a.txt" else [{"Text": text} for text in documents]
    monkeypatch.setattr(readers, "BLOCK", 2 * readers.PIECE)
    encode, longest = encoding.encode, []

    def watched(rows, **rest):
        longest.extend(len(text) for row in rows for text in row.value.values())
        return encode(rows, **rest)

    monkeypatch.setattr(encoding, "encode", watched)
    data = bench.prepare(content, name, dataset_num_proc=1)
    assert ids_of(data) == [[[*bench.ids(text), 0]] for text in documents] and max(longest) <= 4 * readers.PIECE
    assert (
        not len(data.arrays.weights)
        and data.read == 4
        and data.arrays.examples["hash"][0] == data.arrays.examples["hash"][3]
    )
    assert (data.arrays.examples["targets"] == data.arrays.examples["tokens"] - 1).all()


def test_a_document_that_turns_out_bad_leaves_the_others_whole(bench, monkeypatch):
    monkeypatch.setattr(readers, "BLOCK", 70_000)
    content = f"one{END}{TEXT * 3000}\ud800{TEXT * 3000}{END}two".encode("utf-7")  # which can spell a lone surrogate
    data = bench.prepare(content, "a.txt", skip_bad_rows=True, encoding="utf-7")
    assert ids_of(data) == [[[*bench.ids("one"), 0]], [[*bench.ids("two"), 0]]] and data.dropped == {"bad row": 1}
    assert data.arrays.examples["row"].tolist() == [0, 2]


@pytest.mark.parametrize("bad", ['{"prompt": "a", "completion": null}', '{"prompt": "a", "compl', "7"])
@pytest.mark.parametrize("line", [1, 3])
def test_a_bad_row_stops_the_run_or_is_counted(bench, bad, line):
    lines = [json.dumps(row) for row in PAIRS[:2]]
    lines.insert(line - 1, bad)
    with pytest.raises(UserError, match=f"a.jsonl, line {line}: "):
        bench.prepare("\n".join(lines))
    data = bench.prepare(skip_bad_rows=True)
    assert (data.read, len(data.arrays.examples), data.dropped) == (3, 2, {"bad row": 1}) and f"line {line}" in str(
        data.notes
    )
    assert len(bench.caches()) == 1


def test_losing_over_a_tenth_to_length_needs_the_option(bench):
    long = [{"prompt": TEXT * 10, "completion": "a"}]
    assert bench.prepare(PAIRS[:9] + long).dropped == {"too long": 1}
    for _ in ("cold", "warm"):
        with pytest.raises(UserError, match="a tenth of its 9 rows .*too long: 1.* --overlong"):
            bench.prepare(PAIRS[:8] + long)
    assert len(bench.prepare(overlong="drop").arrays.examples) == 8
    with pytest.raises(UserError, match="none of its 1 rows"):
        bench.prepare(long, overlong="drop")


@pytest.mark.parametrize("name, content", [("a.jsonl", ""), ("a.json", "[]"), ("a.csv", "text\n"), ("a.txt", " \n")])
def test_an_empty_source_is_an_error(bench, name, content):
    with pytest.raises(UserError, match="no rows"):
        bench.prepare(content, name)


def test_the_readers_notes_are_there_on_a_warm_start_too(bench):
    bench.write("Title\nPrompt;Completion\ncafé;yes\n".encode("cp1252"), "a.csv")
    for _ in ("cold", "warm"):
        assert all(note in str(bench.prepare(name="a.csv", encoding="cp1252").notes) for note in ("Title", "';'"))


def test_one_changed_byte_rebuilds_and_nothing_else_does(bench):
    template = bench.folder / "chat_template.jinja"
    template.write_text("{{ messages }}")
    bench.prepare(PAIRS)
    bench.prepare(PAIRS, seed=1, dedup=True, learning_rate=1.0)
    assert len(bench.caches()) == 1
    changes = [("a.jsonl", "fox 7", "fox 8"), ("tokenizer.json", "<pad>", "<pat>"), (template.name, "s }", "s_}")]
    for count, (name, old, new) in enumerate(changes, 2):
        bench.write((bench.folder / name).read_bytes().replace(old.encode(), new.encode()), name)
        bench.prepare()
        assert len(bench.caches()) == count
    bench.prepare(train_on_inputs=True)
    assert len(bench.caches()) == 5


def test_encoding_sees_only_the_options_that_are_in_the_key(bench, monkeypatch):
    encode, seen = encoding.encode, set()

    def watched(rows, shape, tok, options):
        seen.add(options)
        return encode(rows, shape, tok, options)

    monkeypatch.setattr(encoding, "encode", watched)
    bench.prepare(PAIRS, seed=1, min_length=2)
    bench.prepare(TEXT, "a.txt")
    bench.prepare(name="a.txt", max_seq_length=32)
    assert seen == {Options(max_seq_length=64, min_length=2), Options(max_seq_length=None)}
    assert len(bench.caches()) == 2


EDITS = """
import importlib, shutil, sys
sys.path[:] = [entry for entry in sys.path if entry != sys.argv[2]]
import cache_bench

def show():
    print(cache_bench.prepare_pairs(sys.argv[1]).folder)

def edit(name):
    with open(name, "a") as file:
        file.write("# edited")
    show()

show()
importlib.import_module("extras.sources.splits")
edit("losses.py")
edit("support/rows/encoding.py")
edit("extras/sources/table_files.py")
edit("extras/sampling/prompt_rows.py")
shutil.rmtree("extras")
for name in [name for name in sys.modules if name.startswith("extras")]:
    del sys.modules[name]
cache_bench.cache.SMALL_SOURCE = 0  # with no workers, a large source is encoded all the same
show()
"""


def test_the_key_follows_the_code_that_encodes_and_outlives_the_extras(bench):
    bench.write(PAIRS)
    copy = copy_product(bench.folder / "copy")
    shutil.copy(ROOT / "tests" / "cache_bench.py", copy)
    command = [sys.executable, "-c", EDITS, bench.folder, ROOT]
    first, *later = subprocess.check_output(command, cwd=copy, text=True).splitlines()
    assert first == later[0] == str(bench.prepare().folder) and len(set(later)) == 5


def test_a_bad_row_leaves_no_thread_behind(bench, monkeypatch):
    monkeypatch.setattr(cache, "SMALL_SOURCE", 0)
    before = set(threading.enumerate())
    with pytest.raises(UserError, match="line 2") as caught:  # which keeps the traceback, as a notebook does
        bench.prepare([PAIRS[0], {"prompt": "a"}, *PAIRS * 200], dataset_num_proc=1)
    started = set(threading.enumerate()) - before
    assert caught.tb and not [thread for thread in started if "ThreadPool" in thread.name]


def test_a_huge_source_is_known_by_its_time(bench, monkeypatch):
    monkeypatch.setattr(cache, "HASH_WHOLE", 10)
    bench.prepare(TEXT * 2000 + "a", "a.txt")
    assert bench.prepare(TEXT * 2000 + "b", "a.txt").arrays.tokens[-2] == bench.ids("b")[0]


@pytest.mark.parametrize("part", ["tokens", "about.json"])
def test_a_damaged_cache_is_rebuilt(bench, part):
    expected = ids_of(bench.prepare(PAIRS))
    (bench.caches()[0] / part).write_text("{")
    assert ids_of(bench.prepare()) == expected


def test_a_full_disk_leaves_no_cache(bench, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UserError, match="No space left.*--cache_dir"):
        bench.prepare(PAIRS)
    assert not bench.caches() and not bench.temporaries()


# A process that says when it builds, and pauses at one call until its standard input closes.
CHILD = """
import errno, fcntl, os, pathlib, sys
sys.path.append("tests")
import cache_bench
from support.rows import encoding

folder, pause, locks = sys.argv[1:]
owner = {"encode": encoding, "fsync": os, "replace": pathlib.Path}[pause]
real, paused = getattr(owner, pause), []

def pausing(*arguments, **named):
    if not paused:
        paused.append(os.write(2, b"building\\n"))
        sys.stdin.read()
    return real(*arguments, **named)

def no_locks(*_):
    raise OSError(getattr(errno, locks), "no locks here")

setattr(owner, pause, pausing)
fcntl.flock = no_locks if locks else fcntl.flock
print(cache_bench.prepare_pairs(folder).arrays.tokens.tolist())
"""


@pytest.fixture
def start(bench):
    children = []

    def start(pause, locks=""):
        command = [sys.executable, "-c", CHILD, str(bench.folder), pause, locks]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        children.append(subprocess.Popen(command, cwd=ROOT, text=True, **pipes))
        return children[-1]

    bench.write(PAIRS)
    yield start
    for child in children:
        with child:
            child.kill()


def finish(children):
    for child in children:
        child.stdin.close()
    return [json.loads(child.stdout.read()) for child in children]


@pytest.mark.parametrize("count", [3, pytest.param(8, marks=pytest.mark.slow)])
def test_several_processes_prepare_once(bench, start, count):
    children = [start("encode") for _ in range(count)]
    said = sorted(child.stderr.readline().split()[0] for child in children)
    assert said == ["Waiting"] * (count - 1) + ["building"]
    assert finish(children) == [bench.prepare().arrays.tokens.tolist()] * count
    assert not any("building" in child.stderr.read() for child in children) and len(bench.caches()) == 1


@pytest.mark.parametrize("pause", ["encode", "fsync", "replace"])
def test_a_killed_builder_leaves_nothing_that_passes_for_a_cache(bench, start, pause):
    child = start(pause)
    assert child.stderr.readline() == "building\n"
    child.kill()
    child.wait()
    assert bench.temporaries() and not bench.caches()
    assert len(bench.prepare().arrays.examples) == 20 and len(bench.caches()) == 1 and not bench.temporaries()


@pytest.mark.parametrize("locks", ["ENOSYS", pytest.param("ENOLCK", marks=pytest.mark.slow)])
def test_without_locks_nobody_waits(bench, start, locks):
    children = [start("replace", locks) for _ in range(3)]
    assert [child.stderr.readline() for child in children] == ["building\n"] * 3
    children.pop().kill()
    assert finish(children) == [bench.prepare().arrays.tokens.tolist()] * 2


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
@pytest.mark.parametrize("padding", ["eos", "pad", "all ones"])
def test_tokens_files(bench, dtype, padding):
    pad = {"eos": 0, "pad": 1, "all ones": np.iinfo(dtype).max}[padding]
    rows = np.array([[5, 0, pad, pad, pad], [5, 6, 0, 7, 0], [pad] * 5, [5, 6, 0, 8, 9]], dtype)
    options = {"max_seq_length": 5, "token_dtype": dtype, "pad": "<pad>" if padding == "pad" else ""}
    data = bench.prepare(rows, "a.tokens", **options)
    assert ids_of(data) == [[[5, 0]], [[5, 6, 0], [7, 0]], [[5, 6, 0], [8, 9]]]
    assert data.arrays.examples["targets"].tolist() == [1, 3, 3] and data.dropped == {"empty": 1}
    assert not len(data.arrays.tokens) and not len(data.arrays.weights)
    joined = bench.prepare(name="a.tokens", cross_document_attention=True, **options)
    assert ids_of(joined) == [[[5, 0]], [[5, 6, 0, 7, 0]], [[5, 6, 0, 8, 9]]]


def test_a_large_vocabulary_means_wide_ids_that_do_not_wrap(bench):
    vocab = {END: 0} | {f"w{index}": index for index in range(1, 65_537)}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "w1")).save(str(bench.folder / "tokenizer.json"))
    row = [65_535, 65_536, 0]
    assert ids_of(bench.prepare(np.array(row, "<u4"), "a.tokens", max_seq_length=3)) == [[row]]
    assert ids_of(bench.prepare([{"input_ids": row}])) == [[row]]


@pytest.mark.parametrize(
    "ids, message",
    [
        (np.array([5, 6, 7], "<u2"), "not whole rows"),
        (np.array([], "<u2"), "not whole rows"),
        (np.array([5, 6, 7, 0, 5, 999, 0, 0], "<u2"), "line 2: id 999"),
        (np.arange(5, 25, dtype="<u4"), "32 bits wide"),
    ],
)
def test_a_tokens_file_of_another_layout_is_refused(bench, ids, message):
    with pytest.raises(UserError, match=message):
        bench.prepare(ids, "a.tokens", max_seq_length=4)


@pytest.mark.parametrize("name", ["tokens", "weights", "sequences", "examples"])
def test_an_array_that_was_zeroed_is_made_again(bench, name):
    wanted = [[(s.ids.tolist(), s.weights.tolist()) for s in bench.prepare(PAIRS).example(n)] for n in range(20)]
    [path] = bench.folder.glob(f"cache/prepared/*/arrays/{name}")
    path.write_bytes(bytes(path.stat().st_size))
    assert [[(s.ids.tolist(), s.weights.tolist()) for s in bench.prepare().example(n)] for n in range(20)] == wanted


@pytest.mark.parametrize("now", [np.arange(128, dtype="<u2")[::-1], np.arange(8, dtype="<u2")], ids=["other", "short"])
def test_a_tokens_file_that_changes_during_a_run_is_noticed(bench, now):
    prepared = bench.prepare(np.arange(128, dtype="<u2").tobytes(), "a.tokens")
    assert ids_of(prepared)[1] == [list(range(64, 128))]
    bench.write(now.tobytes(), "a.tokens")
    with pytest.raises(UserError, match="has changed since it was prepared"):
        prepared.example(1)


def allow_256_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))


@pytest.mark.slow
def test_three_hundred_sources_train_with_256_file_descriptors(tmp_path, llama):
    (tmp_path / "data").mkdir()
    for number in range(300):
        np.random.default_rng(number).integers(0, 256, 8).astype("<u2").tofile(tmp_path / "data" / f"{number}.tokens")
    options = {"model": llama, "data": tmp_path / "data", "block_size": 8, "batch_size": 300}
    tiny.train(**options, output_dir=tmp_path / "out", before=allow_256_files)
    assert tiny.logged(tmp_path / "out", "tokens") == [2400]
