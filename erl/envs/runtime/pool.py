"""Runs environments where they belong, and gives coroutines one way to play them."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import os
import time
import weakref
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from erl.envs.protocol import Start, Step
from erl.envs.runtime.call_thread import CallThread
from erl.envs.runtime.checked_env import CheckedEnv, EnvFault
from erl.envs.runtime.worker import Record, Worker, timed_out
from erl.envs.suite import Suite
from erl.types import Task

__all__ = ["EnvFault", "EnvPool", "Game"]

log = logging.getLogger(__name__)

_MAX_DEFAULT_WORKERS = 16
_REMEMBERED_TASKS = 256
_CLOSE_SECONDS = 3.0


class Game:
    """One attempt's environment. Its calls raise EnvFault, or InputError or RunError if the environment did."""

    async def reset(self) -> Start:
        return await self._call("reset")

    async def step(self, text: str) -> Step:
        return await self._call("step", text)

    async def expert(self) -> Sequence[str] | None:
        return await self._call("expert")

    async def _call(self, method: str, text: str = "") -> Any:
        raise NotImplementedError

    async def _close(self, cancelled: bool) -> None:
        """Never suspends when `cancelled`."""
        raise NotImplementedError


class _InlineGame(Game):
    def __init__(self, suite: Suite[Any], task: Task) -> None:
        self._env = CheckedEnv(suite, task.data)

    async def _call(self, method: str, text: str = "") -> Any:
        return self._env.call(method, text)

    async def _close(self, cancelled: bool) -> None:
        self._env.call("close")


class _ThreadGame(Game):
    """Has a thread to itself, so any number of waiting environments overlap."""

    def __init__(self, suite: Suite[Any], task: Task, thread: CallThread, serial: bool) -> None:
        self._suite = suite
        self._env = CheckedEnv(suite, task.data)
        self._thread = thread
        self._serial = serial
        self._hung = False

    async def _call(self, method: str, text: str = "") -> Any:
        future = self._thread.submit(self._env.call, method, text)
        return await self._wait(future, method)

    async def _close(self, cancelled: bool) -> None:
        future = self._thread.submit(self._env.call, "close")
        self._thread.submit(self._env.call, "close")  # in case a cancelled wait withdraws the first
        self._thread.finish()
        if not (cancelled or self._hung):
            await self._wait(future, "close")

    async def _wait(self, future: Future[Any], method: str) -> Any:
        seconds = self._suite.source.timeout
        try:
            if self._serial:
                return future.result(seconds)
            async with asyncio.timeout(seconds):
                return await asyncio.wrap_future(future)
        except TimeoutError:
            if future.done() and not future.cancelled():  # it was the event loop that was late
                return future.result()
            self._hung = True
            raise timed_out(self._suite, method) from None


class _ProcessGame(Game):
    def __init__(self, worker: Worker, record: Record, serial: bool) -> None:
        self._worker = worker
        self._record = record
        self._serial = serial
        worker.load += 1

    async def _call(self, method: str, text: str = "") -> Any:
        future = self._worker.thread.submit(self._worker.call, self._record, method, text)
        return future.result() if self._serial else await asyncio.wrap_future(future)

    async def _close(self, cancelled: bool) -> None:
        self._worker.load -= 1
        # Not awaited: the reflection need not wait behind other attempts' steps.
        future = self._worker.thread.submit(self._worker.release, self._record)
        if self._serial and not cancelled:
            future.result()


class _Workers:
    """The workers of one source."""

    def __init__(self, suite: Suite[Any]) -> None:
        self.workers = [Worker(suite) for _ in range(suite.source.workers or _default_workers())]
        self._sticky = suite.shares_loads
        self._recent: dict[str, Worker] = {}  # by task id, oldest first

    def choose(self, task: Task) -> Worker:
        worker = self._recent.pop(task.id, None) or min(self.workers, key=lambda worker: worker.load)
        if self._sticky:
            self._recent[task.id] = worker
            if len(self._recent) > _REMEMBERED_TASKS:
                del self._recent[next(iter(self._recent))]
        return worker


class EnvPool:
    """Lives as long as a run, through many event loops.

    With `serial`, every call blocks until it is answered, so the order of events does not depend on timing.
    """

    def __init__(self, suites: Mapping[str, Suite[Any]], *, serial: bool = False) -> None:
        self.suites = suites
        self._serial = serial
        self._numbers = itertools.count()
        self._workers: dict[str, _Workers] = {}
        self._threads: weakref.WeakSet[CallThread] = weakref.WeakSet()  # a thread's thread holds it while it runs
        weakref.finalize(self, _dismiss, self._workers)

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Game]:
        game, cancelled = self._place(task), False
        try:
            yield game
        except BaseException as error:
            cancelled = not isinstance(error, Exception)
            raise
        finally:
            try:
                await game._close(cancelled)
            except EnvFault as fault:  # the attempt itself is whole, and keeps its reward
                log.warning(f"Closing an attempt of {task.source} failed: {fault}")

    def close(self) -> None:
        _dismiss(self._workers)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in list(self._threads):
            thread.join(deadline - time.monotonic())
        for suite in self.suites.values():
            suite.close()

    def _place(self, task: Task) -> Game:
        suite = self.suites[task.source]
        place = suite.run_in if suite.source.run_in == "auto" else suite.source.run_in
        if place == "inline":
            return _InlineGame(suite, task)
        if place == "thread":
            self._threads.add(thread := CallThread())
            return _ThreadGame(suite, task, thread, self._serial)
        if task.source not in self._workers:
            self._workers[task.source] = _Workers(suite)
        return _ProcessGame(
            self._workers[task.source].choose(task), Record(next(self._numbers), task.data), self._serial
        )


def _dismiss(crews: dict[str, _Workers]) -> None:
    workers = [worker for crew in crews.values() for worker in crew.workers]
    crews.clear()
    for worker in workers:
        worker.thread.submit(worker.retire)
        worker.thread.finish()
    deadline = time.monotonic() + _CLOSE_SECONDS
    for worker in workers:
        worker.thread.join(deadline - time.monotonic())
        worker.abort()
        worker.thread.join(_CLOSE_SECONDS)


def _default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), _MAX_DEFAULT_WORKERS))
