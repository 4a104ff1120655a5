"""Make a model ready to train: `no_init`, LoRA, precision, FSDP, and then its weights, with new rows for new tokens.

The order matters. `build` makes a model that has no memory, `distribute` shards it, and only then does `load` give
each rank its own slices. So no rank ever holds the whole model.
"""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from model import Decoder, Linear, Table
from support import UserError, budget, extra, hardware, hub, ranks
from support.models import model_files, tensor_names, weights
from support.models.model_files import Blueprint
from support.options import Options
from support.rows.tokenizer import Tokenizer

# Building


@contextmanager
def no_init() -> Iterator[None]:
    """Modules made in here have shapes but no memory, so a model of any size is built at once."""
    with torch.device("meta"):
        yield


class LoraLinear(Linear):
    """A frozen layer's output, plus x A^T B^T times a scale."""

    def __init__(self, base: Linear, rank: int, scale: float, dropout: float) -> None:
        super().__init__(base.inputs, base.outputs, transposed=base.transposed, device="meta")
        _take_over(self, base)
        self.base_kind = type(base)
        self.add_base_product = getattr(type(base), "add_product", _add_product)  # a layer in 4 bits has its own
        self.lora_scale = scale
        self.lora_dropout = nn.Dropout(dropout)
        self.lora_A = nn.Parameter(torch.empty(rank, base.inputs))
        self.lora_B = nn.Parameter(torch.empty(base.outputs, rank))

    def forward(self, x: Tensor) -> Tensor:
        narrow = F.linear(self.lora_dropout(x), self.lora_A) * self.lora_scale
        # The large matmul comes last, so that `recomputed` never repeats it.
        if self.is_plain:
            return self.add_base_product(self, F.linear(narrow, self.lora_B, self.bias), x)
        return F.linear(narrow, self.lora_B) + self.base_kind.forward(self, x)


def _plain_forward(self: Linear, x: Tensor) -> Tensor:
    """What faster matmuls stand for. They are used only while `Linear.forward` has this very code."""
    weight = self.weight.T if self.transposed else self.weight
    return F.linear(x, weight, self.bias)


def has_same_code(function: Any, original: Any) -> bool:
    def code_of(function: Any) -> tuple[Any, ...]:
        code = function.__code__
        return code.co_code, code.co_names, code.co_consts[1:]  # the first constant is the docstring

    return hasattr(function, "__code__") and code_of(function) == code_of(original)


def _add_product(layer: Linear, total: Tensor, x: Tensor) -> Tensor:
    """Add inside the matmul, which rounds only once. Added to a rounded bf16 output, a small update would vanish."""
    weight = layer.weight if layer.transposed else layer.weight.T
    return total.addmm_(x.to(total.dtype), weight.to(total.dtype))


class TokenRows(Table):
    """A frozen table with a few rows replaced by trainable ones, so that the others get no decay and no Adam state."""

    def __init__(self, base: Table, ids: list[int], device: torch.device) -> None:
        size, width = base.weight.shape
        super().__init__(base.config, size, device="meta")
        _take_over(self, base)
        self.rows = nn.Parameter(torch.empty(len(ids), width))
        self.ids = torch.tensor(ids, device=device)

        # For each token, which of `rows` is its own; -1 for none.
        self.slots = torch.full((size,), -1, device=device)
        self.slots[self.ids] = torch.arange(len(ids), device=device)

    def lookup(self, ids: Tensor) -> Tensor:
        slots = self.slots[ids]
        frozen = super().lookup(ids)
        trained = F.embedding(slots.clamp(min=0), self.rows)
        return torch.where(slots[:, None] < 0, frozen, trained)

    def project(self, hidden: Tensor, weight: Tensor | None = None) -> Tensor:
        bias = None if self.bias is None else self.bias[self.ids]
        trained = F.linear(hidden, self.rows, bias)
        frozen = super().project(hidden, weight)
        return frozen.index_copy_(1, self.ids, trained)


def _take_over(wrapper: nn.Module, base: nn.Module) -> None:
    """Hold a module's parts under the same names, whatever they are, and freeze its weight and bias."""
    for name, child in base.named_children():
        setattr(wrapper, name, child)
    for name, parameter in base.named_parameters(recurse=False):
        setattr(wrapper, name, parameter)
        if name in ("weight", "bias"):
            parameter.requires_grad = False
    for name, buffer in base.named_buffers(recurse=False):
        wrapper.register_buffer(name, buffer, persistent=name in base.state_dict())


def build(blueprint: Blueprint, options: Options, device: torch.device) -> Decoder:
    model = assemble(blueprint, options, device)
    inspect(model, blueprint)
    return model


def assemble(blueprint: Blueprint, options: Options, device: torch.device) -> Decoder:
    """Return the model on the meta device. Trainable weights are fp32, and frozen ones are in the compute type."""
    with no_init():
        model = Decoder(blueprint.config, weights.DTYPES[options.precision], options.dropout)
        if blueprint.four_bit:
            hub.four_bit().convert(model, blueprint, options)
        if options.lora_rank:
            _add_lora(model, blueprint, options, device)
    _cast(model)
    return model


def inspect(model: Decoder, blueprint: Blueprint) -> None:
    """Once nothing more will change the model, find its unedited linear layers, and check it against its files."""
    for layer in model.modules():
        if isinstance(layer, Linear):
            kind: Any = getattr(layer, "base_kind", type(layer))
            forward = Linear.forward if hasattr(kind, "add_product") else kind.forward
            layer.is_plain = has_same_code(forward, _plain_forward)

    tensors = model.state_dict()
    if blueprint.four_bit:  # the files have the plain shapes, however a layer holds its weight
        with no_init():
            tensors |= Decoder(blueprint.config).state_dict()
    if blueprint.stored:
        model_files.check_weights(blueprint, tensors)


def _add_lora(model: Any, blueprint: Blueprint, options: Options, device: torch.device) -> None:
    # A parameter that someone has added to model.py is there to be trained.
    for name, parameter in model.named_parameters():
        if not tensor_names.is_added(model.config, name):
            parameter.requires_grad = False

    for name in blueprint.adapted:
        base = model.get_submodule(name)
        adapt = getattr(type(base), "with_lora", LoraLinear)  # stacked experts have an adapter of their own
        model.set_submodule(name, adapt(base, options.lora_rank, blueprint.scale, options.lora_dropout))
    for name, ids in blueprint.rows.items():
        base = model.get_submodule(name)
        model.set_submodule(name, TokenRows(base, ids, device))
    for name in blueprint.unfrozen:
        model.get_submodule(name).requires_grad_()


def _cast(model: Decoder) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            is_saved = parameter.requires_grad or name == "head.bias"  # an adapter with new tokens holds that too
            dtype = torch.float32 if is_saved else model.dtype
            parameter.data = parameter.data.to(dtype)


def twin(module: Any) -> Any:
    """Copy the modules, with a script's changes and hooks, and share all else. Sharding one leaves the other alone."""
    other = copy(module)
    vars(other).update({name: copy(value) for name, value in vars(module).items() if isinstance(value, dict)})
    for name, child in module.named_children():
        setattr(other, name, twin(child))
    return other


# Sharding


def distribute(model: Any, options: Options, device: torch.device, keeps_gathered: bool = False) -> None:
    """Compile, checkpoint and shard from outside, and give each rank the memory for its own slices."""
    for block in model.blocks:
        if options.compile:  # all blocks of a kind share these graphs
            for name in ("before_attention", "after_attention", *getattr(block, "also_compiled", ())):
                setattr(block, name, hardware.compiled(getattr(block, name)))
        if options.gradient_checkpointing:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    if torch.distributed.is_initialized():
        _shard(model, options.shard_size or 1, device, keeps_gathered)
    model.to_empty(device=device)


def _shard(model: Any, shard_size: int, device: torch.device, keeps_gathered: bool) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import Shard

    for name, parameter in model.named_parameters():
        if parameter.ndim == 0:
            raise UserError(f"FSDP cannot shard {name}, which has no dimensions. Give it the shape (1,).")

    # Each `shard_size` ranks hold one copy of the model between them. So 1 is DDP, and all the ranks is ZeRO-3.
    copies = ranks.size() // shard_size
    mesh = init_device_mesh(device.type, (copies, shard_size), mesh_dim_names=("replicate", "shard"))
    if copies == 1:
        mesh = mesh["shard"]

    policy = MixedPrecisionPolicy(
        param_dtype=model.dtype,
        reduce_dtype=torch.float32,
        cast_forward_inputs=False,  # RoPE's angles must stay fp32
    )

    def placement(parameter: Tensor) -> Shard:
        return Shard(weights.cut_along(parameter.shape, shard_size))

    # FSDP would copy even a weight that is whole and frozen, for each pass.
    left_alone = {one for one in model.parameters() if shard_size == 1 and not one.requires_grad}
    shard = partial(fully_shard, mesh=mesh, mp_policy=policy, shard_placement_fn=placement, ignored_params=left_alone)

    # Backward starts with the head and the last block, so those stay gathered after forward.
    model.freed_blocks = [] if keeps_gathered else list(model.blocks)[:-1]
    for block in model.blocks:
        shard(block, reshard_after_forward=block in model.freed_blocks)
    shard(model, reshard_after_forward=False)

    if device.type == "cuda":
        for block, following in pairwise(model.blocks):
            block.set_modules_to_forward_prefetch([following])


@contextmanager
def evaluating(model: Any, device: torch.device, many_passes: bool = False) -> Iterator[None]:
    """Wrap passes that train nothing. With `many_passes`, a sharded model is gathered once, if there is room."""
    is_sharded = hasattr(model, "reshard")
    kept_whole = []
    if is_sharded:
        ranks.meet()
    if is_sharded and many_passes:
        size = budget.computing_bytes(model.parameters(), model.dtype)
        has_room = 2 * size < budget.free_bytes(device)
        if all(ranks.gather(has_room)):
            kept_whole = model.freed_blocks

    for block in kept_whole:
        block.set_reshard_after_forward(False)
    was_training = model.training
    model.eval()
    # inference_mode would break FSDP's next training pass.
    with torch.no_grad(), hardware.autocast(model.dtype, device):
        yield
    model.train(was_training)
    for block in kept_whole:
        block.set_reshard_after_forward(True)

    # With no backward pass, FSDP would leave its gathered, rounded copies in place of the parameters.
    if is_sharded:
        for module in (model, *model.blocks):
            module.reshard()


def layer_figures(model: Any) -> dict[str, Tensor]:
    """Return this rank's share of the layers' figures since the last call. Every rank must call it."""
    return extra("layers.experts", "A model with experts").load_figures(model) if model.config.sparse else {}


# Loading


def load(model: Decoder, blueprint: Blueprint, seed: int, resumed: Path | None = None) -> None:
    """Each rank reads only its own rows of each tensor: from the checkpoint, if there is one that has it."""
    saved = model_files.read_folder(resumed, blueprint.config)[0] if resumed else {}
    start = StartingWeights(blueprint, seed)
    filled = hub.four_bit().load(model, blueprint) if blueprint.four_bit else set()
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if name in filled:
            continue
        if name in saved:
            weights.fill(tensor, saved[name].read)
        else:
            weights.fill(tensor, partial(start.rows, name, tensor.shape))


def load_frozen(
    origin: hub.Origin,
    tok: Tokenizer,
    options: Options,
    device: torch.device,
    least_vocab: int = 0,
    modules: dict[str, nn.Module] | None = None,  # that a script added, and that its files have the weights of
    **base_as: Any,
) -> Decoder:
    """Load a whole model or adapter in the compute type, to sample from or to learn from.

    Its base is in 4 bits if its folder says so. `base_as` may overrule that, with `load_in_4bit` and its kin.
    """
    # Of the caller's options, only these suit any model. An adapter brings its own rank.
    plain = hub.options_for(Options(precision=options.precision, max_steps=0, **base_as), origin)
    blueprint = model_files.make_blueprint(origin, tok, plain, [], least_vocab, trains=False)

    model = assemble(blueprint, plain, device)
    for name, module in (modules or {}).items():
        model.set_submodule(name, module)
    inspect(model, blueprint)
    model.requires_grad_(False)
    _cast(model)
    model.to_empty(device=device)
    load(model, blueprint, options.seed)
    return model.eval()


class StartingWeights:
    """Each tensor as training starts. New ones are drawn whole and then cut, so the rank count changes nothing."""

    def __init__(self, blueprint: Blueprint, seed: int) -> None:
        self.blueprint = blueprint
        self.seed = seed

    def rows(self, name: str, shape: Iterable[int], start: int = 0, stop: int | None = None) -> Tensor:
        shape = tuple(shape)
        module, _, leaf = name.rpartition(".")
        stored = self.blueprint.stored.get(name)
        is_table = module in ("embed", "head") and leaf in ("weight", "bias")

        if stored and is_table:
            return self._table_rows(name, start, shape[0] if stop is None else stop)
        if leaf == "rows" and module in self.blueprint.rows:
            return self._trained_rows(module)[start:stop]
        if stored:
            return stored.read(start, stop)
        whole = self._new(name, shape)
        return whole[start:stop] if shape else whole

    def _table_rows(self, name: str, start: int, stop: int) -> Tensor:
        """Return rows of an embedding or a head, which may have new tokens, and may have grown for them."""
        stored = self.blueprint.stored[name]
        old = stored.read(start, stop)
        new = [token for token in self.blueprint.new_ids(name) if start <= token < stop]
        if not new:
            return old

        rows = torch.empty(stop - start, *stored.shape[1:])
        rows[: len(old)] = old
        rows[torch.tensor(new) - start] = token_rows(self.blueprint, name, new, self.seed)
        return rows

    def _trained_rows(self, table: str) -> Tensor:
        """Return a TokenRows' rows. They start as the table's own, unless the starting adapter has trained them."""
        ids = self.blueprint.rows[table]
        rows = token_rows(self.blueprint, f"{table}.weight", ids, self.seed)
        stored = self.blueprint.stored.get(f"{table}.rows")
        if stored:
            slots = [ids.index(token) for token in self.blueprint.adapter_rows(table)]
            rows[slots] = stored.read().float()
        return rows

    def _new(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Return a tensor that no file holds."""
        generator = seeded(f"{self.seed} {name}")
        if name in self.blueprint.given:
            return self.blueprint.given[name]
        if name.endswith(("lora_A", "lora_B")) and name not in self._constructed:  # as in peft, the update starts at 0
            values = torch.zeros(shape)
            if name.endswith("lora_A"):
                bound = shape[1] ** -0.5
                values.uniform_(-bound, bound, generator=generator)
            return values

        if name not in self._constructed:
            raise UserError(f"{name} is not in the model's files, and was made without values. Make it on the CPU.")
        if not self._constructed[name].is_meta:
            return self._constructed[name].detach()

        # One of the family's matrices, from scratch. As in GPT-2, what adds to the residual stream shrinks with depth.
        config = self.blueprint.config
        std = config.init_std
        if name.endswith((".out.weight", "down.weight")):
            std /= (2 * len(config.layers)) ** 0.5
        return torch.empty(shape).normal_(0, std, generator=generator)

    @cached_property
    def _constructed(self) -> dict[str, Tensor]:
        """Return the values that model.py's constructors give, which `no_init` threw away. All ranks get the same."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            twin = Decoder(self.blueprint.config, matrices_on="meta")
        return dict([*twin.named_parameters(), *twin.named_buffers()])


def seeded(key: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(key.encode()))


def token_rows(blueprint: Blueprint, name: str, ids: list[int], seed: int) -> Tensor:
    """Return rows of an embedding or head. A new one starts near the mean row, so it is no likelier than others."""
    stored = blueprint.stored[name]
    new = set(blueprint.new_ids(name)).intersection(ids)

    # A piece at a time, since the table may be large.
    total = torch.zeros(stored.shape[1:])
    squares = torch.zeros(stored.shape[1:])
    if new:
        for start in range(0, stored.shape[0], weights.ROWS):
            piece = stored.read(start, start + weights.ROWS).float()
            total += piece.sum(0)
            squares += piece.square().sum(0)
    mean = total / stored.shape[0]
    variance = squares / stored.shape[0] - mean**2
    spread = 0.1 * variance.clamp(min=0).sqrt()  # enough to tell new tokens apart

    rows = []
    for token in ids:
        if token in new:
            noise = torch.randn(mean.shape, generator=seeded(f"{seed} {name} {token}"))
            rows.append(mean + spread * noise)
        else:
            [row] = stored.read(token, token + 1)
            rows.append(row.float())
    return torch.stack(rows)
