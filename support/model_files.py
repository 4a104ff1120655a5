"""The decoder's parameters as transformers and peft store them: where each comes from, and where it goes."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from support import UserError, chat, families, ranks, read_json, weights, write_json
from support.families import Config, stored_name
from support.hub import Origin
from support.options import Options
from support.tokenizer import Tokenizer
from support.weights import Make, Stored, Tensors

MATRICES = ("qkv", "q", "k", "v", "out", "gate_up", "gate", "up", "down")
TOP = ("embed", "positions", "norm", "head")
BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$")  # old checkpoints store masks and angles
PEFT_LEAVES = {"lora_A": "lora_A.weight", "lora_B": "lora_B.weight", "rows": "token_adapter.trainable_tokens_delta"}
ROWS = 4096  # of an embedding, read at a time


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


def our_name(config: Config, key: str) -> str:
    name = re.sub(r"\.(base_layer|token_adapter)|(?<=lora_[AB])\.weight", "", key)
    name = name.replace("trainable_tokens_delta", "rows")
    if inner := re.fullmatch(r"(?:.*\.)?(?:h|layers)\.(\d+)\.(.+)\.(\w+)", name):
        modules = {theirs: ours for ours, theirs in config.names.items()}
        return f"blocks.{inner[1]}.{modules.get(inner[2], inner[2])}.{inner[3]}"
    *_, module, leaf = ["", *name.split(".")]
    modules = {config.names[ours].split(".")[-1]: ours for ours in TOP if ours in config.names} | {"lm_head": "head"}
    return f"{modules[module]}.{leaf}" if module in modules else key


def stored_in(folder: Path, config: Config) -> dict[str, Stored]:
    found = weights.index(folder, "adapter_model" if (folder / "adapter_config.json").exists() else "model")
    return {our_name(config, key): tensor for key, tensor in found.items() if not BUFFERS.search(key)}


def peft_name(config: Config, name: str) -> str:
    return stored_name(replace(config, names=config.names | {"head": "lm_head"}), name)


def make_blueprint(origin: Origin, tok: Tokenizer, options: Options, used_tokens: list[int]) -> Blueprint:
    """`used_tokens` are special tokens that the data relies on, and that the model may never have been trained on."""
    config = families.describe(origin.config, options.max_seq_length or 0)
    stored = {} if options.from_scratch else stored_in(origin.folder, config)
    tables = ("embed.weight", "head.weight")
    if config.tied and (either := stored.get(tables[0]) or stored.get(tables[1])):
        stored = dict.fromkeys(tables, either) | stored
    stored |= stored_in(origin.adapter, config) if origin.adapter else {}
    if config.tied and tables[0] in stored:
        config = replace(config, tied=are_equal(stored[tables[0]], stored[tables[1]]))  # as transformers does
        stored = {name: tensor for name, tensor in stored.items() if not (config.tied and name.startswith("head."))}
    grown = [stored[name].shape[0] for name in tables if name in stored and origin.adapter]
    config = replace(config, vocab=max(config.vocab, tok.size, *grown))
    plain = Blueprint(origin, tok, config, stored, [], [], {}, 0.0)
    return with_lora(plain, options, used_tokens) if options.lora_rank else plain


def are_equal(a: Stored, b: Stored) -> bool:
    parts = range(0, 0 if a == b else max(a.shape[0], b.shape[0]), ROWS)
    return all(torch.equal(a.read(i, i + ROWS).float(), b.read(i, i + ROWS).float()) for i in parts)


def with_lora(plain: Blueprint, options: Options, used_tokens: list[int]) -> Blueprint:
    config, stored, adapter = plain.config, plain.stored, plain.origin.adapter_config
    inner = [name for name in config.names if name not in (*TOP, "blocks")]
    modules = [f"blocks.{layer.index}.{name}" for layer in config.layers for name in inner]
    matrices = [name for name in modules if name.split(".")[-1] in MATRICES]
    modules += [name for name in TOP if name in config.names]
    chosen = options.target_modules != ("all-linear",)
    if adapter:
        adapted, saved = [name for name in matrices if f"{name}.lora_A" in stored], adapter.get("modules_to_save") or []
        unfrozen = [m for m in modules if any(f"{part}." in f"{peft_name(config, m)}." for part in saved)]
        asked = {*matching(config, matrices, options.target_modules, "--target_modules")} if chosen else {*adapted}
        extra = matching(config, modules, options.modules_to_save, "--modules_to_save")
        taken = {*adapted, *(table for table in ("embed", "head") if adapter_rows(plain, table))}
        if asked != {*adapted} or taken.intersection(extra):
            advice = "Leave out --target_modules and --modules_to_save, or start from the merged model."
            raise UserError(f"{options.model} has adapters or token rows of its own, which cannot change. {advice}")
        unfrozen += extra
    else:
        unfrozen = matching(config, modules, options.modules_to_save, "--modules_to_save")
        adapted = matching(config, matrices, options.target_modules, "--target_modules") if chosen else matrices
        if not (adapted := [name for name in adapted if name not in unfrozen]):
            raise UserError("--modules_to_save takes every one of --target_modules, which leaves LoRA nothing.")
    unfrozen = ["embed" if name == "head" and config.tied else name for name in unfrozen]
    tables = [name for name in ("embed", "head") if f"{name}.weight" in stored]
    fresh = {i for table in tables for i in never_trained(stored[f"{table}.weight"], used_tokens)}
    rows = {t: sorted({*fresh, *new_ids(plain, f"{t}.weight"), *adapter_rows(plain, t)}) for t in tables}
    rows = {table: ids for table, ids in rows.items() if ids and table not in unfrozen}
    scale = (options.lora_alpha or 0) / options.lora_rank
    return replace(plain, adapted=adapted, unfrozen=sorted(set(unfrozen)), rows=rows, scale=scale)


def matching(config: Config, modules: list[str], wanted: tuple[str, ...], option: str) -> list[str]:
    """The modules whose stored names end in one of `wanted`, as peft chooses them."""
    found = []
    for ending in " ".join(wanted).replace(",", " ").split():
        names = {module: (stored_name(config, module), peft_name(config, module)) for module in modules}
        if not (hits := [m for m in modules if any(f".{name}".endswith(f".{ending}") for name in names[m])]):
            known = dict.fromkeys(stored_name(config, module).split(".")[-1] for module in modules)
            raise UserError(f"{option}: this model has no '{ending}' for it. Choose from: {', '.join(known)}.")
        found += hits
    return [module for module in modules if module in found]


def new_ids(blueprint: Blueprint, name: str) -> list[int]:
    """The rows of an embedding or head that no file holds a value for."""
    size, base = blueprint.stored[name].shape[0], blueprint.origin.config["vocab_size"]
    added = [i for i in blueprint.tokenizer.new_ids if i < base]
    return [*added, *range(size, blueprint.config.vocab)]


def adapter_rows(blueprint: Blueprint, table: str) -> list[int]:
    indices = blueprint.origin.adapter_config.get("trainable_token_indices") or []
    by_table = indices if isinstance(indices, dict) else {blueprint.config.names["embed"]: indices}
    ours = {our_name(blueprint.config, f"{key}."): ids for key, ids in by_table.items()}
    return next(iter(ours.values()), []) if blueprint.config.tied else ours.get(f"{table}.", [])


def never_trained(table: Stored, ids: list[int]) -> list[int]:
    """Tokens that pre-training never saw get the same updates as each other, so each has a near twin.

    SmolLM2's unused ChatML rows lie under 0.04 of the usual distance from another row; trained ones lie over 0.19.
    """
    size = table.shape[0]
    ids = [i for i in ids if i < size]
    if not ids:
        return []
    probes = torch.tensor([*ids, *range(size // 64, size, max(size // 32, 1))])
    points = torch.cat([table.read(i, i + 1) for i in probes.tolist()]).float()
    nearest = torch.full((len(probes),), torch.inf)
    for start in range(0, size, ROWS):
        distances = torch.cdist(points, table.read(start, start + ROWS).float())
        distances[probes[:, None] == torch.arange(start, start + distances.shape[1])] = torch.inf
        nearest = nearest.minimum(distances.amin(1))
    return [i for i, distance in zip(ids, nearest) if distance < 0.1 * nearest[len(ids) :].median()]


def check_weights(blueprint: Blueprint, parameters: Tensors) -> None:
    """Refuse files that do not hold exactly the parameters that the config calls for."""
    config, stored, where = blueprint.config, blueprint.stored, blueprint.origin.adapter or blueprint.origin.folder
    optional = ("rows",) if blueprint.origin.adapter else tuple(PEFT_LEAVES)
    missing = [stored_name(config, name) for name in parameters if name not in stored and not name.endswith(optional)]
    unexpected = [tensor.key for name, tensor in stored.items() if name not in parameters]
    for problem, names in (("lack", missing), ("hold the unexpected", unexpected)):
        if names:
            some = ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
            raise UserError(f"The weights in {where} {problem} {some}. Is its config the right one?")
    base = blueprint.origin.config["vocab_size"]
    for name, tensor in stored.items():
        shape, table = tuple(parameters[name].shape), name.split(".")[0] in ("embed", "head")
        may_grow = table and (name.endswith("rows") or base <= tensor.shape[0] <= shape[0])
        if tensor.shape != shape and not (may_grow and tensor.shape[1:] == shape[1:]):
            raise UserError(f"{tensor.key} in {where} has the shape {tensor.shape}, but its config calls for {shape}.")


def fingerprint(blueprint: Blueprint) -> str:
    """Of the starting model, wherever it is kept: its settings, and the first row of each tensor."""
    digest = hashlib.sha256(repr(sorted(blueprint.stored)).encode())
    for name in sorted(blueprint.stored):
        digest.update(blueprint.stored[name].read(0, 1).float().numpy().tobytes())
    config = blueprint.config
    digest.update(repr((config.vocab, config.width, config.heads, config.mlp_width, len(config.layers))).encode())
    return digest.hexdigest()


def notes(blueprint: Blueprint, options: Options) -> Iterator[str]:
    """What the run does differently from the model's own files."""
    raw, config, tok = blueprint.origin.config, blueprint.config, blueprint.tokenizer
    if tok.new_ids:
        added = ", ".join(f"{tok.decode([i])} = {i}" for i in tok.new_ids[:20])
        yield f"new tokens: {added}; embedding rows: {raw['vocab_size']:,} before, {config.vocab:,} now"
    if ids := sorted({i for ids in blueprint.rows.values() for i in ids}):
        yield f"LoRA also trains the rows of: {' '.join(tok.decode([i]) for i in ids[:20])}"
    if rates := [f"{key} {value}" for key, value in raw.items() if key.endswith(("dropout", "pdrop")) and value]:
        yield f"not applied: the config's {', '.join(rates)}; --dropout is {options.dropout:g}"
    if (rate := blueprint.origin.adapter_config.get("lora_dropout")) and rate != options.lora_dropout:
        yield f"not applied: the adapter's lora_dropout {rate}; --lora_dropout is {options.lora_dropout:g}"
    if (kind := families.rope_settings(families.settings(raw))["rope_type"]) in ("longrope", "dynamic"):
        yield f"the {kind} frequencies are fixed at those for {options.max_seq_length:,} tokens"
    if (options.max_seq_length or 0) > config.positions:
        yield f"--max_seq_length is beyond the {config.positions:,} positions that the model was trained on"


def export_dtype(blueprint: Blueprint, options: Options) -> torch.dtype:
    if options.save_dtype != "auto":
        return weights.DTYPES[options.save_dtype]
    if blueprint.stored:
        return blueprint.stored["blocks.0.down.weight"].read(0, 1).dtype
    raw = blueprint.origin.config
    return getattr(torch, raw.get("dtype") or raw.get("torch_dtype") or "float32")


def stop_ids(origin: Origin, tok: Tokenizer) -> list[int]:
    """The tokenizer's and the template's end tokens, and those that the model came with."""
    given = read_json(origin.folder / "generation_config.json").get("eos_token_id", origin.config.get("eos_token_id"))
    own = given if isinstance(given, list) else [] if given is None else [given]
    return list(dict.fromkeys([*chat.stop_ids(tok), *own]))


def write_settings(folder: Path, blueprint: Blueprint, dtype: torch.dtype | None) -> None:
    """The tokenizer and the generation settings; with a `dtype`, for a whole model, config.json too."""
    origin, tok, stops = blueprint.origin, blueprint.tokenizer, stop_ids(blueprint.origin, blueprint.tokenizer)
    tok.save(folder)
    generation = read_json(origin.folder / "generation_config.json")
    generation.setdefault("bos_token_id", origin.config.get("bos_token_id"))
    generation.pop("_from_model_config", None)  # it would let transformers rebuild these from config.json
    ends = {"eos_token_id": stops if len(stops) > 1 else stops[0]}
    write_json(folder / "generation_config.json", generation | ends | {"pad_token_id": tok.pad_id})
    if dtype is not None:
        config = families.with_old_rope_keys(origin.config) | dict.fromkeys(("dtype", "torch_dtype"), str(dtype)[6:])
        config |= {"vocab_size": blueprint.config.vocab, "tie_word_embeddings": blueprint.config.tied}
        config |= {} if isinstance(config.get("eos_token_id"), list) else {"eos_token_id": stops[0]}
        write_json(folder / "config.json", {k: v for k, v in config.items() if k not in ("auto_map", "_name_or_path")})


def write_model(
    folder: Path, blueprint: Blueprint, parameters: Tensors, dtype: torch.dtype, make: Make | None = None
) -> None:
    ours = {stored_name(blueprint.config, name): name for name in parameters if name.split(".")[-1] not in PEFT_LEAVES}
    tensors = {key: parameters[name] for key, name in ours.items()}
    weights.write(folder, "model", tensors, dtype, make and (lambda key: make(ours[key])))
    if ranks.rank() == 0:
        write_settings(folder, blueprint, dtype)


def write_adapter(folder: Path, blueprint: Blueprint, parameters: Tensors, options: Options) -> None:
    config, origin, tensors = blueprint.config, blueprint.origin, {}
    unfrozen = blueprint.unfrozen + ["head"] * (config.tied and "embed" in blueprint.unfrozen)
    for name, parameter in (parameters | ({"head.weight": parameters["embed.weight"]} if config.tied else {})).items():
        module, leaf = name.rsplit(".", 1)
        source = blueprint.stored.get("embed.weight" if module == "head" and config.tied else name)
        if leaf in PEFT_LEAVES or module in unfrozen:
            key = f"base_model.model.{peft_name(config, module)}.{PEFT_LEAVES.get(leaf, leaf)}"
            tensors[key] = parameter if name in parameters else parameter.clone()  # safetensors takes no aliases
        elif name in blueprint.stored and source and source.path.parent == origin.adapter:
            tensors[source.key] = parameter  # a resized embedding, which peft keeps in the adapter
    weights.write(folder, "adapter_model", tensors, torch.float32)
    if ranks.rank() > 0:
        return
    targets = [peft_name(config, name) for name in blueprint.adapted]
    endings = tuple(dict.fromkeys(name.split(".")[-1] for name in targets))
    matrices = [name.removesuffix(".weight") for name in parameters if name.split(".")[-2] in MATRICES]
    by_ending = {m for m in matrices if f"{m}.weight" in parameters and stored_name(config, m).endswith(endings)}
    settings: dict[str, object] = {
        "peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": origin.name,
        "revision": origin.revision or None, "r": options.lora_rank, "lora_alpha": options.lora_alpha,
        "lora_dropout": options.lora_dropout, "bias": "none", "fan_in_fan_out": config.transposed,
        "target_modules": endings if by_ending == set(blueprint.adapted) else targets, "inference_mode": True,
        "modules_to_save": [peft_name(config, name) for name in unfrozen] or None,
    }  # fmt: skip
    if rows := {peft_name(config, table).split(".")[-1]: ids for table, ids in blueprint.rows.items()}:
        settings["trainable_token_indices"] = blueprint.rows["embed"] if config.tied else rows
    write_json(folder / "adapter_config.json", settings)
    write_settings(folder, blueprint, None)
