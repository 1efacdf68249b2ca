"""erl's log, as lines on standard error."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterator

from erl.system.processes.launch import is_first_rank
from erl.system.text import printable


@contextlib.contextmanager
def showing_log() -> Iterator[None]:
    """Ranks other than the first show errors only."""
    logger = logging.getLogger("erl")
    level = logger.level
    handler = _Messages()
    logger.setLevel(logging.INFO if is_first_rank() else logging.ERROR)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        say(prefix + printable(record.getMessage()))


def say(line: str) -> None:
    """The terminal may have gone, and the exit status should still tell what happened."""
    from erl.terminal.screen import open_screen  # `--help` does without rich

    with open_screen():
        print(f"{line}\n", end="", file=sys.stderr, flush=True)  # in one write
