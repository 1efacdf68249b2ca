"""A run's stored settings: what they bind a resume to, and how `erl-eval` and `erl-export` take them.

A run folder runs no code unasked: what its config names may need the consent of a user who gave only the folder.
"""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from erl.config.changes import changed_keys, differences, with_stored
from erl.config.load import read_stored_config
from erl.config.paths import Move
from erl.config.schema import Config, EnvConfig, Served, command_of
from erl.errors import InputError
from erl.runs.checkpoints import Checkpoints
from erl.runs.history import CONFIG, SFT_STAGE, check_run, flattened, is_run, last_step
from erl.system.files import PARTIAL
from erl.system.given import is_unnamed
from erl.system.secrets import refuse_hidden

LOCK = ".lock"

# What belonged to the training machine, or could make the folder run code, is not taken from it. An estimator and a
# loss may stay, as only training loads them.
_FORGOTTEN = (
    "model.trust_remote_code=false",
    "sampler.url=null",
    "sampler.backend=auto",
    "train.ranks=auto",
    "train.deepspeed_config=null",
    "run.callbacks=[]",
    "run.start_from=null",
)
_NOT_IN_EVALUATION = (
    "model.chat_template=null",  # the run's model has it
    "sft.data=null",
    "sft.steps=0",
    "sft.demonstrations=null",
)

_CODE_OPTIONS = ("reward", "judge", "id", "function", "rewrite")  # any colon in these makes them code
_COMMANDS = (".container", ".command", ".judge.url")  # the last is sent a key from the user's variables
_EXTENSIONS = ("algorithm.estimator", "algorithm.loss", "algorithm.memory", "run.callbacks")


def stored_config(folder: Path, overrides: Sequence[str] = ()) -> Config:
    return read_stored_config(folder / CONFIG, overrides)


def has_trained(folder: Path) -> bool:
    """A run that failed before its first step ended binds no one to its settings."""
    if not is_run(folder):
        return False
    began = check_run(folder).get("started_from", {}).get("step", 0)
    return last_step(folder) > began or bool(Checkpoints(folder).folders()) or has_trained(folder / SFT_STAGE)


def check_resumable(config: Config, fingerprints: Mapping[str, str]) -> None:
    """`run.dir` must be empty, or hold this same run."""
    folder = Path(config.run.dir)
    if not is_run(folder):
        if folder.is_file() or (folder.is_dir() and not all(map(_is_no_content, os.listdir(folder)))):
            raise InputError(f"run.dir: {folder} is neither empty nor a run folder, so it is left alone. Name another.")
        return
    if not has_trained(folder):
        return
    _refuse_changes(stored_config(folder), config)
    for name, stored in check_run(folder).get("fingerprints", {}).items():  # an older run has fewer
        if fingerprints.get(name, stored) != stored:
            key, _, part = name.partition(":")
            raise InputError(
                f"{key}: the {part or 'data'} has changed since the run in {folder} began. For a new run, set run.dir."
            )


def _is_no_content(name: str) -> bool:
    return name in (LOCK, "lost+found") or name.endswith(PARTIAL)


def _refuse_changes(stored: Config, config: Config) -> None:
    changes = "; ".join(changed_keys(stored, config))
    if changes:
        raise InputError(f"{config.run.dir} holds a run with other settings: {changes}. For a new run, set run.dir.")


def config_to_train(given: Config) -> Config:
    """A run that `run.dir` holds keeps the settings that it stored, for every key that the command leaves unsaid."""
    folder = Path(given.run.dir)
    if not has_trained(folder):
        return given
    stored = stored_config(folder)
    config = with_stored(given, stored) if _is_its_recipe(given, stored) else given
    _refuse_changes(stored, config)
    kept = kept_settings(given, config)
    for key, value in kept.items():
        refuse_hidden(value, key)
    code = code_in_training(folder, stored, Move(stored.run.dir, given.run.dir).applied_to(stored))
    require_consent(folder, {key: value for key, value in code.items() if key in kept})
    return config


def kept_settings(given: Config, config: Config) -> dict[str, Any]:
    """By dotted key, where the run's are not those of a new run. None stands for an option that the run lacks."""
    new = flattened(dataclasses.asdict(given))
    own = flattened(dataclasses.asdict(config))
    return {key: own.get(key) for key in own | new if own.get(key) != new.get(key)}


def _is_its_recipe(given: Config, stored: Config) -> bool:
    """To name another recipe than the run's is to say all its keys. Older runs noted none: their environment tells."""
    recipe = command_of(given).recipe
    facts = check_run(Path(given.run.dir))
    if recipe is None:
        return True
    return facts["recipe"] == recipe if "recipe" in facts else "env.name" not in differences(stored, given)


def config_to_export(folder: Path, overrides: Sequence[str]) -> Config:
    """`model.name` is the model that the run began from. The environment is not vouched for, and is never opened."""
    stored, move = _read(folder, overrides)
    return move.applied_to(stored)


def config_to_evaluate(
    folder: Path, overrides: Sequence[str], *, with_memory: bool = False, with_reflector: bool = False
) -> Config:
    """`model.name` is the run folder, unless the overrides name another. `with_*`: that is going to be opened."""
    model = f"model.name={json.dumps(str(folder.absolute()), ensure_ascii=False)}"
    own_model = [model, *_NOT_IN_EVALUATION]
    if _read(folder, [])[0].algorithm.lessons_only:  # its model is the one that it began with
        own_model = []
    stored, move = _read(folder, [*own_model, *overrides])
    config = move.applied_to(stored)
    given = flattened(OmegaConf.to_container(OmegaConf.from_dotlist(list(overrides))))
    named = code_in_env(folder, stored.env, config.env)
    if with_memory and ":" in str(config.algorithm.memory):
        named["algorithm.memory"] = config.algorithm.memory
    if with_reflector:
        named |= _server_settings(config.algorithm.served_reflector)
    require_consent(folder, {key: value for key, value in named.items() if key not in given})
    return config


def _read(folder: Path, overrides: Sequence[str]) -> tuple[Config, Move]:
    check_run(folder)
    move = Move(stored_config(folder).run.dir, str(folder.absolute()))
    return stored_config(folder, [*_FORGOTTEN, *overrides]), move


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
    named |= _server_settings(config.algorithm.served_reflector) | _server_settings(config.algorithm.served_reviser)
    return named | code_in_env(folder, stored.env, config.env)


def _server_settings(served: Served | None) -> dict[str, Any]:
    if served is None:
        return {}
    named = {served.key: served.url}
    if not served.has_default_key:  # it could name any secret of the user's
        named[f"{served.key}_server.key_variable"] = served.options.key_variable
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
    if not isinstance(value, str) or ":" not in value or is_unnamed(value):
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
