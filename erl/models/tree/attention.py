"""Attention over a prefix tree, for every model that uses transformers' attention interface.

The model runs on one flat sequence that holds each distinct token once. A `Chain` says which keys a run of those
tokens attends to. A long chain gets an attention call of its own, over its own path only, so the cost follows the
rows' lengths and not the square of the batch. Short chains are merged into blocks, to save calls.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from erl.models.tree import cpu_attention
from erl.models.tree.chains import Chain, merge_chains
from erl.models.tree.rotary import mark_long
from erl.models.tree.segments import Segments, Snapshots
from erl.system.cuda import to_device

IMPLEMENTATION = "erl_tree"

_FEW_QUERIES = 96  # up to here, the query heads that share a key head are stacked into one taller matrix
_CAUSAL_SLACK = 256  # keys beyond the diagonal that the CPU's causal kernel reads for a query, on average
_VARLEN_KEYS = 4  # times the keys that blocks gather, beyond which a path for each chain takes too much memory
_ALIGNMENT = 8  # the fused kernels take heads whose width is a multiple of this

# (layer, new keys, new values) -> all the keys and values that paths refer to, each [slots, heads, width]
Store = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]

# torch 2.11 takes grouped heads without being told.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class Scoring(NamedTuple):
    """How one layer weighs its keys."""

    scale: float
    window: int | None = None
    cap: float | None = None
    sinks: Tensor | None = None  # [heads] the score of a key with no value, which every query sees


class TreeLayout:
    """How the tokens of one forward pass attend. With a `store`, paths index a cache, and not the pass's own tokens.

    Layers whose heads have the `varlen_width` take one call of that kernel, in place of one for each block.
    """

    def __init__(
        self,
        chains: Sequence[Chain],
        size: int,
        device: torch.device,
        store: Store | None = None,
        snapshots: Snapshots | None = None,
        varlen_width: int | None = None,
    ) -> None:
        self._chains = chains
        self._snapshots = snapshots or Snapshots()
        self._device = device
        self._store = store
        self._size = size
        self._blocks = merge_chains(chains, size, "cuda" if device.type == "cuda" else "cpu")
        self._masks: dict[tuple[int, int | None, int, bool], Tensor] = {}
        self._mask_strips: dict[tuple[int, int | None, bool], cpu_attention.Strips] = {}
        self.windows: set[int | None] = set()  # that the model's layers asked for
        counts = np.array([chain.queries for chain in chains])
        positions = _counting(counts) + np.repeat([len(path) - count for path, count in chains], counts)
        self.positions = to_device(positions, device)[None]

        self._span: slice | None = None  # reading a dense stretch of keys in place beats copying a part of it
        block = self._blocks[0]
        if len(self._blocks) == 1 and len(block.chains) > 1:
            low = int(block.keys.min())
            high = int(block.keys.max()) + 1
            if high - low <= 1.5 * len(block.keys):
                self._span = slice(low, high)
                block.keys = np.arange(low, high)
        self._key_index = to_device(np.concatenate([block.keys for block in self._blocks]), device)
        has_few_keys = sum(len(chain.path) for chain in chains) <= _VARLEN_KEYS * len(self._key_index)
        self._varlen_width = varlen_width if has_few_keys else None

    @functools.cached_property
    def _sequences(self) -> Sequences:
        return Sequences(self._chains, self._device)

    @functools.cached_property
    def segments(self) -> Segments:
        """The same tree, for recurrent layers."""
        return Segments(self._chains, self._snapshots, self._device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """From [1, heads, tokens, width] inputs, as models pass them, to a [1, tokens, heads, width] output."""
        scale, window, cap, sinks = scoring
        self.windows.add(window)
        dtype = value.dtype  # under autocast, rotary embeddings have widened the other two
        query = query.to(dtype)
        key, value = (each[0].transpose(0, 1).to(dtype) for each in (key, value))
        if self._store is not None:
            key, value = self._store(layer, key, value)
        if query.shape[-1] == value.shape[-1] == self._varlen_width and cap is None and sinks is None:
            return self._sequences.attend(query[0].transpose(0, 1), key, value, scale, window)[None]
        if self._span is not None:
            key, value = (each[self._span] for each in (key, value))
        else:
            key, value = (each.index_select(0, self._key_index) for each in (key, value))
        key, value = (each.transpose(0, 1)[None] for each in (key, value))
        attend = self._attend_block if sinks is None else self._attend_with_sinks
        if len(self._blocks) == 1:
            return attend(0, query, key, value, scoring).transpose(1, 2).contiguous()
        widths = [len(block.keys) for block in self._blocks]
        heights = [block.queries for block in self._blocks]
        parts = zip(query.split(heights, 2), key.split(widths, 2), value.split(widths, 2), strict=True)
        outputs = [attend(index, queries, keys, values, scoring) for index, (queries, keys, values) in enumerate(parts)]
        return torch.cat([output.transpose(1, 2) for output in outputs], 1)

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
        if cap is None and cpu_attention.suits(query, width):
            return cpu_attention.attend_by_products(query, key, value, self._strips(index, scoring, query.dtype), scale)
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

    def _strips(self, index: int, scoring: Scoring, dtype: torch.dtype) -> cpu_attention.Strips:
        name = (index, scoring.window, scoring.sinks is None)
        if name not in self._mask_strips:
            self._mask_strips[name] = cpu_attention.in_strips(self._mask(index, scoring, 1, dtype))
        return self._mask_strips[name]

    def _mask(self, index: int, scoring: Scoring, repeats: int, dtype: torch.dtype) -> Tensor:
        """The block's additive mask, [repeats x queries, keys], built once for all layers."""
        window = scoring.window
        name = (index, window, repeats, scoring.sinks is None)
        if name not in self._masks:
            block = self._blocks[index]
            column = np.empty(self._size, np.int64)
            column[block.keys] = np.arange(len(block.keys))
            members = np.arange(len(block.chains))
            lengths = np.array([len(path) for path, _ in block.chains])
            depths = np.full((len(members), len(block.keys)), np.iinfo(np.int32).max, np.int32)  # off the path
            columns = column[np.concatenate([path for path, _ in block.chains])]
            depths[np.repeat(members, lengths), columns] = _counting(lengths)
            first = sum(earlier.queries for earlier in self._blocks[:index])
            own = self.positions[0, first : first + block.queries, None].int()
            rows = to_device(np.repeat(members, [chain.queries for chain in block.chains]), self._device)
            seen = to_device(depths, self._device).index_select(0, rows)
            hidden = seen > own if window is None else (seen > own) | (seen <= own - window)
            mask = torch.zeros(hidden.shape, dtype=dtype, device=self._device).masked_fill_(hidden, -torch.inf)
            if scoring.sinks is not None:
                mask = pad(mask, (1, 0))
            self._masks[name] = mask.repeat(repeats, 1) if repeats > 1 else mask
        return self._masks[name]


def _counting(lengths: np.ndarray) -> np.ndarray:
    """0, 1, ... up to each length in turn."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def run_tree(
    model: Any,
    ids: Tensor,
    layout: TreeLayout,
    wanted: Tensor,
    long: Tensor | None = None,
    distinct: Tensor | None = None,
) -> Tensor:
    """The last hidden states, [wanted, width], of a model on the fast path. For `long`, see `mark_long`.

    `distinct` is `wanted.unique()`, which on a GPU would make the host wait.
    """
    positions = mark_long(layout.positions, long)
    output = model.base_model(
        input_ids=ids[None],
        position_ids=positions,
        use_cache=False,
        tree_layout=layout,
        wanted_tokens=(wanted, distinct),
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
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return tree_layout.attend(id(module), query, key, value, Scoring(scale, sliding_window, softcap, s_aux)), None


AttentionInterface.register(IMPLEMENTATION, _tree_attention)


class Sequences:
    """The tree as one call of the flash kernel for sequences of varied lengths.

    Each chain is a sequence: its own tokens are the queries, and its path is the keys. The kernel puts the diagonal of
    its causal mask at the last key, which is where a chain's own tokens stand.
    """

    def __init__(self, chains: Sequence[Chain], device: torch.device) -> None:
        queries = [chain.queries for chain in chains]
        keys = [len(chain.path) for chain in chains]
        self._key_index = to_device(np.concatenate([chain.path for chain in chains]), device)
        self._starts = [to_device(np.cumsum([0, *each], dtype=np.int32), device) for each in (queries, keys)]
        self._longest = (max(queries), max(keys))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """All are [tokens, heads, width]."""
        key = key.index_select(0, self._key_index)
        value = value.index_select(0, self._key_index)
        earlier = -1 if window is None else window - 1
        arguments = (query.contiguous(), key, value, *self._starts, *self._longest)
        return varlen_attn(*arguments, scale=scale, window_size=(earlier, 0), **_GROUPED)  # type: ignore
