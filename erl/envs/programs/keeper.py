"""Runs a command, and sees that nothing that it starts outlives it or the trainer.

Started as `python -I -S agent_keeper.py LIFELINE WORD...`, so it imports nothing of erl. LIFELINE is the reading end of
a pipe, which closes when the trainer gives up on the command, or dies. It ends with the command's status, or with 128
and the number of the signal that ended the command.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading

_PR_SET_CHILD_SUBREAPER = 36
_NOT_STARTED = 127


def main(lifeline: int, words: list[str]) -> int:
    os.set_inheritable(lifeline, False)
    if sys.platform == "linux":  # processes that detach themselves become our children, and not init's
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        command = os.posix_spawnp(words[0], words, os.environ, setpgroup=0, setsigdef=[signal.SIGPIPE, signal.SIGXFSZ])
    except OSError as error:
        print(error, file=sys.stderr)
        return _NOT_STARTED
    threading.Thread(target=_kill_once_cut, args=(lifeline, command), daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(command, 0)[1])
    _kill(-command)
    _kill_children()
    return status if status >= 0 else 128 - status


def _kill_once_cut(lifeline: int, command: int) -> None:
    os.read(lifeline, 1)
    _kill(command)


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
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
