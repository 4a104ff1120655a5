"""What a run needs, by formula: memory, disk and FLOPs. Sizes are never found by trial, which would hang ranks."""

import ctypes
import os
import resource
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from support import UserError, log, ranks, weights
from support.options import Options

MIB = 2**20
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}  # dense bf16


class Sizes(NamedTuple):
    trained: int
    frozen: int


def sizes(parameters: Any) -> Sizes:
    counts = [(parameter.numel(), parameter.requires_grad) for parameter in parameters]
    return Sizes(sum(n for n, trained in counts if trained), sum(n for n, trained in counts if not trained))


def chunk_size(vocab: int, device: torch.device) -> int:
    """Targets whose logits are held at once. Each chunk passes over the whole head, so very few would be slow."""
    return max((2**28 if device.type == "cuda" else 2**24) // vocab, 128)


def bytes_needed(model: Any, options: Options, device: torch.device, tokens: int, sharded: bool) -> tuple[float, float]:
    """Bytes on one rank for a micro-batch of `tokens`: at the peak, and for the weights and the optimizer alone."""
    config, byte, shards = model.config, model.dtype.itemsize, options.shard_size or 1
    (trained, frozen), block = sizes(model.parameters()), sizes(model.blocks[0].parameters())
    root = Sizes(trained - block.trained * len(model.blocks), frozen - block.frozen * len(model.blocks))
    head, chunk = model.head or model.embed, min(chunk_size(config.vocab, device), tokens)
    state = (16 * trained + byte * frozen) / shards  # weights, gradients and Adam's moments
    # A chunk of logits comes with its fp32 copy, log-softmax and gradient; the head's gradient with a running sum.
    working = chunk * config.vocab * (12 + byte) + sizes(head.parameters()).trained * (4 + byte)
    if sharded:  # the root stays gathered; a block is gathered while the next arrives; gradients are reduced in fp32
        working += byte * (2 * sum(root) + 3 * sum(block)) + (4 + byte) * (root.trained + block.trained)
    elif byte < 4:  # autocast's copies are kept for the backward pass
        working += byte * (root.trained + block.trained if options.gradient_checkpointing else trained)
    attention = config.head_size * (config.heads + config.kv_heads)
    gated = "gate" in config.names or "gate_up" in config.names
    norms = sum(name in config.names for name in ("attn_norm", "attn_post_norm", "mlp_norm", "mlp_post_norm"))
    normed = norms * config.width + attention * ("q_norm" in config.names)
    layer = byte * (2 * config.width + normed + 3 * attention + config.mlp_width * (1 + gated))
    kept = byte * config.width if options.gradient_checkpointing else layer
    # At a save there are no gradients or activations, but a file's worth of whole tensors.
    saving = state - 4 * trained / shards + min(weights.FILE_BYTES, 4 * trained + byte * frozen) * 1.25
    per_token = len(model.blocks) * kept + 3 * layer  # the layer in hand also has temporaries and gradients
    return max(state + working + tokens * per_token, saving), state


def keep_freed_memory() -> None:
    """Do for a CPU what torch's allocator does for a GPU. Else each step takes its activations' page faults anew."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(-1, -1)  # glibc's M_TRIM_THRESHOLD: never shrink the heap
        mallopt(-4, 0)  # M_MMAP_MAX: large blocks come from the heap too


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError, IndexError):
        free = 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
        group = Path("/sys/fs/cgroup")  # a container's or a job's limit; its page cache can be reclaimed
        used = int((group / "memory.stat").read_text().split("anon ")[1].split()[0])
        free = min(free, int((group / "memory.max").read_text()) - used)
    return free / ranks.per_node()


def peak_mib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / MIB
    with suppress(OSError, IndexError):  # getrusage would count the parent's peak too
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (MIB if sys.platform == "darwin" else 1024)


def fit(model: Any, options: Options, device: torch.device, longest: int) -> Options:
    """Choose the micro-batch size and activation checkpointing. `longest` is the longest example, in tokens."""
    step = options.batch_tokens or longest * (options.batch_size or 1)
    free, sharded = 0.92 * min(ranks.gather(free_bytes(device))), torch.distributed.is_initialized()
    largest = 16384 if device.type == "cuda" else 2048  # past these, a longer row is no faster
    limits = [options.micro_batch_tokens] if options.micro_batch_tokens else [largest >> i for i in range(7)]
    modes = [False, True] if options.gradient_checkpointing is None else [options.gradient_checkpointing]
    choices = [replace(options, gradient_checkpointing=on, micro_batch_tokens=n) for on in modes for n in limits]
    # Recomputing costs a third more, and rows much shorter than an eighth of the largest cost more than that.
    for choice in sorted(choices, key=lambda choice: (choice.micro_batch_tokens or 0) < largest // 8):
        tokens = max(min(choice.micro_batch_tokens or 0, step // ranks.size() + longest), longest)
        peak, state = bytes_needed(model, choice, device, tokens, sharded)
        if peak <= free:
            break
    else:
        advice = "Use more ranks, a larger --shard_size, LoRA, or a lower --max_seq_length or --micro_batch_tokens."
        sizes = f"about {peak / MIB:,.0f} MiB on each rank, and {free / MIB:,.0f} MiB are usable"
        raise UserError(f"This run does not fit in memory: it needs {sizes}. {advice}")
    held = 0 if device.type == "cuda" else peak_mib(device)
    log.say(
        f"Memory: about {held + peak / MIB:,.0f} MiB on each rank ({state / MIB:,.0f} for weights"
        f" and optimizer), of {held + free / MIB:,.0f} usable; micro-batches of up to {choice.micro_batch_tokens:,}"
        f" tokens; activation checkpointing {'on' if choice.gradient_checkpointing else 'off'}"
    )
    return choice


def check_disk(model: Any, options: Options, saves: int, export_bytes: int) -> None:
    """`saves` is how many checkpoints are planned. One more than the limit exists while the newest is written."""
    (trained, frozen), folder = sizes(model.parameters()), Path(options.output_dir)
    kept = min(saves, options.save_total_limit or saves)
    export = export_bytes * (trained + frozen) * (options.merge or not options.lora_rank)
    needed = 12 * trained * kept + max(export, 12 * trained * (saves > kept))
    ours = ranks.on_first(lambda: sum(path.stat().st_size for path in folder.rglob("*.safetensors")))
    free = ranks.on_first(lambda: shutil.disk_usage(folder).free) + ours
    each = f"{12 * trained / MIB:,.0f} a checkpoint"
    log.say(f"Disk: about {needed / MIB:,.0f} MiB in {folder} ({each}), of {free / MIB:,.0f} free")
    if needed > free:
        raise UserError(f"{folder} has too little room. Free some, choose another disk, or lower --save_total_limit.")
    if options.save_minutes and options.save_strategy != "no" and needed + 12 * trained > free:
        log.warn(f"If the run lasts over --save_minutes ({options.save_minutes:g}), that checkpoint may not fit.")


def flops(model: Any, tokens: int, targets: int, keys_seen: int) -> float:
    """Of the matmuls in one forward and backward pass. Recomputation does not count."""
    config, block = model.config, dict(model.blocks[0].named_parameters())

    def cost(parameters: Any) -> int:
        trained, frozen = sizes(parameter for parameter in parameters if parameter.ndim == 2)
        return 6 * trained + 4 * frozen

    late = cost(block[name] for name in block if name.split(".")[0] not in ("qkv", "q", "k", "v"))
    layer = cost(block.values()) * tokens + 12 * config.heads * config.head_size * keys_seen
    head = cost((model.head or model.embed).parameters())
    return len(model.blocks) * layer - late * (tokens - targets) + head * targets  # the last block ends at the targets


def peak_flops(device: torch.device) -> float:
    """Of all ranks together; 0 where it is not known."""
    name = f" {torch.cuda.get_device_name(device)} ".replace("-", " ") if device.type == "cuda" else ""
    return next((1e12 * rate * ranks.size() for model, rate in PEAK_TFLOPS.items() if f" {model} " in name), 0.0)
