"""The tree as one call of `tiles.c`, for bfloat16 on a CPU without AMX, where torch's kernel has float32's speed.

It reads keys where they are stored, needs no mask, and reads a prefix once for the neighbouring queries that share it.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from erl.models.tree.chains import Chain, positions_of
from erl.system.native import address, compiled

_ROWS = 32  # in a tile
_VECTOR = 32  # bfloat16 numbers
_WIDEST = 512  # a tile's work is on its thread's stack


def suit(width: int) -> bool:
    """Whether the kernel is for this machine, and for heads of this width."""
    return width % _VECTOR == 0 and width <= _WIDEST and _kernel(width) is not None


class _Tree(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("paths", "starts", "positions")),
        *((name, ctypes.c_int64) for name in ("queries", "key_heads", "group", "window")),
        ("scale", ctypes.c_float),
    )


class _Heads(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("token_stride", ctypes.c_int64), ("head_stride", ctypes.c_int64))


class Tiles:
    def __init__(self, chains: Sequence[Chain]) -> None:
        lengths = np.array([len(chain.path) for chain in chains])
        paths = np.concatenate([chain.path for chain in chains])
        starts = np.repeat(lengths.cumsum() - lengths, [chain.queries for chain in chains])
        self._arrays = [each.astype(np.int64) for each in (paths, starts, positions_of(chains))]
        self._addresses = [each.ctypes.data for each in self._arrays]
        self._queries = len(starts)
        self._slots = int(paths.max()) + 1
        self._longest = int(lengths.max())

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """All are [tokens, heads, width]."""
        queries, heads, width = query.shape
        slots, key_heads, key_width = key.shape
        fits = queries == self._queries and slots >= self._slots and width == key_width and not heads % key_heads
        if not (fits and key.shape == value.shape):
            raise ValueError(f"Shapes {query.shape}, {key.shape} and {value.shape} do not fit this tree.")
        tree = _Tree(*self._addresses, queries, key_heads, heads // key_heads, window or self._longest, scale)
        tree.arrays = self._arrays  # which the backward pass reads, when this layout may be gone
        if torch.is_grad_enabled():
            return _Attention.apply(tree, query, key, value)
        return _forward(tree, query, key, value, None)


def _forward(tree: _Tree, query: Tensor, key: Tensor, value: Tensor, log_sums: Tensor | None) -> Tensor:
    output = query.new_empty(query.shape)
    tensors = map(_heads, (query, key, value, output))
    sums = address(log_sums, torch.float32)
    _kernel(query.shape[-1]).forward(ctypes.byref(tree), *tensors, sums, torch.get_num_threads())
    return output


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tree: _Tree, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        log_sums = torch.empty(tree.key_heads, math.ceil(tree.queries * tree.group / _ROWS), _ROWS, dtype=torch.float32)
        output = _forward(tree, query, key, value, log_sums)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.tree = tree
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        slots, key_heads, width = key.shape
        threads = torch.get_num_threads()
        shares = math.ceil(2 * threads / key_heads)  # of each key head's tiles, so that all threads have work
        query_gradient = query.new_empty(query.shape)
        gradients = torch.empty(shares, key_heads, 2, slots, width, dtype=torch.float32)
        _kernel(width).backward(
            ctypes.byref(ctx.tree),
            *map(_heads, (query, key, value, output)),
            address(log_sums, torch.float32),
            *map(_heads, (upstream, query_gradient)),
            address(gradients, torch.float32),
            ctypes.c_int64(slots),
            shares,
            threads,
        )
        return None, query_gradient, *gradients.sum(0).permute(1, 2, 0, 3)


def _heads(tensor: Tensor) -> Any:
    if tensor.stride(2) != 1:
        tensor = tensor.contiguous()
    heads = _Heads(address(tensor), tensor.stride(0), tensor.stride(1))
    heads.tensor = tensor  # a copy must outlive the call
    return ctypes.byref(heads)


def _kernel(width: int) -> Any:
    return compiled(__file__, torch.bfloat16, f"-DWIDTH={width}")
