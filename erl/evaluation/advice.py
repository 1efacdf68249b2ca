"""From the probe's figures to the settings that are worth trying first."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

_CHEAPEST_FIRST = {"feedback": "feedback", "transcript": "transcript", "reflection": "model"}  # arm: its setting
_NEARLY = 0.8  # of the best gain; a cheaper lesson that reaches this is preferred
_SELDOM = 0.5  # of informed retries succeed; below this a chain pays


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


def advise(gains: Mapping[str, Estimate], rates: Mapping[str, float]) -> str:
    """`gains` are each arm's over a plain retry, and `rates` its success."""
    helpful = [arm for arm in _CHEAPEST_FIRST if gains[arm].low > 0]
    if not helpful:
        return (
            "Advised: algorithm.name=rl, as no lesson clearly beat a plain retry. "
            "More tasks, richer feedback, an SFT stage or a larger model may change that."
        )
    best = max(gains[arm].mean for arm in helpful)
    arm = next(arm for arm in helpful if gains[arm].mean >= _NEARLY * best)
    settings = [f"algorithm.reflection={_CHEAPEST_FIRST[arm]}"]
    placebo = gains.get("placebo")
    lessons_carry_over = arm == "reflection" and placebo is not None and placebo.low > 0
    if rates[arm] < _SELDOM or lessons_carry_over:
        settings += ["algorithm.retries=3", "algorithm.retry_per=task"]
    if lessons_carry_over:
        settings.append("algorithm.memory=bank")
    return f"Advised: {' '.join(settings)}"
