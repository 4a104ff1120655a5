"""The blocks' frozen matrices in 4 bits, as in QLoRA. bnb_files.py says what codes, levels and scales are.

`convert` swaps the layers of a model that has no memory yet, and `load` fills them, one matrix at a time. A matrix is
unpacked for its matmul, dropped, and unpacked again in the backward pass.

A layer's `weight` is its codes, which FSDP shards as any other parameter and, being bytes, does not cast. Its scales
are buffers, which FSDP leaves alone: every rank has all of them.
"""

import math
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import model_utils
from extras.weights.bnb_files import GROUP, METHOD, Packed, Scheme, StoredPacked, scheme_in
from model import Decoder, Linear, recomputed
from support import UserError, hardware, hub, log, process, read_json, write_json
from support.models import families, lora_choices, model_files, tensor_names, weights
from support.models.model_files import Blueprint
from support.options import Options

_BLOCK = 64  # weights that share a scale
_BUFFERS = Packed._fields[1:]  # all but the codes


# The options


def settled(options: Options, origin: hub.Origin) -> Options:
    """Fill in the three options, by default as the model's folder says. They are None where 4 bits play no part."""
    of_files = scheme_in(origin.text_config.get("quantization_config"))
    recorded = read_json(origin.adapter / hub.FOUR_BIT_FILE) if origin.adapter else {}
    own = scheme_in(recorded) if recorded else of_files
    if options.from_scratch:
        own = None

    is_on = own is not None if options.load_in_4bit is None else options.load_in_4bit
    if not is_on:
        if options.bnb_4bit_quant_type or options.use_bnb_nested_quant:
            log.warn("--bnb_4bit_quant_type and --use_bnb_nested_quant do nothing without --load_in_4bit.")
        off = False if own or of_files else None
        return replace(options, load_in_4bit=off, bnb_4bit_quant_type=None, use_bnb_nested_quant=None)

    _refuse_experts(families.describe(origin.config, length=1))
    scheme = scheme_of(options, of_files or own)
    if of_files and scheme != of_files:
        log.warn(f"The model is in 4 bits already ({_in_words(of_files)}), and is loaded as it is, not as asked.")
        scheme = of_files
    if scheme.kind not in ("nf4", "fp4"):
        raise UserError(f"The quantization_config of {options.model} has the type {scheme.kind}, and not nf4 or fp4.")
    return replace(options, load_in_4bit=True, bnb_4bit_quant_type=scheme.kind, use_bnb_nested_quant=scheme.is_nested)


def scheme_of(options: Options, default: Scheme | None = None) -> Scheme:
    kind, is_nested = default or Scheme()
    if options.use_bnb_nested_quant is not None:
        is_nested = options.use_bnb_nested_quant
    return Scheme(options.bnb_4bit_quant_type or kind, is_nested)


def _refuse_experts(config: families.Config) -> None:
    if lora_choices.all_stacks(config):
        advice = "Train with --load_in_4bit false; LoRA and more ranks save memory too"
        raise UserError(f"Stacked experts cannot be held in 4 bits, and they are most of this model. {advice}.")


def record(folder: Path, blueprint: Blueprint) -> None:
    """Write beside an adapter how its base was held, under the keys of transformers' BitsAndBytesConfig."""
    scheme = blueprint.four_bit
    settings = {"quant_method": METHOD, "load_in_4bit": scheme is not None}
    if scheme:
        skipped = [tensor_names.peft_name(blueprint.config, name) for name in ("head", *blueprint.unfrozen)]
        settings |= {"bnb_4bit_quant_type": scheme.kind, "bnb_4bit_use_double_quant": scheme.is_nested}
        settings["llm_int8_skip_modules"] = skipped  # despite its name, it holds for 4 bits too
    write_json(folder / hub.FOUR_BIT_FILE, settings)


def note(blueprint: Blueprint) -> str:
    """Return what a run or an export says of a base that is or was in 4 bits."""
    if blueprint.four_bit:
        return f"the blocks' frozen matrices are rounded to 4 bits: {_in_words(blueprint.four_bit)}"
    if scheme_in(blueprint.origin.text_config.get("quantization_config")):
        return "the base model's files have only 4-bit matrices, so those are unpacked; the originals are not in them"
    return "the adapter was trained on matrices that were rounded to 4 bits, and now has the original ones"


def _in_words(scheme: Scheme) -> str:
    return f"{scheme.kind.upper()}, with {'nested' if scheme.is_nested else 'fp32'} scales"


# The levels


def _normal_levels() -> Tensor:
    """Return NF4's levels. They are quantiles of the normal distribution, so each is used about as often."""
    outermost = 0.9677083  # the probability of the first one, from the QLoRA paper's code

    def quantiles(count: int) -> Tensor:
        probabilities = torch.linspace(outermost, 0.5, count + 1)[:-1]
        return torch.special.ndtri(probabilities.double()).float()

    levels = torch.cat([-quantiles(7), torch.zeros(1), quantiles(8).flip(0)])
    return levels / levels.max()


def _float_levels() -> Tensor:
    """Return FP4's levels: a sign, two bits of exponent and one of mantissa, in the order of their codes."""
    magnitudes = torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
    return torch.cat([magnitudes, -magnitudes])


def _scale_levels() -> Tensor:
    """Return nested scales' levels: 0, 1, and either sign of 64 even steps from 1 to 0.1, 32 to 0.01, and so on."""
    levels = [torch.tensor([0.0, 1.0])]
    for decade in range(7):
        edges = torch.linspace(0.1, 1, 64 // 2**decade + 1)
        middles = (edges[:-1] + edges[1:]) / 2 * 10**-decade
        levels += [middles, -middles]
    return torch.cat(levels).sort().values


# Packing


def pack(matrix: Tensor, scheme: Scheme) -> Packed:
    """Pack a matrix of the shape (outputs, inputs), on its own device."""
    levels = _normal_levels() if scheme.kind == "nf4" else _float_levels()
    levels = levels.to(matrix.device)
    blocks = _in_rows(matrix, _BLOCK)
    codes = torch.empty(len(blocks), _BLOCK // 2, dtype=torch.uint8, device=matrix.device)
    scales = torch.empty(len(blocks), device=matrix.device)
    for part in _pieces(len(blocks), _BLOCK, matrix.device):
        scales[part] = blocks[part].abs().amax(1)
        nearest = _nearest(blocks[part], scales[part], levels)
        codes[part] = nearest[:, 0::2] << 4 | nearest[:, 1::2]
    if not scheme.is_nested:
        return Packed(codes, levels, scales)

    # In fp32 the mean would depend on the order of the sum, and so on the device and its number of threads.
    mean = scales.cpu().double().mean().float().to(matrix.device)
    groups = _in_rows(scales - mean, GROUP)
    group_scales = groups.abs().amax(1)
    scale_levels = _scale_levels().to(matrix.device)
    scale_codes = _nearest(groups, group_scales, scale_levels).flatten()[: len(scales)]
    return Packed(codes, levels, scale_codes, scale_levels, group_scales, mean)


def _in_rows(values: Tensor, width: int) -> Tensor:
    """Flatten the values, and cut them into rows. Zeros fill up the last."""
    values = values.flatten()
    missing = -len(values) % width
    if missing:
        values = F.pad(values, (0, missing))
    return values.view(-1, width)


def _nearest(rows: Tensor, scales: Tensor, levels: Tensor) -> Tensor:
    """Return for each value the code of the nearest level, once that is multiplied by the row's scale."""
    shrink = 1 / scales.clamp(min=1e-38)  # a row may be all zeros
    ordered, codes = levels.sort(stable=True)
    borders = (ordered[:-1] + ordered[1:]) / 2
    places = torch.bucketize(rows.float() * shrink[:, None], borders, out_int32=True)
    return codes.to(torch.uint8).index_select(0, places.flatten()).view(rows.shape)


def _pieces(blocks: int, block: int, device: torch.device) -> Iterator[slice]:
    """A matrix is worked on a few blocks at a time, since the steps on the way take more memory than the result."""
    # On a CPU a piece should stay in its cache, and on a GPU it should repay the kernels' launches.
    weights_at_once = 2**18 if device.type == "cpu" else 2**22
    step = max(weights_at_once // block, 1)
    return (slice(start, start + step) for start in range(0, blocks, step))


# Unpacking


def unpack(packed: Packed, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    # The compiler would make a kernel for each shape of a Parameter, and makes one for all plain tensors.
    blocks = _blocks(packed._replace(codes=packed.codes.detach()), dtype)
    return blocks.flatten()[: math.prod(shape)].view(shape)


@hardware.fused
def _blocks(packed: Packed, dtype: torch.dtype) -> Tensor:
    """Return what `Packed.blocks` does, but faster: each byte is looked up once, for both its weights."""
    pairs = torch.cartesian_prod(packed.levels, packed.levels)  # (256, 2)
    scales = packed.block_scales()
    if torch.compiler.is_compiling():  # it fuses these steps into one kernel, which writes only the result
        return (F.embedding(packed.codes.int(), pairs).flatten(1) * scales).to(dtype)

    count, half = packed.codes.shape
    blocks = torch.empty(count, 2 * half, dtype=dtype, device=scales.device)
    as_one = pairs.view(torch.int64).flatten()  # two fp32 numbers are moved faster as one of 64 bits
    for part in _pieces(count, 2 * half, scales.device):
        codes = packed.codes[part]
        levels = as_one.expand(len(codes), -1).gather(1, codes.long()).view(torch.float32)
        blocks[part] = levels.mul_(scales[part])
    return blocks


class _AddProduct(torch.autograd.Function):
    """total += x W^T. Left to itself, autograd would keep the unpacked W of every layer for the backward pass."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, x: Tensor, packed: Packed, shape: tuple[int, int]) -> Tensor:
        # With save_for_backward, `recomputed` would have to run this matmul again only to get them back.
        ctx.packed = packed
        ctx.shape = shape
        ctx.mark_dirty(total)
        return total.addmm_(x.to(total.dtype), unpack(packed, shape, total.dtype).T)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        [gradient] = gradients
        for_x = None
        if ctx.needs_input_grad[1]:
            for_x = gradient @ unpack(ctx.packed, ctx.shape, gradient.dtype)
        return gradient, for_x, None, None


# The layer


class FourBitLinear(Linear):
    """A frozen layer. LoRA takes over its tensors and its methods, so it has no other state."""

    def __init__(self, base: Linear, block: int, is_nested: bool) -> None:
        super().__init__(base.inputs, base.outputs, transposed=base.transposed, device="meta")
        self.bias = base.bias
        blocks = math.ceil(base.inputs * base.outputs / block)
        self.weight = nn.Parameter(torch.empty(blocks, block // 2, dtype=torch.uint8), requires_grad=False)

        buffers = {"levels": torch.empty(16), "scales": torch.empty(blocks)}
        if is_nested:
            buffers["scales"] = torch.empty(blocks, dtype=torch.uint8)
            buffers["scale_levels"] = torch.empty(256)
            buffers["group_scales"] = torch.empty(math.ceil(blocks / GROUP))
            buffers["mean_scale"] = torch.empty(())
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)  # they come of the base model, and are never saved

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_plain:
            return recomputed(partial(_forward_unpacked, self), x)
        total = x.new_zeros(len(x), self.outputs)
        return self.add_product(total if self.bias is None else total.add_(self.bias), x)

    def add_product(self, total: Tensor, x: Tensor) -> Tensor:
        packed = _packed_in(self, self.weight)
        shape = (self.outputs, self.inputs)
        if not torch.compiler.is_compiling():
            return _AddProduct.apply(total, x, packed, shape)

        # The compiler would notice that both passes unpack the same matrix, and keep it. This forbids that.
        matrix = recomputed(lambda: unpack(packed, shape, x.dtype))
        return torch.addmm(total, x, matrix.T)


def _forward_unpacked(layer: Linear, x: Tensor) -> Tensor:
    """Run an edited `Linear.forward`, on a copy of the layer whose weight is the unpacked matrix."""
    matrix = unpack(_packed_in(layer, layer.weight), (layer.outputs, layer.inputs), x.dtype)
    plain: Any = copy(layer)
    plain._parameters = layer._parameters | {"weight": matrix.T if layer.transposed else matrix}
    return Linear.forward(plain, x)


def _packed_in(layer: Linear, codes: Tensor) -> Packed:
    return Packed(codes, *(getattr(layer, name, None) for name in _BUFFERS))  # type: ignore[arg-type]


def layers_in(model: nn.Module) -> dict[str, Linear]:
    """Return the 4-bit layers, with or without LoRA, by the names of their weights."""
    linears = {name: module for name, module in model.named_modules() if isinstance(module, Linear)}
    return {f"{name}.weight": layer for name, layer in linears.items() if layer.weight.dtype == torch.uint8}


# The model


def convert(model: Decoder, blueprint: Blueprint, options: Options) -> None:
    """Give 4 bits to every matrix of the blocks that is not to be trained. It comes before LoRA, under `no_init`."""
    if torch.distributed.is_initialized() and torch.__version__ < "2.12":
        raise UserError("Before torch 2.12, FSDP cannot shard bytes. Upgrade it, or use 4 bits without torchrun.")
    if options.load_in_4bit and not options.lora_rank and options.max_steps != 0:
        advice = "Add --lora_rank 8 to train adapters beside them, or --load_in_4bit false to train them unpacked"
        raise UserError(f"Weights in 4 bits cannot be trained, since a step would round back. {advice}.")
    _refuse_experts(blueprint.config)
    files_are_packed = any(isinstance(stored, StoredPacked) for stored in blueprint.stored.values())

    for name, layer in list(model.blocks.named_modules(prefix="blocks")):
        if type(layer) is not Linear:
            continue
        is_unfrozen = any(f"{name}.".startswith(f"{module}.") for module in blueprint.unfrozen)
        if is_unfrozen or tensor_names.is_added(blueprint.config, f"{name}.weight"):
            continue

        # Whoever made a 4-bit checkpoint chose which matrices to spare.
        stored = blueprint.stored.get(f"{name}.weight")
        if isinstance(stored, StoredPacked):
            model.set_submodule(name, FourBitLinear(layer, stored.block, stored.mean_scale is not None))
        elif not files_are_packed:
            model.set_submodule(name, FourBitLinear(layer, _BLOCK, blueprint.four_bit.is_nested))


def load(model: Decoder, blueprint: Blueprint) -> set[str]:
    """Fill the 4-bit layers, and return the names of their tensors.

    Nested scales depend on all of a matrix. So each rank packs the whole of it, and keeps its own share of the codes.
    """
    filled = set()
    for name, layer in layers_in(model).items():
        packed = _read(blueprint, name, layer.weight.device)
        weights.assign(layer.weight, packed.codes)
        filled.add(name)
        for leaf, buffer in layer.named_buffers(recurse=False):
            buffer.copy_(getattr(packed, leaf))
            filled.add(name.removesuffix("weight") + leaf)
    return filled


def _read(blueprint: Blueprint, name: str, device: torch.device) -> Packed:
    stored = blueprint.stored[name]
    if isinstance(stored, StoredPacked):
        return stored.packed()
    matrix = stored.read().to(device)
    packed = pack(matrix.T if blueprint.config.transposed else matrix, blueprint.four_bit)
    if not packed.block_scales().isfinite().all():  # as codes, such a weight would pass for an ordinary one
        raise UserError(f"{stored.key} in {stored.path} has a weight that is not finite. Is the file damaged?")
    return packed


def rounded(blueprint: Blueprint, name: str, layer: Linear, codes: Tensor) -> Tensor:
    """Return the matrix that the layer computes with, as a plain model stores it, in fp32."""
    process.return_freed_memory()  # an export calls this for each matrix, and keeps the results of many
    if codes.is_meta:  # export.py loads no model
        packed = _read(blueprint, name, torch.device("cpu"))
    else:
        packed = Packed._make(part if part is None else part.cpu() for part in _packed_in(layer, codes))
    matrix = unpack(packed, (layer.outputs, layer.inputs), torch.float32)
    return matrix.T if layer.transposed else matrix


def lighter_model(blueprint: Blueprint, options: Options, device: torch.device) -> Decoder | None:
    """Return the model that the run would have with --load_in_4bit and LoRA, or None if it cannot have one."""
    if blueprint.four_bit or options.from_scratch:
        return None
    try:
        if not options.lora_rank:
            options = replace(options, lora_rank=8)
            blueprint = model_files.with_lora(blueprint, options, [])
        return model_utils.build(replace(blueprint, four_bit=scheme_of(options)), options, device)
    except UserError:
        return None
