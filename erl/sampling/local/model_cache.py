"""Joins rows of transformers' caches into one batch. It has no call for that, so this reads its layers' fields."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionLayer,
)

# Not their subclasses, which may hold more.
_KNOWN = (DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer, LinearAttentionAndFullAttentionLayer)


def join_caches(caches: Sequence[Any], rows: Sequence[Tensor], width: int) -> Any:
    """A new cache with those rows of each, padded or trimmed on the left to `width` tokens."""
    if type(caches[0]) is not DynamicCache:
        raise TypeError(f"cannot join rows of a {type(caches[0]).__name__}")
    joined = copy.copy(caches[0])
    joined.layers = [_join(layers, rows, width) for layers in zip(*(each.layers for each in caches), strict=True)]
    return joined


def _join(layers: Sequence[Any], rows: Sequence[Tensor], width: int) -> Any:
    joined = copy.copy(layers[0])
    if type(joined) not in _KNOWN:
        raise TypeError(f"cannot join rows of a {type(joined).__name__}")
    if isinstance(joined, DynamicLayer) and joined.get_seq_length():
        joined.keys = _aligned([each.keys for each in layers], rows, width)
        joined.values = _aligned([each.values for each in layers], rows, width)
    if isinstance(joined, DynamicSlidingWindowLayer):
        joined.cumulative_length = width
    if isinstance(joined, LinearAttentionLayer):
        joined.conv_states = _states([each.conv_states for each in layers], rows)
        joined.recurrent_states = _states([each.recurrent_states for each in layers], rows)
    return joined


def _aligned(parts: Sequence[Tensor], rows: Sequence[Tensor], width: int) -> Tensor:
    """Each part is [rows, heads, tokens, head width]. Under a sliding window it has fewer tokens than its rows."""
    held = min(width, max(part.shape[2] for part in parts))
    chosen = [part[index] for part, index in zip(parts, rows, strict=True)]
    return torch.cat([torch.nn.functional.pad(part, (0, 0, held - part.shape[2], 0)) for part in chosen])


def _states(parts: Sequence[dict[int, Any]], rows: Sequence[Tensor]) -> dict[int, Any]:
    joined = dict(parts[0])
    for name, first in parts[0].items():
        if first is not None:
            joined[name] = torch.cat([part[name][index] for part, index in zip(parts, rows, strict=True)])
    return joined
