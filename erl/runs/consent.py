"""Which of the code that a run's config names may run, when all that the user gave is the run folder."""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from erl.config.schema import REFLECTOR_KEY_VARIABLE, AlgorithmConfig, Config, EnvConfig
from erl.errors import InputError
from erl.runs.history import flattened

_CODE_OPTIONS = ("reward", "judge", "id", "function")  # any colon in these makes them code
_COMMANDS = (".container", ".command", ".judge.url")  # the last is sent a key from the user's variables
_EXTENSIONS = ("algorithm.estimator", "algorithm.loss", "algorithm.memory", "run.callbacks")


def code_in_env(folder: Path, stored: EnvConfig, env: EnvConfig) -> dict[str, Any]:
    """The settings that need consent. `env` is `stored` with its files where they now lie."""
    before = _settings(stored)
    return {
        key: value for key, value in _settings(env).items() if _needs_consent(key, value, folder, value != before[key])
    }


def code_in_training(folder: Path, stored: Config, config: Config) -> dict[str, Any]:
    """The same for all that training opens."""
    before = flattened(dataclasses.asdict(stored))
    after = flattened(dataclasses.asdict(config))
    named = {
        key: after[key] for key in _EXTENSIONS if _needs_consent(key, after[key], folder, after[key] != before[key])
    }
    named |= {key: after[key] for key in ("model.trust_remote_code", "sampler.url") if after[key]}
    return named | served_reflector(config.algorithm) | code_in_env(folder, stored.env, config.env)


def served_reflector(algorithm: AlgorithmConfig) -> dict[str, Any]:
    if not algorithm.reflector_is_served:
        return {}
    named = {"algorithm.reflector": algorithm.reflector}
    variable = algorithm.reflector_server.key_variable
    if variable != REFLECTOR_KEY_VARIABLE:  # it could name any secret of the user's
        named["algorithm.reflector_server.key_variable"] = variable
    return named


def require_consent(folder: Path, settings: Mapping[str, Any]) -> None:
    """Refuse these settings, with the words that repeat them on the command line."""
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in settings.items()}
    needed = [shlex.quote(f"{key}={text}") for key, text in texts.items()]
    if needed:
        raise InputError(
            f"{folder} names code to run or a service to call, which a run folder alone may not do. If you trust it, "
            f"add this to the command: {' '.join(needed)}"
        )


def _settings(env: EnvConfig) -> dict[str, Any]:
    """Each source's name, and its options at any depth. What a user's class does with its own is up to that class."""
    settings: dict[str, Any] = {}
    for name, source in env.sources.items():
        options = flattened(source.options, "options.")
        if ":" in source.name:
            options = {key: value for key, value in options.items() if ".py:" in str(value)}
        prefix = f"env.mix.{name}." if env.mix else "env."
        settings |= flattened({"name": source.name} | options, prefix)
    return settings


def _needs_consent(key: str, value: Any, folder: Path, moved: bool) -> bool:
    """The user's own files and environment classes run. Code from the folder, commands and any old function do not."""
    if key.endswith(_COMMANDS):
        return bool(value)
    if isinstance(value, dict):
        return any(_needs_consent(f"{key}.{name}", item, folder, moved) for name, item in value.items())
    if isinstance(value, list | tuple):
        return any(_needs_consent(key, item, folder, moved) for item in value)
    if not isinstance(value, str) or ":" not in value:
        return False
    place = value.rpartition(":")[0]
    if place.endswith(".py"):
        # A file that came along with the folder is the user's own only if they work in the folder that holds it.
        return _lies_in(place, folder) or (moved and not _lies_in(place, Path.cwd()))
    if ".options." not in key and key not in _EXTENSIONS:
        return _lies_in(place.replace(".", "/"), folder)
    return key.rpartition(".")[2] in _CODE_OPTIONS or ("://" not in value and _is_module(place))


def _lies_in(path: str, folder: Path) -> bool:
    return Path(path).expanduser().resolve().is_relative_to(folder.resolve())


def _is_module(place: str) -> bool:
    """Whether importing it could find something. Nothing is imported."""
    package = place.partition(".")[0]
    if not package.isidentifier():
        return False
    return importlib.util.find_spec(package) is not None or Path(package).is_dir() or Path(f"{package}.py").is_file()
