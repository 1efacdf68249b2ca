"""Linear layers for decoding on a CPU, where a few rows meet a large matrix and reading it is the cost."""

from __future__ import annotations

import torch
from torch import Tensor, nn

_FEW_ROWS = 64  # beyond this the ordinary product is as fast
_LARGE = 1 << 16  # elements; a smaller weight stays in the processor's cache anyway


class PackedLinear:
    """Stands in for a layer's forward pass, with a copy of its weight in oneDNN's layout."""

    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer
        self._packed: Tensor | None = None

    def __call__(self, rows: Tensor) -> Tensor:
        weight, bias = self._layer.weight, self._layer.bias
        if rows.numel() > _FEW_ROWS * rows.shape[-1]:
            return nn.functional.linear(rows, weight, bias)
        if self._packed is None:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        return torch.ops.mkldnn._linear_pointwise(rows, self._packed, bias, "none", [], "")

    def forget(self) -> None:
        """Call whenever the weight changes."""
        self._packed = None


def pack_linears(model: nn.Module) -> list[PackedLinear]:
    """For a frozen model whose arithmetic is float32."""
    packed = []
    if torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        for layer in model.modules():
            if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.numel() >= _LARGE:
                packed.append(PackedLinear(layer))
                layer.forward = packed[-1]  # type: ignore[assignment]
    return packed
