"""A vLLM server as the sampler. A reply counts only once the server has said that it still has the run's weights."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import threading
import time
import uuid
import weakref
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import torch

from erl.config.schema import SamplerConfig
from erl.errors import InputError, RunError
from erl.models.weights.shards import Tensors
from erl.sampling.protocol import Request, Trained
from erl.sampling.vllm.client import MARK, Needs, ask_version, check_server, connect
from erl.sampling.vllm.transfers import Adapter, Outbox, Transfer, Whole, choose_transfer
from erl.system.files import PARTIAL
from erl.system.http import Client, ServerFailed
from erl.system.loops import run_to_end
from erl.system.processes.ranks import Ranks
from erl.types import Completion, Stop

log = logging.getLogger(__name__)

_CONNECTIONS = 256
_ASK_EVERY = 0.5  # seconds, while the server gets its weights back
_WATCH_EVERY = 2.0  # seconds
_CLOSE_SECONDS = 3.0


class ServerSampler:
    def __init__(self, config: SamplerConfig, folder: Path, ranks: Ranks, dtype: torch.dtype, needs: Needs) -> None:
        self._abilities = ranks.on_each(lambda: run_to_end(check_server(config, needs)))[0]
        self._config = config
        run = ranks.on_first(lambda: uuid.uuid4().hex[:8])
        self._outbox = Outbox(folder / f"weights-{run}{PARTIAL}", ranks, dtype, needs.model_type)
        self._weights = ServerWeights(config, run, ranks)
        self._transfer: Transfer = Whole(self._outbox)
        self._learner: weakref.ref[Trained] | None = None  # whose weights the server has
        self._revision = 0  # of that learner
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

    def follow(self, learner: Trained, version: int) -> int:
        is_new = self._learner is None or self._learner() is not learner
        if is_new:
            self._transfer = choose_transfer(learner, self._outbox, self._abilities, self._config)
        if is_new or learner.revision != self._revision:
            with self._weights.publishing(self._transfer):
                self._transfer.write(learner)
        self._learner = weakref.ref(learner)
        self._revision = learner.revision
        self._version = version
        return self._outbox.take_count()

    def load_weights(self, weights: Tensors, version: int) -> None:
        self._learner = None
        whole = Whole(self._outbox)
        with self._weights.publishing(whole):
            whole.write_weights(weights)
        self._version = version

    def close(self) -> None:
        self._weights.close()
        self._outbox.remove()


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
        if self._weights.has_adapter:
            body = body | {"model": before}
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


class ServerWeights:
    """Puts a run's weights on the server, and keeps them there.

    The server's weight version is `erl-RUN-PUBLICATION-RELOAD`, and a restart sets it back to `default`.
    Every reload changes it, so a reply is of one set of weights if the version is the same before and after.
    Only rank 0 reloads. It watches from a thread, since it may have no request of its own to notice a restart by.
    """

    def __init__(self, config: SamplerConfig, run: str, ranks: Ranks) -> None:
        self._config = config
        self._ranks = ranks
        self._run = run
        self._transfer: Transfer | None = None
        self._announced: str | None = None  # the version under which the server last had all that this transfer sent
        self._publications = 0
        self._reloads = 0
        self._whole = False  # whether the folder holds the latest publication
        self._changing = threading.Lock()
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=lambda: run_to_end(self._watch()), name="erl-server", daemon=True)
        if ranks.rank == 0:
            self._watcher.start()

    @property
    def has_adapter(self) -> bool:
        """Requests must then name it. Its name is the version."""
        return isinstance(self._transfer, Adapter)

    def is_latest(self, version: str) -> bool:
        return version.startswith(self._latest)

    def is_another_runs(self, version: str) -> bool:
        return version.startswith(MARK) and not version.startswith(f"{MARK}{self._run}-")

    @contextlib.contextmanager
    def publishing(self, transfer: Transfer) -> Iterator[None]:
        """Within this, `transfer` writes its files. Every rank enters it, once it has no request running."""

        async def announce() -> None:
            async with connect(self._config) as client:
                await client.retrying(self._reload, client)

        with self._changing:
            self._whole = False
            self._publications += 1
            if transfer is not self._transfer:
                self._transfer = transfer
                self._announced = None
            yield
            self._ranks.on_first(lambda: run_to_end(announce()))
            self._whole = True

    def close(self) -> None:
        self._closed.set()
        if self._ranks.rank == 0:
            self._watcher.join(_CLOSE_SECONDS)

    @property
    def _latest(self) -> str:
        return f"{MARK}{self._run}-{self._publications}-"

    async def _reload(self, client: Client) -> None:
        assert self._transfer is not None
        has_previous = await ask_version(client) == self._announced
        self._announced = None  # after a failure from here on, nobody knows what it has
        self._reloads += 1
        version = f"{self._latest}{self._reloads}"
        await self._transfer.load(client, version, has_previous)
        if not (await client.call("POST", "/reset_prefix_cache?reset_running_requests=true"))["success"]:
            raise ServerFailed("it did not reset its prefix cache")
        await client.call("POST", "/update_weight_version", {"new_version": version})
        self._announced = version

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
            except (OSError, InputError) as error:
                log.warning(f"That failed, and is tried again: {error}")
