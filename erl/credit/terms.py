"""Gives every row its weight on log pi: the table of terms in docs/algorithms.md."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from erl.config.schema import AlgorithmConfig
from erl.credit.estimators import Estimate, Trajectory, discounted, estimator_of
from erl.types import End, Episode, Sample, Term

Group = tuple[str, str]


def group_of(episode: Episode) -> Group:
    return episode.task.source, episode.task.id


def assign_credit(episodes: Sequence[Episode], rows: Sequence[Sample], config: AlgorithmConfig) -> list[Sample]:
    """The scored rows of `make_rows` with their advantages. Rows with no gradient are still among them."""
    if config.supervised:
        return [_with_weight(row, config.weights.distill) for row in rows]
    baselines = first_attempt_means(episodes) if config.judges_retries_by_first_attempts else {}
    samples: list[Sample] = []
    for term in (Term.FIRST, Term.REFLECTION, Term.SECOND):
        if getattr(config.weights, term):
            samples += _reinforced(term, episodes, rows, baselines, config)
    samples += _distilled(episodes, rows, baselines, config)
    samples += _taught_on_policy(rows, config)
    samples += [_with_weight(row, config.weights.teacher) for row in rows if row.term is Term.TEACHER]
    return samples


def has_gradient(sample: Sample, config: AlgorithmConfig) -> bool:
    """Whether a row must be trained. With no advantage it may still have the gradient of a KL penalty or a bonus."""
    if sample.advantages is None or not len(sample.positions):
        return False
    beyond_advantages = config.entropy_bonus > 0 or config.loss != "clipped"
    if beyond_advantages and sample.sampler_logprobs is not None:
        return True
    return bool(sample.kl or sample.advantages.any())


def no_signal(episodes: Sequence[Episode], samples: Sequence[Sample]) -> dict[str, float]:
    """For each term, the share of its groups in which every advantage is 0."""
    signal: dict[Term, dict[Group, bool]] = defaultdict(lambda: defaultdict(bool))
    for sample in samples:
        signal[sample.term][group_of(episodes[sample.episode])] |= bool(np.any(sample.advantages))
    return {f"no_signal/{term}": 1 - statistics.fmean(groups.values()) for term, groups in signal.items()}


def first_attempt_rewards(episodes: Sequence[Episode]) -> dict[Group, list[float]]:
    rewards = defaultdict(list)
    for episode in episodes:
        if episode.first.end is not End.ERROR:
            rewards[group_of(episode)].append(episode.first.reward)
    return rewards


def first_attempt_means(episodes: Sequence[Episode]) -> dict[Group, float]:
    return {group: statistics.mean(rewards) for group, rewards in first_attempt_rewards(episodes).items()}


def rows_by_attempt(rows: Sequence[Sample], term: Term) -> list[list[Sample]]:
    """The term's rows, with those of one attempt or reflection together."""
    together = defaultdict(list)
    for row in rows:
        if row.term is term:
            together[row.episode, row.round].append(row)
    return list(together.values())


def _reinforced(
    term: Term,
    episodes: Sequence[Episode],
    rows: Sequence[Sample],
    baselines: dict[Group, float],
    config: AlgorithmConfig,
) -> Iterator[Sample]:
    """An RL term. The estimator sees whole attempts, so an attempt counts once however many rows it has."""
    estimator = estimator_of(config)
    estimate = estimator.for_reflections if term is Term.REFLECTION else estimator.estimate
    kl_in_reward = estimator.kl_in_reward and term is not Term.REFLECTION
    attempts = rows_by_attempt(rows, term)
    trajectories = [_trajectory(episodes[own[0].episode], own) for own in attempts]
    for own, trajectory, result in zip(attempts, trajectories, estimate(trajectories, config), strict=True):
        if baselines and term is not Term.FIRST:
            gain = _gain(episodes, own[0], baselines)
            result = Estimate(_penalised(trajectory, gain, config.kl if kl_in_reward else 0.0), result.returns)
        for row in own:
            yield replace(
                row,
                advantages=getattr(config.weights, term) * result.advantages[row.token_numbers],
                returns=None if result.returns is None else result.returns[row.token_numbers],
                clipped=True,
                kl=0.0 if kl_in_reward else config.kl,
            )


def _distilled(
    episodes: Sequence[Episode], rows: Sequence[Sample], baselines: dict[Group, float], config: AlgorithmConfig
) -> Iterator[Sample]:
    for row in rows:
        if row.term is Term.DISTILL:
            yield _with_weight(row, config.weights.distill * max(_gain(episodes, row, baselines), 0.0))


def _taught_on_policy(rows: Sequence[Sample], config: AlgorithmConfig) -> Iterator[Sample]:
    """The failed attempt's own rows, weighted by how much likelier the lesson makes each token."""
    students = {own[0].episode: own for own in rows_by_attempt(rows, Term.FIRST)}
    for teachers in rows_by_attempt(rows, Term.ON_POLICY):
        for student, teacher in zip(students[teachers[0].episode], teachers, strict=True):
            assert student.old_logprobs is not None
            assert teacher.old_logprobs is not None
            count = len(teacher.positions)  # fewer than the student's where the lesson pushed tokens out of the context
            gaps = teacher.old_logprobs - student.old_logprobs[:count]
            yield replace(
                teacher,
                ids=student.ids,
                positions=student.positions[:count],
                advantages=config.weights.on_policy * gaps.clip(-config.on_policy_clip, config.on_policy_clip),
                old_logprobs=None,
            )


def _with_weight(row: Sample, weight: float) -> Sample:
    return replace(row, advantages=np.full(len(row.positions), weight))


def _gain(episodes: Sequence[Episode], row: Sample, baselines: dict[Group, float]) -> float:
    """r2, less the first-attempt baseline if that is on."""
    episode = episodes[row.episode]
    return (episode.rounds[row.round].reward or 0.0) - baselines.get(group_of(episode), 0.0)


def _trajectory(episode: Episode, rows: Sequence[Sample]) -> Trajectory:
    row = rows[0]
    if row.term is Term.REFLECTION:
        return Trajectory(group_of(episode), [episode.rounds[row.round].reward or 0.0], [len(row.positions)])
    attempt = episode.first if row.term is Term.FIRST else episode.rounds[row.round].retry
    assert attempt is not None
    calls = attempt.calls
    old_logprobs = _in_sampled_order(rows, "old_logprobs")
    reference_logprobs = _in_sampled_order(rows, "reference_logprobs")
    return Trajectory(
        group_of(episode),
        rewards=[call.reward for call in calls],
        lengths=[len(call.completion.ids) for call in calls],
        states=[attempt.resumed_with or attempt.observation, *(call.observation for call in calls)][: len(calls)],
        log_ratios=None if old_logprobs is None or reference_logprobs is None else old_logprobs - reference_logprobs,
        values=_in_sampled_order(rows, "values"),
    )


def _in_sampled_order(rows: Sequence[Sample], name: str) -> np.ndarray | None:
    """One array for a whole attempt from an array of each of its rows, which may have taken turns."""
    if getattr(rows[0], name) is None:
        return None
    whole = np.zeros(sum(len(row.positions) for row in rows))
    for row in rows:
        whole[row.token_numbers] = getattr(row, name)
    return whole


def _penalised(trajectory: Trajectory, advantage: float, kl: float) -> np.ndarray:
    """One advantage for a whole attempt, less the KL still to come where the estimator has that in the reward."""
    advantages = np.full(sum(trajectory.lengths), advantage)
    if kl and trajectory.log_ratios is not None:
        advantages -= kl * discounted(trajectory.log_ratios, 1.0)
    return advantages
