"""Worker processes: started on demand, timed out, replaced and recycled. Each holds many attempts at once."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import shutil
import subprocess
import tempfile
import threading
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import psutil

from erl.envs.runtime.checked_env import CheckedEnv, Method, timed_out
from erl.envs.runtime.checks import EnvFault, copied_task
from erl.envs.runtime.endings import PASSED_ON, killing_signal, picklable
from erl.envs.suite import Suite
from erl.errors import InputError
from erl.system.hardware import cores
from erl.system.loops import CallThread
from erl.system.processes.keeper import kept, python_calling
from erl.system.secrets import note_secrets_in, redacting
from erl.types import Task

log = logging.getLogger(__name__)

# A process is recycled, at a moment when it holds no attempt, once it is past either limit.
MAX_ATTEMPTS = 2000
MAX_GROWTH = 512 * 2**20  # bytes, since its first attempt ended

_START_SECONDS = 120.0  # not the user's time-out, which is about their steps
_MAX_DEFAULT_WORKERS = 16
_REMEMBERED_TASKS = 256


@dataclass
class Record:
    """What is needed to rebuild an attempt in another process."""

    number: int
    task: Task
    max_characters: int | None
    calls: list[tuple[Method, Any, Any]] = field(default_factory=list)  # each with its argument and its answer


class _Died(Exception):
    pass


class _Process:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.held: set[int] = set()  # the numbers of its open attempts
        self.served = 0
        self.pid = 0  # its first answer
        self.first_size: int | None = None
        self._scratch = tempfile.mkdtemp(prefix="erl-worker-")  # so that a killed environment leaves no files
        self._connection, theirs = Pipe()
        program = python_calling(__name__, f"main({theirs.fileno()})")
        with theirs:
            self._keeper = subprocess.Popen(
                kept(program, daemons=False, folder=self._scratch),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # an environment's prints stay out of a command's output
                start_new_session=True,  # Ctrl-C is for the parent, which may want to finish its step
                env={"OMP_NUM_THREADS": "1", **os.environ, "PYTHONHASHSEED": "0", "TMPDIR": self._scratch},
            )

    def ask(self, message: object, seconds: float | None = None) -> Any:
        try:
            self._connection.send(message)
            answered = self._connection.poll(seconds or self.timeout)
            answer = self._connection.recv() if answered else None
        except (EOFError, OSError):
            raise _Died from None
        if not answered:
            raise TimeoutError
        if isinstance(answer, Exception):
            raise answer
        return answer

    def size(self) -> int:
        """Resident bytes, or 0 where the system does not say."""
        try:
            return psutil.Process(self.pid).memory_info().rss
        except psutil.Error:
            return 0

    def kill(self) -> None:
        self._keeper.terminate()  # which kills it, with whatever it started

    def end(self, grace: float) -> int:
        """Gives the process `grace` seconds to exit by itself, and returns its status."""
        self._connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._keeper.wait(grace)
        self.kill()
        status = self._keeper.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)  # the keeper may have been ended as it started
        return status


class Worker:
    """A seat for one process after another. `call`, `release` and `retire` block, and run on `thread` only."""

    def __init__(self, suite: Suite[Any]) -> None:
        self.thread = CallThread()
        self.load = 0  # open attempts, counted by the pool
        self._suite = suite
        self._process: _Process | None = None
        self._aborted = False
        self._starting = threading.Lock()

    def call(self, record: Record, method: Method, argument: Any) -> Any:
        """A process that dies is given one successor for this call. One that hangs is not: it would hang again."""
        for _ in range(2):
            try:
                return self._holding(record).ask((record.number, method, argument))
            except _Died:
                status = self.retire()
            except TimeoutError:
                self.retire(grace=0)
                raise timed_out(self._suite, method) from None
        number = killing_signal(status)
        cause = f"signal {number}" if number else f"status {status}"
        raise EnvFault(f"The worker process ended with {cause} during {method}, as had the one before it.")

    def release(self, record: Record) -> None:
        process = self._process
        if process is None or record.number not in process.held:
            return
        process.held.remove(record.number)
        try:
            process.ask((record.number, "close", None))
        except (_Died, TimeoutError):
            self.retire(grace=0)
            return
        except Exception as error:
            log.warning(f"Closing an attempt of {self._suite.name} failed: {error}")
        if not process.held:
            size = process.size()
            process.first_size = process.first_size or size
            if process.served >= MAX_ATTEMPTS or size - process.first_size > MAX_GROWTH:
                self.retire()

    def retire(self, grace: float = 1.0) -> int:
        """End the process, if there is one, and return its status. The next call starts another."""
        process = self._process
        self._process = None
        return 0 if process is None else process.end(grace)

    def abort(self) -> None:
        """From any thread: make the call under way, and all later ones, fail at once."""
        with self._starting:
            self._aborted = True
            if process := self._process:
                process.kill()

    def _holding(self, record: Record) -> _Process:
        """The process, with the attempt in it. An attempt that began elsewhere is played again."""
        process = self._process or self._start()
        if record.number not in process.held:
            process.ask((record.number, "open", (copied_task(record.task.data), record.max_characters)))
            process.held.add(record.number)
            process.served += 1
            for method, argument, answer in record.calls:
                if process.ask((record.number, method, argument)) != answer:
                    raise EnvFault("The attempt had to be played again in a new process, and gave other answers there.")
        return process

    def _start(self) -> _Process:
        try:
            pickled = pickle.dumps(self._suite)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise self._unmovable(error) from error
        with self._starting:
            if self._aborted:
                raise EnvFault("The pool is closed.")
            process = self._process = _Process(self._suite.source.timeout)
        try:
            process.pid = process.ask(pickled, _START_SECONDS)
        except InputError as error:
            self.retire()
            raise self._unmovable(error) from None
        return process

    def _unmovable(self, error: Exception) -> InputError:
        key = self._suite.key
        return InputError(
            f"{self._suite.source.name} cannot be moved to a worker process ({error}). "
            f"Keep its class in a file of its own, or set {key}.run_in=thread."
        )


class Workers:
    """The workers of one source."""

    def __init__(self, suite: Suite[Any]) -> None:
        own_cores = cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        count = suite.source.workers or max(1, min(own_cores, _MAX_DEFAULT_WORKERS))
        self.workers = [Worker(suite) for _ in range(count)]
        self._sticky = suite.shares_loads
        self._recent: dict[str, Worker] = {}  # by task id, oldest first

    def choose(self, task: Task) -> Worker:
        """The worker for a new attempt, which counts as its load from now."""
        worker = self._recent.pop(task.id, None) or min(self.workers, key=lambda worker: worker.load)
        if self._sticky:
            self._recent[task.id] = worker
            if len(self._recent) > _REMEMBERED_TASKS:
                del self._recent[next(iter(self._recent))]
        worker.load += 1
        return worker


@redacting()
def main(descriptor: int) -> None:
    """What a worker process runs. It answers one call at a time."""
    connection = Connection(descriptor)
    # A child that held the connection open would hide our death from the parent.
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=connection.close)
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has finished with us
        _serve(connection)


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
        except PASSED_ON as error:
            answer = picklable(error)
        connection.send(answer)
