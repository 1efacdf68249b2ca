"""The sampler's linear layers, for any model.

A pass of decoding has few rows, so its time goes to reading weights and to starting operations, not to arithmetic.
Layers that read the same rows become one product, whose matrix is held in the way that is quickest on its device.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from erl.models.fast_path import FAULTS
from erl.models.weights.shards import LowRank
from erl.sampling.local.matrices import Matrix, quickest

log = logging.getLogger(__name__)

_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.1}  # on the error of the logits, as a share of their spread


class Product:
    """Takes over the weights and the forward passes of frozen linear layers that are called on the same rows."""

    def __init__(self, layers: Sequence[nn.Linear], *, may_pack: bool) -> None:
        self.layers = layers
        self._heights = [layer.out_features for layer in layers]
        self._shape = (sum(self._heights), layers[0].in_features)
        self._nothing = layers[0].weight.new_empty(0)
        self._has_bias = layers[0].bias is not None
        self._kind = quickest(math.prod(self._shape), self._nothing.dtype, self._nothing.device) if may_pack else Matrix
        weights = [layer.weight.data for layer in layers]
        for index, layer in enumerate(layers):
            layer.weight = nn.Parameter(self._nothing, requires_grad=False)  # which unties it from the embeddings
            layer.forward = functools.partial(self._forward, index)  # type: ignore[method-assign]
        self.forget()
        for index, weight in enumerate(weights):
            self.take(index, weight)

    def forget(self) -> None:
        self._arrived = self._nothing
        self._matrix = Matrix(self._nothing)
        self._awaited = len(self.layers)
        self._bias: Tensor | None = None
        self._adapter: tuple[Matrix, Matrix] | None = None
        self._rows: Tensor | None = None
        self._outputs: Sequence[Tensor] = ()
        for layer in self.layers:
            layer.weight.data = self._nothing

    def take(self, index: int, weight: Tensor) -> None:
        """One layer's weight, after `forget`. A matrix that needs no change is shared with whoever gave it."""
        if len(self.layers) == 1:
            self._arrived = weight.detach().to(self._nothing)
        else:
            if not self._arrived.numel():
                self._arrived = self._nothing.new_empty(self._shape)
            self._arrived.split(self._heights)[index].copy_(weight.detach())
        self._awaited -= 1
        if not self._awaited:
            self._settle()

    def adapt(self, changes: Sequence[LowRank | None]) -> None:
        """Each layer's adapter. It stays apart from the matrix, in whose bfloat16 a small change would be lost."""
        none = [LowRank(torch.empty(0, self._shape[1]), torch.empty(height, 0)) for height in self._heights]
        parts = [change or empty for change, empty in zip(changes, none, strict=True)]
        down = torch.cat([part.down.to(self._nothing) for part in parts])
        up = torch.block_diag(*(part.up.to(self._nothing) for part in parts))
        self._adapter = (self._kind(down), self._kind(up)) if len(down) else None

    def give_back(self) -> None:
        """Leave the layers with their own weights."""
        for layer, weight in zip(self.layers, self._matrix.dense().split(self._heights), strict=True):
            layer.weight.data = weight

    def _settle(self) -> None:
        self._matrix = self._kind(self._arrived)
        self._arrived = self._nothing
        if self._kind is Matrix:
            self.give_back()
            return
        for layer, height in zip(self.layers, self._heights, strict=True):
            # So that a model which reads this, and does not call the layer, fails the trial.
            layer.weight.data = self._nothing.new_full((), torch.nan).expand(height, self._shape[1])

    def _forward(self, index: int, rows: Tensor) -> Tensor:
        if len(self.layers) == 1:
            return self._multiply(rows)
        if rows is not self._rows:
            self._rows = rows
            self._outputs = [part.contiguous() for part in self._multiply(rows).split_with_sizes(self._heights, -1)]
        output = self._outputs[index]
        if index == len(self.layers) - 1:
            self._rows = None
            self._outputs = ()
        return output

    def _multiply(self, rows: Tensor) -> Tensor:
        if self._has_bias and self._bias is None:
            self._bias = torch.cat([layer.bias for layer in self.layers]).to(self._nothing)
        return self._matrix.times(rows.to(self._nothing.dtype), self._bias, self._adapter)


def plain_products(model: Any) -> list[Product]:
    """One for each linear layer of a frozen model, with its matrix as it is."""
    return [Product([layer], may_pack=False) for layer in _linear_layers(model)]


def fast_products(model: Any, decoded: Callable[[], Tensor], dtype: torch.dtype) -> list[Product]:
    """For a frozen model on its device. `decoded` runs it and gives logits, which the products must leave alike."""
    expected, groups = _traced(model, decoded)
    called = {layer for group in groups for layer in group}
    products = [Product(group, may_pack=True) for group in groups]
    products += [Product([layer], may_pack=False) for layer in _linear_layers(model) if layer not in called]
    try:
        if (_centred(decoded()) - expected).norm() < _TOLERANCE[dtype] * expected.norm():
            return products
        reason = "they give other numbers"
    except FAULTS as fault:
        reason = f"trying them raised {type(fault).__name__}: {fault}"
    log.warning(f"Our matrix products do not suit this model here ({reason}), so the sampler keeps the model's own.")
    while products:
        products.pop().give_back()
    return plain_products(model)


def _traced(model: Any, decoded: Callable[[], Tensor]) -> tuple[Tensor, list[list[nn.Linear]]]:
    """The logits, and the layers that were called, in groups that were always given the very same tensor."""
    inputs: dict[nn.Linear, list[Tensor]] = defaultdict(list)  # kept alive, so that no two have one id
    with contextlib.ExitStack() as hooks:
        for layer in _linear_layers(model):
            hooks.enter_context(layer.register_forward_pre_hook(lambda layer, given: inputs[layer].append(given[0])))
        logits = decoded()
    groups = defaultdict(list)
    for layer, tensors in inputs.items():
        groups[layer.bias is None, *map(id, tensors)].append(layer)
    return _centred(logits), list(groups.values())


def _linear_layers(model: Any) -> list[nn.Linear]:
    return [module for module in model.modules() if type(module) is nn.Linear]


def _centred(logits: Tensor) -> Tensor:
    finite = logits.float().nan_to_num(torch.nan, neginf=0)  # a model may rule tokens out
    return finite - finite.mean(-1, keepdim=True)
