"""Train language-model agents that learn from experience. What this module exports is the public Python surface."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from erl.envs.protocol import Env, Start, Step
from erl.errors import InputError, RunError

if TYPE_CHECKING:
    from erl.api import evaluate, train
    from erl.config.load import load_config
    from erl.credit.estimators import Trajectory
    from erl.runs.callbacks import FinishedStep
    from erl.runs.reader import Run
    from erl.types import Episode, Task, Tokens

__version__ = "0.2.0"
__all__ = [
    "Env",
    "Episode",
    "FinishedStep",
    "InputError",
    "Run",
    "RunError",
    "Start",
    "Step",
    "Task",
    "Tokens",
    "Trajectory",
    "evaluate",
    "load_config",
    "train",
]

# Imported on first use, so that environment workers and `--help` start quickly.
_LAZY = {
    "train": "erl.api",
    "evaluate": "erl.api",
    "load_config": "erl.config.load",
    "Episode": "erl.types",
    "FinishedStep": "erl.runs.callbacks",
    "Run": "erl.runs.reader",
    "Task": "erl.types",
    "Tokens": "erl.types",
    "Trajectory": "erl.credit.estimators",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'erl' has no attribute {name!r}")
