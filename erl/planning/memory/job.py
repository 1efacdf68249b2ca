"""What a plan is made for: a config, a model and a machine, and what follows from those alone."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

from erl.config.schema import Config
from erl.credit.estimators import estimator_of
from erl.models.shape import Shape
from erl.system.hardware import cpu_has_bfloat16, gpu_memory, host_memory
from erl.system.processes.launch import launched


@dataclass(frozen=True)
class Hardware:
    ranks: int
    memory: int  # bytes for each rank
    gpu: bool
    host_memory: int | None = None  # bytes for each rank beside its GPU, where that is known

    @classmethod
    def here(cls, ranks: int) -> Hardware:
        on_this_node = int(os.environ.get("LOCAL_WORLD_SIZE", min(ranks, len(gpu_memory()) or ranks)))
        host_share = host_memory() // on_this_node
        if gpu_memory():
            return cls(ranks, min(gpu_memory()), gpu=True, host_memory=host_share)
        return cls(ranks, host_share, gpu=False)


def rank_count(config: Config) -> int:
    """How many ranks a command has, or will start."""
    if launched():
        return int(os.environ.get("WORLD_SIZE", 1))
    if config.train.ranks != "auto":
        return config.train.ranks
    if config.train.zero_stage == "none":
        return 1
    return max(1, len(gpu_memory()))


@dataclass(frozen=True)
class Job:
    config: Config
    shape: Shape
    hardware: Hardware
    teacher: Shape | None = None  # of the model that `algorithm.teacher` names
    evaluating: bool = False  # and not training

    @property
    def learns(self) -> bool:
        return not (self.evaluating or self.config.algorithm.lessons_only)

    @property
    def width(self) -> int:
        """Bytes of a number in the arithmetic."""
        dtype = self.config.model.dtype
        if dtype == "auto":
            return 2 if self.hardware.gpu or cpu_has_bfloat16() else 4
        return 2 if dtype == "bfloat16" else 4

    @property
    def context(self) -> int:
        wanted = self.config.rollout.max_context_tokens
        return min(wanted, self.shape.positions or wanted)

    @property
    def pass_tokens(self) -> int:
        """A row is never cut, so a pass may be as long as the context."""
        return max(self.config.train.micro_batch_tokens, self.context)

    @functools.cached_property
    def trained(self) -> int:
        """Parameters, in each of the networks."""
        rank = self.config.model.lora_rank
        return self.shape.adapter_parameters(rank) if rank else self.shape.parameters

    @property
    def networks(self) -> int:
        return 2 if self.has_critic else 1

    @property
    def has_critic(self) -> bool:
        algorithm = self.config.algorithm
        return self.learns and not algorithm.supervised and estimator_of(algorithm).needs_critic

    @property
    def has_reference(self) -> bool:
        algorithm = self.config.algorithm
        penalises = algorithm.kl > 0 and bool(self.config.env.played)
        teaches = algorithm.weights.teacher > 0 and algorithm.teacher == "frozen"
        return self.learns and not algorithm.supervised and (penalises or teaches)

    @property
    def has_average(self) -> bool:
        """Whether the teacher is the policy's moving average."""
        return self.learns and self.config.algorithm.teacher == "average"

    @property
    def has_frozen_reflector(self) -> bool:
        algorithm = self.config.algorithm
        return self.learns and algorithm.name == "erl" and algorithm.reflector == "frozen"

    @property
    def has_frozen_sampler(self) -> bool:
        """Whether the starting model reflects or revises."""
        revises = self.learns and self.config.revises and not self.config.algorithm.served_reviser
        return self.has_frozen_reflector or revises

    @property
    def backend(self) -> str:
        if self.config.sampler.url:
            return "server"
        if self.config.sampler.backend == "auto":
            return "vllm" if self.hardware.gpu else "transformers"
        return self.config.sampler.backend

    @property
    def samples_here(self) -> bool:
        samples = self.evaluating or not self.config.algorithm.supervised or self.config.eval.every > 0
        return samples and self.backend != "server"
