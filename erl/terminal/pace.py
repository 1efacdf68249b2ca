"""How long a run has left: by the pace of its steps and, under `eval.stop_at`, the trend of its evaluations."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import linear_regression

_STEPS = 100  # whose mean length is the pace
_EVALUATIONS = 3  # through which the trend is drawn


@dataclass(frozen=True)
class Goal:
    """Training ends at the first evaluation that reaches `success`."""

    success: float
    every: int  # steps between evaluations


@dataclass(frozen=True)
class TimeLeft:
    at_most: float  # seconds to the last step
    to_goal: float | None  # seconds to the goal, if the trend gets there sooner


class Pace:
    def __init__(self, steps: int, goal: Goal | None, now: float, evaluations: Sequence[tuple[int, float]]) -> None:
        """`evaluations` are the (step, success) of earlier starts."""
        self._steps = steps
        self._goal = goal
        self._ends = deque([now], maxlen=_STEPS + 1)
        self._evaluations = deque(evaluations, maxlen=_EVALUATIONS)
        self._step = 0

    def note(self, step: int, success: float | None, now: float) -> None:
        """A step has ended, with the success of its evaluation if it had one."""
        if step == 0:
            self._ends.clear()  # the evaluation before training says nothing of a step's pace
        self._ends.append(now)
        self._step = step
        if success is not None:
            self._evaluations.append((step, success))

    def left(self, now: float | None = None) -> TimeLeft | None:
        """As of `now`, or of the last step's end. None before a step has been timed, and when the run is over."""
        ends = list(self._ends)
        if len(ends) < 2 or self._step >= self._steps:
            return None
        a_step = (ends[-1] - ends[0]) / (len(ends) - 1)
        gone = 0.0 if now is None else now - ends[-1]

        def until(step: int) -> float:
            return max((step - self._step) * a_step - gone, 0.0)

        goal_step = self._goal_step()
        if goal_step is None or goal_step >= self._steps:
            return TimeLeft(until(self._steps), None)
        return TimeLeft(until(self._steps), until(goal_step)) if goal_step > self._step else None

    def _goal_step(self) -> int | None:
        evaluations = list(self._evaluations)
        if self._goal is None or not evaluations:
            return None
        step, success = evaluations[-1]
        if success >= self._goal.success:
            return step
        if len(evaluations) < 2:
            return None
        slope = linear_regression(*zip(*evaluations, strict=True)).slope
        if slope <= 1e-12:
            return None
        further_evaluations = math.ceil((self._goal.success - success) / slope / self._goal.every)
        return step + further_evaluations * self._goal.every
