"""The terms that train a logged reply's own tokens. Any model may have written them, so there is no ratio."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from erl.credit.protocol import Score, Term
from erl.credit.rows import attempt_rows, rows_by_attempt, with_weight
from erl.types import Episode, Sample


class Keep(Term):
    """Cross-entropy on the replies that went well, so that revising the others does not wear them away."""

    takes_played = False
    takes_logged = True
    weighs_without_scores = True

    def rows(self, episode: Episode, group: Sequence[Episode], context: int) -> list[Sample]:
        return attempt_rows(episode.first, 1.0, context) if episode.first.success else []

    def weigh(self, episodes: Sequence[Episode], rows: Sequence[Sample]) -> list[Sample]:
        return [with_weight(row, self.weight) for row in self.own(rows)]


class Hindsight(Term):
    """A failed reply's tokens, each weighted by how much likelier its feedback makes it (arXiv 2603.12273)."""

    takes_played = False
    takes_logged = True

    def rows(self, episode: Episode, group: Sequence[Episode], context: int) -> list[Sample]:
        """The reply as it was given, and after the prompt that holds its feedback."""
        hint = episode.hint
        if hint is None:
            return []
        informed = attempt_rows(episode.first, 1.0, context, lambda call: hint.openings[call.row])
        return attempt_rows(episode.first, 1.0, context) + informed if len(informed[0].positions) else []

    def needs(self, rows: Sequence[Sample]) -> dict[Score, list[Sample]]:
        return {"old_logprobs": self.own(rows)}

    def weigh(self, episodes: Sequence[Episode], rows: Sequence[Sample]) -> Iterator[Sample]:
        bound = self.config.algorithm.on_policy_clip
        for plain, informed in rows_by_attempt(rows, self.name):
            assert plain.old_logprobs is not None
            assert informed.old_logprobs is not None
            count = len(informed.positions)
            gaps = (informed.old_logprobs - plain.old_logprobs[:count]).clip(-bound, bound)
            if gaps.sum() < 0:  # a complaint that quotes the reply can make all of it likelier
                advantages = self.weight * gaps
                yield replace(
                    informed, ids=plain.ids, positions=plain.positions[:count], advantages=advantages, old_logprobs=None
                )
