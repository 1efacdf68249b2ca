"""TextWorld: generated quests, `tw-simple` and cooking games, or a folder of compiled games."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import importlib.metadata
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from erl.config.fields import setting
from erl.envs.actions import read_command
from erl.envs.games import text_games
from erl.envs.games.text_games import NO_COMMAND, TextGameOptions, TextGameSuite
from erl.envs.protocol import Env, Start, Step
from erl.envs.runtime.checks import EnvFault
from erl.envs.runtime.pool import EnvPool
from erl.envs.suite import Split, read_seed
from erl.errors import InputError, RunError, require_extra
from erl.system.files import build_once, cache_folder
from erl.system.loops import run_to_end
from erl.system.progress import report_progress
from erl.system.seeds import stable_seed
from erl.tasks.files import Row
from erl.types import Task

log = logging.getLogger(__name__)

_SUFFIX = ".z8"
_OPEN_GAMES = 64  # while precompiling: enough to keep every worker busy
# Words that models take from an objective's prose, and that the game's parser knows too.
_SYNONYMS = ("get", "pick", "read", "walk")
_DIRECTIONS = ("north", "south", "east", "west")
_NOISE = re.compile(
    r"\n>[^\n]*\Z"  # the prompt and status line
    r"|^[ \\/|_$>]+$"  # the banner
    r"|^Would you like to RESTART.*$|^You scored \d+ out of.*$",
    re.MULTILINE,
)

_FORMAT = 1  # of the cache
_TRIES = 20
_QUEST = re.compile(r"w([1-9]\d?)-o([1-9]\d?)-q([1-9]\d?)")
_SIMPLE = re.compile(r"simple-(sparse|balanced|dense)(?:-(brief|none))?")
_COOKING = re.compile(r"cooking(?:-recipe([1-5]))?(?:-take([0-5]))?(?:-go(1|6|9|12))?((?:-(?:open|cook|cut|drop))*)")


@dataclass(frozen=True)
class TextWorldOptions(TextGameOptions):
    games: tuple[str, ...] = setting(
        ("w2-o3-q4",), "Kinds of game to generate, in equal shares: `wN-oN-qN`, `simple-DENSITY` or `cooking-...`."
    )
    eval_games: tuple[str, ...] = setting((), "The same for evaluation; empty follows `games`.")
    train_tasks: int = setting(5000, "Games to train on where `env.train` is null.", at_least=1, at_most=1_000_000)
    eval_tasks: int = setting(100, "Games of each kind where `env.eval` is null.", at_least=0, at_most=100_000)
    reward: Literal["win", "score"] = setting(
        "win", "`win` is 1 at the end; `score` is each turn's change in score over the maximum score."
    )
    precompile: bool = setting(False, "Compile every game before starting, and not each when it is first played.")


class TextWorld(Env):
    def __init__(self, options: TextWorldOptions) -> None:
        self._options = options
        self._game: Any = None

    def reset(self, task: Mapping[str, Any]) -> Start:
        import textworld

        self.close()
        file = task.get("file") or compiled_game(task["game"], task["seed"], task["held_out"])
        self._game = textworld.start(str(file), textworld.EnvInfos(admissible_commands=self._options.admissible))
        self._game.seed(1)  # the interpreter's default is the clock
        self._state = self._game.reset()
        system = self._options.system
        if system is None:
            verbs = ", ".join(self._state["verbs"])
            system = f"You play a text game. Its verbs are {verbs}. {self._options.reply_format}"
        return Start(system, self._shown(_tidy(self._state.feedback)))

    def step(self, text: str) -> Step:
        # Only a game verb reaches the interpreter: its own commands save files, undo, restart and quit.
        bare = text.strip().lower()
        command = f"go {bare}" if bare in _DIRECTIONS else read_command(text, {*self._state["verbs"], *_SYNONYMS})
        if command is None:
            return Step(self._shown(NO_COMMAND), feedback=f"The quest was not finished. {NO_COMMAND}")
        before = self._state["score"] or 0
        self._state, score, done = self._game.step(command.encode("ascii", "ignore").decode())
        won = bool(self._state["won"])
        answer = _tidy(self._state.feedback)
        max_score = self._state["max_score"]
        reward = float(won)
        if self._options.reward == "score" and 0 < max_score < float("inf"):
            reward = (score - before) / max_score
        outcome = _outcome(won, done)
        feedback = f'{outcome}, with a score of {score} out of {max_score}. The last command was "{command}".'
        return Step(answer if done else self._shown(answer), reward, bool(done), won, feedback)

    def expert(self) -> list[str] | None:
        return list(self._state["game"].walkthrough or ()) or None

    def close(self) -> None:
        game = self._game
        self._game = None
        if game is not None:
            game.close()

    def _shown(self, text: str) -> str:
        return text_games.with_commands(text, self._state["admissible_commands"]) if self._options.admissible else text


def _outcome(won: bool, done: bool) -> str:
    if won:
        return "The game was won"
    return "The game was lost" if done else "The quest was not finished"


def _tidy(text: str) -> str:
    lines = (" ".join(line.split()) for line in _NOISE.sub("", text).split("\n"))
    return "\n".join(filter(None, lines)) or "Nothing happens."


def _can_win(file: Path) -> bool:
    with contextlib.closing(TextWorld(TextWorldOptions())) as env:
        env.reset({"file": file})
        steps = [env.step(command) for command in env.expert() or ()]
        return bool(steps and steps[-1].success)


class TextWorldSuite(TextGameSuite[TextWorldOptions]):
    options_type = TextWorldOptions
    columns = ("game", "file")

    def check(self) -> None:
        super().check()
        if not self.options.games:
            raise InputError(f"{self.key}.options.games is empty. Name a kind of game, such as w2-o3-q4.")
        for option in ("games", "eval_games"):
            for name in getattr(self.options, option):
                _check_name(name, f"{self.key}.options.{option}")

    def tasks(self, split: Split) -> list[Task]:
        require_extra("textworld", "textworld", "TextWorld")
        path = self.path(split)
        if path is None:
            return super().tasks(split)
        if text_games.is_task_file(path, _SUFFIX):
            return self.numbered(split, [_read_row(row, path) for row in self.rows(path)])
        return [Task(name, self.name, _game_file(game)) for name, game in text_games.find_games(path, _SUFFIX).items()]

    def kind(self, data: Mapping[str, Any]) -> str:
        return data.get("game", "")

    def identity(self, data: Mapping[str, Any]) -> Any:
        if "file" in data:
            return hashlib.sha256(Path(data["file"]).with_suffix(".json").read_bytes()).hexdigest()
        return data

    def prepare(self, tasks: Sequence[Task]) -> None:
        generated = [task for task in tasks if "game" in task.data]
        if not (self.options.precompile and generated):
            return
        log.info(f"Compiling those of {len(generated):,} TextWorld games that are not in the cache.")
        with contextlib.closing(EnvPool({self.name: self})) as pool:
            try:
                run_to_end(_compile(pool, generated))
            except EnvFault as fault:
                raise RunError(f"A TextWorld game failed to compile: {fault}") from fault

    def make(self) -> Env:
        return TextWorld(self.options)

    def generate(self, split: Split) -> Iterator[dict[str, Any]]:
        options = self.options
        held_out = split == "eval"
        names = options.eval_games if held_out and options.eval_games else options.games
        for place in range(options.eval_tasks * len(names) if held_out else options.train_tasks):
            name = names[place % len(names)]
            yield {"game": name, "seed": stable_seed(self.seed, split, place) % 10**12, "held_out": held_out}


async def _compile(pool: EnvPool, tasks: Sequence[Task]) -> None:
    slots = asyncio.Semaphore(_OPEN_GAMES)
    done = 0

    async def start(task: Task) -> None:
        nonlocal done
        async with slots, pool.open(task) as env:
            report_progress("compiling games", done, len(tasks))
            await env.reset()
        done += 1
        report_progress("compiling games", done, len(tasks))

    await asyncio.gather(*map(start, tasks))


def _read_row(row: Row, task_file: Path) -> dict[str, Any]:
    if row.find("file") is not None:
        return _game_file(text_games.listed_game(row, task_file))
    name = str(row.need("game", "file"))
    seed = read_seed(row.need("seed"), row.where)
    _check_name(name, row.where)
    held_out = str(row.find("held_out") or False).strip().lower()
    if held_out not in ("true", "false", "1", "0"):
        raise InputError(f"{row.where}: held_out must be true or false, not {held_out!r:.40}.")
    return {"game": name, "seed": seed, "held_out": held_out in ("true", "1")}


def _game_file(game: Path) -> dict[str, Any]:
    if game.suffix != _SUFFIX:
        raise InputError(f"{game} is not a {_SUFFIX} game.")
    if not game.with_suffix(".json").is_file():
        raise InputError(f"{game} needs {game.stem}.json beside it, which `tw-make` writes with the game.")
    with game.open("rb") as file:
        header = file.read(64)
    # A version 8 story begins with that number, and gives its length in units of eight bytes.
    if len(header) < 64 or header[0] != 8 or int.from_bytes(header[26:28]) * 8 > game.stat().st_size:
        raise InputError(f"{game} is cut short, or is not a compiled TextWorld game.")
    return {"file": str(game)}


def _check_name(name: str, where: str) -> None:
    if not any(pattern.fullmatch(name) for pattern in (_QUEST, _SIMPLE, _COOKING)):
        raise InputError(
            f"{where}: no game is called {name!r}. Names look like w2-o3-q4 (rooms, objects, quest length), "
            "simple-sparse, simple-balanced, simple-dense-brief, or cooking-recipe2-take2-go6-open-cook-cut-drop "
            "(any of those parts; go is 1, 6, 9 or 12)."
        )
    cooking = _COOKING.fullmatch(name)
    if cooking and int(cooking[2] or 0) > int(cooking[1] or 1):
        raise InputError(f"{where}: {name} takes more ingredients than its recipe has.")


def compiled_game(name: str, seed: int, held_out: bool) -> Path:
    """The game's .z8 file, compiled on first use. `held_out` draws from the challenge's own test distribution."""

    def build(folder: Path) -> None:
        from textworld.generator import QuestGenerationError, compile_game

        # TextWorld finds no quest for some seeds, and for a few it writes one that cannot be won.
        for attempt in range(_TRIES):
            with contextlib.suppress(QuestGenerationError):
                game, options = _design(name, stable_seed(seed, attempt) % 2**32, held_out)
                options.path = str(folder / "game.z8")
                options.force_recompile = True
                if _can_win(Path(compile_game(game, options))):
                    (folder / "game.ni").unlink(missing_ok=True)
                    return
        raise InputError(f"TextWorld made no {name} game in {_TRIES} tries. Ask for a shorter quest or more rooms.")

    version = f"v{_FORMAT}-{importlib.metadata.version('textworld')}"
    folder = cache_folder() / "textworld" / version / name / f"{'test' if held_out else 'train'}-{seed}"
    return build_once(folder, build) / "game.z8"


def _design(name: str, seed: int, held_out: bool) -> tuple[Any, Any]:
    import textworld
    import textworld.challenges

    options = textworld.GameOptions()
    options.seeds = seed
    if quest := _QUEST.fullmatch(name):
        options.nb_rooms, options.nb_objects, options.quest_length = map(int, quest.groups())
        return textworld.generator.make_game(options), options
    settings: dict[str, Any]
    if simple := _SIMPLE.fullmatch(name):
        challenge = "tw-simple"
        settings = {"rewards": simple[1], "goal": simple[2] or "detailed", "test": held_out}
    elif cooking := _COOKING.fullmatch(name):
        challenge = "tw-cooking"
        settings = {"recipe": int(cooking[1] or 1), "take": int(cooking[2] or 0), "go": int(cooking[3] or 1)}
        settings |= {skill: skill in cooking[4] for skill in ("open", "cook", "cut", "drop")}
        settings |= {"recipe_seed": 0, "split": "test" if held_out else "train"}
    return textworld.challenges.CHALLENGES[challenge][1](settings=settings, options=options), options
