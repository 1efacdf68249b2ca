"""Keeps the gradient of a token that a whole group shares at 0 when the group's importance weights differ."""

from __future__ import annotations

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from erl.config.schema import AlgorithmConfig
from erl.credit.rows import Group, group_of
from erl.types import Episode, Sample

_LOG_RATIO_BOUND = 20


def smallest(weights: np.ndarray, advantages: np.ndarray) -> np.ndarray:
    return np.full_like(weights, weights.min())


def projected(weights: np.ndarray, advantages: np.ndarray) -> np.ndarray:
    """A negative weight would reinforce a failure, so there the smallest weight is taken."""
    norm = advantages @ advantages
    if not norm:
        return weights
    repaired = weights - (advantages @ weights) / norm * advantages
    return smallest(weights, advantages) if (repaired < 0).any() else repaired


REPAIRS = {"min": smallest, "project": projected}


def repair(
    episodes: Sequence[Episode], firsts: Sequence[Sample], logprobs: Sequence[np.ndarray], config: AlgorithmConfig
) -> list[Sample]:
    """First attempts with repaired weights, held fixed, in place of their ratios. `logprobs` are the policy's now."""
    log_ratios = [now - row.old_logprobs for row, now in zip(firsts, logprobs, strict=True)]
    repaired = list(firsts)
    for attempts in _groups(episodes, firsts):
        advantages = np.array([_advantages(firsts[rows[0]])[0] for rows in attempts])
        means = np.array([np.concatenate([log_ratios[index] for index in rows]).mean() for rows in attempts])
        ratios = np.exp(means.clip(-_LOG_RATIO_BOUND, _LOG_RATIO_BOUND))
        clipped = np.where(advantages < 0, ratios.clip(min=1 - config.clip_low), ratios.clip(max=1 + config.clip_high))
        for rows, weight in zip(attempts, REPAIRS[config.repair](clipped, advantages), strict=True):
            for index in rows:
                row = firsts[index]
                repaired[index] = dataclasses.replace(row, advantages=weight * _advantages(row), clipped=False)
    return repaired


def shared_token_drift(episodes: Sequence[Episode], samples: Sequence[Sample], weights: np.ndarray) -> float | None:
    """|A.w| / sum |A w| over groups with a signal, from each sample's weight on its first token in an update."""
    groups = [weights[[rows[0] for rows in attempts]] for attempts in _groups(episodes, samples)]
    drifts = [abs(group.sum()) / np.abs(group).sum() for group in groups if group.any()]
    return statistics.fmean(drifts) if drifts else None


def _groups(episodes: Sequence[Episode], samples: Sequence[Sample]) -> list[list[list[int]]]:
    """For each group, for each of its first attempts, the indices of its rows."""
    groups: dict[Group, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, sample in enumerate(samples):
        if sample.term == "first" and len(sample.positions):
            groups[group_of(episodes[sample.episode])][sample.episode].append(index)
    return [list(attempts.values()) for attempts in groups.values()]


def _advantages(sample: Sample) -> np.ndarray:
    assert sample.advantages is not None
    return sample.advantages
