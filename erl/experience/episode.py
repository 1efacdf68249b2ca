"""Experiential RL for one episode: attempt, gate, reflect, retry."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from erl.agents.agent import Actor, Agent, Key, Lesson, NextTurn
from erl.config.schema import Config
from erl.credit.leaks import holds_answer
from erl.experience.arms import Arm
from erl.experience.lessons import Failure, ModelReflector, Reflector, quoted, recalled, reflected
from erl.experience.memory import Memory
from erl.experience.mistakes import resumption
from erl.experience.prompts import Prompts
from erl.types import Attempt, End, Episode, Round, Task


@dataclass(frozen=True)
class Experience:
    actor: Actor
    agent: Agent
    prompts: Prompts
    config: Config
    reflector: Reflector | None = None  # None: the policy itself

    async def episode(self, task: Task, step: int, slot: int, member: int, memory: Memory) -> Episode:
        """The paper's algorithm. The last of its steps, the memory's update, follows once all episodes are in."""
        key = (self.config.seed, step, slot, member)
        first = await self.first_attempt(task, key)
        if self.config.algorithm.name == "rl" or not deserves_retry(first):
            return Episode(task, slot, member, first)
        rounds = await self.reflect_and_retry(task, Failure(first, memory.recall(task)), memory.for_retry(task), key)
        return Episode(task, slot, member, first, rounds)

    async def first_attempt(self, task: Task, key: Key) -> Attempt:
        return await self.agent.attempt(self.actor, task, (*key, "first"))

    async def reflect_and_retry(
        self, task: Task, failure: Failure, banked: Sequence[str], key: Key, arm: Arm | None = None
    ) -> tuple[Round, ...]:
        """Up to `algorithm.retries` rounds; the paper has one. The first reads `banked` lessons if there are any."""
        arm = arm or Arm.of(self.config.algorithm)
        if arm.next_turn:  # its chat holds only this failure
            failure = replace(failure, siblings=())
        rounds: list[Round] = []
        for number in range(self.config.algorithm.retries):
            round_key = (*key, "round", number) if number else key
            if banked and arm.reads_bank and not number:
                begun: Round | None = recalled(banked, failure)
            else:
                begun = await self.write_lesson(arm.reflection, failure, round_key)
            if begun is None:
                break
            played = await self.retry(task, begun, round_key, rounds, failure.attempt, arm.next_turn)
            rounds.append(replace(played, arm=arm.name))
            retry = rounds[-1].retry
            if retry is None:  # the reflection was malformed, and the same failure is reflected on again
                continue
            if not deserves_retry(retry):
                break
            failure = Failure(retry, failure.memory)
        return tuple(rounds)

    async def write_lesson(self, kind: str, failure: Failure, key: Key) -> Round | None:
        """`kind` is a value of `algorithm.reflection`. None if the task leaves no room for a lesson."""
        prompts = self.prompts
        if kind == "none":
            return Round(None)
        if kind == "transcript":
            return Round(quoted(prompts.transcript, failure, prompts, self.actor))
        if kind == "feedback":
            lesson = quoted(prompts.feedback, failure, prompts, self.actor)
            return Round(lesson or None, leaked=holds_answer(lesson, failure.attempt.gold))
        policy = ModelReflector(self.actor.for_reflection(self.config.rollout))
        in_attempt = policy if self.config.algorithm.reflect_in == "attempt" else None
        return await reflected(failure, prompts, key, self.reflector or policy, in_attempt)

    async def retry(
        self,
        task: Task,
        begun: Round,
        key: Key,
        earlier: Sequence[Round] = (),
        failed: Attempt | None = None,
        next_turn: bool = False,
    ) -> Round:
        """The round with a retry that has read its lesson, and those of `earlier` ones.

        It may resume `failed`, or be the `next_turn` of its chat.
        """
        if begun.reflection is not None and begun.lesson is None:
            return Round(None, begun.reflection)
        chain = [*earlier, begun]
        text = self.prompts.joined([round_.lesson for round_ in chain])
        mistake, replay = resumption(None if next_turn else failed, begun.mistake, self.prompts)
        turn = NextTurn(failed, self.prompts.next_turn(failed, begun.lesson or "")) if failed and next_turn else None
        lesson = Lesson(text, self.prompts.with_lesson, replay, turn) if text or replay or turn else None
        retry = await self.play_again(task, (*key, "second"), lesson)
        return replace(begun, retry=retry, leaked=any(round_.leaked for round_ in chain), mistake=mistake)

    async def play_again(self, task: Task, key: Key, lesson: Lesson | None) -> Attempt:
        return await self.agent.attempt(self.actor, task, key, lesson)


def deserves_retry(attempt: Attempt) -> bool:
    """The gate. Reflecting on successes teaches shortcuts; a fault or an attempt with no call leaves nothing to see."""
    return not (attempt.success or attempt.unchecked) and attempt.end is not End.ERROR and bool(attempt.calls)
