"""Which tasks a step draws: a function of the seed and the step alone."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from erl.system.seeds import stable_seed

T = TypeVar("T")


class Schedule(Generic[T]):
    """Goes through each source in an order that is shuffled anew for every pass, drawing on sources by weight."""

    def __init__(
        self, items: Mapping[str, Sequence[T]], weights: Mapping[str, float], per_step: int, seed: int
    ) -> None:
        self._items = {name: members for name, members in items.items() if members}
        self._weights = {name: weights.get(name, 1.0) for name in self._items}
        self.per_step = per_step
        self._seed = seed
        self._orders: dict[str, tuple[int, list[int]]] = {}

    def at(self, step: int) -> list[T]:
        before = self._shares((step - 1) * self.per_step)
        after = self._shares(step * self.per_step)
        return [self._item(name, draw) for name in self._items for draw in range(before[name], after[name])]

    def _shares(self, draws: int) -> dict[str, int]:
        """How many of the first `draws` go to each source. No share ever shrinks as `draws` grows."""
        shares = {}
        weight_left = list(self._weights.values())
        for name, weight in self._weights.items():
            shares[name] = math.floor(draws * (weight / sum(weight_left)) + 0.5)
            draws -= shares[name]
            del weight_left[0]
        return shares

    def _item(self, name: str, draw: int) -> T:
        items = self._items[name]
        epoch, index = divmod(draw, len(items))
        if self._orders.get(name, (None,))[0] != epoch:
            self._orders[name] = (epoch, shuffled(range(len(items)), self._seed, "order", name, epoch))
        return items[self._orders[name][1][index]]


def shuffled(items: Sequence[T], *key: int | str) -> list[T]:
    return random.Random(stable_seed(*key)).sample(items, len(items))
