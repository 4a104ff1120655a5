"""What a run needs, by formula: memory, disk and FLOPs. Sizes are never found by trial, which would hang ranks."""

import math
import os
import resource
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from support import UserError, hardware, has_extra, hub, log, ranks
from support.models import weights
from support.models.families import Config
from support.models.tensor_names import STACKS
from support.options import Options
from support.runs import manifest

MIB = 2**20
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}  # dense bf16

_FP32 = 4  # bytes
_TRAINED = 4 * _FP32  # a trained parameter has its value, its gradient and Adam's two moments
_CHECKPOINTED = 3 * _FP32  # a checkpoint leaves out the gradient
_UNFUSED_LOGIT = 4 * _FP32  # it comes with its fp32 copy, log-softmax and gradient. Fused, only with its gradient
_FEWEST_TARGETS = 128
_USABLE = 0.92  # the share of free memory that a run plans on; the rest is for what the formula misses


class Sizes(NamedTuple):
    trained: int
    frozen: int


def sizes(parameters: Iterable[Tensor]) -> Sizes:
    trained = frozen = 0
    for parameter in parameters:
        if parameter.requires_grad:
            trained += parameter.numel()
        else:
            frozen += _weights_in(parameter)
    return Sizes(trained, frozen)


def _is_packed(parameter: Tensor) -> bool:
    """Say whether it is a matrix in 4 bits."""
    return parameter.dtype == torch.uint8


def _weights_in(parameter: Tensor) -> int:
    return 2 * parameter.numel() if _is_packed(parameter) else parameter.numel()


def computing_bytes(parameters: Iterable[Tensor], dtype: torch.dtype) -> int:
    """Count the parameters' bytes, unsharded and in the type that a forward pass uses."""
    return sum(one.numel() if _is_packed(one) else one.numel() * dtype.itemsize for one in parameters)


def gathered_bytes(parameters: Iterable[Tensor], dtype: torch.dtype, shards: int) -> int:
    """Count the bytes of FSDP's gathered copies. A frozen parameter that is not sharded needs none."""
    return computing_bytes((one for one in parameters if one.requires_grad or shards > 1), dtype)


# Memory


def chunk_size(head: Any, dtype: torch.dtype, device: torch.device) -> int:
    """Return how many targets' logits are held at once. Each chunk reads the whole head, so few would be slow."""
    each = 2 * dtype.itemsize if hardware.fuses(device) else _UNFUSED_LOGIT
    return max(_room_for_logits(head, device) // (each * head.config.vocab), _FEWEST_TARGETS)


def _room_for_logits(head: Any, device: torch.device) -> int:
    """A chunk also passes over a trained head's gradient, so on a GPU it takes more targets to repay that."""
    return 2**30 if device.type == "cuda" and head.weight.requires_grad else 2**28


class Needed(NamedTuple):
    peak: float
    state: float  # the weights, their gradients and the optimizer


def bytes_needed(
    model: Any,
    options: Options,
    device: torch.device,
    tokens: int,
    sharded: bool,
    keys_per_token: float = 1.0,  # above 1 where branches copy the keys of a shared prefix
) -> Needed:
    """Estimate one rank's memory for a micro-batch of `tokens`."""
    config = model.config
    byte = model.dtype.itemsize
    shards = options.shard_size or 1
    trained, frozen = sizes(model.parameters())
    frozen_bytes = computing_bytes(model.parameters(), model.dtype) - byte * trained
    state = (_TRAINED * trained + frozen_bytes) / shards
    for stack in model.parameters():
        if stack.ndim == 3 and weights.cut_along(stack.shape, shards) == 0:  # some ranks may have an expert more
            more = -len(stack) % shards / shards * stack.numel() / len(stack)
            state += more * (_TRAINED if stack.requires_grad else byte)

    # Every rank has all the scales of 4-bit matrices. One is unpacked at a time.
    packed = [_weights_in(parameter) for parameter in model.parameters() if _is_packed(parameter)]
    unpacked = byte * max(packed, default=0)
    if packed:
        state += sum(buffer.nbytes for buffer in model.buffers())

    # The weights in the compute type. FSDP keeps the root's, and gathers a block while the next arrives.
    block = max((sizes(block.parameters()) for block in model.blocks), key=sum)
    in_root = [parameter for name, parameter in model.named_parameters() if not name.startswith("blocks.")]
    root = sizes(in_root)
    copies = 0
    if sharded:
        of_a_block = max(gathered_bytes(one.parameters(), model.dtype, shards) for one in model.blocks)
        copies = gathered_bytes(in_root, model.dtype, shards) + 3 * of_a_block
    elif byte < _FP32:  # autocast's are kept for the backward pass
        copies = byte * (root.trained + block.trained if options.gradient_checkpointing else trained)
    reduced = _FP32 + byte if sharded else 0  # bytes of a gradient, while FSDP copies it to fp32

    configs = [config.at(layer) for layer in config.layers]
    kept = [_kept_by_a_layer(own, keys_per_token) for own in configs]
    activations = tokens * byte * (len(kept) * config.width if options.gradient_checkpointing else sum(kept))

    # The peak comes in the loss, in the backward pass of the last block, or as the root's gradients are reduced.
    head = model.head or model.embed
    head_gradient = _FP32 * sizes(head.parameters()).trained
    logits = min(tokens * config.vocab * _UNFUSED_LOGIT, _room_for_logits(head, device))
    padded_head = byte * head.weight.numel() if device.type == "cuda" and config.vocab % 8 else 0
    in_the_loss = logits + padded_head

    # The layer in hand has temporaries and gradients. A GPU's shares are those that bench/count.py traces.
    layers_in_hand = 3.0
    if device.type == "cuda":
        layers_in_hand = 0.9 if options.compile else 0.4
        if options.gradient_checkpointing:
            layers_in_hand += 1
    in_hand = max(layers_in_hand * numbers + _more_in_hand(own, keys_per_token) for numbers, own in zip(kept, configs))
    in_a_block = tokens * byte * in_hand + unpacked
    at_the_root = reduced * (root.trained + block.trained) + (byte * sum(root) if sharded else 0)
    if device.type == "cuda":
        in_the_loss += 3 * tokens * byte * config.width  # the states, and their gradient in chunks and joined
        working = max(activations + in_the_loss, activations + in_a_block + reduced * block.trained, at_the_root)
    else:  # a CPU's heap seldom finds a use for what an earlier phase has freed
        working = activations + in_the_loss + in_a_block + at_the_root
    in_a_step = state + copies + head_gradient + working

    # At a save there are no gradients or activations, but a file's worth of whole tensors, and some to spare.
    file = min(weights.FILE_BYTES, _FP32 * trained + byte * frozen)
    if packed and not getattr(options, "merge", True):  # only the adapter is ever saved
        file = _FP32 * trained
    if device.type == "cuda":  # the file is on the host, and its tensors are gathered one at a time
        file = max(one.nbytes for one in model.parameters())
    at_a_save = state - _FP32 * trained / shards + 1.25 * file
    return Needed(max(in_a_step, at_a_save), state)


def _kept_by_a_layer(config: Config, keys_per_token: float) -> float:
    """Count the activations saved for each token: the inputs and outputs of the matmuls and the norms."""
    queries = config.head_size * config.heads
    keys = config.head_size * config.kv_heads
    kept = 2 * config.width + (config.delta.kept() if config.delta else 3 * (queries + keys))
    for name in config.names:
        if name.endswith("_norm") and name not in ("q_norm", "k_norm", "delta_norm"):
            kept += config.width
    if "q_norm" in config.names:
        kept += queries + keys

    if "down" in config.names:
        is_gated = "gate" in config.names or "gate_up" in config.names
        kept += 2 * config.mlp_width if is_gated else config.mlp_width
    if config.experts:
        kept += config.experts.kept()
    copies = keys_per_token - 1
    return kept + copies * 2 * keys  # of keys and of values


def _more_in_hand(config: Config, keys_per_token: float) -> float:
    """Count each token's temporaries in a delta net or in experts. The two never run at once."""
    # A branch repeats part of a chunk of the delta net, but never more than its prefix.
    of_delta = config.delta.in_hand() * min(keys_per_token, 2) if config.delta else 0
    of_experts = config.experts.in_hand(config.width) if config.experts else 0
    return max(of_delta, of_experts)


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        # To the driver, what torch's allocator holds for later is in use.
        free, _ = torch.cuda.mem_get_info(device)
        held = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return free + held

    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError, IndexError):  # these files are Linux's
        free = 1024 * _number_after("MemAvailable:", "/proc/meminfo")
        # A container or a job may have a limit of its own. Its page cache can be reclaimed, so it does not count.
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - _number_after("anon ", "/sys/fs/cgroup/memory.stat"))
    return free / ranks.per_node()


def _number_after(label: str, path: str) -> int:
    rest = Path(path).read_text().split(label)[1]
    return int(rest.split()[0])


def peak_mib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / MIB
    with suppress(OSError, IndexError):  # on Linux, getrusage would count the parent's peak too
        return _number_after("VmHWM:", "/proc/self/status") / 1024
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / MIB


class Demand(NamedTuple):
    """What a run's memory depends on, beside the model and the options."""

    longest: int  # example, in tokens
    keys_per_token: float = 1.0
    examples: int = 1  # in a step, unless --batch_tokens sizes it
    keeps_starting_weights: bool = False
    for_the_sampler: float = 0  # bytes that it would like to keep between its rounds
    useful_row: int = 0  # trees of episodes gain from micro-batches of up to this length


class Fit(NamedTuple):
    options: Options
    keeps_gathered: bool  # the blocks' weights, throughout a step, as ZeRO-2 does
    spare: float  # bytes that training leaves free on each rank


def fit(
    model: Any,
    options: Options,
    device: torch.device,
    demand: Demand,
    blueprint: Any = None,  # the model's, to find out whether --load_in_4bit is a way out
) -> Fit:
    """Choose --shard_size, the micro-batch size and activation checkpointing: the fastest that fit."""
    free = min(ranks.gather(free_bytes(device)))
    usable = _USABLE * free
    # So many ranks gather weights faster than they compute. The cards of known speed have NVLink.
    linked = min(ranks.gather(ranks.per_node() if peak_flops(device) else 1))
    needs = [(choice, _needed_for(demand, model, choice, device)) for choice in _choices(options, device, demand)]
    fitting = [(choice, needed) for choice, needed in needs if needed.peak <= usable]

    def layout(choice: Options, needed: Needed) -> Fit:
        spare = _USABLE * free - needed.peak
        gathered = gathered_bytes(model.blocks.parameters(), model.dtype, choice.shard_size or 1)
        if device.type == "cuda" and torch.distributed.is_initialized() and gathered + demand.for_the_sampler <= spare:
            return Fit(choice, True, spare - gathered)
        return Fit(choice, False, spare)

    if fitting:
        choice, needed = min(fitting, key=lambda pair: _slowness(layout(*pair), demand, device, linked))
    else:
        # With no faster choice to give up, a GPU needs no margin: the longest example is tried before the first step.
        choice, needed = min(needs, key=lambda pair: pair[1].peak)
        usable = free if device.type == "cuda" else usable
    if needed.peak > usable:
        advice = "Use more ranks, a larger --shard_size, LoRA, or a lower --max_seq_length or --micro_batch_tokens."
        may_quantize = blueprint and has_extra("extras.weights.four_bit")
        lighter = hub.four_bit().lighter_model(blueprint, options, device) if may_quantize else None
        less = min(_needed_for(demand, lighter, one, device).peak for one, _ in needs) if lighter else math.inf
        if less <= usable:
            flags = "--load_in_4bit" if options.lora_rank else "--lora_rank 8 --load_in_4bit"
            advice += f" With {flags} it would fit, in about {less / MIB:,.0f} MiB."
        amounts = f"about {needed.peak / MIB:,.0f} MiB on each rank, and {usable / MIB:,.0f} MiB are usable"
        raise UserError(f"This run does not fit in memory: it needs {amounts}. {advice}")

    # On a CPU, the peak that is logged includes Python and torch themselves.
    fitted = layout(choice, needed)
    held = 0 if device.type == "cuda" else peak_mib(device)
    peak = _USABLE * free - fitted.spare
    log.say(
        f"Memory: about {held + peak / MIB:,.0f} MiB on each rank ({needed.state / MIB:,.0f} for weights"
        f" and optimizer), of {held + usable / MIB:,.0f} usable; micro-batches of up to {choice.micro_batch_tokens:,}"
        f" tokens; activation checkpointing {'on' if choice.gradient_checkpointing else 'off'}"
    )
    if ranks.size() > 1:
        log.say(f"Sharding: --shard_size {choice.shard_size}, so {_sharding_in_words(fitted)}")
    return fitted


def _slowness(fitted: Fit, demand: Demand, device: torch.device, linked: int) -> tuple[int, ...]:
    """List a choice's costs, the dearest first. Recomputing costs a third more, and sharding over NVLink little."""
    options = fitted.options
    shards = options.shard_size or 1
    limit = options.micro_batch_tokens or 1
    has_short_rows = limit < _longest_row(device) // 8
    shards_over_slow_links = shards if shards > linked else 0
    recomputes = bool(options.gradient_checkpointing)
    gathers_again = shards > 1 and not fitted.keeps_gathered
    crowds_the_sampler = fitted.spare < demand.for_the_sampler
    return has_short_rows, shards_over_slow_links, recomputes, gathers_again, shards, crowds_the_sampler, -limit


def _sharding_in_words(fitted: Fit) -> str:
    if fitted.options.shard_size == 1:
        return "the model is replicated: each rank has a whole copy"
    how_often = "once a step" if fitted.keeps_gathered else "twice a micro-batch"
    return f"{fitted.options.shard_size} ranks share each copy of the model, and gather it {how_often}"


def _needed_for(demand: Demand, model: Any, choice: Options, device: torch.device) -> Needed:
    # A micro-batch is no longer than a rank's share of a step, and no shorter than an example.
    step = choice.batch_tokens or demand.longest * demand.examples
    share = step // ranks.size() + demand.longest
    tokens = max(min(choice.micro_batch_tokens or share, share, step), demand.longest)
    keys_per_token = demand.keys_per_token
    if device.type == "cuda" and choice.attention == "portable":  # it repeats the keys for each query head
        keys_per_token *= model.config.heads / model.config.kv_heads
    peak, state = bytes_needed(model, choice, device, tokens, torch.distributed.is_initialized(), keys_per_token)
    if demand.keeps_starting_weights:
        peak += _FP32 * sizes(model.parameters()).trained / (choice.shard_size or 1)
    return Needed(peak, state)


def _choices(options: Options, device: torch.device, demand: Demand) -> list[Options]:
    """List every way to fill in the memory options that the user has left open."""
    node = ranks.per_node()
    shard_sizes = [node]  # a CPU's ranks share one memory, so more copies would only fill it
    if device.type == "cuda":
        divisors = [size for size in range(1, ranks.size() + 1) if ranks.size() % size == 0]
        shard_sizes = [size for size in divisors if node % size == 0 or size % node == 0]
    limits = [max(_longest_row(device), demand.useful_row) // 2**halvings for halvings in range(7)]

    free_to_choose: dict[str, list[Any]] = {
        "shard_size": shard_sizes,
        "gradient_checkpointing": [False, True],
        "micro_batch_tokens": limits,
    }
    choices = [options]
    for name, values in free_to_choose.items():
        if getattr(options, name) is None:
            choices = [replace(choice, **{name: value}) for choice in choices for value in values]
    return choices


def _longest_row(device: torch.device) -> int:
    """Return the length beyond which a micro-batch is no faster."""
    return 16384 if device.type == "cuda" else 2048


# Disk


def check_disk(model: Any, options: Options, saves: int, export_bytes: int, carried_bytes: int = 0) -> None:
    """`saves` is how many checkpoints are planned, and `export_bytes` the size of one exported number.

    Each whole model also holds `carried_bytes` of tensors that are not the language model's.
    """
    folder = Path(options.output_dir)
    trained, frozen = sizes(model.parameters())
    one = _CHECKPOINTED * trained + (0 if options.lora_rank else carried_bytes)
    kept = min(saves, options.save_total_limit or saves)

    # One checkpoint more than the limit exists while the newest is written. The last is written after the export.
    extra = one if saves > kept else 0
    if options.merge or not options.lora_rank:
        extra += export_bytes * (trained + frozen) + carried_bytes
    needed = one * (kept + len(options.keep_checkpoints)) + extra
    if options.load_best_model_at_end:
        copies = 2 + kept  # the best, the next as it is written, and at worst each checkpoint's own
        needed += _FP32 * trained * copies

    def room() -> int:
        # The run reuses its checkpoints' room. A run that it overwrites stays until it has finished.
        names = set() if options.overwrite_output_dir else manifest.listed(folder)
        paths = [folder / name for name in names if name.startswith(("checkpoint-", "best-"))]
        ours = {path.stat().st_ino: path.stat().st_size for path in paths if path.is_file()}  # links count once
        return shutil.disk_usage(folder).free + sum(ours.values())

    free = ranks.on_first(room)
    each = f"{one / MIB:,.0f} a checkpoint"
    log.say(f"Disk: about {needed / MIB:,.0f} MiB in {folder} ({each}), of {free / MIB:,.0f} free")
    if needed > free:
        advice = "Free some, choose another disk, lower --save_total_limit, or give --save_strategy no."
        raise UserError(f"{folder} has too little room. {advice}")


# FLOPs


def flops(model: Any, tokens: int, targets: int, keys_seen: int) -> float:
    """Count the matmuls' FLOPs in one forward and backward pass. Recomputation does not count."""
    head = (model.head or model.embed).parameters()
    total = targets * sum(_flops_of_a_token(parameter) for parameter in head if parameter.ndim == 2)
    for block in model.blocks:
        config = block.config
        if config.delta:
            total += tokens * config.delta.flops()
        else:  # two matmuls forward and four backward, of two FLOPs for each number of each key seen
            total += 12 * config.heads * config.head_size * keys_seen

        for name, parameter in block.named_parameters():
            # After it has mixed the tokens, the last block runs only at the targets.
            is_early = name.partition(".")[0] in ("qkv", "q", "k", "v") or name.startswith("delta_")
            count = tokens if is_early or block is not model.blocks[-1] else targets
            total += count * _flops_in_a_block(name, parameter, config)
    return total


def _flops_in_a_block(name: str, parameter: Tensor, config: Config) -> int:
    if parameter.ndim < 2 or name.endswith(".bias"):
        return 0
    if config.experts and name.startswith(STACKS):  # a token goes through only some of them
        return _flops_of_a_token(parameter) // config.experts.count * config.experts.per_token
    return _flops_of_a_token(parameter)


def _flops_of_a_token(matrix: Tensor) -> int:
    """A weight costs 2 forward, 2 for its input's gradient, and 2 for its own if it is trained."""
    return _weights_in(matrix) * (6 if matrix.requires_grad else 4)


def peak_flops(device: torch.device) -> float:
    """Return the peak rate of all ranks together, or 0 where it is not known."""
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device).replace("-", " ")
        for model, teraflops in PEAK_TFLOPS.items():
            if f" {model} " in f" {name} ":
                return 1e12 * teraflops * ranks.size()
    return 0.0
