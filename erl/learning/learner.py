"""The policy, its reference and its critic, with their optimisers."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from erl.config.schema import Config
from erl.learning import lora
from erl.learning.fingerprint import weights_fingerprint
from erl.learning.losses import LossSettings, policy_loss, value_loss
from erl.learning.networks import Critic, Policy, enable_checkpointing
from erl.learning.optimizer import Optimizer
from erl.learning.packing import Packing
from erl.learning.passes import Passes, Update
from erl.learning.teachers import AnotherModel, MovingAverage, StartingModel, Teacher, vocabulary_of
from erl.learning.zero import ZeroOptimizer
from erl.models.export import Exporter, ServedChat, distinct_state
from erl.models.fast_path import enable_fast_path
from erl.models.loading import arithmetic_dtype, freeze, freeze_towers, load_model
from erl.models.locate import check_trainable
from erl.models.shards import Shard, StoredTensors, write_together
from erl.system.ranks import Ranks
from erl.types import Sample


@dataclasses.dataclass(frozen=True)
class Setup:
    zero_stage: int | None = None  # None: no DeepSpeed
    gradient_checkpointing: bool = False
    reference: bool = False
    critic: bool = False
    moments: bool = True  # False: the learner only scores and exports, and needs no state of the optimiser
    vllm_context: int | None = None  # the longest input of the vLLM engine that samples, if one does


class Learner:
    """Starts from the model at `path`, or continues from a `checkpoint` of a run that did. All calls are collective."""

    def __init__(self, path: str, config: Config, ranks: Ranks, setup: Setup, checkpoint: Path | None = None) -> None:
        self._path = path
        self._config = config
        self._ranks = ranks
        self._setup = setup
        self.before_change: Callable[[], None] = lambda: None  # called before the memory under `shards` is written to
        dtype = arithmetic_dtype(config.model, ranks.device)
        self._settings = LossSettings.of(config.algorithm)
        check_trainable(path)
        self.model = load_model(path, config.model)
        self._exporter = Exporter(self.model, path, config.model)
        self.origin = weights_fingerprint(self.model)
        self._fast = enable_fast_path(self.model, "learner", setup.vllm_context)
        shared = Packing.SHARED if config.train.share_prefixes else Packing.UNSHARED
        packing = shared if self._fast.tree else Packing.PADDED
        wanted = config.rollout.max_context_tokens
        context = min(wanted, getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or wanted)
        self._passes = Passes(ranks, packing, config.train.micro_batch_tokens, self._fast.long_after, context)

        self._adapter = self._make_trainable(self.model)
        self.optimizers = {"policy": self._optimize("policy", Policy(self.model, self._fast, dtype), checkpoint)}
        if setup.critic:
            backbone = self._another_model()
            self._make_trainable(backbone)
            self.optimizers["critic"] = self._optimize("critic", Critic(backbone, dtype), checkpoint)
        self._reference = None
        if setup.reference and self._adapter is None:
            reference = self._another_model()
            freeze(reference, dtype)
            self._reference = Policy(reference, self._fast, dtype).to(ranks.device)
        self.teacher = self._open_teacher(dtype, checkpoint) if config.algorithm.weights.teacher else None

    def logprobs(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        return self._passes.score(self.optimizers["policy"].forward, samples)

    def reference_logprobs(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        if self._reference is not None:
            return self._passes.score(self._reference, samples)
        with lora.adapter_off(self.model):
            return self.logprobs(samples)

    def likeliest(self, samples: Sequence[Sample], count: int) -> list[np.ndarray]:
        """The policy's likeliest tokens, as [targets, count] for each sample. Every sample must have a target."""
        network = functools.partial(self.optimizers["policy"].forward, likeliest=min(count, vocabulary_of(self.model)))
        return [ids.astype(np.int64) for ids in self._passes.score(network, samples)]

    def values(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        return self._passes.score(self.optimizers["critic"].forward, samples)

    def update(self, samples: Sequence[Sample], tokens: int, rate: float) -> Update:
        def loss(batch: Any, logprobs: Tensor, entropy: Tensor) -> Any:
            return policy_loss(batch, self._settings, logprobs, entropy)

        self.before_change()
        return self._passes.update(self.optimizers["policy"], loss, samples, tokens, rate)

    def update_critic(self, samples: Sequence[Sample], tokens: int, rate: float) -> Update:
        def loss(batch: Any, values: Tensor) -> Any:
            return value_loss(batch, self._settings, values)

        self.before_change()
        return self._passes.update(self.optimizers["critic"], loss, samples, tokens, rate)

    def weights(self, *, checkpoint_format: bool) -> Iterator[tuple[str, Tensor]]:
        """The policy's whole weights, one at a time, with any adapter merged in.

        In checkpoint format they are all that an export holds. Otherwise they are the parameters, for a model that was
        loaded from the same folder, and so has the same buffers.
        """
        optimizer = self.optimizers["policy"]
        if checkpoint_format:
            return self._exporter.tensors(lora.merged_weights(self.model, distinct_state(self.model), optimizer))
        return lora.merged_weights(self.model, self.model.named_parameters(), optimizer)

    def shards(self) -> dict[str, list[Shard]]:
        """This rank's part of a checkpoint, by the stem of its files: views, valid until `before_change` is called."""
        shards = {role: optimizer.shards() for role, optimizer in self.optimizers.items()}
        if isinstance(self.teacher, MovingAverage):
            shards["teacher"] = self.teacher.shards()
        return shards

    def records(self) -> dict[str, Any]:
        """The rest of a checkpoint, by the name of its JSON file. It is the same on every rank."""
        records: dict[str, Any] = {"optimizers.json": {role: each.steps for role, each in self.optimizers.items()}}
        if isinstance(self.teacher, AnotherModel):
            records["teacher.json"] = self.teacher.identity
        return records

    def export_model(self, folder: Path, chat: ServedChat) -> None:
        """A plain Hugging Face folder, in float32: bfloat16 would round small updates away."""
        write_together(self._ranks, folder, "model", self.weights(checkpoint_format=True))
        self._ranks.on_first(lambda: self._exporter.describe(folder, chat))

    def export_adapter(self, folder: Path) -> None:
        self._adapter.base_model_name_or_path = self._path  # which may itself be an adapter
        write_together(
            self._ranks, folder, "adapter_model", lora.adapter_weights(self.model, self.optimizers["policy"])
        )
        self._ranks.on_first(lambda: self._adapter.save_pretrained(folder))

    def close(self) -> None:
        for optimizer in self.optimizers.values():
            optimizer.close()

    def _open_teacher(self, dtype: torch.dtype, checkpoint: Path | None) -> Teacher:
        if self._config.algorithm.teacher == "frozen":
            return StartingModel(self.reference_logprobs)
        if self._config.algorithm.teacher == "average":
            network = Policy(self._another_model(), self._fast, dtype)
            return MovingAverage(network, self._passes, self._weights_to_average, checkpoint)
        return AnotherModel(self._path, vocabulary_of(self.model), self._config, self._passes, checkpoint)

    def _weights_to_average(self) -> Iterator[tuple[str, Tensor]]:
        self.before_change()
        return self.weights(checkpoint_format=False)

    def _another_model(self) -> Any:
        model = load_model(self._path, self._config.model)
        self._fast.apply(model)
        return model

    def _make_trainable(self, model: Any) -> Any:
        """Returns the adapter's config, if there is one."""
        freeze_towers(model)
        adapter = None
        if self._config.model.lora_rank:
            adapter = lora.add_adapter(model, self._config.model, self._config.seed, announce=model is self.model)
        if self._setup.gradient_checkpointing:
            enable_checkpointing(model)
        return adapter

    def _optimize(self, role: str, network: nn.Module, checkpoint: Path | None) -> Optimizer:
        stored = None if checkpoint is None else StoredTensors(checkpoint, role)
        for name, parameter in network.named_parameters():
            if parameter.requires_grad:
                # A copy also detaches it from the mapped file, whose alignment changes how sums are rounded.
                parameter.data = (parameter.data if stored is None else stored[name]).contiguous().clone()
        if self._setup.zero_stage is None:
            optimizer = Optimizer(network, self._config.train, self._ranks.device, self._setup.moments)
        else:
            optimizer = ZeroOptimizer(network, self._config.train, self._ranks, self._setup.zero_stage)
        if checkpoint is not None and self._setup.moments:
            optimizer.restore(json.loads((checkpoint / "optimizers.json").read_text())[role], stored)
        return optimizer
