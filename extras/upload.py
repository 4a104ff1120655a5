"""--push_to_hub: upload a finished model. Its run's logs, checkpoints and samples stay on this machine.

A repository holds one run's model. A marker file there has the run's id in its name, and lists what the run sent.
"""

import json
import re
from pathlib import Path
from typing import Any

from run import Run
from support import UserError, first_line, log, ranks, read_json
from support.options import Options
from support.runs import manifest, output_folder, saving

_MARKER = ".plaintune-run-"
_OF_A_MODEL = rf"{manifest.MODEL_FILES}|{manifest.ADAPTER_FILES}|(source|quantization_config)\.json"
_SENT = re.compile(rf"(adapter/)?({_OF_A_MODEL})")
# transformers, peft or vLLM would take any of these for part of the model.
_READ_BY_LOADERS = re.compile(
    rf"(adapter/)?({_OF_A_MODEL}|[^/]*\.(safetensors|bin|pt|h5|msgpack)(\.index\.json)?|[^/]*\.(model|tiktoken)"
    r"|(vocab|chat_template|tekken|params|quantize_config|hf_quant_config)\.json|(vocab|merges)\.txt"
    r"|tokenizer\.model\..*|additional_chat_templates/.*)"
)
_KEY_OF_A_PATH = re.compile(r".*(path|file|dir|folder)")
_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})")  # a model in the hub's cache


def check(run: Run) -> None:
    """Find before the training what would stop the upload after it. Nothing is sent."""
    ranks.on_first(lambda: _check(run.options, run.folder))


def _check(options: Options, output: Path) -> None:
    from huggingface_hub import HfApi, errors, get_token, utils  # slow to import

    name = _repository(options, output)
    try:
        utils.validate_repo_id(name)
    except ValueError:
        raise UserError(f"'{name}' cannot name a repository on the hub. Give --hub_model_id OWNER/NAME.") from None
    if not get_token():
        log.warn("--push_to_hub needs a login, and there is none. Run `hf auth login` before this run ends.")
        return

    api = HfApi()
    try:
        repository = api.model_info(name if "/" in name else api.get_full_repo_name(name), timeout=30)
        _earlier_upload(api, repository, options, output_folder.earlier_run(options).get("id", ""))
    except errors.RepositoryNotFoundError:
        pass  # the upload creates it
    except UserError:
        raise
    except Exception as error:  # the hub's client passes on its HTTP library's errors
        log.warn(f"The hub does not answer for {name} ({first_line(error)}). The upload will check it again.")


def push(run: Run) -> None:
    log.say(ranks.on_first(lambda: _push(run.options, run.folder, run.record["id"])))


def _push(options: Options, output: Path, run_id: str) -> str:
    model = saving.model_folder(output, options)
    # Only files that an export wrote are sent, whatever else a user keeps in the folder.
    paths = [output / name for name in sorted(manifest.listed(output)) if _SENT.fullmatch(name)]
    paths = [path for path in paths if path.is_relative_to(model) and path.is_file()]
    if not paths:
        raise UserError(f"--push_to_hub has nothing to upload: {model} holds no exported model.")
    files = {path.relative_to(model).as_posix(): _contents(path) for path in paths}

    name = _repository(options, output)
    log.say(f"Uploading {len(files)} files to {name}")
    try:
        return _upload(name, files, options, run_id)
    except UserError as error:
        problem = f"nothing was uploaded. {error}"
    except Exception as error:  # the hub's client passes on its HTTP library's errors
        problem = f"the upload to {name} failed: {first_line(error)}. Check `hf auth login` and the network."
    advice = f"Then run again with --output_dir {output}, and without --overwrite_output_dir: that only uploads."
    raise UserError(f"The model is safe in {model}, but {problem} {advice}")


def _repository(options: Options, output: Path) -> str:
    return options.hub_model_id or output.resolve().name


def _upload(name: str, files: dict[str, Path | bytes], options: Options, run_id: str) -> str:
    """Put these files in place of the run's earlier upload, in one commit, and say where they are."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api = HfApi()
    # The hub leaves a repository that exists as public or private as it was, so it is asked afterwards.
    address = api.create_repo(name, private=options.hub_private_repo is not False, exist_ok=True)
    repository = api.model_info(address.repo_id)
    outdated = _earlier_upload(api, repository, options, run_id) - files.keys()

    marker = {_MARKER + run_id: json.dumps({"files": sorted(files)}, indent=2).encode()}
    changes: list[Any] = [CommitOperationDelete(file) for file in sorted(outdated)]
    changes += [CommitOperationAdd(file, contents) for file, contents in (files | marker).items()]
    # With a parent, the commit fails if another run has uploaded since the check.
    api.create_commit(repository.id, changes, commit_message="Upload the model", parent_commit=repository.sha)
    return f"The model is on the hub, in the {'private' if repository.private else 'public'} repository {address}"


def _earlier_upload(api: Any, repository: Any, options: Options, run_id: str) -> set[str]:
    """Return the files that this run has uploaded before. Stop if the repository is not one that it may use."""
    name = repository.id
    if not repository.private and options.hub_private_repo is not False:
        advice = "Make it private, give another --hub_model_id, or publish the model with --hub_private_repo false."
        raise UserError(f"{name} is public. {advice}")

    there = {file.rfilename for file in repository.siblings or []}
    marker = _MARKER + run_id
    ours = set()
    if marker in there:
        ours = set(read_json(Path(api.hf_hub_download(name, marker, revision=repository.sha)))["files"])
    other_markers = sorted(file for file in there - {marker} if file.startswith(_MARKER))
    others = other_markers + sorted(filter(_READ_BY_LOADERS.fullmatch, there - ours))
    if others:
        what = "another run's model" if other_markers else "files that this run did not upload, and that loaders read"
        raise UserError(f"{name} holds {what}: {', '.join(others)}. Give another --hub_model_id, or delete them there.")
    return ours & there


def _contents(path: Path) -> Path | bytes:
    """Return the file itself or, if it is a config that names places on this machine, a copy that does not."""
    if not path.name.endswith("config.json"):
        return path
    config = read_json(path)
    portable = _without_paths(config)
    if portable == config:
        return path

    # The folder's last part would not do for an adapter's base: `gpt2` is some other model on the hub.
    base = config.get("base_model_name_or_path")
    if snapshot := _SNAPSHOT.fullmatch(str(base)):
        portable |= {"base_model_name_or_path": snapshot[1].replace("--", "/"), "revision": snapshot[2]}
    elif portable.get("base_model_name_or_path") != base:
        log.say("The adapter's base is a local folder, so the uploaded adapter_config.json names no base.")
    return json.dumps(portable, indent=2).encode()


def _without_paths(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _without_paths(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_paths(item, key) for item in value]
    is_local = isinstance(value, str) and value.startswith(("/", "~", "./", "../"))
    return "" if is_local and _KEY_OF_A_PATH.fullmatch(key) else value
