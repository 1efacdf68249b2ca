"""Who writes a reflection: one for each value of `algorithm.reflector`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from erl.agents.agent import Actor, Key
from erl.experience.prompts import characters_that_fit
from erl.types import Attempt, Ids, Reflection


class Reflector(Protocol):
    async def reflect(self, system: str, message: Callable[[int], str], key: Key) -> Reflection | None:
        """A reflection whose lesson is yet to be read out of it. None if the task alone fills the context.

        `message` gives the reflector's message with about so many characters of the failed attempt.
        """


@dataclass(frozen=True)
class ModelReflector:
    actor: Actor
    is_policy: bool = True

    async def reflect(self, system: str, message: Callable[[int], str], key: Key) -> Reflection | None:
        actor = self.actor
        prompt_ids = actor.chat.prompt(system, message(characters_for_reflector(actor, system, message)))
        return None if len(prompt_ids) >= actor.context else await self._write(prompt_ids, key)

    async def reflect_in(self, attempt: Attempt, message: Callable[[int], str], key: Key) -> Reflection | None:
        """As a further turn of the attempt's chat. None if there is no such chat, or no room in it."""
        actor = self.actor
        last = attempt.calls[-1]
        if not is_one_chat(attempt):
            return None
        so_far = tuple(token for call in attempt.calls for token in (*call.added_ids, *call.completion.ids))

        def prompt(keep: int) -> Ids:
            return so_far + actor.chat.bridge(last.completion.ids, message(keep))

        keep = characters_that_fit(prompt, actor.context - actor.max_tokens)
        return await self._write(prompt(keep), key) if keep else None

    async def _write(self, prompt_ids: Ids, key: Key) -> Reflection:
        actor = self.actor
        completion = await actor.complete(prompt_ids, (*key, "reflection", 0))
        reply = actor.chat.read(prompt_ids, completion)
        return Reflection(prompt_ids, completion, reply, lesson=None, leaked=False, by_policy=self.is_policy)


def is_one_chat(attempt: Attempt) -> bool:
    """Whether its calls make one row, after whose last reply a user may speak."""
    calls = attempt.calls
    return bool(calls) and not calls[-1].reply.tool_calls and not any(call.row for call in calls)


def characters_for_reflector(actor: Actor, system: str, message: Callable[[int], str]) -> int:
    """How much of the failed attempt leaves room for the reflection."""

    def prompt(keep: int) -> Ids:
        return actor.chat.prompt(system, message(keep))

    return characters_that_fit(prompt, max(actor.context - actor.max_tokens, actor.context // 2))
