"""Rates with 95% intervals. Attempts at one task are alike, so the unit is always the task."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

import numpy as np

_Z = 1.959964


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
    """The mean difference on the same tasks, with an interval that stays wide when there are few of them.

    A pretend task is added at each extreme, as Agresti and Min add half a count to each cell of a paired table.
    """
    gaps = [fmean(one) - fmean(other) for one, other in zip(these, those, strict=True)]
    weights = np.array([1.0] * len(gaps) + [0.5, 1.0, 0.5])
    padded = np.array([*gaps, -1.0, 0.0, 1.0])
    centre = float(np.average(padded, weights=weights))
    half = _Z * math.sqrt(float(np.average((padded - centre) ** 2, weights=weights)) / weights.sum())
    return Estimate(fmean(gaps), max(-1.0, centre - half), min(1.0, centre + half))


def pass_at(k: int, outcomes: Sequence[Sequence[bool]]) -> float:
    """The unbiased estimate that one of k attempts succeeds. Every task has at least k."""
    return fmean(1 - math.comb(len(task) - sum(task), k) / math.comb(len(task), k) for task in outcomes)
