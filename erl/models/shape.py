"""A model's sizes, read from its config.json as those of a decoder with attention and a gated MLP."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    layers: int
    hidden: int
    queries: int  # heads x head width
    keys: int  # key heads x head width
    mlp: int  # width of all experts together
    active_mlp: int  # of those that one token passes
    tied: bool
    positions: int | None
    experts: int = 1

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Shape:
        def first(*names: str, default: int = 0) -> int:
            return next((config[name] for name in names if type(config.get(name)) is int and config[name] > 0), default)

        hidden = first("hidden_size", "n_embd", "d_model", default=1)
        heads = first("num_attention_heads", "n_head", "n_heads", default=1)
        head = first("head_dim", default=hidden // heads)
        experts = first("num_local_experts", "num_experts", "n_routed_experts")
        mlp = first("intermediate_size", "ffn_dim", default=8 * hidden // 3)
        if experts:
            mlp = first("moe_intermediate_size", default=mlp)
        return cls(
            vocabulary=first("vocab_size"),
            layers=first("num_hidden_layers", "n_layer", "n_layers", "num_layers", default=1),
            hidden=hidden,
            queries=heads * head,
            keys=first("num_key_value_heads", default=heads) * head,
            mlp=mlp * (experts or 1),
            active_mlp=mlp * first("num_experts_per_tok", default=1),
            tied=config.get("tie_word_embeddings", True),
            positions=first("max_position_embeddings", "n_positions") or None,
            experts=experts or 1,
        )

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def layer(self) -> int:
        return self.hidden * (2 * self.queries + 2 * self.keys + 3 * self.mlp + 2)

    @property
    def parameters(self) -> int:
        head = 0 if self.tied else self.embedding
        return self.layers * self.layer + self.embedding + head + self.hidden

    def adapter_parameters(self, rank: int) -> int:
        """With an adapter on every expert, if there are any."""
        widths = (4 + 3 * self.experts) * self.hidden + 2 * self.queries + 2 * self.keys + 3 * self.mlp
        return self.layers * rank * widths

    def frozen_bytes(self, width: int) -> int:
        """Of a model that `loading.freeze` has stored with `width` bytes a number."""
        if width == 4:
            return 4 * self.parameters
        # Stacked experts are no linear layers, so they stay in float32.
        stacked = 3 * self.layers * self.hidden * self.mlp if self.experts > 1 else 0
        return 2 * (self.layers * self.layer + self.embedding + stacked) + 4 * self.embedding

    def cache_bytes(self, width: int) -> int:
        """Keys and values of one token."""
        return 2 * self.layers * self.keys * width

    def activation_bytes(self, tokens: int, width: int, recompute: bool, gpu: bool) -> float:
        """What one pass holds at its peak."""
        norms = 2 * self.hidden * (4 + width)  # their inputs stay in float32
        attention = 3 * self.queries + 4 * (self.queries if gpu else self.keys)  # keys are gathered for each row
        one_layer = tokens * (norms + width * (attention + 3 * self.active_mlp))
        if width == 2:
            one_layer += 2 * self.layer  # autocast's copy of the weights
        layers = 2 * one_layer + 4 * self.layers * tokens * self.hidden if recompute else self.layers * one_layer
        logits = 3 * 4 * min(tokens * self.vocabulary, 1 << (27 if gpu else 23))
        return layers + logits + 4 * self.embedding
