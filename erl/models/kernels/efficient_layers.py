"""Cheaper forms of RMSNorm, gating and the rotary embedding. A layer gets one only if it gives its own numbers.

Each keeps little for the backward pass, and can be fused. They work in float32 inside, and take and give tensors in the
type of the arithmetic.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from erl.models.internals import forward_with_rotation, rotation_of
from erl.models.kernels.casts import arithmetic_of, cast, linear
from erl.models.kernels.fusion import Fusable


@torch.no_grad()
def use_efficient_layers(model: Any) -> None:
    """For a float32 model, before it goes to its device. A third less is kept for the backward pass."""
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        _use_our_rotation(module, generator)
        efficient: Callable[[Tensor], Tensor]
        epsilon = getattr(module, "variance_epsilon", None)
        if type(module).__name__.endswith("RMSNorm") and epsilon and _parts(module) == {"weight"} and _plain(module):
            efficient, width = functools.partial(_norm, module, epsilon), module.weight.shape[-1]
        elif _parts(module) == {"gate_proj", "up_proj", "down_proj", "act_fn"} and _plain(module):
            efficient, width = functools.partial(_gated_mlp, module), module.gate_proj.in_features
        else:
            continue
        rows = torch.randn(4, width, generator=generator) * torch.tensor([[1e-3], [0.1], [1], [100]])
        if _agrees(efficient, module, rows):
            module.forward = efficient
            if type(getattr(module, "down_proj", None)) is nn.Linear:
                module.down_proj.forward = functools.partial(_down, module.down_proj)
    for layer in list(getattr(model.base_model, "layers", ()))[-1:]:
        mlp = getattr(layer, "mlp", None)
        if mlp is not None and getattr(mlp.forward, "func", None) is _gated_mlp:
            mlp.forward = _LastMlp(mlp)
            layer.forward = functools.partial(mlp.forward.run_layer, layer)


def _agrees(efficient: Callable[[Tensor], Tensor], own: nn.Module, rows: Tensor) -> bool:
    """As the learner runs it, and as the sampler does."""
    expected = own(rows)
    forms = (efficient, torch.inference_mode()(efficient))
    return all(torch.allclose(form(rows), expected, rtol=1e-5, atol=1e-6) for form in forms)


class _LastMlp:
    """No token reads another after the last attention, so this runs only on those whose outputs `run_tree` returns."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._wanted: Tensor | None = None
        self._distinct: Tensor | None = None

    def run_layer(self, layer: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        self._wanted, self._distinct = keywords.get("wanted_tokens", (None, None))
        return type(layer).forward(layer, *arguments, **keywords)

    def __call__(self, hidden: Tensor) -> Tensor:
        if self._wanted is None or len(self._wanted) >= hidden.shape[-2]:
            return _gated_mlp(self._module, hidden)
        tokens = self._wanted.unique() if self._distinct is None else self._distinct
        output = _gated_mlp(self._module, hidden.index_select(-2, tokens))
        return output.new_zeros(hidden.shape).index_copy(-2, tokens, output)


def _parts(module: nn.Module) -> set[str]:
    return {name for name, _ in (*module.named_children(), *module.named_parameters(recurse=False))}


def _plain(module: Any) -> bool:
    """Whether it maps one tensor of rows to another."""
    rows_only = len(inspect.signature(module.forward).parameters) == 1
    return rows_only and (module.weight.ndim == 1 if hasattr(module, "weight") else type(module.gate_proj) is nn.Linear)


def _gated_mlp(module: Any, hidden: Tensor) -> Tensor:
    gate = module.gate_proj(hidden)
    up = module.up_proj(hidden)
    down = module.down_proj
    gates_inside = getattr(down.forward, "func", None) is _down and down.bias is None
    return down(gate, up) if gates_inside else down(silu(gate) * up)


def _down(layer: nn.Linear, rows: Tensor, up: Tensor | None = None) -> Tensor:
    """Gating happens inside the layer's own call, as that is when ZeRO-3 has gathered its weight."""
    return linear(layer, rows) if up is None else GatedLinear.apply(rows, up, layer.weight)


def _norm(module: Any, epsilon: float, hidden: Tensor) -> Tensor:
    """In the type of the arithmetic, so that the layers that read it need not each cast it."""
    dtype = arithmetic_of(hidden)
    if not torch.is_inference_mode_enabled():
        return Norm.apply(hidden, module.weight, epsilon, dtype)
    width = hidden.shape[-1]  # the sampler's few rows cost less than the calls, so it makes the fewest
    if not hidden.is_cpu:
        return nn.functional.rms_norm(hidden.float(), (width,), module.weight, epsilon).to(dtype)
    length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
    root_mean_square = length.div_(_root(width)).hypot_(_root(epsilon))
    return (hidden * module.weight).div_(root_mean_square).to(dtype)


@functools.cache
def _root(value: float) -> Tensor:
    """An operation would make a new tensor of a number in every call."""
    return torch.tensor(math.sqrt(value))


def _use_our_rotation(module: nn.Module, generator: torch.Generator) -> None:
    own = rotation_of(module)
    if own is None:
        return
    query, key = torch.randn(2, 1, 2, 3, 8, generator=generator)
    cos, sin = torch.randn(2, 1, 3, 8, generator=generator)
    efficient = functools.partial(_rotation, own)
    with contextlib.suppress(TypeError, RuntimeError):  # it takes other arguments
        if torch.allclose(torch.cat(efficient(query, key, cos, sin)), torch.cat(own(query, key, cos, sin)), atol=1e-6):
            module.forward = forward_with_rotation(module, efficient)


def _rotation(
    own: Callable[..., Any], query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *more: Any, **named: Any
) -> Any:
    if more or named or cos.ndim != 3 or cos.shape[-1] != query.shape[-1]:  # only a part of each head turns
        return own(query, key, cos, sin, *more, **named)
    if torch.is_inference_mode_enabled():
        both = rotate(torch.cat([query, key], 1), cos, sin)
        return both.split_with_sizes((query.shape[1], key.shape[1]), 1)
    return Rotation.apply(query, cos, sin), Rotation.apply(key, cos, sin)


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
    upstream = upstream.float()
    product = upstream * wide
    along = (product @ weight)[:, None] * scale.square() / len(weight)
    gradient = (upstream * weight).addcmul_(wide, along, value=-1).mul_(scale)
    return gradient.to(rows.dtype), product.T @ scale[:, 0]


class GatedLinear(torch.autograd.Function):
    """linear(silu(gate) * up, weight), keeping its inputs alone."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return nn.functional.linear(swiglu(_rows(gate), _rows(up)).view(gate.shape), cast(weight, gate.dtype))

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
    wide = heads.float()
    first, second = wide.chunk(2, -1)
    turned = torch.cat([-second, first], -1)
    return (wide * cos[:, None]).addcmul_(turned, sin[:, None]).to(heads.dtype)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1, tensor.shape[-1])
