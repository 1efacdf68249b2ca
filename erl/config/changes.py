"""What a resumed run keeps of its stored settings, and the changes that it cannot take."""

from __future__ import annotations

import dataclasses
from typing import Any

from erl.config.fields import build, leaves
from erl.config.paths import Move
from erl.config.schema import Config, command_of
from erl.system.secrets import without_secrets

Tree = dict[str, Any]

_ALGORITHM_IN_SFT = ("algorithm.name", "algorithm.weights.distill")  # it reads no other key of that section


def with_stored(given: Config, stored: Config) -> Config:
    """`given`, with the stored value of every key that its command left unsaid."""
    moved = Move(stored.run.dir, given.run.dir).applied_to(stored)
    return build(Config, _filled(dataclasses.asdict(given), command_of(given).unsaid, dataclasses.asdict(moved)))


def _filled(given: Tree, unsaid: Tree, stored: Tree) -> Tree:
    """A value that is no longer the one in `unsaid` has been set by a program since, and so is said."""
    filled = {key: value for key, value in stored.items() if key not in unsaid}
    for key, value in given.items():
        if all(isinstance(tree.get(key), dict) for tree in (given, unsaid, stored)):
            filled[key] = _filled(value, unsaid[key], stored[key])
        elif key not in unsaid or unsaid[key] != value:
            filled[key] = value
        elif key in stored:
            filled[key] = stored[key]
    return {key: filled[key] for key in stored | given if key in filled}  # the order of a mixture decides its draws


def changed_keys(stored: Config, given: Config) -> list[str]:
    """The differences that would make a resumed run another run, each as `key (was x, now y)`."""
    changes = [
        change
        for key, change in differences(stored, given).items()
        if not (given.algorithm.supervised and key.startswith("algorithm.") and key not in _ALGORITHM_IN_SFT)
    ]
    origin = given.run.start_from  # which may be left out, once the branch has begun
    if origin is not None and not Move(stored.run.dir, given.run.dir).is_same(stored.run.start_from, origin):
        changes.append(_change("run.start_from", stored.run.start_from, origin))
    return changes


def differences(stored: Config, given: Config) -> dict[str, str]:
    """By key, those in the settings that decide what is trained. A file that has only moved is none."""
    old = _binding(stored)
    new = _binding(given)
    move = Move(stored.run.dir, given.run.dir)
    keys = [key for key in old | new if not move.is_same(old.get(key), new.get(key))]
    return {key: _change(key, old.get(key), new.get(key)) for key in keys}


def _change(key: str, old: Any, new: Any) -> str:
    return f"{key} (was {old!r}, now {new!r})"


def _binding(config: Config) -> dict[str, Any]:
    settings = leaves(config)
    for name, source in config.env.mix.items():
        settings += leaves(source, f"env.mix.{name}.")
    binding: dict[str, Any] = {}
    for key, value, field in settings:
        if field.metadata["free"] or key.startswith(("eval.", "run.")) or key == "env.mix":
            continue
        binding |= {f"{key}.{name}": item for name, item in value.items()} if isinstance(value, dict) else {key: value}
    if config.train.schedule != "constant":  # its last step decides every step's rate
        binding["train.steps"] = config.train.steps
    return without_secrets(binding)
