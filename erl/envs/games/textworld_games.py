"""The names of generated TextWorld games, and compiling one into the cache."""

from __future__ import annotations

import contextlib
import importlib.metadata
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from erl.errors import InputError
from erl.system.files import build_once, cache_folder
from erl.system.seeds import stable_seed

FORMAT = 1  # of the cache
_TRIES = 20
_QUEST = re.compile(r"w([1-9]\d?)-o([1-9]\d?)-q([1-9]\d?)")
_SIMPLE = re.compile(r"simple-(sparse|balanced|dense)(?:-(brief|none))?")
_COOKING = re.compile(r"cooking(?:-recipe([1-5]))?(?:-take([0-5]))?(?:-go(1|6|9|12))?((?:-(?:open|cook|cut|drop))*)")


def check_name(name: str, where: str) -> None:
    if not any(pattern.fullmatch(name) for pattern in (_QUEST, _SIMPLE, _COOKING)):
        raise InputError(
            f"{where}: no game is called {name!r}. Names look like w2-o3-q4 (rooms, objects, quest length), "
            "simple-sparse, simple-balanced, simple-dense-brief, or cooking-recipe2-take2-go6-open-cook-cut-drop "
            "(any of those parts; go is 1, 6, 9 or 12)."
        )
    cooking = _COOKING.fullmatch(name)
    if cooking and int(cooking[2] or 0) > int(cooking[1] or 1):
        raise InputError(f"{where}: {name} takes more ingredients than its recipe has.")


def compiled_game(name: str, seed: int, held_out: bool, can_win: Callable[[Path], bool]) -> Path:
    """The game's .z8 file, compiled on first use. `held_out` draws from the challenge's own test distribution."""

    def build(folder: Path) -> None:
        from textworld.generator import QuestGenerationError, compile_game

        # TextWorld finds no quest for some seeds, and for a few it writes one that cannot be won.
        for attempt in range(_TRIES):
            with contextlib.suppress(QuestGenerationError):
                game, options = _design(name, stable_seed(seed, attempt) % 2**32, held_out)
                options.path = str(folder / "game.z8")
                options.force_recompile = True
                if can_win(Path(compile_game(game, options))):
                    (folder / "game.ni").unlink(missing_ok=True)
                    return
        raise InputError(f"TextWorld made no {name} game in {_TRIES} tries. Ask for a shorter quest or more rooms.")

    version = f"v{FORMAT}-{importlib.metadata.version('textworld')}"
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
