"""Keep a branch from being evaluated on prompts that its parent, or an earlier ancestor, has trained on."""

from dataclasses import replace
from typing import Any

import numpy as np

import data
import losses
from run import Run
from support import UserError, log
from support.options import Options
from support.rows import corpus, sources, tokenizer
from support.rows.corpus import Source
from support.runs import checkpoint, output_folder
from support.runs.output_folder import Record

_READING = {"objective", "seed", "data_seed", *Options.listed_under("Model"), *Options.listed_under("Data")}


def trained_on(parent: Record) -> list[Record]:
    """Return what it takes to read again each set of training data in a run's history."""
    options = checkpoint.stored_options(parent)
    own = {
        "options": {name: options[name] for name in sorted(_READING - {"cache_dir", "dataset_num_proc"})},
        "fingerprint": parent["data_fingerprint"],
        "files": parent.get("data_files", {}),
        "held_out": parent.get("held_out_fingerprints", []),
    }
    earlier = parent.get("parent", {}).get("trained_on", [])
    return [*(one for one in earlier if one["fingerprint"] != own["fingerprint"]), own]


def require_unseen(run: Run) -> None:
    """Check the held-out rows that no earlier start of this branch has had."""
    checked = output_folder.earlier_run(run.options).get("held_out_fingerprints", [])
    for ancestor in [] if run.options.allow_eval_overlap else run.parent["trained_on"]:
        safe = {*checked, *ancestor["held_out"]}
        held_out = [dataset.sources[0] for dataset in run.held_out if dataset.fingerprint not in safe]
        if held_out:
            _compare(run, held_out, _options_of(ancestor, run), ancestor["fingerprint"])


def _options_of(ancestor: Record, run: Run) -> Options:
    """Where this run reads the same files under another path, as it does from another folder, take that path."""
    names_now = {checksum: name for name, checksum in run.record["data_files"].items()}

    def as_named_now(given: str) -> str:
        name, _ = sources.split_repeat(given)
        return given.replace(name, names_now.get(ancestor["files"].get(name), name), 1)

    settings = {name: _as_option(value) for name, value in ancestor["options"].items()}
    settings |= {name: tuple(map(as_named_now, settings[name])) for name in ("data", "eval_data")}
    return replace(run.options, **settings)


def _as_option(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _compare(run: Run, held_out: list[Source], options: Options, fingerprint: str) -> None:
    """`options` and `fingerprint` are the ancestor's."""
    names = ", ".join(options.data + options.dataset_name)
    advice = "Evaluate on other rows, or add --allow_eval_overlap."
    if options.val_size:
        advice = f"That run had --val_size {options.val_size:g} --data_seed {options.seed_of_data}. {advice}"

    training = _read_again(run, options, fingerprint)
    if training is None:
        problem = f"{' or '.join([names, *options.eval_data])} is not as an earlier run of this branch read it"
        if any(source.name in options.data for source in held_out):
            raise UserError(f"{problem}, so the held-out rows may have been trained on. {advice}")
        log.warn(f"{problem}, so the held-out rows cannot be compared with what it trained on.")

    count = 0
    for source in training or []:
        suspects = [one for one in held_out if not _lies_beyond(one, run.options, source, options)]
        count += int(corpus.overlaps(source, suspects, run.options).sum()) if suspects else 0
    if count:
        problem = f"An earlier run of this branch trained on {names}, where {count:,} rows have a held-out prompt"
        raise UserError(f"{problem}. {advice}")


def _lies_beyond(held_out: Source, now: Options, trained: Source, then: Options) -> bool:
    """Say whether these are last blocks of the very text that was trained on, from where that training ended."""
    first, _ = held_out.blocks
    _, stop = trained.blocks
    if stop is None or not np.array_equal(held_out.column("hash"), trained.column("hash")):
        return False
    assert now.max_seq_length and then.max_seq_length
    return first * now.max_seq_length >= stop * then.max_seq_length


def _read_again(run: Run, options: Options, fingerprint: str) -> list[Source] | None:
    """Return the rows that were trained on, which as a rule are still in the cache, or None if the files are others."""
    tok = tokenizer.load(run.origin.tokenizer, run.origin.config, options)
    objective = losses.OBJECTIVES.get(str(options.objective))
    try:
        training, _ = corpus.choose_sources(options, tok, options.objective, objective.takes if objective else None)
    except (UserError, OSError):
        return None
    return training if data.Dataset(training, options).fingerprint == fingerprint else None
