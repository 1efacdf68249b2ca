"""What the two grid games share: their turns, a prompt that gives no rules, and where boards come from."""

from __future__ import annotations

import json
import logging
import random
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from erl.config.fields import setting
from erl.envs.actions import read_word
from erl.envs.protocol import Env, Start, Step
from erl.envs.suite import Split, Suite
from erl.errors import InputError
from erl.system.seeds import stable_seed

log = logging.getLogger(__name__)

Cell = tuple[int, int]  # row, column
Layout = tuple[str, ...]

MOVES: dict[str, Cell] = {"Up": (-1, 0), "Down": (1, 0), "Left": (0, -1), "Right": (0, 1)}
MAX_SIDE = 64

_NO_MOVE = "Your reply named no action."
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


GridOptionsT = TypeVar("GridOptionsT", bound=GridOptions)


class GridGame(Env, Generic[GridOptionsT]):
    """A game's turns and texts. Each game has its own rules and picture."""

    blocked_hint: str  # what may have stopped a move
    agent: Cell

    def __init__(self, options: GridOptionsT, max_turns: int) -> None:
        self.options = options
        self._max_turns = max_turns

    def set_up(self, task: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def move(self, move: str) -> str:
        """Make the move, and say what the picture shows of it."""
        raise NotImplementedError

    def won(self) -> bool | None:
        """None while the game goes on."""
        raise NotImplementedError

    def picture(self) -> str:
        raise NotImplementedError

    def reset(self, task: Mapping[str, Any]) -> Start:
        self.set_up(task)
        self._moves_left = self._max_turns
        return Start(_system_prompt(self.options), self._shown(self.picture()))

    def step(self, text: str) -> Step:
        self._moves_left -= 1
        move = read_word(text, tuple(MOVES))
        if move is None:
            return Step(self._shown(f"{_NO_MOVE}\n{self.picture()}"), feedback=f"The game was not won. {_NO_MOVE}")
        before = self.agent
        event = f"The last action, {move}, {self.move(move)}"
        picture = self.picture()
        won = self.won()
        if won is not None:
            verb = "won" if won else "lost"
            return Step(f"{picture}\nYou {verb}.", float(won), True, won, f"{event}, and that {verb} the game.")
        if self.options.hints:
            picture += f"\n{self.blocked_hint}" if self.agent == before else "\nThat move had an effect."
        return Step(self._shown(picture), feedback=f"The game was not won. {event}.")

    def _shown(self, picture: str) -> str:
        return f"{picture}\nMoves left: {self._moves_left}." if self.options.moves_left else picture


class GridSuite(Suite[GridOptionsT]):
    def draw(self, rng: random.Random) -> Layout | None:
        """A random board, or None if it came out unfit."""
        raise NotImplementedError

    def generate(self, split: Split) -> list[dict[str, Any]]:
        """Distinct boards. A hash of its content puts a board in one split, whatever the seed and the counts."""
        count = self.options.train_tasks if split == "train" else self.options.eval_tasks
        rng = random.Random(stable_seed(self.seed, "boards", split))
        boards: dict[Layout, None] = {}
        misses = 0
        while len(boards) < count and misses < _PATIENCE:
            layout = self.draw(rng)
            misses += 1
            if layout is not None and layout not in boards and _split_of(layout) == split:
                boards[layout], misses = None, 0
        if len(boards) < count:
            log.warning(
                f"{self.key}.options allows only {len(boards)} distinct {split} boards of the {count} asked for."
            )
        return [{"layout": list(layout)} for layout in boards]

    def check_range(self, name: str) -> None:
        key = f"{self.key}.options"
        low, high = getattr(self.options, f"min_{name}"), getattr(self.options, f"max_{name}")
        if low > high:
            raise InputError(f"{key}.min_{name} ({low}) is more than {key}.max_{name} ({high}).")


def _system_prompt(options: GridOptions) -> str:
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
