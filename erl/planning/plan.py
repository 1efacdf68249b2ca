"""What a run will need of memory and disk, from the model's config alone. Imports no torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from erl.config.deepspeed import BUCKET_ELEMENTS, user_settings
from erl.config.schema import Config, TrainConfig
from erl.credit.estimators import estimator_of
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
    reflector_cache_tokens: int = 0  # of a frozen reflector, if there is one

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


def make_plan(
    config: Config, model_config: Mapping[str, Any], hardware: Hardware, teacher: Shape | None = None
) -> Plan:
    """Settles what is `auto`: the lowest ZeRO stage that fits, without gradient checkpointing if that fits too."""
    shape = Shape.of(model_config)
    checkpointing = config.train.gradient_checkpointing
    stages = [None] if config.algorithm.lessons_only else _zero_stages(config.train, hardware)
    plans = [
        _Estimate(config, shape, hardware, stage, recompute, teacher).plan()
        for stage in stages
        for recompute in ([False, True] if checkpointing == "auto" else [checkpointing])
    ]
    return next((plan for plan in plans if plan.fits), plans[-1])


def _zero_stages(train: TrainConfig, hardware: Hardware) -> list[int | None]:
    """Those to try, in order. None is no DeepSpeed."""
    deepspeed_settings, _ = user_settings(train)
    stage = deepspeed_settings.get("zero_optimization", {}).get("stage", train.zero_stage)
    if stage == "none":
        return [None]
    if stage != "auto":
        return [stage]
    if train.offload:
        return [1, 2, 3]
    if hardware.ranks == 1 and not train.deepspeed_config:
        return [None]
    return [0, 1, 2, 3]


@dataclass(frozen=True)
class _Estimate:
    """The bytes of each part on one rank, for one ZeRO stage, with or without gradient checkpointing."""

    config: Config
    shape: Shape
    hardware: Hardware
    stage: int | None
    recompute: bool
    teacher: Shape | None = None  # of the model that `algorithm.teacher` names

    def plan(self) -> Plan:
        resident = self._resident()
        cache = self._cache(sum(resident.values()))
        sampling = {"sampler": self._sampler(), "cache": cache} if self._samples_here else {}
        if self._backend == "vllm" and not self.hardware.gpu:  # there it cannot sleep
            resident |= sampling | {"runtime": 1.3 * GB}
            sampling = {}
        return Plan(
            hardware=self.hardware,
            parameters=self.shape.parameters,
            context=self._context,
            backend=self._backend,
            cache_tokens=int(cache // self.shape.cache_bytes(self._width)),
            zero_stage=self.stage,
            gradient_checkpointing=self.recompute,
            reference=self._has_reference,
            critic=self._has_critic,
            resident=resident,
            updating=self._updating() if self._learns else {},
            sampling=sampling,
            disk=self._disk() if self._learns else 0,
            reflector_cache_tokens=int(self._reflector_cache // self.shape.cache_bytes(self._width)),
        )

    def _resident(self) -> dict[str, float]:
        runtime = (2.0 if self.hardware.gpu else 0.55) * GB
        if not self._learns:
            return {"runtime": runtime}
        # ZeRO keeps a copy of its part of the weights beside the two moments.
        optimiser = (12 if self.stage else 8) * self._trained * self._networks * self._share(from_stage=1)
        own_reference = self._has_reference and not self.config.model.lora_rank
        return {
            "runtime": runtime,
            "weights": 4 * self.shape.parameters * self._networks * self._share(from_stage=3),
            "optimiser": 0 if self._offloads else optimiser,
            "reference": self.shape.frozen_bytes(self._width) if own_reference else 0,
            "reflector": self._reflector(),
            "teacher": self.teacher.frozen_bytes(self._width) if self.teacher else self._average,
        }

    def _reflector(self) -> float:
        if not self._reflector_cache:
            return 0
        copies = 2 if self._width == 4 and not self.hardware.gpu else 1  # one is packed for decoding
        return copies * self._width * self.shape.parameters + self._reflector_cache

    def _updating(self) -> dict[str, float]:
        gradients = 4 * self._trained * self._share(from_stage=2)
        if self.stage and not self._offloads:
            gradients += 4 * self._trained * self._share(from_stage=1)
        if self.stage is not None:
            gradients += 12 * min(self._trained, BUCKET_ELEMENTS)
        tokens = max(self.config.train.micro_batch_tokens, self._context)
        activations = self.shape.activation_bytes(tokens, self._width, self.recompute, self.hardware.gpu)
        return {"gradients": gradients, "activations": activations}

    def _sampler(self) -> float:
        """Its copies of the weights, and its workspace."""
        shares_learners_weights = (
            self._backend != "vllm" and self._width == 4 and not self.config.model.lora_rank and self.stage != 3
        )
        copies = 0 if self._learns and shares_learners_weights else 1
        if self._backend == "transformers" and self._width == 4 and not self.hardware.gpu:
            copies += 1  # packed for decoding
        workspace = (4 if self.hardware.gpu else 0.2) * GB
        return copies * self._width * self.shape.parameters + workspace

    def _cache(self, resident: float) -> float:
        sampler = self.config.sampler
        if sampler.cache_gb or not self.hardware.gpu:
            return (sampler.cache_gb or 2) * GB
        if sampler.gpu_share:
            for_sampling = sampler.gpu_share * self.hardware.memory
        else:
            for_sampling = _SAMPLING * self.hardware.memory - resident
        return max(for_sampling - self._sampler(), self._context * self.shape.cache_bytes(self._width))

    def _disk(self) -> float:
        checkpoints = self.config.run.keep_checkpoints + 1  # an old one goes after the new is whole
        models = 2 if self.config.run.keep_best else 1
        for_server = self._width * self.shape.parameters if self._backend == "server" else 0
        checkpoint = 12 * self._trained * self._networks + self._average
        return checkpoints * checkpoint + models * 4 * self.shape.parameters + for_server

    def _share(self, from_stage: int) -> float:
        """A rank's share of what ZeRO shards from that stage on."""
        return 1 / self.hardware.ranks if (self.stage or 0) >= from_stage else 1

    @property
    def _learns(self) -> bool:
        return not self.config.algorithm.lessons_only

    @property
    def _width(self) -> int:
        """Bytes of a number in the arithmetic."""
        dtype = self.config.model.dtype
        if dtype == "auto":
            return 2 if self.hardware.gpu or cpu_has_bfloat16() else 4
        return 2 if dtype == "bfloat16" else 4

    @property
    def _context(self) -> int:
        wanted = self.config.rollout.max_context_tokens
        return min(wanted, self.shape.positions or wanted)

    @property
    def _trained(self) -> int:
        rank = self.config.model.lora_rank
        return self.shape.adapter_parameters(rank) if rank else self.shape.parameters

    @property
    def _has_reference(self) -> bool:
        algorithm = self.config.algorithm
        teaches = algorithm.weights.teacher > 0 and algorithm.teacher == "frozen"
        return not algorithm.supervised and (algorithm.kl > 0 or teaches)

    @property
    def _average(self) -> int:
        """Bytes of the policy's moving average, which is whole on every rank."""
        return 4 * self.shape.parameters if self.config.algorithm.teacher == "average" else 0

    @property
    def _has_critic(self) -> bool:
        return not self.config.algorithm.supervised and estimator_of(self.config.algorithm).needs_critic

    @property
    def _reflector_cache(self) -> float:
        algorithm = self.config.algorithm
        if algorithm.name != "erl" or algorithm.reflector != "frozen":
            return 0
        return max(2 * GB, self._context * self.shape.cache_bytes(self._width))

    @property
    def _networks(self) -> int:
        return 2 if self._has_critic else 1

    @property
    def _offloads(self) -> bool:
        return self.config.train.offload and self.hardware.gpu

    @property
    def _backend(self) -> str:
        if self.config.sampler.url:
            return "server"
        if self.config.sampler.backend == "auto":
            return "vllm" if self.hardware.gpu else "transformers"
        return self.config.sampler.backend

    @property
    def _samples_here(self) -> bool:
        samples = not self.config.algorithm.supervised or self.config.eval.every > 0
        return samples and self._backend != "server"
