"""What ALFWorld and TextWorld share: games kept as files, and native code that must not run in threads."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from erl.config.fields import setting
from erl.envs.suite import OptionsT, Suite
from erl.errors import InputError
from erl.system.progress import report_progress
from erl.tasks.files import Row
from erl.tasks.listed import Listed

NO_COMMAND = "Your reply held no command."


@dataclass(frozen=True)
class TextGameOptions:
    admissible: bool = setting(False, "List the possible commands in every observation.")
    reasoning: bool = setting(False, "Ask for reasoning before each command, and not for the command alone.")
    system: str | None = setting(None, "A system prompt to use in place of the built-in one.")

    @property
    def reply_format(self) -> str:
        if self.reasoning:
            return "Each turn, think briefly, and end with one command in triple backticks."
        return "Reply with one command."


class TextGameSuite(Suite[OptionsT]):
    run_in = "process"
    shares_loads = True

    def check(self) -> None:
        if self.source.run_in == "thread":
            raise InputError(
                f"{self.key}.run_in=thread cannot hold {self.source.name}: its games corrupt each other in threads. "
                "Use auto, process or inline."
            )


def find_games(path: Path, suffix: str) -> dict[str, Path]:
    """The game that `path` names, or all beneath it, by their sorted relative paths."""
    if path.is_file():
        return {path.name: path}
    if not path.is_dir():
        raise InputError(f"{path}: no such folder.")
    games: dict[str, Path] = {}
    visited = set()
    for folder, children, names in os.walk(path, followlinks=True):
        report_progress("looking for games", len(games))
        real = os.path.realpath(folder)
        if real in visited:  # a link may lead in a circle
            children.clear()
            continue
        visited.add(real)
        children[:] = sorted(child for child in children if not child.startswith("."))
        for name in names:
            if name.endswith(suffix) and not name.startswith("."):
                games[os.path.relpath(os.path.join(folder, name), path)] = Path(folder, name)
    if not games:
        raise InputError(f"{path} has no {suffix} game beneath it.")
    return dict(sorted(games.items()))


def is_task_file(path: Path, suffix: str) -> bool:
    return isinstance(path, Listed) or (path.is_file() and path.suffix != suffix)


def listed_game(row: Row, task_file: Path) -> Path:
    """The game that a row's `file` names. A relative path starts at the task file."""
    game = task_file.parent / Path(str(row.need("file"))).expanduser()
    if not game.is_file():
        raise InputError(f"{row.where}: no such game: {game}")
    return game


def with_commands(observation: str, commands: Iterable[str]) -> str:
    return f"{observation}\nPossible commands: {', '.join(commands)}"
