"""Calls to a vLLM server: which failures are tried again, and what a user is told of the others."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx

from erl.config.schema import SamplerConfig
from erl.errors import InputError, RunError

T = TypeVar("T")


class Unreachable(Exception):
    """A failure that another try may not meet."""


@dataclass(frozen=True)
class Client:
    config: SamplerConfig
    http: httpx.AsyncClient

    async def call(self, method: str, route: str, body: Any = None) -> Any:
        try:
            response = await self.http.request(method, route, json=body)
        except httpx.TransportError as error:
            raise Unreachable(f"{type(error).__name__} on {route}") from error
        problem = f"{route} answered {response.status_code}: {response.text[:300]}"
        if response.status_code >= 500 or response.status_code == 429:
            raise Unreachable(problem)
        if response.status_code == 404 and not route.startswith("/v1"):
            raise InputError(
                f"sampler.url: the server takes no weight updates, as it has no {route}. "
                "Start vLLM 0.32 with VLLM_SERVER_DEV_MODE=1."
            )
        if response.is_error:
            raise InputError(f"sampler.url: {problem}")
        return response.json() if response.content else None

    async def retrying(self, action: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        pauses = deque(min(2.0**attempt, 60) for attempt in range(self.config.retries))
        while True:
            try:
                return await action(*arguments)
            except Unreachable as error:
                if not pauses:
                    raise RunError(
                        f"The vLLM server at {self.config.url} failed {self.config.retries + 1} times: {error}. "
                        "Once it is back, the same command resumes from the last checkpoint."
                    ) from error
            await asyncio.sleep(pauses.popleft())


@contextlib.asynccontextmanager
async def connect(config: SamplerConfig) -> AsyncIterator[Client]:
    key = os.environ.get("VLLM_API_KEY")
    async with httpx.AsyncClient(
        base_url=str(config.url).rstrip("/").removesuffix("/v1"),
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=httpx.Timeout(config.timeout, connect=min(10, config.timeout)),
        # Idle connections go before the server's 5 s would close one under a request.
        limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
    ) as http:
        yield Client(config, http)
