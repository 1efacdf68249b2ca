"""Runs environments where they belong, and gives coroutines one way to play them."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import logging
import os
import time
import weakref
from collections.abc import AsyncIterator, Mapping
from typing import Any

from erl.envs.runtime.call_thread import CallThread
from erl.envs.runtime.checked_env import CheckedEnv
from erl.envs.runtime.checks import LONGEST_TOKEN, EnvFault
from erl.envs.runtime.handle import EnvHandle
from erl.envs.runtime.runners import InlineRunner, ProcessRunner, Runner, ThreadRunner
from erl.envs.runtime.worker import Record, Worker
from erl.envs.suite import Suite
from erl.errors import InputError
from erl.system.loops import Stopped
from erl.system.processes.signal_use import SignalUse
from erl.types import Task

__all__ = ["EnvFault", "EnvHandle", "EnvPool"]

log = logging.getLogger(__name__)

_MAX_DEFAULT_WORKERS = 16
_REMEMBERED_TASKS = 256
_CLOSE_SECONDS = 3.0


class _Workers:
    """The workers of one source."""

    def __init__(self, suite: Suite[Any]) -> None:
        self.workers = [Worker(suite) for _ in range(suite.source.workers or _default_workers())]
        self._sticky = suite.shares_loads
        self._recent: dict[str, Worker] = {}  # by task id, oldest first

    def choose(self, task: Task) -> Worker:
        worker = self._recent.pop(task.id, None) or min(self.workers, key=lambda worker: worker.load)
        if self._sticky:
            self._recent[task.id] = worker
            if len(self._recent) > _REMEMBERED_TASKS:
                del self._recent[next(iter(self._recent))]
        return worker


class EnvPool:
    """Lives as long as a run, through many event loops.

    With `serial`, every call blocks until it is answered, so the order of events does not depend on timing.
    With `context`, in tokens, a text that could never fit is shortened where the environment runs.
    """

    def __init__(self, suites: Mapping[str, Suite[Any]], *, serial: bool = False, context: int | None = None) -> None:
        self.suites = suites
        self.serial = serial
        self._max_characters = None if context is None else context * LONGEST_TOKEN
        self._numbers = itertools.count()
        self._using_signals: set[str] = set()  # sources that were moved to worker processes for that
        self._workers: dict[str, _Workers] = {}
        self._slots: weakref.WeakValueDictionary[object, asyncio.Semaphore] = weakref.WeakValueDictionary()
        self._threads: weakref.WeakSet[CallThread] = weakref.WeakSet()  # each is held by its thread while that runs
        weakref.finalize(self, _dismiss_if_ours, os.getpid(), self._workers)

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[EnvHandle]:
        async with self._slot(task.source):
            record = Record(next(self._numbers), task, self._max_characters)
            handle = EnvHandle(record, self._runner(record), functools.partial(self._move_to_process, record))
            wait = True
            try:
                yield handle
            except BaseException as error:
                wait = isinstance(error, Exception) and not isinstance(error, Stopped)
                raise
            finally:
                await handle.close(wait)

    def close(self) -> None:
        _dismiss(self._workers)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in list(self._threads):
            thread.join(deadline - time.monotonic())
        for suite in self.suites.values():
            suite.close()

    def _slot(self, source: str) -> contextlib.AbstractAsyncContextManager[None]:
        limit = self.suites[source].max_at_once
        if limit is None:
            return contextlib.nullcontext()
        # A semaphore belongs to one event loop. It lasts while an attempt holds it or waits for it.
        return self._slots.setdefault((asyncio.get_running_loop(), source), asyncio.Semaphore(limit))

    def _runner(self, record: Record) -> Runner:
        source = record.task.source
        suite = self.suites[source]
        place = suite.run_in if suite.source.run_in == "auto" else suite.source.run_in
        if place == "process" or source in self._using_signals:
            if source not in self._workers:
                self._workers[source] = _Workers(suite)
            return ProcessRunner(suite, self._workers[source].choose(record.task), record, self.serial)
        env = CheckedEnv(suite, record.task.data, record.max_characters)
        if place == "inline":
            return InlineRunner(env)
        thread = CallThread()
        self._threads.add(thread)
        return ThreadRunner(suite, env, thread, self.serial)

    def _move_to_process(self, record: Record, unfit: Runner, use: SignalUse) -> Runner:
        """A worker calls its environments on its main thread."""
        source = record.task.source
        suite = self.suites[source]
        if isinstance(unfit, ProcessRunner) or suite.source.run_in != "auto":
            raise InputError(
                f"{suite.key}: {use}. Call it from a plain function, not an async one, with {suite.key}.run_in=process."
            )
        if source not in self._using_signals:
            self._using_signals.add(source)
            log.warning(
                f"{suite.key}: {use}, so its attempts move to worker processes. "
                f"Set {suite.key}.run_in=process to begin there, or inline to stay in this process."
            )
        return self._runner(record)


def _dismiss_if_ours(owner: int, by_source: dict[str, _Workers]) -> None:
    if os.getpid() == owner:  # and not a child that the user's code forked
        _dismiss(by_source)


def _dismiss(by_source: dict[str, _Workers]) -> None:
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


def _default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), _MAX_DEFAULT_WORKERS))
