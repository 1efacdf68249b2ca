"""The config with which a finished run is evaluated."""

from __future__ import annotations

import json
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


def config_of_run(folder: Path, overrides: Sequence[str]) -> Config:
    check_run(folder)
    model = f"model.name={json.dumps(str(folder.absolute()), ensure_ascii=False)}"
    config = read_stored_config(folder / "config.yaml", [model, *_FORGOTTEN, *overrides])
    given = {override.partition("=")[0] for override in overrides}
    for name, source in config.env.sources.items():
        prefix = f"env.mix.{name}" if config.env.mix else "env"
        named = {"name": source.name} | {f"options.{key}": value for key, value in source.options.items()}
        for key, value in named.items():
            if _names_code(source.name, key, value) and f"{prefix}.{key}" not in given:
                raise InputError(
                    f"{folder} names code to run, and a run folder alone never starts any. If you trust it, "
                    f"add this to the command: {prefix}.{key}={value if isinstance(value, str) else json.dumps(value)}"
                )
    return config


def _names_code(environment: str, key: str, value: object) -> bool:
    return bool(value) and (":" in str(value) and "://" not in str(value))
