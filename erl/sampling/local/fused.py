"""The sampler's own forward pass for Llama and the models that are built like it.

A step of decoding has few rows, so its time goes to reading weights and to starting operations, not to arithmetic.
This makes four matrix products a layer in place of seven, and calls no module. The residual stream, the norms and the
rotation are in float32.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, rms_norm, silu

from erl.models.fast_path import FAULTS, FastPath
from erl.models.loading import autocast
from erl.models.tree.attention import Scoring, TreeLayout
from erl.sampling.local.generation import forced_logits
from erl.sampling.local.packed import Product, product_with
from erl.sampling.local.tree_decoder import Forward, TreeDecoder, through_modules

log = logging.getLogger(__name__)

_MODELS = {"LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}


_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.1}  # on the error of the logits, as a share of their spread


def can_fuse(model: Any) -> bool:
    """Only transformers' own classes: code that comes with a model may use their names for other layers."""
    kind = type(model)
    known = kind.__name__ in _MODELS and kind.__module__.startswith("transformers.models.")
    return known and model.config.hidden_act == "silu"


class FusedPass:
    """Reads the parameters of `model`, which is frozen and on its device, and keeps no second copy of them."""

    def __init__(self, model: Any) -> None:
        self._base = model.base_model
        self._head = _Joined([model.get_output_embeddings()])
        self._layers = [_Layer(layer, model.config) for layer in self._base.layers]
        self.joined = [self._head, *(joined for layer in self._layers for joined in layer.joined)]

    def __call__(self, tokens: Tensor, layout: TreeLayout, wanted: Tensor, long: Tensor | None = None) -> Tensor:
        """The output layer's result, [wanted, vocabulary]."""
        with torch.autocast(tokens.device.type, enabled=False):
            hidden = embedding(tokens, self._base.embed_tokens.weight).float()
            rotation = _Rotation(*self._base.rotary_emb(hidden, layout.positions))
            for layer in self._layers[:-1]:
                layer.add_to(hidden, layer.attend(hidden, rotation, layout))
            last = self._layers[-1]
            attended = last.attend(hidden, rotation, layout)
            hidden = hidden[wanted]  # no token reads another after the last attention
            last.add_to(hidden, attended[wanted])
            return self._head.product(_normed(hidden, self._base.norm).to(self._head.dtype))


class _Joined:
    """Linear layers that read the same rows, as one. Their weights become parts of one matrix."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        self._weights: list[Tensor] = [layer.weight for layer in layers]
        self._biases = [layer.bias for layer in layers if layer.bias is not None]
        self._heights = [layer.out_features for layer in layers]
        self._width = layers[0].in_features
        self.dtype = layers[0].weight.dtype
        self._matrix: Tensor | None = None
        self._product: Product | None = None
        if len(layers) > 1:
            self._adopt(torch.cat(self._weights))

    @property
    def product(self) -> Product:
        if self._product is None:
            bias = torch.cat(tuple(self._biases)).to(self.dtype) if self._biases else None
            self._product = product_with(self._weights[0] if self._matrix is None else self._matrix, bias)
        return self._product

    def forget(self) -> None:
        """Let go of the weights."""
        self._matrix = None
        self._product = None

    def make_room(self) -> None:
        """Give the weights their places side by side, for new values to be copied to."""
        if len(self._weights) > 1:
            self._adopt(self._weights[0].new_empty(sum(self._heights), self._width))

    def _adopt(self, matrix: Tensor) -> None:
        self._matrix = matrix
        for weight, part in zip(self._weights, matrix.split(self._heights), strict=True):
            weight.data = part


class _Rotation:
    """The rotary embedding of one pass."""

    def __init__(self, cos: Tensor, sin: Tensor) -> None:
        self._half = cos.shape[-1] // 2
        self._cos = cos[0, :, None]
        self._sin = torch.cat([-sin[0, :, None, : self._half], sin[0, :, None, self._half :]], -1)

    def __call__(self, heads: Tensor) -> Tensor:
        """Of [tokens, heads, width]."""
        return heads.roll(self._half, -1).mul_(self._sin).addcmul_(heads, self._cos)


class _Layer:
    def __init__(self, layer: Any, config: Any) -> None:
        attention = layer.self_attn
        self._name = id(attention)  # in the cache
        self._scoring = Scoring(attention.scaling, _window(attention, config))
        self._head_width = attention.head_dim
        self._heads = (config.num_attention_heads, config.num_key_value_heads)
        self._head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None
        self._attention_norm = layer.input_layernorm
        self._mlp_norm = layer.post_attention_layernorm
        self._query_key_value = _Joined([attention.q_proj, attention.k_proj, attention.v_proj])
        self._output = _Joined([attention.o_proj])
        self._gate_up = _Joined([layer.mlp.gate_proj, layer.mlp.up_proj])
        self._down = _Joined([layer.mlp.down_proj])
        self._dtype = self._down.dtype
        self.joined = (self._query_key_value, self._output, self._gate_up, self._down)

    def attend(self, hidden: Tensor, rotation: _Rotation, layout: TreeLayout) -> Tensor:
        """[tokens, heads x width]"""
        projected = self._query_key_value.product(_normed(hidden, self._attention_norm).to(self._dtype))
        heads = projected.contiguous().view(len(hidden), -1, self._head_width)
        turning = heads[:, : sum(self._heads)]  # queries and keys
        turning.copy_(rotation(self._with_head_norms(turning.float())))
        query, key, value = heads.transpose(0, 1)[None].split([*self._heads, self._heads[1]], 1)
        return layout.attend(self._name, query, key, value, self._scoring).reshape(len(hidden), -1)

    def add_to(self, hidden: Tensor, attended: Tensor) -> None:
        """Add the outputs of attention and of the MLP to the residual stream."""
        hidden += self._output.product(attended)
        gate, up = self._gate_up.product(_normed(hidden, self._mlp_norm).to(self._dtype)).chunk(2, 1)
        hidden += self._down.product(silu(gate).mul_(up))

    def _with_head_norms(self, heads: Tensor) -> Tensor:
        if self._head_norms is None:
            return heads
        return torch.cat(list(map(_normed, heads.split(self._heads, 1), self._head_norms)), 1)


def _window(attention: Any, config: Any) -> int | None:
    """Qwen's layers each have their own, Mistral's is in its config, and Llama has none."""
    return config.sliding_window if config.model_type == "mistral" else getattr(attention, "sliding_window", None)


def _normed(hidden: Tensor, norm: Any) -> Tensor:
    return rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon)


def checked_fused_pass(model: Any, fast: FastPath, dtype: torch.dtype) -> FusedPass | None:
    """For a frozen model on its device. None if there is none for it, or if it differs from its layers there."""
    if not (fast.tree and fast.long_after is None and can_fuse(model)):
        return None
    expected = _decoded(model, through_modules(model), fast, dtype)
    try:
        fused = FusedPass(model)
        error = (_decoded(model, fused, fast, dtype) - expected).norm() / expected.norm()
        if error < _TOLERANCE[dtype]:
            return fused
        reason = "it gives other numbers"
    except FAULTS as fault:
        reason = f"trying it raised {type(fault).__name__}: {fault}"
    log.warning(f"The fused forward pass does not suit this model here ({reason}), so the sampler runs its layers.")
    return None


def _decoded(model: Any, forward: Forward, fast: FastPath, dtype: torch.dtype) -> Tensor:
    """Centred logits after three prompts that begin alike, and after a further token each."""
    rows = torch.randint(model.config.vocab_size, (3, 9), generator=torch.Generator().manual_seed(0))
    rows[:, :4] = rows[0, :4].clone()
    decoder = TreeDecoder(model, forward, fast, rows.numel(), dtype)
    with torch.inference_mode(), autocast(model.device, dtype):
        logits = forced_logits(decoder, rows, (8, 8, 8), steps=2)
    return logits - logits.mean(-1, keepdim=True)
