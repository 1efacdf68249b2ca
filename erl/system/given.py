"""The objects that a program gives to `load_config`: rows, functions and classes.

A config holds each as a text that carries its object. So it is stored and compared as any other setting is, and what
is read back from a run folder is the bare text.
"""

from __future__ import annotations

import functools
import os
import pickle
import sys
import sysconfig
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Self

import cloudpickle

from erl.errors import InputError

PLACE = "<python>"  # stands for the file in `file.py:name`
ROWS = f"{PLACE}:rows"
INSTALLED = {"site-packages", "dist-packages"}


class Given(str):
    key: str  # where it stands in the config

    def __new__(cls, text: str, key: str) -> Self:
        given = super().__new__(cls, text)
        given.key = key
        return given

    def __deepcopy__(self, memo: object) -> Self:
        return self


class GivenRows(Given):
    rows: Collection[Any]

    @classmethod
    def of(cls, rows: Collection[Any], key: str) -> Self:
        given = cls(ROWS, key)
        given.rows = rows
        return given

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # a worker is sent one task at a time


class GivenCode(Given):
    """What a module holds under its own name is known by that, as if the user had written it."""

    _pickled: bytes

    @classmethod
    def of(cls, code: Callable[..., Any], key: str, *, by_name: bool = True) -> Self:
        reference = _reference_to(code) if by_name else None
        given = cls(reference or f"{PLACE}:{_name_of(code)}", key)
        given.code = code
        return given

    @functools.cached_property
    def code(self) -> Callable[..., Any]:
        """In a worker, rebuilt on first use: by then a failure can be reported."""
        try:
            return pickle.loads(self._pickled)
        except Exception as error:
            raise self._unsendable(error) from error

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            state = {"_pickled": cloudpickle.dumps(self.code)} if is_unnamed(self) else None
        except Exception as error:  # an object's own way of pickling may raise anything
            raise self._unsendable(error) from error
        return GivenCode, (str(self), self.key), state

    def _unsendable(self, error: Exception) -> InputError:
        source = self.key.partition(".options.")[0].removesuffix(".name")
        return InputError(
            f"{self.key}: {self.partition(':')[2]} cannot be sent to a worker process ({type(error).__name__}: "
            f"{error}). Put it in a file of its own, and name it as file.py:name. Or set {source}.run_in=thread."
        )


def is_unnamed(value: object) -> bool:
    """Whether a setting stands for an object that only a running program has, or had."""
    return isinstance(value, str) and value.startswith(f"{PLACE}:")


def is_lost(value: object) -> bool:
    """Whether it stands for an object of the program that stored it."""
    return is_unnamed(value) and not isinstance(value, Given)


def is_installed(file: str) -> bool:
    """Python's own library, packages and erl are not the user's code."""
    path = Path(file)
    homes = (Path(sysconfig.get_path("stdlib")), Path(__file__).parent.parent)
    return not INSTALLED.isdisjoint(path.parts) or any(map(path.is_relative_to, homes))


def _reference_to(code: Any) -> str | None:
    """None also for what the main script holds, since to import that would be to run it again."""
    module = sys.modules.get(getattr(code, "__module__", ""))
    name = getattr(code, "__name__", "")
    spec = getattr(module, "__spec__", None)
    if module is None or spec is None or module.__name__ != spec.name or vars(module).get(name) is not code:
        return None
    if spec.parent or not spec.has_location or is_installed(spec.origin):
        return f"{spec.name}:{name}"
    return f"{os.path.abspath(spec.origin)}:{name}" if spec.origin.endswith(".py") else None


def _name_of(code: Any) -> str:
    if isinstance(code, functools.partial):
        return _name_of(code.func)
    return getattr(code, "__name__", type(code).__name__)
