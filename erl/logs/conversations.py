"""A logged conversation and its turns, whichever format held them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from erl.types import Message


class Mark(StrEnum):
    """What the logs say of a reply."""

    GOOD = "good"
    BAD = "bad"
    UNMARKED = "unmarked"  # a judge may decide
    UNUSABLE = "unusable"  # nothing is to be learned from it, though later prompts still hold it


@dataclass(frozen=True, slots=True)
class LoggedTurn:
    """One reply. Its prompt is not copied here, so that a long conversation costs no more than its length."""

    index: int  # of the reply among its conversation's messages
    mark: Mark
    feedback: str = ""  # the logged `feedback`, or else the messages between this reply and the next; may be empty
    is_next_message: bool = False  # the feedback is those messages, which may be just the next question
    reason: str = ""  # why it is unusable
    # Where each call was a row of its own: that row's other columns, and its place.
    columns: Mapping[str, Any] | None = field(default=None, compare=False)
    where: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]
    turns: tuple[LoggedTurn, ...]  # in order; a reply that another conversation has as a turn is only history here
    tools: tuple[dict[str, Any], ...] = ()
    # The same for all branches of one conversation, which are held out together. It is a digest of what was said,
    # and so the same in every format and at any place in the file.
    thread: str = ""
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False)  # the row's others, for a reward function
    where: str = field(default="A logged conversation", compare=False)  # such as "logs.jsonl, line 7"

    def columns_of(self, turn: LoggedTurn) -> Mapping[str, Any]:
        return {**self.columns, **(turn.columns or {})}

    def prompt(self, turn: LoggedTurn) -> tuple[Message, ...]:
        return self.messages[: turn.index]

    def reply(self, turn: LoggedTurn) -> Message:
        """A call's `arguments` are text where the logged model's were no JSON object."""
        return self.messages[turn.index]
