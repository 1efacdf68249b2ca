"""Tries the varlen kernel against our blocks of attention, forward and backward, on the device where it will run."""

from __future__ import annotations

import logging

import numpy as np
import torch
from torch import Tensor

from erl.models.blocks import Sizes
from erl.models.fast_path import FAULTS
from erl.models.tree.attention import TreeLayout
from erl.models.tree.chains import Chain

log = logging.getLogger(__name__)

_TOLERANCE = 0.03  # on the error, as a share of the norm; bfloat16 gives a tenth of that
_TOKENS = 400
# A row, a long branch that leaves it, and a short one that leaves the branch.
_CHAINS = (
    Chain(np.arange(200), 200),
    Chain(np.r_[:150, 200:397], 197),
    Chain(np.r_[:150, 200:210, 397:400], 3),
)


def checked_varlen_width(sizes: Sizes, device: torch.device, dtype: torch.dtype) -> int | None:
    """The width of the model's heads, if the kernel gives the right numbers for them."""
    generator = torch.Generator().manual_seed(0)
    counts = [width // sizes.head for width in (sizes.queries, sizes.keys, sizes.keys, sizes.queries)]
    tensors = [torch.randn(1, heads, _TOKENS, sizes.head, generator=generator).to(device, dtype) for heads in counts]
    try:
        errors = [
            (found - expected).norm() / expected.norm()
            for window in (None, 5)
            for found, expected in zip(_run(tensors, window, sizes.head), _run(tensors, window, None), strict=True)
        ]
        if all(error < _TOLERANCE for error in errors):
            return sizes.head
        reason = "it gives other numbers"
    except (*FAULTS, NotImplementedError) as fault:
        reason = f"trying it raised {type(fault).__name__}: {str(fault)[:200]}"
    log.warning(f"Varlen attention does not work here ({reason}), so each block of rows gets a call of its own.")
    return None


@torch.enable_grad()
def _run(tensors: list[Tensor], window: int | None, varlen_width: int | None) -> list[Tensor]:
    """The output, and the gradients of the query, the key and the value."""
    *inputs, upstream = tensors
    query, key, value = (each.clone().requires_grad_() for each in inputs)
    layout = TreeLayout(_CHAINS, _TOKENS, query.device, varlen_width=varlen_width)
    output = layout.attend(0, query, key, value, query.shape[-1] ** -0.5, window, None)
    gradients = torch.autograd.grad(output, (query, key, value), upstream.transpose(1, 2))
    return [each.float() for each in (output.detach(), *gradients)]
