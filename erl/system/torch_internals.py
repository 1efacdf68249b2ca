"""Every name of torch that we use and that it does not publish, with the reason."""

import torch
from torch import Tensor

_USUAL_ROWS = 16


def set_allocator_settings(settings: str) -> None:
    """The public way is a variable, which torch reads once. vLLM needs other settings while it starts."""
    torch._C._accelerator_setAllocatorSettings(settings)


def allow_graphs(count: int) -> None:
    """For each compiled function, on this thread. Before torch 2.13, `torch.compile` takes no such limit."""
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, count)


def pack_matrix(weight: Tensor) -> Tensor:
    """In oneDNN's own order. The public `linear` rearranges its matrix in every call, or takes MKL's slower way."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)


def packed_linear(rows: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(rows, packed, bias, "none", [], "")
