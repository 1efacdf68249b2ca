"""Progress in a notebook, which has no terminal: one output of the running cell is drawn again and again."""

from __future__ import annotations

from collections.abc import Callable

from rich.console import Console, RenderableType

from erl.system.secrets import redact

_WIDTH = 100  # characters; a kernel does not know its page's


def in_notebook() -> bool:
    return Console().is_jupyter


class Output:
    """Text with ANSI colours, which every front end shows, and which cannot hold a page's markup."""

    def __init__(self) -> None:
        from IPython.display import display

        self._console = Console(
            force_jupyter=False, force_terminal=True, width=_WIDTH, markup=False, emoji=False, highlight=False
        )
        self._handle = display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, draw: Callable[[int], RenderableType]) -> None:
        with self._console.capture() as capture:
            self._console.print(draw(_WIDTH))
        self._handle.update({"text/plain": redact(capture.get()).rstrip()}, raw=True)

    def erase(self) -> None:
        self._handle.update({"text/plain": ""}, raw=True)
