"""Which settings to change when memory is short. Each is planned before it is named."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from erl.config.checks import check_config
from erl.config.deepspeed import user_settings
from erl.errors import InputError
from erl.planning.memory.plan import Plan, plan_of

_LORA_RANK = 16
_SHORTEST = 1024  # tokens; no shorter pass or context is advised
_SMALL_CACHE = 0.5  # GB


class Change(NamedTuple):
    key: str
    value: Any

    def __str__(self) -> str:
        return f"{self.key}={self.value if isinstance(self.value, str) else json.dumps(self.value)}"


_SERVER = Change("sampler.url", "http://127.0.0.1:8000")


def advice(plan: Plan) -> str:
    """For a plan that does not fit, or for a run that has run out of memory although its plan did."""
    if plan.fits:
        mildest = {change.key: change for change in reversed(list(_changes(plan)))}
        changes = [change for change in reversed(mildest.values()) if _needs_less(plan, change)]
        if changes:
            return f"Each of these needs less: {', '.join(map(str, changes))}."
    else:
        changes = changes_that_fit(plan)
        if changes:
            note = " The address stands for a vLLM server on GPUs of its own." if _SERVER in changes else ""
            return f"It would fit with `{' '.join(map(str, changes))}`.{note}"
    return "No setting is left that would do. It takes more memory, more ranks or a smaller model."


def changes_that_fit(plan: Plan) -> list[Change]:
    """The mildest that do together, of which none can be left out. Empty if there are none."""
    changes: list[Change] = []
    for change in _changes(plan):
        changed = _planned(plan, [*changes, change])
        if changed is None or (plan.host_fits and not changed.host_fits):
            continue
        changes.append(change)
        if changed.fits:
            return _only_needed(plan, changes)
    return []


def _only_needed(plan: Plan, changes: Sequence[Change]) -> list[Change]:
    needed = list(changes)
    for change in reversed(changes):
        others = [other for other in needed if other != change]
        changed = _planned(plan, others)
        if changed is not None and changed.fits:
            needed = others
    return needed


def _changes(plan: Plan) -> Iterator[Change]:
    """Those that are not yet in effect, mildest first: speed alone, then more hardware, then what is learned."""
    job = plan.job
    config = job.config
    if job.learns:
        yield from _learner_changes(plan)
    if job.samples_here:
        yield from _sampler_changes(plan)
    if job.learns and not config.model.lora_rank:
        yield Change("model.lora_rank", _LORA_RANK)
    if job.has_frozen_reflector:
        yield Change("algorithm.reflector", "policy")
    if job.has_reference and config.algorithm.kl:
        yield Change("algorithm.kl", 0)
    for tokens in _halves(job.context):
        yield Change("rollout.max_context_tokens", tokens)


def _learner_changes(plan: Plan) -> Iterator[Change]:
    job = plan.job
    train = job.config.train
    if plan.recomputed_layers < job.shape.layers:
        yield Change("train.gradient_checkpointing", True)
    stage_is_in_file = "stage" in user_settings(train)[0].get("zero_optimization", {})
    if job.hardware.ranks > 1 and not stage_is_in_file:
        for stage in range((plan.zero_stage or 0) + 1, 4):
            yield Change("train.zero_stage", stage)
    for tokens in _halves(train.micro_batch_tokens):
        yield Change("train.micro_batch_tokens", tokens)
    if job.hardware.gpu and not train.offload:
        yield Change("train.offload", True)


def _sampler_changes(plan: Plan) -> Iterator[Change]:
    sampler = plan.job.config.sampler
    if not plan.hardware.gpu:
        if not sampler.cache_gb or sampler.cache_gb > _SMALL_CACHE:
            yield Change("sampler.cache_gb", _SMALL_CACHE)
        return
    if sampler.cache_gb:
        yield Change("sampler.cache_gb", None)
    if plan.fits:
        yield Change("sampler.gpu_share", round(0.75 * plan.sampler_share, 2))
    elif sampler.gpu_share:
        yield Change("sampler.gpu_share", None)
    yield _SERVER


def _halves(tokens: int) -> Iterator[int]:
    while tokens // 2 >= _SHORTEST:
        tokens //= 2
        yield tokens


def _needs_less(plan: Plan, change: Change) -> bool:
    """In the update or in sampling, with what was `auto` held as it is, or the plan would spend what is saved."""
    held = [Change("train.gradient_checkpointing", plan.recomputed_layers)]
    if plan.zero_stage:
        held.append(Change("train.zero_stage", plan.zero_stage))
    if plan.hardware.gpu and not plan.job.config.sampler.gpu_share and plan.sampling:
        held.append(Change("sampler.gpu_share", plan.sampler_share))
    changed = _planned(plan, [*held, change])
    return changed is not None and any(new < 0.99 * old for new, old in zip(_needs(changed), _needs(plan), strict=True))


def _needs(plan: Plan) -> list[float]:
    return [sum(plan.resident.values()) + sum(phase.values()) for phase in (plan.updating, plan.sampling)]


def _planned(plan: Plan, changes: Sequence[Change]) -> Plan | None:
    """None if the config would be refused."""
    config = plan.job.config
    for key, value in changes:
        section, name = key.split(".")
        changed = dataclasses.replace(getattr(config, section), **{name: value})
        config = dataclasses.replace(config, **{section: changed})
    try:
        check_config(config)
    except InputError:
        return None
    return plan_of(dataclasses.replace(plan.job, config=config))
