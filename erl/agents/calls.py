"""Gathers an attempt's model calls, and merges them into rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

from erl.types import Call, Completion, Ids, Reply


@dataclass(frozen=True)
class _Row:
    ids: Ids = ()
    lessonless_ids: Ids = ()


class CallLog:
    """A call joins the row that is an exact prefix of its prompt, or else opens a new one.

    Only each row's whole ids are held, so memory grows with the tokens and not with tokens x calls.
    """

    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._rows: list[_Row] = []

    def __len__(self) -> int:
        return len(self._calls)

    @property
    def calls(self) -> tuple[Call, ...]:
        return tuple(self._calls)

    def add(self, prompt_ids: Ids, completion: Completion, reply: Reply, lessonless_ids: Ids | None = None) -> int:
        """Returns the call's index. `lessonless_ids` is the whole prompt as it would have been with no lesson."""
        if lessonless_ids is None:
            lessonless_ids = prompt_ids
        number = self._row_continued_by(prompt_ids, lessonless_ids)
        row = self._rows[number]
        added = prompt_ids[len(row.ids) :]
        lessonless_added = lessonless_ids[len(row.lessonless_ids) :]
        call = Call(number, added, completion, reply)
        if lessonless_added != added:
            call = replace(call, lessonless_ids=lessonless_added)
        self._calls.append(call)
        self._rows[number] = _Row(prompt_ids + completion.ids, lessonless_ids + completion.ids)
        return len(self._calls) - 1

    def answer(self, index: int, observation: str, reward: float = 0.0) -> None:
        """Record what came back to a call."""
        self._calls[index] = replace(self._calls[index], observation=observation, reward=reward)

    def _row_continued_by(self, prompt_ids: Ids, lessonless_ids: Ids) -> int:
        for number in reversed(range(len(self._rows))):
            row = self._rows[number]
            if _starts_with(prompt_ids, row.ids) and _starts_with(lessonless_ids, row.lessonless_ids):
                return number
        self._rows.append(_Row())
        return len(self._rows) - 1


def _starts_with(ids: Ids, prefix: Ids) -> bool:
    return ids[: len(prefix)] == prefix
