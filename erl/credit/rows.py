"""The rows that a step's episodes give, before they have scores or advantages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from erl.config.schema import Config
from erl.credit.leaks import holds_answer
from erl.types import Attempt, End, Episode, Ids, Sample, Term


def make_rows(episodes: Sequence[Episode], config: Config, context: int) -> list[Sample]:
    """First attempts always give rows; the other terms do unless their weight is 0. A fault gives none.

    An ON_POLICY row is still the teacher's: the first attempt's tokens after the retry's prompt.
    """
    if config.algorithm.name == "sft":
        return [
            _row(each.first, each.first.prompt_ids, 1.0, Term.DISTILL, index) for index, each in enumerate(episodes)
        ]
    return [row for index, episode in enumerate(episodes) for row in _episode_rows(episode, index, config, context)]


def first_attempt_tokens(episodes: Sequence[Episode]) -> int:
    """N, the one denominator of the loss."""
    return sum(len(turn.completion.ids) for episode in episodes for turn in episode.first.turns)


def _episode_rows(episode: Episode, index: int, config: Config, context: int) -> Iterator[Sample]:
    first, reflection, second = episode.first, episode.reflection, episode.second
    temperature, weights = config.rollout.temperature, config.algorithm.weights
    if first.end is End.ERROR:
        return
    yield _row(first, first.prompt_ids, temperature, Term.FIRST, index, sampled=True)
    if episode.retry_reward is None:
        return
    if reflection is not None and weights.reflection:
        ids = reflection.prompt_ids + reflection.completion.ids
        yield Sample(
            ids,
            np.arange(len(reflection.prompt_ids), len(ids)),
            config.rollout.reflection_temperature or temperature,
            Term.REFLECTION,
            index,
            sampler_logprobs=np.array(reflection.completion.logprobs),
        )
    if second is None:
        return
    if weights.second:
        yield _row(second, second.prompt_ids, temperature, Term.SECOND, index, sampled=True)
    if _may_distil(episode, second, config):
        if weights.distill:
            yield _row(second, first.prompt_ids, temperature, Term.DISTILL, index, limit=context)
        if weights.on_policy and second.reward > 0:
            yield _row(first, second.prompt_ids, temperature, Term.ON_POLICY, index, limit=context)


def _may_distil(episode: Episode, second: Attempt, config: Config) -> bool:
    if (
        second.observation != episode.first.observation
    ):  # its replies would be trained after a start that they never saw
        return False
    if config.algorithm.leak_guard and episode.reflection is not None and episode.reflection.leaked:
        # What the environment says after the last reply cannot have informed it.
        seen = [second.observation, *(turn.observation for turn in second.turns[:-1])]
        return any(holds_answer(text, second.gold) for text in seen)
    return True


def _row(
    attempt: Attempt,
    prompt_ids: Ids,
    temperature: float,
    term: Term,
    index: int,
    *,
    sampled: bool = False,
    limit: int | None = None,
) -> Sample:
    """The attempt's later ids, unchanged, after `prompt_ids`. Under another prompt they may pass `limit`."""
    ids = (prompt_ids + attempt.later_ids)[:limit]
    positions: list[int] = []
    for turn in attempt.turns:
        start = len(prompt_ids) + turn.offset
        positions += range(start, min(start + len(turn.completion.ids), len(ids)))
    logprobs = np.array([value for turn in attempt.turns for value in turn.completion.logprobs]) if sampled else None
    return Sample(ids, np.array(positions, np.int64), temperature, term, index, sampler_logprobs=logprobs)
