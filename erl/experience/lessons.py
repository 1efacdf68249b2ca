"""The ways from a failure to the lesson that a retry reads: one for each value of `algorithm.reflection`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from erl.config.schema import Config
from erl.credit.leaks import holds_answer
from erl.experience.prompts import Prompts
from erl.rollout.actor import Actor, Key
from erl.types import Attempt, Ids, Reflection

_CHARACTERS_PER_TOKEN = 32  # more than any text has on average


@dataclass(frozen=True)
class Failure:
    """All that a lesson is written from."""

    attempt: Attempt
    memory: str = ""


@dataclass(frozen=True)
class Writing:
    lesson: str | None
    reflection: Reflection | None = None

    @property
    def malformed(self) -> bool:
        return self.reflection is not None and self.lesson is None


async def own_reflection(actor: Actor, prompts: Prompts, config: Config, failure: Failure, key: Key) -> Writing | None:
    """None if the task alone fills the context."""
    reflector = actor.for_reflection(config.rollout)

    def prompt(keep: int) -> Ids:
        return reflector.chat.prompt(prompts.system, prompts.reflection(failure.attempt, failure.memory, keep))

    limit = max(reflector.context - reflector.max_tokens, reflector.context // 2)
    prompt_ids = prompt(_characters_that_fit(prompt, limit))
    if len(prompt_ids) >= reflector.context:
        return None
    completion = await reflector.complete(prompt_ids, (*key, "reflection", 0))
    reply = reflector.chat.read(prompt_ids, completion)
    lesson = prompts.lesson_in(reply.text)
    leaked = holds_answer(reply.text, failure.attempt.gold)
    return Writing(lesson, Reflection(prompt_ids, completion, reply, lesson, leaked))


async def transcript(actor: Actor, prompts: Prompts, config: Config, failure: Failure, key: Key) -> Writing:
    """As much of the failed attempt as leaves the retry half of the free context."""
    attempt = failure.attempt

    def prompt(keep: int) -> Ids:
        system = prompts.with_lesson(attempt.system, prompts.transcript(attempt, keep))
        return actor.chat.prompt(system, attempt.observation)

    opening = len(attempt.calls[0].added_ids)
    tools_and_history = opening - len(actor.chat.prompt(attempt.system, attempt.observation))
    limit = (actor.context + opening) // 2 - tools_and_history
    return Writing(prompts.transcript(attempt, _characters_that_fit(prompt, limit)))


async def no_lesson(actor: Actor, prompts: Prompts, config: Config, failure: Failure, key: Key) -> Writing:
    return Writing(None)


LessonWriter = Callable[[Actor, Prompts, Config, Failure, Key], Awaitable[Writing | None]]
LESSON_WRITERS: dict[str, LessonWriter] = {"model": own_reflection, "transcript": transcript, "none": no_lesson}


def _characters_that_fit(prompt: Callable[[int], Ids], limit: int) -> int:
    """Nearly the most characters to keep for the prompt to have at most `limit` tokens, or 0."""
    keep = limit * _CHARACTERS_PER_TOKEN
    while keep:
        tokens = len(prompt(keep))
        if tokens <= limit:
            break
        keep = int(keep * min(0.8, limit / tokens))
    return keep
