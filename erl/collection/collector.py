"""Runs groups of jobs over one sampler, on every rank, and gathers their results."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Sequence, Set
from typing import Any, Self, TypeVar

from erl.errors import InputError, RunError
from erl.sampling.pausable import PausableSampler
from erl.system.loops import (
    BackgroundLoop,
    CallThread,
    PausingLoop,
    Stopped,
    first_exception,
    raise_if_stopped,
    stopping_when,
)
from erl.system.processes.ranks import Ranks
from erl.system.progress import report_progress
from erl.types import Sample

T = TypeVar("T")
Job = Callable[[], Awaitable[T]]

_DEFAULT_CONCURRENCY = 512  # jobs a rank; each may hold a thread or an environment
_POLL = 0.1  # seconds
_SHARED_FAILURES = (Stopped, InputError, RunError)


class Collector:
    """A group runs from `start` until it is taken, through any number of collections and versions of the weights.

    Every rank makes the same calls in the same order. Stopped, InputError or RunError on one is raised on all, so that
    they can save together. The ranks talk only within a call, so the learner can use the same process group.
    """

    def __init__(
        self,
        ranks: Ranks,
        samplers: Sequence[PausableSampler] = (),  # the policy's first
        *,
        concurrency: int | None = None,
        should_stop: Callable[[], bool] = lambda: False,
        overlaps: bool = False,  # whether groups also sample between calls, on another thread
    ) -> None:
        self._ranks = ranks
        self._samplers = samplers
        self._should_stop = should_stop
        self._overlaps = overlaps
        self._loop = BackgroundLoop("erl-collection") if overlaps else PausingLoop()
        self._slots = asyncio.Semaphore(concurrency or _DEFAULT_CONCURRENCY)
        self._jobs = _Tasks()
        self._holders = _Tasks()  # of the samplers' sessions, which must outlast the jobs
        self._holder: asyncio.Task[None] | None = None  # None while the samplers are paused
        self._pausing = asyncio.Event()
        self._untaken: set[int] = set()  # the numbers of every rank's groups
        self._queued: dict[int, Sequence[Job[Any]]] = {}  # this rank's
        self._running: dict[int, list[asyncio.Task[Any]]] = {}  # this rank's, until the others have their results
        self._finished: dict[int, list[Any]] = {}  # every rank's

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Unfinished groups are broken off."""
        self._loop.close(self._cancel())

    def run(self, phase: str, groups: Sequence[Sequence[Job[T]]]) -> list[list[T]]:
        """The results of all jobs, in their order. Earlier groups go on meanwhile, or they might hold every seat."""
        numbers = self.start(groups)
        results = self.take(phase, len(numbers), lambda finished: [each for each in numbers if each in finished])
        self.end_collection()
        return list(results.values())

    def start(self, groups: Sequence[Sequence[Job[Any]]]) -> range:
        """Returns a number for each group. A group runs on one rank, to share its prefix, from the next `take` on."""
        first = max(self._untaken, default=-1) + 1  # so a step's split among ranks owes nothing to finished steps
        numbers = range(first, first + len(groups))
        self._untaken.update(numbers)
        for number, jobs in zip(numbers, groups, strict=True):
            if number % self._ranks.size == self._ranks.rank:
                self._queued[number] = jobs
        return numbers

    def take(self, phase: str, count: int, choose: Callable[[Set[int]], list[int]]) -> dict[int, list[Any]]:
        """Sample until `choose`, given the groups that have finished, names `count`. Returns those groups' results."""
        takes_all = count == len(self._untaken)

        async def newly_finished() -> dict[int, list[Any]]:
            raise_if_stopped()
            await self._resume()
            if takes_all:  # the ranks have nothing to decide, and meet once
                await self._wait_for_all(phase)
            elif (ready := len(choose(self._finished.keys()))) < count:
                report_progress(phase, ready, count)
                await self._wait_for_any()
            ended = [number for number, tasks in self._running.items() if all(task.done() for task in tasks)]
            return {number: [task.result() for task in self._running.pop(number)] for number in ended}

        while True:
            for share in self._on_each_rank(newly_finished):
                self._finished |= share
            chosen = choose(self._finished.keys())
            if len(chosen) == count:
                self._untaken.difference_update(chosen)
                return {number: self._finished.pop(number) for number in chosen}

    def fresh_replies(self, version: int) -> list[Sample]:
        """From every rank, a few replies of the policy's current weights. For use before `end_collection`."""
        shares = self._on_each_rank(lambda: self._samplers[0].fresh_replies(version))
        return [row for share in shares for row in share]

    def end_collection(self) -> None:
        """Leave the devices to the learner. Samplers that overlap with it go on, until they are to get new weights."""
        if not self._overlaps:
            self.pause()

    def pause(self) -> None:
        """Let running requests finish, and hold back the others until the next `take`."""

        async def leave_sessions(holder: asyncio.Task[None]) -> None:
            self._pausing.set()
            await holder
            self._pausing.clear()

        if (holder := self._holder) is not None:
            self._holder = None
            self._on_each_rank(lambda: leave_sessions(holder))

    def between_jobs(self, action: Callable[[], T]) -> T:
        """Call `action` while no job is at work, since it uses something of theirs, such as the tokenizer."""

        async def act() -> T:
            return action()

        return self._loop.run(act())

    async def _resume(self) -> None:
        if self._holder is None and self._samplers:
            entered = asyncio.Event()
            self._holder = self._holders.start(self._hold_sessions(entered))
            await entered.wait()
        for number, jobs in self._queued.items():
            self._running[number] = [self._jobs.start(self._play(job)) for job in jobs]
        self._queued.clear()

    async def _hold_sessions(self, entered: asyncio.Event) -> None:
        """A session must be left by the task that entered it."""
        async with contextlib.AsyncExitStack() as stack:
            for sampler in self._samplers:
                await stack.enter_async_context(sampler.session())
            entered.set()
            await self._pausing.wait()

    async def _play(self, job: Job[T]) -> T:
        async with self._slots:
            raise_if_stopped()  # jobs that block the loop would keep a stop waiting until all had begun
            return await job()

    async def _wait_for_all(self, phase: str) -> None:
        running = {task for group in self._running.values() for task in group}
        total = len(running)
        report_progress(phase, 0, total)
        while running and self._jobs.failure is None:
            _, running = await asyncio.wait(running, timeout=_POLL, return_when=asyncio.FIRST_EXCEPTION)
            report_progress(phase, total - len(running), total)

    async def _wait_for_any(self) -> None:
        """Until a group has ended here, or it is time to hear of the other ranks'."""
        unfinished = [[task for task in group if not task.done()] for group in self._running.values()]
        if unfinished and all(unfinished):
            await asyncio.wait([group[-1] for group in unfinished], timeout=_POLL, return_when=asyncio.FIRST_COMPLETED)

    def _on_each_rank(self, job: Callable[[], Coroutine[Any, Any, T]]) -> Sequence[T]:
        """What `job` gives on each rank. It does not queue behind the groups."""
        return self._loop.run(self._share(job))

    async def _share(self, job: Callable[[], Coroutine[Any, Any, T]]) -> Sequence[Any]:
        with stopping_when(self._should_stop):
            task = self._jobs.start(job())
        failure = await self._failure_before(task)
        if failure is not None:
            await self._cancel()  # which frees the sampler's cache before the run saves
            if isinstance(failure, _SHARED_FAILURES):
                await self._gather((None, _portable(failure)))
            raise failure
        values, failures = zip(*await self._gather((task.result(), None)), strict=True)
        for elsewhere in failures:
            if elsewhere is not None:
                await self._cancel()
                raise elsewhere
        return values

    async def _failure_before(self, task: asyncio.Task[Any]) -> BaseException | None:
        """Wait for `task`, unless anything fails first or the run is asked to stop."""
        while True:
            await asyncio.wait([task], timeout=_POLL)
            failure = self._holders.failure or self._jobs.failure
            if failure is None and not task.done() and self._should_stop():
                failure = Stopped()
            if failure is not None or task.done():
                return failure

    async def _gather(self, value: T) -> list[T]:
        """While this rank has groups to run, another thread waits for the others."""
        if self._ranks.size == 1 or not self._running:
            return self._ranks.gather(value)
        messenger = CallThread()
        answer = messenger.submit(self._ranks.gather, value)
        messenger.finish()
        return await asyncio.wrap_future(answer)

    async def _cancel(self) -> None:
        await self._jobs.cancel()
        await self._holders.cancel()
        self._running.clear()


def _portable(error: BaseException) -> Exception:
    """As its base class, which any rank can unpickle."""
    return next(kind(str(error)) for kind in _SHARED_FAILURES if isinstance(error, kind))


class _Tasks:
    """Unlike a TaskGroup, it needs no task to stay inside it."""

    def __init__(self) -> None:
        self.failure: BaseException | None = None  # the first
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._running.add(task)
        task.add_done_callback(self._note_end)
        return task

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _note_end(self, task: asyncio.Task[Any]) -> None:
        self._running.remove(task)
        error = None if task.cancelled() else task.exception()
        if self.failure is None and error is not None:
            self.failure = first_exception(error)
