"""Runs each attempt's environment where `env.run_in` says, and gives coroutines one way to play it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import logging
import math
import os
import time
import weakref
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from erl.envs.protocol import Step
from erl.envs.replies import text_of
from erl.envs.runtime.batches import Batches, Submission
from erl.envs.runtime.checked_env import CheckedEnv, Method, timed_out
from erl.envs.runtime.checks import LONGEST_TOKEN, CheckedStart, EnvFault
from erl.envs.runtime.endings import UNFINISHED
from erl.envs.runtime.turns import Answer, Outcome
from erl.envs.runtime.worker import Record, Worker, Workers
from erl.envs.suite import Suite
from erl.errors import InputError
from erl.system.loops import CallThread, Stopped, raise_if_stopped
from erl.system.processes.signal_use import SignalUse
from erl.types import Ids, Reply, Task, ToolCall

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 3.0
_POLL = 0.1  # seconds


class EnvPool:
    """Lives as long as a run, through many event loops.

    With `serial`, every call blocks until it is answered, so the order of events does not depend on timing.
    With `context`, in tokens, a text that could never fit is shortened where the environment runs.
    """

    def __init__(self, suites: Mapping[str, Suite[Any]], *, serial: bool = False, context: int | None = None) -> None:
        self.suites = suites
        self.serial = serial
        self._max_characters = None if context is None else context * LONGEST_TOKEN
        self.batches = {name: Batches() for name in suites}
        self._numbers = itertools.count()
        self._using_signals: set[str] = set()  # sources that were moved to worker processes for that
        self._workers: dict[str, Workers] = {}
        self._slots: weakref.WeakValueDictionary[object, asyncio.Semaphore] = weakref.WeakValueDictionary()
        self._threads: weakref.WeakSet[CallThread] = weakref.WeakSet()  # each is held by its thread while that runs
        self._owner = os.getpid()
        weakref.finalize(self, _dismiss, self._owner, self._workers)

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[EnvHandle]:
        async with self.slot(task.source):
            record = Record(next(self._numbers), task, self._max_characters)
            handle = EnvHandle(self, record)
            wait = True
            try:
                with self.batches[task.source].expecting(record.number):
                    yield handle
            except BaseException as error:
                wait = isinstance(error, Exception) and not isinstance(error, Stopped)
                raise
            finally:
                await handle.close(wait)

    def close(self) -> None:
        _dismiss(self._owner, self._workers)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in list(self._threads):
            thread.join(deadline - time.monotonic())
        for suite in self.suites.values():
            suite.close()

    def slot(self, source: str) -> contextlib.AbstractAsyncContextManager[None]:
        """Waits until the source may have another attempt open."""
        limit = self.suites[source].max_at_once
        if limit is None:
            return contextlib.nullcontext()
        # A semaphore belongs to one event loop. It lasts while an attempt holds it or waits for it.
        return self._slots.setdefault((asyncio.get_running_loop(), source), asyncio.Semaphore(limit))

    def runner_for(self, record: Record) -> _Runner:
        source = record.task.source
        suite = self.suites[source]
        if suite.place == "process" or source in self._using_signals:
            if source not in self._workers:
                self._workers[source] = Workers(suite)
            return _ProcessRunner(suite, self._workers[source].choose(record.task), record, self.serial)
        env = CheckedEnv(suite, record.task.data, record.max_characters)
        if suite.place == "inline":
            return _InlineRunner(env)
        thread = CallThread()
        self._threads.add(thread)
        return _ThreadRunner(suite, env, thread, self.serial)

    def move_to_processes(self, source: str, unfit: _Runner, use: SignalUse) -> None:
        """For a source that turns out to use signals. A worker calls its environments on its main thread."""
        suite = self.suites[source]
        if isinstance(unfit, _ProcessRunner) or suite.source.run_in != "auto":
            raise InputError(
                f"{suite.key}: {use}. Call it from a plain function, not an async one, with {suite.key}.run_in=process."
            )
        if source not in self._using_signals:
            self._using_signals.add(source)
            log.warning(
                f"{suite.key}: {use}, so its attempts move to worker processes. "
                f"Set {suite.key}.run_in=process to begin there, or inline to stay in this process."
            )


class EnvHandle:
    """One attempt's environment. Its calls raise EnvFault, or InputError or RunError if the environment did."""

    outcome: Outcome  # of the answers since `reset`

    def __init__(self, pool: EnvPool, record: Record) -> None:
        self._pool = pool
        self._record = record
        self._runner = pool.runner_for(record)

    async def reset(self) -> CheckedStart:
        start = await self._call("reset")
        self.outcome = Outcome(start, self._pool.suites[self._record.task.source].source.max_turns)
        return start

    async def answer(self, reply: Reply, ids: Ids = ()) -> Answer:
        """The results of the reply's tool calls, or, if it makes none, the environment's step."""
        if reply.tool_calls:
            answer = await self._call("tools", reply.tool_calls)
        elif reply.cut is not None and self.outcome.start.schema is not None:  # `step` may count on valid JSON
            answer = Answer((UNFINISHED,), (Step(UNFINISHED, done=True, success=False, feedback=UNFINISHED),))
        else:
            await self._submit(reply, ids)
            answer = await self._call("step", text_of(reply))
        self.outcome.turns.append((reply, answer))
        self.outcome.steps += answer.steps
        return answer

    async def step(self, text: str) -> Step:
        answer = await self._call("step", text)
        return answer.steps[0]

    async def on_full_context(self) -> float:
        """The reward for what has been done so far, if the environment grades that."""
        step = await self._call("on_full_context")
        if step is None:
            return 0.0
        self.outcome.steps.append(step)
        return step.reward

    async def expert(self) -> Sequence[str | ToolCall] | None:
        return await self._call("expert")

    async def close(self, wait: bool) -> None:
        """Never suspends unless `wait`."""
        await self._close(self._runner, wait)

    async def _submit(self, reply: Reply, ids: Ids) -> None:
        """The wait for the rest of a batch is no part of any call, and so does not count towards the time-out."""
        task = self._record.task
        grading = self._pool.suites[task.source].grading
        if grading == "text":
            return
        submission = Submission(task.data, reply.decoded or reply.text, ids)
        score = None
        if grading == "batched":
            score_batch = functools.partial(self._call, "score_batch")
            score = await self._pool.batches[task.source].score(self._record.number, submission, score_batch)
        await self._call("submit", (submission, score))

    async def _close(self, runner: _Runner, wait: bool) -> None:
        try:
            await runner.close(wait)
        except (EnvFault, SignalUse) as error:  # the attempt itself is whole, and keeps its reward
            log.warning(f"Closing an attempt of {self._record.task.source} failed: {error}")

    async def _call(self, method: Method, argument: Any = None) -> Any:
        raise_if_stopped()
        try:
            answer = await self._runner.call(method, argument)
        except SignalUse as use:
            unfit = self._runner
            self._pool.move_to_processes(self._record.task.source, unfit, use)
            self._runner = self._pool.runner_for(self._record)
            await self._close(unfit, wait=True)
            return await self._call(method, argument)
        if method not in ("expert", "score_batch"):  # which leave the attempt as it was
            self._record.calls.append((method, argument, answer))
        return answer


async def play_expert(pool: EnvPool, task: Task) -> Outcome | None:
    """Plays the environment's own expert. None if it knows no replies for this task. Raises EnvFault."""
    async with pool.open(task) as env:
        await env.reset()
        plan = await env.expert()
        if not plan:
            return None
        for planned in plan:
            reply = Reply(planned) if isinstance(planned, str) else Reply("", tool_calls=(planned,))
            await env.answer(reply)
            if env.outcome.end:
                break
    return env.outcome


@dataclass
class _InlineRunner:
    env: CheckedEnv

    async def call(self, method: Method, argument: Any) -> Any:
        return self.env.call(method, argument)

    async def close(self, wait: bool) -> None:
        self.env.call("close")


@dataclass
class _ThreadRunner:
    """Has a thread to itself, so any number of waiting environments overlap."""

    suite: Suite[Any]
    env: CheckedEnv
    thread: CallThread
    serial: bool
    hung: bool = False

    async def call(self, method: Method, argument: Any) -> Any:
        return await self._wait(self.thread.submit(self.env.call, method, argument), method)

    async def close(self, wait: bool) -> None:
        future = self.thread.submit(self.env.call, "close")
        self.thread.submit(self.env.call, "close")  # in case a cancelled wait withdraws the first
        self.thread.finish()
        if wait and not self.hung:
            await self._wait(future, "close")

    async def _wait(self, future: concurrent.futures.Future[Any], method: Method) -> Any:
        seconds = self.suite.source.timeout
        try:
            if self.serial:
                return _block_on(future, seconds)
            async with asyncio.timeout(seconds):
                return await asyncio.wrap_future(future)
        except TimeoutError:
            if future.done() and not future.cancelled():  # it was the event loop that was late
                return future.result()
            self.hung = True
            raise timed_out(self.suite, method) from None


@dataclass
class _ProcessRunner:
    suite: Suite[Any]
    worker: Worker
    record: Record
    serial: bool

    async def call(self, method: Method, argument: Any) -> Any:
        future = self.worker.thread.submit(self.worker.call, self.record, method, argument)
        return _block_on(future) if self.serial else await asyncio.wrap_future(future)

    async def close(self, wait: bool) -> None:
        self.worker.load -= 1
        future = self.worker.thread.submit(self.worker.release, self.record)
        if self.serial and wait:
            _block_on(future)
        elif self.suite.max_at_once and wait:  # else the reflection need not wait behind other attempts' steps
            await asyncio.shield(asyncio.wrap_future(future))


_Runner = _InlineRunner | _ThreadRunner | _ProcessRunner


def _block_on(future: concurrent.futures.Future[Any], seconds: float = math.inf) -> Any:
    deadline = time.monotonic() + seconds
    while not concurrent.futures.wait([future], _POLL).done:
        raise_if_stopped()
        if time.monotonic() > deadline:
            raise TimeoutError
    return future.result()


def _dismiss(owner: int, by_source: dict[str, Workers]) -> None:
    if os.getpid() != owner:  # a child that the user's code forked
        return
    workers = [worker for source in by_source.values() for worker in source.workers]
    by_source.clear()
    for worker in workers:
        worker.thread.submit(worker.retire)
        worker.thread.finish()
    deadline = time.monotonic() + _CLOSE_SECONDS
    for worker in workers:
        worker.thread.join(deadline - time.monotonic())
        worker.abort()
        worker.thread.join(_CLOSE_SECONDS)
