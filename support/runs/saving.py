"""Write the model as a folder that transformers loads, or its adapter as one that peft loads.

A checkpoint is exact. The export has any adapter merged into it in fp32, and is then rounded once.
"""

import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from support import UserError, hub, log, ranks, write_json
from support.models import families, lora_choices, rotary, weights
from support.models.model_files import SOURCE_FILE, Blueprint, stop_ids
from support.models.tensor_names import PEFT_PREFIX, is_added, is_lora, is_stack, last_part, peft_name, stored_name
from support.models.weights import Output, Tensors
from support.options import Options
from support.runs import output_folder

_PEFT_LEAVES = {"lora_A": "lora_A.weight", "lora_B": "lora_B.weight", "rows": "token_adapter.trainable_tokens_delta"}
# These keys of config.json speak of the source's own code, folder and number format, which the export does not have.
_OF_THE_SOURCE = ("auto_map", "_name_or_path", "name_or_path", "quantization_config")
_PIECE = 2**20  # numbers rounded at a time, to bound the temporaries


def save(model: nn.Module, blueprint: Blueprint, options: Options, folder: Path) -> list[str]:
    """Write what a checkpoint holds of the model, and return the weights' files. Every rank must call it."""
    tensors = model.state_dict()
    if ranks.rank() == 0:
        write_json(folder / SOURCE_FILE, asdict(blueprint.source))
    if options.lora_rank:
        return _write_adapter(folder, blueprint, tensors, options)
    outputs = {name: weights.output(tensor, torch.float32) for name, tensor in tensors.items()}
    return _write_model(folder, blueprint, outputs, torch.float32)


def export(model: nn.Module, blueprint: Blueprint, options: Options, output: Path) -> None:
    """Export the finished model to a run's folder. Every rank must call it."""
    if options.lora_rank:  # the adapter is in place before the merge can fail
        output_folder.write_together(output, partial(save, model, blueprint, options), "adapter")
        if blueprint.rows or blueprint.unfrozen:
            held = "token rows, which --train_token_rows false leaves out" if blueprint.rows else "--modules_to_save"
            log.warn(f"vLLM refuses this adapter, since it holds {held}. It can serve the merged model.")

    lost: list[str] = []
    if options.merge or not options.lora_rank:
        output_folder.write_together(output, partial(write_whole, model, blueprint, options, on_lost=lost.append))
    if any(ranks.gather(lost)):  # that merge is written all the same, since an adapter is useless without its base
        problem = f"The weights in {blueprint.origin.folder} were removed or changed during the run"
        result = f"The adapter is safe, but {output} has the frozen weights only as rounded to {options.precision}"
        command = f"python export.py --model {output}/adapter --output_dir {output} --overwrite_output_dir"
        raise UserError(f"{problem}. {result}. To finish, restore them and run: {command}")


def model_folder(output: Path, options: Options) -> Path:
    """Return the folder to give as --model, once a run has finished in `output`."""
    return output / "adapter" if options.lora_rank and not options.merge else output


def export_dtype(blueprint: Blueprint, options: Options) -> torch.dtype:
    return weights.DTYPES.get(options.save_dtype) or getattr(torch, blueprint.source.dtype)


# Merging and rounding


def write_whole(
    model: nn.Module,
    blueprint: Blueprint,
    options: Options,
    folder: Path,
    read: Callable[[str, torch.Size], Tensor] | None = None,  # gives the values of a model that has no memory
    on_lost: Callable[[str], None] = lambda name: None,  # hears of a frozen weight that cannot be read again
) -> list[str]:
    """Write the export, and return the weights' files. Every rank must call it."""
    dtype = export_dtype(blueprint, options)
    wide = blueprint.source.wide if options.save_dtype == "auto" else []
    tensors = model.state_dict()
    packed = hub.four_bit().layers_in(model) if blueprint.four_bit else {}

    def values(name: str, held: Tensor) -> Tensor:
        return read(name, held.shape) if read else _as_in_the_source(blueprint, name, held.cpu(), on_lost)

    factors = [name for name in tensors if is_lora(blueprint.config, name)]
    adapter = {name: values(name, weights.whole(tensors.pop(name))).float() for name in factors}

    def finish(name: str, held: Tensor) -> Tensor:
        # A 4-bit weight starts between the type's numbers, so to take the nearest keeps its update on average.
        if name in packed:
            return _merged(blueprint, adapter, name, hub.four_bit().rounded(blueprint, name, packed[name], held))
        merged = _merged(blueprint, adapter, name, values(name, held))
        return _rounded(blueprint, name, merged, dtype) if merged.is_floating_point() and name not in wide else merged

    outputs = {}
    for name, tensor in tensors.items():
        output = weights.output(tensor, torch.float32 if name in wide else dtype)
        if name in packed:
            output = Output(tensor, blueprint.stored[name].shape, dtype)
        outputs[name] = output._replace(finish=partial(finish, name))
    return _write_model(folder, blueprint, outputs, dtype)


def _as_in_the_source(blueprint: Blueprint, name: str, held: Tensor, on_lost: Callable[[str], None]) -> Tensor:
    """Read a frozen weight again if the compute type has rounded it."""
    if name not in blueprint.stored or held.dtype in (torch.float32, blueprint.first_rows[name].dtype):
        return held
    with suppress(Exception):  # the files may be gone, or be anything by now
        true = blueprint.stored[name].read()
        trained = blueprint.rows.get(name.removesuffix(".weight"))
        if trained:  # the table may have grown for these rows, which the merge replaces anyway
            true = torch.cat([true.float(), held[len(true) :].float()])
            true[trained] = held[trained].float()
        if torch.equal(true.to(held.dtype), held):
            return true
    on_lost(name)
    return held


def _merged(blueprint: Blueprint, adapter: Tensors, name: str, frozen: Tensor) -> Tensor:
    module = name.removesuffix(".weight")
    if module in blueprint.rows:
        return frozen.float().index_copy(0, torch.tensor(blueprint.rows[module]), adapter[f"{module}.rows"])
    if module not in blueprint.adapted:
        return frozen
    a, b = adapter[f"{module}.lora_A"], adapter[f"{module}.lora_B"]
    if is_stack(name):
        return blueprint.config.sparse.merged(frozen, a, b, blueprint.scale)
    update = blueprint.scale * b @ a
    return frozen.float() + (update.T if blueprint.config.transposed else update)


def _rounded(blueprint: Blueprint, name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round stochastically if the tensor started out exact in this type, and else to the nearest.

    A gentle run moves a bf16 weight by less than the gap to the next number, so the nearest is where it began. Weights
    that were never exact have no such place to fall back to: the nearest keeps their update, with half the noise.
    """
    if any(weights.DTYPES[kind] == dtype and name in names for kind, names in blueprint.source.exact.items()):
        return round_stochastically(values, dtype, name)
    return values.to(dtype)


def round_stochastically(values: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Round a number that is a tenth of the way across a gap to the far side one time in ten. `name` is the seed."""
    if values.dtype == dtype:
        return values
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    rounded = torch.empty(values.shape, dtype=dtype)

    for piece, result in zip(values.reshape(-1).split(_PIECE), rounded.view(-1).split(_PIECE)):
        near = piece.to(dtype)
        error = piece.float() - near.float()
        outwards = torch.full_like(error, torch.inf).copysign(error)
        far = torch.nextafter(near, outwards.to(dtype))  # the neighbour on the other side
        chance_of_far = error / (far.float() - near.float())
        draws = torch.rand(len(piece), generator=generator)
        torch.where(draws < chance_of_far, far, near, out=result)
    return rounded


# transformers' folder


def _write_model(folder: Path, blueprint: Blueprint, outputs: dict[str, Output], dtype: torch.dtype) -> list[str]:
    config = blueprint.config
    outputs = {stored_name(config, name): output for name, output in outputs.items()}
    if blueprint.carried:
        outputs |= families.wrappers().outputs(blueprint.carried, dtype)
    split = partial(config.sparse.split, blueprint) if config.sparse else None
    files = weights.write_outputs(folder, "model", outputs, split)

    if ranks.rank() == 0:
        _write_tokenizer(folder, blueprint)
        write_json(folder / "config.json", _model_config(blueprint, dtype))
        for name, contents in blueprint.origin.processor.items():
            (folder / name).write_bytes(contents)
    return files


def _write_tokenizer(folder: Path, blueprint: Blueprint) -> None:
    """Write the tokenizer, and the generation settings that name its tokens."""
    origin = blueprint.origin
    tok = blueprint.tokenizer
    tok.save(folder)

    stops = stop_ids(origin, tok)
    generation = dict(origin.generation)
    generation.setdefault("bos_token_id", origin.text_config.get("bos_token_id"))
    generation.pop("_from_model_config", None)  # it would let transformers rebuild these from config.json
    generation["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    has_row = tok.pad_id < blueprint.config.vocab  # transformers feeds the pad to a reply that has ended
    generation["pad_token_id"] = tok.pad_id if has_row else stops[0]
    write_json(folder / "generation_config.json", generation)


def _model_config(blueprint: Blueprint, dtype: torch.dtype) -> dict[str, Any]:
    def updated(raw: dict[str, Any], **more: Any) -> dict[str, Any]:
        name = str(dtype).removeprefix("torch.")
        config = raw | {"dtype": name, "torch_dtype": name, "tie_word_embeddings": blueprint.config.tied} | more
        if not isinstance(config.get("eos_token_id", []), list):
            config["eos_token_id"] = stop_ids(blueprint.origin, blueprint.tokenizer)[0]
        return {key: config[key] for key in config if key not in _OF_THE_SOURCE}

    source = blueprint.origin.config
    text = families.wrappers().inner_config(source) if families.is_wrapper(source) else source
    if text.get("rope_parameters") and families.family_of(text).reads("rope_scaling"):
        text = text | rotary.old_keys(families.settings(text))  # transformers 4 silently ignores rope_parameters
    text = updated(text, vocab_size=blueprint.config.vocab, eos_token_id=text.get("eos_token_id"))
    if not families.is_wrapper(source):
        return text
    return updated(families.wrappers().without(source, _OF_THE_SOURCE), text_config=text)


# peft's folder


def _write_adapter(folder: Path, blueprint: Blueprint, tensors: Tensors, options: Options) -> list[str]:
    """Write those of the tensors that the base model's files cannot give back."""
    config = blueprint.config
    kept = {}
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        source = blueprint.stored.get(name)
        if is_lora(config, name):
            path = config.sparse.adapter_path(blueprint, module) if is_stack(module) else peft_name(config, module)
            kept[f"{PEFT_PREFIX}{path}.{_PEFT_LEAVES[leaf]}"] = tensor
        elif module in blueprint.unfrozen or is_added(config, name):
            kept[PEFT_PREFIX + peft_name(config, name)] = tensor
        elif source and source.path.stem == "adapter_model":
            kept[source.key] = tensor  # a resized embedding, which peft keeps in the adapter
        elif name in blueprint.trained or (name == "head.bias" and "head" in blueprint.rows):
            # With token rows, peft trains only the weight's, and would make up a bias of its own for a new token.
            kept[_key_in_peft(blueprint, name)] = tensor

    # peft would go on using the base model's head, so the adapter holds a trained, tied table under both names.
    saved = list(blueprint.unfrozen)
    if config.tied and "embed" in saved:
        saved.append("head")
    if config.tied and ("embed" in saved or "embed.weight" in blueprint.trained):
        kept[PEFT_PREFIX + peft_name(config, "head.weight")] = tensors["embed.weight"].clone()

    files = weights.write(folder, "adapter_model", kept, torch.float32)
    if ranks.rank() == 0:
        write_json(folder / "adapter_config.json", _adapter_config(blueprint, options, saved))
        _write_tokenizer(folder, blueprint)
        if options.load_in_4bit is not None:
            hub.four_bit().record(folder, blueprint)
    return files


def _key_in_peft(blueprint: Blueprint, name: str) -> str:
    """Return the key of one of the base model's tensors. peft wraps the modules that it adapts."""
    module, _, leaf = name.rpartition(".")
    if module in blueprint.rows:
        return f"{PEFT_PREFIX}{peft_name(blueprint.config, module)}.token_adapter.base_layer.{leaf}"
    if module in blueprint.adapted and not is_stack(module):
        return f"{PEFT_PREFIX}{peft_name(blueprint.config, module)}.base_layer.{leaf}"
    return PEFT_PREFIX + peft_name(blueprint.config, name)


def _adapter_config(blueprint: Blueprint, options: Options, saved: list[str]) -> dict[str, Any]:
    config = blueprint.config
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if "score.weight" in blueprint.trained else "CAUSAL_LM",
        "base_model_name_or_path": blueprint.origin.name,
        "revision": blueprint.origin.revision or None,
        "r": options.lora_rank,
        "lora_alpha": options.lora_alpha,
        "lora_dropout": options.lora_dropout,
        "bias": "none",
        "fan_in_fan_out": config.transposed,
        "target_modules": lora_choices.target_modules(config, blueprint.adapted),
        "inference_mode": True,
        "modules_to_save": [peft_name(config, name) for name in saved] or None,
    }
    stacks = [peft_name(config, name) for name in blueprint.adapted if is_stack(name)]
    if stacks:
        settings["target_parameters"] = stacks
    if blueprint.rows:  # peft takes a plain list for the embedding, and applies it to a tied head too
        by_module = {last_part(peft_name(config, table)): ids for table, ids in blueprint.rows.items()}
        settings["trainable_token_indices"] = blueprint.rows["embed"] if config.tied else by_module
    return settings
