"""A long chat's turns come from excerpts. The result is that of rendering every turn whole, for linear work."""

from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from chats import BLOCK, CALLS, OWN, PLAIN, SIMPLE, TOOLS, bot, encode, pair, same_day, template, turns_of, user  # noqa: F401
from extras.sampling import prompt_rows
from support import BadRow
from support.options import Options
from support.rows import chat, encoding
from support.rows.tokenizer import CHATML
from tiny_tokenizers import STYLES, hub_folder, load, write_tokenizer

CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": {"at": "sun"}}}
RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "content": "red"}
OTHER = "{{ m.content }}<|end|>"
ALTERNATES = "{{ raise_exception('Alternate') if loop.index0 % 2 }}"
GROUPS_RESULTS = "{{ m.content }}{{ '<|end|>' if loop.last or messages[loop.index0 + 1].role != 'tool' }}"
SYSTEMS = "{% for m in messages %}{{ m.content if m.role == 'system' }}{% endfor %}"
COUNT = "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}{% endfor %}"
REPEAT = "{% for n in messages %}{{ '!' if loop.last and n.content == 'Question 15.' }}{% endfor %}"

# With each of these, an excerpt misleads. With some, a render of the whole chat does not show it.
MISLEADING = {
    "numbers its turns": template(other="{{ loop.index }}" + OTHER),
    "opens one turn differently": template(opener="{{ 'So' if messages | length == 22 }}"),
    "counts in a namespace": template(top=COUNT, opener="{{ 'So' if ns.n == 22 }}"),
    "marks one last question": template(other="{{ '!' if loop.last and loop.index0 == 21 }}" + OTHER),
    "marks middling questions": template(other="{{ '!' if loop.revindex == 17 }}" + OTHER),
    "recalls a question": template(opener="{{ 'So' if messages[-15:][0].content == 'Question 5.' }}"),
    "has a loop in its loop": template(other=REPEAT + OTHER),
    "gathers system messages": template(top=SYSTEMS),
    "repeats system messages": template() + "{% if add_generation_prompt %}" + SYSTEMS + "{% endif %}",
    "reads the last message first": template(other="{{ messages[loop.index0 - 1].content }}" + OTHER),
    "has a hidden counter": template(top="{% set n = range(99) | map('string') %}", other="{{ n | first }}" + OTHER),
}
HABITS = {
    "wants roles to alternate": template(other=ALTERNATES + OTHER),
    "groups results": template(other=GROUPS_RESULTS),
    "loses long sentinels": template(other="{{ m.content[:5] }}<|end|>"),
    "reasons if asked": template("{% if thinking and m.reasoning_content %}" + BLOCK + "{% endif %}" + PLAIN),
    "ends no turn": template("{{ m.content }}" + CALLS, other="{{ m.content }}"),
    "changes history in a prompt": template(
        "{{ messages[loop.index0 - 1].role }}" + PLAIN,
        other="{{ '!' if add_generation_prompt and m.role == 'tool' and not loop.last }}" + OTHER,
    ),
}


def talk(count, has_tools=False):
    messages = []
    for number in range(count):
        messages.append(user(f"Question {number}."))
        if has_tools and number % 3 == 0:
            messages += [bot("", tool_calls=[CALL]), RESULT, RESULT]
        messages.append(bot(f"Answer {number}."))
    return messages


@st.composite
def chats(draw):
    texts = st.sampled_from(["The sun.", "sunset", "é <b>", "So", "It is red.", "\nsun ", "a <|end|> b", "<i>", ""])
    extras = [{}] * 4 + [{"weight": weight} for weight in (0, 0.5, 1e-60)]
    extras += [{"reasoning_content": "hm"}] * draw(st.booleans())
    steps = [[]] * 4 + [[bot("", tool_calls=[CALL]), RESULT], [bot("Well.")]] * draw(st.booleans())
    messages = []
    for _ in range(draw(st.integers(17, 20))):
        messages += [user(draw(texts)), *draw(st.sampled_from(steps))]
        messages.append(bot(draw(texts), **draw(st.sampled_from(extras))))
    return messages


def check_turn_by_turn(tok, oracle, messages, tools=None):
    [result] = encode(tok, [{"messages": messages, "tools": tools}])
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for index, (context, targets) in zip(replies, turns_of(result), strict=True):
        assert context == oracle.apply_chat_template(messages[:index], tools, None, None, True, return_dict=False)
        assert (messages[index]["content"] or "look") in oracle.decode(targets)
        assert targets[-1] in chat.stop_ids(tok)
    assert prompt_rows.reply_of({"messages": messages, "tools": tools}, tok, Options()) == targets


@pytest.mark.parametrize("name", MISLEADING)
def test_a_template_for_which_excerpts_mislead(tmp_path, name):
    messages = [{"role": "system", "content": "Be brief."}, *talk(20)]
    messages.insert(29, {"role": "system", "content": "Be kind."})
    check_turn_by_turn(*pair(tmp_path, MISLEADING[name]), messages)


@pytest.mark.parametrize("style", STYLES)
def test_each_turn_has_the_prompt_that_transformers_gives_it(tmp_path, style):
    check_turn_by_turn(*pair(tmp_path, HABITS["groups results"], style), talk(20, has_tools=True), TOOLS)


def outcome(tok, row, takes, options):
    [result] = encode(tok, [row], takes, **options)
    if isinstance(result, BadRow):
        return str(result)
    return [(ids.tolist(), weights.tolist(), side) for ids, weights, side in result.sequences], result.notes


def check_as_without_excerpts(tok, row, takes="sft", **options):
    with patch.object(chat, "LONG_CHAT", 10**6):
        expected = outcome(tok, row, takes, options)
    assert outcome(tok, row, takes, options) == expected


@pytest.mark.parametrize("name", OWN | HABITS)
def test_excerpts_change_no_result(tmp_path, name):
    toks = [pair(tmp_path / style, (OWN | HABITS)[name], style)[0] for style in ("bytes", "prepend")]
    choices = {
        "max_seq_length": st.just(100_000) | st.integers(1, 1500),
        "overlong": st.sampled_from(["drop", "truncate", "error"]),
        "train_on_inputs": st.booleans(),
    }

    @settings(max_examples=12)
    @given(
        st.sampled_from(toks), chats(), st.sampled_from(["sft", "pairs", "labelled"]), st.fixed_dictionaries(choices)
    )
    def check(tok, messages, takes, options):
        question, *rest = messages
        row = {
            "sft": {"messages": messages},
            "pairs": {"prompt": [question], "chosen": rest, "rejected": [bot("No."), *rest[1:]]},
            "labelled": {"prompt": [question], "completion": rest, "label": False},
        }[takes] | {"tools": TOOLS}
        check_as_without_excerpts(tok, row, takes, **options)

    check()


@pytest.mark.parametrize(
    ("name", "early", "late"),
    [
        ("reasons if asked", bot("So", reasoning_content="hm"), bot("Yes", reasoning_content="ah")),
        ("changes history in a prompt", RESULT, bot("Well.")),
    ],
)
def test_a_message_outside_the_excerpt_still_affects_a_turn(tmp_path, name, early, late):
    messages = talk(20)
    messages.insert(31, late)
    messages.insert(10, early)
    check_as_without_excerpts(pair(tmp_path, HABITS[name])[0], messages)


def test_a_seam_that_reaches_past_the_excerpt(tmp_path):
    tok = load(write_tokenizer(tmp_path, special=["<e>"], chat_template=SIMPLE))
    messages = [user("q"), bot("r")] * 20
    messages[22] = user("</think><think>")
    messages[31] = bot("</think>")
    check_as_without_excerpts(tok, messages)


def test_the_turns_that_fit_are_kept_at_every_limit(tmp_path):
    tok, oracle = pair(tmp_path, template())
    messages = talk(17)
    wholes = [oracle.apply_chat_template(messages[:stop], return_dict=False)[:-1] for stop in range(2, 35, 2)]
    for shorter, longer in zip(wholes, wholes[1:]):
        for limit, expected in ((len(longer) - 1, shorter), (len(longer), longer)):
            [(ids, _, _)] = encode(tok, [messages], max_seq_length=limit)[0].sequences
            assert ids.tolist() == expected


def work(tok, count, has_tools):
    """Count the messages that are rendered, and the characters that are drafted."""
    jinja = chat.template(tok, has_tools).jinja
    with (
        patch.object(jinja, "render", wraps=jinja.render) as render,
        patch.object(encoding, "tokenize", wraps=encoding.tokenize) as tokenize,
    ):
        [result] = encode(tok, [{"messages": talk(count, has_tools), "tools": TOOLS if has_tools else None}])
    assert len(result.sequences) == 1
    return dict(
        messages=sum(len(call.args[0]["messages"]) for call in render.mock_calls),
        characters=sum(len(part.text) for call in tokenize.mock_calls for part in call.args[0]),
    )


def check_linear(tok, has_tools):
    short, long = work(tok, 40, has_tools), work(tok, 200, has_tools)
    assert all(long[key] < 6 * short[key] for key in short), (short, long)


@pytest.mark.parametrize(
    ("source", "has_tools"),
    [(CHATML, True), (HABITS["groups results"], True), (HABITS["wants roles to alternate"], False)],
    ids=["chatml", "groups results", "wants roles to alternate"],
)
def test_work_is_linear(tmp_path, source, has_tools):
    check_linear(pair(tmp_path, source)[0], has_tools)


@pytest.mark.slow
def test_work_is_linear_for_smollm2():
    check_linear(load(hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct")), has_tools=False)


@tiny.needs_shared
@pytest.mark.parametrize(
    "name", ["llama-3.1", "qwen2.5", "gemma-2", "gemma-3", "phi-3.5", "phi-4", "llama-2", "granite-3.3"]
)
def test_work_is_linear_for_published_templates(tmp_path, name):
    tok, oracle = pair(tmp_path, (tiny.SHARED / "templates" / f"{name}.jinja").read_text("utf-8"))
    has_tools = name in ("llama-3.1", "qwen2.5")
    check_linear(tok, has_tools)
    check_turn_by_turn(tok, oracle, talk(20, has_tools), TOOLS if has_tools else None)


def test_a_short_chat_is_rendered_twice_a_turn(tmp_path):
    tok, _ = pair(tmp_path, template())
    encode(tok, [talk(3)])
    assert work(tok, 3, has_tools=False)["messages"] == 1 + 2 + 3 + 4 + 5 + 6


def test_a_tokenizer_that_cannot_split_gets_whole_prompts(tmp_path):
    folder = write_tokenizer(tmp_path, special=["<|turn|>", "<|end|>"], chat_template=template())
    spec = folder / "tokenizer.json"
    spec.write_text(spec.read_text().replace('"single_word": false', '"single_word": true'))
    tok = load(folder)
    assert not chat.template(tok).splits
    check_as_without_excerpts(tok, talk(20))
