"""Calls to a vLLM server, and what a user is told of their failures."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from erl.config.schema import SamplerConfig
from erl.errors import InputError, RunError
from erl.system.http import Client, Server, ServerFailed

T = TypeVar("T")

_KEY_VARIABLE = "VLLM_API_KEY"


class VllmClient(Client):
    async def call(self, method: str, route: str = "", body: Any = None) -> Any:
        try:
            return await super().call(method, route, body)
        except ServerFailed as error:
            if error.status == 404 and not route.startswith("/v1"):
                raise InputError(
                    f"sampler.url: the server takes no weight updates, as it has no {route}. "
                    "Start vLLM 0.32 with VLLM_SERVER_DEV_MODE=1."
                ) from error
            if error.status in (401, 403):
                raise InputError(f"sampler.url: the server refused the key ({error}). Set {_KEY_VARIABLE}.") from error
            if error.lasting:
                raise InputError(f"sampler.url: the server answered with {error}") from error
            raise

    async def retrying(self, action: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        try:
            return await super().retrying(action, *arguments)
        except ServerFailed as error:
            raise RunError(
                f"The vLLM server at {self.server.url} keeps failing ({error}). "
                "Once it is back, the same command resumes from the last checkpoint."
            ) from error


def connect(config: SamplerConfig) -> contextlib.aclosing[VllmClient]:
    url = str(config.url).rstrip("/").removesuffix("/v1")
    return contextlib.aclosing(VllmClient(Server("vLLM server", url, config.timeout, config.retries, _KEY_VARIABLE)))
