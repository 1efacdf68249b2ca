"""Is one model better than another? Both have played the same tasks with the same seeds."""

from __future__ import annotations

from typing import Any

from erl.config.schema import Config
from erl.evaluation.scores import Played, summarise
from erl.evaluation.statistics import Estimate, difference
from erl.types import End

_OF_THE_OLD = ("success", "success_low", "success_high", "reward", "errors")


def compare(new: Played, old: Played, config: Config) -> dict[str, Any]:
    """The `compare/` keys. A task is won if more of the new model's attempts at it succeeded."""
    scores = summarise(old, config, "attempts of the model given by --against")
    gain = gain_over(new, old)
    gaps = [sum(one) - sum(other) for one, other in zip(_outcomes(new), _outcomes(old), strict=True)]
    won = sum(gap > 0 for gap in gaps)
    lost = sum(gap < 0 for gap in gaps)
    return {
        **{f"compare/old_{name}": scores[f"eval/{name}"] for name in _OF_THE_OLD},
        **gain.as_metrics("compare/gain"),
        "compare/won": won,
        "compare/lost": lost,
        "compare/verdict": _verdict(gain, won, lost, len(gaps)),
    }


def gain_over(new: Played, old: Played) -> Estimate:
    """A fault counts as not solved, but each bound allows that it hid a success: an outage must not make a winner."""
    plain = difference(_outcomes(new), _outcomes(old))
    worst = difference(_outcomes(new), _outcomes(old, fault=True))
    best = difference(_outcomes(new, fault=True), _outcomes(old))
    return Estimate(plain.mean, worst.low, best.high)


def _outcomes(played: Played, fault: bool = False) -> list[list[bool]]:
    return [[fault if each.end is End.ERROR else each.success for each in attempts] for _, attempts in played]


def _verdict(gain: Estimate, won: int, lost: int, tasks: int) -> str:
    finding = "No clear difference"
    if gain.low > 0:
        finding = "Better"
    elif gain.high < 0:
        finding = "Worse"
    return (
        f"{finding}: {100 * gain.mean:+.1f} points (95% interval {100 * gain.low:+.1f} to {100 * gain.high:+.1f}), "
        f"with {won} of {tasks} tasks won and {lost} lost."
    )
