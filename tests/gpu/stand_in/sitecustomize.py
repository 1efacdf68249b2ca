"""Gives the CPU build of torch one "cuda" device, which computes on the host. run.sh has every Python start with this.

It has CUDA's autocast, a backward thread, errors for mixed devices, a count of waits on the host, and torch's own
`varlen_attn` over a plain kernel. Fused functions are traced, and their graphs run as plain operations.
"""

import ctypes
import os
import types

library = ctypes.CDLL(os.environ["STAND_IN_CARD"], ctypes.RTLD_GLOBAL)  # before torch looks for its devices
library.host_waits.restype = ctypes.c_long

import torch  # noqa: E402

PROPERTIES = types.SimpleNamespace(
    name="stand-in H100",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    gcnArchName="",
    L2_cache_size=50 << 20,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
    shared_memory_per_multiprocessor=228 << 10,
)
ANSWERS = {  # of the functions in torch.cuda
    "is_available": True,
    "is_bf16_supported": True,
    "device_count": 1,
    "current_device": 0,
    "get_device_name": PROPERTIES.name,
    "get_device_capability": (9, 0),
    "get_device_properties": PROPERTIES,
    "get_rng_state": torch.zeros(1, dtype=torch.uint8),
    "is_current_stream_capturing": False,
    "max_memory_allocated": 0,
    "memory_allocated": 0,
    "_exchange_device": 0,
    "_maybe_exchange_device": 0,
    **dict.fromkeys(["_lazy_init", "set_device", "synchronize", "empty_cache"]),
    **dict.fromkeys(["set_rng_state", "manual_seed", "manual_seed_all"]),
}


def lengths(starts):
    """Not counted as a wait, since the real kernel reads them on the card."""
    return torch.empty(len(starts), dtype=starts.dtype).copy_(starts, non_blocking=True).diff().tolist()


def attention(query, key, value, query_starts, key_starts, causal, scale, left, right):
    """FlashAttention's demands, and its rule: a sequence's last query stands at its last key."""
    assert query.dtype == key.dtype == value.dtype != torch.float32
    assert all(starts.dtype == torch.int32 and starts.is_cuda for starts in (query_starts, key_starts))
    assert query.shape[-1] in range(8, 257, 8)
    assert all(each.stride(-1) == 1 for each in (query, key, value))
    group = query.shape[1] // key.shape[1]
    right = 0 if causal else right
    queries = query.float().split(lengths(query_starts))
    keys, values = (each.float().repeat_interleave(group, 1).split(lengths(key_starts)) for each in (key, value))
    outputs = []
    for q, k, v in zip(queries, keys, values, strict=True):
        places = torch.arange(len(k), device=k.device)
        ahead = places - places[-len(q) :, None]
        hidden = ((right >= 0) & (ahead > right)) | ((left >= 0) & (-ahead > left))
        scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[-1] ** -0.5)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v))
    return torch.cat(outputs).to(query.dtype)


def scoring(causal, scale=None, window_size_left=-1, window_size_right=-1, **_):
    return causal, scale, window_size_left, window_size_right


def flash(query, key, value, query_starts, key_starts, _max_q, _max_k, _dropout, causal, _debug, **named):
    with torch.autocast("cuda", enabled=False):
        output = attention(query, key, value, query_starts, key_starts, *scoring(causal, **named))
    return output, *(query.new_empty(0, dtype=torch.float32) for _ in range(4))


def flash_backward(upstream, query, key, value, _output, _lse, query_starts, key_starts, *more, **named):
    causal = more[3]
    with torch._C._PreserveDispatchKeyGuard(), torch.enable_grad():
        for keys in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
            torch._C._dispatch_tls_set_dispatch_key_excluded(getattr(torch._C.DispatchKey, keys), False)
        inputs = [each.detach().requires_grad_() for each in (query, key, value)]
        output = attention(*inputs, query_starts, key_starts, *scoring(causal, **named))
        return torch.autograd.grad(output, inputs, upstream)


def histogram(values, *more, **named):
    """CUDA's takes integers too."""
    return torch.histc(values.cpu().float(), *more, **named).to(values.device, values.dtype)


def traced(function, options=None, **how):
    return compiled(function, backend="eager", **how)


for name, answer in ANSWERS.items():
    setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)

kernels = torch.library.Library("aten", "IMPL")
kernels.impl("_flash_attention_forward", flash, "CUDA")
kernels.impl("_flash_attention_backward", flash_backward, "CUDA")
kernels.impl("histc", histogram, "CUDA")

torch.Tensor.pin_memory = torch.Tensor.clone
compiled = torch.compile
torch.compile = traced
