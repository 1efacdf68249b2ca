"""The states of recurrent layers after chosen tokens of the prefix cache."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from torch import Tensor

from erl.models.tree.segments import Snapshots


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
