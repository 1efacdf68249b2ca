"""FrozenLake as the ERL paper has it: not slippery, drawn in symbols whose meaning the agent must find out."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from erl.config.fields import setting
from erl.envs.actions import read_word
from erl.envs.grids import boards
from erl.envs.grids.boards import HAD_EFFECT, MOVES, NO_MOVE, GridOptions, Layout, Screen
from erl.envs.protocol import Env, Start, Step
from erl.envs.suite import Split, Suite
from erl.errors import InputError
from erl.tasks.files import Row, read_rows
from erl.types import Task

_MARKS = {"S": "start", "G": "goal", "H": "hole", "F": "floor"}  # in task files, as in Gymnasium
_BLOCKED = "That move had no effect: you stayed where you were, at the edge of the grid."
_COLUMNS = ("layout", "desc", "board", "map")


@dataclass(frozen=True)
class FrozenLakeOptions(GridOptions):
    min_side: int = setting(2, "Smallest side of a generated board.", at_least=2)
    max_side: int = setting(9, "Largest side.", at_least=2, at_most=boards.MAX_SIDE)
    min_floor: float = setting(0.6, "Least chance that a cell is floor and not a hole.", above=0, at_most=1)
    max_floor: float = setting(0.85, "Greatest such chance.", above=0, at_most=1)
    symbols: str = setting(
        "ABCD", "What is shown for agent, goal, hole and floor, unless a task has its own `symbols`."
    )


class FrozenLake(Env):
    def __init__(self, options: FrozenLakeOptions, max_turns: int) -> None:
        self._options = options
        self._max_turns = max_turns

    def reset(self, task: Mapping[str, Any]) -> Start:
        layout = task["layout"]
        self._symbols = dict(zip(_MARKS, task.get("symbols") or self._options.symbols, strict=True))
        (self._agent,) = boards.cells(layout, "S")
        self._layout = [line.replace("S", "F") for line in layout]
        self._screen = Screen(self._options, self._max_turns)
        return Start(boards.system_prompt(self._options), self._screen.at_start(self._picture()))

    def step(self, text: str) -> Step:
        move = read_word(text, tuple(MOVES))
        if move is None:
            return Step(self._screen.after_no_move(self._picture()), feedback=f"The game was not won. {NO_MOVE}")
        row, column = boards.moved(self._agent, move)
        if not (0 <= row < len(self._layout) and 0 <= column < len(self._layout[0])):
            observation = self._screen.after_move(self._picture(), _BLOCKED)
            return Step(observation, feedback=f"The game was not won. The last action, {move}, changed nothing.")
        self._agent, mark = (row, column), self._layout[row][column]
        event = f"The last action, {move}, moved {self._symbols['S']} onto {self._symbols[mark]}"
        if mark == "G":
            return Step(f"{self._picture()}\nYou won.", 1.0, True, True, f"{event}, and that won the game.")
        if mark == "H":
            return Step(f"{self._picture()}\nYou lost.", 0.0, True, False, f"{event}, and that lost the game.")
        return Step(self._screen.after_move(self._picture(), HAD_EFFECT), feedback=f"The game was not won. {event}.")

    def expert(self) -> list[str] | None:
        (goal,) = boards.cells(self._layout, "G")
        walk = boards.walks(self._agent, set(boards.cells(self._layout, "FG"))).get(goal)
        return None if walk is None else list(walk)

    def _picture(self) -> str:
        rows = [[self._symbols[mark] for mark in line] for line in self._layout]
        rows[self._agent[0]][self._agent[1]] = self._symbols["S"]
        return "\n".join(map(" ".join, rows))


class FrozenLakeSuite(Suite[FrozenLakeOptions]):
    options_type = FrozenLakeOptions

    def read_options(self) -> FrozenLakeOptions:
        options = super().read_options()
        boards.check_range(options, "side", self.key)
        boards.check_range(options, "floor", self.key)
        _check_symbols(options.symbols, f"{self.key}.options.symbols")
        return options

    def tasks(self, split: Split) -> list[Task]:
        if path := self.path(split):
            lakes = [_read_board(row) for row in read_rows(path, _COLUMNS, self.encoding)]
        else:
            layouts = boards.generate(self._draw, self.options, split, self.seed, self.key)
            lakes = [{"layout": list(layout)} for layout in layouts]
        return [Task(f"{split}-{number}", self.name, board) for number, board in enumerate(lakes)]

    def make(self) -> Env:
        return FrozenLake(self.options, self.source.max_turns)

    def _draw(self, rng: random.Random) -> Layout | None:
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


def _read_board(row: Row) -> dict[str, Any]:
    layout = tuple("".join(line.split()).upper() for line in boards.read_layout(row.need(*_COLUMNS), row.where))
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


def _check_symbols(symbols: str, where: str) -> None:
    if len(symbols) != 4 or len(set(symbols) - {" "}) != 4 or not symbols.isprintable():
        raise InputError(f"{where} must be four different characters (agent, goal, hole, floor), not {symbols!r}.")
