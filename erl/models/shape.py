"""A language model's sizes, read from its config.json. The towers of a multimodal model are left out."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from erl.models.blocks import Block, Sizes, decoder_layers


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    hidden: int
    queries: int  # heads x head width
    blocks: tuple[tuple[Block, ...], ...]  # of each decoder layer
    layer_embeddings: int  # weights of Gemma-4's table for every layer
    tied: bool
    positions: int | None

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Shape:
        sizes = Sizes(config)
        blocks = tuple(decoder_layers(sizes))
        table = sizes.number("vocab_size_per_layer_input") * sizes.number("hidden_size_per_layer_input")
        return cls(
            vocabulary=sizes.number("vocab_size"),
            hidden=sizes.hidden,
            queries=sizes.queries,
            blocks=blocks,
            layer_embeddings=len(blocks) * table,
            tied=config.get("tie_word_embeddings", True),
            positions=sizes.number("max_position_embeddings", "n_positions") or None,
        )

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def has_experts(self) -> bool:
        return any(block.experts for layer in self.blocks for block in layer)

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @functools.cached_property
    def layer_weights(self) -> tuple[int, ...]:
        """Of each decoder layer, with a norm for each of its blocks."""
        return tuple(sum(block.weights + self.hidden for block in layer) for layer in self.blocks)

    @property
    def layer(self) -> int:
        """The mean of those."""
        return sum(self.layer_weights) // self.layers

    @property
    def largest_module(self) -> int:
        """The most weights that ZeRO-3 gathers as one."""
        return max(*self.layer_weights, self.embedding, self.layer_embeddings)

    @property
    def parameters(self) -> int:
        head = 0 if self.tied else self.embedding
        return sum(self.layer_weights) + self.embedding + self.layer_embeddings + head + self.hidden

    def adapter_parameters(self, rank: int) -> int:
        return sum(block.adapter_weights(rank) for layer in self.blocks for block in layer)

    def frozen_bytes(self, width: int) -> int:
        """Of a model that `loading.freeze` has stored with `width` bytes a number."""
        if width == 4:
            return 4 * self.parameters
        # Embeddings and stacked experts are no linear layers, so they stay in float32.
        stacked = sum(block.expert_weights for layer in self.blocks for block in layer)
        linear = sum(self.layer_weights) - stacked + self.embedding
        return 2 * linear + 4 * (stacked + self.embedding + self.layer_embeddings)

    def cache_bytes(self, width: int) -> int:
        """Of one token, in the sampler."""
        return width * max(1, sum(block.cached for layer in self.blocks for block in layer))
