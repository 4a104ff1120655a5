"""Write a model or an adapter as a Hugging Face folder."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import model_utils
from layers import stacked
from model import Decoder
from model_utils import StartingWeights
from support import log, ranks
from support.models import model_files, weights
from support.models.model_files import Blueprint
from support.models.weights import Tensors
from support.options import ExportOptions, LoraOptions, Options
from support.runs import adapter_writer, atomic, model_writer, rounding, source_facts


def save(model: Decoder, blueprint: Blueprint, options: LoraOptions, folder: Path) -> list[str]:
    """What a checkpoint holds of the model: exact, and loadable as it is. Every rank must call it."""
    tensors = model_utils.saved_tensors(model)
    if ranks.rank() == 0:
        source_facts.write(folder, blueprint.source)
    if options.lora_rank:
        return adapter_writer.write_adapter(folder, blueprint, tensors, options)
    return model_writer.write_model(folder, blueprint, tensors, torch.float32)


def publish(model: Decoder, blueprint: Blueprint, options: ExportOptions, output: Path) -> None:
    """Put the finished model in a run's folder. Every rank must call it."""
    if options.lora_rank:  # the adapter is in place before the merge can fail
        atomic.install(output, partial(save, model, blueprint, options), subfolder="adapter")
        adapter_writer.note_limits(blueprint)
    if options.merge or not options.lora_rank:
        atomic.install(output, partial(write_whole, model, blueprint, options))


def model_folder(output: Path, options: ExportOptions) -> Path:
    """What to give as --model, once a run has finished in `output`."""
    if options.lora_rank and not options.merge:
        return output / "adapter"
    return output


def write_whole(model: Decoder, blueprint: Blueprint, options: ExportOptions, folder: Path) -> list[str]:
    """The model in memory, with any adapter merged. Every rank must call it."""
    tensors = model_utils.saved_tensors(model)
    adapter = {name: weights.whole(tensors[name]).cpu() for name in _lora_names(blueprint, tensors)}
    start = StartingWeights(blueprint, options.seed)
    without_source = []
    packed = model_utils.four_bit_shapes(model, blueprint)

    def values(name: str, held: Tensor) -> Tensor:
        """A frozen weight is held in the compute type. Where that rounded it, only the source has the true one."""
        if name in packed:  # the adapter has learned to work with these rounded weights, and not the true ones
            return model_utils.four_bit().rounded(model, name, held)
        source = blueprint.first_rows.get(name)
        if source is None or held.dtype in (torch.float32, source.dtype):
            return held
        with suppress(Exception):  # the files may be gone, or be anything by now
            true = start.rows(name, held.shape)
            if torch.equal(true.to(held.dtype), held):
                return true
        without_source.append(name)
        return held

    finish = partial(_finished, blueprint, options, adapter, packed, values)
    dtype = model_writer.export_dtype(blueprint, options)
    stored_as = _stored_as(blueprint, options, tensors, packed)
    files = model_writer.write_model(folder, blueprint, tensors, dtype, finish=finish, stored_as=stored_as)
    if any(ranks.gather(without_source)):
        problem = f"The weights in {blueprint.origin.folder} were removed or changed during the run"
        result = f"So the export has the frozen weights as training used them, rounded to {model.dtype}"
        log.warn(f"{problem}. {result}. Once they are back, export.py merges adapter/ into the originals.")
    return files


def _lora_names(blueprint: Blueprint, tensors: Tensors) -> list[str]:
    return [name for name in tensors if model_files.is_lora(blueprint.config, name)]


def _wide(blueprint: Blueprint, options: ExportOptions) -> list[str]:
    """The tensors that the export keeps in fp32, as its source did, whatever type the matrices have."""
    return blueprint.source.wide if options.save_dtype == "auto" else []


def _stored_as(blueprint: Blueprint, options: ExportOptions, tensors: Tensors, packed: Tensors) -> Tensors:
    """The shape and the type on disk, of each tensor where they are not the usual ones."""
    dtype = model_writer.export_dtype(blueprint, options)
    wide = {name: torch.empty(tensors[name].shape, device="meta") for name in _wide(blueprint, options)}
    return wide | {name: outline.to(dtype) for name, outline in packed.items()}


def _finished(
    blueprint: Blueprint,
    options: ExportOptions,
    adapter: Tensors,
    packed: Collection[str],  # the weights that were held in 4 bits
    values: Callable[[str, Tensor], Tensor],
    name: str,
    held: Tensor,
) -> Tensor:
    """One tensor as it is exported: summed with its adapter in fp32, and then rounded once."""
    dtype = model_writer.export_dtype(blueprint, options)
    merged = _with_adapter(values(name, held.cpu()), name, adapter, blueprint)
    if not merged.is_floating_point() or name in _wide(blueprint, options):
        return merged
    if name in packed:  # it starts between the type's numbers, so to take the nearest keeps the update on average
        return merged
    if blueprint.source.rounds_stochastically(name, dtype):
        return rounding.stochastically(merged, dtype, name)

    usual = "blocks.0.down" if "blocks.0.down.weight" in blueprint.stored else "blocks.0.out"
    probe = [*blueprint.adapted, usual][0] + ".weight"
    if name == probe and name in blueprint.first_rows and not stacked.is_stack(name):
        before = blueprint.first_rows[name].float()
        warn_of_rounding(before, merged[: len(before)].float(), dtype)
    return merged


def _with_adapter(frozen: Tensor, name: str, adapter: Tensors, blueprint: Blueprint) -> Tensor:
    module = name.removesuffix(".weight")
    sparse = blueprint.config.sparse
    if module in blueprint.adapted and sparse and stacked.is_stack(name):
        factors = adapter[f"{module}.lora_A"], adapter[f"{module}.lora_B"]
        return stacked.merged(frozen, *factors, blueprint.scale, sparse.transposed)
    if module in blueprint.adapted:
        update = blueprint.scale * adapter[f"{module}.lora_B"] @ adapter[f"{module}.lora_A"]
        if blueprint.config.transposed:
            update = update.T
        return frozen.float() + update
    if module in blueprint.rows:
        ids = torch.tensor(blueprint.rows[module])
        return frozen.float().index_copy(0, ids, adapter[f"{module}.rows"])
    return frozen


def warn_of_rounding(before: Tensor, after: Tensor, dtype: torch.dtype) -> None:
    """A short or gentle run may move weights by less than a half-precision type can show."""
    by_rounding = (after.to(dtype) - after).norm()
    by_training = (after - before).norm()
    if by_rounding > 0.5 * by_training > 0:
        advice = "--save_dtype fp32 keeps it whole, as checkpoints and adapters do"
        ratio = by_rounding / by_training
        problem = f"Rounding to {dtype} moves a matrix {ratio:.0%} as far as training did"
        log.warn(f"{problem}. {advice}.", any_rank=True)  # only the rank that writes the matrix gets here


def write_from_files(blueprint: Blueprint, options: Options, folder: Path) -> list[str]:
    """As `write_whole`, but no model is ever loaded: each tensor is read only when its turn comes."""
    model = model_utils.build(blueprint, options, torch.device("cpu"))
    packed = model_utils.four_bit_shapes(model, blueprint)
    shapes = model_utils.saved_tensors(model) | packed
    start = StartingWeights(blueprint, options.seed)

    def read(name: str) -> Tensor:
        if name in packed:
            return model_utils.four_bit().rounded_from_files(model, name, blueprint)
        return start.rows(name, shapes[name].shape)

    adapter = {name: read(name).float() for name in _lora_names(blueprint, shapes)}
    finish = partial(_finished, blueprint, options, adapter, packed, lambda name, values: values)
    dtype = model_writer.export_dtype(blueprint, options)
    stored_as = _stored_as(blueprint, options, shapes, packed)
    return model_writer.write_model(folder, blueprint, shapes, dtype, read, finish, stored_as)


def export_dtype(blueprint: Blueprint, options: ExportOptions) -> torch.dtype:
    return model_writer.export_dtype(blueprint, options)
