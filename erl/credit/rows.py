"""The rows that a step's episodes give, before they have scores or advantages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from erl.config.schema import AlgorithmConfig, Config
from erl.credit.leaks import holds_answer
from erl.credit.terms import first_attempt_rewards, group_of
from erl.types import Attempt, Call, End, Episode, Ids, Reflection, Round, Sample, Term

_ROUNDING = 1e-9  # by which two sums of equal rewards may differ


def make_rows(episodes: Sequence[Episode], config: Config, context: int) -> list[Sample]:
    """First attempts always give rows; the other terms do unless their weight is 0. A fault gives none.

    An ON_POLICY row is still the teacher's: the first attempt's tokens after the retry's prompt.
    """
    firsts = first_attempt_rewards(episodes)
    rows: list[Sample] = []
    for index, episode in enumerate(episodes):
        if config.algorithm.supervised:
            own = _rows(episode.first, Term.DISTILL, 1.0, _as_sampled, context)
        elif episode.first.end is End.ERROR:
            continue
        else:
            own = list(_episode_rows(episode, max(firsts[group_of(episode)]), config, context))
        rows += (replace(row, episode=index) for row in own)
    return rows


def first_attempt_tokens(episodes: Sequence[Episode]) -> int:
    """N, the one denominator of the loss."""
    return sum(episode.first.sampled_tokens for episode in episodes)


def _episode_rows(episode: Episode, best_first: float, config: Config, context: int) -> Iterator[Sample]:
    """`best_first` is the highest reward among the first attempts at the episode's task."""
    yield from _sampled_rows(episode.first, Term.FIRST, config.rollout.temperature, context)
    if config.algorithm.weights.teacher:
        yield from _taught_rows(episode, config, context)
    distilled = _round_to_distil(episode, best_first, config)
    for number, round_ in enumerate(episode.rounds):
        rows = list(_reinforced_rows(round_, config, context))
        if number == distilled:
            rows += _distilled_rows(episode.first, round_, config, context)
        yield from (replace(row, round=number) for row in rows)


def _taught_rows(episode: Episode, config: Config, context: int) -> Iterator[Sample]:
    """Another model teaches every first attempt. The model itself knows better only where it has been briefed."""
    first = episode.first
    if episode.briefing is None and not config.algorithm.teacher_is_named:
        return
    openings = dict(episode.briefing.openings) if episode.briefing else {}
    briefed = tuple(replace(call, added_ids=openings.pop(call.row, call.added_ids)) for call in first.calls)
    temperature = config.rollout.temperature
    students = _rows(first, Term.TEACHER, temperature, _as_sampled, context)
    views = _rows(replace(first, calls=briefed), Term.TEACHER, temperature, _as_sampled, context)
    for student, view in zip(students, views, strict=True):
        count = len(view.positions)  # fewer than the student's where the note pushed tokens out of the context
        if count:
            yield replace(student, positions=student.positions[:count], token_numbers=None, teacher_view=view)


def _reinforced_rows(round_: Round, config: Config, context: int) -> Iterator[Sample]:
    rollout = config.rollout
    weights = config.algorithm.weights
    if round_.reward is None:
        return
    if round_.reflection is not None and round_.reflection.by_policy and weights.reflection:
        yield _reflection_row(round_.reflection, rollout.reflection_temperature or rollout.temperature)
    if round_.retry is not None and weights.second:
        yield from _sampled_rows(round_.retry, Term.SECOND, rollout.temperature, context)


def _distilled_rows(first: Attempt, round_: Round, config: Config, context: int) -> Iterator[Sample]:
    weights = config.algorithm.weights
    assert round_.retry is not None
    if weights.distill:
        yield from _rows(round_.retry, Term.DISTILL, config.rollout.temperature, _without_lesson, context)
    if weights.on_policy and round_.retry.reward > 0:
        yield from _teacher_rows(first, round_.retry, config.rollout.temperature, context)


def _round_to_distil(episode: Episode, best_first: float, config: Config) -> int | None:
    """The best that may be distilled, and the earliest on a tie."""
    rewards = {
        number: round_.reward or 0.0
        for number, round_ in enumerate(episode.rounds)
        if _may_distil(episode.first, round_, config.algorithm) and _is_good_enough(episode, round_, best_first, config)
    }
    return max(rewards, key=rewards.__getitem__, default=None)


def _is_good_enough(episode: Episode, round_: Round, best_first: float, config: Config) -> bool:
    """`algorithm.distill_when`. Under `rewarded`, a retry that earned nothing gets the weight 0."""
    when = config.algorithm.distill_when
    if round_.succeeded or when == "rewarded":
        return True
    source = config.env.sources.get(episode.task.source, config.env)
    if when == "succeeded" or source.has_required_rewards:
        return False
    return (round_.reward or 0.0) > best_first + _ROUNDING


def _may_distil(first: Attempt, round_: Round, config: AlgorithmConfig) -> bool:
    retry = round_.retry
    if retry is None or retry.end is End.ERROR:
        return False
    if retry.observation != first.observation:  # the lesson was about another start
        return False
    if config.leak_guard and round_.leaked:
        # What the environment says after the last reply cannot have informed it.
        seen = [retry.observation, *(call.observation for call in (*retry.replayed, *retry.calls[:-1]))]
        return any(holds_answer(text, retry.gold) for text in seen)
    return True


def _reflection_row(reflection: Reflection, temperature: float) -> Sample:
    completion = reflection.completion
    numbers = np.arange(len(completion.ids))
    return Sample(
        ids=reflection.prompt_ids + completion.ids,
        positions=len(reflection.prompt_ids) + numbers,
        temperature=temperature,
        term=Term.REFLECTION,
        episode=0,
        sampler_logprobs=np.array(completion.logprobs),
        token_numbers=numbers,
    )


def _sampled_rows(attempt: Attempt, term: Term, temperature: float, context: int) -> list[Sample]:
    logprobs = np.array([value for call in attempt.calls for value in call.completion.logprobs])
    rows = _rows(attempt, term, temperature, _as_sampled, context)
    return [replace(row, sampler_logprobs=logprobs[row.token_numbers]) for row in rows]


def _teacher_rows(first: Attempt, retry: Attempt, temperature: float, context: int) -> list[Sample]:
    """The first attempt, with the lesson put in wherever the retry had it."""
    with_lesson = {call.lessonless_ids: call.added_ids for call in retry.calls if call.lessonless_ids is not None}

    def taught(call: Call) -> Ids:
        return with_lesson.get(call.added_ids, call.added_ids)

    return _rows(first, Term.ON_POLICY, temperature, taught, context)


def _as_sampled(call: Call) -> Ids:
    return call.added_ids


def _without_lesson(call: Call) -> Ids:
    return call.added_ids if call.lessonless_ids is None else call.lessonless_ids


@dataclass
class _Growing:
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    token_numbers: list[int] = field(default_factory=list)


def _rows(
    attempt: Attempt, term: Term, temperature: float, added_ids: Callable[[Call], Ids], context: int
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
        row.positions += range(len(row.ids), len(row.ids) + fitting)
        row.token_numbers += range(sampled, sampled + fitting)
        row.ids += call.completion.ids
        sampled += len(call.completion.ids)
    return [
        Sample(
            ids=tuple(row.ids[:context]),
            positions=np.array(row.positions, np.int64),
            temperature=temperature,
            term=term,
            episode=0,
            token_numbers=np.array(row.token_numbers, np.int64),
        )
        for row in rows.values() or [_Growing()]  # an attempt with no call still stands in its group
    ]
