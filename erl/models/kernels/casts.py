"""Weights in the type of the arithmetic, cast once for all the passes of an update, and not anew in each."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_COPY = "erl_cast"  # a weight's attribute


def arithmetic_of(tensor: Tensor) -> torch.dtype:
    """The type in which linear layers multiply at this moment, on its device."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32


def cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """For code that autograd does not see."""
    return getattr(weight, _COPY) if _has_copy(weight, dtype) else weight.to(dtype)


def linear(layer: nn.Linear, rows: Tensor) -> Tensor:
    """The layer's own forward pass. ZeRO-3 replaces torch's function by one that keeps no gathered weight."""
    weight = _Cast.apply(layer.weight) if _has_copy(layer.weight, arithmetic_of(rows)) else layer.weight
    return nn.functional.linear(rows, weight, layer.bias)


def _has_copy(weight: Tensor, dtype: torch.dtype) -> bool:
    """A layer that runs outside autocast, such as the critic's last, must get its own weight."""
    return hasattr(weight, _COPY) and getattr(weight, _COPY).dtype == dtype


def cast_for_good(layer: nn.Linear, dtype: torch.dtype) -> None:
    """For a layer on its device, whose weight is never trained."""
    setattr(layer.weight, _COPY, cast(layer.weight, dtype))


@contextlib.contextmanager
def cast_once(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """The copies go stale when the weights change, so no pass may follow an optimiser step within this."""
    layers = [module for module in model.modules() if type(module) is nn.Linear]
    layers = [layer for layer in layers if layer.weight.dtype != dtype and not _has_copy(layer.weight, dtype)]
    plain = [layer for layer in layers if "forward" not in vars(layer)]
    try:
        for layer in layers:
            setattr(layer.weight, _COPY, layer.weight.detach().to(dtype))
        for layer in plain:
            layer.forward = functools.partial(linear, layer)  # type: ignore[method-assign]
        yield
    finally:
        for layer in layers:
            vars(layer.weight).pop(_COPY, None)
        for layer in plain:
            vars(layer).pop("forward", None)


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return getattr(weight, _COPY).detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream.float()
