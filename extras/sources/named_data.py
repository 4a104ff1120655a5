"""--dataset_name: find the files of the training and evaluation splits of a data set, on the hub or in a folder."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from extras.sources import folders, remote, splits
from support import UserError, first_line, log, read_json, write_json
from support.options import HUB_ID, NO_SPLIT, Options, cache_folder
from support.rows import sources
from support.rows.cache import short_hash
from support.rows.corpus import Located
from support.rows.sources import File

_CARD = "README.md"


class _DataSet(NamedTuple):
    paths: list[str]  # of all its files, inside it
    get: Callable[[str], File]  # one of those, on this machine
    notes: tuple[str, ...] = ()


def locate(options: Options) -> tuple[list[Located], list[Located]]:
    """Return the splits to train on, and those to evaluate on. Only their files are downloaded."""
    pairs = [_splits_of(name, options) for name in options.dataset_name]
    return [training for training, _ in pairs], [evaluation for _, evaluation in pairs if evaluation]


def _splits_of(name: str, options: Options) -> tuple[Located, Located | None]:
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
        return Located(name, files), Located(name, files) if is_evaluated else None

    def read(inside: str) -> bytes:
        if inside not in data_set.paths:
            raise FileNotFoundError(inside)
        return data_set.get(inside).path.read_bytes()

    card = read(_CARD).decode("utf-8-sig", "replace").replace("\r\n", "\n") if _CARD in data_set.paths else ""
    config = splits.config_in(card, options.dataset_config, name)
    paths = folders.as_saved(name, data_set.paths, read)
    found = splits.of(paths, config, name)
    if not found:
        raise UserError(f"{name} has no data files ({sources.KINDS}) to read. A loading script is never run.")
    training = _choose([options.dataset_train_split], list(found), name, "--dataset_train_split")
    evaluation = _evaluation_split(options, list(found), name)

    # With a config, the other files are those of other configs.
    in_no_split = [] if config else sorted(set(filter(folders.is_data, paths)).difference(*found.values()))
    notes = data_set.notes + folders.not_read(in_no_split)

    def fetched(split: str) -> Located:
        shown = f"{name}:{split}"
        chosen = splits.of_one_kind(folders.readable(shown, found[split]), shown)
        if not config.get("data_files"):  # the rules of `datasets` miss Test.jsonl, and would train on training_log.txt
            folders.refuse_text_among_rows(shown, chosen, beside=in_no_split)
            folders.refuse_several_splits(shown, chosen, for_training=split == "train")
        return Located(shown, [data_set.get(path)._replace(notes=notes) for path in chosen])

    return fetched(training), fetched(evaluation) if evaluation else None


def _evaluation_split(options: Options, there: list[str], name: str) -> str:
    """Return the name of the split to evaluate on, which is empty where there is to be none."""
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


def _in_folder(folder: Path, cache: Path) -> _DataSet:
    def get(path: str) -> File:
        return File(str(folder / path), folder.absolute() / path)

    return _DataSet([Path(file).relative_to(folder).as_posix() for file in folders.files_in(folder, cache)], get)


def _on_hub(name: str, cache: Path) -> _DataSet:
    """List a data set of the hub. The listing is kept as a download is, so that it serves without a network."""
    from huggingface_hub import hf_hub_download  # slow to import

    [kept] = remote.fetch(name, cache / "downloads" / short_hash(f"listing of {name}"), _fetch_listing)
    listing = read_json(kept.path)

    def get(path: str) -> File:
        shown = f"hf://datasets/{listing['id']}/{path}"
        try:
            copy = hf_hub_download(listing["id"], path, repo_type="dataset", revision=listing["commit"])
        except Exception as error:  # the hub's client passes on its HTTP library's errors
            raise UserError(f"Cannot fetch {shown}: {_why_not(error)}") from None
        return File(shown, Path(copy))

    return _DataSet(listing["paths"], get, kept.notes)


def _why_not(error: Exception) -> str:
    """Say why the hub did not give a file. Its client words most refusals as faults of the network."""
    for cause in filter(None, (error, error.__cause__)):
        if remote.status_of(cause) in (401, 403):
            advice = "If it is gated, accept its terms there. Run `hf auth login` with a token that may read it."
            return f"the hub refuses access ({remote.status_of(cause)}). {advice}"
    if remote.is_offline():
        return "it is not in the cache, and offline mode is on. Run `python data.py` once with a network."
    return first_line(error.__cause__ or error)


def _fetch_listing(name: str, folder: Path) -> list[File]:
    from huggingface_hub import HfApi, errors
    from huggingface_hub.hf_api import RepoFile

    repository, _, revision = name.partition("@")
    try:
        about = HfApi().dataset_info(repository, revision=revision or None, timeout=60)
    except errors.RepositoryNotFoundError:
        advice = "If it is private or gated, run `hf auth login`."
        raise UserError(f"There is no file, folder or hub data set {repository}. {advice}") from None

    def save(path: Path) -> None:
        # The answer above names some files too, but only the tree, which comes in pages, is sure to have them all.
        tree = HfApi().list_repo_tree(about.id, recursive=True, revision=about.sha, repo_type="dataset")
        paths = [entry.path for entry in tree if isinstance(entry, RepoFile)]
        # An old name, such as wikitext, leads to the present one, which is what `id` holds.
        write_json(path, {"id": about.id, "commit": about.sha, "paths": paths})

    return [File(name, remote.keep(folder, f"tree of {about.id} at {about.sha}", save))]
