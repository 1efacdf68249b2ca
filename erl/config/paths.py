"""Makes a config's paths absolute, so that a run folder's config means the same from any folder."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from erl.config.fields import build
from erl.config.schema import DEMO_MODEL, Config

_FILES = [
    ("model", "chat_template"),
    ("sft", "data"),
    ("train", "deepspeed_config"),
    ("sampler", "weights_dir"),
    ("run", "dir"),
    ("run", "start_from"),
]
_CODE = [("algorithm", "estimator"), ("algorithm", "loss"), ("algorithm", "memory"), ("run", "callbacks")]


def with_absolute_paths(config: Config) -> Config:
    tree = dataclasses.asdict(config)
    for section, key in _FILES:
        tree[section][key] = _file(tree[section][key])
    if config.algorithm.prompts_file is not None:
        tree["algorithm"]["prompts"] = _file(config.algorithm.prompts_file)
    for section, key in _CODE:
        tree[section][key] = _code(tree[section][key])
    tree["model"]["name"] = _model(config.model.name)
    if config.algorithm.teacher_is_named:
        tree["algorithm"]["teacher"] = _model(config.algorithm.teacher)
    for source in [tree["env"], *tree["env"]["mix"].values()]:
        source["name"] = _code(source["name"])
        source["train"] = _file(source["train"])
        source["eval"] = _file(source["eval"])
        for option, absolute in _OPTIONS.get(source["name"], {}).items():
            if option in source["options"]:
                source["options"][option] = absolute(source["options"][option])
    return build(Config, tree)


def _file(path: Any) -> Any:
    if not isinstance(path, str) or path.startswith("hf://"):
        return path
    return os.path.abspath(os.path.expanduser(path))


def _model(name: str) -> str:
    """A name that is no folder is a hub id."""
    is_folder = name != DEMO_MODEL and os.path.isdir(os.path.expanduser(name))
    return _file(name) if is_folder else name


def _code(value: Any) -> Any:
    """Every `file.py:name`, at any depth."""
    if isinstance(value, dict):
        return {key: _code(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_code(item) for item in value]
    if isinstance(value, str):
        file, _, name = value.rpartition(":")
        if file.endswith(".py"):
            return f"{_file(file)}:{name}"
    return value


def _command(words: Any) -> Any:
    """The words that name a file by a path or with a suffix. A bare name, such as `node`, is looked up on PATH."""
    if not isinstance(words, list | tuple):
        return words
    return [_file(word) if {".", "/"} & set(str(word)) and os.path.isfile(str(word)) else word for word in words]


_OPTIONS: dict[str, dict[str, Callable[[Any], Any]]] = {
    "agent": {"function": _code, "command": _command},
    "gymnasium": {"id": _code},
    "hotpotqa": {"corpus": _file},
    "table": {"reward": _code, "rewards": _code},
}
