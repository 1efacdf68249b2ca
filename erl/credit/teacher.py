"""The teacher's term: KL(policy || teacher) at each token of a first attempt."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from erl.credit.protocol import Scorer, Term
from erl.credit.rows import attempt_rows, beside_first_attempts, with_weight
from erl.types import Episode, Sample, SoftSample

CANDIDATES = 20  # tokens that the KL keeps apart


class TeacherKl(Term):
    def rows(self, episode: Episode, group: Sequence[Episode], context: int) -> list[Sample]:
        """As the teacher reads them. Another model teaches every attempt; the model itself only with a hint."""
        if episode.hint is None and not self.config.algorithm.teacher_is_named:
            return []
        openings = dict(episode.hint.openings) if episode.hint else {}
        temperature = self.config.rollout.temperature
        return attempt_rows(episode.first, temperature, context, lambda call: openings.pop(call.row, call.added_ids))

    def score(self, rows: list[Sample], scorer: Scorer) -> list[Sample]:
        """They become the student's rows, with its likeliest tokens as targets, and what the teacher thinks of each."""
        others = [row for row in rows if row.term != self.name]
        pairs = [(first, view) for first, view in beside_first_attempts(rows, self.name) if len(view.positions)]
        if not pairs:
            return others
        views = [view for _, view in pairs]
        students = [replace(view, ids=row.ids, positions=row.positions[: len(view.positions)]) for row, view in pairs]
        likeliest = scorer.likeliest(students, CANDIDATES)
        logprobs = scorer.teacher_logprobs(list(map(_with_candidates, views, likeliest)))
        return others + list(map(_with_candidates, students, likeliest, logprobs))

    def weigh(self, episodes: Sequence[Episode], rows: Sequence[Sample]) -> list[Sample]:
        return [with_weight(row, self.weight) for row in self.own(rows)]

    def metrics(self, sums: Counter[str]) -> dict[str, float]:
        return {"teacher/kl": sums["divergence"] / sums["soft_targets"]} if sums["soft_targets"] else {}


def _with_candidates(row: Sample, ids: np.ndarray, logprobs: np.ndarray | None = None) -> SoftSample:
    positions = row.positions.repeat(ids.shape[1])
    return SoftSample(
        row.ids,
        positions,
        row.temperature,
        row.term,
        row.episode,
        constrained=row.constrained,
        candidates=ids,
        goal=logprobs,
    )
