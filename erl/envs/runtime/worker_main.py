"""The program that a worker process runs: it holds many attempts, and answers one call at a time."""

from __future__ import annotations

import os
import pickle
from multiprocessing.connection import Connection

from erl.envs.runtime.checked_env import CheckedEnv
from erl.envs.runtime.checks import EnvFault
from erl.errors import InputError, RunError
from erl.system.processes.signal_use import SignalUse
from erl.system.secrets import note_secrets_in, redacting

_PASSED_ON = (SignalUse, EnvFault, InputError, RunError)


@redacting()
def main(descriptor: int) -> None:
    connection = Connection(descriptor)
    # A child that held the connection open would hide our death from the parent.
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=connection.close)
    try:
        _serve(connection)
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
    note_secrets_in(suite.source.options)
    connection.send(os.getpid())
    attempts: dict[int, CheckedEnv] = {}
    while True:
        number, method, argument = connection.recv()
        try:
            if method == "open":
                attempts[number] = CheckedEnv(suite, *argument)
                answer = None
            elif method == "close":
                answer = attempts.pop(number).call(method)
            else:
                answer = attempts[number].call(method, argument)
        except _PASSED_ON as error:
            # As the base class: the parent may not be able to rebuild a subclass.
            answer = next(kind for kind in _PASSED_ON if isinstance(error, kind))(str(error))
        connection.send(answer)
