"""Recurrent layers over a prefix tree: Qwen3.5's Gated DeltaNet and Nemotron-H's Mamba-2.

Each gets a forward pass like its own, in which the convolution and the recurrence follow each token's path.
The kernels for long segments are those of the layer's module in transformers, which on a GPU takes them from
flash-linear-attention and mamba-ssm if they are installed.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from erl.models.internals import recurrent_kernel
from erl.models.tree.attention import TreeLayout

_DELTA_CHUNK = 64  # tokens; only a GPU gets longer segments, for the sake of its fused kernels


def recurrent_layers(model: Any) -> list[Any]:
    """Those that can follow a tree."""
    return [module for module in model.modules() if type(module).__name__ in _KINDS]


def follow_trees(model: Any) -> None:
    """From now on these layers run only through `run_tree`."""
    for layer in recurrent_layers(model):
        layer.forward = functools.partial(_KINDS[type(layer).__name__].forward, layer)


def state_bytes(layer: Any, dtype: torch.dtype) -> int:
    """What the layer carries from one token of a row to the next."""
    inputs = layer.conv_dim * (layer.conv_kernel_size - 1)
    return dtype.itemsize * inputs + torch.float32.itemsize * _KINDS[type(layer).__name__].state_size(layer)


def _gated_delta_net(layer: Any, hidden_states: Tensor, *, tree_layout: TreeLayout, **_: Any) -> Tensor:
    hidden = hidden_states[0]
    mixed = tree_layout.segments.convolve(id(layer), layer.conv1d, layer.in_proj_qkv(hidden))
    mixed = ACT2FN[layer.activation](mixed)
    gate = layer.in_proj_z(hidden)
    strength = layer.in_proj_b(hidden).sigmoid()
    decay = -layer.A_log.float().exp() * softplus(layer.in_proj_a(hidden).float() + layer.dt_bias)
    output = tree_layout.segments.scan(id(layer), functools.partial(_delta_rule, layer), [mixed], [decay, strength])
    output = layer.norm(output.view(-1, layer.head_v_dim), gate.view(-1, layer.head_v_dim))
    return layer.out_proj(output.view(1, len(hidden), -1))


def _delta_rule(
    layer: Any, mixed: Tensor, decay: Tensor, strength: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    query, key, value = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    query, key = (each.unflatten(-1, (layer.num_k_heads, -1)) for each in (query, key))
    value = value.unflatten(-1, (layer.num_v_heads, -1))
    if layer.num_v_heads > layer.num_k_heads:
        query, key = (each.repeat_interleave(layer.num_v_heads // layer.num_k_heads, 2) for each in (query, key))
    if mixed.shape[1] > _DELTA_CHUNK:
        kernel = recurrent_kernel(layer, "torch_chunk_gated_delta_rule", mixed.device)
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return kernel(query, key, value, g=decay, beta=strength, **options)
    with _in_float32(mixed.device):
        by_head = (each.transpose(1, 2).float() for each in (query, key, value, decay[..., None], strength[..., None]))
        output, state = _delta_chunk(*by_head, state=state)
    return output.transpose(1, 2).to(mixed.dtype), state


def _in_float32(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    has_autocast = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if has_autocast else contextlib.nullcontext()


def _delta_chunk(*inputs: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """A few tokens at once. Inputs are [rows, heads, tokens, width], and the state [rows, heads, key, value width].

    Token t does S <- exp(decay) S, then S <- S + key x change, where change = strength (value - key S), and puts out
    query S. Each change depends linearly on the earlier ones, so all come from one triangular system. With the first
    state known that takes about half the work of the general kernel.
    """
    query, key, value, decay, strength = inputs
    probes = torch.cat([query, key], 2)
    probes = probes * (torch.linalg.vector_norm(probes, dim=-1, keepdim=True).square() + 1e-6).rsqrt()
    key = probes.chunk(2, 2)[1]
    decay = decay.cumsum(2)
    between = (decay - decay.mT).tril().exp().tril()  # the inner one keeps later tokens from overflowing
    reads, overlaps = (each * between for each in (probes @ key.mT).chunk(2, 2))
    if state is None:
        state = key.new_zeros(*key.shape[:2], key.shape[-1], value.shape[-1])
    answers, recalled = (probes @ state).chunk(2, 2)
    kept = decay.exp()
    changes = torch.addcmul(value, recalled, -kept) * strength
    changes = torch.linalg.solve_triangular(overlaps * strength, changes, upper=False, unitriangular=True)
    output = torch.addcmul(reads @ changes, answers, kept) * key.shape[-1] ** -0.5
    written = (key * (decay[:, :, -1:] - decay).exp()).mT @ changes
    return output, written.addcmul_(state, kept[:, :, -1:])


def _mamba2(layer: Any, hidden_states: Tensor, *, tree_layout: TreeLayout, **_: Any) -> Tensor:
    sizes = [layer.intermediate_size, layer.conv_dim, layer.num_heads]
    gate, mixed, step = layer.in_proj(hidden_states[0]).split(sizes, -1)
    mixed = layer.act(tree_layout.segments.convolve(id(layer), layer.conv1d, mixed))
    step = softplus(step.float() + layer.dt_bias).clamp(*layer.time_step_limit)
    kernel = functools.partial(_state_space, layer, -layer.A_log.float().exp())
    output = tree_layout.segments.scan(id(layer), kernel, [mixed], [step])
    output = output + mixed[:, : layer.intermediate_size].unflatten(-1, (layer.num_heads, -1)) * layer.D[:, None]
    return layer.out_proj(layer.norm(output.flatten(1)[None], gate[None]).to(hidden_states.dtype))


def _state_space(layer: Any, rate: Tensor, mixed: Tensor, step: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    width = layer.n_groups * layer.ssm_state_size
    value, key, query = mixed.split([layer.intermediate_size, width, width], -1)
    value = value.unflatten(-1, (layer.num_heads, -1))
    key, query = (each.unflatten(-1, (layer.n_groups, -1)) for each in (key, query))
    length = mixed.shape[1]
    if length == 1 and state is not None:
        key, query = (each[:, 0].repeat_interleave(layer.num_heads // layer.n_groups, 1) for each in (key, query))
        state = state * (rate * step[:, 0]).exp()[..., None, None]
        state.addcmul_((value * step[..., None])[:, 0, :, :, None], key[:, :, None].float())
        return (state * query[:, :, None]).sum(-1)[:, None], state
    chunk = min(layer.chunk_size, max(16, 1 << (length - 1).bit_length()))  # the GPU's kernel takes no other sizes
    output, state = recurrent_kernel(layer, "mamba2_chunk_scan", mixed.device)(
        value, step, rate, key, query, chunk_size=chunk, initial_states=state, return_final_states=True
    )
    return output.float(), state.float()


class _Kind(NamedTuple):
    forward: Callable[..., Tensor]
    state_size: Callable[[Any], int]


_DELTA_NET = _Kind(_gated_delta_net, lambda layer: layer.value_dim * layer.head_k_dim)
_KINDS = {
    "Qwen3_5GatedDeltaNet": _DELTA_NET,
    "Qwen3_5MoeGatedDeltaNet": _DELTA_NET,
    "NemotronHMamba2Mixer": _Kind(_mamba2, lambda layer: layer.intermediate_size * layer.ssm_state_size),
}
