"""FrozenLake as the ERL paper has it: not slippery, drawn in symbols whose meaning the agent must find out."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from erl.config.fields import setting
from erl.envs.grids import boards
from erl.envs.grids.boards import GridGame, GridOptions, GridSuite, Layout
from erl.envs.protocol import Env
from erl.errors import InputError
from erl.tasks.files import Row

_MARKS = {"S": "start", "G": "goal", "H": "hole", "F": "floor"}  # in task files, as in Gymnasium


@dataclass(frozen=True)
class FrozenLakeOptions(GridOptions):
    min_side: int = setting(2, "Smallest side of a generated board.", at_least=2)
    max_side: int = setting(9, "Largest side.", at_least=2, at_most=boards.MAX_SIDE)
    min_floor: float = setting(0.6, "Least chance that a cell is floor and not a hole.", above=0, at_most=1)
    max_floor: float = setting(0.85, "Greatest such chance.", above=0, at_most=1)
    symbols: str = setting(
        "ABCD", "What is shown for agent, goal, hole and floor, unless a task has its own `symbols`."
    )


class FrozenLake(GridGame[FrozenLakeOptions]):
    blocked_hint = "That move had no effect: you stayed where you were, at the edge of the grid."

    def set_up(self, task: Mapping[str, Any]) -> None:
        layout = task["layout"]
        self._symbols = dict(zip(_MARKS, task.get("symbols") or self.options.symbols, strict=True))
        (self.agent,) = boards.cells(layout, "S")
        self._layout = [line.replace("S", "F") for line in layout]

    def move(self, move: str) -> str:
        row, column = boards.moved(self.agent, move)
        if not (0 <= row < len(self._layout) and 0 <= column < len(self._layout[0])):
            return "changed nothing"
        self.agent = (row, column)
        return f"moved {self._symbols['S']} onto {self._symbols[self._layout[row][column]]}"

    def won(self) -> bool | None:
        row, column = self.agent
        return {"G": True, "H": False}.get(self._layout[row][column])

    def expert(self) -> list[str] | None:
        (goal,) = boards.cells(self._layout, "G")
        walk = boards.walks(self.agent, set(boards.cells(self._layout, "FG"))).get(goal)
        return None if walk is None else list(walk)

    def picture(self) -> str:
        rows = [[self._symbols[mark] for mark in line] for line in self._layout]
        rows[self.agent[0]][self.agent[1]] = self._symbols["S"]
        return "\n".join(map(" ".join, rows))


class FrozenLakeSuite(GridSuite[FrozenLakeOptions]):
    options_type = FrozenLakeOptions
    columns = ("layout", "desc", "board", "map")

    def check(self) -> None:
        self.check_range("side")
        self.check_range("floor")
        _check_symbols(self.options.symbols, f"{self.key}.options.symbols")

    def read_row(self, row: Row) -> dict[str, Any]:
        lines = boards.read_layout(row.need(*self.columns), row.where)
        layout = tuple("".join(line.split()).upper() for line in lines)
        boards.check_marks(layout, _MARKS, row.where)
        if len(set(map(len, layout))) > 1:
            raise InputError(f"{row.where}: the board's rows differ in length.")
        starts, goals = boards.cells(layout, "S"), boards.cells(layout, "G")
        if len(starts) != 1 or len(goals) != 1:
            raise InputError(f"{row.where}: a board needs one S and one G, not {len(starts)} and {len(goals)}.")
        if goals[0] not in boards.walks(starts[0], set(boards.cells(layout, "FG"))):
            raise InputError(f"{row.where}: holes cut S off from G, so the board cannot be won.")
        if (symbols := row.find("symbols")) is None:
            return {"layout": list(layout)}
        _check_symbols(str(symbols), f"{row.where}: symbols")
        return {"layout": list(layout), "symbols": str(symbols)}

    def make(self) -> Env:
        return FrozenLake(self.options, self.source.max_turns)

    def draw(self, rng: random.Random) -> Layout | None:
        options = self.options
        side, floor = rng.randint(options.min_side, options.max_side), rng.uniform(options.min_floor, options.max_floor)
        for _ in range(100):  # at the same side, or large boards, which fail more often, would be rare
            marks = ["F" if rng.random() < floor else "H" for _ in range(side * side)]
            start, goal = rng.sample(range(side * side), 2)
            marks[start], marks[goal] = "S", "G"
            if _within_reach(marks, side, start, options.max_moves):
                text = "".join(marks)
                return tuple(text[row : row + side] for row in range(0, side * side, side))
        return None


def _within_reach(marks: list[str], side: int, start: int, moves: int) -> bool:
    """A search over flat indices, as ten thousand boards must be drawn within a `--dry-run`."""
    unseen, frontier = marks.copy(), [start]
    while frontier and moves:
        reached = []
        for cell in frontier:
            column = cell % side
            for target in (cell - side, cell + side, cell - (column > 0), cell + (column < side - 1)):
                if 0 <= target < len(unseen) and unseen[target] in "FG":
                    if unseen[target] == "G":
                        return True
                    unseen[target] = "H"
                    reached.append(target)
        frontier, moves = reached, moves - 1
    return False


def _check_symbols(symbols: str, where: str) -> None:
    if len(symbols) != 4 or len(set(symbols) - {" "}) != 4 or not symbols.isprintable():
        raise InputError(f"{where} must be four different characters (agent, goal, hole, floor), not {symbols!r}.")
