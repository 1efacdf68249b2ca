"""Plays a Gymnasium environment whose observations can be shown as text."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from erl.config.fields import Code, setting
from erl.envs.actions import read_word
from erl.envs.answers import nested
from erl.envs.protocol import Env, Start, Step
from erl.envs.replies import CutOff, without_thoughts
from erl.envs.suite import SeedOptions, Split, Suite, read_seed
from erl.errors import InputError, require_extra
from erl.system.given import GivenCode
from erl.system.seeds import stable_seed
from erl.system.user_code import import_place, load_object
from erl.tasks.files import Row
from erl.types import Task

_HIGHLIGHT = re.compile(r"\x1b\[(?:\d+;)*4\d(?:;\d+)*m(.*?)\x1b\[0m")  # how toy-text games mark the player
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


@dataclass(frozen=True)
class GymnasiumOptions(SeedOptions):
    id: str | Code | None = setting(None, "A registered id, `module:id` to import a module first, or `file.py:Class`.")
    kwargs: dict[str, Any] = setting(
        {}, "Arguments for the environment. With `render_mode: ansi` its drawing is shown."
    )
    system: str = setting("", "The system prompt.")
    actions: tuple[str, ...] = setting((), "Names for the actions of a `Discrete` space, in order; empty uses numbers.")


class GymnasiumEnv(Env):
    def __init__(self, env: Any, system: str, actions: Mapping[str, int] | None) -> None:
        self._env = env
        self._system = system
        self._actions = actions

    def reset(self, task: Mapping[str, Any]) -> Start:
        observation, _ = self._env.reset(seed=task["seed"], options=copy.deepcopy(task.get("options")))
        return Start(f"{self._system}\n{self._menu()}".strip(), self._show(observation))

    def step(self, text: str) -> Step:
        action = self._action(text)
        if action is None:
            return Step(f"That was not an action. {self._menu()}", feedback="The last reply named none of the actions.")
        observation, reward, terminated, truncated, info = self._env.step(action)
        success = info.get("is_success", info.get("success"))
        state = _state(terminated, truncated)
        feedback = str(info.get("feedback") or f"The last action earned {float(reward):g}, and the episode {state}.")
        done = bool(terminated or truncated)
        return Step(self._show(observation), float(reward), done, None if success is None else bool(success), feedback)

    def close(self) -> None:
        self._env.close()

    def _action(self, text: str) -> int | str | None:
        if self._actions is None:
            return without_thoughts(text)[: getattr(self._env.action_space, "max_length", None)]
        if isinstance(text, CutOff):  # a sentence that was never finished names no action
            name = read_word(text, list(self._actions))
            return None if name is None else self._actions[name]
        text = without_thoughts(text)
        names = "|".join(f"({re.escape(name)})" for name in self._actions)
        named = [match.lastindex for match in re.finditer(rf"(?<![\w-])(?:{names})(?!\w)", text, re.IGNORECASE)]
        return list(self._actions.values())[named[-1] - 1] if named and named[-1] else None

    def _menu(self) -> str:
        return "" if self._actions is None else f"End your reply with one of: {', '.join(self._actions)}."

    def _show(self, observation: Any) -> str:
        if self._env.render_mode == "ansi":
            return _COLOUR.sub("", _HIGHLIGHT.sub(r"[\1]", str(self._env.render()))).strip("\n")
        if isinstance(observation, Mapping):
            return "\n".join(f"{name}: {part}" for name, part in observation.items())
        return str(observation)


class GymnasiumSuite(Suite[GymnasiumOptions]):
    options_type = GymnasiumOptions
    columns = ("seed",)
    run_in = "thread"

    def check(self) -> None:
        require_extra("gymnasium", "gymnasium", f"{self.key}.name=gymnasium")

    def tasks(self, split: Split) -> list[Task]:
        self.make().close()  # so that a wrong id or space is refused before a model loads
        return super().tasks(split)

    def generate(self, split: Split) -> list[dict[str, int]]:
        parity = 0 if split == "train" else 1  # even seeds train, odd ones evaluate
        first = stable_seed(self.seed, "gymnasium") % 2**30 * 2 + parity
        return [{"seed": first + 2 * number} for number in range(self.options.count(split))]

    def read_row(self, row: Row) -> dict[str, Any]:
        """`seed` and `options` for `reset`. Without an `options` column, the row's other columns are the options."""
        given = row.find("seed")
        seed = 0 if given is None else read_seed(given, row.where)
        options = nested(row.find("options"))
        if options is None:
            others = {key: value for key, value in row.values.items() if key.lower() not in ("seed", "options")}
            return {"seed": seed, "options": others or None}
        if not isinstance(options, dict):
            raise InputError(f"{row.where}: options must be a JSON object, not {options!r:.60}.")
        return {"seed": seed, "options": options}

    def make(self) -> Env:
        env = self._create()
        return GymnasiumEnv(env, self.options.system, self._actions(env.action_space, self.options.actions))

    def _create(self) -> Any:
        import gymnasium

        name = self.options.id
        key = f"{self.key}.options.id"
        arguments = copy.deepcopy(self.options.kwargs)
        if name is None:
            raise InputError(f"Set {key} to a Gymnasium environment, such as Taxi-v4 or file.py:Class.")
        place, _, short = name.rpartition(":")
        try:
            if isinstance(name, GivenCode) or (place and isinstance(getattr(import_place(place, key), short, 0), type)):
                env = load_object(name, key)(**arguments)
            else:  # the checker would reject text that strays from a declared character set
                env = gymnasium.make(short, **{"disable_env_checker": True, **arguments})
        except (gymnasium.error.Error, TypeError, KeyError, ValueError) as error:
            raise InputError(f"{key}: cannot make {name}: {type(error).__name__}: {error}") from error
        if not isinstance(env, gymnasium.Env):
            raise InputError(f"{key}: {name} must be a subclass of gymnasium.Env.")
        return env

    def _actions(self, space: Any, names: Sequence[str]) -> dict[str, int] | None:
        """Each action's number by its name, or None where the action is the text itself."""
        from gymnasium import spaces

        key = f"{self.key}.options"
        if isinstance(space, spaces.Discrete):
            numbers = range(int(space.start), int(space.start + space.n))
            if names and not len(names) == len({name.lower() for name in names if name}) == len(numbers):
                raise InputError(f"{key}.actions must have {len(numbers)} different names, one for each action.")
            pairs = zip(names or map(str, numbers), numbers, strict=True)
            return dict(sorted(pairs, key=lambda pair: -len(pair[0].split())))  # "pick up" is tried before "pick"
        if isinstance(space, spaces.Box | spaces.MultiBinary | spaces.MultiDiscrete | spaces.Dict | spaces.Tuple):
            raise InputError(f"{key}.id: its actions are {type(space).__name__}, and must be Text or Discrete.")
        if names:
            raise InputError(f"{key}.actions names the actions of a Discrete space, but this environment takes text.")
        return None


def _state(terminated: bool, truncated: bool) -> str:
    if terminated:
        return "ended"
    return "ran out of time" if truncated else "had not ended"
