"""A run's stored settings, as `erl-eval` and `erl-export` take them. Opening a run folder runs no code unasked."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from omegaconf import OmegaConf

from erl.config.load import read_stored_config
from erl.config.moves import Move
from erl.config.schema import REFLECTOR_KEY_VARIABLE, Config
from erl.runs.consent import code_in_env, require_consent
from erl.runs.reading import check_run, flattened

# What belonged to the training machine, or could make the folder run code, is not taken from it. An estimator and a
# loss may stay, as only training loads them.
_FORGOTTEN = (
    "model.trust_remote_code=false",
    "sampler.url=null",
    "sampler.backend=auto",
    "train.ranks=auto",
    "train.deepspeed_config=null",
    "run.callbacks=[]",
    "run.start_from=null",
)
_NOT_IN_EVALUATION = (
    "model.chat_template=null",  # the run's model has it
    "sft.data=null",
    "sft.steps=0",
    "sft.demonstrations=null",
)


def config_to_export(folder: Path, overrides: Sequence[str]) -> Config:
    """`model.name` is the model that the run began from. The environment is not vouched for, and is never opened."""
    stored, move = _read(folder, overrides)
    return move.applied_to(stored)


def config_to_evaluate(
    folder: Path, overrides: Sequence[str], *, with_memory: bool = False, with_reflector: bool = False
) -> Config:
    """`model.name` is the run folder, unless the overrides name another. `with_*`: that is going to be opened."""
    model = f"model.name={json.dumps(str(folder.absolute()), ensure_ascii=False)}"
    own_model = [model, *_NOT_IN_EVALUATION]
    if _read(folder, [])[0].algorithm.lessons_only:  # its model is the one that it began with
        own_model = []
    stored, move = _read(folder, [*own_model, *overrides])
    config = move.applied_to(stored)
    given = flattened(OmegaConf.to_container(OmegaConf.from_dotlist(list(overrides))))
    named = code_in_env(folder, stored.env, config.env)
    if with_memory and ":" in str(config.algorithm.memory):
        named["algorithm.memory"] = config.algorithm.memory
    if with_reflector and config.algorithm.reflector_is_served:
        named["algorithm.reflector"] = config.algorithm.reflector
        variable = config.algorithm.reflector_server.key_variable
        if variable != REFLECTOR_KEY_VARIABLE:  # it could name any secret of the user's
            named["algorithm.reflector_server.key_variable"] = variable
    require_consent(folder, {key: value for key, value in named.items() if key not in given})
    return config


def _read(folder: Path, overrides: Sequence[str]) -> tuple[Config, Move]:
    check_run(folder)
    path = folder / "config.yaml"
    move = Move(read_stored_config(path).run.dir, str(folder.absolute()))
    return read_stored_config(path, [*_FORGOTTEN, *overrides]), move
