"""How weights reach a vLLM server, through a folder that both sides see: whole, as patches or an adapter."""

from __future__ import annotations

import json
import logging
import re
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from erl.config.schema import SamplerConfig
from erl.errors import InputError, RunError
from erl.models.loading import some_of
from erl.models.weights.shards import LowRank, Tensors, write_tensors
from erl.sampling.protocol import Trained
from erl.sampling.vllm import patches
from erl.sampling.vllm.client import MARK, Abilities, connect
from erl.sampling.vllm.internals import for_reloading
from erl.sampling.vllm.limits import max_lora_rank
from erl.system.http import Client, ServerFailed
from erl.system.loops import run_to_end
from erl.system.processes.ranks import Ranks

log = logging.getLogger(__name__)

_TRIAL = {"prompt": list(range(1, 9)), "max_tokens": 2, "temperature": 0.0, "ignore_eos": True, "logprobs": 0}
_LEAST_EFFECT = 1e-4  # of a trial adapter on a log-probability


class Outbox:
    """The shared folder. Only rank 0 touches it, since others may not see it."""

    def __init__(self, folder: Path, ranks: Ranks, dtype: torch.dtype, model_type: str) -> None:
        self.ranks = ranks
        self._folder = folder
        self._dtype = dtype
        self._model_type = model_type
        self._writes = 0
        self._bytes = 0

    def as_served(self, weights: Tensors) -> Iterator[tuple[str, Tensor]]:
        """Copies. Vectors keep their type: a server has some in float32, such as a router's bias or a state's decay."""
        for name, tensor in for_reloading(self._model_type, weights):
            dtype = self._dtype if tensor.ndim > 1 and tensor.is_floating_point() else tensor.dtype
            yield name, tensor.detach().to(dtype).to("cpu", copy=True).contiguous()

    def on_first(self, write: Callable[[Tensors], None], weights: Tensors) -> None:
        """Of a stream that takes every rank to make. All fail together."""
        stream = iter(weights)

        def take_part() -> None:
            try:
                if self.ranks.rank == 0:
                    write(self.as_served(stream))
            except OSError:
                deque(stream, maxlen=0)
                raise
            deque(stream, maxlen=0)

        self.ranks.on_each(take_part)

    def write(self, stem: str, tensors: Tensors) -> Path:
        """In place of the last of that stem. The folder's name is new, so that no cache can answer for it."""
        for earlier in self._folder.glob(f"{stem}-*"):
            shutil.rmtree(earlier, ignore_errors=True)
        self._writes += 1
        folder = self._folder / f"{stem}-{self._writes}"
        folder.mkdir(parents=True)
        write_tensors(folder, stem, tensors)
        self._bytes += sum(path.stat().st_size for path in folder.iterdir())
        return folder

    def take_count(self) -> int:
        """The bytes written since the last call. Every rank calls it."""
        count = self.ranks.gather(self._bytes)[0]
        self._bytes = 0
        return count

    def remove(self) -> None:
        if self.ranks.rank == 0:
            shutil.rmtree(self._folder, ignore_errors=True)


class Transfer(Protocol):
    def write(self, learner: Trained) -> None:
        """Every rank calls it."""

    async def load(self, client: Client, version: str, has_previous: bool) -> None:
        """On rank 0, and again after a restart. `has_previous`: the server still has what was written before."""


class Whole:
    """Any server takes these."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._folder: Path

    def write(self, learner: Trained) -> None:
        self.write_weights(learner.weights(checkpoint_format=True))

    def write_weights(self, weights: Tensors) -> None:
        self._outbox.on_first(self._write, weights)

    async def load(self, client: Client, version: str, has_previous: bool) -> None:
        await _have_read(client, "reload_weights", "weights_path", self._folder)

    def _write(self, weights: Tensors) -> None:
        self._folder = self._outbox.write("model", weights)


class Patches:
    """The bits that changed, for a server with our extension. Rank 0 keeps what it last sent in host memory."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._sent: dict[str, Tensor] = {}
        self._folder: Path
        self._is_whole = False  # what the folder holds

    def write(self, learner: Trained) -> None:
        self._outbox.on_first(self._write, learner.weights(checkpoint_format=True))

    async def load(self, client: Client, version: str, has_previous: bool) -> None:
        if self._is_whole or not (has_previous and await self._patch(client)):
            if not self._is_whole:
                self._write_whole()
            await _have_read(client, "erl_read_weights", "folder", self._folder)
        await client.call("POST", "/collective_rpc", {"method": "erl_load_weights"})

    async def _patch(self, client: Client) -> bool:
        answer = await _have_read(client, "erl_patch_weights", "folder", self._folder)
        wrong = {name for names in answer["results"] for name in names}
        if wrong:
            log.warning(f"On the vLLM server {some_of(wrong)} failed a checksum, so it gets whole weights once more.")
        return not wrong

    def _write(self, weights: Tensors) -> None:
        if self._sent:
            self._folder = self._outbox.write("model", self._patches(weights))
            self._is_whole = False
        else:
            self._sent = dict(weights)
            self._write_whole()

    def _write_whole(self) -> None:
        self._folder = self._outbox.write("model", self._sent.items())
        self._is_whole = True

    def _patches(self, weights: Tensors) -> Iterator[tuple[str, Tensor]]:
        made: deque[tuple[str, Future[Tensor | None]]] = deque()

        def finished(leave: int) -> Iterator[tuple[str, Tensor]]:
            while len(made) > leave:
                name, future = made.popleft()
                if (patch := future.result()) is not None:
                    yield name, patch

        with ThreadPoolExecutor(patches.THREADS) as pool:
            for name, tensor in weights:
                made.append((name, pool.submit(patches.make_patch, self._sent[name], tensor)))
                self._sent[name] = tensor
                yield from finished(leave=patches.THREADS)  # only so many tensors are held twice
            yield from finished(leave=0)


class Adapter:
    """The base once, then the adapter, which vLLM runs beside it."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._base: Whole | None = None
        self._folder: Path | None = None

    def write(self, learner: Trained) -> None:
        if self._base is None:
            self._base = Whole(self._outbox)
            self._base.write_weights(learner.weights(checkpoint_format=True, merged=False))
        adapter = learner.adapter(checkpoint_format=True)
        assert adapter is not None
        self._folder = self._outbox.ranks.on_first(lambda: _write_adapter(self._outbox, adapter))

    async def load(self, client: Client, version: str, has_previous: bool) -> None:
        assert self._base is not None
        assert self._folder is not None
        if not has_previous:
            await self._base.load(client, version, has_previous)
        await _load_adapter(client, version, self._folder)


def choose_transfer(learner: Trained, outbox: Outbox, abilities: Abilities, config: SamplerConfig) -> Transfer:
    """The one that sends least. One line says how a server could be sent less. Every rank calls it."""
    adapter = learner.adapter(checkpoint_format=True)
    takes_patches = abilities.extension == patches.EXTENSION
    merged = "The vLLM server gets this adapter merged into the weights."
    if adapter is not None and _rank(adapter) <= abilities.adapter_rank:
        ignored = outbox.ranks.on_first(lambda: run_to_end(_ignored_layers(config, outbox, adapter)))
        if not ignored:
            return Adapter(outbox)
        log.warning(f"{merged} Beside them it would ignore the adapter of {some_of(ignored)}.")
    elif adapter is not None and (limit := max_lora_rank(_rank(adapter))):
        log.warning(
            f"{merged} To send only the adapter, start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and "
            f"--enable-lora --max-lora-rank {limit}."
        )
    elif not takes_patches:
        log.warning(
            "The vLLM server gets whole weights at every step. To send only what changed, start it with "
            f"--worker-extension-cls {patches.EXTENSION}."
        )
    return Patches(outbox) if takes_patches else Whole(outbox)


async def _ignored_layers(config: SamplerConfig, outbox: Outbox, adapter: dict[str, LowRank]) -> list[str]:
    """vLLM ignores in silence a layer that it knows by another name. So a trial on each kind must change a reply."""
    generator = torch.Generator().manual_seed(0)
    trials: dict[str, dict[str, LowRank]] = {}
    for name, change in adapter.items():
        trial = LowRank(*(torch.randn(factor.shape, generator=generator) / factor.shape[1] ** 0.5 for factor in change))
        trials.setdefault(re.sub(r"\.\d+\.", ".*.", name), {})[name] = trial
    name, (down, up) = next(iter(adapter.items()))

    async def logprobs(trial: dict[str, LowRank]) -> Tensor:
        folder = _write_adapter(outbox, trial)
        await _load_adapter(client, f"{MARK}{folder.name}", folder)
        answer = await client.call("POST", "/v1/completions", _TRIAL | {"model": f"{MARK}{folder.name}"})
        return torch.tensor(answer["choices"][0]["logprobs"]["token_logprobs"])

    async with connect(config) as client:
        try:
            plain = await client.retrying(logprobs, {name: LowRank(down, torch.zeros_like(up))})
            found = {kind: await client.retrying(logprobs, trial) for kind, trial in trials.items()}
        except RunError as error:
            raise InputError(
                f"sampler.url: the server does not load this model's adapter ({error.__cause__}). "
                "Start it again without --enable-lora, and it gets merged weights."
            ) from error
    return [kind for kind, each in found.items() if (each - plain).abs().max() < _LEAST_EFFECT]


def _rank(adapter: dict[str, LowRank]) -> int:
    return max(len(change.down) for change in adapter.values())


def _write_adapter(outbox: Outbox, adapter: dict[str, LowRank]) -> Path:
    """In peft's format. The scale is in the factors."""
    layers = {name.removesuffix(".weight"): change for name, change in adapter.items()}
    tensors = (
        (f"base_model.model.{layer}.lora_{letter}.weight", factor)
        for layer, change in layers.items()
        for letter, factor in (("A", change.down), ("B", change.up))
    )
    folder = outbox.write("adapter_model", outbox.as_served(tensors))
    targets = sorted({layer.rpartition(".")[2] for layer in layers})
    settings = {"r": _rank(adapter), "lora_alpha": _rank(adapter), "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


async def _load_adapter(client: Client, name: str, folder: Path) -> None:
    """In place of our earlier ones. Not by `load_inplace`, with which vLLM reads the files again for every batch."""
    for model in (await client.call("GET", "/v1/models"))["data"]:
        if model["parent"] and model["id"].startswith(MARK):
            await client.call("POST", "/v1/unload_lora_adapter", {"lora_name": model["id"]}, parsed=False)
    await client.call("POST", "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)}, parsed=False)


async def _have_read(client: Client, method: str, argument: str, folder: Path) -> Any:
    try:
        return await client.call("POST", "/collective_rpc", {"method": method, "kwargs": {argument: str(folder)}})
    except ServerFailed as error:
        raise ServerFailed(f"{error}. Can it read {folder.parent}?") from error
