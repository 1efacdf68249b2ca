"""Calls one attempt's environment and checks its answers, in whichever thread or process the attempt runs."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from erl.envs.protocol import Env, Step
from erl.envs.runtime.batches import Grader
from erl.envs.runtime.checks import (
    CheckedStart,
    EnvFault,
    WrongType,
    checked_plan,
    checked_start,
    checked_step,
    copied_task,
    described,
    shortened,
)
from erl.envs.runtime.endings import crash_of, crash_of_grader
from erl.envs.runtime.turns import Answer
from erl.envs.suite import Suite
from erl.errors import InputError
from erl.system.loops import Overdue, resolve
from erl.system.processes.signal_use import refusing_signals
from erl.types import ToolCall

if TYPE_CHECKING:
    from erl.envs.runtime.tools import Toolbox

Method = Literal["reset", "step", "tools", "on_full_context", "expert", "close", "score_batch", "submit"]


class CheckedEnv:
    """Its answers hold plain Python values only, and it raises only EnvFault, InputError and RunError.

    No text in them is much longer than `max_characters`.
    """

    def __init__(self, suite: Suite[Any], data: Mapping[str, Any], max_characters: int | None) -> None:
        self._suite = suite
        self._data = data
        self._max_characters = max_characters
        self._env: Env | None = None
        self._toolbox: Toolbox | None = None

    def call(self, method: Method, argument: Any = None) -> Any:
        """The argument of `step` is the reply's text, and that of `tools` its calls."""
        try:
            with refusing_signals():
                return self._answer(method, argument)
        except WrongType as error:
            culprit = "a tool" if method == "tools" else f"{type(self._env).__name__}.{method}"
            raise InputError(f"{self._suite.key}.name: {culprit} {error}.") from None
        except Overdue:
            raise timed_out(self._suite, method) from None
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # also SystemExit and CancelledError, which are not meant for the trainer
            crash = crash_of_grader(error, argument if method == "step" else None)
            failure = Step(crash.reason, done=True, success=False, feedback=crash.reason)
            return Answer((failure.observation,), (failure,), crash=crash)

    def _answer(self, method: Method, argument: Any) -> Any:
        if method == "close":
            return self._close()
        if self._env is None:
            self._env = self._run(self._suite.make)
        if method == "reset":
            return self._start(self._run(self._env.reset, copied_task(self._data)))
        if method == "step":
            step = checked_step(self._run(self._env.step, argument), self._max_characters)
            return Answer((step.observation,), (step,))
        if method == "tools":
            return self._use_tools(argument)
        if method == "score_batch" and isinstance(self._env, Grader):
            return self._run(self._env.score_batch, argument)
        if method == "submit" and isinstance(self._env, Grader):
            return self._run(self._env.submit, *argument)
        if method == "on_full_context":
            last = self._run(self._env.on_full_context)
            return None if last is None else checked_step(last, self._max_characters)
        return checked_plan(self._run(self._env.expert), self._max_characters)

    def _start(self, start: Any) -> CheckedStart:
        checked = checked_start(start, self._max_characters)
        if start.tools in ((), []):
            return checked
        from erl.envs.runtime.tools import Toolbox  # only an environment that has tools pays for importing pydantic

        self._toolbox = Toolbox(start.tools)
        return dataclasses.replace(checked, tools=self._toolbox.schemas)

    def _use_tools(self, calls: Sequence[ToolCall]) -> Answer:
        """One after another, until one ends the attempt. The model's mistake is a result, for it to read."""
        from erl.envs.runtime.tools import BadCall, Toolbox, result_text

        toolbox = self._toolbox or Toolbox()
        texts = []
        steps = []
        errors = 0
        crash = None
        for call in calls:
            try:
                result = self._run(toolbox.bound(call))
            except (Overdue, KeyboardInterrupt):
                raise
            except BadCall as error:
                result = f"Error: {error}"
                errors += 1
            except BaseException as error:
                crash = crash_of(error)
                result = described(error, self._max_characters)
                errors += 1
            if not isinstance(result, Step):
                texts.append(shortened(result_text(result), self._max_characters))
                continue
            step = checked_step(result, self._max_characters)
            texts.append(step.observation)
            steps.append(step)
            if step.done:
                break
        return Answer(tuple(texts), tuple(steps), len(texts), errors, crash)

    def _close(self) -> None:
        env = self._env
        self._env = None
        if env is not None:
            self._run(env.close)

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Every call of the user's code goes through here."""
        process = os.getpid()
        try:
            result = function(*arguments)
        finally:
            if os.getpid() != process:
                _end_forked_child(sys.exception())
        return resolve(result, self._suite.source.timeout)


def timed_out(suite: Suite[Any], method: Method) -> EnvFault:
    culprit = {"tools": "A tool", "score_batch": "Scoring a batch"}.get(method, method)
    return EnvFault(f"{culprit} timed out after {suite.source.timeout:g} s ({suite.key}.timeout).")


def _end_forked_child(error: BaseException | None) -> NoReturn:
    """A child of `os.fork` that leaves the user's code must not go on as a second trainer."""
    status = error.code if isinstance(error, SystemExit) else error
    if status is None or isinstance(status, int):
        os._exit(status or 0)
    os._exit(1)
