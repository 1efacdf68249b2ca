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
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


@contextlib.contextmanager
def terminal() -> Iterator[None]:
    """erl's log. Ranks other than the first show errors only."""
    logger = logging.getLogger("erl")
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    handler = _Messages()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
