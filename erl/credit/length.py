"""`algorithm.length_penalty`. Only RL's advantages see it: gates, distillation and metrics go by what was earned."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from erl.config.schema import Config
from erl.types import Attempt, Call, Episode, Round


def with_length_penalty(episodes: Sequence[Episode], config: Config) -> Sequence[Episode]:
    """Each reply's reward less the penalty, times its share of `rollout.max_turn_tokens`."""
    per_token = config.algorithm.length_penalty / config.rollout.max_turn_tokens
    if not per_token:
        return episodes

    def of_calls(calls: Sequence[Call]) -> tuple[Call, ...]:
        return tuple(replace(call, reward=call.reward - per_token * len(call.completion.ids)) for call in calls)

    def of_attempt(attempt: Attempt) -> Attempt:
        return replace(attempt, calls=of_calls(attempt.calls), replayed=of_calls(attempt.replayed))

    def of_round(round_: Round) -> Round:
        return round_ if round_.retry is None else replace(round_, retry=of_attempt(round_.retry))

    return [replace(each, first=of_attempt(each.first), rounds=tuple(map(of_round, each.rounds))) for each in episodes]
