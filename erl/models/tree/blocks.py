"""The tree as calls of torch's attention kernel, on any device and for any scoring.

A long chain gets a call of its own, over its own path only, so the cost follows the rows' lengths and not the square of
the batch. Short chains are merged into blocks, to save calls.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from erl.models.tree.chains import Chain, merge_chains
from erl.system.cuda import to_device

_FEW_QUERIES = 96  # up to here, the query heads that share a key head are stacked into one taller matrix
_CAUSAL_SLACK = 256  # keys beyond the diagonal that the CPU's causal kernel reads for a query, on average
_ALIGNMENT = 8  # the fused kernels take heads whose width is a multiple of this


class Scoring(NamedTuple):
    """How one layer weighs its keys."""

    scale: float
    window: int | None = None
    cap: float | None = None
    sinks: Tensor | None = None  # [heads] the score of a key with no value, which every query sees


class Blocks:
    def __init__(self, chains: Sequence[Chain], size: int, device: torch.device) -> None:
        self._device = device
        self._blocks = merge_chains(chains, size, "cuda" if device.type == "cuda" else "cpu")
        self._masks: dict[tuple[int, int | None, int, bool], Tensor] = {}
        self._span: slice | None = None  # reading a dense stretch of keys in place beats copying a part of it
        block = self._blocks[0]
        if len(self._blocks) == 1 and len(block.chains) > 1:
            low = int(block.keys.min())
            high = int(block.keys.max()) + 1
            if high - low <= 1.5 * len(block.keys):
                self._span = slice(low, high)
                block.keys = np.arange(low, high)
        self._key_index = to_device(np.concatenate([block.keys for block in self._blocks]), device)
        self.keys = len(self._key_index)  # that a layer reads

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """All are [tokens, heads, width]."""
        if self._span is not None:
            key, value = (each[self._span] for each in (key, value))
        else:
            key, value = (each.index_select(0, self._key_index) for each in (key, value))
        query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
        attend = self._attend_block if scoring.sinks is None else self._attend_with_sinks
        if len(self._blocks) == 1:
            return attend(0, query, key, value, scoring).squeeze(0).transpose(0, 1).contiguous()
        widths = [len(block.keys) for block in self._blocks]
        heights = [block.queries for block in self._blocks]
        parts = zip(query.split(heights, 2), key.split(widths, 2), value.split(widths, 2), strict=True)
        outputs = [attend(index, queries, keys, values, scoring) for index, (queries, keys, values) in enumerate(parts)]
        return torch.cat([output.squeeze(0).transpose(0, 1) for output in outputs])

    def _attend_with_sinks(self, index: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """The sink becomes a first key, in a dimension of its own. So the fused kernels serve, and hold no scores."""
        assert scoring.sinks is not None
        width = query.shape[-1]
        query = pad(query, (0, _ALIGNMENT))
        key, value = (pad(each, (0, _ALIGNMENT, 1, 0)) for each in (key, value))
        query[..., width] = scoring.sinks[:, None] / scoring.scale
        key[:, :, 0, width] = 1
        return self._attend_block(index, query, key, value, scoring)[..., :-_ALIGNMENT]

    def _attend_block(self, index: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        scale, window, cap, _ = scoring
        _, heads, height, _ = query.shape
        group = heads // key.shape[1]
        width = key.shape[2]
        if height <= _FEW_QUERIES or cap is not None:
            stacked = query.reshape(1, heads // group, group * height, -1)
            mask = self._mask(index, scoring, group, query.dtype)
            if cap is None:
                output = scaled_dot_product_attention(stacked, key, value, mask, scale=scale)
            else:
                scores = torch.tanh(stacked @ key.transpose(2, 3) * (scale / cap)) * cap + mask
                output = scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
            return output.reshape(1, heads, height, -1)
        # Not `enable_gqa`: the CUDA kernel that takes a mask lacks it, and the CPU's backward pass would use only one
        # thread for each key head.
        if query.is_cuda and group > 1:
            key, value = (each.repeat_interleave(group, 1) for each in (key, value))
        elif group > 1:
            query = query.view(-1, group, height, query.shape[-1])
            key, value = (each.transpose(0, 1).expand(-1, group, -1, -1) for each in (key, value))
        causal = len(self._blocks[index].chains) == 1 and (window is None or width <= window)
        if causal and height == width:
            output = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)
        elif causal and query.is_cuda:  # the fused kernels build no mask for this
            from torch.nn.attention.bias import causal_lower_right

            output = scaled_dot_product_attention(query, key, value, causal_lower_right(height, width), scale=scale)
        elif causal and height > width / 2 + _CAUSAL_SLACK:  # a square with half of it skipped costs less than a mask
            square = pad(query, (0, 0, width - height, 0))
            output = scaled_dot_product_attention(square, key, value, is_causal=True, scale=scale)[:, :, -height:]
        else:
            mask = self._mask(index, scoring, 1, query.dtype)
            output = scaled_dot_product_attention(query, key, value, mask, scale=scale)
        return output.reshape(1, heads, height, -1)

    def _mask(self, index: int, scoring: Scoring, repeats: int, dtype: torch.dtype) -> Tensor:
        """The block's additive mask, [repeats x queries, keys], built once for all layers."""
        window = scoring.window
        name = (index, window, repeats, scoring.sinks is None)
        if name not in self._masks:
            hidden = self._blocks[index].hidden(window, self._device)
            mask = torch.zeros(hidden.shape, dtype=dtype, device=self._device).masked_fill_(hidden, -torch.inf)
            if scoring.sinks is not None:
                mask = pad(mask, (1, 0))
            self._masks[name] = mask.repeat(repeats, 1) if repeats > 1 else mask
        return self._masks[name]
