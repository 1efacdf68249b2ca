"""What a run will need of memory and disk, from the model's config alone, and the choices that follow from it."""

from __future__ import annotations

import bisect
from collections.abc import Iterator

from erl.config.deepspeed import user_settings
from erl.planning.memory.footprint import GB, USABLE, Footprint, Parts
from erl.planning.memory.hardware import Hardware
from erl.planning.memory.job import Job

_ERROR = 0.25  # of the activations, left free when it is chosen how many layers keep theirs


class Plan(Footprint):
    """A footprint, held against the machine."""

    @property
    def hardware(self) -> Hardware:
        return self.job.hardware

    @property
    def parameters(self) -> int:
        return self.job.shape.parameters

    @property
    def context(self) -> int:
        return self.job.context

    @property
    def backend(self) -> str:
        """vllm, server or transformers."""
        return self.job.backend

    @property
    def peak(self) -> float:
        phases = (self.loading, self.updating, self.sampling)
        return sum(self.resident.values()) + max(sum(phase.values()) for phase in phases)

    @property
    def host_peak(self) -> float:
        return sum(self.host.values())

    @property
    def sampler_share(self) -> float:
        return sum(self.sampling.values()) / self.hardware.memory

    @property
    def host_fits(self) -> bool:
        return _within(self.host_peak, self.hardware.host_memory)

    @property
    def fits(self) -> bool:
        return _within(self.peak, self.hardware.memory) and self.host_fits

    def describe(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        hardware = self.hardware
        device = "GPU" if hardware.gpu else "CPU"
        yield f"{self.parameters / 1e6:,.1f}M parameters on {hardware.ranks} {device} rank(s), sampler {self.backend}"
        if self.job.learns:
            stage = "none" if self.zero_stage is None else self.zero_stage
            yield f"ZeRO stage {stage}, {self.recomputed_layers} of {self.job.shape.layers} layers recomputed"
        yield "Memory of each rank, with full passes and a full cache:"
        yield from _table("always", self.resident)
        yield from _table("loading", self.loading)
        yield from _table("updating", self.updating)
        yield from _table("sampling", self.sampling)
        yield _verdict(self.peak, hardware.memory)
        if self.host:
            yield "Host memory for each rank:"
            yield from _table("", self.host)
            yield _verdict(self.host_peak, hardware.host_memory)
        yield f"Disk for checkpoints and model/: {self.disk / GB:.2f} GB"


def _within(needed: float, memory: int | None) -> bool:
    return memory is None or needed <= USABLE * memory


def _table(phase: str, parts: Parts) -> list[str]:
    return [f"  {phase:<9}{name:<14}{size / GB:7.2f} GB" for name, size in parts.items() if size]


def _verdict(needed: float, memory: int | None) -> str:
    line = f"  {'peak':<23}{needed / GB:7.2f} GB"
    if memory is None:
        return line
    verdict = "fits" if _within(needed, memory) else f"DOES NOT FIT in {USABLE:.0%} of that"
    return f"{line} of {memory / GB:.1f} GB: {verdict}"


def plan_of(job: Job) -> Plan:
    """Settles what is `auto`: the lowest ZeRO stage that fits, and there the fewest layers to recompute."""
    for stage in _zero_stages(job):
        plan = Plan(job, stage, _layers_to_recompute(job, stage))
        if plan.fits:
            break
    return plan


def _zero_stages(job: Job) -> list[int | None]:
    """Those to try, in order. None is no DeepSpeed."""
    if not job.learns:
        return [None]
    train = job.config.train
    deepspeed_settings, _ = user_settings(train)
    stage = deepspeed_settings.get("zero_optimization", {}).get("stage", train.zero_stage)
    if stage == "none":
        return [None]
    if stage != "auto":
        return [stage]
    if train.offload:
        return [1, 2, 3]
    if job.hardware.ranks == 1:
        return [0, 1, 2, 3] if train.deepspeed_config else [None]
    if train.gradient_checkpointing == "auto" and _layers_to_recompute(job, stage=0):
        return [1, 2, 3]  # stage 1 sends no more between ranks, and its room saves recomputing
    return [0, 1, 2, 3]


def _layers_to_recompute(job: Job, stage: int | None) -> int:
    layers = job.shape.layers
    wanted = job.config.train.gradient_checkpointing
    if not job.learns:
        return 0
    if wanted != "auto":
        return layers if wanted is True else min(int(wanted), layers)

    def is_enough(count: int) -> bool:
        footprint = Footprint(job, stage, count)
        updating = footprint.updating
        needed = sum(footprint.resident.values()) + sum(updating.values()) + _ERROR * updating["activations"]
        return _within(needed, job.hardware.memory)

    return bisect.bisect_left(range(layers), True, key=is_enough)
