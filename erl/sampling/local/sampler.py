"""The sampler that needs nothing but transformers."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

import torch

from erl.models.fast_path import enable_fast_path
from erl.models.loading import autocast, freeze
from erl.models.weights.shards import Tensors
from erl.sampling.local.draw import draw
from erl.sampling.local.fused import checked_fused_pass
from erl.sampling.local.generation import Decoder, Generation
from erl.sampling.local.packed import pack_linears
from erl.sampling.local.plain_decoder import PlainDecoder, best_batching
from erl.sampling.local.tree_decoder import TreeDecoder, through_modules
from erl.sampling.protocol import Request
from erl.sampling.pump import PumpedSampler
from erl.types import Completion, Stop


class TransformersSampler(PumpedSampler):
    """Takes over `model`, a float32 copy of its own. Weights that arrive in its type may be shared with it."""

    reads_checkpoint_format = False

    def __init__(
        self, model: Any, device: torch.device, dtype: torch.dtype, cache_tokens: int, fused: bool = True
    ) -> None:
        super().__init__()
        fast = enable_fast_path(model, "sampler")
        batching = None if fast.tree else best_batching(model)
        first_name: dict[int, str] = {}
        self._aliases: dict[str, list[str]] = defaultdict(list)  # tied weights arrive once
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._aliases[first_name.setdefault(id(parameter), name)].append(name)
        freeze(model, dtype)
        model.to(device)
        self._device = device
        self._dtype = dtype
        self.fused = checked_fused_pass(model, fast, dtype) if fused else None
        self._joined = self.fused.joined if self.fused else []
        self._packed = pack_linears(model) if fused and self.fused is None else []
        self.decoder: Decoder
        if batching is None:
            self.decoder = TreeDecoder(model, self.fused or through_modules(model), fast, cache_tokens, dtype)
        else:
            self.decoder = PlainDecoder(model, cache_tokens, fast.long_after, batching)
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._queue: deque[Generation] = deque()
        self._running: list[Generation] = []
        self._version = 0

    def sleep(self) -> None:
        for joined in self._joined:
            joined.forget()
        for packed in self._packed:
            packed.forget()
        for parameter in self._parameters.values():
            parameter.data = parameter.new_empty(0)

    def load_weights(self, weights: Tensors, version: int) -> None:
        self.sleep()
        for joined in self._joined:
            joined.make_room()
        missing = set(self._aliases)
        for name, tensor in weights:
            missing.remove(name)
            for alias in self._aliases[name]:
                _load(self._parameters[alias], tensor)
        if missing:
            raise RuntimeError(f"The weight sync left out {sorted(missing)[:3]}.")
        self._version = version

    def close(self) -> None:
        self.sleep()

    def _add(self, number: int, request: Request) -> None:
        self._queue.append(Generation(number, request))

    def _clear(self, unfinished: list[int]) -> None:
        self._queue.clear()
        self._running.clear()
        self.decoder.clear()

    def _step(self) -> Iterable[tuple[int, Completion]]:
        with torch.inference_mode():
            with autocast(self._device, self._dtype):
                logits = self.decoder.advance(self._running, self._queue)
            batch = self._running
            self._running = []
            tokens, logprobs = draw(logits, [each.request for each in batch], [len(each.ids) for each in batch])
        for generation, token, logprob in zip(batch, tokens, logprobs, strict=True):
            generation.ids.append(token)
            generation.logprobs.append(logprob)
            stop = Stop.EOS if token in generation.request.stop_ids else Stop.LENGTH
            if stop is Stop.EOS or len(generation.ids) == generation.request.max_tokens:
                self.decoder.release(generation)
                yield (
                    generation.number,
                    Completion(tuple(generation.ids), tuple(generation.logprobs), stop, self._version),
                )
            else:
                self._running.append(generation)


def _load(parameter: torch.nn.Parameter, tensor: torch.Tensor) -> None:
    if parameter.numel():  # it has a place in a larger matrix
        parameter.data.copy_(tensor.detach())
    else:
        parameter.data = tensor.to(parameter.device, parameter.dtype)
