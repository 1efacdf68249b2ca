"""What a step does differently when some of its replies were drawn with older weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from erl.learning.learner import Learner
from erl.sampling.pausable import Drawn
from erl.training.step.metrics import Metrics
from erl.types import Episode, Sample


def current_mismatch(current: Sequence[Drawn], learner: Learner) -> float | None:
    """`current` were drawn with the weights that the learner has, so any gap is the sampler's fault."""
    if not current:
        return None
    rows = [
        Sample(
            ids=(*request.prompt_ids, *completion.ids),
            positions=len(request.prompt_ids) + np.arange(len(completion.ids)),
            temperature=request.temperature,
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
