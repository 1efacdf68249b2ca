"""A mean over seeds, with its 95% interval."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

_FEW_DEGREES = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764}
_SERIES = (1.959964, 2.372271, 2.822499, 2.555850, 1.589534)  # Cornish and Fisher's, in powers of 1 / degrees


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None = None


def across_seeds(values: Sequence[float], least: float = -math.inf, most: float = math.inf) -> Estimate:
    """Student's t interval, kept within the values that are possible. One seed has none."""
    mean = fmean(values)
    if len(values) < 2:
        return Estimate(mean)
    half = t_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return Estimate(mean, (max(mean - half, least), min(mean + half, most)))


def t_quantile(degrees: int) -> float:
    """At 97.5%, to within 0.001."""
    return _FEW_DEGREES.get(degrees) or sum(term / degrees**power for power, term in enumerate(_SERIES))
