"""The program that a worker process runs: it holds many attempts, and answers one call at a time."""

from __future__ import annotations

import ctypes
import os
import pickle
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

from erl.envs.runtime.checked_env import CheckedEnv, EnvFault
from erl.errors import InputError, RunError

_PR_SET_PDEATHSIG = 1


def main(descriptor: int, parent: int) -> None:
    _die_with(parent)
    os.set_inheritable(descriptor, False)  # or a program that a game starts would hide our death from the parent
    try:
        _serve(Connection(descriptor))
    except (EOFError, ConnectionError):  # the parent has finished with us
        return


def _serve(connection: Connection) -> None:
    """Every message gets one answer: a result, or an exception for the parent to raise."""
    pickled_suite = connection.recv()
    try:
        suite = pickle.loads(pickled_suite)
    except Exception as error:
        connection.send(InputError(f"{type(error).__name__}: {error}"))
        return
    connection.send(None)
    attempts: dict[int, CheckedEnv] = {}
    while True:
        number, method, argument = connection.recv()
        try:
            if method == "open":
                attempts[number], answer = CheckedEnv(suite, argument), None
            else:
                answer = (attempts.pop(number) if method == "close" else attempts[number]).call(method, argument)
        except (EnvFault, InputError, RunError) as error:
            # As the base class: the parent may not be able to rebuild a subclass.
            answer = next(kind for kind in (EnvFault, InputError, RunError) if isinstance(error, kind))(str(error))
        connection.send(answer)


def _die_with(parent: int) -> None:
    if sys.platform == "linux":  # the kernel's signal also ends native code that hangs holding the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
