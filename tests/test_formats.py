"""Row shapes and length rules. Expected sequences are written out as text, with the targets in «»."""

import csv
import json
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import AutoTokenizer

from chats import (  # noqa: F401
    ALPACA,
    CHATS,
    GPT,
    HUMAN,
    MARKERS,
    ONE,
    PAIR,
    RAW,
    SIMPLE,
    TWO,
    base,
    bot,
    encode,
    instruct,
    marked,
    user,
)
from support import BadRow, UserError
from support.options import Options
from support.rows import encoding, readers, shapes
from tiny import SHARED, needs_shared
from tiny_tokenizers import STYLES, hub_folder, load, write_tokenizer


@pytest.mark.parametrize(("row", "options", "expected"), RAW)
def test_shapes_without_a_template(base, row, options, expected):
    result = encode(base, [row], **options)[0]
    assert marked(base, result) == expected
    assert [sequence.side for sequence in result.sequences] == list(range(len(expected)))


@pytest.mark.parametrize(("row", "options", "expected"), CHATS)
def test_shapes_through_a_template(instruct, row, options, expected):
    result = encode(instruct, [row], **options)[0]
    assert marked(instruct, result) == expected
    assert [sequence.side for sequence in result.sequences] == list(range(len(expected)))


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("prompt", "reply"), [("sun", "set"), ("sun\n", "\nset"), ("the ", "sun"), ("the", " sun")])
def test_the_prompt_keeps_its_ids_and_the_reply_its_text(tmp_path, style, prompt, reply):
    tok = load(write_tokenizer(tmp_path, style, wrap="<s> $A"))
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    ((ids, weights, _),) = encode(tok, [{"prompt": prompt, "completion": reply}])[0].sequences
    assert ids[weights == 0].tolist() == oracle.encode(prompt)
    assert oracle.decode(ids[weights > 0]) == reply + "</s>"


@pytest.mark.parametrize("style", STYLES)
def test_a_text_in_pieces_is_the_whole_text(tmp_path, style):
    tok, options = load(write_tokenizer(tmp_path, style, wrap="<s> $A")), Options(max_seq_length=2, min_length=3)
    pieces = ["the sunset", " is", "\nred", ""]
    rows = [SimpleNamespace(value={"text": text}, first=n == 0, last=n == 3) for n, text in enumerate(pieces)]
    results = encoding.encode(rows, shapes.find_shape(rows[0].value, options), tok, options)
    ids = np.concatenate([result.sequences[0].ids for result in results]).tolist()
    assert ids == [*AutoTokenizer.from_pretrained(tmp_path).encode("".join(pieces)), tok.eos_id]


def test_tokenized_rows(base):
    base.size = 70_000
    row = {"input_ids": [0, 5, 65_536, 7, 0], "labels": [0, 5, 65_536, -100, 0], "attention_mask": [0, 1, 1, 1, 0]}
    results = encode(base, [row, {"input_ids": "[4, 5]"}])
    found = [(ids.tolist(), weights.tolist()) for result in results for ids, weights, _ in result.sequences]
    assert found == [([5, 65_536, 7], [0, 1, 0]), ([4, 5], [0, 1])]


def test_a_message_weight_is_kept(instruct):
    weights = encode(instruct, [[user("q"), bot("r", weight=0.5)]])[0].sequences[0].weights
    assert weights[weights > 0].tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("row", "options", "reason"),
    [
        ({"text": " \n"}, {}, "empty"),
        ({"text": "x"}, {"min_length": 3}, "too short"),
        ({"text": "x"}, {"response_template": "A:"}, "no --response_template"),
        ({"prompt": "x" * 40, "completion": "y"}, {"max_seq_length": 16}, "too long"),
        ({"prompt": "x" * 40, "completion": "y"}, {"max_seq_length": 16, "overlong": "truncate"}, "too long"),
        ({"prompt": "x", "completion": "y", "label": False}, {}, "labelled false"),
        ({"input_ids": [1, 2], "labels": [1, -100]}, {}, "no target"),
        ({"input_ids": []}, {}, "no target"),
        ([user("q")], {}, "no target"),
        ({"prompt": "x", "chosen": "y", "rejected": "y"}, {}, "identical"),
        ({"prompt": "x", "chosen": "y", "rejected": "y</s>"}, {}, "identical"),
        ({"chosen": TWO, "rejected": TWO}, {}, "identical"),
        ({"prompt": "x", "chosen": "y", "rejected": " "}, {}, "empty"),
        ({"chosen": TWO, "rejected": TWO[:3]}, {}, "empty"),
        ({"prompt": [user("q")], "chosen": [bot("")], "rejected": [bot("x")]}, {}, "empty"),
        ({"prompt": "x", "chosen": "y", "rejected": "z" * 9}, {"max_seq_length": 4}, "too long"),
        ({"prompt": "x", "chosen": "yyy1", "rejected": "yyy2"}, {"max_seq_length": 4, "overlong": "truncate"}, "past"),
    ],
)
def test_dropped_rows(instruct, row, options, reason):
    result = encode(instruct, [row], **options)[0]
    assert result.sequences == [] and reason in result.notes[0]


@pytest.mark.parametrize(
    ("row", "limit", "overlong", "expected"),
    [
        ({"prompt": "x", "completion": "yyy"}, 5, None, "x«yyy</s>»"),
        ({"prompt": "x", "completion": "yyy"}, 4, "truncate", "x«yyy»"),
        (TWO, 15, None, "u:q<e>a:«r<e>»"),
        (TWO, 15, "truncate", "u:q<e>a:«r<e>»"),
        (TWO * 250, 15, None, "u:q<e>a:«r<e>»"),
        (TWO, 7, "truncate", "u:q<e>a:«r»"),
    ],
)
def test_length(instruct, row, limit, overlong, expected):
    result = encode(instruct, [row], max_seq_length=limit, overlong=overlong)[0]
    assert marked(instruct, result) == [expected]
    is_cut = "</s>" not in expected
    assert bool(result.notes) == is_cut
    assert isinstance(encode(instruct, [row], max_seq_length=limit, overlong="error")[0], BadRow) == is_cut


GOOD = {"prompt": "a", "completion": "b"}


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        (GOOD, {"prompt": "a", "completion": None}, "'completion' is missing or null"),
        (GOOD, {"prompt": "a", "completion": "\ud800"}, "surrogate"),
        (GOOD, {"prompt": [user("a")], "completion": "b"}, "should be text"),
        (GOOD, 7, "should be an object"),
        (GOOD | {"label": True}, GOOD | {"label": "maybe"}, "true or false"),
        ({"text": "a"}, {"text": ["a"]}, "should be text"),
        ({"input_ids": [1, 2]}, {"input_ids": [1, 2**40]}, "outside the vocabulary"),
        ({"input_ids": [1, 2]}, {"input_ids": [1, -1]}, "outside the vocabulary"),
        ({"input_ids": [1, 2]}, {"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [1, 2]}, {"input_ids": [1, 2], "labels": [2]}, "one length"),
        ({"input_ids": [1, 2]}, {"input_ids": [1, 2], "labels": [2, -100]}, "shifted"),
        ({"chosen": "a b", "rejected": "a c"}, {"chosen": "b", "rejected": "c"}, "no prompt"),
        ({"chosen": "a b", "rejected": "a c"}, {"chosen": {"a": 1}, "rejected": "c"}, "should be text"),
        ({"chosen": TWO[:2], "rejected": [user("q"), bot("x")]}, {"chosen": TWO[:2], "rejected": TWO[2:]}, "part at"),
        (TWO, TWO * 251, "1,004 messages"),
        (TWO, [user("q"), {"role": "assistant", "content": None}], "needs a role and content"),
        (TWO, [user("q"), bot("r", weight="high")], "weight"),
        (TWO, [user("q"), bot("r", weight=-1)], "0 or more"),
        (TWO, [user([{"type": "image_url", "image_url": {}}]), bot("r")], "image_url"),
        (TWO, [user("\udc00"), bot("r")], "surrogate"),
        (TWO, ["q", "r"], "should be an object"),
        (TWO, {"messages": "[{"}, "valid JSON"),
    ],
)
def test_a_bad_row_leaves_its_neighbours_alone(instruct, good, bad, message):
    before, error, after = encode(instruct, [good, bad, good])
    assert isinstance(error, BadRow) and message in str(error)
    assert marked(instruct, before) == marked(instruct, after) != []


TALK = {"messages": TWO[:2]}
TASK = {"instruction": "Name a tree.", "input": "A tall one.", "output": "Oak."}
SIDES = {"prompt": "a", "chosen": "b", "rejected": "c"}


@pytest.mark.parametrize(
    ("row", "more"),
    [
        ({"input": "red", "output": "rouge"}, {"prompt": "Translate:"}),
        ({"input": "red", "output": "rouge"}, {"prompt": "Translate: red"}),
        ({"question": "Who?", "answer": "Al"}, {"text": "Al came."}),
        ({"question": "Sum?", "answer": "4"}, {"response": "2 and 2 make 4"}),
        ({"text": "Is it yes or no?"}, {"completion": "yes"}),
        ({"text": "Is it so?"}, {"answer": "yes"}),
        ({"text": "Is it so?"}, {"system": "Be brief."}),
        (GOOD, {"context": "A passage."}),
        (GOOD, {"context": TWO}),
        (GOOD, {"documents": [{"text": "A passage."}]}),
        (GOOD, {"rejected": "c"}),
        (TASK, {"context": "A passage."}),
        (TALK, {"context": TWO[2:]}),
        (TALK, {"response": "more"}),
        ({"messages": TWO[:3]}, {"answer": "more"}),
        ({"messages": [{"role": "system", "content": "Be long."}, *TWO]}, {"system_prompt": "Be brief."}),
        (SIDES, {"context": "A passage."}),
        (SIDES, {"question": "Why?"}),
        *[(row, {"label": 0}) for row in (GOOD, TALK, TASK, SIDES)],
        *[(GOOD, {"label": label}) for label in ("0", 0.0, -1, "No", "bad")],
        (GOOD | {"completion": "No."}, {"label": False}),
        (SIDES, {"label": False}),
        (GOOD, {"weight": 0.5}),
        ({"text": "a"}, {"sample_weight": "2"}),
    ],
)
def test_a_known_key_that_would_be_lost_is_refused_in_any_row(instruct, row, more):
    [key] = more
    good, bad = encode(instruct, [row, row | more])
    assert isinstance(bad, BadRow) and f"'{key}'" in str(bad) and f"--columns {key}=" in str(bad)
    [ignoring] = encode(instruct, [row | more], columns=(f"{key}=",))
    assert marked(instruct, ignoring) == marked(instruct, good) != []


@pytest.mark.parametrize(
    ("row", "more"),
    [
        (TALK, {"prompt": "Q ", "prompt_id": "1f"}),
        (TALK, {"text": "<|user|>q<|assistant|>r"}),
        (TALK, {"instruction": "q", "response": "r", "answer": 7}),
        ({"chosen": TWO[:2], "rejected": [user("q"), bot("x")]}, {"prompt": "q", "messages": TWO[:2], "question": "q"}),
        (TASK, {"text": "### Instruction:\nName a tree.\n\n### Input:\nA tall one.\n\n### Response:\nOak."}),
        (TASK, {"prompt": "Task: Name a tree. Given: A tall one. Reply:", "context": "", "history": []}),
        (GOOD, {"answer": "7", "label": 1, "weight": 1.0, "loss": 2.3}),
        (GOOD, {"label": "sports", "weight": "5 kg", "tools": [{"name": "f"}]}),
        ({"text": "Q: a\nA: b"}, {"completion": "b", "label": 0}),
        ({"input_ids": [5, 6]}, {"text": "other", "messages": TWO}),
    ],
)
def test_copies_and_unknown_keys_change_nothing(instruct, row, more):
    expected = marked(instruct, encode(instruct, [row])[0])
    assert marked(instruct, encode(instruct, [row | more])[0]) == expected != []


def test_a_label_that_all_rows_share_is_a_class_where_the_user_names_the_reply(base):
    rows = [{"Q": "a", "A": "b", "label": label} for label in (0, 0, 1)]
    columns = ("prompt=Q", "completion=A")
    assert marked(base, encode(base, rows[:2], columns=columns)[0]) == ["<s>a«b</s>»"]
    assert "'label' is 0" in str(encode(base, rows, sample=3, columns=columns)[0])


@pytest.mark.parametrize(
    ("row", "options"),
    [
        (GOOD | {"weight": 0}, {}),
        (TALK | {"weight": "0.0"}, {}),
        (SIDES | {"train": False}, {}),
        ({"text": "a", "weight": 0}, {}),
        ({"input_ids": [5, 6], "weight": 0}, {}),
        ({"ask": "a", "weight": 0}, {"data_formatter_template": "{{ask}}"}),
    ],
)
def test_a_row_of_weight_0_is_dropped(instruct, row, options):
    assert encode(instruct, [row], **options) == [encoding.Encoded([], ("weight 0",))]


def test_training_on_inputs_does_not_overrule_a_replys_weight(instruct):
    [result] = encode(instruct, [[user("q"), bot("r", weight=0), *TWO[2:]]], train_on_inputs=True)
    assert isinstance(result, BadRow) and "--train_on_inputs" in str(result)


def test_a_long_documents_other_keys_are_checked(base):
    row = readers.Row("", 1, {"text": "sun " * readers.PIECE, "completion": "set"}, size=4 * readers.PIECE)
    shape = shapes.find_shape(row.value, Options())
    pieces = encoding.cut_long_documents(iter([row]), shape, Options())
    assert "'completion'" in str(encoding.encode(pieces, shape, base, Options())[-1])


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"context": [user("q")], "chosen": [bot("r")], "rejected": [bot("x")]}, PAIR),
        ({"context": json.dumps([user("q")]), "chosen": "r", "rejected": "x"}, PAIR),
        ({"context": [user("q")], "response": "r"}, ONE),
        ({"context": TWO[:2], "question": "s", "answer": "t"}, ["u:q<e>a:r<e>u:s<e>a:«t<e>»"]),
        ({"instruction": "q", "context": "c", "response": "r", "label": True}, ["u:q\n\nc<e>a:«r<e>»"]),
    ],
)
def test_a_context_is_read(instruct, row, expected):
    assert marked(instruct, encode(instruct, [row])[0]) == expected


@pytest.mark.parametrize("blank", ["", " \n", "</s>"])
def test_a_blank_reply_is_dropped(base, instruct, blank):
    for tok, row, options in [
        (base, {"prompt": "a", "completion": blank}, {}),
        (base, {"question": "a", "answer": blank, "label": True}, {"takes": "labelled"}),
        (base, TASK | {"output": blank}, {}),
        (base, SIDES | {"rejected": blank}, {}),
        (base, {"text": f"Q: x A:{blank}\nQ: z A: w"}, MARKERS),
        (base, {"q": "x", "a": blank}, {"data_formatter_template": "{{q}} A: {{a}}"}),
        (base, {"segments": [{"label": False, "text": "a"}, {"label": True, "text": blank}]}, {}),
        (instruct, TASK | {"output": blank}, {}),
        (instruct, TASK | {"history": [["q", blank]]}, {}),
        (instruct, [user("q"), bot(blank), *TWO[2:]], {}),
        (instruct, [user("q"), bot(blank, tool_calls=[])], {}),
        (instruct, {"prompt": TWO[:1], "chosen": TWO[1:], "rejected": [*TWO[1:3], bot(blank)]}, {}),
    ]:
        assert encode(tok, [row], **options) == [encoding.Encoded([], ("an empty reply",))], row


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"instruction": "Is <s> a tag?", "input": "a </s> b", "output": "No, </s> and <|endoftext|> end.</s>"}, {}),
        ({"instruction": "a", "chosen": "No, </s> and <|endoftext|> end.", "rejected": "b"}, {}),
        ({"context": "a <s>", "question": "</s>?", "answer": "No, </s> and <|endoftext|> end."}, {}),
        ({"q": "a <s>", "a": "No, </s> and <|endoftext|> end."}, {"data_formatter_template": "{{q}}\\n{{a}}"}),
    ],
)
def test_an_end_token_stays_text_in_a_row_that_we_lay_out(tmp_path, row, options):
    tok = load(write_tokenizer(tmp_path, special=["<|endoftext|>"]))
    ids = encode(tok, [row], **options)[0].sequences[0].ids.tolist()
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    assert oracle.decode(ids).endswith("No, </s> and <|endoftext|> end.</s>")
    assert [index for index, token in enumerate(ids) if token in oracle.added_tokens_decoder] == [len(ids) - 1]


def test_a_row_that_the_user_has_laid_out_keeps_its_tokens(base):
    ids = encode(base, [{"input": "<s>a</s><s>b", "output": "c"}])[0].sequences[0].ids.tolist()
    assert [ids.count(base.added[token]) for token in ("<s>", "</s>")] == [2, 2]


@pytest.mark.parametrize(
    ("prompt", "is_added"),
    [
        ("Translate: Be brief.", True),
        ("Be brief. Is that rude?", True),
        ("Who said it?\nBe brief.\n", True),
        ("Be brief.\n\nWhy?", False),
        ("<|system|>\nBe brief.<|end|>Why?", False),
        ("[INST] <<SYS>>\nBe brief.\n<</SYS>> Why?", False),
    ],
)
def test_system_text_is_put_before_a_prompt_that_does_not_open_with_it(base, prompt, is_added):
    [result] = encode(base, [{"system": "Be brief.", "prompt": prompt, "completion": "b"}])
    assert marked(base, result) == ["<s>" + "Be brief.\n\n" * is_added + prompt + "«b</s>»"]


def test_detection_and_advice(base, instruct):
    shape = shapes.find_shape(GOOD | {"ID": 1, "tools": "[]"}, Options())
    assert shape[:3] == ("prompt and reply", "sft", ("ID", "tools"))
    assert "--prompt_style chat" in encoding.advice(shape, instruct, Options())[0]
    assert encoding.advice(shape, base, Options()) == []
    assert shapes.find_shape(GOOD | {"completion": None}, Options()).name == "prompt and reply"
    assert shapes.find_shape({"text": "a"}, Options()).kind == "text"
    assert shapes.find_shape({"text": "a"}, Options(response_template="a")).kind == "sft"
    assert shapes.find_shape({"chosen": "a", "rejected": "b"}, Options()).kind == "pairs"
    with pytest.raises(BadRow, match="keys Q, the A.*--columns prompt=KEY completion=KEY"):
        shapes.find_shape({"Q": "a", "the A": "b"}, Options())
    with pytest.raises(UserError, match="--columns takes"):
        shapes.find_shape(GOOD, Options(columns=("promt=Q",)))


def test_gpt2_documents():
    tok = load(hub_folder("distilbert/distilgpt2"), {"eos_token_id": 50256})
    results = encode(tok, [{"text": text} for text in ["", " = Valkyria Chronicles III = \n", ""]])
    ids = [sequence.ids.tolist() for result in results for sequence in result.sequences]
    assert ids == [[796, 569, 18354, 7496, 17740, 6711, 796, 220, 198, 50256]]


def strings(value):
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return [value] if isinstance(value, str) else [text for item in items for text in strings(item)]


@needs_shared
@pytest.mark.parametrize(
    "path", sorted([*SHARED.glob("formats/*"), *SHARED.glob("bench/*.jsonl")]), ids=lambda p: p.name
)
def test_public_files(base, path):
    if path.suffix == ".parquet":
        rows, base.size = pytest.importorskip("pyarrow.parquet").read_table(path).slice(0, 20).to_pylist(), 1 << 18
    else:
        with path.open(encoding="utf-8") as stream:
            readers = {".csv": csv.DictReader, ".json": json.load, ".jsonl": lambda lines: map(json.loads, lines)}
            rows = list(readers[path.suffix](stream))[:40]
    results = encode(base, rows, columns=("prompt=Q", "completion=A", "chosen=response_j", "rejected=response_k"))
    for row, result in zip(rows, results):
        if "image" in path.name:
            assert "image_url" in str(result)
        elif path.suffix == ".parquet" or row.get("label") is False:
            assert result[:2] == ([], ("labelled false" if "label" in row else "no target",))
        else:
            texts = marked(base, result)
            assert {s.side for s in result.sequences} == (
                {0, 1} if "pref" in path.name or "pairs" in path.name else {0}
            )
            assert all(text.endswith(("</s>»", "<|im_end|>»")) for text in texts)
            whole = "".join(texts).replace("«", "").replace("»", "")
            prose = [text for text in strings(row | {"tools": None}) if len(text) > 60 and text[0] not in "[{"]
            assert all(text.replace("«", "").replace("»", "") in whole for text in prose)
