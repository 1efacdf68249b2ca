"""Two ways to get the next token's logits for a set of running requests."""

from __future__ import annotations

import functools
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from erl.errors import InputError
from erl.models.attention import Chain, TreeLayout, run_tree
from erl.models.fast_path import LogitRule
from erl.sampling.prefix_cache import ROOT, PrefixCache
from erl.sampling.protocol import Request
from erl.types import Ids

_PREFILL_TOKENS = 2048  # admit no more requests to a pass that has this many tokens
_MAX_RUNNING = 256  # bounds the [requests, vocabulary] logits


@dataclass(slots=True)
class Generation:
    number: int
    request: Request
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    state: Any = None  # the decoder's own


class TreeDecoder:
    """Runs all requests, prompts and continuations alike, as one pass over their distinct uncached tokens."""

    def __init__(self, model: Any, rule: LogitRule, cache_tokens: int) -> None:
        self._model, self._rule = model, rule
        self.cache = PrefixCache(cache_tokens)
        self.computed = 0  # tokens, ever

    def clear(self) -> None:
        self.cache.clear()

    def release(self, generation: Generation) -> None:
        self.cache.touch(generation.state.slots)

    def advance(self, running: list[Generation], queue: deque[Generation]) -> Tensor:
        """Move requests from `queue` to `running` while they fit. Returns the logits for each running one."""
        batch = _Pass(self.cache)
        promised = 0  # slots that running requests may still need
        for generation in running:
            batch.extend(generation.state, generation.ids[-1])
            promised += generation.request.max_tokens - len(generation.ids) - 1
        while queue and len(running) < _MAX_RUNNING and len(batch.tokens) < _PREFILL_TOKENS:
            request = queue[0].request
            found = self.cache.find(ROOT, request.prompt_ids)
            wanted = promised + len(request.prompt_ids) - len(found) + request.max_tokens - 1
            if wanted > self.cache.available:
                self.cache.evict(wanted, keep=[np.array(found, np.int64), *(each.state.slots for each in running)])
            if wanted > self.cache.available:
                if running:
                    break
                raise InputError(
                    f"sampler.cache_gb holds {self.cache.capacity} tokens, and one request needs "
                    f"{len(request.prompt_ids) + request.max_tokens}. Raise it, or lower rollout.max_context_tokens."
                )
            running.append(queue.popleft())
            running[-1].state = batch.begin(request, found)
            promised += request.max_tokens - 1
        return self._run(batch)

    def _run(self, batch: _Pass) -> Tensor:
        device = self._model.device
        self.computed += len(batch.tokens)
        store = functools.partial(self.cache.store, torch.tensor(batch.slots, device=device))
        layout = TreeLayout(batch.chains, self.cache.size, device, store)
        tokens, ends = torch.tensor(batch.tokens, device=device), torch.tensor(batch.ends, device=device)
        return self._rule(self._model.get_output_embeddings()(run_tree(self._model, tokens, layout, ends)))


class _Pass:
    """The tokens of one forward pass."""

    def __init__(self, cache: PrefixCache) -> None:
        self._cache = cache
        self._rows: dict[int, int] = {}  # slot -> index in tokens
        self.tokens: list[int] = []
        self.slots: list[int] = []
        self.chains: list[Chain] = []
        self.ends: list[int] = []  # for each request, the index of its last token

    def begin(self, request: Request, found: list[int]) -> _Path:
        """Add a prompt whose first tokens are cached in the slots `found`."""
        new = request.prompt_ids[len(found) :]
        slots = self._cache.insert(found[-1] if found else ROOT, new)
        path = _Path(np.empty(len(request.prompt_ids) + request.max_tokens, np.int64), len(request.prompt_ids))
        path.room[: path.length] = found + slots
        if slots:
            self._add(path, new, slots)
        else:
            self._add(path, request.prompt_ids[-1:], found[-1:])
        return path

    def extend(self, path: _Path, token: int) -> None:
        parent = path.room.item(path.length - 1)
        slots = self._cache.find(parent, (token,)) or self._cache.insert(parent, (token,))
        path.room[path.length] = slots[0]
        path.length += 1
        self._add(path, (token,), slots)

    def _add(self, path: _Path, tokens: Ids, slots: list[int]) -> None:
        """Logits are not cached, so a request's last token is run even if it is, unless this pass already has it."""
        if slots[-1] not in self._rows:
            self._rows.update(zip(slots, range(len(self.tokens), len(self.tokens) + len(slots)), strict=True))
            self.tokens += tokens
            self.slots += slots
            self.chains.append(Chain(path.slots, len(slots)))
        self.ends.append(self._rows[slots[-1]])


@dataclass(slots=True)
class _Path:
    """The cache slots of a running request's tokens."""

    room: np.ndarray
    length: int

    @property
    def slots(self) -> np.ndarray:
        return self.room[: self.length]


class PlainDecoder:
    """The model's own forward pass and cache, for one request at a time. Right for every architecture, and slow."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def clear(self) -> None:
        pass

    def release(self, generation: Generation) -> None:
        pass

    def advance(self, running: list[Generation], queue: deque[Generation]) -> Tensor:
        if not running:
            running.append(queue.popleft())
        (generation,) = running
        if generation.state is None:
            ids, cache = [*generation.request.prompt_ids, *generation.ids], {}
        else:
            ids, cache = generation.ids[-1:], {"past_key_values": generation.state}
        output = self._model(input_ids=torch.tensor([ids], device=self._model.device), use_cache=True, **cache)
        generation.state = getattr(output, "past_key_values", None)
        return output.logits[:, -1]
