"""Tools' schemas against transformers', and calls that are written by published templates and read back."""

import random
from enum import Enum
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import pytest
from transformers.utils import get_json_schema

import agent_functions
import chats
import tiny
from extras.agents import schemas
from extras.agents.tool_calls import Malformed, Syntax
from extras.sampling.reasoning import Splitter
from support import UserError
from support.rows import chat
from support.rows.tokenizer import CHATML
from tiny import SHARED, needs_shared

PUBLISHED = Path(find_spec("trl").origin).parent / "chat_templates"


class Unit(Enum):
    NEAR = "m"
    FAR = 1000


def plain(text: str, count: int = 1, *, ratio: float | None = None) -> list[str]:
    """Do a thing.

    And do it well.

    Args:
        text (str): The text: all of it,
            even this: a line that goes on.

        count: How many (choices: [1, 2])
        ratio:
            On the next line.

    Returns:
        The things,
        in order.

    Raises:
        ValueError: Never.
    """


async def nested(
    a: list[dict[str, int]],
    b: tuple[int, str],
    c: int | str,
    d: list[int] | str | None,
    e: Literal["x", "y", 3],
    f: Unit,
    g: Any,
    h: "dict",
    i: list | tuple,
    j: bool,
) -> Path:
    """Take all kinds.
    Args:
        a: 1
        b: 2
        c: 3
        d: 4
        e: 5
        f: 6
        g: 7
        h: 8 (Choices: [" tea ", "coffee"])
        i: 9
        j: 10
    """


def bare() -> None:
    """Take nothing. Returns: nothing."""


@pytest.mark.parametrize("function", [plain, nested, bare, agent_functions.Counter().add])
def test_a_schema_is_that_of_transformers_in_the_same_order(function):
    assert repr(schemas.of(function)) == repr(get_json_schema(function))


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("def f(a: int): pass", "a docstring"),
        ("def f(a): 'Do.'", "'a' has no type hint"),
        ("def f(a: int): 'Do.'", "no line 'a: ...'"),
        ("def f(a: set): 'Do.\\nArgs:\\n  a: x'", "JSON has no type"),
        ("def f(a: 'Nothing'): 'Do.\\nArgs:\\n  a: x'", "Nothing"),
    ],
)
def test_a_tool_that_cannot_be_described_is_named(source, said):
    exec(source, names := {})
    with pytest.raises(UserError, match=f"The tool f .*{said}"):
        schemas.of(names["f"])


TEMPLATES = [
    "chatml",
    *(PUBLISHED / f"{name}.jinja" for name in ("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "llama3_1")),
    *(PUBLISHED / f"{name}.jinja" for name in ("mistral_medium_3_5", "gptoss", "gemma4", "glm4moe", "qwen3_coder")),
    *(
        pytest.param(SHARED / f"{name}.jinja", marks=needs_shared)
        for name in ("templates/mistral-v0.3", "templates/llama-3.1", "recent/gpt-oss", "recent/gemma-4")
    ),
]
TYPES = {"text": "string", "number": "number", "flag": "boolean", "items": "array", "table": "object"}
PROPERTIES = {key: {"type": kind, "description": "d"} for key, kind in TYPES.items()}
FUNCTION = {"name": "look_up", "description": "d", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": FUNCTION}]


def load(folder, source):
    tok, oracle = chats.pair(folder, CHATML if source == "chatml" else source.read_text())
    splitter = Splitter(tok)
    return SimpleNamespace(oracle=oracle, splitter=splitter, syntax=Syntax(chat.template(tok, True), splitter), tok=tok)


def random_arguments(rng):
    def text():
        pieces = ["a", "12", " ", "\n", '"', "\\", "{", "}", "]", ",", ":", "é", "true", "None", "'", "<b>", "  x"]
        return "".join(rng.choices(pieces, k=rng.randint(0, 6)))

    values = {"text": text(), "number": rng.choice([0, -3, 2.5, 1e-7]), "flag": rng.random() < 0.5}
    values |= {"items": [text(), [1, False], {}][: rng.randint(0, 3)], "table": {"k": text(), "l": {"m": []}}}
    return {key: values[key] for key in rng.sample(list(values), rng.randint(0, 5))}


@pytest.mark.parametrize("source", TEMPLATES, ids=lambda source: Path(source).stem)
def test_calls_that_transformers_writes_are_read_back_and_damaged_ones_raise_nothing_else(tmp_path, source):
    loaded, rng = load(tmp_path, source), random.Random(0)
    question = [chats.user("Why?")]
    prompt = loaded.oracle.apply_chat_template(question, TOOLS, tokenize=False, add_generation_prompt=True)
    for _ in range(60):
        count = rng.randint(1, 3) if "call" in loaded.syntax.after_name else 1
        functions = [{"name": "look_up", "arguments": random_arguments(rng)} for _ in range(count)]
        calls = [{"id": f"abcdefgh{n}", "type": "function", "function": one} for n, one in enumerate(functions)]
        whole = loaded.oracle.apply_chat_template([*question, chats.bot("", tool_calls=calls)], TOOLS, tokenize=False)
        written = whole[len(prompt) :] if whole.startswith(prompt) else whole.rpartition("model\n")[2]
        _, rest = loaded.splitter.split_reasoning(prompt, written)
        assert [call["function"] for call in loaded.syntax.read(rest, TOOLS)[1]] == functions, written

        at = rng.randrange(len(rest))
        try:
            loaded.syntax.read(rest[:at] + rng.choice(["", '"', "[" * 5000, "\\ud800"]) + rest[at + 1 :], TOOLS)
        except Malformed as error:
            assert str(error)


AS_JSON = '{"name": "f", "arguments": {"a": 1}}'
HARMONY = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":1}'


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "content"),
    [
        ("qwen2_5", 'Well.\n<tool_call>{"name":"f","arguments":{ "a" : 1 }}\n\n</tool_call>', "", "Well."),
        ("qwen3", f"<think>\n<tool_call>?\n</think>\n<tool_call>\n{AS_JSON}\n</tool_call>", "<tool_call>?", ""),
        ("gptoss", f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{HARMONY}", "Hm.", ""),
        ("gptoss", HARMONY, "", ""),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": 1}}', "", ""),
        ("gemma4", "<|channel>thought\nHm.<channel|><|tool_call>call:f{a:1}<tool_call|>", "Hm.", ""),
        pytest.param(SHARED / "templates/mistral-v0.3", f"[TOOL_CALLS][{AS_JSON}]", "", "", marks=needs_shared),
    ],
)
def test_calls_as_the_models_write_them(tmp_path, name, text, reasoning, content):
    loaded = load(tmp_path, PUBLISHED / f"{name}.jinja")
    thought, rest = loaded.splitter.split_reasoning("", text)
    said, [call] = loaded.syntax.read(rest, [])
    assert call["function"] == {"name": "f", "arguments": {"a": 1}}
    assert (thought, loaded.splitter.content_of(said, True)) == (reasoning, content)


@pytest.mark.parametrize(
    "arguments",
    ['{"a": NaN}', '{"a": 1e999}', '{"a": "\\ud800"}', '{"a": 1', "[1]", '{"a": 1 + 1}', '{"a": open("x")}']
    + ['{"a": ' + "[" * depth + "]" * depth + "}" for depth in (500, 5000)]
    + ['{"a": ' + "9" * 5000 + "}"],
    ids=lambda text: text[:20],
)
def test_what_is_no_plain_data_is_malformed(tmp_path, arguments):
    with pytest.raises(Malformed):
        load(tmp_path, "chatml").syntax.read(f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>', [])


def test_json_that_is_no_call_is_content_where_calls_have_no_tag(tmp_path):
    text = '{"name": "Bob", "age": 3}'
    syntax = load(tmp_path, PUBLISHED / "llama3_1.jinja").syntax
    assert syntax.read(text, TOOLS) == (text, [])
    with pytest.raises(Malformed):
        syntax.read('{"name": "look_up", "arguments": {}}', TOOLS)


def test_only_a_calls_own_syntax_is_rewritten_as_json(tmp_path):
    call = '<|tool_call>call:f{a:<|"|>x = None,y: <tool_call|><|"|>}<tool_call|>'
    content, calls = load(tmp_path, PUBLISHED / "gemma4.jinja").syntax.read(f"{call} None,b: {call}", TOOLS)
    assert content.strip() == "None,b:" and [one["function"]["arguments"] for one in calls] == 2 * [
        {"a": "x = None,y: <tool_call|>"}
    ]


@pytest.mark.parametrize(
    "source",
    [
        chats.SIMPLE,
        chats.template("{% for c in m.tool_calls or [] %}{{ c.function.name }}{% endfor %}{{ m.content }}<|end|>"),
        chats.template(chats.PLAIN.replace("c.function | tojson", "c.function | tojson | lower")),
        chats.template(chats.PLAIN.replace("c.function | tojson", "c.function | tojson | replace('  ', ' ')")),
    ],
    ids=["no calls", "no arguments", "changes names", "changes values"],
)
def test_a_template_whose_calls_cannot_be_read_back_is_refused_before_the_first_step(tmp_path, llama, source):
    from train import fit

    (tmp_path / "template.jinja").write_text(source)
    options = {"objective": "grpo", "tools": [agent_functions.add], "reward": agent_functions.by_length}
    options |= {"data": tiny.make_rows(3), "chat_template": tmp_path / "template.jinja"}
    with pytest.raises(UserError, match="Tool calls cannot be read back with this chat template"):
        fit(model=llama, output_dir=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
