"""From the probe's figures to the settings that are worth trying first."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

_CHEAPEST_FIRST = {"feedback": "feedback", "transcript": "transcript", "reflection": "model"}  # arm: its setting
_NEARLY = 0.8  # of the best gain; a cheaper lesson that reaches this is preferred
_SELDOM = 0.5  # of informed retries succeed; below this a chain pays


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


def advise(
    gains: Mapping[str, Estimate], rates: Mapping[str, float], *, rewards_differ: bool = True, greedy: bool = False
) -> str:
    """`gains` are each arm's over a plain retry, and `rates` its success. Only what has a gradient is advised.

    `rewards_differ`: between attempts at one task with no lesson. If those were `greedy`, they hardly could.
    """
    helpful = [arm for arm in _CHEAPEST_FIRST if gains[arm].low > 0]
    if helpful:
        return f"Advised: {_settings(helpful, gains, rates)}"
    if rewards_differ:
        return (
            "Advised: algorithm.name=rl, as no lesson clearly beat a plain retry. "
            "More tasks, richer feedback, an SFT stage or a larger model may change that."
        )
    if greedy:
        return (
            "No advice: no lesson clearly beat a plain retry, and greedy attempts cannot show whether RL has a "
            "gradient. Probe again with eval.temperature=null eval.top_k=0."
        )
    promising = [arm for arm in _CHEAPEST_FIRST if gains[arm].mean > 0]
    if promising:
        return (
            f"Advised, on little evidence: {_settings(promising, gains, rates)} "
            "(plain RL has no gradient here, and some retries with a lesson succeeded)."
        )
    return (
        "Advised: no RL yet. All attempts at a task earned the same reward, and no lesson led to a success, so there "
        "is no gradient. Try SFT first (sft.steps), a denser reward, easier tasks or a larger model."
    )


def _settings(helpful: Sequence[str], gains: Mapping[str, Estimate], rates: Mapping[str, float]) -> str:
    best = max(gains[arm].mean for arm in helpful)
    arm = next(arm for arm in helpful if gains[arm].mean >= _NEARLY * best)
    settings = [f"algorithm.reflection={_CHEAPEST_FIRST[arm]}"]
    placebo = gains.get("placebo")
    lessons_carry_over = arm == "reflection" and placebo is not None and placebo.low > 0
    if rates[arm] < _SELDOM or lessons_carry_over:
        settings += ["algorithm.retries=3", "algorithm.retry_per=task"]
    if lessons_carry_over:
        settings.append("algorithm.memory=bank")
    return " ".join(settings)
