"""Every use of TextWorld's private names. The extras pin its version."""

from __future__ import annotations

import copy
from collections import Counter, defaultdict
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from mementos.core import _memento_cache
from textworld.envs.pddl.logic import Atom, GameLogic, PddlState
from textworld.logic import Proposition, Type, Variable

if TYPE_CHECKING:
    from erl.envs.games.alfworld_engine import Grounded


def forget_interned_facts() -> None:
    """TextWorld keeps every fact of every game for ever, in a cache with no public way to empty it.

    Emptying it is safe, as facts are compared by value.
    """
    _memento_cache.clear()


def starting_state(library: Any, logic: GameLogic, game: Grounded) -> PddlState:
    """Loads the game into `library`. PddlState's constructor takes only PDDL, and grounds it twice."""
    state = PddlState.__new__(PddlState)
    state._facts = defaultdict(set)
    state._vars_by_type = defaultdict(set)
    state._vars_by_name = {}
    state._var_counts = Counter()
    state._logic = logic
    state._actions = {
        action: SimpleNamespace(parameters=[SimpleNamespace(name=name, type_name=type_) for name, type_ in parameters])
        for action, parameters in game.parameters.items()
    }
    state.downward_lib = library
    state.sas = game.sas
    state.name2type = game.object_types
    for name in sorted(game.supertypes.keys() - {type_.name for type_ in logic.types}):
        logic.types.add(Type(name, game.supertypes[name]))
    for predicate, *things in game.facts:
        state.add_fact(Proposition(predicate, [Variable(thing, game.object_types[thing]) for thing in things]))
    library.load_sas(game.sas.encode())
    atoms = (Atom * library.get_state_size())()
    library.get_state(atoms)
    derived = (atom.get_fact(game.object_types) for atom in atoms)
    state.add_facts(fact for fact in derived if not fact.is_negation)
    return state


def facts_named(state: PddlState, predicate: str) -> list[Proposition]:
    """The public ways need the arguments' types, or go through thousands of other facts."""
    return [fact for signature, facts in state._facts.items() if signature.name == predicate for fact in facts]


def copy_of_state(state: PddlState) -> PddlState:
    """A position that changes by itself. The public way to one parses the game again, which takes seconds."""
    copied = copy.copy(state)
    copied._facts = _copy_of_sets(state._facts)
    copied._vars_by_type = _copy_of_sets(state._vars_by_type)
    copied._vars_by_name = dict(state._vars_by_name)
    copied._var_counts = state._var_counts.copy()
    return copied


def _copy_of_sets(sets: dict[object, set[object]]) -> dict[object, set[object]]:
    return defaultdict(set, {key: set(members) for key, members in sets.items()})
