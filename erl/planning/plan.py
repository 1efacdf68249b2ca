"""What a run will need of memory and disk, from the model's config alone. Imports no torch."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from erl.config.deepspeed import BUCKET_ELEMENTS, user_settings
from erl.config.schema import Config
from erl.credit.estimators import ESTIMATORS
from erl.models.shape import Shape
from erl.planning.hardware import Hardware
from erl.system.hardware import cpu_has_bfloat16

GB = 2**30
_USABLE = 0.9  # of a device, to leave room for fragmentation
_SAMPLING = 0.8  # of a GPU, filled up to by the sampler's cache


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    parameters: int
    context: int  # tokens
    backend: str  # vllm, server or transformers
    cache_tokens: int  # of the sampler
    zero_stage: int | None  # None: no DeepSpeed
    gradient_checkpointing: bool
    reference: bool
    critic: bool
    resident: Mapping[str, float]  # bytes on a rank's device, by part, at all times
    updating: Mapping[str, float]  # and besides, during the update
    sampling: Mapping[str, float]  # or during collection
    disk: float

    @property
    def peak(self) -> float:
        return sum(self.resident.values()) + max(sum(self.updating.values()), sum(self.sampling.values()))

    @property
    def sampler_share(self) -> float:
        return sum(self.sampling.values()) / self.hardware.memory

    @property
    def fits(self) -> bool:
        return self.peak <= _USABLE * self.hardware.memory

    def describe(self) -> str:
        hardware = self.hardware
        lines = [
            f"{self.parameters / 1e6:,.1f}M parameters on {hardware.ranks} {'GPU' if hardware.gpu else 'CPU'} rank(s), "
            f"ZeRO stage {'none' if self.zero_stage is None else self.zero_stage}, "
            f"gradient checkpointing {'on' if self.gradient_checkpointing else 'off'}, sampler {self.backend}",
            "Memory of each rank, with full passes and a full cache:",
        ]
        for when, parts in (("always", self.resident), ("updating", self.updating), ("sampling", self.sampling)):
            lines += [f"  {when:<9}{name:<14}{size / GB:7.2f} GB" for name, size in parts.items() if size]
        verdict = "fits" if self.fits else f"DOES NOT FIT. {MEMORY_ADVICE}"
        lines.append(f"  {'peak':<23}{self.peak / GB:7.2f} GB of {hardware.memory / GB:.1f} GB: {verdict}")
        return "\n".join([*lines, f"Disk for checkpoints and model/: {self.disk / GB:.2f} GB"])


MEMORY_ADVICE = (
    "To need less, lower train.micro_batch_tokens and rollout.max_context_tokens; raise train.zero_stage; set "
    "train.gradient_checkpointing=true, train.offload=true, algorithm.kl=0 or model.lora_rank=16; or lower "
    "sampler.gpu_share or sampler.cache_gb."
)


def make_plan(config: Config, model_config: Mapping[str, Any], hardware: Hardware) -> Plan:
    """Settles what is `auto`: the lowest ZeRO stage that fits, without gradient checkpointing if that fits too."""
    train = config.train
    stage = user_settings(train)[0].get("zero_optimization", {}).get("stage", train.zero_stage)
    stages: list[int | None]
    if stage != "auto":
        stages = [None if stage == "none" else stage]
    elif hardware.ranks == 1 and not train.offload and not train.deepspeed_config:
        stages = [None]
    else:
        stages = [1, 2, 3] if train.offload else [0, 1, 2, 3]
    recompute = [False, True] if train.gradient_checkpointing == "auto" else [train.gradient_checkpointing]
    shape = Shape.of(model_config)
    plans = [_estimate(config, shape, hardware, *choice) for choice in itertools.product(stages, recompute)]
    return next((plan for plan in plans if plan.fits), plans[-1])


def _estimate(config: Config, shape: Shape, hardware: Hardware, stage: int | None, recompute: bool) -> Plan:
    narrow = config.model.dtype == "bfloat16" or (config.model.dtype == "auto" and (hardware.gpu or cpu_has_bfloat16()))
    width = 2 if narrow else 4  # bytes of a number in the arithmetic
    rl, rank = config.algorithm.name != "sft", config.model.lora_rank
    reference, critic = rl and config.algorithm.kl > 0, rl and ESTIMATORS[config.algorithm.estimator].needs_critic
    networks, trained = 1 + critic, shape.adapter_parameters(rank) if rank else shape.parameters
    context = min(config.rollout.max_context_tokens, shape.positions or config.rollout.max_context_tokens)
    tokens = max(config.train.micro_batch_tokens, context)

    def share(from_stage: int) -> float:
        return 1 / hardware.ranks if (stage or 0) >= from_stage else 1

    on_device = not (config.train.offload and hardware.gpu)
    resident = {
        "runtime": (2.0 if hardware.gpu else 0.55) * GB,
        "weights": 4 * shape.parameters * networks * share(3),
        # ZeRO keeps a copy of its part of the weights beside the two moments.
        "optimiser": (12 if stage else 8) * trained * networks * share(1) * on_device,
        "reference": shape.frozen_bytes(width) * (reference and not rank),
    }
    gradients = 4 * trained * share(2) + (4 * trained * share(1) * on_device if stage else 0)
    updating = {
        "gradients": gradients + (12 * min(trained, BUCKET_ELEMENTS) if stage is not None else 0),
        "activations": shape.activation_bytes(tokens, width, recompute, hardware.gpu),
    }

    backend: str = "server" if config.sampler.url else config.sampler.backend
    if backend == "auto":
        backend = "vllm" if hardware.gpu else "transformers"
    own_copy = backend == "vllm" or narrow or bool(rank) or stage == 3
    packed_copy = backend == "transformers" and not narrow and not hardware.gpu
    copy = width * shape.parameters * (own_copy + packed_copy)
    cache, workspace = (config.sampler.cache_gb or 2) * GB, (4 if hardware.gpu else 0.2) * GB
    if hardware.gpu and not config.sampler.cache_gb:
        left = (config.sampler.gpu_share or 0) * hardware.memory or _SAMPLING * hardware.memory - sum(resident.values())
        cache = max(left - copy - workspace, context * shape.cache_bytes(width))
    sampling = (
        {"sampler": copy + workspace, "cache": cache} if backend != "server" and (rl or config.eval.every) else {}
    )
    if backend == "vllm" and not hardware.gpu:  # there it cannot sleep
        resident, sampling = resident | sampling | {"runtime": 1.3 * GB}, {}

    checkpoints = (config.run.keep_checkpoints + 1) * 12 * trained * networks  # an old one goes after the new is whole
    return Plan(
        hardware,
        shape.parameters,
        context,
        backend,
        int(cache // shape.cache_bytes(width)),
        stage,
        recompute,
        reference,
        critic,
        resident,
        updating,
        sampling,
        disk=checkpoints + (4 + width * (backend == "server")) * shape.parameters,
    )
