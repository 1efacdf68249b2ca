"""Experiential RL for one episode: attempt, gate, reflect, retry."""

from __future__ import annotations

from dataclasses import dataclass

from erl.config.schema import Config
from erl.experience.lessons import LESSON_WRITERS, Failure, Writing
from erl.experience.prompts import Prompts
from erl.rollout.actor import Actor, Key
from erl.rollout.agent import Agent, Lesson
from erl.types import Attempt, End, Episode, Round, Task


@dataclass(frozen=True)
class Experience:
    actor: Actor
    agent: Agent
    prompts: Prompts
    config: Config

    async def episode(self, task: Task, step: int, slot: int, member: int, memory: str) -> Episode:
        """The paper's algorithm. The last of its steps, the memory's update, follows once all episodes are in."""
        algorithm = self.config.algorithm
        key = (self.config.seed, step, slot, member)
        first = await self.agent.attempt(self.actor, task, (*key, "first"))
        if algorithm.name == "rl" or not deserves_retry(first):
            return Episode(task, slot, member, first)
        writing = await self.write_lesson(algorithm.reflection, Failure(first, memory), key)
        round_ = await self.retry(task, writing, key)
        return Episode(task, slot, member, first, () if round_ is None else (round_,))

    async def write_lesson(self, kind: str, failure: Failure, key: Key) -> Writing | None:
        """`kind` is a value of `algorithm.reflection`. None if the task leaves no room for a lesson."""
        return await LESSON_WRITERS[kind](self.actor, self.prompts, self.config, failure, key)

    async def retry(self, task: Task, writing: Writing | None, key: Key) -> Round | None:
        if writing is None:
            return None
        if writing.malformed:
            return Round(None, writing.reflection, None)
        lesson = None if writing.lesson is None else Lesson(writing.lesson, self.prompts.with_lesson)
        retry = await self.agent.attempt(self.actor, task, (*key, "second"), lesson)
        return Round(writing.lesson, writing.reflection, retry)


def deserves_retry(first: Attempt) -> bool:
    """The gate. Reflecting on successes teaches shortcuts; a fault or an attempt with no call leaves nothing to see."""
    return not first.success and first.end is not End.ERROR and bool(first.calls)
