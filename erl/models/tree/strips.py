"""The tree as plain matrix products, for bfloat16 on a CPU without AMX, where torch's kernel has float32's speed.

The scores are rounded to bfloat16, as in transformers' eager attention. They are made for a strip of queries at a time,
and again in the backward pass, so that they stay in the processor's cache and nothing of their size is kept.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from erl.models.tree.chains import Block, Chain, merge_chains
from erl.system.hardware import cpu_has_amx, cpu_has_bfloat16
from erl.system.torch_internals import softmax_gradient

_QUERIES = 128  # of one chain, in a strip
_ALIGNMENT = 32  # keys: a whole vector, and fewer shapes for oneDNN to build a kernel for
_FEWEST_SCORES = 1 << 14  # below this the kernel's single call is quicker
_LONGEST_ROW = 1 << 12  # beyond this a strip's scores outgrow the cache


def suit(query: Tensor, scores: int, longest_row: int) -> bool:
    """`scores` counts one head's."""
    fits = query.shape[1] * scores >= _FEWEST_SCORES and longest_row <= _LONGEST_ROW
    return fits and query.is_cpu and query.dtype == torch.bfloat16 and cpu_has_bfloat16() and not cpu_has_amx()


class _Strip(NamedTuple):
    rows: Tensor  # [key heads, keys] index into keys or values that are flattened to [tokens x heads, width]
    mask: Tensor  # [queries, 1, the last keys], additive. Every query sees the keys before those


class Strips:
    """Inside, the query heads that share a key head are stacked: [key heads, queries x group, width]."""

    def __init__(self, chains: Sequence[Chain], size: int, heads: int, window: int | None, dtype: torch.dtype) -> None:
        blocks = merge_chains([piece for chain in chains for piece in _pieces(chain)], size, "cpu")
        self._strips = [_strip(block, heads, window, dtype) for block in blocks]
        self._heights = [block.queries for block in blocks]
        self._heads = heads

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """All are [tokens, heads, width]."""
        attend = _Attention.apply if torch.is_grad_enabled() else Strips.forward
        return attend(self, query, key.contiguous(), value.contiguous(), scale)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        key = key.flatten(0, 1)
        value = value.flatten(0, 1)
        outputs = []
        for strip, queries in zip(self._strips, self._stacked(query * scale), strict=True):
            weights = _weights(queries, torch.embedding(key, strip.rows), strip.mask)
            outputs.append(weights.bmm(torch.embedding(value, strip.rows)))
        return self._joined(outputs)

    def backward(
        self, upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        query_gradients = []
        key_gradient = torch.zeros(key.shape)
        value_gradient = torch.zeros(value.shape)
        parts = zip(self._strips, self._stacked(query * scale), self._stacked(upstream), strict=True)
        for strip, queries, pull in parts:
            keys, values = (torch.embedding(each.flatten(0, 1), strip.rows) for each in (key, value))
            weights = _weights(queries, keys, strip.mask)
            gradient = softmax_gradient(pull.bmm(values.mT), weights)
            query_gradients.append(gradient.bmm(keys))
            _add_rows(key_gradient, strip.rows, gradient.mT.bmm(queries))
            _add_rows(value_gradient, strip.rows, weights.mT.bmm(pull))
        return self._joined(query_gradients).mul_(scale), key_gradient, value_gradient

    def _stacked(self, tensor: Tensor) -> Iterator[Tensor]:
        """Each strip's part of [tokens, heads, width]."""
        tokens, _, width = tensor.shape
        by_key_head = tensor.view(tokens, self._heads, -1, width).transpose(0, 1)
        return (part.reshape(self._heads, -1, width) for part in by_key_head.split_with_sizes(self._heights, 1))

    def _joined(self, parts: list[Tensor]) -> Tensor:
        """The inverse."""
        pairs = zip(parts, self._heights, strict=True)
        by_token = torch.cat([part.view(self._heads, height, -1).transpose(0, 1) for part, height in pairs])
        return by_token.view(len(by_token), -1, parts[0].shape[-1])


def _pieces(chain: Chain) -> Iterator[Chain]:
    path, count = chain
    for start in range(len(path) - count, len(path), _QUERIES):
        yield Chain(path[: start + _QUERIES], min(_QUERIES, len(path) - start))


def _strip(block: Block, heads: int, window: int | None, dtype: torch.dtype) -> _Strip:
    hidden = block.hidden(window, torch.device("cpu")).numpy()
    seen_by_all = ~hidden.any(0)
    columns = np.r_[np.flatnonzero(seen_by_all), np.flatnonzero(~seen_by_all & ~hidden.all(0))]
    padding = (0, -len(columns) % _ALIGNMENT)
    keys = np.pad(block.keys[columns], padding, "edge")
    first_masked = seen_by_all.sum() // _ALIGNMENT * _ALIGNMENT
    masked = np.pad(hidden[:, columns[first_masked:]], ((0, 0), padding), constant_values=True)
    mask = torch.zeros(masked.shape, dtype=dtype).masked_fill_(torch.from_numpy(masked), -torch.inf)
    return _Strip(torch.from_numpy(keys * heads + np.arange(heads)[:, None]), mask[:, None])


def _weights(queries: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    scores = queries.bmm(keys.mT)
    heads, _, width = scores.shape
    scores.view(heads, len(mask), -1, width)[..., width - mask.shape[-1] :].add_(mask)
    return scores.softmax(-1)


def _add_rows(total: Tensor, rows: Tensor, parts: Tensor) -> None:
    total.flatten(0, 1).index_add_(0, rows.flatten(), parts.flatten(0, 1).float())


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, strips: Strips, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.settings = (strips, scale)
        return strips.forward(query, key, value, scale)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        strips, scale = ctx.settings
        return None, *strips.backward(upstream, *ctx.saved_tensors, scale), None
