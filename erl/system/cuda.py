"""How a process uses its GPU: the allocator, copies, kernels that repeat, and the peak of its memory."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from erl.system.torch_internals import set_allocator_settings

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")

_expandable = False


@contextlib.contextmanager
def tuned_for_gpu(deterministic: bool) -> Iterator[None]:
    with expandable_segments(True), deterministic_kernels() if deterministic else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def expandable_segments(enabled: bool) -> Iterator[None]:
    """Every pass has other sizes, which fragment segments of a fixed size. A user's own allocator settings stand."""
    before = _expandable
    _set_expandable(enabled)
    try:
        yield
    finally:
        _set_expandable(before)


def _set_expandable(enabled: bool) -> None:
    global _expandable
    if enabled != _expandable and not any(map(os.environ.get, _ALLOCATOR_VARIABLES)):
        set_allocator_settings(f"expandable_segments:{enabled}")
        _expandable = enabled


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """A plain copy to a GPU would have the host wait for all the work that is queued there."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def to_host(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """In float64, and with one wait for them all."""
    if not tensors:
        return []
    joined = torch.cat([tensor.double().flatten() for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).numpy() for part, tensor in zip(parts, tensors, strict=True)]


@contextlib.contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Strictly: where it is only asked to warn, torch leaves the backward pass of attention free to vary."""
    options: Any = torch.utils.deterministic
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    with contextlib.ExitStack() as restore:
        restore.callback(torch.use_deterministic_algorithms, enabled, warn_only=warn_only)
        restore.callback(setattr, options, "fill_uninitialized_memory", options.fill_uninitialized_memory)
        torch.use_deterministic_algorithms(True)
        options.fill_uninitialized_memory = False  # nothing reads it, and an attention bias would fill 131 MB a call
        yield


@dataclass
class PeakMemory:
    """The most that tensors have held on this GPU. torch's own figure also counts those of a sleeping vLLM."""

    _earlier: int = 0  # the peak before the last change of what is unmapped
    _unmapped: int = 0

    def bytes(self) -> int:
        return max(self._earlier, torch.cuda.max_memory_allocated() - self._unmapped)

    def set_unmapped(self, addresses: Collection[int]) -> None:
        """From now on the allocator's segments at these addresses, and no others, have no memory behind them."""
        self._earlier = self.bytes()
        segments = torch.cuda.memory_snapshot()
        self._unmapped = sum(segment["allocated_size"] for segment in segments if segment["address"] in addresses)
        torch.cuda.reset_peak_memory_stats()


peak_memory = PeakMemory()  # one for the process, as torch's counter is
