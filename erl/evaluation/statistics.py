"""Rates with 95% intervals. Attempts at one task are alike, so the unit is always the task."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

import numpy as np

_Z = 1.959964
_TAIL = 0.025
_DRAWS = 10_000  # leave an error of about a hundredth of an interval's width


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float

    def as_metrics(self, key: str) -> dict[str, float]:
        return {key: self.mean, f"{key}_low": self.low, f"{key}_high": self.high}


def rate(outcomes: Sequence[Sequence[bool]]) -> Estimate:
    """The mean over tasks of their success, and Wilson's interval for as many independent tries as these are worth."""
    means = [fmean(task) for task in outcomes]
    mean, tries = fmean(means), float(len(means))
    if len(means) > 1 and (spread := variance(means)):
        tries = min(max(len(means) * mean * (1 - mean) / spread, len(means)), sum(map(len, outcomes)))
    centre = (mean + _Z**2 / (2 * tries)) / (1 + _Z**2 / tries)
    half = _Z * math.sqrt(mean * (1 - mean) / tries + _Z**2 / (4 * tries**2)) / (1 + _Z**2 / tries)
    return Estimate(mean, max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half)))


def difference(these: Sequence[Sequence[bool]], those: Sequence[Sequence[bool]]) -> Estimate:
    """The mean difference on the same tasks, with an interval that holds however few of them there are, or differ."""
    gaps = [fmean(one) - fmean(other) for one, other in zip(these, those, strict=True)]
    return Estimate(fmean(gaps), _lower_bound(gaps), -_lower_bound([-gap for gap in gaps]))


def _lower_bound(gaps: Sequence[float]) -> float:
    """Gaffke's bound: a quantile of the mean under random weights, with one pretend task that is wholly lost.

    That task stands for losses too rare to have been drawn, which a normal interval misses where many tasks gain a
    little. With one attempt a task, the bound is above 0 where the exact sign test is significant.
    """
    generator = np.random.default_rng(0)  # the same outcomes always give the same bound
    total = np.zeros(_DRAWS)
    weights = np.zeros(_DRAWS)
    for gap, tasks in sorted(Counter([-1.0, *gaps]).items()):
        weight = generator.standard_gamma(tasks, _DRAWS)  # the sum of that many exponential weights
        total += gap * weight
        weights += weight
    return float(np.quantile(total / weights, _TAIL))


def pass_at(k: int, outcomes: Sequence[Sequence[bool]]) -> float:
    """The unbiased estimate that one of k attempts succeeds. Every task has at least k."""
    return fmean(1 - math.comb(len(task) - sum(task), k) / math.comb(len(task), k) for task in outcomes)
