"""First attempts that read a lesson, as a retry would."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from erl.agents.agent import Actor, Agent, Key, Lesson
from erl.experience.prompts import Prompts
from erl.types import Attempt, Task


@dataclass(frozen=True)
class AgentWithLessons:
    agent: Agent
    lessons: Mapping[tuple[str, str], str]  # by a task's source and id
    prompts: Prompts

    def session(self) -> AbstractAsyncContextManager[None]:
        return self.agent.session()

    async def attempt(self, actor: Actor, task: Task, key: Key, lesson: Lesson | None = None) -> Attempt:
        text = self.lessons.get((task.source, task.id))
        if text is not None:
            lesson = Lesson(text, self.prompts.with_lesson)
        return await self.agent.attempt(actor, task, key, lesson)
