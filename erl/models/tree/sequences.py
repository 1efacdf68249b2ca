"""The tree as one call of the flash kernel for sequences of varied lengths.

Each chain is a sequence: its own tokens are the queries, and its path is the keys. The kernel puts the diagonal of its
causal mask at the last key, which is where a chain's own tokens stand.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from erl.models.tree.chains import Chain
from erl.system.cuda import to_device

# torch 2.11 takes grouped heads without being told.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class Sequences:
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
