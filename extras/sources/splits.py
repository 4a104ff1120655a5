"""Give each split of a data set its files, by the rules of the `datasets` library. Only names are looked at."""

import re
from collections import Counter
from posixpath import join, normpath
from typing import Any

import yaml
from fsspec.utils import glob_translate

from extras.sources.folders import is_data
from support import UserError, first_line
from support.rows import sources

Splits = dict[str, list[str]]  # each split's files, by their paths inside the data set
Config = dict[str, Any]  # an entry of `configs` in a data set's card

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
PACKED = re.compile(r"\.(bz2|xz|lz4|zst|zstd|zip)$")  # `datasets` unpacks these, so they belong to a split
_SHARD = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*")
_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_BETWEEN_WORDS = re.compile(r"[-._ 0-9/]")
_PREFERRED_KINDS = ("csv", "json", "parquet")  # where a split has as many files of each, the last of these wins
_CONFIG_KEYS = {"config_name", "data_files", "data_dir", "default", "features", "description", "version"}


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


def unread_settings(config: Config) -> list[str]:
    """Return the settings that are ignored, such as a CSV file's delimiter, which its reader finds by itself."""
    return sorted(map(str, config.keys() - _CONFIG_KEYS))


def of(paths: list[str], config: Config, name: str) -> Splits:
    """Return the files of each split. `paths` are all the files of the data set."""
    folder = normpath(str(config.get("data_dir") or "."))
    prefix = "" if folder == "." else f"{folder}/"
    inside = [path.removeprefix(prefix) for path in sorted(paths) if path.startswith(prefix)]
    data = [path for path in inside if is_data(PACKED.sub("", path)) and not _is_hidden(path)]

    if config.get("data_files"):
        splits = _as_declared(data, config["data_files"], name)
    elif "dataset_dict.json" in inside:  # `save_to_disk` gives each split a folder
        splits = _grouped(data, re.compile(r"([^/]+)/.+"))
    else:
        splits = _by_their_names([path for path in data if path != "config.json"])
    return {split: [join(prefix, path) for path in _of_one_kind(found)] for split, found in splits.items() if found}


def _is_hidden(path: str) -> bool:
    *folders, file = path.split("/")
    return file.startswith(".") or any(folder.startswith((".", "__")) for folder in folders)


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
            found += [path for path in paths if matches(path)]
    return {split: list(dict.fromkeys(found)) for split, found in splits.items()}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _by_their_names(paths: list[str]) -> Splits:
    """Split by data/SPLIT-00000-of-00002, or else by a word in a folder's name, or else by one in a file's."""
    shards = _grouped(paths, _SHARD)
    if shards:
        return shards

    folders = {path: path.rpartition("/")[0] for path in paths}
    files = {path: path.rpartition("/")[2] for path in paths}
    for parts in (folders, files):
        splits = {}
        for split, words in _WORDS.items():
            splits[split] = [path for path in paths if words.intersection(_BETWEEN_WORDS.split(parts[path]))]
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


def _of_one_kind(paths: list[str]) -> list[str]:
    """Return the files of the most common format. A data set may hold the same rows in two, or notes beside them."""
    counts = Counter(map(_kind, paths))

    def merit(kind: str) -> tuple[int, int]:
        return counts[kind], _PREFERRED_KINDS.index(kind) if kind in _PREFERRED_KINDS else -1

    best = max(counts, key=merit)
    return [path for path in paths if _kind(path) == best]


def _kind(path: str) -> str:
    ending = PACKED.sub("", path).lower().removesuffix(".gz").rpartition(".")[2]
    return "json" if "json" in ending else ending
