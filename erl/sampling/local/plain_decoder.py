"""Decoding for models off the fast path: batches through the model's own forward pass and cache."""

from __future__ import annotations

import copy
import inspect
import logging
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionLayer,
)

from erl.models.fast_path import FAULTS, TOLERANCE
from erl.models.internals import plain_kernels
from erl.sampling.local.generation import MAX_RUNNING, Generation, forced_logits

log = logging.getLogger(__name__)


_READ_TOKENS = 4096  # in one call

# Not their subclasses, which may hold more.
_KNOWN = (DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer, LinearAttentionAndFullAttentionLayer)


class Batching(Enum):
    JOINED = auto()  # all requests step as one batch, whose cache is padded on the left
    COHORTS = auto()  # requests that began together, and were equally long, stay a batch of their own
    UNCACHED = auto()  # every step reads every row again


@dataclass(eq=False)
class _Batch:
    cache: Any
    height: int


class _Place(NamedTuple):
    batch: _Batch
    row: int


class PlainDecoder:
    """No prompt is ever padded, as recurrent and convolution layers may ignore masks. Nothing outlives a request."""

    takes_drafts = False

    def __init__(self, model: Any, cache_tokens: int, long_after: int | None, batching: Batching) -> None:
        self._model = model
        self._cache_tokens = cache_tokens
        self._long_after = long_after
        self.batching = batching
        self._accepted = set(inspect.signature(model.forward).parameters)
        self._cache_name = "cache_params" if "cache_params" in self._accepted else "past_key_values"

    def clear(self) -> None:
        pass

    def release(self, generation: Generation) -> None:
        generation.state = None

    def advance(self, running: list[Generation], queue: deque[Generation]) -> Tensor:
        self._admit(running, queue)
        unread = defaultdict(list)
        cached = defaultdict(list)
        for generation in running:
            if generation.state is None or generation.turns_long(self._long_after):
                unread[generation.length].append(generation)
            else:
                cached[self._steps_with(generation)].append(generation)
        logits: dict[Generation, Tensor] = {}
        for group in cached.values():
            logits.update(self._step(group))
        for group in unread.values():
            logits.update(self._read(group))
        return torch.stack([logits[generation] for generation in running])

    def _admit(self, running: list[Generation], queue: deque[Generation]) -> None:
        width = max((each.longest for each in running), default=0)
        while queue and len(running) < MAX_RUNNING:
            width = max(width, queue[0].longest)
            if running and (len(running) + 1) * width > self._cache_tokens:
                break
            running.append(queue.popleft())

    def _steps_with(self, generation: Generation) -> Hashable:
        """Under LongRoPE the longest row of a call decides for all, so long rows keep to themselves."""
        return generation.is_long(self._long_after) if self.batching is Batching.JOINED else generation.state.batch

    def _read(self, group: list[Generation]) -> Iterator[tuple[Generation, Tensor]]:
        """Whole rows of one length. Equal ones are read once, unless each needs a row of this very cache."""
        alike = defaultdict(list)
        for generation in group:
            alike[generation if self.batching is Batching.COHORTS else generation.tokens].append(generation)
        distinct = list(alike.values())
        height = max(1, _READ_TOKENS // group[0].length)
        for start in range(0, len(distinct), height):
            rows = distinct[start : start + height]
            logits, cache = self._forward([members[0].tokens for members in rows], {})
            batch = _Batch(cache, len(rows))
            for row, members in enumerate(rows):
                for generation in members:
                    generation.state = None if cache is None else _Place(batch, row)
                    yield generation, logits[row]

    def _step(self, group: list[Generation]) -> Iterator[tuple[Generation, Tensor]]:
        inputs = self._join(group) if self.batching is Batching.JOINED else {}
        batch = group[0].state.batch
        ids = [[0]] * batch.height  # in a cohort, the row of a request that has ended runs on
        for generation in group:
            ids[generation.state.row] = generation.ids[-1:]
        logits, batch.cache = self._forward(ids, {self._cache_name: batch.cache, **inputs})
        return ((generation, logits[generation.state.row]) for generation in group)

    def _join(self, group: list[Generation]) -> dict[str, Tensor]:
        """Give the group one cache, with a row for each. Returns what tells the model of its padding."""
        device = self._model.device
        sources = defaultdict(list)
        for generation in group:
            sources[generation.state.batch].append(generation)
        rows = [[each.state.row for each in members] for members in sources.values()]
        ordered = [generation for members in sources.values() for generation in members]
        width = max(each.length for each in group)
        if rows != [list(range(group[0].state.batch.height))]:
            indices = [torch.tensor(each, device=device) for each in rows]
            batch = _Batch(join_caches([each.cache for each in sources], indices, width - 1), len(group))
            for row, generation in enumerate(ordered):
                generation.state = _Place(batch, row)
        lengths = torch.tensor([[each.length] for each in ordered], device=device)
        mask = torch.arange(width, device=device) >= width - lengths
        return self._if_accepted(attention_mask=mask.long(), position_ids=lengths - 1)

    def _forward(self, ids: list[Any], inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        cached = self.batching is not Batching.UNCACHED
        input_ids = torch.tensor(ids, device=self._model.device)
        output = self._model(input_ids=input_ids, use_cache=cached, **inputs, **self._if_accepted(logits_to_keep=1))
        return output.logits[:, -1].float(), getattr(output, self._cache_name) if cached else None

    def _if_accepted(self, **inputs: Any) -> dict[str, Any]:
        return {name: value for name, value in inputs.items() if name in self._accepted}


def best_batching(model: Any) -> Batching:
    """The fastest that gives a float32 model on the CPU the numbers of its forward pass over whole rows."""
    # Llama 4 scales its queries by the length of the cache, which padding changes, but only after thousands of tokens.
    by_cache_length = getattr(model.config.get_text_config(), "attn_temperature_tuning", False)
    for batching in [Batching.COHORTS] if by_cache_length else [Batching.JOINED, Batching.COHORTS]:
        try:
            with plain_kernels(model), torch.no_grad():
                if _agrees(model, batching):
                    return batching
        except FAULTS as error:
            log.debug(f"Decoding as {batching.name} raised {error!r}")
    log.warning("This model's cache does not give its own numbers, so the sampler reads whole rows for every token.")
    return Batching.UNCACHED


def _agrees(model: Any, batching: Batching) -> bool:
    vocabulary = model.get_input_embeddings().weight.shape[0]
    rows = torch.randint(vocabulary, (3, 9), generator=torch.Generator().manual_seed(0))
    expected = model(input_ids=rows, use_cache=False).logits.float().log_softmax(-1)
    found = forced_logits(PlainDecoder(model, rows.numel(), None, batching), rows, (6, 2, 2), steps=3).log_softmax(-1)
    wanted = torch.stack([expected[0, 5:8], expected[1, 1:4], expected[2, 1:4]], 1)
    return bool((found - wanted).abs().max() < TOLERANCE)


def join_caches(caches: Sequence[Any], rows: Sequence[Tensor], width: int) -> Any:
    """A new cache with those rows of each, padded or trimmed on the left to `width` tokens.

    transformers has no call for that, so this reads its layers' fields.
    """
    if type(caches[0]) is not DynamicCache:
        raise TypeError(f"cannot join rows of a {type(caches[0]).__name__}")
    joined = copy.copy(caches[0])
    joined.layers = [_join(layers, rows, width) for layers in zip(*(each.layers for each in caches), strict=True)]
    return joined


def _join(layers: Sequence[Any], rows: Sequence[Tensor], width: int) -> Any:
    joined = copy.copy(layers[0])
    if type(joined) not in _KNOWN:
        raise TypeError(f"cannot join rows of a {type(joined).__name__}")
    if isinstance(joined, DynamicLayer) and joined.get_seq_length():
        joined.keys = _aligned([each.keys for each in layers], rows, width)
        joined.values = _aligned([each.values for each in layers], rows, width)
    if isinstance(joined, DynamicSlidingWindowLayer):
        joined.cumulative_length = width
    if isinstance(joined, LinearAttentionLayer):
        joined.conv_states = _states([each.conv_states for each in layers], rows)
        joined.recurrent_states = _states([each.recurrent_states for each in layers], rows)
    return joined


def _aligned(parts: Sequence[Tensor], rows: Sequence[Tensor], width: int) -> Tensor:
    """Each part is [rows, heads, tokens, head width]. Under a sliding window it has fewer tokens than its rows."""
    held = min(width, max(part.shape[2] for part in parts))
    chosen = [part[index] for part, index in zip(parts, rows, strict=True)]
    return torch.cat([torch.nn.functional.pad(part, (0, 0, held - part.shape[2], 0)) for part in chosen])


def _states(parts: Sequence[dict[int, Any]], rows: Sequence[Tensor]) -> dict[int, Any]:
    joined = dict(parts[0])
    for name, first in parts[0].items():
        if first is not None:
            joined[name] = torch.cat([part[name][index] for part, index in zip(parts, rows, strict=True)])
    return joined
