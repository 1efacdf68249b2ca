"""The policy, its reference and its critic, with their optimisers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from erl.config.schema import Config
from erl.learning import lora
from erl.learning.frozen import Frozen, Parked, Sharded
from erl.learning.losses import Loss, policy_loss, value_loss
from erl.learning.networks import Critic, Policy, recompute_layers
from erl.learning.optimizer import Optimizer, Values
from erl.learning.packing import Packing
from erl.learning.passes import Passes, by_sample, first_targets
from erl.learning.teachers import AnotherModel, MovingAverage, vocabulary_of
from erl.learning.zero import ZeroOptimizer
from erl.models.fast_path import enable_fast_path, varlen_width
from erl.models.kernels.casts import cast_for_good, cast_once
from erl.models.kernels.fusion import fusing
from erl.models.loading import arithmetic_dtype, freeze_towers, load_tokenizer
from erl.models.locate import check_trainable
from erl.models.matchers import Grammars
from erl.models.weights.export import Exporter, ServedChat, distinct_state
from erl.models.weights.shards import LowRank, Shard, StoredTensors, write_together
from erl.models.weights.starting_weights import StartingWeights, starting_weights
from erl.system.cuda import to_host
from erl.system.processes.ranks import Ranks
from erl.types import Sample


@dataclasses.dataclass(frozen=True)
class Setup:
    zero_stage: int | None = None  # None: no DeepSpeed
    recomputed_layers: int = 0  # in the backward pass
    reference: bool = False
    critic: bool = False
    moments: bool = True  # False: the learner only scores and exports, and needs no state of the optimiser
    vllm_context: int | None = None  # the longest input of the vLLM engine that samples, if one does


@dataclasses.dataclass(frozen=True)
class Update:
    grad_norm: float  # before clipping; not finite if the step was dropped
    sums: Counter[str]  # of `Loss.sums` over all ranks
    first_weights: np.ndarray  # [samples] `Loss.weights` at each sample's first target
    outputs: list[np.ndarray]  # the network's first at each sample's targets, before the step
    total_tokens: int
    computed_tokens: int


class Learner:
    """Starts from the model at `path`, or continues from a `checkpoint` of a run that did. All calls are collective."""

    def __init__(self, path: str, config: Config, ranks: Ranks, setup: Setup, checkpoint: Path | None = None) -> None:
        self._path = path
        self._config = config
        self._ranks = ranks
        self._setup = setup
        self._shortenings = 0
        self._dtype = arithmetic_dtype(config.model, ranks.device)
        self._is_sharded = setup.zero_stage == 3 and ranks.size > 1
        check_trainable(path)
        start = starting_weights(path, config.model, self._dtype, whole=not self._is_sharded)
        self.model = start.model
        self._exporter = Exporter(self.model, path, config.model)
        self.origin = start.fingerprint()
        self._fast = enable_fast_path(self.model, "learner", setup.vllm_context)
        self._passes = self._make_passes()

        self._adapter = self._make_trainable(self.model)
        policy = Policy(self.model, self._fast, self._dtype)
        self.optimizers = {"policy": self._optimize("policy", policy, start, checkpoint)}
        self._casts = config.train.cast_once and self._dtype != torch.float32 and setup.zero_stage != 3
        if self._casts and self._adapter is not None:  # or every pass that scores would cast it
            cast_for_good(self.model.get_output_embeddings(), self._dtype)
        if setup.critic:
            start = self._another_model(whole=not self._is_sharded)
            self._make_trainable(start.model)
            self.optimizers["critic"] = self._optimize("critic", Critic(start.model, self._dtype), start, checkpoint)
        self._reference = None
        if setup.reference and self._adapter is None:
            start = self._another_model(whole=not self._is_sharded)
            self._reference = self._frozen_kind()(start, self._fast, self._dtype, self._passes)
        self._teacher = self._open_teacher(checkpoint) if config.algorithm.weights.teacher else None

    @property
    def revision(self) -> int:
        """It grows whenever the policy's weights change."""
        return self.optimizers["policy"].steps + self._shortenings

    @property
    def is_untrained(self) -> bool:
        """Whether the policy is still the reference."""
        return not self.optimizers["policy"].steps

    def logprobs(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        return self._passes.score(self.optimizers["policy"].forward, samples)

    def reference_logprobs(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        if self._reference is not None:
            return self._reference.logprobs(samples)
        with lora.adapter_off(self.model):
            return self.logprobs(samples)

    def teacher_logprobs(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        return self.reference_logprobs(samples) if self._teacher is None else self._teacher.logprobs(samples)

    def likeliest(self, samples: Sequence[Sample], count: int) -> list[np.ndarray]:
        """The policy's likeliest tokens, as [targets, count] for each sample. Every sample must have a target."""
        network = functools.partial(self.optimizers["policy"].forward, likeliest=min(count, vocabulary_of(self.model)))
        return [ids.astype(np.int64) for ids in self._passes.score(network, samples)]

    def values(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        return self._passes.score(self.optimizers["critic"].forward, samples)

    def update(self, samples: Sequence[Sample], tokens: int, rate: float) -> Update:
        return self._update(self.optimizers["policy"], policy_loss, samples, tokens, rate)

    def shorten_update(self, rate: float) -> None:
        """Make the policy's last update one of this lower rate."""
        self.optimizers["policy"].shorten(rate)
        self._shortenings += 1

    def update_critic(self, samples: Sequence[Sample], tokens: int, rate: float) -> Update:
        return self._update(self.optimizers["critic"], value_loss, samples, tokens, rate)

    def end_step(self) -> None:
        """The policy has had a step's updates."""
        if isinstance(self._teacher, MovingAverage):
            self._teacher.follow()

    def weights(self, *, checkpoint_format: bool, merged: bool = True) -> Iterator[tuple[str, Tensor]]:
        """The policy's whole weights, one at a time. Any adapter is merged in, or else left out.

        In checkpoint format they are all that an export holds. Otherwise they are the parameters, for a model that was
        loaded from the same folder, and so has the same buffers.
        """
        optimizer = self.optimizers["policy"]
        state = distinct_state(self.model) if checkpoint_format else self.model.named_parameters()
        if merged:
            weights = lora.merged_weights(self.model, state, optimizer, self._dtype)
        else:
            weights = lora.base_weights(state, optimizer)
        return self._exporter.tensors(weights) if checkpoint_format else weights

    def adapter(self, *, checkpoint_format: bool = False) -> dict[str, LowRank] | None:
        """By the name of each weight. None unless all that is trained is an adapter on linear layers."""
        adapter = lora.low_rank_changes(self.model, self.optimizers["policy"])
        return self._exporter.adapter(adapter) if adapter and checkpoint_format else adapter

    def shards(self) -> dict[str, list[Shard]]:
        """This rank's part of a checkpoint, by the stem of its files: views, valid until the next update."""
        shards = {role: optimizer.shards() for role, optimizer in self.optimizers.items()}
        if isinstance(self._teacher, MovingAverage):
            shards["teacher"] = self._teacher.shards()
        return shards

    def records(self) -> dict[str, Any]:
        """The rest of a checkpoint, by the name of its JSON file. It is the same on every rank."""
        records: dict[str, Any] = {"optimizers.json": {role: each.steps for role, each in self.optimizers.items()}}
        if isinstance(self._teacher, AnotherModel):
            records["teacher.json"] = self._teacher.identity
        return records

    def export_model(self, folder: Path, chat: ServedChat) -> None:
        """A plain Hugging Face folder, in float32: bfloat16 would round small updates away."""
        write_together(self._ranks, folder, "model", self.weights(checkpoint_format=True))
        self._ranks.on_first(lambda: self._exporter.describe(folder, chat, self._dtype))

    def export_adapter(self, folder: Path) -> None:
        self._adapter.base_model_name_or_path = self._path  # which may itself be an adapter
        write_together(
            self._ranks, folder, "adapter_model", lora.adapter_weights(self.model, self.optimizers["policy"])
        )
        self._ranks.on_first(lambda: self._adapter.save_pretrained(folder))

    def close(self) -> None:
        for optimizer in self.optimizers.values():
            optimizer.close()

    def _update(
        self, optimizer: Optimizer, loss_of: Callable[..., Loss], samples: Sequence[Sample], tokens: int, rate: float
    ) -> Update:
        """One optimiser step on the summed loss divided by `tokens`. At least one sample must have a target."""
        assignment = self._passes.assign(samples)
        passes = []
        results = []  # read only at the end, so that the host prepares a pass while the device runs the one before
        with cast_once(optimizer.network, self._dtype) if self._casts else contextlib.nullcontext():
            for rows, batch, last in self._passes.own("updating", assignment, samples):
                with fusing(self._passes.fused):
                    outputs = optimizer.forward(batch)
                    loss = loss_of(batch, self._config.algorithm, *outputs)
                    optimizer.backward(loss.total / tokens, last)
                if rows:
                    passes.append((rows, first_targets(batch), list(loss.sums)))
                    totals = torch.stack([value.float() for value in loss.sums.values()])
                    results += [totals, loss.weights.detach(), outputs[0].detach()]
        norm = optimizer.step(rate)
        sums: Counter[str] = Counter()
        weights = np.zeros(len(samples))
        own: dict[int, np.ndarray] = {}
        read = iter(to_host(results))
        for rows, firsts, names in passes:
            values, token_weights, output = itertools.islice(read, 3)
            sums.update(dict(zip(names, values.tolist(), strict=True)))
            weights[[row.index for row in rows]] = token_weights[firsts]
            own |= by_sample(output, rows, firsts)
        parts = self._ranks.gather((sums, weights))
        sums = Counter()
        for part, _ in parts:
            sums.update(part)
        weights = np.sum([part for _, part in parts], 0)
        scores = self._passes.gathered(own, samples)
        return Update(norm, sums, weights, scores, assignment.total_tokens, assignment.computed_tokens)

    def _make_passes(self) -> Passes:
        train = self._config.train
        device = self._ranks.device
        architecture = self.model.config.get_text_config()
        wanted = self._config.rollout.max_context_tokens
        return Passes(
            self._ranks,
            packing=Packing.of(tree=self._fast.tree, share_prefixes=train.share_prefixes),
            budget=train.micro_batch_tokens,
            long_after=self._fast.long_after,
            context=min(wanted, getattr(architecture, "max_position_embeddings", None) or wanted),
            varlen_width=varlen_width(self.model, device, self._dtype) if train.varlen and self._fast.tree else None,
            fused=device.type == "cuda" if train.compile == "auto" else bool(train.compile),
            grammars=Grammars(functools.partial(load_tokenizer, self._path, self._config.model)),
        )

    def _frozen_kind(self) -> type[Frozen]:
        if self._is_sharded:
            return Sharded
        return Parked if self._config.train.offload_reference and self._ranks.device.type == "cuda" else Frozen

    def _open_teacher(self, checkpoint: Path | None) -> MovingAverage | AnotherModel | None:
        """None where the reference teaches."""
        if self._config.algorithm.teacher == "frozen":
            return None
        if self._config.algorithm.teacher == "average":
            network = Policy(self._another_model(whole=True).model, self._fast, self._dtype)
            weights = functools.partial(self.weights, checkpoint_format=False)
            return MovingAverage(network, self._passes, weights, checkpoint)
        vocabulary = vocabulary_of(self.model)
        return AnotherModel(self._path, vocabulary, self._config, self._passes, self._frozen_kind(), checkpoint)

    def _another_model(self, *, whole: bool) -> StartingWeights:
        start = starting_weights(self._path, self._config.model, self._dtype, whole=whole)
        self._fast.apply(start.model)
        return start

    def _make_trainable(self, model: Any) -> Any:
        """Returns the adapter's config, if there is one."""
        freeze_towers(model)
        adapter = None
        if self._config.model.lora_rank:
            adapter = lora.add_adapter(model, self._config.model, self._config.seed, announce=model is self.model)
            if self._setup.zero_stage != 3:  # which shards all weights in one type
                lora.narrow_base(model, self._dtype)
        recompute_layers(model, self._setup.recomputed_layers)
        return adapter

    def _optimize(self, role: str, network: nn.Module, start: StartingWeights, checkpoint: Path | None) -> Optimizer:
        stored = None if checkpoint is None else StoredTensors(checkpoint, role)
        values = Values(start, stored)
        train = self._config.train
        if self._setup.zero_stage is None:
            optimizer = Optimizer(network, values, train, self._ranks.device, self._setup.moments)
        else:
            optimizer = ZeroOptimizer(network, values, train, self._ranks, self._setup.zero_stage, self._dtype)
        if checkpoint is not None and stored is not None and self._setup.moments:
            optimizer.restore(json.loads((checkpoint / "optimizers.json").read_text())[role], stored)
        return optimizer
