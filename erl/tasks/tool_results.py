"""The order of tools' results in a chat. Most templates write no ids, so only its place pairs one with its call."""

from __future__ import annotations

import itertools

from erl.errors import InputError
from erl.types import Message


def in_call_order(messages: list[Message], where: str) -> list[Message]:
    ordered: list[Message] = []
    for are_results, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        stretch = list(group)
        ordered += _paired(stretch, ordered[-1], where) if are_results and ordered else stretch
    return ordered


def _paired(results: list[Message], reply: Message, where: str) -> list[Message]:
    calls = reply.get("tool_calls", [])
    asked = [call["id"] for call in calls]
    answered = [result.get("tool_call_id") for result in results]
    if not all(asked) or not all(answered):
        asked = [call["function"]["name"] for call in calls]
        answered = [result.get("name") for result in results]
    if len(calls) < 2 or not all(answered) or not set(asked) & set(answered):
        return results
    unpaired = list(zip(answered, results, strict=True))
    ordered = []
    for key in asked[: len(results)]:
        found = next((pair for pair in unpaired if pair[0] == key), None)
        if found is None:
            raise InputError(
                f"{where}: the call {key!r:.60} has no result among {answered!r:.200}. Give each call one."
            )
        unpaired.remove(found)
        ordered.append(found[1])
    return ordered + [result for _, result in unpaired]
