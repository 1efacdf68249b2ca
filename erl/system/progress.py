"""Long work says how far it is, as it would log, and whoever shows progress listens."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

Listener = Callable[[str, int, int], None]

_listeners: list[Listener] = []


def report_progress(phase: str, done: int = 0, total: int = 0) -> None:
    """`phase` is a few words, such as "loading the model". A `total` of 0 is unknown."""
    for listener in _listeners[-1:]:
        listener(phase, done, total)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """The innermost listener alone is told."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextlib.contextmanager
def progress_hidden() -> Iterator[None]:
    """Show nothing while a person types, or while another process shows its own progress."""
    report_progress("")
    try:
        yield
    finally:
        report_progress("working")
