"""Reads the chats of `sft.data`, and the flags that mark some as not to imitate."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from erl.errors import InputError, warn_once
from erl.sft.demonstrations import Demonstration
from erl.system.text import NamedEncoding
from erl.tasks.chats import BAD_WORDS, CHAT_COLUMNS, LABELS, OUTCOMES, is_set, is_switched_off, read_chat, said
from erl.tasks.files import Row, stream_rows


def read_chats(path: Path, encoding: str | None = None) -> list[Demonstration]:
    """Those that have a reply to imitate."""
    rows = stream_rows(path, CHAT_COLUMNS, NamedEncoding("sft.encoding", encoding), keep_nulls=False)
    chats = [_chat(row) for row in rows]
    left_out = [chat.where for chat in chats if not chat.trained]
    if len(left_out) == len(chats):
        raise InputError(f"{path}: every reply is marked as bad or switched off, by a `weight`, `label` or the like.")
    if left_out:
        warn_once(
            f"{len(left_out)} of the {len(chats)} chats of sft.data are marked as bad or switched off, "
            f"and are left out (the first is {left_out[0]})."
        )
    return [chat for chat in chats if chat.trained]


def fingerprint(chats: Sequence[Demonstration]) -> str:
    """Of the chats' plain text. Runs have this value stored, so its spelling must not change."""
    spelled = []
    for chat in chats:
        first = next(message["content"] for message in chat.messages if message["role"] != "system")
        exchanges = [
            f"Exchange(reply={message['content']!a}, observation={''.join(chat.answers_to(index))!a}, "
            f"trained={index in chat.trained})"
            for index, message in enumerate(chat.messages)
            if message["role"] == "assistant"
        ]
        listed = f"{exchanges[0]}," if len(exchanges) == 1 else ", ".join(exchanges)
        spelled.append(f"Demonstration(system={chat.system!a}, observation={first!a}, exchanges=({listed}))")
    return hashlib.sha256(f"[{', '.join(spelled)}]".encode()).hexdigest()


def whole_fingerprint(chats: Sequence[Demonstration]) -> str:
    """Of all that is trained: reasoning, tools and their calls too."""
    digest = hashlib.sha256()
    for chat in chats:
        digest.update(json.dumps([chat.messages, chat.trained, chat.tools]).encode())
    return digest.hexdigest()


def _chat(row: Row) -> Demonstration:
    chat = read_chat(row)
    for _, _, problem in chat.flaws:
        raise InputError(problem)
    if not chat.replies:
        raise InputError(f"{row.where}: the chat has no assistant message to train on.")
    wanted = [index for index in chat.replies if all(map(_is_wanted, chat.items[index]))]
    return Demonstration(tuple(chat.messages), tuple(wanted if _is_wanted(row) else ()), chat.tools, row.where)


def _is_wanted(row: Row) -> bool:
    """Whether it may be imitated."""
    for name in LABELS:
        label = row.find(name)
        if said(label) in (*BAD_WORDS, -1):
            return False
        if said(label) in (0, "no", "negative"):
            raise InputError(
                f"{row.where}: `{name}` is {label!r}, which may mark it as bad or be its class. "
                "Write true and false for good and bad, or rename the column."
            )
    return not is_switched_off(row) and all(is_set(row, name) is not False for name in OUTCOMES)
