"""As much of a run's memory as fits in the page."""

from __future__ import annotations

from erl.report.analysis.runs import Run
from erl.report.page.curves import evenly
from erl.report.page.embedding import NAME_CHARACTERS, size_of, text_of
from erl.runs.history import Record, read_memory

_LESSONS = 1_000


def memory_of(run: Run, room: int) -> Record:
    """Evenly spaced lessons within `room` bytes, and how many entered the memory."""
    admitted = read_memory(run.folder)
    count = _LESSONS
    while True:
        shown = [_lesson(admitted[index]) for index in evenly(len(admitted), count)]
        if not shown or size_of(shown) <= room:
            break
        count = len(shown) // 2
    # Only in the paper's memory does a lesson replace the one before it, so that the two are worth comparing.
    return {"shown": shown, "admitted": len(admitted), "replaces": run.settings.get("algorithm.memory") is True}


def _lesson(record: Record) -> Record:
    source = text_of(record.get("source"), NAME_CHARACTERS)
    return {"step": record["step"], "source": source, "lesson": text_of(record.get("lesson"))}
