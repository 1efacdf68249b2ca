"""A signal, or a reader that has gone, asks a run to save and stop."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Iterator

from erl.system.loops import Stopped
from erl.system.processes.signals import handling_stop_signals
from erl.terminal.screen import open_screen, reader_gone

_SAME_PRESS = 1.0  # seconds; a launcher may pass on a signal that the terminal has also sent


class StopRequest:
    def __init__(self) -> None:
        self._signalled_at: float | None = None
        self._at_once = False

    def asked(self) -> bool:
        return self._signalled_at is not None or reader_gone()

    @property
    def cause(self) -> str:
        return "its output was closed" if self._signalled_at is None and reader_gone() else "a signal asked"

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """For work that leaves nothing to save, such as loading. A signal breaks it off, and `Stopped` is raised."""
        try:
            self._at_once = True
            yield
        except BaseException:
            if self._signalled_at is None:
                raise
            raise Stopped from None  # a library that is interrupted may fail in any way
        finally:
            self._at_once = False

    def receive(self, number: int) -> None:
        now = time.monotonic()
        if self._signalled_at is None:
            self._signalled_at = now
            if self._at_once:
                raise KeyboardInterrupt
        elif number == signal.SIGINT and now - self._signalled_at > _SAME_PRESS:
            raise KeyboardInterrupt


@contextlib.contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Within this no print fails. A second Ctrl-C stops at once, without saving."""
    request = StopRequest()
    with open_screen(), handling_stop_signals(request.receive):
        yield request
