"""Attention over a prefix tree, for every model that uses transformers' attention interface.

The model runs on one flat sequence that holds each distinct token once. A `Chain` says which keys a run of those
tokens attends to. A long chain gets an attention call of its own, over its own path only, so the cost follows the
rows' lengths and not the square of the batch. Short chains are merged into blocks, to save calls.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

IMPLEMENTATION = "erl_tree"

# Costs, counted in attention scores, that decide whether two chains share a block.
_READ_COST = 16  # of fetching one key and value
_CALL_COST = {"cpu": 1 << 13, "cuda": 1 << 20}
_ALONE_FROM = {"cpu": 128, "cuda": 512}  # queries
_FEW_QUERIES = 96  # up to here, the query heads that share a key head are stacked into one taller matrix
_CAUSAL_SLACK = 256  # keys beyond the diagonal that the CPU's causal kernel reads for a query, on average

# (layer, new keys, new values) -> all the keys and values that paths refer to, each [slots, heads, width]
Store = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


class Chain(NamedTuple):
    path: np.ndarray  # the key index of every token of a row, from its first
    queries: int  # how many tokens at the path's end come next in the flat sequence


@dataclass
class _Block:
    chains: list[Chain]
    queries: int
    keys: np.ndarray


class TreeLayout:
    """How the tokens of one forward pass attend. With a `store`, paths index a cache, and not the pass's own tokens."""

    def __init__(self, chains: Sequence[Chain], size: int, device: torch.device, store: Store | None = None) -> None:
        self._device = device
        self._store = store
        self._size = size
        self._blocks = _merge(chains, size, "cuda" if device.type == "cuda" else "cpu")
        self._masks: dict[tuple[int, int | None, int], Tensor] = {}
        self.windows: set[int | None] = set()  # that the model's layers asked for
        counts = np.array([chain.queries for chain in chains])
        positions = _counting(counts) + np.repeat([len(path) - count for path, count in chains], counts)
        self.positions = torch.from_numpy(positions).to(device)[None]

        self._span: slice | None = None  # reading a dense stretch of keys in place beats copying a part of it
        if len(self._blocks) == 1 and len((block := self._blocks[0]).chains) > 1:
            low, high = int(block.keys.min()), int(block.keys.max()) + 1
            if high - low <= 1.5 * len(block.keys):
                self._span, block.keys = slice(low, high), np.arange(low, high)
        self._key_index = torch.from_numpy(np.concatenate([block.keys for block in self._blocks])).to(device)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        """From [1, heads, tokens, width] inputs, as models pass them, to a [1, tokens, heads, width] output."""
        self.windows.add(window)
        dtype = value.dtype  # under autocast, rotary embeddings have widened the other two
        query, key, value = query.to(dtype), key[0].transpose(0, 1).to(dtype), value[0].transpose(0, 1)
        if self._store is not None:
            key, value = self._store(layer, key, value)
        if self._span is not None:
            key, value = key[self._span], value[self._span]
        else:
            key, value = key.index_select(0, self._key_index), value.index_select(0, self._key_index)
        key, value = key.transpose(0, 1)[None], value.transpose(0, 1)[None]
        if len(self._blocks) == 1:
            return self._attend_block(0, query, key, value, scale, window, cap).transpose(1, 2).contiguous()
        widths = [len(block.keys) for block in self._blocks]
        heights = [block.queries for block in self._blocks]
        parts = zip(query.split(heights, 2), key.split(widths, 2), value.split(widths, 2), strict=True)
        outputs = [self._attend_block(index, *part, scale, window, cap) for index, part in enumerate(parts)]
        return torch.cat([output.transpose(1, 2) for output in outputs], 1)

    def _attend_block(
        self, index: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        _, heads, height, _ = query.shape
        group, width = heads // key.shape[1], key.shape[2]
        if height <= _FEW_QUERIES or cap is not None:
            stacked = query.reshape(1, heads // group, group * height, -1)
            mask = self._mask(index, window, group, query.dtype)
            if cap is None:
                output = scaled_dot_product_attention(stacked, key, value, mask, scale=scale)
            else:
                scores = torch.tanh(stacked @ key.transpose(2, 3) * (scale / cap)) * cap + mask
                output = scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
            return output.reshape(1, heads, height, -1)
        # Not `enable_gqa`: the CUDA kernel that takes a mask lacks it, and the CPU's backward pass would use only one
        # thread for each key head.
        if query.is_cuda and group > 1:
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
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
            mask = self._mask(index, window, 1, query.dtype)
            output = scaled_dot_product_attention(query, key, value, mask, scale=scale)
        return output.reshape(1, heads, height, -1)

    def _mask(self, index: int, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        """The block's additive mask, [repeats x queries, keys], built once for all layers."""
        if (index, window, repeats) not in self._masks:
            block = self._blocks[index]
            column = np.empty(self._size, np.int64)
            column[block.keys] = np.arange(len(block.keys))
            members, lengths = np.arange(len(block.chains)), np.array([len(path) for path, _ in block.chains])
            depths = np.full((len(members), len(block.keys)), np.iinfo(np.int32).max, np.int32)  # off the path
            depths[np.repeat(members, lengths), column[np.concatenate([path for path, _ in block.chains])]] = _counting(
                lengths
            )
            first = sum(earlier.queries for earlier in self._blocks[:index])
            own = self.positions[0, first : first + block.queries, None].int()
            rows = torch.from_numpy(np.repeat(members, [chain.queries for chain in block.chains])).to(self._device)
            seen = torch.from_numpy(depths).to(self._device).index_select(0, rows)
            hidden = seen > own if window is None else (seen > own) | (seen <= own - window)
            mask = torch.zeros(hidden.shape, dtype=dtype, device=self._device).masked_fill_(hidden, -torch.inf)
            self._masks[index, window, repeats] = mask.repeat(repeats, 1) if repeats > 1 else mask
        return self._masks[index, window, repeats]


def _merge(chains: Sequence[Chain], size: int, device: str) -> list[_Block]:
    """Join neighbouring chains for as long as one call costs less than two."""
    if len(chains) > 1 and (total := sum(chain.queries for chain in chains)) * size <= 8 * _CALL_COST[device]:
        return [_Block(list(chains), total, np.unique(np.concatenate([chain.path for chain in chains])))]
    groups: list[tuple[list[Chain], list[np.ndarray]]] = []
    owner = np.full(size, -1)  # the latest group that reads each key
    queries = keys = 0
    room = False
    for chain in chains:
        path, count = chain
        short = count < _ALONE_FROM[device]
        if room and short:
            unseen = path[owner[path] != len(groups)]
            apart = (queries + _READ_COST) * keys + (count + _READ_COST) * len(path) + _CALL_COST[device]
            room = (queries + count + _READ_COST) * (keys + len(unseen)) <= apart
        if not (room and short):
            groups.append(([], []))
            queries, keys, unseen, room = 0, 0, path, short
        owner[unseen] = len(groups)
        groups[-1][0].append(chain)
        groups[-1][1].append(unseen)
        queries, keys = queries + count, keys + len(unseen)
    return [_Block(members, sum(each.queries for each in members), np.concatenate(parts)) for members, parts in groups]


def _counting(lengths: np.ndarray) -> np.ndarray:
    """0, 1, ... up to each length in turn."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def run_tree(model: Any, ids: Tensor, layout: TreeLayout, wanted: Tensor) -> Tensor:
    """The last hidden states, [wanted, width], of a model that has been switched to IMPLEMENTATION."""
    output = model.base_model(
        input_ids=ids[None], position_ids=layout.positions, use_cache=False, tree_layout=layout, wanted_tokens=wanted
    )
    return output[0][0].index_select(0, wanted)


def _tree_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_layout: TreeLayout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return tree_layout.attend(id(module), query, key, value, scale, sliding_window, softcap), None


AttentionInterface.register(IMPLEMENTATION, _tree_attention)
