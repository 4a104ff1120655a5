"""Turn a checkpoint or an adapter into a whole model. Training ends with the same export.

python export.py --model DIR --output_dir OUT

  --model                  a checkpoint-N, a best-N or an adapter; with a hub id, --revision may name a commit
  --output_dir             the folder to write the model in
  --save_dtype             bf16, fp16 or fp32; by default the type of the model that training started from
  --overwrite_output_dir   replace a model that is in that folder; its other files stay
  --tokenizer              a folder or hub id, if not the model's
  --load_in_4bit false     merge an adapter that was trained on a 4-bit base into the original weights instead
"""

from support.command_line import before_torch, read_flags, resolve, stop_at_mistakes

if __name__ == "__main__":
    before_torch(__doc__, list_options=False)
    stop_at_mistakes(reads_data=False, checks_paths=False)  # a run.json may name files that an export can lack

import sys
from dataclasses import replace
from functools import partial

from extras.weights import four_bit_options
from support import UserError, hub, log, ranks
from support.models import model_files
from support.options import Options
from support.rows import tokenizer
from support.runs import atomic, checkpoint, model_writer, output_folder, source_facts
from support.runs.saving import model_folder as model_folder  # SHIM
from support.runs.saving import publish as publish  # SHIM
from support.runs.saving import save as save  # SHIM
from support.runs.saving import write_from_files
from support.runs.saving import write_whole as write_whole  # SHIM

_FLAGS = ("model", "revision", "output_dir", "save_dtype", "overwrite_output_dir", "tokenizer", "config")


def main() -> None:
    flags = read_flags(sys.argv[1:])
    given = resolve(flags, demo=False)
    unused = [f"--{name}" for name in flags if name not in (*_FLAGS, *four_bit_options.NAMES)]
    if unused:
        log.warn(f"export.py ignores {', '.join(unused)}: the folder says what was trained.")
    if not given.output_dir:
        raise UserError("Give --output_dir: the folder to write the model in.")

    options = Options(model=given.model, revision=given.revision, save_dtype=given.save_dtype, precision="fp32")
    origin = hub.locate(replace(options, tokenizer=given.tokenizer), weights=True)
    options = hub.options_for(replace(options, **four_bit_options.given_by(given)), origin)
    saved = origin.adapter or origin.folder
    checkpoint.refuse_if_damaged(saved)

    tok = tokenizer.load(origin.tokenizer, origin.config, options)
    blueprint = model_files.make_blueprint(origin, tok, options, [], least_vocab=0)
    source = source_facts.for_export(saved, blueprint.source, list(blueprint.stored))
    blueprint = replace(blueprint, source=source)

    with output_folder.claim_for_model(given, [saved, origin.folder, origin.tokenizer]) as folder:
        atomic.install(folder, partial(write_from_files, blueprint, options))
    for note in four_bit_options.notes(options, origin.config):
        log.say(f"Note: {note}.")
    log.say(f"The model is in {folder}, in {model_writer.export_dtype(blueprint, options)}")


if __name__ == "__main__":
    ranks.launch(main)
