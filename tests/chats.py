"""Messages, rows and chat templates, and ways to encode them and to show their targets."""

import json
import re
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import AutoTokenizer
from transformers.utils import chat_template_utils

from support import BadRow
from support.options import Options
from support.rows import chat, encoding, shapes
from tiny_tokenizers import load, write_tokenizer

TOOLS = [{"type": "function", "function": {"name": "look", "description": "d", "parameters": {"type": "object"}}}]


@pytest.fixture(autouse=True)
def same_day(monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: chat.TODAY))


SIMPLE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<e>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
ALPACA = "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
ALPACA += "### Instruction:\na\n\n### Response:\n«b</s>»"


def user(text):
    return {"role": "user", "content": text}


def bot(text, **more):
    return {"role": "assistant", "content": text, **more}


def encode(tok, values, takes=None, sample=1, **options):
    """The shape is found from the first `sample` rows."""
    options = Options(**{"max_seq_length": 100_000} | options)
    shape = shapes.find_among(values[:sample], options, takes)
    if shape.chat and not tok.template:
        tok.use_chatml()
    rows = [SimpleNamespace(value=value, first=True, last=True) for value in values]
    return encoding.encode(rows, shape, tok, options)


def marked(tok, result):
    if isinstance(result, BadRow):
        raise result
    texts = []
    for ids, weights, _ in result.sequences:
        assert (ids.dtype, weights.dtype, len(ids)) == (np.uint32, np.float32, len(weights))
        runs = groupby(zip(ids, weights), lambda pair: pair[1] != 0)
        texts.append("".join(("«{}»" if on else "{}").format(tok.decode(i for i, _ in run)) for on, run in runs))
    return texts


@pytest.fixture
def base(tmp_path):
    return load(write_tokenizer(tmp_path / "base", wrap="<s> $A"))


@pytest.fixture
def instruct(tmp_path):
    return load(write_tokenizer(tmp_path / "instruct", special=["<e>"], chat_template=SIMPLE))


MARKERS = {"response_template": "A:", "instruction_template": "\\nQ:"}
RAW = [
    ({"text": "sun"}, {}, ["<s>«sun</s>»"]),
    ({" TEXT ": "<s>sun</s>\n", "id": 3}, {}, ["<s>«sun</s>»"]),
    ({"body": "sun", "prompt": "p", "completion": "c"}, {"dataset_text_field": "Body"}, ["<s>«sun</s>»"]),
    ({"Q": "{{a}}", "a": 7}, {"data_formatter_template": "{{Q}}\\n{{ a }}"}, ["<s>«{{a}}\n7</s>»"]),
    ({"text": "Q: x A: y"}, {"response_template": "A:"}, ["<s>Q: x A:« y</s>»"]),
    ({"text": "Q: x A: y\nQ: z A: w"}, MARKERS, ["<s>Q: x A:« y»\nQ: z A:« w</s>»"]),
    ({"text": "Q: x A: y\nQ: z"}, MARKERS, ["<s>Q: x A:« y»\nQ: z</s>"]),
    ({"prompt": "sun", "completion": "set</s>"}, {}, ["<s>sun«set</s>»"]),
    ({"prompt": "a</s>", "Response": 42, "text": "a</s> 42"}, {}, ["<s>a</s>«42</s>»"]),
    ({"context": "a", "target": "b"}, {"train_on_inputs": True}, ["<s>«ab</s>»"]),
    ({"input": "a", "output": "b"}, {}, ["<s>a« b</s>»"]),
    ({"question": "a\n", "answer": "b"}, {}, ["<s>a\n«b</s>»"]),
    ({"Q": "a", "A": "b", "label": "0"}, {"columns": ("prompt=Q", "completion=A", "label=")}, ["<s>a«b</s>»"]),
    ({"prompt": "a", "completion": "b"}, {"columns": ("prompt=Q", "completion=A")}, ["<s>a«b</s>»"]),
    ({"prompt": "a", "completion": '[{"role": 1}]', "messages": None}, {}, ['<s>a«[{"role": 1}]</s>»']),
    ({"instruction": "a", "input": None, "output": "b"}, {}, ["<s>" + ALPACA]),
    ({"segments": [{"label": False, "text": "a"}, {"label": True, "text": "b</s>"}]}, {}, ["<s>a«b</s>»"]),
    ({"prompt": "a", "completion": "b", "label": "TRUE"}, {}, ["<s>a«b</s>»"]),
    ({"prompt": "a", "chosen": "b", "rejected": "c"}, {"train_on_inputs": True}, ["<s>a«b</s>»", "<s>a«c</s>»"]),
    ({"question": "a", "chosen": "b", "rejected": "c"}, {"takes": "sft"}, ["<s>a« b</s>»"]),
    ({"chosen": "A: sunset", "rejected": "A: sunny"}, {}, ["<s>A:« sunset</s>»", "<s>A:« sunny</s>»"]),
    ({"chosen": "A: so x", "rejected": "A: so\ny"}, {}, ["<s>A: so« x</s>»", "<s>A: so«\ny</s>»"]),
    ({"chosen": "问：好吗？好", "rejected": "问：好吗？不"}, {}, ["<s>问：好吗？«好</s>»", "<s>问：好吗？«不</s>»"]),
]  # fmt: skip
ONE, PAIR = ["u:q<e>a:«r<e>»"], ["u:q<e>a:«r<e>»", "u:q<e>a:«x<e>»"]
TWO = [user("q"), bot("r"), user("s"), bot("t")]
HUMAN, GPT = {"from": "human", "value": "q"}, {"from": "gpt", "value": "r"}
CHATS = [
    (TWO, {}, ["u:q<e>a:«r<e>»u:s<e>a:«t<e>»"]),
    (TWO, {"train_on_inputs": True}, ["u«:q<e>a:r<e>u:s<e>a:t<e>»"]),
    ({"messages": TWO, "label": True}, {}, ["u:q<e>a:r<e>u:s<e>a:«t<e>»"]),
    ({"messages": [user("q"), bot("r", weight=0), *TWO[2:]]}, {}, ["u:q<e>a:r<e>u:s<e>a:«t<e>»"]),
    ({"Conversations": [HUMAN, GPT], "system": "z"}, {}, ["s:z<e>u:q<e>a:«r<e>»"]),
    ({"messages": [{"Role": "User", "Content": [{"type": "text", "text": "q"}]}, bot("r", tool_calls=None)]}, {}, ONE),
    ({"messages": json.dumps(TWO[:3])}, {}, ONE),
    ({"messages": repr(TWO[:2]), "tools": ""}, {}, ONE),
    ({"prompt": TWO[:3], "completion": TWO[3:]}, {}, ["u:q<e>a:r<e>u:s<e>a:«t<e>»"]),
    ({"prompt": "q", "completion": "r"}, {"prompt_style": "chat"}, ONE),
    ({"instruction": "q", "input": "i", "output": "r", "system": "z"}, {}, ["s:z<e>u:q\n\ni<e>a:«r<e>»"]),
    ({"instruction": "a", "output": "b"}, {"prompt_style": "alpaca"}, [ALPACA]),
    ({"prompt": [user("q")], "chosen": [bot("r")], "rejected": [bot("x")]}, {}, PAIR),
    ({"prompt": json.dumps([user("q")]), "chosen": repr([bot("r")]), "rejected": json.dumps([bot("x")])}, {}, PAIR),
    ({"prompt": "q", "chosen": "r", "rejected": "x"}, {"prompt_style": "chat"}, PAIR),
    ({"instruction": "q", "input": "", "chosen": "r", "rejected": "x"}, {}, PAIR),
    ({"chosen": TWO[:2], "rejected": [user("q"), bot("x")]}, {}, PAIR),
    ({"prompt": "q", "chosen": TWO[:2], "rejected": [user("q"), bot("x")], "messages": TWO[:2]}, {}, PAIR),
    ({"conversations": [HUMAN], "chosen": GPT, "rejected": GPT | {"value": "x"}}, {}, PAIR),
    ({"input": {"messages": TWO[:1]}, "preferred_output": [bot("r")], "non_preferred_output": [bot("x")]}, {}, PAIR),
]  # fmt: skip
MARKER = r"<[|｜][^<>\s]+[|｜]>|<\w+_of_turn>|<\|\w+>|<\w+\|>|\[/?(?:INST|TOOL_\w+|AVAILABLE_TOOLS)\]"
CALLS = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
BLOCK = "<think>{{ m.reasoning_content }}</think>"


def template(reply="{{ m.content }}" + CALLS + "<|end|>", opener="", other="{{ m.content }}<|end|>", top=""):
    return (
        top + "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|turn|>{{ m.role + '\\n' }}"
        "{% if m.role == 'assistant' %}" + reply + "{% else %}" + other + "{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant{{ '\\n' }}" + opener + "{% endif %}"
    )


PLAIN = "{{ m.content }}" + CALLS + "<|end|>"
OWN = {
    "plain": template(),
    "always thinks": template(BLOCK + PLAIN, "<think>"),
    "thinks if asked": template(BLOCK + PLAIN, "<think>{{ '' if enable_thinking else '</think>' }}"),
    "forgets its reasoning": template("{% if loop.last %}" + BLOCK + "{% endif %}" + PLAIN),
    "closed opener": template(opener="<think></think>"),
    "closed unless asked": template(
        "{% if m.reasoning_content %}" + BLOCK + "{% endif %}" + PLAIN, "{{ '' if thinking else '<think></think>' }}"
    ),
    "hands over": template("{{ m.content }}" + CALLS + "{{ '<|over|>' if m.tool_calls else '<|end|>' }}"),
    "two messages a turn": template(
        "{% if m.reasoning_content %}{{ m.reasoning_content }}<|end|><|turn|>final{% endif %}" + PLAIN
    ),
    "marks the last question": template(other="{{ m.content }}{{ '!' if loop.last }}<|end|>"),
    "wants tools": template(top="{{ tools | length }}"),
}


def pair(folder, source, style="bytes", **options):
    special = list(dict.fromkeys(re.findall(MARKER, source) + ["<|user|>", "<|assistant|>"]))
    write_tokenizer(folder, style, special, ["<think>", "</think>"], "<s> $A", chat_template=source)
    return load(folder, **options), AutoTokenizer.from_pretrained(folder)


def turns_of(result):
    for ids, weights, _ in result.sequences:
        for run in re.finditer("1+", "".join(str(int(weight)) for weight in weights)):
            yield ids[: run.start()].tolist(), ids[run.start() : run.end()].tolist()
