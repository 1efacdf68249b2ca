"""What training shows in a terminal: a live display, or plain lines when the output goes elsewhere."""

from __future__ import annotations

import math
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from erl.report.wording import duration, one_line, percent

# Metric: its label in the live display, its label in a plain line, and its colour.
_RATES = {
    "success/first": ("first attempts", "first", "blue"),
    "success/retry": ("retries", "retry", "yellow"),
    "eval/success": ("evaluation", "eval", "green"),
}
_BLOCKS = "▁▂▃▄▅▆▇█"
_SHOWN_TURNS = 8


class Display:
    """Progress from `first_step` to `steps`. Calls only note the state; a thread draws it a few times a second."""

    def __init__(self, steps: int, first_step: int, title: str) -> None:
        self._steps, self._title = steps, one_line(title, 200)
        self._done = max(first_step - 1, 0)
        self._phase = ("", 0, 0)
        self._history: dict[str, list[float]] = {key: [] for key in _RATES}
        self._latest: Mapping[str, Any] = {}  # of the last step that trained
        self._evaluated: Mapping[str, Any] = {}
        self._lesson: str | None = None
        self._started = time.monotonic()
        self._ends = deque([self._started], maxlen=101)  # when recent steps ended
        self._seconds_left: float | None = None  # as of the last of those
        self._live: Live | None = None

    def __enter__(self) -> Display:
        console = _console()
        if sys.stdout.isatty() and console.is_interactive:
            self._live = Live(
                console=console, get_renderable=self._draw, refresh_per_second=4, redirect_stderr=sys.stderr.isatty()
            )
            self._live.start(refresh=True)
        else:
            _print_line(self._title)
        return self

    def __exit__(self, *exception: object) -> None:
        self._phase, self._seconds_left = ("", 0, 0), None
        if self._live is not None:
            self._live.stop()
            self._live = None

    def phase(self, name: str, done: int = 0, total: int = 0) -> None:
        """What the step is doing, and how far that has come."""
        self._phase = (name, done, total)

    def step(self, metrics: Mapping[str, Any], lesson: str | None) -> None:
        """A finished step, and its lesson if it had one. Step 0 is the evaluation before training."""
        step = metrics["step"]
        if step == 0:
            self._ends.clear()  # that evaluation says nothing of a step's pace
        self._ends.append(time.monotonic())
        if step > 0:
            self._done, self._latest = step, metrics
            self._seconds_left = (self._ends[-1] - self._ends[0]) / (len(self._ends) - 1) * (self._steps - step)
        for key, history in self._history.items():
            if _measured(metrics.get(key)):
                history.append(metrics[key])
        if _measured(metrics.get("eval/success")):
            self._evaluated = metrics
        new_lesson = lesson if lesson != self._lesson else None
        self._lesson = lesson or self._lesson
        if self._live is None:
            _print_line(self._line(metrics, new_lesson))

    def _line(self, metrics: Mapping[str, Any], lesson: str | None) -> str:
        parts = [f"step {metrics['step']}/{self._steps}"]
        parts += [
            f"{word} {percent(metrics[key])}" for key, (_, word, _) in _RATES.items() if _measured(metrics.get(key))
        ]
        parts += _pace(metrics)
        if self._seconds_left:
            parts.append(f"{duration(self._seconds_left)} left")
        if lesson:
            parts.append(f"lesson: {one_line(lesson, 80)}")
        return "  ".join(parts)

    def _draw(self) -> RenderableType:
        now = time.monotonic()
        clock = f"{duration(now - self._started)} gone"
        if left := self._seconds_left:
            clock += f", {duration(max(left - (now - self._ends[-1]), 0))} left"
        width = 24 if self._live is None or self._live.console.width >= 72 else 10

        rows = _grid(3)
        bar = ProgressBar(total=self._steps, completed=self._done, width=width, complete_style="cyan")
        rows.add_row(f"step {self._done}/{self._steps}", bar, clock)
        name, done, total = self._phase
        if total:
            bar = ProgressBar(total=total, completed=done, width=width, complete_style="dim cyan")
            rows.add_row(one_line(name, 14), bar, f"{done}/{total}", style="dim")
        elif name:
            rows.add_row(one_line(name, 14), style="dim")
        for key, (label, _, colour) in _RATES.items():
            if history := self._history[key][:]:
                rows.add_row(label, Text(_sparkline(history, width), colour), self._rate(key, history[-1]))

        notes = _grid(2)
        if pace := _pace(self._latest):
            notes.add_row("last step", ", ".join(pace))
        if self._lesson:
            notes.add_row("latest lesson", Text(one_line(self._lesson, 7 * width), "italic", no_wrap=False))
        return Group(Text(self._title, "bold"), rows, notes)

    def _rate(self, key: str, value: float) -> Text:
        text = Text.assemble((f"{percent(value):>4}", "bold"))
        if key == "eval/success":
            text.append(f" at step {self._evaluated.get('step', 0)}", "dim")
        elif not _measured(self._latest.get(key)):
            text.append(" earlier; none in this step", "dim")
        return text


def show_episode(episode: Mapping[str, Any]) -> None:
    """Print a stored episode: the first attempt and its feedback, the lesson, and the retry."""
    rows = _grid(2)
    rows.add_row("task", one_line(str(episode["task"]), 200))
    _add_attempt(rows, "first attempt", episode["first"])
    if episode["first"].get("feedback"):
        rows.add_row("feedback", Text(one_line(episode["first"]["feedback"], 400), no_wrap=False))
    if (reflection := episode.get("reflection")) is not None:
        label, text = ("lesson", reflection["lesson"]) if reflection["lesson"] else ("no lesson in", reflection["text"])
        rows.add_row(label, Text(one_line(text, 600), "italic yellow", no_wrap=False))
    if episode.get("second") is not None:
        _add_attempt(rows, "retry", episode["second"])
    console = _console()
    with console.capture() as capture:
        console.print(rows)
    for line in capture.get().splitlines():
        _print_line(line.rstrip())


def _add_attempt(rows: Table, label: str, attempt: Mapping[str, Any]) -> None:
    verdict = ("succeeded", "green") if attempt["success"] else ("failed", "red")
    rows.add_row(label, Text.assemble(verdict, f", reward {attempt['reward']:g}"))
    rows.add_row("", Text(one_line(attempt["observation"], 160), "dim", no_wrap=False))
    turns = attempt["turns"]
    lines = [
        Text.assemble(
            (f"> {one_line(turn['text'], 80)}", "bold"),
            (f"  {one_line(turn['observation'], 120)}", "dim"),
            no_wrap=False,
        )
        for turn in turns
    ]
    if len(lines) > _SHOWN_TURNS + 1:
        lines[_SHOWN_TURNS // 2 : -_SHOWN_TURNS // 2] = [Text(f"({len(turns) - _SHOWN_TURNS} more turns)", "dim")]
    for line in lines:
        rows.add_row("", line)


def _console() -> Console:
    # These also hold for what others print while the display is live, which goes through this console.
    return Console(markup=False, emoji=False, highlight=False)


def _grid(columns: int) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(min_width=14, no_wrap=True)
    for _ in range(columns - 1):
        grid.add_column(overflow="fold")
    return grid


def _print_line(line: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a log in another encoding must not end a run over one character
    print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _measured(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _pace(metrics: Mapping[str, Any]) -> list[str]:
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
