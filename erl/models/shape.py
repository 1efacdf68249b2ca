"""A language model's sizes, block by block, from its config.json. Towers are left out. Imports no torch."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

CHUNK_LOGITS = {"cpu": 1 << 20, "cuda": 1 << 27}  # that the learner widens to float32 at a time
SPAN_CHUNKS = {"cpu": 32, "cuda": 4}  # whose logits it makes by one product, and holds in that type

_UNGATED = ("gpt_neox", "nemotron", "nemotron_h", "opt", "phi", "starcoder2")  # their MLPs have two matrices
_GATED_ATTENTION = ("qwen3_5", "qwen3_next")  # the query's projection also gives a gate
_RECURRENT = ("linear_attention", "mamba", "M")
# Its published configs leave out what transformers takes by default.
_GEMMA_3 = {"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}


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


@dataclass(frozen=True)
class Block:
    """Attention, a recurrence, an MLP or a layer's experts."""

    linears: tuple[tuple[int, int], ...]  # the widths of each linear layer's input and output
    kept: int  # numbers that the backward pass keeps for each token, beside the block's input
    cached: int = 0  # numbers in the sampler's cache, for each token
    expert: tuple[tuple[int, int], ...] = ()  # the linear layers of one expert
    experts: int = 0

    @property
    def expert_weights(self) -> int:
        return self.experts * _weights(self.expert)

    @property
    def weights(self) -> int:
        return _weights(self.linears) + self.expert_weights

    def adapter_weights(self, rank: int) -> int:
        """With an adapter on every expert, if there are any."""
        return rank * (sum(map(sum, self.linears)) + self.experts * sum(map(sum, self.expert)))


def _weights(linears: tuple[tuple[int, int], ...]) -> int:
    return sum(inputs * outputs for inputs, outputs in linears)


class Sizes:
    """A config, in which the families have different names for one size, and leave out those that they lack."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.family = str(config.get("model_type", ""))
        self._config = {**_GEMMA_3, **config} if self.family.startswith("gemma3") else config
        self.hidden = self.number("hidden_size", "n_embd", "d_model", default=1)
        heads = self.number("num_attention_heads", "n_head", "n_heads", default=1)
        self.head = self.number("head_dim", default=self.hidden // heads)
        self.queries = heads * self.head
        self.keys = self.number("num_key_value_heads", default=heads) * self.head

    def number(self, *names: str, default: int = 0) -> int:
        values = (self._config.get(name) for name in names)
        return next((value for value in values if type(value) is int and value > 0), default)

    def sequence(self, *names: str) -> list[Any]:
        values = (self._config.get(name) for name in names)
        return next((list(value) for value in values if value and isinstance(value, list | str)), [])


def decoder_layers(sizes: Sizes) -> list[tuple[Block, ...]]:
    if sizes.family == "nemotron_h":
        kinds = sizes.sequence("layers_block_type", "hybrid_override_pattern")
        return [(_nemotron_block(sizes, kind),) for kind in kinds]
    count = sizes.number("num_hidden_layers", "n_layer", "n_layers", "num_layers", default=1)
    return [(_mixer(sizes, index), *_feed_forward(sizes, index)) for index in range(count)]


def _nemotron_block(sizes: Sizes, kind: str) -> Block:
    """Each of its layers is one block."""
    if kind in _RECURRENT:
        return _mamba2(sizes)
    if kind in ("moe", "E"):
        return _experts(sizes)
    return _mlp(sizes) if kind in ("mlp", "-") else _attention(sizes)


def _mixer(sizes: Sizes, index: int) -> Block:
    kinds = sizes.sequence("layer_types")
    interval = sizes.number("full_attention_interval", default=1)
    recurrent = kinds[index] in _RECURRENT if index < len(kinds) else (index + 1) % interval != 0
    return _delta_net(sizes) if recurrent and sizes.number("linear_num_value_heads") else _attention(sizes)


def _feed_forward(sizes: Sizes, index: int) -> tuple[Block, ...]:
    is_dense = (
        index < sizes.number("first_k_dense_replace")
        or index in sizes.sequence("mlp_only_layers")
        or (index + 1) % sizes.number("decoder_sparse_step", default=1) != 0
    )
    if is_dense or not _expert_count(sizes):
        return (_mlp(sizes),)
    return (_mlp(sizes), _experts(sizes)) if sizes.family.startswith("gemma4") else (_experts(sizes),)


def _attention(sizes: Sizes) -> Block:
    hidden = sizes.hidden
    gate = sizes.queries if sizes.family.startswith(_GATED_ATTENTION) else 0
    linears = ((hidden, sizes.queries + gate), (hidden, sizes.keys), (hidden, sizes.keys), (sizes.queries, hidden))
    projected = sizes.queries + gate + 2 * sizes.keys
    # Before and after norms and rotation, the output, and gathered keys.
    kept = 2 * projected + sizes.queries + sizes.keys
    return Block(linears, kept=kept, cached=2 * sizes.keys)


def _delta_net(sizes: Sizes) -> Block:
    keys = sizes.number("linear_num_key_heads") * sizes.number("linear_key_head_dim")
    values = sizes.number("linear_num_value_heads") * sizes.number("linear_value_head_dim")
    linears = ((sizes.hidden, 2 * keys + values), (sizes.hidden, values), (values, sizes.hidden))
    return _recurrence(sizes, linears)


def _mamba2(sizes: Sizes) -> Block:
    heads = sizes.number("mamba_num_heads")
    values = heads * sizes.number("mamba_head_dim")
    keys = sizes.number("n_groups", "mamba_n_groups") * sizes.number("ssm_state_size")
    return _recurrence(sizes, ((sizes.hidden, 2 * values + 2 * keys + heads), (values, sizes.hidden)))


def _recurrence(sizes: Sizes, linears: tuple[tuple[int, int], ...]) -> Block:
    """Its states get as much of the sampler's cache as an attention layer's keys and values."""
    projected = sum(outputs for _, outputs in linears[:-1])
    return Block(linears, kept=4 * projected, cached=2 * sizes.keys)


def _mlp(sizes: Sizes) -> Block:
    usual = 4 * sizes.hidden if sizes.family in _UNGATED else 8 * sizes.hidden // 3
    width = sizes.number("intermediate_size", "ffn_dim", default=usual)
    return Block(_mlp_linears(sizes, width), kept=2 * width)


def _experts(sizes: Sizes) -> Block:
    count = _expert_count(sizes)
    active = sizes.number("num_experts_per_tok", "top_k_experts", default=1)
    width = sizes.number("moe_intermediate_size", "intermediate_size")
    shared = sizes.number(
        "shared_expert_intermediate_size",
        "moe_shared_expert_intermediate_size",
        default=width * sizes.number("n_shared_experts"),
    )
    router = (sizes.hidden, count)
    return Block(
        linears=(router, *(_mlp_linears(sizes, shared) if shared else ())),
        kept=2 * shared + active * (4 * width + 2 * sizes.hidden),  # a token is copied for each of its experts
        expert=_mlp_linears(sizes, width),
        experts=count,
    )


def _mlp_linears(sizes: Sizes, width: int) -> tuple[tuple[int, int], ...]:
    up = (sizes.hidden, width)
    down = (width, sizes.hidden)
    return (up, down) if sizes.family in _UNGATED else (up, up, down)


def _expert_count(sizes: Sizes) -> int:
    return sizes.number("num_local_experts", "num_experts", "n_routed_experts")
