"""Takes the objects among a program's overrides into a config, and refuses a stored config that needs them again."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

from erl.config.schema import Config
from erl.errors import InputError
from erl.system.given import ROWS, Given, GivenCode, GivenRows, is_lost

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


def settings_in(tree: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each single value, with its dotted key."""
    if isinstance(tree, dict):
        for name, item in tree.items():
            yield from settings_in(item, f"{key}.{name}".lstrip("."))
    elif isinstance(tree, list | tuple):
        for item in tree:
            yield from settings_in(item, key)
    else:
        yield key, tree


def with_objects_for_classes(tree: Any) -> Any:
    """A user's class gets an option as the object itself, so no name may be stored that would reach it as a text."""
    if not isinstance(tree, dict):
        return tree
    if ":" in str(tree.get("name")) and "options" in tree:
        tree = tree | {"options": map_given(_never_by_name, tree["options"])}
    if isinstance(tree.get("mix"), dict):
        tree = tree | {"mix": {name: with_objects_for_classes(source) for name, source in tree["mix"].items()}}
    return tree


def _never_by_name(given: Any) -> GivenCode:
    return GivenCode.of(given.code, given.key, by_name=False)


def refuse_lost(config: Config, *, training: bool) -> None:
    """All that the job needs at once, with the words that a command can give in their place."""
    settings = {
        key: value
        for key, value in settings_in(dataclasses.asdict(config))
        if is_lost(value) and (training or (key.startswith("env.") and not key.endswith(".train")))
    }
    if not settings:
        return
    problem = f"{', '.join(settings)}: the run was given Python objects, which its folder does not hold"
    sources = {f"env.mix.{name}": source for name, source in config.env.mix.items()} or {"env": config.env}
    of_classes = tuple(f"{key}.options." for key, source in sources.items() if ":" in source.name)
    if any(key.startswith(of_classes) for key in settings):  # which no command can give
        raise InputError(f"{problem}. Give them again to erl.load_config, for erl.train or erl.evaluate.")
    words = " ".join(_word_for(key, value) for key, value in settings.items())
    raise InputError(
        f"{problem}. Give them again to erl.load_config, or put them in files and add this to the command: {words}"
    )


def _word_for(key: str, lost: str) -> str:
    name = lost.partition(":")[2]
    return f"{key}=FILE" if lost == ROWS else f"{key}=FILE.py:{name if name.isidentifier() else 'NAME'}"
