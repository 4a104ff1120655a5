"""Give each split of a data set its files, by the rules of the `datasets` library. Only names are looked at."""

import re
from collections import Counter
from posixpath import basename, dirname, join, normpath
from typing import Any

import yaml
from fsspec.utils import glob_translate

from extras.sources import folders
from support import UserError, first_line
from support.options import NO_SPLIT
from support.rows import sources

Splits = dict[str, list[str]]  # each split's files, by their paths inside the data set
Config = dict[str, Any]  # an entry of `configs` in a data set's card

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_SHARD = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*")
_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_BETWEEN_WORDS = re.compile(r"[-._ 0-9/]")
_PREFERRED_KINDS = ("csv", "json", "parquet")  # where a split has as many files of each, the last of these wins
# A config's settings for the readers of `datasets`, which ours would not follow. They find a delimiter by themselves.
_READER_SETTINGS = """filters columns usecols names column_names header skiprows skipfooter nrows comment quoting
    quotechar escapechar"""


def config_in(card: str, wanted: str, name: str) -> Config:
    """Return the wanted config of the data set's card, which is its README.md. It is empty if the card has none."""
    configs = _configs_of(card, name)
    if not configs and wanted in ("", "default"):
        return {}
    by_name = {str(config.get("config_name")): config for config in configs}
    if wanted in by_name:
        return by_name[wanted]

    defaults = [config for key, config in by_name.items() if key == "default" or config.get("default")]
    if not wanted and (defaults or len(configs) == 1):
        return (defaults or configs)[0]
    if not configs:
        raise UserError(f"{name} has no config '{wanted}', nor any other. Leave out --dataset_config.")
    problem = f"has no config '{wanted}'" if wanted else "has several configs"
    raise UserError(f"{name} {problem}. Give --dataset_config one of: {', '.join(by_name)}.")


def _configs_of(card: str, name: str) -> list[Config]:
    front_matter = _FRONT_MATTER.match(card)
    try:
        about = yaml.safe_load(front_matter[1]) if front_matter else None
    except (yaml.YAMLError, ValueError) as error:
        advice = "Mend it, or name the files with --data."
        raise UserError(f"{name}: the top of its README.md is not valid YAML ({first_line(error)}). {advice}") from None

    configs = about.get("configs") or [] if isinstance(about, dict) else []
    if not isinstance(configs, list) or not all(isinstance(config, dict) for config in configs):
        raise UserError(f"{name}: the configs in its README.md should be a list, each with a config_name.")
    return configs


def of(paths: list[str], config: Config, name: str) -> Splits:
    """Return the files of each split. `paths` are all the files of the data set."""
    for setting in _READER_SETTINGS.split():
        if setting in config:
            problem = f"its README.md sets {setting}, which changes the rows and is not followed here"
            raise UserError(f"{name}: {problem}. Save the rows with `datasets`, or name the files with --data.")

    folder = normpath(str(config.get("data_dir") or "."))
    prefix = "" if folder == "." else f"{folder}/"
    inside = [path.removeprefix(prefix) for path in sorted(paths) if path.startswith(prefix)]
    data = [path for path in inside if folders.may_hold_rows(path) and not _is_hidden(path)]

    if config.get("data_files"):
        splits = _as_declared(data, config["data_files"], name)
    elif "dataset_dict.json" in inside:  # `save_to_disk` gives each split a folder
        splits = _grouped(data, re.compile(r"([^/]+)/.+"))
    else:
        splits = _by_their_names(folders.without_notes([path for path in data if path != "config.json"]))
    return {split: [join(prefix, path) for path in found] for split, found in splits.items() if found}


def _is_hidden(path: str) -> bool:
    *above, file = path.split("/")
    return file.startswith(".") or any(folder.startswith((".", "__")) for folder in above)


def _as_declared(paths: list[str], data_files: Any, name: str) -> Splits:
    """Return the splits that a card declares. Patterns that it gives with no split are for training."""
    splits: Splits = {}
    for entry in _as_list(data_files):
        if isinstance(entry, str):
            entry = {"split": "train", "path": entry}
        if not isinstance(entry, dict) or not {"split", "path"} <= entry.keys():
            raise UserError(f"{name}: each of the data_files in its README.md should have a split and a path.")
        found = splits.setdefault(str(entry["split"]), [])
        for pattern in _as_list(entry["path"]):
            matches = re.compile(glob_translate(normpath(str(pattern)))).match
            if not any(map(matches, paths)):
                raise UserError(
                    f"{name}: its README.md names {pattern}, but it has no such data file ({sources.KINDS})."
                )
            found += folders.without_notes(list(filter(matches, paths)), asked_for=basename(str(pattern)))
    return {split: list(dict.fromkeys(found)) for split, found in splits.items()}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _by_their_names(paths: list[str]) -> Splits:
    """Split by data/SPLIT-00000-of-00002, or else by a word in a folder's name, or else by one in a file's."""
    shards = _grouped(paths, _SHARD)
    if shards:
        return shards

    for part_of in (dirname, basename):
        splits = {}
        for split, words in _WORDS.items():
            splits[split] = [path for path in paths if words.intersection(_BETWEEN_WORDS.split(part_of(path)))]
        if any(splits.values()):
            return splits
    return {"train": paths}


def _grouped(paths: list[str], pattern: re.Pattern[str]) -> Splits:
    """Group the paths by what the pattern's first group matches."""
    splits: Splits = {}
    for path in paths:
        match = pattern.fullmatch(path)
        if match:
            splits.setdefault(match[1], []).append(path)
    return splits


def of_one_kind(paths: list[str], name: str) -> list[str]:
    """Return the files of the most common format. A data set may hold the same rows in two."""
    counts = Counter(map(_kind, paths))

    def merit(kind: str) -> tuple[int, int]:
        return counts[kind], _PREFERRED_KINDS.index(kind) if kind in _PREFERRED_KINDS else -1

    best = max(counts, key=merit)
    chosen = [path for path in paths if _kind(path) == best]
    stems = {folders.stem(basename(path)) for path in chosen}
    for path in paths:
        if folders.stem(basename(path)) not in stems:
            raise UserError(f"{name} has files of two formats ({chosen[0]}, {path}). Name those meant with --data.")
    return chosen


def _kind(path: str) -> str:
    ending = path.lower().removesuffix(".gz").rpartition(".")[2]
    return {"jsonl": "json", "ndjson": "json", "md": "txt"}.get(ending, ending)


def implied_test_split(settings: dict[str, Any], picks_the_best: bool) -> tuple[str, ...]:
    """A data set's held-out split is used only where evaluation is asked for. Each trainer has its own name for it."""
    if settings.get("eval_data") or settings.get("val_size"):
        return (NO_SPLIT,)
    if settings.get("do_eval"):
        return ("validation", "test", NO_SPLIT)
    is_asked = picks_the_best or any(map(settings.get, ("eval_strategy", "eval_steps", "max_eval_samples")))
    if (is_asked and settings.get("eval_strategy") != "no") or settings.get("max_steps") == 0:
        return ("test", "validation", NO_SPLIT)
    return (NO_SPLIT,)
