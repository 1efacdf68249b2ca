"""The three places where an attempt's environment may run: one runner for each value of `env.run_in`."""

from __future__ import annotations

import asyncio
import concurrent.futures
import math
import time
from typing import Any, Protocol

from erl.envs.runtime.call_thread import CallThread
from erl.envs.runtime.checked_env import CheckedEnv, Method, timed_out
from erl.envs.runtime.worker import Record, Worker
from erl.envs.suite import Suite
from erl.system.loops import raise_if_stopped

_POLL = 0.1  # seconds


class Runner(Protocol):
    async def call(self, method: Method, argument: Any) -> Any: ...

    async def close(self, wait: bool) -> None:
        """Never suspends unless `wait`."""


class InlineRunner:
    def __init__(self, env: CheckedEnv) -> None:
        self._env = env

    async def call(self, method: Method, argument: Any) -> Any:
        return self._env.call(method, argument)

    async def close(self, wait: bool) -> None:
        self._env.call("close")


class ThreadRunner:
    """Has a thread to itself, so any number of waiting environments overlap."""

    def __init__(self, suite: Suite[Any], env: CheckedEnv, thread: CallThread, serial: bool) -> None:
        self._suite = suite
        self._env = env
        self._thread = thread
        self._serial = serial
        self._hung = False

    async def call(self, method: Method, argument: Any) -> Any:
        return await self._wait(self._thread.submit(self._env.call, method, argument), method)

    async def close(self, wait: bool) -> None:
        future = self._thread.submit(self._env.call, "close")
        self._thread.submit(self._env.call, "close")  # in case a cancelled wait withdraws the first
        self._thread.finish()
        if wait and not self._hung:
            await self._wait(future, "close")

    async def _wait(self, future: concurrent.futures.Future[Any], method: Method) -> Any:
        seconds = self._suite.source.timeout
        try:
            if self._serial:
                return _block_on(future, seconds)
            async with asyncio.timeout(seconds):
                return await asyncio.wrap_future(future)
        except TimeoutError:
            if future.done() and not future.cancelled():  # it was the event loop that was late
                return future.result()
            self._hung = True
            raise timed_out(self._suite, method) from None


class ProcessRunner:
    def __init__(self, suite: Suite[Any], worker: Worker, record: Record, serial: bool) -> None:
        self._suite = suite
        self._worker = worker
        self._record = record
        self._serial = serial
        worker.load += 1

    async def call(self, method: Method, argument: Any) -> Any:
        future = self._worker.thread.submit(self._worker.call, self._record, method, argument)
        return _block_on(future) if self._serial else await asyncio.wrap_future(future)

    async def close(self, wait: bool) -> None:
        self._worker.load -= 1
        future = self._worker.thread.submit(self._worker.release, self._record)
        if self._serial and wait:
            _block_on(future)
        elif self._suite.max_at_once and wait:  # else the reflection need not wait behind other attempts' steps
            await asyncio.shield(asyncio.wrap_future(future))


def _block_on(future: concurrent.futures.Future[Any], seconds: float = math.inf) -> Any:
    deadline = time.monotonic() + seconds
    while not concurrent.futures.wait([future], _POLL).done:
        raise_if_stopped()
        if time.monotonic() > deadline:
            raise TimeoutError
    return future.result()
