"""A task's group as jobs for the collector: one way for each value of `algorithm.retry_per`."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace

from erl.collection.collector import Job
from erl.experience.episode import Experience, deserves_retry
from erl.experience.lessons import Failure
from erl.experience.memory import Recaller
from erl.types import Attempt, End, Episode, Task


@dataclass(frozen=True)
class Group:
    """Its jobs between them give its episodes, in the order of their members."""

    experience: Experience
    task: Task
    step: int
    slot: int
    memory: Recaller
    _firsts: dict[int, Attempt] = field(default_factory=dict)

    def jobs(self) -> list[Job[list[Episode]]]:
        config = self.experience.config
        per_task = config.algorithm.name == "erl" and config.algorithm.retry_per == "task"
        play = self._first_then_shared_chain if per_task else self._whole_episode
        return [functools.partial(play, member) for member in range(config.rollout.group_size)]

    async def _whole_episode(self, member: int) -> list[Episode]:
        return [await self.experience.episode(self.task, self.step, self.slot, member, self.memory)]

    async def _first_then_shared_chain(self, member: int) -> list[Episode]:
        """Whichever member ends last goes on for the group, so none holds a slot just to wait."""
        self._firsts[member] = await self.experience.first_attempt(self.task, self._key(member))
        size = self.experience.config.rollout.group_size
        if len(self._firsts) < size:
            return []
        episodes = [Episode(self.task, self.slot, number, self._firsts[number]) for number in range(size)]
        sound = [episode.first for episode in episodes if episode.first.end is not End.ERROR]
        successes = [first for first in sound if first.success]
        failed = [episode for episode in episodes if deserves_retry(episode.first)]
        if not failed or 2 * len(successes) >= len(sound):
            return episodes
        bearer, *others = failed
        siblings = (*(episode.first for episode in others), *successes[:1])
        failure = Failure(bearer.first, self.memory.recall(self.task), siblings)
        banked = self.memory.for_retry(self.task)
        rounds = await self.experience.reflect_and_retry(self.task, failure, banked, self._key(bearer.member))
        episodes[bearer.member] = replace(bearer, rounds=rounds)
        return episodes

    def _key(self, member: int) -> tuple[int, ...]:
        return self.experience.config.seed, self.step, self.slot, member
