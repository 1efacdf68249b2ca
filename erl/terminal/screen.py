"""The terminal while a command works: a live frame at its foot, and streams that outlive whoever reads them."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rich.console import Console, ConsoleRenderable, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.segment import Segment, Segments
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from erl.report.analysis.wording import duration, one_line
from erl.system.processes.launch import launched
from erl.system.progress import listening
from erl.terminal import notebook

Draw = Callable[[int], RenderableType]  # from the terminal's width

QUIET_SECONDS = 30.0  # after which output that cannot move gets a line on the phase
_NOTEBOOK_SECONDS = 0.5  # between two pictures

# rich has no controls that keep the cursor's column.
_DOWN = "\x1bD"  # scrolling if need be
_UP = "\x1b[A"
_LEAVE_PLACE = "\x1b7\x1b[?7l"  # saves it, and wraps no line until the return
_RETURN_TO_PLACE = "\x1b[?7h\x1b8"
_ERASE_RIGHT = "\x1b[K"
_ERASE_BELOW = "\x1b[J"

# It takes text as text.
_plain_console = functools.partial(Console, markup=False, emoji=False, highlight=False, force_jupyter=False)

_screens: list[Screen] = []  # the open one, if any
_lock = threading.RLock()  # for every write; a signal handler may print too
# A user's code may fork. Were Live's thread writing just then, the child's first print would wait for ever.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _Phase(NamedTuple):
    name: str  # empty while progress is hidden
    done: int
    total: int
    since: float


class Screen:
    """Knows what the command is doing, and keeps the frame out of the way of what it prints."""

    def __init__(self) -> None:
        self.stdout = _Stream(sys.stdout)
        self.stderr = _Stream(sys.stderr)
        self.phase = _Phase("starting", 0, 0, time.monotonic())
        self.frame: _Frame | None = None
        self.in_notebook = notebook.in_notebook()
        self._in_cell: list[Draw] = []  # the last is shown
        self._last_write = time.monotonic()
        self._spinner = Spinner("dots", style="cyan")

    def note(self, name: str, done: int = 0, total: int = 0) -> None:
        """Listens to `report_progress`."""
        with _lock:
            if self.frame and not name:
                self.frame.erase()
            goes_on = name == self.phase.name and done >= self.phase.done
            self.phase = _Phase(name, done, total, self.phase.since if goes_on else time.monotonic())

    def status(self, width: int) -> RenderableType:
        """The phase, as one line."""
        phase = self.phase
        now = time.monotonic()
        cells: list[RenderableType] = [self._spinner.render(now), Text(one_line(phase.name, 60), no_wrap=True)]
        if phase.total:
            cells.append(ProgressBar(phase.total, phase.done, width=bar_width(width), complete_style="dim cyan"))
            cells.append(Text(f"{phase.done:,}/{phase.total:,}", no_wrap=True))
        cells.append(Text(duration(now - phase.since), "dim", no_wrap=True))
        row = Table.grid(padding=(0, 1))
        row.add_row(*cells)
        return row

    @contextlib.contextmanager
    def showing(self, stream: _Stream, draw: Draw) -> Iterator[bool]:
        """Keeps `draw` moving in place of the frame so far. Yields False if `stream` is no terminal to draw on."""
        if self.in_notebook:
            with self._showing_in_cell(draw):
                yield True
            return
        frame = _Frame(self, stream, draw)
        if not (stream.isatty() and frame.console.is_interactive):
            yield False
            return
        earlier, self.frame = self.frame, frame
        try:
            with frame:
                yield True
        finally:
            frame.erase()
            self.frame = earlier

    @contextlib.contextmanager
    def _showing_in_cell(self, draw: Draw) -> Iterator[None]:
        output = notebook.Output()

        def refresh() -> None:
            if self._in_cell[-1] is draw:
                output.show(draw)
            else:
                output.erase()

        with contextlib.ExitStack() as stack:
            self._in_cell.append(draw)
            stack.callback(self._in_cell.pop)
            stack.callback(output.erase)
            stack.enter_context(_repeating(refresh, _NOTEBOOK_SECONDS))
            yield

    def break_silence(self) -> None:
        """Say what is going on, if nothing has been shown for long."""
        with _lock:
            phase = self.phase
            now = time.monotonic()
            if phase.name and self.frame is None and now - self._last_write >= QUIET_SECONDS:
                count = f" {phase.done:,}/{phase.total:,}" if phase.total else ""
                self.write(self.stderr, f"{one_line(phase.name, 60)}{count}  {duration(now - phase.since)}\n")
                self.stderr.flush()

    def write(self, stream: _Stream, text: str) -> int:
        with _lock:
            self._last_write = time.monotonic()
            if self.frame and stream.may_be_seen:
                self.frame.erase()
            stream.write(text)
            if stream.isatty():
                stream.flush()
                if self.frame and text.endswith("\n"):
                    self.frame.paint()
        return len(text)


class _Frame(Live):
    """Lies below the cursor's line, and leaves the cursor where it was.

    Live would keep the cursor at the frame's end, and so erase what a child process or another rank prints there.
    """

    def __init__(self, screen: Screen, stream: Any, draw: Draw) -> None:
        console = _plain_console(file=stream, soft_wrap=True)
        # Live hides the cursor, which a killed or suspended job would never bring back.
        console.show_cursor = lambda show=True: False  # type: ignore[method-assign]
        super().__init__(
            console=console, get_renderable=lambda: draw(console.width), redirect_stdout=False, redirect_stderr=False
        )
        self._lock = _lock
        self._owner = screen  # `_screen` is Live's own
        self._stream = stream
        self._process = os.getpid()
        self._picture = ""

    def refresh(self) -> None:
        with _lock:
            with self.console.capture() as capture:
                if self.is_started and self._has_the_terminal():
                    super().refresh()
            self._picture = self._stream.encodable(capture.get(), "replace")
            self.paint()

    def paint(self) -> None:
        """As last drawn, since drawing it anew after every line would slow a program that prints many."""
        if os.getpid() == self._process:  # a forked child's picture never moves
            self._send(self._picture)

    def erase(self) -> None:
        self._send(_ERASE_BELOW)

    def process_renderables(self, renderables: list[ConsoleRenderable]) -> list[ConsoleRenderable]:
        lines = self.console.render_lines(self._live_render.renderable, pad=False)[: max(self.console.height - 2, 1)]
        room = _DOWN * len(lines) + _UP * len(lines)  # so that nothing scrolls while the cursor's place is saved
        segments = [Segment(_ERASE_RIGHT + room + _LEAVE_PLACE)]
        for number, line in enumerate(lines, 1):
            eraser = _ERASE_RIGHT if number < len(lines) else _ERASE_BELOW  # line by line, which does not flicker
            segments += [Segment(f"\r\n{eraser}"), *line]
        return [*renderables, Segments([*segments, Segment(_RETURN_TO_PLACE)])]

    def _send(self, text: str) -> None:
        with _lock:
            if self._has_the_terminal():
                self._stream.write(text)
                self._stream.flush()

    def _has_the_terminal(self) -> bool:
        return self is self._owner.frame and bool(self._owner.phase.name) and self._stream.in_foreground()


class _Stream:
    """Standard output or error. It raises nothing, and falls silent, once its pipe is closed or its terminal gone."""

    def __init__(self, file: Any) -> None:
        self.file = file
        self.isatty = file.isatty
        self.encoding = file.encoding or "utf-8"
        self.pipe_closed = False
        self.may_be_seen = file.isatty() or not file.seekable()  # a pipe may lead to the terminal, as through tee
        self._write = file.write
        self._flush = file.flush

    def write(self, text: str) -> None:
        with self._surviving():
            try:
                self._write(text)
            except UnicodeEncodeError as error:  # a model's text may not fit the locale; the error has it redacted
                self._write(self.encodable(error.object, "backslashreplace"))

    def encodable(self, text: str, errors: str) -> str:
        return text.encode(self.encoding, errors).decode(self.encoding)

    def flush(self) -> None:
        with self._surviving():
            self._flush()

    def in_foreground(self) -> bool:
        """Whether it is a terminal, and not that of a background job, where a person types at the shell's prompt."""
        try:
            foreground = os.tcgetpgrp(self.file.fileno())
        except OSError:  # not this process's controlling terminal
            return self.isatty()
        # A rank has a process group of its own, and follows its launcher.
        return foreground == os.getpgrp() or (launched() and foreground == os.getpgid(os.getppid()))

    @contextlib.contextmanager
    def written_through(self, screen: Screen) -> Iterator[None]:
        """The file itself is changed, and not replaced, since libraries' log handlers already hold it."""
        self.file.write = functools.partial(screen.write, self)
        self.file.flush = self.flush
        try:
            yield
        finally:
            self.file.write = self._write
            self.file.flush = self._flush
            self.flush()

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            with _lock:
                yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            self.pipe_closed = error.errno == errno.EPIPE
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.file.fileno())


@contextlib.contextmanager
def open_screen(status: bool = False) -> Iterator[Screen]:
    """The screen that is open, or a new one. Within it, printing survives a closed pipe and a dropped terminal.

    With `status`, the phase shows on standard error: all the time in a terminal or a notebook, else now and then.
    """
    if _screens:
        yield _screens[0]
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stdout or io.StringIO()))  # None if closed from the start
        stack.enter_context(contextlib.redirect_stderr(sys.stderr or io.StringIO()))
        screen = Screen()
        _screens.append(screen)
        stack.callback(_screens.clear)
        stack.enter_context(listening(screen.note))
        for stream in (screen.stdout, screen.stderr):
            stack.enter_context(stream.written_through(screen))
        if status and not stack.enter_context(screen.showing(screen.stderr, screen.status)):
            stack.enter_context(_repeating(screen.break_silence, QUIET_SECONDS / 10))
        yield screen


@contextlib.contextmanager
def _repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            action()

    thread = threading.Thread(target=repeat, name="erl-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def reader_gone() -> bool:
    """Whether standard output is a pipe whose reader, such as `head`, has seen enough."""
    return any(screen.stdout.pipe_closed for screen in _screens)


def bar_width(terminal_width: int) -> int:
    return 24 if terminal_width >= 72 else 10


def grid(columns: int) -> Table:
    """A column of labels, and others that wrap."""
    table = Table.grid(padding=(0, 2))
    table.add_column(min_width=14, no_wrap=True)
    for _ in range(columns - 1):
        table.add_column(overflow="fold")
    return table


def print_plainly(draw: Draw) -> None:
    """To standard output, with no spaces at the ends of its lines."""
    console = _plain_console()
    with console.capture() as capture:
        console.print(draw(console.width))
    print("\n".join(line.rstrip() for line in capture.get().splitlines()), flush=True)
