"""What `algorithm.reflection=auto` chose after a step, and why, from that step's metrics."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from erl.report.analysis.wording import percent


class Choice(NamedTuple):
    what: str
    why: str


def choice_after(metrics: Mapping[str, Any]) -> Choice | None:
    """None without `auto`."""
    if metrics.get("auto/searching") is None:
        return None
    if metrics["auto/searching"]:
        return Choice("each lesson in turn", "too few tasks have given a gradient yet")
    yields = _family(metrics, "auto/yield/")
    without = yields.pop("none")
    if not yields:
        return Choice("no retry", "no task has been lost while one was on trial")
    chosen = next((arm for arm, is_chosen in _family(metrics, "auto/chosen/").items() if is_chosen), None)
    best = chosen or max(yields, key=yields.__getitem__)
    wins = f"wins {percent(metrics[f'auto/won/{best}'])} of lost tasks"
    gain = f"so a thousand tokens give {yields[best]:.2g} tasks a gradient, against {without:.2g} with no retry"
    if chosen:
        return Choice(chosen, f"it {wins}, {gain}")
    return Choice("no retry", f"the best, {best}, {wins}, {gain}")


def _family(metrics: Mapping[str, Any], prefix: str) -> dict[str, float]:
    measured = {key: value for key, value in metrics.items() if value is not None}
    return {key.removeprefix(prefix): value for key, value in measured.items() if key.startswith(prefix)}
