"""What the terms share: the rows of an attempt, and the groups in which attempts are compared."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from erl.system.sequences import shared_start
from erl.types import Attempt, Call, ConstrainedReply, End, Episode, Ids, Sample

Group = tuple[str, str]


def group_of(episode: Episode) -> Group:
    return episode.task.source, episode.task.id


def groups_of(episodes: Sequence[Episode]) -> dict[Group, list[Episode]]:
    """A fault in its first attempt takes an episode out of its group."""
    groups = defaultdict(list)
    for episode in episodes:
        if episode.first.end is not End.ERROR:
            groups[group_of(episode)].append(episode)
    return groups


def first_attempt_means(episodes: Sequence[Episode]) -> dict[Group, float]:
    groups = groups_of(episodes)
    return {group: statistics.mean(each.first.reward for each in members) for group, members in groups.items()}


def first_attempt_tokens(episodes: Sequence[Episode]) -> int:
    """N, the one denominator of the loss."""
    return sum(episode.first.sampled_tokens for episode in episodes)


@dataclass
class _Growing:
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    token_numbers: list[int] = field(default_factory=list)
    constrained: list[ConstrainedReply] = field(default_factory=list)


def attempt_rows(
    attempt: Attempt, temperature: float, context: int, added_ids: Callable[[Call], Ids] = lambda call: call.added_ids
) -> list[Sample]:
    """The attempt's completions, each once, after the prompts that `added_ids` gives.

    Under other prompts than its own a row may pass the context, and is cut there.
    """
    rows: dict[int, _Growing] = defaultdict(_Growing)
    sampled = 0
    for call in attempt.calls:
        row = rows[call.row]
        row.ids += added_ids(call)
        fitting = min(len(call.completion.ids), context - len(row.ids))
        if call.completion.constraint is not None and fitting > 0:
            row.constrained.append(ConstrainedReply(call.completion.constraint, len(row.positions), fitting))
        row.positions += range(len(row.ids), len(row.ids) + fitting)
        row.token_numbers += range(sampled, sampled + fitting)
        row.ids += call.completion.ids
        sampled += len(call.completion.ids)
    return [
        Sample(
            ids=tuple(row.ids[:context]),
            positions=np.array(row.positions, np.int64),
            temperature=temperature,
            token_numbers=np.array(row.token_numbers, np.int64),
            constrained=tuple(row.constrained),
        )
        for row in rows.values() or [_Growing()]  # an attempt with no call still stands in its group
    ]


def sampled_rows(attempt: Attempt, temperature: float, context: int) -> list[Sample]:
    """The attempt as it was drawn, and so with the sampler's log-probabilities."""
    logprobs = np.array([value for call in attempt.calls for value in call.completion.logprobs])
    rows = attempt_rows(attempt, temperature, context)
    return [replace(row, sampler_logprobs=logprobs[row.token_numbers]) for row in rows]


def with_weight(row: Sample, weight: float) -> Sample:
    return replace(row, advantages=np.full(len(row.positions), weight))


def rows_by_attempt(rows: Sequence[Sample], term: str) -> list[list[Sample]]:
    """The term's rows, with those of one attempt or reflection together."""
    together = defaultdict(list)
    for row in rows:
        if row.term == term:
            together[row.episode, row.round].append(row)
    return list(together.values())


def beside_first_attempts(rows: Sequence[Sample], term: str) -> Iterator[tuple[Sample, Sample]]:
    """For a term whose rows are first attempts under other prompts: each row as it was sampled, and the term's.

    The term's has fewer targets where its prompt pushed tokens out of the context.
    """
    firsts = {own[0].episode: own for own in rows_by_attempt(rows, "first")}
    for own in rows_by_attempt(rows, term):
        yield from zip(firsts[own[0].episode], own, strict=True)


def shared_ending(one: Ids, other: Ids) -> int:
    return shared_start(one[::-1], other[::-1])
