"""A user's own `erl.Env`, with the rows of their task files."""

from __future__ import annotations

import copy
import inspect
from typing import Any

from erl.config.fields import UnknownKey
from erl.config.objects import map_given
from erl.envs.protocol import Env
from erl.envs.suite import RowSuite
from erl.errors import InputError
from erl.system.user_code import load_object


class CustomSuite(RowSuite[dict[str, Any]]):
    """Holds a file's class by name only, so that a worker process imports it afresh."""

    def read_options(self) -> dict[str, Any]:
        env_class = self._env_class()
        options = dict(self.source.options)
        parameters = inspect.signature(env_class).parameters.values()
        named = [item for item in parameters if item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY)]
        prefix = f"{self.key}.options."
        unknown = sorted(options.keys() - {item.name for item in named})
        if unknown and not any(item.kind is item.VAR_KEYWORD for item in parameters):
            raise UnknownKey(prefix + unknown[0], [prefix + item.name for item in named])
        if missing := [item.name for item in named if item.default is item.empty and item.name not in options]:
            raise InputError(f"Set {prefix}{missing[0]}: {self.source.name.rpartition(':')[2]} has no default for it.")
        return options

    def make(self) -> Env:
        options = map_given(lambda given: load_object(given, given.key), copy.deepcopy(self.options))
        env = self._env_class()(**options)
        if not isinstance(env, Env):
            raise InputError(f"{self.key}.name: {self.source.name} must return an erl.Env, not {type(env).__name__}.")
        return env

    def _env_class(self) -> Any:
        found = load_object(self.source.name, f"{self.key}.name")
        if callable(found) and not isinstance(found, type):
            return found  # a function that makes one, such as a partial of the class
        if not (isinstance(found, type) and issubclass(found, Env)):
            raise InputError(f"{self.key}.name: {self.source.name} must be a subclass of erl.Env.")
        for method in ("reset", "step"):
            if getattr(found, method) is getattr(Env, method):
                raise InputError(f"{self.key}.name: {found.__name__} has no {method} method.")
        return found
