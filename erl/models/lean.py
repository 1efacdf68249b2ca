"""Leaner forms of two layers that most decoders have. A layer gets one only if it gives the layer's own numbers."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu


@torch.no_grad()
def make_lean(model: Any) -> None:
    """For a float32 model on the CPU. A fifth less is kept for the backward pass."""
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        lean: Callable[[Tensor], Tensor]
        epsilon = getattr(module, "variance_epsilon", None)
        if type(module).__name__.endswith("RMSNorm") and epsilon and _parts(module) == {"weight"} and _plain(module):
            lean, width = functools.partial(_norm, module, epsilon), module.weight.shape[-1]
        elif _parts(module) == {"gate_proj", "up_proj", "down_proj", "act_fn"} and _plain(module):
            lean, width = functools.partial(_gated_mlp, module), module.gate_proj.in_features
        else:
            continue
        rows = torch.randn(4, width, generator=generator) * torch.tensor([[1e-3], [0.1], [1], [100]])
        if torch.allclose(lean(rows), module(rows), rtol=1e-5, atol=1e-6):
            module.forward = lean


def _parts(module: nn.Module) -> set[str]:
    return {name for name, _ in (*module.named_children(), *module.named_parameters(recurse=False))}


def _plain(module: Any) -> bool:
    """Whether it maps one tensor of rows to another."""
    rows_only = len(inspect.signature(module.forward).parameters) == 1
    return rows_only and (module.weight.ndim == 1 if hasattr(module, "weight") else type(module.gate_proj) is nn.Linear)


def _gated_mlp(module: Any, hidden: Tensor) -> Tensor:
    gate, up = module.gate_proj(hidden), module.up_proj(hidden)
    return module.down_proj(_Gate.apply(gate, up) if torch.is_grad_enabled() else silu(gate).mul_(up))


class _Gate(torch.autograd.Function):
    """silu(gate) * up, keeping its two inputs alone."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(upstream * up, gate), silu(gate).mul_(upstream)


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
