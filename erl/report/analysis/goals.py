"""What it cost each experiment to reach a chosen success in evaluation."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean

from erl.report.analysis.measures import COSTS, STEPS, Cost
from erl.report.analysis.runs import Run
from erl.report.analysis.summary import Figure, figure_across

_ROUND_GOALS = [percent / 100 for percent in range(5, 101, 5)]


def default_goal(runs: Sequence[Run]) -> float:
    """The lowest `eval.stop_at`, if a run has reached it. Or the highest round goal that all have, or that any has."""
    stops = [stop for stop in _stops(runs) if count_reached(runs, stop)]
    if stops:
        return min(stops)
    by_all = [goal for goal in _ROUND_GOALS if count_reached(runs, goal) == len(runs)]
    by_any = [goal for goal in _ROUND_GOALS if count_reached(runs, goal)]
    return max(by_all or by_any, default=0.5)


def goals_on_offer(runs: Sequence[Run], chosen: float) -> list[float]:
    return sorted({*_ROUND_GOALS, *_stops(runs), chosen})


def count_reached(runs: Sequence[Run], goal: float) -> int:
    return len(STEPS.to_reach(goal).values(runs))


def costs_of(runs: Sequence[Run], goal: float) -> dict[str, Figure]:
    """For the seeds of one experiment."""
    reached = count_reached(runs, goal)
    figures = {"Reached by": Figure(f"{reached} of {len(runs)}")}
    for cost in COSTS:
        if reached == len(runs):
            figures[cost.label] = figure_across(cost.to_reach(goal), runs)
        else:
            figures[cost.label] = Figure(f"over {cost.text(_lower_bound(cost, runs, goal))}")
    return figures


def _lower_bound(cost: Cost, runs: Sequence[Run], goal: float) -> float:
    """A mean over only the runs that got there would flatter. The others would need more than they have spent."""
    spent = [cost.to_reach(goal).values([run]) or cost.total.values([run]) or [0.0] for run in runs]
    return fmean(value for (value,) in spent)


def _stops(runs: Sequence[Run]) -> list[float]:
    return [run.settings["eval.stop_at"] for run in runs if run.settings["eval.stop_at"]]
