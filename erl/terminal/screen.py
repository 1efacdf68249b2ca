"""The foot of the terminal: a frame that a thread keeps moving, under whatever the program prints.

The frame lies below the cursor's line, and the cursor is put back where it was. So a prompt, an unfinished line and
what a child process prints are never erased. rich's Live would erase them, and reflow what the two streams carry.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rich.console import Console, RenderableType

from erl.system.progress import listening
from erl.terminal.activity import Activity
from erl.terminal.streams import Outlet, StandIn

Draw = Callable[[int], RenderableType]  # from the terminal's width

_TICK = 0.25  # seconds between draws
_ERASE_BELOW = "\x1b[J"
_ERASE_RIGHT = "\x1b[K"
_UP = "\x1b[A"
_DOWN = "\x1bD"  # in the same column, scrolling if need be
_SAVE_CURSOR = "\x1b7"
_RESTORE_CURSOR = "\x1b8"
_NO_WRAP = "\x1b[?7l"
_WRAP = "\x1b[?7h"

_screens: list[Screen] = []  # the open one, if any
_lock = threading.RLock()  # for every write; a signal handler may print too


@dataclass(frozen=True)
class _View:
    outlet: Outlet
    console: Console
    draw: Draw


class Screen:
    def __init__(self, status: bool) -> None:
        """With `status`, the activity shows on standard error, if that is a terminal."""
        self.activity = Activity()
        self._out = Outlet(sys.stdout or io.StringIO())  # None if the command was started with it closed
        self._err = Outlet(sys.stderr or io.StringIO())
        self.stdout = self._stand_in(self._out)
        self.stderr = self._stand_in(self._err)
        self._view = _view_on(self._err, self.stderr, self.activity.draw) if status else None
        self._frame = ""  # as last drawn; empty once there is nothing to draw again
        self._covered = False  # there may be a frame under the cursor
        self._forked = False

    @property
    def reader_gone(self) -> bool:
        return self._out.pipe_closed

    def note(self, name: str, done: int = 0, total: int = 0) -> None:
        """Listens to `report_progress`."""
        if self.activity.hidden:  # a rank may have died and left its frame
            self._covered = True
        self.activity.note(name, done, total)
        if not name:
            self.clear()

    @contextlib.contextmanager
    def panel(self, draw: Draw) -> Iterator[bool]:
        """Shows `draw` on standard output in place of the status. Yields False if it cannot be drawn there."""
        status = self._view
        view = _view_on(self._out, self.stdout, draw) if self._out.in_foreground() else None
        self._show(view or status)
        try:
            yield view is not None
        finally:
            self._show(status)

    def refresh(self) -> None:
        view = self._view
        if view is None or self.activity.hidden or not view.outlet.in_foreground():
            self._frame = ""
            self._covered = False
            return
        frame = _frame_of(view)
        with _lock:
            if view is self._view and not self.activity.hidden:
                self._frame = frame
                self._paint()

    def clear(self) -> None:
        with _lock:
            self._erase()
            self._frame = ""

    def close(self) -> None:
        self._show(None)
        self._flush(self._out)

    def leave_to_parent(self) -> None:
        """In a forked child, which has no drawing thread."""
        self._frame = ""
        self._forked = True

    def _show(self, view: _View | None) -> None:
        with _lock:
            self.clear()
            self._view = view

    def _stand_in(self, outlet: Outlet) -> Any:
        return StandIn(outlet.stream, functools.partial(self._write, outlet), functools.partial(self._flush, outlet))

    def _write(self, outlet: Outlet, text: str) -> None:
        with _lock:
            if outlet.may_be_seen:
                self._erase()
            outlet.write(text)
            if outlet.is_terminal:
                outlet.flush()
                if text.endswith("\n"):
                    self._paint()

    def _flush(self, outlet: Outlet) -> None:
        with _lock:
            outlet.flush()

    def _paint(self) -> None:
        if self._frame:
            self._covered = True
            self._control(self._frame)

    def _erase(self) -> None:
        if self._covered or self._forked:
            self._covered = False
            self._control(_ERASE_BELOW)

    def _control(self, text: str) -> None:
        if self._view is not None and self._view.outlet.is_terminal:
            self._view.outlet.write(text)
            self._view.outlet.flush()


@contextlib.contextmanager
def open_screen(status: bool = False) -> Iterator[Screen]:
    """The screen that is open, or a new one. Within it, printing survives a closed pipe and a dropped terminal."""
    if _screens:
        yield _screens[0]
        return
    screen = Screen(status)
    closing = threading.Event()

    def keep_moving() -> None:
        while not closing.wait(_TICK):
            screen.refresh()

    thread = threading.Thread(target=keep_moving, name="erl-screen", daemon=True)
    with contextlib.redirect_stdout(screen.stdout), contextlib.redirect_stderr(screen.stderr), listening(screen.note):
        _screens.append(screen)
        try:
            if screen.stdout.isatty() or screen.stderr.isatty():
                thread.start()
            yield screen
        finally:
            _screens.clear()
            closing.set()
            screen.close()


def reader_gone() -> bool:
    """Whether standard output is a pipe whose reader, such as `head`, has seen enough."""
    return any(screen.reader_gone for screen in _screens)


def plain_console(stream: Any = None) -> Console:
    """One that takes text as text."""
    return Console(file=stream, markup=False, emoji=False, highlight=False)


def _view_on(outlet: Outlet, stream: Any, draw: Draw) -> _View | None:
    console = plain_console(stream)
    return _View(outlet, console, draw) if outlet.is_terminal and console.is_interactive else None


def _frame_of(view: _View) -> str:
    console = view.console
    with console.capture() as capture:
        console.print(view.draw(console.width))
    text = capture.get().encode(console.encoding, "replace").decode(console.encoding)
    lines = text.splitlines()[: max(console.height - 2, 1)]
    room = _DOWN * len(lines) + _UP * len(lines)  # so that nothing scrolls while the cursor's place is saved
    erasers = [_ERASE_RIGHT] * (len(lines) - 1) + [_ERASE_BELOW]  # line by line, which does not flicker
    body = "".join(f"\r\n{eraser}{line}" for eraser, line in zip(erasers, lines, strict=True))
    return f"{_ERASE_RIGHT}{room}{_SAVE_CURSOR}{_NO_WRAP}{body}{_WRAP}{_RESTORE_CURSOR}"


def _after_fork_in_child() -> None:
    _lock.release()
    for screen in _screens:
        screen.leave_to_parent()


# A user's code may fork. Were the thread writing just then, the child's first print would wait for ever.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork_in_child)
