"""Linear layers for decoding on a CPU, where a few rows meet a large matrix and reading it is the cost."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

_FEW_ROWS = 64  # beyond this the ordinary product is as fast
_LARGE = 1 << 16  # elements; a smaller weight stays in the processor's cache anyway
_STRIP = 16  # outputs. MKL multiplies by a matrix this narrow where it lies, and copies a wider one first


class PackedLinear:
    """Stands in for a layer's forward pass, with a copy of its weight cut into narrow strips."""

    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer
        self._strips: Tensor | None = None

    def __call__(self, rows: Tensor) -> Tensor:
        weight, bias = self._layer.weight, self._layer.bias
        width = rows.shape[-1]
        if rows.numel() > _FEW_ROWS * width:
            return nn.functional.linear(rows, weight, bias)
        if self._strips is None:
            self._strips = weight.reshape(-1, _STRIP, width).mT.contiguous()
        parts = torch.bmm(rows.reshape(1, -1, width).expand(len(self._strips), -1, -1), self._strips)
        output = parts.transpose(0, 1).reshape(*rows.shape[:-1], -1)
        return output if bias is None else output.add_(bias)

    def forget(self) -> None:
        """Call whenever the weight changes."""
        self._strips = None


def pack_linears(model: Any) -> list[PackedLinear]:
    """For a frozen model whose arithmetic is float32."""
    packed = []
    for layer in model.modules() if torch.backends.mkl.is_available() else ():
        on_cpu = type(layer) is nn.Linear and layer.weight.is_cpu
        if on_cpu and layer.weight.numel() >= _LARGE and layer.out_features % _STRIP == 0:
            packed.append(PackedLinear(layer))
            layer.forward = packed[-1]
    return packed
