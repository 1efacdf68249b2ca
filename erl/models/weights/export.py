"""A loaded model as a checkpoint again: with all that its starting folder stored, under that folder's names."""

from __future__ import annotations

import copy
import itertools
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from erl.config.schema import ModelConfig
from erl.models.internals import as_stored, save_own_code
from erl.models.loading import load_architecture
from erl.models.locate import base_model, model_file
from erl.models.weights.shards import LowRank, Tensors, read_tensor, tensor_files
from erl.system.text import read_text

_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)

_LAYER = re.compile(r".*?\.\d+\.|.*")


class ServedChat(Protocol):
    """What an exported model needs of the chat that it was trained through."""

    stop_ids: frozenset[int]

    def save(self, folder: Path, *, float32: bool) -> None: ...


class Exporter:
    """Made from a model just as `load_model` gave it for `path`."""

    def __init__(self, model: Any, path: str, config: ModelConfig) -> None:
        base = base_model(path)
        self._model = model
        self._stored = tensor_files(weight_files(base))
        self._architecture = copy.deepcopy(model.config)
        self._architecture.architectures = [type(model).__name__]
        self._unloaded: list[str] = []  # such as Qwen3.5's vision tower, or a head for speculative decoding
        # Under any other names than the folder's own, one of these could be an untrained twin of a trained tensor.
        if _stored_names(model, distinct_state(model)) <= set(self._stored):
            loaded = _stored_names(model, model.state_dict().items())
            self._unloaded = [name for name in self._stored if name not in loaded]
            self._architecture = _with_towers(self._architecture, load_architecture(base, config))
        self._processor_files = _processor_files(base) if self._architecture.sub_configs else []

    def tensors(self, state: Tensors) -> Iterator[tuple[str, Tensor]]:
        """The checkpoint's tensors, from the model's whole `state` under its names in memory."""
        unloaded = ((name, read_tensor(self._stored[name], name)) for name in self._unloaded)
        return itertools.chain(in_checkpoint_format(self._model, state), unloaded)

    def adapter(self, adapter: dict[str, LowRank]) -> dict[str, LowRank] | None:
        """Under the checkpoint's names. None if that stores one of the adapted matrices in another shape."""
        renamed = {}
        for name, change in adapter.items():
            matrix = torch.empty(len(change.up), change.down.shape[1], device="meta")
            stored = as_stored(self._model, {name: matrix})
            if [each.shape for each in stored.values()] != [matrix.shape]:
                return None
            renamed[next(iter(stored))] = change
        return renamed

    def describe(self, folder: Path, chat: ServedChat, dtype: torch.dtype) -> None:
        """Write every file but the weights. `dtype` is that of training's arithmetic."""
        if self._model.is_remote_code():
            save_own_code(self._model, folder, self._architecture)
        self._architecture.save_pretrained(folder)
        generation = copy.deepcopy(self._model.generation_config)
        generation.eos_token_id = _with_stops(generation.eos_token_id, chat.stop_ids)
        # Not through save_pretrained, which refuses the sampling settings that some models are published with.
        generation.to_json_file(folder / "generation_config.json")
        for file in self._processor_files:
            shutil.copyfile(file, folder / file.name)
        chat.save(folder, float32=dtype == torch.float32)


def distinct_state(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters and the buffers that a checkpoint stores, layer by layer. A tied weight comes once."""
    seen = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor


def _stored_names(model: Any, state: Tensors) -> set[str]:
    return set(as_stored(model, {name: torch.empty_like(tensor, device="meta") for name, tensor in state}))


def _with_towers(loaded: Any, published: Any) -> Any:
    """The published config, where only its language model was loaded."""
    if type(published) is type(loaded):
        return loaded
    published.dtype = loaded.dtype
    published.get_text_config().dtype = loaded.dtype
    return published


def _with_stops(published: int | list[int] | None, trained: Iterable[int]) -> int | list[int]:
    own = [published] if isinstance(published, int) else published or []
    ids = list(dict.fromkeys([*own, *sorted(trained)]))
    return ids[0] if len(ids) == 1 else ids


def weight_files(base: str) -> list[Path]:
    """Those that transformers reads. Mistral's folders have the same weights a second time, under other names."""
    if single := model_file(base, "model.safetensors"):
        return [single]
    index = model_file(base, "model.safetensors.index.json")
    if index is None:
        return []
    return [index.with_name(name) for name in sorted(set(json.loads(read_text(index))["weight_map"].values()))]


def _processor_files(base: str) -> list[Path]:
    return [file for name in _PROCESSOR_FILES if (file := model_file(base, name))]


def in_checkpoint_format(model: Any, weights: Tensors) -> Iterator[tuple[str, Tensor]]:
    """As published, and as vLLM reads them: the renaming and fusing of loading is undone, a layer at a time."""
    for _, layer in itertools.groupby(weights, key=lambda pair: _LAYER.findall(pair[0])[0]):
        yield from as_stored(model, dict(layer)).items()
