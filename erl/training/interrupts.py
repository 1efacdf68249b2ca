"""SIGTERM and Ctrl-C ask a run to save and stop."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

_SAME_PRESS = 1.0  # seconds; a launcher may pass on a signal that the terminal has also sent


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether a stop was asked for. A second Ctrl-C stops at once, without saving."""
    asked: list[float] = []

    def handle(number: int, _: object) -> None:
        if asked and number == signal.SIGINT and time.monotonic() - asked[0] > _SAME_PRESS:
            raise KeyboardInterrupt
        asked.append(time.monotonic())

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield lambda: bool(asked)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
