"""Gives rows the scores that credit and the loss will need, and no others."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from erl.config.schema import Config
from erl.credit.estimators import estimator_of
from erl.learning.learner import Learner
from erl.types import Sample, Term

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
    return scored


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
