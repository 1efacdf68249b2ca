"""The kinds of retry, and what each gains for its cost. `algorithm.reflection=auto` and the probe both go by this.

A gain is a task that gives a gradient towards better attempts. First attempts gain where their rewards differ. A retry
gains only at a lost task, one with no success among its first attempts: beside a success it adds little.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass

from erl.config.checks import GROUP_ESTIMATORS, next_turn_problems
from erl.config.schema import AlgorithmConfig, Config
from erl.credit.distillation import retry_to_distil
from erl.credit.rows import groups_of
from erl.system.sequences import shared_start
from erl.types import Attempt, Call, Episode, Ids

Group = Sequence[Episode]  # a task's, without those whose first attempt ended in a fault

_TRAINING = 3  # a token's forward and backward passes, in forward passes


@dataclass(frozen=True)
class Arm:
    name: str
    reflection: str  # a value of `algorithm.reflection`
    next_turn: bool = False  # as under `algorithm.retry_from=end`

    @classmethod
    def of(cls, config: AlgorithmConfig) -> Arm:
        """The one that the settings fix. It has no name, as nothing chose it."""
        return cls("", config.reflection, config.retry_from == "end")

    @property
    def reads_bank(self) -> bool:
        """Under `auto` the bank is the reflections' alone. A lucky quote would crowd out lessons that carry over."""
        return not self.name or self.reflection == "model"

    @property
    def settings(self) -> list[str]:
        return [f"algorithm.reflection={self.reflection}", *(["algorithm.retry_from=end"] if self.next_turn else [])]


ARMS = (
    Arm("feedback", "feedback"),
    Arm("transcript", "transcript"),
    Arm("next_turn", "feedback", next_turn=True),
    Arm("reflection", "model"),
    Arm("plain", "none"),
)


def has_next_turn(config: Config) -> bool:
    """Whether the other settings would allow `algorithm.retry_from=end`."""
    return not any(next_turn_problems(config))


def arms_for(config: Config) -> list[Arm]:
    """Those that the environments and the other settings allow."""
    excluded = {
        "next_turn": not has_next_turn(config),
        "plain": config.algorithm.weights.on_policy,
    }
    return [arm for arm in ARMS if not excluded.get(arm.name)]


@dataclass(frozen=True)
class Tally:
    """Sums over tasks, of their first attempts or of their retries."""

    tasks: float = 0
    gains: float = 0
    tokens: float = 0  # read, sampled and trained, in forward passes. A shared prefix counts once
    serial: float = 0  # tokens that an episode sampled one after another

    def __add__(self, other: Tally) -> Tally:
        return Tally(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, factor: float) -> Tally:
        return Tally(*(factor * value for value in astuple(self)))

    def cost(self, tasks: float, config: Config) -> float:
        """In tokens, of a step that does this at so many tasks.

        The step waits for them however few they are, and meanwhile could have sampled for all of its episodes.
        """
        if not self.tasks:
            return 0.0
        episodes = config.train.tasks_per_step * config.rollout.group_size
        return (tasks * self.tokens + min(tasks, 1) * episodes * self.serial) / self.tasks

    @property
    def chance(self) -> float:
        """Of a gain. Two pretend failures keep one lucky try from being taken for a rule."""
        return self.gains / (self.tasks + 2)


def step_yield(first: Tally, retries: Tally, lost_share: float, config: Config) -> float:
    """Gains for a thousand tokens, in a step that retries each lost task as in `retries`."""
    tasks = config.train.tasks_per_step
    lost = tasks * lost_share
    cost = first.cost(tasks, config) + retries.cost(lost, config)
    return 1000 * (tasks * first.chance + lost * retries.chance) / cost if cost else 0.0


def worth_metrics(episodes: Sequence[Episode], config: Config) -> dict[str, float]:
    """What a step's first attempts and its retries gained, and what they cost."""
    if config.algorithm.name != "erl" or config.algorithm.lessons_only or config.env.logged:
        return {}
    groups = list(groups_of(episodes).values())
    tallies = {"first": tally_first_attempts(groups, config), "retry": tally_retries(groups, config)}
    gains = {f"gain/{name}": tally.gains for name, tally in tallies.items()}
    return gains | {f"cost/{name}": tally.cost(tally.tasks, config) for name, tally in tallies.items()}


def is_lost(group: Group) -> bool:
    return not any(episode.first.success for episode in group)


def tally_first_attempts(groups: Sequence[Group], config: Config) -> Tally:
    gaining = [group for group in groups if _has_signal(group, config.algorithm)]
    trained = groups if config.algorithm.kl else gaining
    return Tally(
        tasks=len(groups),
        gains=len(gaining),
        tokens=_distinct_tokens(_first_rows(groups)) + _TRAINING * _distinct_tokens(_first_rows(trained)),
        serial=sum(sum(episode.first.sampled_tokens for episode in group) / len(group) for group in groups),
    )


def tally_retries(groups: Sequence[Group], config: Config) -> Tally:
    """Of the groups that had any. Their tokens are those beyond the first attempts'."""
    retried = [group for group in groups if any(episode.rounds for episode in group)]
    read: list[Ids] = []
    trained: list[Ids] = []
    served = 0
    gains = 0
    serial = 0
    for group in retried:
        best_first = max(episode.first.reward for episode in group)
        has_gained = False
        for episode in group:
            rows = list(_round_rows(episode))
            read += rows
            served += _served_tokens(episode)
            _, retry = retry_to_distil(episode, group, config) or (0, None)
            is_better = retry is not None and (retry.success or retry.reward > best_first)
            if retry is not None and is_better:
                trained += _rows(retry, with_lesson=False)
            if is_better or config.algorithm.kl:
                trained += rows
            has_gained |= is_better
        gains += has_gained and is_lost(group)
        serial += max(map(_sampled_in_rounds, group))
    firsts = list(_first_rows(retried))
    added = _distinct_tokens([*firsts, *read]) - _distinct_tokens(firsts)
    return Tally(len(retried), gains, added + served + _TRAINING * _distinct_tokens(trained), serial)


def _has_signal(group: Group, config: AlgorithmConfig) -> bool:
    rewards = {episode.first.reward for episode in group}
    if config.estimator in GROUP_ESTIMATORS:
        return len(rewards) > 1
    return len(rewards) > 1 or not is_lost(group)  # its baseline comes from other tasks too


def _served_tokens(episode: Episode) -> int:
    return sum(reflection.served_tokens or 0 for reflection in episode.reflections)


def _sampled_in_rounds(episode: Episode) -> int:
    written = sum(len(reflection.completion.ids) for reflection in episode.reflections)
    return written + _served_tokens(episode) + sum(retry.sampled_tokens for retry in episode.attempts[1:])


def _first_rows(groups: Sequence[Group]) -> Iterator[Ids]:
    return (row for group in groups for episode in group for row in _rows(episode.first))


def _round_rows(episode: Episode) -> Iterator[Ids]:
    for reflection in episode.reflections:
        yield reflection.prompt_ids + reflection.completion.ids
    for retry in episode.attempts[1:]:
        yield from _rows(retry)


def _rows(attempt: Attempt, with_lesson: bool = True) -> list[Ids]:
    def ids_of(call: Call) -> Ids:
        return (call.added_ids if with_lesson else call.without_lesson) + call.completion.ids

    rows: dict[int, list[int]] = {}
    for call in attempt.calls:
        rows.setdefault(call.row, []).extend(ids_of(call))
    return list(map(tuple, rows.values()))


def _distinct_tokens(rows: Iterable[Ids]) -> int:
    """In sorted order, a row shares with no earlier one more than with the one before it."""
    pairs = itertools.pairwise([(), *sorted(rows)])
    return sum(len(row) - shared_start(before, row) for before, row in pairs)
