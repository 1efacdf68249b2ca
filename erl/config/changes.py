"""The changes of settings that a resumed run cannot take."""

from __future__ import annotations

from typing import Any

from erl.config.fields import leaves
from erl.config.moves import Move
from erl.config.schema import Config
from erl.system.secrets import without_secrets


def changed_keys(stored: Config, given: Config) -> list[str]:
    """The differences that would make a resumed run another run, each as `key (was x, now y)`."""
    changes = list(differences(stored, given).values())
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
