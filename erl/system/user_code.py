"""Loads the classes and functions that a config names as `file.py:name` or `module:name`, and calls them."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import psutil

from erl.errors import InputError, RunError, suggest
from erl.system.given import INSTALLED, PLACE, GivenCode, is_unnamed

T = TypeVar("T")

_importing = threading.RLock()
_module_names: dict[Path, str] = {}
_added_folders: set[str] = set()  # to sys.path
# Of the modules of this process's jobs, as each was when the last job that uses it began.
_digests: dict[UserModule, str] = {}
_imports: dict[UserModule, set[UserModule]] = {}


def load_object(reference: str, key: str) -> Any:
    """What `reference` names. `key` is where it stands in the config."""
    _make_parsing_thread_safe()
    if isinstance(reference, GivenCode) and is_unnamed(reference):
        return reference.code
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise InputError(f"{key}: expected file.py:name or module:name, not {reference!r}.")
    module = import_place(place, key)
    if not hasattr(module, name):
        own = [known for known, item in vars(module).items() if getattr(item, "__module__", "") == module.__name__]
        raise InputError(f"{key}: {place} has no {name}. {suggest(name, own)}")
    return getattr(module, name)


def import_place(place: str, key: str) -> ModuleType:
    """A file or module, run once, or again after `forget_edited`. Its folder and the current one are importable."""
    if place == PLACE:
        raise InputError(f"{key} was a Python object, which a run folder does not hold. Give it again.")
    with _importing:
        _make_importable(os.getcwd())
        try:
            if place.endswith(".py"):
                return _import_file(file_of(place), key)
            return importlib.import_module(place)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
            at = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
            raise InputError(f"{key}: importing {place} failed{at}: {type(error).__name__}: {error}") from error


@functools.cache
def _make_parsing_thread_safe() -> None:
    """Attempts run on threads, and frameworks parse their tools and the model's code.

    Before Python 3.11.8, two parses at once can end in a SystemError, which an agent would hold against the model.
    """
    parse = ast.parse
    parsing = threading.RLock()

    @functools.wraps(parse)
    def parse_alone(*arguments: Any, **options: Any) -> Any:
        with parsing:
            return parse(*arguments, **options)

    if sys.version_info[:3] < (3, 11, 8):
        ast.parse = parse_alone


def forget_edited(places: Sequence[str]) -> None:
    """At the start of a job, so that it runs these files, and the user's files that they import, as they are now.

    A module that is up to date stays, with whatever it has loaded or the user has set in it.
    """
    with _importing:
        unused = _added_folders - set(map(str, import_folders(places)))
        sys.path[:] = [folder for folder in sys.path if folder not in unused]
        _added_folders.difference_update(unused)
        graph = import_graph(places)
        names = {module.name for module in graph}
        namesakes = {module for module in _imports if module.name in names and module not in graph}
        stale = namesakes | set(filter(_was_edited, graph))
        _imports.update(graph)
        while importers := {module for module, imported in _imports.items() if imported & stale} - stale:
            stale |= importers
        for module in stale:
            _forget(module)
        for module in graph:
            _digests[module] = file_digest(module.path)
            # Python trusts bytecode whose source has the same size and second, and other processes would load it too.
            with contextlib.suppress(OSError):
                _bytecode(module).unlink()
        importlib.invalidate_caches()


def file_digest(path: Path) -> str:
    """Empty if the file cannot be read, as while an editor replaces it."""
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return ""


def _was_edited(module: UserModule) -> bool:
    """The user may have imported one that no job has used: after this process began and its bytecode was written."""
    if module in _digests:
        return _digests[module] != file_digest(module.path)
    compiled = _bytecode(module).stat().st_mtime if _bytecode(module).exists() else 0
    return module.path.stat().st_mtime > max(compiled, psutil.Process().create_time())


def _bytecode(module: UserModule) -> Path:
    return Path(importlib.util.cache_from_source(str(module.path)))


def _forget(module: UserModule) -> None:
    for name in {module.name, _module_names.pop(module.path, module.name)}:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file is not None and Path(file).resolve() == module.path.resolve():
            del sys.modules[name]
            package, _, attribute = name.rpartition(".")
            if package in sys.modules:  # or `from package import module` would still find it
                vars(sys.modules[package]).pop(attribute, None)


def _import_file(path: Path, key: str) -> ModuleType:
    _make_importable(str(path.parent))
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
    with contextlib.suppress(ImportError, ValueError):
        spec = None if "." in path.stem else importlib.util.find_spec(path.stem)
        if spec and spec.origin and Path(spec.origin).resolve() == path.resolve():
            return path.stem
    return f"erl_user_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"


def _make_importable(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that a stray file there cannot stand in for an installed package
        _added_folders.add(folder)
        importlib.invalidate_caches()


@dataclass(frozen=True)
class Extension:
    """Nothing is imported until it is loaded or called, so a config that names one runs no code."""

    key: str  # where it stands in the config
    reference: str

    def load(self) -> Any:
        found = load_object(self.reference, self.key)
        if not callable(found):
            raise self.misuse(f"must be a function or class, not {type(found).__name__}")
        return found

    def load_taking(self, count: int, problem: str) -> Any:
        """The function, unless it cannot be called with that many arguments."""
        function = self.load()
        try:
            inspect.signature(function).bind(*range(count))
        except TypeError:
            raise self.misuse(problem) from None
        except ValueError:
            pass  # a function written in C does not say what it takes
        return function

    def __call__(self, *arguments: Any) -> Any:
        return self.guarded(self.load(), *arguments)

    def guarded(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a part of it. Whatever that raises becomes a message with the place."""
        try:
            return function(*arguments)
        except (InputError, RunError):
            raise
        except Exception as error:
            own_frames = traceback.extract_tb(error.__traceback__)[1:]
            place = "".join(f" ({os.path.basename(frame.filename)}, line {frame.lineno})" for frame in own_frames[:1])
            raise RunError(f"{self.key}: {self.reference} failed{place}: {type(error).__name__}: {error}") from error

    def misuse(self, problem: str) -> InputError:
        return InputError(f"{self.key}: {self.reference} {problem}.")


class UserModule(NamedTuple):
    name: str
    path: Path


def import_graph(places: Sequence[str]) -> dict[UserModule, set[UserModule]]:
    """The modules that `places` name and all that those import from `import_folders`, each with what it imports.

    A place is a module's name or a file, which may be a script in another language.
    Imports inside functions count too. Installed packages and erl are not the user's code.
    """
    folders = import_folders(places)
    waiting = [UserModule(Path(place).stem, file_of(place)) for place in places if _is_file(place)]
    waiting += _modules([place for place in places if not _is_file(place)], folders)
    graph: dict[UserModule, set[UserModule]] = {}
    while waiting:
        module = waiting.pop()
        if module not in graph and module.path.is_file():
            graph[module] = set(_modules(_imported_names(module), folders))
            waiting += graph[module]
    return graph


def import_folders(places: Iterable[str]) -> list[Path]:
    """The current folder, and those that hold the named files and packages."""
    folders = [Path.cwd()]
    for place in places:
        folders += [file_of(place).parent] if _is_file(place) else _folders_of_package(place.partition(".")[0])
    return [folder for folder in dict.fromkeys(folders) if INSTALLED.isdisjoint(folder.parts)]


def file_of(place: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(place)))


def _is_file(place: str) -> bool:
    return place.endswith(".py") or os.path.isabs(place)


def _folders_of_package(name: str) -> list[Path]:
    if name == "erl" or name in sys.stdlib_module_names or any(_modules([name], [Path.cwd()])):
        return []
    with contextlib.suppress(ValueError):  # a module that was made by hand has no spec
        if spec := importlib.util.find_spec(name):
            paths = spec.submodule_search_locations or ([spec.origin] if spec.origin else [])
            return [Path(path).parent for path in paths]
    return []


def _modules(names: Iterable[str], folders: Sequence[Path]) -> Iterator[UserModule]:
    """Those of the dotted names, and of the packages above them, that are files in these folders."""
    for name in names:
        parts = name.split(".")
        for depth in range(1, len(parts) + 1) if parts[0] != "erl" else ():
            stems = [folder.joinpath(*parts[:depth]) for folder in folders]
            files = (file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")))
            if found := next(filter(os.path.isfile, files), None):
                yield UserModule(".".join(parts[:depth]), found)


def _imported_names(module: UserModule) -> Iterator[str]:
    """Each that may be a module, since `from a import b` does not say what b is."""
    if module.path.suffix != ".py":
        return
    try:
        tree = ast.parse(module.path.read_bytes(), module.path)
    except (OSError, SyntaxError, ValueError):  # importing it will say what is wrong, and where
        return
    package = module.name if module.path.name == "__init__.py" else module.name.rpartition(".")[0]
    if package:
        yield package
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):  # a relative import that leads out of its package
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)
