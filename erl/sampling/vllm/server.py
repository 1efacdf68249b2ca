"""A vLLM server as the sampler. A reply counts only once the server has said that it still has the run's weights."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import torch

from erl.config.schema import SamplerConfig
from erl.errors import InputError, RunError
from erl.models.weights.shards import Tensors
from erl.sampling.protocol import Request
from erl.sampling.vllm.internals import for_reloading
from erl.sampling.vllm.server_client import connect
from erl.sampling.vllm.server_weights import ServerWeights, ask_version
from erl.system.http import Client, ServerFailed
from erl.system.processes.ranks import Ranks
from erl.system.waiting import run_to_end
from erl.types import Completion, Stop

_CONNECTIONS = 256
_ASK_EVERY = 0.5  # seconds, while the server gets its weights back


class ServerSampler:
    reads_checkpoint_format = True

    def __init__(
        self, config: SamplerConfig, folder: Path, ranks: Ranks, dtype: torch.dtype, context: int, model_type: str = ""
    ) -> None:
        run_to_end(_check_server(config, context))
        self._model_type = model_type
        self._config = config
        self._dtype = dtype
        self._weights = ServerWeights(config, folder, ranks)
        self._version = 0
        self._session: _Session

    @contextlib.asynccontextmanager
    async def session(self) -> AsyncIterator[None]:
        async with connect(self._config) as client:
            self._session = _Session(client, self._weights)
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
        choice = await self._session.complete(body)
        stop = Stop.EOS if choice["finish_reason"] == "stop" else Stop.LENGTH
        return Completion(tuple(choice["token_ids"]), tuple(choice["logprobs"]["token_logprobs"]), stop, self._version)

    def sleep(self) -> None:
        """The server has devices of its own."""

    def load_weights(self, weights: Tensors, version: int) -> None:
        stream = for_reloading(self._model_type, weights)
        self._weights.publish((name, self._as_served(tensor)) for name, tensor in stream)
        self._version = version

    def close(self) -> None:
        self._weights.close()

    def _as_served(self, tensor: torch.Tensor) -> torch.Tensor:
        """Vectors stay as they are: a server keeps some in float32, such as a router's bias or a state's decay."""
        return tensor.to(self._dtype, copy=True) if tensor.ndim > 1 and tensor.is_floating_point() else tensor.clone()


class _Session:
    """One rank's requests, between two publications of the weights."""

    def __init__(self, client: Client, weights: ServerWeights) -> None:
        self._client = client
        self._weights = weights
        self._slots = asyncio.Semaphore(_CONNECTIONS)
        self._asking = asyncio.Lock()
        self._asked_at = 0.0
        self._version = ""  # what the server said then

    async def complete(self, body: dict[str, Any]) -> Any:
        async with self._slots:
            return await self._client.retrying(self._try, body)

    async def _try(self, body: dict[str, Any]) -> Any:
        before = await self._wait_for_weights()
        try:
            (choice,) = (await self._client.call("POST", "/v1/completions", body))["choices"]
        except ServerFailed:
            self._version = ""  # so that the next try asks first
            self._asked_at = 0.0
            raise
        if choice["finish_reason"] not in ("stop", "length"):
            raise ServerFailed(f"it ended a request with the reason {choice['finish_reason']!r}")
        if await self._ask() != before:
            raise ServerFailed("its weights changed under a request")
        return choice

    async def _wait_for_weights(self) -> str:
        server = self._client.server
        deadline = time.monotonic() + server.timeout
        version = self._version if self._weights.is_latest(self._version) else await self._ask()
        while not self._weights.is_latest(version):
            if self._weights.is_another_runs(version):
                raise RunError(f"Another run has loaded its weights into {server.url}. Give each run its own server.")
            if time.monotonic() > deadline:
                raise RunError(
                    f"The vLLM server at {server.url} has restarted, and did not have the weights again within "
                    "sampler.timeout. The same command resumes from the last checkpoint."
                )
            await asyncio.sleep(_ASK_EVERY)
            version = await self._ask()
        return version

    async def _ask(self) -> str:
        """The server's weight version, from a question put after this call began. Callers share questions."""
        called_at = time.monotonic()
        async with self._asking:
            if self._asked_at <= called_at:
                asked_at = time.monotonic()
                self._version = await self._client.retrying(ask_version, self._client)
                self._asked_at = asked_at
            return self._version


async def _check_server(config: SamplerConfig, context: int) -> None:
    async with connect(config) as client:
        limit = (await client.retrying(client.call, "GET", "/v1/models"))["data"][0].get("max_model_len") or context
        if limit < context:
            raise InputError(
                f"sampler.url: the server takes {limit} tokens, but rollout.max_context_tokens is {context}. "
                "Lower that, or start the server with a larger --max-model-len."
            )
        await client.retrying(ask_version, client)
