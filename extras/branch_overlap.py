"""Keep a branch from being evaluated on prompts that its parent, or an earlier ancestor, has trained on."""

from dataclasses import replace
from typing import Any

import data
import losses
from run import Run
from support import UserError, log
from support.options import Options
from support.rows import corpus, tokenizer
from support.rows.corpus import Source
from support.runs import checkpoint
from support.runs.output_folder import Record

_READING = {"objective", "seed", "data_seed", *Options.listed_under("Model"), *Options.listed_under("Data")}


def trained_on(parent: Record) -> list[Record]:
    """Return what it takes to read again each set of training data in a run's history."""
    options = checkpoint.stored_options(parent)
    own = {
        "options": {name: options[name] for name in sorted(_READING - {"cache_dir", "dataset_num_proc"})},
        "fingerprint": parent["data_fingerprint"],
        "held_out": parent.get("held_out_fingerprints", []),
    }
    earlier = parent.get("parent", {}).get("trained_on", [])
    return [*(one for one in earlier if one["fingerprint"] != own["fingerprint"]), own]


def require_unseen(run: Run) -> None:
    for ancestor in [] if run.options.allow_eval_overlap else run.parent["trained_on"]:
        held_out = [dataset.sources[0] for dataset in run.held_out if dataset.fingerprint not in ancestor["held_out"]]
        if not held_out:
            continue
        settings = {name: _as_option(value) for name, value in ancestor["options"].items()}
        options = replace(run.options, **settings)
        names = ", ".join(options.data + options.dataset_name)
        advice = "Evaluate on other rows, or add --allow_eval_overlap."
        if options.val_size:
            advice = f"That run had --val_size {options.val_size:g} --data_seed {options.seed_of_data}. {advice}"

        training = _read_again(run, options, ancestor["fingerprint"])
        if training is None and any(source.name in options.data for source in held_out):
            problem = f"An earlier run of this branch trained on {names}, which has changed since"
            raise UserError(f"{problem}, so the held-out rows may have been trained on. {advice}")
        if training is None:
            log.warn(f"{names} is not as an earlier run read it, so the held-out rows cannot be compared with it.")

        count = sum(int(corpus.overlaps(source, held_out, run.options).sum()) for source in training or [])
        if count:
            problem = f"An earlier run of this branch trained on {names}, where {count:,} rows have a held-out prompt"
            raise UserError(f"{problem}. {advice}")


def _as_option(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _read_again(run: Run, options: Options, fingerprint: str) -> list[Source] | None:
    """Return the rows that were trained on, which as a rule are still in the cache, or None if the files are others."""
    tok = tokenizer.load(run.origin.tokenizer, run.origin.config, options)
    objective = losses.OBJECTIVES.get(str(options.objective))
    try:
        training, _ = corpus.choose_sources(options, tok, options.objective, objective.takes if objective else None)
    except (UserError, OSError):
        return None
    return training if data.Dataset(training, options).fingerprint == fingerprint else None
