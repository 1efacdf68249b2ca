"""The figures by which a run is summed up, and their means over seeds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np

from erl.report.analysis.runs import Run
from erl.report.analysis.wording import count, percent, plural, time_span
from erl.runs.scores import TRAINED_ON

RECENT = 10  # steps

_FEW_DEGREES = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764}
_SERIES = (1.959964, 2.372271, 2.822499, 2.555850, 1.589534)  # Cornish and Fisher's, in powers of 1 / degrees


@dataclass(frozen=True)
class Figure:
    value: str  # for several runs, their mean
    detail: str = ""  # for one run, its unit and what it is measured on; for several, the interval


@dataclass(frozen=True)
class Measure:
    column: str  # in the CSV
    label: str
    of: Callable[[Run], float | None]
    text: Callable[[float], str]
    least: float = 0.0
    most: float = math.inf

    def values(self, runs: Sequence[Run]) -> list[float]:
        """Of the runs that have it."""
        return [float(value) for value in map(self.of, runs) if value is not None]

    def interval(self, values: Sequence[float]) -> tuple[float, float]:
        """Student's at 95%, for the mean of two seeds or more, kept within the values that are possible."""
        mean = fmean(values)
        half = t_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
        return max(mean - half, self.least), min(mean + half, self.most)

    def across(self, runs: Sequence[Run]) -> Figure:
        values = self.values(runs)
        details = []
        if len(set(values)) > 1:
            details.append(" to ".join(map(self.text, self.interval(values))))
        if len(values) < len(runs):
            details.append(f"{len(values)} of {len(runs)} runs")
        return Figure(self.text(fmean(values)), ", ".join(details))


@dataclass(frozen=True)
class Cost:
    """What training spends."""

    name: str
    label: str
    by_step: Callable[[Run], np.ndarray]  # the running total at each of the run's steps
    text: Callable[[float], str]

    @property
    def total(self) -> Measure:
        return Measure(self.name, self.label, lambda run: self.by_step(run)[-1] if run.last_step else None, self.text)

    def to_reach(self, goal: float) -> Measure:
        """Up to the first evaluation whose success is at least `goal`."""

        def spent(run: Run) -> float | None:
            steps, success = run.scores()
            reached = steps[success >= goal - 1e-9]
            return self.by_step(run)[np.searchsorted(run.steps, reached[0])] if len(reached) else None

        return Measure(f"{self.name}_to_goal", self.label, spent, self.text)


def summary_of(run: Run) -> dict[str, Figure]:
    """Figures by label, with only those that were measured."""
    return {
        measure.label: Figure(measure.text(value), _DETAILS[measure.label](run))
        for measure in MEASURES
        for value in measure.values([run])
    }


def summary_across(runs: Sequence[Run]) -> dict[str, Figure]:
    """The same for the seeds of one experiment."""
    return {measure.label: measure.across(runs) for measure in MEASURES if measure.values(runs)}


def t_quantile(degrees: int) -> float:
    """At 97.5%, to within 0.001."""
    return _FEW_DEGREES.get(degrees) or sum(term / degrees**power for power, term in enumerate(_SERIES))


def _before(run: Run) -> float | None:
    steps, success = run.scores()
    return success[0] if len(steps) and steps[0] == 0 else None


def _latest(run: Run) -> float | None:
    steps, success = run.scores()
    return success[-1] if len(steps) and steps[-1] > 0 else None


def _recent(run: Run, key: str) -> float | None:
    _, values = run.measured(key)
    return values[-RECENT:].mean() if len(values) else None


def _loss(run: Run) -> float | None:
    """Only where there is no success to show, as under SFT."""
    return _recent(run, "loss") if _recent(run, "success/first") is None else None


def _evaluation(run: Run, index: int) -> str:
    step = run.scores()[0][index]
    low = run.at(step, "eval/success_low")
    high = run.at(step, "eval/success_high")
    tasks = run.at(step, "eval/tasks")
    faults = run.at(step, "eval/errors")
    details = [f"success at step {step:,}"]
    if tasks and low is not None and high is not None:
        details.append(f"{percent(low)} to {percent(high)}: the 95% interval over {plural(int(tasks), 'task')}")
    if trained_on := run.at(step, TRAINED_ON):
        details.append(f"⚠\ufe0e not held out: {plural(int(trained_on), 'task')} in the training data")
    if faults:
        details.append(f"⚠\ufe0e {plural(int(faults), 'attempt')} ended by a fault")
    return "\n".join(details)


def _last_steps(run: Run, key: str) -> str:
    steps = min(len(run.measured(key)[0]), RECENT)
    return f"the last {steps} steps" if steps > 1 else "one step"


BEFORE = Measure("eval_success_before", "Evaluation before", _before, percent, most=1)
LATEST = Measure("eval_success_latest", "Evaluation now", _latest, percent, most=1)
FIRST = Measure("first_attempt_success", "First attempts", lambda run: _recent(run, "success/first"), percent, most=1)
LOSS = Measure("loss", "Loss", _loss, "{:.3g}".format, least=-math.inf)

STEPS = Cost("steps", "Steps", lambda run: run.steps, "{:,.0f}".format)
TOKENS = Cost("tokens", "Tokens", lambda run: run.spent("tokens/sampled", "tokens/trained"), count)
TIME = Cost("seconds", "Time", lambda run: run.spent("time/step"), time_span)
COSTS = (STEPS, TOKENS, TIME)

MEASURES = (BEFORE, LATEST, FIRST, LOSS, *(cost.total for cost in COSTS))

_DETAILS: dict[str, Callable[[Run], str]] = {
    BEFORE.label: lambda run: _evaluation(run, 0),
    LATEST.label: lambda run: _evaluation(run, -1),
    FIRST.label: lambda run: f"success in training, over {_last_steps(run, 'success/first')}",
    LOSS.label: lambda run: f"nats a token, over {_last_steps(run, 'loss')}",
    STEPS.label: lambda run: f"of {run.settings['train.steps']:,} in train.steps",
    TOKENS.label: lambda run: "tokens sampled plus tokens trained",
    TIME.label: lambda run: "in training steps, without evaluation",
}
