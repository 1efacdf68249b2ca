"""Every history that an attempt has sent, so that a reply that comes back as text is continued from its own ids."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from erl.chat.call_formats import Tools
from erl.types import Ids, Message, Reply


@dataclass(frozen=True)
class Sampled:
    """A reply of the model. It holds only the ids that it adds to the reply before it."""

    before: Sampled | None
    added_ids: Ids
    lessonless_added_ids: Ids
    reply_ids: Ids
    reply: Reply
    index: int  # among the attempt's calls

    def ids(self) -> tuple[Ids, Ids]:
        """From the start of the history to the end of this reply: as the model saw them, and with no lesson."""
        chain = [self]
        while chain[-1].before is not None:
            chain.append(chain[-1].before)
        seen: list[int] = []
        lessonless: list[int] = []
        for each in reversed(chain):
            seen += each.added_ids + each.reply_ids
            lessonless += each.lessonless_added_ids + each.reply_ids
        return tuple(seen), tuple(lessonless)


@dataclass
class _Node:
    label: Any  # the tools just under the root, and then one message
    children: list[_Node] = field(default_factory=list)
    sampled: Sampled | None = None

    def child(self, label: Any) -> _Node | None:
        return next((child for child in self.children if child.label == label), None)


class MessageTree:
    def __init__(self) -> None:
        self._root = _Node(None)

    def latest_reply(self, tools: Tools, messages: Sequence[Message]) -> tuple[Sampled | None, Sequence[Message]]:
        """The last reply that was sampled after exactly the messages before it, and the messages after it."""
        found = None
        known = 0
        node = self._root.child(list(tools))
        for count, message in enumerate(messages, 1):
            node = node and node.child(_label(message))
            if node is None:
                break
            if node.sampled is not None:
                found = node.sampled
                known = count
        return found, messages[known:]

    def add(self, tools: Tools, messages: Sequence[Message], sampled: Sampled) -> None:
        """The last of `messages` is the reply, as the agent was given it."""
        node = self._root
        for label in [list(tools), *map(_label, messages)]:
            child = node.child(label)
            if child is None:
                child = _Node(label)
                node.children.append(child)
            node = child
        node.sampled = sampled


def _label(message: Message) -> Any:
    """What identifies a message. Of a reply, clients strip the text, drop the reasoning and rename the calls."""
    if message["role"] != "assistant":
        return message["role"], message["content"], message.get("name")
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return message["role"], message["content"].strip(), calls
