"""Sokoban as the ERL paper has it, drawn in symbols whose meaning the agent must find out.

Its levels are in the standard notation, and are read, drawn at random and solved here.
"""

from __future__ import annotations

import heapq
import itertools
import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from erl.config.fields import setting
from erl.envs.grids import boards
from erl.envs.grids.boards import MOVES, Cell, GridGame, GridOptions, GridSuite, Layout, moved
from erl.envs.protocol import Env
from erl.errors import InputError
from erl.system.text import NamedEncoding, read_text
from erl.tasks.files import Row

_TEXT_SUFFIXES = (".txt", ".xsb", ".sok")

AGENT, BOX, GOAL, FLOOR = "@+", "$*", ".+*", " @+$*."
MAX_POSITIONS = 30_000  # that the solver expands before it gives up

_MARKS = {
    "#": "wall",
    " ": "floor",
    "@": "player",
    "$": "box",
    ".": "goal",
    "+": "player on a goal",
    "*": "box on a goal",
}
_BOARD_LINE = re.compile(r"[ _-]*[#*](?:.*[#*])?[ _-]*")


@dataclass(frozen=True)
class SokobanOptions(GridOptions):
    min_side: int = setting(6, "Smallest side of a generated board, walls included.", at_least=5)
    max_side: int = setting(8, "Largest side.", at_least=5, at_most=boards.MAX_SIDE)


class Sokoban(GridGame[SokobanOptions]):
    blocked_hint = "That move had no effect: a wall may be in the way, or a box that cannot be pushed."

    def set_up(self, task: Mapping[str, Any]) -> None:
        layout = task["layout"]
        self._rows, self._columns = range(len(layout)), range(len(layout[0]))
        (self.agent,) = boards.cells(layout, AGENT)
        self._boxes = frozenset(boards.cells(layout, BOX))
        self._goals = frozenset(boards.cells(layout, GOAL))
        self._floor = frozenset(boards.cells(layout, FLOOR))

    def won(self) -> bool | None:
        return True if self._boxes == self._goals else None

    def expert(self) -> list[str] | None:
        return solve(self.agent, self._boxes, self._goals, self._floor)

    def move(self, move: str) -> str:
        target = moved(self.agent, move)
        beyond = moved(target, move)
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

    def rows(self, path: Path) -> Iterator[Row]:
        return _level_rows(path, self.encoding) if path.suffix.lower() in _TEXT_SUFFIXES else super().rows(path)

    def read_row(self, row: Row) -> dict[str, Any]:
        layout = boards.read_layout(row.need(*self.columns), row.where)
        return {"layout": list(checked_level(layout, row.where))}

    def make(self) -> Env:
        return Sokoban(self.options, self.source.max_turns)

    def draw(self, rng: random.Random) -> Layout | None:
        """The paper's board: one box in an empty walled room. None if it cannot be solved within `max_moves`."""
        side = rng.randint(self.options.min_side, self.options.max_side)
        inner = side - 2
        agent, box, goal = (divmod(int(rng.random() * inner * inner), inner) for _ in range(3))
        if len({agent, box, goal}) < 3 or (moves := moves_in_empty_room(agent, box, goal, inner)) is None:
            return None
        if moves > self.options.max_moves:
            return None
        rows = [[" "] * inner for _ in range(inner)]
        for (row, column), mark in zip((agent, box, goal), "@$.", strict=True):
            rows[row][column] = mark
        return ("#" * side, *(f"#{''.join(row)}#" for row in rows), "#" * side)


def checked_level(layout: Layout, where: str) -> Layout:
    """The level as a rectangle, with the outside filled in as wall."""
    layout = tuple(line.replace("-", " ").replace("_", " ").rstrip() for line in layout)
    boards.check_marks(layout, _MARKS, where)
    text = "".join(layout)
    agents, boxes, goals = (sum(map(text.count, marks)) for marks in (AGENT, BOX, GOAL))
    if agents != 1:
        raise InputError(f"{where}: a level needs one player (@ or +), not {agents}.")
    if boxes != goals:
        raise InputError(f"{where}: the level has {boxes} boxes and {goals} goals. They must be as many.")
    if "$" not in text:
        raise InputError(f"{where}: the level has no box that is off its goal.")
    rim = layout[0] + layout[-1] + "".join(line[:1] + line[-1:] for line in layout)
    if set(rim) == {"#"} and len(set(map(len, layout))) == 1:
        return layout
    inside = boards.walks(boards.cells(layout, AGENT)[0], set(boards.cells(layout, FLOOR)))
    drawn = set(boards.cells(layout, "#" + FLOOR))
    for cell in inside:
        if not all(moved(cell, move) in drawn for move in MOVES):
            raise InputError(f"{where}: walls (#) must enclose the level, but its row {cell[0] + 1} is open.")
    width = max(map(len, layout))
    return tuple(
        "".join("#" if mark == " " and (row, column) not in inside else mark for column, mark in enumerate(line))
        for row, line in enumerate(line.ljust(width) for line in layout)
    )


def _level_rows(path: Path, encoding: NamedEncoding) -> Iterator[Row]:
    """The levels of a text file. Any line that is not part of a board, such as a title, separates two levels."""
    count = 0
    numbered = enumerate(read_text(path, encoding).split("\n"), start=1)
    for is_board, group in itertools.groupby(numbered, lambda item: bool(_BOARD_LINE.fullmatch(item[1].rstrip()))):
        if is_board:
            numbers, lines = zip(*group, strict=True)
            yield Row({"layout": lines}, f"{path}, line {numbers[0]}", count)
            count += 1
    if not count:
        raise InputError(f"{path} holds no Sokoban level. Expected rows of # @ $ . + * with a blank line after each.")


def moves_in_empty_room(agent: Cell, box: Cell, goal: Cell, side: int) -> int | None:
    """The length of the shortest solution, without a search. Cells count from the room's first floor cell."""
    down, right = goal[0] - box[0], goal[1] - box[1]
    stances = []  # where the agent stands for the first push along each axis
    if down:
        stances.append((box[0] - (1 if down > 0 else -1), box[1]))
    if right:
        stances.append((box[0], box[1] - (1 if right > 0 else -1)))
    approaches = []
    for row, column in stances:
        if not (0 <= row < side and 0 <= column < side):
            return None
        in_line = agent[0] == row == box[0] or agent[1] == column == box[1]
        behind_box = in_line and (agent < box) != ((row, column) < box)
        approaches.append(abs(agent[0] - row) + abs(agent[1] - column) + 2 * behind_box)
    return min(approaches) + abs(down) + abs(right) + 2 * (len(stances) - 1)  # a turn takes two steps round the box


def solve(agent: Cell, boxes: frozenset[Cell], goals: frozenset[Cell], floor: frozenset[Cell]) -> list[str] | None:
    """A solution in the fewest moves, by A* over pushes. None if there is none, or none within MAX_POSITIONS."""
    pushes_left = _pushes_to_goal(goals, floor)
    if not boxes <= pushes_left.keys():
        return None
    queue: list[tuple[int, tuple[str, ...], Cell, frozenset[Cell]]] = [(0, (), agent, boxes)]
    expanded: set[tuple[Cell, frozenset[Cell]]] = set()
    while queue and len(expanded) < MAX_POSITIONS:
        _, plan, agent, boxes = heapq.heappop(queue)
        if boxes == goals:
            return list(plan)
        if (agent, boxes) not in expanded:
            expanded.add((agent, boxes))
            for moves, box, target in _pushes(agent, boxes, floor):
                if target in pushes_left:
                    after = boxes - {box} | {target}
                    bound = len(plan) + len(moves) + sum(map(pushes_left.__getitem__, after))
                    heapq.heappush(queue, (bound, plan + moves, box, after))
    return None


def _pushes(
    agent: Cell, boxes: frozenset[Cell], floor: frozenset[Cell]
) -> Iterator[tuple[tuple[str, ...], Cell, Cell]]:
    """Every push within reach: its moves, where the box is and where it goes."""
    reach = boards.walks(agent, floor - boxes)
    for box in boxes:
        for move, (down, right) in MOVES.items():
            stance, target = (box[0] - down, box[1] - right), (box[0] + down, box[1] + right)
            if stance in reach and target not in boxes:
                yield (*reach[stance], move), box, target


def _pushes_to_goal(goals: frozenset[Cell], floor: frozenset[Cell]) -> dict[Cell, int]:
    """The fewest pushes from each cell to some goal. A box on any other cell is stuck for good."""
    pushes = dict.fromkeys(goals, 0)
    queue = list(goals)
    for cell in queue:
        for move in MOVES:
            source = moved(cell, move)
            if source in floor and moved(source, move) in floor and source not in pushes:
                pushes[source] = pushes[cell] + 1
                queue.append(source)
    return pushes
