"""Keeps the gradient of a token that a whole group shares at 0 when the group's importance weights differ."""

from __future__ import annotations

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from erl.config.schema import AlgorithmConfig
from erl.credit.terms import Group, group_of
from erl.types import Episode, Sample, Term


def smallest(weights: np.ndarray, advantages: np.ndarray) -> np.ndarray:
    return np.full_like(weights, weights.min())


def projected(weights: np.ndarray, advantages: np.ndarray) -> np.ndarray:
    norm = advantages @ advantages
    return weights - (advantages @ weights) / norm * advantages if norm else weights


REPAIRS = {"min": smallest, "project": projected}


def repair(
    episodes: Sequence[Episode], firsts: Sequence[Sample], logprobs: Sequence[np.ndarray], config: AlgorithmConfig
) -> list[Sample]:
    """First attempts with repaired weights, held fixed, in place of their ratios. `logprobs` are the policy's now."""
    repaired = list(firsts)
    for members in _groups(episodes, firsts):
        advantages = np.array([firsts[index].advantages[0] for index in members])  # type: ignore[index]
        log_ratios = np.array([np.mean(logprobs[index] - firsts[index].old_logprobs) for index in members])
        ratios = np.exp(np.clip(log_ratios, -20, 20))
        clipped = np.where(advantages < 0, ratios.clip(min=1 - config.clip_low), ratios.clip(max=1 + config.clip_high))
        for index, weight in zip(members, REPAIRS[config.repair](clipped, advantages), strict=True):
            repaired[index] = dataclasses.replace(
                firsts[index], advantages=weight * firsts[index].advantages, clipped=False
            )
    return repaired


def shared_token_drift(episodes: Sequence[Episode], samples: Sequence[Sample], weights: np.ndarray) -> float | None:
    """|A.w| / sum |A w| over groups with a signal, from each sample's weight on its first token in an update."""
    groups = [weights[members] for members in _groups(episodes, samples)]
    drifts = [abs(group.sum()) / np.abs(group).sum() for group in groups if group.any()]
    return statistics.fmean(drifts) if drifts else None


def _groups(episodes: Sequence[Episode], samples: Sequence[Sample]) -> list[list[int]]:
    groups: dict[Group, list[int]] = defaultdict(list)
    for index, sample in enumerate(samples):
        if sample.term is Term.FIRST and len(sample.positions):
            groups[group_of(episodes[sample.episode])].append(index)
    return list(groups.values())
