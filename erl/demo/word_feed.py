"""Feeds demonstrations to the demo's model, whose template only joins their texts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from erl.agents.calls import CallLog
from erl.chat.chat import Chat
from erl.experience.memory import Memory
from erl.sft.demonstrations import Demonstration
from erl.types import Attempt, Completion, End, Episode, Ids, Reply, Stop, Task


class WordFeed:
    """Gives the ids that `DemonstrationFeed` would. Rendering a prompt for each reply would take a third of a step."""

    samples = False

    def __init__(self, chat: Chat) -> None:
        self.batch: Callable[[], Sequence[Demonstration]] = list
        self._chat = chat
        self._words = functools.lru_cache(1024)(self._encode)

    def episodes(self, step: int, memory: Memory) -> list[Episode]:
        return [
            Episode(Task(str(slot), "sft", {}), slot, 0, self.attempt(each)) for slot, each in enumerate(self.batch())
        ]

    def state(self) -> None:
        return None

    def attempt(self, demonstration: Demonstration) -> Attempt:
        """For a chat that `Demonstration.of` has made."""
        texts = [message["content"] for message in demonstration.messages]
        ids = self._chat.prompt(texts[0], texts[1])
        calls = CallLog()
        for index in range(2, len(texts), 2):
            reply_ids = self._words(texts[index])
            if index == len(texts) - 2:
                reply_ids += (self._chat.tokenizer.eos_token_id,)
            if index in demonstration.trained:
                calls.add(ids, Completion(reply_ids, (), Stop.EOS, version=0), Reply(texts[index]))
            ids += reply_ids + self._words(texts[index + 1])
        return Attempt(texts[0], texts[1], calls.calls, End.DONE, success=True, feedback="")

    def _encode(self, text: str) -> Ids:
        return tuple(self._chat.tokenizer.encode(text, add_special_tokens=False))
