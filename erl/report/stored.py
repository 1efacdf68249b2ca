"""Reading a stored episode, whichever release wrote it. docs/run-folder.md has the format."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

Stored = Mapping[str, Any]


def rounds_of(episode: Stored) -> list[Stored]:
    """Each lesson and retry, in order. The first round's keys stand in the episode itself."""
    rounds = [episode, *episode.get("later_rounds", ())]
    return [round_ for round_ in rounds if round_.get("reflection") or round_.get("second")]


def lesson_of(round_: Stored) -> str | None:
    """What the retry read. The first release kept it only in the reflection, or else in the retry's system prompt."""
    if "lesson" in round_:
        return round_["lesson"]
    if round_.get("reflection"):
        return round_["reflection"]["lesson"]
    return round_["second"]["system"].removeprefix(round_["first"]["system"]).strip() or None


def answer_of(reply: Stored) -> str:
    """What a turn or a reflection says outside its thought and its tool calls. `text` has those too."""
    return reply.get("answer", reply["text"])


def tool_call_text(call: Stored) -> str:
    """As `name(arguments)`, from a turn's call or from a chat message's."""
    call = call.get("function", call)
    arguments = call.get("arguments", "")
    if isinstance(arguments, Mapping):
        arguments = ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in arguments.items())
    return f"{call.get('name', '')}({arguments})"


def message_text(message: Stored) -> str:
    """One message of an attempt's `history`."""
    calls = map(tool_call_text, message.get("tool_calls") or ())
    return "\n".join(filter(None, [str(message.get("content") or ""), *calls]))
