"""A step's episodes, from the model's own experience."""

from __future__ import annotations

from dataclasses import dataclass

from erl.experience.briefings import with_briefings
from erl.experience.collect import Collector
from erl.experience.groups import Group
from erl.experience.loop import Experience
from erl.experience.memory import Memory
from erl.experience.schedule import Schedule
from erl.types import Episode, Task


@dataclass(frozen=True)
class ExperienceFeed:
    experience: Experience
    schedule: Schedule[Task]
    collector: Collector
    samples = True

    def episodes(self, step: int, memory: Memory) -> list[Episode]:
        tasks = self.schedule.at(step)
        jobs = [Group(self.experience, task, step, slot, memory).jobs() for slot, task in enumerate(tasks)]
        groups = self.collector.run("collecting", jobs)
        episodes = [episode for group in groups for result in group for episode in result]
        algorithm = self.experience.config.algorithm
        if algorithm.weights.teacher and not algorithm.teacher_is_named:
            return with_briefings(episodes, self.experience)
        return episodes
