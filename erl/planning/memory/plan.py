"""What a run will need of memory and disk, from the model's config alone, and the choices that follow from it."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from erl.config.deepspeed import BUCKET_ELEMENTS, gathered_elements, user_settings
from erl.models.shape import CHUNK_LOGITS, SPAN_CHUNKS, Block, Shape
from erl.planning.memory.job import Hardware, Job

Parts = Mapping[str, float]  # bytes, by name

GB = 2**30
USABLE = 0.9  # of a device, to leave room for fragmentation

_SAMPLING = 0.8  # of a GPU, filled up to by the sampler's cache
_FILE = GB / 2  # of a checkpoint or an export, which a rank holds on the host while it writes

_ERROR = 0.25  # of the activations, left free when it is chosen how many layers keep theirs


@dataclass(frozen=True)
class Footprint:
    """The bytes of each part of a job on one rank."""

    job: Job
    zero_stage: int | None  # None: no DeepSpeed
    recomputed_layers: int

    @property
    def resident(self) -> Parts:
        """On the device at all times."""
        if self.job.backend == "vllm" and self.job.samples_here and not self._on_gpu:  # there it cannot sleep
            return {**self._always(), "runtime": 1.3 * GB, "sampler": self._sampler(), "cache": self._cache()}
        return {**self._always(), "sampler": self._sampler()} if self._sampler_keeps_base else self._always()

    @property
    def loading(self) -> Parts:
        """Besides, while the models load. Beside a GPU they pass through the host instead."""
        if self._on_gpu:
            return {"largest tensor": 4 * self.job.shape.largest_module if self.shards_weights else 0}
        return {"models": self._on_their_way()}

    @property
    def updating(self) -> Parts:
        job = self.job
        if not job.learns:
            return {}
        accumulates_on_host = self._offloads and self.zero_stage != 1
        gradients = 0 if accumulates_on_host else 4 * job.trained * self._share(from_stage=2)
        if self.zero_stage and not self._offloads:
            gradients += 4 * job.trained * self._share(from_stage=1)
        if self.zero_stage is not None:
            gradients += 12 * min(job.trained, BUCKET_ELEMENTS)
        return {"gradients": gradients, "weights": self._working_weights(), "activations": self._activations()}

    @property
    def sampling(self) -> Parts:
        if not self.job.samples_here or (self.job.backend == "vllm" and not self._on_gpu):
            return {}
        return {"sampler": 0 if self._sampler_keeps_base else self._sampler(), "cache": self._cache()}

    @property
    def host(self) -> Parts:
        """Beside a GPU, at the most."""
        job = self.job
        if not self._on_gpu:
            return {}
        # The weights, two moments, and the gradient as it accumulates and as it is applied.
        optimiser = 20 * job.trained * job.networks * self._share(from_stage=1)
        return {
            "runtime": 4 * GB,
            "optimiser": optimiser if self._offloads and job.learns else 0,
            "frozen models": sum(self._frozen().values()) if self._parks else 0,
            "loading": max(self._on_their_way(), _FILE),
        }

    @property
    def disk(self) -> float:
        job = self.job
        if not job.learns:
            return 0
        run = job.config.run
        checkpoints = run.keep_checkpoints + 1  # an old one goes after the new is whole
        models = 2 if run.keep_best else 1
        for_server = job.width * job.shape.parameters if job.backend == "server" else 0
        checkpoint = 12 * job.trained * job.networks + self._average()
        return checkpoints * checkpoint + models * 4 * job.shape.parameters + for_server

    @property
    def shards_weights(self) -> bool:
        return self.zero_stage == 3 and self.job.hardware.ranks > 1

    @property
    def cache_tokens(self) -> int:
        """Of the sampler."""
        return int(self._cache() // self._cache_of_one_token())

    @property
    def reflector_cache_tokens(self) -> int:
        """Of the starting model, if it reflects or revises."""
        return int(self._reflector_cache() // self._cache_of_one_token())

    def _cache(self) -> float:
        sampler = self.job.config.sampler
        memory = self.job.hardware.memory
        if sampler.cache_gb or not self._on_gpu:
            return (sampler.cache_gb or 2) * GB
        room = sampler.gpu_share * memory if sampler.gpu_share else _SAMPLING * memory - sum(self._always().values())
        return max(room - self._sampler(), self._cache_of_one_row())

    def _reflector_cache(self) -> float:
        return max(2 * GB, self._cache_of_one_row()) if self.job.has_frozen_sampler else 0

    def _always(self) -> dict[str, float]:
        job = self.job
        runtime = (2.0 if self._on_gpu else 0.55) * GB
        if not job.learns:
            return {"runtime": runtime}
        # ZeRO keeps a copy of its part of the weights beside the two moments.
        optimiser = (12 if self.zero_stage else 8) * job.trained * job.networks * self._share(from_stage=1)
        return {
            "runtime": runtime,
            "weights": 4 * job.shape.parameters * job.networks * self._share(from_stage=3),
            "optimiser": 0 if self._offloads else optimiser,
            "teacher": self._average(),
            **({} if self._parks else self._frozen()),
            "reflector": self._reflector(),
        }

    def _frozen(self) -> dict[str, float]:
        job = self.job
        has_own_reference = job.has_reference and not job.config.model.lora_rank
        shapes = {"reference": job.shape if has_own_reference else None, "teacher": job.teacher}
        share = self._share(from_stage=3)
        return {name: shape.frozen_bytes(job.width) * share for name, shape in shapes.items() if shape}

    def _average(self) -> int:
        """The policy's moving average is whole on every rank."""
        return 4 * self.job.shape.parameters if self.job.has_average else 0

    def _reflector(self) -> float:
        if not self.job.has_frozen_sampler:
            return 0
        return self.job.width * self.job.shape.parameters + self._reflector_cache()

    def _on_their_way(self) -> float:
        """The most that loading holds on the host, beyond what stays."""
        job = self.job
        shapes = [job.shape, *([job.teacher] if job.teacher else [])]
        has_whole_copy = job.has_average or job.has_frozen_sampler or (job.samples_here and job.backend != "vllm")
        if job.learns and not self.shards_weights:
            return 4 * max(shape.parameters for shape in shapes)
        if has_whole_copy:
            return 4 * job.shape.parameters
        return 12 * max(map(_largest_tensor, shapes))  # its stand-in, its values, and for experts their indexes

    def _working_weights(self) -> float:
        """Copies that only an update has: gathered layers, or cast ones. A parked model scores before those exist."""
        job = self.job
        shape = job.shape
        if self.shards_weights:
            gathered = gathered_elements(shape.parameters) + BUCKET_ELEMENTS + 2 * shape.largest_module
            return 4 * min(gathered, shape.parameters) + self._casts()
        return self._casts()

    def _casts(self) -> float:
        job = self.job
        if job.width == 4:
            return 0
        if job.config.train.cast_once and self.zero_stage != 3:
            return 2 * job.shape.parameters
        return 2 * (job.shape.layers - self.recomputed_layers + 1) * job.shape.layer

    def _activations(self) -> float:
        """What one pass holds at its peak."""
        job = self.job
        shape = job.shape
        whole = [sum(map(self._kept_by, layer)) for layer in shape.blocks]
        recomputed = self.recomputed_layers
        in_work = (2 if recomputed else 1) * max(whole)  # a layer's gradients, and a recomputed one's activations
        per_token = sum(whole[recomputed:]) + recomputed * 4 * shape.hidden + in_work
        device = "cuda" if self._on_gpu else "cpu"
        chunk = min(job.pass_tokens * shape.vocabulary, CHUNK_LOGITS[device])
        span = min(job.pass_tokens * shape.vocabulary, CHUNK_LOGITS[device] * SPAN_CHUNKS[device])
        logits = 3 * 4 * chunk + job.width * span
        weight_gradient = 0 if job.config.model.lora_rank else 4 * shape.largest_module
        return job.pass_tokens * per_token + logits + weight_gradient

    def _kept_by(self, block: Block) -> int:
        """For one token. The residual stream stays in float32."""
        width = self.job.width
        adapted = max(inputs for inputs, _ in block.linears) if self.job.config.model.lora_rank else 0
        return self.job.shape.hidden * (4 + width) + width * (block.kept + 2 * adapted)

    def _sampler(self) -> float:
        """Its copy of the weights, and its workspace."""
        job = self.job
        workspace = (4 if self._on_gpu else 0.2) * GB
        return job.width * job.shape.parameters + workspace

    def _cache_of_one_row(self) -> int:
        return self.job.context * self._cache_of_one_token()

    def _cache_of_one_token(self) -> int:
        return self.job.shape.cache_bytes(self.job.width)

    def _share(self, from_stage: int) -> float:
        """A rank's share of what ZeRO shards from that stage on."""
        return 1 / self.job.hardware.ranks if (self.zero_stage or 0) >= from_stage else 1

    @property
    def _sampler_keeps_base(self) -> bool:
        """On a CPU, it holds the weights under an adapter through the update."""
        job = self.job
        return job.learns and job.samples_here and job.config.model.lora_rank > 0 and not self._on_gpu

    @property
    def _on_gpu(self) -> bool:
        return self.job.hardware.gpu

    @property
    def _offloads(self) -> bool:
        return self.job.config.train.offload and self._on_gpu

    @property
    def _parks(self) -> bool:
        return self._on_gpu and self.job.config.train.offload_reference and not self.shards_weights


def _largest_tensor(shape: Shape) -> int:
    stacked = max(block.expert_weights for layer in shape.blocks for block in layer)
    return max(shape.embedding, shape.layer_embeddings, stacked, max(shape.layer_weights) // 3)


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
