"""Cheaper forms of two layers that most decoders have. A layer gets one only if it gives the layer's own numbers."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu


@torch.no_grad()
def use_efficient_layers(model: Any) -> None:
    """For a float32 model, before it goes to its device. A third less is kept for the backward pass."""
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        efficient: Callable[[Tensor], Tensor]
        epsilon = getattr(module, "variance_epsilon", None)
        if type(module).__name__.endswith("RMSNorm") and epsilon and _parts(module) == {"weight"} and _plain(module):
            efficient, width = functools.partial(_norm, module, epsilon), module.weight.shape[-1]
        elif _parts(module) == {"gate_proj", "up_proj", "down_proj", "act_fn"} and _plain(module):
            efficient, width = functools.partial(_gated_mlp, module), module.gate_proj.in_features
        else:
            continue
        rows = torch.randn(4, width, generator=generator) * torch.tensor([[1e-3], [0.1], [1], [100]])
        if torch.allclose(efficient(rows), module(rows), rtol=1e-5, atol=1e-6):
            module.forward = efficient
            if type(getattr(module, "down_proj", None)) is nn.Linear:
                module.down_proj.forward = functools.partial(_down, module.down_proj)
    for layer in list(getattr(model.base_model, "layers", ()))[-1:]:
        mlp = getattr(layer, "mlp", None)
        if mlp is not None and getattr(mlp.forward, "func", None) is _gated_mlp:
            mlp.forward = _LastMlp(mlp)
            layer.forward = functools.partial(mlp.forward.run_layer, layer)


class _LastMlp:
    """No token reads another after the last attention, so this runs only on those whose outputs `run_tree` returns."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._wanted: Tensor | None = None

    def run_layer(self, layer: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        self._wanted = keywords.get("wanted_tokens")
        return type(layer).forward(layer, *arguments, **keywords)

    def __call__(self, hidden: Tensor) -> Tensor:
        if self._wanted is None or len(self._wanted) >= hidden.shape[-2]:
            return _gated_mlp(self._module, hidden)
        tokens = self._wanted.unique()
        output = _gated_mlp(self._module, hidden.index_select(-2, tokens))
        return output.new_zeros(hidden.shape).index_copy(-2, tokens, output)


def _parts(module: nn.Module) -> set[str]:
    return {name for name, _ in (*module.named_children(), *module.named_parameters(recurse=False))}


def _plain(module: Any) -> bool:
    """Whether it maps one tensor of rows to another."""
    rows_only = len(inspect.signature(module.forward).parameters) == 1
    return rows_only and (module.weight.ndim == 1 if hasattr(module, "weight") else type(module.gate_proj) is nn.Linear)


def _gated_mlp(module: Any, hidden: Tensor) -> Tensor:
    gate, up, down = module.gate_proj(hidden), module.up_proj(hidden), module.down_proj
    if not torch.is_grad_enabled():
        return down(silu(gate).mul_(up))
    return down(gate, up) if type(down) is nn.Linear and down.bias is None else down(silu(gate) * up)


def _down(layer: nn.Linear, rows: Tensor, up: Tensor | None = None) -> Tensor:
    """Gating happens inside the layer's own call, as that is when ZeRO-3 has gathered its weight."""
    return linear(rows, layer.weight, layer.bias) if up is None else _GatedLinear.apply(rows, up, layer.weight)


class _GatedLinear(torch.autograd.Function):
    """linear(silu(gate) * up, weight), keeping its inputs alone."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return linear(silu(gate).mul_(up), weight.to(gate.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        gate, up, weight = ctx.saved_tensors
        active, inner = silu(gate), upstream @ weight.to(gate.dtype)
        gradient = upstream.flatten(0, -2).T @ (active * up).flatten(0, -2) if ctx.needs_input_grad[2] else None
        up_gradient = active.mul_(inner)
        return torch.ops.aten.silu_backward(inner.mul_(up), gate), up_gradient, gradient


def _norm(module: Any, epsilon: float, hidden: Tensor) -> Tensor:
    hidden = hidden.float()
    if torch.is_grad_enabled():
        return _Norm.apply(hidden, module.weight, epsilon)
    return (hidden * _inverse_rms(hidden, epsilon)).mul_(module.weight)


def _inverse_rms(hidden: Tensor, epsilon: float) -> Tensor:
    length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
    return length.square_().div_(hidden.shape[-1]).add_(epsilon).rsqrt_()


class _Norm(torch.autograd.Function):
    """Keeps its input alone, and makes half the passes over it that autograd would."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = _inverse_rms(hidden, epsilon)
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, scale = ctx.saved_tensors
        product = (upstream * hidden).reshape(-1, len(weight))
        along = (product @ weight).view_as(scale) * scale.square() / len(weight)
        gradient = (upstream * weight).addcmul_(hidden, along, value=-1).mul_(scale)
        return gradient, scale.flatten() @ product if ctx.needs_input_grad[1] else None, None
