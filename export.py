"""Turn a checkpoint or an adapter into a whole model. Training ends with the same export.

python export.py --model DIR --output_dir OUT

  --model                  a checkpoint-N, a best-N or an adapter; with a hub id, --revision may name a commit
  --output_dir             the folder to write the model in
  --save_dtype             bf16, fp16 or fp32; by default the type of the model that training started from
  --overwrite_output_dir   replace a model that is in that folder; its other files stay
  --tokenizer              a folder or hub id, if not the model's
  --load_in_4bit false     merge an adapter that was trained on a 4-bit base into the original weights instead
"""

from support import command_line

if __name__ == "__main__":
    command_line.start(__doc__, "export")

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import model_utils
from support import UserError, files, hub, log, ranks, read_json
from support.models import model_files
from support.models.model_files import Blueprint, ExportInfo
from support.options import Options
from support.rows import tokenizer
from support.runs import manifest, output_folder, saving

_FLAGS = ("model", "revision", "output_dir", "save_dtype", "overwrite_output_dir", "tokenizer", "config")


def trained_from(folder: Path, blueprint: Blueprint) -> ExportInfo:
    """Return what is known of the weights that a saved model or adapter started from, which decide the rounding."""
    if blueprint.origin.adapter:
        return blueprint.source
    kept = read_json(folder / model_files.SOURCE_FILE)
    if "exact" in kept:
        return ExportInfo(kept["dtype"], kept["exact"], wide=kept.get("wide", []))

    # A checkpoint of format 1 has only its source's config to go by.
    run = read_json(folder / "state.json").get("run")
    if not run:
        return blueprint.source
    dtype = run["model_config"].get("dtype") or run["model_config"].get("torch_dtype") or "float32"
    was_exact = dtype != "float32" and not run["options"]["from_scratch"]
    kinds = {"bfloat16": ["bf16", "fp16"], "float16": ["fp16"]}[dtype] if was_exact else []
    return ExportInfo(dtype, dict.fromkeys(kinds, list(blueprint.stored)))


def check_output(folder: Path, overwrite: bool, inputs: list[Path]) -> None:
    """Accept an empty folder, or that of the run which trained the first of `inputs`."""
    files.refuse_to_overwrite("--output_dir", [folder], inputs)
    is_run = bool(output_folder.record_in(folder))
    if is_run and not inputs[0].resolve().is_relative_to(folder.resolve()):
        raise UserError(f"{folder} holds a run whose logs are not of {inputs[0]}. Choose another --output_dir.")
    has_model = (folder / "config.json").exists()
    if is_run and has_model and not overwrite:
        advice = "Choose another --output_dir, or add --overwrite_output_dir to replace only that model."
        raise UserError(f"{folder} holds a run and its finished model. {advice}")
    if not overwrite and (has_model or not manifest.is_output(folder)):
        output_folder.require_empty(folder, "files already")


def main() -> None:
    flags = command_line.read_flags(sys.argv[1:])
    given = command_line.resolve(flags, demo=False)
    unused = [f"--{name}" for name in flags if name not in (*_FLAGS, *hub.FOUR_BIT_OPTIONS)]
    if unused:
        log.warn(f"export.py ignores {', '.join(unused)}: the folder says what was trained.")
    if not given.output_dir:
        raise UserError("Give --output_dir: the folder to write the model in.")

    options = Options(model=given.model, revision=given.revision, save_dtype=given.save_dtype, precision="fp32")
    origin = hub.locate(replace(options, tokenizer=given.tokenizer), weights=True)
    options = hub.options_for(replace(options, max_steps=0, **hub.four_bit_options(given)), origin)
    saved = origin.adapter or origin.folder

    tok = tokenizer.load(origin.tokenizer, origin.config, options)
    blueprint = model_files.make_blueprint(origin, tok, options, [], least_vocab=0, trains=False)
    blueprint = replace(blueprint, source=trained_from(saved, blueprint))

    # The model gets no memory: each tensor is read only when its turn comes.
    model = model_utils.build(blueprint, options, torch.device("cpu"))
    read = model_utils.StartingWeights(blueprint, options.seed).rows
    folder = Path(given.output_dir).expanduser()
    ranks.on_first(lambda: check_output(folder, given.overwrite_output_dir, [saved, origin.folder, origin.tokenizer]))
    with output_folder.locked(folder):
        ranks.on_first(lambda: manifest.tidy(folder))
        output_folder.write_together(folder, partial(saving.write_whole, model, blueprint, options, read=read))
    if options.load_in_4bit is not None:
        log.say(f"Note: {hub.four_bit().note(blueprint)}.")
    log.say(f"The model is in {folder}, in {saving.export_dtype(blueprint, options)}")


if __name__ == "__main__":
    ranks.launch(main)
