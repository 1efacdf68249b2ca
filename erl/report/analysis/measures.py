"""The numbers by which runs are summed up and compared."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from erl.report.analysis.intervals import Estimate, across_seeds
from erl.report.analysis.runs import Run
from erl.report.analysis.wording import count, percent, time_span

RECENT = 10  # steps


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

    def estimate(self, values: Sequence[float]) -> Estimate:
        return across_seeds(values, self.least, self.most)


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


BEFORE = Measure("eval_success_before", "Evaluation before", _before, percent, most=1)
LATEST = Measure("eval_success_latest", "Evaluation now", _latest, percent, most=1)
FIRST = Measure("first_attempt_success", "First attempts", lambda run: _recent(run, "success/first"), percent, most=1)
LOSS = Measure("loss", "Loss", _loss, "{:.3g}".format, least=-math.inf)

STEPS = Cost("steps", "Steps", lambda run: run.steps, "{:,.0f}".format)
TOKENS = Cost("tokens", "Tokens", lambda run: run.spent("tokens/sampled", "tokens/trained"), count)
TIME = Cost("seconds", "Time", lambda run: run.spent("time/step"), time_span)
COSTS = (STEPS, TOKENS, TIME)

MEASURES = (BEFORE, LATEST, FIRST, LOSS, *(cost.total for cost in COSTS))
