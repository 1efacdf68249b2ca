"""What a step does differently when some of its replies were drawn with older weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from erl.learning.learner import Learner
from erl.sampling.tap import Drawn
from erl.training.step.metrics import Metrics
from erl.types import Episode, Sample, Term


def current_mismatch(current: Sequence[Drawn], learner: Learner) -> float | None:
    """`current` were drawn with the weights that the learner has, so any gap is the sampler's fault."""
    if not current:
        return None
    rows = [
        Sample(
            ids=(*request.prompt_ids, *completion.ids),
            positions=len(request.prompt_ids) + np.arange(len(completion.ids)),
            temperature=request.temperature,
            term=Term.FIRST,
            episode=0,
        )
        for request, completion in current
    ]
    drawn = np.concatenate([completion.logprobs for _, completion in current])
    return float(np.abs(np.concatenate(learner.logprobs(rows)) - drawn).mean())


def lag_metrics(episodes: Sequence[Episode], version: int) -> Metrics:
    completions = [completion for episode in episodes for completion in episode.completions]
    if not completions:
        return {}
    lags = [version - completion.version for completion in completions]
    lengths = [len(completion.ids) for completion in completions]
    return {"lag/mean": float(np.average(lags, weights=lengths)), "lag/max": max(lags)}


def with_on_policy_corrected(samples: Sequence[Sample], rows: Sequence[Sample], max_correction: float) -> list[Sample]:
    """The loss weights RL's tokens by pi_old / pi_sampler. On-policy distillation trains sampled tokens as well."""
    students = {(row.episode, row.ids): row for row in rows if row.term is Term.FIRST}

    def corrected(sample: Sample) -> Sample:
        student = students[sample.episode, sample.ids]
        assert student.old_logprobs is not None
        assert student.sampler_logprobs is not None
        weights = np.exp(student.old_logprobs - student.sampler_logprobs).clip(max=max_correction)
        return replace(sample, advantages=sample.advantages * weights[: len(sample.positions)])

    return [corrected(sample) if sample.term is Term.ON_POLICY else sample for sample in samples]
