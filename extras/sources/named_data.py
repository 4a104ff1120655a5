"""--dataset_name: a data set on the hub or in a folder, to the files of its training and evaluation splits."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from extras.sources import splits
from support import UserError, first_line, log, read_json, write_json
from support.option_checks import HUB_ID
from support.options import NO_SPLIT, DataOptions, cache_folder
from support.rows import sources
from support.rows.sources import File

_CARD = "README.md"


class Split(NamedTuple):
    name: str  # as the report shows it
    files: list[File]


class Named(NamedTuple):
    training: list[Split]
    evaluation: list[Split]


class _DataSet(NamedTuple):
    paths: list[str]  # of all its files, inside it
    get: Callable[[str], File]  # one of those, on this machine
    notes: tuple[str, ...] = ()


def locate(options: DataOptions) -> Named:
    """Only the files of the splits that are used are downloaded."""
    named = Named([], [])
    for name in options.dataset_name:
        training, evaluation = _files_of(name, options)
        named.training.append(training)
        if evaluation:
            named.evaluation.append(evaluation)
    return named


def _files_of(name: str, options: DataOptions) -> tuple[Split, Split | None]:
    cache = cache_folder(options)
    path = Path(name).expanduser()
    if os.path.isdir(path):
        data_set = _in_folder(path, cache)
    elif HUB_ID.fullmatch(name) and not os.path.exists(path) and not sources.SUFFIX.search(name):
        data_set = _on_hub(name, cache)
    else:  # a file, a glob or a URL, which is all one split
        files = sources.locate(name, cache)
        splits.config_in("", options.dataset_config, name)
        _choose([options.dataset_train_split], ["train"], name, "--dataset_train_split")
        is_evaluated = _evaluation_split(options, ["train"], name)
        return Split(name, files), Split(name, files) if is_evaluated else None

    card = data_set.get(_CARD).path.read_text("utf-8-sig", "replace") if _CARD in data_set.paths else ""
    config = splits.config_in(card, options.dataset_config, name)
    found = splits.of(data_set.paths, config, name)
    if not found:
        raise UserError(f"{name} has no data files ({sources.KINDS}) to read. A loading script is never run.")
    training = _choose([options.dataset_train_split], list(found), name, "--dataset_train_split")
    evaluation = _evaluation_split(options, list(found), name)
    notes = data_set.notes + _notes_on(data_set.paths, config, found)

    def fetched(split: str) -> Split:
        for path in filter(splits.PACKED.search, found[split]):
            raise UserError(f"{name}: of packed files only .gz is read, and {split} has {path}. Unpack a copy of it.")
        return Split(f"{name}:{split}", [data_set.get(path)._replace(notes=notes) for path in found[split]])

    return fetched(training), fetched(evaluation) if evaluation else None


def _evaluation_split(options: DataOptions, there: list[str], name: str) -> str:
    """Empty where there is to be none."""
    wanted = options.dataset_test_split
    split = _choose(list(wanted), [*there, NO_SPLIT], name, "--dataset_test_split")
    if split != NO_SPLIT:
        return split
    if len(wanted) > 1:
        missing = " or ".join(one for one in wanted if one != NO_SPLIT)
        advice = "Hold out some rows with --val_size 0.05, or name a split with --dataset_test_split."
        log.warn(f"{name} has no {missing} split to evaluate on (it has: {', '.join(there)}). {advice}")
    return ""


def _choose(wanted: list[str], there: list[str], name: str, option: str) -> str:
    for split in wanted:
        if split in there:
            return split
    message = f"{name} has no split '{wanted[0]}'. Give {option} one of: {', '.join(there)}."
    if "[" in wanted[0]:
        message += " For a part of one, use --max_train_samples, --max_eval_samples or --val_size."
    raise UserError(message)


def _notes_on(paths: list[str], config: splits.Config, found: splits.Splits) -> tuple[str, ...]:
    notes = []
    settings = splits.unread_settings(config)
    if settings:
        notes.append(f"not read: {', '.join(settings)} in the config of its {_CARD}")

    # With a config, the other files are those of other configs.
    in_a_split = {path for files in found.values() for path in files}
    others = sorted(path for path in paths if sources.is_data(path) and path not in in_a_split)
    if others and not config:
        notes.append(f"not read: {', '.join(others[:5])} ({len(others)} in all)")
    return tuple(notes)


def _in_folder(folder: Path, cache: Path) -> _DataSet:
    def get(path: str) -> File:
        return File(str(folder / path), folder / path)

    return _DataSet([Path(file).relative_to(folder).as_posix() for file in sources.files_in(folder, cache)], get)


def _on_hub(name: str, cache: Path) -> _DataSet:
    """The listing is kept as a download is, so that it serves without a network. The files go in the hub's cache."""
    from huggingface_hub import hf_hub_download  # slow to import

    [kept] = sources.fetch(name, cache / "downloads" / sources.short_hash(f"listing of {name}"), _fetch_listing)
    listing = read_json(kept.path)

    def get(path: str) -> File:
        shown = f"hf://datasets/{listing['id']}/{path}"
        try:
            copy = hf_hub_download(listing["id"], path, repo_type="dataset", revision=listing["commit"])
        except Exception as error:  # the hub's client passes on its HTTP library's errors
            advice = "If it is gated, accept its terms on the hub and run `hf auth login`."
            raise UserError(f"Cannot fetch {shown}: {first_line(error)} {advice}") from None
        return File(shown, Path(copy))

    return _DataSet(listing["paths"], get, kept.notes)


def _fetch_listing(name: str, folder: Path) -> list[File]:
    from huggingface_hub import HfApi, errors

    repository, _, revision = name.partition("@")
    try:
        about = HfApi().dataset_info(repository, revision=revision or None, timeout=60)
    except errors.RevisionNotFoundError:
        raise UserError(f"The data set {repository} has no revision '{revision}'.") from None
    except errors.RepositoryNotFoundError:
        advice = "If it is private or gated, run `hf auth login`."
        raise UserError(f"There is no file, folder or hub data set {repository}. {advice}") from None

    # An old name, such as wikitext, leads to the present one, which is what `id` holds.
    listing = {"id": about.id, "commit": about.sha, "paths": [file.rfilename for file in about.siblings or []]}
    return [File(name, sources.store(folder / "listing", str(about.sha), partial(write_json, value=listing)))]
