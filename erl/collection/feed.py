"""A step's episodes: which groups begin, and which of those that have finished are trained."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from erl.collection.collector import Collector, Job
from erl.collection.faults import check_faults, check_faults_so_far
from erl.collection.schedule import Schedule
from erl.config.schema import Config
from erl.experience.memory import Memory
from erl.types import Episode, Sample

T = TypeVar("T", contravariant=True)

FORMAT = 1

FeedState = dict[str, Any] | None


class Draw(NamedTuple):
    """A place in the schedule. It names a task and seeds its group, whichever step trains it."""

    step: int
    slot: int


class Groups(Protocol[T]):
    """How what is drawn becomes episodes: a task by being played, a demonstration by being encoded."""

    def jobs(self, item: T, draw: Draw, memory: Memory) -> Sequence[Job[list[Episode]]]:
        """Between them they give the group's episodes, in the order of its members."""

    def finish(self, episodes: list[Episode]) -> list[Episode]:
        """Add what can be known only of a whole batch."""
        return episodes

    def metrics(self, episodes: Sequence[Episode]) -> dict[str, Any]:
        """Beside those that every batch has."""
        return {}

    def state(self) -> dict[str, Any] | None:
        """JSON data for a checkpoint: what earlier batches have taught. None if nothing."""
        return None

    def restore(self, state: Mapping[str, Any]) -> None:
        """From the `state` of any groups, since a branch may have other settings."""
        return


@dataclass(eq=False)
class _Cohort:
    """A batch of groups that began together."""

    due: int  # the last step that may train them
    episodes: list[Episode] = field(default_factory=list)  # those that steps have taken


class Feed(Generic[T]):
    """A step trains the oldest groups that have finished, and waits for those that are `rollout.max_staleness` old.

    At 0 those are its own. Above that each step also begins the next step's groups. None is dropped, so a run trains
    the tasks that it would have anyway.
    """

    def __init__(
        self, schedule: Schedule[T], groups: Groups[T], collector: Collector, config: Config, state: FeedState = None
    ) -> None:
        self._schedule = schedule
        self.groups = groups
        self._collector = collector
        self._config = config
        self._untrained = _untrained_in(state, schedule.per_step)
        if state and "order" in state:
            schedule.restore(state["order"])
        if state and "groups" in state:
            groups.restore(state["groups"])
        self._open: dict[int, tuple[Draw, _Cohort]] = {}  # by the collector's number, oldest first
        self.fresh: list[Sample] = []  # where the last batch may be stale, a few replies that are not

    def episodes(self, step: int, memory: Memory) -> list[Episode]:
        """The same list on every rank."""
        staleness = self._config.rollout.max_staleness
        if not self._open:  # what a checkpoint left untrained takes the place of the step's own
            self._begin(self._untrained or self._draws_of(step), step + staleness, memory)
        if staleness and step < self._config.train.steps:
            self._begin(self._draws_of(step + 1), step + staleness, memory)
        taken = self._collector.take("collecting", self._schedule.per_step, lambda ended: self._choose(ended, step))
        if staleness:
            self.fresh = self._collector.fresh_replies(version=step - 1)
        self._collector.end_collection()
        batch = self._close(taken)
        return self._collector.between_jobs(lambda: self.groups.finish(batch))

    def pause(self) -> None:
        """Before the sampler's weights change."""
        self._collector.pause()

    def state(self) -> FeedState:
        """JSON data for a checkpoint: the batch that is begun and not trained, and what earlier ones have taught.

        None where the step says all.
        """
        state = {"format": FORMAT, "untrained": [list(draw) for draw in self._untrained]}
        parts = {"order": self._schedule.state(), "groups": self.groups.state()}
        learned = {name: part for name, part in parts.items() if part}
        return state | learned if learned or self._untrained else None

    def _draws_of(self, step: int) -> list[Draw]:
        return [Draw(step, slot) for slot in range(self._schedule.per_step)]

    def _begin(self, draws: Sequence[Draw], due: int, memory: Memory) -> None:
        items = {step: self._schedule.at(step) for step in sorted({draw.step for draw in draws})}
        groups = [self.groups.jobs(items[draw.step][draw.slot], draw, memory) for draw in draws]
        cohort = _Cohort(due)
        for number, draw in zip(self._collector.start(groups), draws, strict=True):
            self._open[number] = (draw, cohort)

    def _choose(self, finished: Set[int], step: int) -> list[int]:
        """The oldest finished groups. Each one that is due and still running keeps its place in the batch free."""
        awaited = sum(cohort.due <= step and number not in finished for number, (_, cohort) in self._open.items())
        room = max(self._schedule.per_step - awaited, 0)
        return [number for number in self._open if number in finished][:room]

    def _close(self, taken: dict[int, list[list[Episode]]]) -> list[Episode]:
        batch = []
        cohorts = []
        for slot, (number, results) in enumerate(taken.items()):
            episodes = [replace(episode, slot=slot) for result in results for episode in result]
            _, cohort = self._open.pop(number)
            self._schedule.observe(episodes)
            cohort.episodes += episodes
            batch += episodes
            cohorts.append(cohort)
        for cohort in dict.fromkeys(cohorts):
            self._check_faults(cohort)
        self._untrained = [draw for draw, _ in self._open.values()]
        self._schedule.keep_only({draw.step for draw in self._untrained})
        return batch

    def _check_faults(self, cohort: _Cohort) -> None:
        """By cohort, as faults end early or time out late, and so bunch in a step's batch."""
        max_share = self._config.env.max_error_share
        if any(other is cohort for _, other in self._open.values()):
            check_faults_so_far(cohort.episodes, self._schedule.per_step * self._config.rollout.group_size, max_share)
        else:
            check_faults(cohort.episodes, max_share)


def _untrained_in(state: FeedState, per_step: int) -> list[Draw]:
    """None for a branch with another size of batch, whose schedule has other places."""
    draws = [Draw(*place) for place in state["untrained"]] if state else []
    return draws if len(draws) == per_step else []
