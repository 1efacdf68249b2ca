"""A step's numbers. docs/formats.md defines each."""

from __future__ import annotations

import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from erl.config.schema import Config, RolloutConfig
from erl.credit.terms import TERMS, terms_of
from erl.evaluation.scores import environment_metrics
from erl.learning.learner import Update
from erl.system.cuda import peak_memory
from erl.system.hardware import peak_resident_bytes
from erl.types import Completion, End, Episode, Sample, Stop

Metrics = dict[str, Any]


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.times: Metrics = {}

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.times[f"time/{phase}"] = self.times.get(f"time/{phase}", 0.0) + time.perf_counter() - started


def mean(values: Iterable[float]) -> float | None:
    values = list(values)
    return math.fsum(values) / len(values) if values else None


def episode_metrics(episodes: Sequence[Episode], rollout: RolloutConfig) -> Metrics:
    """Rates of success are the policy's own, so logged replies and their revisions are in none."""
    own = [episode for episode in episodes if not episode.first.logged]
    played = [attempt for episode in episodes for attempt in episode.attempts]
    attempts = [attempt for attempt in played if attempt.end is not End.ERROR]
    firsts = [episode.first for episode in own if episode.first.end is not End.ERROR]
    last_rounds = [episode.rounds[-1] for episode in own if episode.rounds]
    retried = [round_ for round_ in last_rounds if round_.reward is not None]
    reflections = [reflection for episode in episodes for reflection in episode.reflections]
    replies = [call.completion for attempt in attempts if not attempt.logged for call in attempt.calls]
    reflected = [reflection.completion for reflection in reflections]
    replies_are_fixed = rollout.ignore_eos or rollout.max_turn_tokens == 1
    metrics = {
        "success/first": mean(first.success for first in firsts),
        "success/retry": mean(round_.succeeded for round_ in retried),
        "reward/first": mean(first.reward for first in firsts),
        "reward/retry": mean(round_.reward or 0.0 for round_ in retried),
        "episodes/total": len(episodes),
        "episodes/retried": len(retried),
        "episodes/rounds": mean(len(episode.rounds) for episode in episodes if episode.rounds),
        "episodes/errors": len(played) - len(attempts),
        "episodes/turns": mean(len(first.calls) for first in firsts),
        "truncated/replies": None if replies_are_fixed else _share_cut(replies),
        "truncated/reflections": None if rollout.ignore_eos else _share_cut(reflected),
        "truncated/turns": mean(attempt.end is End.TURNS for attempt in attempts),
        "truncated/context": mean(attempt.end is End.CONTEXT for attempt in attempts),
        "reflection/malformed": sum(reflection.lesson is None for reflection in reflections),
        "reflection/leaked": sum(reflection.leaked for reflection in reflections),
        "tokens/sampled": sum(len(completion.ids) for completion in replies + reflected),
    }
    served = [reflection.served_tokens for reflection in reflections if reflection.served_tokens is not None]
    if served:
        metrics["tokens/reflector"] = sum(served)
    return metrics | environment_metrics(firsts, "env") | _log_metrics(episodes)


def _log_metrics(episodes: Sequence[Episode]) -> Metrics:
    logged = [episode for episode in episodes if episode.first.logged and episode.first.calls]
    revisions = [episode.attempts[-1] for episode in logged if episode.attempts[1:]]
    if not logged:
        return {}
    return {
        "logs/failed": mean(not episode.first.success for episode in logged),
        "logs/revisions_kept": mean(each.success or each.unchecked for each in revisions if each.end is not End.ERROR),
    }


def lag_metrics(episodes: Sequence[Episode], version: int) -> Metrics:
    completions = [completion for episode in episodes for completion in episode.completions]
    if not completions:
        return {}
    lags = [version - completion.version for completion in completions]
    lengths = [len(completion.ids) for completion in completions]
    return {"lag/mean": float(np.average(lags, weights=lengths)), "lag/max": max(lags)}


def _share_cut(completions: Sequence[Completion]) -> float | None:
    return mean(completion.stop is Stop.LENGTH for completion in completions)


def update_metrics(updates: Sequence[tuple[Update, int]], config: Config) -> Metrics:
    """From the policy's updates, each with its N."""
    sums: Counter[str] = Counter()
    for update, _ in updates:
        sums.update(update.sums)
    norms = [update.grad_norm for update, _ in updates if math.isfinite(update.grad_norm)]

    def share(name: str, among: str) -> float | None:
        return sums[name] / sums[among] if sums[among] else None

    losses = {
        name: mean(update.sums[name] / tokens for update, tokens in updates) or 0.0
        for name in ("loss", *(f"loss/{term}" for term in TERMS))
    }
    return {
        **losses,
        **{key: value for term in terms_of(config) for key, value in term.metrics(sums).items()},
        "kl": share("kl", "referenced"),
        "entropy": share("entropy", "sampled"),
        "clipped": share("clipped", "uses_ratio"),
        "sampler/mismatch": share("mismatch", "sampled"),
        "grad_norm": mean(norms) if updates else 0.0,
        "updates/done": len(norms),
        "updates/non_finite": len(updates) - len(norms),
        "tokens/trained": int(sums["targets"]),
        "tokens/total": sum(update.total_tokens for update, _ in updates),
        "tokens/distinct": sum(update.computed_tokens for update, _ in updates),
    }


def critic_metrics(updates: Sequence[tuple[Update, int]], samples: Sequence[Sample]) -> Metrics:
    if not updates:
        return {}
    pairs = [(each.returns, each.values) for each in samples if each.returns is not None and each.values is not None]
    returns, values = (np.concatenate(arrays) for arrays in zip(*pairs, strict=True))
    explained = float(1 - (returns - values).var() / returns.var()) if returns.var() > 1e-12 else None
    return {
        "critic/loss": mean(update.sums["loss"] / tokens for update, tokens in updates),
        "critic/grad_norm": mean(update.grad_norm for update, _ in updates),
        "critic/explained_variance": explained,
    }


def peak_memory_gb(device: torch.device) -> float:
    return (peak_memory.bytes() if device.type == "cuda" else peak_resident_bytes()) / 2**30
