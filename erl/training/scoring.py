"""Gives rows the scores that credit and the loss will need, and no others."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from erl.config.schema import Config
from erl.credit.estimators import ESTIMATORS
from erl.learning.learner import Learner
from erl.types import Sample, Term

_ACTIONS = {Term.FIRST, Term.SECOND}
_SAMPLED = {*_ACTIONS, Term.REFLECTION}


def score(rows: Sequence[Sample], learner: Learner, config: Config) -> list[Sample]:
    """With one update a batch, pi_old is that update's own forward pass, unless credit needs it sooner."""
    algorithm, scored = config.algorithm, list(rows)
    estimator = ESTIMATORS[algorithm.estimator]
    trained = {term for term in _SAMPLED if getattr(algorithm.weights, term)}

    def add(field: str, scorer: Callable[[list[Sample]], list[np.ndarray]], wanted: Callable[[Sample], bool]) -> None:
        if indices := [index for index, row in enumerate(rows) if wanted(row)]:
            for index, scores in zip(indices, scorer([rows[index] for index in indices]), strict=True):
                scored[index] = dataclasses.replace(scored[index], **{field: scores})  # type: ignore[arg-type]

    early = (
        trained
        if config.train.updates_per_step > 1
        else trained & _ACTIONS
        if algorithm.kl and estimator.kl_in_reward
        else set()
    )
    taught = {row.episode for row in rows if row.term is Term.ON_POLICY}
    add(
        "old_logprobs",
        learner.logprobs,
        lambda row: row.term in early or (row.episode in taught and row.term in (Term.FIRST, Term.ON_POLICY)),
    )
    add("reference_logprobs", learner.reference_logprobs, lambda row: algorithm.kl > 0 and row.term in trained)
    add("values", learner.values, lambda row: estimator.needs_critic and row.term in trained & _ACTIONS)
    return scored


def spot_mismatch(rows: Sequence[Sample], learner: Learner) -> float | None:
    """The mismatch on a few rows, for a step whose update would not measure it. A broken sampler makes such steps."""
    chosen = [row for row in rows if row.sampler_logprobs is not None and len(row.positions)][:2]
    if not chosen:
        return None
    gaps = [scores - row.sampler_logprobs for row, scores in zip(chosen, learner.logprobs(chosen), strict=True)]
    return float(np.abs(np.concatenate(gaps)).mean())
