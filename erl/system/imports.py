"""Which of the user's Python files a named one imports, found by reading them. Nothing is run."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_INSTALLED = {"site-packages", "dist-packages"}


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
    return [folder for folder in dict.fromkeys(folders) if _INSTALLED.isdisjoint(folder.parts)]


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
