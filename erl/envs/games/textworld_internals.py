"""Every use of TextWorld's private names. The extras pin its version."""

from __future__ import annotations

import copy

from mementos.core import _memento_cache
from textworld.envs.pddl.logic import PddlState


def forget_interned_facts() -> None:
    """TextWorld keeps every fact of every game for ever, in a cache with no public way to empty it.

    Emptying it is safe, as facts are compared by value.
    """
    _memento_cache.clear()


def copy_of_state(state: PddlState) -> PddlState:
    """A position that changes by itself. The public way to one parses the game again, which takes seconds."""
    copied = copy.copy(state)
    copied._facts = _copy_of_sets(state._facts)
    copied._vars_by_type = _copy_of_sets(state._vars_by_type)
    copied._vars_by_name = dict(state._vars_by_name)
    copied._var_counts = state._var_counts.copy()
    return copied


def _copy_of_sets(sets: dict[object, set[object]]) -> dict[object, set[object]]:
    copied = copy.copy(sets)  # a defaultdict stays one
    copied.update({key: set(members) for key, members in sets.items()})
    return copied
