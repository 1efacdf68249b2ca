"""Sokoban as the ERL paper has it, drawn in symbols whose meaning the agent must find out."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from erl.config.fields import setting
from erl.envs.actions import read_word
from erl.envs.grids import boards
from erl.envs.grids import sokoban_levels as levels
from erl.envs.grids.boards import HAD_EFFECT, MOVES, NO_MOVE, Cell, GridOptions, Layout, Screen
from erl.envs.protocol import Env, Start, Step
from erl.envs.suite import Split, Suite
from erl.tasks.files import read_rows
from erl.types import Task

_BLOCKED = "That move had no effect: a wall may be in the way, or a box that cannot be pushed."
_COLUMNS = ("layout", "level", "board")
_TEXT_SUFFIXES = (".txt", ".xsb", ".sok")


@dataclass(frozen=True)
class SokobanOptions(GridOptions):
    min_side: int = setting(6, "Smallest side of a generated board, walls included.", at_least=5)
    max_side: int = setting(8, "Largest side.", at_least=5, at_most=boards.MAX_SIDE)


class Sokoban(Env):
    def __init__(self, options: SokobanOptions, max_turns: int) -> None:
        self._options = options
        self._max_turns = max_turns

    def reset(self, task: Mapping[str, Any]) -> Start:
        layout = task["layout"]
        self._rows, self._columns = range(len(layout)), range(len(layout[0]))
        (self._agent,) = boards.cells(layout, levels.AGENT)
        self._boxes = frozenset(boards.cells(layout, levels.BOX))
        self._goals = frozenset(boards.cells(layout, levels.GOAL))
        self._floor = frozenset(boards.cells(layout, levels.FLOOR))
        self._screen = Screen(self._options, self._max_turns)
        return Start(boards.system_prompt(self._options), self._screen.at_start(self._picture()))

    def step(self, text: str) -> Step:
        move = read_word(text, tuple(MOVES))
        if move is None:
            return Step(self._screen.after_no_move(self._picture()), feedback=f"The game was not won. {NO_MOVE}")
        before = self._agent
        event = f"The last action, {move}, {self._move(move)}"
        if self._boxes == self._goals:
            return Step(f"{self._picture()}\nYou won.", 1.0, True, True, f"{event}, and that won the game.")
        observation = self._screen.after_move(self._picture(), _BLOCKED if self._agent == before else HAD_EFFECT)
        return Step(observation, feedback=f"The game was not won. {event}.")

    def expert(self) -> list[str] | None:
        return levels.solve(self._agent, self._boxes, self._goals, self._floor)

    def _move(self, move: str) -> str:
        """Make the move, and say what the picture shows of it."""
        target = boards.moved(self._agent, move)
        beyond = boards.moved(target, move)
        pushing = target in self._boxes
        if target not in self._floor or (pushing and (beyond not in self._floor or beyond in self._boxes)):
            return "changed nothing"
        self._agent = target
        if pushing:
            self._boxes = self._boxes - {target} | {beyond}
        return f"moved {self._symbol(target)}" + (f" and {self._symbol(beyond)}" if pushing else "")

    def _symbol(self, cell: Cell) -> str:
        if cell == self._agent:
            return "a" if cell in self._goals else "A"
        if cell in self._boxes:
            return "b" if cell in self._goals else "B"
        return "C" if cell in self._goals else "D" if cell in self._floor else "E"

    def _picture(self) -> str:
        return "\n".join(" ".join(self._symbol((row, column)) for column in self._columns) for row in self._rows)


class SokobanSuite(Suite[SokobanOptions]):
    options_type = SokobanOptions

    def read_options(self) -> SokobanOptions:
        options = super().read_options()
        boards.check_range(options, "side", self.key)
        return options

    def tasks(self, split: Split) -> list[Task]:
        path = self.path(split)
        if path is None:
            layouts = boards.generate(self._draw, self.options, split, self.seed, self.key)
        elif path.suffix.lower() in _TEXT_SUFFIXES:
            layouts = levels.read_levels(path, self.encoding)
        else:
            layouts = [
                levels.checked_level(boards.read_layout(row.need(*_COLUMNS), row.where), row.where)
                for row in read_rows(path, _COLUMNS, self.encoding)
            ]
        return [Task(f"{split}-{number}", self.name, {"layout": list(layout)}) for number, layout in enumerate(layouts)]

    def make(self) -> Env:
        return Sokoban(self.options, self.source.max_turns)

    def _draw(self, rng: random.Random) -> Layout | None:
        side = rng.randint(self.options.min_side, self.options.max_side)
        return levels.draw_level(rng, side, self.options.max_moves)
