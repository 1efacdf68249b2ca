"""The ways from a failure to the lesson that a retry reads: one for each value of `algorithm.reflection`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from erl.agents.agent import Actor, Key
from erl.credit.leaks import holds_answer
from erl.experience.prompts import Prompts, characters_that_fit
from erl.experience.reflectors import ModelReflector, Reflector
from erl.system.secrets import redact
from erl.types import Attempt, Ids, Reflection


@dataclass(frozen=True)
class Failure:
    """All that a lesson is written from."""

    attempt: Attempt
    memory: str = ""
    siblings: tuple[Attempt, ...] = ()  # the task's other failures, and one success for contrast


@dataclass(frozen=True)
class Writing:
    lesson: str | None
    reflection: Reflection | None = None
    leaked: bool = False
    recalled: tuple[str, ...] = ()
    mistake: int | None = None  # the turn that the reflection blames

    @property
    def malformed(self) -> bool:
        return self.reflection is not None and self.lesson is None


@dataclass(frozen=True)
class Writers:
    """What a lesson is written with."""

    actor: Actor  # who will read it
    reflector: Reflector
    prompts: Prompts
    in_attempt: ModelReflector | None = None  # under `algorithm.reflect_in=attempt`


async def reflection(writers: Writers, failure: Failure, key: Key) -> Writing | None:
    """None if the task alone fills the context."""
    prompts = writers.prompts

    def message(keep: int) -> str:
        return redact(prompts.reflection(failure.attempt, failure.memory, keep, failure.siblings))

    def follow_up(keep: int) -> str:
        return redact(prompts.follow_up(failure.attempt, failure.memory, keep))

    written = None
    if writers.in_attempt is not None and not failure.siblings and not prompts.needs_transcript(failure.attempt):
        written = await writers.in_attempt.reflect_in(failure.attempt, follow_up, key)
    written = written or await writers.reflector.reflect(prompts.system, message, key)
    if written is None:
        return None
    lesson = prompts.lesson_in(redact(str(written.reply.text)))
    leaked = holds_answer(written.reply.text, failure.attempt.gold)
    mistake = prompts.mistake_in(written.reply.text)
    return Writing(lesson, replace(written, lesson=lesson, leaked=leaked), leaked, mistake=mistake)


async def feedback(writers: Writers, failure: Failure, key: Key) -> Writing:
    lesson = _fitted(writers, failure, writers.prompts.feedback)
    return Writing(lesson or None, leaked=holds_answer(lesson, failure.attempt.gold))


async def transcript(writers: Writers, failure: Failure, key: Key) -> Writing:
    return Writing(_fitted(writers, failure, writers.prompts.transcript))


async def no_lesson(writers: Writers, failure: Failure, key: Key) -> Writing:
    return Writing(None)


LESSON_WRITERS: dict[str, Callable[[Writers, Failure, Key], Awaitable[Writing | None]]] = {
    "model": reflection,
    "feedback": feedback,
    "transcript": transcript,
    "none": no_lesson,
}


def recalled(lessons: Sequence[str], failure: Failure) -> Writing:
    """Lessons of the bank, in place of a new one."""
    text = "\n".join(lessons)
    return Writing(text, leaked=holds_answer(text, failure.attempt.gold), recalled=tuple(lessons))


def _fitted(writers: Writers, failure: Failure, lesson: Callable[[Attempt, int, Sequence[Attempt]], str]) -> str:
    """As much of the lesson as leaves the retry half of the free context."""
    chat = writers.actor.chat
    attempt = failure.attempt

    def text(keep: int) -> str:
        return redact(lesson(attempt, keep, failure.siblings))

    def prompt(keep: int) -> Ids:
        system = writers.prompts.with_lesson(attempt.system, text(keep))
        return chat.prompt(system, attempt.observation)

    opening = len(attempt.calls[0].added_ids)
    tools_and_history = opening - len(chat.prompt(attempt.system, attempt.observation))
    limit = (writers.actor.context + opening) // 2 - tools_and_history
    return text(characters_that_fit(prompt, limit))
