"""Runs groups of jobs on every rank, and keeps those that have not finished from one collection to the next."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Coroutine, Iterator, Sequence, Set
from typing import Any, TypeVar

from erl.collection.collector import SHARED_FAILURES, Job, Session, gather_or_raise
from erl.envs.runtime.call_thread import CallThread
from erl.sampling.gate import Gate
from erl.sampling.protocol import Sampler
from erl.system.loops import BackgroundLoop, PausingLoop, Stopped, first_exception, raise_if_stopped, stopping_when
from erl.system.processes.ranks import Ranks
from erl.system.progress import report_progress

T = TypeVar("T")

_POLL = 0.1  # seconds


class Carrier:
    """Every rank makes the same calls in the same order. Stopped, InputError or RunError on one is raised on all.

    With `overlaps` the groups also sample between calls, on another thread. The ranks talk to each other only within a
    call, so the learner can use the same process group.
    """

    def __init__(
        self, ranks: Ranks, agent_session: Session, concurrency: int, should_stop: Callable[[], bool], overlaps: bool
    ) -> None:
        self._ranks = ranks
        self._agent_session = agent_session
        self._should_stop = should_stop
        self._overlaps = overlaps
        self._loop = BackgroundLoop() if overlaps else PausingLoop()
        self._messenger = CallThread()  # waits for the other ranks, while this one's sampler goes on
        self._slots = asyncio.Semaphore(concurrency)
        self._numbers = itertools.count()
        self._gates: list[Gate] = []
        self._groups: dict[int, asyncio.Task[list[Any]]] = {}  # this rank's, by number
        self._jobs = _Tasks()
        self._sessions = _Tasks()  # which must outlast the jobs
        self._agent_is_open = False
        self._leave: asyncio.Event | None = None  # set to end the samplers' sessions; None while there are none
        self._sampling: list[asyncio.Task[None]] = []

    def gate(self, sampler: Sampler) -> Sampler:
        """What the jobs must use in place of `sampler`."""
        self._gates.append(Gate(sampler, self.pause))
        return self._gates[-1]

    def run(self, phase: str, groups: Sequence[Sequence[Job[T]]]) -> list[list[T]]:
        """As `Collector.run`. The carried groups go on meanwhile, or they might hold every seat of an environment."""
        with self.sampling():
            numbers = self.start(groups)
            self.wait(phase, len(numbers), lambda finished: [number for number in numbers if number in finished])
            return self.take(numbers)

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """The samplers answer within this. With `overlaps` they go on, until they get new weights."""
        self.on_each_rank(self._open_sessions)
        yield
        if not self._overlaps:
            self.pause()

    def pause(self) -> None:
        """Let running requests finish, and hold back the others."""
        self.on_each_rank(self._leave_sessions)

    def start(self, groups: Sequence[Sequence[Job[Any]]]) -> list[int]:
        """Returns a number for each group. A group runs on one rank, to share its prefix."""
        numbers = [next(self._numbers) for _ in groups]

        async def start_own() -> None:
            for number, jobs in zip(numbers, groups, strict=True):
                if number % self._ranks.size == self._ranks.rank:
                    self._groups[number] = self._jobs.start(self._play(jobs))

        self.on_each_rank(start_own)
        return numbers

    def wait(self, phase: str, count: int, choose: Callable[[Set[int]], list[int]]) -> list[int]:
        """Until `choose`, given the groups that have finished on any rank, names `count` of them."""

        async def finished() -> set[int]:
            return {number for number, task in self._groups.items() if task.done()}

        async def finished_soon() -> set[int]:
            running = [task for task in self._groups.values() if not task.done()]
            if running:
                await asyncio.wait(running, timeout=_POLL, return_when=asyncio.FIRST_COMPLETED)
            return await finished()

        look = finished
        while True:
            chosen = choose(set().union(*self.on_each_rank(look)))
            report_progress(phase, len(chosen), count)
            if len(chosen) == count:
                return chosen
            look = finished_soon

    def take(self, numbers: Sequence[int]) -> list[list[Any]]:
        """The results of finished groups, on every rank."""

        async def own() -> dict[int, list[Any]]:
            return {number: await self._groups.pop(number) for number in numbers if number in self._groups}

        results = {number: group for share in self.on_each_rank(own) for number, group in share.items()}
        return [results[number] for number in numbers]

    def on_each_rank(self, job: Callable[[], Coroutine[Any, Any, T]]) -> Sequence[T]:
        """What `job` gives on each rank. It does not queue behind the groups."""
        return self._loop.run(self._share(job))

    def between_jobs(self, action: Callable[[], T]) -> T:
        """Call `action` while no job is at work, since it uses something of theirs, such as the tokenizer."""

        async def act() -> T:
            return action()

        return self._loop.run(act())

    def close(self) -> None:
        """Unfinished groups are broken off."""
        self._messenger.finish()
        self._loop.close(self._cancel())

    async def _share(self, job: Callable[[], Coroutine[Any, Any, T]]) -> Sequence[Any]:
        with stopping_when(self._should_stop):
            task = self._jobs.start(job())
        failure = await self._failure_before(task)
        try:
            if failure is not None and not isinstance(failure, SHARED_FAILURES):
                raise failure
            own = task.result() if failure is None else None
            if self._ranks.size == 1:
                return gather_or_raise(self._ranks, own, failure)
            return await asyncio.wrap_future(self._messenger.submit(gather_or_raise, self._ranks, own, failure))
        except Exception:
            await self._cancel()  # which frees the sampler's cache before the run saves
            raise

    async def _failure_before(self, task: asyncio.Task[Any]) -> BaseException | None:
        """Wait for `task`, unless anything fails first or the run is asked to stop."""
        while True:
            await asyncio.wait([task], timeout=_POLL)
            failure = self._sessions.failure or self._jobs.failure
            if failure is None and self._should_stop():
                failure = Stopped()
            if failure is not None or task.done():
                return failure

    async def _cancel(self) -> None:
        await self._jobs.cancel()
        await self._sessions.cancel()

    async def _play(self, jobs: Sequence[Job[T]]) -> list[T]:
        async def play(job: Job[T]) -> T:
            async with self._slots:
                raise_if_stopped()
                return await job()

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(play(job)) for job in jobs]
        return [task.result() for task in tasks]

    async def _open_sessions(self) -> None:
        if not self._agent_is_open:
            self._agent_is_open = True
            await self._hold(self._agent_session, until=asyncio.Event())
        if self._leave is None:
            self._leave = asyncio.Event()
            self._sampling = [await self._hold(gate.session, until=self._leave) for gate in self._gates]

    async def _leave_sessions(self) -> None:
        if self._leave is not None:
            self._leave.set()
            self._leave = None
            await asyncio.wait(self._sampling)

    async def _hold(self, session: Session, until: asyncio.Event) -> asyncio.Task[None]:
        """A session must be left by the task that entered it."""
        entered = asyncio.Event()

        async def hold() -> None:
            async with session():
                entered.set()
                await until.wait()

        task = self._sessions.start(hold())
        await entered.wait()
        return task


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
