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
_WORD = 4  # bytes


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
    """For `matrices.c`, which adds an adapter's change in the same call.

    Published weights are mostly bfloat16 numbers, and under LoRA they stay so. Those are held in half the bytes, also
    for arithmetic in float32, whose result is then the same bit for bit.
    """

    def __init__(self, weight: Tensor) -> None:
        self._dtype = weight.dtype
        self._kernel = compiled(__file__, weight.dtype)
        self._outputs, self._inputs = weight.shape
        if weight.dtype != torch.bfloat16 and _fits_bfloat16(weight):
            weight = weight.bfloat16()
        self._pace = self._dtype.itemsize // weight.itemsize
        self._in_a_word = _WORD // weight.itemsize
        weight = _filled(weight, self._in_a_word)
        self._depth = weight.shape[1] // self._in_a_word
        width = self._kernel.panel_width()
        super().__init__(weight.new_empty(math.ceil(self._outputs / width), self._depth, width, self._in_a_word))
        self._panels = address(self._values, weight.dtype)
        source = address(weight, weight.dtype)
        self._kernel.pack(self._panels, source, self._outputs, self._depth, torch.get_num_threads())

    def dense(self) -> Tensor:
        filled = self._values.transpose(1, 2).flatten(0, 1).flatten(1)
        return filled[: self._outputs, : self._inputs].to(self._dtype).contiguous()

    def times(self, rows: Tensor, bias: Tensor | None = None, adapter: tuple[Self, Self] | None = None) -> Tensor:
        *shape, inputs = rows.shape
        if inputs != self._inputs:
            raise ValueError(f"Rows of {inputs} numbers do not fit a layer of {self._inputs} inputs.")
        more: tuple[Any, ...] = (None, None, 0, 0)
        if adapter is not None:
            down, up = adapter
            narrow = _filled(down.times(rows), up._in_a_word)
            more = up._term(narrow)
        rows = _filled(rows, self._in_a_word)
        bias = None if bias is None else _filled(bias.float(), self._values.shape[2])
        output = rows.new_empty(*shape, self._outputs)
        self._kernel.linear(
            *(address(output, self._dtype), math.prod(shape), self._outputs),
            *self._term(rows),
            *more,
            address(bias, torch.float32),
            torch.get_num_threads(),
        )
        return output

    def _term(self, rows: Tensor) -> tuple[Any, ...]:
        return address(rows, self._dtype), self._panels, self._depth, self._pace


def _fits_bfloat16(weight: Tensor) -> bool:
    """By parts, so that a trained matrix is given up on at once."""
    return all(torch.equal(part.bfloat16().to(part.dtype), part) for part in weight.split(64))


def _filled(rows: Tensor, multiple: int) -> Tensor:
    missing = -rows.shape[-1] % multiple
    return (pad(rows, (0, missing)) if missing else rows).contiguous()


def quickest(elements: int, dtype: torch.dtype, device: torch.device) -> type[Matrix]:
    """For few rows. A CPU reads a matrix fastest if it is stored in the order that it is read in."""
    if device.type != "cpu" or elements < _LARGE:
        return Matrix
    if compiled(__file__, dtype):
        return PanelMatrix
    is_native = dtype == torch.float32 or cpu_has_bfloat16()
    return OneDnnMatrix if is_native and torch.backends.mkldnn.is_available() else Matrix
