"""Takes the objects among a program's overrides into a config, and refuses a stored config that needs them again."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

from erl.errors import InputError
from erl.system.given import Given, GivenCode, GivenRows, is_lost

_ROWS_KEY = re.compile(r"env(\.mix\.[^.]+)?\.(train|eval)|sft\.data")


def as_setting(value: Any, key: str, levels: int) -> Any:
    """With a text for each path, each callable and each set of rows. What lies deeper than `levels` stays as it is."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if _ROWS_KEY.fullmatch(key) and not isinstance(value, str | int | None):
        return _rows(value, key)
    if callable(value):
        return GivenCode.of(value, key)
    if levels and isinstance(value, dict):
        return {name: as_setting(item, f"{key}.{name}", levels - 1) for name, item in value.items()}
    if levels and isinstance(value, list | tuple):
        return [as_setting(item, key, levels - 1) for item in value]
    return value


def _rows(value: Any, key: str) -> GivenRows:
    """They are read by every job, so an iterator will not do."""
    if isinstance(value, Mapping):
        advice = " Of a DatasetDict, give one split."
    elif isinstance(value, list | tuple) or (isinstance(value, Sized) and hasattr(value, "features")):
        return GivenRows.of(value, key)  # type: ignore[arg-type]
    else:
        advice = ' Give its `to_dict("records")`.' if hasattr(value, "to_dict") else " Put its rows in a list."
    raise InputError(
        f"{key} must be a file, a list of dicts or a datasets.Dataset, not {type(value).__name__}.{advice}"
    )


def map_given(change: Callable[[Given], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: map_given(change, item) for name, item in tree.items()}
    if isinstance(tree, list | tuple):
        return [map_given(change, item) for item in tree]
    return change(tree) if isinstance(tree, Given) else tree


def with_given(resolved: Any, tree: Any) -> Any:
    """`resolved` was made from `tree` with bare texts, and gets their objects back."""
    if isinstance(tree, dict):
        return {name: with_given(item, tree[name]) for name, item in resolved.items()}
    if isinstance(tree, list | tuple):
        return list(map(with_given, resolved, tree))
    return tree if isinstance(tree, Given) else resolved


def settings_in(tree: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Each single value, with its dotted key."""
    if isinstance(tree, dict):
        for name, item in tree.items():
            yield from settings_in(item, f"{key}.{name}".lstrip("."))
    elif isinstance(tree, list | tuple):
        for item in tree:
            yield from settings_in(item, key)
    else:
        yield key, tree


def refuse_lost(settings: Iterator[tuple[str, Any]]) -> None:
    """All at once, with the words that a command can give in their place."""
    lost = {key: value.partition(":")[2] for key, value in settings if is_lost(value)}
    words = [
        f"{key}=FILE" if _ROWS_KEY.fullmatch(key) else f"{key}=FILE.py:{name if name.isidentifier() else 'NAME'}"
        for key, name in lost.items()
    ]
    if lost:
        raise InputError(
            f"This run was given Python objects, which its folder does not hold. Give them again to erl.load_config, "
            f"or put them in files and add this to the command: {' '.join(words)}"
        )
