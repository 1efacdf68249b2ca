"""Gives every row its weight on log pi: the table of terms in docs/algorithms.md."""

from __future__ import annotations

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from erl.config.schema import AlgorithmConfig
from erl.credit.estimators import ESTIMATORS, Estimate, Trajectory, discounted
from erl.types import End, Episode, Sample, Term

Group = tuple[str, str]


def group_of(episode: Episode) -> Group:
    return episode.task.source, episode.task.id


def assign_credit(episodes: Sequence[Episode], rows: Sequence[Sample], config: AlgorithmConfig) -> list[Sample]:
    """The scored rows of `make_rows` with their advantages. Rows with no gradient are still among them."""
    if config.name == "sft":
        return [
            dataclasses.replace(row, advantages=np.full(len(row.positions), config.weights.distill)) for row in rows
        ]
    by_term = {term: [row for row in rows if row.term is term] for term in Term}
    baselines = _first_attempt_means(episodes) if config.retry_baseline == "first" else None

    def gain(row: Sample) -> float:
        """r2, less the first-attempt baseline if that is on."""
        episode = episodes[row.episode]
        return (episode.retry_reward or 0.0) - (baselines[group_of(episode)] if baselines else 0.0)

    samples = []
    estimator = ESTIMATORS[config.estimator]
    for term in (Term.FIRST, Term.REFLECTION, Term.SECOND):
        weight = getattr(config.weights, term)
        if not weight:
            continue
        estimate = estimator.for_reflections if term is Term.REFLECTION else estimator.estimate
        estimates = estimate([_trajectory(episodes[row.episode], row) for row in by_term[term]], config)
        kl = 0.0 if estimator.kl_in_reward and term is not Term.REFLECTION else config.kl
        for row, result in zip(by_term[term], estimates, strict=True):
            if baselines and term is not Term.FIRST:
                result = Estimate(_penalised(row, gain(row), config.kl - kl), result.returns)
            changes = {"advantages": weight * result.advantages, "returns": result.returns}
            samples.append(dataclasses.replace(row, **changes, clipped=True, kl=kl))
    for row in by_term[Term.DISTILL]:
        weights = np.full(len(row.positions), config.weights.distill * max(gain(row), 0.0))
        samples.append(dataclasses.replace(row, advantages=weights))
    students = {row.episode: row for row in by_term[Term.FIRST]}
    return samples + [_on_policy(students[row.episode], row, config) for row in by_term[Term.ON_POLICY]]


def has_gradient(sample: Sample) -> bool:
    """Whether a row must be trained. A row with no advantage still has the gradient of its KL penalty."""
    return sample.advantages is not None and len(sample.positions) > 0 and bool(sample.kl or sample.advantages.any())


def no_signal(episodes: Sequence[Episode], samples: Sequence[Sample]) -> dict[str, float]:
    """For each term, the share of its groups in which every advantage is 0."""
    signal: dict[Term, dict[Group, bool]] = defaultdict(lambda: defaultdict(bool))
    for sample in samples:
        signal[sample.term][group_of(episodes[sample.episode])] |= bool(np.any(sample.advantages))
    return {f"no_signal/{term}": 1 - statistics.fmean(groups.values()) for term, groups in signal.items()}


def _trajectory(episode: Episode, row: Sample) -> Trajectory:
    attempt = {Term.FIRST: episode.first, Term.SECOND: episode.second}.get(row.term)
    if attempt is None:
        return Trajectory(group_of(episode), [episode.retry_reward or 0.0], [len(row.positions)])
    turns = attempt.turns
    return Trajectory(
        group_of(episode),
        rewards=[turn.reward for turn in turns],
        lengths=[len(turn.completion.ids) for turn in turns],
        states=[attempt.observation, *(turn.observation for turn in turns)][: len(turns)],
        log_ratios=_log_ratios(row),
        values=row.values,
    )


def _log_ratios(row: Sample) -> np.ndarray | None:
    return (
        None
        if row.old_logprobs is None or row.reference_logprobs is None
        else row.old_logprobs - row.reference_logprobs
    )


def _penalised(row: Sample, advantage: float, kl: float) -> np.ndarray:
    """One advantage for a whole row, less the KL still to come where the estimator has that in the reward."""
    log_ratios = _log_ratios(row) if kl else None
    return np.full(len(row.positions), advantage) - (0.0 if log_ratios is None else kl * discounted(log_ratios, 1.0))


def _first_attempt_means(episodes: Sequence[Episode]) -> dict[Group, float]:
    rewards = defaultdict(list)
    for episode in episodes:
        if episode.first.end is not End.ERROR:
            rewards[group_of(episode)].append(episode.first.reward)
    return {group: statistics.mean(values) for group, values in rewards.items()}


def _on_policy(student: Sample, teacher: Sample, config: AlgorithmConfig) -> Sample:
    assert student.old_logprobs is not None
    assert teacher.old_logprobs is not None
    count = len(teacher.positions)  # fewer than the student's where the lesson pushed tokens out of the context
    gaps = np.clip(teacher.old_logprobs - student.old_logprobs[:count], -config.on_policy_clip, config.on_policy_clip)
    weights = config.weights.on_policy * gaps
    return Sample(student.ids, student.positions[:count], student.temperature, Term.ON_POLICY, student.episode, weights)
