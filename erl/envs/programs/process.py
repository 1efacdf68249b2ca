"""Runs an agent's process for one attempt, and leaves nothing of it behind."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import IO, TypeVar

from erl.envs.programs.program import Llm
from erl.envs.runtime.call_thread import CallThread
from erl.envs.runtime.checks import EnvFault
from erl.system.processes.keeper import kept

T = TypeVar("T")

_KEPT_BYTES = 2**20  # of the end of each output
_END_SECONDS = 10.0


@dataclass(frozen=True)
class Finished:
    status: int
    output: bytes
    errors: str


@contextlib.contextmanager
def running_process(words: Sequence[str], given: bytes, llm: Llm, read: Callable[[Finished], T]) -> Iterator[Future[T]]:
    """`given` is its standard input. Leaving this ends the process and all that it started."""
    left: Future[None] = Future()
    thread = CallThread()
    outcome = thread.submit(lambda: read(_run(words, given, llm, left)))
    thread.finish()
    try:
        yield outcome
    finally:
        left.set_result(None)
        wait([outcome], _END_SECONDS)


def _run(words: Sequence[str], given: bytes, llm: Llm, left: Future[None]) -> Finished:
    """Files stand in for pipes, which a process that the agent leaves running would hold open."""
    variables = {"OPENAI_BASE_URL": llm.base_url, "OPENAI_API_KEY": llm.api_key, "OPENAI_MODEL": llm.model}
    try:
        with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            stdin.write(given)
            stdin.seek(0)
            keeper = subprocess.Popen(
                kept(words, daemons=True),
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,  # Ctrl-C is for the trainer, which may want to finish its step
                env={"OMP_NUM_THREADS": "1", **os.environ, **variables},
            )
            left.add_done_callback(lambda _: keeper.terminate())
            return Finished(keeper.wait(), _end_of(stdout), _end_of(stderr).decode(errors="replace"))
    except OSError as error:
        raise EnvFault(f"The agent's process could not start: {error}") from error


def _end_of(file: IO[bytes]) -> bytes:
    file.seek(max(file.seek(0, os.SEEK_END) - _KEPT_BYTES, 0))
    return file.read()
