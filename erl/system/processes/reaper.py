"""Ends a group of processes when the program that started it dies, however it dies.

The watching is done by this file, run as a small program of its own, so it imports nothing of erl.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time

_POLL = 0.2  # seconds


class Reaper:
    """If this process dies before `dismiss`, the process group is killed and the folder removed."""

    def __init__(self, process_group: int, folder: str | None = None) -> None:
        self._watcher = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(process_group), folder or ""],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of whatever ends this process's own group
        )

    def dismiss(self) -> None:
        self._watcher.kill()
        self._watcher.wait()


def kill_group(process_group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process_group, signal.SIGKILL)


def _watch(parent: int, process_group: int, folder: str) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL)
    kill_group(process_group)
    if folder:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
