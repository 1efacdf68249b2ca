"""A function or class of the user's that training calls: an estimator, a loss or a memory."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from erl.errors import InputError, RunError
from erl.system.user_code import load_object

T = TypeVar("T")


@dataclass(frozen=True)
class Extension:
    """Nothing is imported until it is loaded or called, so a config that names one runs no code."""

    key: str  # where it stands in the config
    reference: str

    def load(self) -> Any:
        found = load_object(self.reference, self.key)
        if not callable(found):
            raise self.misuse(f"must be a function or class, not {type(found).__name__}")
        return found

    def __call__(self, *arguments: Any) -> Any:
        return self.guarded(self.load(), *arguments)

    def guarded(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a part of it. Whatever that raises becomes a message with the place."""
        try:
            return function(*arguments)
        except (InputError, RunError):
            raise
        except Exception as error:
            own_frames = traceback.extract_tb(error.__traceback__)[1:]
            place = "".join(f" ({os.path.basename(frame.filename)}, line {frame.lineno})" for frame in own_frames[:1])
            raise RunError(f"{self.key}: {self.reference} failed{place}: {type(error).__name__}: {error}") from error

    def misuse(self, problem: str) -> InputError:
        return InputError(f"{self.key}: {self.reference} {problem}.")
