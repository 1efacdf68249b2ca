"""A task's group as jobs for the collector: one way for each value of `algorithm.retry_per`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from erl.collection.collector import Job
from erl.collection.feed import Draw, Groups
from erl.credit.rows import groups_of
from erl.experience.arms import Arm, worth_metrics
from erl.experience.auto import Chooser
from erl.experience.episode import Experience, deserves_retry
from erl.experience.hints import with_hints
from erl.experience.lessons import Failure
from erl.experience.memory import Memory, Recollection
from erl.experience.mistakes import replay_metrics
from erl.experience.revisions import LoggedExperience
from erl.types import Attempt, End, Episode, Task


@dataclass(frozen=True)
class TaskGroups(Groups[Task]):
    experience: Experience
    logged: LoggedExperience | None = None  # for the sources that are logs

    @functools.cached_property
    def _chooser(self) -> Chooser | None:
        config = self.experience.config
        return Chooser(config) if config.algorithm.name == "erl" and config.algorithm.reflection == "auto" else None

    def jobs(self, item: Task, draw: Draw, memory: Memory) -> list[Job[list[Episode]]]:
        config = self.experience.config
        memory = Recollection.of(memory, item) if config.rollout.max_staleness else memory
        experience = self.logged if self.logged and item.source in config.env.logged else self.experience
        arm = self._chooser.arm_for(*draw) if self._chooser else Arm.of(config.algorithm)
        group = _Group(experience, item, draw.step, draw.slot, memory, arm)
        per_task = config.algorithm.name == "erl" and config.algorithm.retried != "episode"
        play = group.first_then_shared_chain if per_task else group.whole_episode
        return [functools.partial(play, member) for member in range(config.rollout.group_size)]

    def finish(self, episodes: list[Episode]) -> list[Episode]:
        if self._chooser:
            self._chooser.observe(list(groups_of(episodes).values()))
        episodes = with_hints(episodes, self.experience)
        return list(map(self.logged.with_hindsight, episodes)) if self.logged else episodes

    def metrics(self, episodes: Sequence[Episode]) -> dict[str, Any]:
        config = self.experience.config
        metrics = replay_metrics(episodes, config.algorithm) | worth_metrics(episodes, config)
        return metrics | self._chooser.metrics() if self._chooser else metrics

    def state(self) -> dict[str, Any] | None:
        return self._chooser.state() if self._chooser else None

    def restore(self, state: Mapping[str, Any]) -> None:
        if self._chooser:
            self._chooser.restore(state)


@dataclass(frozen=True)
class _Group:
    experience: Experience
    task: Task
    step: int
    slot: int
    memory: Memory
    arm: Arm | None  # None: no retry is worth its cost
    _firsts: dict[int, Attempt] = field(default_factory=dict)

    async def whole_episode(self, member: int) -> list[Episode]:
        return [await self.experience.episode(self.task, self.step, self.slot, member, self.memory)]

    async def first_then_shared_chain(self, member: int) -> list[Episode]:
        """Whichever member ends last goes on for the group, so none holds a slot just to wait."""
        self._firsts[member] = await self.experience.first_attempt(self.task, self._key(member))
        size = self.experience.config.rollout.group_size
        if len(self._firsts) < size:
            return []
        episodes = [Episode(self.task, self.slot, number, self._firsts[number]) for number in range(size)]
        sound = [episode.first for episode in episodes if episode.first.end is not End.ERROR]
        successes = [first for first in sound if first.success]
        failed = [episode for episode in episodes if deserves_retry(episode.first)]
        too_many = 1 if self.experience.config.algorithm.retried == "lost_task" else len(sound) / 2
        if self.arm is None or not failed or len(successes) >= too_many:
            return episodes
        bearer, *others = failed
        siblings = (*(episode.first for episode in others), *successes[:1])
        failure = Failure(bearer.first, self.memory.recall(self.task), siblings)
        banked = self.memory.for_retry(self.task)
        rounds = await self.experience.reflect_and_retry(self.task, failure, banked, self._key(bearer.member), self.arm)
        episodes[bearer.member] = replace(bearer, rounds=rounds)
        return episodes

    def _key(self, member: int) -> tuple[int, ...]:
        return self.experience.config.seed, self.step, self.slot, member
