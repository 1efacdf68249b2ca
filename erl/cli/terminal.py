"""What a command shows on standard error while it works."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from erl.system.text import printable


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(f"{prefix}{printable(record.getMessage())}\n", end="", file=sys.stderr, flush=True)  # in one write


@contextlib.contextmanager
def terminal() -> Iterator[None]:
    """erl's log, and its progress if that stream is a terminal. Ranks other than the first show errors only.

    A closed pipe interrupts nothing. It is raised once the work has ended in good order.
    """
    from erl.terminal.screen import open_screen

    first = os.environ.get("RANK", "0") == "0"
    logger = logging.getLogger("erl")
    logger.setLevel(logging.INFO if first else logging.ERROR)
    handler = _Messages()
    logger.addHandler(handler)
    try:
        with open_screen(status=first) as screen:
            yield
    finally:
        logger.removeHandler(handler)
    if screen.reader_gone:
        raise BrokenPipeError
