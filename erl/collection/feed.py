"""A step's episodes, from the model's own experience."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from erl.collection.collector import JobRunner
from erl.collection.draws import Draw, FeedState, draws_of, state_of
from erl.collection.faults import check_faults
from erl.collection.groups import Group
from erl.collection.schedule import Schedule
from erl.experience.episode import Experience
from erl.experience.hints import with_hints
from erl.experience.memory import Memory
from erl.types import Episode, Task


@dataclass
class ExperienceFeed:
    """Waits for every group of a step."""

    experience: Experience
    schedule: Schedule[Task]
    collector: JobRunner
    untrained: Sequence[Draw] = ()  # left by a start that carried groups; they take the place of the next step's own
    samples = True

    def episodes(self, step: int, memory: Memory) -> list[Episode]:
        draws = self.untrained or draws_of(step, self.schedule.per_step)
        jobs = [
            Group(self.experience, task, draw.step, draw.slot, memory).jobs()
            for draw, task in zip(draws, tasks_of(draws, self.schedule), strict=True)
        ]
        episodes = as_batch(self.collector.run("collecting", jobs), self.experience)
        check_faults(episodes, self.experience.config.env.max_error_share)
        self.untrained = ()
        return episodes

    def state(self) -> FeedState:
        return state_of(self.untrained)


def tasks_of(draws: Sequence[Draw], schedule: Schedule[Task]) -> list[Task]:
    tasks = {step: schedule.at(step) for step in sorted({draw.step for draw in draws})}
    return [tasks[draw.step][draw.slot] for draw in draws]


def as_batch(groups: Sequence[Sequence[list[Episode]]], experience: Experience) -> list[Episode]:
    """From the results of each group's jobs."""
    episodes = [replace(each, slot=slot) for slot, group in enumerate(groups) for result in group for each in result]
    return with_hints(episodes, experience)
