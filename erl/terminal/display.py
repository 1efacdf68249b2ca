"""What training shows in a terminal or a notebook: a live panel, or plain lines when the output goes elsewhere."""

from __future__ import annotations

import contextlib
import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import linear_regression
from typing import Any

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.text import Text

from erl.report.analysis.retries import choice_after
from erl.report.analysis.wording import duration, one_line, percent
from erl.terminal.screen import Draw, bar_width, grid, open_screen, print_plainly

# Metric: its label in the live panel, its label in a plain line, and its colour.
_RATES = {
    "success/first": ("first attempts", "first", "blue"),
    "success/retry": ("retries", "retry", "yellow"),
    "eval/success": ("evaluation", "eval", "green"),
}
_BLOCKS = "▁▂▃▄▅▆▇█"
_PACE_STEPS = 100  # whose mean length is the pace
_TREND_EVALUATIONS = 3  # through which the trend is drawn


@dataclass(frozen=True)
class Goal:
    """Training ends at the first evaluation that reaches `success`."""

    success: float
    every: int  # steps between evaluations

    def expected_step(self, evaluations: Sequence[tuple[int, float]]) -> float:
        """By the trend of these steps and successes. Infinite if it does not lead there."""
        if not evaluations:
            return math.inf
        step, success = evaluations[-1]
        if success >= self.success:
            return step
        slope = linear_regression(*zip(*evaluations, strict=True)).slope if len(evaluations) > 1 else 0
        if slope <= 1e-12:
            return math.inf
        further_evaluations = math.ceil((self.success - success) / slope / self.every)
        return step + further_evaluations * self.every


class Display:
    """Progress from `first_step` to `steps`. Calls only note the state; a thread draws it a few times a second."""

    def __init__(
        self,
        steps: int,
        first_step: int,
        title: str,
        goal: Goal | None = None,
        earlier: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """`earlier` are the metrics of the steps before a resume."""
        self._steps = steps
        self._title = one_line(title, 200)
        self._goal = goal
        self._done = max(first_step - 1, 0)
        self._history: dict[str, list[tuple[int, float]]] = {key: [] for key in _RATES}  # steps and values
        self._latest: Mapping[str, Any] = {}  # of the last step that trained
        self._lesson: str | None = None
        for metrics in earlier:
            self._remember(metrics)
        self._started = time.monotonic()
        self._step_ends = deque([self._started], maxlen=_PACE_STEPS + 1)
        self._live = False
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Display:
        screen = self._stack.enter_context(open_screen())
        self._stack.callback(self._leave_last_frame)
        if screen.in_notebook or screen.stdout.in_foreground():
            panel = screen.showing(screen.stdout, lambda width: self._draw(width, screen.status))
            self._live = self._stack.enter_context(panel)
        if not self._live:
            print(self._title, flush=True)
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def step(self, metrics: Mapping[str, Any], lesson: str | None) -> None:
        """A finished step, and its lesson if it had one. Step 0 is the evaluation before training."""
        if metrics["step"] == 0:
            self._step_ends.clear()  # that evaluation says nothing of a step's pace
        self._step_ends.append(time.monotonic())
        self._done = metrics["step"]
        before = choice_after(self._latest)
        self._remember(metrics)
        new_lesson = lesson if lesson != self._lesson else None
        self._lesson = lesson or self._lesson
        if not self._live:
            print(self._line(metrics, new_lesson), flush=True)
            if (choice := choice_after(metrics)) and (before is None or choice.what != before.what):
                print(f"auto chose {choice.what}: {choice.why}", flush=True)

    def _remember(self, metrics: Mapping[str, Any]) -> None:
        if metrics["step"] > 0:
            self._latest = metrics
        for key, history in self._history.items():
            if _measured(metrics.get(key)):
                history.append((metrics["step"], metrics[key]))

    def _line(self, metrics: Mapping[str, Any], lesson: str | None) -> str:
        parts = [f"step {metrics['step']}/{self._steps}"]
        parts += [
            f"{word} {percent(metrics[key])}" for key, (_, word, _) in _RATES.items() if _measured(metrics.get(key))
        ]
        parts += _speed(metrics)
        parts += self._time_left(self._step_ends[-1])[:1]
        if lesson:
            parts.append(f"lesson: {one_line(lesson, 80)}")
        return "  ".join(parts)

    def _time_left(self, now: float) -> list[str]:
        """The best estimate first. There is none before a step has been timed, and when the run is over."""
        ends = list(self._step_ends)
        evaluations = self._history["eval/success"][-_TREND_EVALUATIONS:]
        goal_step = self._goal.expected_step(evaluations) if self._goal else math.inf
        if len(ends) < 2 or self._done >= min(goal_step, self._steps):
            return []
        pace = (ends[-1] - ends[0]) / (len(ends) - 1)

        def until(step: float) -> str:
            return duration(max((step - self._done) * pace - (now - ends[-1]), 0))

        if self._goal is None:
            return [f"{until(self._steps)} left"]
        if goal_step >= self._steps:
            return [f"at most {until(self._steps)} left"]
        return [f"about {until(goal_step)} left", f"at most {until(self._steps)}"]

    def _leave_last_frame(self) -> None:
        if self._live:
            print()  # the cursor's line, which may hold a ^C
            print_plainly(self._draw)

    def _draw(self, terminal_width: int, status: Draw | None = None) -> RenderableType:
        """The last frame has no `status`, and no time left."""
        now = time.monotonic()
        width = bar_width(terminal_width)
        clock = [f"{duration(now - self._started)} gone", *(self._time_left(now) if status else [])]

        rows = grid(3)
        bar = ProgressBar(total=self._steps, completed=self._done, width=width, complete_style="cyan")
        rows.add_row(f"step {self._done}/{self._steps}", bar, ", ".join(clock))
        for key, (label, _, colour) in _RATES.items():
            if history := self._history[key][:]:
                sparkline = _sparkline([value for _, value in history], width)
                rows.add_row(label, Text(sparkline, colour), self._rate(key, *history[-1]))

        notes = grid(2)
        if speed := _speed(self._latest):
            notes.add_row("last step", ", ".join(speed))
        if choice := choice_after(self._latest):
            notes.add_row("auto chose", Text(f"{choice.what}: {choice.why}", no_wrap=False))
        if self._lesson:
            notes.add_row("latest lesson", Text(one_line(self._lesson, 7 * width), "italic", no_wrap=False))
        parts: list[RenderableType] = [Text(self._title, "bold"), rows, notes]
        return Group(*parts, status(terminal_width)) if status else Group(*parts)

    def _rate(self, key: str, step: int, value: float) -> Text:
        text = Text.assemble((f"{percent(value):>4}", "bold"))
        if key == "eval/success":
            text.append(f" at step {step}", "dim")
            if self._goal is not None:
                text.append(f", stops at {percent(self._goal.success)}", "dim")
        elif not _measured(self._latest.get(key)):
            text.append(" earlier; none in this step", "dim")
        return text


def _measured(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _speed(metrics: Mapping[str, Any]) -> list[str]:
    """The loss where there is no success to show, and tokens, sampled and trained, a second."""
    parts = []
    if metrics.get("success/first") is None and metrics.get("loss") is not None:
        parts.append(f"loss {metrics['loss']:.4g}")
    if seconds := metrics.get("time/step"):
        tokens = (metrics.get("tokens/sampled") or 0) + (metrics.get("tokens/trained") or 0)
        parts.append(f"{tokens / seconds:,.0f} tokens/s")
    return parts


def _sparkline(shares: Sequence[float], width: int) -> str:
    """The whole history on a scale from 0 to 1, averaged down to `width` cells."""
    cells = min(width, len(shares))
    parts = (shares[len(shares) * cell // cells : len(shares) * (cell + 1) // cells] for cell in range(cells))
    return "".join(_BLOCKS[min(max(round(7 * sum(part) / len(part)), 0), 7)] for part in parts)
