"""Finding files and reading rows, against what the standard library and pyarrow wrote."""

import csv
import datetime
import gzip
import io
import json
import random
import re
import tracemalloc
from collections import Counter
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import BadRow, UserError
from support.command_line import parse
from support.options import Options
from support.rows import readers, sources
from support.rows.messages import as_text

END = "<|endoftext|>"
ROWS = [{"prompt": "Café, “naïve”; €5", "completion": 'He said "hi"\nand left'}, {"prompt": "007", "completion": "NA"}]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows([list(rows[0]), *(row.values() for row in rows)])
    return out.getvalue()


def stream(folder, name, content=None, notes=None, **options):
    path = folder / name
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return readers.rows(sources.locate(str(path), folder), Options(**options), END, notes)


def values(*args, **options):
    return [row.value for row in stream(*args, **options)]


def names(source, folder):
    return [str(file.path.relative_to(folder)) for file in sources.locate(str(source), folder)]


def touch(folder, *paths):
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text("{}")


CONTAINERS = {
    "lines.jsonl": jsonl(ROWS),
    "lines.json": jsonl(ROWS),
    "array.json": json.dumps(ROWS, ensure_ascii=False, indent=2),
    "array.jsonl": json.dumps(ROWS, ensure_ascii=False),
    "indented.jsonl": "\n".join(json.dumps(row, ensure_ascii=False, indent=2) for row in ROWS),
    "lines.txt": jsonl(ROWS),
    "array.txt": json.dumps(ROWS, ensure_ascii=False, indent=2),
    "commas.txt": table(ROWS),
    "commas.csv": table(ROWS),
    "semicolons.CSV": table(ROWS, delimiter=";"),
    "quoted.csv": table(ROWS, quoting=csv.QUOTE_ALL),
    "tabs.tsv": table(ROWS, delimiter="\t"),
}
SAVES = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_way_of_saving_reads_as_the_clean_file(tmp_path, name):
    for how, save in SAVES.items():
        assert values(tmp_path, name + ".gz" * (how == "gzip"), save(CONTAINERS[name])) == ROWS, how


@pytest.mark.parametrize("name, write", [("a.jsonl", jsonl), ("a.csv", table)])
def test_unicode_line_breaks_stay_inside_a_string(tmp_path, name, write):
    rows = [{"prompt": "a\u2028b\x85c\x0cd", "completion": "e"}]
    assert values(tmp_path, name, write(rows)) == rows


def test_rows_know_their_lines(tmp_path):
    assert [row.line for row in stream(tmp_path, "a.jsonl", "\n{}\n\n{}\n")] == [2, 4]
    assert [row.line for row in stream(tmp_path, "a.json", json.dumps(ROWS, indent=1))] == [2, 6]
    assert [row.line for row in stream(tmp_path, "a.csv", "Title\n\n" + table(ROWS))] == [4, 6]
    assert [row.line for row in stream(tmp_path, "a.txt", "a\n\n\nb\nc\n\nd", text_split="paragraph")] == [1, 4, 7]


def test_any_number_of_blank_lines_may_come_before_a_header(tmp_path):
    assert values(tmp_path, "a.csv", "\n" * 99 + table(ROWS)) == ROWS


def test_a_bare_chat_is_one_row(tmp_path):
    assert values(tmp_path, "a.jsonl", jsonl([CHAT, CHAT])) == [CHAT, CHAT]
    assert values(tmp_path, "a.json", json.dumps(CHAT, indent=2)) == [CHAT]
    assert values(tmp_path, "a.json", json.dumps([CHAT, CHAT])) == [CHAT, CHAT]


@pytest.mark.parametrize("text", ['{"a": 1} is an object.\n', "[1] See\n", "{braces}\n", "Text, input, output\n"])
def test_prose_that_only_starts_like_rows_is_text(tmp_path, text):
    assert values(tmp_path, "a.txt", text) == [{"text": text}]


def test_json_lines_inside_a_fence_are_not_prose(tmp_path):
    fence, *rows, _ = values(tmp_path, "a.txt", f"```json\n{jsonl(ROWS * 2)}```\n")
    assert isinstance(fence, BadRow) and rows == ROWS * 2


@pytest.mark.parametrize("name", CONTAINERS)
def test_rows_and_characters_may_straddle_blocks(tmp_path, monkeypatch, name):
    for block in range(40, 60):
        monkeypatch.setattr(readers, "BLOCK", block)
        assert values(tmp_path, name, SAVES["crlf"](CONTAINERS[name])) == ROWS


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("name", CONTAINERS)
def test_another_encoding_is_read_only_when_it_is_named(tmp_path, name, encoding):
    assert values(tmp_path, name, CONTAINERS[name].encode(encoding), encoding=encoding) == ROWS
    with pytest.raises(UserError, match=rf"{name}, line \d: .*--encoding"):
        values(tmp_path, name, skip_bad_rows=True)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt"])
@pytest.mark.parametrize("word, encoding", [("Dziękuję", "cp1250"), ("Привет", "cp1251"), ("안녕하세요", "cp949")])
def test_a_late_byte_that_does_not_decode_is_named_by_its_line(tmp_path, name, word, encoding):
    rows = [{"text": "a" * 1000}] * 1100 + [{"text": word}]
    text = jsonl(rows) if name == "a.jsonl" else table(rows)
    with pytest.raises(UserError, match=f"{name}, line {len(text.splitlines())}: .*--encoding"):
        values(tmp_path, name, text.encode(encoding))
    assert word in values(tmp_path, name, encoding=encoding)[-1]["text"]


def test_a_bom_is_no_text_and_an_unknown_encoding_is_named(tmp_path):
    assert values(tmp_path, "a.txt", "\ufeffword".encode("utf-16-be"), encoding="utf-16-be") == [{"text": "word"}]
    with pytest.raises(UserError, match="--encoding klingon is unknown"):
        parse(["--encoding", "klingon"])


@pytest.mark.parametrize("text", ["déjà vu", "\ufeffword"])
def test_a_file_in_utf_8_is_not_garbled_by_the_encoding_of_another(tmp_path, text):
    with pytest.raises(UserError, match="a.txt is UTF-8, which --encoding cp1252 would garble"):
        values(tmp_path, "a.txt", text.encode(), encoding="cp1252")


@pytest.mark.parametrize(
    "line, reason",
    [
        (b'{"text": "cut of', "not valid JSON"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        (b'{"a": [{"\\ud83d": 1}]}', "surrogate"),
        (b'"a string"', "a row is an object"),
        (b'{"a": ' + b"[" * 64 + b"]" * 64 + b"}", "64 levels"),
        (b"[" * 100_000, "64 levels"),
        (json.dumps({"messages": CHAT * 501}).encode(), "1,000 messages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_a_bad_row_and_reading_goes_on(tmp_path, line, reason):
    good = jsonl(ROWS[:1]).encode()
    first, bad, last = stream(tmp_path, "a.jsonl", good + line + b"\n" + good)
    assert isinstance(bad.value, BadRow) and reason in str(bad.value) and bad.line == 2
    assert first.value == last.value == ROWS[0]


def test_rows_at_the_limits_are_read(tmp_path):
    rows = [{"messages": CHAT * 500}, {"input_ids": [1] * 5000}, {"a": json.loads("[" * 63 + "]" * 63)}]
    assert values(tmp_path, "a.jsonl", jsonl(rows)) == rows


@pytest.mark.parametrize("name, start", [("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", "text\n")])
def test_an_endless_row_is_refused_in_little_memory(tmp_path, name, start):
    content = gzip.compress(start.encode()) + gzip.compress(b"a" * (1 << 20)) * 1024
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="16 MiB"):
            raise next(stream(tmp_path, name + ".gz", content)).value
        assert tracemalloc.get_traced_memory()[1] < 200 << 20
    finally:
        tracemalloc.stop()


def test_reading_goes_on_after_a_row_that_is_too_big(tmp_path):
    big, small = stream(tmp_path, "a.jsonl", jsonl([{"text": "a" * (19 << 20)}, ROWS[0]]))
    assert "16 MiB" in str(big.value) and (small.line, small.value) == (2, ROWS[0])


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.json", '[\n{"a": 1},\n{"a" 2}\n]', "a.json cannot be read: line 3: not valid JSON"),
        ("a.json", '[\n{"a": 1},\n', "a.json cannot be read: line 3"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "a.parquet, line 1: .*git lfs pull"),
        ("a.jsonl.gz", gzip.compress(jsonl(ROWS).encode())[:-12], "a.jsonl.gz cannot be read"),
        ("a.xlsx", "PK\x03\x04", "unknown file type"),
        ("a.csv", "text,text\na,b\n", "two columns"),
    ],
    ids=["syntax", "unclosed", "lfs", "gzip", "xlsx", "columns"],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        values(tmp_path, name, content)


def test_cells_are_text_as_typed(tmp_path):
    rows = [{"prompt": cell, "completion": "x"} for cell in ("", "NA", "null", "007", " a ", "1e3", "b" * 200_000)]
    assert values(tmp_path, "a.csv", table(rows)) == rows


def test_the_csv_modules_own_limit_is_left_as_it_was(tmp_path):
    limit, rows = csv.field_size_limit(), [{"text": "a" * 200_000}] * 2
    for row in stream(tmp_path, "a.csv", table(rows)):
        assert row.value == rows[0] and csv.field_size_limit() == limit < 200_000


@pytest.mark.parametrize("title", ["My data\n", "My data;\n;\n", "sep=;\n", "Data, March; draft\nBy me\n\n"])
def test_a_title_is_skipped_and_noted(tmp_path, title):
    notes = Counter()
    assert values(tmp_path, "a.csv", title + table(ROWS, delimiter=";") + ";\n", notes) == ROWS
    assert title.split("\n")[0] in str(notes) and "';'" in str(notes)


@pytest.mark.parametrize(
    "content, rows",
    [
        ("text\nOne, two\nThree; four\n", [{"text": "One, two"}, {"text": "Three; four"}]),
        ('text\n"One, two"\n', [{"text": "One, two"}]),
        ("Report\nQ,A\na,b\nc,d\n", [{"Q": "a", "A": "b"}, {"Q": "c", "A": "d"}]),
        (",Q,A,,\n0,a,b,,\n", [{"Q": "a", "A": "b"}]),
        ("Q,kind\na,text\nb,question\n", [{"Q": "a", "kind": "text"}, {"Q": "b", "kind": "question"}]),
        ('Q, A\na, "b, c"\n', [{"Q": "a", "A": "b, c"}]),
        ("Q,A\na,b\nQ,A\nc,d\n", [{"Q": "a", "A": "b"}, {"Q": "c", "A": "d"}]),
        ('Q\tA\n"Yes," she said\t"no\nc\td"\n', [{"Q": '"Yes," she said', "A": '"no'}, {"Q": "c", "A": 'd"'}]),
    ],
)
def test_headers_and_dialects(tmp_path, content, rows):
    assert values(tmp_path, "a.csv", content, columns=("prompt=Q",)) == rows


@pytest.mark.parametrize(
    "content, cause",
    [
        ("Q,A\na,b\n", "no known column name .*'Q,A'.*--columns"),
        ("Text\nprompt;completion\na;b\n", "line 1 may be its header, or a title"),
        ("Q,kind\na,text\nb,question\n", "may be line 1 or 2.*--columns"),
        ("prompt,id;completion\na,b;c\n", "under both ',' and ';'"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(UserError, match=f"a.csv cannot be read: .*{cause}"):
        values(tmp_path, "a.csv", content)


PIECES = [
    "a",
    "é",
    " ",
    '"',
    '""',
    ",",
    ";",
    "\t",
    "|",
    "\n",
    "\r\n",
    "\\",
    "'",
    "NA",
    "| Input | Output |\n",
    "text",
    "\x1f",
]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("writer", ["csv", "csv, all quoted", "pandas"])
def test_what_csv_or_pandas_wrote_comes_back_unchanged(tmp_path, delimiter, writer):
    rng = random.Random(0)
    for _ in range(150):
        columns = rng.choice([["prompt", "completion"], ["id", "text"], ["Q", "question", "answer"], ["text"]])
        cells = [["".join(rng.choices(PIECES, k=rng.randint(0, 6))) for _ in columns] for _ in range(rng.randint(1, 5))]
        rows = [dict(zip(columns, [*row[:-1], row[-1] + rng.choice('x"')])) for row in cells]
        rows.append(dict.fromkeys(columns, "a\nb"))  # which shows that no editor has changed the file's line ends

        out = io.StringIO()
        if writer == "pandas":
            pytest.importorskip("pandas").DataFrame(rows).to_csv(out, sep=delimiter, index=len(columns) > 1)
        else:
            quoting = csv.QUOTE_MINIMAL if writer == "csv" else csv.QUOTE_ALL
            csv.writer(out, delimiter=delimiter, quoting=quoting).writerows([columns, *map(dict.values, rows)])
        assert values(tmp_path, "a.tsv" if delimiter == "\t" else "a.csv", out.getvalue()) == rows, out.getvalue()


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "lines",
    ['a|"b\nc|2"', 'a|"Yes, b\nc|d\n\ne|2"\nf|"g\nh"', '"a|b\nc|d"', '"a|b\nc"|d', '"x|y"|"b\nc|d"'],
)
def test_stray_quotes_do_not_merge_rows(tmp_path, delimiter, lines):
    _, merged, *_ = stream(tmp_path, "a.csv", f"prompt|completion\nx|y\n{lines}\n".replace("|", delimiter))
    assert isinstance(merged.value, BadRow) and "one row of lines 3 to" in str(merged.value)


@pytest.mark.parametrize(
    "cells, quoting",
    [
        (["Dear Bo\nThanks, Al"], csv.QUOTE_MINIMAL),
        (["Total:\nRent $1,200\nFood $1,050"], csv.QUOTE_MINIMAL),
        (["x = 1\nprint(x,2)"], csv.QUOTE_MINIMAL),
        (["a,b\n1,2\n3,4"], csv.QUOTE_MINIMAL),
        (["def f():\n  return g(a,b)", "one\ntwo"], csv.QUOTE_MINIMAL),
        (["Here:\na,b\n1,2"], csv.QUOTE_ALL),
    ],
)
def test_a_cell_of_several_lines_is_not_taken_for_stray_quotes(tmp_path, cells, quoting):
    rows = [{"prompt": "Write", "completion": cell} for cell in cells]
    assert values(tmp_path, "a.csv", table(rows, quoting=quoting)) == rows


@pytest.mark.parametrize("line", ["a,b,c", '"a,b', '"a" b,c'])
def test_a_cell_is_never_lost_or_moved(tmp_path, line):
    *_, row = stream(tmp_path, "a.csv", f"prompt,completion\nx,y\n{line}\n")
    assert isinstance(row.value, BadRow) and row.line == 3


@pytest.mark.parametrize("form", ["parquet", "file", "stream"])
def test_column_stores_leave_out_nulls(tmp_path, form):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [{"messages": [CHAT[0], CHAT[1] | {"weight": 0}], "tools": "[]"}, {"messages": CHAT}] * 100
    data, name = arrow.Table.from_pylist(rows), "a.parquet" if form == "parquet" else "a.arrow"
    if form == "parquet":
        parquet.write_table(data, tmp_path / name, row_group_size=70)
    else:
        with getattr(arrow.ipc, f"new_{form}")(tmp_path / name, data.schema) as writer:
            writer.write_table(data, max_chunksize=70)
    assert [(row.line, row.value) for row in stream(tmp_path, name)] == list(enumerate(rows, 1))
    with pytest.raises(UserError, match="cannot be read"):
        values(tmp_path, name, (tmp_path / name).read_bytes()[:1000])


def test_a_save_to_disk_folder(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    assert values(tmp_path, "saved") == ROWS


def test_a_saved_folder_is_the_shards_of_its_last_save(tmp_path):
    datasets = pytest.importorskip("datasets")
    whole = datasets.Dataset.from_list(ROWS * 2)
    datasets.DatasetDict(train=whole, extra=whole).save_to_disk(tmp_path / "d", num_shards={"train": 2, "extra": 1})
    datasets.DatasetDict(train=whole.select([1])).save_to_disk(tmp_path / "d")
    assert datasets.load_from_disk(tmp_path / "d")["train"].to_list() == ROWS[1:]
    for source in ("d", "d/train", "d/train/*.arrow"):
        assert values(tmp_path, source) == ROWS[1:]
    assert [
        row.value for row in readers.rows(sources.locate(f"local://{tmp_path}/d", tmp_path), Options(), END)
    ] == ROWS[1:]

    (tmp_path / "d/train/data-00000-of-00001.arrow").unlink()
    with pytest.raises(UserError, match="lists data-00000-of-00001.arrow, which is not there"):
        values(tmp_path, "d")


def test_json_columns_are_decoded(tmp_path):
    datasets = pytest.importorskip("datasets")
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"a": None}}]}
    rows = [
        {"reply": 'caf\u00e9 "x"\n', "messages": [CHAT[0], call], "inner": {"mixed": [1], "text": '"a"'}},
        {"reply": 4.5, "messages": CHAT, "inner": {"mixed": "b", "text": "[]"}},
    ]
    mixed = datasets.Json()
    features = {
        "reply": mixed,
        "messages": datasets.List(mixed),
        "inner": {"mixed": mixed, "text": datasets.Value("string")},
    }
    data = datasets.Dataset.from_list(rows, features=datasets.Features(features))
    data.save_to_disk(tmp_path / "saved")
    data.to_parquet(tmp_path / "a.parquet")
    assert values(tmp_path, "saved") == values(tmp_path, "a.parquet") == list(data) == rows


@pytest.mark.parametrize(
    "value, kind, text",
    [
        ("é".encode(), None, "é"),
        (datetime.date(2025, 1, 2), None, "2025-01-02"),
        (datetime.datetime(2025, 1, 2, 3, 4, 5), None, "2025-01-02T03:04:05"),
        (datetime.time(3, 4), None, "03:04:00"),
        (Decimal("0.00000010"), None, "0.00000010"),
        (0.1, "float32", "0.1"),
        (float("nan"), None, None),
        (float("nan"), "float32", None),
        (b"\xff", None, BadRow),
        (datetime.timedelta(1), None, BadRow),
    ],
)
def test_a_column_stores_values_are_not_spelled_as_python_does(tmp_path, value, kind, text):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    column = arrow.array([value], kind)
    columns = {
        "plain": column,
        "nested": arrow.ListArray.from_arrays([0, 1], arrow.StructArray.from_arrays([column], "a")),
    }
    parquet.write_table(arrow.table(columns), tmp_path / "a.parquet")
    [row] = values(tmp_path, "a.parquet")
    for found in (row.get("plain"), row["nested"][0].get("a")):
        if text is BadRow:
            with pytest.raises(BadRow, match="is not text"):
                as_text(found)
        else:
            assert (found and as_text(found)) == text


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    parts=st.lists(st.sampled_from(["word ", "é" * 150, "a b. " * 150, "\n", "\n\n", " \n", END]), max_size=25),
    split=st.sampled_from(["file", "line", "paragraph"]),
    block=st.integers(50, 900),
)
def test_pieces_add_up_to_the_documents(tmp_path_factory, parts, split, block):
    text, documents = "".join(parts), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "BLOCK", block)
        patch.setattr(readers, "PIECE", 600)  # half a piece must cover the 256 characters in which a separator waits
        rows = list(stream(tmp_path_factory.getbasetemp(), "pieces.txt", text, text_split=split))
    for row in rows:
        documents += [""] * row.first
        documents[-1] += row.value["text"]
    assert [row.first for row in rows] + [True] == [True] + [row.last for row in rows]
    assert all(len(row.value["text"]) <= block + 2 * 600 for row in rows)
    pattern = {"file": "", "line": "|\n", "paragraph": r"|\n( *\n)+|\n\Z"}[split].replace("(", "(?:")
    assert documents == [part for part in re.split(re.escape(END) + pattern, text) if part.strip()]


def test_a_document_with_markers_stays_whole(tmp_path):
    text = "Q: why? A: because. " * 100_000
    assert len(values(tmp_path, "a.txt", text)) > 1
    assert values(tmp_path, "a.txt", text, response_template="A:") == [{"text": text}]


def test_folders_and_globs(tmp_path):
    touch(tmp_path, "d[1]/b.jsonl", "d[1]/in/a.csv.gz", "d[1]/README.md", "d[1]/.git/c.json", "d[1]/x.png", "e.jsonl")
    assert names(tmp_path / "d[1]", tmp_path) == ["d[1]/b.jsonl", "d[1]/in/a.csv.gz"]
    assert "README.md, x.png" in sources.locate(str(tmp_path / "d[1]"), tmp_path)[0].notes[0]
    assert names(tmp_path / "**/*.jsonl", tmp_path) == ["d[1]/b.jsonl", "e.jsonl"]
    assert names(f"file://{tmp_path}/e.jsonl", tmp_path) == ["e.jsonl"]
    with pytest.raises(UserError, match="no such file"):
        names(tmp_path / "absent.jsonl", tmp_path)


HELD_OUT = """test.csv Test.jsonl qa_test.csv testset.csv myQATest.csv TESTDATA.csv test2.csv test/a.csv tests/a.csv
    a/valid/b.csv x_dev.csv devset.csv eval-1.csv holdout.csv held-out.csv HeldOut/a.csv train/test.csv"""


@pytest.mark.parametrize("held_out", HELD_OUT.split())
def test_a_held_out_file_is_not_trained_on_until_it_is_named(tmp_path, held_out):
    touch(tmp_path, "d/data.csv", f"d/{held_out}")
    for source in (tmp_path / "d", tmp_path / "d/**/*.*", f"local://{tmp_path}/d"):
        with pytest.raises(UserError, match="several splits"):
            names(source, tmp_path)
    assert names(tmp_path / "d" / held_out, tmp_path) == [f"d/{held_out}"]


def test_a_training_file_may_be_about_tests(tmp_path):
    touch(tmp_path, "train/math.csv", "train/unit_test_gen.csv", "d/train_math.csv", "d/train_unit_test_gen.csv")
    assert len(names(tmp_path / "train", tmp_path)) == len(names(tmp_path / "d", tmp_path)) == 2


def test_held_out_files_may_be_named_together(tmp_path):
    touch(tmp_path, "d/a_test.csv", "d/b_test.csv", "d/other.csv")
    assert len(names(tmp_path / "d/*_test.csv", tmp_path)) == 2
    assert len(sources.locate(str(tmp_path / "d"), tmp_path, for_training=False)) == 3
    touch(tmp_path, "d/train.csv")
    with pytest.raises(UserError, match="several splits"):
        sources.locate(str(tmp_path / "d"), tmp_path, for_training=False)


def test_words_that_hold_a_splits_name_are_not_splits(tmp_path):
    stems = [
        "train-0",
        "latest",
        "Contest",
        "testimony",
        "devices",
        "medieval",
        "values",
        "unit_tests",
        "threshold_out",
    ]
    touch(tmp_path, *(f"test/{stem}.csv" for stem in stems))
    assert len(names(tmp_path / "test", tmp_path)) == len(stems)


@pytest.mark.parametrize(
    "data, others",
    [
        ("data.jsonl", "notes.md requirements.txt requirements-dev.txt design.md evaluation.md test.py"),
        ("a.md b.txt", "NOTES.md requirements.txt CHANGELOG.md README.zh.md"),
        ("1/notes.md 2/notes.md intro.md", ""),
        ("notes.txt", "README.md"),
        ("a.jsonl b/c.jsonl", "a.jsonl.bz2 a.xlsx b.tar.gz"),
    ],
)
def test_a_folders_documents_and_packed_copies_are_passed_over(tmp_path, data, others):
    touch(tmp_path, *data.split(), *others.split())
    assert names(tmp_path, tmp_path) == data.split()


@pytest.mark.parametrize("other", ["b.jsonl.bz2", "b.csv.xz", "b.zst", "b.zip", "in/a.tar.gz", "b.xlsx", "urls.txt"])
def test_a_file_that_may_be_data_is_not_passed_over(tmp_path, other):
    touch(tmp_path, "a.jsonl", other)
    with pytest.raises(UserError, match=other):
        names(tmp_path, tmp_path)
    assert names(tmp_path / "*.jsonl", tmp_path) == ["a.jsonl"]


def test_a_broken_link_is_not_passed_over(tmp_path):
    touch(tmp_path, "d/a.jsonl")
    (tmp_path / "d/b.jsonl").symlink_to("gone")
    with pytest.raises(UserError, match="b.jsonl cannot be read"):
        values(tmp_path, "d")


@pytest.mark.skipif(not SHARED.is_dir(), reason="the public data in ../shared/data is absent")
def test_public_files_read_as_the_standard_library_reads_them():
    readers = {
        ".json": json.load,
        ".jsonl": lambda lines: map(json.loads, filter(str.strip, lines)),
        ".csv": csv.DictReader,
    }
    for path in [*(SHARED / "formats").iterdir(), *(SHARED / "bench").iterdir()]:
        if path.suffix in readers:
            with path.open(encoding="utf-8-sig") as file:
                assert values(path.parent, path.name, columns=("prompt=Q",)) == list(readers[path.suffix](file)), (
                    path.name
                )
