"""Which retry of an episode is worth learning without its lesson."""

from __future__ import annotations

from collections.abc import Sequence

from erl.config.schema import Config
from erl.credit.leaks import holds_answer
from erl.types import Attempt, End, Episode

_ROUNDING = 1e-9  # by which two sums of equal rewards may differ


def retry_to_distil(episode: Episode, group: Sequence[Episode], config: Config) -> tuple[int, Attempt] | None:
    """The best that may be distilled, and the earliest on a tie, with the number of its round."""
    allowed = [
        (number, round_.retry)
        for number, round_ in enumerate(episode.rounds)
        if round_.retry is not None
        and _may_distil(episode.first, round_.retry, config.algorithm.leak_guard and round_.leaked)
        and _is_good_enough(episode, round_.retry, group, config)
    ]
    return max(allowed, key=lambda each: each[1].reward, default=None)


def _is_good_enough(episode: Episode, retry: Attempt, group: Sequence[Episode], config: Config) -> bool:
    """`algorithm.distill_when`. Under `rewarded`, a retry that earned nothing gets the weight 0."""
    when = config.algorithm.distill_when
    if episode.first.logged:
        return retry.success or retry.unchecked
    if retry.success or when == "rewarded":
        return True
    source = config.env.sources.get(episode.task.source, config.env)
    if when == "succeeded" or source.has_required_rewards:
        return False
    return retry.reward > max(each.first.reward for each in group) + _ROUNDING


def _may_distil(first: Attempt, retry: Attempt, was_told_the_answer: bool) -> bool:
    if retry.end is End.ERROR:
        return False
    if retry.observation != first.observation:  # the lesson was about another start
        return False
    if was_told_the_answer:
        # What the environment says after the last reply cannot have informed it.
        seen = [retry.observation, *(call.observation for call in (*retry.replayed, *retry.calls[:-1]))]
        return any(holds_answer(text, retry.gold) for text in seen)
    return True
