"""An agent that is a Python function, `solve(task, llm)`, on a thread or in a process of its own."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import os
import pickle
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any

from erl.envs.programs.process import Finished, running_process
from erl.envs.programs.program import MAX_CHARACTERS, Llm
from erl.envs.protocol import Step
from erl.envs.runtime.call_thread import CallThread
from erl.envs.runtime.checks import WrongType, checked_reward, copied_task
from erl.envs.runtime.endings import PASSED_ON, crash_of, crash_of_process, picklable
from erl.errors import InputError
from erl.system.loops import submit
from erl.system.processes.keeper import python_calling
from erl.system.processes.signal_use import SignalUse, refusing_signals
from erl.system.user_code import load_object
from erl.types import Crash


@dataclass(frozen=True)
class AgentFunction:
    """Holds the function by name only, so that another process imports it afresh."""

    reference: str
    source_key: str  # `env` or `env.mix.NAME`

    @property
    def key(self) -> str:
        return f"{self.source_key}.options.function"

    def check(self) -> None:
        function = load_object(self.reference, self.key)
        try:
            inspect.signature(function).bind("task", "llm")
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{self.key}: {self.reference} must be a function of two arguments, (task, llm)."
            ) from error

    @contextlib.contextmanager
    def on_thread(self, task: Mapping[str, Any], llm: Llm) -> Iterator[Future[Step | Crash]]:
        """Leaving this cancels an async function. A plain one cannot be stopped, and runs on with a dead key."""
        left: Future[None] = Future()

        def on_lasting_loop(awaitable: Awaitable[Any]) -> Any:
            future = submit(awaitable)
            wait([future, left], return_when=FIRST_COMPLETED)
            future.cancel()
            return future.result()

        thread = CallThread()
        outcome = thread.submit(self.call, copied_task(task), llm, on_lasting_loop)
        thread.finish()
        try:
            yield outcome
        finally:
            left.set_result(None)

    def in_process(self, task: Mapping[str, Any], llm: Llm) -> contextlib.AbstractContextManager[Future[Step | Crash]]:
        return running_process(python_calling(__name__, "main()"), pickle.dumps((self, task, llm)), llm, _unpickled)

    def call(self, task: Mapping[str, Any], llm: Llm, resolve: Callable[[Any], Any]) -> Step | Crash:
        """Raises only EnvFault, InputError and RunError. `resolve` gives the result of an awaitable."""
        function = load_object(self.reference, self.key)
        try:
            with refusing_signals():
                result = function(task, llm)
                if inspect.isawaitable(result):
                    result = resolve(result)
        except SignalUse as error:
            raise InputError(f"{self.key}: {error}. Set {self.source_key}.run_in=process.") from None
        except BaseException as error:
            return crash_of(error)
        try:
            return checked_reward(result, MAX_CHARACTERS)
        except WrongType as error:
            raise InputError(f"{self.key}: {self.reference} {error}.") from None


def main() -> None:
    """The other process: its job comes on standard input, and its result leaves on standard output."""
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    function, task, llm = pickle.load(sys.stdin.buffer)
    result: Step | Crash | Exception
    try:
        result = function.call(task, llm, asyncio.run)
    except PASSED_ON as error:
        result = picklable(error)
    pickle.dump(result, results)
    results.close()
    os._exit(0)  # without waiting for threads that the function left


def _unpickled(finished: Finished) -> Step | Crash:
    if finished.status or not finished.output:
        return crash_of_process(finished.status, finished.errors)
    result = pickle.loads(finished.output)
    if isinstance(result, Exception):
        raise result
    return result
