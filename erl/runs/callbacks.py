"""`run.callbacks`: functions of the user's that are called after every step."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from erl.system.progress import report_progress
from erl.system.user_code import Extension
from erl.types import Episode

_KEY = "run.callbacks"


@dataclass(frozen=True)
class FinishedStep:
    """What a callback is given. The step is recorded, and its checkpoint is saved if one was due."""

    step: int
    metrics: Mapping[str, Any]  # its line of metrics.jsonl
    episodes: Sequence[Episode]
    folder: Path  # the run folder


def check_callbacks(references: Sequence[str]) -> None:
    for reference in references:
        callback = Extension(_KEY, reference)
        function = callback.load_taking(1, "must take one argument, an erl.FinishedStep")
        if inspect.iscoroutinefunction(function):
            raise callback.misuse("must be a plain function, not async")


def call_back(references: Sequence[str], finished: FinishedStep) -> bool:
    """Whether one of them returned True, which ends the run."""
    report_progress("calling run.callbacks")
    answers = [Extension(_KEY, reference)(finished) for reference in references]
    # A comparison of numpy's or torch's gives a truth value of their own.
    return any((answer.item() if getattr(answer, "ndim", None) == 0 else answer) is True for answer in answers)
