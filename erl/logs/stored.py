"""Our own stored episodes as logs. Only the first attempt is read, since a retry's prompt holds a lesson."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from erl.errors import InputError
from erl.logs.joining import Joiner, LoggedCall, unusable_reply
from erl.runs.episodes import Stored, calls_of
from erl.tasks.chats import decoded
from erl.tasks.files import Row
from erl.types import End, Message, Stop


def is_episode(row: Row) -> bool:
    return "first" in row.values and "task" in row.values


def episode_chats(row: Row) -> Iterator[Row]:
    """Attempts at one task are held out together."""
    joiner = Joiner()
    try:
        _add_calls(joiner, decoded(row.values["first"]), row.where)
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise InputError(f"{row.where}: this is not an episode as erl stores it: {error!r}.") from error
    task = {"conversation_id": f"{row.values.get('source')}/{row.values['task']}"}
    return (replace(chat, values=chat.values | task) for chat in joiner.chats())


def _add_calls(joiner: Joiner, attempt: Stored, where: str) -> None:
    """The attempt's outcome goes to its last reply, as a chat's mark does."""
    if attempt["end"] == End.ERROR:
        joiner.add(LoggedCall(where, reply=unusable_reply("a fault ended the attempt")))
        return
    calls = calls_of(attempt)
    for turn, call, before in zip(attempt["turns"], calls, [None, *calls], strict=False):
        reply: dict[str, Any] = dict(call.reply)
        if turn["stop"] == Stop.LENGTH:
            reply["finish_reason"] = "length"
        if not call.is_whole:
            reply["unusable"] = "an earlier release did not store its tools or its prompt"
        if call is calls[-1]:
            reply |= {"label": attempt["success"], "feedback": attempt["feedback"]}
        known = before.length if before is not None and before.history is call.history else 0
        joiner.add(LoggedCall(where, call.history[known : call.length], reply, tools=call.tools), goes_on=known > 0)
        if call is calls[-1] and turn["observation"]:
            joiner.add(LoggedCall(where, [call.reply, Message(role="user", content=turn["observation"])]), goes_on=True)
