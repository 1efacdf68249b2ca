"""What a `reward` or a `label` says of a reply. One that could mean two things is refused."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from erl.errors import InputError
from erl.logs.conversations import Mark
from erl.tasks.chats import BAD_WORDS, GOOD_WORDS, LABELS, OUTCOMES, said
from erl.tasks.files import Row, column_name

MARK_COLUMNS = (*OUTCOMES, *LABELS)

_THUMBS = {
    **dict.fromkeys(("thumbs_up", "thumb_up", "thumbsup", "👍"), Mark.GOOD),
    **dict.fromkeys(("thumbs_down", "thumb_down", "thumbsdown", "👎"), Mark.BAD),
}
_WORDS = {
    **_THUMBS,
    **dict.fromkeys((*GOOD_WORDS, "up", "like", "positive", "pass", "passed", "success"), Mark.GOOD),
    **dict.fromkeys((*BAD_WORDS, "down", "dislike", "negative", "no", "failure"), Mark.BAD),
}
_ALSO_CLASSES = ("yes", "no", "positive", "negative", "up", "down")


@dataclass
class Marks:
    """Reads the marks of one set of logs. It remembers them, since what a 0 means depends on the other numbers."""

    key: str  # of the options, for messages
    good_from: float | None = None
    bad_up_to: float | None = None
    _first_at: dict[tuple[str, float], str] = field(default_factory=dict)

    def of(self, row: Row, reply: str) -> Mark | None:
        """None if the row has no mark. UNMARKED if its number lies between the thresholds."""
        values = {name: value for name in MARK_COLUMNS if (value := row.find(name)) is not None}
        marks = {name: self._read(name, value, row.where, reply) for name, value in values.items()}
        if thumb := _thumb(row):
            marks["feedback"] = thumb
        if len(set(marks.values())) > 1:
            readings = " and ".join(f"`{name}` says {mark}" for name, mark in marks.items())
            raise InputError(f"{row.where}: {readings}. Keep the one that counts.")
        return next(iter(marks.values()), None)

    def _read(self, name: str, value: object, where: str, reply: str) -> Mark:
        word = said(value)
        if isinstance(word, float) and math.isfinite(word):
            return self._number(name, word, where)
        word = column_name(str(word))
        if name in LABELS and word in _ALSO_CLASSES and reply.strip(" .\n").lower() in _ALSO_CLASSES:
            raise InputError(
                f"{where}: `{name}` is {value!r}, which may mark the reply {reply!r} or be the right answer. "
                "Write true and false for good and bad, or rename the column."
            )
        if word not in _WORDS:
            raise InputError(
                f"{where}: `{name}` is {value!r:.60}, which says neither good nor bad. Write true or false, "
                f"or rename it if it holds something else. A function in {self.key}.rewrite can do either."
            )
        return _WORDS[word]

    def _number(self, name: str, number: float, where: str) -> Mark:
        if self.good_from is not None and self.bad_up_to is not None and name in ("reward", "label"):
            if number >= self.good_from:
                return Mark.GOOD
            return Mark.BAD if number <= self.bad_up_to else Mark.UNMARKED
        way_out = (
            f"Say what the numbers of `reward` and `label` mean with {self.key}.good_from and {self.key}.bad_up_to, "
            "such as 4 and 2 for five stars, or 1 and -1 where 0 is no vote."
        )
        if number not in (-1, 0, 1):
            raise InputError(f"{where}: `{name}` is {number:g}, which may be good or bad. {way_out}")
        self._first_at.setdefault((name, number), where)
        if (name, 0) in self._first_at and (name, -1) in self._first_at:
            raise InputError(
                f"{self._first_at[name, 0]}: `{name}` is 0, which may be bad or no vote, "
                f"since it is -1 at {self._first_at[name, -1]}. {way_out}"
            )
        return Mark.GOOD if number == 1 else Mark.BAD


def is_word(label: object) -> bool:
    """Whether it is one that says good or bad."""
    return column_name(str(label)) in _WORDS


def feedback_of(row: Row) -> str:
    """A bare thumb is a mark, and says nothing more."""
    feedback = row.find("feedback")
    if feedback is None or _thumb(row):
        return ""
    if not isinstance(feedback, str):
        raise InputError(
            f"{row.where}: `feedback` must be text, not {feedback!r:.60}. A score goes in `reward` or `label`."
        )
    return feedback


def _thumb(row: Row) -> Mark | None:
    feedback = row.find("feedback")
    return _THUMBS.get(column_name(feedback)) if isinstance(feedback, str) else None
