"""What training shows in a terminal: a live panel, or plain lines when the output goes elsewhere."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.text import Text

from erl.report.analysis.wording import duration, one_line, percent
from erl.terminal.activity import Activity, bar_width
from erl.terminal.pace import Goal, Pace
from erl.terminal.printing import grid, print_line, print_plainly
from erl.terminal.screen import open_screen, plain_console

# Metric: its label in the live panel, its label in a plain line, and its colour.
_RATES = {
    "success/first": ("first attempts", "first", "blue"),
    "success/retry": ("retries", "retry", "yellow"),
    "eval/success": ("evaluation", "eval", "green"),
}
_BLOCKS = "▁▂▃▄▅▆▇█"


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
        self._history: dict[str, list[float]] = {key: [] for key in _RATES}
        self._latest: Mapping[str, Any] = {}  # of the last step that trained
        self._evaluated_step = 0
        self._lesson: str | None = None
        for metrics in earlier:
            self._remember(metrics)
        self._started = time.monotonic()
        evaluations = [(each["step"], each["eval/success"]) for each in earlier if _measured(each.get("eval/success"))]
        self._pace = Pace(steps, goal, self._started, evaluations)
        self._activity: Activity | None = None  # while the display is open
        self._live = False
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Display:
        screen = self._stack.enter_context(open_screen())
        self._activity = screen.activity
        self._stack.callback(self._leave_last_frame)
        self._live = self._stack.enter_context(screen.panel(self._draw))
        if not self._live:
            print_line(self._title)
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def step(self, metrics: Mapping[str, Any], lesson: str | None) -> None:
        """A finished step, and its lesson if it had one. Step 0 is the evaluation before training."""
        success = metrics.get("eval/success")
        self._pace.note(metrics["step"], success if _measured(success) else None, time.monotonic())
        self._done = metrics["step"]
        self._remember(metrics)
        new_lesson = lesson if lesson != self._lesson else None
        self._lesson = lesson or self._lesson
        if not self._live:
            print_line(self._line(metrics, new_lesson))

    def _remember(self, metrics: Mapping[str, Any]) -> None:
        if metrics["step"] > 0:
            self._latest = metrics
        for key, history in self._history.items():
            if _measured(metrics.get(key)):
                history.append(metrics[key])
        if _measured(metrics.get("eval/success")):
            self._evaluated_step = metrics["step"]

    def _line(self, metrics: Mapping[str, Any], lesson: str | None) -> str:
        parts = [f"step {metrics['step']}/{self._steps}"]
        parts += [
            f"{word} {percent(metrics[key])}" for key, (_, word, _) in _RATES.items() if _measured(metrics.get(key))
        ]
        parts += _speed(metrics)
        parts += self._time_left()[:1]
        if lesson:
            parts.append(f"lesson: {one_line(lesson, 80)}")
        return "  ".join(parts)

    def _time_left(self, now: float | None = None) -> list[str]:
        """The best estimate first."""
        left = self._pace.left(now)
        if left is None:
            return []
        if self._goal is None:
            return [f"{duration(left.at_most)} left"]
        if left.to_goal is None:
            return [f"at most {duration(left.at_most)} left"]
        return [f"about {duration(left.to_goal)} left", f"at most {duration(left.at_most)}"]

    def _leave_last_frame(self) -> None:
        self._activity = None
        if self._live:
            print_line("")  # the cursor's line, which may hold a ^C
            print_plainly(self._draw(plain_console().width))

    def _draw(self, terminal_width: int) -> RenderableType:
        now = time.monotonic()
        activity = self._activity
        width = bar_width(terminal_width)
        clock = [f"{duration(now - self._started)} gone", *(self._time_left(now) if activity else [])]

        rows = grid(3)
        bar = ProgressBar(total=self._steps, completed=self._done, width=width, complete_style="cyan")
        rows.add_row(f"step {self._done}/{self._steps}", bar, ", ".join(clock))
        for key, (label, _, colour) in _RATES.items():
            history = self._history[key][:]
            if history:
                rows.add_row(label, Text(_sparkline(history, width), colour), self._rate(key, history[-1]))

        notes = grid(2)
        speed = _speed(self._latest)
        if speed:
            notes.add_row("last step", ", ".join(speed))
        if self._lesson:
            notes.add_row("latest lesson", Text(one_line(self._lesson, 7 * width), "italic", no_wrap=False))
        parts: list[RenderableType] = [Text(self._title, "bold"), rows, notes]
        return Group(*parts, activity.draw(terminal_width)) if activity else Group(*parts)

    def _rate(self, key: str, value: float) -> Text:
        text = Text.assemble((f"{percent(value):>4}", "bold"))
        if key == "eval/success":
            text.append(f" at step {self._evaluated_step}", "dim")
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
