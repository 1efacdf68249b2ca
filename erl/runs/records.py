"""Episodes as they are stored. docs/run-folder.md has the format."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from erl.types import Attempt, Episode, Sample, Term


def episode_records(episodes: Sequence[Episode], samples: Sequence[Sample], trained: Sequence[Sample]) -> list[Any]:
    """`samples` are all rows with their advantages; `trained` are those that entered the update."""
    used = {(sample.episode, sample.term) for sample in trained}
    means = {
        (sample.episode, sample.term): float(sample.advantages.sum()) / len(sample.advantages)
        for sample in samples
        if sample.advantages is not None and len(sample.advantages)
    }

    def credit(index: int, term: Term) -> dict[str, Any]:
        mean = means.get((index, term), math.nan)
        return {"trained": (index, term) in used, "advantage": mean if math.isfinite(mean) else None}

    records = []
    for index, episode in enumerate(episodes):
        reflection, second = episode.reflection, episode.second
        records.append(
            {
                "task": episode.task.id,
                "source": episode.task.source,
                "slot": episode.slot,
                "member": episode.member,
                "first": _attempt(episode.first) | credit(index, Term.FIRST),
                "reflection": reflection
                and {
                    "text": reflection.text,
                    "token_ids": reflection.completion.ids,
                    "stop": reflection.completion.stop,
                    "lesson": reflection.lesson,
                    "leaked": reflection.leaked,
                    **credit(index, Term.REFLECTION),
                },
                "second": second and _attempt(second) | credit(index, Term.SECOND),
                "distilled": (index, Term.DISTILL) in used,
            }
        )
    return records


def _attempt(attempt: Attempt) -> dict[str, Any]:
    turns = [
        {
            "text": turn.text,
            "token_ids": turn.completion.ids,
            "stop": turn.completion.stop,
            "observation": turn.observation,
            "reward": turn.reward,
        }
        for turn in attempt.turns
    ]
    return {
        "system": attempt.system,
        "observation": attempt.observation,
        "turns": turns,
        "reward": attempt.reward,
        "success": attempt.success,
        "end": attempt.end,
        "feedback": attempt.feedback,
    }
