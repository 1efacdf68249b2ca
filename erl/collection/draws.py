"""Places in the schedule of tasks, and what a checkpoint keeps of those that are begun and not trained."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

FORMAT = 1

FeedState = dict[str, Any] | None


class Draw(NamedTuple):
    """It names a task and seeds its group, whichever step trains it."""

    step: int
    slot: int


def draws_of(step: int, per_step: int) -> list[Draw]:
    return [Draw(step, slot) for slot in range(per_step)]


def state_of(untrained: Sequence[Draw]) -> FeedState:
    """`untrained` is none, or one batch: all that is left of the schedule up to the end of the next step."""
    return {"format": FORMAT, "untrained": [list(draw) for draw in untrained]} if untrained else None


def untrained_in(state: FeedState, per_step: int) -> list[Draw]:
    """None for a branch with another size of batch, whose schedule has other places."""
    draws = [Draw(*place) for place in state["untrained"]] if state else []
    return draws if len(draws) == per_step else []
