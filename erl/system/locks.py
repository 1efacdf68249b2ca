"""Locks among processes. The system releases one however its holder ends, and no forked child holds it."""

import fcntl
import os
from pathlib import Path
from typing import IO

_open_files: set[IO[bytes]] = set()


class FileLock:
    """Held until it is closed. Without `wait`, raises BlockingIOError if another holds it."""

    def __init__(self, path: Path, *, wait: bool) -> None:
        self._file = path.open("ab", buffering=0)
        _open_files.add(self._file)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()
        _open_files.discard(self._file)


def _close_in_child() -> None:
    """A child's copy of the file would keep the lock for as long as the child lives."""
    while _open_files:
        _open_files.pop().close()


os.register_at_fork(after_in_child=_close_in_child)
