"""The options that flags override: those of a --config file (YAML, TOML or JSON), of an earlier run, or of the demo."""

import json
import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

from support import UserError, first_line
from support.command_line import Reader, Settings, convert
from support.options import PER_DEVICE, Options

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
DEMO = {
    "model": "HuggingFaceTB/SmolLM2-135M",
    "data": (str(EXAMPLES / "demo.jsonl"),),
    "val_size": 12.0,
    "batch_size": 8,
    "num_train_epochs": 3.0,
    "learning_rate": 3e-4,
    "warmup_steps": 2.0,
    "logging_steps": 3.0,
    "eval_strategy": "epoch",
    "prompt_file": str(EXAMPLES / "demo_prompts.jsonl"),
    "prompt_tokens": 32,
}

# A repeat of a run must not replace its model, on the disk or on the hub. It keeps the batch size that the run had.
_NOT_REPEATED = {"config", "output_dir", "overwrite_output_dir", "resume_from_checkpoint", *PER_DEVICE}
_NOT_REPEATED |= {"push_to_hub", "hub_model_id", "hub_private_repo", "allow_reward_change"}
_NULL = "tag:yaml.org,2002:null"

# The values of these options often hold characters that mean something to YAML, as `## Reply:` and `[/INST]` do.
_PROSE = {"response_template", "instruction_template", "data_formatter_template", "system", "prompt"}
_WORDS = {"eot", "eos_token", "pad", "pad_token", "add_tokens", "add_special_tokens", "dataset_text_field"}
_LISTS = {"prompt", "add_tokens", "add_special_tokens"}


class ConfigPath(str):
    """The value of --config. It also names the options that the command sets on top of the file."""

    overridden: frozenset[str] = frozenset()


def over_demo(reader: Reader, settings: Settings) -> Settings:
    if not EXAMPLES.is_dir():
        reader.mistakes.append(f"The demo needs the folder {EXAMPLES}. Copy it too, or give --model and --data.")
    return _override(reader.kind, DEMO, settings)


def read_over_config(reader: Reader, given: Settings) -> Settings:
    """Return what the flags set, on top of what their --config sets."""
    config: Settings = {}
    with reader.noting():
        path = Path(convert("config", str, given["config"])).expanduser()
        earlier = len(reader.mistakes)
        config = reader.read(_options_in(path), under={})
        reader.mistakes[earlier:] = [f"{path}: {mistake}" for mistake in reader.mistakes[earlier:]]

    flags = reader.read(given, under=config)
    if "config" in flags:
        flags["config"] = ConfigPath(flags["config"])
        flags["config"].overridden = frozenset(flags)
    return _override(reader.kind, config, flags)


def _override(kind: type[Options], old: Settings, new: Settings) -> Settings:
    """Return `new` on top of `old`, less the old settings that would keep a new one from having its effect."""
    dropped = {other for name, option in kind.table().items() if name in new for other in option.replaces.split()}
    if new.get("val_size") == 0 and "eval_data" not in new:  # holding out no rows says nothing of other files
        dropped -= {"eval_data", "dataset_test_split"}
    if new.get("lora_rank") == 0:
        dropped |= {"lora_alpha", "lora_dropout", "target_modules", "target_parameters", "modules_to_save"}
    return {name: value for name, value in old.items() if name not in dropped} | new


def _options_in(path: Path) -> Settings:
    """Return the file's keys and their values, as they are written."""
    if not path.is_file():
        raise UserError(f"--config: there is no file {path}.")
    read = {".yaml": _read_yaml, ".yml": _read_yaml, ".toml": _read_toml}.get(path.suffix.lower(), _read_json)
    config = read(path)
    _refuse_repeats(path, [name.replace("-", "_") for name in config])

    if "format_version" in config:  # a run.json, or a checkpoint's state.json
        options = config.get("run", config).get("options", {})
        config = {name: value for name, value in options.items() if name not in _NOT_REPEATED}
    if config.get("config"):
        raise UserError(f"{path} names another config. Only one is read.")
    return {name.replace("-", "_"): value for name, value in config.items() if value not in (None, [])}


def _refuse_repeats(path: Path, keys: list[str]) -> None:
    """The readers of YAML and JSON would silently keep the last of two values."""
    for key, count in Counter(keys).items():
        if count > 1:
            raise UserError(f"{path}: {key} is set twice. Keep one of the two.")


def _read_json(path: Path) -> Settings:
    def as_dict(pairs: list[tuple[str, Any]]) -> Settings:
        _refuse_repeats(path, [key for key, _ in pairs])
        return dict(pairs)

    try:
        config = json.loads(path.read_bytes(), object_pairs_hook=as_dict)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return config


def _read_toml(path: Path) -> Settings:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None


def _read_yaml(path: Path) -> Settings:
    import yaml  # here, so that a command without such a file does not wait for it

    def as_written(node: Any) -> Any:
        """YAML would take 1e-4 for text, and the `no` of an eval_strategy for false. So each option's type decides."""
        if node.tag == _NULL:
            return None
        if node.id == "sequence":
            return [as_written(item) for item in node.value if item.tag != _NULL]
        return node.value if node.id == "scalar" else constructor.construct_document(node)

    constructor = yaml.constructor.SafeConstructor()
    try:
        documents = [node for node in yaml.compose_all(path.read_bytes(), yaml.SafeLoader) if node.tag != _NULL]
        if len(documents) != 1 or not isinstance(documents[0], yaml.MappingNode):
            raise UserError(f"{path} should hold one YAML document of lines such as 'learning_rate: 1e-4'.")
        [mapping] = documents
        _refuse_nested_repeats(path, mapping)

        constructor.flatten_mapping(mapping)  # this takes in the keys that `<<` names
        for key, value in mapping.value:
            if _loses_text(key, value):
                problem = f"YAML reads part of {key.value}'s text as a comment, a list, a tag or a null"
                advice = "Put the text in quotes, or give a comment a line of its own."
                raise UserError(f"{path}, line {key.start_mark.line + 1}: {problem}. {advice}")
        return {str(key.value): as_written(value) for key, value in mapping.value}
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = "Use plain spaces to indent and after a key, and quote text that has a colon, brackets or braces."
        raise UserError(f"{path}, line {line}: this is not valid YAML: {error.problem}. {advice}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML in UTF-8: {first_line(error)}") from None


def _refuse_nested_repeats(path: Path, node: Any) -> None:
    if node.id == "mapping":
        _refuse_repeats(path, [key.value for key, _ in node.value if key.id == "scalar"])
        for _, value in node.value:
            _refuse_nested_repeats(path, value)
    elif node.id == "sequence":
        for item in node.value:
            _refuse_nested_repeats(path, item)


def _loses_text(key: Any, value: Any) -> bool:
    """Say whether YAML may have taken part of an option's text for its own syntax. Both arguments are its nodes."""
    name = str(key.value).replace("-", "_")
    if name not in _PROSE | _WORDS:
        return False
    is_prose = name in _PROSE
    indent = key.start_mark.column
    if value.id == "sequence":
        is_in_brackets = value.flow_style and name not in _LISTS
        return is_in_brackets or any(item.tag == _NULL or _is_cut(item, is_prose, indent) for item in value.value)

    before = value.start_mark.buffer[key.end_mark.pointer : value.start_mark.pointer]
    starts_with_a_comment = is_prose and _is_unquoted(value) and "#" in before
    return starts_with_a_comment or _is_cut(value, is_prose, indent)


def _is_unquoted(node: Any) -> bool:
    return node.id == "scalar" and not node.style


def _is_cut(node: Any, is_prose: bool, indent: int) -> bool:
    """Say whether an unquoted text has lost its start to a tag or an anchor, or its end to a comment."""
    if not _is_unquoted(node):
        return False
    source = node.start_mark.buffer
    starts_with = source[node.start_mark.pointer]
    if starts_with == "!" or (starts_with == "&" and (is_prose or not node.value)):
        return True

    after = source[node.end_mark.pointer :]
    comment_on_its_line = re.match(r"[ \t]+#", after)
    comment_under_it = re.match(rf"\s*\n {{{indent + 1},}}#(?! ?- )", after)  # but not a list's item, commented out
    if not (comment_on_its_line or comment_under_it):
        return False
    if not node.value:
        return True
    is_set_off = re.match(r" {2,}# ", after)  # as comments are by convention
    return is_prose and node.tag != _NULL and not is_set_off
