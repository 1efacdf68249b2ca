"""Which tasks a step draws: one class for each value of `train.task_order`."""

from __future__ import annotations

import math
import random
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic, TypeVar

from erl.system.seeds import stable_seed
from erl.types import End, Episode, Task

T = TypeVar("T")

# A task's period is the number of passes in which it is drawn once.
_PERIOD_PER_WIN = 2
_LONGEST_WON_PERIOD = 32
_LOSSES_PER_PERIOD = 16
_LONGEST_LOST_PERIOD = 4  # short, since what is learned on other tasks may soon win this one


class Schedule(Generic[T]):
    """Goes through each source in an order that is shuffled anew for every pass, drawing on sources by weight.

    It is a function of the seed and the step alone.
    """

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

    def observe(self, group: Sequence[Episode]) -> None:
        """The episodes of one draw, when a step takes them."""

    def state(self) -> dict[str, Any] | None:
        """JSON data for a checkpoint. None where the step says all."""
        return None

    def restore(self, state: Mapping[str, Any]) -> None:
        """From the `state` of any schedule, since a branch may have another, and other tasks."""

    def keep_only(self, steps: Collection[int]) -> None:
        """No other step that has been drawn will be asked for again."""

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
        return self._items[name][self._index(name, draw)]

    def _index(self, name: str, draw: int) -> int:
        items = self._items[name]
        epoch, index = divmod(draw, len(items))
        if self._orders.get(name, (None,))[0] != epoch:
            self._orders[name] = (epoch, shuffled(range(len(items)), self._seed, "order", name, epoch))
        return self._orders[name][1][index]


class AdaptiveSchedule(Schedule[Task]):
    """The same passes and shares, but a task that keeps giving no signal is left out of most passes.

    Every rank observes the same episodes, and so draws the same tasks.
    """

    def __init__(
        self, items: Mapping[str, Sequence[Task]], weights: Mapping[str, float], per_step: int, seed: int
    ) -> None:
        super().__init__(items, weights, per_step, seed)
        self._skipped = dict.fromkeys(self._items, 0)
        self._streaks: dict[str, dict[str, int]] = {name: {} for name in self._items}  # by task; see `streak_after`
        self._drawn: dict[int, list[Task]] = {}  # by step, until all of it is trained

    def at(self, step: int) -> list[Task]:
        if step not in self._drawn:
            self._drawn[step] = super().at(step)
        return self._drawn[step]

    def observe(self, group: Sequence[Episode]) -> None:
        played = [episode for episode in group if episode.first.end is not End.ERROR and not episode.first.logged]
        if not played:
            return
        task = played[0].task
        streaks = self._streaks[task.source]
        if streak := streak_after(streaks.pop(task.id, 0), played):
            streaks[task.id] = streak

    def state(self) -> dict[str, Any]:
        return {
            "skipped": dict(self._skipped),
            "streaks": {name: dict(streaks) for name, streaks in self._streaks.items()},
            "drawn": {str(step): [[task.source, task.id] for task in tasks] for step, tasks in self._drawn.items()},
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        for name in self._items:
            self._skipped[name] = state["skipped"].get(name, 0)
            self._streaks[name] = dict(state["streaks"].get(name, {}))
        known = {(name, task.id): task for name, tasks in self._items.items() for task in tasks}
        for step, keys in state["drawn"].items():
            tasks = [known[key] for key in map(tuple, keys) if key in known]
            if len(tasks) == self.per_step:
                self._drawn[int(step)] = tasks

    def keep_only(self, steps: Collection[int]) -> None:
        self._drawn = {step: tasks for step, tasks in self._drawn.items() if step in steps}

    def _item(self, name: str, draw: int) -> Task:
        tasks = self._items[name]
        while True:
            place = draw + self._skipped[name]
            index = self._index(name, place)
            turn = place // len(tasks) + index  # the index spreads tasks of one period over its passes
            if turn % period_of(self._streaks[name].get(tasks[index].id, 0)) == 0:
                return tasks[index]
            self._skipped[name] += 1


TASK_ORDERS: dict[str, type[Schedule[Task]]] = {"shuffled": Schedule, "adaptive": AdaptiveSchedule}


def streak_after(streak: int, group: Sequence[Episode]) -> int:
    """A task's first attempts in a row that won, or less than 0 for those that lost.

    A group with any signal ends the streak: rewards that differ, or a retry that won.
    """
    attempts = [attempt for episode in group for attempt in episode.attempts if attempt.end is not End.ERROR]
    if len({(attempt.success, attempt.reward) for attempt in attempts}) > 1:
        return 0
    return max(streak, 0) + len(group) if attempts[0].success else min(streak, 0) - len(group)


def period_of(streak: int) -> int:
    if streak > 0:
        return min(_PERIOD_PER_WIN * streak, _LONGEST_WON_PERIOD)
    return min(1 + -streak // _LOSSES_PER_PERIOD, _LONGEST_LOST_PERIOD)


def shuffled(items: Sequence[T], *key: int | str) -> list[T]:
    return random.Random(stable_seed(*key)).sample(items, len(items))
