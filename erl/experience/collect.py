"""Runs many episodes at once over one sampler, on every rank, and gathers them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from erl.sampling.protocol import Sampler
from erl.system.ranks import Ranks
from erl.system.waiting import run_to_end

T = TypeVar("T")
Job = Callable[[], Awaitable[T]]

_AT_ONCE = 512  # jobs a rank; each may hold a thread or a game
_POLL = 0.1  # seconds


class Stopped(Exception):
    """A signal ended collection early, on every rank."""


@dataclass(frozen=True)
class Collector:
    sampler: Sampler | None
    ranks: Ranks
    should_stop: Callable[[], bool] = lambda: False
    on_progress: Callable[[str, int, int], None] = lambda phase, done, total: None

    def run(self, phase: str, groups: Sequence[Sequence[Job[T]]]) -> list[list[T]]:
        """The results of all jobs, in their order, on every rank. A group runs on one rank, to share its prefix."""
        rank, size = self.ranks.rank, self.ranks.size
        try:
            own = run_to_end(self._run_own(phase, groups[rank::size]))
        except Stopped:
            own = None
        shares = [share for share in self.ranks.gather(own) if share is not None]
        if len(shares) < size:
            raise Stopped
        return [shares[index % size][index // size] for index in range(len(groups))]

    async def _run_own(self, phase: str, groups: Sequence[Sequence[Job[T]]]) -> list[list[T]]:
        slots, done, total = asyncio.Semaphore(_AT_ONCE), 0, sum(map(len, groups))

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
                self.on_progress(phase, done, total)
                await asyncio.sleep(_POLL)

        async with self.sampler.session() if self.sampler else contextlib.nullcontext(), asyncio.TaskGroup() as tasks:
            watcher = tasks.create_task(watch())
            started = [[tasks.create_task(run(job)) for job in group] for group in groups]
        return [[task.result() for task in group] for group in started]
