"""Decoding for models on the fast path: all requests share one tree of cached tokens."""

from __future__ import annotations

import functools
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from erl.errors import InputError
from erl.models.fast_path import FastPath
from erl.models.tree.attention import TreeLayout, run_tree
from erl.models.tree.chains import Chain
from erl.models.tree.recurrent import recurrent_layers, state_bytes
from erl.models.tree.segments import Snapshots
from erl.sampling.local.generation import MAX_RUNNING, Generation
from erl.sampling.local.prefix_cache import LONG_ROOT, ROOT, PrefixCache, StateCache
from erl.types import Ids

_PREFILL_TOKENS = 2048  # admit no more requests to a pass that has this many tokens
_MAX_STATES = 8 * MAX_RUNNING


class TreeDecoder:
    """Runs all requests, prompts and continuations alike, as one pass over their distinct uncached tokens."""

    def __init__(
        self, model: Any, fast: FastPath, cache_tokens: int, dtype: torch.dtype, varlen_width: int | None
    ) -> None:
        assert fast.head is not None
        self._model = model
        self._device = model.device
        self._rule = fast.head
        self._long_after = fast.long_after
        self._varlen_width = varlen_width
        self.cache = PrefixCache(cache_tokens)
        self.states = _state_cache(model, cache_tokens, dtype)
        self._max_running = MAX_RUNNING if self.states is None else min(MAX_RUNNING, self.states.capacity)
        self.takes_drafts = self.states is None and fast.long_after is None  # neither can go back a token
        self.computed = 0  # tokens, ever

    def clear(self) -> None:
        self.cache.clear()
        if self.states is not None:
            self.states.clear()

    def release(self, generation: Generation) -> None:
        self.cache.touch(generation.state.slots)
        if self.states is not None:
            self.states.keep_for_next_turn(generation.state.slots.item(-1))

    def advance(self, running: list[Generation], queue: deque[Generation]) -> Tensor:
        for generation in [each for each in running if each.turns_long(self._long_after)]:
            running.remove(generation)
            self.release(generation)
            queue.appendleft(generation)
        batch = _Pass(self.cache, self.states)
        promised = sum(each.longest - each.length - 1 for each in running)  # slots that they may need after this pass
        has_room = promised + sum(1 + len(each.draft) for each in running) <= self.cache.available
        for generation in running:
            if not has_room:
                generation.draft = ()
            self._drop_wrong_draft(generation)
            for token in (generation.ids[-1], *generation.draft):
                batch.extend(generation.state, token)
        while queue and len(batch.ends) < self._max_running and len(batch.tokens) < _PREFILL_TOKENS:
            generation = queue[0]
            root = LONG_ROOT if generation.is_long(self._long_after) else ROOT
            found = self.cache.find(root, generation.tokens)
            if not self._make_room(promised + generation.longest - len(found) - 1, found, running):
                if running:
                    break
                raise InputError(
                    f"sampler.cache_gb holds {self.cache.capacity} tokens, and one request needs "
                    f"{generation.longest}. Raise it, or lower rollout.max_context_tokens."
                )
            running.append(queue.popleft())
            generation.state = batch.begin(generation, root, found)
            promised += generation.longest - generation.length - 1
        return self._run(batch)

    def _drop_wrong_draft(self, generation: Generation) -> None:
        """Its tokens stay in the cache, which can evict only what has been touched."""
        path = generation.state
        if path.length >= generation.length:
            self.cache.touch(path.slots)
            path.length = generation.length - 1

    def _make_room(self, wanted: int, found: list[int], running: list[Generation]) -> bool:
        if wanted > self.cache.available:
            evicted = self.cache.evict(
                wanted, keep=[np.array(found, np.int64), *(each.state.slots for each in running)]
            )
            if self.states is not None:
                self.states.forget(evicted)
        return wanted <= self.cache.available

    def _run(self, batch: _Pass) -> Tensor:
        device = self._device
        self.computed += len(batch.tokens)
        store = functools.partial(self.cache.store, torch.tensor(batch.slots, device=device))
        layout = TreeLayout(batch.chains, self.cache.size, device, store, batch.snapshots(), self._varlen_width)
        tokens = torch.tensor(batch.tokens, device=device)
        long = torch.tensor(batch.long, device=device) if any(batch.long) else None
        ends, places = np.unique(batch.ends, return_inverse=True)  # a group's members often have the same tokens
        hidden = run_tree(self._model, tokens, layout, torch.from_numpy(ends).to(device), long)
        output = self._model.get_output_embeddings()(hidden)
        return self._rule(output.index_select(0, torch.from_numpy(places).to(device)))


def _state_cache(model: Any, cache_tokens: int, dtype: torch.dtype) -> StateCache | None:
    """A recurrent layer gets the memory that an attention layer's keys and values may take."""
    layers = recurrent_layers(model)
    if not layers:
        return None
    config = model.config.get_text_config()
    budget = cache_tokens * 2 * config.num_key_value_heads * config.head_dim * dtype.itemsize
    return StateCache(min(max(1, budget // state_bytes(layers[0], dtype)), _MAX_STATES))


class _Pass:
    """The tokens of one forward pass."""

    def __init__(self, cache: PrefixCache, states: StateCache | None) -> None:
        self._cache = cache
        self._states = states
        self._rows: dict[int, int] = {}  # slot -> index in tokens
        self._shared: list[int] = []  # slots from which later requests are likely to continue
        self.tokens: list[int] = []
        self.slots: list[int] = []
        self.long: list[bool] = []
        self.chains: list[Chain] = []
        self.ends: list[int] = []  # the index of each token whose logits are wanted

    def begin(self, generation: Generation, root: int, found: list[int]) -> _Path:
        """Add a request whose first tokens are cached in the slots `found`."""
        tokens = generation.tokens
        slots = found + self._cache.insert(found[-1] if found else root, tokens[len(found) :])
        path = _Path(np.empty(generation.longest, np.int64), len(slots), long=root == LONG_ROOT)
        path.room[: path.length] = slots
        start = min(len(found), len(slots) - 1)
        if self._states is not None:
            start = self._back_to_a_state(self._states, slots, start)
        self._add(path, tokens[start:], slots[start:])
        return path

    def extend(self, path: _Path, token: int) -> None:
        parent = path.room.item(path.length - 1)
        slots = self._cache.find(parent, (token,)) or self._cache.insert(parent, (token,))
        path.room[path.length] = slots[0]
        path.length += 1
        self._add(path, (token,), slots)

    def snapshots(self) -> Snapshots | None:
        if self._states is None:
            return None
        continued = [path.item(-count - 1) for path, count in self.chains if len(path) > count]
        shared = [slot for slot in self._shared if slot in self._rows]
        return self._states.plan(continued, [self.slots[end] for end in self.ends], shared)

    def _back_to_a_state(self, states: StateCache, slots: list[int], cached: int) -> int:
        """Recurrent layers can continue only from a saved state, or from a token of this pass."""
        start = cached
        while start and slots[start - 1] not in states and slots[start - 1] not in self._rows:
            start -= 1
        if cached:
            self._shared.append(slots[cached - 1])  # where prompts part, as after a system prompt
        if not (start and states.ends_a_reply(slots[start - 1])):
            self._shared += slots[-2:-1]  # for the members of its group that come later
        return start

    def _add(self, path: _Path, tokens: Ids, slots: list[int]) -> None:
        """Logits are not cached, so a request's last token is run even if it is, unless this pass already has it."""
        if slots[-1] not in self._rows:
            self._rows.update(zip(slots, range(len(self.tokens), len(self.tokens) + len(slots)), strict=True))
            self.tokens += tokens
            self.slots += slots
            self.long += [path.long] * len(slots)
            self.chains.append(Chain(path.slots, len(slots)))
        self.ends.append(self._rows[slots[-1]])


@dataclass(slots=True)
class _Path:
    """The cache slots of a running request's tokens."""

    room: np.ndarray
    length: int
    long: bool

    @property
    def slots(self) -> np.ndarray:
        return self.room[: self.length]
