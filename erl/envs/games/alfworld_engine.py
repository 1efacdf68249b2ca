"""Plays ALFWorld games on TextWorld's PDDL engine, many at once in one thread.

The stock environment parses a game on every load and again on every reset, and needs a copy of the native library
for each game in progress. Here a game is parsed once. The process has one library, and an attempt that finds another's
position in it loads its own: a few milliseconds.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gzip
import hashlib
import json
import os
import re
import sys
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fast_downward
from textworld.envs.pddl.logic import Atom, GameLogic, PddlState
from textworld.generator.game import EntityInfo

from erl.envs.games.textworld_internals import copy_of_state, facts_named, forget_interned_facts, starting_state
from erl.errors import InputError
from erl.system.files import cache_folder, write_atomically

_KEPT_GAMES = 16  # so that a retry finds its game still parsed
_PLACING = re.compile(r"(?:put|move) (.+?) (?:in/on|into|onto|in|on|to) (.+)")

_FORMAT = 1
_TASK = re.compile(r'(?<=")Your task is to: [\w ,.\'-]*(?=")')  # all that the grammars of a release's games differ in
_TASK_MARK = "TASK_OF_THIS_GAME"


class _Library:
    """Fast Downward, which holds one position of one game."""

    def __init__(self) -> None:
        self.native = fast_downward.load_lib()
        self.holder: Play | None = None  # whose position it is


_library = functools.cache(_Library)
_logic = functools.lru_cache(4)(GameLogic)  # games share their rules, once _TASK_MARK stands for their task


class Household:
    """A parsed game."""

    def __init__(self, path: Path) -> None:
        try:
            game = json.loads(path.read_bytes())
            domain = game["pddl_domain"]
            grammar = game["grammar"]
            problem = game["pddl_problem"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not an ALFWorld game ({type(error).__name__}: {error}).") from error
        forget_interned_facts()
        self.problem: str = problem
        self.logic = _logic(domain, _TASK.sub(_TASK_MARK, grammar, count=1))
        _library().holder = None
        self.start = starting_state(_library().native, self.logic, _grounded(domain, problem))
        self.entities = _entities(self.start)
        self.names = {key: entity.name for key, entity in self.entities.items()}
        self.placing: str = self.logic.actions["putobject"].template  # "move {o} to {r}", or "put {o} in/on {r}"
        self.walkthrough: list[str] = game.get("walkthrough") or []
        task = _TASK.search(grammar)
        self.intro = self.describe("#intro#", self.start, {}).replace(_TASK_MARK, task.group() if task else _TASK_MARK)
        self._commands: dict[tuple[str, ...], str] = {}

    def describe(self, rule: str, state: PddlState, mapping: dict[Any, Any]) -> str:
        variables = {placeholder.name: self.entities[variable.name] for placeholder, variable in mapping.items()}
        context = {"state": state, "facts": [], "variables": variables, "mapping": mapping}
        return self.logic.grammar.derive(rule, context | {"entity_infos": self.entities})

    def command(self, action: Any) -> str:
        """An action's words. They depend on no fact that changes, and deriving them is most of a stock step's time."""
        template = action.command_template
        used = re.findall(r"\w+", template)
        key = (template, *(variable.name for slot, variable in action.mapping.items() if slot.name in used))
        if key not in self._commands:
            self._commands[key] = self.describe(template, self.start, action.mapping)
        return self._commands[key]

    def in_own_words(self, command: str) -> str:
        """The command with this game's verb for putting a thing down."""
        placing = _PLACING.fullmatch(command)
        return self.placing.format(o=placing[1], r=placing[2]) if placing else command

    @functools.cached_property
    def plan(self) -> list[str] | None:
        """Commands that were seen to win: the stored walkthrough, else the planner's."""
        stored = [" ".join(self.names.get(word, word) for word in command.split()) for command in self.walkthrough]
        return self._winning(stored) or self._winning(Play(self).search())

    def _winning(self, commands: list[str]) -> list[str] | None:
        play = Play(self)
        done = []
        for command in map(self.in_own_words, commands):
            if play.act(command) is not None:
                done.append(command)
            if play.won:
                return done
        return None


load_household = functools.lru_cache(_KEPT_GAMES)(Household)


class Play:
    """One attempt's position in a household."""

    def __init__(self, household: Household) -> None:
        self.household = household
        self._applied: list[tuple[int, int]] = []  # each operator's id and its count of effects
        self._state = copy_of_state(household.start)
        self._take_library()
        self._look()

    @property
    def commands(self) -> list[str]:
        return sorted(self._actions)

    def facts(self, predicate: str) -> list[tuple[str, ...]]:
        """The arguments of each true fact with this predicate, as players name them."""
        names = self.household.names
        found = facts_named(self._state, predicate)
        return sorted(tuple(names.get(thing.name, thing.name) for thing in fact.arguments) for fact in found)

    def act(self, command: str) -> str | None:
        """What happens, or None if the command is not admissible."""
        if (action := self._actions.get(command)) is None:
            return None
        self._take_library()
        self._applied.append((action.id, len(self._state.apply(action))))
        self._look()
        return self.household.describe(action.feedback_rule, self._state, action.mapping)

    def search(self) -> list[str]:
        """The planner's commands from here. It knows where everything is."""
        self._take_library()
        _, sas = _translated(self.household.logic.domain, self.household.problem, optimize=True)
        _library().native.load_sas_replan(sas.encode())
        return self._state.replan(self.household.entities)

    def _take_library(self) -> None:
        library = _library()
        if library.holder is not self:
            library.native.load_sas(self._state.sas.encode())
            for operator, effects in self._applied:
                library.native.apply_operator(operator, (Atom * effects)())
            library.holder = self

    def _look(self) -> None:
        self.won = bool(self._state.check_goal())
        self._actions: dict[str, Any] = {}
        for action in self._state.all_applicable_actions():
            self._actions.setdefault(self.household.command(action), action)


def _entities(state: PddlState) -> dict[str, EntityInfo]:
    """Every thing in the game under the name that players see, such as `mug 2`."""
    entities = {thing.name: EntityInfo(thing.name, thing.type) for fact in state.facts for thing in fact.arguments}
    demangler = _demangler_class()(game_infos=entities)
    for entity in entities.values():
        entity.name = demangler.demangle_alfred_name(entity.id)
        entity.definite = "the"
        entity.indefinite = "a"
    return entities


@functools.cache
def _demangler_class() -> Any:
    """Importing alfworld creates the folder that ALFWORLD_DATA names, so that names one that exists meanwhile."""
    given = os.environ.get("ALFWORLD_DATA")
    os.environ["ALFWORLD_DATA"] = tempfile.gettempdir()
    try:
        from alfworld.agents.utils.misc import Demangler
    finally:
        del os.environ["ALFWORLD_DATA"]
        if given is not None:
            os.environ["ALFWORLD_DATA"] = given
    return Demangler


@dataclass(frozen=True)
class Grounded:
    """A game with its variables filled in. JSON can hold it."""

    sas: str  # every position and move, in Fast Downward's format
    supertypes: dict[str, list[str]]
    object_types: dict[str, str]
    parameters: dict[str, list[list[str]]]  # for each action, the name and type of each
    facts: list[list[str]]  # at the start, each a predicate and its arguments


def _grounded(domain: str, problem: str) -> Grounded:
    """Grounding is slow, so it is kept in the cache. One that is damaged or cannot be written only costs time."""
    digest = hashlib.sha256(json.dumps([domain, problem]).encode()).hexdigest()
    path = cache_folder() / "alfworld-parsed" / f"v{_FORMAT}-{digest[:32]}.json.gz"
    with contextlib.suppress(OSError, EOFError, zlib.error, ValueError, TypeError):
        return Grounded(**json.loads(gzip.decompress(path.read_bytes())))
    game = _ground(domain, problem)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, gzip.compress(json.dumps(dataclasses.asdict(game)).encode(), compresslevel=4))
    return game


def _ground(domain: str, problem: str) -> Grounded:
    task, sas = _translated(domain, problem, optimize=False)
    atoms = [each for each in task.init if getattr(each, "predicate", "=") != "="]  # and no distances
    return Grounded(
        sas,
        supertypes={type_.name: list(type_.supertype_names) for type_ in reversed(task.types)},  # `object` is in twice
        object_types={thing.name: thing.type_name for thing in task.objects},
        parameters={
            action.name: [[each.name, each.type_name] for each in action.parameters] for action in task.actions
        },
        facts=[[atom.predicate, *atom.args] for atom in atoms],
    )


def _translated(domain: str, problem: str, *, optimize: bool) -> tuple[Any, str]:
    """`optimize` leaves out what cannot matter to the game's goal."""
    argv = sys.argv  # which the translator overwrites
    try:
        return fast_downward.pddl2sas(domain, problem, optimize=optimize)
    finally:
        sys.argv = argv
