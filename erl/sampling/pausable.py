"""A sampler for episodes that outlive its sessions, and so its weights."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import replace

import numpy as np

from erl.sampling.protocol import Request, Sampler
from erl.types import Completion, ConstrainedReply, Sample

_KEPT = 4  # replies; the learner scores each in every step
_PROBE_TOKENS = 32


class PausableSampler:
    """Requests wait for a session, which ends only once the running ones have. So no reply mixes two versions."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._open = asyncio.Event()
        self._running = 0
        self._ended_one = asyncio.Event()
        self._latest: deque[tuple[Request, Completion]] = deque(maxlen=_KEPT)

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
            completion = await self._sampler.sample(request)
        finally:
            self._running -= 1
            self._ended_one.set()
        if _learner_can_score(request):
            self._latest.append((request, completion))
        return completion

    async def fresh_replies(self, version: int) -> list[Sample]:
        """A few replies of `version`, the sampler's. If it has ended none, the latest request is put again, shorter."""
        if self._latest:
            request, completion = self._latest[-1]
            if completion.version != version:
                await self.sample(replace(request, max_tokens=min(request.max_tokens, _PROBE_TOKENS)))
        return [_as_row(request, completion) for request, completion in self._latest if completion.version == version]


def _learner_can_score(request: Request) -> bool:
    """An evaluation may be greedy, or cut off the distribution's tail."""
    return request.temperature > 0 and request.top_p == 1 and not request.top_k


def _as_row(request: Request, completion: Completion) -> Sample:
    constraint = request.constraint
    return Sample(
        ids=(*request.prompt_ids, *completion.ids),
        positions=len(request.prompt_ids) + np.arange(len(completion.ids)),
        temperature=request.temperature,
        sampler_logprobs=np.array(completion.logprobs),
        constrained=() if constraint is None else (ConstrainedReply(constraint, 0, len(completion.ids)),),
    )
