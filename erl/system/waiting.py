"""Running coroutines from ordinary code, and stopping them where they block."""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

_should_stop: contextvars.ContextVar[Callable[[], bool]] = contextvars.ContextVar("should_stop", default=lambda: False)


class Stopped(Exception):
    """A signal ended the work early."""


def run_to_end(coroutine: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but also inside a notebook's loop. Of a group of exceptions it raises the first."""
    try:
        with outside_any_loop():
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


@contextlib.contextmanager
def outside_any_loop() -> Iterator[None]:
    """Our only use of asyncio's private names: nothing public lets a loop run on a thread that is inside another.

    A second thread would not do, as signals and the accelerator's settings belong to this one.
    """
    outer = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(outer)
