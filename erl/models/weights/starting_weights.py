"""A model to start from, either whole or as a skeleton whose matrices are read when they are asked for."""

from __future__ import annotations

import logging
import math
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from erl.config.schema import ModelConfig
from erl.models.internals import as_stored
from erl.models.loading import load_model, load_whole
from erl.models.locate import lineage
from erl.models.weights.export import distinct_state, weight_files
from erl.models.weights.rounding import rounded_without_bias
from erl.models.weights.shards import read_tensor, tensor_files

log = logging.getLogger(__name__)


class StartingWeights:
    """`model` is whole, or with `files` a skeleton, whose tensors they hold."""

    def __init__(self, model: Any, files: Mapping[str, Path] | None = None) -> None:
        self.model = model
        self._files = files or {}
        self._unread: dict[Tensor, tuple[str, torch.Size]] = {}
        self._fingerprint: str | None = None
        if files:
            self._fill_skeleton()

    def holds(self, parameter: Tensor) -> bool:
        """Whether a tensor of the model has its own values."""
        return parameter not in self._unread

    def values(self, parameter: Tensor) -> Tensor:
        """They may be in a narrower type, and mapped from a file, so that only what is used is read."""
        return parameter.detach() if self.holds(parameter) else self._read(*self._unread[parameter])

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """What `distinct_state` gives of a whole model."""
        return ((name, self.values(tensor).to(tensor.dtype)) for name, tensor in distinct_state(self.model))

    def fingerprint(self) -> str:
        """Tells one set of weights from another, from a sample of each. Ask before any adapter is added."""
        if self._fingerprint is not None:
            return self._fingerprint
        checksum = 0
        for parameter in self.model.parameters():
            sample = self.values(parameter).flatten()[:: parameter.numel() // 256 + 1]
            checksum = zlib.crc32(sample.to(parameter.dtype).numpy().tobytes(), checksum)
        return f"{checksum:08x}"

    def keep_adapter(self, dtype: torch.dtype) -> None:
        """Round a whole model so that an adapter that was merged into it survives. Its fingerprint stays."""
        self._fingerprint = self.fingerprint()
        for parameter in self.model.parameters():
            parameter.data = rounded_without_bias(parameter.data, dtype)

    def _fill_skeleton(self) -> None:
        """Its matrices become views of one random buffer. That is enough to try shortcuts and to add an adapter."""
        model = self.model
        _compute_buffers(model)
        state = list(distinct_state(model))
        noise = torch.empty(max(tensor.numel() for _, tensor in state))
        noise.normal_(
            std=model.get_input_embeddings().embedding_dim ** -0.5, generator=torch.Generator().manual_seed(0)
        )
        for name, tensor in state:
            if isinstance(tensor, nn.Parameter) and tensor.ndim > 1:
                _fill(tensor, noise[: tensor.numel()].view(tensor.shape).data)  # with a version counter of its own
                self._unread[tensor] = (name, tensor.shape)
            else:
                _fill(tensor, self._read(name, tensor.shape).to(tensor.dtype, copy=True))

    def _read(self, name: str, shape: torch.Size) -> Tensor:
        marker = torch.empty(shape, device="meta")
        (stored_name, stored), *others = as_stored(self.model, {name: marker}).items()
        if stored is marker and not others:
            return read_tensor(self._files[stored_name], stored_name)
        # It is joined or rearranged on loading, as experts are. Undoing that on its indexes shows what goes where.
        count = math.prod(shape)
        indexes = torch.arange(count, dtype=torch.int32 if count < 2**31 else torch.int64)
        whole = torch.empty(count)
        for stored_name, places in as_stored(self.model, {name: indexes.view(shape)}).items():
            whole[places] = read_tensor(self._files[stored_name], stored_name).float()
        return whole.view(shape)


def starting_weights(path: str, config: ModelConfig, dtype: torch.dtype, *, whole: bool) -> StartingWeights:
    """In float32, for a model that will compute in `dtype`."""
    base, *adapters = lineage(path)
    if not whole:
        files = tensor_files(weight_files(base))
        skeleton = load_whole(base, config, device_map="meta") if files and not adapters else None
        if skeleton is not None and _is_stored_apart(skeleton, files):
            return StartingWeights(skeleton, files)
        log.info(f"{path} is an adapter, or is not stored as transformers would store it, so it is loaded whole.")
    start = StartingWeights(load_model(path, config))
    if adapters:
        start.keep_adapter(dtype)
    return start


def _is_stored_apart(model: Any, files: Mapping[str, Path]) -> bool:
    """Whether each tensor comes from stored ones of its own, under the names that an export would give them."""
    try:
        parts = [as_stored(model, {name: tensor}) for name, tensor in distinct_state(model)]
    except (KeyError, RuntimeError):  # several are cut from one
        return False
    names = [name for part in parts for name in part]
    return len(set(names)) == len(names) and all(name in files for name in names)


def _compute_buffers(model: Any) -> None:
    """Those that no checkpoint stores, such as rotary frequencies. A model's constructor makes them."""
    with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
        made = dict(type(model)(model.config).named_buffers(remove_duplicate=False))
    for name, _ in list(model.named_buffers(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, made[name])


def _fill(tensor: Tensor, values: Tensor) -> None:
    """In place, so that tied weights stay tied. `.data` cannot leave the meta device."""
    if tensor.is_meta:
        torch.utils.swap_tensors(tensor, nn.Parameter(values, tensor.requires_grad))
    else:
        tensor.data = values
