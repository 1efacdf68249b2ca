"""The terms of the loss, as in the table of docs/algorithms.md, and the three stages that they all go through.

Episodes become rows (`make_rows`), rows get the scores that they need (`score`), and then their weights on log pi
(`assign_credit`). The paper's four terms are here. Any other is a module of its own, and an entry in `TERMS`.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from erl.config.schema import AlgorithmConfig, Config
from erl.credit.distillation import retry_to_distil
from erl.credit.estimators import ESTIMATORS, Estimate, Estimator, Trajectory, discounted, estimator_of
from erl.credit.length import with_length_penalty
from erl.credit.logged import Hindsight, Keep
from erl.credit.on_policy import OnPolicy
from erl.credit.protocol import Score, Scorer, Term
from erl.credit.rows import (
    Group,
    attempt_rows,
    first_attempt_means,
    group_of,
    groups_of,
    rows_by_attempt,
    sampled_rows,
    with_weight,
)
from erl.credit.shared_tokens import repair
from erl.credit.teacher import TeacherKl
from erl.types import Attempt, End, Episode, Sample


class Reinforced(Term):
    """An RL term. The estimator sees whole attempts, so an attempt counts once however many rows it has."""

    pays_for_length = True

    @property
    def estimator(self) -> Estimator:
        return estimator_of(self.config.algorithm)

    @property
    def weighs_without_scores(self) -> bool:
        """A user's estimator is called once a step."""
        return self.config.algorithm.estimator in ESTIMATORS and not self.estimator.needs_critic

    def trajectory(self, episode: Episode, rows: Sequence[Sample]) -> Trajectory:
        raise NotImplementedError

    def baselines(self, episodes: Sequence[Episode]) -> dict[Group, float]:
        """Any that take the place of the estimator's comparison within a group."""
        return _retry_baselines(episodes, self.config.algorithm)

    def needs(self, rows: Sequence[Sample]) -> dict[Score, list[Sample]]:
        """With one update a batch, pi_old is that update's own forward pass, unless the estimator needs it sooner."""
        own = self.own(rows)
        kl = self.config.algorithm.kl
        needs_old = self.config.train.updates_per_step > 1 or (kl and self.estimator.kl_in_reward)
        return {
            "old_logprobs": own if needs_old else [],
            "reference_logprobs": own if kl else [],
            "values": own if self.estimator.needs_critic else [],
        }

    def weigh(self, episodes: Sequence[Episode], rows: Sequence[Sample]) -> Iterator[Sample]:
        algorithm = self.config.algorithm
        estimator = self.estimator
        kl_in_reward, kl_in_loss = (algorithm.kl, 0.0) if estimator.kl_in_reward else (0.0, algorithm.kl)
        if self.pays_for_length:
            episodes = with_length_penalty(episodes, self.config)
        baselines = self.baselines(episodes)
        attempts = rows_by_attempt(rows, self.name)
        trajectories = [self.trajectory(episodes[own[0].episode], own) for own in attempts]
        estimates = estimator.estimate(trajectories, algorithm)
        for own, trajectory, estimate in zip(attempts, trajectories, estimates, strict=True):
            if baselines:
                gain = _gain(episodes, own[0], baselines)
                estimate = Estimate(_penalised(trajectory, gain, kl_in_reward), estimate.returns)
            for row in own:
                yield replace(
                    row,
                    advantages=self.weight * estimate.advantages[row.token_numbers],
                    returns=None if estimate.returns is None else estimate.returns[row.token_numbers],
                    clipped=True,
                    kl=kl_in_loss,
                )


class FirstAttempts(Reinforced):
    has_rows_when_off = True  # other terms train the same tokens

    def rows(self, episode: Episode, group: Sequence[Episode], context: int) -> list[Sample]:
        return sampled_rows(episode.first, self.config.rollout.temperature, context)

    def trajectory(self, episode: Episode, rows: Sequence[Sample]) -> Trajectory:
        return _trajectory(episode, episode.first, rows)

    def baselines(self, episodes: Sequence[Episode]) -> dict[Group, float]:
        return {}

    def reweigh(self, episodes: Sequence[Episode], samples: list[Sample], scorer: Scorer) -> list[Sample]:
        if self.config.algorithm.repair == "none":
            return samples
        own = self.own(samples)
        others = [sample for sample in samples if sample.term != self.name]
        return repair(episodes, own, scorer.logprobs(own), self.config.algorithm) + others


class Reflections(Reinforced):
    """A reflection earns its retry's reward."""

    pays_for_length = False  # or a malformed one, which has no retry, would earn more than one whose retry failed

    @property
    def estimator(self) -> Estimator:
        return Estimator(super().estimator.for_reflections)

    def rows(self, episode: Episode, group: Sequence[Episode], context: int) -> Iterator[Sample]:
        rollout = self.config.rollout
        for number, round_ in enumerate(episode.rounds):
            reflection = round_.reflection
            if reflection is not None and reflection.by_policy and round_.reward is not None:
                numbers = np.arange(len(reflection.completion.ids))
                yield Sample(
                    ids=reflection.prompt_ids + reflection.completion.ids,
                    positions=len(reflection.prompt_ids) + numbers,
                    temperature=rollout.reflection_temperature or rollout.temperature,
                    sampler_logprobs=np.array(reflection.completion.logprobs),
                    round=number,
                    token_numbers=numbers,
                )

    def trajectory(self, episode: Episode, rows: Sequence[Sample]) -> Trajectory:
        (row,) = rows
        return Trajectory(group_of(episode), [episode.rounds[row.round].reward or 0.0], [len(row.positions)])


class Retries(Reinforced):
    def rows(self, episode: Episode, group: Sequence[Episode], context: int) -> Iterator[Sample]:
        for number, round_ in enumerate(episode.rounds):
            if round_.retry is not None and round_.retry.end is not End.ERROR:
                rows = sampled_rows(round_.retry, self.config.rollout.temperature, context)
                yield from (replace(row, round=number) for row in rows)

    def trajectory(self, episode: Episode, rows: Sequence[Sample]) -> Trajectory:
        retry = episode.rounds[rows[0].round].retry
        assert retry is not None
        return _trajectory(episode, retry, rows)


class Distillation(Term):
    """A retry without its lesson, as cross-entropy weighted by what it earned.

    A revision of a logged reply is another model's, and is imitated as a demonstration is.
    """

    takes_logged = True
    weighs_without_scores = True

    def rows(self, episode: Episode, group: Sequence[Episode], context: int) -> list[Sample]:
        number, retry = retry_to_distil(episode, group, self.config) or (0, None)
        if retry is None:
            return []
        temperature = 1.0 if episode.first.logged else self.config.rollout.temperature
        rows = attempt_rows(retry, temperature, context, lambda call: call.without_lesson)
        return [replace(row, round=number) for row in rows]

    def weigh(self, episodes: Sequence[Episode], rows: Sequence[Sample]) -> list[Sample]:
        baselines = _retry_baselines(episodes, self.config.algorithm)

        def earned(row: Sample) -> float:
            return 1.0 if episodes[row.episode].first.logged else max(_gain(episodes, row, baselines), 0.0)

        return [with_weight(row, self.weight * earned(row)) for row in self.own(rows)]


class Demonstrations(Term):
    """The one term of SFT: plain cross-entropy."""

    def rows(self, episode: Episode, group: Sequence[Episode], context: int) -> list[Sample]:
        return attempt_rows(episode.first, 1.0, context)

    def weigh(self, episodes: Sequence[Episode], rows: Sequence[Sample]) -> list[Sample]:
        return [with_weight(row, self.weight) for row in rows]


TERMS: dict[str, type[Term]] = {
    "first": FirstAttempts,
    "reflection": Reflections,
    "second": Retries,
    "distill": Distillation,
    "on_policy": OnPolicy,
    "teacher": TeacherKl,
    "keep": Keep,
    "hindsight": Hindsight,
}


def terms_of(config: Config, making_rows: bool = False) -> list[Term]:
    """Those that are on. With `making_rows`, also those that give rows when they are off."""
    kinds = {"distill": Demonstrations} if config.algorithm.supervised else TERMS
    terms = [kind(name, config) for name, kind in kinds.items() if kind.takes_played or config.env.logged]
    return [term for term in terms if term.weight or (making_rows and term.has_rows_when_off)]


def make_rows(episodes: Sequence[Episode], config: Config, context: int) -> list[Sample]:
    """In the order in which their tokens were sampled. A fault gives none."""
    groups = groups_of(episodes)
    rows = [
        replace(row, term=term.name, episode=index)
        for term in terms_of(config, making_rows=True)
        for index, episode in enumerate(episodes)
        if episode.first.end is not End.ERROR and term.takes(episode)
        for row in term.rows(episode, groups[group_of(episode)], context)
    ]
    return sorted(rows, key=lambda row: (row.episode, row.round))


def score(rows: Sequence[Sample], scorer: Scorer, config: Config) -> list[Sample]:
    """Gives rows the scores that credit and the loss will need, and no others."""
    terms = terms_of(config)
    needs = [term.needs(rows) for term in terms]
    networks: dict[Score, Any] = {
        "old_logprobs": scorer.logprobs,
        "reference_logprobs": scorer.reference_logprobs,
        "values": scorer.values,
    }
    scores: dict[Sample, dict[str, Any]] = defaultdict(dict)
    for name, network in networks.items():
        needed = {row for need in needs for row in need.get(name, ())}
        if needed:
            chosen = [row for row in rows if row in needed]
            for row, values in zip(chosen, network(chosen), strict=True):
                scores[row][name] = values
    scored = [replace(row, **scores[row]) for row in rows]
    for term in terms:
        scored = term.score(scored, scorer)
    return scored


def assign_credit(episodes: Sequence[Episode], rows: Sequence[Sample], config: Config) -> list[Sample]:
    """The scored rows with their advantages. Rows with no gradient are still among them."""
    return [sample for term in terms_of(config) for sample in term.weigh(episodes, rows)]


def without_gradient(episodes: Sequence[Episode], rows: Sequence[Sample], config: Config) -> list[Sample] | None:
    """For a policy that is still the reference: the step's samples if none has an advantage, and else None.

    The KL is then 0, and so is its gradient. So nothing need be scored, or trained.
    """
    config = replace(config, algorithm=replace(config.algorithm, kl=0.0))
    if not all(term.weighs_without_scores for term in terms_of(config, making_rows=True)):
        return None
    samples = assign_credit(episodes, rows, config)
    return None if any(has_gradient(sample, config.algorithm) for sample in samples) else samples


def has_gradient(sample: Sample, config: AlgorithmConfig) -> bool:
    """Whether a row must be trained. With no advantage it may still have the gradient of a KL penalty or a bonus."""
    if sample.advantages is None or not len(sample.positions):
        return False
    beyond_advantages = config.entropy_bonus > 0 or config.loss_is_users
    if beyond_advantages and sample.sampler_logprobs is not None:
        return True
    return bool(sample.kl or sample.advantages.any())


def no_signal(episodes: Sequence[Episode], samples: Sequence[Sample]) -> dict[str, float]:
    """For each term, the share of its groups in which every advantage is 0."""
    signal: dict[str, dict[Group, bool]] = defaultdict(lambda: defaultdict(bool))
    for sample in samples:
        signal[sample.term][group_of(episodes[sample.episode])] |= bool(np.any(sample.advantages))
    return {f"no_signal/{term}": 1 - statistics.fmean(groups.values()) for term, groups in signal.items()}


def _retry_baselines(episodes: Sequence[Episode], config: AlgorithmConfig) -> dict[Group, float]:
    return first_attempt_means(episodes) if config.judges_retries_by_first_attempts else {}


def _gain(episodes: Sequence[Episode], row: Sample, baselines: dict[Group, float]) -> float:
    """r2, less the first-attempt baseline if that is on."""
    episode = episodes[row.episode]
    return (episode.rounds[row.round].reward or 0.0) - baselines.get(group_of(episode), 0.0)


def _trajectory(episode: Episode, attempt: Attempt, rows: Sequence[Sample]) -> Trajectory:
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


def _in_sampled_order(rows: Sequence[Sample], name: Score) -> np.ndarray | None:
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
