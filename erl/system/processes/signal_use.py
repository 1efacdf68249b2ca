"""Notices a user's code that needs signals on a thread that cannot have them.

Python refuses `signal.signal` off the main thread, and a grader that catches every exception then scores every reply 0.
An alarm set there would reach the trainer instead. Python has no hook for either, so the three functions are wrapped.
Outside `refusing_signals`, and on the main thread, they behave as ever.
"""

from __future__ import annotations

import _signal  # private, but `signal.signal` calls into it, also where a user has imported that by name
import contextlib
import contextvars
import functools
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from erl.errors import InputError

_uses: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("signal_uses", default=None)


class SignalUse(InputError):
    """The code's answer is not to be trusted. The message says what it called and where, and no way out."""


@contextlib.contextmanager
def refusing_signals() -> Iterator[None]:
    """Raises SignalUse at its end if the body, or a coroutine that it started, tried to use signals and could not."""
    uses: list[str] = []
    token = _uses.set(uses)
    try:
        yield
    except Exception:
        if not uses:
            raise
    finally:
        _uses.reset(token)
    if uses:
        raise SignalUse(f"{uses[0]} works only on a process's main thread")


def _watched(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def watched(*arguments: Any) -> Any:
        uses = _uses.get()
        if uses is None or threading.current_thread() is threading.main_thread():
            return function(*arguments)
        caller = next(frame for frame in traceback.extract_stack()[-2::-1] if frame.filename != signal.__file__)
        uses.append(f"signal.{function.__name__} ({os.path.basename(caller.filename)}, line {caller.lineno})")
        raise ValueError("signal only works in main thread of the main interpreter")

    return watched


_signal.signal = _watched(_signal.signal)
signal.alarm = _watched(signal.alarm)
signal.setitimer = _watched(signal.setitimer)
