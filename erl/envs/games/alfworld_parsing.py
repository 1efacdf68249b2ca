"""Turns an ALFWorld game's PDDL into what its engine runs. That is slow, so the result is kept in the cache."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gzip
import hashlib
import json
import re
import sys
import zlib
from dataclasses import dataclass
from typing import Any

import fast_downward
from textworld.envs.pddl.logic import GameLogic

from erl.system.files import cache_folder, write_atomically

_FORMAT = 1
_TASK = re.compile(r'(?<=")Your task is to: [\w ,.\'-]*(?=")')  # all that the grammars of a release's games differ in
TASK_MARK = "TASK_OF_THIS_GAME"


@dataclass(frozen=True)
class Grounded:
    """A game with its variables filled in. JSON can hold it."""

    sas: str  # every position and move, in Fast Downward's format
    supertypes: dict[str, list[str]]
    object_types: dict[str, str]
    parameters: dict[str, list[list[str]]]  # for each action, the name and type of each
    facts: list[list[str]]  # at the start, each a predicate and its arguments


def grounded(domain: str, problem: str) -> Grounded:
    """From the cache. One that is damaged or cannot be written only costs time."""
    digest = hashlib.sha256(json.dumps([domain, problem]).encode()).hexdigest()
    path = cache_folder() / "alfworld-parsed" / f"v{_FORMAT}-{digest[:32]}.json.gz"
    with contextlib.suppress(OSError, EOFError, zlib.error, ValueError, TypeError):
        return Grounded(**json.loads(gzip.decompress(path.read_bytes())))
    game = _ground(domain, problem)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, gzip.compress(json.dumps(dataclasses.asdict(game)).encode(), compresslevel=4))
    return game


def sas_for_search(domain: str, problem: str) -> str:
    """The game without what cannot matter to its goal."""
    return _translated(domain, problem, optimize=True)[1]


def logic_and_task(domain: str, grammar: str) -> tuple[GameLogic, str]:
    """Rules that games share, and the sentence for which their text has TASK_MARK."""
    task = _TASK.search(grammar)
    return _logic(domain, _TASK.sub(TASK_MARK, grammar, count=1)), task.group() if task else TASK_MARK


_logic = functools.lru_cache(4)(GameLogic)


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
    argv = sys.argv  # which the translator overwrites
    try:
        return fast_downward.pddl2sas(domain, problem, optimize=optimize)
    finally:
        sys.argv = argv
