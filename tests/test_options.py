"""The command line, and the pages that list it. `python tests/test_options.py` writes their tables again."""

import json
import os
import re
import subprocess
import sys
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from extras.foreign_options import (
    SHARED,
    TABLE,
    Idle,
    Means,
    Refused,
    Renamed,
)
from support import UserError
from support.command_line import before_torch, parse
from support.help_text import HEADINGS, description, options_under
from support.options import FIELDS, NAMES

MARK = "<!-- From here on, `python tests/test_options.py` writes this page. -->\n"


def given(line, *more):
    return replace(parse(["--model", "M", *line.split(), *map(str, more)]), config="")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--model_name_or_path X", "--model X"),
        ("--tokenizer_name_or_path X", "--tokenizer X"),
        ("--training_data_path a --train_file b --dataset c", "--data a b c"),
        ("--validation_data_path a --validation_file b", "--eval_data a b"),
        ("--validation_split_percentage 5", "--val_size 0.05"),
        ("--block_size 8", "--max_seq_length 8"),
        ("--context_size 8", "--max_seq_length 8"),
        ("--epochs 2 --lr=1e-05", "--num_train_epochs 2 --learning_rate 0.00001"),
        ("--r 4", "--lora_rank 4"),
        ("--peft_method lora", "--lora_rank 8"),
        ("--r 4 --peft_method lora", "--lora_rank 4"),
        ("--bf16", "--precision bf16"),
        ("--bf16 false --fp16 true", "--precision fp16"),
        ("--use_flash_attn=false", "--attention portable"),
        ("--use_flash_attn --include_tokens_per_second=true --do_train --do_eval", ""),
        ("--max-seq_length 8", "--max_seq_length 8"),
        ("--seed 1 --seed 2", "--seed 2"),
        ("--max_steps 1e3", "--max_steps 1000"),
        ("--max_steps -1 --micro_batch_tokens auto --compile auto --eot= --pad=", ""),
    ],
)
def test_other_spellings(theirs, ours):
    assert given(theirs) == given(ours)


@pytest.mark.parametrize(("on", "off"), [("true", "false"), ("True", "False"), ("yes", "no"), ("1", "0")])
def test_booleans(on, off):
    assert given(f"--dedup {on}").dedup is given(f"--dedup={on}").dedup is given("--dedup --seed 1").dedup is True
    assert given(f"--packing {off}").packing is given(f"--packing={off}").packing is False


def test_values_are_taken_as_they_are():
    options = given("--system=a=b-c --add_special_tokens <|a|> <|b-c|> --response_template", "\n--- Answer:")
    assert (options.system, options.response_template) == ("a=b-c", "\n--- Answer:")
    assert options.add_special_tokens == ("<|a|>", "<|b-c|>")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--learning_rte 1", "Did you mean --learning_rate?"),
        ("--learning 1", "Unknown option --learning."),
        ("--zzzzzz", "See --help."),
        ("--deepspeed ds.json", "--shard_size"),
        ("--fsdp full_shard auto_wrap", "--shard_size"),
        ("--packing maybe", "takes true or false"),
        ("--seed 1.5", "takes a whole number"),
        ("--seed inf", "takes a whole number"),
        ("--lr fast", "takes a number"),
        ("--lr nan", "must be at least 0"),
        ("--lr -1", "must be at least 0"),
        ("--top_p 2", "at most 1"),
        ("--seed", "takes one value, and got 0"),
        ("--data", "got 0"),
        ("--system two words", "in quotes"),
        ("--precision int8", "one of auto, bf16, fp16, fp32"),
        ("--report_to wandb mlflow", "not 'mlflow'"),
        ("--peft_method pt", "lora or none"),
        ("--bf16 --fp16", "only one of"),
        ("--batch_size 2 --batch_tokens 9", "only one of"),
        ("--batch_size 2 --gradient_accumulation_steps 2", "only one of"),
        ("--val_size 2 --eval_data a", "only one of"),
        ("--instruction_template Q", "needs --response_template"),
        ("--config absent.toml", "there is no file absent.toml"),
    ],
)
def test_a_mistake_names_the_way_out(line, message):
    with pytest.raises(UserError, match=re.escape(message)):
        given(line)


def test_a_value_needs_an_option_and_data_needs_a_model():
    with pytest.raises(UserError, match="follows no option"):
        parse(["rows.jsonl"])
    with pytest.raises(UserError, match="Give --model"):
        parse(["--data", "rows.jsonl"])


@pytest.mark.parametrize(("more", "warns"), [([], True), (["--prompt", "Hi"], False)])
def test_an_option_is_called_idle_only_where_it_is(capsys, more, warns):
    parse(["--model", "a/b", "--data", __file__, "--prompt_every", "2", *more])
    assert ("--prompt_every does nothing" in "".join(capsys.readouterr())) == warns


def test_the_demo_takes_other_options():
    demo = parse(["--max_steps", "1", "--batch_tokens", "99", "--eval_data", "mine.jsonl"])
    assert demo.model.endswith("SmolLM2-135M") and Path(demo.data[0]).is_file() and Path(demo.prompt_file).is_file()
    assert (demo.max_steps, demo.batch_size, demo.batch_tokens, demo.val_size) == (1, None, 99, 0)
    assert given("").data == () and given("").learning_rate is None


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", 'lr = 1e-4\ndata = ["a", "b"]\npacking = false\nbatch-size = 4\nbf16 = true\nseed = 0'),
        ("a.json", '{"lr": 1e-4, "data": ["a", "b"], "packing": false, "batch-size": 4, "bf16": true, "seed": 0}'),
        ("a.yaml", "lr: 1e-4\ndata: [a, b]\npacking: no\nbatch-size: 4\nbf16: true\nseed: 0\nmax_steps:"),
        (
            "a.YML",
            "\ufeff---\r\nlr: 1e-4 #\r\ndata:\r\n- a\r\n- b\r\npacking: Off\r\n<<: {batch_size: 4, bf16: on, seed: 0}",
        ),
    ],
)
def test_flags_override_a_config(tmp_path, name, text):
    (path := tmp_path / name).write_bytes(text.encode())
    assert given("--config", path) == given("--lr 1e-4 --data a b --packing no --batch_size 4 --bf16 --seed 0")
    flags = "--learning_rate 1 --data c --packing --batch_tokens 9 --fp16 --seed 1"
    assert given(f"{flags} --config", path) == given(flags)


@pytest.mark.parametrize(
    ("config", "flags", "means"),
    [
        ("warmup_ratio = 0.1", "--warmup_steps 0", ""),
        ("warmup_steps = 5", "--warmup_ratio 0.1", "--warmup_ratio 0.1"),
        ("lora_rank = 6", "--peft_method lora", "--lora_rank 6"),
        ("peft_method = 'lora'", "--r 6", "--lora_rank 6"),
        ("lora_rank = 6\nlora_alpha = 3", "--peft_method none", ""),
        ("bf16 = true", "--bf16 false", "--precision fp32"),
        ("precision = 'bf16'", "--bf16 false", "--precision fp32"),
        ("fp16 = true", "--fp16 false", "--precision fp32"),
        ("fp16 = true", "--bf16 false", "--precision fp16"),
        ("bf16 = true", "--fp16 false", "--precision bf16"),
        ("fp16 = true", "--bf16", "--precision bf16"),
        ("use_flash_attn = false", "--use_flash_attn", ""),
        ("attention = 'flex'", "--use_flash_attn", "--attention flex"),
        ("max_steps = 9", "--epochs 2", "--epochs 2"),
        ("eval_data = 'a'", "--validation_split_percentage 5", "--val_size 0.05"),
        ("eval_data = 'a'", "--val_size 0", "--eval_data a"),
        ("val_size = 5", "--eval_data a", "--eval_data a"),
        ("save_strategy = 'epoch'", "--save_steps 3", "--save_steps 3"),
        ("batch_size = 4", "--gradient_accumulation_steps 2", "--gradient_accumulation_steps 2"),
        (
            "per_device_train_batch_size = 4",
            "--gradient_accumulation_steps 2",
            "--per_device_train_batch_size 4 --gradient_accumulation_steps 2",
        ),
    ],
)
def test_a_flag_has_its_effect_over_any_spelling_in_a_config(tmp_path, config, flags, means):
    (tmp_path / "a.toml").write_text(config)
    assert given(f"{flags} --config", tmp_path / "a.toml") == given(means)


def test_a_flag_overrides_each_alias_and_changes_nothing_else(tmp_path):
    others = {"weight_decay": 0.5, "seed": 3}
    for in_config, as_flag in product(NAMES, repeat=2):
        name = NAMES[in_config]
        if name != NAMES[as_flag] or not FIELDS[name].metadata["aliases"]:
            continue
        old, new = FIELDS[name].metadata["choices"][1:] or (5, 7)
        if FIELDS[name].type in (bool, bool | None):
            old, new = False, True
        (tmp_path / "a.json").write_text(json.dumps(others | {in_config: old}))
        wanted = given(f"--weight_decay 0.5 --seed 3 --{name} {new}")
        assert given(f"--{as_flag} {new} --config", tmp_path / "a.json") == wanted


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "lr = ", "not valid TOML"),
        ("a.toml", "sede = 1", "Did you mean --seed?"),
        ("a.json", "{", "not valid JSON"),
        ("a.json", "[]", "should hold a JSON object"),
        ("a.yaml", "seed: 1\n\tlr: 2", "line 2: this is not valid YAML"),
        ("a.yaml", "seed: 1\nlr: 2\nseed: 3", "line 3: seed is set on line 1 too"),
        ("a.yaml", "seed: 1\n---\nseed: 2", "one YAML document"),
        ("a.yaml", "seed = 1", "one YAML document"),
        ("a.yaml", "", "one YAML document"),
        ("a.yaml", "system: \0", "not text in UTF-8"),
        ("a.yaml", "data_formatter_template: {{question}}", "quote text"),
        ("a.yaml", "response_template: Answer:", "quote text"),
        ("a.yaml", "data:\n- path: a", "not nested ones"),
        ("a.yaml", "seed: &a [*a]", "not valid YAML"),
        ("a.yaml", "chat_template_kwargs: {a: !!python/name:os.getcwd ''}", "not valid YAML"),
    ],
)
def test_a_bad_config(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=re.escape(message)):
        given("--config", tmp_path / name)


def test_run_json_gives_the_same_options_and_a_new_folder(tmp_path):
    line = "--data a b --dataset_name c --lora_rank 4 --compile false --shuffle false"
    options = asdict(given(f"{line} --output_dir old --overwrite_output_dir --push_to_hub --hub_model_id me/old"))
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 1, "options": options}))
    assert given("--config", tmp_path / "run.json") == given(line)


def test_a_run_keeps_its_whole_batch_and_a_config_may_name_only_one(tmp_path):
    options = asdict(given("--per_device_train_batch_size 2")) | {"batch_size": 16}
    (tmp_path / "state.json").write_text(json.dumps({"format_version": 1, "run": {"options": options}}))
    assert given("--config", tmp_path / "state.json") == given("--batch_size 16")
    (tmp_path / "two.toml").write_text("batch_size = 4\nbatch_tokens = 99\n")
    with pytest.raises(UserError, match="only one of"):
        given("--config", tmp_path / "two.toml")


def test_yaml_keeps_text_as_it_is_written(tmp_path):
    lines = "eval_strategy: no\nrevision: 0123\noutput_dir: 2025-01-02\nsystem: 1.10\neot: 'null'\npad: ~\n"
    (tmp_path / "a.yaml").write_text(lines + "chat_template_kwargs: {enable_thinking: false, budget: 512}")
    flags = "--eval_strategy no --revision 0123 --output_dir 2025-01-02 --system 1.10 --eot null --chat_template_kwargs"
    assert given("--config", tmp_path / "a.yaml") == given(flags, '{"enable_thinking": false, "budget": 512}')
    assert parse([str(tmp_path / "a.yaml")]).revision == "0123"


def test_one_message_has_every_mistake(tmp_path):
    (tmp_path / "a.yaml").write_text("sede: 1\nlr: fast\nuse_dora: true")
    with pytest.raises(UserError) as raised:
        given("--top_p 2 --precision int8 --batch_size 1 --batch_tokens 2 --zzz --config", tmp_path / "a.yaml")
    title, *lines = str(raised.value).splitlines()
    assert title == "There are 7 things to change:"
    for line, name in zip(lines, ["sede", "lr", "use_dora", "zzz", "batch_tokens", "top_p", "precision"], strict=True):
        assert f"--{name}" in line and ("a.yaml" in line) == (name in ("sede", "lr", "use_dora"))


@pytest.mark.parametrize("name", ["overwrite", "overwrite_output", "overwrite_caches", "save_limit", "push_hub"])
def test_no_hint_leads_to_deleting_or_publishing(name):
    with pytest.raises(UserError, match=f"^Unknown option --{name}. See --help.$"):
        given(f"--{name}")


@pytest.mark.parametrize("script", ["train", "data", "generate", "export"])
def test_mistakes_come_before_torch_and_as_plain_text(script):
    flags = ["--model", "./absent", "--sede", "1", "--lr", "\x1b[2J", "--data", "absent.jsonl", "--reward", "nombre"]
    command = [sys.executable, "-X", "importtime", ROOT / f"{script}.py", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and not re.search(r"\| +torch|Traceback|\x1b", done.stderr)
    count = {"train": 5, "data": 5, "generate": 3, "export": 2}[script]
    assert f"There are {count} things" in done.stderr


def test_only_the_first_rank_prints_a_mistake():
    script = "from support import command_line as c; c._PATIENCE = 0; c.stop_at_mistakes(True)"
    for rank, on_node, status, printed in [(0, 2, 2, 1), (1, 2, 2, 0), (0, 1, 0, 0)]:  # two nodes join first
        environment = os.environ | {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": str(on_node)}
        command = [sys.executable, "-c", script, "--sede"]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stderr.count("error:")) == (status, printed)


def test_help_opens_with_the_common_options_and_names_each_once(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train.py", "--no_such_option", "-h"])
    with pytest.raises(SystemExit, match="0"):
        before_torch("")
    text = capsys.readouterr().out
    titles = re.findall(r"^  --(\w+)", text, re.MULTILINE)
    assert titles[:3] == ["model", "data", "output_dir"] and sorted(titles) == sorted(FIELDS)
    assert set(NAMES) <= set(re.findall(r"--(\w+)", text))


def test_each_help_text_is_sentences_with_a_default():
    for option in FIELDS.values():
        text = option.metadata["help"]
        assert text[0].isupper() and text.endswith("."), option.name
        assert option.default is not None or "default" in text, option.name


def flags(names):
    return ", ".join(f"`--{name}`" for name in names)


def row(*cells):
    def marked(cell):
        parts = cell.split("`")
        parts[::2] = [re.sub(r"--\w+|<\|\w+\|>", r"`\g<0>`", part) for part in parts[::2]]
        return "`".join(parts).replace("|", r"\|")

    return "| " + " | ".join(map(marked, cells)) + " |"


def our_tables():
    lines = []
    for heading in HEADINGS:
        lines += ["", f"## {heading}", "", "| option | meaning |", "|---|---|"]
        for option in options_under(heading):
            choices = option.metadata["choices"]
            spellings = flags([option.name, *option.metadata["aliases"]])
            lines.append(row(spellings + (f" ({', '.join(choices)})" if choices else ""), description(option)))
    return "\n".join(lines) + "\n"


def their_tables():
    meant = []
    idle = []
    refused = []
    for key, rule in (TABLE | SHARED).items():
        names = flags(key.split())
        if isinstance(rule, Renamed):
            meant.append(row(names, f"--{rule.ours}"))
        elif isinstance(rule, Means):
            meant.append(row(names, rule.text))
        elif isinstance(rule, Idle):
            idle.append(row(rule.why, names))
        elif isinstance(rule, Refused):
            refused.append(row(names, ", ".join(rule.unless.split()), rule.instead))
    lines = ["", "## Options that have a meaning here", "", "| theirs | here |", "|---|---|", *meant]
    lines += ["", "## Options that are refused", "", "| theirs | unless it is | why, or what to use |", "|---|---|---|"]
    lines += [*refused, "", "## Options that change nothing", "", "| about | theirs |", "|---|---|", *idle]
    return "\n".join(lines) + "\n"


PAGES = {ROOT / "docs" / "options.md": our_tables, ROOT / "docs" / "migrating.md": their_tables}


def test_the_pages_are_in_step_with_the_code():
    for page, tables in PAGES.items():
        assert page.read_text().split(MARK)[1] == tables(), f"{page} is out of date. Run: python tests/test_options.py"


if __name__ == "__main__":
    for page, tables in PAGES.items():
        page.write_text(page.read_text().split(MARK)[0] + MARK + tables())
