"""The sampler that needs nothing but transformers."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

import torch

from erl.models.fast_path import enable_fast_path, varlen_width
from erl.models.loading import autocast, freeze
from erl.models.masks import masked, ruled_out, stacked
from erl.models.matchers import Grammars
from erl.models.weights.shards import Tensors
from erl.sampling.local.drafts import Drafts
from erl.sampling.local.draw import draw
from erl.sampling.local.generation import MAX_RUNNING, Decoder, Generation, forced_logits
from erl.sampling.local.plain_decoder import PlainDecoder, best_batching
from erl.sampling.local.products import fast_products, plain_products
from erl.sampling.local.tree_decoder import TreeDecoder
from erl.sampling.protocol import Request, Trained
from erl.sampling.pump import PumpedSampler
from erl.types import Completion, Ids, Stop


class TransformersSampler(PumpedSampler):
    """Takes over `model`, a float32 copy of its own. Weights that arrive in its type may be shared with it."""

    def __init__(
        self,
        model: Any,
        device: torch.device,
        dtype: torch.dtype,
        cache_tokens: int,
        fused: bool = True,
        grammars: Grammars | None = None,
        drafts: bool = True,
    ) -> None:
        super().__init__()
        self._model = model
        self._device = device
        self._dtype = dtype
        self._grammars = grammars
        self._fast = enable_fast_path(model, "sampler")
        self._batching = None if self._fast.tree else best_batching(model)
        first_name: dict[int, str] = {}
        self._aliases: dict[str, list[str]] = defaultdict(list)  # tied weights arrive once
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._aliases[first_name.setdefault(id(parameter), name)].append(name)
        freeze(model, dtype)
        model.to(device)
        takes_varlen = fused and self._fast.tree and device.type == "cpu"  # a GPU's kernel would copy the cache
        self._varlen_width = varlen_width(model, device, dtype) if takes_varlen else None
        self.products = fast_products(model, self._trial_logits, dtype) if fused else plain_products(model)
        self.decoder = self._decoder(cache_tokens)
        self._uses_drafts = drafts and self.decoder.takes_drafts
        self._drafts = Drafts(device.type)
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._names = {module: f"{name}.weight" for name, module in model.named_modules()}
        self._loaders = {name: functools.partial(_share, parameter) for name, parameter in self._parameters.items()}
        for product in self.products:
            for index, layer in enumerate(product.layers):
                self._loaders[self._names[layer]] = functools.partial(product.take, index)
        self._keeps_base = False  # the weights under an adapter, which never change
        self._queue: deque[Generation] = deque()
        self._running: list[Generation] = []
        self._version = 0

    def sleep(self) -> None:
        if not self._keeps_base:
            self.close()

    def follow(self, learner: Trained, version: int) -> None:
        adapter = learner.adapter()
        if adapter is None:
            self.load_weights(learner.weights(checkpoint_format=False), version)
            return
        if not self._keeps_base:
            self.load_weights(learner.weights(checkpoint_format=False, merged=False), version)
        self._keeps_base = self._device.type == "cpu"  # a card copies quickly, and needs the room for the update
        for product in self.products:
            product.adapt([adapter.pop(self._names[layer], None) for layer in product.layers])
        if adapter:
            raise RuntimeError(f"The sampler has no layer for the adapter of {sorted(adapter)[:3]}.")
        self._version = version

    def load_weights(self, weights: Tensors, version: int) -> None:
        """Under the names of the model in memory."""
        self.close()
        missing = set(self._aliases)
        for name, tensor in weights:
            missing.remove(name)
            for alias in self._aliases[name]:
                self._loaders[alias](tensor)
        if missing:
            raise RuntimeError(f"The weight sync left out {sorted(missing)[:3]}.")
        self._version = version

    def close(self) -> None:
        self._keeps_base = False
        for product in self.products:
            product.forget()
        for parameter in self._parameters.values():
            parameter.data = parameter.new_empty(0)

    def _decoder(self, cache_tokens: int) -> Decoder:
        if self._batching is None:
            return TreeDecoder(self._model, self._fast, cache_tokens, self._dtype, self._varlen_width)
        return PlainDecoder(self._model, cache_tokens, self._fast.long_after, self._batching)

    def _trial_logits(self) -> torch.Tensor:
        """After three prompts that begin alike, and after a further token each."""
        vocabulary = self._model.get_input_embeddings().weight.shape[0]
        rows = torch.randint(vocabulary, (3, 9), generator=torch.Generator().manual_seed(0))
        rows[:, :4] = rows[0, :4].clone()
        with torch.inference_mode(), autocast(self._device, self._dtype):
            return forced_logits(self._decoder(rows.numel()), rows, (8, 8, 8), steps=2)

    def _add(self, number: int, request: Request) -> None:
        generation = Generation(number, request)
        if request.constraint is not None:
            assert self._grammars is not None
            generation.matcher = self._grammars.start(request.constraint)
        self._queue.append(generation)

    def _clear(self, unfinished: list[int]) -> None:
        self._queue.clear()
        self._running.clear()
        self.decoder.clear()
        self._drafts = Drafts(self._device.type)  # drafts change how sums are rounded, so none outlives its session

    def _step(self) -> Iterable[tuple[int, Completion]]:
        for generation in self._running:
            generation.draft = self._draft_for(generation)
        with torch.inference_mode():
            with autocast(self._device, self._dtype):
                logits = self.decoder.advance(self._running, self._queue)
            batch = self._running
            self._running = []
            rows = [each for each in batch for _ in range(1 + len(each.draft))]
            places = [len(each.ids) + ahead for each in batch for ahead in range(1 + len(each.draft))]
            drawn = zip(*draw(_constrained(logits, rows), [each.request for each in rows], places), strict=True)
        for generation in batch:
            self._take(generation, list(itertools.islice(drawn, 1 + len(generation.draft))))
            token = generation.ids[-1]
            stop = Stop.EOS if token in generation.request.stop_ids else Stop.LENGTH
            if stop is Stop.EOS or len(generation.ids) == generation.request.max_tokens:
                self.decoder.release(generation)
                yield (
                    generation.number,
                    Completion(tuple(generation.ids), tuple(generation.logprobs), stop, self._version),
                )
            else:
                if generation.matcher is not None:
                    generation.matcher.advance(token)
                self._running.append(generation)

    def _draft_for(self, generation: Generation) -> Ids:
        if not self._uses_drafts or generation.matcher is not None:
            return ()
        request = generation.request
        running = len(self._running)
        room = min(request.max_tokens - len(generation.ids), MAX_RUNNING // running) - 1
        return self._drafts.after(generation.ids, room, request.stop_ids, running)

    def _take(self, generation: Generation, drawn: list[tuple[int, float]]) -> None:
        """Its tokens and their log-probabilities, up to the first that is not its draft's. No draft ends a reply."""
        for (token, logprob), guess in zip(drawn, (*generation.draft, None), strict=True):
            generation.ids.append(token)
            generation.logprobs.append(logprob)
            self._drafts.observe(generation.ids)
            if token != guess:
                break
        generation.draft = ()


def _constrained(logits: torch.Tensor, batch: list[Generation]) -> torch.Tensor:
    masks = [None if each.matcher is None else each.matcher.mask() for each in batch]
    return masked(logits.float(), ruled_out(stacked(masks, logits.device), logits.shape[1])) if any(masks) else logits


def _share(parameter: torch.nn.Parameter, tensor: torch.Tensor) -> None:
    parameter.data = tensor.to(parameter.device, parameter.dtype)
