"""Puts a run's weights on a vLLM server through a folder that both sides see, and keeps them there."""

from __future__ import annotations

import contextlib
import logging
import shutil
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

import torch

from erl.config.schema import SamplerConfig
from erl.errors import InputError
from erl.models.weights.shards import write_tensors
from erl.sampling.vllm.server_client import connect
from erl.system.files import PARTIAL
from erl.system.http import Client, ServerFailed
from erl.system.processes.ranks import Ranks
from erl.system.waiting import run_to_end

log = logging.getLogger(__name__)

_WATCH_EVERY = 2.0  # seconds
_CLOSE_SECONDS = 3.0
_MARK = "erl-"


async def ask_version(client: Client) -> str:
    return (await client.call("GET", "/weight_info"))["weight_version"]


class ServerWeights:
    """The server's weight version is `erl-RUN-PUBLICATION-RELOAD`, and a restart sets it back to `default`.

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

    def publish(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
        """Every rank calls it, once it has no request running."""

        def write() -> None:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder.mkdir(parents=True)
            write_tensors(self._folder, "model", tensors)

        async def announce() -> None:
            async with connect(self._config) as client:
                await client.retrying(self._reload, client)

        with self._changing:
            self._whole = False
            self._publications += 1
            self._ranks.write_on_first(write, tensors)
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
