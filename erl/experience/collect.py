"""Runs many episodes at once over one sampler, on every rank, and gathers them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from erl.system.progress import report_progress
from erl.system.ranks import Ranks
from erl.system.waiting import run_to_end

T = TypeVar("T")
Job = Callable[[], Awaitable[T]]

Session = Callable[[], contextlib.AbstractAsyncContextManager[None]]

DEFAULT_CONCURRENCY = 512  # jobs a rank; each may hold a thread or a game
_POLL = 0.1  # seconds


class Stopped(Exception):
    """A signal ended collection early, on every rank."""


@dataclass(frozen=True)
class Collector:
    ranks: Ranks
    sessions: Sequence[Session] = ()  # entered around each collection: the sampler's and the agent's
    concurrency: int = DEFAULT_CONCURRENCY
    should_stop: Callable[[], bool] = lambda: False

    def run(self, phase: str, groups: Sequence[Sequence[Job[T]]]) -> list[list[T]]:
        """The results of all jobs, in their order, on every rank. A group runs on one rank, to share its prefix."""
        size = self.ranks.size
        try:
            own = run_to_end(self._run_own(phase, groups[self.ranks.rank :: size]))
        except Stopped:
            own = None
        shares = [share for share in self.ranks.gather(own) if share is not None]
        if len(shares) < size:
            raise Stopped
        return [shares[index % size][index // size] for index in range(len(groups))]

    async def _run_own(self, phase: str, groups: Sequence[Sequence[Job[T]]]) -> list[list[T]]:
        slots = asyncio.Semaphore(self.concurrency)
        total = sum(map(len, groups))
        done = 0

        async def run(job: Job[T]) -> T:
            nonlocal done
            async with slots:
                result = await job()
            done += 1
            if done == total:
                watcher.cancel()
            return result

        async def watch() -> None:
            while total:
                if self.should_stop():
                    raise Stopped
                report_progress(phase, done, total)
                await asyncio.sleep(_POLL)

        async with contextlib.AsyncExitStack() as stack:
            for session in self.sessions:
                await stack.enter_async_context(session())
            async with asyncio.TaskGroup() as tasks:
                watcher = tasks.create_task(watch())
                started = [[tasks.create_task(run(job)) for job in group] for group in groups]
        return [[task.result() for task in group] for group in started]
