"""A vLLM server as the sampler. Weights reach it through a folder that both sides see."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import shutil
import uuid
from collections import deque
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import httpx
import torch

from erl.config.schema import SamplerConfig
from erl.errors import InputError, RunError
from erl.models.shards import Tensors, write_tensors
from erl.sampling.protocol import Request
from erl.sampling.vllm_internals import for_reloading
from erl.system.files import PARTIAL
from erl.system.ranks import Ranks
from erl.system.waiting import run_to_end
from erl.types import Completion, Stop

log = logging.getLogger(__name__)

_CONNECTIONS = 256


class _Unreachable(Exception):
    """A failure that another try may not meet."""


class ServerSampler:
    reads_checkpoint_format = True

    def __init__(
        self, config: SamplerConfig, folder: Path, ranks: Ranks, dtype: torch.dtype, context: int, model_type: str = ""
    ) -> None:
        self._model_type = model_type
        self._config = config
        self._ranks = ranks
        self._dtype = dtype
        self._folder = folder / ranks.on_first(lambda: f"weights-{uuid.uuid4().hex[:8]}{PARTIAL}")
        self._version = 0
        self._client: httpx.AsyncClient
        self._restoring: asyncio.Lock
        self._doubt = False  # a call failed, so the server may have restarted with the weights that it was given then
        run_to_end(self._check_server(context))
        if model_type == "gpt_oss":
            log.warning(
                "A vLLM server does not reload gpt-oss's attention sinks, so it samples with those that it started "
                "with. LoRA leaves them as they are, and an engine in this process (no sampler.url) gets them."
            )

    @contextlib.asynccontextmanager
    async def session(self) -> AsyncIterator[None]:
        key = os.environ.get("VLLM_API_KEY")
        self._restoring = asyncio.Lock()
        self._slots = asyncio.Semaphore(_CONNECTIONS)
        async with httpx.AsyncClient(
            base_url=str(self._config.url).rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(self._config.timeout, connect=min(10, self._config.timeout)),
            # Idle connections go before the server's 5 s would close one under a request.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
        ) as self._client:
            yield

    async def sample(self, request: Request) -> Completion:
        body = {
            "prompt": request.prompt_ids,
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": request.top_k,
            "min_p": 0.0,  # left out, these two would come from the model's generation config
            "repetition_penalty": 1.0,
            "seed": request.seed,
            "ignore_eos": True,
            "stop_token_ids": sorted(request.stop_ids),
            "logprobs": 0,
            "return_token_ids": True,
        }
        async with self._slots:
            (choice,) = (await self._retrying(self._complete, body))["choices"]
        stop = Stop.EOS if choice["finish_reason"] == "stop" else Stop.LENGTH
        return Completion(tuple(choice["token_ids"]), tuple(choice["logprobs"]["token_logprobs"]), stop, self._version)

    def sleep(self) -> None:
        """The server has devices of its own."""

    def load_weights(self, weights: Tensors, version: int) -> None:
        def publish() -> None:
            self.close()
            self._folder.mkdir(parents=True)
            write_tensors(self._folder, "model", ((name, self._as_served(tensor)) for name, tensor in stream))

        async def announce() -> None:
            async with self.session():
                await self._retrying(self._reload)

        stream = for_reloading(self._model_type, weights)
        self._ranks.write_on_first(publish, stream)
        self._ranks.on_first(lambda: run_to_end(announce()))
        self._version = version
        self._doubt = False

    def close(self) -> None:
        if self._ranks.rank == 0:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _as_served(self, tensor: torch.Tensor) -> torch.Tensor:
        """Vectors stay as they are: a server keeps some in float32, such as a router's bias or a state's decay."""
        return tensor.to(self._dtype, copy=True) if tensor.ndim > 1 and tensor.is_floating_point() else tensor.clone()

    async def _check_server(self, context: int) -> None:
        async with self.session():
            limit = (await self._retrying(self._call, "GET", "/v1/models"))["data"][0].get("max_model_len") or context
        if limit < context:
            raise InputError(
                f"sampler.url: the server takes {limit} tokens, but rollout.max_context_tokens is {context}. "
                "Lower that, or start the server with a larger --max-model-len."
            )

    async def _complete(self, body: dict[str, Any]) -> Any:
        async with self._restoring:
            if self._doubt:
                await self._reload()
                self._doubt = False
        answer = await self._call("POST", "/v1/completions", body)
        if (reason := answer["choices"][0]["finish_reason"]) not in ("stop", "length"):
            raise _Unreachable(f"it ended a request with the reason {reason!r}")
        return answer

    async def _reload(self) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(self._folder)}}
        await self._call("POST", "/collective_rpc", call)
        if not (await self._call("POST", "/reset_prefix_cache?reset_running_requests=true"))["success"]:
            raise _Unreachable("it did not reset its prefix cache")

    async def _retrying(self, action: Any, *arguments: Any) -> Any:
        pauses = deque(min(2.0**attempt, 60) for attempt in range(self._config.retries))
        while True:
            try:
                return await action(*arguments)
            except _Unreachable as error:
                self._doubt = True
                if not pauses:
                    raise RunError(
                        f"The vLLM server at {self._config.url} failed {self._config.retries + 1} times: {error}. "
                        "Once it is back, the same command resumes from the last checkpoint."
                    ) from error
            await asyncio.sleep(pauses.popleft())

    async def _call(self, method: str, route: str, body: Any = None) -> Any:
        try:
            response = await self._client.request(method, route, json=body)
        except httpx.TransportError as error:
            raise _Unreachable(f"{type(error).__name__} on {route}") from error
        problem = f"{route} answered {response.status_code}: {response.text[:300]}"
        if response.status_code >= 500 or response.status_code == 429:
            raise _Unreachable(problem + (f". Can it read {self._folder}?" if route == "/collective_rpc" else ""))
        if response.status_code == 404 and not route.startswith("/v1"):
            raise InputError("sampler.url: the server takes no weight updates. Start it with VLLM_SERVER_DEV_MODE=1.")
        if response.is_error:
            raise InputError(f"sampler.url: {problem}")
        return response.json() if response.content else None
