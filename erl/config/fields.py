"""Strict conversion of plain mappings into frozen dataclasses, with errors that name the key."""

from __future__ import annotations

import dataclasses
import math
import operator
import types
from collections.abc import Mapping
from typing import Any, Literal, NewType, TypeVar, Union, get_args, get_origin, get_type_hints

from erl.errors import InputError, suggest
from erl.system.given import GivenCode, GivenRows

T = TypeVar("T")
Code = NewType("Code", str)  # a user's function or class, as `file.py:name` or `module:name`

_NOUNS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    type(None): "null",
    Code: "file.py:name",
}
_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le}


def setting(default: Any, doc: str, *, free: bool = False, **bounds: float) -> Any:
    """A documented field. `bounds` are at_least, above and at_most. A `free` one may change when a run is resumed."""
    metadata = {"doc": doc, "free": free, "bounds": bounds}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def build(cls: type[T], values: Any, key: str = "") -> T:
    """An instance of the dataclass `cls` from a mapping that stands at `key` in the config."""
    if not isinstance(values, Mapping):
        raise InputError(f"{key or 'The config'} must be a mapping of keys to values, not {values!r}.")
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    hints = get_type_hints(cls)
    prefix = f"{key}." if key else ""
    built = {}
    for name, value in values.items():
        path = f"{prefix}{name}"
        if name not in fields:
            raise UnknownKey(path, [prefix + known for known in fields])
        built[name] = _convert(hints[name], value, path)
        for kind, bound in fields[name].metadata.get("bounds", {}).items():
            if isinstance(built[name], int | float) and not _BOUNDS[kind](built[name], bound):
                raise InputError(f"{path} must be {kind.replace('_', ' ')} {bound}, not {value!r}.")
    return cls(**built)


class UnknownKey(InputError):
    def __init__(self, key: str, siblings: list[str]) -> None:
        self.key = key
        names = [sibling.rpartition(".")[2] for sibling in siblings]
        section, dot, name = key.rpartition(".")
        advice = suggest(name, names).replace("mean ", f"mean {section}{dot}")
        super().__init__(f"Unknown key {key}. {advice}")


def leaves(instance: Any, prefix: str = "") -> list[tuple[str, Any, dataclasses.Field[Any]]]:
    """Every setting beneath a dataclass instance, as (dotted key, value, field)."""
    found = []
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name)
        if dataclasses.is_dataclass(value):
            found += leaves(value, f"{prefix}{field.name}.")
        else:
            found.append((prefix + field.name, value, field))
    return found


def _convert(hint: Any, value: Any, key: str) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Any:
        return value
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return build(hint, {} if value is None else value, key)
    if origin is dict and isinstance(value, Mapping | None):
        return {str(name): _convert(arguments[1], item, f"{key}.{name}") for name, item in (value or {}).items()}
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return tuple(_convert(arguments[0], item, key) for item in items)
    choices = arguments if origin in (Union, types.UnionType) else (hint,)
    for choice in choices:
        if get_origin(choice) is Literal:
            if any(type(value) is type(allowed) and value == allowed for allowed in get_args(choice)):
                return value
        elif choice is Code:
            if isinstance(value, str) and ":" in value.strip(":"):
                return value
        elif choice is str and isinstance(value, GivenRows):  # which are made only for the keys that take them
            return value
        elif choice is float and type(value) in (int, float) and math.isfinite(value):
            return float(value)
        elif choice is int and type(value) is float and value.is_integer():
            return int(value)
        elif choice is not float and type(value) is choice:
            return value
    if str in choices and type(value) is int:  # a folder named 2026
        return str(value)
    shown = "a function or class" if isinstance(value, GivenCode) else repr(value)
    raise InputError(f"{key} must be {describe(hint)}, not {shown}.")


def describe(hint: Any) -> str:
    """A type in words."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return " or ".join(map(str, arguments))
    if origin in (Union, types.UnionType):
        return " or ".join(map(describe, arguments))
    if origin is tuple:
        return f"a list of {describe(arguments[0])}"
    return _NOUNS.get(hint, "a mapping")
