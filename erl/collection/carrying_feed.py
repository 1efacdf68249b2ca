"""A step's episodes under `rollout.max_staleness`: two batches of groups run, and the first whole one is trained."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace

from erl.collection.carrier import Carrier
from erl.collection.draws import Draw, FeedState, draws_of, state_of
from erl.collection.faults import check_faults, check_faults_so_far
from erl.collection.feed import as_batch, tasks_of
from erl.collection.groups import Group
from erl.collection.schedule import Schedule
from erl.experience.episode import Experience
from erl.experience.memory import Memory, Recollection
from erl.sampling.tap import Drawn, Tap
from erl.types import Episode, Task


@dataclass(eq=False)
class _Wave:
    """A batch of groups that began together."""

    due: int  # the last step that may train them
    episodes: list[Episode] = field(default_factory=list)  # those that steps have taken


class CarryingFeed:
    """Each step begins the next step's tasks. None is dropped, so a run trains the tasks that it would have anyway."""

    samples = True

    def __init__(
        self, experience: Experience, schedule: Schedule[Task], carrier: Carrier, untrained: Sequence[Draw] = ()
    ) -> None:
        self._tap = Tap(experience.actor.sampler)
        self._experience = replace(experience, actor=replace(experience.actor, sampler=self._tap))
        self._config = experience.config
        self._schedule = schedule
        self._carrier = carrier
        self._untrained = list(untrained)
        self._open: dict[int, tuple[Draw, _Wave]] = {}  # by the carrier's number, oldest first
        self.current: list[Drawn] = []  # from every rank, a few replies of the weights that the last step began with

    def episodes(self, step: int, memory: Memory) -> list[Episode]:
        size = self._schedule.per_step
        with self._carrier.sampling():
            if not self._open:
                self._begin(self._untrained or draws_of(step, size), step, memory)
            if step < self._config.train.steps:
                self._begin(draws_of(step + 1, size), step, memory)
            numbers = self._carrier.wait("collecting", size, lambda finished: self._choose(finished, step))
            groups = self._carrier.take(numbers)
            shares = self._carrier.on_each_rank(lambda: self._tap.replies_of(version=step - 1))
        self.current = [drawn for share in shares for drawn in share]
        self._close(numbers, groups)
        return self._carrier.between_jobs(lambda: as_batch(groups, self._experience))

    def state(self) -> FeedState:
        return state_of(self._untrained)

    def _begin(self, draws: Sequence[Draw], step: int, memory: Memory) -> None:
        jobs = [
            Group(self._experience, task, draw.step, draw.slot, Recollection.of(memory, task)).jobs()
            for draw, task in zip(draws, tasks_of(draws, self._schedule), strict=True)
        ]
        wave = _Wave(due=step + self._config.rollout.max_staleness)
        for number, draw in zip(self._carrier.start(jobs), draws, strict=True):
            self._open[number] = (draw, wave)

    def _choose(self, finished: Set[int], step: int) -> list[int]:
        """The oldest finished groups. Each one that is due and still running keeps its place in the batch free."""
        awaited = sum(wave.due <= step and number not in finished for number, (_, wave) in self._open.items())
        room = max(self._schedule.per_step - awaited, 0)
        return [number for number in self._open if number in finished][:room]

    def _close(self, numbers: Sequence[int], groups: Sequence[Sequence[list[Episode]]]) -> None:
        """Faults are judged by wave. They end early or time out late, and so they bunch in a step's batch."""
        waves = []
        for number, group in zip(numbers, groups, strict=True):
            _, wave = self._open.pop(number)
            wave.episodes += [episode for result in group for episode in result]
            waves.append(wave)
        max_share = self._config.env.max_error_share
        unfinished = {wave for _, wave in self._open.values()}
        for wave in dict.fromkeys(waves):
            if wave in unfinished:
                check_faults_so_far(wave.episodes, self._schedule.per_step * self._config.rollout.group_size, max_share)
            else:
                check_faults(wave.episodes, max_share)
        self._untrained = [draw for draw, _ in self._open.values()]
