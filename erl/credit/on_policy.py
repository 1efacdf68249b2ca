"""On-policy distillation: a failed attempt's own tokens, weighted by how much likelier the lesson makes each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from erl.credit.distillation import retry_to_distil
from erl.credit.protocol import Score, Term
from erl.credit.rows import attempt_rows, beside_first_attempts, shared_ending
from erl.types import Attempt, Call, Episode, Ids, Sample


class OnPolicy(Term):
    def rows(self, episode: Episode, group: Sequence[Episode], context: int) -> list[Sample]:
        """The first attempt, with the lesson put in wherever the retry had it."""
        number, retry = retry_to_distil(episode, group, self.config) or (0, None)
        if retry is None or retry.reward <= 0:
            return []
        with_lesson = _lesson_put_in(episode.first, retry)
        rows = attempt_rows(episode.first, self.config.rollout.temperature, context, with_lesson)
        return [replace(row, round=number) for row in rows]

    def needs(self, rows: Sequence[Sample]) -> dict[Score, list[Sample]]:
        return {"old_logprobs": [row for pair in beside_first_attempts(rows, self.name) for row in pair]}

    def weigh(self, episodes: Sequence[Episode], rows: Sequence[Sample]) -> Iterator[Sample]:
        algorithm = self.config.algorithm
        for student, informed in beside_first_attempts(rows, self.name):
            assert student.old_logprobs is not None
            assert informed.old_logprobs is not None
            count = len(informed.positions)
            gaps = informed.old_logprobs - student.old_logprobs[:count]
            advantages = self.weight * gaps.clip(-algorithm.on_policy_clip, algorithm.on_policy_clip)
            if self.config.rollout.max_staleness:  # older weights drew these tokens: pi_old / pi_sampler, as in RL
                correction = np.exp(student.old_logprobs - student.sampler_logprobs)
                advantages *= correction[:count].clip(max=algorithm.max_correction)
            positions = student.positions[:count]
            yield replace(informed, ids=student.ids, positions=positions, advantages=advantages, old_logprobs=None)


def _lesson_put_in(first: Attempt, retry: Attempt) -> Callable[[Call], Ids]:
    """Gives the ids that a call of the first attempt would have added, had it read the retry's lesson."""
    prompts = {call.lessonless_ids: call.added_ids for call in retry.calls if call.lessonless_ids is not None}
    if first.calls and retry.calls and first.calls[0].messages:
        # Where the template rewrites history, the first chat's later turns open rows that the retry never came to.
        bare, taught = _differing_starts(retry.calls[0])
        for call in {call.row: call for call in reversed(first.calls)}.values():
            if call.messages[:1] == first.calls[0].messages[:1] and call.added_ids[: len(bare)] == bare:
                prompts.setdefault(call.added_ids, taught + call.added_ids[len(bare) :])
    return lambda call: prompts.get(call.added_ids, call.added_ids)


def _differing_starts(call: Call) -> tuple[Ids, Ids]:
    """Its prompt without the lesson and with it, each up to where the lesson ends."""
    bare = call.without_lesson
    taught = call.added_ids
    shared = shared_ending(bare, taught)
    return bare[: len(bare) - shared], taught[: len(taught) - shared]
