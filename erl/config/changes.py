"""The changes of settings that a resumed run cannot take."""

from __future__ import annotations

from typing import Any

from erl.config.fields import leaves
from erl.config.schema import Config
from erl.config.secrets import without_secrets


def changed_keys(stored: Config, given: Config) -> list[str]:
    """The differences that would make a resumed run another run, each as `key (was x, now y)`."""
    old, new = _binding(stored), _binding(given)
    return [
        f"{key} (was {old.get(key)!r}, now {new.get(key)!r})" for key in {**old, **new} if old.get(key) != new.get(key)
    ]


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
