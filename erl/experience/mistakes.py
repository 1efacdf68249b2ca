"""`algorithm.retry_from=mistake`: where a retry takes up a failed attempt, and what that saves."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from erl.agents.agent import Replay
from erl.config.schema import AlgorithmConfig
from erl.experience.prompts import Prompts
from erl.types import Attempt, End, Episode


def resumption(failed: Attempt | None, by_reflection: int | None, prompts: Prompts) -> tuple[int | None, Replay | None]:
    """The turn to go on from, counted from 1, and the replay of any before it.

    The environment's word comes first, and a turn that was never played is none.
    """
    if failed is None or not prompts.resumes:
        return None, None
    named = (failed.mistake, by_reflection)
    mistake = next((turn for turn in named if turn is not None and 1 <= turn <= len(failed.turns)), None)
    if mistake is None or mistake == 1:
        return mistake, None
    calls = (*failed.replayed, *failed.calls)[: mistake - 1]
    return mistake, Replay(failed.observation, calls, prompts.after_replay)


def replay_metrics(episodes: Sequence[Episode], config: AlgorithmConfig) -> dict[str, Any]:
    """What was replayed, and why retries began at the start after all."""
    if config.name != "erl" or config.retry_from != "mistake":
        return {}
    retries = [
        (round_.mistake, round_.retry)
        for episode in episodes
        for round_ in episode.rounds
        if round_.retry is not None and round_.retry.end is not End.ERROR
    ]
    averaged: dict[str, list[float]] = {
        "replay/turns": [len(retry.replayed) for _, retry in retries],
        "replay/unnamed": [mistake is None for mistake, _ in retries],
        "replay/abandoned": [mistake not in (None, 1) and not retry.replayed for mistake, retry in retries],
    }
    tokens = sum(len(call.completion.ids) for _, retry in retries for call in retry.replayed)
    return {key: fmean(values) if values else None for key, values in averaged.items()} | {"replay/tokens": tokens}
