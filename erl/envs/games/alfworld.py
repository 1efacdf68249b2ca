"""ALFWorld's household text games, from the official game files."""

from __future__ import annotations

import json
import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from erl.config.fields import setting
from erl.envs.actions import read_command
from erl.envs.games import text_games
from erl.envs.games.text_games import NO_COMMAND, TextGameOptions, TextGameSuite
from erl.envs.protocol import Env, Start, Step
from erl.envs.suite import Split
from erl.errors import InputError, require_extra
from erl.system.progress import report_progress
from erl.tasks.downloads import default_folder
from erl.types import Task

log = logging.getLogger(__name__)

TaskType = Literal[
    "pick_and_place_simple",
    "look_at_obj_in_light",
    "pick_clean_then_place_in_recep",
    "pick_heat_then_place_in_recep",
    "pick_cool_then_place_in_recep",
    "pick_two_obj_and_place",
]

_SUFFIX = ".tw-pddl"
_VERBS = frozenset(
    re.findall(r"\w+", "go open close take put move use heat cool clean slice examine inventory look help")
)
_SAID_TWICE = re.compile(
    r"You (?:arrive at|open the) \w+ \d+\. |are in the middle of a room\. Looking quickly around you, you "
)
_LISTED = re.compile(r"(?<=see )a \w+ \d+(?:, (?:and )?a \w+ \d+)*(?=\.)")
_SYSTEM = (
    "You do a household task in a text game. The commands are: go to R, open R, close R, take O from R, {placing}, "
    "use O, heat O with R, cool O with R, clean O with R, examine O, inventory, look. "
    "O is an object and R a receptacle, each with its number, as in: take mug 1 from shelf 2. {reply}"
)


@dataclass(frozen=True)
class AlfworldOptions(TextGameOptions):
    train_split: Literal["train", "valid_train"] = setting(
        "train", "The downloaded split to use where `env.train` is null."
    )
    eval_split: Literal["valid_seen", "valid_unseen"] = setting("valid_unseen", "The same where `env.eval` is null.")
    task_types: tuple[TaskType, ...] = setting((), "Train on these types only; empty is all six.")
    eval_task_types: tuple[TaskType, ...] = setting((), "Evaluate on these types only; empty is all six.")
    terse: bool = setting(False, "Shorten observations, with nothing left out: `cabinet 1-9` for nine cabinets.")
    planner: Literal["search", "rules", "explorer"] = setting(
        "search",
        "The expert: the game's walkthrough or Fast Downward; a rule for each task type, which is quicker; "
        "or those rules after a look around.",
    )
    hints: bool = setting(False, "Feedback blames the first mistake, and gives the planner's command for that turn.")


class Alfworld(Env):
    def __init__(self, options: AlfworldOptions, max_turns: int) -> None:
        self._options = options
        self._max_turns = max_turns

    def reset(self, task: Mapping[str, Any]) -> Start:
        from erl.envs.games.alfworld_engine import Play, load_household
        from erl.envs.games.alfworld_rules import Coach

        self._household = load_household(Path(task["file"]))
        self._play = Play(self._household)
        self._coach = Coach(self._play, detours=self._max_turns // 4) if self._options.hints else None
        self._turns = 0
        self._refused: list[str] = []
        system = self._options.system
        if system is None:
            placing = self._household.placing.format(o="O", r="R")
            system = _SYSTEM.format(placing=placing, reply=self._options.reply_format)
        return Start(system, self._shown(re.sub(r"\A-= .* =-", "", self._household.intro)))

    def step(self, text: str) -> Step:
        self._turns += 1
        command = read_command(text, _VERBS)
        in_own_words = None if command is None else self._household.in_own_words(command)
        if self._coach is not None:
            self._coach.judge(self._turns, in_own_words)
        answer = None if in_own_words is None else self._play.act(in_own_words)
        if self._play.won and answer is not None:
            return Step(answer.strip(), 1.0, True, True, "The task was done.")
        if answer is None:
            self._refused.append(NO_COMMAND if command is None else f'"{command}" did nothing.')
            answer = NO_COMMAND if command is None else "Nothing happens."
        if self._coach is not None and self._coach.mistake is not None:
            turn, right_command = self._coach.mistake
            return Step(self._shown(answer), feedback=f"At turn {turn}, say: {right_command}", mistake=turn)
        feedback = "The task was not done."
        if self._refused:
            feedback += f" {len(self._refused)} of {self._turns} replies had no effect. The last: {self._refused[-1]}"
        return Step(self._shown(answer), feedback=feedback)

    def expert(self) -> list[str] | None:
        from erl.envs.games.alfworld_rules import plan_by_rules

        planner = self._options.planner
        by_rules = None if planner == "search" else plan_by_rules(self._household, explore=planner == "explorer")
        return by_rules or self._household.plan

    def _shown(self, text: str) -> str:
        text = text.strip().replace("\n\n", "\n")
        if self._options.terse:
            text = _terse(text)
        return text_games.with_commands(text, self._play.commands) if self._options.admissible else text


def _terse(text: str) -> str:
    """The same things and events in fewer words: `a mug 2, a mug 1, and a pan 1` becomes `mug 1-2, pan 1`."""
    return _LISTED.sub(_as_ranges, _SAID_TWICE.sub("", text))


def _as_ranges(listed: re.Match[str]) -> str:
    numbers = defaultdict(list)
    for kind, number in re.findall(r"(\w+) (\d+)", listed.group()):
        numbers[kind].append(int(number))
    parts = []
    for kind, found in numbers.items():
        if len(found) > 1 and max(found) - min(found) + 1 == len(found):
            parts.append(f"{kind} {min(found)}-{max(found)}")
        else:
            parts += [f"{kind} {number}" for number in sorted(found)]
    return ", ".join(parts)


class AlfworldSuite(TextGameSuite[AlfworldOptions]):
    options_type = AlfworldOptions
    columns = ("file",)

    def tasks(self, split: Split) -> list[Task]:
        require_extra("alfworld", "alfworld", "ALFWorld")
        path = self.path(split) or self._downloaded(split)
        if path is None:
            return []
        if text_games.is_task_file(path, _SUFFIX):
            games = {f"{split}-{row.number}": text_games.listed_game(row, path) for row in self.rows(path)}
        else:
            games = {
                name.removesuffix(f"/game{_SUFFIX}"): game
                for name, game in text_games.find_games(path, _SUFFIX).items()
            }
        tasks = []
        for done, (name, game) in enumerate(games.items()):
            report_progress("reading the games", done, len(games))
            kind = _task_type(game)
            if kind in get_args(TaskType) and _is_solvable(game):
                tasks.append(Task(name, self.name, {"file": str(game)}, kind))
        reason = "not marked solvable, or of none of the six task types"
        if not tasks:
            raise InputError(f"{path}: all {len(games)} games are {reason}.")
        if len(tasks) < len(games):
            log.info(f"{path}: {len(games) - len(tasks)} of {len(games)} games are left out, as {reason}.")
        option = "task_types" if split == "train" else "eval_task_types"
        wanted = getattr(self.options, option) or get_args(TaskType)
        tasks = [task for task in tasks if task.kind in wanted]
        if not tasks:
            raise InputError(f"{path} has no game of the types in {self.key}.options.{option}.")
        return tasks

    def identity(self, data: Mapping[str, Any]) -> Any:
        return Path(data["file"]).parts[-3:]  # task, trial and file: the same wherever the data is kept

    def make(self) -> Env:
        return Alfworld(self.options, self.source.max_turns)

    def _downloaded(self, split: Split) -> Path | None:
        root = default_folder("alfworld").absolute()
        name = self.options.train_split if split == "train" else self.options.eval_split
        for folder in (root / "json_2.1.1" / name, root / name):
            if folder.is_dir():
                return folder
        if split == "eval" and self.source.train is not None:
            return None
        raise InputError(
            f"ALFWorld's {name} games are not in {root}. Run `erl-data download alfworld`, set ALFWORLD_DATA, "
            f"choose another {self.key}.options.{split}_split, or name a folder of games with {self.key}.{split}."
        )


def _task_type(game: Path) -> str:
    """From the official folder name, which spares reading thousands of large files; else from traj_data.json."""
    named = game.parent.parent.name.partition("-")[0]
    if named in get_args(TaskType):
        return named
    record = game.with_name("traj_data.json")
    try:
        return str(json.loads(record.read_bytes())["task_type"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{game}: its task type is unknown. Keep the official folder names, or a {record.name} with `task_type`."
        ) from error


def _is_solvable(game: Path) -> bool:
    """The file's own flag, found without parsing it."""
    try:
        content = game.read_bytes()
    except OSError as error:
        raise InputError(f"{game}: {error.strerror}.") from error
    if b'"pddl_problem"' not in content or not content[-64:].rstrip().endswith(b"}"):
        raise InputError(f"{game} is cut short, or is not an ALFWorld game. Download it again, or remove it.")
    return re.match(rb'"solvable"\s*:\s*true', content[content.rfind(b'"solvable"') :]) is not None
