"""The starting model, as its files have it: which tensors there are, where each is, and whether they fit the decoder.

support/runs/saving.py goes the other way.
"""

import hashlib
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from support import UserError, hub, ranks, read_json
from support.hub import Origin
from support.models import families, lora_choices, weights
from support.models.families import TOKEN_TABLES, Config
from support.models.tensor_names import is_added, is_carried, is_lora, is_obsolete, is_stack, our_name, stored_name
from support.models.weights import ROWS, Index, Stored, Tensors
from support.options import Options
from support.rows import chat
from support.rows.tokenizer import Tokenizer

SOURCE_FILE = "source.json"  # checkpoints and adapters keep their ExportInfo, for rounding and to know their base

_FIRST_ROWS = 4  # of each tensor, which show its type
_NAMES_SHOWN = 3  # of tensors, in an error
_TOKENS_SHOWN = 20  # in a note


@dataclass(frozen=True)
class ExportInfo:
    """What an export must know of the base model. It is found before step 1, as the files may be gone by the end."""

    dtype: str = "float32"  # the export's, by default
    exact: dict[str, list[str]] = field(default_factory=dict)  # for "bf16" and "fp16", the tensors that are exact in it
    checksums: dict[str, int] = field(default_factory=dict)  # of each tensor's first rows
    wide: list[str] = field(default_factory=list)  # vectors that the source keeps in fp32, beside narrower matrices
    identity: dict[str, int] = field(default_factory=dict)  # checksums of each whole tensor, and of the config's maths
    weights_checksum: str = ""  # of all the starting weights, an adapter's included


@dataclass(frozen=True)
class Blueprint:
    """A model before it is built. Names are the decoder's own."""

    origin: Origin
    tokenizer: Tokenizer
    config: Config
    stored: Index  # empty from scratch
    adapted: list[str] = field(default_factory=list)  # matrices with LoRA
    unfrozen: list[str] = field(default_factory=list)  # modules that LoRA trains in full
    rows: dict[str, list[int]] = field(default_factory=dict)  # for "embed" and "head", the tokens that LoRA trains
    scale: float = 0.0  # LoRA's alpha / rank
    first_rows: Tensors = field(default_factory=dict)  # of each stored tensor, as they were at the start
    source: ExportInfo = field(default_factory=ExportInfo)
    makes_new_rows: bool = True  # false leaves an added token with the row that its slot had
    carried: Index = field(default_factory=dict)  # the tensors that are not the language model's, by their keys
    four_bit: Any = None  # how the blocks' frozen matrices are rounded to 4 bits, if they are
    trained: list[str] = field(default_factory=list)  # the parameters that require a gradient once a script has run
    given: Tensors = field(default_factory=dict)  # the first values of the tensors that it has added

    @property
    def carried_bytes(self) -> int:
        return sum(math.prod(one.shape) * one.read(0, 0).itemsize for one in self.carried.values())

    def new_ids(self, name: str) -> list[int]:
        """Return the rows of an embedding's or a head's tensor that no file holds a value for."""
        in_spare_rows = [token for token in self.tokenizer.new_ids if token < self.origin.text_config["vocab_size"]]
        past_the_end = range(self.stored[name].shape[0], self.config.vocab)
        return [*in_spare_rows, *past_the_end] if self.makes_new_rows else []

    def adapter_rows(self, table: str) -> list[int]:
        return hub.adapters().stored_rows(self.config, self.origin.adapter_config, table) if self.origin.adapter else []


def read_folder(folder: Path, config: Config, is_base: bool = False) -> tuple[Index, Index]:
    """Return a model's or an adapter's tensors: the decoder's by its own names, and the carried ones by their keys."""
    if (folder / "adapter_config.json").exists() and not is_base:
        found = weights.index(folder, "adapter_model")
    else:
        found = weights.index(folder)
        scheme = families.text_config(read_json(folder / "config.json")).get("quantization_config")
        if scheme:
            found = hub.quantized().as_plain(found, scheme, config.transposed)

    carried = {key: found[key] for key in found if is_carried(config, key)}
    found = {key: found[key] for key in found if key not in carried and not is_obsolete(key)}
    if config.sparse:
        found = config.sparse.joined(found, config)
    return {our_name(config, key): found[key] for key in found}, carried


def make_blueprint(
    origin: Origin,
    tok: Tokenizer,
    options: Options,
    used_tokens: list[int],
    least_vocab: int | None = None,
    trains: bool = True,  # then all that a later save needs of the files is read now
) -> Blueprint:
    """`used_tokens` are special tokens that the data relies on, and that the model may never have been trained on.

    The tables get at least `least_vocab` rows, by default one for every token, and a row for each token asked for.
    Every rank must call it.
    """
    stop_ids(origin, tok)  # every save needs these, so a broken template is found now
    config = families.describe(origin.config, options.max_seq_length or 0)
    stored, carried = ({}, {}) if options.from_scratch else read_folder(origin.folder, config, is_base=True)
    if carried and trains:
        carried = families.wrappers().in_memory(carried)

    # A reward model has no use for a head, and its files may lack one.
    if any(name.endswith("ForSequenceClassification") for name in origin.config.get("architectures") or []):
        config = replace(config, tied=True)
        if "embed.weight" in stored:
            stored = {name: stored[name] for name in stored if not name.startswith("head.")}

    # The files of a tied model may hold its one table under either name.
    either = stored.get("embed.weight") or stored.get("head.weight")
    if config.tied and either:
        stored = {"embed.weight": either, "head.weight": either} | stored

    # How the export is rounded goes by the base model's weights, since an adapter's are trained already.
    first_rows = _first_rows(stored)
    source = _survey(first_rows, origin.text_config)
    checksums = _checksums(stored) if trains or origin.adapter else {}
    source = replace(source, identity=checksums | config.checksums())
    if origin.adapter:
        in_adapter = hub.adapters().read(origin, config, source)
        stored |= in_adapter
        first_rows |= _first_rows(in_adapter)
        checksums |= _checksums(in_adapter)
    source = replace(source, weights_checksum=hashlib.sha256(repr(checksums).encode()).hexdigest())

    # As in transformers, a config that says tied is not believed where the files hold two different tables.
    stays_tied = config.tied and "head.rows" not in stored  # peft can train rows for the head alone
    if stays_tied and either and _are_equal(stored["embed.weight"], stored["head.weight"]):
        stored = {name: stored[name] for name in stored if not name.startswith("head.")}
    elif either:
        config = replace(config, tied=False)

    sizes = [config.vocab, tok.rows_wanted, tok.size if least_vocab is None else least_vocab]
    if origin.adapter:
        sizes.append(hub.adapters().least_vocab(config, origin.adapter_config, stored))
    config = replace(config, vocab=max(sizes))

    plain = Blueprint(origin, tok, config, stored, first_rows=first_rows, source=source, carried=carried)
    if options.load_in_4bit:
        plain = replace(plain, four_bit=hub.four_bit().scheme_of(options))
    return with_lora(plain, options, used_tokens) if options.lora_rank else plain


def _checksums(stored: Index) -> dict[str, int]:
    """Return each tensor's checksum, in the order of their names. The ranks share the reading."""
    mine = {name: stored[name].checksum() for name in list(stored)[ranks.rank() :: ranks.size()]}
    return dict(sorted(pair for part in ranks.gather(mine) for pair in part.items()))


def _first_rows(stored: Index) -> Tensors:
    """Return the first rows of each tensor, or of a stack's first expert."""
    rows = {}
    for name, one in stored.items():
        has_experts = is_stack(name) and len(one.shape) == 3
        rows[name] = (one.read(0, 1)[0, :_FIRST_ROWS] if has_experts else one.read(0, _FIRST_ROWS)).clone()
        if rows[name].is_floating_point() and rows[name].itemsize == 1:  # it would train, and be another model
            raise UserError(f"{one.key} is in FP8, and no scales for it were found. Use the model's original weights.")
    return rows


def _survey(rows: Tensors, text: dict[str, Any]) -> ExportInfo:
    if not rows:  # from scratch
        return ExportInfo(text.get("dtype") or text.get("torch_dtype") or "float32")
    exact = {kind: [name for name in rows if _is_exact(rows[name], weights.DTYPES[kind])] for kind in ("bf16", "fp16")}
    checksums = {name: zlib.crc32(rows[name].float().numpy().tobytes()) for name in rows}

    # The first of these that a model has says what type it is in. No scheme quantizes the embedding.
    probes = ["embed.weight"] if text.get("quantization_config") else ["blocks.0.down.weight", "blocks.0.out.weight"]
    dtype = next((rows[name].dtype for name in probes if name in rows), torch.float32)
    wide = [name for name in rows if rows[name].ndim == 1 and rows[name].dtype == torch.float32 != dtype]
    return ExportInfo(str(dtype).removeprefix("torch."), exact, checksums, wide)


def _is_exact(values: Tensor, dtype: torch.dtype) -> bool:
    """Return whether the numbers are exact in this type, or still close to that, as after a gentle run in fp32."""
    sizes = values[values != 0].float().abs()  # zeros, as in unused rows, say nothing
    near = sizes.to(dtype)
    gaps = torch.nextafter(near, torch.full_like(near, torch.inf)) - near
    distances = (sizes - near).abs() / gaps

    # By chance a number is a quarter of a gap away on average, give or take less the more there are.
    count = len(sizes)
    return bool(distances.sum() <= max(count / 4 - math.sqrt(count), count / 20))


def _are_equal(a: Stored, b: Stored) -> bool:
    """Compare two tables a piece at a time, since they may be large."""
    if a == b:
        return True
    for start in range(0, max(a.shape[0], b.shape[0]), ROWS):
        stop = start + ROWS
        if not torch.equal(a.read(start, stop).float(), b.read(start, stop).float()):
            return False
    return True


def with_lora(plain: Blueprint, options: Options, used_tokens: list[int]) -> Blueprint:
    adapted, unfrozen = lora_choices.choose(plain.config, options, plain.origin.adapter_config, plain.stored)
    blueprint = replace(plain, adapted=adapted, unfrozen=unfrozen, scale=(options.lora_alpha or 0) / options.lora_rank)

    # A frozen table could not learn a token that is new to it. One that looks untrained in either is trained in both.
    tables = {table: plain.stored[f"{table}.weight"] for table in TOKEN_TABLES if f"{table}.weight" in plain.stored}
    untrained = [token for one in tables.values() for token in lora_choices.never_trained(one, used_tokens)]
    rows = {}
    for table in tables:
        ids = untrained + plain.new_ids(f"{table}.weight") + plain.adapter_rows(table)
        if ids and table not in unfrozen:
            rows[table] = sorted(set(ids))
    if options.train_token_rows or not rows:
        return replace(blueprint, rows=rows)

    advice = "Leave out --train_token_rows false"
    for table in rows:
        if plain.adapter_rows(table):
            raise UserError(f"{plain.origin.adapter} has token rows of its own. {advice}.")
        if tables[table].shape[0] < plain.config.vocab:
            token = plain.tokenizer.decode([plain.config.vocab - 1])
            raise UserError(f"The model has no row for {token}, so the adapter must hold one. {advice}, or that token.")
    return replace(blueprint, makes_new_rows=False)


def check_weights(blueprint: Blueprint, tensors: Tensors) -> None:
    """Refuse files that lack a tensor of the family's, hold one that the decoder lacks, or give one another shape."""
    stored = blueprint.stored
    where = blueprint.origin.adapter or blueprint.origin.folder

    absent = [name for name in tensors if name not in stored]
    missing = [stored_name(blueprint.config, name) for name in absent if _must_be_stored(blueprint, name)]
    if missing:
        raise UserError(f"The weights in {where} lack {_some_of(missing)}. Is its config the right one?")

    unexpected = [stored[name].key for name in stored if name not in tensors]
    if unexpected:
        advice = "Is its config the right one? If a script or an edited model.py trained it, use that."
        if all(".lora_" in key for key in unexpected):
            advice = "No adapter goes there in plaintune. Merge this one with peft, and start from the merged model."
        raise UserError(f"The weights in {where} hold the unexpected {_some_of(unexpected)}. {advice}")

    for name, one in stored.items():
        shape = tuple(tensors[name].shape)
        if one.shape != shape and not _can_grow_to(blueprint, name, shape):
            raise UserError(f"{one.key} in {where} has the shape {one.shape}, but its config calls for {shape}.")


def _must_be_stored(blueprint: Blueprint, name: str) -> bool:
    if is_lora(blueprint.config, name):
        # A starting adapter has both factors of each matrix, but this run may be the first to train token rows.
        return blueprint.origin.adapter is not None and not name.endswith(".rows")
    return not is_added(blueprint.config, name)


def _can_grow_to(blueprint: Blueprint, name: str, shape: tuple[int, ...]) -> bool:
    """Only a tensor with a row for each token may have more rows in the decoder than in the files."""
    stored = blueprint.stored[name].shape
    is_table = name.partition(".")[0] in TOKEN_TABLES and not is_added(blueprint.config, name)
    if not is_table or not stored or stored[1:] != shape[1:]:
        return False
    return is_lora(blueprint.config, name) or blueprint.origin.text_config["vocab_size"] <= stored[0] <= shape[0]


def _some_of(names: list[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    return f"{shown} and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else shown


def fingerprint(blueprint: Blueprint) -> str:
    """Hash the starting model's sizes and each tensor's first row. run.json stores this, so it must not change."""
    names = sorted(blueprint.stored)
    digest = hashlib.sha256(repr(names).encode())
    for name in names:
        digest.update(torch.atleast_1d(blueprint.first_rows[name])[:1].float().numpy().tobytes())

    config = blueprint.config
    sizes = (config.vocab, config.width, config.heads, config.mlp_width, len(config.layers))
    digest.update(repr(sizes).encode())
    return digest.hexdigest()


def stop_ids(origin: Origin, tok: Tokenizer) -> list[int]:
    """Return the tokenizer's and the template's end tokens, and those that the model came with."""
    given = origin.generation.get("eos_token_id", origin.text_config.get("eos_token_id"))
    own = given if isinstance(given, list) else [given]
    return [token for token in dict.fromkeys([*chat.stop_ids(tok), *own]) if token is not None]


def notes(blueprint: Blueprint, options: Options) -> Iterator[str]:
    """Yield a line for each thing that the run does differently from the model's own files."""
    text = blueprint.origin.text_config
    config = blueprint.config
    tok = blueprint.tokenizer

    if options.load_in_4bit is not None:
        yield hub.four_bit().note(blueprint)
    unknown = families.unknown_keys(text)
    if unknown:
        yield f"keys of config.json that are unknown for {text['model_type']}, and not applied: {', '.join(unknown)}"
    if text.get("quantization_config"):
        yield from hub.quantized().notes(text["quantization_config"])
    if config.carried:
        yield from families.wrappers().notes(blueprint.origin, blueprint.carried, options)
    if config.sparse:
        yield from config.sparse.notes(blueprint, options)

    new = [token for token in tok.new_ids if token < config.vocab]
    if new:
        added = ", ".join(f"{tok.decode([token])} = {token}" for token in new[:_TOKENS_SHOWN])
        yield f"new tokens: {added}; embedding rows: {text['vocab_size']:,} before, {config.vocab:,} now"
    trained = sorted({token for ids in blueprint.rows.values() for token in ids})
    if trained:
        yield f"LoRA also trains the rows of: {' '.join(tok.decode([token]) for token in trained[:_TOKENS_SHOWN])}"

    rates = [f"{key} {text[key]}" for key in text if key.endswith(("dropout", "pdrop", "jitter_noise")) and text[key]]
    if rates:
        yield f"not applied: the config's {', '.join(rates)}; --dropout is {options.dropout:g}"
    if blueprint.origin.adapter:
        yield from hub.adapters().notes(blueprint.origin, options)
    if (options.max_seq_length or 0) > config.positions:
        yield f"--max_seq_length is beyond the {config.positions:,} positions that the model was trained on"
