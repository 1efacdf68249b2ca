"""Calls one attempt's environment and checks its answers, in whichever thread or process the attempt runs."""

from __future__ import annotations

import copy
import math
import os
import traceback
from collections.abc import Mapping
from typing import Any

from erl.envs.protocol import Env, Start, Step
from erl.envs.suite import Suite
from erl.errors import InputError, RunError

_IMMUTABLE = (str, int, float, type(None))


class EnvFault(Exception):
    """The machinery failed in one attempt: an exception, a time-out, a dead worker or a reward that is no number."""


class _WrongType(Exception):
    """What a method must return, and what it did."""

    def __init__(self, wanted: str, got: object) -> None:
        super().__init__(f"must return {wanted}, not {type(got).__name__} ({repr(got)[:60]})")


class CheckedEnv:
    """Its answers hold plain Python values only, and it raises only EnvFault, InputError and RunError."""

    def __init__(self, suite: Suite[Any], data: Mapping[str, Any]) -> None:
        self._suite = suite
        self._data = data
        self._env: Env | None = None

    def call(self, method: str, text: str = "") -> Any:
        """`method` is reset, step, expert or close. Only step takes `text`."""
        try:
            if method == "close":
                env, self._env = self._env, None
                if env is not None:
                    env.close()
                return None
            if self._env is None:
                self._env = self._suite.make()
            if method == "step":
                return _checked_step(self._env.step(text))
            if method == "reset":
                return _checked_start(self._env.reset(_copy(self._data)))
            return _checked_plan(self._env.expert())
        except _WrongType as error:
            raise InputError(f"{self._suite.key}.name: {type(self._env).__name__}.{method} {error}.") from None
        except (InputError, RunError, EnvFault):
            raise
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{os.path.basename(frame.filename)}, line {frame.lineno}"
            raise EnvFault(f"{type(error).__name__}: {error} ({where})") from error


def _copy(data: Mapping[str, Any]) -> dict[str, Any]:
    copied = copy.copy(data) if isinstance(data, dict) else dict(data)  # a row keeps its file and line
    copied.update((key, copy.deepcopy(value)) for key, value in data.items() if not isinstance(value, _IMMUTABLE))
    return copied


def _checked_start(start: object) -> Start:
    if not isinstance(start, Start):
        raise _WrongType("an erl.Start", start)
    gold = start.gold if isinstance(start.gold, list | tuple | set) else [] if start.gold is None else [start.gold]
    return Start(_text(start.system, "system"), _text(start.observation, "observation"), tuple(map(str, gold)))


def _checked_step(step: object) -> Step:
    if not isinstance(step, Step):
        raise _WrongType("an erl.Step", step)
    if not (
        type(step) is Step
        and type(step.observation) is type(step.feedback) is str
        and type(step.reward) is float
        and type(step.done) is bool
        and (step.success is None or type(step.success) is bool)
    ):
        step = Step(
            _text(step.observation, "observation"),
            _number(step.reward),
            _flag(step.done, "done"),
            None if step.success is None else _flag(step.success, "success"),
            _text(step.feedback, "feedback"),
        )
    if not math.isfinite(step.reward):
        raise EnvFault(f"The reward is {step.reward}.")
    return step


def _checked_plan(plan: object) -> list[str] | None:
    if plan is not None and not (isinstance(plan, list | tuple) and all(isinstance(text, str) for text in plan)):
        raise _WrongType("a list of replies, or None", plan)
    return None if plan is None else [str(text) for text in plan]


def _text(value: object, field: str) -> str:
    if not isinstance(value, str):
        raise _WrongType(f"text as its {field}", value)
    return str(value)


def _number(value: Any) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__") or getattr(value, "ndim", 0) != 0:
        raise _WrongType("a number as its reward", value)
    return float(value)


def _flag(value: Any, field: str) -> bool:
    dimensions = getattr(value, "ndim", 0)
    if dimensions or value not in (True, False):
        raise _WrongType(f"True or False as its {field}", value)
    return bool(value)
