"""Checks that what was sampled is what is trained. Without them a broken run goes on, and learns the wrong thing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from erl.collection.faults import CrashWatch
from erl.errors import RunError, warn_once
from erl.learning.learner import Learner
from erl.report.analysis.findings import MISMATCH_LIMITS
from erl.types import End, Episode, Sample

_STOP_ABOVE = {32: 5e-3, 16: 0.5}  # a mismatch, by the bits of the arithmetic
_CAUSES = (
    "Likely causes: the weight sync does not reach the sampler; a vLLM server was started without "
    "--logprobs-mode processed_logprobs, or with another --dtype than model.dtype; or vLLM and transformers "
    "implement this model differently. sampler.backend=transformers and model.dtype=float32 each rule some out."
)


class Guards:
    def __init__(self, float32: bool) -> None:
        self.bits = 32 if float32 else 16
        self._crashes = CrashWatch()

    def check_episodes(self, episodes: Sequence[Episode], version: int, max_lag: int = 0) -> None:
        self._crashes.check((episode.task, episode.attempts) for episode in episodes)
        for episode in episodes:
            _check_versions(episode, version, max_lag)
            first = episode.first
            retries = [retry for retry in episode.attempts[1:] if retry.end is not End.ERROR]
            if any(retry.observation != first.observation for retry in retries):
                warn_once(
                    f"Task {episode.task.id} began differently in its retry. The same task must give the same start; "
                    "retries that do not are not distilled.",
                    topic="another start",
                )
            if first.end is End.CONTEXT and not first.calls:
                warn_once(
                    f"The prompt of task {episode.task.id} fills the context, which leaves no room for a reply. "
                    "Such attempts earn 0. Raise rollout.max_context_tokens.",
                    topic="full context",
                )

    def check_mismatch(self, mismatch: float | None) -> None:
        if mismatch is None or mismatch <= MISMATCH_LIMITS[self.bits]:
            return
        message = f"The sampler's log-probabilities are {mismatch:.3g} from the learner's on average. {_CAUSES}"
        if not mismatch <= _STOP_ABOVE[self.bits]:
            raise RunError(message)
        warn_once(message, topic="mismatch")


def spot_mismatch(rows: Sequence[Sample], learner: Learner, most: int | None = None) -> float | None:
    """The mean gap to the sampler's log-probabilities, as the loss measures it, for rows that no update will see."""
    chosen = [row for row in rows if row.sampler_logprobs is not None and len(row.positions)][:most]
    if not chosen:
        return None
    gaps = [scores - row.sampler_logprobs for row, scores in zip(chosen, learner.logprobs(chosen), strict=True)]
    return float(np.abs(np.concatenate(gaps)).mean())


def _check_versions(episode: Episode, version: int, max_lag: int) -> None:
    for completion in episode.completions:
        if not version - max_lag <= completion.version <= version:
            allowed = f"{version - max_lag} to {version}" if max_lag else version
            raise RunError(f"A reply came from weights of version {completion.version}, not {allowed}.")
