"""A vLLM server as the sampler. A reply counts only once the server has said that it still has the run's weights."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import shutil
import threading
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from erl.config.schema import SamplerConfig
from erl.errors import InputError, RunError
from erl.models.weights.shards import Tensors, write_together
from erl.sampling.protocol import Request, Trained
from erl.sampling.vllm.internals import for_reloading
from erl.system.files import PARTIAL
from erl.system.http import Client, Server, ServerFailed
from erl.system.loops import run_to_end
from erl.system.processes.ranks import Ranks
from erl.types import Completion, Stop

log = logging.getLogger(__name__)


_CONNECTIONS = 256
_ASK_EVERY = 0.5  # seconds, while the server gets its weights back


_WATCH_EVERY = 2.0  # seconds
_CLOSE_SECONDS = 3.0
_MARK = "erl-"

T = TypeVar("T")

_KEY_VARIABLE = "VLLM_API_KEY"

_NOT_RELOADED = {"gpt_oss": "gpt-oss's attention sinks", "phi": "Phi's output bias"}
_WAY_OUT = "An engine in this process samples it right: set sampler.url=null"


class ServerSampler:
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
        if request.constraint is not None:
            body["structured_outputs"] = {"grammar": request.constraint.grammar}
        choice = await self._session.complete(body)
        stop = Stop.EOS if choice["finish_reason"] == "stop" else Stop.LENGTH
        return Completion(tuple(choice["token_ids"]), tuple(choice["logprobs"]["token_logprobs"]), stop, self._version)

    def sleep(self) -> None:
        """The server has devices of its own."""

    def follow(self, learner: Trained, version: int) -> None:
        self.load_weights(learner.weights(checkpoint_format=True), version)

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


async def ask_version(client: Client) -> str:
    return (await client.call("GET", "/weight_info"))["weight_version"]


class ServerWeights:
    """Puts a run's weights on the server through a folder that both sides see, and keeps them there.

    The server's weight version is `erl-RUN-PUBLICATION-RELOAD`, and a restart sets it back to `default`.
    Every reload changes it, so a reply is of one set of weights if the version is the same before and after.
    Only rank 0 reloads. It watches from a thread, since it may have no request of its own to notice a restart by.
    """

    def __init__(self, config: SamplerConfig, folder: Path, ranks: Ranks) -> None:
        self._config = config
        self._ranks = ranks
        self._run = ranks.on_first(lambda: uuid.uuid4().hex[:8])
        self._folder = folder / f"weights-{self._run}{PARTIAL}"
        self._publications = 0
        self._reloads = 0
        self._whole = False  # whether the folder holds the latest publication
        self._changing = threading.Lock()
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=lambda: run_to_end(self._watch()), name="erl-server", daemon=True)
        if ranks.rank == 0:
            self._watcher.start()

    def is_latest(self, version: str) -> bool:
        return version.startswith(self._latest)

    def is_another_runs(self, version: str) -> bool:
        return version.startswith(_MARK) and not version.startswith(f"{_MARK}{self._run}-")

    def publish(self, tensors: Tensors) -> None:
        """Every rank calls it, once it has no request running."""

        def empty_folder() -> None:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder.mkdir(parents=True)

        async def announce() -> None:
            async with connect(self._config) as client:
                await client.retrying(self._reload, client)

        with self._changing:
            self._whole = False
            self._publications += 1
            self._ranks.on_first(empty_folder)
            write_together(self._ranks, self._folder, "model", tensors, writers=1)  # others may not see the folder
            self._ranks.on_first(lambda: run_to_end(announce()))
            self._whole = True

    def close(self) -> None:
        self._closed.set()
        if self._ranks.rank == 0:
            self._watcher.join(_CLOSE_SECONDS)
            shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def _latest(self) -> str:
        return f"{_MARK}{self._run}-{self._publications}-"

    async def _reload(self, client: Client) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(self._folder)}}
        try:
            await client.call("POST", "/collective_rpc", call)
        except ServerFailed as error:
            raise ServerFailed(f"{error}. Can it read {self._folder}?") from error
        if not (await client.call("POST", "/reset_prefix_cache?reset_running_requests=true"))["success"]:
            raise ServerFailed("it did not reset its prefix cache")
        self._reloads += 1
        await client.call("POST", "/update_weight_version", {"new_version": f"{self._latest}{self._reloads}"})

    async def _watch(self) -> None:
        """It has its event loop to itself, and so may block. A server that is down is for the requests to report."""
        async with connect(self._config) as client:
            while not self._closed.wait(_WATCH_EVERY):
                with contextlib.suppress(ServerFailed, InputError):
                    if self._whole and self._is_lost(await ask_version(client)):
                        await self._restore(client)

    def _is_lost(self, version: str) -> bool:
        return not self.is_latest(version) and not self.is_another_runs(version)

    async def _restore(self, client: Client) -> None:
        with self._changing:
            if not (self._whole and self._is_lost(await ask_version(client))):  # it was a publication under way
                return
            log.warning(f"The vLLM server at {self._config.url} has restarted, so it gets the weights again.")
            try:
                await self._reload(client)
            except (ServerFailed, InputError) as error:
                log.warning(f"That failed, and is tried again: {error}")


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


async def check_reloads(config: SamplerConfig, model_type: str, has_experts: bool, origins: Sequence[str]) -> None:
    """Refuses a model that a server would sample wrongly, as it reloads weights without the repairs in `internals`.

    `origins` name the model with which all but the linear layers stay equal. There are none in full training.
    """
    lost = _NOT_RELOADED.get(model_type)
    if lost and not origins:
        raise InputError(
            f"sampler.url: a vLLM server does not reload {lost}, which this run trains. {_WAY_OUT}. "
            "Or train an adapter, with model.lora_rank."
        )
    async with connect(config) as client:
        if has_experts:
            facts = await client.retrying(client.call, "GET", "/server_info")
            if "device_config=cpu" in facts["vllm_config"]:
                raise InputError(f"sampler.url: on a CPU, a vLLM server corrupts this model's experts. {_WAY_OUT}.")
        if lost:
            served = (await client.retrying(client.call, "GET", "/v1/models"))["data"][0]["root"]
            if os.path.realpath(served) not in map(os.path.realpath, origins):
                raise InputError(
                    f"sampler.url: a vLLM server does not reload {lost}, and this one began with {served}. "
                    f"{_WAY_OUT}. Or start the server with {origins[0]}."
                )
