"""A config's paths: made absolute, so that it means the same from any folder, and followed if its project moves."""

from __future__ import annotations

import dataclasses
import filecmp
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from erl.config.fields import build
from erl.config.schema import DEMO_MODEL, Config
from erl.system.given import ROWS, is_unnamed
from erl.system.nesting import map_text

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
        source["options"] = _changed(source["options"], _OPTIONS.get(source["name"], {}))
    return build(Config, tree)


def _changed(options: Any, changes: dict[str, Callable[[Any], Any]]) -> Any:
    """Options have not been checked yet, so what is no mapping is left for its environment to refuse."""
    if not isinstance(options, dict):
        return options
    return {name: changes[name](value) if name in changes else value for name, value in options.items()}


def _file(path: Any) -> Any:
    if not isinstance(path, str) or path.startswith("hf://") or is_unnamed(path):
        return path
    return os.path.abspath(os.path.expanduser(path))


def _model(name: str) -> str:
    """A name that is no folder is a hub id."""
    is_folder = name != DEMO_MODEL and os.path.isdir(os.path.expanduser(name))
    return _file(name) if is_folder else name


def _code(value: Any) -> Any:
    """Every `file.py:name`, at any depth."""

    def absolute(text: str) -> str:
        path, name = _split(text)
        return _file(path) + name if name else text

    return map_text(absolute, value)


def _command(words: Any) -> Any:
    """The words that name a file by a path or with a suffix. A bare name, such as `node`, is looked up on PATH."""
    if not isinstance(words, list | tuple):
        return words
    return [_file(word) if {".", "/"} & set(str(word)) and os.path.isfile(str(word)) else word for word in words]


def _rewards(rewards: Any) -> Any:
    """Their functions alone, since a judge's criteria may speak of `main.py: ...` too."""
    if not isinstance(rewards, dict):
        return rewards
    return {name: _changed(reward, {"function": _code}) for name, reward in rewards.items()}


_OPTIONS: dict[str, dict[str, Callable[[Any], Any]]] = {
    "agent": {"function": _code, "command": _command},
    "gymnasium": {"id": _code},
    "hotpotqa": {"corpus": _file},
    "sql": {"database": _file},
    "logs": {"reward": _code, "rewrite": _code},
    "swe": {"judge": _code, "repositories": _file},
    "table": {"reward": _code, "rewards": _rewards},
}


@dataclass(frozen=True)
class Move:
    """Where a run folder was when its config was written, and where it is."""

    old: str
    new: str

    def is_same(self, stored: Any, given: Any) -> bool:
        """Whether two values of a setting are equal, but for where their files lie."""
        if isinstance(stored, dict) and isinstance(given, dict):
            return stored.keys() == given.keys() and all(self.is_same(stored[key], given[key]) for key in stored)
        if isinstance(stored, list | tuple) and isinstance(given, list | tuple):
            return len(stored) == len(given) and all(map(self.is_same, stored, given))
        if is_unnamed(stored) or is_unnamed(given):
            return _is_same_object(stored, given)
        if stored == given or not (_is_path(stored) and _is_path(given)):
            return stored == given
        old_path, old_name = _split(stored)
        new_path, new_name = _split(given)
        return old_name == new_name and self._is_same_file(old_path, new_path)

    def applied_to(self, config: Config) -> Config:
        """The config with each path that is gone replaced by the one that moved along with the run folder."""
        tree = map_text(self._followed, dataclasses.asdict(config))
        tree["run"]["dir"] = self.new
        return build(Config, tree)

    def _is_same_file(self, old: str, new: str) -> bool:
        """Tasks, prompts and weights have fingerprints besides, and code may be edited in place too."""
        if new == self._along(old):
            return True
        if not os.path.exists(old):
            return os.path.exists(new) and os.path.basename(old) == os.path.basename(new)
        return os.path.exists(new) and (os.path.samefile(old, new) or filecmp.cmp(old, new, shallow=False))

    def _along(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.new, os.path.relpath(path, self.old)))

    def _followed(self, text: str) -> str:
        path, name = _split(text)
        has_moved = _is_path(path) and not os.path.exists(path) and os.path.exists(self._along(path))
        return self._along(path) + name if has_moved else text


def _is_same_object(stored: Any, given: Any) -> bool:
    """A program's object may since have moved to a file, or the other way. Rows have fingerprints besides."""
    if not (isinstance(stored, str) and isinstance(given, str)):
        return False
    has_got_a_name = stored.endswith(":<lambda>") and ":" in given and not is_unnamed(given)
    return ROWS in (stored, given) or has_got_a_name or stored.rpartition(":")[2] == given.rpartition(":")[2]


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and os.path.isabs(value)


def _split(value: str) -> tuple[str, str]:
    """The file, and for `file.py:name` the colon and the name."""
    file, colon, name = value.rpartition(":")
    return (file, colon + name) if file.endswith(".py") else (value, "")
