"""Reads logs: every format becomes chats, the user's function sees each, and their replies become turns."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from erl.config.fields import setting
from erl.errors import InputError
from erl.logs.conversations import Conversation, LoggedTurn, Mark
from erl.logs.marks import MARK_COLUMNS, Marks, feedback_of
from erl.system.text import NamedEncoding
from erl.system.user_code import Extension
from erl.tasks.chats import CHAT_COLUMNS, Flaw, WrittenChat, is_switched_off, read_chat
from erl.tasks.files import Row, column_name, stream_rows
from erl.types import Message

_READ_COLUMNS = {*CHAT_COLUMNS, *MARK_COLUMNS, "feedback", "tools", "functions", "system", "system_prompt"}


@dataclass(frozen=True)
class ReadingOptions:
    """The options of `env.name=logs` that say how its files are read."""

    good_from: float | None = setting(None, "A `reward` or `label` of at least this is good, such as 4 of five stars.")
    bad_up_to: float | None = setting(None, "One of at most this is bad. Those between the two are unmarked.")
    rewrite: str | None = setting(None, "`file.py:function` that gets each chat first, and returns it or None.")


def read_logs(
    path: Path, options: ReadingOptions, key: str = "env", encoding: NamedEncoding | None = None
) -> list[Conversation]:
    """The conversations of a file or a pattern, in any format. `key` is where their source stands in the config."""
    marks = _marks(options, f"{key}.options")
    chats: Iterable[Row] = stream_rows(path, CHAT_COLUMNS, encoding, keep_nulls=False)
    if options.rewrite is not None:
        chats = _rewritten(chats, Extension(f"{key}.options.rewrite", options.rewrite))
    return [_conversation(row, marks) for row in chats]


def _rewritten(chats: Iterable[Row], rewrite: Extension) -> Iterator[Row]:
    function = rewrite.load_taking(1, "must take one argument, the chat")
    for row in chats:
        chat = rewrite.guarded(function, row.values)
        if isinstance(chat, dict):
            yield Row(chat, row.where, row.number)
        elif chat is not None:
            raise rewrite.misuse(f"must return the chat, or None to leave it out, not {chat!r:.60} ({row.where})")


def _marks(options: ReadingOptions, key: str) -> Marks:
    good_from = options.good_from
    bad_up_to = options.bad_up_to
    if (good_from is None) != (bad_up_to is None):
        raise InputError(f"Set both {key}.good_from and {key}.bad_up_to, or neither.")
    if good_from is not None and bad_up_to is not None and not bad_up_to <= good_from:
        raise InputError(f"{key}.bad_up_to must not be above {key}.good_from.")
    return Marks(key, good_from, bad_up_to)


def _conversation(row: Row, marks: Marks) -> Conversation:
    chat = read_chat(row)
    columns = {name: value for name, value in row.values.items() if column_name(name) not in _READ_COLUMNS}
    turns = _turns(chat, row, marks)
    return Conversation(tuple(chat.messages), turns, chat.tools, _digest(chat.messages), columns, row.where)


def _turns(chat: WrittenChat, row: Row, marks: Marks) -> tuple[LoggedTurn, ...]:
    """The chat's own mark and feedback go to its last reply: an earlier one may be the mistake that this mended."""
    _refuse_stray_marks(chat)
    replies = chat.replies
    flaws = {(index, flaw) for index, flaw, _ in chat.flaws}
    first_media = min((index for index, flaw in flaws if flaw is Flaw.MEDIA), default=len(chat.messages))
    is_off = is_switched_off(row)
    turns = []
    for index, end in zip(replies, [*replies[1:], len(chat.messages)], strict=False):
        reply = chat.messages[index]
        items = chat.items[index]
        places = [*items, row] if index == replies[-1] else items
        found = [marks.of(place, reply["content"]) for place in places]
        mark = next(filter(None, found), Mark.UNMARKED)
        given = next(filter(None, map(feedback_of, places)), "")
        after = "\n".join(each["content"] for each in chat.messages[index + 1 : end] if each["role"] != "system")
        if index >= first_media:
            reason = "the chat holds a picture, a sound or a file"
        elif (index, Flaw.UNASKED) in flaws:
            reason = "it answers no message"
        elif mark is Mark.BAD:  # what follows matters only in a reply that may be imitated
            reason = ""
        elif is_off or any(map(is_switched_off, items)):
            reason = "a `weight` or the like switches it off"
        elif not reply["content"].strip() and "tool_calls" not in reply:
            reason = "it is empty"
        elif any(item.find("finish_reason") == "length" for item in items):
            reason = "a length limit cut it off"
        else:
            reason = ""
        mark = Mark.UNUSABLE if reason else mark
        turns.append(LoggedTurn(index, mark, given or after, bool(after and not given), reason))
    return tuple(turns)


def _refuse_stray_marks(chat: WrittenChat) -> None:
    for message, items in zip(chat.messages, chat.items, strict=True):
        for item in items if message["role"] != "assistant" else ():
            for name in ("reward", "label", "feedback"):
                if item.find(name) is not None:
                    raise InputError(
                        f"{item.where} has a `{name}`, but is no reply. "
                        "Put it on the assistant's message that it is about, or on the chat."
                    )


def _digest(messages: Sequence[Message]) -> str:
    """Of the texts alone, since formats differ in the ids of calls and in what reasoning they keep."""
    spelled = json.dumps([(message["role"], message["content"]) for message in messages])
    return hashlib.blake2b(spelled.encode(), digest_size=16).hexdigest()
