"""Reads logs: every format becomes chats, the user's function sees each, and their replies become turns."""

from __future__ import annotations

import copy
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from erl.agents.endpoint import chat_completions
from erl.agents.endpoint.requests import Refusal
from erl.chat.messages import numbered_call_id
from erl.config.fields import Code, setting
from erl.errors import InputError, warn_once
from erl.logs.conversations import Conversation, LoggedTurn, Mark
from erl.logs.joining import CONVERSATION_COLUMNS, NOT_TEXT, READ_COLUMNS, Joiner
from erl.logs.marks import Marks, feedback_of
from erl.logs.pairs import REQUEST_COLUMNS, Pairs, is_pair
from erl.logs.spans import Spans, is_telemetry
from erl.logs.stored import episode_chats, is_episode
from erl.system.text import NamedEncoding
from erl.system.user_code import Extension
from erl.tasks.chats import CHAT_COLUMNS, Flaw, WrittenChat, is_switched_off, read_chat
from erl.tasks.files import Row, column_name, stream_rows
from erl.types import Message


@dataclass(frozen=True)
class ReadingOptions:
    """The options of `env.name=logs` that say how its files are read."""

    good_from: float | None = setting(None, "A `reward` or `label` of at least this is good, such as 4 of five stars.")
    bad_up_to: float | None = setting(None, "One of at most this is bad. Those between the two are unmarked.")
    evaluation: str | None = setting(None, "In OpenTelemetry's logs, the name of the evaluation that marks replies.")
    rewrite: str | Code | None = setting(None, "`file.py:function` that gets each chat first, and returns it or None.")


def read_logs(
    path: Path, options: ReadingOptions, key: str = "env", encoding: NamedEncoding | None = None
) -> list[Conversation]:
    """The conversations of a file or a pattern, in any format. `key` is where their source stands in the config."""
    key = f"{key}.options"
    reader = _Reader(_marks(options, key))
    rows = stream_rows(path, (*CHAT_COLUMNS, *REQUEST_COLUMNS), encoding, keep_nulls=False)
    chats = _chats(rows, key, options.evaluation)
    if options.rewrite is not None:
        chats = _rewritten(chats, Extension(f"{key}.rewrite", options.rewrite))
    conversations = [conversation for conversation in map(reader.conversation, chats) if conversation.turns]
    if not conversations:
        left = f", or {key}.rewrite left none" if options.rewrite else ""
        raise InputError(f"{path} holds no reply of the assistant's{left}.")
    if shared := reader.with_one_mark:
        warn_once(
            f"{len(shared):,} chats have one mark for several replies (the first is {shared[0]}). "
            "It goes to the last reply. To mark another, put it on that reply's message."
        )
    return conversations


def _marks(options: ReadingOptions, key: str) -> Marks:
    good_from = options.good_from
    bad_up_to = options.bad_up_to
    if (good_from is None) != (bad_up_to is None):
        raise InputError(f"Set both {key}.good_from and {key}.bad_up_to, or neither.")
    if good_from is not None and bad_up_to is not None and not bad_up_to <= good_from:
        raise InputError(f"{key}.bad_up_to must not be above {key}.good_from.")
    return Marks(key, good_from, bad_up_to)


def _chats(rows: Iterable[Row], key: str, evaluation: str | None) -> Iterator[Row]:
    """Each row says its own format. Those that hold single calls are joined once all are in."""
    joiner = Joiner()
    pairs = Pairs(joiner)
    spans = Spans(joiner, key, evaluation)
    for row in rows:
        if is_pair(row):
            pairs.add(row)
        elif row.find(*CHAT_COLUMNS) is not None:
            yield row
        elif is_telemetry(row):
            spans.add(row)
        elif is_episode(row):
            yield from episode_chats(row)
        else:
            raise InputError(
                f"{row.where}: expected a chat in `messages`, a `request` with its `response`, OpenTelemetry's spans "
                f"or a stored episode. Its columns: {', '.join(row.values):.200}."
            )
    pairs.finish()
    spans.finish()
    yield from joiner.chats()


def _rewritten(chats: Iterable[Row], rewrite: Extension) -> Iterator[Row]:
    function = rewrite.load_taking(1, "must take one argument, the chat")
    for row in chats:
        chat = rewrite.guarded(function, copy.deepcopy(row.values))  # joined chats share their equal messages
        if isinstance(chat, dict):
            yield replace(row, values=chat)
        elif chat is not None:
            raise rewrite.misuse(f"must return the chat, or None to leave it out, not {chat!r:.60} ({row.where})")


class _Reader:
    def __init__(self, marks: Marks) -> None:
        self.with_one_mark: list[str] = []  # where chats stand that have a mark of their own, and several replies
        self._marks = marks
        self._threads: dict[str, str] = {}  # by a conversation's id
        self._tools: dict[str, tuple[dict[str, Any], ...]] = {}  # most rows repeat them, and they are long

    def conversation(self, row: Row) -> Conversation:
        chat = read_chat(row)
        turns = tuple(self._turns(chat, row))
        thread = _digest(chat.messages[: turns[-1].index + 1] if turns else ())
        if turns and (named := row.find(*CONVERSATION_COLUMNS)) is not None:
            thread = self._threads.setdefault(str(named), thread)
        columns = {name: value for name, value in row.values.items() if column_name(name) not in READ_COLUMNS}
        messages = _with_numbered_calls(chat.messages)
        return Conversation(messages, turns, self._served(chat, row), thread, columns, row.where)

    def _turns(self, chat: WrittenChat, row: Row) -> Iterator[LoggedTurn]:
        """The chat's own mark and feedback go to its last reply: an earlier one may be the mistake that this mended."""
        _refuse_stray_marks(chat)
        spans = itertools.pairwise([*chat.replies, len(chat.messages)])
        ends = {index: end for index, end in spans if chat.items[index][0].values.get("history") is not True}
        flaws = {(index, flaw) for index, flaw, _ in chat.flaws}
        first_media = min((index for index, flaw in flaws if flaw is Flaw.MEDIA), default=len(chat.messages))
        is_off = is_switched_off(row)
        broken = ""  # why this reply and all later ones are unusable
        for index in chat.replies:
            item = chat.items[index][0]
            broken = broken or str(item.values.get("unusable") or "") or (NOT_TEXT if index >= first_media else "")
            if index not in ends:
                continue
            reply = chat.messages[index]
            where = str(item.values.get("where") or "")
            items = [replace(each, where=where or each.where) for each in chat.items[index]]
            places = [*items, row] if index == next(reversed(ends)) else items
            mark = self._mark(places, reply, is_shared=len(places) > len(items) and len(ends) > 1)
            reason = broken or ("it answers no message" if (index, Flaw.UNASKED) in flaws else "")
            if not reason and mark is not Mark.BAD:
                reason = _not_to_imitate(reply, items, is_off)
            given = next(filter(None, map(feedback_of, places)), "")
            answers = [each["content"] for each in chat.messages[index + 1 : ends[index]] if each["role"] != "system"]
            columns = item.values.get("columns")
            yield LoggedTurn(
                index,
                Mark.UNUSABLE if reason else mark,
                feedback=given or "\n".join(answers),
                is_next_message=any(answers) and not given,
                reason=reason,
                columns=columns if isinstance(columns, dict) and columns else None,
                where=where,
            )

    def _mark(self, places: Sequence[Row], reply: Message, is_shared: bool) -> Mark:
        """The first that has one counts. If `is_shared`, the last place is a chat that has other replies too."""
        *own, last = (self._marks.of(place, reply["content"]) for place in places)
        if is_shared and last and not any(own):
            self.with_one_mark.append(places[-1].where)
        return next(filter(None, [*own, last]), Mark.UNMARKED)

    def _served(self, chat: WrittenChat, row: Row) -> tuple[dict[str, Any], ...]:
        """The tools as a server gives them to a template, which is the same for every format."""
        spelled = json.dumps(chat.tools)
        if spelled not in self._tools:
            try:
                self._tools[spelled] = chat_completions.read_tools({"tools": list(chat.tools)})
            except Refusal as refusal:
                raise InputError(f"{row.where}: {refusal.message}") from refusal
        return self._tools[spelled]


def _not_to_imitate(reply: Message, items: Sequence[Row], is_chat_off: bool) -> str:
    """Why, if so. A bad reply can be revised all the same."""
    if is_chat_off or any(map(is_switched_off, items)):
        return "a `weight` or the like switches it off"
    if not reply["content"].strip() and "tool_calls" not in reply:
        return "it is empty"
    if any(item.values.get("finish_reason") == "length" for item in items):
        return "a length limit cut it off"
    return ""


def _refuse_stray_marks(chat: WrittenChat) -> None:
    for message, items in zip(chat.messages, chat.items, strict=True):
        for item in items if message["role"] != "assistant" else ():
            for name in ("reward", "label", "feedback"):
                if item.find(name) is not None:
                    raise InputError(
                        f"{item.where} has a `{name}`, but is no reply. "
                        "Put it on the assistant's message that it is about, or on the chat."
                    )


def _with_numbered_calls(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Logged ids differ from format to format, and some templates refuse them. Results stand in their calls' order."""
    numbers = itertools.count()
    unanswered: list[dict[str, Any]] = []
    numbered = []
    for original in messages:
        message = original.copy()
        if message["role"] == "assistant":
            unanswered = [call | {"id": numbered_call_id(next(numbers))} for call in message.get("tool_calls", ())]
            if unanswered:
                message["tool_calls"] = list(unanswered)
        elif message["role"] == "tool" and unanswered:
            call = unanswered.pop(0)
            message["tool_call_id"] = call["id"]
            message["name"] = call["function"]["name"]
        numbered.append(message)
    return tuple(numbered)


def _digest(messages: Sequence[Message]) -> str:
    """Of the texts alone, since formats differ in what reasoning they keep."""
    spelled = json.dumps([(message["role"], message["content"]) for message in messages])
    return hashlib.blake2b(spelled.encode(), digest_size=16).hexdigest()
