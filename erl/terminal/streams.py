"""Standard output and error, made to outlive whoever reads them."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TextIO


class Outlet:
    """A stream that falls silent, and raises nothing, once its pipe is closed or its terminal has gone."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.pipe_closed = False
        self.is_terminal = stream.isatty()
        self.may_be_seen = self.is_terminal or not stream.seekable()  # a pipe may lead to the terminal, as through tee

    def write(self, text: str) -> None:
        with self._surviving():
            self.stream.write(text)

    def flush(self) -> None:
        with self._surviving():
            self.stream.flush()

    def in_foreground(self) -> bool:
        """False for a job that the shell runs in the background, while a person types at its prompt."""
        try:
            foreground = os.tcgetpgrp(self.stream.fileno())
        except OSError:  # not this process's controlling terminal
            return True
        is_rank = "RANK" in os.environ  # which has a process group of its own, and follows its launcher
        return foreground == os.getpgrp() or (is_rank and foreground == os.getpgid(os.getppid()))

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            self.pipe_closed = error.errno == errno.EPIPE
            self.is_terminal = False
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())


class StandIn:
    """Takes the place of sys.stdout or sys.stderr, and is that stream in all but writing and flushing."""

    def __init__(self, stream: TextIO, write: Callable[[str], None], flush: Callable[[], None]) -> None:
        self._stream = stream
        self._write = write
        self.flush = flush

    def write(self, text: str) -> int:
        if text:
            self._write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
