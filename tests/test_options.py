"""The command line, and the pages that list it. `python tests/test_options.py` writes their tables again."""

import gc
import json
import re
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, replace
from itertools import groupby, product
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from extras.foreign_options import TABLE, Idle, Means, Refused, Renamed
from support import UserError
from support.command_line import options_from, parse, spellings, start
from support.help_text import description
from support.options import Options, encoding, opt, recipe, template_kwargs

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
        ("--fp16 --no_bf16", "--precision fp16"),
        ("--bf16 --precision fp32", "--precision fp32"),
        ("--do_train --max_steps 0", "--max_steps 0"),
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


def test_a_template_gets_the_text_false_as_a_boolean():
    options = given("--chat_template_kwargs", '{"think": "False", "budget": 1, "voice": "Ann"}')
    assert json.dumps(template_kwargs(options)) == '{"think": false, "budget": 1, "voice": "Ann"}'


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
        ("--lora_rank 2 --from_scratch", "LoRA adapts trained weights"),
        ("--no_shuffle true", "takes one value"),
        ("--do_train false --max_steps 5", "given twice"),
        ("--chat_template_kwargs [1]", "takes a JSON object"),
        ("--chat_template_kwargs {", "takes a JSON object"),
        ('--chat_template_kwargs {"messages":1}', "cannot set messages"),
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
    cases = []
    for option in Options.table().values():
        if option.aliases:
            cases += product([option], *[[option.name, *option.aliases.split()]] * 2)
    for option, in_config, as_flag in cases:
        old, new = option.choices.split()[1:] or (5, 7)
        if option.type in (bool, bool | None):
            old, new = False, True
        (tmp_path / "a.json").write_text(json.dumps(others | {in_config: old}))
        wanted = given(f"--weight_decay 0.5 --seed 3 --{option.name} {new}")
        assert given(f"--{as_flag} {new} --config", tmp_path / "a.json") == wanted


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "lr = ", "not valid TOML"),
        ("a.toml", "sede = 1", "Did you mean --seed?"),
        ("a.json", "{", "not valid JSON"),
        ("a.json", "[]", "should hold a JSON object"),
        ("a.yaml", "seed: 1\n\tlr: 2", "line 2: this is not valid YAML"),
        ("a.yaml", "seed: 1\nlr: 2\nseed: 3", "seed is set twice"),
        ("a.yaml", "seed: 1\n---\nseed: 2", "one YAML document"),
        ("a.yaml", "seed = 1", "one YAML document"),
        ("a.yaml", "", "one YAML document"),
        ("a.yaml", "system: \0", "not valid YAML in UTF-8"),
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


@pytest.mark.parametrize(
    "text",
    [
        "response_template: ## secret:",
        "response-template:  # secret",
        "response_template:\n  ## secret:\nseed: 1",
        "response_template: [/secret]",
        "pad_token: [secret]",
        "eot: ###secret",
        "system: Rank it #secret",
        "system: You know C # secret",
        "system: !secret Be brief",
        "system: &secret is a reference",
        "system:\n  # secret\n  Be brief",
        "data_formatter_template: Q {{q}}  ## secret {{a}}",
        "data_formatter_template: Q {{q}}\n  ### secret {{a}}",
        "prompt:\n- Hello\n- What is #secret?",
        "add_tokens:\n- a\n- ##secret",
        "add_tokens: [a, null]",
        "<<:\n  instruction_template: ## secret",
    ],
)
def test_yaml_drops_no_part_of_a_text(tmp_path, text):
    (tmp_path / "a.yaml").write_text(f"lr: 1\n{text}")
    with pytest.raises(UserError, match=r"a\.yaml, line \d: .* in quotes") as raised:
        given("--config", tmp_path / "a.yaml")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_ordinary_comments_are_comments(tmp_path, ending):
    text = """
        ### model
        eos_token: <|im_end|> # as in TRL
        response_template: "## Reply:" # quoted
        instruction_template: Ask#1  # two spaces set a comment off
                                     # and it may go on
        system:

        ### output
        data_formatter_template: null # none
        report_to: none  # choices: [none, wandb]
        wandb_project: # your project
        max_steps: #100
        output_dir: out # or another
        add_tokens: # two
          - a # the first
          # - b
          - '#c'
        prompt: |-
          ### Ask # me
    """
    (tmp_path / "a.yaml").write_text(text, newline=ending)
    texts = ["--response_template", "## Reply:", "--prompt", "### Ask # me"]
    wanted = "--eot <|im_end|> --instruction_template Ask#1 --report_to none --output_dir out --add_tokens a #c"
    assert given("--config", tmp_path / "a.yaml") == given(wanted, *texts)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "learning-rate: 1\nlearning_rate: 2"),
        ("a.yaml", "learning_rate: 1\nlearning-rate:"),
        ("a.yaml", "lr: 1\nlearning_rate: 2"),
        ("a.yaml", "val_size: 0.1\nvalidation_split_percentage: 5"),
        ("a.yaml", "chat_template_kwargs: {think: true, think: false}"),
        ("a.yaml", "datasets:\n- path: a/b\n  path: c/d"),
        ("a.yaml", "<<: {seed: 1, seed: 2}"),
        ("a.json", '{"seed": 1, "seed": 2}'),
        ("a.json", '{"chat_template_kwargs": {"think": true, "think": false}}'),
        ("a.toml", "batch-size = 1\nbatch_size = 2"),
    ],
)
def test_no_key_is_set_twice(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match="twice"):
        given("--config", tmp_path / name)


def test_one_message_has_every_mistake(tmp_path):
    (tmp_path / "a.yaml").write_text("sede: 1\nlr: fast\nuse_dora: true")
    with pytest.raises(UserError) as raised:
        given("--top_p 2 --precision int8 --batch_size 1 --batch_tokens 2 --zzz --config", tmp_path / "a.yaml")
    title, *lines = str(raised.value).splitlines()
    assert title == "There are 7 things to change:"
    for line, name in zip(lines, ["lr", "use_dora", "sede", "zzz", "batch_tokens", "precision", "top_p"], strict=True):
        assert f"--{name}" in line and ("a.yaml" in line) == (name in ("sede", "lr", "use_dora"))


@pytest.mark.parametrize("name", ["overwrite", "overwrite_output", "overwrite_caches", "save_limit", "push_hub"])
def test_no_hint_leads_to_deleting_or_publishing(name):
    with pytest.raises(UserError, match=f"^Unknown option --{name}. See --help.$"):
        given(f"--{name}")


@pytest.mark.parametrize("script", ["train", "data", "generate", "export"])
def test_mistakes_come_before_torch_and_as_plain_text(script):
    flags = ["--model", "./absent", "--sede", "1", "--lr", "\x1b[2J", "--data", "absent.jsonl", "--reward", "a.py:f"]
    command = [sys.executable, "-X", "importtime", ROOT / f"{script}.py", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and not re.search(r"\| +torch|Traceback|\x1b", done.stderr)
    count = {"train": 5, "data": 5, "generate": 3, "export": 2}[script]
    assert f"There are {count} things" in done.stderr


@pytest.fixture
def exit_status(monkeypatch):
    """Call `start` as train.py does. The result is the exit status, or None if the script would go on."""

    def call(*arguments, kind=Options):
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        try:
            return start("About.", "train", kind)
        except SystemExit as stop:
            return stop.code

    threshold = gc.get_threshold()
    yield call
    gc.set_threshold(*threshold)


@pytest.mark.parametrize(
    ("rank", "on_node", "status", "printed"),
    [(0, 2, 2, 1), (1, 2, 2, 0), (0, 1, None, 0)],  # two nodes join first
)
def test_only_the_first_rank_prints_a_mistake(exit_status, monkeypatch, capsys, rank, on_node, status, printed):
    for name, value in {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": on_node}.items():
        monkeypatch.setenv(name, str(value))
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    assert exit_status("--sede") == status
    assert capsys.readouterr().err.count("error:") == printed and len(waits) == rank


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--model a/b", "error: Give --data"),
        ("--model a/b --dat x", "error: Unknown option --dat. Did you mean --data?"),
        ("--model a/b --config absent.yaml", "error: --config: there is no file"),
        ("--model a/b --data c/d", "is a --dataset_name"),
        ("--model a/b --data absent*.jsonl s3://c/d --chat_template chatml", None),
        (f"--model a/b --eval_data {Path(__file__).name} --max_steps 0", None),
    ],
)
def test_what_is_missing_is_named_at_the_start(exit_status, monkeypatch, capsys, line, message):
    monkeypatch.chdir(ROOT / "tests")
    assert exit_status(*line.split()) == (2 if message else None)
    assert (message or "") in capsys.readouterr().err


def test_help_opens_with_the_common_options_and_names_each_once(exit_status, capsys):
    assert exit_status("--no_such_option", "-h") == 0
    text = capsys.readouterr().out
    titles = re.findall(r"^  --(\w+)", text, re.MULTILINE)
    assert titles[:3] == ["model", "data", "output_dir"] and sorted(titles) == sorted(asdict(Options()))
    assert set(spellings(Options)) - set(re.findall(r"--(\w+)", text)) == {"fp16", "do_train", "do_eval"}


def test_each_declaration_has_sentences_and_a_default_and_names_real_options():
    table = Options.table()
    for name, option in table.items():
        assert option.help[0].isupper() and option.help.endswith("."), name
        assert option.default is not None or "default" in option.help, name
        assert {*option.needs.split(), *option.replaces.split()} <= table.keys(), name


def test_our_own_options_and_the_commonest_of_trainers_need_no_extra():
    script = """
import sys
from support.command_line import options_from, parse
parse("--model M --data a --bf16 --fp16 false --do_train --do_eval --no_shuffle --resume_from_checkpoint c".split())
options_from({"model": "M", "data": ["a", "b"], "lr": 1e-4, "loss_type": "grpo", "eval_data": None})
print([name for name in sys.modules if name.startswith(("extras", "torch", "yaml", "support.help_text"))])
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True).stdout == "[]\n"


@dataclass(frozen=True)
class Mine(Options):
    teacher: str = recipe("", "The model to distil from.", aliases="mentor")
    alpha: float = recipe(0.5, "The teacher's share.", high=1, needs="teacher")  # another trainer has this name too
    markers: tuple[str, ...] = encoding((), "The words that weigh more.")
    loud: bool = opt(True, "Say more.")
    depth: "int | None" = None

    def mistakes(self):
        yield from super().mistakes()
        if self.teacher == self.model:
            yield "The teacher is the student."


def test_a_script_adds_options_of_its_own(tmp_path, exit_status, capsys):
    (tmp_path / "a.yaml").write_text("alpha: 0.25\nteacher: other\ndepth: 3")
    flags = ["--model", "M", "--mentor", "T", "--markers", "a", "--markers", "b", "--no_loud", "--use_cpu", "--config"]
    options = parse([*flags, str(tmp_path / "a.yaml")], kind=Mine)
    wanted = Mine(model="M", teacher="T", alpha=0.25, markers=("a", "b"), loud=False, depth=3, device="cpu")
    assert replace(options, config="") == wanted
    assert options_from({"model": "M", "alpha": 1, "report_to": []}, Mine) == Mine(model="M", alpha=1.0)
    assert "--alpha does nothing without --teacher" in capsys.readouterr().err

    assert options.tagged("recipe") - Options.tagged("recipe") == {"teacher", "alpha"}
    assert options.tagged("encoding") - Options.tagged("encoding") == {"markers"}

    with pytest.raises(UserError, match=r"(?s)Did you mean --teacher\?.*at most 1.*is the student"):
        parse(["--model", "M", "--teacher", "M", "--alpha", "2", "--techer", "T"], kind=Mine)
    with pytest.raises(UserError, match="Unknown option --teacher"):
        given("--teacher T")

    assert exit_status("--help", kind=Mine) == 0
    assert re.findall(r"^  --(\w+)", capsys.readouterr().out, re.MULTILINE)[:2] == ["teacher", "alpha"]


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
    for heading, options in groupby(Options.table().values(), lambda option: option.heading):
        lines += ["", f"## {heading}", "", "| option | meaning |", "|---|---|"]
        for option in options:
            choices = f" ({', '.join(option.choices.split())})" if option.choices else ""
            lines.append(row(flags([option.name, *option.aliases.split()]) + choices, description(option)))
    return "\n".join(lines) + "\n"


def their_tables():
    meant = []
    idle = []
    refused = []
    for key, rule in TABLE.items():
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
