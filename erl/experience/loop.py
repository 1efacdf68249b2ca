"""Experiential RL for one episode: attempt, gate, reflect, retry."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from erl.config.schema import Config
from erl.credit.leaks import holds_answer
from erl.experience.prompts import Prompts
from erl.rollout.agent import Agent, Key
from erl.types import Attempt, End, Episode, Ids, Reflection, Task

_CHARACTERS_PER_TOKEN = 32  # more than any text has on average


@dataclass(frozen=True)
class Experience:
    agent: Agent
    prompts: Prompts
    config: Config

    async def episode(self, task: Task, step: int, slot: int, member: int, memory: str) -> Episode:
        key = (self.config.seed, step, slot, member)
        first = await self.agent.attempt(task, (*key, "first"))
        if self.config.algorithm.name == "rl" or not deserves_retry(first):
            return Episode(task, slot, member, first)
        reflection, second = await self.retry(task, first, self.config.algorithm.reflection, memory, key)
        return Episode(task, slot, member, first, reflection, second)

    async def retry(
        self, task: Task, first: Attempt, kind: str, memory: str, key: Key
    ) -> tuple[Reflection | None, Attempt | None]:
        """The second attempt, after reading what `kind` names: one of `algorithm.reflection`."""
        if kind == "none":
            return None, await self.agent.attempt(task, (*key, "second"))
        reflection = await self._reflect(first, memory, key) if kind == "model" else None
        lesson = self._transcript(first) if kind == "transcript" else reflection.lesson if reflection else None
        if lesson is None:
            return reflection, None
        second = await self.agent.attempt(task, (*key, "second"), lambda system: self.prompts.brief(system, lesson))
        return reflection, second

    async def _reflect(self, first: Attempt, memory: str, key: Key) -> Reflection | None:
        """None if the task alone fills the context."""
        agent, rollout = self.agent, self.config.rollout
        _, prompt_ids = _fit(
            lambda keep: agent.chat.prompt(self.prompts.system, self.prompts.reflection(first, memory, keep)),
            limit=max(agent.context - rollout.max_reflection_tokens, agent.context // 2),
        )
        if len(prompt_ids) >= agent.context:
            return None
        temperature = rollout.reflection_temperature or rollout.temperature
        completion = await agent.write(prompt_ids, rollout.max_reflection_tokens, temperature, (*key, "reflection", 0))
        text = agent.chat.text(completion.ids)
        return Reflection(prompt_ids, completion, text, self.prompts.lesson_in(text), holds_answer(text, first.gold))

    def _transcript(self, first: Attempt) -> str:
        """As much of the failed attempt as leaves the retry half of the free context."""

        def prompt(keep: int) -> Ids:
            system = self.prompts.brief(first.system, self.prompts.transcript(first, keep))
            return self.agent.chat.prompt(system, first.observation)

        keep, _ = _fit(prompt, limit=(self.agent.context + len(first.prompt_ids)) // 2)
        return self.prompts.transcript(first, keep)


def deserves_retry(first: Attempt) -> bool:
    """The gate. Reflecting on successes teaches shortcuts; a fault or an attempt with no turn leaves nothing to see."""
    return not first.success and first.end is not End.ERROR and bool(first.turns)


def _fit(prompt: Callable[[int], Ids], limit: int) -> tuple[int, Ids]:
    """Nearly the most characters to keep for the prompt to have at most `limit` tokens, or 0; and that prompt."""
    keep = limit * _CHARACTERS_PER_TOKEN
    while len(ids := prompt(keep)) > limit and keep:
        keep = int(keep * min(0.8, limit / len(ids)))
    return keep, ids
