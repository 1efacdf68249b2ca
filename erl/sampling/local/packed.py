"""Matrix products for decoding on a CPU, where a few rows meet a large matrix and reading it is the cost."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from erl.system.hardware import cpu_has_bfloat16, cpu_is_intel_with_avx512

Product = Callable[[Tensor], Tensor]  # [rows, inputs] to [rows, outputs], which may lie in memory column by column

_FEW_ROWS = {torch.float32: 64, torch.bfloat16: 128}  # beyond this the ordinary product is as fast
_LARGE = 1 << 16  # elements; a smaller weight stays in the processor's cache anyway

# Outputs in a strip, the fastest first. MKL multiplies by a matrix this narrow where it lies, and copies a wider one.
_STRIP_WIDTHS = (48, 32, 16) if cpu_is_intel_with_avx512() else (16,)


def product_with(weight: Tensor, bias: Tensor | None) -> Product:
    """A linear layer for rows of the weight's own type. Make it anew whenever the weight changes."""
    ordinary = functools.partial(nn.functional.linear, weight=weight, bias=bias)
    for_few_rows = _for_few_rows(weight)
    if for_few_rows is None:
        return ordinary
    few = _FEW_ROWS[weight.dtype]

    def product(rows: Tensor) -> Tensor:
        if len(rows) > few:
            return ordinary(rows)
        output = for_few_rows(rows)
        return output if bias is None else output.add_(bias)

    return product


def _for_few_rows(weight: Tensor) -> Product | None:
    if not weight.is_cpu or weight.numel() < _LARGE:
        return None
    if weight.dtype == torch.bfloat16:
        return functools.partial(_weight_first, weight) if cpu_has_bfloat16() else None
    widths = [width for width in _STRIP_WIDTHS if len(weight) % width == 0]
    return _Strips(weight, widths[0]) if widths and torch.backends.mkl.is_available() else None


def _weight_first(weight: Tensor, rows: Tensor) -> Tensor:
    """oneDNN reads its left factor where it lies, and makes a rearranged copy of the right one in every call."""
    return torch.mm(weight, rows.T).T


class _Strips:
    """Multiplies by a copy of the weight that is cut into narrow strips."""

    def __init__(self, weight: Tensor, width: int) -> None:
        self._weight = weight
        self._width = width

    @functools.cached_property
    def _strips(self) -> Tensor:
        return self._weight.unflatten(0, (-1, self._width)).mT.contiguous()

    def __call__(self, rows: Tensor) -> Tensor:
        parts = torch.bmm(rows.expand(len(self._strips), -1, -1), self._strips)
        return parts.transpose(0, 1).flatten(1)


class PackedLinear:
    """Stands in for a layer's forward pass."""

    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer
        self._product: Product | None = None

    def __call__(self, rows: Tensor) -> Tensor:
        weight = self._layer.weight
        if self._product is None:
            self._product = product_with(weight, self._layer.bias)
        output = self._product(rows.reshape(-1, rows.shape[-1]).to(weight.dtype))
        return output.contiguous().view(*rows.shape[:-1], len(weight))

    def forget(self) -> None:
        """Call whenever the weight changes."""
        self._product = None


def pack_linears(model: Any) -> list[PackedLinear]:
    """For a frozen model on its device."""
    packed = []
    for layer in model.modules():
        if type(layer) is nn.Linear and _for_few_rows(layer.weight) is not None:
            packed.append(PackedLinear(layer))
            layer.forward = packed[-1]  # type: ignore
    return packed
