"""The config with which a finished run is evaluated."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence
from pathlib import Path

from erl.config.load import read_stored_config
from erl.config.schema import Config
from erl.errors import InputError
from erl.runs.reading import check_run

# What belonged to the training machine, or could make the folder run code, is not taken from it.
_FORGOTTEN = (
    "model.trust_remote_code=false",
    "model.chat_template=null",  # model/ has it
    "sampler.url=null",
    "sampler.backend=auto",
    "train.ranks=auto",
    "train.deepspeed_config=null",
    "sft.data=null",
    "sft.steps=0",
    "sft.demonstrations=null",
)
_CODE_OPTIONS = ("reward", "judge", "id", "container")


def config_of_run(folder: Path, overrides: Sequence[str]) -> Config:
    check_run(folder)
    model = f"model.name={json.dumps(str(folder.absolute()), ensure_ascii=False)}"
    config = read_stored_config(folder / "config.yaml", [model, *_FORGOTTEN, *overrides])
    given = {override.partition("=")[0] for override in overrides}
    for name, source in config.env.sources.items():
        prefix = f"env.mix.{name}" if config.env.mix else "env"
        named = {"name": source.name} | {f"options.{key}": source.options.get(key) for key in _CODE_OPTIONS}
        for key, value in named.items():
            if isinstance(value, str) and _needs_consent(key, value, folder) and f"{prefix}.{key}" not in given:
                raise InputError(
                    f"{folder} names code to run, which a run folder alone may not do. If you trust it, add this to "
                    f"the command: {shlex.quote(f'{prefix}.{key}={value}')}"
                )
    return config


def _needs_consent(key: str, value: str, folder: Path) -> bool:
    """The user's own files and environment classes run. Code from the folder, commands and any old function do not."""
    place, colon, _ = value.rpartition(":")
    if key == "options.container" or not colon:
        return key == "options.container"
    file = Path(place if place.endswith(".py") else place.replace(".", "/"))
    return file.resolve().is_relative_to(folder.resolve()) or not (key == "name" or place.endswith(".py"))
