"""Holds requests back while a sampler has no session, for episodes that outlive one."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING

from erl.sampling.protocol import Request, Sampler
from erl.types import Completion

if TYPE_CHECKING:
    from erl.models.weights.shards import Tensors


class Gate:
    """A sampler whose session ends only once its running requests have, so no reply mixes two weight versions.

    `end_session` is called before the weights change.
    """

    def __init__(self, sampler: Sampler, end_session: Callable[[], None]) -> None:
        self.reads_checkpoint_format = sampler.reads_checkpoint_format
        self._sampler = sampler
        self._end_session = end_session
        self._open = asyncio.Event()
        self._running = 0
        self._ended_one = asyncio.Event()

    @contextlib.asynccontextmanager
    async def session(self) -> AsyncIterator[None]:
        async with self._sampler.session():
            self._open.set()
            try:
                yield
            finally:
                self._open.clear()
            while self._running:
                self._ended_one.clear()
                await self._ended_one.wait()

    async def sample(self, request: Request) -> Completion:
        while not self._open.is_set():
            await self._open.wait()
        self._running += 1
        try:
            return await self._sampler.sample(request)
        finally:
            self._running -= 1
            self._ended_one.set()

    def sleep(self) -> None:
        self._sampler.sleep()

    def load_weights(self, weights: Tensors, version: int) -> None:
        self._end_session()
        self._sampler.load_weights(weights, version)

    def close(self) -> None:
        """The sampler is closed by whoever opened it."""
