"""Running coroutines from ordinary code, to their end or on a loop that lasts, and plain calls on a thread."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import inspect
import os
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

_CLOSE_SECONDS = 15.0

_should_stop: contextvars.ContextVar[Callable[[], bool]] = contextvars.ContextVar("should_stop", default=lambda: False)


class Stopped(Exception):
    """A signal ended the work early."""


class Aborted(Exception):
    """The user's code raised its `__cause__`: a CancelledError or SystemExit, which our own tasks must not obey."""


class Overdue(TimeoutError):
    """`resolve` ran out of time. A plain TimeoutError is the user's own."""


def run_to_end(coroutine: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but also inside a notebook's loop. Of a group of exceptions it raises the first."""
    try:
        with _outside_any_loop():
            return asyncio.run(coroutine)
    except BaseExceptionGroup as group:
        first = first_exception(group)
        raise first from first.__cause__


def first_exception(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


@contextlib.contextmanager
def stopping_when(should_stop: Callable[[], bool]) -> Iterator[None]:
    """What `raise_if_stopped` asks, here and in the tasks that are started from here."""
    token = _should_stop.set(should_stop)
    try:
        yield
    finally:
        _should_stop.reset(token)


def raise_if_stopped() -> None:
    """For code that blocks its event loop, and so cannot be cancelled."""
    if _should_stop.get()():
        raise Stopped


class PausingLoop:
    """Runs on the caller's thread, which has the signals and the accelerator, and stands still between calls."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        task = self._runner.get_loop().create_task(coroutine)
        try:
            with _outside_any_loop():
                return self._runner.run(asyncio.wait_for(task, timeout=None))
        finally:
            task.cancel()  # an interrupt in another task ends the call, and this one must not go on in the next

    def close(self, last: Coroutine[Any, Any, None]) -> None:
        """Run `last`, and cancel what it leaves."""
        with _outside_any_loop(), self._runner:
            self.run(last)


class BackgroundLoop:
    """Runs on a thread of that name, from its first use on, and also between calls. Any thread may call it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._last: Coroutine[Any, Any, None] | None = None
        self._forget()
        os.register_at_fork(after_in_child=self._forget)  # a child has none of its parent's threads

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        """Cancelling the future cancels the coroutine."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._running())

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self.submit(coroutine).result()

    def close(self, last: Coroutine[Any, Any, None]) -> None:
        """Run `last`, and cancel what it leaves. Code that blocks the loop is not waited for long."""

        def stop() -> None:
            self._last = last
            asyncio.get_running_loop().stop()

        self._running().call_soon_threadsafe(stop)
        self._thread.join(_CLOSE_SECONDS)

    def _forget(self) -> None:
        self._starting = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    def _running(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._thread = threading.Thread(target=self._serve, args=(self._loop,), name=self._name, daemon=True)
                self._thread.start()
            return self._loop

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        asyncio.set_event_loop(loop)
        while self._last is None:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # from a task, which has it as its result too
                loop.run_forever()
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(self._last)


# It lasts as long as the process, so a client that is bound to its first loop can be shared by all attempts and steps.
_user_loop = BackgroundLoop("erl-user-loop")


def submit(awaitable: Awaitable[T]) -> concurrent.futures.Future[T]:
    """Start what a user's `async def` gave, on the one loop for such code. Cancelling the future cancels it."""

    async def contained() -> T:
        try:
            return await awaitable
        except Exception:
            raise
        except BaseException as error:
            raise Aborted(f"{type(error).__name__}: {error}") from error

    return _user_loop.submit(contained())


def resolve(value: Any, timeout: float | None = None) -> Any:
    """What a call of the user's gave, whether or not it was async. Blocks, so it is not for use on their loop."""
    if not inspect.isawaitable(value):
        return value
    future = submit(value)
    try:
        if not concurrent.futures.wait([future], timeout).done:
            raise Overdue(f"No answer came within {timeout:g} s.")
        return future.result()
    finally:
        future.cancel()


@contextlib.contextmanager
def _outside_any_loop() -> Iterator[None]:
    """Our only use of asyncio's private names: nothing public lets a loop run on a thread that is inside another.

    A second thread would not do, as signals and the accelerator's settings belong to this one.
    """
    outer = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(outer)


class CallThread:
    """Runs calls in order. Unlike a ThreadPoolExecutor's thread, one that hangs does not keep the program alive."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[concurrent.futures.Future[Any], Callable[[], Any]] | None] = (
            queue.SimpleQueue()
        )
        self._thread = threading.Thread(target=self._run, name="erl-env", daemon=True)
        self._thread.start()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> concurrent.futures.Future[Any]:
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._calls.put((future, functools.partial(function, *arguments)))
        return future

    def finish(self) -> None:
        """End the thread after the calls already submitted."""
        self._calls.put(None)

    def join(self, seconds: float) -> None:
        if self._thread is not threading.current_thread():  # the garbage collector closes a pool from any thread
            self._thread.join(max(seconds, 0))

    def _run(self) -> None:
        for future, call in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
