"""A planner for ALFWorld's six task types. It sees all, and is quick enough to judge every reply."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from erl.envs.games.alfworld_engine import Household, Play

_TREATMENTS = {"isclean": ("clean", "sinkbasin"), "ishot": ("heat", "microwave"), "iscool": ("cool", "fridge")}
_HARMLESS = ("go", "open", "close", "examine", "look", "inventory", "help", "use")
_LONGEST_PLAN = 20
_LOOKS = 2  # places in which the explorer may look in vain


@dataclass(frozen=True)
class Goal:
    thing: str  # a kind, such as `mug`
    count: int
    state: str | None  # a key of _TREATMENTS
    place: str | None  # the kind of receptacle to put it in
    lamp: str | None  # or the kind of lamp to hold it under

    @classmethod
    def of(cls, household: Household) -> Goal:
        goal = household.problem.rpartition("(:goal")[2].lower()
        kinds = dict(re.findall(r"\((?:object|receptacle)type \?(\w+) (\w+)type\)", goal))
        things = [kind for variable, kind in kinds.items() if re.fullmatch(r"o\d*", variable)]
        state = next((state for state in _TREATMENTS if f"({state} " in goal), None)
        return cls("".join(things[:1]), len(things), state, kinds.get("r"), kinds.get("ot"))


class Chore(NamedTuple):
    """A command that brings the goal nearer, and the receptacle at which it works."""

    command: str
    place: str


def chores(play: Play, goal: Goal) -> list[Chore]:
    """Any one of them will do. Places that need no opening come first."""
    lying = play.facts("inreceptacle")  # a thing at the edge of two receptacles is in both
    held = next((thing for _, thing in play.facts("holds")), None)
    treated = {thing for (thing,) in play.facts(goal.state)} if goal.state else set()
    things = [(thing, place) for thing, place in lying if _kind(thing) == goal.thing]
    targets = _receptacles(play, goal.place)
    placed = [(thing, place) for thing, place in things if place in targets and (thing in treated or not goal.state)]
    if placed:  # the second of two things must join the first
        targets = [placed[0][1]]
    if held is None:
        done = {thing for thing, place in placed if place in targets}
        found = [Chore(f"take {thing} from {place}", place) for thing, place in things if thing not in done]
    elif goal.state and held not in treated:
        verb, appliance = _TREATMENTS[goal.state]
        found = [Chore(f"{verb} {held} with {place}", place) for place in _receptacles(play, appliance)]
    elif goal.lamp:
        found = [Chore(f"use {thing}", place) for thing, place in lying if _kind(thing) == goal.lamp]
    else:
        found = [Chore(play.household.placing.format(o=held, r=place), place) for place in targets]
    with_doors = _with_doors(play)
    return sorted(found, key=lambda chore: (chore.place in with_doors, len(chore.place), chore.place, chore.command))


def right_commands(play: Play, goal: Goal) -> list[str]:
    """The best of what can be done here: a chore, else opening its place, else going there."""
    found = chores(play, goal)
    possible = set(play.commands)
    for wording in ("{command}", "open {place}", "go to {place}"):
        commands = [wording.format(command=chore.command, place=chore.place) for chore in found]
        if possible.intersection(commands):
            return [command for command in commands if command in possible]
    return []


def plan_by_rules(household: Household, *, explore: bool) -> list[str] | None:
    """Commands that were seen to win.

    A model that is only shown the direct way never learns to go on when a thing is not where it looked: so `explore`.
    """
    play = Play(household)
    goal = Goal.of(household)
    looks = _look_around(play, goal) if explore else []
    plan: list[str] = []
    while not play.won:
        commands = right_commands(play, goal)
        if not commands or len(plan) == _LONGEST_PLAN:
            return None
        plan.append(commands[0])
        play.act(commands[0])
    return plan and looks + plan


def _look_around(play: Play, goal: Goal) -> list[str]:
    """Visits the most cluttered places with no door, and stops short of one that has the thing."""
    lying = play.facts("inreceptacle")
    with_doors = _with_doors(play)
    with_thing = {place for thing, place in lying if _kind(thing) == goal.thing}
    clutter = Counter(sorted(place for _, place in lying if place not in with_doors))
    looks = []
    for place, _ in clutter.most_common(_LOOKS):
        command = f"go to {place}"
        if place in with_thing or command not in play.commands:
            break
        looks.append(command)
        play.act(command)
    return looks


class Coach:
    """Finds an attempt's first mistake: a reply that does nothing, handles the wrong thing, or is a detour too many."""

    def __init__(self, play: Play, detours: int) -> None:
        self.mistake: tuple[int, str] | None = None  # its turn, and the right command there
        self._play = play
        self._goal = Goal.of(play.household)
        self._detours_left = detours  # a player who cannot see into drawers has to search

    def judge(self, turn: int, command: str | None) -> None:
        """Called before the command is played."""
        if self.mistake is not None:
            return
        right = right_commands(self._play, self._goal)
        if not right or command in right:
            return
        is_detour = command in self._play.commands and str(command).startswith(_HARMLESS)
        if is_detour and self._detours_left:
            self._detours_left -= 1
        else:
            self.mistake = (turn, right[0])


def _kind(name: str) -> str:
    return name.partition(" ")[0]


def _with_doors(play: Play) -> set[str]:
    return {place for (place,) in play.facts("openable")}


def _receptacles(play: Play, kind: str | None) -> list[str]:
    return sorted(place for place, _ in play.facts("receptacleatlocation") if _kind(place) == kind)
