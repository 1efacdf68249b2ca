"""Loads the user's estimator, loss and memory once, so that a wrong name is refused before a model loads."""

from __future__ import annotations

from erl.config.schema import AlgorithmConfig
from erl.experience.memory import open_memory
from erl.experience.served_reflector import reflector_server
from erl.system.user_code import Extension


def check_extensions(config: AlgorithmConfig) -> None:
    for key, reference in (("algorithm.estimator", config.estimator), ("algorithm.loss", config.loss)):
        if ":" in reference:
            Extension(key, reference).load()
    open_memory(config)
    if config.name == "erl" and config.reflector_is_served:
        reflector_server(config)
