"""Runs a command, and sees that nothing that it starts outlives it or the trainer, however either ends.

The keeping is done by this file, run as a small program of its own, so it imports nothing of erl.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import sys
import threading
from collections.abc import Sequence

_PR_SET_CHILD_SUBREAPER = 36
_NOT_STARTED = 127
_POLL = 0.2  # seconds


def kept(words: Sequence[str], *, daemons: bool, folder: str = "") -> list[str]:
    """What to run in place of `words`. Give it a session of its own, out of reach of whatever ends ours.

    Terminating it kills the command. Once that has ended, its process group is killed, with `daemons` also the
    processes that have left the group, and `folder` is removed. The status is the command's, or 128 and the number
    of the signal that ended it.
    """
    return [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(int(daemons)), folder, *words]


def python_calling(module: str, call: str) -> list[str]:
    """The words for a Python that runs `module.call`. multiprocessing would import the user's main module again."""
    path = list(map(str, sys.path))
    return [sys.executable, "-c", f"import sys; sys.path[:] = {path!r}; import {module}; {module}.{call}"]


def kill_group(process_group: int) -> None:
    _kill(-process_group)


def _keep(parent: int, daemons: bool, folder: str, words: list[str]) -> int:
    if daemons and sys.platform == "linux":  # processes that detach themselves become our children, and not init's
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    try:
        command = os.posix_spawnp(words[0], words, os.environ, setpgroup=0, setsigdef=[signal.SIGPIPE, signal.SIGXFSZ])
    except OSError as error:
        print(error, file=sys.stderr)
        return _NOT_STARTED
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # the command's pipes must close when it closes them

    def watch() -> None:
        while os.getppid() == parent and not terminated.is_set():
            terminated.wait(_POLL)
        _kill(command)

    threading.Thread(target=watch, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(command, 0)[1])
    kill_group(command)
    _kill_children()
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    return status if status >= 0 else 128 - status


def _kill_children() -> None:
    """Those of a killed child become ours in their turn."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for child in _children():
                    _kill(child)
                os.wait()


def _children() -> list[int]:
    children = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            parent = stat.read().rpartition(b")")[2].split()[1]
            if int(parent) == os.getpid():
                children.append(int(name))
    return children


def _kill(process: int) -> None:
    """A negative number names a process group."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(process, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(_keep(int(sys.argv[1]), sys.argv[2] == "1", sys.argv[3], sys.argv[4:]))
