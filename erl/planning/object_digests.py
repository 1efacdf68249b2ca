"""Digests of the functions and classes that a program gives in place of a file, by which an edit to them is noticed.

A pickle would not do: it holds the names of a notebook's cells, line numbers, and ids that differ in every process.
"""

from __future__ import annotations

import contextlib
import datetime
import dis
import enum
import functools
import hashlib
import numbers
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from erl.system.given import is_installed
from erl.system.user_code import file_digest, import_graph

_ATOMS = (str, bytes, numbers.Number, type(None), range, enum.Enum, PurePath, datetime.date, datetime.timedelta)
_before_its_job: dict[str, str] = {}  # an object's digest as a job found it, by that with which the job left it


def object_digest(code: object) -> str:
    """Of its code, of the user's code that it names, and of the plain values that those hold."""
    digest = _digest(code)
    return _before_its_job.get(digest, digest)


@contextlib.contextmanager
def changes_overlooked(objects: Iterable[object]) -> Iterator[None]:
    """Around a job. What code does to itself meanwhile, as when it fills a cache or counts its calls, is no edit."""
    before = [(code, object_digest(code)) for code in objects]
    try:
        yield
    finally:
        _before_its_job.update((_digest(code), digest) for code, digest in before)


def _digest(root: object) -> str:
    digest = hashlib.sha256()
    seen: dict[int, tuple[int, object]] = {}  # each is held, or another might get its id
    waiting = [root]
    while waiting:
        value = waiting.pop()
        if isinstance(value, _ATOMS):
            digest.update(f"{value!a},".encode())
        elif id(value) in seen:
            digest.update(f"#{seen[id(value)][0]},".encode())
        else:
            if not isinstance(value, tuple | frozenset):  # whether equal ones are one object is up to the compiler
                seen[id(value)] = len(seen), value
            parts = _parts(value)
            digest.update(f"{type(value).__name__}({len(parts)},".encode())
            waiting += parts
    return digest.hexdigest()


def _parts(value: Any) -> list[Any]:
    """Of a library's object, such as a client or a tensor, only its class counts."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):  # whose order differs among processes
        return sorted(map(ascii, (item for item in value if isinstance(item, (*_ATOMS, tuple)))))
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
    if isinstance(value, FunctionType):
        return _of_function(value)
    if isinstance(value, BuiltinFunctionType):
        return [value.__qualname__]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, ModuleType):
        return [value.__name__, *_files_of(value.__name__)]
    if isinstance(value, type):
        return [value.__name__, value.__bases__, _members(value)] if _is_users(value) else [value.__name__]
    is_read = _is_users(type(value)) or callable(value) or isinstance(value, SimpleNamespace)
    return [type(value), getattr(value, "__dict__", None) if is_read else None]


def _of_function(function: FunctionType) -> list[Any]:
    held = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that has yet to be set
            held.append(cell.cell_contents)
    if not _is_users_namespace(function.__globals__):
        return [function.__qualname__, *held]
    parts: list[Any] = [function.__code__, *held]
    for instruction in _instructions(function.__code__):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            parts.append(function.__globals__.get(instruction.argval))
        elif instruction.opname == "IMPORT_NAME" and instruction.argval:
            parts += _files_of(instruction.argval)
    return parts


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _files_of(module: str) -> list[str]:
    return [file_digest(each.path) for each in sorted(import_graph([module]))]


def _members(kind: type) -> dict[str, Any]:
    """Python keeps notes of its own in a class, under names such as `__firstlineno__`."""
    return {name: item for name, item in vars(kind).items() if not name.startswith("__") or callable(item)}


def _is_users(kind: type) -> bool:
    return _is_users_namespace(getattr(sys.modules.get(kind.__module__), "__dict__", {}))


def _is_users_namespace(names: Mapping[str, Any]) -> bool:
    """A notebook has no file, and nor have the modules that are built into Python."""
    if file := names.get("__file__"):
        return names.get("__name__") == "__main__" or not is_installed(file)
    return names.get("__name__") not in sys.stdlib_module_names
