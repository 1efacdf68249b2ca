"""The ways from a failure to the lesson that a retry reads. Each gives a `Round` whose retry is still to come."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from erl.agents.agent import Actor, Key
from erl.chat.chat import Sampled
from erl.chat.messages import reply_message
from erl.credit.leaks import holds_answer
from erl.envs.replies import split_thought, with_thought_opened
from erl.experience.prompts import Prompts, characters_that_fit
from erl.experience.served import ServedModel
from erl.system.http import ServerReply
from erl.system.secrets import redact
from erl.types import Attempt, Call, Completion, Cut, Ids, Message, Reflection, Reply, Round, Stop


@dataclass(frozen=True)
class Failure:
    """All that a lesson is written from."""

    attempt: Attempt
    memory: str = ""
    siblings: tuple[Attempt, ...] = ()  # the task's other failures, and one success for contrast


async def reflected(
    failure: Failure, prompts: Prompts, key: Key, reflector: Reflector, in_attempt: ModelReflector | None
) -> Round | None:
    """A model's lesson. `in_attempt` is asked first, where it can be. None if the task alone fills the context."""

    def message(keep: int) -> str:
        return redact(prompts.reflection(failure.attempt, failure.memory, keep, failure.siblings))

    def follow_up(keep: int) -> str:
        return redact(prompts.follow_up(failure.attempt, failure.memory, keep))

    written = None
    if in_attempt is not None and not failure.siblings and not prompts.needs_transcript(failure.attempt):
        written = await in_attempt.reflect_in(failure.attempt, follow_up, key)
    written = written or await reflector.reflect(prompts.system, message, key)
    if written is None:
        return None
    lesson = prompts.lesson_in(redact(str(written.reply.text)))
    leaked = holds_answer(written.reply.text, failure.attempt.gold)
    mistake = prompts.mistake_in(written.reply.text)
    return Round(lesson, replace(written, lesson=lesson, leaked=leaked), leaked=leaked, mistake=mistake)


def recalled(lessons: Sequence[str], failure: Failure) -> Round:
    """Lessons of the bank, in place of a new one."""
    text = "\n".join(lessons)
    return Round(text, leaked=holds_answer(text, failure.attempt.gold), recalled=tuple(lessons))


def quoted(
    part: Callable[[Attempt, int, Sequence[Attempt]], str], failure: Failure, prompts: Prompts, reader: Actor
) -> str:
    """As much of a part of the failure as leaves the retry half of the free context."""
    chat = reader.chat
    attempt = failure.attempt

    def text(keep: int) -> str:
        return redact(part(attempt, keep, failure.siblings))

    def prompt(keep: int) -> Ids:
        return chat.prompt(prompts.with_lesson(attempt.system, text(keep)), attempt.observation)

    opening = len(attempt.calls[0].added_ids)
    tools_and_history = opening - len(chat.prompt(attempt.system, attempt.observation))
    limit = (reader.context + opening) // 2 - tools_and_history
    return text(characters_that_fit(prompt, limit))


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
        row = [call for call in attempt.calls if call.row == last.row]
        so_far = tuple(token for call in row for token in (*call.added_ids, *call.completion.ids))
        sampled = Sampled(last.messages, last.completion.ids, last.reply)

        def prompt(keep: int) -> Ids:
            text = message(keep)
            messages = [*last.messages, reply_message(last.reply), Message(role="user", content=text)]
            rewritten = actor.chat.rewritten(sampled, messages, last.tools)
            return rewritten or so_far + actor.chat.bridge(last.completion.ids, text)

        keep = characters_that_fit(prompt, actor.context - actor.max_tokens)
        return await self._write(prompt(keep), key) if keep else None

    async def _write(self, prompt_ids: Ids, key: Key) -> Reflection:
        actor = self.actor
        completion = await actor.complete(prompt_ids, (*key, "reflection", 0))
        reply = actor.chat.read(prompt_ids, completion)
        return Reflection(prompt_ids, completion, reply, lesson=None, leaked=False, by_policy=self.is_policy)


def is_one_chat(attempt: Attempt) -> bool:
    """Whether each of its calls goes on from the one before, and a user may speak after the last."""
    calls = attempt.calls
    return bool(calls) and not calls[-1].reply.tool_calls and all(map(_goes_on, calls, calls[1:]))


def _goes_on(earlier: Call, later: Call) -> bool:
    """In its row or, where the template rewrites history, in its messages."""
    if later.row == earlier.row:
        return True
    count = len(earlier.messages)
    texts = [message["content"].strip() for message in later.messages[: count + 1]]
    had = [*(message["content"].strip() for message in earlier.messages), earlier.reply.text.strip()]
    return texts == had and later.tools == earlier.tools


def characters_for_reflector(actor: Actor, system: str, message: Callable[[int], str]) -> int:
    """How much of the failed attempt leaves room for the reflection."""

    def prompt(keep: int) -> Ids:
        return actor.chat.prompt(system, message(keep))

    return characters_that_fit(prompt, max(actor.context - actor.max_tokens, actor.context // 2))


@dataclass(frozen=True)
class ServedReflector:
    """A model on an OpenAI-compatible server, with the room of `actor`."""

    model: ServedModel
    actor: Actor

    async def reflect(self, system: str, message: Callable[[int], str], key: Key) -> Reflection:
        turns = {"system": system, "user": message(characters_for_reflector(self.actor, system, message))}
        messages = [Message(role=role, content=text) for role, text in turns.items() if text]
        counted = "Such reflections are counted in reflection/malformed."
        return _reflection(await self.model.answer(messages, if_refused=counted))


def _reflection(served: ServerReply) -> Reflection:
    thought = split_thought(with_thought_opened(served.text))
    cut = None
    if served.cut:
        cut = Cut.TEXT if thought.text else Cut.THOUGHT
    completion = Completion((), (), Stop.LENGTH if served.cut else Stop.EOS, version=0)
    reply = Reply(thought.text, thought.reasoning, cut=cut, decoded=served.text)
    return Reflection((), completion, reply, lesson=None, leaked=False, by_policy=False, served_tokens=served.tokens)
