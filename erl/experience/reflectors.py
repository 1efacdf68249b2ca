"""Who writes a reflection: one for each value of `algorithm.reflector`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from erl.experience.prompts import characters_that_fit
from erl.rollout.actor import Actor, Key
from erl.types import Ids, Reflection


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
        if len(prompt_ids) >= actor.context:
            return None
        completion = await actor.complete(prompt_ids, (*key, "reflection", 0))
        reply = actor.chat.read(prompt_ids, completion)
        return Reflection(prompt_ids, completion, reply, lesson=None, leaked=False, by_policy=self.is_policy)


def characters_for_reflector(actor: Actor, system: str, message: Callable[[int], str]) -> int:
    """How much of the failed attempt leaves room for the reflection."""

    def prompt(keep: int) -> Ids:
        return actor.chat.prompt(system, message(keep))

    return characters_that_fit(prompt, max(actor.context - actor.max_tokens, actor.context // 2))
