"""What an agent is: a task and a lesson in, an attempt out."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from erl.agents.actor import Actor, Key
from erl.envs.runtime.checks import shortened
from erl.types import Attempt, Call, Task

_KEPT_CHARACTERS = 32  # for each token of the context: all that a reflector can read


@dataclass(frozen=True)
class Replay:
    """The turns of a failed attempt that a retry plays again before it samples."""

    observation: str  # the first one
    calls: tuple[Call, ...]
    placement: Callable[[str, str], str]  # from the last answer and a lesson's text to what the retry reads there


@dataclass(frozen=True)
class Lesson:
    """What a retry reads, and how it gets into the prompt."""

    text: str  # may be empty, where there is a replay
    placement: Callable[[str, str], str]  # from a system prompt and the text to the retry's system prompt
    replay: Replay | None = None  # the text then follows those turns, if they go as they did

    def added_to(self, system: str) -> str:
        return self.placement(system, self.text) if self.text else system


class Agent(Protocol):
    def session(self) -> AbstractAsyncContextManager[None]:
        """`attempt` works inside this. Every collection has a session, on an event loop of its own."""

    async def attempt(self, actor: Actor, task: Task, key: Key, lesson: Lesson | None = None) -> Attempt:
        """Play `task` from its start. A fault of the machinery gives `Attempt.fault`."""


def bounded(actor: Actor, text: str) -> str:
    """What an attempt keeps of a text that the model may never have read, and so may be of any length."""
    return shortened(text, actor.context * _KEPT_CHARACTERS)
