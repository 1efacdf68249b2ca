"""The one event loop on which a user's `async def` code runs.

It lasts as long as the process, so a client that is bound to its first loop can be shared by all attempts and steps.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import inspect
import os
import threading
from collections.abc import Awaitable
from typing import Any, TypeVar

T = TypeVar("T")


class Aborted(Exception):
    """The user's code raised its `__cause__`: a CancelledError or SystemExit, which our own tasks must not obey."""


class Overdue(TimeoutError):
    """`resolve` ran out of time. A plain TimeoutError is the user's own."""


def submit(awaitable: Awaitable[T]) -> concurrent.futures.Future[T]:
    """Start it on the loop, from any thread. Cancelling the future cancels it."""
    return asyncio.run_coroutine_threadsafe(_contained(awaitable), _loop.running())


def resolve(value: Any, timeout: float | None = None) -> Any:
    """What a call of the user's gave, whether or not it was async. Blocks, so it is not for use on the loop itself."""
    if not inspect.isawaitable(value):
        return value
    future = submit(value)
    try:
        if not concurrent.futures.wait([future], timeout).done:
            raise Overdue(f"No answer came within {timeout:g} s.")
        return future.result()
    finally:
        future.cancel()


async def on_user_loop(awaitable: Awaitable[T]) -> T:
    """`resolve`, for a coroutine on any loop."""
    return await asyncio.wrap_future(submit(awaitable))


async def _contained(awaitable: Awaitable[T]) -> T:
    try:
        return await awaitable
    except Exception:
        raise
    except BaseException as error:
        raise Aborted(f"{type(error).__name__}: {error}") from error


class LazyLoop:
    """Starts on first use, on a thread of that name."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._forget()
        os.register_at_fork(after_in_child=self._forget)  # a child has none of its parent's threads

    def _forget(self) -> None:
        self._starting = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    def running(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_run_forever, args=(self._loop,), name=self._name, daemon=True).start()
            return self._loop


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    while True:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):  # from a task of the user's; whoever awaits it is told
            loop.run_forever()


_loop = LazyLoop("erl-user-loop")
