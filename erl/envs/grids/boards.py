"""What the two grid games share: the moves, a prompt that gives no rules, and where boards come from."""

from __future__ import annotations

import json
import logging
import random
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from erl.config.fields import setting
from erl.envs.suite import Split
from erl.errors import InputError
from erl.system.seeds import stable_seed

log = logging.getLogger(__name__)

Cell = tuple[int, int]  # row, column
Layout = tuple[str, ...]

MOVES: dict[str, Cell] = {"Up": (-1, 0), "Down": (1, 0), "Left": (0, -1), "Right": (0, 1)}
NO_MOVE = "Your reply named no action."
HAD_EFFECT = "That move had an effect."
MAX_SIDE = 64

_RULES = "You play a game on a grid. Find out its rules, and win. The actions are Up, Down, Left and Right. "
_EVAL_SHARE = 10  # one board in so many belongs to evaluation
_PATIENCE = 5000  # draws in a row that give no new board


@dataclass(frozen=True)
class GridOptions:
    train_tasks: int = setting(10000, "Boards to generate where `env.train` is null.", at_least=1, at_most=1_000_000)
    eval_tasks: int = setting(100, "Boards to generate where `env.eval` is null.", at_least=0, at_most=1_000_000)
    max_moves: int = setting(8, "A generated board can be won in this many moves.", at_least=1)
    reasoning: bool = setting(False, "Ask for reasoning before each action, and not for the action alone.")
    system: str | None = setting(None, "The system prompt, in place of the game's own.")
    hints: bool = setting(False, "Say after each move whether it had an effect, and what may have stopped it.")
    moves_left: bool = setting(False, "Say in each observation how many moves are left.")


class Screen:
    """Puts the lines that the options ask for around a game's picture."""

    def __init__(self, options: GridOptions, max_turns: int) -> None:
        self._options = options
        self._moves_left = max_turns

    def at_start(self, picture: str) -> str:
        return f"{picture}\nMoves left: {self._moves_left}." if self._options.moves_left else picture

    def after_move(self, picture: str, hint: str) -> str:
        self._moves_left -= 1
        return self.at_start(f"{picture}\n{hint}" if self._options.hints else picture)

    def after_no_move(self, picture: str) -> str:
        self._moves_left -= 1
        return self.at_start(f"{NO_MOVE}\n{picture}")


def system_prompt(options: GridOptions) -> str:
    if options.system is not None:
        return options.system
    if options.reasoning:
        return _RULES + (
            "Each turn, describe the grid, predict what the two best actions would do, "
            "and end with one action in triple backticks, such as ```Up```."
        )
    return _RULES + "Reply with one action."


def moved(cell: Cell, move: str) -> Cell:
    return cell[0] + MOVES[move][0], cell[1] + MOVES[move][1]


def cells(layout: Iterable[str], marks: str) -> list[Cell]:
    return [(row, column) for row, line in enumerate(layout) for column, mark in enumerate(line) if mark in marks]


def walks(start: Cell, floor: set[Cell] | frozenset[Cell]) -> dict[Cell, tuple[str, ...]]:
    """A shortest walk to every cell of `floor` that can be reached."""
    found: dict[Cell, tuple[str, ...]] = {start: ()}
    queue = [start]
    for cell in queue:
        for move, (down, right) in MOVES.items():
            if (target := (cell[0] + down, cell[1] + right)) in floor and target not in found:
                found[target] = (*found[cell], move)
                queue.append(target)
    return found


def generate(
    draw: Callable[[random.Random], Layout | None], options: GridOptions, split: Split, seed: int, key: str
) -> list[Layout]:
    """Distinct boards. A hash of its content puts a board in one split, whatever the seed and the counts."""
    count = options.train_tasks if split == "train" else options.eval_tasks
    rng = random.Random(stable_seed(seed, "boards", split))
    boards: dict[Layout, None] = {}
    misses = 0
    while len(boards) < count and misses < _PATIENCE:
        layout = draw(rng)
        misses += 1
        if layout is not None and layout not in boards and _split_of(layout) == split:
            boards[layout], misses = None, 0
    if len(boards) < count:
        log.warning(f"{key}.options allows only {len(boards)} distinct {split} boards of the {count} asked for.")
    return list(boards)


def _split_of(layout: Layout) -> Split:
    return "train" if zlib.crc32("/".join(layout).encode()) % _EVAL_SHARE else "eval"


def read_layout(value: Any, where: str) -> Layout:
    """A board given as a list of rows, that list as JSON, or one text with line ends or `/` between its rows."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.lstrip().startswith('["') else re.split(r"\r?\n|/", value.strip("\r\n"))
        except ValueError as error:
            raise InputError(f"{where}: layout is not a JSON list of rows: {error}.") from error
    if not isinstance(value, list | tuple) or not value or not all(isinstance(line, str) for line in value):
        raise InputError(f"{where}: layout must be a list of rows, each of them text, not {value!r:.60}.")
    if max(len(value), *map(len, value)) > MAX_SIDE:
        raise InputError(f"{where}: a board may have at most {MAX_SIDE} cells a side.")
    return tuple(value)


def check_marks(layout: Layout, marks: Mapping[str, str], where: str) -> None:
    if unknown := sorted(set("".join(layout)) - set(marks)):
        legend = ", ".join(f"{mark!r} {meaning}" for mark, meaning in marks.items())
        raise InputError(f"{where}: the board holds {unknown[0]!r}. Its marks are {legend}.")


def check_range(options: Any, name: str, key: str) -> None:
    low, high = getattr(options, f"min_{name}"), getattr(options, f"max_{name}")
    if low > high:
        raise InputError(f"{key}.options.min_{name} ({low}) is more than {key}.options.max_{name} ({high}).")
