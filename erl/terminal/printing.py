"""Tables and lines for standard output, in whatever encoding it has."""

from __future__ import annotations

import sys

from rich.console import RenderableType
from rich.table import Table

from erl.terminal.screen import plain_console


def grid(columns: int) -> Table:
    """A column of labels, and others that wrap."""
    table = Table.grid(padding=(0, 2))
    table.add_column(min_width=14, no_wrap=True)
    for _ in range(columns - 1):
        table.add_column(overflow="fold")
    return table


def print_plainly(renderable: RenderableType) -> None:
    """With no spaces at the ends of its lines."""
    console = plain_console()
    with console.capture() as capture:
        console.print(renderable)
    for line in capture.get().splitlines():
        print_line(line.rstrip())


def print_line(line: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a log in another encoding must not end a run over one character
    print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)
