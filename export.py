"""A trained model to Hugging Face folders: exactly for a checkpoint, and merged and rounded for the final export."""

from pathlib import Path

import torch
from torch import Tensor

import model_utils
from model import Decoder
from model_utils import StartingWeights
from support import adapter_writer, log, model_files, model_writer, ranks, weights
from support.model_files import Blueprint
from support.options import ExportOptions, LoraOptions


def save(model: Decoder, blueprint: Blueprint, options: LoraOptions, folder: Path) -> None:
    """What a checkpoint holds of the model: exact, and loadable as it is. Every rank must call it."""
    tensors = model_utils.saved_tensors(model)
    if options.lora_rank:
        adapter_writer.write_adapter(folder, blueprint, tensors, options)
    else:
        model_writer.write_model(folder, blueprint, tensors, torch.float32)


def export(model: Decoder, blueprint: Blueprint, options: ExportOptions, folder: Path) -> None:
    """The finished model. After LoRA that is `adapter/`, and the merged model beside it. Every rank must call it."""
    tensors = model_utils.saved_tensors(model)
    dtype = model_writer.export_dtype(blueprint, options)
    start = StartingWeights(blueprint, options.seed)

    def before(name: str) -> Tensor:
        return start.rows(name, tensors[name].shape).float()

    if not options.lora_rank:
        probe = "blocks.0.down.weight"
        after = weights.whole(tensors[probe]).cpu()
        warn_of_rounding(before(probe), after, dtype)
        model_writer.write_model(folder, blueprint, tensors, dtype)
        return

    ranks.on_first((folder / "adapter").mkdir)
    save(model, blueprint, options, folder / "adapter")
    if not options.merge:
        return

    # What LoRA changes is small, so every rank gathers it all.
    changed = {}
    for name, tensor in tensors.items():
        if tensor.requires_grad or model_files.is_added(blueprint.config, name):
            changed[name] = weights.whole(tensor).cpu()

    def merged(name: str) -> Tensor:
        """From the source's own weights, not from their copy in the compute type: summed in fp32, rounded once."""
        if name in changed:
            return changed[name]
        return _with_adapter(before(name), name, changed, blueprint)

    probe = [*blueprint.adapted, "blocks.0.down"][0] + ".weight"
    warn_of_rounding(before(probe), merged(probe), dtype)
    model_writer.write_model(folder, blueprint, tensors, dtype, merged)


def model_folder(output: Path, options: ExportOptions) -> Path:
    """What to give as --model, once a run has finished in `output`."""
    if options.lora_rank and not options.merge:
        return output / "adapter"
    return output


def _with_adapter(frozen: Tensor, name: str, adapter: dict[str, Tensor], blueprint: Blueprint) -> Tensor:
    module = name.removesuffix(".weight")
    if module in blueprint.adapted:
        update = blueprint.scale * adapter[f"{module}.lora_B"] @ adapter[f"{module}.lora_A"]
        if blueprint.config.transposed:
            update = update.T
        return frozen + update
    if module in blueprint.rows:
        ids = torch.tensor(blueprint.rows[module])
        return frozen.index_copy(0, ids, adapter[f"{module}.rows"])
    return frozen


def warn_of_rounding(before: Tensor, after: Tensor, dtype: torch.dtype) -> None:
    """A short or gentle run may move weights by less than a half-precision type can show."""
    by_rounding = (after.to(dtype) - after).norm()
    by_training = (after - before).norm()
    ratio = by_rounding / by_training
    if ratio > 0.5:
        advice = "--save_dtype fp32 keeps it whole, as checkpoints and adapters do"
        log.warn(f"Rounding to {dtype} moves a matrix {ratio:.0%} as far as training did. {advice}.")
