"""Handling the signals that ask a process to end, in a way that no forked child inherits."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_ALWAYS = (signal.SIGINT, signal.SIGTERM)
# A dropped terminal, and schedulers' warnings. These are left alone where nohup or the user's code has claimed them.
_UNLESS_CLAIMED = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
_EXIT_SECONDS = 5

_replaced: list[dict[signal.Signals, Any]] = []  # the handlers that ours stand in for, outermost first
_forking = threading.local()


@contextlib.contextmanager
def handling_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """`handle` gets the signal's number. Outside the main thread, where Python takes no handler, it gets nothing."""
    numbers = []
    if threading.current_thread() is threading.main_thread():
        numbers = [*_ALWAYS, *(number for number in _UNLESS_CLAIMED if signal.getsignal(number) == signal.SIG_DFL)]
    earlier = {number: signal.getsignal(number) or signal.SIG_DFL for number in numbers}
    _replaced.append(earlier)
    try:
        for number in numbers:
            signal.signal(number, lambda number, _: handle(number))
        yield
    finally:
        _install(earlier)
        _replaced[:] = [each for each in _replaced if each is not earlier]


def interruptible() -> contextlib.AbstractContextManager[None]:
    """Every such signal acts as Ctrl-C does, so that work which cannot be resumed removes its temporary files."""

    def interrupt(_: int) -> None:
        raise KeyboardInterrupt

    return handling_stop_signals(interrupt)


def exit_despite_threads() -> None:
    """Python waits at exit for every thread that a user's code has left running. This limits the wait.

    An alarm breaks it off, as Ctrl-C would, so exit handlers still run and the exit status stays.
    """

    def set_alarm() -> None:
        signal.signal(signal.SIGALRM, give_up)
        signal.alarm(_EXIT_SECONDS)
        atexit.register(signal.alarm, 0)  # those handlers come after the wait, and may take their time

    def give_up(*_: object) -> None:
        sys.unraisablehook = lambda _: None  # which would print the exception below
        print(f"Ending without the threads that were still running after {_EXIT_SECONDS} s.", file=sys.stderr)
        raise SystemExit

    # Private, but nothing public runs before that wait. The last to register is the first to run.
    threading._register_atexit(set_alarm)  # type: ignore[attr-defined]


def _install(handlers: dict[signal.Signals, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


def _block_for_fork() -> None:
    """Python drops a signal that reaches a child before its handlers are put back, so it is made to wait."""
    ours = [number for earlier in _replaced for number in earlier]
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, ours)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_in_child() -> None:
    while _replaced:
        _install(_replaced.pop())
    _unblock()


os.register_at_fork(before=_block_for_fork, after_in_parent=_unblock, after_in_child=_restore_in_child)
