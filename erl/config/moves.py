"""A stored config holds absolute paths, and its project may have moved since."""

from __future__ import annotations

import dataclasses
import filecmp
import os
from dataclasses import dataclass
from typing import Any

from erl.config.fields import build
from erl.config.schema import Config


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
        if stored == given or not (_is_path(stored) and _is_path(given)):
            return stored == given
        old_path, old_name = _split(stored)
        new_path, new_name = _split(given)
        return old_name == new_name and self._is_same_file(old_path, new_path)

    def applied_to(self, config: Config) -> Config:
        """The config with each path that is gone replaced by the one that moved along with the run folder."""
        tree = self._followed(dataclasses.asdict(config))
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

    def _followed(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._followed(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._followed(item) for item in value]
        if not _is_path(value):
            return value
        path, name = _split(value)
        has_moved = not os.path.exists(path) and os.path.exists(self._along(path))
        return self._along(path) + name if has_moved else value


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and os.path.isabs(value)


def _split(value: str) -> tuple[str, str]:
    """The file, and for `file.py:name` the colon and the name."""
    file, colon, name = value.rpartition(":")
    return (file, colon + name) if file.endswith(".py") else (value, "")
