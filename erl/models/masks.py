"""Masks as tensors, and logits under them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from erl.models.matchers import Mask
from erl.system.cuda import to_device

RULED_OUT = -1e9  # as a logit. Its probability is exactly 0, and unlike -inf it can be multiplied by that


def stacked(masks: Sequence[Mask | None], device: torch.device) -> Tensor:
    """[masks, bytes] of the tokens that are ruled out. The last byte stands for all that the tokenizer lacks."""
    width = max(len(mask or b"") for mask in masks) + 1
    rows = b"".join(b"\xff" * width if mask is None else mask.ljust(width, b"\0") for mask in masks)
    return to_device(~np.frombuffer(rows, np.uint8).reshape(-1, width), device)


def ruled_out(masks: Tensor, vocabulary: int) -> Tensor:
    """From rows of `stacked` to [rows, vocabulary] truth values."""
    lacking = max(0, -(-vocabulary // 8) - masks.shape[1])
    masks = torch.cat([masks, masks[:, -1:].expand(-1, lacking)], 1)
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=masks.device)
    return (masks[:, :, None] & bits).bool().flatten(1)[:, :vocabulary].contiguous()


def masked(logits: Tensor, excluded: Tensor | None) -> Tensor:
    return logits if excluded is None else logits.masked_fill(excluded, RULED_OUT)
