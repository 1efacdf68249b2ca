"""Attention as plain matrix products, for bfloat16 on a CPU without AMX, where torch's kernel has float32's speed.

The scores are rounded to bfloat16, as in transformers' eager attention. They are made a few queries at a time, and
again in the backward pass, so that they stay in the processor's cache and nothing of their size is kept.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from erl.system.hardware import cpu_has_amx, cpu_has_bfloat16
from erl.system.torch_internals import softmax_gradient

_QUERIES = 128  # tokens at a time
_FEWEST_SCORES = 1 << 17  # below this the kernel's single call is quicker
_LARGEST_MASK = 1 << 22  # beyond this the kernel is better, as it needs none for a plain row

Strips = list[Tensor]  # of an additive mask: [some queries, 1, the keys up to the last that one of them sees]


def suits(query: Tensor, keys: int) -> bool:
    _, heads, height, _ = query.shape
    fits = heads * height * keys >= _FEWEST_SCORES and height * keys <= _LARGEST_MASK
    return fits and query.is_cpu and query.dtype == torch.bfloat16 and cpu_has_bfloat16() and not cpu_has_amx()


def in_strips(mask: Tensor) -> Strips:
    """Of a [queries, keys] mask."""
    return [strip[:, None, : int(strip.amax(0).isfinite().nonzero()[-1]) + 1] for strip in mask.split(_QUERIES)]


def attend_by_products(query: Tensor, key: Tensor, value: Tensor, strips: Strips, scale: float) -> Tensor:
    """All are [1, heads, tokens, width]. The query heads that share a key head are stacked, token by token."""
    stacked = query[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2).contiguous()
    attend = _Products.apply if torch.is_grad_enabled() else _attend
    output = attend(stacked, key[0].contiguous(), value[0].contiguous(), strips, scale)
    return output.transpose(0, 1).flatten(1, 2).transpose(0, 1)[None]


def _weights(query: Tensor, key: Tensor, strips: Strips, scale: float) -> Iterator[Tensor]:
    """For each strip, [key heads, queries x group, its keys]."""
    for queries, strip in zip(query.split(_QUERIES, 1), strips, strict=True):
        scores = queries.flatten(1, 2) @ key[:, : strip.shape[-1]].mT
        by_token = scores.view(*queries.shape[:3], -1)
        torch.add(strip, by_token, alpha=scale, out=by_token)
        yield scores.softmax(-1)


def _attend(query: Tensor, key: Tensor, value: Tensor, strips: Strips, scale: float) -> Tensor:
    """From [key heads, queries, group, width] to the same."""
    outputs = [weights @ value[:, : weights.shape[-1]] for weights in _weights(query, key, strips, scale)]
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)).view(*query.shape[:3], -1)


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, strips: Strips, scale: float) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.settings = (strips, scale)
        return _attend(query, key, value, strips, scale)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        strips, scale = ctx.settings
        query_gradients = []
        key_gradient = torch.zeros(key.shape)
        value_gradient = torch.zeros(value.shape)
        parts = zip(query.split(_QUERIES, 1), upstream.split(_QUERIES, 1), strict=True)
        for (queries, pull), weights in zip(parts, _weights(query, key, strips, scale), strict=True):
            seen = slice(weights.shape[-1])
            pull = pull.flatten(1, 2)
            value_gradient[:, seen] += weights.mT @ pull
            gradient = softmax_gradient(pull @ value[:, seen].mT, weights)
            query_gradients.append(gradient @ key[:, seen])
            key_gradient[:, seen] += gradient.mT @ queries.flatten(1, 2)
        query_gradient = torch.cat(query_gradients, 1).view(query.shape).mul_(scale)
        return query_gradient, key_gradient.mul_(scale), value_gradient, None, None
