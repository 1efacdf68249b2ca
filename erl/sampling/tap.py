"""Keeps a sampler's latest replies, so that it can be checked in a step that trains only older ones."""

from __future__ import annotations

from collections import deque
from dataclasses import replace
from typing import NamedTuple

from erl.sampling.protocol import Completer, Request
from erl.types import Completion

_KEPT = 4  # replies; the learner scores each in every step
_PROBE_TOKENS = 32


class Drawn(NamedTuple):
    request: Request
    completion: Completion


class Tap:
    def __init__(self, sampler: Completer) -> None:
        self._sampler = sampler
        self._latest: deque[Drawn] = deque(maxlen=_KEPT)

    async def sample(self, request: Request) -> Completion:
        completion = await self._sampler.sample(request)
        self._latest.append(Drawn(request, completion))
        return completion

    async def replies_of(self, version: int) -> list[Drawn]:
        """`version` is the sampler's. If it has ended no reply yet, the latest request is put again, shortened."""
        if self._latest and self._latest[-1].completion.version != version:
            request = self._latest[-1].request
            await self.sample(replace(request, max_tokens=min(request.max_tokens, _PROBE_TOKENS)))
        return [drawn for drawn in self._latest if drawn.completion.version == version]
