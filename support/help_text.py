"""The text of --help: a script's own words, the options that most runs need, and then all the others by heading."""

import textwrap
from itertools import groupby

from support.options import Option, Options

# The options that open each script's help.
_COMMON = {
    "train": """model data output_dir val_size num_train_epochs learning_rate batch_size max_seq_length lora_rank
        load_in_4bit objective reward""",
    "data": "model data dataset_name val_size max_seq_length overlong columns show dump",
    "generate": "model prompt prompt_file chat system prompt_tokens temperature output_file",
}
_CLOSING = """
Options of Trainer, TRL and run_clm.py, such as --bf16, --use_peft and --max_length, are read too.
docs/migrating.md says what each means here.
"""


def page(about: str, script: str, kind: type[Options]) -> str:
    """Return a script's help, which lists no option twice. A subclass's own options come first."""
    if script not in _COMMON:  # its own words list the few options that it reads
        return about.strip() + "\n"

    table = kind.table()
    first = [name for name in table if not hasattr(Options, name)] + _COMMON[script].split()
    lines = [about.strip(), "\nThe options that most runs need:"]
    lines += [_entry(table.pop(name)) for name in first]
    for heading, options in groupby(table.values(), lambda option: option.heading):
        lines += [f"\n{heading}:", *map(_entry, options)]
    return "\n".join([*lines, _CLOSING])


def description(option: Option) -> str:
    """Return the option's help, with its default."""
    default = " ".join(option.default) if isinstance(option.default, tuple) else option.default
    if default not in ("", None):
        return f"{option.help} Default: {str(default).lower().removesuffix('.0')}."
    return option.help if "default" in option.help else f"{option.help} Default: none."


def _entry(option: Option) -> str:
    title = f"  --{option.name} {'|'.join(option.choices.split())}".rstrip()
    if option.aliases:
        title += f"  (or --{', --'.join(option.aliases.split())})"
    return "\n      ".join([title, *textwrap.wrap(description(option), 94, break_on_hyphens=False)])
