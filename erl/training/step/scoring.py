"""Gives rows the scores that credit and the loss will need, and no others."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from erl.config.schema import Config
from erl.credit.estimators import ESTIMATORS, estimator_of
from erl.credit.terms import assign_credit, has_gradient
from erl.learning.learner import Learner
from erl.types import Episode, Sample, Term

CANDIDATES = 20  # tokens that the teacher's term keeps apart

_ACTIONS = {Term.FIRST, Term.SECOND}
_SAMPLED = {*_ACTIONS, Term.REFLECTION}


def score(rows: Sequence[Sample], learner: Learner, config: Config) -> list[Sample]:
    algorithm = config.algorithm
    trained = {term for term in _SAMPLED if getattr(algorithm.weights, term)}
    scored_early = _scored_before_the_update(trained, config)
    taught_episodes = {row.episode for row in rows if row.term is Term.ON_POLICY}

    def needs_old_logprobs(row: Sample) -> bool:
        is_taught = row.episode in taught_episodes and row.term in (Term.FIRST, Term.ON_POLICY)
        return is_taught or row.term in scored_early

    scored = _with_scores(rows, "old_logprobs", learner.logprobs, needs_old_logprobs)
    if algorithm.kl:
        scored = _with_scores(scored, "reference_logprobs", learner.reference_logprobs, lambda row: row.term in trained)
    if estimator_of(algorithm).needs_critic:
        scored = _with_scores(scored, "values", learner.values, lambda row: row.term in trained & _ACTIONS)
    return _with_teachers_scores(scored, learner)


def without_gradient(episodes: Sequence[Episode], rows: Sequence[Sample], config: Config) -> list[Sample] | None:
    """For a policy that is still the reference: the step's samples if none has an advantage, and else None.

    The KL is then 0, and so is its gradient. So nothing need be scored, or trained.
    """
    algorithm = dataclasses.replace(config.algorithm, kl=0.0)
    needs_scores = algorithm.weights.on_policy or algorithm.weights.teacher or estimator_of(algorithm).needs_critic
    if needs_scores or algorithm.estimator not in ESTIMATORS:  # a user's estimator is called once a step
        return None
    samples = assign_credit(episodes, rows, algorithm)
    return None if any(has_gradient(sample, algorithm) for sample in samples) else samples


def _with_teachers_scores(rows: Sequence[Sample], learner: Learner) -> list[Sample]:
    """A teacher's row gets the student's likeliest tokens as its targets, and what the teacher thinks of each."""
    students = [row for row in rows if row.term is Term.TEACHER]
    if not students:
        return list(rows)
    assert learner.teacher is not None
    likeliest = learner.likeliest(students, CANDIDATES)
    views = [_with_candidates(row.teacher_view or row, ids) for row, ids in zip(students, likeliest, strict=True)]
    taught = [
        dataclasses.replace(_with_candidates(row, ids), teacher_view=None, teacher_logprobs=logprobs)
        for row, ids, logprobs in zip(students, likeliest, learner.teacher.logprobs(views), strict=True)
    ]
    return [row for row in rows if row.term is not Term.TEACHER] + taught


def _with_candidates(row: Sample, ids: np.ndarray) -> Sample:
    return dataclasses.replace(row, positions=row.positions.repeat(ids.shape[1]), candidates=ids.ravel())


def _scored_before_the_update(trained: set[Term], config: Config) -> set[Term]:
    """With one update a batch, pi_old is that update's own forward pass, unless credit needs it sooner."""
    if config.train.updates_per_step > 1:
        return trained
    if config.algorithm.kl and estimator_of(config.algorithm).kl_in_reward:
        return trained & _ACTIONS
    return set()


def _with_scores(
    rows: Sequence[Sample],
    field: str,
    scorer: Callable[[list[Sample]], list[np.ndarray]],
    wanted: Callable[[Sample], bool],
) -> list[Sample]:
    scored = list(rows)
    indices = [index for index, row in enumerate(rows) if wanted(row)]
    if indices:
        for index, scores in zip(indices, scorer([rows[index] for index in indices]), strict=True):
            scored[index] = dataclasses.replace(rows[index], **{field: scores})  # type: ignore[arg-type]
    return scored


def spot_mismatch(rows: Sequence[Sample], learner: Learner) -> float | None:
    """The mismatch on a few rows, for a step whose update would not measure it. A broken sampler makes such steps."""
    chosen = [row for row in rows if row.sampler_logprobs is not None and len(row.positions)][:2]
    if not chosen:
        return None
    gaps = [scores - row.sampler_logprobs for row, scores in zip(chosen, learner.logprobs(chosen), strict=True)]
    return float(np.abs(np.concatenate(gaps)).mean())
