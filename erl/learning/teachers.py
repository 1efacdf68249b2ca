"""The networks that `algorithm.teacher` may name beside the reference. All calls are collective."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from erl.config.schema import Config
from erl.errors import InputError
from erl.learning.frozen import Frozen, Sharded
from erl.learning.networks import Policy
from erl.learning.packing import Packing
from erl.learning.passes import Passes
from erl.learning.sharding import own_part
from erl.models.fast_path import enable_fast_path
from erl.models.loading import arithmetic_dtype, load_tokenizer
from erl.models.locate import blaming_the_teacher, locate_teacher
from erl.models.weights.shards import Shard, StoredTensors, Tensors
from erl.models.weights.starting_weights import starting_weights
from erl.types import Sample

PACE = 0.05  # of the way to the policy, at each step
_STEM = "teacher"


class MovingAverage:
    """Of the policy's whole weights, with any adapter merged in. In float32, as bfloat16 would round its moves away."""

    def __init__(
        self, network: Policy, passes: Passes, policy_weights: Callable[[], Tensors], checkpoint: Path | None
    ) -> None:
        self._network = network.requires_grad_(False).to(passes.ranks.device)
        self._passes = passes
        self._policy_weights = policy_weights
        self._weights = dict(network.model.named_parameters())
        start = policy_weights()
        if checkpoint is not None and any(checkpoint.glob(f"{_STEM}*.safetensors")):  # a branch's parent may have none
            stored = StoredTensors(checkpoint, _STEM)
            start = ((name, stored[name]) for name in self._weights)
        for name, weight in start:
            self._weights[name].data = weight.to(passes.ranks.device, copy=True)

    def logprobs(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        return self._passes.score(self._network, samples)

    def follow(self) -> None:
        for name, weight in self._policy_weights():
            self._weights[name].lerp_(weight, PACE)

    def shards(self) -> list[Shard]:
        weights = (Shard(name, tuple(each.shape), 0, each.view(-1)) for name, each in self._weights.items())
        return [part for whole in weights for part in own_part(whole, self._passes.ranks)]


class AnotherModel:
    def __init__(
        self,
        student_path: str,
        student_vocabulary: int,
        config: Config,
        passes: Passes,
        kind: type[Frozen],
        checkpoint: Path | None,
    ) -> None:
        path = locate_teacher(config.algorithm.teacher)
        dtype = arithmetic_dtype(config.model, passes.ranks.device)
        with blaming_the_teacher():
            _check_tokenizers(student_path, path, config)
            start = starting_weights(path, config.model, dtype, whole=kind is not Sharded)
            _check_vocabulary(start.model, student_vocabulary)
        self.identity = {"name": config.algorithm.teacher, "weights": start.fingerprint()}
        if checkpoint is not None:
            self._check_unchanged(checkpoint / f"{_STEM}.json")
        fast = enable_fast_path(start.model, "learner")
        packing = Packing.of(tree=fast.tree, share_prefixes=config.train.share_prefixes)
        passes = dataclasses.replace(passes, packing=packing, long_after=fast.long_after)
        self._frozen = kind(start, fast, dtype, passes)

    def logprobs(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        return self._frozen.logprobs(samples)

    def _check_unchanged(self, file: Path) -> None:
        """A branch may name another teacher."""
        stored = json.loads(file.read_text()) if file.is_file() else {}
        if stored.get("name") == self.identity["name"] and stored != self.identity:
            raise InputError(f"algorithm.teacher: its weights have changed since {file.parent} was saved.")


def _check_tokenizers(student_path: str, teacher_path: str, config: Config) -> None:
    """The teacher reads the student's own ids. It may know more tokens."""
    teachers = load_tokenizer(teacher_path, config.model).get_vocab()
    for token, number in sorted(load_tokenizer(student_path, config.model).get_vocab().items()):
        if teachers.get(token) != number:
            raise InputError(
                f"its tokenizer is not that of model.name: {token!r} is not token {number} there. "
                "Name a model of the same family."
            )


def _check_vocabulary(teacher: Any, student_vocabulary: int) -> None:
    vocabulary = vocabulary_of(teacher)
    if vocabulary < student_vocabulary:
        raise InputError(f"it scores {vocabulary} tokens, and model.name can sample {student_vocabulary}.")


def vocabulary_of(model: Any) -> int:
    return model.config.get_text_config().vocab_size
