"""What a command is doing at this moment, as one line."""

from __future__ import annotations

import time
from dataclasses import dataclass

from rich.console import RenderableType
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from erl.report.analysis.wording import duration, one_line


@dataclass(frozen=True)
class _Phase:
    name: str
    done: int
    total: int
    since: float


class Activity:
    """Noting is cheap, and safe while another thread draws."""

    def __init__(self) -> None:
        self._phase = _Phase("starting", 0, 0, time.monotonic())
        self._spinner = Spinner("dots", style="cyan")

    @property
    def hidden(self) -> bool:
        return not self._phase.name

    def note(self, name: str, done: int = 0, total: int = 0) -> None:
        last = self._phase
        goes_on = name == last.name and done >= last.done
        self._phase = _Phase(name, done, total, last.since if goes_on else time.monotonic())

    def draw(self, width: int) -> RenderableType:
        phase = self._phase
        now = time.monotonic()
        cells: list[RenderableType] = [self._spinner.render(now), Text(one_line(phase.name, 60), no_wrap=True)]
        if phase.total:
            cells.append(ProgressBar(phase.total, phase.done, width=bar_width(width), complete_style="dim cyan"))
            cells.append(Text(f"{phase.done:,}/{phase.total:,}", no_wrap=True))
        cells.append(Text(duration(now - phase.since), "dim", no_wrap=True))
        row = Table.grid(padding=(0, 1))
        row.add_row(*cells)
        return row


def bar_width(terminal_width: int) -> int:
    return 24 if terminal_width >= 72 else 10
