"""Sokoban as the ERL paper has it, drawn in symbols whose meaning the agent must find out."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from erl.config.fields import setting
from erl.envs.grids import boards
from erl.envs.grids import sokoban_levels as levels
from erl.envs.grids.boards import Cell, GridGame, GridOptions, GridSuite, Layout
from erl.envs.protocol import Env
from erl.envs.suite import Split
from erl.tasks.files import Row
from erl.types import Task

_TEXT_SUFFIXES = (".txt", ".xsb", ".sok")


@dataclass(frozen=True)
class SokobanOptions(GridOptions):
    min_side: int = setting(6, "Smallest side of a generated board, walls included.", at_least=5)
    max_side: int = setting(8, "Largest side.", at_least=5, at_most=boards.MAX_SIDE)


class Sokoban(GridGame[SokobanOptions]):
    blocked_hint = "That move had no effect: a wall may be in the way, or a box that cannot be pushed."

    def set_up(self, task: Mapping[str, Any]) -> None:
        layout = task["layout"]
        self._rows, self._columns = range(len(layout)), range(len(layout[0]))
        (self.agent,) = boards.cells(layout, levels.AGENT)
        self._boxes = frozenset(boards.cells(layout, levels.BOX))
        self._goals = frozenset(boards.cells(layout, levels.GOAL))
        self._floor = frozenset(boards.cells(layout, levels.FLOOR))

    def won(self) -> bool | None:
        return True if self._boxes == self._goals else None

    def expert(self) -> list[str] | None:
        return levels.solve(self.agent, self._boxes, self._goals, self._floor)

    def move(self, move: str) -> str:
        target = boards.moved(self.agent, move)
        beyond = boards.moved(target, move)
        pushing = target in self._boxes
        if target not in self._floor or (pushing and (beyond not in self._floor or beyond in self._boxes)):
            return "changed nothing"
        self.agent = target
        if pushing:
            self._boxes = self._boxes - {target} | {beyond}
        return f"moved {self._symbol(target)}" + (f" and {self._symbol(beyond)}" if pushing else "")

    def _symbol(self, cell: Cell) -> str:
        if cell == self.agent:
            return "a" if cell in self._goals else "A"
        if cell in self._boxes:
            return "b" if cell in self._goals else "B"
        return "C" if cell in self._goals else "D" if cell in self._floor else "E"

    def picture(self) -> str:
        return "\n".join(" ".join(self._symbol((row, column)) for column in self._columns) for row in self._rows)


class SokobanSuite(GridSuite[SokobanOptions]):
    options_type = SokobanOptions
    columns = ("layout", "level", "board")

    def check(self) -> None:
        self.check_range("side")

    def tasks(self, split: Split) -> list[Task]:
        path = self.path(split)
        if path is None or path.suffix.lower() not in _TEXT_SUFFIXES:
            return super().tasks(split)
        return self.numbered(split, [{"layout": list(layout)} for layout in levels.read_levels(path, self.encoding)])

    def read_row(self, row: Row) -> dict[str, Any]:
        layout = boards.read_layout(row.need(*self.columns), row.where)
        return {"layout": list(levels.checked_level(layout, row.where))}

    def make(self) -> Env:
        return Sokoban(self.options, self.source.max_turns)

    def draw(self, rng: random.Random) -> Layout | None:
        side = rng.randint(self.options.min_side, self.options.max_side)
        return levels.draw_level(rng, side, self.options.max_moves)
