"""Keys and values of every distinct token, held once, in a tree with one slot a token."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

ROOT = -1
LONG_ROOT = -2  # of tokens that are read with LongRoPE's long frequencies
_FREE = np.iinfo(np.int64).max


class PrefixCache:
    """Holds at most `capacity` tokens. Storage grows as it is needed, and the least recently used tokens go first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._storage: dict[int, tuple[Tensor, Tensor]] = {}
        self._room = 0  # slots that storage is allocated with; kept, as the next step will need about as many
        self.clear()

    def clear(self) -> None:
        self._slots: dict[tuple[int, int], int] = {}  # (parent's slot, token) -> slot
        self._edges: list[tuple[int, int]] = []  # the inverse
        self._free: list[int] = []
        self._used_at = np.zeros(0, np.int64)
        self._clock = 0
        self._storage.clear()

    @property
    def size(self) -> int:
        """One more than the highest slot."""
        return len(self._edges)

    @property
    def available(self) -> int:
        return self.capacity - len(self._slots)

    def find(self, parent: int, tokens: Iterable[int]) -> list[int]:
        """The slots of as many of `tokens` as are cached below `parent`."""
        path = []
        for token in tokens:
            parent = self._slots.get((parent, token), ROOT)
            if parent == ROOT:
                break
            path.append(parent)
        return path

    def insert(self, parent: int, tokens: Iterable[int]) -> list[int]:
        """New slots for tokens that are not cached. The caller must `store` their keys and values."""
        path = []
        for token in tokens:
            edge = (parent, token)
            if self._free:
                parent = self._free.pop()
                self._edges[parent] = edge
            else:
                parent = len(self._edges)
                self._edges.append(edge)
            self._slots[edge] = parent
            path.append(parent)
        return path

    def touch(self, path: np.ndarray) -> None:
        """Mark a whole path as used. So a token is never older than its descendants, and eviction leaves a tree."""
        if len(self._used_at) < self.size:
            self._used_at = np.concatenate([self._used_at, np.full(self.size, _FREE)])
        self._clock += 1
        self._used_at[path] = self._clock

    def evict(self, wanted: int, keep: Iterable[np.ndarray]) -> list[int]:
        """Try to make `wanted` slots available, without losing the paths in `keep`. Returns those freed."""
        before = self._clock
        for path in keep:
            self.touch(path)
        ages = np.sort(self._used_at[self._used_at <= before])
        if not len(ages):
            return []
        count = max(wanted - self.available, self.capacity // 8, 1)  # in bulk, to do this seldom
        doomed = np.flatnonzero(self._used_at <= ages[:count][-1])[::-1].tolist()
        self._used_at[doomed] = _FREE
        for slot in doomed:
            del self._slots[self._edges[slot]]
        self._free += doomed
        return doomed

    def store(self, slots: Tensor, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Write a layer's new keys and values, [tokens, heads, width]. Returns all that the layer holds."""
        if self._room < self.size:
            self._room = min(self.capacity, self.size * 3 // 2)
        held = self._storage.get(layer)
        if held is None or len(held[0]) < self._room:
            grown = tuple(
                torch.zeros(self._room, *new.shape[1:], dtype=new.dtype, device=new.device) for new in (keys, values)
            )
            for old, new in zip(held or (), grown, strict=False):
                new[: len(old)] = old
            held = self._storage[layer] = (grown[0], grown[1])
        return held[0].index_copy_(0, slots, keys), held[1].index_copy_(0, slots, values)
