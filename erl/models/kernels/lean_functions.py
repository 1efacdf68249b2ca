"""RMSNorm, gating and the rotary embedding. Each keeps little for the backward pass, and can be fused.

They work in float32 inside, and take and give tensors in the type of the arithmetic.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from erl.models.kernels.casts import cast
from erl.models.kernels.fusion import Fusable


class Norm(torch.autograd.Function):
    """Keeps its input alone, and makes half the passes over it that autograd would."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        output, scale = rms_norm(_rows(hidden), weight.detach(), epsilon, dtype)
        ctx.save_for_backward(hidden, weight, scale)
        return output.view(hidden.shape)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, scale = ctx.saved_tensors
        gradient, weight_gradient = rms_norm_backward(_rows(upstream), _rows(hidden), weight.detach(), scale)
        return gradient.view(hidden.shape), weight_gradient if ctx.needs_input_grad[1] else None, None, None


@Fusable
def rms_norm(rows: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The output, and each row's scale."""
    wide = rows.float()
    length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
    scale = length.square_().div_(rows.shape[-1]).add_(epsilon).rsqrt_()
    return (wide * scale).mul_(weight).to(dtype), scale


@Fusable
def rms_norm_backward(upstream: Tensor, rows: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    wide = rows.float()
    product = upstream * wide
    along = (product @ weight)[:, None] * scale.square() / len(weight)
    gradient = (upstream * weight).addcmul_(wide, along, value=-1).mul_(scale)
    return gradient.to(rows.dtype), product.T @ scale[:, 0]


class GatedLinear(torch.autograd.Function):
    """linear(silu(gate) * up, weight), keeping its inputs alone."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return linear(swiglu(_rows(gate), _rows(up)).view(gate.shape), cast(weight, gate.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        gate, up, weight = ctx.saved_tensors
        inner = _rows(upstream) @ cast(weight, gate.dtype)
        gated, gate_gradient, up_gradient = swiglu_backward(inner, _rows(gate), _rows(up))
        weight_gradient = _rows(upstream).T @ gated if ctx.needs_input_grad[2] else None
        return gate_gradient.view(gate.shape), up_gradient.view(up.shape), weight_gradient


@Fusable
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).mul_(up)


@Fusable
def swiglu_backward(upstream: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The output again, and the gradients of its two inputs."""
    active = silu(gate)
    gated = active * up
    return gated, torch.ops.aten.silu_backward(upstream * up, gate), active.mul_(upstream)


class Rotation(torch.autograd.Function):
    """Llama's rotary embedding of [rows, heads, tokens, width]. Its gradient is the rotation back."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return rotate(heads.detach(), cos, sin)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return rotate(upstream, cos, -sin.roll(sin.shape[-1] // 2, -1)), None, None


@Fusable
def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    turned = torch.cat([-second, first], -1)
    return (heads * cos[:, None]).addcmul_(turned, sin[:, None]).to(heads.dtype)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1, tensor.shape[-1])
