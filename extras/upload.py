"""--push_to_hub: upload a finished model. Its run's logs, checkpoints and samples stay on this machine."""

import re
from pathlib import Path

from run import Run
from support import UserError, first_line, log, ranks
from support.options import Options
from support.runs import manifest, saving

_OF_THE_MODEL = re.compile(rf"(adapter/)?({manifest.MODEL_FILES}|{manifest.ADAPTER_FILES}|quantization_config\.json)")
_WEIGHTS = re.compile(rf"{manifest.ADAPTER_FILES}|model\.safetensors(\.index\.json)?|pytorch_model\.bin")


def check(run: Run) -> None:
    """Say before the training what would make the upload fail after it. Nothing is sent."""
    from huggingface_hub import get_token, utils  # slow to import

    name = _repository(run.options, run.folder)
    try:
        utils.validate_repo_id(name)
    except ValueError:
        raise UserError(f"'{name}' cannot name a repository on the hub. Give --hub_model_id OWNER/NAME.") from None
    if not get_token():
        log.warn("--push_to_hub needs a login, and there is none. Run `hf auth login` before this run ends.")


def push(run: Run) -> None:
    model = saving.model_folder(run.folder, run.options)
    address = ranks.on_first(lambda: _upload(run.options, run.folder, model))
    log.say(f"The model is on the hub, at {address}")


def _repository(options: Options, output: Path) -> str:
    return options.hub_model_id or output.resolve().name


def _upload(options: Options, output: Path, model: Path) -> str:
    from huggingface_hub import HfApi

    # Only files that an export wrote are sent, whatever else a user keeps in the folder.
    paths = [output / name for name in manifest.listed(output) if _OF_THE_MODEL.fullmatch(name)]
    names = [path.relative_to(model).as_posix() for path in paths if path.is_relative_to(model) and path.is_file()]
    if not names:
        raise UserError(f"--push_to_hub has nothing to upload: {model} holds no exported model.")

    name = _repository(options, output)
    log.say(f"Uploading {len(names)} files to {name}")
    try:
        api = HfApi()
        repository = api.create_repo(name, private=options.hub_private_repo, exist_ok=True)
        there = [file.rfilename for file in api.model_info(repository.repo_id).siblings or []]
        # A loader would take an earlier adapter, or earlier weights, for part of this model.
        rivals = [file for file in there if _WEIGHTS.fullmatch(file) and file not in names]
        if not rivals:
            api.upload_folder(repo_id=repository.repo_id, folder_path=model, allow_patterns=names)
    except Exception as error:  # the hub's client passes on its HTTP library's errors
        problem = f"The model is safe in {model}, but the upload to {name} failed: {first_line(error)}"
        advice = f"Check `hf auth login` and the network. Then run again with --output_dir {output}"
        raise UserError(f"{problem}. {advice}, and without --overwrite_output_dir: that only uploads.") from None
    if rivals:
        problem = f"The model is safe in {model}, but {name} holds another model's {', '.join(rivals)}"
        advice = f"Remove that there, or give another --hub_model_id. Then run again with --output_dir {output}"
        raise UserError(f"{problem}. {advice}, and without --overwrite_output_dir: that only uploads.")
    return str(repository)
