"""Seeded random chats through many templates. `apply_chat_template` gives each turn's context and its reply.

The templates here are written for these tests. Each has one habit of some published ones.
"""

import json
import random
import re

import pytest
from jinja2 import TemplateError
from transformers import AutoTokenizer

from chats import BLOCK, CALLS, MARKER, OWN, PLAIN, TOOLS, bot, encode, marked, pair, same_day, template, turns_of, user  # noqa: F401
from extras.sampling import prompt_rows
from support import BadRow
from support.options import Options
from support.rows import chat
from tiny import SHARED, needs_shared
from tiny_tokenizers import STYLES, exported, load, write_tokenizer

PUBLISHED = sorted([*SHARED.glob("templates/*.jinja"), *SHARED.glob("recent/*.jinja")])


def random_chat(rng, key="reasoning_content"):
    """Every text has a number of its own. `key` holds the reasoning; with None, it is in the content."""
    numbers = iter(range(100, 1000))

    def text():
        return f"{rng.choice(['sun', 'é <b>', 'The', '<i>'])} {next(numbers)}{rng.choice(['', '.', ' set'])}"

    def reply(content, **more):
        if not thinks or rng.random() < 0.3:
            return bot(content, **more)
        return (
            bot(content, **more, **{key: text()}) if key else bot(f"<think>\n{text()}\n</think>\n\n{content}", **more)
        )

    has_tools, thinks = rng.random() < 0.4, rng.random() < 0.4
    messages = [{"role": "system", "content": text()}] * (rng.random() < 0.4)
    for _ in range(rng.randint(1, 3)):
        messages.append(user(text()))
        while has_tools and rng.random() < 0.5:
            call = {"id": f"abcdef{next(numbers)}", "type": "function"}
            call["function"] = {"name": "look", "arguments": {"at": text()}}
            messages.append(reply("", tool_calls=[call]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "name": "look", "content": text()})
        messages.append(reply(text()))
    return {"messages": messages, "tools": TOOLS if has_tools else None}


def numbers_in(value):
    return set(re.findall(r" (\d{3})\b", json.dumps(value)))


def check_turn(oracle, row, index, context, targets, stops):
    messages, message = row["messages"], row["messages"][index]
    thinks = any(key in message for key in ("reasoning_content", "thinking")) or "</think>" in message["content"]

    def render(stop, **settings):
        asks = stop == index
        return oracle.apply_chat_template(messages[:stop], row["tools"], None, None, asks, tokenize=False, **settings)

    def ids(text):
        return oracle.encode(text, add_special_tokens=False)

    fitting = [{}, {"enable_thinking": thinks}, {"thinking": thinks}]
    settings = next(one for one in fitting if ids(render(index, **one)) == context)
    prompt, whole, written = render(index, **settings), render(index + 1, **settings), oracle.decode(targets)

    # Each of the turn's texts is trained, and nothing else of the chat. It ends as generation would.
    assert numbers_in(written) == numbers_in(message) and targets[-1] in stops
    assert len(re.findall("<think>", prompt[-30:] + written)) <= 1
    is_whole = numbers_in(message) <= numbers_in(whole[len(prompt) :]) and "</think><think>" not in whole[len(prompt) :]
    if whole.startswith(prompt) and is_whole:
        if targets[-1] == oracle.eos_token_id and oracle.eos_token not in whole[len(prompt) :]:
            targets = targets[:-1]  # the template has no end token
        rest = ids(whole)[len(context) :]
        if ids(whole)[: len(context)] == context:
            assert rest[: len(targets)] == targets
            assert oracle.decode(rest[len(targets) :]).strip() in ("", oracle.eos_token)
        else:
            assert whole[len(prompt) :].startswith(oracle.decode(targets))
    else:
        assert message["content"].removeprefix("<think>\n") in written


def their_renders(oracle, messages, tools):
    """Return the prompt for the last message, and the whole chat."""
    settings = {"tools": tools, "tokenize": False, "enable_thinking": True, "thinking": True}
    prompt = oracle.apply_chat_template(messages[:-1], add_generation_prompt=True, **settings)
    return prompt, oracle.apply_chat_template(messages, **settings)


def check_refusal(oracle, row, error):
    """It is true if transformers fails alike, or leaves something out; or if a think block cannot be continued."""
    assert "--chat_template" in str(error)
    messages = row["messages"]
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        try:
            prompt, whole = their_renders(oracle, messages[: index + 1], row["tools"])
        except (TemplateError, TypeError) as their_error:
            if f"the chat template refuses it ({their_error})" in str(error):
                return
            # Our reason is another one, and must hold too. Some templates render only with a list of tools.
            prompt, whole = their_renders(oracle, messages[: index + 1], row["tools"] or [])
        context = [[one["content"].rpartition("</think>")[2], one.get("tool_calls")] for one in messages[:index]]
        if numbers_in(context) - numbers_in(prompt) or numbers_in(message) - numbers_in(whole):
            return
        beside_calls = [one["content"] for one in messages[:index] if "tool_calls" in one]
        if "role 'assistant'" in str(error) and numbers_in(beside_calls) - numbers_in(prompt):
            return
        if row["tools"] and "look" not in prompt:
            return
        is_inline = message["content"].startswith("<think>")
        if "opens each reply" in str(error) and prompt.rstrip().endswith("<think>") and not is_inline:
            return
        if "second think block" in str(error) and is_inline and "think>" in prompt[-12:]:
            return
    pytest.fail(f"refused for no reason: {error}: {row}")


def check_random_chats(folder, source, style, key, count):
    """Returns how many were trained."""
    tok, oracle = pair(folder, source, style)
    rng = random.Random(0)
    rows = [random_chat(rng, rng.choice([key, None])) for _ in range(count)]
    results = encode(tok, rows)
    for row, result in zip(rows, results):
        if isinstance(result, BadRow):
            check_refusal(oracle, row, result)
            continue
        replies = [index for index, message in enumerate(row["messages"]) if message["role"] == "assistant"]
        found = list(turns_of(result))
        for index, (context, targets) in zip(replies, found, strict=True):
            check_turn(oracle, row, index, context, targets, chat.stop_ids(tok))
        assert prompt_rows.ids_of(row, tok, Options()).ids == found[-1][0]
    return sum(not isinstance(result, BadRow) for result in results)


@pytest.mark.parametrize("name", OWN)
def test_random_chats(tmp_path, name):
    assert check_random_chats(tmp_path, OWN[name], "bytes", "reasoning_content", 30) >= 6


@needs_shared
@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.stem)
@pytest.mark.parametrize("count", [20, pytest.param(300, marks=pytest.mark.slow)])
def test_random_chats_through_published_templates(tmp_path, path, count):
    key = "thinking" if path.stem == "gpt-oss" else "reasoning_content"
    trained = check_random_chats(tmp_path, path.read_text("utf-8"), "bytes", key, count)
    assert trained >= (0 if "r1" in path.stem else count // 10)  # DeepSeek-R1 takes only replies that reason


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("strips", [False, True])
def test_a_reply_has_the_ids_that_it_has_in_the_whole_chat(tmp_path, style, strips):
    source = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
    pair(tmp_path, source + "{% if add_generation_prompt %}<|assistant|>\n{% endif %}", style)
    spec = json.loads((tmp_path / "tokenizer.json").read_text())
    spec["added_tokens"] = [token | {"rstrip": strips} for token in spec["added_tokens"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    tok, oracle = load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)

    messages = [user("Hello"), bot("sunset"), user("So"), bot("the <think>sun")]
    whole = oracle.apply_chat_template(messages, return_dict=False)
    [(ids, _, _)] = encode(tok, [messages])[0].sequences
    assert ids.tolist() == whole[: len(ids)] and not oracle.decode(whole[len(ids) :]).strip()

    prompt, reply = "<|user|>\nHello<|end|>\n<|assistant|>\n", "sunset"
    [(ids, _, _)] = encode(tok, [{"prompt": prompt, "completion": reply}])[0].sequences
    assert ids[:-1].tolist() == oracle.encode(prompt + reply)


def targets(tok, row, **options):
    return re.findall("«(.*?)»", "".join(marked(tok, encode(tok, [row], **options)[0])), re.DOTALL)


def text_of(tok, row, **options):
    return marked(tok, encode(tok, [row], **options)[0])[-1]


def calling(arguments, role="tool"):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [user("q"), bot("", tool_calls=[call]), {"role": role, "content": "3 m"}, bot("r")]


ARGUMENTS = "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }}#{% endfor %}<|end|>"
STRING, OBJECT = '{"a":"é"}', {"a": "é"}


@pytest.mark.parametrize(
    ("written", "of_a_string", "of_an_object"),
    [
        ("{{ ' ' + c.function.arguments }}", ' {"a":"é"}', ' {"a": "é"}'),
        ("{{ c.function.arguments | tojson }}", '{"a": "é"}', '{"a": "é"}'),
        ("{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}{% endfor %}", "a=é", "a=é"),
        ("{% set a = c.function.arguments %}{{ a if a is string else a | tojson }}", '{"a":"é"}', '{"a": "é"}'),
        ("{% set a = c.function.arguments %}{{ '{' + (a if a is string else a.values() | join) + '}' }}", "{é}", "{é}"),
    ],
)
def test_arguments_are_as_spelled_where_the_template_takes_that(tmp_path, written, of_a_string, of_an_object):
    tok, _ = pair(tmp_path, template(ARGUMENTS.replace("#", written)))
    assert targets(tok, calling(STRING))[0] == f"f{of_a_string}<|end|>"
    assert targets(tok, calling(OBJECT))[0] == f"f{of_an_object}<|end|>"


@pytest.mark.parametrize(
    ("known", "spelled", "written"),
    [
        (None, "observation", "observation"),
        (None, "tool", "tool"),
        ("observation", "observation", "observation"),
        ("observation", "tool", "observation"),
        ("tool", "observation", "tool"),
        ("ipython", "tool_response", "ipython"),
        ("system", "developer", "system"),
        (None, "developer", "developer"),
    ],
)
def test_a_role_is_as_spelled_where_the_template_takes_that(tmp_path, known, spelled, written):
    source = template()
    if known:
        source = source.replace("in messages", f"in messages if m.role in ['user', 'assistant', '{known}']")
    assert f"<|turn|>{written}\n3 m" in text_of(pair(tmp_path, source)[0], calling(OBJECT, spelled))


@pytest.mark.parametrize("written", ["m.content | tojson", "m.content", "m.content + ''"])
def test_a_result_that_is_an_object_is_written_as_json_once(tmp_path, written):
    messages = calling({})
    messages[2]["content"] = OBJECT
    tok, _ = pair(tmp_path, template(other="{{ " + written + " }}<|end|>"))
    assert 'tool\n{"a": "é"}<|end|>' in text_of(tok, messages)


def test_results_inside_a_reply_are_not_trained(tmp_path):
    results = "{% if m.tool_calls %}<|over|>{{ m.tool_responses or '' }}{% else %}<|end|>{% endif %}"
    tok, _ = pair(tmp_path, template("{{ m.content }}" + CALLS + results))
    question, call, *_ = calling({})
    assert targets(tok, [question, call | {"tool_responses": "3 m"}])[0].endswith("</tool_call><|over|>")


@pytest.mark.parametrize(("when", "expected"), [("true", "r<|end|></s>"), ("loop.last", "r<|end|>")])
def test_an_eos_after_every_reply_is_its_end(tmp_path, when, expected):
    tok, _ = pair(tmp_path, template(PLAIN + "{{ eos_token if " + when + " }}"))
    assert targets(tok, [user("q"), bot("r")]) == [expected]


def test_tools_among_the_templates_variables_are_not_lost(tmp_path):
    source = template().replace("tools | tojson", "''")
    tok, _ = pair(tmp_path, source, chat_template_kwargs=json.dumps({"tools": TOOLS}))
    assert "the list of tools" in str(encode(tok, [[user("q"), bot("r")]])[0])


@pytest.mark.parametrize("read", ["thinking", "reasoning", "reasoning_content"])
@pytest.mark.parametrize("spelled", ["thinking", "reasoning", "reasoning_content"])
def test_reasoning_reaches_the_template_under_its_own_key(tmp_path, read, spelled):
    tok, _ = pair(tmp_path, template("[{{ m." + read + " }}]" + PLAIN))
    assert targets(tok, [user("q"), bot("r", **{spelled: "hm"})]) == ["[hm]r<|end|>"]


STRIPS = "{{ m.content.split('</think>')[-1] }}<|end|>"
INLINE = "<think>\nhm</think>r"
SWITCH = "<think>{{ '' if thinking else '</think>' }}"


@pytest.mark.parametrize(
    ("reply", "opener", "content", "expected"),
    [
        (STRIPS, "<think>\n</think>", "<b>r", "<think>\n</think>«<b>r<|end|>»"),
        (STRIPS, "<think>\n</think>", INLINE, "a second think block"),
        ("<think></think>" + STRIPS, "<think></think>", INLINE, "a second think block"),
        ("<think></think>" + PLAIN, "<think></think>", INLINE, "a second think block"),
        ("<think></think>" + STRIPS, SWITCH, INLINE, "<think>«\nhm</think>r<|end|>»"),
        ("</think>" + STRIPS, "<think>", "r", "<think>«</think>r<|end|>»"),
        ("</think>" + STRIPS, "<think>", INLINE, "<think>«\nhm</think>r<|end|>»"),
        (STRIPS, "<think>", "hm</think>r", "<think>«hm</think>r<|end|>»"),
        (STRIPS, "<think>", "<b>r", "opens each reply with <think>"),
        ("<think></think>" + PLAIN, "", "<think>cut", "«<think>cut<|end|>»"),
        ("<think></think>" + STRIPS, "<think></think>", "<think></think>r", "<think></think>«r<|end|>»"),
        (PLAIN, "Sure", "Surely", "Sure«Surely<|end|>»"),
    ],
)  # fmt: skip
def test_where_the_generation_prompt_and_the_reply_meet(tmp_path, reply, opener, content, expected):
    tok, _ = pair(tmp_path, template(reply, opener))
    [result] = encode(tok, [[user("q"), bot(content)]])
    if "«" in expected:
        assert marked(tok, result) == ["<|turn|>user\nq<|end|>\n<|turn|>assistant\n" + expected]
    else:
        assert isinstance(result, BadRow) and expected in str(result)


def test_the_templates_variables(tmp_path):
    source = template(BLOCK + PLAIN, "{{ '<think></think>' if enable_thinking is false }}", top="{{ voice + ':' }}")
    options = {"chat_template_kwargs": '{"voice": "Ann", "enable_thinking": false}'}
    tok, _ = pair(tmp_path, source, **options)
    row = {"messages": [user("q"), bot("r")]}
    assert re.fullmatch(r"(?s)Ann:.*<think></think>«r<\|end\|>»", text_of(tok, row, **options))
    assert text_of(tok, row | {"Voice": "Bo"}, **options).startswith("Bo:")
    own = {"chat_template_kwargs": {"enable_thinking": True}}
    assert targets(tok, row | own, **options) == ["<think></think>r<|end|>"]
    reasoned = [user("q"), bot("r", reasoning_content="hm")]
    assert "do not switch thinking off" in str(encode(tok, [reasoned], **options)[0])

    # A variable that the template needs may come with the rows alone.
    assert text_of(load(tmp_path), row | {"chat_template_kwargs": '{"voice": "Cy"}'}).startswith("Cy:")


@pytest.mark.parametrize("is_named", [False, True])
def test_the_export_renders_with_the_variables_that_it_was_trained_with(tmp_path, is_named):
    top = "\n  {% macro greet() %}{{ voice }}{{ style.sizes | tojson }}{% endmacro %}{{ greet() }}{{ bos_token }}"
    source = template(BLOCK + PLAIN, "{{ '<think></think>' if enable_thinking is false }}", top=top)
    named = [{"name": "default", "template": "D" + source}, {"name": "tool_use", "template": source}]
    write_tokenizer(tmp_path, special=["<|turn|>", "<|end|>"], chat_template=named if is_named else source)
    variables = {"voice": 'It\'s "é" %}\n\\', "style": {"sizes": [1.5, None]}, "enable_thinking": False}
    variables |= {"tools": TOOLS, "bos_token": "B"}
    tok = load(tmp_path, chat_template_kwargs=json.dumps(variables))
    (export := tmp_path / "export").mkdir()
    tok.save(export)

    def prompt(folder, **given):
        return AutoTokenizer.from_pretrained(folder).apply_chat_template(
            [user("q")], add_generation_prompt=True, return_dict=False, **given
        )

    [(trained, _)] = turns_of(encode(tok, [[user("q"), bot("r")]])[0])
    assert trained == prompt(tmp_path, **variables) == prompt(export)
    assert prompt_rows.ids_of([user("q")], load(export), Options()).ids == trained
    assert prompt(export, enable_thinking=True) == prompt(tmp_path, **variables | {"enable_thinking": True}) != trained


def test_documents_are_written_or_refused(tmp_path):
    row = {"messages": [user("q"), bot("r")], "documents": [{"title": "t", "text": "At <|end|> nine."}]}
    tok, _ = pair(tmp_path / "a", template(top="{% for d in documents or [] %}{{ d.text }}{% endfor %}"))
    [result] = encode(tok, [row])
    assert marked(tok, result)[0].startswith("At <|end|> nine.") and result.notes == ("markers kept as text",)
    assert "would lose its documents" in str(encode(tok, [row | {"documents": [{"body": "At nine."}]}])[0])
    tok, _ = pair(tmp_path / "b", template())
    assert "would lose its documents" in str(encode(tok, [row])[0])
    assert targets(tok, row, columns=("documents=",)) == ["r<|end|>"]


def test_a_messages_other_keys_are_written_or_named(tmp_path):
    tok, _ = pair(tmp_path, template("{{ m.mood }}" + PLAIN))
    [result] = encode(tok, [[user("q") | {"name": "Al"}, bot("r", mood="glad ", id=7)]])
    assert marked(tok, result)[0].endswith("«glad r<|end|>»")
    assert result.notes == ("ignored the message key 'id'", "ignored the message key 'name'")
    for key in ("function_calls", "text", "refusal"):
        assert f"would lose a message's '{key}'" in str(encode(tok, [[user("q"), bot("r") | {key: "f()"}]])[0])


def test_any_end_token_in_a_message_stays_text_and_other_special_ones_are_counted(tmp_path):
    special = ["<|turn|>", "<|end|>", "<|endoftext|>", "<|eom_id|>", "<fill>"]
    tok = load(write_tokenizer(tmp_path, special=special, chat_template=template()))
    [result] = encode(tok, [[user("<|eom_id|>?"), bot("a <|endoftext|> <fill>")]])
    ids = result.sequences[0].ids.tolist()
    assert [ids.count(tok.added[token]) for token in special] == [2, 2, 0, 0, 1]
    assert result.notes == ("markers kept as text", "<fill> in a message, kept as a special token")


@pytest.mark.parametrize("in_files", [False, True])
def test_rows_with_tools_take_their_own_template_and_the_export_keeps_all(tmp_path, in_files):
    named = [{"name": "default", "template": template(top="D")}, {"name": "tool_use", "template": template(top="T")}]
    more = {"mask_token": "<mask>", "extra_special_tokens": {"image_token": "<img>"}, "response_schema": {"a": 1}}
    special = ["<|turn|>", "<|end|>", "<mask>", "<img>"]
    folder = write_tokenizer(tmp_path / "model", special=special, chat_template=named, add_eos_token=False, **more)
    if in_files:
        AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
        assert (folder / "additional_chat_templates" / "tool_use.jinja").is_file()
    tok = load(folder)
    oracle, messages = exported(tok, tmp_path), [user("q"), bot("r")]
    for tools, letter in ((None, "D"), (TOOLS, "T")):
        text = text_of(tok, {"messages": messages, "tools": tools}).replace("«", "").replace("»", "\n")
        assert text[0] == letter and text == oracle.apply_chat_template(messages, tools, tokenize=False)
    settings = json.loads((tmp_path / "export" / "tokenizer_config.json").read_text())
    assert (oracle.mask_token, oracle.image_token, settings["response_schema"]) == ("<mask>", "<img>", {"a": 1})
    assert "add_eos_token" not in settings


@pytest.mark.parametrize("style", STYLES)
def test_an_ordinary_added_token_is_kept_in_decoding(tmp_path, style):
    tok = load(write_tokenizer(tmp_path / "model", style), add_tokens=("47b",), add_special_tokens=("<x>",))
    oracle = exported(tok, tmp_path)
    ids = tok.encode("the 47b<x>")
    assert ids == oracle.encode("the 47b<x>") and ids[-2:] == [tok.size - 1, tok.size - 2]
    assert oracle.decode(ids, skip_special_tokens=True).endswith("47b") and tok.size - 1 in tok.new_ids
