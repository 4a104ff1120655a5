"""The starting model, as its files have it: which tensors there are, where each is, and whether they fit the decoder.

model_writer.py and adapter_writer.py go the other way.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from extras.weights import bnb_files, carried, four_bit_options, quantized, wrappers
from layers import stacked
from support import UserError, read_json
from support.hub import Origin
from support.models import families, lora_choices, rotary, weights
from support.models.families import TOKEN_TABLES, Config
from support.models.tensor_names import is_added, is_carried, is_lora, is_obsolete, last_part, our_name, stored_name
from support.models.weights import ROWS, Stored, Tensors
from support.options import Options
from support.rows import chat
from support.rows.tokenizer import Tokenizer
from support.runs import source_facts

_NAMES_SHOWN = 3  # of tensors, in an error
_TOKENS_SHOWN = 20  # in a note


@dataclass(frozen=True)
class Blueprint:
    """A model before it is built. Names are the decoder's own."""

    origin: Origin
    tokenizer: Tokenizer
    config: Config
    stored: dict[str, Stored]  # empty from scratch
    adapted: list[str]  # matrices with LoRA
    unfrozen: list[str]  # modules that LoRA trains in full
    rows: dict[str, list[int]]  # for an embedding or head, the tokens whose rows LoRA trains
    scale: float  # LoRA's alpha / rank
    first_rows: Tensors = field(default_factory=dict)  # of each stored tensor, as they were at the start
    source: source_facts.Facts = field(default_factory=source_facts.Facts)
    makes_new_rows: bool = True  # false leaves an added token with the row that its slot had
    carried: dict[str, Stored] = field(default_factory=dict)  # not the language model's, by their keys
    four_bit: bnb_files.Scheme | None = None  # how the blocks' frozen matrices are rounded, if they are


def stored_in(folder: Path, config: Config) -> dict[str, Stored]:
    """The tensors of a model or an adapter, by the decoder's names."""
    return _by_our_names(_files_in(folder, config), config)


def _files_in(folder: Path, config: Config) -> dict[str, Stored]:
    """By their keys. Each reads as plain values, however it is stored."""
    if (folder / "adapter_config.json").exists():
        return weights.index(folder, "adapter_model")
    settings = wrappers.text_config(read_json(folder / "config.json"))
    found = bnb_files.as_plain(weights.index(folder), config.transposed)  # such files describe themselves
    return quantized.readable(found, settings)


def _by_our_names(found: dict[str, Stored], config: Config) -> dict[str, Stored]:
    found = {key: found[key] for key in found if not is_obsolete(key) and not is_carried(config, key)}
    if config.sparse:
        found = stacked.with_adapters_named(stacked.joined(found, config), config)
    return {our_name(config, key): found[key] for key in found}


def _other_parts(found: dict[str, Stored], config: Config) -> dict[str, Stored]:
    return {key: found[key] for key in found if is_carried(config, key)}


def make_blueprint(
    origin: Origin,
    tok: Tokenizer,
    options: Options,
    used_tokens: list[int],
    least_vocab: int | None = None,
) -> Blueprint:
    """`used_tokens` are special tokens that the data relies on, and that the model may never have been trained on.

    The tables get at least `least_vocab` rows, by default one for every token, and a row for each token asked for.
    """
    stop_ids(origin, tok)  # every save needs these, so a broken template is found now
    config = families.describe(origin.config, options.max_seq_length or 0)
    found = {} if options.from_scratch else _files_in(origin.folder, config)
    stored = _by_our_names(found, config)

    # The files of a tied model may hold its one table under either name.
    either = stored.get("embed.weight") or stored.get("head.weight")
    if config.tied and either:
        stored = {"embed.weight": either, "head.weight": either} | stored

    # How the export is rounded goes by the base model's weights, since an adapter's are trained already.
    first_rows = source_facts.first_rows(stored)
    quantized.refuse_unscaled(stored, first_rows)
    source = source_facts.survey(first_rows, origin.text_config)
    if origin.adapter:
        carried.refuse_if_adapted(_other_parts(_files_in(origin.adapter, config), config))
        in_adapter = stored_in(origin.adapter, config)
        stored |= in_adapter
        first_rows |= source_facts.first_rows(in_adapter)

    # As in transformers, a config that says tied is not believed where the files hold two different tables.
    if config.tied and "embed.weight" in stored:
        if are_equal(stored["embed.weight"], stored["head.weight"]):
            stored = {name: stored[name] for name in stored if not name.startswith("head.")}
        else:
            config = replace(config, tied=False)

    # An adapter may bring tables that have grown already, or the rows that they are to grow by.
    vocab = max(config.vocab, tok.rows_wanted, tok.size if least_vocab is None else least_vocab)
    for table in TOKEN_TABLES:
        for token in lora_choices.stored_rows(config, origin.adapter_config, table):
            vocab = max(vocab, token + 1)
    for name in ("embed.weight", "head.weight"):
        if origin.adapter and name in stored:
            vocab = max(vocab, stored[name].shape[0])
    config = replace(config, vocab=vocab)

    plain = Blueprint(origin, tok, config, stored, [], [], {}, 0.0, first_rows, source)
    plain = replace(plain, carried=_other_parts(found, config), four_bit=four_bit_options.scheme_of(options))
    return with_lora(plain, options, used_tokens) if options.lora_rank else plain


def are_equal(a: Stored, b: Stored) -> bool:
    if a == b:
        return True
    for start in range(0, max(a.shape[0], b.shape[0]), ROWS):
        stop = start + ROWS
        if not torch.equal(a.read(start, stop).float(), b.read(start, stop).float()):
            return False
    return True


def with_lora(plain: Blueprint, options: Options, used_tokens: list[int]) -> Blueprint:
    adapter_config = plain.origin.adapter_config
    if adapter_config:
        modules = lora_choices.for_stored_adapter(plain.config, options, options.model, adapter_config, plain.stored)
    else:
        modules = lora_choices.for_new_adapter(plain.config, options)

    rows = _rows_to_train(plain, used_tokens, modules.unfrozen)
    if rows and not options.train_token_rows:
        _refuse_if_rows_are_needed(plain, list(rows))
        plain = replace(plain, makes_new_rows=False)
        rows = {}
    scale = (options.lora_alpha or 0) / options.lora_rank
    return replace(plain, adapted=modules.adapted, unfrozen=modules.unfrozen, rows=rows, scale=scale)


def _refuse_if_rows_are_needed(plain: Blueprint, tables: list[str]) -> None:
    advice = "Leave out --train_token_rows false"
    for table in tables:
        if adapter_rows(plain, table):
            raise UserError(f"{plain.origin.adapter} has token rows of its own. {advice}.")
        rows = plain.stored[f"{table}.weight"].shape[0]
        if rows < plain.config.vocab:
            token = plain.tokenizer.decode([plain.config.vocab - 1])
            raise UserError(f"The model has no row for {token}, so the adapter must hold one. {advice}, or that token.")


def _rows_to_train(plain: Blueprint, used_tokens: list[int], unfrozen: list[str]) -> dict[str, list[int]]:
    """A frozen table could not learn a token that is new to it, so the rows of such tokens are trained."""
    tables = [table for table in TOKEN_TABLES if f"{table}.weight" in plain.stored]

    # A token that looks untrained in either table is trained in both.
    untrained = []
    for table in tables:
        untrained += lora_choices.never_trained(plain.stored[f"{table}.weight"], used_tokens)

    rows = {}
    for table in tables:
        ids = untrained + new_ids(plain, f"{table}.weight") + adapter_rows(plain, table)
        if ids and table not in unfrozen:
            rows[table] = sorted(set(ids))
    return rows


def new_ids(blueprint: Blueprint, name: str) -> list[int]:
    """The rows of an embedding or head that no file holds a value for."""
    if not blueprint.makes_new_rows:
        return []
    base_vocab = blueprint.origin.text_config["vocab_size"]
    in_spare_rows = [token for token in blueprint.tokenizer.new_ids if token < base_vocab]
    past_the_end = range(blueprint.stored[name].shape[0], blueprint.config.vocab)
    return [*in_spare_rows, *past_the_end]


def adapter_rows(blueprint: Blueprint, table: str) -> list[int]:
    """The tokens whose rows of "embed" or "head" the starting adapter holds, in its own order."""
    return lora_choices.stored_rows(blueprint.config, blueprint.origin.adapter_config, table)


def check_weights(blueprint: Blueprint, parameters: Tensors) -> None:
    """Refuse files that lack a tensor of the family's, hold one that the decoder lacks, or give one another shape."""
    stored = blueprint.stored
    where = blueprint.origin.adapter or blueprint.origin.folder

    absent = [name for name in parameters if name not in stored]
    missing = [stored_name(blueprint.config, name) for name in absent if _must_be_stored(blueprint, name)]
    if missing:
        raise UserError(f"The weights in {where} lack {_some_of(missing)}. Is its config the right one?")

    unexpected = [stored[name].key for name in stored if name not in parameters]
    if unexpected:
        listed = _some_of(unexpected)
        advice = "Is its config the right one? If an edited model.py trained it, use that copy."
        if all(".lora_" in key for key in unexpected):
            advice = "No adapter goes there in plaintune. Merge this one with peft, and start from the merged model."
        raise UserError(f"The weights in {where} hold the unexpected {listed}. {advice}")

    for name, tensor in stored.items():
        shape = tuple(parameters[name].shape)
        if tensor.shape != shape and not _can_grow_to(blueprint, name, shape):
            raise UserError(f"{tensor.key} in {where} has the shape {tensor.shape}, but its config calls for {shape}.")


def _must_be_stored(blueprint: Blueprint, name: str) -> bool:
    """The other tensors get a new value where the files have none."""
    if is_lora(blueprint.config, name):
        # A starting adapter has both factors of each matrix, but this run may be the first to train token rows.
        return blueprint.origin.adapter is not None and last_part(name) != "rows"
    return not is_added(blueprint.config, name)


def _can_grow_to(blueprint: Blueprint, name: str, shape: tuple[int, ...]) -> bool:
    """Only a tensor with a row for each token may have more rows in the decoder than in the files."""
    if name.partition(".")[0] not in TOKEN_TABLES or is_added(blueprint.config, name):
        return False
    stored_shape = blueprint.stored[name].shape
    if not stored_shape or stored_shape[1:] != shape[1:]:
        return False
    if is_lora(blueprint.config, name):
        return True
    return blueprint.origin.text_config["vocab_size"] <= stored_shape[0] <= shape[0]


def _some_of(names: list[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    others = len(names) - _NAMES_SHOWN
    return f"{shown} and {others} more" if others > 0 else shown


def fingerprint(blueprint: Blueprint) -> str:
    """Of the starting model, wherever it is kept: its settings, and the first row of each tensor.

    A resume compares it with the one in run.json, so what goes into it is part of the stored format.
    """
    names = sorted(blueprint.stored)
    digest = hashlib.sha256(repr(names).encode())
    for name in names:
        first_row = source_facts.first_of(name, blueprint.stored[name], 1)
        digest.update(first_row.float().numpy().tobytes())

    config = blueprint.config
    sizes = (config.vocab, config.width, config.heads, config.mlp_width, len(config.layers))
    digest.update(repr(sizes).encode())
    return digest.hexdigest()


def stop_ids(origin: Origin, tok: Tokenizer) -> list[int]:
    """The tokenizer's and the template's end tokens, and those that the model came with."""
    given = origin.generation.get("eos_token_id", origin.text_config.get("eos_token_id"))

    ids = list(chat.stop_ids(tok))
    if isinstance(given, list):
        ids += given
    elif given is not None:
        ids.append(given)
    return list(dict.fromkeys(ids))


def notes(blueprint: Blueprint, options: Options) -> Iterator[str]:
    """What the run does differently from the model's own files."""
    raw = blueprint.origin.text_config
    config = blueprint.config
    tok = blueprint.tokenizer

    yield from four_bit_options.notes(options, raw)
    unknown = families.unknown_keys(raw)
    if unknown:
        yield f"keys of config.json that are unknown for {raw['model_type']}, and not applied: {', '.join(unknown)}"

    yield from quantized.notes(raw)
    if blueprint.carried:
        parts = dict.fromkeys(key.removeprefix("model.").partition(".")[0] for key in blueprint.carried)
        yield f"not trained, and copied into the export: {', '.join(parts)}"
    elif options.from_scratch and wrappers.of(blueprint.origin.config):
        yield "only the language model is made, so the export lacks the other parts"
    if any(config.at(layer).experts for layer in config.layers):
        yield from _notes_on_experts(blueprint, options)

    new = [token for token in tok.new_ids if token < config.vocab]
    if new:
        added = ", ".join(f"{tok.decode([token])} = {token}" for token in new[:_TOKENS_SHOWN])
        yield f"new tokens: {added}; embedding rows: {raw['vocab_size']:,} before, {config.vocab:,} now"
    trained = sorted({token for ids in blueprint.rows.values() for token in ids})
    if trained:
        spellings = " ".join(tok.decode([token]) for token in trained[:_TOKENS_SHOWN])
        yield f"LoRA also trains the rows of: {spellings}"

    rates = [f"{key} {raw[key]}" for key in raw if key.endswith(("dropout", "pdrop", "jitter_noise")) and raw[key]]
    if rates:
        yield f"not applied: the config's {', '.join(rates)}; --dropout is {options.dropout:g}"
    adapter_rate = blueprint.origin.adapter_config.get("lora_dropout")
    if adapter_rate and adapter_rate != options.lora_dropout:
        yield f"not applied: the adapter's lora_dropout {adapter_rate}; --lora_dropout is {options.lora_dropout:g}"

    rope_type = rotary.keys_of(families.settings(raw))["rope_type"]
    if rope_type in ("longrope", "dynamic"):
        yield f"the {rope_type} frequencies are fixed at those for {options.max_seq_length:,} tokens"
    if (options.max_seq_length or 0) > config.positions:
        yield f"--max_seq_length is beyond the {config.positions:,} positions that the model was trained on"


def _notes_on_experts(blueprint: Blueprint, options: Options) -> Iterator[str]:
    raw = blueprint.origin.text_config
    asking = [f"{key} {raw[key]}" for key in ("output_router_logits", "router_aux_loss_coef") if raw.get(key)]
    if asking:
        reason = "There is no balancing loss, as it would depend on the micro-batch; expert_imbalance is logged"
        yield f"not applied: the config's {', '.join(asking)}. {reason}"
    if options.lora_rank and not any(stacked.is_stack(f"{name}.weight") for name in blueprint.adapted):
        yield "the experts are frozen; --target_parameters experts adapts them too"
