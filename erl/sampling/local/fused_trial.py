"""Tries the fused pass against the model's layers, on the device and in the type in which it will run."""

from __future__ import annotations

import logging
from collections import deque
from typing import Any

import torch
from torch import Tensor

from erl.models.fast_path import FAULTS, FastPath
from erl.models.loading import autocast
from erl.sampling.local.fused import FusedPass, can_fuse
from erl.sampling.local.generation import Generation
from erl.sampling.local.tree_decoder import Forward, TreeDecoder, through_modules
from erl.sampling.protocol import Request

log = logging.getLogger(__name__)

_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.1}  # on the error of the logits, as a share of their spread


def checked_fused_pass(model: Any, fast: FastPath, dtype: torch.dtype) -> FusedPass | None:
    """For a frozen model on its device. None if there is none for such a model, or if it fails the trial."""
    if not (fast.tree and fast.long_after is None and can_fuse(model)):
        return None
    expected = _decoded(model, through_modules(model), fast, dtype)
    try:
        fused = FusedPass(model)
        error = (_decoded(model, fused, fast, dtype) - expected).norm() / expected.norm()
        if error < _TOLERANCE[dtype]:
            return fused
        reason = "it gives other numbers"
    except FAULTS as fault:
        reason = f"trying it raised {type(fault).__name__}: {fault}"
    log.warning(f"The fused forward pass does not suit this model here ({reason}), so the sampler runs its layers.")
    return None


def _decoded(model: Any, forward: Forward, fast: FastPath, dtype: torch.dtype) -> Tensor:
    """Centred logits after three prompts that begin alike, and after a further token each."""
    assert fast.head is not None
    rows = torch.randint(model.config.vocab_size, (3, 9), generator=torch.Generator().manual_seed(0))
    rows[:, :4] = rows[0, :4].clone()
    queue = deque(Generation(number, Request(tuple(row[:-1]), 2, 1.0, 0)) for number, row in enumerate(rows.tolist()))
    decoder = TreeDecoder(model, forward, fast.head, rows.numel(), dtype, None)
    running: list[Generation] = []
    with torch.inference_mode(), autocast(model.device, dtype):
        after_prompts = decoder.advance(running, queue)
        for generation in running:
            generation.ids.append(int(rows[generation.number, -1]))
        logits = torch.cat([after_prompts, decoder.advance(running, queue)])
    return logits - logits.mean(-1, keepdim=True)
