"""Loads the classes and functions that a config names as `file.py:name` or `module:name`."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import importlib.util
import os
import sys
import threading
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from erl.errors import InputError, suggest

_importing = threading.RLock()
_module_names: dict[Path, str] = {}


def load_object(reference: str, key: str) -> Any:
    """What `reference` names. `key` is where it stands in the config."""
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise InputError(f"{key}: expected file.py:name or module:name, not {reference!r}.")
    module = import_place(place, key)
    if not hasattr(module, name):
        own = [known for known, item in vars(module).items() if getattr(item, "__module__", "") == module.__name__]
        raise InputError(f"{key}: {place} has no {name}. {suggest(name, own)}")
    return getattr(module, name)


def import_place(place: str, key: str) -> ModuleType:
    """A file or module, run once in a process. The current folder and the file's own are importable."""
    with _importing:
        _make_importable(os.getcwd())
        try:
            if place.endswith(".py"):
                return _import_file(Path(place).expanduser().absolute(), key)
            return importlib.import_module(place)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
            at = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
            raise InputError(f"{key}: importing {place} failed{at}: {type(error).__name__}: {error}") from error


def _import_file(path: Path, key: str) -> ModuleType:
    name = _module_names.get(path) or _module_names.setdefault(path, _module_name(path, key))
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader  # noqa: PT018
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _module_name(path: Path, key: str) -> str:
    """The file's own name, under which a process that it spawns can import it, unless that is another module's."""
    if not path.is_file():
        raise InputError(f"{key}: no such file: {path}")
    _make_importable(str(path.parent))
    with contextlib.suppress(ImportError, ValueError):
        spec = None if "." in path.stem else importlib.util.find_spec(path.stem)
        if spec and spec.origin and Path(spec.origin).resolve() == path.resolve():
            return path.stem
    return f"erl_user_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"


def _make_importable(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that a stray file there cannot stand in for an installed package
        importlib.invalidate_caches()
