"""Finds the model that `algorithm.teacher` names. Imports no torch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from erl.config.schema import DEMO_MODEL
from erl.errors import InputError
from erl.models.locate import check_trainable, locate_model


def locate_teacher(name: str) -> str:
    if name == DEMO_MODEL:
        raise InputError("algorithm.teacher: the demo's model has no folder of its own. Name a run that trained it.")
    with blaming_the_teacher():
        path = locate_model(name)
        check_trainable(path)
    return path


@contextlib.contextmanager
def blaming_the_teacher() -> Iterator[None]:
    """Whatever finds or loads a model names `model.name` in its errors."""
    try:
        yield
    except InputError as error:
        raise InputError(f"algorithm.teacher: {str(error).removeprefix('model.name: ')}") from error
