"""The few figures at the top of a report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from erl.report.runs import Group
from erl.report.wording import duration, percent

_RECENT = 10  # steps


@dataclass(frozen=True)
class Figure:
    value: str  # the mean over seeds
    detail: str  # for one run, what it is measured on; for several, their range


def summary_of(group: Group) -> dict[str, Figure]:
    """Figures by label, with only those that were measured."""
    runs = group.runs
    evaluations = [run.measured("eval/success") for run in runs]
    before = [values[0] for steps, values in evaluations if len(steps) and steps[0] == 0]
    after = [(steps[-1], values[-1]) for steps, values in evaluations if len(steps) and steps[-1] > 0]
    trained = [run for run in runs if len(run.steps) and run.steps[-1] > 0]

    def recent(key: str, text: Callable[[float], str]) -> Figure | None:
        tails = [values[-_RECENT:] for run in runs if len(values := run.measured(key)[1])]
        count = len(tails[0]) if tails else 0
        detail = f"last {count} steps" if count > 1 else "in one step"
        return _figure([tail.mean() for tail in tails], text, detail)

    first = recent("success/first", percent)
    figures = {
        "Evaluation before": _figure(before, percent, "at step 0"),
        "Evaluation now": _figure([value for _, value in after], percent, f"at step {after[0][0]}" if after else ""),
        "First attempts": first,
        "Loss": None if first else recent("loss", "{:.3g}".format),
        "Steps": _figure([run.steps[-1] for run in trained], "{:,.0f}".format, ""),
        "Tokens": _figure(
            [run.spent("tokens/sampled", "tokens/trained")[-1] for run in trained], _count, "sampled + trained"
        ),
        "Time": _figure([run.spent("time/step")[-1] for run in trained], _seconds, "in training steps"),
    }
    return {label: figure for label, figure in figures.items() if figure is not None}


def _figure(values: Sequence[float], text: Callable[[float], str], detail: str) -> Figure | None:
    if not values:
        return None
    if len(values) > 1:
        low, high = text(min(values)), text(max(values))
        detail = "" if low == high else f"{low} to {high}"
    return Figure(text(fmean(values)), detail)


def _count(value: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if value >= size * 0.9995:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.0f}"


def _seconds(value: float) -> str:
    return f"{value:.3g} s" if value < 100 else duration(value)
