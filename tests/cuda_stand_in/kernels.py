"""Every operator on the card: CUDA's rules are checked, and then the CPU's kernel runs."""

import warnings
from functools import cache, partial

import torch
import torch.nn.functional as F

from .device import account_for, current, label, off_the_card, state, wait

aten = torch.ops.aten
_LIBRARIES = {space: torch.library.Library(space, "IMPL") for space in ("aten", "c10d")}
_COPIES = {"copy_", "_foreach_copy_"}
_INDEXING = {"index", "_index_put_impl_"}
# The host needs their result, or its size.
_READ_BACK = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim"}
# These are written once for all devices. But they ask which device it is, or are one kernel on a card.
_GENERIC = {"copy_", "convolution", "convolution_backward", "_chunk_cat", "split_with_sizes_copy", "_grouped_mm"}


def register():
    """Give the CUDA key a kernel for each operator that has one for the CPU."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, name = full_name.partition("::")
        name, _, overload = name.partition(".")
        if space not in _LIBRARIES:
            continue
        operator = getattr(getattr(getattr(torch.ops, space), name), overload or "default")
        if has_kernel(full_name, "CPU") or name in _GENERIC or name.startswith("_foreach") or operator in _IMITATED:
            with warnings.catch_warnings(action="ignore"):  # that the collectives had a CUDA kernel already
                _LIBRARIES[space].impl(operator, partial(launch, operator), "CUDA", allow_override=True)
    _LIBRARIES["aten"].impl("record_stream", lambda tensor, stream: None, "CUDA")
    _LIBRARIES["aten"].impl("scaled_dot_product_attention", _efficient_attention, "AutogradCUDA")


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


@cache
def _formals(operator):
    """For each argument: its name, whether it is a tensor, and whether it is written to."""
    return [(one.name, isinstance(one.type, torch.TensorType), one.is_write) for one in operator._schema.arguments]


def written_by(operator, arguments, keywords):
    given = dict(zip((name for name, _, _ in _formals(operator)), arguments)) | keywords
    return list(tensors_in(given.get(name) for name, _, is_written in _formals(operator) if is_written))


def launch(operator, *arguments, **keywords):
    name = operator._opname
    inputs = list(tensors_in([*arguments, *keywords.values()]))
    card = _check_devices(name, arguments, inputs, keywords.get("device"))
    _check_types(name, inputs)
    _note_waits(name, arguments, inputs)
    if state.recording is not None:
        state.recording.protect(written_by(operator, arguments, keywords))

    result = compute(operator, *arguments, **keywords)
    outputs = list(tensors_in([result]))
    new = [tensor for tensor in outputs if id(tensor) not in map(id, inputs)]
    for tensor in new:
        label(tensor, card)
    for tensor in outputs:
        if tensor.is_cuda:
            account_for(tensor.untyped_storage())

    if state.recording is not None and not name.startswith("empty"):  # a replay allocates nothing
        state.recording.launches.append((partial(compute, operator, *arguments, **keywords), outputs))
    for watcher in state.watchers:
        watcher(name, arguments, new + written_by(operator, arguments, keywords))
    return result


def compute(operator, *arguments, **keywords):
    """Its new tensors are not yet on the card."""
    if keywords.get("device"):
        keywords["device"] = state.computes_on
    kernel = operator
    for (_, is_tensor, _), value in zip(_formals(operator), arguments):
        if is_tensor and isinstance(value, int | float):  # torch had wrapped it, and Python gets it as a number again
            kernel = operator.overloadpacket

    on_the_card = [tensor for tensor in tensors_in([*arguments, *keywords.values()]) if tensor.is_cuda]
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast(), off_the_card(on_the_card):
        if state.computes_on.type == "meta":
            return _shapes_only(kernel, arguments, keywords)
        result = _IMITATED.get(operator, kernel)(*arguments, **keywords)
        return _finished(result) if operator.namespace == "c10d" else result


def _finished(result):
    """Of a collective. gloo must be done with its tensors before their labels change back."""
    *tensors, work = result if isinstance(result, tuple) else [result]
    torch.distributed.Work.unbox(work).wait()
    done = torch._C._distributed_c10d.FakeWork().boxed()
    return (*tensors, done) if tensors else done


def _shapes_only(operator, arguments, keywords):
    """Whatever the host reads is 1."""
    if operator is aten._local_scalar_dense.default:
        return torch.ones((), dtype=arguments[0].dtype).item()
    if operator is aten.copy_.default and arguments[0].is_cpu:
        return arguments[0].fill_(1)
    if operator is aten.addmm.dtype_out:
        return keywords["out"]
    return operator(*arguments, **keywords)


# CUDA's rules


def _check_devices(name, arguments, inputs, asked):
    """Returns the card of the result. A copy may cross devices, and the host may give a single number, or indices."""
    bound = [tensor for tensor in inputs if tensor.is_cuda or tensor.ndim]
    if name in _INDEXING and arguments[0].is_cuda:
        bound = [tensor for tensor in bound if tensor.is_cuda or not any(tensor is index for index in arguments[1])]
    devices = sorted({str(tensor.device) for tensor in bound})
    if len(devices) > 1 and name not in _COPIES:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {' and '.join(devices)}")
    card = asked or next(tensor.device for tensor in inputs if tensor.is_cuda)
    return current() if card.index is None else card


def _check_types(name, inputs):
    if name in ("mm", "bmm", "addmm") and not inputs[0].is_floating_point():
        raise RuntimeError(f"{name}_cuda is not implemented for {inputs[0].dtype}")
    if name in ("_flash_attention_forward", "_grouped_mm") and state.card.major < 8:
        raise RuntimeError(f"{name} needs an Ampere GPU or a newer one")
    if name == "_flash_attention_forward":
        q, k, v, *edges = inputs
        if {q.dtype, k.dtype, v.dtype} not in ({torch.float16}, {torch.bfloat16}):
            raise RuntimeError("FlashAttention takes only fp16 or bf16")
        if q.shape[2] > 256 or q.shape[2] % 8 or any(x.stride(2) != 1 for x in (q, k, v)):
            raise RuntimeError("FlashAttention takes contiguous heads, whose size is a multiple of 8 and at most 256")
        if any(one.dtype != torch.int32 for one in edges):
            raise RuntimeError("FlashAttention takes the sequences' edges as int32")


def _note_waits(name, arguments, inputs):
    if name in _READ_BACK:
        wait(name)
    is_blocking_copy = name == "copy_" and not any(arguments[2:])
    if is_blocking_copy and any(tensor.is_cpu for tensor in inputs):
        wait("copy to the host" if inputs[0].is_cpu else "copy from the host")
    if name in _INDEXING and any(index.is_cpu or index.dtype == torch.bool for index in tensors_in(arguments[1])):
        wait("indexing by a mask, or from the host")
    if name == "_grouped_mm" and not (state.card.major == 9 and inputs[0].dtype == torch.bfloat16):
        wait("grouped_mm's loop over the experts")  # torch has a kernel only for that case


# Kernels that only CUDA has


def _attention(q, k, v, edges, scale, window_size_left, window_size_right, **_):
    """Causal, in fp32. Each sequence's last query is lined up with its last key."""
    q_edges, k_edges, most_queries, most_keys = edges
    q_counts = q_edges.diff().tolist()
    k_counts = k_edges.diff().tolist()
    assert window_size_right == 0 and max(q_counts) <= most_queries and max(k_counts) <= most_keys
    outputs = []
    for parts in zip(q.split(q_counts), k.split(k_counts), v.split(k_counts)):
        queries, keys, _ = map(len, parts)
        sees = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        if window_size_left >= 0:
            sees = sees.triu(keys - queries - window_size_left)
        parts = [part.float().transpose(0, 1) for part in parts]
        outputs.append(F.scaled_dot_product_attention(*parts, sees, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs).to(q.dtype)


def _flash_forward(q, k, v, *more, scale=None, **settings):
    output = _attention(q, k, v, more[:4], scale, **settings)
    log_sums = torch.full((q.shape[1], len(q)), torch.nan)  # only the backward kernel may use them
    return output, log_sums, torch.empty(2), torch.empty(0), torch.empty(0)


def _flash_backward(gradient, q, k, v, output, log_sums, *more, scale=None, **settings):
    """By autograd, which is switched off this far down."""
    keys = torch._C.DispatchKey
    with torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False), torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        return torch.autograd.grad(_attention(*inputs, more[:4], scale, **settings), inputs, gradient)


def _efficient_attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Every card has this kernel, which keeps no scores. A CPU-only torch would choose its plain path, which does."""
    if q.shape[1] != k.shape[1]:
        raise RuntimeError("the memory-efficient kernel takes no grouped queries")
    kernel = aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(q, k, v, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _addmm_in_fp32(total, a, b, dtype, *, out):
    if a.dtype == torch.bfloat16 and state.card.major < 8:
        raise RuntimeError("summing bf16 into fp32 needs an Ampere GPU or a newer one")
    return out.copy_(total + a.float() @ b.float())


_IMITATED = {
    aten._flash_attention_forward.default: _flash_forward,
    aten._flash_attention_backward.default: _flash_backward,
    aten.addmm.dtype_out: _addmm_in_fp32,
}
