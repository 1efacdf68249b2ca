"""Drives an engine that works in steps, so that coroutines can share its batches."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Iterable

from erl.sampling.protocol import Request
from erl.types import Completion

_SLOW_STEP = 0.02  # seconds; after one, a millisecond's wait for quick environments in other threads fills the batch


class PumpedSampler:
    """Subclasses supply the engine: `_add`, `_step` and `_clear`. Requests join the running batch between steps."""

    def __init__(self) -> None:
        self._waiting: dict[int, asyncio.Future[Completion]] = {}
        self._numbers = itertools.count()
        self._work: asyncio.Event | None = None

    def _add(self, number: int, request: Request) -> None:
        raise NotImplementedError

    def _step(self) -> Iterable[tuple[int, Completion]]:
        """Advance every running request. Returns those that ended."""
        raise NotImplementedError

    def _clear(self, unfinished: list[int]) -> None:
        """Drop the unfinished requests, and the prefix cache."""
        raise NotImplementedError

    async def sample(self, request: Request) -> Completion:
        if self._work is None:
            raise RuntimeError("sample() was called outside session().")
        number = next(self._numbers)
        self._add(number, request)
        future = self._waiting[number] = asyncio.get_running_loop().create_future()
        self._work.set()
        return await future

    @contextlib.asynccontextmanager
    async def session(self) -> AsyncIterator[None]:
        self._work = asyncio.Event()
        try:
            async with asyncio.TaskGroup() as group:
                pump = group.create_task(self._pump(self._work))
                yield
                pump.cancel()
        finally:
            self._work = None
            self._clear(list(self._waiting))
            self._waiting.clear()

    async def _pump(self, work: asyncio.Event) -> None:
        linger = False
        while True:
            if not self._waiting:
                work.clear()
                await work.wait()
            await self._let_episodes_run(0.001 if linger else 0)
            started = time.perf_counter()
            finished = list(self._step())
            linger = bool(finished) and time.perf_counter() - started > _SLOW_STEP
            for number, completion in finished:
                if not (future := self._waiting.pop(number)).cancelled():
                    future.set_result(completion)

    async def _let_episodes_run(self, pause: float) -> None:
        """Yield until no more requests arrive."""
        count = -1
        while count != len(self._waiting):
            count = len(self._waiting)
            await asyncio.sleep(pause)
            await asyncio.sleep(0)  # an answer from another thread takes two rounds of the loop to reach its episode
