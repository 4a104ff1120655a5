"""Make a model ready to train: precision, `no_init`, LoRA, FSDP, and then its weights, with new rows for new tokens."""

import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import masks
from model import Decoder, Linear, Table
from support import UserError, budget, first_line, hub, log, model_files, ranks, weights
from support.model_files import Blueprint
from support.options import Options
from support.tokenizer import Tokenizer


def choose_hardware(options: Options) -> tuple[torch.device, Options]:
    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available() and ranks.size() == 1}
    kind = options.device if options.device != "auto" else next((name for name in found if found[name]), "cpu")
    count = {"cuda": torch.cuda.device_count(), "mps": int(found["mps"]), "cpu": ranks.per_node()}[kind]
    if ranks.per_node() > count:
        advice = f"Use --nproc_per_node {count}, or --device cpu." if count else "Use --device cpu."
        raise UserError(f"There are {ranks.per_node()} ranks on this node, but {count} usable {kind} devices. {advice}")
    device = torch.device(kind, int(os.environ.get("LOCAL_RANK", 0)) if kind == "cuda" else None)  # type: ignore[arg-type]
    if kind == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cuda.matmul.allow_tf32 = options.tf32
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a graph for each new length, and sampling has many
        best = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    else:  # emulated bf16 is tens of times slower than fp32
        best = "bf16" if kind == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"
        if not torch.distributed.is_initialized():  # FSDP's buffers would fragment the heap, far past the estimate
            budget.keep_freed_memory()
    agreed = ranks.gather(best)
    shard_size = options.shard_size or ranks.per_node()
    if ranks.size() % shard_size:
        raise UserError(f"--shard_size is {shard_size}, which does not divide the {ranks.size()} ranks.")
    if options.attention == "flex" and kind != "cuda":
        raise UserError("--attention flex needs CUDA: elsewhere it has no backward pass. Use --attention portable.")
    return device, replace(
        options,
        device=kind,
        precision=max(agreed) if options.precision == "auto" else options.precision,  # bf16 < fp16 < fp32
        attention=("flex" if kind == "cuda" else "portable") if options.attention == "auto" else options.attention,
        compile=kind == "cuda" if options.compile is None else options.compile,
        shard_size=shard_size,
    )


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """One whole graph for all lengths: the first dimension of each input is marked as varying."""
    from torch._inductor import config

    config.triton.mix_order_reduction = False  # it compiles the norms again whenever a length crosses a threshold
    # A checkpointed block must be recomputed by the graph that ran it.
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
    graph = torch.compile(function, fullgraph=True)

    def call(*inputs: Any) -> Any:
        for tensor in filter(torch.is_tensor, tree_leaves(inputs)):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return graph(*inputs)

    return call


def with_working_kernels(options: Options, model: Decoder, device: torch.device) -> Options:
    """Try the compiler, which needs a C compiler and on a GPU a recent one, and flex. Do without what fails."""

    def fails(what: str, trial: Callable[[], Any], instead: str) -> bool:
        fault = ""
        try:
            with autocast(model.dtype, device):
                trial()
        except Exception as error:  # compilers and drivers fail in many ways
            fault = first_line(error)
        if fault := max(ranks.gather(fault)):
            log.warn(f"{what} fails here ({fault}), so {instead}.")
        return bool(fault)

    ones = torch.ones(8, device=device)
    if options.compile and fails("torch.compile", lambda: compiled(lambda x: x * 2 + 1)(ones), "nothing is compiled"):
        return replace(options, compile=False, attention="portable")
    flex = partial(masks.check_flex, model.config, model.dtype, device)
    if options.attention == "flex" and fails("Flex attention", flex, "the portable back end is used"):
        return replace(options, attention="portable")
    return options


def autocast(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """A cache of cast weights would hold a second copy of the model."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


@contextmanager
def no_init() -> Iterator[None]:
    """Modules made in here have shapes but no memory, so a model of any size is built at once."""
    with torch.device("meta"):
        yield


class LoraLinear(Linear):
    def __init__(self, base: Linear, rank: int, scale: float, dropout: float) -> None:
        super().__init__(base.inputs, base.outputs, base.bias is not None, base.transposed)
        self.requires_grad_(False)
        self.scale, self.dropout = scale, nn.Dropout(dropout)
        self.lora_A = nn.Parameter(torch.empty(rank, base.inputs))
        self.lora_B = nn.Parameter(torch.empty(base.outputs, rank))

    def forward(self, x: Tensor) -> Tensor:
        update = F.linear(F.linear(self.dropout(x), self.lora_A) * self.scale, self.lora_B, self.bias)
        return torch.addmm(update, x, self.weight if self.transposed else self.weight.T)  # last, so never recomputed


class TokenRows(Table):
    """A frozen table with a few rows replaced by trainable ones, so that the others get no decay and no Adam state."""

    def __init__(self, base: Table, ids: list[int], device: torch.device) -> None:
        super().__init__(base.config, len(base.weight), base.bias is not None)
        self.requires_grad_(False)
        self.rows = nn.Parameter(torch.empty(len(ids), base.config.width))
        self.ids = torch.tensor(ids, device=device)
        self.slots = torch.full((len(base.weight),), -1, device=device)
        self.slots[self.ids] = torch.arange(len(ids), device=device)

    def lookup(self, ids: Tensor) -> Tensor:
        slots = self.slots[ids]
        return torch.where(slots[:, None] < 0, super().lookup(ids), F.embedding(slots.clamp(min=0), self.rows))

    def project(self, hidden: Tensor, weight: Tensor | None = None) -> Tensor:
        own = F.linear(hidden, self.rows, None if self.bias is None else self.bias[self.ids])
        return super().project(hidden, weight).index_copy(1, self.ids, own)


def build(blueprint: Blueprint, options: Options, device: torch.device) -> Decoder:
    """The model on the meta device. Trainable weights are fp32, and frozen ones are in the compute type."""
    with no_init():
        model: Any = Decoder(blueprint.config, weights.DTYPES[options.precision], options.dropout)
        model.requires_grad_(not options.lora_rank)
        for name in blueprint.adapted:
            base = model.get_submodule(name)
            model.set_submodule(name, LoraLinear(base, options.lora_rank, blueprint.scale, options.lora_dropout))
        for name, ids in blueprint.rows.items():
            model.set_submodule(name, TokenRows(model.get_submodule(name), ids, device))
    for name in blueprint.unfrozen:
        model.get_submodule(name).requires_grad_()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else model.dtype)
    if blueprint.stored:
        model_files.check_weights(blueprint, dict(model.named_parameters()))
    return model


def summary(model: Decoder, blueprint: Blueprint, options: Options) -> Iterator[str]:
    trained, frozen = budget.sizes(model.parameters())
    yield f"Model: {options.model}, {trained + frozen:,} parameters, {trained:,} of them trained"
    yield from (f"  {note}" for note in model_files.notes(blueprint, options))
    size = f"{options.batch_size} examples" if options.batch_size else f"up to {options.batch_tokens:,} tokens"
    rate = f"learning rate {options.learning_rate:g} ({options.lr_scheduler_type})"
    yield f"Recipe: {options.objective}, {size} a step, {rate}"
    layout = f"{ranks.size()} x {options.device}" + f", FSDP in groups of {options.shard_size}" * (ranks.size() > 1)
    kernels = f"{options.attention} attention" + ", compiled" * bool(options.compile)
    yield f"Hardware: {layout}, {options.precision}, {kernels}"


def distribute(model: Any, options: Options, device: torch.device) -> None:
    """Compile, checkpoint and shard from outside, and give each rank the memory for its own slices."""
    for block in model.blocks:
        if options.compile:  # all blocks share the two graphs
            block.before_attention = compiled(block.before_attention)
            block.after_attention = compiled(block.after_attention)
        if options.gradient_checkpointing:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    if options.compile or options.attention == "flex":
        torch._dynamo.config.recompile_limit = 64  # training and evaluation, a fixed and a variable length, windows
    if torch.distributed.is_initialized():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        shards = options.shard_size or 1
        mesh = init_device_mesh(device.type, (ranks.size() // shards, shards), mesh_dim_names=("replicate", "shard"))
        mesh = mesh["shard"] if shards == ranks.size() else mesh
        policy = MixedPrecisionPolicy(model.dtype, torch.float32, cast_forward_inputs=False)  # RoPE's angles stay fp32
        for block in model.blocks:
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=block is not model.blocks[-1])
        fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
        for block, following in zip(model.blocks, model.blocks[1:]) if device.type == "cuda" else ():
            block.set_modules_to_forward_prefetch([following])
    model.to_empty(device=device)


@contextmanager
def evaluating(model: Any, device: torch.device, many_passes: bool = False) -> Iterator[None]:
    """Not inference_mode, which would break FSDP's next training pass. `many_passes` gathers once, if there is room."""
    sharded = [module for module in (model, *model.blocks) if hasattr(module, "reshard")]
    size = model.dtype.itemsize * sum(budget.sizes(model.parameters()))
    kept = sharded[1:-1] if many_passes and all(ranks.gather(2 * size < budget.free_bytes(device))) else []
    for block in kept:
        block.set_reshard_after_forward(False)
    model.eval()
    with torch.no_grad(), autocast(model.dtype, device):
        yield
    model.train()
    for block in kept:
        block.set_reshard_after_forward(True)
    for module in sharded:  # with no backward pass, FSDP would leave rounded copies in place
        module.reshard()


def load(model: Decoder, blueprint: Blueprint, seed: int, resumed: Path | None = None) -> None:
    """Each rank reads only its own rows of each parameter."""
    saved = model_files.stored_in(resumed, blueprint.config) if resumed else {}
    for name, parameter in model.named_parameters():
        start = partial(initial_rows, blueprint, name, parameter.shape, seed)
        weights.fill(parameter, saved[name].read if name in saved else start)


def load_frozen(origin: hub.Origin, tok: Tokenizer, options: Options, device: torch.device) -> Decoder:
    """A whole model or adapter in the compute type, to sample from or to learn from."""
    plain = hub.options_for(Options(precision=options.precision), origin)
    blueprint = model_files.make_blueprint(origin, tok, replace(plain, max_seq_length=options.max_seq_length), [])
    model = build(blueprint, plain, device).requires_grad_(False)
    load(model.to(model.dtype).to_empty(device=device), blueprint, options.seed)
    return model.eval()


def initial_rows(blueprint: Blueprint, name: str, shape: Iterable[int], seed: int, start: int, stop: int) -> Tensor:
    """Some rows of a parameter as training starts. New weights are drawn whole, so the rank count changes nothing."""
    (module, leaf), config, stored = name.rsplit(".", 1), blueprint.config, blueprint.stored.get(name)
    generator = seeded(f"{seed} {name}")
    if leaf == "rows":
        table, known = f"{module}.weight", model_files.adapter_rows(blueprint, module)
        rows = token_rows(blueprint, table, blueprint.rows[module], seed)
        if stored:
            rows[[blueprint.rows[module].index(i) for i in known]] = stored.read().float()
        return rows[start:stop]
    if stored and module in ("embed", "head"):
        new = [i for i in model_files.new_ids(blueprint, name) if start <= i < stop]
        if not new:
            return stored.read(start, stop)
        rows, old = torch.empty(stop - start, *stored.shape[1:]), stored.read(start, stop)
        rows[: len(old)] = old
        rows[[i - start for i in new]] = token_rows(blueprint, name, new, seed)
        return rows
    if stored:
        return stored.read(start, stop)
    drawn = torch.zeros(*shape)
    if leaf == "lora_A":  # as peft draws it
        drawn.uniform_(-(drawn.shape[1] ** -0.5), drawn.shape[1] ** -0.5, generator=generator)
    elif leaf == "weight" and module.endswith("norm"):
        drawn += config.norm != "gemma"
    elif leaf == "weight":  # as in GPT-2, what adds to the residual stream shrinks with depth
        depth = 2 * len(config.layers) if module.endswith((".out", ".down")) else 1
        drawn.normal_(0, config.init_std / depth**0.5, generator=generator)
    return drawn[start:stop]


def seeded(key: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(key.encode()))


def token_rows(blueprint: Blueprint, name: str, ids: list[int], seed: int) -> Tensor:
    """Rows of an embedding or head. A new one starts near the mean row, so that it is no likelier than other tokens."""
    stored, new = blueprint.stored[name], set(model_files.new_ids(blueprint, name))
    sums = torch.zeros(2, *stored.shape[1:])
    for start in range(0, stored.shape[0], model_files.ROWS) if new.intersection(ids) else ():
        part = stored.read(start, start + model_files.ROWS).float()
        sums += torch.stack([part.sum(0), part.square().sum(0)])
    mean, square = sums / stored.shape[0]
    spread = 0.1 * (square - mean**2).clamp(min=0).sqrt()  # enough to tell new tokens apart

    def row(i: int) -> Tensor:
        noise = torch.randn(mean.shape, generator=seeded(f"{seed} {name} {i}"))
        return mean + spread * noise if i in new else stored.read(i, i + 1)[0].float()

    return torch.stack([row(i) for i in ids])


def save(model: Decoder, blueprint: Blueprint, options: Options, folder: Path) -> None:
    """What a checkpoint holds of the model: exact, and loadable as it is."""
    if options.lora_rank:
        model_files.write_adapter(folder, blueprint, dict(model.named_parameters()), options)
    else:
        model_files.write_model(folder, blueprint, dict(model.named_parameters()), torch.float32)


def export(model: Decoder, blueprint: Blueprint, options: Options, folder: Path) -> None:
    parameters: dict[str, Tensor] = dict(model.named_parameters())
    dtype, probe = model_files.export_dtype(blueprint, options), [*blueprint.adapted, "blocks.0.down"][0] + ".weight"

    def start(name: str) -> Tensor:
        return initial_rows(blueprint, name, parameters[name].shape, options.seed, 0, len(parameters[name])).float()

    if not options.lora_rank:
        warn_of_rounding(start(probe), weights.whole(parameters[probe]).cpu(), dtype)
        return model_files.write_model(folder, blueprint, parameters, dtype)
    ranks.on_first((folder / "adapter").mkdir)
    save(model, blueprint, options, folder / "adapter")
    trained = {name: weights.whole(tensor).cpu() for name, tensor in parameters.items() if tensor.requires_grad}

    def merged(name: str) -> Tensor:
        """From the source's own weights, not from their copy in the compute type: summed in fp32, rounded once."""
        (module, leaf), weight = name.rsplit(".", 1), trained[name] if name in trained else start(name)
        if leaf == "weight" and module in blueprint.adapted:
            update = blueprint.scale * trained[f"{module}.lora_B"] @ trained[f"{module}.lora_A"]
            return weight + (update.T if blueprint.config.transposed else update)
        if leaf == "weight" and module in blueprint.rows:
            return weight.index_copy(0, torch.tensor(blueprint.rows[module]), trained[f"{module}.rows"])
        return weight

    if options.merge:
        warn_of_rounding(start(probe), merged(probe), dtype)
        model_files.write_model(folder, blueprint, parameters, dtype, merged)


def warn_of_rounding(before: Tensor, after: Tensor, dtype: torch.dtype) -> None:
    """A short or gentle run may move weights by less than a half-precision type can show."""
    if (lost := (after.to(dtype) - after).norm() / (after - before).norm()) > 0.5:
        advice = "--save_dtype fp32 keeps it whole, as checkpoints and adapters do"
        log.warn(f"Rounding to {dtype} moves a matrix {lost:.0%} as far as training did. {advice}.")
