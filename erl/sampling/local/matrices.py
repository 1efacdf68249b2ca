"""The ways in which the sampler holds a linear layer's matrix, [outputs, inputs], and multiplies rows by it."""

from __future__ import annotations

import math
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from erl.system.hardware import cpu_has_bfloat16
from erl.system.native import address, compiled
from erl.system.torch_internals import pack_matrix, packed_linear

_LARGE = 1 << 16  # elements; a smaller matrix stays in the processor's cache anyway
_PANEL = 32  # outputs


class Matrix:
    """As it is given."""

    def __init__(self, weight: Tensor) -> None:
        self._values = weight

    def dense(self) -> Tensor:
        return self._values

    def times(self, rows: Tensor, bias: Tensor | None = None, adapter: tuple[Self, Self] | None = None) -> Tensor:
        """`adapter` is its two factors, down and up."""
        output = self._linear(rows, bias)
        if adapter is None:
            return output
        down, up = adapter
        return output.add_(up.times(down.times(rows)))

    def _linear(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        return linear(rows, self._values, bias)


class OneDnnMatrix(Matrix):
    def __init__(self, weight: Tensor) -> None:
        super().__init__(pack_matrix(weight))

    def dense(self) -> Tensor:
        return self._values.to_dense()

    def _linear(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        return packed_linear(rows, self._values, bias)


class PanelMatrix(Matrix):
    """For `matrices.c`, which adds an adapter's change in the same call."""

    def __init__(self, weight: Tensor) -> None:
        self._kernel = compiled(__file__)
        self._outputs, self._inputs = weight.shape
        self._depth = math.ceil(self._inputs / 2)
        weight = _in_pairs(weight)
        super().__init__(weight.new_empty(math.ceil(self._outputs / _PANEL), self._depth, _PANEL, 2))
        self._kernel.pack(address(self._values), address(weight), self._outputs, self._depth, torch.get_num_threads())

    def dense(self) -> Tensor:
        return self._values.transpose(1, 2).reshape(-1, 2 * self._depth)[: self._outputs, : self._inputs].contiguous()

    def times(self, rows: Tensor, bias: Tensor | None = None, adapter: tuple[Self, Self] | None = None) -> Tensor:
        *shape, inputs = rows.shape
        if inputs != self._inputs:
            raise ValueError(f"Rows of {inputs} numbers do not fit a layer of {self._inputs} inputs.")
        more: tuple[Any, Any, int] = (None, None, 0)
        if adapter is not None:
            down, up = adapter
            narrow = _in_pairs(down.times(rows))
            more = (address(narrow), address(up._values), up._depth)
        rows = _in_pairs(rows)
        bias = None if bias is None else bias.float()
        output = rows.new_empty(*shape, self._outputs)
        self._kernel.linear(
            *(address(output), math.prod(shape), self._outputs),
            *(address(rows), address(self._values), self._depth),
            *more,
            address(bias, torch.float32),
            torch.get_num_threads(),
        )
        return output


def _in_pairs(rows: Tensor) -> Tensor:
    return (pad(rows, (0, 1)) if rows.shape[-1] % 2 else rows).contiguous()


def quickest(elements: int, dtype: torch.dtype, device: torch.device) -> type[Matrix]:
    """For few rows. A CPU reads a matrix fastest if it is stored in the order that it is read in."""
    if device.type != "cpu" or elements < _LARGE:
        return Matrix
    if dtype == torch.bfloat16 and compiled(__file__):
        return PanelMatrix
    is_native = dtype == torch.float32 or cpu_has_bfloat16()
    return OneDnnMatrix if is_native and torch.backends.mkldnn.is_available() else Matrix
