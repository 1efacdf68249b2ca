"""Runs environments where they belong, and gives coroutines one way to play them."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from erl.envs.protocol import Start, Step
from erl.envs.suite import Suite
from erl.errors import InputError, RunError
from erl.types import Task


class EnvFault(Exception):
    """The machinery failed during one attempt: an exception, a time-out, a dead worker or a reward that is no number."""


class Game:
    """One attempt's environment. Its calls raise EnvFault, or InputError or RunError if the environment did."""

    def __init__(self, suite: Suite[Any], task: Task) -> None:
        self._env = suite.make()
        self._task = task

    async def reset(self) -> Start:
        return await self._call("reset", self._task.data)

    async def step(self, text: str) -> Step:
        return await self._call("step", text)

    async def expert(self) -> Sequence[str] | None:
        return await self._call("expert")

    async def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._env, method)(*arguments)
        except (InputError, RunError):
            raise
        except Exception as error:
            raise EnvFault(f"{type(error).__name__}: {error}") from error


class EnvPool:
    """Lives as long as a run, through many event loops.

    With `serial`, every call blocks until it is answered, so the order of events does not depend on timing.
    """

    def __init__(self, suites: Mapping[str, Suite[Any]], *, serial: bool = False) -> None:
        self.suites = suites
        self._serial = serial

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Game]:
        game = Game(self.suites[task.source], task)
        try:
            yield game
        finally:
            await game._call("close")

    def close(self) -> None:
        for suite in self.suites.values():
            suite.close()
