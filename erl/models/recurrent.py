"""Recurrent layers over a prefix tree: Qwen3.5's Gated DeltaNet and Nemotron-H's Mamba-2.

Each gets a forward pass like its own, in which the convolution and the recurrence follow each token's path.
The kernels are those of the layer's module in transformers, which on a GPU takes them from flash-linear-attention and
mamba-ssm if they are installed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from erl.models.attention import TreeLayout
from erl.models.internals import recurrent_kernel

_DELTA_CHUNK = 64  # tokens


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
    length = mixed.shape[1]
    if length == 1 and state is not None:
        with torch.autocast(mixed.device.type, enabled=False):
            output, state = _delta_step(*(each[:, 0].float() for each in (query, key, value, decay, strength)), state)
        return output[:, None].to(mixed.dtype), state
    even_chunks = {} if mixed.is_cuda else {"chunk_size": math.ceil(length / math.ceil(length / _DELTA_CHUNK))}
    return recurrent_kernel(layer, "torch_chunk_gated_delta_rule", mixed.device)(
        query,
        key,
        value,
        g=decay,
        beta=strength,
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        **even_chunks,
    )


def _delta_step(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, strength: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """One token, in as few passes as may be over the [rows, heads, key width, value width] state."""
    probes = torch.stack([query, key], -2)
    probes = probes * (probes.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    query, key = probes.unbind(-2)
    kept = decay.exp()[..., None, None]
    answer, recalled = (probes @ state * kept).unbind(-2)
    change = (value - recalled) * strength[..., None]
    output = (answer + (query * key).sum(-1, keepdim=True) * change) * query.shape[-1] ** -0.5
    return output, (state * kept).addcmul_(key[..., None], change[..., None, :])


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
