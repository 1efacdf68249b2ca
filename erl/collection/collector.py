"""Runs many episodes at once over one sampler, on every rank, and gathers them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from erl.errors import InputError, RunError
from erl.system.loops import Stopped, raise_if_stopped, run_to_end, stopping_when
from erl.system.processes.ranks import Ranks
from erl.system.progress import report_progress

__all__ = ["DEFAULT_CONCURRENCY", "Collector", "Job", "JobRunner", "Stopped"]

T = TypeVar("T")
Job = Callable[[], Awaitable[T]]

Session = Callable[[], contextlib.AbstractAsyncContextManager[None]]

DEFAULT_CONCURRENCY = 512  # jobs a rank; each may hold a thread or an environment
_POLL = 0.1  # seconds
SHARED_FAILURES = (Stopped, InputError, RunError)


class JobRunner(Protocol):
    def run(self, phase: str, groups: Sequence[Sequence[Job[T]]]) -> list[list[T]]:
        """The results of all jobs, in their order, on every rank."""


@dataclass(frozen=True)
class Collector:
    ranks: Ranks
    sessions: Sequence[Session] = ()  # entered around each collection: the sampler's and the agent's
    concurrency: int = DEFAULT_CONCURRENCY
    should_stop: Callable[[], bool] = lambda: False

    def run(self, phase: str, groups: Sequence[Sequence[Job[T]]]) -> list[list[T]]:
        """The results of all jobs, in their order, on every rank. A group runs on one rank, to share its prefix.

        Stopped, InputError or RunError on one rank is raised on all, so that they can save together.
        """
        size = self.ranks.size
        own: list[list[T]] = []
        failure = None
        try:
            with stopping_when(self.should_stop):
                own = run_to_end(self._run_own(phase, groups[self.ranks.rank :: size]))
        except SHARED_FAILURES as error:
            failure = error
        shares = gather_or_raise(self.ranks, own, failure)
        return [shares[index % size][index // size] for index in range(len(groups))]

    async def _run_own(self, phase: str, groups: Sequence[Sequence[Job[T]]]) -> list[list[T]]:
        slots = asyncio.Semaphore(self.concurrency)
        total = sum(map(len, groups))
        done = 0

        async def run(job: Job[T]) -> T:
            nonlocal done
            async with slots:
                raise_if_stopped()  # jobs that block the loop would keep `watch` waiting until all had begun
                result = await job()
            done += 1
            report_progress(phase, done, total)
            return result

        async def watch() -> None:
            while done < total:
                raise_if_stopped()
                report_progress(phase, done, total)
                await asyncio.sleep(_POLL)

        async with contextlib.AsyncExitStack() as stack:
            for session in self.sessions:
                await stack.enter_async_context(session())
            async with asyncio.TaskGroup() as background:
                watcher = background.create_task(watch())
                async with asyncio.TaskGroup() as tasks:
                    started = [[tasks.create_task(run(job)) for job in group] for group in groups]
                watcher.cancel()
        return [[task.result() for task in group] for group in started]


def gather_or_raise(ranks: Ranks, own: T, failure: BaseException | None) -> tuple[T, ...]:
    """Every rank's value, unless one has a failure, which is then raised on all."""
    values, failures = zip(*ranks.gather((own, _portable(failure))), strict=True)
    for raised in (failure, *failures):
        if raised is not None:
            raise raised
    return values


def _portable(error: BaseException | None) -> Exception | None:
    """As its base class, which any rank can unpickle."""
    return next((kind(str(error)) for kind in SHARED_FAILURES if isinstance(error, kind)), None)
