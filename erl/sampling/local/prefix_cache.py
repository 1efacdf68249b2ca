"""Keys and values of every distinct token, in a tree with one slot a token; and recurrent states after some."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from erl.models.tree.segments import Snapshots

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


class StateCache:
    """One state is as large as the keys and values of hundreds of tokens, so few tokens have one.

    A running request has one, after its newest token, which it replaces at every step. The others stay until their room
    is needed, the least recently used going first.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        self._rows: OrderedDict[int, int] = OrderedDict()  # slot -> row of storage, from the first to go
        self._free = list(reversed(range(self.capacity)))
        self._passing: set[int] = set()  # slots whose states only running requests need
        self._reply_ends: set[int] = set()
        self._storage: dict[tuple[int, str], Tensor] = {}

    def __contains__(self, slot: int) -> bool:
        return slot in self._rows

    def ends_a_reply(self, slot: int) -> bool:
        return slot in self._reply_ends

    def keep_for_next_turn(self, slot: int) -> None:
        self._passing.discard(slot)
        self._reply_ends.add(slot)

    def forget(self, slots: Iterable[int]) -> None:
        for slot in self._rows.keys() & slots:
            self._free.append(self._rows.pop(slot))
            self._passing.discard(slot)
            self._reply_ends.discard(slot)

    def plan(self, continued: Iterable[int], newest: Sequence[int], shared: Sequence[int]) -> Snapshots:
        """For a pass that continues from some slots. It must save states after `newest`, and may after `shared`."""
        read = {slot: self._rows[slot] for slot in continued if slot in self._rows}
        for slot in read:
            self._rows.move_to_end(slot, last=slot not in self._reply_ends)  # a next turn comes only once
        wanted = list(dict.fromkeys([*newest, *shared]))[: self.capacity]
        self.forget(self._passing.difference(wanted))
        for slot in self._rows.keys() & wanted:
            self._rows.move_to_end(slot)
        write = {}
        for slot in wanted:
            if slot not in self._rows:
                if not self._free:
                    self.forget([next(iter(self._rows))])
                write[slot] = self._rows[slot] = self._free.pop()
        self._passing = self._passing.union(write).difference(shared)
        return Snapshots(read, write, self._storage, self.capacity)
