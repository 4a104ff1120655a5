"""Other tools' spellings of a row, each against the plain row that it means; and rows as prompts."""

import json

import numpy as np
import pytest

from chats import TWO, base, bot, encode, instruct, marked, user  # noqa: F401
from extras.sampling import prompt_rows
from support import BadRow
from support.options import Options
from support.rows import readers, shapes
from tiny_tokenizers import load, write_tokenizer

ALPACA = {"instruction": "a", "output": "b"}
SCHEMA = {"type": "object", "properties": {}}
FUNCTION = {"name": "tide", "description": "d", "parameters": SCHEMA}
CALL = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": {"port": "Ayr"}}}
WANTED = {
    "tools": [{"type": "function", "function": FUNCTION}],
    "messages": [
        {"role": "system", "content": "s"},
        user("q"),
        bot("Wait.", reasoning_content="hm", tool_calls=[CALL]),
        {"role": "tool", "content": "3 m"},
        bot("r"),
    ],
}
WRITTEN_CALL = json.dumps(CALL["function"])
SPELLINGS = {
    "Anthropic": {
        "system": [{"type": "text", "text": "s"}],
        "tools": [{"name": "tide", "description": "d", "input_schema": SCHEMA}],
        "messages": [
            user("q"),
            bot([
                {"type": "thinking", "thinking": "hm", "signature": "x"},
                {"type": "text", "text": "Wait."},
                {"type": "tool_use", "id": "c1", "name": "tide", "input": {"port": "Ayr"}},
            ]),
            user([{"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "3 m"}]}]),
            bot("r"),
        ],
    },
    "Bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "s"}],
        "toolConfig": {"tools": [{"toolSpec": {"name": "tide", "description": "d", "inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            user([{"text": "q"}]),
            bot([
                {"reasoningContent": {"reasoningText": {"text": "hm"}}},
                {"text": "Wait."},
                {"toolUse": {"toolUseId": "c1", "name": "tide", "input": {"port": "Ayr"}}},
            ]),
            user([{"toolResult": {"toolUseId": "c1", "content": [{"text": "3 m"}]}}]),
            bot([{"text": "r"}]),
        ],
    },
    "Responses": {
        "instructions": "s",
        "tools": [{"type": "function"} | FUNCTION],
        "input": "q",
        "output": [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            {"type": "function_call", "call_id": "c1", "name": "tide", "arguments": '{"port": "Ayr"}'},
            {"type": "function_call_output", "call_id": "c1", "output": "3 m"},
            bot([{"type": "output_text", "text": "r"}]),
        ],
    },
    "LLaMA-Factory": {
        "tools": json.dumps([FUNCTION]),
        "messages": [
            {"role": "system", "content": [{"type": "text", "value": "s"}], "loss_weight": 0.0},
            user([{"type": "text", "value": "q"}]),
            bot([
                {"type": "reasoning", "value": "hm"},
                {"type": "text", "value": "Wait."},
                {"type": "tool_call", "value": WRITTEN_CALL},
            ], loss_weight=1.0),
            {"role": "tool", "content": [{"type": "text", "value": "3 m"}]},
            bot([{"type": "text", "value": "r"}]),
        ],
    },
    "a role for calls": {
        "functions": [FUNCTION],
        "system_prompt": "s",
        "messages": [
            user("q"),
            bot("Wait.", thinking="hm"),
            {"role": "tool_call", "content": WRITTEN_CALL},
            {"role": "tool_response", "content": "3 m"},
            bot("r"),
        ],
    },
}  # fmt: skip


@pytest.fixture
def chatml(tmp_path):
    return load(write_tokenizer(tmp_path), chat_template="chatml")


def read(tok, row, **options):
    return marked(tok, encode(tok, [row], **options)[0])


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_tools_spelling_of_one_chat(chatml, name):
    [text] = read(chatml, SPELLINGS[name])
    assert [text] == read(chatml, WANTED) and "«<think>\nhm\n</think>\n\nWait.<tool_call>" in text


@pytest.mark.parametrize(
    ("row", "meant"),
    [
        ({"conversation": [{"human": "q", "assistant": "r"}, {"input": "s", "output": "t"}]}, TWO),
        ({"instruction": "s", "output": "t", "history": [["q", "r"]]}, TWO),
        ({"query": "s", "response": "t", "history": '[["q", "r"]]'}, TWO),
        ({"prompt": TWO[:1], "completion": [{"type": "text", "text": "r"}]}, TWO[:2]),
        ({"prompt": [{"text": "a"}], "completion": [{"type": "text", "text": "b"}]}, {"prompt": "a", "response": "b"}),
        ({"conversation": [["human", "q"], ["ai", "r"]]}, TWO[:2]),
        ({"messages": [{"type": "human", "content": "q"}, {"type": "ai", "content": "r"}]}, TWO[:2]),
        ({"instruction": "q", "output": "r", "history": [["", ""]]}, TWO[:2]),
        ({"messages": repr(TWO).replace("}, {", "}\n {")}, TWO),
        (
            {"prompt": "q", "chosen": repr(TWO[:2]), "rejected": repr([user("q"), bot("x")])},
            {"prompt": TWO[:1], "chosen": [bot("r")], "rejected": [bot("x")]},
        ),
        ({"query": "a", "completion": "b"}, {"question": "a", "answer": "b"}),
        ({"prompt": "a", "answer": "b"}, {"question": "a", "answer": "b"}),
        ({"instruction": "a", "input": "c", "answer": "b"}, {"instruction": "a", "input": "c", "output": "b"}),
        ({"context": "c", "question": "a", "response": "b"}, {"question": "c\n\na", "answer": "b"}),
        ({"system": "s", "query": "a", "response": "b"}, {"question": "s\n\na", "answer": "b"}),
        ({"query": "a", "chosen": "b", "rejected": "c"}, {"question": "a", "chosen": "b", "rejected": "c"}),
        (
            {"chosen_messages": TWO[:2], "rejected_messages": [user("q"), bot("x")]},
            {"prompt": TWO[:1], "chosen": [bot("r")], "rejected": [bot("x")]},
        ),
        (
            {"instruction": "s", "history": [["q", "r"]], "chosen": "t", "rejected": "x"},
            {"prompt": TWO[:3], "chosen": [bot("t")], "rejected": [bot("x")]},
        ),
    ],
)
def test_a_row_reads_as_the_one_that_it_means(instruct, row, meant):
    assert read(instruct, row) == read(instruct, meant) != []


@pytest.mark.parametrize(
    "flag",
    [
        {"loss": False},
        {"loss": "false"},
        {"loss_weight": 0.0},
        {"loss_mask": 0},
        {"trainable": False},
        {"masked": True},
        {"weight": 1, "train": False},
    ],
)
def test_a_turn_that_is_flagged_is_only_context(instruct, flag):
    [result] = encode(instruct, [[user("q"), bot("r", **flag), *TWO[2:]]])
    assert marked(instruct, result) == ["u:q<e>a:r<e>u:s<e>a:«t<e>»"] and "not to be trained" in result.notes[0]


@pytest.mark.parametrize(
    ("more", "weights"),
    [
        ({"completion_mask": [0, 0, 1, 1]}, [[0, 0, 1, 1]]),
        ({"assistant_masks": [0.0, 1.0, 0.0, 1.0], "labels": [5, -100, 7, 8]}, [[0, 0, 0, 1]]),
        ({"loss_mask": [False, False, True, True], "attention_mask": [1.0, 1.0, 1.0, 0.0]}, [[0, 0, 1]]),
        ({"seq_lengths": [2, 2]}, [[0, 1], [0, 1]]),
        ({"position_ids": [0, 1, 0, 1]}, [[0, 1], [0, 1]]),
    ],
)
def test_a_tokenized_rows_masks(base, more, weights):
    [result] = encode(base, [{"input_ids": [5, 6, 7, 8]} | more])
    assert [sequence.weights.tolist() for sequence in result.sequences] == weights


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        (TWO, [user("q"), bot([{"type": "scratch", "text": "x"}])], "type 'scratch'"),
        (TWO, [user("q"), bot([{"type": "text", "text": "x", "weight": 0}])], "weight of its own"),
        (TWO, [user("q"), bot("r", train_detail=[{"train": False}])], "train_detail"),
        (TWO, [user("q"), bot({"reasoning": "hm", "answer": "4"})], "write it as a string"),
        (TWO, [{"instruction": "i", "input": "a", "output": "b"}], "needs a role"),
        (ALPACA, ALPACA | {"output": [{"text": "Paris", "label": "place"}]}, "write it as a string"),
        (ALPACA, ALPACA | {"output": {"question": "Why?", "answer": "4"}}, "write it as a string"),
        (ALPACA, ALPACA | {"history": "He is 40."}, "history should be valid JSON"),
        (ALPACA, ALPACA | {"instructions": [1]}, "'system' should be text"),
        (TWO, [user("q"), bot("r", loss="maybe")], "loss should be"),
        (TWO, {"messages": TWO, "loss_mask": [0, 1, 0, 0]}, "--columns loss_mask="),
        ({"input": "a", "output": "b"}, {"instruction": "i", "input": "a", "output": "b"}, "'instruction'"),
        ({"input": "a", "output": "b"}, {"history": [["q", "r"]], "input": "a", "output": "b"}, "--prompt_style chat"),
        ({"input_ids": [1, 2]}, {"input_ids": [1, 2], "loss_mask": [0, 0.5]}, "whole numbers"),
        ({"input_ids": [1, 2]}, {"input_ids": [1, 2], "seq_lengths": [1]}, "add up"),
    ],
)
def test_what_would_change_the_training_is_never_passed_over(instruct, good, bad, message):
    _, error = encode(instruct, [good, bad])
    assert isinstance(error, BadRow) and message in str(error)


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ([user("q"), bot("r", thinking=True)], "message key 'thinking'"),
        ({"messages": TWO, "chat_template_kwargs": {"enable_thinkin": False}}, "no variable enable_thinkin"),
    ],
)
def test_what_is_not_read_is_named(instruct, row, note):
    [result] = encode(instruct, [row])
    assert "«r<e>»" in marked(instruct, result)[0] and note in str(result.notes)


def test_the_parts_of_a_turn_keep_their_own_flags(chatml):
    [text] = read(chatml, [user("q"), bot("t", loss=False), {"role": "tool_call", "content": WRITTEN_CALL}])
    assert "\nt<|im_end|>" in text and "«<tool_call>" in text


@pytest.mark.parametrize("first", [{"instruction": None}, {}])
def test_a_key_that_the_first_row_lacks_still_decides_the_shape(first):
    rows = [first | {"input": "a", "output": "b"}, {"instruction": "i", "input": "a", "output": "b"}]
    assert shapes.find_among(rows, Options()).name == "Alpaca"
    assert shapes.find_among(rows[:1] * 2, Options()).name == "input and output"


@pytest.mark.parametrize("written", ["1.10", "true", "1e3", "-0.50", "12"])
def test_a_number_is_trained_as_it_is_written(instruct, written):
    value = readers.JSON.decode(written)
    assert read(instruct, {"prompt": "a", "completion": value}) == [f"a«{written}</s>»"]
    assert read(instruct, [user("q"), bot(value)]) == [f"u:q<e>a:«{written}<e>»"]


@pytest.mark.parametrize("prompt", ['[{"role": "admin", "id": 7}] What is this?', '[{"role": "admin"}]'])
def test_a_prompt_that_only_starts_like_messages_is_text(instruct, prompt):
    assert read(instruct, {"prompt": prompt, "completion": "b"}) == [f"{prompt}«b</s>»"]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_a_whole_pandas_table_is_refused(instruct, orient):
    table = pytest.importorskip("pandas").DataFrame([{"prompt": "a", "completion": "b"}] * 2)
    with pytest.raises(BadRow, match="no known row shape|needs a role"):
        read(instruct, json.loads(table.to_json(orient=orient)))


def test_long_texts_have_the_ids_of_the_whole(base):
    text = "the sunset is red, é.\n" * 9000
    [(ids, weights, _)] = encode(base, [{"prompt": text, "completion": text}], max_seq_length=10**6)[0].sequences
    [whole] = base.encode_parts([text])
    assert ids.tolist() == [*base.prefix, *whole, *whole, base.eos_id] and weights.sum() == len(whole) + 1
    [(cut, _, _)] = encode(base, [{"prompt": "", "completion": text}], overlong="truncate", max_seq_length=99)[0][0]
    assert cut.tolist() == ids[:99].tolist()


MARKERS = {"response_template": "A:", "instruction_template": "Q:"}


@pytest.mark.parametrize(
    ("asked", "reply", "options"),
    [
        ({"prompt": "a"}, {"completion": "b"}, {}),
        ({"prompt": "a", "system": "s"}, {"completion": "b"}, {"prompt_style": "chat"}),
        ({"question": "a", "context": "c"}, {"answer": "b"}, {}),
        ({"instruction": "a", "input": "i"}, {"output": "b"}, {}),
        ({"instruction": "a"}, {"output": "b"}, {"prompt_style": "alpaca", "train_on_inputs": False}),
        ({"instruction": "s", "history": [["q", "r"]]}, {"output": "t"}, {}),
        ({"Q": "a"}, {"A": "b"}, {"columns": ("prompt=Q", "completion=A")}),
        ({"prompt": TWO[:3]}, {"chosen": [bot("t")], "rejected": [bot("x")]}, {"takes": "sft"}),
        ({"messages": TWO[:3]}, {"messages": TWO}, {}),
        ({"q": "a"}, {"a": "b"}, {"data_formatter_template": "Q: {{q}} A: {{a}}"} | MARKERS),
        ({"text": "Q: a A: b Q: c A:"}, {"text": "Q: a A: b Q: c A: d"}, MARKERS),
        ({"input_ids": [5, 6]}, {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}, {}),
    ],
)
def test_a_row_asks_for_its_reply_with_the_ids_that_training_gives_it(instruct, asked, reply, options):
    ids, weights, _ = encode(instruct, [asked | reply], **options)[0].sequences[-1]
    context = ids[: np.flatnonzero(weights == 0)[-1] + 1].tolist()
    options = Options(**{name: value for name, value in options.items() if name != "takes"})
    assert prompt_rows.ids_of(asked, instruct, options).ids == context
    assert prompt_rows.ids_of(asked | reply, instruct, options).ids == context


def test_plain_prompts(instruct, base):
    def text(value, tok=instruct, system="", **options):
        return tok.decode(prompt_rows.ids_of(value, tok, Options(**options), system).ids)

    assert text("a</s>", system="s") == text({"text": "a</s>"}) == "a</s>"
    assert text("a", system="s", prompt_style="chat") == "s:s<e>u:a<e>a:"
    assert text({"text": "a"}, prompt_style="chat") == "u:a<e>a:"
    assert text({"prompt": "a", "system_prompt": "t"}, system="s", prompt_style="chat") == "s:t<e>u:a<e>a:"
    assert text({"question": "a", "answer": ["b", "c"]}) == "a"
    pattern = {"data_formatter_template": "Q: {{q}} A: {{a}}"}
    assert text({"q": "x"}, **pattern) == text({"q": "x", "a": "y"}, **pattern) == "Q: x A:"
    assert text({"q": "x"}, **pattern, response_template="A: ") == "Q: x A: "
    assert text(json.dumps(TWO)) == json.dumps(TWO)
    assert (text(""), text("", base)) == ("</s>", "<s>")
    with pytest.raises(BadRow, match="no known row shape has the keys title"):
        text({"title": "a"})


def test_a_row_of_very_many_parts_is_cut_where_the_whole_would_be(base):
    row = {"text": "Q: a A: b " * 200}
    [(whole, _, _)] = encode(base, [row], **MARKERS)[0].sequences
    [(cut, _, _)] = encode(base, [row], **MARKERS, max_seq_length=50, overlong="truncate")[0].sequences
    assert cut.tolist() == whole[:50].tolist()
    assert encode(base, [row], **MARKERS, max_seq_length=50)[0].notes == ("too long",)
